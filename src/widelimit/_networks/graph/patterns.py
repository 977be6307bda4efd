"""What kind of network a graph is. Every theory asks here, and none asks which class built it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from widelimit._networks import MLP, layers
from widelimit._networks.affine import trains
from widelimit._networks.graph.graph import Graph, Node
from widelimit._networks.mlp import MAX_DEPTH
from widelimit._networks.variances import factors_of
from widelimit._support.arrays import is_known
from widelimit._support.checks import Array

_MEASURED = 2.5  # The factor by which a variance that `from_torch` took from few values may be off.
_recognise_stacks = True


@contextlib.contextmanager
def stacks_unrecognised() -> Iterator[None]:
    """For tests and benchmarks, which check the sampled path where the exact answer is known."""
    global _recognise_stacks
    _recognise_stacks = False
    try:
        yield
    finally:
        _recognise_stacks = True


def affine_nodes(graph: Graph[Node]) -> list[Any]:
    return [node for node in graph.nodes if isinstance(node.op, layers.Affine)]


def is_gaussian(graph: Graph[Node]) -> bool:
    """Whether every weight and bias is Gaussian."""
    return all(node.op._is_gaussian for node in affine_nodes(graph))


def has_default_biases(graph: Graph[Node]) -> bool:
    """Whether they are PyTorch's: uniform, with variance 1 / (3 fan_in).

    One variance for all layers is the user's own choice, even if it happens to fit, unless the
    weights have PyTorch's variance too.
    """
    nodes = [node for node in affine_nodes(graph) if node.op.bias_variance]
    vary = len({node.op.bias_variance for node in affine_nodes(graph)}) > 1
    return (
        any(node.input_is_random for node in nodes)
        and (vary or all(math.isclose(node.op.weight_variance, 1 / 3) for node in nodes))
        and all(
            node.op._laws.biases == "uniform"
            and 1 / _MEASURED < 3 * node.fan_in * node.op.bias_variance < _MEASURED
            for node in nodes
        )
    )


def has_noise_per_row(graph: Graph[Node]) -> bool:
    return any(node.op._noise_per_row for node in graph.nodes)


def split_inputs(graph: Graph[Node], x: Array) -> tuple[Array, Array | None]:
    """The features in `x`, and the adjacency matrices that follow them if the inputs are graphs."""
    if not any(isinstance(node.op, layers.Aggregate) for node in graph.nodes):
        return x, None
    return x[..., : -x.shape[-2]], x[..., -x.shape[-2] :]


def input_shape(graph: Graph[Node]) -> tuple[int, ...]:
    """That of one row of x, with its adjacency matrix if it has one."""
    *positions, channels = graph.nodes[0].shape
    has_edges = any(isinstance(node.op, layers.Aggregate) for node in graph.nodes)
    return (*positions, channels + positions[0]) if has_edges else (*positions, channels)


def without_leading_flatten(graph: Graph[Node]) -> Graph[Node]:
    """The graph for inputs that are flattened beforehand, if it begins by flattening them."""
    while isinstance(graph.nodes[1].op, layers.Flatten) and graph.readers[0] == [1]:
        start, flatten, *rest = graph.nodes
        rest = [node._replace(inputs=tuple(each - 1 for each in node.inputs)) for node in rest]
        graph = Graph((start._replace(shape=flatten.shape), *rest))
    return graph


def with_early_pooling(graph: Graph[Node]) -> Graph[Node]:
    """The same function, with each mean over positions taken before the sums and dense layers.

    Those then act on one position in place of all.
    """
    means = {i for i, node in enumerate(graph.nodes) if isinstance(node.op, layers.GlobalAvgPool)}
    pools = {index: graph.nodes[index] for index in means}  # The mean that each comes to follow.
    for index, node in reversed(list(enumerate(graph.nodes))):
        readers, commutes = graph.readers[index], layers.Dense | layers.Add | layers.Identity
        if isinstance(node.op, commutes) and readers and all(each in pools for each in readers):
            pools[index] = pools[readers[0]]
    nodes: list[Node] = []
    places: list[int] = []
    for index, node in enumerate(graph.nodes):
        inputs = [places[each] for each in node.inputs]
        if index in pools:
            for side, source in enumerate(inputs):
                if len(shape := nodes[source].shape) > 1:
                    mean = pools[index]._replace(inputs=(source,), input_shape=shape)
                    nodes.append(mean._replace(shape=shape[-1:]))
                    inputs[side] = len(nodes) - 1
            op = layers.Identity() if index in means else node.op
            node = node._replace(op=op, input_shape=node.input_shape[-1:], shape=node.shape[-1:])
        places.append(len(nodes))
        nodes.append(node._replace(inputs=tuple(inputs)))
    return Graph(tuple(nodes))


def needs_all_pairs(graph: Graph[Node]) -> list[bool]:
    """For each node, whether it or a later one needs covariances between different positions."""
    all_pairs = [node.op._mixes_positions for node in graph.nodes]
    all_pairs[-1] |= len(graph.last.shape) > 1
    for index in reversed(range(len(all_pairs))):
        all_pairs[index] |= any(all_pairs[reader] for reader in graph.readers[index])
    return all_pairs


def activation_after_gain(graph: Graph[Node], index: int) -> int | None:
    """If the node has trained gains, and a positively homogeneous activation alone reads it."""
    if _trains_gains(graph.nodes[index].op) and len(readers := graph.readers[index]) == 1:
        f = getattr(graph.nodes[readers[0]].op, "activation", None)
        return readers[0] if f and f.slopes is not None else None
    return None


def gain_is_approximate(graph: Graph[Node], index: int) -> bool:
    """Whether its trained gains reach any other activation before weights have mixed them."""
    if not _trains_gains(graph.nodes[index].op) or activation_after_gain(graph, index):
        return False
    pending, seen = [index], {index}
    while pending:
        for reader in set(graph.readers[pending.pop()]) - seen:
            seen.add(reader)
            if isinstance(op := graph.nodes[reader].op, layers.Nonlinearity):
                return True
            if not isinstance(op, layers.Affine):
                pending.append(reader)
    return False


def _trains_gains(op: Any) -> bool:
    is_trained = isinstance(op, layers.Scale) and trains(op.trainable)[0]
    return is_trained and not is_known(op.factor**2 == 0)


def as_mlp(graph: Graph[Node]) -> MLP | None:
    """The MLP that `graph` is on flattened inputs: dense layers, with one activation between.

    An MLP has one parameterization. Where the layers differ in theirs, it has another NTK.
    """
    if not _recognise_stacks or any(len(node.inputs) > 1 for node in graph.nodes):
        return None
    nodes = [
        node
        for node in graph.nodes[1:]
        if not isinstance(node.op, layers.Flatten | layers.Identity)
    ]
    dense: list[Any] = [node.op for node in nodes[::2] if len(node.shape) == 1]
    activations = {getattr(node.op, "activation", None) for node in nodes[1::2]}
    alternate = len(nodes) == 2 * len(dense) - 1 and None not in activations
    if not alternate or not all(isinstance(each, layers.Dense) for each in dense):
        return None
    weights = {each.weights for each in dense}
    biases = {each._laws[1] for each in dense if each.bias_variance} or weights
    if max(map(len, (activations, weights, biases))) > 1 or len(dense) > MAX_DEPTH + 1:
        return None

    def shared(values: list[Any]) -> Any:
        return values[0] if len({(each, factors_of(each)) for each in values}) == 1 else values

    return MLP(
        [each.width for each in dense[:-1]],
        outputs=dense[-1].width,
        activation=next(iter(activations), None) or "relu",
        weight_variance=shared([each.weight_variance for each in dense]),
        bias_variance=shared([each.bias_variance for each in dense]),
        weights=min(weights),
        biases=None if biases == weights else min(biases),
        parameterization=dense[0].parameterization,
        trainable=shared([each.trainable for each in dense]),
    )
