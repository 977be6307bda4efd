"""Where two branches meet."""

from widelimit._activations import Tile
from widelimit._graph import Node
from widelimit._kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._kernels.rule import KernelRule, Tables, kernel_rules
from widelimit._kernels.rules import sums
from widelimit._networks import layers


class AddKernels(KernelRule):
    """The branches are uncorrelated, so the kernel of their sum is the sum of their kernels."""

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        first, second = (each.moments for each in inputs)
        moments = first + second
        return moments, (sums.root_shares(first[0], second[0], moments[0]),)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        first, second = ((tile.correlation, tile.gap, tile.tangent) for tile in tiles)
        sums.add_branch(first, second, *left, *right)
        tiles[0].error = max(tile.error for tile in tiles)
        return tiles[0]


@kernel_rules.register
def _(op: layers.Add, node: Node) -> list[KernelRule]:
    return [AddKernels()]
