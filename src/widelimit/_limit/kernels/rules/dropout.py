"""Dropout, with a mask of its own for each row and position (Schoenholz et al., 2017)."""

import dataclasses

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables, kernel_rules
from widelimit._networks import layers
from widelimit._networks.activations import Tile
from widelimit._networks.graph import Node


@dataclasses.dataclass(frozen=True)
class Mask(KernelRule):
    """A mask has mean 1 and mean square 1 / (1 − rate). So variances grow, and covariances stay."""

    rate: float

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        return inputs[0].moments / (1 - self.rate), ()

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (tile,) = tiles
        for values in tile.arrays:
            values *= 1 - self.rate
        tile.gap += self.rate
        return tile

    def update_own(self, tables: Tables, *tiles: Tile) -> Tile:
        """A position with itself has one mask, so its correlation stays 1."""
        (tile,) = tiles
        diagonals = [np.einsum("ipp->ip", each) for each in tile.arrays if each.size]  # Views.
        before = [each.copy() for each in diagonals]
        self.update_pairs(tables, tables, tile)
        for diagonal, values in zip(diagonals, before, strict=True):
            diagonal[...] = values
        return tile


@kernel_rules.register
def _(op: layers.Dropout, node: Node) -> list[KernelRule]:
    return [Mask(op.rate)] if op.rate else []
