"""The same network with other variances or laws, or at another width."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from widelimit._networks import MLP, Network, layers
from widelimit._networks.base import Shell, fold, outline
from widelimit._networks.graph.graph import Graph, Node
from widelimit._networks.graph.lowering import lower
from widelimit._networks.graph.patterns import affine_nodes, has_default_biases, input_shape
from widelimit._networks.variances import factors_of, with_factors
from widelimit._support.errors import InputError, NotCoveredError


def mean_variances(net: Network) -> tuple[float, float]:
    """The weight variance and the bias variance, each averaged over the affine layers."""
    if isinstance(net, MLP):  # Tuning asks often, and building the layers would take longer.
        return statistics.mean(net.weight_variances), statistics.mean(net.bias_variances)
    parts = outline(net._as_layers())
    affine = [each for each in parts if isinstance(each, layers.Affine)]
    return (
        statistics.mean([layer.weight_variance for layer in affine] or [0.0]),
        statistics.mean([layer.bias_variance for layer in affine] or [0.0]),
    )


def with_variances(net: Network, weight_variance: float, bias_variance: float) -> Network:
    """`net` with these mean variances. Its layers keep their proportions, unless all are 0."""
    old_weights, old_biases = mean_variances(net)

    def rescaled(layer: Any) -> Any:
        return dataclasses.replace(
            layer,
            weight_variance=_rescaled(layer.weight_variance, old_weights, weight_variance),
            bias_variance=_rescaled(layer.bias_variance, old_biases, bias_variance),
        )

    return _with_affine_layers(net, rescaled)


def _rescaled(value: Any, old_mean: float, new_mean: float) -> Any:
    if isinstance(value, tuple):
        return tuple(_rescaled(each, old_mean, new_mean) for each in value)
    return new_mean * (value / old_mean) if old_mean else new_mean


def with_gaussian_laws(net: Network) -> Network:
    gaussian = functools.partial(dataclasses.replace, weights="gaussian", biases=None)
    return _with_affine_layers(net, gaussian)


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
    if (fitting := next_fitting_width(net, graph, width)) != width:
        raise NotCoveredError(
            f"At width {width:,}, rounding would leave branches of this network with unequal "
            f"numbers of channels. Use multiples of {_whole_step(graph):,}, such as {fitting:,}."
        )
    return _rounded(net, graph, width)


def with_common_width(net: Network, graph: Graph[Node], width: int) -> Network:
    """For a plain stack, whose hidden layers all get `width`."""
    return _with_widths(net, [width if old else None for old in hidden_widths(graph)])


def next_fitting_width(net: Network, graph: Graph[Node], width: int) -> int:
    """`width`, or if branches then no longer fit, the next at which no layer needs rounding."""
    for node in graph.nodes:
        if isinstance(node.op, layers.Join) and len({_widens(graph, i) for i in node.inputs}) > 1:
            raise NotCoveredError(
                f"{node.where} joins the raw inputs, whose number is fixed, to a hidden layer. "
                "At another width the network would have another limit. Pass the inputs through "
                "a Dense or Conv layer, or compare networks of your own making."
            )
    if width % (step := _whole_step(graph)) == 0:
        return width
    try:
        lower(_rounded(net, graph, width), input_shape(graph), keep_positions=True)
    except InputError:
        return width + -width % step
    return width


def _widens(graph: Graph[Node], index: int) -> bool:
    node = graph.nodes[index]
    if isinstance(node.op, layers.Positions):
        return False
    return node.input_is_random or isinstance(node.op, layers.Affine)


def _whole_step(graph: Graph[Node]) -> int:
    widths = [*filter(None, hidden_widths(graph))] or [1]
    return min(widths) // math.gcd(*widths)


def _rounded(net: Network, graph: Graph[Node], width: int) -> Network:
    widths = hidden_widths(graph)
    scale = Fraction(width, min(filter(None, widths), default=1))
    return _with_widths(net, [round(old * scale) if old else None for old in widths])


def width_groups(graph: Graph[Node]) -> list[list[int]]:
    """The hidden affine nodes, with those together whose widths a sum or a product ties."""
    affine = [index for index, node in enumerate(graph.nodes) if isinstance(node.op, layers.Affine)]
    groups = {index: {index} for index in affine}
    origins: list[set[int]] = []  # For each node, the affine nodes whose channels it has.
    for index, node in enumerate(graph.nodes):
        inputs = node.inputs[: 1 if isinstance(node.op, layers.Attend) else None]
        origins.append({index} if index in groups else set().union(*(origins[i] for i in inputs)))
        if isinstance(node.op, layers.Add | layers.Multiply):
            tied = set().union(*(groups[each] for each in origins[-1]))
            groups.update(dict.fromkeys(tied, tied))
    hidden = {index for index, width in zip(affine, hidden_widths(graph), strict=True) if width}
    return [
        sorted(group) for index, group in groups.items() if index == min(group) and group <= hidden
    ]


def with_doubled(net: Network, graph: Graph[Node], doubled: list[int]) -> Network:
    """`net`, whose graph is given, with twice the width at these affine nodes."""
    affine = (index for index, node in enumerate(graph.nodes) if isinstance(node.op, layers.Affine))
    widths = [graph.nodes[index].channels * (2 if index in doubled else 1) for index in affine]
    return _with_widths(net, widths)


def with_biases_following(resized: Network, graph: Graph[Node]) -> Network:
    """`resized` is the network of `graph` at other widths. Default biases follow their fan-in.

    The last layer's bias is not Gaussian at any width, so a width that kept its variance would
    leave a distance that the wider module does not have.
    """
    if not has_default_biases(graph):
        return resized
    old, new = affine_nodes(graph), affine_nodes(lower(resized, input_shape(graph)))
    variances = (a.op.bias_variance * a.fan_in / b.fan_in for a, b in zip(old, new, strict=True))
    factors = (factors_of(node.op.bias_variance) for node in old)
    return with_layer_variances(resized, "bias_variance", map(with_factors, variances, factors))


def with_layer_variances(net: Network, name: str, variances: Iterable[float]) -> Network:
    """`name` is "weight_variance" or "bias_variance". There is one for each affine node."""
    remaining = iter(variances)

    def changed(layer: Any) -> Any:
        value = tuple(remaining) if isinstance(layer, MLP) else next(remaining)
        return dataclasses.replace(layer, **{name: value})

    return _with_affine_layers(net, changed)


def _with_widths(net: Network, widths: Sequence[Any]) -> Network:
    """`widths` has an entry for each affine layer. Those of the outputs stay, and may be None."""
    if isinstance(net, MLP):
        return dataclasses.replace(net, hidden=tuple(widths[:-1]))
    remaining = iter(widths)
    return _with_affine_layers(
        net, lambda layer: layer._with_width(width) if (width := next(remaining)) else layer
    )


def _with_affine_layers(net: Network, change: Callable[[Any], Any]) -> Any:
    """Calls `change` on each in the order of the graph's nodes. Nested `Sequential`s are opened.

    An `MLP` names its variances and laws as a layer does, so it is changed as a whole.
    """
    if isinstance(net, MLP):
        return change(net)

    def join(shell: Shell, parts: list[Any]) -> Any:
        if shell.kind not in (layers.Sequential, layers.Residual):
            return shell.filled(parts)
        if shell.kind is layers.Sequential and isinstance(parts[0], layers.Sequential):
            shell = shell._replace(input_size=shell.input_size or parts[0]._input_size)
        return shell.filled([each for part in parts for each in getattr(part, "layers", [part])])

    return fold(
        outline(net), lambda each: change(each) if isinstance(each, layers.Affine) else each, join
    )
