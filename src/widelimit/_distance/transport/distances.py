"""The public distances between samples."""

import math

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.transport import clouds, entropic
from widelimit._distance.transport.clouds import (
    Cloud,
    checked_clouds,
    in_original_units,
    power_mean,
)
from widelimit._distance.transport.exact import exact_distance
from widelimit._distance.transport.line import line_distance
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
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
    one, two, unit = checked_clouds(points, points2, weights, weights2)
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
    one, two, unit = checked_clouds(points, points2, weights, weights2)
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


def sinkhorn_divergence(
    points: ArrayLike,
    points2: ArrayLike,
    *,
    regularization: float,
    weights: ArrayLike | None = None,
    weights2: ArrayLike | None = None,
) -> float:
    """The debiased Sinkhorn divergence between two samples (Feydy et al., 2019).

    S = T(x, y) − T(x, x)/2 − T(y, y)/2, where T is the least value over couplings P of
    Σ P_ij |x_i − y_j|² + ε KL(P ‖ weights ⊗ weights2). It is zero from a sample to itself.

    Parameters
    ----------
    points, points2, weights, weights2
        As in `wasserstein`.
    regularization
        ε > 0, in the units of a squared distance.

    Returns
    -------
    float
        S, which is **not rooted**: it tends to W₂² as ε → 0.
    """
    regularization = checks.real(regularization, "regularization", above=0)
    one, two, unit = checked_clouds(points, points2, weights, weights2)
    size = max(one.size, two.size)
    require_memory(
        entropic.BYTES_PER_PAIR * size**2,
        f"The Sinkhorn divergence of {size:,} points",
        "Use fewer points, or sliced_wasserstein.",
    )
    extent = np.ptp(np.vstack([one.points, two.points]), axis=0).max()
    if extent == 0 or all(map(np.array_equal, one, two)):
        return 0.0
    # In units of the clouds' extent, an ε above 2^100 acts as an infinite one, so it is capped.
    shift = math.frexp(extent)[1]
    unit += shift
    mantissa, exponent = math.frexp(regularization)
    epsilon = math.ldexp(mantissa, min(exponent - 2 * unit, 100))
    if epsilon < 1e-200:
        raise InputError(
            "regularization is below 1e-200 times the squared distances. Raise it, or use "
            "wasserstein, whose square is the limit at 0."
        )

    def cost(source: Cloud, target: Cloud, scale: float) -> float:
        costs = clouds.distance_matrix(source, target)
        np.square(np.ldexp(costs, -shift, out=costs), out=costs)
        with one_blas_thread():  # Threads only slow its many short products down.
            return entropic.entropic_cost(source.masses, target.masses, costs, epsilon, scale)

    between = cost(one, two, 0)
    divergence = between - cost(one, one, between) / 2 - cost(two, two, between) / 2
    return in_original_units(max(divergence, 0.0), 2 * unit)
