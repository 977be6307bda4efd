"""Samples networks on one or two inputs each, where drawing the weights would be all the cost.

Several networks take one matrix of weights, each with its own random signs on the columns. The
laws are symmetric, so each network's law is exact. Networks of one call are then not quite
independent, though those of different calls are.
"""

import math

import numpy as np

from widelimit._finite.sampling import affine
from widelimit._finite.sampling.layerwise import compresses, draw_affine, walk
from widelimit._networks import layers
from widelimit._networks.graph import Graph, Node, costs
from widelimit._support.checks import Array

MOST_SHARING = 64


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
        if isinstance(node.op, layers.Affine) and not compresses(node, points):
            variate = costs.OTHER_VARIATE / _sharing(node.input_shape[-1], points)
            total += costs.product(points, node.fan_in, node.channels, variate)
        else:
            total += costs.node_cost(node, rows)
        total += costs.ENTRY * points * node.fan_in
    return total


def last_features(graph: Graph[Node], inputs: Array, generator: np.random.Generator) -> Array:
    """What the last layer reads, where each network has its own `inputs`: (draws, rows, ...)."""
    with np.errstate(all="ignore"):  # Each layer checks its own range.
        values = walk(Graph(graph.nodes[:-1]), inputs, len(inputs), generator, _shared_affine)
    affine.require_finite(values, graph.last.where)
    return values


def _shared_affine(node: Node, values: Array, draws: int, generator: np.random.Generator) -> Array:
    points, channels = values.shape[1] * node.positions, values.shape[-1]
    if compresses(node, points):
        return draw_affine(node, values, draws, generator)
    signed = _signed(np.broadcast_to(values, (draws, *values.shape[1:])), generator)
    return draw_affine(node, signed, draws, generator, _sharing(channels, points))
