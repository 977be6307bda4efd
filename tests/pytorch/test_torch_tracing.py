"""What `from_torch` makes of custom code."""

import pickle

import numpy as np
import pytest

import widelimit as wl
from widelimit import layers

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore:With these laws")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


class Net(nn.Module):
    """Linear layers a, b and c, unless `parts` replace them."""

    def __init__(self, function=lambda m, x: m.c(m.b(m.a(x).relu()).relu()), **parts):
        super().__init__()
        self.function = function
        usual = {"a": nn.Linear(4, 16), "b": nn.Linear(16, 16), "c": nn.Linear(16, 2)}
        for name, part in (usual | parts).items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def images(function, **parts):
    return Net(function, **{"a": nn.Conv2d(3, 16, 3)} | parts)


def convert(module, **options):
    return wl.from_torch(module, quiet=True, **options)


def outline(net):
    return " ".join(type(layer).__name__ for layer in net.layers)


def in_place(m, x):
    h = m.a(x)
    same = h
    h *= 2
    h.relu_()
    return m.c(same)


def with_shapes(m, x):
    n, channels, _, _ = x.shape
    assert channels == 3 and x.dim() == 4 and len(x) == n
    return m.c(m.a(x.float()).relu().flatten(2).transpose(1, 2).mean(1))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: Net(in_place), "Dense Scale Nonlinearity Dense"),
        (lambda: Net(lambda m, x: np.sqrt(2) * m.a(x)), "Dense Scale"),
        (lambda: Net(lambda m, x: m.c(m.a(x.view(-1, 4)))), "Flatten Dense Dense"),
        (lambda: Net(lambda m, x: m.c((h := m.a(x)) + m.b(h.relu()))), "Dense Residual Dense"),
        (lambda: Net(lambda m, x: m.c(m.b(h := m.a(x)).tanh() - h)), "Dense Sum Dense"),
        (lambda: Net(lambda m, x: m.c(F.glu(m.a(x))), a=nn.Linear(4, 32)), "Product Dense"),
        (lambda: Net(lambda m, x: F.linear(x, m.a.weight / 2)), "Dense Scale"),
        (lambda: Net(lambda m, x: x @ m.a.weight.T / 2 + m.a.bias), "Scale Dense"),
        (
            lambda: Net(lambda m, x: m.c(m.a(x).relu().mean(1))),
            "Dense Nonlinearity GlobalAvgPool Dense",
        ),
        (
            lambda: images(
                lambda m, x: m.c(m.a(x).mean((2, 3))),
                a=nn.Conv2d(3, 16, 3, stride=2, padding=1, padding_mode="circular"),
            ),
            "Conv AvgPool GlobalAvgPool Dense",
        ),
        (lambda: images(lambda m, x: m.b(m.a(x).transpose_(1, 3))), "Conv Dense"),
        (lambda: images(with_shapes), "Conv Nonlinearity GlobalAvgPool Dense"),
        (lambda: images(lambda m, x: m.c(m.a(x).mean(-1).mean(-1))), "Conv GlobalAvgPool Dense"),
        (
            lambda: images(lambda m, x: m.c(F.avg_pool2d(h := m.a(x), h.size(3)).squeeze())),
            "Conv GlobalAvgPool Dense",
        ),
        (
            lambda: images(lambda m, x: m.c(F.avg_pool2d(h := m.a(x), h.shape[2:]).flatten(1))),
            "Conv GlobalAvgPool Dense",
        ),
        (
            lambda: images(lambda m, x: m.c(m.a(x.permute(0, 3, 1, 2)).sum((2, 3)))),
            "Conv GlobalSumPool Dense",
        ),
        (
            lambda: images(lambda m, x: m.c(m.a(x).view(-1, 400).relu()), c=nn.Linear(400, 2)),
            "Conv Nonlinearity Flatten Dense",
        ),
        (
            lambda: images(lambda m, x: m.c(m.a(x).flatten(1)), c=nn.Linear(16 * 13 * 17, 2)),
            "Conv Flatten Dense",
        ),
        (lambda: images(lambda m, x: m.b(m.a(x)), b=nn.GroupNorm(1, 16)), "Conv LayerNorm Scale"),
        (lambda: images(lambda m, x: m.a(F.pad(x, (1, 1, 2, 2)))), "Conv"),
        (
            lambda: nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Flatten(), nn.Linear(40, 1)),
            "Dense Nonlinearity Flatten Dense",
        ),
        (
            lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 9)),
            "GlobalAvgPool Dense",
        ),
    ],
)
def test_custom_code_becomes_plain_layers(build, expected):
    assert outline(convert(build())) == expected


def test_a_custom_forward_can_be_an_mlp():
    module = Net(b=nn.Linear(16, 16, bias=False))
    module.a.requires_grad_(False)
    module.c.weight.requires_grad_(False)
    net = convert(module)
    assert (net.hidden, net.trainable) == ((16, 16), (False, "weights", "biases"))
    swish = convert(Net(lambda m, x: m.c((h := m.a(x)) * torch.sigmoid(h)).squeeze(-1)))
    assert swish.activation == wl.activation("silu")


@pytest.mark.parametrize(
    "module", [nn.Mish(), nn.CELU(2.0), nn.Hardswish(), nn.LogSigmoid(), nn.Softplus(2)], ids=str
)
def test_other_activations_are_custom_and_pickle(module):
    net = pickle.loads(pickle.dumps(convert(Net(lambda m, x: m.c(m.b(m.a(x))), b=module))))
    z = torch.linspace(-8, 8, 32, dtype=torch.float64)
    np.testing.assert_allclose(net.activation(z.numpy()), module(z), atol=1e-12)


@pytest.mark.skipif(not hasattr(nn, "RMSNorm"), reason="It came with PyTorch 2.4.")
def test_near_equivalents_are_noted(caplog):
    middle = nn.Sequential(nn.RMSNorm(16), nn.GELU("tanh"))
    wl.from_torch(Net(lambda m, x: m.c(m.b(m.a(x))), b=middle))
    assert "module.b[0] (RMSNorm) is a LayerNorm" in caplog.text
    assert "module.b[1] (GELU) is the exact GELU" in caplog.text


def test_each_layer_keeps_its_law():
    module = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 1))
    nn.init.normal_(module[2].weight)
    assert [layer.weights for layer in convert(module).layers[::2]] == ["uniform", "gaussian"]


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        (lambda h: h[:, -1], lambda x: x[:, -1]),
        (lambda h: h.sum(1) / h.size(1), lambda x: x.mean(1)),
    ],
)
def test_layers_that_depend_on_the_size_need_an_example(pool, expected):
    module = Net(lambda m, x: pool(m.a(x)), a=nn.Linear(4, 16, bias=False))
    x = torch.randn(3, 5, 4, dtype=torch.float64)
    kernel = expected(x) @ expected(x).T / 12  # PyTorch's default is 1 / (3 fan_in).
    np.testing.assert_allclose(wl.nngp(convert(module, example=x), x), kernel)
    with pytest.raises(wl.InputError, match="example="):
        convert(Net(lambda m, x: m.c(pool(m.a(x)))))


def test_an_example_may_lack_an_axis_of_channels(caplog):
    module = Net(lambda m, x: m.c(m.a(x.unsqueeze(1)).relu().mean(2)), a=nn.Conv1d(1, 16, 3))
    assert wl.from_torch(module, example=np.zeros((1, 9))).input_channels == 1
    assert "x[..., None]" in caplog.text
    with pytest.raises(wl.InputError, match="example must be"):
        convert(module, example=(1, 9))


def test_branches_that_cross_are_wired_with_their_names():
    def forward(m, x):
        first = m.a(x)
        second = m.b(first.relu())
        return m.c((first + m.d(second.relu())).relu() * m.e(second))

    (wired,) = convert(Net(forward, d=nn.Linear(16, 16), e=nn.Linear(16, 16))).layers
    assert wired.names[0] == "module.a (Linear)"
    assert isinstance(wired.parts[0], layers.Dense)
