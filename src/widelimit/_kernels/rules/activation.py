"""Activations, through their dual functions (Daniely et al., 2016)."""

import dataclasses
import math

import numpy as np

from widelimit._activations import Activation, Tile
from widelimit._graph import Node
from widelimit._kernels.diagonal import SMALLEST, STAND_IN, Diagonal, DiagonalPass, Wide
from widelimit._kernels.rule import KernelRule, Tables, kernel_rules
from widelimit._networks import layers
from widelimit._support.checks import Array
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
        if state.has_stand_ins and 0 in f.kinks:
            return moments, (found.table, self._at_kink(old, moments))
        return moments, (found.table,)

    def _at_kink(self, old: Diagonal, moments: Wide) -> Array:
        """Corrects the `moments` of points that are exactly 0, and returns their table.

        Their stand-in variance sees the mean of the two slopes at a kink, where autograd sees
        f′(0). The table marks them, and holds the ratio of the two.
        """
        at_zero = old.variance < math.sqrt(STAND_IN) * old.moments[1]
        below, slope, above = self.activation.derivative(np.array([-SMALLEST, 0, SMALLEST]))
        factor = 2 * slope / (below + above) if below + above else 0.0
        moments[1][at_zero] = old.moments[1][at_zero] * (factor * (below + above) / 2) ** 2
        if not self.activation(np.zeros(1)).any():  # A jump, as in sign, must not magnify them.
            moments[0] = np.where(at_zero, np.minimum(moments[0], 1e20 * old.variance), moments[0])
        return np.stack([at_zero, np.where(at_zero, factor, 1.0)], axis=1)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (tile,) = tiles
        if len(left) > 1 or len(right) > 1:
            (at_zero, factor), (at_zero2, factor2) = (
                tables[1].swapaxes(0, 1) if len(tables) > 1 else (np.zeros((1, 1)), np.ones((1, 1)))
                for tables in (left, right)
            )
            independent = np.broadcast_to(at_zero[:, :, None] + at_zero2[:, None], tile.gap.shape)
            tile.correlation[independent > 0], tile.gap[independent > 0] = 0, 1
            tile.tangent *= factor[:, :, None] * factor2[:, None]
        self.activation.map_correlations(tile, left[0], right[0])
        return tile


@kernel_rules.register
def _(op: layers.Nonlinearity, node: Node) -> list[KernelRule]:
    return [Activate(op.activation)]
