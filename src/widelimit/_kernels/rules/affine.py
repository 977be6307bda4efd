"""Dense and convolutional layers (Lee et al., 2018; Jacot et al., 2018; Novak et al., 2019)."""

import dataclasses

from widelimit._activations import Tile
from widelimit._graph import Node
from widelimit._kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._kernels.rule import KernelRule, Tables, kernel_rules
from widelimit._kernels.rules import sums
from widelimit._kernels.rules.spatial import PatchMean
from widelimit._networks import layers
from widelimit._networks.windows import Windowed


@dataclasses.dataclass(frozen=True)
class Affine(KernelRule):
    """K ← w K + b, and T ← w T + the new K."""

    layer: layers.Affine
    fan_in: int
    reads_inputs: bool  # There are no weights before it.

    @property
    def has_other_law(self) -> bool:
        """Whether its output is not Gaussian in the limit."""
        laws = self.layer._laws
        return laws.biases != "gaussian" or (self.reads_inputs and laws.weights != "gaussian")

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        weight_variance, bias_variance = self.layer.weight_variance, self.layer.bias_variance
        moments = inputs[0].moments * weight_variance
        if weight_variance and not bias_variance:
            state.watch_product(moments[0], inputs[0].variance > 0, self.where)
        weighted = moments[0].copy()
        moments[0] += bias_variance
        moments[1:] += moments[0]
        return moments, (sums.root_shares(weighted, bias_variance, moments[0]),)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (tile,) = tiles
        if self.layer.bias_variance:
            sums.add_bias(tile.correlation, tile.gap, tile.tangent, *left, *right)
        elif tile.tangent.size:
            tile.tangent += tile.correlation
        return tile


@kernel_rules.register
def _(op: layers.Affine, node: Node) -> list[KernelRule]:
    patches = [PatchMean.of(node)] if isinstance(op, Windowed) else []
    return [*patches, Affine(op, node.fan_in, not node.input_is_random)]
