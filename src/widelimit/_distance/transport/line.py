"""Transport on the real line, where matching quantiles is optimal (Peyré and Cuturi, 2019).

POT's `wasserstein_1d` takes 8 times as long, and its rounded sums of weights can give 7 for equal
laws, or 0 where a light far point makes the distance 1 (benchmarks/own_numerics.py).
"""

import numpy as np

from widelimit._distance.transport.clouds import EPS, Cloud, power_mean
from widelimit._support.checks import Array


def line_distance(one: Cloud, two: Cloud, p: float) -> float:
    if one.pairs_off_with(two):
        gaps = np.abs(np.sort(one.points[:, 0]) - np.sort(two.points[:, 0]))
        return power_mean(gaps, 1 / one.size, p)
    (x, a), (y, b) = _sorted(one), _sorted(two)
    # Cumulative masses near 1 round a light tail away, so each half is summed from its own end.
    halves = _first_half(x, a, y, b), _first_half(x[::-1], a[::-1], y[::-1], b[::-1])
    gaps, masses = np.concatenate(halves, axis=1)
    return power_mean(gaps, masses, p)


def _sorted(cloud: Cloud) -> tuple[Array, Array]:
    order = np.argsort(cloud.points[:, 0])
    return cloud.points[order, 0], cloud.masses[order]


def _first_half(x: Array, a: Array, y: Array, b: Array) -> tuple[Array, Array]:
    """The gap between the quantile functions on each stretch of (0, 1/2), and its length."""
    levels, levels2 = _running_sum(a), _running_sum(b)
    ends = np.sort(np.concatenate([levels[levels < 0.5], levels2[levels2 < 0.5], [0.5]]))
    masses = np.diff(ends, prepend=0)
    # 0.1 + 0.2 and 0.3 differ by rounding. Sent to a far point, even that mass would count.
    real = masses > 8 * EPS * ends
    ends, masses = ends[real], masses[real]
    return np.abs(x[np.searchsorted(levels, ends)] - y[np.searchsorted(levels2, ends)]), masses


def _running_sum(masses: Array) -> Array:
    """cumsum to the last digit: multiples of 2^-52 add exactly, and what is left is tiny."""
    coarse = np.floor(masses / EPS) * EPS
    return np.cumsum(coarse) + np.cumsum(masses - coarse)
