import itertools

import numpy as np
import pytest
from cases import assert_agrees
from scipy import stats

import widelimit as wl

CUT = stats.truncnorm(-2, 2)
DRAW = {
    "uniform": lambda rng, shape: rng.uniform(-np.sqrt(3), np.sqrt(3), shape),
    "rademacher": lambda rng, shape: rng.choice([-1.0, 1.0], shape),
    "truncated_normal": lambda rng, shape: CUT.ppf(rng.random(shape)) / CUT.std(),
}
X = np.array([[1.0, 1, 1], [2, 0, 0], [1, -1.5, 0.5]])


def assert_mean_of_products(found, terms):
    """Within five standard errors, and the documented 1e-3."""
    error = stats.sem(terms, axis=0)
    assert (np.abs(found - terms.mean(axis=0)) < 5 * error + 1e-3 * found.max()).all()


def outer(rows):
    return rows[:, :, None] * rows[:, None, :]


def test_rademacher_weights_are_enumerated():
    z = np.array(list(itertools.product([-1, 1], repeat=3))) @ X.T / np.sqrt(3)
    found = wl.kernels(wl.MLP([8], activation="tanh", weights="rademacher"), X)
    assert found.nngp[0, 0] == pytest.approx(0.4239, abs=1e-4)  # Gaussian weights give 0.3943.
    assert_agrees(found.nngp, outer(np.tanh(z)).mean(axis=0), 1e-14)
    assert_agrees(found.ntk - found.nngp, X @ X.T / 3 * outer(np.cosh(z) ** -2).mean(axis=0), 1e-14)


@pytest.mark.parametrize("name", ["relu", "sign", "hardtanh"])
@pytest.mark.parametrize("unit", [1, 0.1, 1 / 255])
def test_signed_sums_that_fall_on_a_kink_stay_on_it(name, unit, rng):
    f, x = wl.activation(name), rng.integers(0, 4, (6, 9))
    z = np.array(list(itertools.product([-1, 1], repeat=9))) @ x.T / 3
    net = wl.MLP([8], activation=f, weights="rademacher", weight_variance=[unit**-2, 1])
    found = wl.kernels(net, unit * x)
    nngp, slopes = outer(f(z)).mean(axis=0), outer(f.derivative(z)).mean(axis=0)
    assert_agrees(found.nngp, nngp, 1e-14)
    assert_agrees(found.ntk, nngp + x @ x.T / 9 * slopes, 1e-14)


@pytest.mark.parametrize("name", ["relu", "tanh"])
@pytest.mark.parametrize("law", DRAW)
def test_the_first_layer_keeps_its_law(law, name, rng):
    f, draws = wl.activation(name), 400_000
    z = DRAW[law](rng, (draws, 3)) @ X.T * np.sqrt(2 / 3) + 0.5 * DRAW[law](rng, (draws, 1))
    net = wl.MLP([8], activation=f, weights=law, weight_variance=[2, 1], bias_variance=[0.25, 0])
    found = wl.kernels(net, X)
    assert_mean_of_products(found.nngp, outer(f(z)))
    first = 2 * X @ X.T / 3 + 0.25
    assert_mean_of_products(found.ntk, outer(f(z)) + first * outer(f.derivative(z)))


@pytest.mark.parametrize("name", ["relu", "tanh"])
@pytest.mark.parametrize("law", DRAW)
def test_a_later_bias_keeps_its_law(law, name, rng):
    f, draws = wl.activation(name), 400_000
    below = wl.kernels(wl.MLP([8], activation=f), X)
    z = rng.multivariate_normal([0] * 3, below.nngp, draws) + 0.8 * DRAW[law](rng, (draws, 1))
    found = wl.kernels(wl.MLP([8, 8], activation=f, biases=law, bias_variance=[0, 0.64, 0]), X)
    assert_mean_of_products(found.nngp, outer(f(z)))
    assert_mean_of_products(found.ntk, outer(f(z)) + (below.ntk + 0.64) * outer(f.derivative(z)))


@pytest.mark.parametrize("name", ["leaky_relu", "abs", "identity"])
def test_both_slopes_count_in_the_first_layer(name, rng):
    net, x = wl.MLP([8], activation=name, weights="rademacher"), rng.normal(size=(5, 3))
    features = net.activation(x @ np.array([*itertools.product((-1, 1), repeat=3)]).T / 3**0.5)
    np.testing.assert_allclose(wl.nngp(net, x), features @ features.T / 8, atol=1e-14)


@pytest.mark.parametrize("name", ["relu", "leaky_relu"])
def test_a_variance_comes_from_the_same_neurons_as_the_covariances(name, rng):
    """Without biases, doubling an input doubles its features. Other neurons would miss by 1e-5."""
    net, x = wl.MLP([8], activation=name, weights="uniform"), rng.normal(size=(20, 3))
    found = wl.nngp(net, np.vstack([x, 2 * x]))
    np.testing.assert_allclose(found[:20, 20:], 2 * found[:20, :20], rtol=0, atol=1e-13)
    np.testing.assert_allclose(wl.kernels(net, x).nngp, found[:20, :20], rtol=0, atol=1e-13)


def test_zero_inputs_see_the_biases_alone():
    net = wl.MLP([8, 8], activation="tanh", weights="rademacher", bias_variance=[0, 4, 0])
    found = wl.ntk(net, np.zeros((1, 2))).item()
    assert found == pytest.approx(np.tanh(2) ** 2 + 4 / np.cosh(2) ** 4, rel=1e-9)


def test_many_features_are_gaussian_unless_one_dominates(rng):
    net = wl.MLP([8], activation="tanh", weights="uniform")
    x = rng.standard_normal((3, 784))
    assert_agrees(wl.nngp(net, x), wl.nngp(wl.MLP([8], activation="tanh"), x), 1e-12)
    with pytest.warns(wl.AccuracyWarning, match="laws of weights"):
        wl.nngp(net, 28 * np.eye(784)[:3])
