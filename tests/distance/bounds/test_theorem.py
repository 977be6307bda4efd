import dataclasses
import json
import math

import numpy as np
import pytest
from cases import assert_agrees, reference_cases, reference_mlp
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit._distance.bounds import bound_from
from widelimit._distance.bounds.spectra import layer_spectra, weighted_outer_moment
from widelimit._distance.one_input import row_distances
from widelimit._finite.subject import subject_of
from widelimit._support.parallel import SERIAL

X = np.array([(1, 1, 1), (1, -1, 0.5), (-0.5, 2, 0), (0, 1, -1), (2, 0.5, -1), (-1, -1, 1.5)])
METHODS = ["sharpest", "paper"]


def he(hidden, **options):
    return wl.MLP(hidden, weight_variance=2, **options)


def gap_free(net, x, measure=None):
    """The sharpest bound without the per-direction costs."""
    spectra = layer_spectra(subject_of(net, x, SERIAL), measure)
    return bound_from(dataclasses.replace(spectra, directional=None)).value


@pytest.mark.parametrize("case", reference_cases("bounds"))
def test_reference_values(case):
    found = wl.bound(reference_mlp(case), case["inputs"], method="paper")
    assert_agrees(found.value, case["bound"], 1e-9)
    assert_agrees(found.constants, case["constants"], 1e-9)


@pytest.mark.parametrize(
    ("net", "rows", "expected"),
    [
        (he([256]), 1, (3.16, 0.198, 0.196, 0.196)),
        (he([256] * 10), 1, (3.16, 14.8, 1.96, 1.96)),
        (he([256] * 3), 3, (12.8, 3.90, 2.01, 1.30)),
        (he([256] * 3), 6, (44.8, 12.9, 3.53, 2.34)),
        (wl.MLP([256] * 3, activation="tanh"), 3, (8.08, 1.18, 0.432, 0.432)),
    ],
)
def test_each_improvement(net, rows, expected):
    paper = wl.bound(net, X[:rows], method="paper")
    found = paper.constants[0], paper.value, gap_free(net, X[:rows]), wl.bound(net, X[:rows]).value
    assert found == pytest.approx(expected, rel=4e-3)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(8, (1.91, 0.384, 0.269)), (32, (32.5, 0.390, 0.279)), (128, (521, 0.390, 0.279))],
)
def test_function_space_on_the_circle(rows, expected):
    angles = 2 * np.pi * np.arange(rows) / rows
    x = math.sqrt(2) * np.column_stack([np.cos(angles), np.sin(angles)])
    net, measure = he([256]), np.full(rows, 1 / rows)
    paper, sharpest = (wl.bound(net, x, method=m, measure=measure).value for m in METHODS[::-1])
    assert (paper, gap_free(net, x, measure), sharpest) == pytest.approx(expected, rel=4e-3)


def test_only_the_paper_jumps_at_equal_inputs():
    net = he([64, 64])
    pairs = [[(1, 1, 1), (1 + gap, 1 - gap, 1)] for gap in (1e-2, 1e-5, 1e-9, 0)]
    paper = [wl.bound(net, x, method="paper").value for x in pairs]
    assert [paper[0], paper[1], paper[3]] == pytest.approx([331, 3.3e5, 1.35], rel=0.01)
    assert [gap_free(net, x) for x in pairs[1:]] == pytest.approx([1.087] * 3, rel=1e-3)
    assert np.ptp([wl.bound(net, x).value for x in pairs[1:]]) < 1e-6


@pytest.mark.parametrize("slope", [0, 0.3, -1, 1, 2.5])
def test_three_point_moments_match_sampling(slope, rng):
    x, mass = np.vstack([X[:3], -2 * X[0], 0 * X[0]]), np.array([0.5, 1, 2, 0.3, 1])
    g = rng.normal(size=(200_000, 3)) @ x.T
    s = np.where(g > 0, g, slope * g) * np.sqrt(mass)
    draws = (s**2).sum(axis=1)[:, None, None] * s[:, :, None] * s[:, None, :]
    exact = weighted_outer_moment((slope, 1), x @ x.T, mass)
    assert np.all(np.abs(draws.mean(axis=0) - exact) <= 4.5 * stats.sem(draws) + 1e-9)


@pytest.mark.parametrize(("name", "bias"), [("relu", 0), ("abs", 0.5), ("tanh", 0), ("gelu", 0.2)])
def test_one_layer_covers_the_coupling_it_is_built_on(name, bias, rng):
    net = wl.MLP([24], activation=name, bias_variance=bias)
    weights = rng.normal(size=(4000, 24, 3)) / math.sqrt(3)
    s = net.activation(weights @ X[:4].T + rng.normal(size=(4000, 24, 1)) * math.sqrt(bias))

    def root(matrix):
        values, vectors = np.linalg.eigh(matrix)
        return vectors * np.sqrt(values.clip(0))[..., None, :] @ vectors.mT

    sampled, kernel = s.mT @ s / 24, wl.nngp(net, X[:4]) - bias
    costs = [((root(sampled + b) - root(kernel + b)) ** 2).sum(axis=(1, 2)) for b in (0, bias)]
    least = min(cost.mean() - 4 * stats.sem(cost) for cost in costs)
    assert least < wl.bound(net, X[:4]).value ** 2 < 25 * least


@given(
    name=st.sampled_from(["relu", "abs", "tanh", "gelu", "sigmoid", "cos", "elu"]),
    hidden=st.lists(st.sampled_from([12, 64, 1000, 10**9]), min_size=1, max_size=3),
    outputs=st.integers(1, 4),
    weight=st.floats(0.2, 4),
    bias=st.sampled_from([0, 0.1, 2]),
    rows=st.lists(st.integers(0, 5), min_size=1, max_size=3),
)
def test_true_distance_then_sharpest_then_paper(name, hidden, outputs, weight, bias, rows):
    net = wl.MLP(
        hidden, outputs=outputs, activation=name, weight_variance=weight, bias_variance=bias
    )
    sharpest, paper = (wl.bound(net, X[rows], method=method) for method in METHODS)
    # The truth for one row, and a lower bound on it for several.
    below = math.hypot(*row_distances(net, X[rows], 2, SERIAL)[0])
    assert below <= sharpest.value <= min(paper.value, sharpest.trivial)
    assert np.all(np.less_equal(sharpest.by_layer, paper.by_layer))


@pytest.mark.parametrize("name", ["relu", "tanh", "gelu", "softplus", "cos", "hardtanh"])
def test_the_trivial_bound_covers_independent_draws(name):
    net = wl.MLP([2] * 4, activation=name, weight_variance=3, bias_variance=0.1)
    squares = (wl.sample(net, X[:2], 50_000, rng=0) ** 2).sum(axis=(1, 2))
    least = squares.mean() - 4 * stats.sem(squares) + np.trace(wl.nngp(net, X[:2]))
    assert wl.bound(net, X[:2]).trivial ** 2 >= least


@pytest.mark.parametrize("method", METHODS)
def test_fields(method):
    net = he([100, 200, 50], outputs=3, bias_variance=0.1)
    found = wl.bound(net, X[:2], method=method)
    assert sum(found.terms) == pytest.approx(found.value)
    assert found.relative == pytest.approx(found.value / (3 * np.trace(wl.nngp(net, X[:2]))) ** 0.5)
    start = wl.bound(he([100, 200], outputs=50, bias_variance=0.1), X[:2], method=method)
    assert found.by_layer == pytest.approx((*start.by_layer, found.value))
    assert found.by_layer[0] == 0
    assert (found.constants is None) == (method == "sharpest")
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["method"] == method


def test_the_papers_terms_grow_towards_the_input():
    found = wl.bound(he([256] * 10), X[:1], method="paper")
    assert found.terms == pytest.approx(math.sqrt(10 / 256) * 2 ** (np.arange(9, -1, -1) / 2))
    assert not found.informative
    assert "no better than the trivial 2" in repr(found)


@pytest.mark.parametrize("method", METHODS)
def test_a_measure_counts_rows(method):
    net = wl.MLP([500, 500], activation="tanh", bias_variance=0.1)
    weighted = wl.bound(net, X[:3], method=method, measure=[0.75, 0, 0.25])
    repeated = wl.bound(net, X[[0, 2, 0, 0]], method=method)
    assert (2 * weighted.value, weighted.relative) == pytest.approx(
        (repeated.value, repeated.relative)
    )


def test_workers_rotation_and_order_change_nothing(rng):
    net = he([300] * 3, bias_variance=0.1)
    found = wl.bound(net, X, workers=1)
    assert found == wl.bound(net, X, workers=2)
    turned = X[::-1] @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    assert wl.bound(net, turned).value == pytest.approx(found.value, rel=1e-9)
