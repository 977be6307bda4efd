"""The exact and the sliced Wasserstein distance between two samples.

On the line, matching quantiles is optimal (Peyré and Cuturi, 2019). POT's `wasserstein_1d` takes
8 times as long, and its rounded sums of weights can give 7 for equal laws, or 0 where a light far
point makes the distance 1 (benchmarks/own_numerics.py).
"""

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.transport import clouds
from widelimit._distance.transport.clouds import EPS, Cloud, in_original_units, power_mean
from widelimit._distance.transport.exact import exact_distance
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint
from widelimit._support.streams import Seed, root_stream

MAX_PROJECTIONS = 10**6


def wasserstein(
    points: ArrayLike,
    points2: ArrayLike,
    *,
    p: float = 2,
    weights: ArrayLike | None = None,
    weights2: ArrayLike | None = None,
) -> float:
    """The exact Wasserstein distance between two samples.

    W_p = (min Σ P_ij |x_i − y_j|^p)^(1/p), over all couplings P of the weights, with the Euclidean
    norm. One dimension is solved by sorting. More go to POT's network simplex (Bonneel et al.,
    2011), whose plan is checked by its duality gap. Samples of equal size and equal weights go to
    SciPy's assignment solver or, if large, to an auction whose plan is checked in the same way.
    What cannot be solved accurately raises `InputError`.

    Parameters
    ----------
    points, points2
        Shapes (n, d) and (m, d). Shape (n,) is n numbers. Further axes are flattened, so the
        result of `sample` can be passed as it is.
    p
        The order, at least 1.
    weights, weights2
        The mass of each point, with sum 1. Equal by default.

    Returns
    -------
    float
        W_p itself, not its power.
    """
    p = checks.real(p, "p", minimum=1)
    one, two, unit = clouds.checked_clouds(points, points2, weights, weights2)
    solve = _line_distance if one.points.shape[1] == 1 else exact_distance
    return in_original_units(solve(one, two, p), unit)


def sliced_wasserstein(
    points: ArrayLike,
    points2: ArrayLike,
    *,
    p: float = 2,
    projections: int = 200,
    weights: ArrayLike | None = None,
    weights2: ArrayLike | None = None,
    rng: Seed = None,
) -> float:
    """A Monte Carlo estimate of the sliced Wasserstein distance (Bonneel et al., 2015).

    SW_p = (E W_p^p(θ·x, θ·y))^(1/p), with θ uniform on the unit sphere. It is never above W_p,
    and costs one sort for each direction.

    Parameters
    ----------
    points, points2, p, weights, weights2
        As in `wasserstein`.
    projections
        The number of directions. The sampling error falls as its inverse square root.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    float
        SW_p itself, not its power.
    """
    p = checks.real(p, "p", minimum=1)
    projections = checks.integer(projections, "projections", maximum=MAX_PROJECTIONS)
    one, two, unit = clouds.checked_clouds(points, points2, weights, weights2)
    generator = np.random.default_rng(root_stream(rng))
    dimension = one.points.shape[1]
    if dimension == 1:
        return in_original_units(_line_distance(one, two, p), unit)
    centre = np.median(one.points, axis=0)  # A common offset would cost the projections digits.
    x, y = one.points - centre, two.points - centre
    values = []
    for block in clouds.row_blocks(projections, one.size + two.size + dimension, dimension):
        directions = generator.standard_normal((block.stop - block.start, dimension))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        for line, line2 in zip(directions @ x.T, directions @ y.T, strict=True):
            checkpoint()
            projected = Cloud(line[:, None], one.masses), Cloud(line2[:, None], two.masses)
            values.append(_line_distance(*projected, p))
    return in_original_units(power_mean(np.array(values), 1 / projections, p), unit)


def _line_distance(one: Cloud, two: Cloud, p: float) -> float:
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
