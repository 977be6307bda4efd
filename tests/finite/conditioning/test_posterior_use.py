"""The finite posterior as a user meets it: choices, warnings, refusals, results and the picture."""

import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from finite.conditioning.problems import (
    assert_same_posterior,
    assert_within_errors,
    fit,
    regression,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import widelimit as wl
from widelimit import layers
from widelimit._finite.conditioning import hmc
from widelimit.plots import finite_posterior_band

X, Y, X_TEST = regression(4)
METHODS = ["first_order", "importance", "hmc"]


def relu(*hidden):
    return wl.MLP(hidden, weight_variance=2.0, bias_variance=0.1)


def advised_effort(caught):
    return float(re.search(r"effort=([\d.e+-]*\d)", str(caught[0].message))[1])


@pytest.mark.parametrize(
    ("net", "rows", "method"),
    [
        (relu(), 4, "exact"),
        (relu(10**8, 10**8), 4, "first_order"),
        (relu(16, 16), 4, "importance"),
        (relu(24), 30, "hmc"),
        (wl.MLP([500, 500], activation="sign"), 2, "importance"),
    ],
)
@pytest.mark.slow
def test_the_choice_of_method(net, rows, method):
    x, y, x_test = regression(rows)
    fitted = fit(net, x, y, effort=0.03 if len(x) == 2 else 0.3)
    assert fitted.method == method and fitted.converged and method in repr(fitted)
    if method == "exact":
        found = fitted.predict(x_test)
        assert found.mean == pytest.approx(
            wl.posterior(net, x, y, noise_variance=0.1).predict(x_test).mean
        )
        assert fitted.distance(x_test).rms_upper == 0 == fitted.log_evidence_standard_error


def test_short_chains_warn_everywhere_and_the_advised_effort_serves():
    net, (x, y, x_test) = relu(12), regression(30)
    with pytest.warns(wl.AccuracyWarning, match="not converged") as caught:
        # A third of these pass by luck, and which ones depends on the processor's rounding.
        fits = (fit(net, x, y, effort=0.01, rng=seed) for seed in range(10))
        fitted = next(each for each in fits if not each.converged)
    assert caught[0].filename.endswith("problems.py") and not fitted.converged
    for ask in (fitted.predict, fitted.distance, lambda _: fitted.evidence()):
        with pytest.warns(wl.AccuracyWarning, match="not converged"):
            assert not ask(x_test).converged
    assert fit(net, x, y, effort=advised_effort(caught)).predict(x_test).converged


def test_separate_modes_are_reported_and_more_noise_joins_them():
    net, (x, y, _) = wl.MLP([2], activation="sin", weight_variance=4.0), regression(40, features=3)
    with pytest.warns(wl.AccuracyWarning, match="larger noise_variance"):
        assert fit(net, x, y, noise_variance=0.05, method="hmc", effort=0.3).r_hat > 1.2
    assert fit(net, x, y, noise_variance=5.0, method="hmc", effort=0.3).converged


@pytest.mark.parametrize("method", ["first_order", "importance"])
def test_a_forced_method_that_fails_names_one_that_works(method):
    net, (x, y, _) = relu(24), regression(30)
    with pytest.warns(wl.AccuracyWarning, match='Use method="hmc"'):
        assert not fit(net, x, y, method=method, effort=0.03).converged
    assert fit(net, x, y, method="hmc", effort=0.2).converged


def test_tempering_waits_to_be_asked_and_its_advice_serves(monkeypatch):
    x, y, _ = regression(6)
    with monkeypatch.context() as patch:
        patch.setattr(hmc, "tempered_evidence", pytest.fail)
        fitted = fit(relu(32), x, 12 * y, method="hmc", effort=0.3)
        assert fitted.to_dict()["evidence"] is None and "hmc" in repr(fitted)
    with pytest.warns(wl.AccuracyWarning, match="hardly agree") as caught:
        fitted.evidence(effort=0.001)
    found = fitted.evidence(effort=advised_effort(caught))
    assert found.converged and found.method == "tempering"
    assert fitted.to_dict()["evidence"] == found.to_dict()


def everything(fitted, **options):
    results = fitted.predict(X_TEST, **options), fitted.distance(X_TEST, **options)
    return [each.to_dict() for each in (*results, fitted.evidence(**options), fitted)]


@pytest.mark.parametrize("method", METHODS)
def test_one_seed_gives_one_result_that_pickles_and_is_strict_json(method):
    options = {"method": method, "effort": 0.1}
    expected = everything(fit(relu(48, 48), X, Y, **options), workers=1)
    with ThreadPoolExecutor(3) as pool:
        shared = fit(relu(48, 48), X, Y, executor=pool, progress=True, **options)
        assert everything(pickle.loads(pickle.dumps(shared)), executor=pool) == expected
    json.dumps(expected, allow_nan=False)
    assert fit(relu(48, 48), X, Y, rng=1, **options).log_evidence != shared.log_evidence
    assert "rms_upper=" in repr(shared.distance(X_TEST)) and "mean=[" in repr(
        shared.predict(X_TEST)
    )


def test_a_plain_stack_on_images_is_the_mlp():
    dense = {"weight_variance": 2.0, "bias_variance": 0.1}
    stack = layers.Sequential(
        layers.Flatten(),
        layers.Dense(16, **dense),
        layers.Nonlinearity("relu"),
        layers.Dense(7, **dense),
    )
    found = fit(stack, X.reshape(4, 2, 2, 2), Y[:, None], effort=0.1).predict(
        X_TEST.reshape(3, 2, 2, 2)
    )
    expected = fit(relu(16), X, Y, effort=0.1).predict(X_TEST)
    assert found.mean.shape == found.variance.shape == (3, 1)
    assert found.mean[:, 0] == pytest.approx(expected.mean)


@pytest.mark.parametrize("method", METHODS)
def test_blocks_of_tests_a_zero_row_and_a_training_row(method, monkeypatch):
    fitted = fit(wl.MLP([64, 64], weight_variance=2.0), X, Y, method=method, effort=0.1)
    x_test = np.concatenate([X_TEST, X[:1], 0 * X[:1]])
    whole, distance = fitted.predict(x_test[:4]), fitted.distance(x_test)
    assert distance.upper[-1] == 0 < distance.upper[:-1].min()
    assert distance.rms == pytest.approx(np.sqrt(np.mean(distance.relative[:-1] ** 2)), rel=0.05)
    monkeypatch.setattr(type(fitted._method), "block", 3)
    parts = fitted.predict(x_test[:4])
    assert_same_posterior(
        parts, whole.mean, whole.variance, whole.mean_standard_error, whole.variance_standard_error
    )
    assert fitted.distance(x_test).rms_lower < distance.rms < fitted.distance(x_test).rms_upper


@settings(max_examples=4)
@given(st.integers(-25, 25), st.sampled_from(METHODS[:2]))
def test_a_homogeneous_network_follows_the_scale_of_the_data(exponent, method):
    net, scale, options = wl.MLP([64, 64]), 10.0**exponent, {"method": method, "effort": 0.02}
    plain = fit(net, X, Y / 4, **options)
    scaled = fit(net, scale * X, scale * Y / 4, noise_variance=0.1 * scale**2, **options)
    found, expected = scaled.predict(scale * X_TEST), plain.predict(X_TEST)
    assert_within_errors(found.mean / scale, expected.mean, 2 * expected.mean_standard_error)
    shifted = scaled.log_evidence + len(X) * np.log(scale)
    assert_within_errors(shifted, plain.log_evidence, 2 * plain.log_evidence_standard_error)


def test_draws_are_thinned_to_their_room(monkeypatch):
    monkeypatch.setattr(hmc, "_STORED_BYTES", 400_000)
    fitted = fit(relu(16, 16), X, Y, method="hmc", effort=0.5)
    assert 200_000 < len(pickle.dumps(fitted)) < 440_000 and fitted.converged


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"net": wl.MLP([8], weights="uniform")}, wl.NotCoveredError, "Gaussian"),
        (
            {"net": layers.Sequential(layers.Dense(8), layers.LayerNorm(), layers.Dense(1))},
            wl.NotCoveredError,
            "plain stack",
        ),
        (
            {"net": wl.MLP([8, 8], activation="sign"), "method": "first_order"},
            wl.NotCoveredError,
            "jumps",
        ),
        ({"net": relu(10**7, 10**7), "method": "hmc"}, wl.ResourceError, "too large to sample"),
        ({"x": np.arange(4001.0)[:, None], "y": np.zeros(4001)}, wl.ResourceError, "subset"),
        ({"x": 1e200 * X}, wl.FloatRangeError, "Standardise x"),
        ({"y": 1e100 * Y}, wl.FloatRangeError, "Standardise y"),
        ({"y": Y[:3]}, wl.InputError, "y has shape"),
        ({"noise_variance": -1}, wl.InputError, "noise_variance"),
        ({"method": "nuts"}, wl.InputError, "Choose from"),
        ({"effort": 0}, wl.InputError, "effort"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        fit(**{"net": relu(8), "x": X, "y": Y} | change)


def test_the_least_noise_that_is_advised_serves():
    with pytest.raises(wl.NotCoveredError, match="needs noise") as caught:
        fit(relu(64), X, Y, noise_variance=0)
    least = float(str(caught.value).split()[-1].rstrip("."))
    fitted = fit(relu(64), X, Y, noise_variance=least, effort=0.05)
    assert fitted.predict(X).mean == pytest.approx(Y, abs=1e-6)
    with pytest.raises(wl.InputError, match="features"):
        fitted.predict(X[:, :2])
    with pytest.raises(wl.InputError, match="confidence"):
        fitted.distance(X, confidence=1)


def test_the_band_is_drawn_over_the_limit():
    x, x_test, figure = X[:, :1], np.array([[1.0], [-2.0], [0.0]]), Figure()
    found = fit(relu(8), x, Y, noise_variance=1.0, effort=0.1).predict(x_test)
    ax = finite_posterior_band(found, x_test, figure.subplots(), observed=(x, Y))
    figure.draw_without_rendering()
    limit, mean, _, top, _ = (line.get_ydata() for line in ax.lines)
    order = [1, 2, 0]
    assert limit == pytest.approx(found.limit.mean[order]) and mean == pytest.approx(
        found.mean[order]
    )
    assert top == pytest.approx(mean + 2 * np.sqrt(found.variance[order]))
    assert set(zip(*ax.lines[-1].get_data(), strict=True)) == set(zip(x[:, 0], Y, strict=True))
    with pytest.raises(wl.InputError, match="finite_posterior"):
        finite_posterior_band(found.limit, x_test, ax)


def test_tests_at_which_the_limit_is_certain_do_not_dilute_the_distance():
    fitted = wl.finite_posterior(wl.MLP([32]), X, Y, noise_variance=0.1, effort=0.05, rng=0)
    padded = np.vstack([X_TEST, np.zeros((9, X.shape[1]))])
    assert fitted.distance(padded).rms == pytest.approx(fitted.distance(X_TEST).rms, rel=1e-3)
