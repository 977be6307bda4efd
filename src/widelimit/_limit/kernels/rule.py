"""What a kernel rule must provide, and the table that gives each operation its rules."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._networks.activations import Tile
from widelimit._support.checks import Array

# What a rule has worked out for one block of inputs: a tuple, named if it has several entries,
# of arrays (positions, fields, inputs).
Tables: TypeAlias = Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelRule(abc.ABC):
    """A step of the kernel recursion: once for each input, then once for each pair.

    Without `all_pairs`, a tile is (positions, inputs, inputs), and pairs equal positions only.
    With it, a tile is (1, positions × inputs, positions × inputs).
    """

    where: str = ""
    all_pairs: bool = False
    # Of its inputs, those whose tiles `update_pairs` takes. The others serve only the diagonal.
    paired_inputs: ClassVar[slice] = slice(None)
    inputs_axis: ClassVar[int] = -1  # Of its tables.

    def placed(self, where: str, all_pairs: bool) -> Self:
        """Completes a rule that `kernel_rules` has just made."""
        vars(self).update(where=where, all_pairs=all_pairs)
        return self

    @abc.abstractmethod
    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        """The new moments, and what `update_pairs` needs to know of these inputs."""

    @abc.abstractmethod
    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        """The new tile. It may be the first of `tiles`, changed in place."""

    def update_own(self, tables: Tables, *tiles: Tile) -> Tile:
        """`update_pairs` for tiles (inputs, positions, positions), of each image with itself."""
        return self.update_pairs(tables, tables, *tiles)

    def prepare(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Diagonal, Tables]:
        """`update_diagonal`, and each image with itself where all pairs are needed."""
        moments, tables = self.update_diagonal(state, *inputs)
        state.watch_range(moments, self.where)
        if not self.all_pairs:
            return Diagonal(moments), tables
        by_image = _each(tables, self._by_image)
        own = self.update_own(by_image, *(each.own for each in inputs if each.own))
        state.errors.quadrature = max(state.errors.quadrature, own.error)
        return Diagonal(moments, own), tables

    def part(self, tables: Tables, rows: slice) -> Tables:
        """The tables of some of the inputs."""

        def chosen(table: Array) -> Array:
            before = (slice(None),) * (self.inputs_axis % table.ndim)
            return np.ascontiguousarray(table[*before, rows])

        return _each(tables, chosen)

    def for_pairs(self, tables: Tables) -> Tables:
        """The tables, laid out as the tiles are."""
        return _each(tables, self._across_positions) if self.all_pairs else tables

    def _by_image(self, table: Array) -> Array:
        """For tiles of each image with itself: (inputs, fields, positions)."""
        return np.ascontiguousarray(table.transpose(2, 1, 0))

    def _across_positions(self, table: Array) -> Array:
        """For tiles of all pairs: (1, fields, positions × inputs)."""
        positions, fields, inputs = table.shape
        return np.ascontiguousarray(table.transpose(1, 0, 2)).reshape(1, fields, positions * inputs)


class Step(NamedTuple):
    rule: Any  # A `KernelRule`. That of step 0 is the `Source`.
    inputs: tuple[int, ...]


def _each(tables: Tables, change: Callable[[Array], Array]) -> Tables:
    return getattr(tables, "_make", tuple)(map(change, tables))
