"""Finite networks: their parameters, and what each operation does when those are given.

The first axis of a parameter counts the networks, or draws. Values have the shape (draws, inputs,
*positions, channels). While all networks share them, as they do x, they have 1 in place of draws.

`forward` is written on the array API. It serves the samplers in NumPy, `to_torch` and `compat`.
"""

import itertools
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
from widelimit._networks.windows import Windowed
from widelimit._support.arrays import (
    Tensor,
    correlate,
    detached,
    is_foreign,
    is_jax,
    like,
    namespace,
)
from widelimit._support.checks import Array
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import checkpoint


class AffineParameters(NamedTuple):
    weights: Tensor  # (draws, places in the window, input channels, channels)
    biases: Tensor  # (draws, 1, channels)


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


def forward(op: Operation, parameters: Any, *inputs: Tensor) -> Tensor:
    """`parameters` are those of `draw_parameters`, or for `Aggregate` the adjacency matrices."""
    values = inputs[0]
    xp, positions = namespace(*inputs), tuple(values.shape[2:-1])
    match op:
        case layers.Affine():
            return _affine(op, parameters, values)
        case layers.Nonlinearity():
            return op.activation(values)
        case WindowPool():
            divisor = np.expand_dims(op._divisor(positions), -1)
            return sum(taps_read(op, values)) / like(divisor, values)
        case GlobalPool():
            return xp.sum(values, axis=tuple(range(2, values.ndim - 1))) / op._divisor(positions)
        case layers.Flatten():
            return values.reshape(*values.shape[:2], -1)
        case layers.Add():
            return values + inputs[1]
        case layers.Multiply():
            return values * inputs[1]
        case layers.Join():
            if (draws := max(map(len, inputs))) > 1:
                inputs = tuple(xp.broadcast_to(each, (draws, *each.shape[1:])) for each in inputs)
            return xp.concat(inputs, axis=-1)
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
            return values * like(kept / (1 - op.rate), values)
        case layers.Aggregate():
            return parameters.mT @ values
        case layers.Positions():
            features = like(op._features(positions).reshape(*positions, -1), values)
            return xp.broadcast_to(features, (1, values.shape[1], *features.shape))
        case layers.Attend():
            return _attend(op, *inputs)
        case layers.LayerNorm():
            return _normalise(op, values)
    raise NotImplementedError(f"{type(op).__name__} has no forward rule.")


def _affine(op: layers.Affine, parameters: AffineParameters, values: Tensor) -> Tensor:
    weights, biases = parameters
    if is_foreign(values) and len(weights) == len(values) == 1:
        # One product or convolution has a backward pass 2 to 3 times as fast as that of the taps.
        if not isinstance(op, Windowed):
            return values @ weights.reshape(weights.shape[-2:]) + biases
        if is_jax(values):  # On a CPU, its own convolution is 40 times slower within a loop.
            patches = namespace(values).concat(list(taps_read(op, values)), axis=-1)
            return patches @ weights.reshape(-1, weights.shape[-1]) + biases
        kernel = weights.reshape(*op.size, *weights.shape[-2:])
        padded = _padded(op, values).squeeze(0)
        return correlate(padded, kernel, op._steps, op.dilation)[None] + biases
    total: Any = 0
    for tap, read in enumerate(taps_read(op, values)):
        total = total + read.reshape(len(read), -1, read.shape[-1]) @ weights[:, tap]
    total = total + biases
    return total.reshape(len(total), *read.shape[1:-1], -1)


def _attend(op: layers.Attend, values: Tensor, keys: Tensor) -> Tensor:
    heads = min(op.heads, values.shape[-1], keys.shape[-1])  # Rescaling may leave few channels.
    by_head = zip(_split(values, heads), _split(keys, heads), strict=True)
    mechanism = MECHANISMS[op.mechanism]
    outputs = [mechanism(k @ k.mT / k.shape[-1]) @ v for v, k in by_head]
    return namespace(values).concat(outputs, axis=-1).reshape(-1, *values.shape[1:])


def _split(values: Tensor, heads: int) -> list[Tensor]:
    """Each head's share of the channels, with one axis of positions."""
    flat = values.reshape(*values.shape[:2], -1, values.shape[-1])
    shares = np.array_split(range(values.shape[-1]), heads)
    return [flat[..., share[0] : share[-1] + 1] for share in shares]


def _normalise(op: layers.LayerNorm, values: Tensor) -> Tensor:
    xp, floor = namespace(values), like(math.sqrt(op.eps), values)
    axes = (-1,) if op.over == "channels" else tuple(range(2, values.ndim))
    centred = values - xp.mean(values, axis=axes, keepdims=True)
    # In units of the largest entry, as squares leave the range of float64 long before values do.
    peak = detached(xp.max(xp.abs(centred), axis=axes, keepdims=True))
    flat = peak == 0  # There the root has no gradient, so it gets a 1 and its result is dropped.
    unit = xp.where(flat, 1.0, peak)
    mean_square = xp.where(flat, 1.0, xp.mean(xp.square(centred / unit), axis=axes, keepdims=True))
    divisor = xp.where(flat, floor, xp.hypot(unit * xp.sqrt(mean_square), floor))
    return centred / xp.where(divisor == 0, 1.0, divisor)


def taps_read(op: Operation, values: Tensor) -> Iterator[Tensor]:
    """For each place in the window of `op`, what it reads at every output position."""
    if not isinstance(op, Windowed):
        yield values
        return
    values = _padded(op, values)
    slices = [op._tap_slices(axis, length) for axis, length in enumerate(values.shape[2:-1])]
    for window in itertools.product(*slices):
        checkpoint()
        yield values[:, :, *window]


def _padded(op: Any, values: Tensor) -> Tensor:
    for axis in range(len(op.size)):
        values = op._padded(axis, values, along=axis + 2)
    return values
