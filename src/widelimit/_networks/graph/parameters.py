"""Draws the parameters of finite networks. The first axis of each array counts the networks."""

import math
from typing import Any, NamedTuple

import numpy as np

from widelimit._networks import layers
from widelimit._networks.graph import Node
from widelimit._networks.laws import LAWS
from widelimit._networks.operation import Fixed, Operation
from widelimit._support.checks import Array
from widelimit._support.normals import standard_normal


class AffineParameters(NamedTuple):
    weights: Array  # (draws, places in the window, input channels, channels)
    biases: Array  # (draws, 1, channels)


def variates(generator: np.random.Generator, law: str, shape: tuple[int, ...]) -> Array:
    """Independent variates of variance 1."""
    if law == "gaussian":
        return standard_normal(generator, shape)
    return LAWS[law].quantile(generator.random(shape))


def draw_parameters(op: Operation, node: Node, draws: int, generator: np.random.Generator) -> Any:
    """What `forward` takes for the node, or None."""
    per_channel = draws, 1, node.channels
    if isinstance(op, layers.Affine):
        channels = node.input_shape[-1]
        shape = draws, node.fan_in // channels, channels, node.channels
        weights = variates(generator, op._laws.weights, shape)
        biases = variates(generator, op._laws.biases, per_channel)
        deviation = math.sqrt(op.weight_variance / node.fan_in)
        return AffineParameters(deviation * weights, math.sqrt(op.bias_variance) * biases)
    if isinstance(op, layers.Scale) and op.trainable:
        return AffineParameters(np.full(per_channel, op.factor), np.zeros(per_channel))
    if isinstance(op, layers.Dropout):  # The seed of its masks, whose size depends on the inputs.
        return int(generator.integers(2**63))
    if isinstance(op, Fixed):
        return None
    raise NotImplementedError(f"{node.where} has no rule for its parameters.")
