"""`trained_distance` against reference values, exact distances and a plain ensemble."""

import functools
import itertools
import json

import numpy as np
import pytest
from cases import TESTS, assert_agrees, safe_learning_rate
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import widelimit as wl
from widelimit._distance.trained import quantiles
from widelimit.layers import Dense, Flatten, Nonlinearity, Sequential

CASES = json.loads((TESTS / "reference" / "after_data.json").read_text())["trained"]
X = np.array([[1.0, 1.0, 1.0], [1.0, -1.0, 0.5], [-0.5, 2.0, 0.0], [0.0, 1.0, -1.0]])
Y, TESTS_X = np.array([1.5, -1.0, 0.5, 2.0]), np.array([[2.0, 0.5, -1.0], [-1.0, -1.0, 1.5]])
SHALLOW = wl.MLP([12], weight_variance=2.0)
STEPS, RATE = 6, 0.2


def train(net, y=Y, x=X, x_test=TESTS_X, **options):
    defaults = {"steps": STEPS, "learning_rate": RATE, "effort": 0.01, "rng": 0, "workers": 1}
    return wl.trained_distance(net, x, y, x_test, **defaults | options)


def assert_within(value, expected, error, reach=4):
    assert (np.abs(value - np.asarray(expected)) < reach * error).all()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_values(case):
    data = case["y"], case["x_train"], case["x_test"]
    schedule = {name: case[name] for name in ("steps", "learning_rate")}
    found = train(wl.MLP(**case["network"]), *data, **schedule, effort=1)
    assert_agrees(found.limit_mean, case["limit"]["mean"], 1e-8)
    assert_agrees(found.limit_variance, case["limit"]["variance"], 1e-8)
    for ours, theirs in (("mean",) * 2, ("variance",) * 2, ("row_coupling", "coupling_rms")):
        error = np.hypot(getattr(found, f"{ours}_error"), case["finite"][f"{theirs}_se"])
        assert_within(getattr(found, ours), case["finite"][theirs], error)
    # The errors are small enough to tell the finite network from its limit.
    assert (np.abs(found.mean - found.limit_mean) > 10 * found.mean_error).any()
    couplings = np.square(case["finite"]["coupling_rms"]) / case["limit"]["variance"]
    assert_within(found.coupling, np.sqrt(couplings.mean()), found.coupling_error)


@functools.cache
def plain_ensemble(draws=150_000):
    """SHALLOW's trained outputs at the tests, and its mean losses, by hand."""
    generator, width = np.random.default_rng(1), 12
    first, last = generator.normal(size=(draws, 3, width)), generator.normal(size=(draws, width, 1))
    inner, outer, losses = np.sqrt(2 / 3), np.sqrt(2 / width), []
    for _ in range(STEPS):
        features = np.maximum(inner * X @ first, 0)
        residuals = outer * features @ last - Y[:, None]
        losses.append((residuals**2).mean(axis=(1, 2)) / 2)
        first -= RATE / 4 * inner * outer * X.T @ (residuals * last.mT * (features > 0))
        last -= RATE / 4 * outer * features.mT @ residuals
    return (outer * np.maximum(inner * TESTS_X @ first, 0) @ last)[..., 0], np.array(losses).T


@pytest.mark.slow
def test_errors_cover_a_plain_ensemble_over_seeds():
    outputs, _ = plain_ensemble()
    results = [train(SHALLOW, effort=0.03, rng=seed) for seed in range(100)]
    scores = (np.sort(outputs, axis=0) - results[0].limit_mean) / results[0].limit_variance ** 0.5
    normal = stats.norm.ppf((np.arange(len(scores)) + 0.5) / len(scores))
    truth = np.sqrt(np.mean((scores - normal[:, None]) ** 2))
    values, errors = np.array([(each.relative, each.standard_error) for each in results]).T
    covered = {
        "interval": [each.lower <= truth <= each.upper for each in results],
        "relative": np.abs(values - truth) < 2 * errors,
        "mean": [abs(each.mean - outputs.mean(0)) < 2 * each.mean_error for each in results],
        "variance": [
            abs(each.variance - outputs.var(0)) < 2 * each.variance_error for each in results
        ],
    }
    # Three binomial standard errors below 95%.
    assert {name for name, hits in covered.items() if np.mean(hits) < 0.885} == set()
    assert 0.8 < errors.mean() / values.std() < 1.6


def test_training_curves_match_a_plain_ensemble():
    _, losses = plain_ensemble()
    found = train(SHALLOW, effort=0.5)
    assert_within(found.loss[:-1], losses.mean(axis=0), losses.std(axis=0) / found.networks**0.5)
    assert found.loss_curves.shape == (16, STEPS + 1)


@pytest.mark.parametrize(
    ("activation", "hidden"), [("relu", [3]), ("tanh", [4, 4]), ("relu", [200])]
)
def test_without_steps_it_is_the_exact_distance_at_one_input(activation, hidden):
    net = wl.MLP(hidden, activation=activation, weight_variance=2.0, bias_variance=0.1)
    found = train(net, x_test=TESTS_X[:1], steps=0, effort=0.3)
    exact = wl.distance(net, TESTS_X[:1]).relative
    assert_within(found.relative, exact, found.standard_error)
    assert found.standard_error < exact / 5


def test_another_law_without_steps_matches_a_plain_sample():
    net = wl.MLP([3], weights="uniform", activation="tanh")
    found = train(net, x_test=TESTS_X[:1], steps=0, effort=0.3)
    scores = np.sort(wl.sample(net, TESTS_X[:1], 400_000, rng=1).ravel())
    normal = stats.norm.ppf((np.arange(len(scores)) + 0.5) / len(scores))
    truth = np.sqrt(np.mean((scores / found.limit_variance**0.5 - normal) ** 2))
    assert_within(found.relative, truth, np.hypot(found.standard_error, len(scores) ** -0.5))


@given(
    st.integers(0, 30),
    st.floats(0.05, 3.9),
    st.integers(1, 3),
    st.sampled_from(["ntk", "standard"]),
    st.sampled_from([True, "weights", "biases"]),
)
def test_a_linear_layer_is_its_limit(steps, share, outputs, parameterization, trainable):
    options = {"parameterization": parameterization, "trainable": trainable}
    net = wl.MLP([], outputs=outputs, bias_variance=0.3, **options)
    x, y = np.c_[X, X[::-1] ** 2], np.cos(np.outer(Y, np.arange(outputs)))
    rate = share * safe_learning_rate(net, x)
    found = train(net, y, x, np.c_[TESTS_X, TESTS_X], steps=steps, learning_rate=rate)
    assert max(found.upper, found.coupling, found.ntk_error, found.ntk_drift) < 1e-6
    assert found.mean.shape == found.limit_variance.shape == (2, outputs)


def test_the_limit_takes_discrete_steps():
    net, y = wl.MLP([8], outputs=2, bias_variance=0.2), np.c_[Y, -(Y**2)]
    rate = 3 * safe_learning_rate(net, X)  # The fastest mode changes sign in each step.
    found, kernels = train(net, y / 10, learning_rate=rate), wl.kernels(net, np.r_[X, TESTS_X])
    step = np.eye(6) - rate / 8 * np.c_[kernels.ntk[:, :4], np.zeros((6, 2))]
    offset, covariance, losses = np.r_[-y / 10, np.zeros((2, 2))], kernels.nngp, []
    for count in range(STEPS + 1):
        if count:
            offset, covariance = step @ offset, step @ covariance @ step.T
        losses.append(np.mean(offset[:4] ** 2 + covariance.diagonal()[:4, None]) / 2)
    assert_agrees(found.limit_mean, offset[4:], 1e-12)
    assert_agrees(found.limit_variance[:, 1], covariance.diagonal()[4:], 1e-12)
    assert_agrees(found.limit_loss, losses, 1e-12)


def test_small_steps_follow_gradient_flow():
    net, y = wl.MLP([4], outputs=2, bias_variance=0.2), np.c_[Y, -Y]
    found = train(net, y, steps=1000, learning_rate=0.004)
    flow = wl.gradient_flow(net, X, y, learning_rate=0.004).predict(TESTS_X, time=1000)
    assert_agrees(found.limit_mean, flow.mean, 1e-3)
    assert_agrees(found.limit_variance[:, 0], flow.variance, 1e-3)


def test_the_ntk_error_is_that_of_sampled_kernels():
    net = wl.MLP([16, 16], outputs=2, activation="erf", parameterization="standard")
    found = train(net, np.c_[Y, Y], steps=0, learning_rate=0.01, effort=0.25)
    limit = wl.ntk(net, X)
    errors = wl.sample_kernels(net, X, 8000, kind="ntk", rng=1) - limit
    squares = (errors**2).sum(axis=(1, 2)) / (limit**2).sum()
    error = squares.std() * np.sqrt(1 / len(squares) + 1 / found.networks)
    assert_within(found.ntk_error**2, squares.mean(), error)
    assert found.ntk_drift < 1e-12


def test_a_network_that_trains_only_its_last_layer_is_its_own_linearisation():
    found = train(wl.MLP([16, 16], outputs=2, trainable=[False, False, True]), np.c_[Y, -Y])
    assert max(found.linearisation_gap, found.ntk_drift) < 1e-12 < 0.01 < found.coupling


def test_a_flattened_stack_is_the_mlp():
    stack = Sequential(Flatten(), Dense(12), Nonlinearity("relu"), Dense(1))
    found = train(stack, x=X[:, :, None], x_test=TESTS_X[:, :, None])
    assert_agrees(found.row_coupling, train(wl.MLP([12])).row_coupling, 1e-12)


@given(st.lists(st.floats(-5, 5), min_size=2, max_size=4))
def test_coefficients_are_those_of_the_quantile_function(values):
    edges = stats.norm.ppf(np.linspace(0, 1, len(values) + 1)).clip(-12, 12)

    def integrand(z):
        terms = np.arange(quantiles.TERMS)[:, None]
        return (
            special.eval_hermitenorm(terms, z) * stats.norm.pdf(z) / special.factorial(terms) ** 0.5
        )

    cells = [integrate.fixed_quad(integrand, *ends, n=80)[0] for ends in itertools.pairwise(edges)]
    found = quantiles.summarise(np.array(values)[:, None, None])
    assert np.abs(found.coefficients[0, 0] - np.sort(values) @ cells).max() < 1e-10
    assert found.variance[1, 0] == pytest.approx(np.var(values[1:]), abs=1e-12)


def test_a_small_gaussian_sample_is_compared_with_its_own_expectation(rng):
    found = quantiles.summarise(rng.normal(0, 2, (64, 1, 2000))).coefficients[0]
    expected = quantiles.gaussian_summary(np.array([4.0]), 64).coefficients[0]
    assert_within(found.mean(axis=0), expected, stats.sem(found))


@pytest.mark.parametrize(
    ("steps", "message"), [(30, "slow networks"), (400, "relative to a floor")]
)
def test_outputs_that_training_determines_get_a_warning_with_advice_that_works(steps, message):
    net, x = wl.MLP([32], activation="identity"), [[1.0], [2.0]]
    options = {"x": x, "y": [1, 2], "x_test": [[3.0]], "learning_rate": 0.05}
    with pytest.warns(wl.AccuracyWarning, match=f"{message}.*Take fewer steps"):
        found = train(net, steps=steps, tolerance=0.1 if steps > 30 else None, **options)
    assert found.width is None or found.width.upper is None
    assert train(net, steps=3, **options).limit_variance > 1


def test_a_stack_with_unequal_layers_gets_the_width_that_all_share():
    uneven = train(
        wl.MLP([256, 4], weight_variance=2), learning_rate=0.02, tolerance=0.1, effort=0.02
    )
    even = train(wl.MLP([4, 4], weight_variance=2), learning_rate=0.02, effort=0.03)
    found = uneven.width.distances[uneven.width.widths.index(4)]
    assert (
        abs(found - even.relative) < 6 * even.standard_error < abs(uneven.relative - even.relative)
    )
