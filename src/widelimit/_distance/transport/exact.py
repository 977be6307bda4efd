"""Exact transport in several dimensions: the value is proven, or there is an error."""

import math

import numpy as np

from widelimit._distance.transport import clouds, plans
from widelimit._distance.transport.auction import auction_plan
from widelimit._distance.transport.clouds import Cloud, lengths, power_mean, row_blocks
from widelimit._distance.transport.plans import Coupling
from widelimit._support.checks import Array
from widelimit._support.errors import ResourceError
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import available_memory, require_memory

_MAX_PAIRS = 10**10
_MAX_OPERATIONS = 10**13

# Relative errors of W_p; those of its power are p times as large.
_TOLERANCE = 1e-10
_LARGE_TOLERANCE = 1e-8  # The solver's rounding grows with size, and a second solve is slow.
_LAZY_TOLERANCE = 1e-6  # Without a cost matrix, costs can be neither capped nor refined.
_LARGE = 5000  # Points in both clouds together.

_BYTES_PER_PAIR = 56  # Distances, costs, reduced costs, and POT's flows and graph.
_MAX_ASSIGNMENT = 1000  # Points in each cloud. Beyond, the auction is worth loading.
_LEAST_COST = 1e-280  # A smaller one may have lost digits to underflow.
_MAX_RESCALINGS = 100
_MAX_REFINEMENTS = 3
_HEADROOM = 1e6  # The widest useful ratio between the cap on costs and the largest cost in use.


def require_solvable(size: int, size2: int, dimension: int, p: float, remedy: str) -> None:
    """Refuse clouds whose exact distance would not fit in memory, or would take days."""
    if dimension == 1 or min(size, size2) == 1:
        return
    what = f"Exact transport between {size:,} and {size2:,} points in {dimension:,} dimensions"
    if size * size2 > min(_MAX_PAIRS, _MAX_OPERATIONS / dimension):
        raise ResourceError(
            f"{what} is too large: the limits are {_MAX_PAIRS:.0e} pairs of points, and "
            f"{_MAX_OPERATIONS:.0e} pairs times dimensions. {remedy}"
        )
    if p not in (1, 2):
        remedy += " With p = 1 or 2, no cost matrix is needed."
        require_memory(_BYTES_PER_PAIR * size * size2, what, remedy)


def exact_distance(one: Cloud, two: Cloud, p: float) -> float:
    if min(one.size, two.size) == 1:
        return power_mean(lengths(one.points - two.points), one.masses * two.masses, p)
    remedy = "Use fewer points, or sliced_wasserstein."
    require_solvable(one.size, two.size, one.points.shape[1], p, remedy)
    if p in (1, 2) and not _matrix_fits(one.size * two.size):
        return _lazy_distance(one, two, p)
    distances = clouds.distance_matrix(one, two)
    value = _permutation_distance(one, two, distances, p) if one.pairs_off_with(two) else None
    return _simplex_distance(one, two, distances, p) if value is None else value


def _matrix_fits(pairs: int) -> bool:
    return pairs < _MAX_ASSIGNMENT**2 or _BYTES_PER_PAIR * pairs < available_memory() / 2


def _capped_costs(distances: Array, radius: float, p: float) -> Array:
    """min(distance / radius, 1)^p."""
    costs = np.empty_like(distances)
    for rows in row_blocks(*distances.shape):
        costs[rows] = (np.minimum(distances[rows], radius) / radius) ** p
    return costs


def _permutation_distance(one: Cloud, two: Cloud, distances: Array, p: float) -> float | None:
    """For samples of equal size, without the import of POT. None if a far outlier spoils it."""
    radius = float(distances.max()) or 1.0
    costs = _capped_costs(distances, radius, p)
    if one.size > _MAX_ASSIGNMENT:
        plan = auction_plan(costs, _TOLERANCE / 2)
        if plan is None or not _is_proven(one, two, plan, radius, p, costs):
            return None
        return power_mean(plan.lengths(one, two), plan.masses, p)
    from scipy.optimize import linear_sum_assignment

    # The potentials of shortest augmenting paths never exceed the optimal total, so rounding stays
    # relative to the answer. Only underflow of the costs can spoil it.
    _, partners = interruptibly(linear_sum_assignment, costs)
    value = power_mean(lengths(one.points - two.points[partners]), one.masses, p)
    return value if value == 0 or (value / radius) ** max(p, 2) > _LEAST_COST else None


def _tolerance(one: Cloud, two: Cloud) -> float:
    return _LARGE_TOLERANCE if one.size + two.size > _LARGE else _TOLERANCE


def _is_proven(
    one: Cloud, two: Cloud, plan: Coupling, radius: float, p: float, costs: Array
) -> bool:
    blocks = ((rows, costs[rows]) for rows in row_blocks(*costs.shape))
    return plans.is_optimal(one, two, plan, radius, p, blocks, _tolerance(one, two))


def _simplex_distance(one: Cloud, two: Cloud, distances: Array, p: float) -> float:
    """The simplex resolves costs only to a fraction of the largest, so cap them at a radius.

    Capping can only lower the optimum: a plan that is optimal for capped costs, and uses no capped
    arc, is optimal for the true ones. The radius is found by bisection; the first usually serves.
    """
    farthest = high = float(distances.max()) or 1.0
    # Every point sends its mass at least to its nearest neighbour, so some arc is this long.
    low = float(max(distances.min(axis=0).max(), distances.min(axis=1).max()))
    headroom = _HEADROOM ** (1 / p)
    radius = min(high, low * headroom) or high
    tried = set()
    for _ in range(_MAX_RESCALINGS):
        tried.add(radius)
        costs = _capped_costs(distances, radius, p)
        plan = plans.dense_plan(one, two, costs)
        for refinement in range(_MAX_REFINEMENTS + 1):
            longest = float(plan.lengths(one, two).max())
            if distances[plan.sources, plan.targets].max() > radius:
                low = radius
                break
            if _is_proven(one, two, plan, radius, p, costs):
                return _value(one, two, plan, p, farthest, _tolerance(one, two))
            if longest * headroom < radius or refinement == _MAX_REFINEMENTS:
                high = min(radius, longest * headroom)
                break
            plan = _refined(one, two, costs, plan)
        if high not in tried and (low == radius or high < low * headroom or not low):
            radius = high
        elif low and high > low * (1 + 0.2 / p):
            radius = math.sqrt(low) * math.sqrt(high)
        else:
            break
    raise plans.unproven("its costs span more digits than a float64 holds")


def _refined(one: Cloud, two: Cloud, costs: Array, plan: Coupling) -> Coupling:
    """Iterative refinement: solve again on the reduced costs C − f − g, capped and rescaled."""
    reduced = np.empty_like(costs)
    for rows in row_blocks(*costs.shape):
        block = costs[rows] - plan.g
        reduced[rows] = block - block.min(axis=1, keepdims=True)
    cap = 4 * (one.size + two.size) * reduced[plan.sources, plan.targets].max()
    if cap == 0:
        return plan
    np.minimum(reduced, cap, out=reduced)
    reduced /= cap
    better = plans.dense_plan(one, two, reduced)
    return better._replace(g=plan.g + cap * better.g)


def _lazy_distance(one: Cloud, two: Cloud, p: float) -> float:
    radius = float(lengths(np.ptp(np.vstack([one.points, two.points]), axis=0)[None])[0]) or 1.0
    plan = plans.lazy_plan(one, two, p, radius)
    blocks = ((rows, (block / radius) ** p) for rows, block in clouds.distance_blocks(one, two))
    if not plans.is_optimal(one, two, plan, radius, p, blocks, _LAZY_TOLERANCE):
        raise plans.unproven("the costs span too many digits for the solver that stores no matrix")
    return _value(one, two, plan, p, radius, _LAZY_TOLERANCE)


def _value(
    one: Cloud, two: Cloud, plan: Coupling, p: float, farthest: float, tolerance: float
) -> float:
    """The plan's W_p, provided that light points lost in the solver's rounding cannot change it."""
    value = power_mean(plan.lengths(one, two), plan.masses, p)
    unserved = sum(errors.sum() for errors in plans.mass_errors(one, two, plan, share=1e-3))
    if farthest * (unserved / (p * tolerance)) ** (1 / p) > value:
        raise plans.unproven("some weights are too small for the solver, and may matter")
    return value
