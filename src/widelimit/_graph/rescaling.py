"""The same network with other variances, or at another width."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

from widelimit._graph.graph import Graph, Node
from widelimit._networks import MLP, Network, layers
from widelimit._networks.base import Shell, fold, outline


def mean_variances(net: Network) -> tuple[float, float]:
    """The weight variance and the bias variance, each averaged over the affine layers."""
    parts = outline(net._as_layers())
    affine = [each for each in parts if isinstance(each, layers.Affine)]
    return (
        statistics.mean([layer.weight_variance for layer in affine] or [0.0]),
        statistics.mean([layer.bias_variance for layer in affine] or [0.0]),
    )


def with_variances(net: Network, weight_variance: float, bias_variance: float) -> Network:
    """`net` with these mean variances. Its layers keep their proportions, unless all are 0."""
    weights, biases = map(_rescaler, mean_variances(net), (weight_variance, bias_variance))

    def rescaled(layer: Any) -> Any:
        return dataclasses.replace(
            layer,
            weight_variance=weights(layer.weight_variance),
            bias_variance=biases(layer.bias_variance),
        )

    return rescaled(net) if isinstance(net, MLP) else _with_affine_layers(net, rescaled)


def hidden_widths(graph: Graph[Node]) -> list[int | None]:
    """For each affine node its width, or None if its units are the network's outputs."""
    outputs = {len(graph.nodes) - 1}
    for index, node in reversed(list(enumerate(graph.nodes))):
        if index in outputs and not isinstance(node.op, layers.Affine):
            outputs.update(node.inputs)
    return [
        None if index in outputs else node.channels
        for index, node in enumerate(graph.nodes)
        if isinstance(node.op, layers.Affine)
    ]


def with_width(net: Network, graph: Graph[Node], width: int) -> Network:
    """`net`, whose graph is given, with `width` in its narrowest hidden layer.

    The others keep their proportions to that one.
    """
    widths = hidden_widths(graph)
    narrowest, remaining = min(filter(None, widths), default=1), iter(widths)

    def rescaled(layer: Any) -> Any:
        old = next(remaining)
        return layer._with_width(round(old * width / narrowest)) if old else layer

    return _with_affine_layers(net._as_layers(), rescaled)


def _rescaler(old: float, new: float) -> Callable[[Any], Any]:
    def rescaled(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(rescaled, value))
        return new * (value / old) if old else new

    return rescaled


def _with_affine_layers(net: layers.Sequential, change: Callable[[Any], Any]) -> Any:
    """Calls `change` on each in the order of the graph's nodes. Nested `Sequential`s are opened."""

    def join(shell: Shell, parts: list[Any]) -> Any:
        if shell.kind not in (layers.Sequential, layers.Residual):
            return shell.filled(parts)
        return shell.filled([each for part in parts for each in getattr(part, "layers", [part])])

    return fold(
        outline(net), lambda each: change(each) if isinstance(each, layers.Affine) else each, join
    )
