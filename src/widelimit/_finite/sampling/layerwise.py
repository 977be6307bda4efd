"""Samples any graph node by node. Weights are drawn in blocks or not at all, and never held.

On one or two inputs each, drawing the weights would be all the cost. Several networks may then
*share* one matrix of weights, each with its own random signs on the columns. The laws are
symmetric, so each network's law is exact. Networks of one call are then not quite independent,
though those of different calls are.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from widelimit._finite.sampling import affine
from widelimit._networks import layers
from widelimit._networks.graph import Graph, Node, costs
from widelimit._networks.graph.forward import draw_parameters, forward, taps_read
from widelimit._networks.graph.patterns import split_inputs
from widelimit._support.checks import Array

MOST_SHARING = 64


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
        return _walk(self.graph, self.x[None], draws, generator)

    def output_factors(self, draws: int, generator: np.random.Generator) -> Array:
        features = _walk(Graph(self.graph.nodes[:-1]), self.x[None], draws, generator)
        return affine.layer_factor(affine.copied_blocks(features), self.graph.last, compressed=True)


def _compresses(node: Node, points: int) -> bool:
    """Whether an affine node is drawn from a factor of its covariance, without any weights."""
    return node.op._is_gaussian and costs.worth_compressing(points, node.fan_in, node.channels)


def _draw_affine(
    node: Node, values: Array, draws: int, generator: np.random.Generator, share: bool
) -> Array:
    rows, sharing = values.shape[1], 1
    points = rows * node.positions
    if share and not _compresses(node, points):
        values = _signed(np.broadcast_to(values, (draws, *values.shape[1:])), generator)
        sharing = _sharing(values.shape[-1], points)
    blocks = (each.reshape(len(each), points, -1) for each in taps_read(node.op, values))
    shape = (draws, points, node.channels)
    if _compresses(node, points):
        copies = (copy for block in blocks for copy in affine.copied_blocks(block))
        factor = affine.layer_factor(copies, node, compressed=True)
        outputs = affine.weighted_sums([factor], shape, generator)
    else:
        outputs = affine.explicit_layer(blocks, node, shape, generator, sharing)
    return outputs.reshape(draws, rows, *node.shape)


def _walk(
    graph: Graph[Node], x: Array, draws: int, generator: np.random.Generator, share: bool = False
) -> Array:
    """The last node's values in new networks. `x` has the shape (draws or 1, rows, ...)."""
    features, adjacency = split_inputs(graph, x)

    def apply(index: int, *values: Array) -> Array:
        node = graph.nodes[index]
        if isinstance(node.op, layers.Affine):
            outputs = _draw_affine(node, values[0], draws, generator, share)
            return affine.with_ties(outputs, values[0], node, kinks_after(graph, index))
        if isinstance(node.op, layers.Aggregate):
            return forward(node.op, adjacency, *values)
        return forward(node.op, draw_parameters(node.op, node, draws, generator), *values)

    return graph.walk(features, apply)


def kinks_after(graph: Graph[Node], index: int) -> Iterator[float]:
    """Those of the activations that read this node."""
    for reader in graph.readers[index]:
        if isinstance(op := graph.nodes[reader].op, layers.Nonlinearity):
            yield from op.activation.kinks


def _sharing(channels: int, points: int) -> int:
    """A power of two. With few channels there are too few signs to tell many networks apart."""
    most = min(channels // 2, 2 * MOST_SHARING // points, MOST_SHARING)
    return 2 ** (max(most, 1).bit_length() - 1)


def _signed(values: Array, generator: np.random.Generator) -> Array:
    """With a random sign for each network and channel."""
    shape = (len(values), *[1] * (values.ndim - 2), values.shape[-1])
    return values * (1.0 - 2.0 * generator.integers(2, size=shape, dtype=bool))


def shared_sums(values: Array, units: int, law: str, generator: np.random.Generator) -> Array:
    """`values` (draws, points, terms) times weights of variance 1, as (draws, points, units)."""
    draws, points, terms = values.shape
    shape, sharing = (draws, points, units), _sharing(terms, points)
    return affine.weighted_sums([_signed(values, generator)], shape, generator, law, sharing)


def feature_nanoseconds(graph: Graph[Node], rows: int) -> float:
    """The rough cost of `last_features` for each network."""
    total = costs.ENTRY * rows * math.prod(graph.nodes[0].shape)
    for node in graph.nodes[1:-1]:
        points = rows * node.positions
        if isinstance(node.op, layers.Affine) and not _compresses(node, points):
            variate = costs.OTHER_VARIATE / _sharing(node.input_shape[-1], points)
            total += costs.product(points, node.fan_in, node.channels, variate)
        else:
            total += costs.node_cost(node, rows)
        total += costs.ENTRY * points * node.fan_in
    return total


def last_features(graph: Graph[Node], inputs: Array, generator: np.random.Generator) -> Array:
    """What the last layer reads, where each network has its own `inputs`: (draws, rows, ...)."""
    with np.errstate(all="ignore"):  # Each layer checks its own range.
        values = _walk(Graph(graph.nodes[:-1]), inputs, len(inputs), generator, share=True)
    affine.require_finite(values, graph.last.where)
    return values
