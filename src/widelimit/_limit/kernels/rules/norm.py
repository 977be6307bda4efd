"""Layers that change each point's scale, and so no correlation."""

import dataclasses
import math

from widelimit._limit.kernels.diagonal import STAND_IN, Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables, kernel_rules
from widelimit._networks import layers
from widelimit._networks.activations import Tile
from widelimit._networks.graph import Node
from widelimit._support.ratios import ratio


@dataclasses.dataclass(frozen=True)
class Normalise(KernelRule):
    """Over infinitely many centred channels, the mean is 0 and the variance is K's diagonal."""

    layer: layers.LayerNorm

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        variance = inputs[0].variance
        if state.has_stand_ins:  # With no eps, they would be scaled up to 1.
            variance = variance * (variance > math.sqrt(STAND_IN) * inputs[0].moments[1])
        if self.layer.over == "channels_and_space":
            variance = variance.mean(axis=0)
        return ratio(inputs[0].moments, variance + self.layer.eps), ()

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        return tiles[0]


@kernel_rules.register
def _(op: layers.LayerNorm, node: Node) -> list[KernelRule]:
    return [Normalise(op)]
