"""The kernels after each affine layer, from the engine that gives those of the output.

Each chosen layer is copied into a branch that nothing reads, so no rewrite of the steps can hide
it. One last step gathers the ends of these branches into the layers of one tile.
"""

import dataclasses
import math

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Errors, Wide
from widelimit._limit.kernels.driver import fill_kernel
from widelimit._limit.kernels.program import TILE_ENTRIES, Step, ancestors, build_program
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._limit.kernels.tiling import Tiling
from widelimit._networks import Network, layers
from widelimit._networks.activations import Tile
from widelimit._networks.graph import Graph, Node, is_gaussian, lower
from widelimit._networks.graph.patterns import split_inputs
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner

_TILE_COPIES = 6  # A tile's three arrays, before and after they are gathered.


@dataclasses.dataclass(frozen=True)
class Gather(KernelRule):
    """Stacks the kernels of vectors along the axis that otherwise holds positions."""

    names: tuple[str, ...]

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        for name, diagonal in zip(self.names, inputs, strict=True):
            state.watch_range(diagonal.moments, name)
            state.require_range("overflows", "underflows")
        return np.concatenate([each.moments for each in inputs], axis=1), ()

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        arrays = zip(*(each.arrays for each in tiles), strict=True)
        correlation, gap, tangent = map(np.concatenate, arrays)
        return Tile(correlation, gap, tangent)


def layer_matrices(
    net: Network,
    x: Array,
    x2: Array | None,
    kinds: tuple[str, ...],
    runner: Runner,
    keep_positions: bool = False,
) -> list[tuple[str, list[Array]]]:
    """Each affine layer's name, and a matrix for each of `kinds`, from inputs that are checked."""
    graph = lower(net, x.shape[1:], keep_positions=True)
    affine = [place for place, node in enumerate(graph.nodes) if isinstance(node.op, layers.Affine)]
    pairs = len(x), len(x if x2 is None else x2)
    positions = [graph.nodes[place].shape[:-1] if keep_positions else () for place in affine]
    shapes = [(*pairs, *each, *each) for each in positions]
    tiles = min(math.prod(pairs), TILE_ENTRIES * runner.threads) * len(affine)
    require_memory(
        8 * (len(kinds) * sum(map(math.prod, shapes)) + _TILE_COPIES * tiles),
        f"The kernels of {len(affine):,} layers on {pairs[0]:,} × {pairs[1]:,} inputs",
        "Use fewer rows.",
    )
    outs = {
        place: [np.empty(shape) for _ in kinds] for place, shape in zip(affine, shapes, strict=True)
    }
    # Only a network's end keeps its positions, and a branch would split the runs of layers that
    # the rules for other laws need whole. In both cases each layer is made the end in turn.
    together = is_gaussian(graph) and not keep_positions
    errors = Errors()
    for chosen in [affine] if together and affine else [[place] for place in affine]:
        branched = _branched(graph, chosen, keep_positions)
        program = build_program(branched, tangent="ntk" in kinds)
        if len(chosen) > 1:
            names = tuple(graph.nodes[place].where for place in chosen)
            ends = tuple(step for step, readers in enumerate(program.steps.readers) if not readers)
            last = Step(Gather(names, where=names[-1]), ends)
            program = dataclasses.replace(program, steps=Graph((*program.steps.nodes, last)))
        other = None if x2 is None else _inputs_of(branched, graph, x2)
        tiling = Tiling(program, _inputs_of(branched, graph, x), other, runner)
        fill_kernel(tiling, [out for place in chosen for out in outs[place]], kinds, errors)
    errors.warn()
    return [(graph.nodes[place].where, outs[place]) for place in affine]


def _branched(graph: Graph[Node], chosen: list[int], keep_positions: bool) -> Graph[Node]:
    """A branch for each `chosen` node, with only those other nodes that the branches need."""
    ends = set(chosen)
    needed = ancestors(graph.nodes, ends)
    nodes: list[Node] = []
    places: dict[int, int] = {}
    for place in sorted(ends | needed):
        node = graph.nodes[place]
        node = node._replace(inputs=tuple(places[each] for each in node.inputs))
        if place in ends:
            nodes.append(node)
            if len(node.shape) > 1 and not keep_positions:
                shapes = node.shape, (math.prod(node.shape),)
                nodes.append(
                    Node(layers.Flatten(), (len(nodes) - 1,), *shapes, True, False, node.where)
                )
        if place in needed:
            places[place] = len(nodes)
            nodes.append(node)
    return Graph(tuple(nodes))


def _inputs_of(part: Graph[Node], whole: Graph[Node], x: Array) -> Array:
    """Inputs that are graphs lose their edges, for a `part` that ends before any are used."""
    uses_edges = split_inputs(part, x)[1] is not None
    return x if uses_edges else split_inputs(whole, x)[0]
