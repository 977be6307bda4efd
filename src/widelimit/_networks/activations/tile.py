"""A block of a kernel, in the form that every layer's rule works on."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, inlined, stretch

# A correlation this close to ±1 cannot be told from it after the rounding of a few sums.
ROUNDING = 8 * np.finfo(float).eps
APART = 1e-2  # A larger gap keeps 14 digits in a subtraction.

NO_TANGENT = np.empty((0, 0, 0))

# Consecutive entries of a tile's three arrays. Its gaps may be empty while all are above `APART`.
Row: TypeAlias = tuple[Array, Array, Array]


@dataclasses.dataclass
class Tile:
    """Kernels between two sets of points, with each point's scale divided out.

    The arrays have shape (batch, left points, right points), and rules change or replace them.
    """

    correlation: Array
    # 1 − |correlation|, carried separately to keep its relative accuracy. The angle between two
    # points is about √(2 gap), so a gap found by subtraction would leave it half its digits.
    gap: Array
    tangent: Array  # The NTK divided by both points' standard deviations, or NO_TANGENT.
    error: float = 0.0  # The largest relative error that a quadrature on this tile has estimated.

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.correlation, self.gap, self.tangent

    def flat(self) -> Row:
        """Views for a loop to write through. `ravel` alone would copy what is not C-ordered."""
        self.correlation, self.gap, self.tangent = map(np.ascontiguousarray, self.arrays)
        return self.correlation.ravel(), self.gap.ravel(), self.tangent.ravel()

    def copy(self) -> "Tile":
        return Tile(self.correlation.copy(), self.gap.copy(), self.tangent.copy(), self.error)

    def batches(self, chosen: slice) -> "Tile":
        return Tile(self.correlation[chosen], self.gap[chosen], self.tangent[chosen], self.error)

    @classmethod
    def from_correlation(cls, correlation: Array, tangent: Array = NO_TANGENT) -> "Tile":
        """A tile whose gaps are known only through `correlation`, which it keeps and changes."""
        tile = cls(correlation, np.empty(correlation.shape), tangent)
        _find_gaps(*tile.flat()[:2])
        return tile

    def mapped(self, linear: Callable[[Array], Array]) -> "Tile":
        """The tile after a `linear` map of its points, which acts on both kernels alike."""
        tangent = linear(self.tangent) if self.tangent.size else NO_TANGENT
        return Tile.from_correlation(linear(self.correlation), tangent)


@inlined
def row_of(flat: Row, start: int, length: int) -> Row:
    tangents = stretch(flat[2], start, length if len(flat[2]) else 0)
    return stretch(flat[0], start, length), stretch(flat[1], start, length), tangents


@compiled
def _find_gaps(correlation: Array, gap: Array) -> None:
    for j in range(len(gap)):
        rho = correlation[j]
        apart = 1 - abs(rho) > ROUNDING
        gap[j] = 1 - abs(rho) if apart else 0.0
        correlation[j] = rho if apart else np.copysign(1.0, rho)
