"""The bracket on several inputs, against cases whose true distance is known."""

import dataclasses
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import public_table
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit._networks.graph.patterns import stacks_unrecognised
from widelimit.layers import (
    Conv,
    Dense,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    Nonlinearity,
    Residual,
    Sequential,
)

X = np.array([(1, 1, 1), (1, -1, 0.5), (-0.5, 2, 0), (0, 1, -1), (2, 0.5, -1), (-1, -1, 1.5)])
RELU = wl.MLP([32, 32], weight_variance=2)


def quick(net, x, **options):
    found = wl.distance(net, x, **{"effort": 0.05, "rng": 1} | options)
    assert 0 <= found.lower <= found.value <= found.upper
    return found


def sampled(net, x, **options):
    """As for a network of which nothing exact is known: both ends can then miss."""
    with stacks_unrecognised():
        return quick(net, x, **options)


def exact(net, row):
    return wl.distance(net, [row]).value


def orthonormal_truth(width, rows):
    """A linear network on k orthonormal inputs has the law of one input with k outputs."""
    return exact(wl.MLP([width], activation="identity", outputs=rows), np.eye(rows)[0])


@pytest.mark.parametrize(
    "net",
    [
        RELU,
        wl.MLP([3], weight_variance=2),
        wl.MLP([16, 16], activation="tanh", weight_variance=2, bias_variance=0.1),
        wl.MLP([64], outputs=5),
    ],
    ids=repr,
)
def test_sampled_ends_closely_enclose_the_exact_distance(net):
    found, truth = sampled(net, X[:1], effort=0.5), exact(net, X[0])
    assert 0.6 * truth < found.lower < truth < found.upper < 1.2 * truth


@pytest.mark.parametrize(("width", "rows"), [(32, 4), (4, 6)])
def test_sampled_ends_enclose_the_truth_in_several_dimensions(width, rows):
    found = sampled(wl.MLP([width], activation="identity"), np.eye(rows), effort=0.3)
    truth = orthonormal_truth(width, rows)
    assert 0.5 * truth < found.lower < truth < found.upper < 1.5 * truth


def test_more_rows_than_the_flow_takes():
    found = quick(wl.MLP([256], activation="identity"), np.eye(60))
    truth = orthonormal_truth(256, 60)
    assert "Gaussian coupling of the rest" in found.method
    assert found.lower < truth < found.upper
    assert found.value == pytest.approx(truth, rel=0.1)


def test_the_sampled_estimate_sees_beyond_the_leading_directions():
    found = sampled(wl.MLP([256], activation="identity"), np.eye(60), effort=0.1)
    assert found.value == pytest.approx(orthonormal_truth(256, 60), rel=0.15)


@pytest.mark.slow
def test_the_bracket_covers_as_often_as_it_says():
    """The confidence is low so that misses are common, and a few seeds can measure their rate."""
    net, multiples = wl.MLP([64], weight_variance=2), np.array([1, 2, 0.5])
    confidence, seeds = 0.4, 80
    truth = np.linalg.norm(multiples) * exact(net, X[0])
    x, options = np.outer(multiples, X[0]), {"confidence": confidence, "workers": 1}
    runs = [sampled(net, x, rng=seed, **options) for seed in range(seeds)]
    misses = sum(not run.lower <= truth <= run.upper for run in runs)
    # Three limits share the risk, but the Bures coupling is too far above the truth to miss.
    allowed = stats.binom.ppf(0.995, seeds, (1 - confidence) * 2 / 3)
    # About 20 of the 43 allowed do miss, so three times as many would fail. With hardly any
    # misses, the test would have lost that power.
    assert allowed / 5 < misses <= allowed


@pytest.mark.parametrize(
    ("net", "rows", "ratio"),
    [
        (wl.MLP([16, 16], weight_variance=2), 6, 1.4),
        (wl.MLP([256, 256]), 4, 1.4),
        (wl.MLP([64, 64], activation="tanh"), 3, 2),
    ],
    ids=repr,
)
def test_the_bracket_is_narrow(net, rows, ratio):
    found = quick(net, X[:rows], effort=0.3)
    assert found.upper < ratio * found.lower
    assert found.upper < wl.bound(net, X[:rows]).value


def test_the_bracket_is_narrow_on_a_table():
    x = np.loadtxt(public_table("iris.csv"), delimiter=",", usecols=range(4))
    found = quick(wl.MLP([256, 256]), x, effort=0.2)
    assert found.upper < 3 * found.lower


def test_higher_confidence_widens_the_bracket():
    loose, strict = (sampled(RELU, X[:2], confidence=level) for level in (0.6, 0.999))
    assert strict.lower < loose.lower < loose.upper < strict.upper


def test_one_seed_gives_one_result_whatever_the_workers():
    with ThreadPoolExecutor(3) as pool:
        results = [quick(RELU, X[:3], **how) for how in ({"workers": 1}, {}, {"executor": pool})]
    assert results[0] == results[1] == results[2] != quick(RELU, X[:3], rng=2)


def test_the_result_explains_itself():
    net = dataclasses.replace(RELU, outputs=2)
    found = quick(net, X[:3])
    rows = [exact(net, row) for row in X[:3]]
    assert found.row_range == pytest.approx((min(rows), max(rows)))
    assert found.relative == pytest.approx(found.value / math.sqrt(2 * wl.nngp(net, X[:3]).trace()))
    assert "lower: single rows (proven); upper: averaged flow (sampled)" in found.method
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["confidence"] == 0.99


def test_one_input_is_exact_for_any_order():
    found = wl.distance(wl.MLP([64]), X[:1], p=4)
    assert found.lower <= 0.043995722 * (1 + 1e-7) and found.upper >= 0.043995722 * (1 - 1e-7)
    assert found.upper - found.lower < 1e-5 * found.value
    assert found.method.startswith("exact")


@pytest.mark.parametrize(
    "net",
    [
        Sequential(Conv(8, 3), Nonlinearity("relu"), GlobalAvgPool(), Dense(1)),
        Sequential(
            Flatten(), Dense(16), LayerNorm(), Residual(Nonlinearity("relu"), Dense(16)), Dense(2)
        ),
    ],
    ids=["convolution", "residual"],
)
def test_other_architectures_get_sampled_ends(net, rng):
    images = rng.normal(size=(3, 4, 4, 2))
    found = quick(net, images, effort=0.2)
    assert 0 < found.upper < 2.5 * found.lower
    assert "proven" not in found.method and found.row_range is None


def test_the_upper_end_is_above_what_large_samples_show():
    """On a line, sorting gives the distance with little noise, and projecting only lowers it."""
    net = Sequential(Dense(2), Nonlinearity("relu"), Dense(2), Nonlinearity("erf"), Dense(1))
    basis = np.linalg.eigh(wl.nngp(net, X[:2])).eigenvectors
    draws = [f(net, X[:2], 100_000, rng=3)[..., 0] @ basis for f in (wl.sample, wl.sample_limit)]
    projected = math.sqrt(np.square(np.sort(draws[0], 0) - np.sort(draws[1], 0)).mean(0).sum())
    assert projected < quick(net, X[:2], effort=0.2).upper < 2 * projected


@settings(max_examples=8)
@given(
    st.sampled_from(["relu", "erf", "abs"]),
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.integers(2, 6),
)
def test_the_bracket_is_inside_the_proven_bounds(activation, hidden, rows):
    net = wl.MLP(hidden, activation=activation)
    found = quick(net, X[:rows], effort=0.01)
    assert found.row_range[1] * (1 - 1e-5) <= found.lower
    assert found.upper <= wl.bound(net, X[:rows]).value
