"""PyTorch's default biases, which shrink as the layer before them widens.

They are uniform with variance 1 / (3 fan_in). The last layer's bias is not Gaussian at any width,
so a width that kept its variance would leave a distance that the wider module does not have.
"""

import dataclasses
from typing import Any

from widelimit._networks import MLP, Network
from widelimit._networks.graph.graph import Graph, Node
from widelimit._networks.graph.lowering import lower
from widelimit._networks.graph.patterns import affine_nodes, input_shape
from widelimit._networks.graph.rescaling import with_affine_layers

_MEASURED = 2.5  # The factor by which a variance that `from_torch` took from few values may be off.


def has_default_biases(graph: Graph[Node]) -> bool:
    """One variance for all layers is the user's own choice, even if it happens to fit."""
    nodes = [node for node in affine_nodes(graph) if node.op.bias_variance]
    return (
        any(node.input_is_random for node in nodes)
        and len({node.op.bias_variance for node in affine_nodes(graph)}) > 1
        and all(
            node.op._laws.biases == "uniform"
            and 1 / _MEASURED < 3 * node.fan_in * node.op.bias_variance < _MEASURED
            for node in nodes
        )
    )


def with_biases_following(resized: Network, graph: Graph[Node]) -> Network:
    """`resized` is the network of `graph` at other widths. Default biases follow their fan-in."""
    if not has_default_biases(graph):
        return resized
    old, new = affine_nodes(graph), affine_nodes(lower(resized, input_shape(graph)))
    variances = [a.op.bias_variance * a.fan_in / b.fan_in for a, b in zip(old, new, strict=True)]
    if isinstance(resized, MLP):
        return dataclasses.replace(resized, bias_variance=tuple(variances))
    remaining = iter(variances)

    def followed(layer: Any) -> Any:
        return dataclasses.replace(layer, bias_variance=next(remaining))

    return with_affine_layers(resized, followed)
