"""Activations, through their dual functions (Daniely et al., 2016)."""

import dataclasses

import numpy as np

from widelimit._activations import Activation, Tile
from widelimit._graph import Node
from widelimit._kernels.diagonal import SMALLEST, Diagonal, DiagonalPass, Wide
from widelimit._kernels.rule import KernelRule, Tables, kernel_rules
from widelimit._networks import layers
from widelimit._support.ratios import ratio


@dataclasses.dataclass(frozen=True)
class Activate(KernelRule):
    """K ← E f(u) f(v), and T ← T · E f′(u) f′(v)."""

    activation: Activation

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        (old,) = inputs
        f, variance = self.activation, old.variance
        if not f.scale_free:  # Its moments are computed in float64.
            state.watch_range(old.moments, self.where)
            state.require_range("overflows")
            variance = variance * (variance >= SMALLEST)
        found = state.moments_of(f, variance, old.has_tangent)
        moments = np.empty_like(old.moments)
        moments[0] = found.mean_square
        if not f.scale_free:
            lost = (old.variance > variance) & (moments[0] == 0)
            state.bracket(moments[0], lost, SMALLEST, self.where)
        if old.has_tangent:
            moments[1] = old.moments[1] * ratio(moments[0], variance) * found.gain
        state.quadrature_error = max(state.quadrature_error, found.error)
        return moments, (found.table,)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        self.activation.map_correlations(tiles[0], left[0], right[0])
        return tiles[0]


@kernel_rules.register
def _(op: layers.Nonlinearity, node: Node) -> list[KernelRule]:
    return [Activate(op.activation)]
