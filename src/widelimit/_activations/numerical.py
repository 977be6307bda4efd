"""The base of activations without a closed form: Mehler's series, with quadrature behind it."""

import math
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from widelimit._activations import mehler, panels
from widelimit._activations.base import Activation, Profile
from widelimit._activations.pair_quadrature import Pairs, integrate_pairs
from widelimit._activations.tile import Tile
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans
from widelimit._support.ratios import ratio

_MAX_TERMS = 1024
_POINTS_AT_ONCE = 64
# Relative errors aimed at, in E f² and in E f′². Both lie well under the documented ones.
_QUADRATURE_ERROR = np.array([[1e-11], [1e-10]])

# A table holds these fields, then the coefficients of f and, for the NTK, those of f′.
_DEVIATION, _INVERSE_SIZE, _GAIN, _LEVEL, _FIELDS = range(5)


class Numerical(Activation):
    # The shares of E f² and of E f′² that a truncated series may leave out.
    allowed_tails: ClassVar[tuple[float, float]] = (1e-13, 1e-10)

    def profile(self, variance: NDArray[np.floating], tangent: bool) -> Profile:
        deviation = np.sqrt(variance).astype(float).reshape(-1)
        parts = [
            self._measure(deviation[span], tangent)
            for span in spans(len(deviation), _POINTS_AT_ONCE)
        ]
        size, slope_size, level, error = np.concatenate(parts, axis=1)
        inverse_size = ratio(1.0, size)
        gain = (slope_size * inverse_size) ** 2
        fields = _batched(np.stack([deviation, inverse_size, gain, level]), len(variance))
        # Analytic functions need terms in proportion to the variance.
        terms = 2 ** math.ceil(math.log2(min(24 + 40 * deviation.max() ** 2, _MAX_TERMS)))
        while True:
            table = self._expand(fields, terms, tangent)
            tails = _tails(table, tangent).max(axis=(1, 2))
            if terms == _MAX_TERMS or (tails < self.allowed_tails).all():
                break
            terms *= 2
        mean_square = np.square(size, dtype=np.longdouble).reshape(variance.shape)
        return Profile(mean_square, gain.reshape(variance.shape), table, error.max())

    def _measure(self, deviation: Array, tangent: bool) -> Array:
        """Rows: √E f², √(q E f′²), the level of refinement that they took, and their error."""
        measured = np.zeros((4, len(deviation)))
        unsettled = np.arange(len(deviation))
        for level in range(panels.MAX_LEVEL + 1):
            checkpoint()
            breakpoints = panels.refined(self.breakpoints, level)
            found, check = (
                self._sizes(deviation[unsettled], edges, breakpoints, panel, tangent)
                for edges, panel in (
                    (panels.even_edges(1.5, level), panels.gauss(16)),
                    (panels.even_edges(1.7, level, reach=9.5), panels.lobatto(16)),
                )
            )
            sizes, disagreement = found[0], np.abs(found - check).max(axis=0)
            # A derivative that is negligible beside f needs no relative accuracy.
            error = 2 * ratio(disagreement, np.maximum(sizes, 1e-2 * sizes[0]))
            measured[:2, unsettled] = sizes
            measured[2, unsettled] = level
            measured[3, unsettled] = np.maximum(error[0], error[1] / 10)
            unsettled = unsettled[(error > _QUADRATURE_ERROR).any(axis=0)]
            if not len(unsettled):
                break
        return measured

    def _sizes(
        self,
        deviation: Array,
        edges: Array,
        breakpoints: Array,
        panel: tuple[Array, Array],
        tangent: bool,
    ) -> Array:
        """√E g² and E g·(1 + z), for g = f and √q f′. The second sees kinks that squares hide."""
        rule = panels.normal_rule(0.0, deviation, edges, breakpoints, panel)
        nodes = rule.nodes * (deviation > 0)[rule.owner, None]
        starts = np.searchsorted(rule.owner, np.arange(len(deviation)))
        tilt = 1 + nodes * ratio(1.0, deviation)[rule.owner, None]
        sizes = np.zeros((2, 2, len(deviation)))
        for row, function in enumerate((self, self.derivative)[: 1 + tangent]):
            values = function(nodes)
            sizes[1, row] = rule.mean(values * tilt)
            values = np.abs(values) * np.sqrt(rule.weights)
            largest = np.maximum.reduceat(values.max(axis=1), starts)  # So squares stay in range.
            values *= ratio(1.0, largest)[rule.owner, None]
            sizes[0, row] = largest * np.sqrt(np.bincount(rule.owner, (values**2).sum(axis=1)))
        sizes[:, 1] *= deviation
        return sizes

    def _expand(self, fields: Array, terms: int, tangent: bool) -> Array:
        """`fields` followed by `terms` Hermite coefficients of f / √E f², and of its slope."""
        deviations, inverse_sizes = (fields[:, row].ravel() for row in (_DEVIATION, _INVERSE_SIZE))
        level = int(fields[:, _LEVEL].max())
        edges = panels.even_edges(min(1.5, 2**level * 16 / (math.sqrt(terms) + 4)), level)
        breakpoints = panels.refined(self.breakpoints, level)
        coefficients = np.empty((1 + tangent, terms, len(deviations)))
        for span in spans(len(deviations), _POINTS_AT_ONCE):
            checkpoint()
            rule = panels.normal_rule(0.0, deviations[span], edges, breakpoints, panels.gauss(16))
            deviation = deviations[span][rule.owner, None]
            z = (rule.nodes / np.maximum(deviation, 1e-250)).ravel()
            nodes = rule.nodes * (deviation > 0)
            starts = 16 * np.searchsorted(rule.owner, np.arange(rule.owner[-1] + 2))
            weights = rule.weights * inverse_sizes[span][rule.owner, None]
            weighted = [self(nodes) * weights]
            if tangent:
                weighted.append(self.derivative(nodes) * deviation * weights)
            for row, values in enumerate(weighted):
                coefficients[row, :, span] = mehler.hermite_coefficients(
                    z, values.ravel(), starts, terms
                )
        if self.odd:  # Exact zeros keep opposite inputs exactly opposite.
            coefficients[0, ::2] = coefficients[1:, 1::2] = 0
        batched = _batched(coefficients.reshape(-1, len(deviations)), len(fields))
        return np.concatenate([fields[:, :_FIELDS], batched], axis=1)

    def turn(self, tile: Tile, left: Array, right: Array) -> None:
        tangent = bool(tile.tangent.size)
        terms = (max(left.shape[1], right.shape[1]) - _FIELDS) // (1 + tangent)
        left, right = (
            side
            if side.shape[1] == _FIELDS + terms * (1 + tangent)
            else self._expand(side, terms, tangent)
            for side in (left, right)
        )
        correlation = np.abs(tile.correlation) if self.odd else tile.correlation
        values, values2 = (side[:, _FIELDS : _FIELDS + terms].copy() for side in (left, right))
        turned = mehler.sum_series(correlation, values, values2)
        gap = mehler.series_gaps(correlation, tile.gap, turned, values, values2)
        slope = np.empty_like(gap)
        if tangent:
            slopes, slopes2 = (side[:, _FIELDS + terms :].copy() for side in (left, right))
            slope = mehler.sum_series(correlation, slopes, slopes2)

        same = (tile.gap == 0) & (correlation > 0)
        same &= left[:, _DEVIATION, :, None] == right[:, _DEVIATION, None, :]
        batch, i, _ = np.nonzero(same)
        turned[same], gap[same], slope[same] = 1, 0, left[batch, _GAIN, i]

        batch, i, j = slow = _slow_pairs(tile, gap, same, left, right, terms, self.allowed_tails)
        if len(batch):
            own, own2 = left[batch, :_FIELDS, i].T, right[batch, :_FIELDS, j].T
            pairs = Pairs(correlation[slow], tile.gap[slow], *own[:2], *own2[:2])
            level = min(int(max(own[_LEVEL].max(), own2[_LEVEL].max())), 2)
            outcome = integrate_pairs(self, pairs, level, tangent)
            if outcome[3].max() > _QUADRATURE_ERROR[1, 0] and level < 2:
                outcome = integrate_pairs(self, pairs, level + 1, tangent)
            turned[slow], gap[slow], slope[slow], error = outcome
            tile.error = max(tile.error, error.max())

        np.copysign(1 - gap, turned, out=turned, where=gap < 1e-4)
        tile.correlation = np.copysign(turned, tile.correlation) if self.odd else turned
        tile.gap = gap
        if tangent:
            tile.tangent *= slope


def _batched(rows: Array, batch: int) -> Array:
    return np.ascontiguousarray(rows.reshape(len(rows), batch, -1).transpose(1, 0, 2))


def _tails(table: Array, tangent: bool) -> Array:
    """By Parseval, the share of E f² and of E f′² that the stored terms leave out."""
    coefficients = table[:, _FIELDS:].reshape(len(table), 1 + tangent, -1, table.shape[2])
    kept = np.einsum("bktp,bktp->kbp", coefficients, coefficients)
    tails = np.zeros((2, *kept.shape[1:]))
    tails[0] = np.abs(1 - kept[0]) * (table[:, _INVERSE_SIZE] > 0)
    if tangent:
        tails[1] = np.abs(table[:, _GAIN] - kept[1]) / np.maximum(table[:, _GAIN], 1)
    return tails * (table[:, _DEVIATION] > 0)


def _slow_pairs(
    tile: Tile,
    new_gap: Array,
    same: NDArray[np.bool_],
    left: Array,
    right: Array,
    terms: int,
    allowed: tuple[float, float],
) -> tuple[NDArray[np.intp], ...]:
    """The pairs whose remainder, at most |ρ|^terms √(tail·tail′), may be too large."""
    tails, tails2 = (np.sqrt(_tails(side, bool(tile.tangent.size))) for side in (left, right))
    if (tails.max(axis=(1, 2)) * tails2.max(axis=(1, 2)) < allowed).all():
        return (np.empty(0, np.intp),) * 3
    batch, i, j = near = np.nonzero((tile.gap < 30 / terms) & ~same)
    remainder = (1 - tile.gap[near]) ** terms * tails[:, batch, i] * tails2[:, batch, j]
    # The error may grow with the gap: what a later layer amplifies is their ratio.
    slow = remainder[0] > np.maximum(allowed[0], 1e-9 * np.minimum(new_gap[near], 0.02))
    slow |= remainder[1] > allowed[1]
    return batch[slow], i[slow], j[slow]
