"""The differentiable rules and the compiled engine are held to each other, here in NumPy."""

import importlib

import numpy as np
import pytest
from activations import EVERY_ACTIVATION, awkward_rows
from bodies import BODIES, build
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit import differentiable, layers
from widelimit._networks.activations import BUILT_IN
from widelimit.differentiable import _libraries


def assert_same(net, x, x2=None, tolerance=1e-9, **options):
    """Relative to the variances, as the compiled engine promises."""
    found, wanted = (each.kernels(net, x, x2, **options) for each in (differentiable, wl))
    for kind in ("nngp", "ntk"):
        value, exact = getattr(found, kind), getattr(wanted, kind)
        scale = np.abs(exact).max()
        if exact.ndim == 2 and x2 is None:
            scale = np.sqrt(np.outer(exact.diagonal(), exact.diagonal())) + 1e-20 * scale
        assert value.shape == exact.shape
        assert (np.abs(value - exact) <= tolerance * scale).all(), kind


@pytest.mark.parametrize("name", [name for name in BODIES if name != "other laws"])
def test_every_layer(name):
    net, x = build(name)
    assert_same(net, x)
    assert_same(net, x[:2], np.concatenate([x, 0 * x[:1]]))


@pytest.mark.parametrize("name", ["pooled dropout", "transformer", "graph", "transposed"])
def test_kept_positions(name):
    _, body = BODIES[name]
    net, x = layers.Sequential(*body[:-1]), build(name)[1]
    assert_same(net, x, keep_positions=True)
    assert_same(net, x[:2], x, keep_positions=True)


def test_no_built_in_activation_is_missing():
    assert {each.name for each in EVERY_ACTIVATION} >= set(BUILT_IN)


@pytest.mark.parametrize("f", EVERY_ACTIVATION, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"bias_variance": 0.3}, {"parameterization": "standard"}],
    ids=["plain", "biases", "standard"],
)
def test_every_activation_on_equal_opposite_and_blank_rows(f, options):
    assert_same(wl.MLP([8, 8], activation=f, weight_variance=0.7, **options), awkward_rows())


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus", "silu", "elu", "hardtanh", "gelu"])
@given(
    scale=st.floats(-3, 2.5), ratio=st.floats(-2, 0), angle=st.floats(-5, 0.4), flip=st.booleans()
)
def test_any_variances_and_angle(name, scale, ratio, angle, flip):
    angle, length = 10**angle, (-1) ** flip * 10**ratio
    x = 10**scale * np.array([[1, 0], [length * np.cos(angle), length * np.sin(angle)]])
    assert_same(wl.MLP([8], activation=name), x)


@pytest.mark.parametrize("scale", [1e-15, 1e-9, 1e-4, 1e5])
@pytest.mark.parametrize("name", ["elu", "hardtanh", "sin"])
def test_tiny_and_huge_inputs(name, scale, rng):
    assert_same(wl.MLP([8, 8], activation=name), scale * rng.normal(size=(3, 5)))


@pytest.mark.parametrize("name", ["sign", "erf", "sin", "relu"])
def test_equal_rows_stay_equal_in_a_deep_chaotic_network(name, rng):
    x = rng.random((3, 784))
    net = wl.MLP([8] * 60, activation=name, weight_variance=9 if name != "relu" else 2)
    assert_same(net, x, x[::-1])


@pytest.mark.parametrize(
    "name", ["stack", "pooled dropout", "transformer", "graph", "zero weights"]
)
def test_blocks_change_nothing(name, rng, monkeypatch):
    net, x = build(name)
    x = rng.normal(size=(11, *x.shape[1:]))
    monkeypatch.setattr(_libraries, "_ENTRIES_ON_CPU", 9 * x[0, ..., 0].size ** 2)
    assert_same(net, x)
    assert_same(net, x, x[:4])


@pytest.mark.parametrize(
    ("net", "error", "message"),
    [
        (build("other laws")[0], wl.NotCoveredError, "rademacher parameters"),
        (wl.MLP([8], activation=wl.custom_activation(np.arctan)), wl.NotCoveredError, "built-in"),
        (wl.MLP([8] * 9, activation="exp", weight_variance=9), wl.FloatRangeError, "overflows"),
    ],
)
def test_refusals(net, error, message):
    importlib.import_module("widelimit.compat.stax")  # Its rules for JAX must change nothing here.
    with pytest.raises(error, match=message):
        differentiable.nngp(net, np.ones((2, 4)))


def test_an_approximate_term_is_announced():
    gain = layers.Scale(2, trainable=True)
    net = layers.Sequential(layers.Dense(8), gain, layers.Nonlinearity("erf"), layers.Dense(1))
    with pytest.warns(wl.AccuracyWarning, match="gains"):
        differentiable.ntk(net, np.ones((2, 4)))
    with pytest.warns(wl.AccuracyWarning):
        assert_same(net, awkward_rows())
