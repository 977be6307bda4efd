"""Closures, fragments, reshapes and other habits of real modules."""

import copy
import re

import numpy as np
import pytest
from pytorch.test_torch_export import gradients
from pytorch.test_torch_tracing import Net, convert, outline

import widelimit as wl
from widelimit import layers
from widelimit._networks.activations.base import BUILT_IN

torch = pytest.importorskip("torch")
nn = torch.nn

from widelimit._torch.reading.conversion import converted  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:With these laws")
X = np.random.default_rng(0).standard_normal((3, 4))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def chain():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8).eval(), nn.ReLU(), nn.Linear(8, 2))


def gaussian(module, deviation=2**0.5):
    for part in module.modules():
        if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d):
            nn.init.normal_(part.weight, std=deviation / part.weight[0].numel() ** 0.5)
            nn.init.zeros_(part.bias)
    return module


def doubled(place, training=False):
    module = chain().train(training)
    old = module[place].forward
    module[place].forward = lambda z: 2 * old(z)
    return module


def with_lambda():
    def block(z):
        module.last = module.a(z).relu()
        return module.last

    module = Net(lambda m, z: m.c(m.block(z)))
    module.block = block
    return module


def with_adapter():
    module = chain()
    module[0].adapter = adapter = nn.Linear(4, 8)
    module[0].register_forward_hook(lambda _, inputs, output: output + adapter(inputs[0]))
    return module


def with_gradient_hook():
    module = chain()
    module[0].weight.register_hook(lambda gradient: 3 * gradient)
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "make",
    [lambda: doubled(0), lambda: doubled(1, True), with_lambda, with_adapter, with_gradient_hook],
)
def test_empirical_ntk_follows_closures_and_leaves_the_module_alone(make, dtype):
    module = make().to(dtype)
    before, names = copy.deepcopy(module.state_dict()), set(vars(module))
    found = wl.empirical_ntk(module, X)
    assert all(map(torch.equal, before.values(), module.state_dict().values()))
    assert names == set(vars(module))
    expected = gradients(module.double(), X)
    np.testing.assert_allclose(found, expected @ expected.T, rtol=1e-11)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_empirical_ntk_of_a_script():
    module = chain().double()
    expected = gradients(module, X)
    np.testing.assert_allclose(wl.empirical_ntk(torch.jit.script(module), X), expected @ expected.T)


@pytest.mark.parametrize("as_attribute", [False, True])
def test_gradients_that_a_copy_would_lose_are_refused(as_attribute):
    module = Net(lambda m, z: z @ (m.view if as_attribute else view))
    view = module.a.weight.T
    if as_attribute:
        module.view = view
    with pytest.raises(wl.InputError, match="before the call"):
        wl.empirical_ntk(module, X)


def test_a_recording_hook_is_left_with_ordinary_tensors():
    module, seen = chain(), []
    module[2].register_forward_hook(lambda _, __, output: seen.append(output.detach()))
    wl.empirical_ntk(module, X)
    assert seen and all(each.numpy().min() >= 0 for each in seen)


@pytest.mark.parametrize("initialise", [nn.init.ones_, nn.init.uniform_])
def test_a_last_layer_that_is_not_centred_gives_the_product_of_outputs(initialise):
    def make(width):
        module = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 1))
        initialise(module[2].weight)
        return module

    model = wl.TorchModel(make, width=64)
    outputs = wl.sample(model, X, 5, rng=0)
    np.testing.assert_allclose(wl.sample_kernels(model, X, 5, rng=0), outputs @ outputs.mT)


def test_frozen_parameters_are_noted(caplog):
    wl.from_torch(module := gaussian(Net()))
    assert "frozen" not in caplog.text and "gradient" not in caplog.text
    module.b.bias.requires_grad_(False)
    wl.from_torch(module)
    assert "nothing to the NTK: the biases of module.b (Linear)." in caplog.text
    assert not wl.ntk(wl.from_torch(module.requires_grad_(False)), X).any()
    assert "so the NTK is 0" in caplog.text
    assert wl.ntk(wl.from_torch(module, parameterization="ntk"), X).all()
    assert 'parameterization="ntk" ignores' in caplog.text


def chaotic(depth, deviation):
    parts = [part for _ in range(depth) for part in (nn.Linear(32, 32), nn.Tanh())]
    return gaussian(nn.Sequential(*parts, nn.Linear(32, 1)), deviation)


@pytest.mark.parametrize(("depth", "deviation"), [(50, 4), (200, 2), (200, 4)])
def test_chaos_is_not_taken_for_randomness(depth, deviation):
    net = convert(chaotic(depth, deviation))
    assert net.hidden == (32,) * depth
    assert np.mean(net.weight_variance) == pytest.approx(deviation**2, rel=0.03)


def test_chaos_does_not_hide_a_change_through_a_view():
    def forward(m, x):
        z = m.a(x)
        z[:, :2].mul_(1.001)
        return m.b(z)

    with pytest.raises(wl.NotCoveredError, match="outputs differ"):
        convert(Net(forward, a=nn.Linear(4, 32), b=chaotic(60, 4)))


def test_a_fragment_has_a_limit_within_a_network(caplog):
    module = gaussian(nn.Sequential(nn.ReLU(), nn.Linear(20, 4)))
    head = wl.from_torch(module)
    assert "only after a Dense or Conv" in caplog.text
    whole = wl.MLP([20], weight_variance=[1, head.layers[1].weight_variance])
    np.testing.assert_allclose(
        wl.nngp(layers.Sequential(layers.Dense(20), head), X), wl.nngp(whole, X)
    )
    for call in (lambda: wl.nngp(head, X), lambda: converted(module, (20,))):
        with pytest.raises(wl.NotCoveredError, match="not Gaussian"):
            call()


def test_a_resnet_32_may_end_in_convolutions():
    def conv(before, after, size=3, stride=1):
        return nn.Conv2d(before, after, size, stride, size // 2)

    def block(before, after):
        stride = after // before
        main = nn.Sequential(conv(before, after, 3, stride), nn.ReLU(), conv(after, after))
        if stride == 1:
            return Net(lambda m, x: x + m.a(x.relu()), a=main, b=None, c=None)
        shortcut = conv(before, after, 1, stride)
        return Net(lambda m, x: m.b(x.relu()) + m.a(x.relu()), a=main, b=shortcut, c=None)

    widths = [4] * 6 + [8] * 5 + [16] * 5
    blocks = map(block, widths, widths[1:])
    end = nn.Conv2d(16, 16, 7), nn.ReLU(), nn.Conv2d(16, 10, 1)
    module = gaussian(nn.Sequential(conv(1, 4), *blocks, *end))
    x = np.random.default_rng(0).standard_normal((2, 28, 28, 1))
    net = convert(module, example=torch.zeros(1, 1, 28, 28))
    flat = convert(module.append(nn.Flatten()), example=torch.zeros(1, 1, 28, 28))
    assert outline(flat) == outline(net) + " Flatten"
    np.testing.assert_array_equal(wl.ntk(net, x), wl.ntk(flat, x))
    assert wl.sample(net, x, 2, rng=0).shape == (2, 2, 10)


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize(
    ("shape", "make", "axis"),
    [
        ((1, 4, 4), lambda: [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 1)], 1),
        ((2, 3, 3), lambda: [nn.Conv2d(2, 8, 2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 1)], 1),
        ((3, 5), lambda: [nn.Linear(5, 8), nn.ReLU(), nn.Flatten(), nn.Linear(24, 1)], -1),
    ],
)
def test_a_module_may_reshape_flat_rows(shape, make, axis, has_example, caplog):
    body = gaussian(nn.Sequential(*make()))
    module = Net(lambda m, x: m.a(x.view(-1, *shape)), a=body, b=None, c=None)
    x = torch.randn(3, int(np.prod(shape)))
    images = x.view(-1, *shape)
    expected = wl.ntk(convert(body, example=images), images.movedim(axis, -1))
    net = wl.from_torch(module, example=x if has_example else None)
    advised = eval(re.search(r"pass (x.*)\.$", caplog.text, re.MULTILINE)[1], {"x": x})
    for inputs in (advised, converted(module, x.shape[1:]).inputs(x.numpy())):
        np.testing.assert_allclose(wl.ntk(net, inputs), expected, rtol=1e-12)


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
def test_an_exported_network_converts_back(parameterization):
    net = wl.MLP([8000], bias_variance=[0.5, 0], parameterization=parameterization)
    back = convert(wl.to_torch(net, X, rng=0), example=X)
    # Each of the two variances is measured on 8000 or more values: 5 standard errors of a product.
    for kernel in (wl.nngp, wl.ntk):
        np.testing.assert_allclose(kernel(back, X).diagonal(), kernel(net, X).diagonal(), rtol=0.11)


def assert_converts_back(net, x):
    """In the NTK parameterization each parameter has the deviation 1, which is recognised."""
    back = convert(wl.to_torch(net, x, rng=0), example=x)
    np.testing.assert_allclose(wl.nngp(back, x), wl.nngp(net, x), rtol=1e-8)


@pytest.mark.parametrize("f", [*BUILT_IN, wl.custom_activation(np.arctan)], ids=str)
def test_an_exported_activation_converts_back(f):
    assert_converts_back(wl.MLP([512], activation=f), X)


WIDE = layers.Dense(512)
HIDDEN = layers.Sequential(WIDE, layers.Nonlinearity("relu"))


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ([layers.Flatten(), HIDDEN], (3, 4, 4, 2)),
        ([HIDDEN, layers.GlobalAvgPool()], (3, 5, 4)),
        ([layers.Concatenate(WIDE, HIDDEN)], (3, 4)),
        ([layers.Product(WIDE, HIDDEN)], (3, 4)),
        ([layers.Sum(WIDE, HIDDEN), layers.Scale(2)], (3, 4)),
    ],
)
def test_exported_layers_convert_back(body, shape, rng):
    assert_converts_back(layers.Sequential(*body, layers.Dense(1)), rng.standard_normal(shape))
