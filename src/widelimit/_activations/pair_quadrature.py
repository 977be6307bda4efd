"""Two-dimensional quadrature, for the pairs on which the series converges too slowly."""

from typing import NamedTuple

import numpy as np

from widelimit._activations import panels
from widelimit._activations.base import Activation
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

_ORDER = 12
_WIDTH = 2.9
_MAX_LEVEL = 2  # Each level has four times the nodes.
_TOLERANCE = 1e-10
_RING = np.array([-8, -4.5, -2, 2, 4.5, 8])  # In conditional deviations, around each kink.


class Pairs(NamedTuple):
    """Flat arrays with an entry for each pair (u, v)."""

    correlation: Array
    gap: Array
    deviation: Array
    inverse_size: Array  # 1 / √E f(u)²
    deviation2: Array
    inverse_size2: Array


def integrate_pairs(f: Activation, pairs: Pairs, level: int, tangent: bool) -> Array:
    """Rows: the correlation of f(u) and f(v), its gap, its slope, and an estimate of the error."""
    outcomes = np.empty((4, len(pairs.gap)))
    for span in spans(len(pairs.gap), 1 if level else 4):  # Few enough nodes to stay in cache.
        some = Pairs(*(each[span] for each in pairs))
        for refinement in range(min(level, _MAX_LEVEL), _MAX_LEVEL + 1):
            checkpoint()
            outcomes[:, span] = _integrate(f, some, refinement, tangent)
            if outcomes[3, span].max() < _TOLERANCE:
                break
    return outcomes


def _integrate(f: Activation, pairs: Pairs, level: int, tangent: bool) -> Array:
    edges, panel = panels.even_edges(_WIDTH, level), panels.gauss(_ORDER)
    breakpoints = panels.refined(f.breakpoints, level)
    # Given u, v is normal with mean lean·u and deviation spread.
    lean = pairs.correlation * pairs.deviation2 / pairs.deviation
    spread = pairs.deviation2 * np.sqrt(pairs.gap * (2 - pairs.gap))

    # As a function of its mean, E f(v) has f's own bends, and kinks rounded off over `spread`.
    rings = np.add.outer(np.outer(spread, _RING), [0.0, *f.kinks]).reshape(len(spread), -1)
    own = np.broadcast_to(breakpoints, (len(spread), len(breakpoints)))
    seen_through_v = np.concatenate([own, rings], axis=1) / lean[:, None]
    outer = panels.normal_rule(0.0, pairs.deviation, edges, np.hstack([own, seen_through_v]), panel)
    pair = np.repeat(outer.variable, _ORDER)
    u = outer.nodes.reshape(-1)
    inner = panels.normal_rule(lean[pair] * u, spread[pair], edges, breakpoints, panel)

    def mean(given_u: Array) -> Array:
        return outer.mean(given_u.reshape(-1, _ORDER))

    first = f(u) * pairs.inverse_size[pair]
    second = f(inner.nodes) * pairs.inverse_size2[pair][inner.variable, None]
    correlation = mean(first * inner.mean(second))
    aligned = first * np.copysign(1, correlation)[pair]
    gap = mean(inner.mean((second - aligned[inner.variable, None]) ** 2)) / 2
    # E f(v)² is 1 by construction, and exercises both rules as the moment does.
    error = np.abs(mean(inner.mean(second**2)) - 1)
    slope = np.zeros_like(gap)
    if tangent:
        first = f.derivative(u) * (pairs.deviation * pairs.inverse_size)[pair]
        second = inner.mean(f.derivative(inner.nodes))
        slope = mean(first * (second * (pairs.deviation2 * pairs.inverse_size2)[pair]))
    return np.stack([correlation, np.minimum(gap, 1), slope, error])
