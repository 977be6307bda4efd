"""Samples any graph node by node. Weights are drawn in blocks or not at all, and never held."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from widelimit._finite.sampling import affine
from widelimit._networks import layers
from widelimit._networks.graph import Graph, Node, costs
from widelimit._networks.graph.forward import forward, taps_read
from widelimit._networks.graph.parameters import draw_parameters
from widelimit._networks.graph.patterns import split_inputs
from widelimit._support.checks import Array


@dataclasses.dataclass(frozen=True)
class Layerwise:
    graph: Graph[Node]
    x: Array

    def prepared(self, draws: int) -> "Layerwise":
        return self

    @property
    def nanoseconds(self) -> float:
        """The rough cost of one draw."""
        return costs.forward_pass(self.graph.nodes, len(self.x))

    @property
    def entries(self) -> int:
        """The size of the largest array that one draw holds."""
        sizes = [math.prod(node.shape) for node in self.graph.nodes]
        sizes += [n.positions**2 for n in self.graph.nodes if isinstance(n.op, layers.Attend)]
        return len(self.x) * max(sizes)

    def outputs(self, draws: int, generator: np.random.Generator) -> Array:
        return walk(self.graph, self.x[None], draws, generator)

    def output_factors(self, draws: int, generator: np.random.Generator) -> Array:
        features = walk(Graph(self.graph.nodes[:-1]), self.x[None], draws, generator)
        return affine.layer_factor(affine.copied_blocks(features), self.graph.last, compressed=True)


def compresses(node: Node, points: int) -> bool:
    """Whether an affine node is drawn from a factor of its covariance, without any weights."""
    return node.op._is_gaussian and costs.worth_compressing(points, node.fan_in, node.channels)


def draw_affine(
    node: Node, values: Array, draws: int, generator: np.random.Generator, sharing: int = 1
) -> Array:
    rows = values.shape[1]
    points = rows * node.positions
    blocks = (each.reshape(len(each), points, -1) for each in taps_read(node.op, values))
    shape = (draws, points, node.channels)
    if compresses(node, points):
        copies = (copy for block in blocks for copy in affine.copied_blocks(block))
        factor = affine.layer_factor(copies, node, compressed=True)
        outputs = affine.weighted_sums([factor], shape, generator)
    else:
        outputs = affine.explicit_layer(blocks, node, shape, generator, sharing)
    return outputs.reshape(draws, rows, *node.shape)


def walk(
    graph: Graph[Node],
    x: Array,
    draws: int,
    generator: np.random.Generator,
    affine_rule: Callable[[Node, Array, int, np.random.Generator], Array] = draw_affine,
) -> Array:
    """The last node's values in new networks. `x` has the shape (draws or 1, rows, ...)."""
    features, adjacency = split_inputs(graph, x)

    def apply(index: int, *values: Array) -> Array:
        node = graph.nodes[index]
        if isinstance(node.op, layers.Affine):
            return affine_rule(node, values[0], draws, generator)
        if isinstance(node.op, layers.Aggregate):
            return forward(node.op, adjacency, *values)
        return forward(node.op, draw_parameters(node.op, node, draws, generator), *values)

    return graph.walk(features, apply)
