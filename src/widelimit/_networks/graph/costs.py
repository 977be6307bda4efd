"""The one cost model: rough nanoseconds on one core, which choose methods and size tasks.

The constants were fitted once and are never measured, so that a seed gives the same result on
every machine.
"""

import math
from collections.abc import Iterable

from widelimit._networks import layers
from widelimit._networks.graph.graph import Node
from widelimit._networks.operation import Fixed

VARIATE = 2.0
ENTRY = 2.0  # A homogeneous activation, or another pass over an array.
SMOOTH = 15.0  # What any other activation adds.
CHI_SQUARES = 150.0  # A layer's binomial and χ² variates, where they stand for all its units.
NODE = 3e4  # The interpreter's share of a node, however few the draws.
OTHER_VARIATE = 6.0  # Of a law that is not Gaussian.
_MULTIPLY_ADD = 0.05
_ORTHOGONALISE = 0.15

# The bracket's work on each sampled network. A `head` is the leading directions of the kernel.
BRACKET_NODE = 8e4  # The interpreter's share of a node, in each batch.
BRACKET_DRAW_FACTOR = 1.4  # The bracket draws in larger arrays than `sample`, out of the cache.
_MAP_OVERHEAD = 4000.0
_MAP_ENTRY = 400.0
_PROJECTION = 0.3
_TAIL_OVERHEAD = 8000.0
_ROTATION = 0.1
_SINGULAR_VALUES = 0.5
_TAIL_ENTRY = 150.0
_MIXTURE_WEIGHT = 2.5
CHAIN_CALL = 6e4  # The interpreter's share of a force, which chains that run together split.
_SPEED_OVERHEAD = 3e4
_TARGET_PRODUCT = 0.15


def product(points: int, terms: int, units: int, variate: float = VARIATE) -> float:
    """Drawing a (terms, units) matrix, and applying it to (points, terms)."""
    return units * (terms * (variate + _MULTIPLY_ADD * points) + ENTRY * points)


def compression(points: int, terms: int) -> float:
    """Shortening a factor of (points, terms) to a square one."""
    return _ORTHOGONALISE * terms * points**2 if terms > points else 0.0


def worth_compressing(points: int, terms: int, units: int) -> bool:
    """Whether a factor should be compressed before `units` Gaussian units read it."""
    saving = product(points, terms, units) - product(points, points, units)
    return saving > compression(points, terms)


def gaussian_layer(points: int, terms: int, units: int) -> float:
    compressed = compression(points, terms) + product(points, min(points, terms), units)
    return min(compressed, product(points, terms, units))


def optimal_map(rows: int, terms: int, head: int) -> float:
    """A factor's projection on the head, its optimal map, and that map's inverses along a path."""
    return _MAP_OVERHEAD + _MAP_ENTRY * head**2 + _PROJECTION * rows * terms * head


def tail_coupling(rows: int, terms: int) -> float:
    """Two changes of basis, and two singular value decompositions, of a whole factor."""
    entry = _ROTATION * rows + _SINGULAR_VALUES * terms + _TAIL_ENTRY
    return _TAIL_OVERHEAD + terms * rows * entry


def mixture_term(head: int) -> float:
    """One network's density and velocity at one point."""
    return _MIXTURE_WEIGHT + _MULTIPLY_ADD * head**2


def heat_speeds(rows: int, terms: int, outputs: int, noises: int) -> float:
    """One network's decomposition, and its velocity on the heat path at so many `noises`."""
    decomposition = terms * rows * (_ROTATION * rows + _SINGULAR_VALUES * terms + _TAIL_ENTRY)
    return decomposition + noises * (_SPEED_OVERHEAD + regression(rows, terms, outputs))


def regression(rows: int, terms: int, outputs: int) -> float:
    """What the targets add to a regression on `terms` features, and to its gradient."""
    return _TARGET_PRODUCT * rows * terms * outputs


def forward_pass(nodes: Iterable[Node], rows: int) -> float:
    """Drawing these nodes of one network, on so many inputs."""
    return sum(node_cost(node, rows) for node in nodes if node.inputs)


def node_cost(node: Node, rows: int) -> float:
    op, entries = node.op, rows * math.prod(node.input_shape)
    if isinstance(op, layers.Affine):
        sizes = rows * node.positions, node.fan_in, node.channels
        return gaussian_layer(*sizes) if op._is_gaussian else product(*sizes, OTHER_VARIATE)
    if isinstance(op, layers.Nonlinearity) and op.activation.slopes is None:
        return (ENTRY + SMOOTH) * entries
    if isinstance(op, layers.Attend | layers.Aggregate):
        return entries * (ENTRY + len(node.inputs) * _MULTIPLY_ADD * node.positions)
    if isinstance(op, Fixed):
        return ENTRY * entries
    raise NotImplementedError(f"{node.where} has no cost.")
