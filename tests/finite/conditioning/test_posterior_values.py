"""The finite posterior against reference values, the linear oracle and explicit networks."""

import json
import warnings

import numpy as np
import pytest
from cases import TESTS
from finite.conditioning.linear_oracle import linear_posterior
from finite.conditioning.problems import (
    assert_same_posterior,
    assert_within_errors,
    fit,
    linear,
    regression,
)
from scipy import special, stats

import widelimit as wl
from widelimit._distance.planning.posterior import posterior_width
from widelimit._support.parallel import SERIAL

REFERENCE = json.loads((TESTS / "reference" / "after_data.json").read_text())
CASES = [pytest.param(case, id=case["name"]) for case in REFERENCE["posterior"]]


@pytest.mark.parametrize("method", ["auto", "hmc"])
@pytest.mark.parametrize("case", CASES)
def test_reference_cases(case, method):
    net, known = wl.MLP(**case["network"]), case["finite"]
    options = {"noise_variance": case["noise_variance"], "method": method}
    fitted = fit(net, case["x_train"], case["y"], **options)
    found = fitted.predict(case["x_test"])
    assert_same_posterior(
        found, *(known[key] for key in ("mean", "variance", "mean_se", "variance_se"))
    )
    assert (found.mean_standard_error < 0.02 * np.sqrt(found.variance)).all()
    errors = fitted.log_evidence_standard_error, known["log_evidence_se"]
    assert_within_errors(fitted.log_evidence, known["log_evidence"], *errors)
    assert fitted.log_evidence_standard_error < 0.1
    assert found.limit.mean == pytest.approx(case["limit"]["mean"])
    assert fitted.evidence().limit == pytest.approx(case["limit"]["log_evidence"])
    if "wasserstein2" in known:
        distance = fitted.distance(case["x_test"])
        assert (distance.lower < known["wasserstein2"]).all()
        assert (distance.upper > known["wasserstein2"]).all()
        assert (distance.upper - distance.lower < 0.1).all()


def test_the_first_order_reference():
    case, width = REFERENCE["first_order"], 10**6
    settings, known = dict(case["network"]), case["coefficient"]
    net = wl.MLP([width] * settings.pop("hidden_layers"), **settings)
    fitted = fit(net, case["x_train"], case["y"], noise_variance=case["noise_variance"])
    found, evidence = fitted.predict(case["x_test"]), fitted.evidence()
    assert fitted.method == "first_order"
    for name, shift, error in [
        ("mean", found.mean - found.limit.mean, found.mean_standard_error),
        ("variance", found.variance - found.limit.variance, found.variance_standard_error),
        ("log_evidence", evidence.value - evidence.limit, evidence.standard_error),
    ]:
        assert_within_errors(width * shift, known[name], width * error, known[f"{name}_se"])
        assert np.max(width * error) < 0.1


def test_data_that_say_nothing_leave_the_priors_shift():
    net = wl.MLP([1000, 2000, 500], activation="erf", weight_variance=3.0, bias_variance=0.1)
    x, y, x_test = regression(3)
    x_test = x_test * [[0.3], [1], [3]]
    found = fit(net, x, y, noise_variance=1e8, method="first_order", effort=0.05).predict(x_test)
    prior = wl.finite_width_corrections(net, x_test, effort=0.1, rng=0, workers=1)
    shift, error = prior.mean_shift.diagonal(), prior.mean_shift_standard_error.diagonal()
    errors = found.variance_standard_error, error
    assert_within_errors(found.variance - found.limit.variance, shift, *errors)
    assert (np.abs(shift) > 20 * np.hypot(*errors)).all()


@pytest.mark.parametrize("case", [each for each in CASES if "linear" in each.id])
def test_the_oracle_reproduces_the_reference(case):
    x, y, x_test = (np.array(case[key]) for key in ("x_train", "y", "x_test"))
    exact = linear_posterior(wl.MLP(**case["network"]), x, y, case["noise_variance"], x_test)
    assert exact.variance == pytest.approx(case["finite"]["variance"], rel=1e-8)
    assert exact.log_evidence == pytest.approx(case["finite"]["log_evidence"], rel=1e-8)
    assert exact.distance == pytest.approx(case["finite"]["wasserstein2"], rel=1e-5)


@pytest.mark.parametrize(
    ("hidden", "method", "effort"), [((16, 16), "hmc", 0.3), ((2000, 3000), "first_order", 0.1)]
)
@pytest.mark.slow
def test_the_linear_oracle_at_200_rows(hidden, method, effort):
    # With more features than rows, the data leave the tests uncertain, and the width matters.
    net, (x, y, x_test) = linear(*hidden), regression(200, features=210)
    exact = linear_posterior(net, x, y, 1.0, x_test, nodes=41)
    fitted = fit(net, x, y, noise_variance=1.0, method=method, effort=effort)
    found, distance = fitted.predict(x_test), fitted.distance(x_test)
    assert_same_posterior(found, exact.mean, exact.variance)
    assert_within_errors(
        fitted.log_evidence, exact.log_evidence, fitted.log_evidence_standard_error
    )
    assert (distance.lower <= exact.distance).all() and (exact.distance < distance.upper).all()
    assert distance.rms_lower < exact.rms < distance.rms_upper
    if method == "hmc":
        assert distance.rms_lower > exact.rms / 2


@pytest.mark.parametrize(
    ("method", "width", "effort"),
    [("importance", 6, 0.04), ("hmc", 12, 0.12), ("first_order", 1000, 0.01)],
)
@pytest.mark.slow
def test_intervals_cover_over_seeds(method, width, effort):
    net, (x, y, x_test), seeds, confidence = linear(width), regression(5, tests=1), 40, 0.9
    exact, scores, misses = linear_posterior(net, x, y, 0.1, x_test), [], 0
    for seed in range(seeds):
        with warnings.catch_warnings():  # Short chains count too, converged or not.
            warnings.simplefilter("ignore", wl.AccuracyWarning)
            fitted = fit(net, x, y, method=method, effort=effort, rng=seed)
            found, evidence = fitted.predict(x_test), fitted.evidence()
            distance = fitted.distance(x_test, confidence=confidence)
        misses += not distance.lower[0] <= exact.distance[0] <= distance.upper[0]
        scores.append(
            [
                ((found.mean - exact.mean) / found.mean_standard_error)[0],
                ((found.variance - exact.variance) / found.variance_standard_error)[0],
                (evidence.value - exact.log_evidence) / evidence.standard_error,
            ]
        )
    assert misses <= stats.binom.isf(1e-3, seeds, 1 - confidence)
    # The errors are neither too small nor too large.
    assert_within_errors(np.sqrt(np.mean(np.square(scores), axis=0)), 1, (2 * seeds) ** -0.5)


def explicit_posterior(net, x, y, noise, x_test, draws, rng):
    """Importance sampling of explicit hidden weights, on the training and test rows together."""
    values, rows = np.concatenate([x, x_test]), len(x)
    for width, weight, bias in zip(
        net.hidden, net.weight_variances, net.bias_variances, strict=False
    ):
        weights = rng.standard_normal((draws, values.shape[-1], width))
        biases = np.sqrt(bias) * rng.standard_normal((draws, 1, width))
        values = net.activation(values @ weights * np.sqrt(weight / values.shape[-1]) + biases)
    kernels = (
        net.weight_variances[-1] * values @ values.mT / net.hidden[-1] + net.bias_variances[-1]
    )
    inverse = np.linalg.inv(kernels[:, :rows, :rows] + noise * np.eye(rows))
    cross = kernels[:, rows:, :rows]
    logs = (
        y.shape[1] * np.linalg.slogdet(inverse / (2 * np.pi))[1] - (y * (inverse @ y)).sum((1, 2))
    ) / 2
    means, shares = cross @ inverse @ y, special.softmax(logs)[:, None, None]
    variances = np.einsum("nii->ni", kernels[:, rows:, rows:] - cross @ inverse @ cross.mT)
    mean = (shares * means).sum(0)
    squares = variances[..., None] + (means - mean) ** 2
    variance = (shares * squares).sum(0)
    errors = [np.linalg.norm(shares * each, axis=0) for each in (means - mean, squares - variance)]
    return (
        (mean, variance, *errors),
        special.logsumexp(logs) - np.log(draws),
        np.linalg.norm(shares),
    )


@pytest.mark.parametrize("activation", ["relu", "hardtanh"])
def test_several_outputs_and_reduced_layers_match_explicit_networks(activation, rng):
    variances = {"weight_variance": [1.5, 2.0, 1.0], "bias_variance": [0.1, 0.0, 0.3]}
    net = wl.MLP([12, 3], activation=activation, **variances)
    x, y, x_test = regression(3, features=4)
    y = np.column_stack([y, [2.0, -1.0, 0.0]])
    moments, log_evidence, error = explicit_posterior(net, x, y, 0.5, x_test, 60_000, rng)
    for method in ("importance", "hmc"):
        fitted = fit(net, x, y, noise_variance=0.5, method=method, effort=0.5)
        assert_same_posterior(fitted.predict(x_test), *moments)
        assert_within_errors(
            fitted.log_evidence, log_evidence, fitted.log_evidence_standard_error, error
        )


@pytest.mark.slow
def test_the_correction_for_several_outputs_matches_sampling():
    net = wl.MLP([64, 64], activation="erf", weight_variance=3.0, bias_variance=0.1)
    x, y, x_test = regression(3, features=3)
    y = np.column_stack([y, [2.0, -1.0, 0.0], [0.0, 0.5, 1.0]])
    corrected, sampled = (fit(net, x, y, method=each) for each in ("first_order", "importance"))
    found, known = corrected.predict(x_test), sampled.predict(x_test)
    errors = known.mean_standard_error, known.variance_standard_error
    assert_same_posterior(found, known.mean, known.variance, *errors)
    with pytest.raises(AssertionError):  # The limit itself would not pass.
        assert_same_posterior(found, known.limit.mean, known.limit.variance[:, None], *errors)
    errors = corrected.log_evidence_standard_error, sampled.log_evidence_standard_error
    assert_within_errors(corrected.log_evidence, sampled.log_evidence, *errors)


def test_the_width_for_a_tolerance_brackets_the_exact_one():
    x, y, x_test = regression(5)
    fitted = fit(linear(8, 20), x, y, effort=0.3)
    found = posterior_width(fitted, x_test, 0.005, SERIAL)
    at_lower, at_estimate, at_upper = (
        linear_posterior(linear(width, width), x, y, 0.1, x_test, nodes=31).rms
        for width in (found.range[0], found.estimated, found.range[1])
    )
    assert at_upper < 0.005 < at_lower and at_estimate == pytest.approx(0.005, rel=0.1)
    assert found.range[1] < 1.4 * found.range[0]
    loose = posterior_width(fitted, x_test, 0.5, SERIAL)
    assert "holds only from a width" in loose.method and (loose.estimated, loose.range[0]) == (
        None,
        1,
    )
