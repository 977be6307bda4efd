"""The base class of activations with no closed form, whose dual is found by four strategies.

Mehler's series serves nearly every pair, but converges slowly near ρ = 1 at a kink or a large
variance. There, merged points take the dual's first order, and other pairs take a closed form that
stands in for f, or quadrature, which is interpolated if they are many.
"""

import math
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations import expansion, mehler
from widelimit._networks.activations.base import Activation, DiagonalMoments
from widelimit._networks.activations.expansion import (
    DEVIATION,
    FIELDS,
    GAIN,
    INVERSE_RMS,
    LEVEL,
    TAILS,
)
from widelimit._networks.activations.pair_interpolation import map_pairs
from widelimit._networks.activations.pair_quadrature import Duals, Pairs
from widelimit._networks.activations.tile import Tile
from widelimit._support.checks import Array, Flags
from widelimit._support.parallel import checkpoint, spans

_MOST_STORED_TERMS = 1024  # In a point's table.
_MOST_TERMS = 16_384  # For one tile, where quadrature would cost more.
_LEAST_TERMS = 24  # With the next, what tanh needs. The others need no more.
_TERMS_PER_VARIANCE = 50
_MERGED = 1e-22  # A gap at which first order is good to 1e-11.
_NEGLIGIBLE_DECAY = 30  # Of terms·gap, as ρ^terms ≈ exp(−terms·gap).
_USEFUL_DECAY = 20  # The same, at which a longer series may serve a pair.
_PAIR_COST = 2e6  # Of one pair's quadrature, in steps of the Hermite recurrence. Fitted.
_EXPANSION_COST = 17  # The same of one point's expansion, over terms^1.5.
_SAFETY = 3  # A longer series is tried if it may save this many times its cost.
_STAND_IN_SETUP = 500  # A stand-in costs as much as the quadrature of so many pairs,
_STAND_IN_SPEEDUP = 50  # plus one for every so many in the tile.


class _Places(NamedTuple):
    """Some pairs of a tile, as an index into its arrays."""

    batch: NDArray[np.intp]
    row: NDArray[np.intp]
    column: NDArray[np.intp]


_NOWHERE = _Places(*np.empty((3, 0), np.intp))


class IntegratedActivation(Activation):
    # The shares of E f² and of E f′² that a truncated series may leave out.
    allowed_tails: ClassVar[tuple[float, float]] = (1e-13, 1e-10)

    @property
    def stand_in(self) -> Activation | None:
        """A multiple of f with a costly closed form, for tiles that would need much quadrature."""
        return None

    @property
    def _merges_to_first_order(self) -> bool:
        """With a kink the series is too slow as ρ → 1, but a finite f′ makes the dual linear."""
        return bool(self.kinks) and self.lipschitz is not None

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        deviation = np.sqrt(variance).astype(float)
        needs_gain = tangent or self._merges_to_first_order
        table, rms, error = expansion.point_table(self, deviation, needs_gain)
        guess = _LEAST_TERMS + _TERMS_PER_VARIANCE * min(deviation.max(), 10) ** 2
        terms = min(2 ** math.ceil(math.log2(guess)), _MOST_STORED_TERMS)
        while True:
            table = expansion.expand(self, table, terms, tangent)
            tails = table[:, TAILS].max(axis=(0, 2))
            if terms == _MOST_STORED_TERMS or (tails < self.allowed_tails).all():
                mean_square = np.square(rms, dtype=np.longdouble)
                return DiagonalMoments(mean_square, table[:, GAIN], table, error)
            terms *= 2

    def map_correlations(self, tile: Tile, left: Array, right: Array) -> None:
        tangent, symmetric, signs = bool(tile.tangent.size), left is right, tile.correlation
        if self.odd:  # Its dual is odd too, so the strategies need only ρ ≥ 0.
            tile.correlation = np.abs(signs)
        equal = (tile.gap == 0) & (tile.correlation > 0)
        equal &= left[:, DEVIATION, :, None] == right[:, DEVIATION, None, :]
        terms = (max(left.shape[1], right.shape[1]) - FIELDS) // (1 + tangent)
        while True:
            left = expansion.expand(self, left, terms, tangent)
            right = left if symmetric else expansion.expand(self, right, terms, tangent)
            dual, merged = _by_series(tile, left, right, terms), equal
            if self._merges_to_first_order:
                tiny = np.maximum(tile.gap, dual.gap) < _MERGED
                merged = equal | (tiny & (tile.correlation > 0))
            slow = self._slow_pairs(tile, dual, merged, left, right, terms)
            many = len(slow.batch) > _STAND_IN_SETUP + tile.gap.size / _STAND_IN_SPEEDUP
            if self.stand_in and many:
                _by_stand_in(self.stand_in, tile, left, right, slow, dual)
                slow = _NOWHERE
            if terms >= _MOST_TERMS or not _more_terms_pay(tile, slow, left, right, 4 * terms):
                break
            terms *= 4
        if merged.any():
            _by_first_order(tile, left, merged, dual)
            dual.correlation[equal], dual.gap[equal] = 1, 0
        if len(slow.batch):
            _by_quadrature(self, tile, left, right, slow, dual)

        # Near ±1 the gap has more digits than the correlation.
        np.copysign(1 - dual.gap, dual.correlation, out=dual.correlation, where=dual.gap < 1e-4)
        tile.correlation = np.copysign(dual.correlation, signs) if self.odd else dual.correlation
        tile.gap = dual.gap
        if tangent:
            tile.tangent *= dual.slope

    def _slow_pairs(
        self, tile: Tile, dual: Duals, merged: Flags, left: Array, right: Array, terms: int
    ) -> _Places:
        """The pairs whose series may leave too large a remainder: up to |ρ|^terms √(tail·tail′)."""
        allowed = self.allowed_tails
        tails, tails2 = (np.sqrt(side[:, TAILS].swapaxes(0, 1)) for side in (left, right))
        if (tails.max(axis=(1, 2)) * tails2.max(axis=(1, 2)) < allowed).all():
            return _NOWHERE
        batch, i, j = near = np.nonzero((tile.gap < _NEGLIGIBLE_DECAY / terms) & ~merged)
        remainder = (1 - tile.gap[near]) ** terms * tails[:, batch, i] * tails2[:, batch, j]
        # Later layers amplify a gap and its error alike, so a larger gap may have a larger error.
        slow = remainder[0] > np.maximum(allowed[0], 1e-9 * np.minimum(dual.gap[near], 0.02))
        slow |= remainder[1] > allowed[1]
        return _Places(batch[slow], i[slow], j[slow])


def _by_series(tile: Tile, left: Array, right: Array, terms: int) -> Duals:
    """The dual of every pair. Its slope is filled in only if the tables expand f′ too."""
    batches, count, count2 = tile.gap.shape
    dual = Duals(*np.empty((3, *tile.gap.shape)))
    blocks = [slice(first, first + terms) for first in range(FIELDS, right.shape[1], terms)]
    of_f2, *of_derivative2 = (right[:, block].copy() for block in blocks)
    for rows in spans(count, max(1, 2**27 // (terms * batches * count2))):
        checkpoint()
        rho, gap = (np.ascontiguousarray(each[:, rows]) for each in (tile.correlation, tile.gap))
        of_f, *of_derivative = (left[:, block, rows].copy() for block in blocks)
        dual.correlation[:, rows] = mapped = mehler.sum_series(rho, of_f, of_f2)
        dual.gap[:, rows] = mehler.series_gaps(rho, gap, mapped, of_f, of_f2)
        if of_derivative:
            dual.slope[:, rows] = mehler.sum_series(rho, *of_derivative, *of_derivative2)
    return dual


def _by_first_order(tile: Tile, left: Array, merged: Flags, dual: Duals) -> None:
    """The dual's slope at ρ = 1 is the gain, so a tiny gap is multiplied by it."""
    batch, row, _ = places = np.unravel_index(np.flatnonzero(merged), merged.shape)
    dual.slope[places] = gain = left[batch, GAIN, row]
    dual.gap[places] = np.maximum(dual.gap[places], gain * tile.gap[places])


def _by_stand_in(
    f: Activation, tile: Tile, left: Array, right: Array, slow: _Places, dual: Duals
) -> None:
    """Maps a copy of the whole tile. Its tangent kernel starts at 1, and so ends as the slope."""
    tangent = bool(tile.tangent.size)
    copy = Tile(tile.correlation.copy(), tile.gap.copy(), np.ones(tile.tangent.shape))
    tables = (f.diagonal_moments(side[:, DEVIATION] ** 2, tangent).table for side in (left, right))
    f.map_correlations(copy, *tables)
    dual.correlation[slow], dual.gap[slow] = copy.correlation[slow], copy.gap[slow]
    dual.slope[slow] = copy.tangent[slow] if tangent else 0


def _by_quadrature(
    f: Activation, tile: Tile, left: Array, right: Array, slow: _Places, dual: Duals
) -> None:
    """A tile on the kernel's diagonal is symmetric, so only its upper triangle is integrated."""
    if symmetric := left is right:
        slow = _Places(*(each[slow.row <= slow.column] for each in slow))
    u, v = left[slow.batch, :FIELDS, slow.row].T, right[slow.batch, :FIELDS, slow.column].T
    scales = [DEVIATION, INVERSE_RMS]
    pairs = Pairs(tile.correlation[slow], tile.gap[slow], *u[scales], *v[scales])
    level = int(max(u[LEVEL].max(initial=0), v[LEVEL].max(initial=0)))
    found, error = map_pairs(f, pairs, level, bool(tile.tangent.size))
    for places in [slow, _Places(slow.batch, slow.column, slow.row)] if symmetric else [slow]:
        dual.correlation[places], dual.gap[places], dual.slope[places] = found
    tile.error = max(tile.error, error)


def _more_terms_pay(tile: Tile, slow: _Places, left: Array, right: Array, terms: int) -> bool:
    """Whether a series of `terms` would cost less than the quadrature that it may replace.

    Only where a rule had to be refined, as for an f that oscillates. In two dimensions that is dear
    and may fail, while elsewhere the interpolant is cheaper than any longer series.
    """
    if not len(slow.batch) or not (left[:, LEVEL].any() or right[:, LEVEL].any()):
        return False
    variance = left[slow.batch, DEVIATION, slow.row] * right[slow.batch, DEVIATION, slow.column]
    within_reach = tile.gap[slow] > _USEFUL_DECAY / _MOST_TERMS
    within_reach |= variance < _MOST_TERMS / _TERMS_PER_VARIANCE
    points = left[:, 0].size + right[:, 0].size
    steps = terms * (_EXPANSION_COST * math.sqrt(terms) * points + tile.gap.size)
    return bool(within_reach.sum() * _PAIR_COST > _SAFETY * steps)
