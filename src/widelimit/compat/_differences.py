"""The slope of a moment that a user gives, by finite differences that hold up to ρ = ±1.

After a kink, the moment M(ρ) has a term in (1 − |ρ|)^(3/2), so differences in ρ fail near ±1. It is
smooth in s = √(1 − |ρ|), and so is its mean slope h(s) = (M(±1) − M(ρ)) / (±1 − ρ). We extrapolate
h from larger s, and the slope of M is h + s h′ / 2.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from widelimit._activations import DiagonalMoments, Tile, unlisted
from widelimit._activations.base_closed_form import MomentAndSlope
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import warn_accuracy
from widelimit._support.ratios import ratio

_NODES = 8
_STEPS = 0.04 / 4.0 ** np.arange(6)  # In s. The first keeps every node within s² = 2.
_GOAL, _ALLOWED = 1e-9, 1e-6  # Relative errors: to stop at, and to warn above.
_TINY, _STAND_INS = 1e-30, 0.005 * np.arange(1, 7)  # Deviations.


@dataclasses.dataclass(frozen=True, repr=False)
class DifferencedMoments(unlisted.GivenMoments):
    """An activation that has a `moment`, and no `slope_moment`."""

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        if tangent:  # The base class takes the diagonal's slopes without checking their error.
            deviation = np.sqrt(variance).astype(float).reshape(-1, 1)
            ones = np.ones((len(deviation), 1, 1))
            self.moments(Tile(ones, 0 * ones, ones), deviation, deviation, deviation >= 0)
        return super().diagonal_moments(variance, tangent)

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        left, right = np.broadcast_arrays(left[:, :, None], right[:, None, :])
        moment = unlisted._given(self.moment, tile.correlation, left, right)
        slope, error = np.zeros((2, *moment.shape))
        smaller = np.minimum(left, right)
        wanted, tiny = with_slope[:, :, None] & (smaller > 0), smaller < _TINY
        for chosen, method in ((wanted & ~tiny, self._slope), (wanted & tiny, self._slope_near_0)):
            if chosen.any():
                pairs = np.stack(
                    [each[chosen] for each in (tile.correlation, tile.gap, left, right)]
                )
                slope[chosen], error[chosen] = method(pairs)
        if tile.tangent.size:
            worst, size = (np.abs(each * tile.tangent).max() for each in (error, slope))
            if worst > _ALLOWED * size:
                warn_accuracy(
                    f"The NTK of {self} takes finite differences of nngp_fn, which may be off by "
                    f"about {worst / max(size, worst):.0e}, relative. Give d_nngp_fn."
                )
        return moment, slope

    def _slope(self, pairs: Array) -> tuple[Array, Array]:
        """With its error, at each pair's best step. `pairs` has the rows ρ, gap, σ and σ′."""
        slope, error, relative = np.full((3, pairs.shape[1]), np.inf)
        for step in _STEPS:
            if len(left_over := np.flatnonzero(relative > _GOAL)):
                found = self._at_step(step, *pairs[:, left_over])
                better = found[2] < relative[left_over]
                for best, values in zip((slope, error, relative), found, strict=True):
                    best[left_over[better]] = values[better]
        return slope, error

    def _at_step(self, step: float, rho: Array, gap: Array, *deviations: Array) -> list[Array]:
        """The slope, by Newton's forward differences, and its absolute and relative errors."""
        end, s = np.copysign(1.0, rho), np.sqrt(gap)
        at_end = unlisted._given(self.moment, end, *deviations)
        gaps = (s + step * np.arange(1, _NODES + 1)[:, None]) ** 2
        moments = [unlisted._given(self.moment, end * (1 - each), *deviations) for each in gaps]
        h = end * (at_end - np.array(moments)) / gaps
        harmonic = np.cumsum([0, *(1 / np.arange(1, _NODES))])  # They turn h's terms into h′'s.
        terms = _newton_terms(h) * (1 - harmonic[:, None] * s / (2 * step))
        largest = np.abs([at_end, *moments]).max(axis=0)
        rounding = np.finfo(float).eps * largest / gaps[0] * (1 + s / step)
        slope, error = terms.sum(axis=0), np.abs(terms[-2:]).max(axis=0) + rounding
        return [slope, error, ratio(error, error + np.abs(slope) + np.abs(h).max(axis=0))]

    def _slope_near_0(self, pairs: Array) -> tuple[Array, Array]:
        """At a tiny deviation, f(0)² swamps the differences. So larger ones are extrapolated."""
        found = []
        for deviation in _STAND_INS:
            sides = np.where(pairs[2:] < _TINY, deviation, pairs[2:])
            found.append(self._slope(np.vstack([pairs[:2], sides])) / sides.prod(axis=0))
        slopes, errors = np.swapaxes(found, 0, 1) * pairs[2:].prod(axis=0)
        terms = _newton_terms(slopes)
        return terms.sum(axis=0), np.abs(terms[-1]) + errors.sum(axis=0)


def _newton_terms(values: Array) -> Array:
    """Their sum extrapolates evenly spaced `values` to one step before the first."""
    return np.array([(-1) ** n * np.diff(values, n, axis=0)[0] for n in range(len(values))])
