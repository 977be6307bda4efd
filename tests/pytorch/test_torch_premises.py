"""A converted network keeps the module's sizes and slopes, and comes from a fresh module only."""

import dataclasses
import functools
import pickle

import numpy as np
import pytest
from pytorch.test_torch_kernels import Net

import widelimit as wl
from widelimit._networks.graph import lower
from widelimit._networks.graph.lowering import vector_shape
from widelimit._networks.graph.rescaling import with_variances, with_width

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore:With these laws")
convert = functools.partial(wl.from_torch, quiet=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def perceptron(width=16, features=5):
    middle = nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Linear(features, width), *middle, nn.Linear(width, 1))


def gaussian(module):
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return module


def on_sequences(function, **parts):
    return Net(function, a=nn.Linear(5, 16), c=nn.Linear(16, 1), **parts)


SIZES = {  # The module, an example, the shapes that it takes, and some that it does not.
    "mlp": (perceptron, None, [(5,)], [(4,), (6,)]),
    "residual": (
        lambda: on_sequences(lambda m, x: m.c((z := m.a(x)) + m.b(z.relu())), b=nn.Linear(16, 16)),
        None,
        [(5,)],
        [(4,)],
    ),
    "flatten first": (
        lambda: nn.Sequential(nn.Flatten(), perceptron(features=12)),
        None,
        [(12,), (3, 4), (2, 2, 3)],
        [(4,), (4, 12)],
    ),
    "pooled": (
        lambda: on_sequences(lambda m, x: m.c(m.a(x).relu().mean(1))),
        (4, 5),
        [(4, 5), (9, 5)],
        [(5, 4)],
    ),
    "flatten later": (
        lambda: nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 1)),
        None,
        [(5, 5, 3), (6, 6, 3), (3, 9, 3)],
        [(7, 7, 3), (5, 5, 2)],
    ),
    "embedded positions": (
        lambda: on_sequences(
            lambda m, x: m.c((m.a(x) + m.p).relu().mean(1)), p=nn.Parameter(torch.randn(1, 4, 16))
        ),
        (4, 5),
        [(4, 5)],
        [(3, 5)],
    ),
    "last position": (
        lambda: on_sequences(lambda m, x: m.c(m.a(x).relu()[:, -1])),
        (4, 5),
        [(4, 5)],
        [(6, 5)],
    ),
}


@pytest.mark.parametrize(("build", "example", "taken", "refused"), SIZES.values(), ids=SIZES)
def test_other_sizes_of_input_are_refused(build, example, taken, refused):
    net = convert(build(), example=example and torch.zeros(1, *example))
    wider = with_width(net, lower(net, taken[0]), 32)
    nested = wl.layers.Sequential(net._as_layers(), wl.layers.Dense(1))
    nested = with_variances(nested, 2, 0.1)
    for each in (net, pickle.loads(pickle.dumps(net)), wider, with_variances(net, 2, 0.1), nested):
        for shape in taken:
            assert wl.nngp(each, np.ones((2, *shape))).shape == (2, 2)
        for shape in refused:
            with pytest.raises(wl.InputError, match=r"does not fit|Channels come last"):
                wl.nngp(each, np.ones((2, *shape)))


def test_nothing_answers_for_transposed_inputs(rng):
    net, x, y = convert(gaussian(perceptron())), rng.normal(size=(3, 5)).T, np.arange(5.0)
    for call in (
        *(wl.ntk, wl.layer_kernels, wl.distance, wl.bound, wl.to_torch, wl.marginal_distance),
        *(wl.report, functools.partial(wl.required_width, tolerance=0.1)),
        functools.partial(wl.required_width, tolerance=0.1, of="outputs"),
        functools.partial(wl.sweep, widths=[4]),
        *(functools.partial(f, draws=50) for f in (wl.sample, wl.sample_limit, wl.sample_kernels)),
        *(functools.partial(f, y=y) for f in (wl.posterior, wl.gradient_flow, wl.tune)),
        functools.partial(wl.finite_posterior, y=y, noise_variance=0.1),
        functools.partial(wl.trained_distance, y=y, x_test=x, steps=1, learning_rate=0.1),
        lambda net, x: wl.sup_norm_bound(net, x[0] - 1, x[0]),
    ):
        for each in (net, dataclasses.replace(net, hidden=(8, 8))):
            with pytest.raises(wl.InputError, match="takes 5 features"):
                call(each, x)


def test_the_size_is_no_part_of_a_networks_identity():
    sized, plain = wl.MLP([4], input_features=3), wl.MLP([4])
    assert (sized, hash(sized), repr(sized)) == (plain, hash(plain), repr(plain))
    assert sized.to_dict() == plain.to_dict()
    net = convert(SIZES["flatten first"][0]())
    written = wl.layers.Sequential(wl.layers.Flatten(), *net.layers[1:])
    assert (net, hash(net), repr(net)) == (written, hash(written), repr(written))
    assert (vector_shape(net), vector_shape(sized), vector_shape(plain)) == ((12,), (3,), (1,))
    residual = convert(SIZES["residual"][0]())
    written = wl.layers.Sequential(*residual.layers)
    assert (residual, repr(residual)) == (written, repr(written))


KINKS = {
    "relu": torch.relu,
    "clamp": lambda z: z.clamp(min=0),
    "clamp in place": lambda z: z.clamp_(min=0),
    "clamp_min": lambda z: z.clamp_min(0),
    "clip": lambda z: torch.clip(z, 0, 6),
    "clamp from below": lambda z: z.clamp(-1, 0),
    "hardtanh": lambda z: F.hardtanh(z, 0, 1),
    "relu6": F.relu6,
    "abs": torch.abs,
    "leaky_relu": lambda z: F.leaky_relu(z, 0.3),
    "elu": lambda z: F.elu(z, 0.5),
    "selu": F.selu,
    "maximum": lambda z: torch.maximum(z, torch.zeros_like(z)),
    "max": lambda z: torch.max(torch.tensor(0.0), z),
    "leaky maximum": lambda z: torch.maximum(z, 0.2 * z),
    "where": lambda z: torch.where(z > 0, z, 0),
    "where, with equality": lambda z: torch.where(z >= 0, z, 0.1 * z),
}


@pytest.mark.parametrize("f", KINKS.values(), ids=KINKS)
def test_the_slope_at_a_kink_is_autograds(f):
    module = gaussian(Net(lambda m, x: m.c(f(m.a(x))), a=nn.Linear(5, 32), c=nn.Linear(32, 1)))
    # At a blank input, the NTK depends on the last weights' mean square alone, so we make that
    # the network's.
    net, x = pickle.loads(pickle.dumps(convert(module))), torch.zeros(1, 5)
    module.c.weight.data *= net.weight_variances[1] ** 0.5 / module.c.weight.data.norm()
    gradients = torch.autograd.grad(module(x).sum(), list(module.parameters()))
    own = sum(each.square().sum() for each in gradients).item()
    assert wl.ntk(net, x).item() == pytest.approx(own, rel=1e-5)
    z = torch.linspace(-2, 2, 9, dtype=torch.float64)
    np.testing.assert_allclose(net.activation(z.numpy()), f(z.clone()), atol=1e-12)


def test_where_biases_keep_units_off_the_kink_clamp_is_relu():
    module = Net(lambda m, x: m.c(m.a(x).clamp(min=0)), a=nn.Linear(5, 32), c=nn.Linear(32, 1))
    assert convert(module).activation == wl.activation("relu")


@pytest.mark.parametrize(
    "f",
    [
        lambda z: torch.where(z > 1, z, 0),
        lambda z: torch.where(z > 0, z, z.tanh()),
        lambda z: torch.maximum(z, torch.linspace(0, 1, 16)),
        lambda z: z.max(-1, keepdim=True)[0] * z,
    ],
)
def test_other_selections_are_refused(f):
    with pytest.raises(wl.NotCoveredError, match="supported only with z above 0"):
        convert(on_sequences(lambda m, x: m.c(f(m.a(x)))))


PRECISIONS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("shape", [(64, 64), (2, 100), (300, 5), (4, 4)])
def test_orthogonal_weights_are_refused_in_any_precision(shape, dtype):
    layer = nn.Linear(*shape, bias=False)
    nn.init.orthogonal_(layer.weight, gain=0.7)
    for final in (dtype, torch.float32):
        with pytest.raises(wl.NotCoveredError, match="orthogonal"):
            convert(layer.to(dtype).to(final))


@pytest.mark.parametrize(
    ("build", "rate", "words"),
    [
        (lambda: perceptron(256, 10), 0.05, "blurred"),
        (lambda: gaussian(perceptron(256, 10)), 0.005, "correlated with the biases"),
        (lambda: small_normal(perceptron(128, 10)), 0.1, "aligned"),
    ],
)
def test_a_trained_module_is_refused(build, rate, words):
    module, x = build(), torch.randn(20, 10)
    assert len(convert(module).hidden) == 2
    optimiser = torch.optim.SGD(module.parameters(), rate)
    for _ in range(150):
        optimiser.zero_grad()
        F.mse_loss(module(x), torch.sin(x[:, :1])).backward()
        optimiser.step()
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(wl.NotCoveredError, match=rf"{words}.*after training.*empirical_ntk"):
            convert(module.to(dtype))


def small_normal(module):
    for layer in module[::2]:
        nn.init.normal_(layer.weight, std=0.07)
        layer.bias = None
    return module


LAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(-1, 1, shape),
    "heavy": lambda rng, shape: rng.standard_t(5, shape),
    "cut": lambda rng, shape: np.resize((z := rng.normal(size=10**4))[abs(z) < 2], shape),
}


@pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)
def test_the_p_values_of_fresh_weights_are_honest(law, rng):
    from widelimit._torch.reading import training_traces as tests

    features, draws, level = np.maximum(rng.normal(size=(40, 32)), 0), 200, 0.05
    found = [
        (
            tests.edge_probability(weights := law(rng, (32, 32))),
            tests.alignment_probability(weights, features),
            tests.bias_probability(weights, law(rng, 32)),
        )
        for _ in range(draws)
    ]
    assert (np.less(found, level).mean(axis=0) < level + 3 * np.sqrt(level / draws)).all()


def test_one_huge_weight_is_no_alignment(rng):
    from widelimit._torch.reading.training_traces import alignment_probability

    features, draws = rng.normal(size=(40, 3)) * [10, 1, 1], 300
    found = [alignment_probability(rng.standard_cauchy((16, 3)), features) for _ in range(draws)]
    assert min(found) > 1e-3 / draws
