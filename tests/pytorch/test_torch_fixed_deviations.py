"""Models whose weights keep one deviation as they widen, and which do not convert."""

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
    "a bare head before a tanh": lambda _, h, head, n: (normed(h) @ head).tanh(),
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
