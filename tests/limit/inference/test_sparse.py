"""`posterior(inducing=...)`, against Titsias's formulas and the exact posterior."""

import json
import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mpmath
import numpy as np
import pytest
from cases import assert_agrees
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

import widelimit as wl
from widelimit._limit.inference import sparse
from widelimit._support.parallel import Runner
from widelimit.layers import Conv, Dense, Dropout, Flatten, Nonlinearity, Sequential

NET = wl.MLP([64, 64], weight_variance=2, bias_variance=0.1)
IMAGE_NET = Sequential(Conv(4, 2, bias_variance=0.1), Nonlinearity("relu"), Flatten(), Dense(1))
DROPOUT_NET = Sequential(Dense(8, bias_variance=0.1), Nonlinearity("relu"), Dropout(0.2), Dense(1))


def titsias(kernel, x, y, z, tests, noise):
    """The mean, the covariance and the bound, from dense matrices."""

    def explained(a, b):
        return kernel(a, z.copy()) @ np.linalg.solve(kernel(z), kernel(z.copy(), b))

    covariance = explained(x, x) + noise * np.eye(len(x))
    weights = np.linalg.solve(covariance, explained(x, tests)).T
    gap = np.trace(kernel(x) - explained(x, x))
    bound = stats.multivariate_normal(cov=covariance).logpdf(y.T) - gap / (2 * noise)
    return weights @ y, kernel(tests) - weights @ explained(x, tests), np.sum(bound), gap / len(x)


@pytest.mark.parametrize(
    ("net", "shape", "kind", "targets"),
    [
        (NET, (4,), "nngp", ()),
        (NET, (4,), "ntk", (3,)),
        (wl.MLP([8], activation="tanh", weight_variance=3, bias_variance=1), (6,), "nngp", (1,)),
        (IMAGE_NET, (3, 3, 2), "nngp", ()),
        (DROPOUT_NET, (4,), "nngp", ()),
    ],
)
def test_titsias_formulas(net, shape, kind, targets, rng, monkeypatch):
    monkeypatch.setattr(sparse, "_BLOCK_ROWS", 32)  # Several tasks, and a short last block.
    monkeypatch.setattr(sparse, "_FEWEST_TASKS", 2)
    x, z, tests = (rng.normal(size=(count, *shape)) for count in (150, 80, 7))
    y = rng.normal(size=(150, *targets))
    fitted = wl.posterior(net, x, y, kernel=kind, noise_variance=0.3, inducing=z)
    mean, covariance, bound, gap = titsias(
        lambda *sides: getattr(wl, kind)(net, *sides), x, y, z, tests, 0.3
    )
    found = fitted.predict(tests, full_covariance=True)
    assert_agrees(found.mean, mean, 1e-9)
    assert_agrees(found.covariance, covariance, 1e-9)
    assert_agrees(fitted.predict(tests).variance, covariance.diagonal(), 1e-9)
    assert fitted.log_marginal_likelihood == pytest.approx(bound, rel=1e-10)
    assert (fitted.inducing, fitted.unexplained_variance) == (80, pytest.approx(gap, rel=1e-8))


@pytest.mark.parametrize("inducing_for", [len, lambda x: 10**6, lambda x: x[::-1], lambda x: 30])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_with_every_distinct_row_inducing_it_is_the_exact_posterior(inducing_for, noise, rng):
    x = np.tile(rng.normal(size=(30, 3)), (2, 1))
    y, tests = np.sin(x[:, 0]), rng.normal(size=(5, 3))
    exact = wl.posterior(NET, x, y, noise_variance=noise)
    found = wl.posterior(NET, x, y, noise_variance=noise, inducing=inducing_for(x))
    assert found.to_dict() == exact.to_dict()
    assert found.predict(tests).to_dict() == exact.predict(tests).to_dict()


@pytest.mark.parametrize(
    ("net", "inputs", "used"),
    [
        (NET, lambda x: np.nextafter(x, 9), 200),  # No row is recognised, so all are summed.
        (wl.MLP([], bias_variance=1), lambda x: 50, 4),  # A linear kernel has rank 4.
    ],
)
def test_the_sums_give_the_exact_posterior_once_nothing_is_left_out(net, inputs, used, rng):
    x, y, tests = rng.normal(size=(200, 3)), rng.normal(size=200), rng.normal(size=(5, 3))
    exact = wl.posterior(net, x, y, noise_variance=0.01)
    found = wl.posterior(net, x, y, noise_variance=0.01, inducing=inputs(x))
    assert (found.inducing, found.regularization) == (used, 0)
    assert found.log_marginal_likelihood == pytest.approx(exact.log_marginal_likelihood, rel=1e-9)
    assert_agrees(found.predict(tests).mean, exact.predict(tests).mean, 1e-9)
    assert_agrees(found.predict(tests).variance, exact.predict(tests).variance, 1e-9)


def test_an_ill_conditioned_kernel_against_mpmath(rng):
    """The inducing kernel's condition number is over 1e9, and its square is beyond float64."""
    net = wl.MLP([8], activation="erf", bias_variance=1)
    x, z = rng.uniform(-1, 1, (60, 1)), np.linspace(-1, 1, 13)[:, None]
    y = np.sin(3 * x[:, 0])
    assert np.linalg.cond(wl.nngp(net, z)) > 1e9
    with mpmath.workdps(50):
        cross, own = (mpmath.matrix(wl.nngp(net, z, each)) for each in (x, z))
        weights = mpmath.lu_solve(cross * cross.T + 1e-6 * own, cross * mpmath.matrix(y))
        expected = np.array((cross.T * weights).tolist(), float)[:, 0]
    found = wl.posterior(net, x, y, noise_variance=1e-6, inducing=z).predict(x)
    assert_agrees(found.mean, expected, 1e-8)


@pytest.mark.parametrize("features", [2, 10])
def test_dividing_by_the_mild_pivots_afterwards_costs_no_accuracy(features, rng):
    x, tests = rng.normal(size=(1500, features)), rng.normal(size=(20, features))
    y, z = np.sin(x.sum(axis=1)), x[:300]
    factor = np.linalg.cholesky(wl.nngp(NET, z))
    own, new = (
        linalg.solve_triangular(factor, wl.nngp(NET, z, each), lower=True) for each in (x, tests)
    )
    weights = np.linalg.lstsq(np.vstack([own.T, 0.01 * np.eye(300)]), np.r_[y, np.zeros(300)])[0]
    found = wl.posterior(NET, x, y, noise_variance=1e-4, inducing=z).predict(tests)
    assert_agrees(found.mean, weights @ new, 1e-8)


@given(st.integers(0, 1000), st.integers(1, 30), st.floats(-3, 1))
def test_the_bound_rises_with_each_inducing_input_up_to_the_evidence(seed, count, log_noise):
    rng, noise = np.random.default_rng(seed), 10**log_noise
    x, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    fewer, more, exact = (
        wl.posterior(NET, x, y, noise_variance=noise, inducing=each).log_marginal_likelihood
        for each in (count, count + 1, None)
    )
    assert fewer < more < exact


def test_a_count_finds_distinct_rows_among_repeats(rng):
    x = np.vstack([np.ones((5000, 2)), rng.normal(size=(30, 2))])
    assert wl.posterior(NET, x, x[:, 0], noise_variance=0.1, inducing=20).inducing == 20


def test_without_noise_it_is_least_squares_and_the_bound_says_nothing(rng):
    x, y = rng.normal(size=(100, 3)), rng.normal(size=100)
    fitted = wl.posterior(NET, x, y, noise_variance=0, inducing=x[:10])
    cross = wl.nngp(NET, x, x[:10])
    assert_agrees(fitted.predict(x).mean, cross @ np.linalg.lstsq(cross, y)[0], 1e-10)
    assert fitted.log_marginal_likelihood == -math.inf
    json.dumps(fitted.to_dict(), allow_nan=False)


def test_more_inducing_inputs_than_noiseless_rows_are_regularised_with_a_warning(rng):
    x, z = rng.normal(size=(5, 3)), rng.normal(size=(40, 3))
    with pytest.warns(wl.AccuracyWarning, match="regularization"):
        fitted = wl.posterior(NET, x, x[:, 0], noise_variance=0, inducing=z)
    assert 0 < fitted.regularization < 1e-10
    assert_agrees(fitted.predict(x).mean, x[:, 0], 1e-8)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-100, 1e-100), (1e140, 1e140), (1, 1e200)])
def test_any_units(x_unit, y_unit, rng):
    net, x, y = wl.MLP([8]), rng.normal(size=(50, 3)), rng.normal(size=50)
    plain = wl.posterior(net, x, y, noise_variance=0.1, inducing=10).predict(x)
    fitted = wl.posterior(net, x * x_unit, y * y_unit, noise_variance=0.1 * x_unit**2, inducing=10)
    assert_agrees(fitted.predict(x * x_unit).mean / y_unit, plain.mean, 1e-10)
    assert_agrees(fitted.predict(x * x_unit).variance / x_unit**2, plain.variance, 1e-10)
    assert not math.isnan(fitted.log_marginal_likelihood)


def test_inducing_inputs_with_no_variance_leave_the_prior(rng):
    net, x = wl.MLP([8]), rng.normal(size=(20, 2))
    found = wl.posterior(net, x, x[:, 0], noise_variance=1, inducing=np.zeros((2, 2))).predict(x)
    assert not found.mean.any()
    assert_agrees(found.variance, wl.nngp(net, x).diagonal(), 1e-14)


def test_neither_memory_nor_the_model_grows_with_the_rows(rng):
    x, y = rng.normal(size=(330_000, 3)), rng.normal(size=330_000)
    peaks, sizes = [], []
    # The first loads compiled code, and from the second on each task takes its rows in turns.
    for rows in (10_000, 140_000, 330_000):
        tracemalloc.start()
        fitted = wl.posterior(NET, x[:rows], y[:rows], noise_variance=1, inducing=20, workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        sizes.append(len(pickle.dumps(fitted)))
    assert peaks[2] - peaks[1] < 190_000  # Under a byte a row.
    assert sizes[2] == sizes[1] < 10_000


@pytest.mark.parametrize(("count", "workers"), [(20, 1), (200, 2)])
def test_the_memory_check_covers_the_peak(rng, count, workers):
    x, y = rng.normal(size=(70_000, 3)), rng.normal(size=70_000)
    wl.posterior(NET, x[:100], y[:100], noise_variance=1, inducing=20)  # It loads compiled code.
    tracemalloc.start()
    wl.posterior(NET, x, y, noise_variance=1, inducing=count, workers=workers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sparse.memory_needed(count, Runner(workers))


def test_the_workers_change_no_bit(rng):
    x, y = rng.normal(size=(9000, 3)), rng.normal(size=9000)
    with ThreadPoolExecutor(2) as pool:
        found = [
            wl.posterior(NET, x, y, noise_variance=1, inducing=90, **how).predict(x[:5]).to_dict()
            for how in ({"workers": 1}, {"workers": 3}, {"executor": pool})
        ]
    assert found[0] == found[1] == found[2]


def test_draws_have_the_predicted_moments(rng):
    x, tests, draws = rng.normal(size=(60, 2)), rng.normal(size=(3, 2)), 20_000
    fitted = wl.posterior(NET, x, x, noise_variance=0.1, inducing=8)
    values, expected = fitted.sample(tests, draws, rng=0), fitted.predict(tests)
    scores = (values - expected.mean) / np.sqrt(expected.variance)[:, None]
    assert np.abs(scores.mean(axis=0)).max() < 4 / draws**0.5
    assert np.abs(scores.var(axis=0) - 1).max() < 4 * (2 / draws) ** 0.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (0, "at least 1"),
        (2.5, "whole number"),
        (True, "whole number"),
        ("auto", "whole number"),
        ([1, 2], "one-dimensional"),
        (np.ones((2, 2)), "inducing has 2 features"),
        ([[math.nan]], "must be finite"),
        (300_000, "300,000 inducing inputs would need"),
        (None, "give inducing=2000"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(wl.InputError, match=message):
        wl.posterior(NET, np.c_[:600_000], np.ones(600_000), inducing=given)
