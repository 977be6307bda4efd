"""Exact transport in several dimensions: the value is proven, or there is an error."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit._distance.transport import clouds
from widelimit._distance.transport.auction import auction_plan
from widelimit._distance.transport.clouds import (
    EPS,
    Blocks,
    Cloud,
    Coupling,
    lengths,
    power_mean,
    row_blocks,
    weighted_median,
)
from widelimit._support.checks import Array
from widelimit._support.errors import ConvergenceError, ResourceError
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
_LEAST_BRACKET = 0.2  # Bisection stops once the caps on costs at its ends differ by this share.

# A mass passes for the solver's rounding only if it is also below a share of its point's mass:
_SPURIOUS_FLOW = 1e-6  # for a flow to be dropped,
_MISSED_IN_PROOF = 1e-12  # for a point's unserved mass to stay out of the duality gap,
_MISSED_IN_VALUE = 1e-3  # and for it not to put the value in doubt.

_OPTIMAL = 1  # POT's result code.
_NO_ITERATION_CAP = sys.maxsize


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
    return _is_optimal(one, two, plan, radius, p, blocks, _tolerance(one, two))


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
        plan = _dense_plan(one, two, costs)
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
        elif low and high > low * (1 + _LEAST_BRACKET / p):
            radius = math.sqrt(low) * math.sqrt(high)
        else:
            break
    raise _unproven("its costs span more digits than a float64 holds")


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
    better = _dense_plan(one, two, reduced)
    return better._replace(g=plan.g + cap * better.g)


def _lazy_distance(one: Cloud, two: Cloud, p: float) -> float:
    radius = float(lengths(np.ptp(np.vstack([one.points, two.points]), axis=0)[None])[0]) or 1.0
    plan = _lazy_plan(one, two, p, radius)
    blocks = ((rows, (block / radius) ** p) for rows, block in clouds.distance_blocks(one, two))
    if not _is_optimal(one, two, plan, radius, p, blocks, _LAZY_TOLERANCE):
        raise _unproven("the costs span too many digits for the solver that stores no matrix")
    return _value(one, two, plan, p, radius, _LAZY_TOLERANCE)


def _value(
    one: Cloud, two: Cloud, plan: Coupling, p: float, farthest: float, tolerance: float
) -> float:
    """The plan's W_p, provided that light points lost in the solver's rounding cannot change it."""
    value = power_mean(plan.lengths(one, two), plan.masses, p)
    unserved = sum(errors.sum() for errors in _mass_errors(one, two, plan, _MISSED_IN_VALUE))
    if farthest * (unserved / (p * tolerance)) ** (1 / p) > value:
        raise _unproven("some weights are too small for the solver, and may matter")
    return value


def _dense_plan(one: Cloud, two: Cloud, costs: Array) -> Coupling:
    import ot

    flows, log = interruptibly(
        ot.emd, *_supplies(one, two), costs, _NO_ITERATION_CAP, log=True, center_dual=False
    )
    sources, targets = np.nonzero(flows)
    return _plan(one, two, sources, targets, flows[sources, targets], log)


def _lazy_plan(one: Cloud, two: Cloud, p: float, radius: float) -> Coupling:
    """The plan for the costs (distance / radius)^p, p = 1 or 2, with no matrix in memory."""
    import ot

    centre = np.median(one.points, axis=0)
    _, log = interruptibly(
        ot.lp.emd2_lazy,
        (one.points - centre) / radius,
        (two.points - centre) / radius,
        *_supplies(one, two),
        metric="euclidean" if p == 1 else "sqeuclidean",
        numItermax=_NO_ITERATION_CAP,
        log=True,
        center_dual=False,
    )
    return _plan(one, two, log["G"].row, log["G"].col, log["G"].data, log)


def _supplies(one: Cloud, two: Cloud) -> tuple[Array, Array]:
    if not (one.is_uniform and two.is_uniform):
        return one.masses, two.masses
    # Whole numbers keep every flow exact.
    total = math.lcm(one.size, two.size)
    return np.full(one.size, total / one.size), np.full(two.size, total / two.size)


def _plan(one: Cloud, two: Cloud, sources: Any, targets: Any, flows: Array, log: Any) -> Coupling:
    if log["result_code"] != _OPTIMAL:
        raise _unproven(f"the solver reported: {log['warning']}")
    masses = flows / flows.sum()
    # Rounded masses leave tiny spurious flows. On a long arc they would count, so drop them.
    lighter_end = np.minimum(one.masses[sources], two.masses[targets])
    real = masses > np.minimum(_mass_rounding(one, two), _SPURIOUS_FLOW * lighter_end)
    g = log["v"] - weighted_median(log["v"], two.masses)
    return Coupling(sources[real], targets[real], masses[real], g)


def _mass_rounding(one: Cloud, two: Cloud) -> float:
    return 4 * EPS * math.sqrt(one.size + two.size)


def _is_optimal(
    one: Cloud, two: Cloud, plan: Coupling, radius: float, p: float, costs: Blocks, tolerance: float
) -> bool:
    """Whether weak duality proves the plan's W_p the least, to a relative `tolerance`.

    `costs` are at most the true ones, (distance / radius)^p.
    """
    if not (used := plan.lengths(one, two)).any():
        return True
    arc_costs = (used / radius) ** p
    # f is the c-transform of g, so fᵢ + gⱼ ≤ costᵢⱼ holds for every pair, whatever the solver did.
    f = np.empty(one.size)
    for rows, block in costs:
        f[rows] = (block - plan.g).min(axis=1)
    arc_f, arc_g = f[plan.sources], plan.g[plan.targets]
    rounding = 2 * EPS * (np.abs(arc_f) + np.abs(arc_g))
    gap = plan.masses @ (np.abs(arc_costs - arc_f - arc_g) + rounding)
    errors, errors2 = _mass_errors(one, two, plan, _MISSED_IN_PROOF)
    gap += errors @ np.abs(f) + errors2 @ np.abs(plan.g)
    return bool(gap < p * tolerance * (plan.masses @ arc_costs))


def _mass_errors(one: Cloud, two: Cloud, plan: Coupling, share: float) -> Iterator[Array]:
    """How far the plan misses each point's mass; 0 if by rounding, below `share` of the mass."""
    for cloud, ends in ((one, plan.sources), (two, plan.targets)):
        errors = np.abs(np.bincount(ends, plan.masses, cloud.size) - cloud.masses)
        yield errors * (errors > np.minimum(8 * _mass_rounding(one, two), share * cloud.masses))


def _unproven(reason: str) -> ConvergenceError:
    return ConvergenceError(
        f"No transport plan between points and points2 could be proven optimal ({reason}). "
        "Remove far outliers and nearly weightless points, or lower p."
    )
