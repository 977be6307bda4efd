"""Transport plans from POT's network simplex, and the proof that one is optimal."""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.transport.clouds import EPS, Blocks, Cloud, lengths, weighted_median
from widelimit._support.checks import Array
from widelimit._support.errors import ConvergenceError
from widelimit._support.interrupts import interruptibly

_OPTIMAL = 1  # POT's result code.
_NO_ITERATION_CAP = sys.maxsize


class Coupling(NamedTuple):
    """`masses[k]` goes from point `sources[k]` to point `targets[k]`."""

    sources: NDArray[np.intp]
    targets: NDArray[np.intp]
    masses: Array
    g: Array  # The dual potential of each point of the second cloud.

    def lengths(self, one: Cloud, two: Cloud) -> Array:
        return lengths(one.points[self.sources] - two.points[self.targets])


def dense_plan(one: Cloud, two: Cloud, costs: Array) -> Coupling:
    import ot

    flows, log = interruptibly(
        ot.emd, *_supplies(one, two), costs, _NO_ITERATION_CAP, log=True, center_dual=False
    )
    sources, targets = np.nonzero(flows)
    return _plan(one, two, sources, targets, flows[sources, targets], log)


def lazy_plan(one: Cloud, two: Cloud, p: float, radius: float) -> Coupling:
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
        raise unproven(f"the solver reported: {log['warning']}")
    masses = flows / flows.sum()
    # Rounded masses leave tiny spurious flows. On a long arc they would count, so drop them.
    lighter_end = np.minimum(one.masses[sources], two.masses[targets])
    real = masses > np.minimum(_mass_rounding(one, two), 1e-6 * lighter_end)
    g = log["v"] - weighted_median(log["v"], two.masses)
    return Coupling(sources[real], targets[real], masses[real], g)


def _mass_rounding(one: Cloud, two: Cloud) -> float:
    return 4 * EPS * math.sqrt(one.size + two.size)


def is_optimal(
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
    errors, errors2 = mass_errors(one, two, plan, 1e-12)
    gap += errors @ np.abs(f) + errors2 @ np.abs(plan.g)
    return bool(gap < p * tolerance * (plan.masses @ arc_costs))


def mass_errors(one: Cloud, two: Cloud, plan: Coupling, share: float) -> Iterator[Array]:
    """How far the plan misses each point's mass; 0 if by rounding, below `share` of the mass."""
    for cloud, ends in ((one, plan.sources), (two, plan.targets)):
        errors = np.abs(np.bincount(ends, plan.masses, cloud.size) - cloud.masses)
        yield errors * (errors > np.minimum(8 * _mass_rounding(one, two), share * cloud.masses))


def unproven(reason: str) -> ConvergenceError:
    return ConvergenceError(
        f"No transport plan between points and points2 could be proven optimal ({reason}). "
        "Remove far outliers and nearly weightless points, or lower p."
    )
