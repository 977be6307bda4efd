"""`from_torch`, against real PyTorch models."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import widelimit as wl

torch = pytest.importorskip("torch")
nn, init = torch.nn, torch.nn.init
torch.manual_seed(0)  # For the modules that are built as parameters of tests.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def initialised(module, weights, biases=init.zeros_):
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            weights(layer.weight)
            biases(layer.bias)
    return module


def perceptron(activation=nn.ReLU):
    return nn.Sequential(nn.Sequential(nn.Linear(3, 256), activation()), nn.Linear(256, 64))


def convolutional(*middle, features=32):
    return nn.Sequential(nn.Conv2d(2, 32, 1), *middle, nn.Flatten(), nn.Linear(features, 64))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: perceptron(nn.Tanh), (3,)),
        (lambda: initialised(perceptron(), init.kaiming_normal_, init.normal_), (3,)),
        (lambda: convolutional(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU(), features=192), (2, 4, 6)),
        (lambda: convolutional(nn.ReLU(), nn.AvgPool2d(2), features=192), (2, 4, 6)),
        (
            lambda: convolutional(nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1)),
            (2, 4, 6),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:With these laws")
def test_kernels_match_the_outputs_of_fresh_models(build, shape):
    x = 3 * torch.randn(2, *shape) + 1
    ours = x.permute(0, 2, 3, 1) if x.ndim == 4 else x
    with torch.no_grad():
        outputs = np.array([build()(x).numpy() for _ in range(200)])
    theirs = outputs @ outputs.mT / 64
    kernels = np.array([wl.nngp(wl.from_torch(build(), quiet=True), ours) for _ in range(15)])
    error = np.abs(kernels.mean(axis=0) - theirs.mean(axis=0))
    assert (error < 4 * np.hypot(stats.sem(theirs), stats.sem(kernels))).all()


@pytest.mark.parametrize(
    "window",
    [
        nn.Conv2d(1, 1, 3, stride=2, padding=1, bias=False),
        nn.Conv2d(1, 1, (3, 1), stride=(3, 2), padding=(1, 0), padding_mode="circular", bias=False),
        nn.Conv2d(1, 1, (2, 4), padding="same", bias=False),
        nn.Conv2d(1, 1, (2, 3), stride=2, bias=False),
        nn.Conv2d(1, 1, 4, stride=2, padding=(1, 3), bias=False),
        nn.AvgPool2d(3, stride=2, padding=1),
        nn.AvgPool2d((2, 3)),
        nn.Conv2d(1, 1, (3, 2), dilation=(2, 3), padding=1, bias=False),
        nn.Conv2d(1, 1, 3, dilation=2, padding=2, padding_mode="circular", bias=False),
        nn.AvgPool2d(3, stride=2, padding=1, count_include_pad=False),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_windows_read_exactly_the_pixels_that_pytorchs_do(window):
    x = torch.randn(3, 1, 6, 7)
    module = nn.Sequential(window, nn.Flatten(), nn.Linear(window(x)[0].numel(), 1, bias=False))
    net = wl.from_torch(module, quiet=True)
    kernel = wl.nngp(net, x.permute(0, 2, 3, 1))
    # The outputs are linear in the filter, so its unit vectors give their covariance.
    if isinstance(window, nn.Conv2d):
        units = torch.eye(window.weight.numel()).reshape(-1, *window.weight.shape)
        outputs = torch.stack(
            [torch.func.functional_call(window, {"weight": each}, x) for each in units], 1
        )
        outputs = outputs * (net.layers[0].weight_variance / len(units)) ** 0.5
    else:
        outputs = window(x)
    expected = outputs.flatten(1) @ outputs.flatten(1).T / (3 * module[2].in_features)
    np.testing.assert_allclose(kernel, expected.detach(), atol=1e-6)


@pytest.mark.parametrize(
    "module",
    [
        nn.ReLU(),
        nn.LeakyReLU(0.2),
        nn.Tanh(),
        nn.Sigmoid(),
        nn.GELU(),
        nn.SiLU(),
        nn.Softplus(),
        nn.ELU(0.5),
        nn.Hardtanh(-2, 1),
        nn.ReLU6(),
    ],
    ids=str,
)
def test_activations(module):
    z = torch.linspace(-8, 8, 33, dtype=torch.float64)
    net = wl.from_torch(perceptron(lambda: module), quiet=True)
    np.testing.assert_allclose(net.activation(z.numpy()), module(z), atol=1e-12)


def test_the_default_is_uniform_and_its_assumptions_are_logged(caplog):
    layers = nn.Linear(30, 200), nn.ReLU(), nn.Dropout().eval(), nn.Linear(200, 1)
    net = wl.from_torch(nn.Sequential(*layers))
    assert (net.hidden, net.outputs, net.weights, net.biases) == ((200,), 1, "uniform", None)
    assert (net.weight_variances, net.bias_variances) == ((1 / 3, 1 / 3), (1 / 90, 1 / 600))
    assert "bias_variance 0.001667 (PyTorch's default)" in caplog.text
    assert "Weights are uniform" in caplog.text
    wl.from_torch(convolutional())
    assert "x.permute(0, 2, 3, 1)" in caplog.text


@pytest.mark.parametrize(
    ("law", "weights"),
    [
        ("gaussian", init.xavier_normal_),
        ("uniform", init.xavier_uniform_),
        ("truncated_normal", init.trunc_normal_),
        ("rademacher", lambda tensor: init.normal_(tensor).data.sign_()),
    ],
)
def test_the_law_is_recognised_and_never_refused(law, weights):
    for _ in range(15):
        assert wl.from_torch(initialised(perceptron(), weights), quiet=True).weights == law


def test_tiny_layers_are_never_refused():
    for width in [1, 2, 3, 4] * 25:
        module = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))
        assert wl.from_torch(module, quiet=True).hidden == (width,)


def low_rank(tensor):
    init.normal_(tensor).data.add_(torch.randn(len(tensor), 1) * torch.randn(tensor.shape[1]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "model", "must be a torch.nn.Module"),
        (lambda: nn.Sequential(nn.ReLU()), "no weights"),
        (lambda: convolutional(nn.MaxPool2d(2)), r"module\[1\] \(MaxPool2d\): it is not supported"),
        (lambda: convolutional(nn.Dropout()), r"eval\(\)"),
        (lambda: convolutional(nn.Linear(8, 1), features=256), "nn.Flatten"),
        (lambda: nn.Conv2d(2, 2, 3, groups=2), "groups=1"),
        (lambda: nn.Conv2d(2, 2, 3, padding=2, padding_mode="circular"), "a circular padding of"),
        (lambda: nn.LazyLinear(3), "no values yet"),
        (lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(4, 1)), "takes 4 inputs, but gets 3"),
        (lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2), r"equal those of module\[0\]"),
        (lambda: initialised(perceptron(), init.ones_), "weights all equal 1"),
        (lambda: initialised(perceptron(), init.normal_, init.ones_), "biases all equal 1"),
        (lambda: initialised(perceptron(), init.uniform_), "not centred"),
        (lambda: initialised(perceptron(), init.orthogonal_), "orthogonal"),
        (lambda: initialised(perceptron(), init.eye_), "sparse"),
        (lambda: initialised(perceptron(), low_rank), "correlated"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(wl.InputError, match=message):
        wl.from_torch(build())


def test_pytorch_is_imported_only_by_a_call():
    code = "import sys, widelimit; widelimit.from_torch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_images_with_channels_first_are_refused():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 1))
    with pytest.raises(wl.InputError, match=r"Channels come last.*permute"):
        wl.nngp(wl.from_torch(module), torch.ones(2, 3, 8, 8))


def test_tensors_of_any_float_type_are_inputs():
    net, x = wl.MLP([8]), torch.tensor([[1.0, 2.0], [-3.0, 0.5]], requires_grad=True)
    assert (wl.nngp(net, x.bfloat16()) == wl.nngp(net, x.tolist())).all()
    with pytest.raises(wl.InputError, match="detach"):
        wl.nngp(net, list(x))


@pytest.mark.parametrize("name", ["relu", "hardtanh", "sign"])
@pytest.mark.parametrize("is_image", [False, True])
def test_sampled_modules_put_signed_sums_on_their_kinks(is_image, name):
    """A Gaussian readout makes it no plain stack. Two sums in eight are 0, and two ±1."""
    L, x = wl.layers, np.array([[0.1, 0.2, 0.3], [0.7, 0.2, 0.1]])
    signs = {"weights": "rademacher", "weight_variance": 3.0}
    first, rest = L.Dense(200, **signs), (L.Nonlinearity(name), L.Flatten(), L.Dense(1))
    expected = wl.ntk(L.Sequential(first, *rest), x)
    if is_image:
        first, x = L.Conv(200, (3,), padding="valid", **signs), x[..., None]
    found = wl.sample_kernels(L.Sequential(first, *rest), x, 100, kind="ntk", rng=0, workers=1)
    assert (abs(found.mean(axis=0) - expected) < 5 * found.std(axis=0) / 10 + 1e-14).all()
