"""What a layer's kernel rule must provide, and how tiles of images are laid out."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from widelimit._activations import Tile
from widelimit._kernels.points import Points
from widelimit._support.checks import Array

# What a rule has worked out for one block of inputs: arrays (positions, fields, inputs).
Side: TypeAlias = Sequence[Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule(abc.ABC):
    """A step of the kernel recursion: once for each input, then once for each pair.

    Without `all_pairs`, a tile is (positions, inputs, inputs), and pairs equal positions only.
    With it, a tile is (1, positions × inputs, positions × inputs).
    """

    where: str
    all_pairs: bool = False

    @abc.abstractmethod
    def measure(self, points: Points) -> Side:
        """Advances `points.moments`, and returns what `apply` needs to know of these inputs."""

    @abc.abstractmethod
    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        """Advances the last of `tiles`. Those before it wait at open residual blocks."""

    def prepare(self, points: Points) -> Side:
        """`measure`, with its tables laid out as the tiles are."""
        side = self.measure(points)
        points.watch_range(self.where)
        if not self.all_pairs:
            return side
        own = [np.ascontiguousarray(table.transpose(2, 1, 0)) for table in side]
        self.apply(points.own, own, own)
        return [across_positions(table) for table in side]


def across_positions(table: Array) -> Array:
    """(positions, fields, inputs) as (1, fields, positions × inputs)."""
    positions, fields, inputs = table.shape
    return np.ascontiguousarray(table.transpose(1, 0, 2)).reshape(1, fields, positions * inputs)
