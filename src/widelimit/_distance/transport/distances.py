"""The exact and the sliced Wasserstein distance between two samples."""

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.transport import clouds
from widelimit._distance.transport.clouds import Cloud, in_original_units, power_mean
from widelimit._distance.transport.exact import exact_distance
from widelimit._distance.transport.line import line_distance
from widelimit._support import checks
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
    solve = line_distance if one.points.shape[1] == 1 else exact_distance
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
        return in_original_units(line_distance(one, two, p), unit)
    centre = np.median(one.points, axis=0)  # A common offset would cost the projections digits.
    x, y = one.points - centre, two.points - centre
    values = []
    for block in clouds.row_blocks(projections, one.size + two.size + dimension, dimension):
        directions = generator.standard_normal((block.stop - block.start, dimension))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        for line, line2 in zip(directions @ x.T, directions @ y.T, strict=True):
            checkpoint()
            projected = Cloud(line[:, None], one.masses), Cloud(line2[:, None], two.masses)
            values.append(line_distance(*projected, p))
    return in_original_units(power_mean(np.array(values), 1 / projections, p), unit)
