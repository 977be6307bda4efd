"""The forward pass of finite networks whose parameters are given.

Values have the shape (draws, inputs, *positions, channels). While all networks share them, as they
do x, they have 1 in place of draws.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from widelimit._networks import layers
from widelimit._networks.attention import MECHANISMS
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import split_inputs
from widelimit._networks.operation import Operation
from widelimit._networks.pooling import GlobalPool, WindowPool
from widelimit._networks.windows import Taps, Windowed
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint


def run(graph: Graph[Node], parameters: Sequence[Any], x: Array) -> Array:
    """The outputs at `x`, given what `draw_parameters` returns for each node."""

    def apply(index: int, *values: Array) -> Array:
        op = graph.nodes[index].op
        given = adjacency if isinstance(op, layers.Aggregate) else parameters[index]
        return forward(op, given, *values)

    features, adjacency = split_inputs(graph, x)
    return graph.walk(features[None], apply)


@functools.singledispatch
def forward(op: Operation, parameters: Any, *values: Array) -> Array:
    raise NotImplementedError(f"{type(op).__name__} has no forward rule.")


@forward.register
def _(op: layers.Affine, parameters: Any, values: Array) -> Array:
    total: Any = 0
    for tap, read in enumerate(taps_read(op, values)):
        total = total + read.reshape(len(read), -1, read.shape[-1]) @ parameters.weights[:, tap]
    total = total + parameters.biases
    return total.reshape(len(total), *read.shape[1:-1], -1)


@forward.register
def _(op: layers.Nonlinearity, parameters: None, values: Array) -> Array:
    return op.activation(values)


@forward.register
def _(op: WindowPool, parameters: None, values: Array) -> Array:
    divisor = np.expand_dims(op._divisor(values.shape[2:-1]), -1)
    return sum(taps_read(op, values), np.zeros(())) / divisor


@forward.register
def _(op: GlobalPool, parameters: None, values: Array) -> Array:
    return values.sum(axis=tuple(range(2, values.ndim - 1))) / op._divisor(values.shape[2:-1])


@forward.register
def _(op: layers.Flatten, parameters: None, values: Array) -> Array:
    return values.reshape(*values.shape[:2], -1)


@forward.register
def _(op: layers.Add, parameters: None, first: Array, second: Array) -> Array:
    return first + second


@forward.register
def _(op: layers.Multiply, parameters: None, first: Array, second: Array) -> Array:
    return first * second


@forward.register
def _(op: layers.Join, parameters: None, first: Array, second: Array) -> Array:
    draws = max(len(first), len(second))
    both = [np.broadcast_to(each, (draws, *each.shape[1:])) for each in (first, second)]
    return np.concatenate(both, axis=-1)


@forward.register
def _(op: layers.Identity, parameters: None, values: Array) -> Array:
    return values


@forward.register
def _(op: layers.Scale, parameters: Any, values: Array) -> Array:
    if parameters is None:
        return op.factor * values
    gain, shift = (each.reshape(len(each), *[1] * (values.ndim - 2), -1) for each in parameters)
    return gain * values + shift


@forward.register
def _(op: layers.Dropout, seed: int, values: Array) -> Array:
    kept = np.random.default_rng(seed).random(values.shape) >= op.rate
    return values * (kept / (1 - op.rate))


@forward.register
def _(op: layers.Aggregate, adjacency: Array, values: Array) -> Array:
    return adjacency.mT @ values


@forward.register
def _(op: layers.Positions, parameters: None, values: Array) -> Array:
    features = op._features(values.shape[2:-1]).reshape(*values.shape[2:-1], -1)
    return np.broadcast_to(features, (1, values.shape[1], *features.shape))


@forward.register
def _(op: layers.Attend, parameters: None, values: Array, keys: Array) -> Array:
    heads = min(op.heads, values.shape[-1], keys.shape[-1])  # Rescaling may leave few channels.
    by_head = (
        np.array_split(each.reshape(*each.shape[:2], -1, each.shape[-1]), heads, axis=-1)
        for each in (values, keys)
    )
    mechanism = MECHANISMS[op.mechanism]
    outputs = [mechanism(k @ k.mT / k.shape[-1]) @ v for v, k in zip(*by_head, strict=True)]
    return np.concatenate(outputs, axis=-1).reshape(-1, *values.shape[1:])


@forward.register
def _(op: layers.LayerNorm, parameters: None, values: Array) -> Array:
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
