"""The base class of smooth activations whose E f(u) f(v) has a closed form."""

import abc
import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations.base import Activation, DiagonalMoments
from widelimit._networks.activations.tile import NO_TANGENT, Row, Tile, row_of
from widelimit._support.checks import Array, Flags
from widelimit._support.compiled import borrowed, compiled, inlined
from widelimit._support.floats import ratio

_STEP = 5e-5  # In log deviation; it balances truncation and rounding at about 1e-8.
_LEAST_CURVATURE = 2 * np.finfo(float).eps / (2 * _STEP) ** 2  # Less may be rounding.
_ROUNDING = 2e-15
_NEAR = 1e-4  # A larger gap keeps 12 digits in a subtraction.
DEVIATION, INVERSE_RMS = range(2)  # The first fields of a point's table. Gain and curvature follow.

MomentAndSlope: TypeAlias = tuple[Array, Array]


class ClosedFormActivation(Activation):
    @abc.abstractmethod
    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        """E f(u) f(v) and its derivative in ρ, for standard deviations (batch, points).

        The slope is read only in the rows marked in `with_slope`, of shape (batch, left points).
        Both arrays must be new, since they become those of the next tile.
        """

    @property
    def is_zero(self) -> bool:
        """Whether it is 0 everywhere. Otherwise a mean square of 0 has underflowed."""
        return not self(np.array([-math.e, 0.0, 1 / math.pi])).any()

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        deviation = np.sqrt(variance).astype(float)
        with np.errstate(all="ignore"):  # The caller names the layer where a moment overflows.
            mean_square, slope = self._parallel_moments(deviation, deviation)
            gain = ratio(slope, mean_square)
            curvature = self.curvature(deviation, gain)
            # A step has no curvature, and the next step would magnify a rounding to its root.
            curvature = np.where(curvature > _LEAST_CURVATURE, curvature, 0)
            table = np.stack([deviation, ratio(1.0, np.sqrt(mean_square)), gain, curvature], axis=1)
        return DiagonalMoments(mean_square, gain, table)

    def curvature(self, deviation: Array, gain: Array) -> Array:
        """At ρ = 1, nearby deviations d and d′ leave a gap of curvature·log(d/d′)²."""
        steps = np.exp(_STEP * np.array([[-1, 1, -1], [-1, 1, 1]]))
        (smaller, larger, between), _ = self._parallel_moments(*np.multiply.outer(steps, deviation))
        return (1 - ratio(between, np.sqrt(smaller) * np.sqrt(larger))) / (2 * _STEP) ** 2

    def _parallel_moments(self, left: Array, right: Array, tangent: bool = False) -> MomentAndSlope:
        """At ρ = 1, for each deviation on the `left` with the one in its place on the `right`."""
        ones = np.ones((left.size, 1, 1))
        tile = Tile(ones, np.zeros_like(ones), ones if tangent else NO_TANGENT)
        sides = left.reshape(-1, 1), right.reshape(-1, 1)
        moment, slope = self.moments(tile, *sides, np.ones((left.size, 1), bool))
        return moment.reshape(left.shape), slope.reshape(left.shape)

    def map_correlations(self, tile: Tile, left: Array, right: Array) -> None:
        every_row = np.ones(tile.gap.shape[:2], bool)
        with_slope = every_row if tile.tangent.size else _rows_with_near_pairs(tile.gap)
        with np.errstate(over="ignore"):  # Exponents may reach −inf, which gives the right 0.
            moments = self.moments(tile, left[:, DEVIATION], right[:, DEVIATION], with_slope)
        new = Tile(moments[0], np.empty(tile.gap.shape), moments[1])
        left, right = map(np.ascontiguousarray, (left, right))
        _normalise(tile.flat(), new.flat(), with_slope, left, right, self.odd)
        tile.correlation, tile.gap = new.correlation, new.gap
        tile.tangent = new.tangent if tile.tangent.size else NO_TANGENT


@inlined
def has_near_pairs(gaps: Array, limit: float = _NEAR) -> bool:
    count = 0
    for j in range(len(gaps)):
        count += gaps[j] < limit
    return count > 0


@compiled
def _rows_with_near_pairs(gap: Array) -> Flags:
    """Compiled, because NumPy's `any` is slower on such rows."""
    found = np.empty(gap.shape[:2], np.bool_)
    for batch in range(gap.shape[0]):
        for i in range(gap.shape[1]):
            found[batch, i] = has_near_pairs(gap[batch, i])
    return found


@compiled
def _normalise(old: Row, new: Row, with_slope: Flags, left: Array, right: Array, odd: bool) -> None:
    (left, right), rows, columns = borrowed((left, right)), left.shape[2], right.shape[2]
    for batch in range(len(left)):
        ours, theirs = (
            left[batch],
            (right[batch, 0], right[batch, 1], right[batch, 2], right[batch, 3]),
        )
        for i in range(rows):
            start = (batch * rows + i) * columns
            moments, gaps, slopes = row_of(new, start, columns)
            row = moments, gaps, slopes[: columns * with_slope[batch, i]]
            point = ours[0, i], ours[1, i], ours[2, i], ours[3, i]
            normalise_row(row_of(old, start, columns), row, point, theirs, odd)


@inlined
def normalise_row(old: Row, new: Row, left: tuple, right: tuple, odd: bool) -> None:
    """Turns the moments and any slopes in `new` into the dual activation and the NTK, with gaps.

    1 − |dual| loses the digits of a small gap, and a chaotic network amplifies that error. So
    where it agrees to rounding with Taylor's expansion about equal points, the expansion is used:
    the old gap times the dual's mean slope between ρ and 1, plus curvature·log(d/d′)².
    """
    (old_rho, old_g, tangents), (rho, g, slopes), count = old, new, 0
    (deviation, inverse, gain, curvature), (deviation2, inverse2, gain2, curvature2) = left, right
    for j in range(len(rho)):
        rho[j] = min(max(rho[j] * inverse * inverse2[j], -1.0), 1.0)
        if len(g):
            g[j] = 1 - abs(rho[j])
            count += g[j] < 2 * _NEAR
    for j in range(len(slopes) if count else 0):
        log_ratio = 2 * (deviation - deviation2[j]) / (deviation + deviation2[j] + 1e-300)
        mean_slope = (gain + gain2[j]) / 4 + slopes[j] * inverse * inverse2[j] / 2
        bend = (curvature + curvature2[j]) / 2 * log_ratio**2
        expanded = abs(old_g[j] * mean_slope) + bend
        same = (old_g[j] == 0) & (log_ratio == 0) & (inverse > 0) & (odd | (old_rho[j] > 0))
        near = same | ((abs(expanded - g[j]) < _ROUNDING) & (g[j] < _NEAR))
        rho[j] = np.copysign(1 - expanded, rho[j]) if near else rho[j]
        g[j] = expanded if near else g[j]
    for j in range(len(tangents)):
        slopes[j] = tangents[j] * (slopes[j] * inverse * inverse2[j])
