import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
from scipy import integrate, special, stats

import widelimit as wl
from widelimit import layers
from widelimit._networks.activations.base import BUILT_IN

X = np.array([[1.0, -2.0, 0.5]])


def explicit_outputs(net, draws, rng):
    values = np.tile(X, (draws, 1))
    for place, width in enumerate((*net.hidden, 1)):
        features = net.activation(values) if place else values
        weights = rng.normal(size=(draws, features.shape[1], width))
        values = np.einsum("di,dij->dj", features, weights)
        values *= math.sqrt(net.weight_variances[place] / features.shape[1])
        values += math.sqrt(net.bias_variances[place]) * rng.normal(size=values.shape)
    return values[:, 0]


@pytest.mark.parametrize("name", [*sorted(BUILT_IN), "custom"])
def test_quantiles_are_those_of_explicit_networks(name):
    f = wl.custom_activation(np.arctan) if name == "custom" else name
    net = wl.MLP([8, 6] if name in ("relu", "tanh") else [4], activation=f, bias_variance=0.05)
    outputs = explicit_outputs(net, 100_000, np.random.default_rng(0))
    ranks = np.array([0.001, 0.2, 0.6, 0.95, 0.999])
    found = (outputs[:, None] <= wl.transport_map(net, X).quantile(ranks)).mean(axis=0)
    assert (abs(found - ranks) < 4.5 * np.sqrt(ranks * (1 - ranks) / len(outputs))).all()


def test_two_linear_neurons_give_the_laplace_law_far_into_its_tail():
    found = wl.transport_map(wl.MLP([2], activation="identity"), X)
    z = np.array([1e-3, 0.5, 3, 8, 15, 30])
    expected = -(special.log_ndtr(-z) + math.log(2)) / math.sqrt(2)
    slopes = np.exp(stats.norm.logpdf(z) - special.log_ndtr(-z)) / math.sqrt(2)
    unit = found.deviation
    np.testing.assert_allclose(found(unit * z), unit * expected, rtol=1e-6)
    np.testing.assert_allclose(found.derivative(unit * z), slopes, rtol=1e-5)
    np.testing.assert_allclose(found.inverse(-unit * expected), -unit * z, rtol=1e-6)
    with pytest.warns(wl.AccuracyWarning, match="extrapolated"):
        assert found(30 * unit) < found(1e6) < np.inf


def test_one_relu_neuron_is_dead_half_the_time():
    found = wl.transport_map(wl.MLP([1]), X)
    flat = found.deviation * np.array([-0.67, 0, 0.3, 0.67])  # The quartile is at 0.6745.
    assert found.atom == pytest.approx(0.5, rel=1e-9)
    assert not found(flat).any()
    assert not found.derivative(flat).any()
    assert found.inverse(0) == 0
    for y in (0.01, 1, 10):  # A product of two normals has the density K₀(|y|)/π.
        above = integrate.quad(special.k0, y / math.sqrt(2), np.inf, epsabs=0)[0] / (2 * math.pi)
        assert found.quantile(1 - above) == pytest.approx(y * found.deviation, rel=1e-6)


@pytest.mark.parametrize(
    "net",
    [
        wl.MLP([2, 3]),
        wl.MLP([2, 2], bias_variance=1e-12),
        wl.MLP([256] * 200, weight_variance=2),
        wl.MLP([16, 16], activation="tanh", bias_variance=0.1),
    ],
)
def test_its_cost_is_the_distance_and_its_parts_agree(net):
    found = wl.transport_map(net, X)
    z = found.deviation * np.linspace(-8.4, 8.4, 200_001)
    images, slopes = found(z), found.derivative(z)
    density = stats.norm.pdf(z, scale=found.deviation)
    cost = integrate.trapezoid((images - z) ** 2 * density, z)
    assert math.sqrt(cost) == pytest.approx(wl.distance(net, X).value, rel=1e-6)
    assert (np.diff(images) >= 0).all()
    outer = abs(z) > 1.5 * found.deviation
    np.testing.assert_allclose(slopes[outer][1:-1], np.gradient(images, z)[outer][1:-1], rtol=1e-5)
    np.testing.assert_allclose(found.inverse(images[outer]), z[outer], rtol=1e-7)


@pytest.mark.parametrize("width", [10**6, 10**9])
def test_a_wide_network_follows_its_kurtosis(width):
    found, z = wl.transport_map(wl.MLP([width] * 2), X), np.array([0.5, 1, 3, 6])
    moved = found(found.deviation * z) / found.deviation - z
    np.testing.assert_allclose(moved, 30 / width * (z**3 - 3 * z) / 24, rtol=1e-3)


@pytest.mark.parametrize(
    ("net", "x"), [(wl.MLP([]), X), (wl.MLP([8]), 0 * X), (wl.MLP([8], activation="sign"), X)]
)
def test_a_network_with_the_limits_law_has_the_identity(net, x):
    found, z = wl.transport_map(net, x), np.array([[-2.0, 0], [0.5, 3]])
    for each in (found(z), found.inverse(z), z * found.derivative(z)):
        np.testing.assert_allclose(each, z, rtol=1e-12)


def test_it_is_a_result_whichever_way_the_network_is_written():
    found = wl.transport_map(wl.MLP([8]), X)
    stack = layers.Sequential(layers.Dense(8), layers.Nonlinearity("relu"), layers.Dense(3))
    stored = pickle.dumps(found)
    assert b"widelimit._" not in stored
    assert b"scipy" not in stored
    assert found(1.5) == wl.transport_map(stack, X)(1.5) == pickle.loads(stored)(1.5)
    assert isinstance(found(1), float)
    assert isinstance(found.derivative(1), float)
    assert found([]).shape == (0,)
    assert json.loads(json.dumps(found.to_dict()))["atom"] == pytest.approx(2**-8)
    assert repr(found).startswith("TransportMap(deviation=0.9354, atom=0.00391")
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.atom = 0


def test_refusals_give_their_reasons():
    residual = layers.Residual(layers.Nonlinearity("relu"), layers.Dense(4))
    for net, x, reason in [
        (wl.MLP([4]), np.eye(2), "one row"),
        (wl.MLP([4], weights="uniform"), X, "default law"),
        (layers.Sequential(layers.Dense(4), residual, layers.Dense(1)), X, "plain stack"),
    ]:
        with pytest.raises(wl.NotCoveredError, match=reason):
            wl.transport_map(net, x)
    found = wl.transport_map(wl.MLP([4]), X)
    with pytest.raises(wl.InputError, match="finite"):
        found(np.nan)
    with pytest.raises(wl.FloatRangeError, match="units"):
        found.derivative(1e300)
    with pytest.raises(wl.InputError, match="below 1"):
        found.quantile(1)
