"""One weight variance and one bias variance for a whole network, so that they can be tuned."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from widelimit._networks import MLP, Network, layers


def mean_variances(net: Network) -> tuple[float, float]:
    """The weight variance and the bias variance, each averaged over the affine layers."""
    if isinstance(net, MLP):
        return statistics.mean(net.weight_variances), statistics.mean(net.bias_variances)
    affine = list(_affine_layers(net))
    return (
        statistics.mean([layer.weight_variance for layer in affine] or [0.0]),
        statistics.mean([layer.bias_variance for layer in affine] or [0.0]),
    )


def with_variances(net: Network, weight_variance: float, bias_variance: float) -> Network:
    """`net` with these mean variances. Its layers keep their proportions, unless all are 0."""
    weights, biases = map(_rescaler, mean_variances(net), (weight_variance, bias_variance))
    if isinstance(net, MLP):
        return dataclasses.replace(
            net,
            weight_variance=weights(net.weight_variance),
            bias_variance=biases(net.bias_variance),
        )

    def rebuilt(layer: Any) -> Any:
        if isinstance(layer, layers.Affine):
            return dataclasses.replace(
                layer,
                weight_variance=weights(layer.weight_variance),
                bias_variance=biases(layer.bias_variance),
            )
        return type(layer)(*map(rebuilt, parts)) if (parts := _parts(layer)) else layer

    return rebuilt(net)


def _rescaler(old: float, new: float) -> Callable[[Any], Any]:
    def rescaled(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(rescaled, value))
        return new * (value / old) if old else new

    return rescaled


def _parts(layer: layers.Layer) -> tuple[layers.Layer, ...]:
    """What a layer contains, with nested `Sequential`s opened."""
    pending = [*getattr(layer, "layers", ()), *getattr(layer, "branch", ())][::-1]
    parts = []
    while pending:
        if isinstance(part := pending.pop(), layers.Sequential):
            pending.extend(part.layers[::-1])
        else:
            parts.append(part)
    return tuple(parts)


def _affine_layers(layer: layers.Layer) -> Iterator[layers.Affine]:
    if isinstance(layer, layers.Affine):
        yield layer
    for part in _parts(layer):
        yield from _affine_layers(part)
