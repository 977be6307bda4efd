"""The rules of layers that combine positions: convolution, pooling and flattening."""

import abc
import dataclasses
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._activations import Tile
from widelimit._kernels.points import Points
from widelimit._kernels.rule import Rule, Side
from widelimit._networks.windows import PADDED
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled
from widelimit._support.ratios import ratio

Taps: TypeAlias = NDArray[np.intp]  # (output positions, window size) along one axis


@compiled
def _sum_taps(source: Array, taps: Taps, taps2: Taps) -> Array:
    """out[a, p, b, q, c] = Σₜ source[a, taps[p, t], b, taps2[q, t], c], padding left out."""
    outer, _, middle, _, inner = source.shape
    out = np.zeros((outer, len(taps), middle, len(taps2), inner))
    for a in range(outer):
        for p in range(len(taps)):
            for b in range(middle):
                sums = out[a, p, b]
                for t in range(taps.shape[1]):
                    if taps[p, t] == PADDED:
                        continue
                    terms = source[a, taps[p, t], b]
                    for q in range(len(taps2)):
                        read = taps2[q, t]
                        if read != PADDED:
                            for c in range(inner):
                                sums[q, c] += terms[read, c]
    return out


@compiled
def _rescale(values: Array, left: Array, right: Array) -> None:
    for batch in range(values.shape[0]):
        factors = right[batch, 0]
        for i in range(values.shape[1]):
            factor, row = left[batch, 0, i], values[batch, i]
            for j in range(len(row)):
                row[j] *= factor * factors[j]


def _staying(length: int, like: Taps) -> Taps:
    return np.repeat(np.arange(length)[:, None], like.shape[1], axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class Window(Rule):
    """A linear map of positions, one axis after the other.

    Covariances add where correlations do not, so each point gets its deviation back for the
    sum, relative to its image's largest.
    """

    size: tuple[int, int]
    taps: tuple[Taps, Taps]

    @abc.abstractmethod
    def _sum_pairs(self, values: Array, axis: int) -> Array:
        """Sums an array (·, position, ·, position, ·) along `axis` of both images."""

    def _sum(self, values: Array, all_pairs: bool) -> Array:
        (rows, columns), (taps, column_taps) = self.size, self.taps
        new_rows, positions = len(taps), len(taps) * len(column_taps)
        batch, points, points2 = values.shape
        if not all_pairs:
            values = _sum_taps(values.reshape(1, rows, 1, 1, -1), taps, _staying(1, taps))
            values = values.reshape(new_rows, columns, 1, 1, -1)
            values = _sum_taps(values, column_taps, _staying(1, column_taps))
            return values.reshape(positions, points, points2)
        count, count2 = points // (rows * columns), points2 // (rows * columns)
        values = self._sum_pairs(values.reshape(batch, rows, -1, rows, columns * count2), 0)
        values = self._sum_pairs(values.reshape(batch * new_rows, columns, -1, columns, count2), 1)
        return values.reshape(batch, positions * count, positions * count2)

    @abc.abstractmethod
    def _relative_moments(self, points: Points, relative: Array) -> tuple[Array, float]:
        """The new moments from the `relative` old ones, and the divisor that they still need."""

    def measure(self, points: Points) -> Side:
        largest = points.variance.max(axis=0)
        relative = ratio(points.moments, largest).astype(float)
        summed, divisor = self._relative_moments(points, relative)
        points.moments = summed * largest / divisor
        return [np.sqrt(relative[0])[:, None], ratio(1.0, np.sqrt(summed[0]))[:, None]]

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        def through(values: Array) -> Array:
            if values.size:
                _rescale(values, left[0], right[0])
                values = self._sum(values, self.all_pairs)
                _rescale(values, left[1], right[1])
            return values

        old = tiles[-1]
        tiles[-1] = Tile.from_correlation(through(old.correlation), through(old.tangent))
        tiles[-1].error = old.error

    @property
    def area(self) -> int:
        return self.taps[0].shape[1] * self.taps[1].shape[1]


class PatchMean(Window):
    """Each tap has weights of its own, so only equal offsets pair: Conv, and Flatten."""

    def _sum_pairs(self, values: Array, axis: int) -> Array:
        return _sum_taps(values, self.taps[axis], self.taps[axis])

    def _relative_moments(self, points: Points, relative: Array) -> tuple[Array, float]:
        summed = [self._sum(each[..., None], all_pairs=False)[..., 0] for each in relative]
        return np.stack(summed), self.area


class Pool(Window):
    """Every offset of one window pairs with every offset of the other."""

    def _sum_pairs(self, values: Array, axis: int) -> Array:
        taps = self.taps[axis]
        values = _sum_taps(values, taps, _staying(self.size[axis], taps))
        return _sum_taps(values, _staying(len(taps), taps), taps)

    def _relative_moments(self, points: Points, relative: Array) -> tuple[Array, float]:
        own, deviation = points.own[-1], np.sqrt(relative[0].T)
        scale = deviation[:, :, None] * deviation[:, None, :]
        summed = [
            np.diagonal(self._sum(values * scale, all_pairs=True), axis1=1, axis2=2).T
            for values in (own.correlation, own.tangent)[: len(relative)]
        ]
        return np.maximum(np.ascontiguousarray(summed), 0), self.area**2


@dataclasses.dataclass(frozen=True)
class KeepSamePositions(Rule):
    """After the last pooling, covariances between different positions are not needed."""

    positions: int

    def measure(self, points: Points) -> Side:
        points.own.clear()
        return []

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        def kept(values: Array) -> Array:
            if not values.size:
                return values
            blocks = values.reshape(
                self.positions, -1, self.positions, values.shape[2] // self.positions
            )
            return np.einsum("pipj->pij", blocks).copy()

        old = tiles[-1]
        tiles[-1] = Tile(kept(old.correlation), kept(old.gap), kept(old.tangent), old.error)
