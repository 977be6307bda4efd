"""Two-dimensional quadrature, for single pairs on which the series converges too slowly."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations import panels
from widelimit._networks.activations.base import Activation
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

_ORDER = 12  # The nodes of a panel.
_WIDTH = 2.9  # Of a panel, in standard deviations.
MAX_LEVEL = 2  # Each level has four times the nodes.
_TOLERANCE = 1e-10  # A tenth of the documented error.
_KINK_EDGES = np.array([-8, -4.5, -2, 2, 4.5, 8])  # In conditional deviations, around each kink.


class Pairs(NamedTuple):
    """Flat arrays with an entry for each pair (u, v)."""

    correlation: Array
    gap: Array
    deviation: Array
    inverse_rms: Array  # 1 / √E f(u)²
    deviation2: Array
    inverse_rms2: Array

    def take(self, index: slice | NDArray[np.intp]) -> "Pairs":
        return Pairs(*(each[index] for each in self))


class Duals(NamedTuple):
    """The dual activation of some pairs, 1 − |dual|, and its derivative in ρ."""

    correlation: Array
    gap: Array
    slope: Array


def integrate_pairs(f: Activation, pairs: Pairs, level: int, tangent: bool) -> tuple[Duals, float]:
    """The dual, and an estimate of its error. Refinement starts at `level`."""
    values, errors = np.empty((3, len(pairs.gap))), np.empty(len(pairs.gap))
    for span in spans(len(pairs.gap), 1 if level else 4):  # Few enough nodes to stay in cache.
        some = pairs.take(span)
        for refinement in range(min(level, MAX_LEVEL), MAX_LEVEL + 1):
            checkpoint()
            values[:, span], errors[span] = _integrate(f, some, refinement, tangent)
            if errors[span].max() < _TOLERANCE:
                break
    return Duals(*values), errors.max(initial=0)


def _integrate(f: Activation, pairs: Pairs, level: int, tangent: bool) -> tuple[Duals, Array]:
    edges, panel = panels.even_edges(_WIDTH, level), panels.gauss(_ORDER)
    breakpoints = panels.refined(f.breakpoints, level)
    # Given u, v is normal with mean `regression`·u and standard deviation `residual`.
    regression = pairs.correlation * pairs.deviation2 / pairs.deviation
    residual = pairs.deviation2 * np.sqrt(pairs.gap * (2 - pairs.gap))

    # E[f(v) | u] is f smoothed over `residual`, so u needs edges where v meets f's or nears a kink.
    near_kinks = np.add.outer(np.outer(residual, _KINK_EDGES), [0.0, *f.kinks])
    own = np.broadcast_to(breakpoints, (len(residual), len(breakpoints)))
    from_v = np.hstack([own, near_kinks.reshape(len(residual), -1)]) / regression[:, None]
    outer = panels.normal_rule(0.0, pairs.deviation, edges, np.hstack([own, from_v]), panel)
    pair = np.repeat(outer.variable, _ORDER)
    u = outer.nodes.reshape(-1)
    inner = panels.normal_rule(regression[pair] * u, residual[pair], edges, breakpoints, panel)

    def mean(given_u: Array) -> Array:
        return outer.mean(given_u.reshape(-1, _ORDER))

    first = f(u) * pairs.inverse_rms[pair]
    second = f(inner.nodes) * pairs.inverse_rms2[pair][inner.variable, None]
    correlation = mean(first * inner.mean(second))
    aligned = first * np.copysign(1, correlation)[pair]
    gap = mean(inner.mean((second - aligned[inner.variable, None]) ** 2)) / 2
    # The normalised E f(v)² is exactly 1, so its computed value shows the two rules' error.
    error = np.abs(mean(inner.mean(second**2)) - 1)
    slope = np.zeros_like(gap)
    if tangent:
        first = f.derivative(u) * (pairs.deviation * pairs.inverse_rms)[pair]
        second = inner.mean(f.derivative(inner.nodes))
        slope = mean(first * (second * (pairs.deviation2 * pairs.inverse_rms2)[pair]))
    return Duals(correlation, np.minimum(gap, 1), slope), error
