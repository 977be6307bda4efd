"""Models whose weights keep one deviation as they widen, and which do not convert."""

import functools
import math

import numpy as np
import pytest

import widelimit as wl

torch = pytest.importorskip("torch")
nn = torch.nn

from families import Opaque, X  # noqa: E402

DEVIATION, QUICK = 0.02, {"effort": 0.1, "rng": 0}


class Erf(nn.Module):
    def forward(self, x):
        return torch.erf(x)


def saturating(width):
    sizes = (X.shape[1], width), (width, width), (width, 1)
    first, hidden, head = (nn.Linear(*each, bias=False) for each in sizes)
    nn.init.normal_(first.weight, std=X.shape[1] ** -0.5)
    for layer in (hidden, head):
        nn.init.normal_(layer.weight, std=DEVIATION)
    return Opaque(nn.Sequential(first, Erf(), hidden, Erf(), head))


def exact_kernel(width):
    """Over the width, by Williams's arcsine formula. It leaves out terms in 1/width."""

    def after_erf(kernel):
        scales = np.sqrt(1 + 2 * kernel.diagonal())
        return 2 / np.pi * np.arcsin(2 * kernel / np.outer(scales, scales))

    return DEVIATION**2 * after_erf(width * DEVIATION**2 * after_erf(X @ X.T / X.shape[1]))


def exact_distance(width):
    ratios = np.sqrt(exact_kernel(width).diagonal()) / DEVIATION
    return math.sqrt(np.mean((ratios - 1) ** 2))


def test_the_limit_is_that_of_the_saturated_activation():
    found = wl.estimate_nngp(wl.TorchModel(saturating, width=64), X, **QUICK)
    assert found.exponent == 0.5  # Up to width 256, the outputs grow as the width itself.
    off = ~np.eye(len(X), dtype=bool)
    assert (np.abs(found.value - exact_kernel(1e15)) < 4 * found.standard_error)[off].all()
    assert found.value.diagonal() == pytest.approx(DEVIATION**2, rel=0.002)
    assert found.standard_error.max() < 0.05 * DEVIATION**2


@pytest.mark.parametrize("width", [256, 4096])
def test_the_distance_is_from_that_limit_even_at_a_width_that_is_only_mimicked(width):
    found = wl.marginal_distance(wl.TorchModel(saturating, width=width), X, **QUICK)
    low, high = found.relative_range
    assert (found.limit_kind, found.exponent) == ("diverges", 0.5)
    assert low < exact_distance(width) < high < 1.25 * low


@pytest.mark.slow
def test_the_recommended_width_meets_its_tolerance():
    model = wl.TorchModel(saturating, width=64)
    for seed in range(5):
        found = wl.required_width(model, X, 0.05, of="outputs", effort=0.1, rng=seed)
        low, high = found.estimated_range
        assert exact_distance(high) <= 0.05 <= exact_distance(low) and high < 3 * low


class Functional(nn.Module):
    """Its hidden layers are bare parameters, so no submodule shows what happens to them."""

    def __init__(self, width, forward):
        super().__init__()
        shapes = (X.shape[1], width), (width, width), (width, 1)
        self.first, self.hidden, self.head = (
            nn.Parameter(deviation * torch.randn(shape))
            for shape, deviation in zip(shapes, (0.3, DEVIATION, DEVIATION), strict=True)
        )
        self.function = forward

    def forward(self, x):
        first = (torch.maximum(x, x - 1) @ self.first).tanh()
        return self.function(first, first @ self.hidden, self.head, len(self.head))


def normed(values):
    return nn.functional.layer_norm(values, values.shape[-1:])


BEYOND_MIMICRY = {
    "a factor that a norm hides": lambda _, h, head, n: normed((h * n**0.5).tanh()) @ head,
    "a head that is no product": lambda _, h, head, n: (normed(h) * head.T).sum(1).tanh(),
    "a branch that takes over late": lambda first, h, head, n: (first + 1e-3 * h) @ head,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BEYOND_MIMICRY)
def test_what_larger_weights_cannot_show_leaves_the_limit_undecided(name):
    model = wl.TorchModel(lambda n: Functional(n, BEYOND_MIMICRY[name]), width=64)
    found = wl.marginal_distance(model, X, **QUICK)
    assert (found.limit_kind, found.relative_range[1]) == ("undecided", math.inf)
    report = wl.report(model, X, **QUICK)
    assert "weights keep their deviation" in repr(report) and "diverges" not in repr(report)
    assert not report.answers["outputs"]._curve  # The page would draw it falling to 0.
    with pytest.raises(wl.NotCoveredError, match="weights keep their deviation"):
        wl.estimate_nngp(model, X, **QUICK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "exponent"),
    [
        (lambda _, h, head, n: normed(h) / n @ head, -0.5),
        (lambda _, h, head, n: nn.functional.normalize(h) @ head, 0),
        (lambda _, h, head, n: normed((50 * h / n**0.5).tanh()) @ head, 0.5),
    ],
    ids=["a muP readout", "a cosine head", "the NTK parameterisation"],
)
def test_factors_that_undo_the_gains_leave_an_ordinary_limit(forward, exponent):
    model = wl.TorchModel(lambda n: Functional(n, forward), width=64)
    found = wl.estimate_nngp(model, X, **QUICK)
    assert found.exponent == exponent
    assert found.value.diagonal() == pytest.approx(DEVIATION**2, rel=0.01)


class Attention(nn.Module):
    """It is written out, with a causal mask, and divides its scores by a head's size to `power`."""

    def __init__(self, width, power):
        super().__init__()
        self.first, self.head = nn.Linear(2, width), nn.Linear(width, 1, bias=False)
        self.mixed, self.power = nn.Linear(width, 3 * width, bias=False), power
        for layer in (self.mixed, self.head):
            nn.init.normal_(layer.weight, std=DEVIATION)

    def forward(self, x):
        tokens = normed(self.first(x.unflatten(1, (-1, 2))))
        query, key, value = self.mixed(tokens).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / key.shape[-1] ** self.power
        scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf)
        attended = (scores.softmax(-1) @ value)[:, :, -1].flatten(1)
        return self.head(nn.functional.gelu(attended))


@pytest.mark.slow
@pytest.mark.parametrize(("power", "kind"), [(0.5, "diverges"), (1, "undecided")])
def test_attention_that_is_written_out_is_mimicked_only_with_the_usual_scale(power, kind):
    model = wl.TorchModel(lambda n: Attention(n, power), width=64)
    assert wl.marginal_distance(model, X, **QUICK).limit_kind == kind


def fixed(inputs, outputs, deviation=DEVIATION):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=deviation)
    return layer


class Layers(nn.Module):
    """It normalises a first layer, and gives that and the other `layers` to `forward`."""

    def __init__(self, width, forward, *layers):
        super().__init__()
        self.first, self.layers = fixed(2, width, 1.0), nn.ModuleList(layers)
        self.query, self.function = nn.Parameter(torch.randn(width)), forward

    def forward(self, x):
        tokens = normed(self.first(torch.maximum(x, x - 1).unflatten(1, (-1, 2))))
        return self.function(tokens, self.query, *self.layers)


def test_a_bottleneck_saturates_although_no_hidden_matrix_widens_both_ways():
    def forward(tokens, _, neck, head):
        return head(neck(tokens[:, 0]).tanh())

    model = wl.TorchModel(lambda n: Layers(n, forward, fixed(n, 16), fixed(16, 1)), width=64)
    found = wl.estimate_nngp(model, X, **QUICK)
    assert found.exponent == 0
    assert found.value.diagonal() == pytest.approx(16 * DEVIATION**2, rel=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 0.5])
def test_scores_over_the_width_never_saturate_whatever_constant_they_get(slope):
    positions = slope * torch.arange(X.shape[1] // 2)

    def forward(tokens, query, key, head):
        weights = (key(tokens) @ query / len(query) + positions).softmax(-1)
        return head((weights[..., None] * tokens).sum(1))

    model = wl.TorchModel(lambda n: Layers(n, forward, fixed(n, n), fixed(n, 1)), width=64)
    tokens = X.reshape(len(X), -1, 2) / np.linalg.norm(X.reshape(len(X), -1, 2, 1), axis=2)
    # The scores keep a deviation of 0.02, which moves the weights by far less than the tolerance.
    pooled = np.einsum("t,itc->ic", positions.double().softmax(0).numpy(), tokens)
    found = wl.estimate_nngp(model, X, **QUICK)
    errors = found.value - DEVIATION**2 * pooled @ pooled.T
    assert (np.abs(errors) < 4 * found.standard_error + 1e-3 * DEVIATION**2).all()


@pytest.mark.slow
@pytest.mark.parametrize("f", [nn.ReLU6(), nn.Softsign(), torch.sin, lambda z: z.clamp(-3, 3)])
@pytest.mark.parametrize("deviation", [DEVIATION, None])
def test_a_signal_that_grows_through_a_factor_into_a_bounded_activation_is_refused(f, deviation):
    def forward(tokens, _, inner, outer, head):
        root = math.sqrt(inner.in_features)
        hidden = outer(inner(tokens[:, 0]) / root)
        return head(f(hidden if deviation else DEVIATION * root * hidden))

    def make(n):
        return Layers(n, forward, fixed(n, n, 1.0), fixed(n, n, deviation or n**-0.5), fixed(n, 1))

    with pytest.raises(wl.NotCoveredError, match="go on growing"):
        wl.estimate_nngp(wl.TorchModel(make, width=64), X, **QUICK)


@pytest.mark.slow
def test_a_branch_behind_a_layer_scale_takes_over_in_the_limit():
    def forward(tokens, _, inner, outer, head):
        return head(normed(tokens[:, 0] + 1e-6 * outer(nn.functional.mish(inner(tokens[:, 0])))))

    def make(n):
        return Layers(n, forward, fixed(n, n), fixed(n, n), fixed(n, 1))

    directions = X[:, :2] / np.linalg.norm(X[:, :2], axis=1, keepdims=True)
    angles = np.arccos((directions @ directions.T).clip(-1, 1))
    exact = DEVIATION**2 * (np.sin(angles) + (np.pi - angles) * np.cos(angles)) / np.pi
    found = wl.estimate_nngp(wl.TorchModel(make, width=64), X, **QUICK)
    assert (np.abs(found.value - exact) < 4 * found.standard_error + 1e-4 * DEVIATION**2).all()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.utils.parametrizations.weight_norm])
def test_a_mixture_that_skips_its_idle_experts_keeps_its_readout(wrap):
    def forward(tokens, _, router, head, *experts):
        values, mixed = tokens[:, 0], torch.zeros_like(tokens[:, 0])
        chosen = router(values).argmax(-1)
        for number, expert in enumerate(experts):
            if (rows := chosen == number).any():
                mixed[rows] = expert(values[rows]).relu()
        return head(mixed)

    def make(n):
        return Layers(n, forward, *(wrap(fixed(n, size, n**-0.5)) for size in (6, 1, *[n] * 6)))

    model = wl.TorchModel(make, width=64)
    found = wl.estimate_nngp(model, X, **QUICK)
    assert (np.abs(found.value.diagonal() - 0.5) < 4 * found.standard_error.diagonal()).all()
    assert "last layer's input" in wl.marginal_distance(model, X, **QUICK).method


def assert_diagonal(make, exact, exponent=0, x=X):
    found = wl.estimate_nngp(wl.TorchModel(make, width=64), x, **QUICK)
    errors = found.standard_error.diagonal()
    assert found.exponent == exponent and (errors < 0.15 * exact).all()
    assert (np.abs(found.value.diagonal() - exact) < 4 * errors + 0.005 * exact).all()


def drawn(initialise, inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    initialise(layer.weight)
    return layer


def mean_square_erf(variance):
    return 2 / np.pi * np.arcsin(2 * variance / (1 + 2 * variance))


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, 2000])
@pytest.mark.parametrize(
    ("initialise", "gain"),
    [(nn.init.xavier_uniform_, 2), (nn.init.xavier_normal_, 2), (nn.init.orthogonal_, 1)],
)
def test_a_deviation_that_only_looks_fixed_gives_a_gain_that_levels_off(initialise, gain, size):
    def make(n):
        first = drawn(nn.init.xavier_uniform_, X.shape[1], n)  # It vanishes, but for the norm.
        neck = drawn(initialise, n, size)
        return Opaque(nn.Sequential(first, nn.Tanh(), nn.LayerNorm(n), neck, Erf(), fixed(size, 1)))

    assert_diagonal(make, size * DEVIATION**2 * mean_square_erf(gain))


@pytest.mark.slow
@pytest.mark.parametrize("features", [X.shape[1], 200])
def test_a_signal_that_shrinks_leaves_the_bend_of_its_activation(features):
    x = np.resize(X, (len(X), features))

    def make(n):
        first = drawn(functools.partial(nn.init.orthogonal_, gain=2), features, n)
        return Opaque(nn.Sequential(first, nn.Tanh(), fixed(n, 1, n**-0.5)))

    assert_diagonal(make, 4 * np.square(x).sum(axis=1), exponent=-0.5, x=x)


class Embedded(nn.Module):
    """Xavier's embedding of 1000 tokens, which `scale` multiplies by √width, plus a constant."""

    def __init__(self, width, scale):
        super().__init__()
        self.tokens, self.head = nn.Embedding(1000, width), fixed(width, 1, width**-0.5)
        self.scale, self.constant = scale, torch.ones(width)
        nn.init.xavier_uniform_(self.tokens.weight)

    def forward(self, ids):
        scaled = self.scale(self.tokens(ids[:, 0]), len(self.constant))
        return self.head(normed(scaled + 2 * self.constant.cumsum(0) % 4 - 1))


TOKENS = np.arange(3)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize("scale", [lambda z, n: z * n**0.5, lambda z, n: torch.tensor(n**0.5) * z])
def test_a_factor_on_an_embedding_keeps_its_tokens_in_the_limit(scale):
    found = wl.estimate_nngp(wl.TorchModel(lambda n: Embedded(n, scale), width=64), TOKENS, **QUICK)
    exact = (2 * np.eye(3) + 1) / 3
    assert (np.abs(found.value - exact) < 4 * found.standard_error + 1e-4).all()
    assert found.standard_error.max() < 0.03


@pytest.mark.slow
def test_a_factor_that_is_not_seen_does_not_lose_the_tokens():
    model = wl.TorchModel(lambda n: Embedded(n, lambda z, n: z.clone() * n**0.5), width=64)
    with pytest.raises(wl.NotCoveredError, match="factors that depend on the width"):
        wl.estimate_nngp(model, TOKENS, **QUICK)


def test_a_readout_is_found_although_its_sum_over_the_batch_cancels():
    def make(n):
        return nn.Sequential(nn.Linear(10, n), nn.Tanh(), nn.BatchNorm1d(n), fixed(n, 2, n**-0.5))

    for seed in range(30):
        x = np.random.default_rng(seed).standard_normal((16, 10))
        kernels = wl.sample_kernels(wl.TorchModel(make, width=16), x, 1, rng=0)
        assert np.trace(kernels[0]) == pytest.approx(len(x), rel=0.005)


def test_xaviers_head_with_many_classes_does_not_diverge():
    def make(n):
        head = drawn(nn.init.xavier_uniform_, n, 1000)
        return Layers(n, lambda tokens, _, head: head(tokens[:, 0]), head)

    assert_diagonal(make, 2)


@pytest.mark.slow
def test_a_branch_of_a_fixed_size_vanishes_under_xaviers_rule():
    def forward(tokens, _, inner, outer, head):
        return head(tokens[:, 0] + outer(nn.functional.gelu(inner(tokens[:, 0]))))

    def make(n):
        branch = (drawn(nn.init.xavier_uniform_, *sizes) for sizes in ((n, 512), (512, n)))
        return Layers(n, forward, *branch, fixed(n, 1, n**-0.5))

    assert_diagonal(make, 1)


@pytest.mark.slow
def test_a_bare_parameter_is_amplified_where_it_sums_over_the_width():
    def forward(_, hidden, head, n):
        return (normed(hidden) @ head).tanh()

    assert_diagonal(lambda n: Functional(n, forward), 1)


@pytest.mark.slow
def test_a_transposed_convolution_sums_over_its_first_axis():
    def make(n):
        first, last = nn.ConvTranspose1d(2, n, 2), nn.ConvTranspose1d(n, 3, 2)
        return nn.Sequential(first, nn.GroupNorm(1, n), last, nn.Tanh())

    assert_diagonal(make, 1, x=X.reshape(len(X), 2, -1))


@pytest.mark.slow
def test_a_recurrent_layer_of_a_fixed_size_saturates():
    def forward(tokens, _, body, head):
        return head(body(tokens)[0][:, -1])

    def make(n):
        return Layers(n, forward, nn.RNN(n, 128, batch_first=True), fixed(128, 1))

    assert_diagonal(make, 128 * DEVIATION**2)


@pytest.mark.slow
def test_a_signal_that_a_bias_still_hides_takes_over():
    def forward(tokens, _, neck, inner, head):
        return head(inner(neck(tokens[:, 0]).relu()).tanh())

    def make(n):
        return Layers(n, forward, fixed(n, 16, 0.002), nn.Linear(16, 16), fixed(16, 1))

    assert_diagonal(make, 16 * DEVIATION**2)


@pytest.mark.slow
def test_attention_that_has_settled_on_one_position_needs_no_wider_modules():
    def forward(tokens, _, inner, head):
        values = 0.2 * inner(tokens) + torch.arange(tokens.shape[1])[:, None]
        weights = (values @ values[:, -1, :, None] / 4).softmax(1)
        return head((weights * values).sum(1))

    def make(n):
        return Layers(n, forward, fixed(n, n, n**-0.5), fixed(n, 1, n**-0.5))

    assert_diagonal(make, 0.2**2 + (X.shape[1] // 2 - 1) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2])
def test_an_expert_that_only_some_modules_choose_is_no_readout(rows):
    def forward(tokens, _, router, *heads):
        chosen, outputs = router(tokens[:, 0]).argmax(-1), tokens.new_zeros(len(tokens), 8)
        for number, head in enumerate(heads):
            if (own := chosen == number).any():
                outputs[own] = head(tokens[own, 0])
        return outputs

    def make(n):
        return Layers(n, forward, *(fixed(n, size, n**-0.5) for size in (2, 8, 8)))

    assert_diagonal(make, 1, x=X[:rows])


@pytest.mark.slow
def test_a_head_that_always_runs_is_a_readout_beside_an_idle_one():
    def make(n):
        heads = (fixed(n, 1, n**-0.5) for _ in range(2))
        return Layers(n, lambda tokens, _, head, idle: head(tokens[:, 0]), *heads)

    found = wl.marginal_distance(wl.TorchModel(make, width=64), X, **QUICK)
    assert "last layer's input" in found.method
