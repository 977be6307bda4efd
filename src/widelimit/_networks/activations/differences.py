"""The slope of a moment that a user gives, by finite differences that hold up to ρ = ±1.

After a kink, the moment M(ρ) has a term in (1 − |ρ|)^(3/2), so differences in ρ fail near ±1. It is
smooth in s = √(1 − |ρ|), and so is its mean slope h(s) = (M(±1) − M(ρ)) / (±1 − ρ). We extrapolate
h from larger s, and the slope of M is h + s h′ / 2.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from widelimit._networks.activations.tile import Tile
from widelimit._support.checks import Array, Flags
from widelimit._support.floats import ratio

Moment: TypeAlias = Callable[[Array, Array, Array], Array]  # Of ρ and the two deviations.

_NODES = 8
_STEPS = 0.04 / 4.0 ** np.arange(6)  # In s. The first keeps every node within s² = 2.
_GOAL = 1e-9  # The relative error at which to stop.
_TINY = 1e-30  # A smaller deviation gets its slope by extrapolation.
_STAND_INS = 0.005 * np.arange(1, 7)  # The deviations that it is extrapolated from.


def differenced_slopes(
    moment: Moment, tile: Tile, left: Array, right: Array, with_slope: Flags
) -> tuple[Array, Array]:
    """The slope in ρ at each pair of the `tile`, and its error. Both are 0 where unwanted."""
    left, right = np.broadcast_arrays(left, right)
    slope, error = np.zeros((2, *left.shape))
    smaller = np.minimum(left, right)
    wanted, tiny = with_slope[:, :, None] & (smaller > 0), smaller < _TINY
    for chosen, method in ((wanted & ~tiny, _slope), (wanted & tiny, _slope_near_0)):
        if chosen.any():
            pairs = np.stack([each[chosen] for each in (tile.correlation, tile.gap, left, right)])
            slope[chosen], error[chosen] = method(moment, pairs)
    return slope, error


def _slope(moment: Moment, pairs: Array) -> tuple[Array, Array]:
    """With its error, at each pair's best step. `pairs` has the rows ρ, gap, σ and σ′."""
    slope, error, relative = np.full((3, pairs.shape[1]), np.inf)
    for step in _STEPS:
        if len(left_over := np.flatnonzero(relative > _GOAL)):
            found = _at_step(moment, step, *pairs[:, left_over])
            better = found[2] < relative[left_over]
            for best, values in zip((slope, error, relative), found, strict=True):
                best[left_over[better]] = values[better]
    return slope, error


def _at_step(
    moment: Moment, step: float, rho: Array, gap: Array, *deviations: Array
) -> list[Array]:
    """The slope, by Newton's forward differences, and its absolute and relative errors."""
    end, s = np.copysign(1.0, rho), np.sqrt(gap)
    at_end = moment(end, *deviations)
    gaps = (s + step * np.arange(1, _NODES + 1)[:, None]) ** 2
    moments = [moment(end * (1 - each), *deviations) for each in gaps]
    h = end * (at_end - np.array(moments)) / gaps
    harmonic = np.cumsum([0, *(1 / np.arange(1, _NODES))])  # They turn h's terms into h′'s.
    terms = _newton_terms(h) * (1 - harmonic[:, None] * s / (2 * step))
    largest = np.abs([at_end, *moments]).max(axis=0)
    rounding = np.finfo(float).eps * largest / gaps[0] * (1 + s / step)
    slope, error = terms.sum(axis=0), np.abs(terms[-2:]).max(axis=0) + rounding
    return [slope, error, ratio(error, error + np.abs(slope) + np.abs(h).max(axis=0))]


def _slope_near_0(moment: Moment, pairs: Array) -> tuple[Array, Array]:
    """At a tiny deviation, f(0)² swamps the differences. So larger ones are extrapolated."""
    found = []
    for deviation in _STAND_INS:
        sides = np.where(pairs[2:] < _TINY, deviation, pairs[2:])
        found.append(_slope(moment, np.vstack([pairs[:2], sides])) / sides.prod(axis=0))
    slopes, errors = np.swapaxes(found, 0, 1) * pairs[2:].prod(axis=0)
    terms = _newton_terms(slopes)
    return terms.sum(axis=0), np.abs(terms[-1]) + errors.sum(axis=0)


def _newton_terms(values: Array) -> Array:
    """Their sum extrapolates evenly spaced `values` to one step before the first."""
    return np.array([(-1) ** n * np.diff(values, n, axis=0)[0] for n in range(len(values))])
