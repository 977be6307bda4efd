"""Samples any graph node by node. Weights are drawn in blocks or not at all, and never held."""

import dataclasses
import math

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
        return self._values(self.graph, draws, generator)

    def output_factors(self, draws: int, generator: np.random.Generator) -> Array:
        features = self._values(Graph(self.graph.nodes[:-1]), draws, generator)
        return affine.layer_factor(affine.copied_blocks(features), self.graph.last, compressed=True)

    def _values(self, graph: Graph[Node], draws: int, generator: np.random.Generator) -> Array:
        features, adjacency = split_inputs(self.graph, self.x)
        return self.walk(graph, features[None], adjacency, draws, generator)

    def walk(
        self,
        graph: Graph[Node],
        features: Array,
        adjacency: Array | None,
        draws: int,
        generator: np.random.Generator,
    ) -> Array:
        def apply(index: int, *values: Array) -> Array:
            node = graph.nodes[index]
            if isinstance(node.op, layers.Affine):
                return self._affine(node, node.op, values[0], draws, generator)
            if isinstance(node.op, layers.Aggregate):
                return forward(node.op, adjacency, *values)
            return forward(node.op, draw_parameters(node.op, node, draws, generator), *values)

        return graph.walk(features, apply)

    def _affine(
        self,
        node: Node,
        op: layers.Affine,
        values: Array,
        draws: int,
        generator: np.random.Generator,
    ) -> Array:
        points = len(self.x) * node.positions
        blocks = (each.reshape(len(each), points, -1) for each in taps_read(op, values))
        shape = (draws, points, node.channels)
        if op._is_gaussian and costs.worth_compressing(points, node.fan_in, node.channels):
            copies = (copy for block in blocks for copy in affine.copied_blocks(block))
            factor = affine.layer_factor(copies, node, compressed=True)
            outputs = affine.weighted_sums([factor], shape, generator)
        else:
            outputs = affine.explicit_layer(blocks, node, shape, generator)
        return outputs.reshape(draws, len(self.x), *node.shape)
