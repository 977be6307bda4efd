"""What a sweep says of its slope, and its tidy table."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from cases import TESTS

import widelimit as wl
from widelimit._distance.sweeps.slopes import distance_slope

X, WIDTHS = [[1, 1, 1], [1, -1, 0.5]], [8, 32, 512]


def bracket(value, lower, upper, kind="extrapolated"):
    rest = {"relative": value, "p": 2, "confidence": 0.99, "limit_size": 1, "row_range": None}
    return wl.Distance(value=value, lower=lower, upper=upper, kind=kind, method="", **rest)


def test_the_range_is_that_of_all_values_in_the_brackets():
    ends = [(0.1, 0.3), (0.02, 0.09), (0.001, 0.004)]
    slope = distance_slope(WIDTHS, [bracket(1.5 * low, low, high) for low, high in ends], "joint")
    corners = [np.polyfit(np.log(WIDTHS), np.log(each), 1)[0] for each in itertools.product(*ends)]
    assert slope.true_range == pytest.approx((min(corners), max(corners)))
    least, greatest = map(float, slope.brief().replace("−", "-").split()[2::2])
    assert 0 <= min(corners) - least < 0.01 and 0 <= greatest - max(corners) < 0.01


def test_an_open_bracket_says_nothing_of_the_true_slope():
    slope = distance_slope(WIDTHS, [bracket(1 / width, 0, 1) for width in WIDTHS], "joint")
    assert (slope.value, slope.true_range) == (pytest.approx(-1), None)
    assert slope.brief() == "true slope unknown"
    sampled = distance_slope(
        WIDTHS, [bracket(1 / n, 0, 1, "unresolved") for n in WIDTHS], "outputs"
    )
    assert sampled.explained() == "slope −1.000 ± 0.000, from sampled distances"


def test_the_range_holds_the_exact_slope():
    """Two equal rows are √2 times as far as one, but are bracketed."""
    one, two = (
        wl.sweep(wl.MLP([1]), X[:1] * n, widths=WIDTHS, effort=0.005, rng=0) for n in (1, 2)
    )
    least, greatest = two.curves[0].slope.true_range
    assert least <= one.curves[0].slope.value <= greatest
    assert "from exact distances" in repr(one) and "the estimate, which assumes −1" in repr(two)


def test_an_old_pickle_learns_what_its_slope_was_fitted_to():
    loaded = pickle.loads((TESTS / "formats" / "pickles-1" / "sweep.pickle").read_bytes())
    assert all(curve.slope.fitted_to for curve in loaded.curves)


def test_records_make_a_tidy_frame():
    found = wl.sweep(wl.MLP([1]), X[:1], widths=[8, 16], p=[2, 4], draws=50, rng=0)
    frame = pd.DataFrame(found.to_records()).set_index(["p", "width"])
    row, point = frame.loc[2, 16], found.points[1]
    assert (row.distance, row.relative) == (point.distance.value, point.distance.relative)
    assert (row.bound, row.noise_floor) == (point.bound.value, point.empirical_distance.noise_floor)
    assert (row.activation, row.kind, row.of, len(frame)) == ("relu", "exact", "joint", 4)
    assert frame.loc[4].bound.isna().all() and frame.bound.dtype == float
