"""Kernels and predictions of a `TorchModel`, against networks that are written out by hand."""

import logging
import pickle

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit import layers

torch = pytest.importorskip("torch")
nn = torch.nn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 3))
# All three axes have one length, so that a wrong layout would run.
IMAGES, TESTS = RNG.normal(size=(6, 3, 3, 3)), RNG.normal(size=(2, 3, 3, 3))
Y = RNG.normal(size=6)


def mlp(width):
    return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1))


def cnn(width):
    pool = nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(nn.Conv2d(3, width, 2), nn.ReLU(), pool, nn.Flatten(), nn.Linear(width, 1))


def last(x):
    return np.moveaxis(x, 1, -1)


# PyTorch's weights and biases have the variance 1 / (3 fan-in), so the last bias vanishes.
SETTINGS = {"weight_variance": 1 / 3, "parameterization": "standard"}
LIMIT = layers.Sequential(
    layers.Conv(16, 2, padding="valid", bias_variance=1 / 36, **SETTINGS),
    layers.Nonlinearity("relu"),
    layers.GlobalAvgPool(),
    layers.Dense(1, bias_variance=0, **SETTINGS),
)


def cnn_with_gaussian_biases(width):
    module = cnn(width)
    nn.init.normal_(module[0].weight, std=1 / 6)
    nn.init.normal_(module[0].bias, std=1 / 6)
    return module


GAUSSIAN = wl.TorchModel(cnn_with_gaussian_biases, width=16)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_kernels_are_those_of_wide_modules():
    """The first layer is uniform, so there is no closed form."""
    model = wl.TorchModel(mlp, width=512)
    both, draws = wl.kernels(model, X), {"nngp": [], "ntk": []}
    torch.manual_seed(0)
    for _ in range(200):
        first, _, second = mlp(512).double().requires_grad_(False)
        hidden = first(torch.tensor(X)).relu().numpy()
        slopes = (hidden > 0) * second.weight.numpy()
        draws["nngp"].append(hidden @ hidden.T / (3 * 512))
        draws["ntk"].append(hidden @ hidden.T + 1 + slopes @ slopes.T * (X @ X.T + 1))
    for name, values in draws.items():
        errors = (getattr(both, name) - np.mean(values, axis=0)) / stats.sem(values)
        assert np.abs(errors).max() < 5


def test_kernels_take_the_modules_layout():
    expected = wl.kernels(LIMIT, last(IMAGES), last(TESTS))
    close(wl.nngp(GAUSSIAN, torch.tensor(IMAGES), TESTS), expected.nngp)
    close(wl.ntk(GAUSSIAN, IMAGES, TESTS), expected.ntk)
    close(wl.layer_kernels(GAUSSIAN, IMAGES, TESTS)[-1].nngp, expected.nngp)
    draws = wl.sample_limit(GAUSSIAN, IMAGES, 3, rng=0)
    close(draws, wl.sample_limit(LIMIT, last(IMAGES), 3, rng=0))


@pytest.mark.parametrize("inducing", [None, 3, IMAGES[:3] + 1])
def test_a_posterior_keeps_the_layout(inducing):
    found = pickle.loads(pickle.dumps(wl.posterior(GAUSSIAN, IMAGES, Y, inducing=inducing)))
    inducing = last(inducing) if np.ndim(inducing) else inducing
    expected = wl.posterior(LIMIT, last(IMAGES), Y, inducing=inducing)
    close(found.predict(TESTS).mean, expected.predict(last(TESTS)).mean)
    close(found.sample(TESTS, 2, rng=0), expected.sample(last(TESTS), 2, rng=0))
    with pytest.raises(wl.InputError, match="x_test has 3 × 3 × 2 features"):
        found.predict(TESTS[..., :2])


def test_flow_and_tuning(caplog):
    found = pickle.loads(pickle.dumps(wl.gradient_flow(GAUSSIAN, IMAGES, Y)))
    expected = wl.gradient_flow(LIMIT, last(IMAGES), Y)
    close(found.predict(TESTS, time=3).mean, expected.predict(last(TESTS), time=3).mean)
    tuned = wl.tune(GAUSSIAN, IMAGES, Y, noise_variance=0.5)
    again = wl.posterior(tuned.net, last(IMAGES), Y, noise_variance=0.5)
    close(again.log_marginal_likelihood, tuned.log_marginal_likelihood)
    assert "with channels last" in caplog.text


def test_scikit_learn():
    pytest.importorskip("sklearn")
    from sklearn.gaussian_process import GaussianProcessRegressor

    from widelimit.sklearn import NetworkKernel, NetworkRegressor

    found = pickle.loads(pickle.dumps(NetworkRegressor(GAUSSIAN).fit(IMAGES, Y)))
    close(found.predict(TESTS), NetworkRegressor(LIMIT).fit(last(IMAGES), Y).predict(last(TESTS)))
    widths = []
    counting = wl.TorchModel(lambda n: widths.append(n) or GAUSSIAN.make(n), width=16)
    kernels = [NetworkKernel(net, image_shape=(3, 3, 3)) for net in (counting, LIMIT)]
    ours, theirs = IMAGES.reshape(6, -1), last(IMAGES).reshape(6, -1)
    close(kernels[0](ours, eval_gradient=True)[1], kernels[1](theirs, eval_gradient=True)[1])
    close(kernels[0].diag(ours), kernels[1].diag(theirs))
    built = len(widths)
    GaussianProcessRegressor(2 * kernels[0], optimizer=None).fit(ours, Y).predict(ours)
    assert len(widths) == built
    # Its hyperparameters are asked for before it has seen any input.
    close(np.exp(NetworkKernel(wl.TorchModel(mlp, width=16)).theta[1]), 1 / 3)


def test_a_power_of_the_width_is_announced_once(caplog):
    def growing(width):
        module = mlp(width)
        nn.init.normal_(module[2].weight, std=0.02)
        return module

    with caplog.at_level(logging.WARNING, "widelimit"):
        usual = wl.nngp(wl.TorchModel(mlp, width=32), X)
        assert not caplog.records
        close(wl.nngp(wl.TorchModel(growing, width=32), X), usual * 3 * 32 * 0.02**2)
    assert len(caplog.records) == 1 and "grow as width^0.5" in caplog.text


@pytest.mark.parametrize(
    ("make", "x", "words"),
    [
        (lambda n: cnn(n).insert(2, nn.MaxPool2d(2)), IMAGES, "MaxPool2d"),
        (lambda n: nn.Embedding(4, n), [[1], [2]], "token ids"),
        (mlp, {"input": X}, "one tensor"),
        (lambda n: nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, n)), Y, "axis of features"),
    ],
)
def test_a_model_that_does_not_convert_is_pointed_to_sampling(make, x, words):
    with pytest.raises(wl.NotCoveredError, match=f"{words}.*estimate_nngp") as refusal:
        wl.nngp(wl.TorchModel(make, width=16), x)
    assert "as a TorchModel" not in str(refusal.value)


def test_inputs_that_do_not_fit_are_not_taken_for_a_model_without_a_limit():
    with pytest.raises(wl.InputError, match="own layout") as refusal:
        wl.nngp(wl.TorchModel(mlp, width=16), X[:, :2])
    assert "estimate_nngp" not in str(refusal.value)
    whole = np.eye(3, dtype=int)
    close(*(wl.nngp(wl.TorchModel(mlp, width=16), x) for x in (whole, whole * 1.0)))
