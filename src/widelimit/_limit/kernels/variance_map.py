"""The variance map q ↦ w E f(u)² + b, with u ~ N(0, q), and the search for its fixed points."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from widelimit._networks.activations import Activation
from widelimit._support.checks import Array
from widelimit._support.parallel import spans

VANISHED, UNBOUNDED = 1e-24, 1e24  # The variances that stand for the limits 0 and ∞.
NOISE = 1e-10  # A smaller relative change of a variance may be an error of quadrature.
_AT_ONCE = 8
_FIRST_LAYERS = 4  # Iterated outright, since a map that is not monotone can jump over a root.
# A search moves log q by _FIRST_STEP·j + _ACCELERATION·j² in j steps.
_FIRST_STEP, _ACCELERATION = 0.02, 0.01


class NeuronMoments(NamedTuple):
    mean_square: Array  # E f(u)², infinite where it overflows or does not exist.
    slope_square: Array  # E f′(u)²
    gain: Array  # q E f′(u)² / E f(u)²
    error: float


def neuron_moments(f: Activation, variances: Array | float) -> NeuronMoments:
    """For positive variances, as arrays of one dimension."""
    variances = np.atleast_1d(variances)
    with np.errstate(over="ignore", invalid="ignore"):
        found = f.diagonal_moments(variances[None], tangent=True)
        mean_square, gain = found.mean_square[0].astype(float), found.gain[0]
        slope_square = gain * mean_square / variances
    exists = np.isfinite(mean_square)
    moments = (np.where(exists, each, np.inf) for each in (mean_square, slope_square))
    return NeuronMoments(next(moments), next(moments), np.where(exists, gain, 0), found.error)


def drifts(value: float, other: float) -> bool:
    """Whether a moment at `VANISHED` or `UNBOUNDED` differs from that at a nearby variance."""
    return not math.isclose(value, other, rel_tol=1e-6)


def first_root(excess: Callable[[Array], Array], grid: Array) -> float | None:
    """The first point along `grid` at which `excess` stops being positive, if there is one."""
    from scipy.optimize import brentq, minimize_scalar

    def at(point: float) -> float:
        return min(excess(np.array([point])).item(), UNBOUNDED)

    def root(before: int, end: float) -> float:
        while before >= 0 and at(grid[before]) <= 0:
            before -= 1
        if before < 0:
            return float(grid[0])
        return float(brentq(at, grid[before], end, xtol=1e-300, rtol=1e-14))

    values: list[float] = []
    for span in spans(len(grid), _AT_ONCE):
        values += excess(grid[span]).tolist()
        for place in range(span.start, span.stop):
            if values[place] < -NOISE:
                return root(place - 1, grid[place])
            # Two roots that share one step of the grid show only as a dip between larger values.
            if place > 1 and values[place - 1] + NOISE < min(values[place - 2], values[place]):
                ends = sorted(grid[[place - 2, place]])
                dip = minimize_scalar(at, bounds=ends, options={"xatol": 1e-7 * ends[0]})
                if dip.fun < -NOISE:
                    return root(place - 2, dip.x)
    return None


def settled_variance(f: Activation, weights: float, biases: float, start: float) -> float:
    """The fixed point that the layers take the variance `start` to, which may be 0 or infinite."""

    def mapped(variances: Array | float) -> Array:
        with np.errstate(over="ignore"):
            return weights * neuron_moments(f, variances).mean_square + biases

    variance = start or weights * f(np.zeros(1)).item() ** 2 + biases
    if not variance or not weights:
        return biases
    least = min(VANISHED, biases / 2 or VANISHED)
    for _ in range(_FIRST_LAYERS):
        variance = mapped(min(max(variance, least), UNBOUNDED)).item()
    variance = min(max(variance, least), UNBOUNDED)
    change = mapped(variance).item() / variance - 1
    if abs(change) <= np.finfo(float).eps:
        return variance
    direction = math.copysign(1, change)
    reach = abs(math.log(UNBOUNDED if change > 0 else least) - math.log(variance))
    steps = np.arange(math.ceil(math.sqrt(reach / _ACCELERATION)) + 2)
    grid = variance * np.exp(direction * (_FIRST_STEP * steps + _ACCELERATION * steps**2))
    found = first_root(lambda variances: direction * (mapped(variances) / variances - 1), grid)
    return found or (math.inf if change > 0 else 0.0)
