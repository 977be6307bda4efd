"""Dense and convolutional layers (Lee et al., 2018; Jacot et al., 2018; Novak et al., 2019)."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._limit.kernels.rules import sums
from widelimit._networks.activations import Tile
from widelimit._networks.activations.tile import NO_TANGENT
from widelimit._networks.affine import Laws
from widelimit._networks.graph import Node
from widelimit._support.checks import Array
from widelimit._support.floats import ratio


class Gains(NamedTuple):
    """A layer's own parameters add weights·K + biases to the NTK, for the K of its input."""

    weights: float
    biases: float


@dataclasses.dataclass(frozen=True)
class AffineMap(KernelRule):
    """K ← w K + b, and T ← w T + `gains`. In the NTK parameterization those add the new K."""

    weight_variance: float
    bias_variance: float
    gains: Gains
    laws: Laws = Laws("gaussian", "gaussian")
    raw_fan_in: int = 0  # The number of values that it reads, if no weights come before it.

    @classmethod
    def of(cls, node: Node) -> Self:
        op = node.op
        weights, biases = op._rates(node.fan_in)
        # The fan-in is multiplied back exactly, so that the NTK parameterization is recognised.
        is_own = weights == op.weight_variance / node.fan_in
        gains = Gains(op.weight_variance if is_own else weights * node.fan_in, biases)
        raw_fan_in = 0 if node.input_is_random else node.fan_in
        return cls(op.weight_variance, op.bias_variance, gains, op._laws, raw_fan_in)

    @property
    def adds_own_kernel(self) -> bool:
        return self.gains == (self.weight_variance, self.bias_variance)

    @property
    def has_other_law(self) -> bool:
        """Whether its output is not Gaussian in the limit."""
        weights, biases = self.laws
        return biases != "gaussian" or (self.raw_fan_in > 0 and weights != "gaussian")

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        (old,) = inputs
        moments = old.moments * self.weight_variance
        if self.weight_variance and not self.bias_variance:
            state.watch_product(moments[0], old.variance > 0, self.where)
        weighted = moments[0].copy()
        moments[0] += self.bias_variance
        if self.adds_own_kernel or not old.has_tangent:
            moments[1:] += moments[0]
            return moments, (sums.root_shares(weighted, self.bias_variance, moments[0]),)
        moments[1] += self.gains.weights * old.variance + self.gains.biases
        # Earlier stand-ins are replaced, since products and layers make them drift.
        blank = state.is_blank(self, moments[0])
        weighted[blank] = moments[0, blank] = 0
        stand_in = state.add_stand_ins(moments, self.where, bend=1.0)
        shares = sums.root_shares(weighted, self.bias_variance + stand_in, moments[0])
        return moments, (shares, self.tangent_shares(old.variance, moments[0]))

    def tangent_shares(self, variance: Wide, new_variance: Wide) -> Array:
        """The roots of the factors of the old T, of the old K and of 1, over the new variance."""
        parts = self.weight_variance * variance, self.gains.weights * variance, self.gains.biases
        return np.sqrt(np.stack([ratio(part, new_variance) for part in parts], 1)).astype(float)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (tile,) = tiles
        if len(left) > 1:
            sums.add_gradients(tile.correlation, tile.tangent, left[1], right[1])
            sums.add_bias((*tile.flat()[:2], NO_TANGENT.ravel()), left[0], right[0])
        elif self.bias_variance:
            sums.add_bias(tile.flat(), left[0], right[0])
        elif tile.tangent.size:
            tile.tangent += tile.correlation
        return tile
