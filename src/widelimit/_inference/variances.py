"""One weight variance and one bias variance for a whole network, so that they can be tuned."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

from widelimit._networks import MLP, Network, layers
from widelimit._networks.base import Shell, fold, outline


def mean_variances(net: Network) -> tuple[float, float]:
    """The weight variance and the bias variance, each averaged over the affine layers."""
    if isinstance(net, MLP):
        return statistics.mean(net.weight_variances), statistics.mean(net.bias_variances)
    affine = [each for each in outline(net) if isinstance(each, layers.Affine)]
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
        if not isinstance(layer, layers.Affine):
            return layer
        return dataclasses.replace(
            layer,
            weight_variance=weights(layer.weight_variance),
            bias_variance=biases(layer.bias_variance),
        )

    return fold(outline(net), rebuilt, _spliced)


def _rescaler(old: float, new: float) -> Callable[[Any], Any]:
    def rescaled(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(rescaled, value))
        return new * (value / old) if old else new

    return rescaled


def _spliced(shell: Shell, parts: list[Any]) -> Any:
    """The composite, with the `Sequential`s among its parts opened."""
    return shell.filled([each for part in parts for each in getattr(part, "layers", [part])])
