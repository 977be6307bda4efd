"""The rules of layers that combine positions (Novak et al., 2019): pooling and flattening."""

import abc
import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np

from widelimit._limit.kernels.diagonal import (
    SMALLEST,
    Diagonal,
    DiagonalPass,
    Wide,
    without_residue,
)
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._networks.activations import Tile
from widelimit._networks.graph import Node
from widelimit._networks.operation import Shape
from widelimit._networks.pooling import GlobalPool, WindowPool
from widelimit._networks.windows import PADDED, Taps, Windowed
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled
from widelimit._support.floats import ratio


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
def rescale(values: Array, left: Array, right: Array) -> None:
    """In place, by a factor for each point. A side is (batch, 1, points)."""
    for batch in range(values.shape[0]):
        factors = right[batch, 0]
        for i in range(values.shape[1]):
            factor, row = left[batch, 0, i], values[batch, i]
            for j in range(len(row)):
                row[j] *= factor * factors[j]


def _unmoved(length: int, like: Taps) -> Taps:
    """Taps, as many as in `like`, that all read the position itself."""
    return np.repeat(np.arange(length)[:, None], like.shape[1], axis=1)


class _Deviations(NamedTuple):
    """Of each point, relative to the largest in its image before the window."""

    before: Array
    inverse_after: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Window(KernelRule):
    """A linear map of positions, one axis after the other.

    Covariances add where correlations do not, so a tile is scaled by its points' deviations
    before the sum, and divided by the new ones after it.
    """

    positions: Shape
    taps: tuple[Taps, ...]
    stride: tuple[int, ...]
    divisor: float | Array  # Of each new variance: a number, or (new positions, 1).

    @classmethod
    def of(cls, node: Node) -> Self:
        """With the node's own window, or else with one that covers all positions."""
        positions = node.input_shape[:-1]
        taps, stride = tuple(np.arange(length)[None] for length in positions), positions
        if isinstance(node.op, Windowed):
            taps, stride = node.op._taps(positions), node.op.stride
        divisor: float | Array = math.prod(each.shape[1] for each in taps)
        if isinstance(node.op, GlobalPool | WindowPool):
            divisor = np.square(np.reshape(node.op._divisor(positions), (-1, 1)))
        return cls(positions, taps, stride, divisor)

    @abc.abstractmethod
    def _sum_pairs(self, values: Array, taps: Taps) -> Array:
        """Sums an array (·, position, ·, position, ·) along one axis of both images."""

    @abc.abstractmethod
    def _relative_moments(self, own: Tile | None, relative: Array) -> Array:
        """The new moments from the `relative` old ones, before the division."""

    def _sum(self, values: Array, all_pairs: bool) -> Array:
        batch, points, points2 = values.shape
        count, count2 = (each // math.prod(self.positions) for each in (points, points2))
        done = 1  # The number of new positions along the axes before this one.
        for axis, (length, taps) in enumerate(zip(self.positions, self.taps, strict=True)):
            if all_pairs:
                inner = math.prod(self.positions[axis + 1 :]) * count2
                values = self._sum_pairs(
                    values.reshape(batch * done, length, -1, length, inner), taps
                )
            else:
                values = _sum_taps(values.reshape(done, length, 1, 1, -1), taps, _unmoved(1, taps))
            done *= len(taps)
        if all_pairs:
            return values.reshape(batch, done * count, done * count2)
        return values.reshape(done, points, points2)

    def sum_points(self, values: Array) -> Array:
        """Sums an array (kinds, positions, inputs) over each window."""
        by_position = values.transpose(1, 0, 2).copy()
        return Window._sum(self, by_position, all_pairs=False).transpose(1, 0, 2).copy()

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        (old,) = inputs
        largest = old.variance.max(axis=0)
        relative = ratio(old.moments, largest).astype(float)
        relative[:, relative[0] < SMALLEST] = 0  # Their inverses would overflow.
        summed = self._relative_moments(old.own, relative)
        state.add_stand_ins(summed, self.where)  # Values may cancel where gradients do not.
        tables = _Deviations(np.sqrt(relative[0])[:, None], ratio(1.0, np.sqrt(summed[0]))[:, None])
        return summed * largest / self.divisor, tables

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        def summed(values: Array) -> Array:
            rescale(values, left.before, right.before)
            values = self._sum(values, self.all_pairs)
            rescale(values, left.inverse_after, right.inverse_after)
            return values

        return tiles[0].mapped(summed)


class PatchMean(Window):
    """Each tap has weights of its own, so only equal offsets pair: Conv, and Flatten."""

    def _sum_pairs(self, values: Array, taps: Taps) -> Array:
        return _sum_taps(values, taps, taps)

    def _relative_moments(self, own: Tile | None, relative: Array) -> Array:
        return self.sum_points(relative)


class Pool(Window):
    """Every offset of one window pairs with every offset of the other."""

    def _sum_pairs(self, values: Array, taps: Taps) -> Array:
        values = _sum_taps(values, taps, _unmoved(values.shape[3], taps))
        return _sum_taps(values, _unmoved(len(taps), taps), taps)

    def _relative_moments(self, own: Tile | None, relative: Array) -> Array:
        assert own is not None
        deviation = np.sqrt(relative[0].T)
        scale = deviation[:, :, None] * deviation[:, None, :]
        summed = [
            np.diagonal(self._sum(values * scale, all_pairs=True), axis1=1, axis2=2).T
            for values in (own.correlation, own.tangent)[: len(relative)]
        ]
        return without_residue(np.array(summed), self.sum_points(np.sqrt(relative)), self.terms)

    @property
    def terms(self) -> int:
        """In its longest running total."""
        return max(taps.shape[1] for taps in self.taps)


class PoolAll(Pool):
    """The window that covers every position. One pass over a tile is faster than one per axis."""

    terms = 1  # NumPy sums them pairwise.

    def _sum(self, values: Array, all_pairs: bool) -> Array:
        return values.sum(axis=(1, 2), keepdims=True)  # Only for each image with itself.

    def update_own(self, tables: Tables, *tiles: Tile) -> Tile:
        return super().update_pairs(tables, tables, *tiles)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        before, before2 = (s.before.reshape(math.prod(self.positions), -1) for s in (left, right))

        def summed(values: Array) -> Array:
            rows = before.T[:, None] @ values.reshape(*before.shape, -1).transpose(1, 0, 2)
            sums = np.einsum("iqj,qj->ij", rows.reshape(-1, *before2.shape), before2)
            return sums * left.inverse_after.mT * right.inverse_after

        return tiles[0].mapped(summed)


@dataclasses.dataclass(frozen=True)
class KeepSamePositions(KernelRule):
    """After the last pooling, covariances between different positions are not needed."""

    positions: int

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        return inputs[0].moments, ()

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        def kept(values: Array) -> Array:
            if not values.size:
                return values
            count2 = values.shape[2] // self.positions
            blocks = values.reshape(self.positions, -1, self.positions, count2)
            return np.einsum("pipj->pij", blocks).copy()

        (old,) = tiles
        return Tile(kept(old.correlation), kept(old.gap), kept(old.tangent))
