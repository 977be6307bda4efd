"""Samples networks on one or two inputs each, where drawing the weights would be all the cost.

Several networks take one matrix of weights, each with its own random signs on the columns. The
laws are symmetric, so each network's law is exact. Networks of one call are then not quite
independent, though those of different calls are.
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from widelimit._finite.sampling import affine
from widelimit._finite.sampling.layerwise import Layerwise
from widelimit._networks import layers
from widelimit._networks.graph import Graph, Node, costs
from widelimit._networks.graph.forward import taps_read
from widelimit._networks.graph.parameters import variates
from widelimit._networks.graph.patterns import split_inputs
from widelimit._support.checks import Array

MOST_SHARING = 64


def _sharing(channels: int, points: int) -> int:
    """A power of two. With few channels there are too few signs to tell many networks apart."""
    return (
        1 << max(min(channels // 2, 2 * MOST_SHARING // points, MOST_SHARING), 1).bit_length() - 1
    )


def _signs(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return 1.0 - 2.0 * generator.integers(2, size=shape, dtype=bool)


def _sums(
    blocks: Iterable[Array],
    shape: tuple[int, int, int],
    sharing: int,
    law: str,
    generator: np.random.Generator,
) -> Array:
    draws, points, units = shape
    matrices = draws // math.gcd(draws, sharing)
    grouped = (each.reshape(matrices, -1, each.shape[-1]) for each in blocks)
    sums = affine.weighted_sums(
        grouped, (matrices, draws // matrices * points, units), generator, law
    )
    return sums.reshape(shape)


def shared_sums(values: Array, units: int, law: str, generator: np.random.Generator) -> Array:
    """`values` (draws, points, terms) times weights of variance 1, as (draws, points, units)."""
    draws, points, terms = values.shape
    signed = values * _signs(generator, (draws, 1, terms))
    return _sums([signed], (draws, points, units), _sharing(terms, points), law, generator)


def _compresses(node: Node, points: int) -> bool:
    return node.op._is_gaussian and costs.worth_compressing(points, node.fan_in, node.channels)


def feature_nanoseconds(graph: Graph[Node], rows: int) -> float:
    """The rough cost of `last_features` for each network."""
    total = costs.ENTRY * rows * math.prod(graph.nodes[0].shape)
    for node in graph.nodes[1:-1]:
        points = rows * node.positions
        if isinstance(node.op, layers.Affine) and not _compresses(node, points):
            variate = costs.OTHER_VARIATE / _sharing(node.input_shape[-1], points)
            total += costs.product(points, node.fan_in, node.channels, variate)
        else:
            total += costs.node_cost(node.op, node, rows)
        total += costs.ENTRY * points * node.fan_in
    return total


def last_features(graph: Graph[Node], inputs: Array, generator: np.random.Generator) -> Array:
    """What the last layer reads, where each network has its own `inputs`: (draws, rows, ...)."""
    sampler = _Sharing(graph, inputs[0])
    features, adjacency = split_inputs(graph, inputs)
    with np.errstate(all="ignore"):  # Each layer checks its own range.
        values = sampler.walk(Graph(graph.nodes[:-1]), features, adjacency, len(inputs), generator)
    affine.require_finite(values, graph.last.where)
    return values


@dataclasses.dataclass(frozen=True)
class _Sharing(Layerwise):
    def _affine(
        self,
        node: Node,
        op: layers.Affine,
        values: Array,
        draws: int,
        generator: np.random.Generator,
    ) -> Array:
        points, channels = len(self.x) * node.positions, values.shape[-1]
        if _compresses(node, points):
            return super()._affine(node, op, values, draws, generator)
        signed = values * _signs(generator, (draws, *[1] * (values.ndim - 2), channels))
        shape, sharing = (draws, points, node.channels), _sharing(channels, points)
        sums = _sums(taps_read(op, signed), shape, sharing, op._laws.weights, generator)
        outputs = affine.scale(sums, node)
        if op.bias_variance:
            biases = variates(generator, op._laws.biases, (draws, 1, node.channels))
            outputs += math.sqrt(op.bias_variance) * biases
        return outputs.reshape(draws, len(self.x), *node.shape)
