"""`finite_width_corrections`, against closed forms and sampled networks."""

import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit._networks.activations import moment_matrix
from widelimit.layers import Dense, Flatten, Nonlinearity, Residual, Sequential

X = np.array([(1, 1, 1), (1, -1, 0.5), (-0.5, 2, 0)])


def assert_within(found, expected, error, rounding=1e-9):
    assert (np.abs(found - expected) <= 5 * error + rounding).all()


def test_a_linear_network_is_wishart():
    found = wl.finite_width_corrections(wl.MLP([50, 100, 20], activation="identity"), X, rng=0)
    pairs = np.einsum("ac,bd->abcd", found.kernel, found.kernel)
    expected = (pairs + pairs.transpose(0, 1, 3, 2)) * (1 / 50 + 1 / 100 + 1 / 20)
    assert_within(found.covariance, expected, found.covariance_standard_error)
    assert found.covariance_standard_error.max() < 1e-3 * expected.max()
    assert np.abs(found.mean_shift).max() < 1e-9


@pytest.mark.parametrize(
    ("weights", "first"), [("gaussian", 5), ("uniform", 2 * 1.8 - 1), ("rademacher", 1)]
)
def test_relu_on_one_input(weights, first):
    """A layer adds (2 E z⁴ / (E z²)² − 1) / n, and the first one's z is a single weight."""
    net = wl.MLP([100, 200, 400], weight_variance=3, weights=weights)
    found = wl.finite_width_corrections(net, [[2.0]], rng=0)
    relative = first / 100 + 5 / 200 + 5 / 400
    assert_within(found.variance, relative * found.kernel**2, found.variance_standard_error)
    assert found.expansion_parameter == pytest.approx(relative, rel=2e-3)
    assert abs(found.mean_shift / found.kernel) < 1e-10


@pytest.mark.parametrize(("weights", "fourth"), [("gaussian", 3), ("uniform", 1.8)])
def test_the_shift_under_a_square_is_a_fourth_moment(weights, fourth):
    """With f = z², E A_ab = E z_a² z_b², which is a polynomial in the weights' moments."""
    square, width = wl.custom_activation(np.square, derivative=lambda z: 2 * z), 1000
    net, x = wl.MLP([width, width], activation=square, weights=weights), np.array([[1.0], [0.5]])
    found = wl.finite_width_corrections(net, x, rng=0)
    eighth = {"gaussian": 105, "uniform": 9}[weights]
    expected = (fourth * eighth - 3 * fourth**2) / width * (x @ x.T) ** 4
    assert_within(found.mean_shift, expected, found.mean_shift_standard_error, 1e-4 * expected)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu", "weight_variance": 2},
        {"activation": "erf", "weight_variance": [3, 2, 1, 2], "bias_variance": 0.2},
        {"activation": "gelu", "weight_variance": 2, "bias_variance": 0.1},
    ],
    ids=lambda options: options["activation"],
)
def test_against_sampled_kernels(options):
    net = wl.MLP([200, 100, 150], **options)
    found, sampled = (
        wl.finite_width_corrections(net, X, rng=0),
        wl.sample_kernels(net, X, 6000, rng=1),
    )
    changes = (sampled - sampled.mean(axis=0)).reshape(-1, 9)
    products = changes[:, :, None] * changes[:, None]
    covariance = found.covariance.reshape(9, 9)
    higher_orders = found.expansion_parameter * np.abs(covariance)
    assert_within(covariance, products.mean(axis=0), stats.sem(products), higher_orders)
    np.testing.assert_allclose(covariance.diagonal(), found.variance.ravel(), rtol=1e-10)


@pytest.mark.parametrize("activation", ["relu", "erf", "gelu"])
def test_the_shift_against_sampled_kernels(activation):
    """The last layer is averaged exactly, and the noise of the first is regressed out."""
    options = {"activation": activation, "weight_variance": 2, "bias_variance": 0.1}
    net, below = wl.MLP([100, 100], **options), wl.MLP([100], **options)
    found, sampled = (
        wl.finite_width_corrections(net, X, rng=0),
        wl.sample_kernels(below, X, 8000, rng=1),
    )
    changes = (2 * moment_matrix(net.activation, sampled) + 0.1 - found.kernel).reshape(-1, 9)
    noise = (sampled - wl.nngp(below, X)).reshape(-1, 9)
    controlled = changes - noise @ np.linalg.lstsq(noise - noise.mean(axis=0), changes)[0]
    shift, error = found.mean_shift.ravel(), stats.sem(controlled)
    higher_orders = found.expansion_parameter * np.abs(shift).max()
    assert_within(shift, controlled.mean(axis=0), error, higher_orders)
    assert np.abs(shift).max() > 20 * error.max()


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_nearly_equal_rows_have_the_shift_of_equal_ones(activation):
    net = wl.MLP([1000] * 6, activation=activation, weight_variance=2, bias_variance=0.1)
    x = 1 + np.outer(np.geomspace(1e-7, 1e-3, 13), [1, 0, 0])
    found = wl.finite_width_corrections(net, x, effort=0.1, rng=0)
    assert np.ptp(found.mean_shift) < 1e-3 * found.variance.max()


def test_the_weights_law_turns_the_shift_around():
    options = {"activation": "tanh", "weight_variance": 2}
    net = wl.MLP([12, 12], weights="rademacher", **options)
    found, sampled = (
        wl.finite_width_corrections(net, X, rng=0),
        wl.sample_kernels(net, X, 80_000, rng=1),
    )
    error, higher_orders = stats.sem(sampled), found.expansion_parameter * np.abs(found.mean_shift)
    assert_within(found.mean_shift, sampled.mean(axis=0) - found.kernel, error, higher_orders)
    gaussian = wl.finite_width_corrections(wl.MLP([12, 12], **options), X, rng=0)
    assert found.mean_shift[0, 0] - gaussian.mean_shift[0, 0] > 20 * error[0, 0]


def test_neurons_keep_their_own_bias_and_the_result_says_what_is_assumed():
    """The second layer is its bias alone, so A is a mean of 50 squares of uniform numbers."""
    options = {"weight_variance": [1, 0, 1], "bias_variance": 1, "weights": "uniform"}
    found = wl.finite_width_corrections(
        wl.MLP([50, 50], activation="identity", **options), X, rng=0
    )
    assert_within(found.variance, 0.8 / 50, found.variance_standard_error)
    assert "as if the uniform biases were Gaussian" in found.method


def test_one_hidden_layer_is_exact_at_any_width():
    net = wl.MLP([2], activation="abs", weights="rademacher", bias_variance=0.5)
    signs = np.array(list(itertools.product([-1, 1], repeat=4)))
    outputs = np.abs(signs[:, :3] @ X.T / 3**0.5 + signs[:, 3:] * 0.5**0.5)
    expected = np.cov((outputs[:, :, None] * outputs[:, None]).reshape(16, 9).T, bias=True) / 2
    found = wl.finite_width_corrections(net, X, rng=0)
    assert_within(
        found.covariance.ravel(), expected.ravel(), found.covariance_standard_error.ravel()
    )
    assert found.method.startswith("exact") and not found.mean_shift.any()


def test_the_standard_errors_are_the_spread_over_seeds():
    net = wl.MLP([64, 64], weight_variance=2)
    runs = [
        wl.finite_width_corrections(net, X, effort=0.1, rng=seed, workers=1) for seed in range(25)
    ]
    for name in ("mean_shift", "variance"):
        values, errors = (
            np.array([getattr(run, name + suffix)[0, 1] for run in runs])
            for suffix in ("", "_standard_error")
        )
        assert abs(values.std(ddof=1) / np.sqrt(np.mean(errors**2)) - 1) < 4 / np.sqrt(2 * 24)


def test_the_expansion_parameter_has_the_size_of_what_is_left_out():
    found = wl.finite_width_corrections(wl.MLP([64] * 4, weight_variance=2), X[:1], rng=0)
    exact = ((1 + 5 / 64) ** 4 - 1) * found.kernel**2
    assert 0.25 < (exact / found.variance - 1).item() / found.expansion_parameter < 1


@settings(max_examples=10)
@given(st.sampled_from(["relu", "erf", "sin", "sign"]), st.integers(0, 3), st.floats(0.1, 3))
def test_covariances_are_covariances_and_fall_with_width(activation, depth, scale):
    x = np.vstack([scale * X[:2], np.zeros(3), scale * X[0], 2 * scale * X[0]])
    narrow, wide = (
        wl.finite_width_corrections(
            wl.MLP([n] * depth, activation=activation), x, effort=0.1, rng=0, workers=1
        )
        for n in (100, 1000)
    )
    matrix = narrow.covariance.reshape(25, 25)
    assert np.linalg.eigvalsh(matrix).min() >= -1e-12 * matrix.max()
    assert (narrow.covariance[0] == narrow.covariance[3]).all() and not narrow.covariance[2].any()
    np.testing.assert_allclose(narrow.mean_shift, 10 * wide.mean_shift, atol=1e-9)
    np.testing.assert_allclose(narrow.variance, 10 * wide.variance, atol=1e-12)


def test_one_seed_gives_one_result_that_pickles_and_is_strict_json():
    stack = Sequential(Flatten(), *[Dense(32), Nonlinearity("erf")] * 2, Dense(1))
    found = wl.finite_width_corrections(stack, X[..., None], effort=0.1, rng=3, workers=1)
    loaded = pickle.loads(pickle.dumps(found))
    with ThreadPoolExecutor(2) as pool:
        net = wl.MLP([32, 32], activation="erf")
        other = wl.finite_width_corrections(net, X, effort=0.1, rng=3, executor=pool)
    assert found.to_dict() == other.to_dict() == loaded.to_dict()
    assert (
        np.shape(json.loads(json.dumps(found.to_dict(), allow_nan=False))["covariance"]) == (3,) * 4
    )
    assert "first order" in repr(found)


def test_many_rows_get_all_but_the_covariance(rng):
    net, x = wl.MLP([64, 64], weight_variance=2), rng.normal(size=(101, 5))
    many, two = (wl.finite_width_corrections(net, rows, effort=0.5, rng=0) for rows in (x, x[-2:]))
    error = many.mean_shift_standard_error[-2:, -2:] + two.mean_shift_standard_error
    assert_within(many.mean_shift[-2:, -2:], two.mean_shift, error)
    assert many.to_dict()["covariance"] is None
    with pytest.raises(wl.ResourceError, match="at most 100 inputs"):
        _ = many.covariance


def test_what_cannot_be_trusted_warns_or_is_refused():
    with pytest.warns(wl.AccuracyWarning, match="expansion parameter"):
        wl.finite_width_corrections(wl.MLP([4, 4]), X, effort=0.1, rng=0)
    with pytest.warns(wl.AccuracyWarning, match="rare neurons"):
        wl.finite_width_corrections(wl.MLP([4], activation="exp"), 4 * X, effort=0.1, rng=0)
    with pytest.raises(wl.NotCoveredError, match="sample_kernels"):
        wl.finite_width_corrections(Sequential(Dense(4), Residual(Dense(4)), Dense(1)), X)
    for scale in (1e-100, 1e100):
        with pytest.raises(wl.FloatRangeError, match="Rescale"):
            wl.finite_width_corrections(wl.MLP([64]), scale * X, effort=0.1, rng=0)
    with pytest.raises(wl.InputError, match="effort"):
        wl.finite_width_corrections(wl.MLP([64]), X, effort=0)
