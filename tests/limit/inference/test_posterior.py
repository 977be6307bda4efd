"""`posterior`, against reference values, SciPy and mpmath."""

import functools
import io
import json
import math
import pickle

import mpmath
import numpy as np
import pytest
from cases import assert_agrees, reference_cases, reference_mlp
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit.layers import Conv, Dense, GlobalAvgPool, Nonlinearity, Sequential

NET = wl.MLP([64, 64], weight_variance=2, bias_variance=0.1)


def textbook(net, x, y, tests, noise):
    cross = wl.nngp(net, tests, x)
    weights = np.linalg.solve(wl.nngp(net, x) + noise * np.eye(len(x)), cross.T).T
    return weights @ y, wl.nngp(net, tests) - weights @ cross.T


@pytest.mark.parametrize("case", reference_cases("posterior"))
@pytest.mark.parametrize(("kernel", "key"), [("nngp", "nngp"), ("ntk", "ntkgp")])
def test_reference_posteriors(case, kernel, key):
    unit = np.diag(case["kernels"][kernel]["train_train"]).mean()
    noise = case["diag_reg"] * (1 if case["diag_reg_absolute"] else unit)
    data = reference_mlp(case), case["train_inputs"], case["train_targets"]
    fitted = wl.posterior(*data, kernel=kernel, noise_variance=noise)
    expected = case["gp"][key]
    full = fitted.predict(case["test_inputs"], full_covariance=True)
    assert_agrees(full.covariance, expected["covariance"], case["rtol"])
    for prediction in (full, fitted.predict(case["test_inputs"])):
        assert_agrees(prediction.mean, expected["mean"], case["rtol"])
        assert_agrees(prediction.variance, np.diag(expected["covariance"]), case["rtol"])


@pytest.mark.parametrize(
    "case", reference_cases("edge_cases", "posterior", "log_marginal_likelihood")
)
def test_edge_cases(case):
    data = reference_mlp(case), case["inputs"], case["targets"]
    fitted = wl.posterior(*data, noise_variance=case["noise_variance"])
    assert fitted.regularization == 0
    if case["kind"] == "posterior":
        prediction = fitted.predict(case["test_inputs"])
        assert_agrees(prediction.mean, case["mean"], case["rtol"])
        assert_agrees(prediction.variance, case["variance"], case["rtol"])
    else:
        assert_agrees(fitted.log_marginal_likelihood, case["value"], case["rtol"])


def test_many_blocks_with_repeated_inputs_match_the_textbook(rng):
    x, y, tests = rng.normal(size=(700, 4)), rng.normal(size=(700, 2)), rng.normal(size=(600, 4))
    x[650:] = x[rng.integers(20, size=50)]
    fitted = wl.posterior(NET, x, y, noise_variance=0.3)
    mean, covariance = textbook(NET, x, y, tests, 0.3)
    full = fitted.predict(tests, full_covariance=True)
    assert_agrees(full.mean, mean, 1e-9)
    assert_agrees(full.covariance, covariance, 1e-9)
    np.testing.assert_array_equal(full.covariance, full.covariance.T)
    assert_agrees(fitted.predict(tests).variance, np.diag(covariance), 1e-9)
    law = stats.multivariate_normal(cov=wl.nngp(NET, x) + 0.3 * np.eye(700))
    assert fitted.log_marginal_likelihood == pytest.approx(law.logpdf(y.T).sum(), rel=1e-11)
    alone = wl.posterior(NET, x, y, noise_variance=0.3, workers=1).predict(tests, workers=1)
    np.testing.assert_array_equal(alone.variance, fitted.predict(tests, workers=3).variance)


def test_images(rng):
    net = Sequential(Conv(8, 2), Nonlinearity("relu"), GlobalAvgPool(), Dense(1))
    x, y, tests = rng.normal(size=(9, 3, 3, 2)), rng.normal(size=9), rng.normal(size=(4, 3, 3, 2))
    mean, covariance = textbook(net, x, y, tests, 0.01)
    prediction = wl.posterior(net, x, y, noise_variance=0.01).predict(tests)
    assert_agrees(prediction.mean, mean, 1e-10)
    assert_agrees(prediction.variance, np.diag(covariance), 1e-10)


noiseless = functools.partial(wl.posterior, noise_variance=0)


@given(seed=st.integers(0, 2**32), rows=st.integers(1, 12))
def test_without_noise_it_interpolates_and_no_variance_is_negative(seed, rows):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(rows, 3)), rng.normal(size=rows)
    prediction = noiseless(NET, x, y).predict(x)
    assert_agrees(prediction.mean, y, 1e-8)
    assert 0 <= prediction.variance.min() <= prediction.variance.max() < 1e-12
    assert prediction.covariance is None


def test_contradictory_repeats_give_their_mean_and_no_likelihood():
    x = [[1, 0], [0, 1], [1, 0], [1, 0]]
    fitted = noiseless(NET, x, [1, 5, 2, 6])
    assert_agrees(fitted.predict(x).mean, [3, 5, 3, 3], 1e-13)
    assert fitted.log_marginal_likelihood == -math.inf
    agreeing = noiseless(NET, x, [0.1, 5, 0.1, 0.1]).log_marginal_likelihood
    assert agreeing == noiseless(NET, x[:2], [0.1, 5]).log_marginal_likelihood


def test_an_input_of_no_prior_variance_teaches_nothing():
    net, x = wl.MLP([8]), [[1, 2], [0, 0]]
    alone = noiseless(net, x[:1], [3])
    assert noiseless(net, x, [3, 0]).log_marginal_likelihood == alone.log_marginal_likelihood
    fitted = noiseless(net, x, [3, 7])
    assert fitted.log_marginal_likelihood == -math.inf
    assert_agrees(fitted.predict([[2, 4], [0, 0]]).mean, [6, 0], 1e-14)


@pytest.mark.parametrize("rows", [4, 40, 600])
@pytest.mark.parametrize("misfit", [0, 1])
def test_a_singular_kernel_gives_least_squares_and_says_so(rows, misfit, rng):
    x, tests = rng.normal(size=(rows, 3)), rng.normal(size=(5, 3))
    y = x @ [1, -2, 0.5] + misfit * rng.normal(size=rows)
    with pytest.warns(wl.AccuracyWarning, match="regularization of"):
        fitted = noiseless(wl.MLP([]), x, y)
    assert 0 < fitted.regularization < 1e-7
    prediction = fitted.predict(tests)
    assert_agrees(prediction.mean, tests @ np.linalg.lstsq(x, y)[0], 1e-5)
    assert prediction.variance.max() < 1e-7


def test_a_kernel_that_depth_made_constant_predicts_the_average():
    net = wl.MLP([8] * 300, activation="erf", weight_variance=0.8, bias_variance=0.5)
    with pytest.warns(wl.AccuracyWarning, match="singular"):
        fitted = noiseless(net, [[-1], [0], [1], [2]], [1, 0, 1, 4])
    assert_agrees(fitted.predict([[0.5]]).mean, [1.5], 1e-5)


@pytest.mark.parametrize("depth", [15, 20, 23])
def test_nearly_constant_kernels_against_mpmath(depth, recwarn):
    x, y = [-1, 0, 1, 2, 0.5], [1, 0, 1, 4]
    with mpmath.workdps(60):
        kernel = mpmath.matrix([[mpmath.mpf(0.8) * a * b + 0.5 for b in x] for a in x])
        for _ in range(depth):
            roots = [mpmath.sqrt(0.5 + kernel[i, i]) for i in range(5)]
            angles = [
                [mpmath.asin(kernel[i, j] / roots[i] / roots[j]) for j in range(5)]
                for i in range(5)
            ]
            kernel = mpmath.matrix(angles) * 0.8 * 2 / mpmath.pi + 0.5
        mean = float((kernel[4, :4] * mpmath.lu_solve(kernel[:4, :4], y))[0])
    net = wl.MLP([8] * depth, activation="erf", weight_variance=0.8, bias_variance=0.5)
    fitted = noiseless(net, np.c_[x[:4]], y)
    assert abs(fitted.predict([[0.5]]).mean[0] - mean) < 4 * (1e-2 if recwarn else 1e-4)


def test_rows_of_very_different_scales(rng):
    net, scales = wl.MLP([8, 8]), np.array([1e-150, 1, 1e150, 1e-70])
    x, y, tests = rng.normal(size=(4, 3)), rng.normal(size=4), rng.normal(size=(2, 3))
    mean, covariance = textbook(net, x, y, tests, 0)
    prediction = noiseless(net, x * scales[:, None], y * scales).predict(tests * 1e100)
    assert_agrees(prediction.mean, mean * 1e100, 1e-10)
    assert_agrees(prediction.variance, np.diag(covariance) * 1e200, 1e-10)


def test_draws_follow_the_posterior_and_pass_through_exact_data(rng):
    x, y = rng.normal(size=(5, 2)), rng.normal(size=(5, 2))
    fitted, tests = noiseless(NET, x, y), np.vstack([rng.normal(size=(3, 2)), x])
    draws = fitted.sample(tests, 20_000, rng=rng)
    assert np.abs(draws[:, 3:] - y).max() < 1e-9
    mean, covariance = textbook(NET, x, y, tests[:3], 0)
    centred = (draws[:, :3] - mean).reshape(-1, 6)
    assert (np.abs(centred.mean(axis=0)) < 4 * stats.sem(centred)).all()
    products = centred[:, :, None] * centred[:, None]
    error = products.mean(axis=0) - np.kron(covariance, np.eye(2))
    assert (np.abs(error) < 4 * stats.sem(products)).all()
    assert noiseless(NET, x, y[:, 0]).sample(x, 7, rng=0).shape == (7, 5)


def test_a_posterior_keeps_its_own_data_and_pickles(rng):
    x, y = rng.normal(size=(5, 2)), rng.normal(size=5)
    fitted = wl.posterior(NET, x, y)
    before = fitted.predict([[1, 1]])
    x[:], y[:] = 0, 0
    assert pickle.loads(pickle.dumps(fitted)).predict([[1, 1]]).to_dict() == before.to_dict()
    assert json.loads(json.dumps(fitted.to_dict()))["regularization"] == 0
    assert "\n" not in repr(fitted) + repr(before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.posterior(NET, [[1], [2]], [1, 2, 3]), "y has shape"),
        (lambda: wl.posterior(NET, [[1]], [np.nan]), "y must be finite"),
        (lambda: wl.posterior(NET, [[1]], [1], noise_variance=-1), "noise_variance"),
        (lambda: wl.posterior(NET, [[1]], [1], kernel="ntkgp"), "Unknown kernel"),
        (lambda: wl.posterior(NET, [[1]], [1]).predict([[1, 2]]), "x_test has 2 features"),
        (lambda: wl.posterior(NET, np.c_[:600_000], np.ones(600_000)), "memory"),
        (
            lambda: wl.posterior(NET, [[1]], [1]).predict(np.c_[:600_000], full_covariance=True),
            "memory",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()


@pytest.mark.parametrize("fit", [noiseless, wl.gradient_flow])
@pytest.mark.parametrize("tiny", [1e-16, 1e-100])
def test_a_row_that_centring_left_nearly_zero_does_not_spoil_the_others(fit, tiny):
    x = [[1, 2], [3, -1], [tiny, tiny]]
    with pytest.warns(wl.AccuracyWarning, match="regularization") as caught:
        mean = fit(wl.MLP([8]), x, [1, 2, 3]).predict(x).mean
    np.testing.assert_allclose(mean, [1, 2, 0], atol=1e-6)
    assert caught[0].filename == __file__


def test_named_columns_in_another_order_are_refused():
    table, moved = (
        wl.read_table(io.StringIO("a,b\n1,2\n3,-1\n"), columns=order) for order in ("a,b", "b,a")
    )
    net = wl.MLP([8])
    for call in (wl.posterior(net, table, [1, 2]).predict, lambda x2: wl.nngp(net, table, x2)):
        with pytest.raises(wl.InputError, match="column 'b' where x has 'a'"):
            call(moved)
