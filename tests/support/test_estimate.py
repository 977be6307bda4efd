"""Every public distance states its range and its kind, in new results and in stored ones."""

import json
import pickle

import joblib
import numpy as np
import pytest
from cases import TESTS
from scipy import stats

import widelimit as wl
from widelimit._support import jackknife
from widelimit._support.estimate import Estimate

NET, X, Y = wl.MLP([8], weight_variance=2, bias_variance=0.1), np.eye(3) + 0.5, [1, -1]
QUICK = {"effort": 0.02, "rng": 0}


def conditioned(net, method):
    fitted = wl.finite_posterior(net, X[:2], Y, noise_variance=1, method=method, **QUICK)
    return fitted.distance(X[2:])


def trained():
    return wl.trained_distance(NET, X[:2], Y, X[2:], steps=5, learning_rate=0.1, effort=0.1, rng=0)


CASES = {
    "one row": ("exact", lambda: wl.distance(NET, X[:1])),
    "zero outputs": ("exact", lambda: wl.distance(wl.MLP([8]), 0 * X)),
    "all rows": ("extrapolated", lambda: wl.distance(NET, X, **QUICK)),
    "outputs": ("exact", lambda: wl.marginal_distance(NET, X)),
    "differences": ("sampled", lambda: wl.marginal_distance(NET, X, of="differences", **QUICK)),
    "too wide to sample": (
        "extrapolated",
        lambda: wl.marginal_distance(wl.MLP([10**6] * 2), X, of="differences", **QUICK),
    ),
    "two samples": (
        "sampled",
        lambda: wl.empirical_distance(wl.MLP([1]), X[:1], draws=9999, rng=0),
    ),
    "at the floor": ("unresolved", lambda: wl.empirical_distance(NET, X, draws=50, rng=0)),
    "conditioned": ("sampled", lambda: conditioned(NET, "importance")),
    "to first order": ("extrapolated", lambda: conditioned(wl.MLP([4096]), "first_order")),
    "trained": ("sampled", trained),
}


@pytest.mark.parametrize(("kind", "ask"), CASES.values(), ids=CASES)
def test_a_distance_has_a_kind_and_a_range_around_its_headline(kind, ask):
    found = ask()
    lower, upper = found.relative_range
    assert 0 <= lower <= getattr(found, "rms", found.relative) <= upper
    assert found.kind == kind and (upper - lower <= 1e-4 * upper) == (kind == "exact")
    stored = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert (stored["kind"], stored["relative_range"]) == (kind, [lower, upper])
    assert pickle.loads(pickle.dumps(found)).to_dict() == found.to_dict()


def test_the_trained_range_is_the_95_percent_interval_widened_to_99():
    found = trained()
    widening = stats.t.ppf(0.995, 31) / stats.t.ppf(0.975, 31)
    reaches = np.square([found.lower, found.upper]) - found.relative**2
    assert np.square(found.relative_range) - found.relative**2 == pytest.approx(widening * reaches)


def test_the_range_of_two_samples_holds_the_exact_distance():
    net, seeds = wl.MLP([4, 4], weight_variance=2), 150
    exact = wl.distance(net, X[:1]).relative
    found = [wl.empirical_distance(net, X[:1], draws=500, rng=seed) for seed in range(seeds)]
    missed = sum(not each.relative_range[0] <= exact <= each.relative_range[1] for each in found)
    assert missed <= 0.01 * seeds + 4 * (0.01 * seeds) ** 0.5
    assert np.median([each.relative_range[1] for each in found]) < 3 * exact


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("pickles-1/distance", "extrapolated"),
        ("pickles-2/marginal-distance", "sampled"),
        ("pickles-2/posterior-distance", "sampled"),
        ("pickles-2/trained-distance", "sampled"),
    ],
)
def test_a_stored_distance_learns_its_kind_and_range(name, kind):
    found = joblib.load(TESTS / "formats" / f"{name}.pickle")
    lower, upper = found.relative_range
    assert found.kind == kind and 0 < lower < getattr(found, "rms", found.relative) < upper


def test_a_stored_report_learns_the_kinds_of_its_answers():
    answers = joblib.load(TESTS / "formats" / "pickles-2" / "report-answers.pickle").answers
    kinds = [answers[name].kind for name in ("outputs", "differences", "joint")]
    assert kinds == ["exact", "sampled", "extrapolated"]


def test_the_jackknife_against_closed_forms(rng):
    values = rng.normal(size=12)
    count, total, squares = jackknife.replicated_sums(np.c_[np.ones(12), values, values**2]).T
    means = total / count
    assert jackknife.standard_error(means) == pytest.approx(stats.sem(values))
    assert jackknife.debiased(squares / count - means**2) == pytest.approx(values.var(ddof=1))
    found = Estimate.sampled(1.0, 0.1, batches=12)
    assert (found.lower, found.upper) == pytest.approx(stats.t.interval(0.99, 11, 1.0, 0.1))
    assert (found.kind, Estimate.sampled(0.2, 0.1, batches=12).kind) == ("sampled", "unresolved")
