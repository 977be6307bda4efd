"""An MLP, and the Sequential of the same layers, get the same answers and the same refusals."""

import numpy as np
import pytest
from cases import assert_agrees

import widelimit as wl
from widelimit.layers import Dense, Flatten, Nonlinearity, Sequential
from widelimit.sklearn import NetworkClassifier, NetworkKernel, NetworkRegressor

SETTINGS = [
    {},
    {"depth": 2, "kernel": "ntk"},
    {"activation": "relu", "weight_variance": 3.0, "bias_variance": 0.5},
]


def spellings(**options):
    options = {"bias_variance": 0.2, "parameterization": "standard", **options}
    layers = Sequential(Dense(8, **options), Nonlinearity("erf"), Dense(1, **options))
    return wl.MLP([8], activation="erf", **options), layers


@pytest.fixture
def table(rng):
    x = rng.normal(size=(20, 3))
    return x, np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=20)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize("kind", [NetworkRegressor, NetworkClassifier])
def test_the_estimators(kind, tune, settings, table):
    x, y = table
    y, method = (y, "predict") if kind is NetworkRegressor else (y > 0, "predict_proba")
    mlp, layers = (kind(net, tune=tune, **settings).fit(x, y) for net in spellings())
    assert_agrees(getattr(layers, method)(x + 1), getattr(mlp, method)(x + 1), 1e-10)
    assert (layers.feature_scales_ is not None) == tune
    np.testing.assert_array_equal(layers.feature_scales_, mlp.feature_scales_)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("trainable", [True, "weights"])
def test_the_kernel(trainable, settings, table):
    mlp, layers = (NetworkKernel(net, **settings) for net in spellings(trainable=trainable))
    for found, expected in zip(
        *(each(table[0], None, True) for each in (layers, mlp)), strict=True
    ):
        assert_agrees(found, expected, 1e-10)


def test_tune_and_posterior(table):
    mlp, layers = (wl.tune(net, *table, depths=[2], kernel="ntk") for net in spellings())
    assert layers.to_dict() == mlp.to_dict()
    mlp, layers = (wl.posterior(net, *table).predict(table[0]) for net in spellings())
    assert layers.to_dict() == mlp.to_dict()


@pytest.mark.parametrize(
    ("settings", "message"), [({"depth": -1}, "depth must be"), ({"activation": "x"}, "Unknown")]
)
def test_refusals(settings, message, table):
    for net in spellings():
        with pytest.raises(wl.InputError, match=message):
            NetworkRegressor(net, **settings).fit(*table)


def test_layers_of_two_parameterizations_are_no_mlp(table):
    net = Sequential(Dense(8, parameterization="standard"), Nonlinearity("erf"), Dense(1))
    with pytest.raises(wl.InputError, match="need an MLP"):
        NetworkKernel(net, kernel="ntk", depth=2)(table[0])
    with pytest.raises(wl.InputError, match="needs an MLP"):
        wl.tune(net, *table, depths=[2])


def test_a_stack_that_flattens_images_keeps_doing_so_at_another_depth():
    x = np.random.default_rng(0).normal(size=(5, 4))
    net = Sequential(Flatten(), Dense(8), Nonlinearity("relu"), Dense(1))
    found = NetworkKernel(net, depth=2, image_shape=(2, 2, 1))(x)
    assert found == pytest.approx(wl.nngp(wl.MLP([8, 8]), x))
