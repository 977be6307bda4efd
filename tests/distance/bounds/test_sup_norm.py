import math

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit._distance.bounds.sup_norm import log_jacobian_norms

SEGMENT = [1, -1], [1, 1]


def test_it_covers_a_coupling_between_the_grid_points(rng):
    net = wl.MLP([64], weight_variance=2)
    x = np.column_stack([np.ones(21), np.linspace(-1, 1, 21)])
    features = np.maximum(x @ rng.normal(size=(300, 2, 64)), 0)
    covariances = np.concatenate([[wl.nngp(net, x)], features @ features.mT / 32])
    values, vectors = np.linalg.eigh(covariances)
    roots = vectors * np.sqrt(values.clip(0))[:, None] @ vectors.mT
    squares = ((roots[1:] - roots[0]) @ rng.normal(size=(300, 21, 1))) ** 2
    for cells in (1, 3, 64):
        found = wl.sup_norm_bound(net, *SEGMENT, cells=cells)
        assert squares.max(axis=1).mean() < found.value**2
        assert squares.mean() < (found.grid_bound + found.grid_gap) ** 2


def test_the_formula_at_the_chosen_moment_and_radius():
    found = wl.sup_norm_bound(wl.MLP([256], weight_variance=2), *SEGMENT)
    p, radius = found.moment, found.radius
    norms = [stats.chi.moment(p, degrees) ** (1 / p) for degrees in (1, 256)]
    jacobian = norms[0] * math.sqrt(2 / 256) * norms[1]
    expected = (found.grid_bound + found.grid_gap) / math.sqrt(radius)
    expected += 2 * p / (p - 1) * 2 * radius ** (1 - 1 / p) * jacobian
    assert found.value == pytest.approx(expected)
    assert found.value == pytest.approx(1.72, rel=0.01)


def test_the_jacobian_ceiling_is_attained_by_a_linear_network(rng):
    net = wl.MLP([3, 5], outputs=2, activation="identity", weight_variance=1.5)
    column = rng.normal(size=(200_000, 3, 1)) * math.sqrt(1.5 / 4)
    for shape in ((5, 3), (2, 5)):
        column = rng.normal(size=(200_000, *shape)) * math.sqrt(1.5 / shape[1]) @ column
    fourth = (column**2).sum(axis=(1, 2)) ** 2
    ceiling = math.exp(4 * log_jacobian_norms(net, 4, 1, np.array([2.0, 4.0]))[1])
    assert abs(fourth.mean() - ceiling) < 4 * stats.sem(fourth)


def test_a_grid_that_sees_only_the_origin_still_bounds_the_corners():
    net = wl.MLP([4])
    found = wl.sup_norm_bound(net, [-1, -1], [1, 1], cells=1)
    assert found.grid_bound == 0
    assert found.value > wl.distance(net, [[1, 1]]).value


def test_a_point_and_a_linear_network():
    net = wl.MLP([64], activation="tanh")
    assert wl.sup_norm_bound(net, [1, 2], [1, 2]).value == wl.bound(net, [[1, 2]]).value
    assert wl.sup_norm_bound(wl.MLP([]), *SEGMENT, cells=4).value == 0


@pytest.mark.parametrize(
    ("low", "high", "cells", "message"),
    [
        ([0, 2], [1, 1], None, r"low\[1\] is above"),
        ([0], [1, 1], None, "one number for every feature"),
        ([0, np.nan], [1, 1], None, "low must be finite"),
        ([0] * 30, [1] * 30, 10, "Use at most 1"),
        ([0], [1], 0, "cells must be"),
    ],
)
def test_refusals(low, high, cells, message):
    with pytest.raises(wl.InputError, match=message):
        wl.sup_norm_bound(wl.MLP([8]), low, high, cells=cells)
