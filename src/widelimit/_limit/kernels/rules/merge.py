"""Where two branches meet."""

import dataclasses

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables, kernel_rules
from widelimit._limit.kernels.rules import sums
from widelimit._networks import layers
from widelimit._networks.activations import Tile
from widelimit._networks.graph import Node
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled


@dataclasses.dataclass(frozen=True)
class AddKernels(KernelRule):
    """A weighted sum of the two kernels."""

    weights: tuple[float, float] = (1.0, 1.0)

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        first, second = (w * each.moments for w, each in zip(self.weights, inputs, strict=True))
        moments = first + second
        return moments, (sums.root_shares(first[0], second[0], moments[0]),)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        sums.add_branch(tiles[0].arrays, tiles[1].arrays, *left, *right)
        return tiles[0]


@compiled
def _multiply(first: tuple[Array, Array, Array], second: tuple[Array, Array, Array]) -> None:
    """Multiplies the tile `first` by the tile `second`; each is (correlation, gap, tangent)."""
    for batch in range(first[0].shape[0]):
        for i in range(first[0].shape[1]):
            rho, g = first[0][batch, i], first[1][batch, i]
            rho2, g2 = second[0][batch, i], second[1][batch, i]
            if len(first[2]):
                tangents, tangents2 = first[2][batch, i], second[2][batch, i]
                for j in range(len(g)):
                    tangents[j] = tangents[j] * rho2[j] + rho[j] * tangents2[j]
            for j in range(len(g)):
                rho[j] *= rho2[j]
                g[j] += g2[j] * (1 - g[j])  # 1 − |ρ₁ρ₂|, without cancellation.


class MultiplyKernels(KernelRule):
    """K ← K₁ K₂ for independent branches, and by the product rule T ← T₁ K₂ + K₁ T₂."""

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        first, second = inputs
        moments = first.moments * second.variance
        state.watch_product(moments[0], np.minimum(first.variance, second.variance) > 0, self.where)
        moments[1:] += first.variance * second.moments[1:]
        return moments, ()

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        _multiply(tiles[0].arrays, tiles[1].arrays)
        return tiles[0]


@kernel_rules.register
def _(op: layers.Add, node: Node) -> list[KernelRule]:
    return [AddKernels()]


@kernel_rules.register
def _(op: layers.Join, node: Node) -> list[KernelRule]:
    first, total = node.input_shape[-1], node.channels
    return [AddKernels((first / total, (total - first) / total))]


@kernel_rules.register
def _(op: layers.Multiply, node: Node) -> list[KernelRule]:
    return [MultiplyKernels()]


@kernel_rules.register
def _(op: layers.Identity, node: Node) -> list[KernelRule]:
    return []
