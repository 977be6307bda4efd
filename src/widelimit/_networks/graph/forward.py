"""Finite networks: their parameters, and what each operation does when those are given.

The first axis of a parameter counts the networks, or draws. Values have the shape (draws, inputs,
*positions, channels). While all networks share them, as they do x, they have 1 in place of draws.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from widelimit._networks import layers
from widelimit._networks.attention import MECHANISMS
from widelimit._networks.graph import Node
from widelimit._networks.laws import LAWS
from widelimit._networks.operation import Fixed, Operation
from widelimit._networks.pooling import GlobalPool, WindowPool
from widelimit._networks.windows import Taps, Windowed
from widelimit._support.checks import Array
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import checkpoint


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


def forward(op: Operation, parameters: Any, *inputs: Array) -> Array:
    """`parameters` are those of `draw_parameters`, or for `Aggregate` the adjacency matrices."""
    values = inputs[0]
    positions = values.shape[2:-1]
    match op:
        case layers.Affine():
            return _affine(op, parameters, values)
        case layers.Nonlinearity():
            return op.activation(values)
        case WindowPool():
            divisor = np.expand_dims(op._divisor(positions), -1)
            return sum(taps_read(op, values), np.zeros(())) / divisor
        case GlobalPool():
            return values.sum(axis=tuple(range(2, values.ndim - 1))) / op._divisor(positions)
        case layers.Flatten():
            return values.reshape(*values.shape[:2], -1)
        case layers.Add():
            return values + inputs[1]
        case layers.Multiply():
            return values * inputs[1]
        case layers.Join():
            draws = max(map(len, inputs))
            both = [np.broadcast_to(each, (draws, *each.shape[1:])) for each in inputs]
            return np.concatenate(both, axis=-1)
        case layers.Identity():
            return values
        case layers.Scale() if parameters is None:
            return op.factor * values
        case layers.Scale():
            ones = [1] * (values.ndim - 2)
            gain, shift = (each.reshape(len(each), *ones, -1) for each in parameters)
            return gain * values + shift
        case layers.Dropout():
            kept = np.random.default_rng(parameters).random(values.shape) >= op.rate
            return values * (kept / (1 - op.rate))
        case layers.Aggregate():
            return parameters.mT @ values
        case layers.Positions():
            features = op._features(positions).reshape(*positions, -1)
            return np.broadcast_to(features, (1, values.shape[1], *features.shape))
        case layers.Attend():
            return _attend(op, *inputs)
        case layers.LayerNorm():
            return _normalise(op, values)
    raise NotImplementedError(f"{type(op).__name__} has no forward rule.")


def _affine(op: layers.Affine, parameters: AffineParameters, values: Array) -> Array:
    total: Any = 0
    for tap, read in enumerate(taps_read(op, values)):
        total = total + read.reshape(len(read), -1, read.shape[-1]) @ parameters.weights[:, tap]
    total = total + parameters.biases
    return total.reshape(len(total), *read.shape[1:-1], -1)


def _attend(op: layers.Attend, values: Array, keys: Array) -> Array:
    heads = min(op.heads, values.shape[-1], keys.shape[-1])  # Rescaling may leave few channels.
    by_head = (
        np.array_split(each.reshape(*each.shape[:2], -1, each.shape[-1]), heads, axis=-1)
        for each in (values, keys)
    )
    mechanism = MECHANISMS[op.mechanism]
    outputs = [mechanism(k @ k.mT / k.shape[-1]) @ v for v, k in zip(*by_head, strict=True)]
    return np.concatenate(outputs, axis=-1).reshape(-1, *values.shape[1:])


def _normalise(op: layers.LayerNorm, values: Array) -> Array:
    axes = (-1,) if op.over == "channels" else tuple(range(2, values.ndim))
    centred = values - values.mean(axis=axes, keepdims=True)
    # In units of the largest entry, as squares leave the range of float64 long before values do.
    peak = np.abs(centred).max(axis=axes, keepdims=True)
    peak[peak == 0] = 1
    deviation = peak * np.sqrt(np.square(centred / peak).mean(axis=axes, keepdims=True))
    divisor = np.hypot(deviation, math.sqrt(op.eps))
    return centred / np.where(divisor == 0, 1, divisor)


def taps_read(op: Operation, values: Array) -> Iterator[Array]:
    """For each place in the window of `op`, what it reads at every output position."""
    if not isinstance(op, Windowed):
        return iter([values])
    # A padded tap has the index -1, where it now finds a zero.
    padded = np.pad(values, [(0, 0), (0, 0), *[(0, 1)] * (values.ndim - 3), (0, 0)])
    return _gathered(padded, op._taps(values.shape[2:-1]), axis=2)


def _gathered(values: Array, taps: tuple[Taps, ...], axis: int) -> Iterator[Array]:
    if not taps:
        checkpoint()
        yield values
        return
    for positions in taps[0].T:
        yield from _gathered(values.take(positions, axis=axis), taps[1:], axis + 1)
