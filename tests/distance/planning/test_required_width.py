import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit import layers
from widelimit._distance.planning.search import least_width

X = np.array([(1, 1, 1), (1, -1, 0.5), (-0.5, 2, 0)])


def at(net, width):
    return dataclasses.replace(net, hidden=[width] * len(net.hidden))


@pytest.mark.parametrize(
    ("net", "tolerance"),
    [
        (wl.MLP([7, 900]), 0.01),
        (wl.MLP([1]), 0.3),
        (wl.MLP([1] * 3, outputs=5, activation="tanh", bias_variance=0.1), 1e-4),
    ],
)
def test_one_input_gets_the_least_widths(net, tolerance):
    found = wl.required_width(net, X[:1], tolerance)
    for measure, width in ((wl.distance, found.estimated), (wl.bound, found.guaranteed)):
        serves, fails = (measure(at(net, each), X[:1]).relative for each in (width, width - 1))
        assert serves <= tolerance < fails


def test_several_inputs_agree_with_distance():
    net = wl.MLP([8, 8], weight_variance=2)
    found = wl.required_width(net, X, 0.02, rng=1)
    assert found == wl.required_width(net, X, 0.02, rng=1, workers=1)
    there = wl.distance(at(net, found.estimated), X, rng=1, effort=0.2)
    assert there.relative == pytest.approx(0.02, rel=0.05)
    assert found.estimated < found.guaranteed
    assert json.loads(json.dumps(found.to_dict()))["estimated"] == found.estimated


def test_a_tiny_tolerance_follows_the_first_order_law():
    found = wl.required_width(wl.MLP([1]), X[:1], 1e-10)
    assert found.estimated == pytest.approx(1.530931e10, rel=1e-6)
    assert found.guaranteed is None
    assert "out of reach" in found.guaranteed_method


def test_an_unreachable_tolerance():
    found = wl.required_width(wl.MLP([1]), X[:1], 1e-300)
    assert found.estimated is found.guaranteed is None
    assert "distance is still 1.5e-15" in repr(found)


def test_no_guarantee_without_a_lipschitz_constant():
    found = wl.required_width(wl.MLP([8], activation="sign"), X[:1], 0.01)
    assert (found.estimated, found.guaranteed) == (1, None)
    assert "Lipschitz" in found.guaranteed_method


@pytest.mark.parametrize(
    ("net", "x", "tolerance"),
    [(wl.MLP([]), X, 0.01), (wl.MLP([8]), 0 * X, 0.01), (wl.MLP([8]), X, 2)],
)
def test_when_any_width_serves(net, x, tolerance):
    found = wl.required_width(net, x, tolerance, rng=0)
    assert found.estimated == found.guaranteed == 1


@pytest.mark.parametrize(
    ("net", "tolerance", "message"),
    [
        (wl.MLP([8]), 0, "tolerance must be above 0"),
        (wl.MLP([8]), math.nan, "tolerance must be a finite number"),
        (wl.MLP([8], weights="uniform"), 0.1, "empirical_distance"),
        (layers.Sequential(layers.Dense(2), layers.LayerNorm()), 0.1, "ends in a Dense"),
    ],
)
def test_refusals(net, tolerance, message):
    with pytest.raises(wl.InputError, match=message):
        wl.required_width(net, X, tolerance)


@given(
    answer=st.integers(1, 10**13),
    power=st.sampled_from([0.25, 0.5, 1, 2]),
    ceiling=st.sampled_from([1.001, 3, math.inf]),
    start=st.floats(0, 1e20),
)
def test_the_search_finds_the_least_width(answer, power, ceiling, start):
    calls = []

    def distance(width):
        calls.append(width)
        return min(((answer - 0.5) / width) ** power, ceiling)

    assert least_width(distance, 1, start) == answer
    assert len(calls) <= (6 if ceiling == math.inf else 40)


def test_a_network_with_a_gaussian_output_needs_no_width_though_it_is_no_stack():
    parts = layers.Dense(8), layers.Nonlinearity("tanh"), layers.Dense(8)
    net = layers.Sequential(*parts, layers.Nonlinearity("sign"), layers.Dense(1))
    found = wl.required_width(net, X[:1], 0.01, effort=0.02, rng=0)
    assert (found.estimated, found.estimated_range) == (1, (1, 1))
