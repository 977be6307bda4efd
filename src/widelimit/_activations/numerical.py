"""The base of activations without a closed form: Mehler's series, with quadrature behind it."""

import math
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._activations import expansion, mehler
from widelimit._activations.base import Activation, DiagonalMoments
from widelimit._activations.expansion import DEVIATION, FIELDS, GAIN, LEVEL
from widelimit._activations.pair_quadrature import Pairs, integrate_pairs
from widelimit._activations.tile import Tile
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

_MOST_STORED_TERMS, _MOST_TERMS = 1024, 16_384
_TERMS_PER_VARIANCE = 50  # What tanh needs; the others need no more.
_MERGED = 1e-22  # A gap at which first order is good to 1e-11.
_PAIR_COST = 2e6  # Of quadrature, in steps of the Hermite recurrence.

Places: TypeAlias = tuple[NDArray[np.intp], ...]
_NOWHERE: Places = (np.empty(0, np.intp),) * 3


class Numerical(Activation):
    # The shares of E f² and of E f′² that a truncated series may leave out.
    allowed_tails: ClassVar[tuple[float, float]] = (1e-13, 1e-10)

    @property
    def stand_in(self) -> Activation | None:
        """A multiple of f with a costly closed form, for tiles that would need much quadrature."""
        return None

    @property
    def _has_merging_rule(self) -> bool:
        """A kinked series never reaches merged points, but their gap just grows by the gain."""
        return bool(self.kinks) and self.lipschitz is not None

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        deviation = np.sqrt(variance).astype(float)
        table, size, error = expansion.describe(self, deviation, tangent or self._has_merging_rule)
        guess = 24 + _TERMS_PER_VARIANCE * min(deviation.max(), 10) ** 2
        terms = min(2 ** math.ceil(math.log2(guess)), _MOST_STORED_TERMS)
        while True:
            table = expansion.expand(self, table, terms, tangent)
            tails = expansion.tails(table, tangent).max(axis=(1, 2))
            if terms == _MOST_STORED_TERMS or (tails < self.allowed_tails).all():
                return DiagonalMoments(
                    np.square(size, dtype=np.longdouble), table[:, GAIN], table, error
                )
            terms *= 2

    def map_correlations(self, tile: Tile, left: Array, right: Array) -> None:
        tangent, symmetric = bool(tile.tangent.size), left is right
        correlation = np.abs(tile.correlation) if self.odd else tile.correlation
        same = (tile.gap == 0) & (correlation > 0)
        same &= left[:, DEVIATION, :, None] == right[:, DEVIATION, None, :]
        terms = (max(left.shape[1], right.shape[1]) - FIELDS) // (1 + tangent)
        while True:
            left = expansion.expand(self, left, terms, tangent)
            right = left if symmetric else expansion.expand(self, right, terms, tangent)
            turned, gap, slope = _sum_series(correlation, tile.gap, left, right, terms)
            merged = same
            if self._has_merging_rule:
                merged = same | ((np.maximum(tile.gap, gap) < _MERGED) & (correlation > 0))
            slow = self._slow_pairs(tile, gap, merged, left, right, terms)
            if self.stand_in and len(slow[0]) > 500 + tile.gap.size / 50:
                other = Tile(correlation.copy(), tile.gap.copy(), np.ones(tile.tangent.shape))
                variances = (side[:, DEVIATION] ** 2 for side in (left, right))
                self.stand_in.map_correlations(
                    other, *(self.stand_in.diagonal_moments(q, tangent).table for q in variances)
                )
                turned[slow], gap[slow] = other.correlation[slow], other.gap[slow]
                slope[slow] = other.tangent[slow] if tangent else 0
                slow = _NOWHERE
            if terms >= _MOST_TERMS or not _more_terms_pay(tile, slow, left, right, 4 * terms):
                break
            terms *= 4

        slope[merged] = gain = left[:, GAIN][np.nonzero(merged)[:2]]
        gap[merged] = np.maximum(gap[merged], gain * tile.gap[merged])
        turned[same], gap[same] = 1, 0
        if len(slow[0]):
            batch, i, j = slow = (
                tuple(each[slow[1] <= slow[2]] for each in slow) if symmetric else slow
            )
            own, own2 = left[batch, :FIELDS, i].T, right[batch, :FIELDS, j].T
            pairs = Pairs(correlation[slow], tile.gap[slow], *own[:2], *own2[:2])
            level = int(max(own[LEVEL].max(initial=0), own2[LEVEL].max(initial=0)))
            *outcome, error = integrate_pairs(self, pairs, level, tangent)
            for places in (slow, (batch, j, i))[: 1 + symmetric]:
                turned[places], gap[places], slope[places] = outcome
            tile.error = max(tile.error, error.max(initial=0))

        np.copysign(1 - gap, turned, out=turned, where=gap < 1e-4)
        tile.correlation = np.copysign(turned, tile.correlation) if self.odd else turned
        tile.gap = gap
        if tangent:
            tile.tangent *= slope

    def _slow_pairs(
        self,
        tile: Tile,
        new_gap: Array,
        merged: NDArray[np.bool_],
        left: Array,
        right: Array,
        terms: int,
    ) -> Places:
        """The pairs whose remainder, at most |ρ|^terms √(tail·tail′), may be too large."""
        tangent, allowed = bool(tile.tangent.size), self.allowed_tails
        tails, tails2 = (np.sqrt(expansion.tails(side, tangent)) for side in (left, right))
        if (tails.max(axis=(1, 2)) * tails2.max(axis=(1, 2)) < allowed).all():
            return _NOWHERE
        batch, i, j = near = np.nonzero((tile.gap < 30 / terms) & ~merged)
        remainder = (1 - tile.gap[near]) ** terms * tails[:, batch, i] * tails2[:, batch, j]
        # The error may grow with the gap: what a later layer amplifies is their ratio.
        slow = remainder[0] > np.maximum(allowed[0], 1e-9 * np.minimum(new_gap[near], 0.02))
        slow |= remainder[1] > allowed[1]
        return batch[slow], i[slow], j[slow]


def _sum_series(correlation: Array, gap: Array, left: Array, right: Array, terms: int) -> Array:
    """The new correlation, its gap, and its slope if the tables have that."""
    outcome = np.empty((3, *gap.shape))
    coefficients2 = [
        right[:, at : at + terms].copy() for at in range(FIELDS, right.shape[1], terms)
    ]
    for rows in spans(gap.shape[1], max(1, 2**27 // (terms * gap.shape[0] * gap.shape[2]))):
        checkpoint()
        rho, gaps = (np.ascontiguousarray(each[:, rows]) for each in (correlation, gap))
        own = np.split(left[:, FIELDS:, rows], len(coefficients2), axis=1)
        values, *slopes = zip((each.copy() for each in own), coefficients2, strict=True)
        outcome[0, :, rows] = turned = mehler.sum_series(rho, *values)
        outcome[1, :, rows] = mehler.series_gaps(rho, gaps, turned, *values)
        if slopes:
            outcome[2, :, rows] = mehler.sum_series(rho, *slopes[0])
    return outcome


def _more_terms_pay(tile: Tile, slow: Places, left: Array, right: Array, terms: int) -> bool:
    """Whether a series of `terms` would cost less than the quadrature that it may replace."""
    batch, i, j = slow
    if not len(batch):
        return False
    variance = left[batch, DEVIATION, i] * right[batch, DEVIATION, j]
    within_reach = (tile.gap[slow] > 20 / _MOST_TERMS) | (
        variance < _MOST_TERMS / _TERMS_PER_VARIANCE
    )
    points = left[:, 0].size + right[:, 0].size
    steps = terms * (17 * math.sqrt(terms) * points + tile.gap.size)
    return bool(within_reach.sum() * _PAIR_COST > 3 * steps)
