"""The range of a width holds the exact width as often as it says."""

import functools
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import widelimit as wl
from widelimit._distance.planning.planner import Drift, Forecast, Search, plan_width, width_from
from widelimit._distance.planning.search import Width
from widelimit._support.estimate import Estimate

UNKNOWN_RATE = Drift(0, 0.5)
WIDTHS = np.unique(np.geomspace(1, 1e5, 4000).round().astype(int))


def measured(width, value, error, drift=UNKNOWN_RATE):
    return Forecast(width, Estimate.sampled(value, error, 32), drift)


def last_crossing(widths, distances, tolerance):
    """None if the widest still fails."""
    failing = np.flatnonzero(np.asarray(distances) > tolerance)[-1]
    return None if failing == len(widths) - 1 else widths[failing + 1]


def assert_covers(ranges, exact):
    """At 99%, more misses than this have a chance under 0.1%."""
    misses = [each for each in ranges if not each[0] <= exact <= (each[1] or math.inf)]
    assert len(misses) <= stats.binom.ppf(0.999, len(ranges), 0.01), (exact, misses)


class Noisy(Search):
    """Measures a curve to 3%, at widths up to 4096."""

    rounds = points = 3

    def __init__(self, curve, start, seed):
        self.curve, self.rng = curve, np.random.default_rng(seed)
        super().__init__([start], [])
        self.measure(start)

    def reachable(self, wanted):
        return min(wanted, 4 * max(self.asked), 4096)

    def measure(self, width):
        value = self.curve(width)
        self.forecasts.append(measured(width, value * self.rng.normal(1, 0.03), 0.03 * value))


@pytest.mark.parametrize(
    ("curve", "tolerance"),
    [
        (lambda n: 2 / n, 0.01),
        (lambda n: 2 / n, 0.3),
        (lambda n: 0.5 / n**0.5, 0.002),
        (lambda n: 2 / n + 0.05 / n**0.5, 0.001),
        (lambda n: np.hypot(2 / n, 0.008), 0.01),
    ],
    ids=["1/n", "narrower", "root", "slowing", "floor below"],
)
def test_noisy_measurements_of_a_curve(curve, tolerance):
    found = [plan_width(Noisy(curve, 16, seed), tolerance) for seed in range(300)]
    assert_covers([each.range for each in found], last_crossing(WIDTHS, curve(WIDTHS), tolerance))
    assert np.mean([each.range[1] is not None for each in found]) > 0.9


def bent(kind, rng):
    """A curve whose dip or floor lies at a random place."""
    floor, turn, rest = np.exp(rng.uniform(np.log([0.001, 8, 0.05]), np.log([0.03, 1000, 0.5])))
    return {
        "added floor": lambda n: 2 / n + floor,
        "floor at a right angle": lambda n: np.hypot(2 / n, floor),
        "dip before a floor": lambda n: np.hypot(2 / n - floor, 2 * rest / n),
        "dip before a root": lambda n: np.hypot(2 / n - 2 / np.sqrt(turn * n), 2 * rest / n),
        "early dip": lambda n: np.hypot(2 / n - turn / (2 * n**2), 2 * rest / n),
    }[kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "added floor",
        "floor at a right angle",
        "dip before a floor",
        "dip before a root",
        "early dip",
    ],
)
def test_dips_and_floors_that_lie_beyond_the_measurements(kind):
    widths, misses, closed = np.unique(np.geomspace(1, 1e9, 9000).round()), 0, []
    for seed in range(200):
        rng = np.random.default_rng([seed, 1])
        curve, tolerance = bent(kind, rng), math.exp(rng.uniform(math.log(0.003), math.log(0.1)))
        search = Noisy(curve, 2 ** int(rng.integers(3, 9)), seed)
        search.most_floor = math.inf if "floor" in kind else 0.0
        low, high = plan_width(search, tolerance).range or (math.inf, None)
        exact = last_crossing(widths, curve(widths), tolerance) or math.inf
        misses += not low <= exact <= (high or math.inf)
        if exact < 1000:
            closed.append(high is not None)
    assert misses <= stats.binom.ppf(0.999, 200, 0.01) and np.mean(closed) > 0.9


def test_a_floor_above_the_tolerance_gets_no_upper_end():
    found = [
        plan_width(Noisy(lambda n: np.hypot(2 / n, 0.02), 16, seed), 0.01) for seed in range(100)
    ]
    assert all(each.estimated is None and (each.range or (1, None))[1] is None for each in found)


@given(st.floats(0.2, 1.6), st.floats(2, 1e6))
def test_the_range_holds_the_crossing_of_any_power_law(rate, crossing):
    values = {width: 0.01 * (width / crossing) ** -rate for width in (16, 64, 256)}
    low, high = width_from([measured(n, v, 0.015 * v) for n, v in values.items()], 0.01).range
    # A slower fall than 1/√width cannot be told from the approach to a floor.
    assert low <= math.ceil(crossing) <= (high or math.inf) and (high or rate < 0.5)


def test_the_range_allows_for_a_slower_rate_than_was_measured():
    assert width_from([measured(n, 1 / n, 1e-3 / n) for n in (10, 100)], 1e-3).range[1] >= 10_000


def test_distances_that_do_not_fall_or_are_lost_in_noise_set_no_upper_end():
    for error in (0.01, 0.05):
        found = width_from([measured(n, 0.1, error) for n in (16, 64, 256)], 0.01)
        low, high = found.range
        assert found.estimated is high is None and (low > 256) == (error == 0.01)


def test_an_open_range_starts_no_lower_than_any_point_allows():
    points = [measured(64, 0.08, 0.002), measured(256, 0.06, 0.02 / 2.744)]
    low, high = width_from(points, 0.01).range
    assert high is None and low == pytest.approx(256 * 4, rel=0.005)


def linear(width, weight_variance, bias_variance):
    """Its output is a normal with a χ² variance, plus a uniform bias."""
    variances = {"weight_variance": [1, weight_variance], "bias_variance": [0, bias_variance]}
    return wl.MLP([width], activation="identity", biases="uniform", **variances)


def exact_distance(width, weight_variance, bias_variance):
    """By inverting the characteristic function, in units of the output's deviation."""
    share = weight_variance / (weight_variance + bias_variance)
    t, y = np.arange(0.025, 30, 0.05), np.arange(0.01, 5.5, 0.02)
    function = (1 + share * t**2 / width) ** (-width / 2)
    function *= np.sinc(math.sqrt(3 * (1 - share)) * t / np.pi)
    levels = 0.5 + np.sin(np.outer(y, t)) @ (function / t) * 0.05 / np.pi
    density = np.cos(np.outer(y, t)) @ function * 0.05 / np.pi
    gaps = y - special.ndtri(levels.clip(0.5, 1 - 1e-15))
    return math.sqrt(2 * 0.02 * density.clip(0) @ gaps**2)


FAMILIES = {
    "no bias": lambda width: (width, 1.0, 1e-9),
    "floor": lambda width: (width, 1.0, 0.4),
    "dip": lambda width: (width, 0.03, 1 / (3 * width)),
}
SOME_WIDTHS = np.unique(np.geomspace(4, 3000, 400).round().astype(int))


@functools.cache
def exact_curve(family):
    return [exact_distance(*FAMILIES[family](width)) for width in SOME_WIDTHS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "start", "tolerance"),
    [
        ("no bias", 16, 0.002),
        ("no bias", 500, 0.02),
        ("floor", 8, 0.014),
        ("dip", 24, 0.0025),
        ("dip", 300, 0.006),
        ("dip", 2048, 0.005),
        ("dip", 24, 0.0045),
    ],
)
def test_sampled_networks_against_their_exact_distance(family, start, tolerance):
    net = linear(*FAMILIES[family](start))
    found = [
        wl.required_width(net, [[1.0]], tolerance, of="outputs", effort=0.01, rng=seed)
        for seed in range(20)
    ]
    exact = last_crossing(SOME_WIDTHS, exact_curve(family), tolerance)
    # The grid of exact widths has steps of 1.7%.
    ranges = [(low, high and 1.02 * high) for low, high in (f.estimated_range for f in found)]
    assert_covers(ranges, exact)
    assert np.median([each.estimated for each in found]) == pytest.approx(exact, rel=0.15)


@pytest.mark.parametrize("start", [8, 30])
def test_a_dip_below_the_floor_is_not_taken_for_the_width(start):
    at_dip, at_floor = (exact_distance(*FAMILIES["floor"](width)) for width in (30, 10**6))
    assert at_dip < 0.006 < at_floor
    net = linear(*FAMILIES["floor"](start))
    found = wl.required_width(net, [[1.0]], 0.006, of="outputs", effort=0.01, rng=0)
    floor = float(re.search(r"levels off near ([\d.]+)%", found.estimated_method)[1]) / 100
    assert found.estimated is None and floor == pytest.approx(at_floor, abs=0.001)


def test_a_fall_towards_a_floor_gives_no_width():
    points = [measured(n, 0.03 + 1 / n, 0.002, Drift(-0.1, 0.1)) for n in (32, 128)]
    found = width_from(points, 0.025)
    assert found.estimated is found.range[1] is None and "level off near 3%" in found.method


def test_beyond_the_measurements_the_widest_one_speaks():
    """The narrow two are precise, and fall quickly. The widest shows that this does not last."""
    points = [measured(8, 0.3, 0.001), measured(64, 0.05, 0.0002), measured(128, 0.04, 0.005)]
    found = width_from(points, 0.03)
    assert found.estimated > 128 * 0.04 / 0.03 - 1 and "width 128" in found.method


def test_a_range_holds_its_estimate_where_only_some_widths_can_be_built():
    found = Width(101, (95, 107), "").fitted({101: 110, 107: 107}.get)
    assert (found.estimated, found.range) == (110, (95, 110))


def test_a_width_that_failed_takes_away_the_upper_end_of_the_forecast_that_it_refutes():
    diverged = Forecast(16, Estimate.between(math.inf, math.inf, math.inf, "unresolved", ""))
    assert width_from([diverged, measured(96, 0.05, 0.001)], 0.8).range == (17, 96)


def test_the_range_follows_a_steep_fall_between_two_measurements():
    points = [measured(n, v, v / 55) for n, v in ((8, 0.42), (17, 0.027), (64, 0.0072))]
    low, high = width_from(points, 0.047).range
    crossing = 8 * (17 / 8) ** (math.log(0.42 / 0.047) / math.log(0.42 / 0.027))
    assert low <= crossing <= high
