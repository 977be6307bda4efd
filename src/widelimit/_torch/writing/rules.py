"""Each operation in PyTorch, as `_networks/graph/forward.py` has it in NumPy.

Values have the shape (inputs, *positions, channels), and `layer` is the operation's `FiniteLayer`.
Importing this file imports PyTorch.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from widelimit._networks import layers
from widelimit._networks.operation import Operation
from widelimit._networks.pooling import GlobalPool, WindowPool
from widelimit._networks.windows import PADDED, Taps
from widelimit._torch.writing.activations import activate

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_MECHANISMS = {
    "softmax": functools.partial(torch.softmax, dim=-1),
    "identity": lambda logits: logits,
    "relu": torch.relu,
    "abs": torch.abs,
}


@functools.singledispatch
def forward(op: Operation, layer: nn.Module, *values: Tensor) -> Tensor:
    raise NotImplementedError(f"{type(op).__name__} has no rule in PyTorch.")


@forward.register
def _(op: layers.Dense, layer: nn.Module, values: Tensor) -> Tensor:
    return _shifted(layer, functional.linear(layer.weight_scale * values, layer.weight))


@forward.register
def _(op: layers.Conv, layer: nn.Module, values: Tensor) -> Tensor:
    """The taps say what lies at each place of the padded input, so one rule serves all paddings."""
    # A transposed convolution has stride 1, on an input with zeros between its positions.
    strides = (1,) * len(op.size) if isinstance(op, layers.ConvTranspose) else op.stride
    for axis, taps in enumerate(op._taps(values.shape[1:-1])):
        places = np.arange(len(taps))[:, None] * strides[axis] + op._offsets(axis)
        padded = np.full(places.max() + 1, PADDED)
        padded[places] = taps
        values = _gathered(values, axis + 1, padded)
    sums = _CONVOLUTIONS[len(op.size)](
        layer.weight_scale * values.movedim(-1, 1), layer.weight, None, strides, 0, op.dilation
    )
    return _shifted(layer, sums.movedim(1, -1))


@forward.register
def _(op: layers.Nonlinearity, layer: nn.Module, values: Tensor) -> Tensor:
    return activate(op.activation, values)


@forward.register
def _(op: WindowPool, layer: nn.Module, values: Tensor) -> Tensor:
    positions = values.shape[1:-1]
    for axis, taps in enumerate(op._taps(positions), 1):
        values = _gathered(values, axis, taps.ravel()).unflatten(axis, taps.shape).sum(axis + 1)
    return values / _constant(op._divisor(positions), values)[..., None]


@forward.register
def _(op: GlobalPool, layer: nn.Module, values: Tensor) -> Tensor:
    return values.flatten(1, -2).sum(1) / op._divisor(values.shape[1:-1])


@forward.register
def _(op: layers.Flatten, layer: nn.Module, values: Tensor) -> Tensor:
    return values.flatten(1)


@forward.register
def _(op: layers.Add, layer: nn.Module, first: Tensor, second: Tensor) -> Tensor:
    return first + second


@forward.register
def _(op: layers.Multiply, layer: nn.Module, first: Tensor, second: Tensor) -> Tensor:
    return first * second


@forward.register
def _(op: layers.Join, layer: nn.Module, first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second], dim=-1)


@forward.register
def _(op: layers.Identity, layer: nn.Module, values: Tensor) -> Tensor:
    return values


@forward.register
def _(op: layers.Scale, layer: nn.Module, values: Tensor) -> Tensor:
    return op.factor * values if layer.weight is None else _shifted(layer, layer.weight * values)


@forward.register
def _(op: layers.Dropout, layer: nn.Module, values: Tensor) -> Tensor:
    return functional.dropout(values, op.rate, layer.training)


@forward.register
def _(op: layers.Aggregate, layer: nn.Module, values: Tensor, adjacency: Tensor) -> Tensor:
    return adjacency.mT @ values


@forward.register
def _(op: layers.Positions, layer: nn.Module, values: Tensor) -> Tensor:
    features = _constant(op._features(tuple(values.shape[1:-1])), values)
    return features.unflatten(0, values.shape[1:-1]).expand(*values.shape[:-1], -1)


@forward.register
def _(op: layers.Attend, layer: nn.Module, values: Tensor, keys: Tensor) -> Tensor:
    heads = min(op.heads, values.shape[-1], keys.shape[-1])  # Rescaling may leave few channels.
    by_head = (each.flatten(1, -2).tensor_split(heads, dim=-1) for each in (values, keys))
    mechanism = _MECHANISMS[op.mechanism]
    outputs = [mechanism(k @ k.mT / k.shape[-1]) @ v for v, k in zip(*by_head, strict=True)]
    return torch.cat(outputs, dim=-1).reshape(values.shape)


@forward.register
def _(op: layers.LayerNorm, layer: nn.Module, values: Tensor) -> Tensor:
    axes = (-1,) if op.over == "channels" else tuple(range(1, values.ndim))
    centred = values - values.mean(axes, keepdim=True)
    # In units of the largest entry, as squares leave the range of float64 long before values do.
    # The result does not depend on that unit, so it needs no gradient.
    unit = centred.detach().abs().amax(axes, keepdim=True).clamp(min=op.eps**0.5)
    unit = torch.where(unit == 0, 1, unit)
    scaled = centred / unit
    variance = scaled.square().mean(axes, keepdim=True) + (op.eps**0.5 / unit).square()
    return scaled / torch.where(variance == 0, 1, variance).sqrt()


def _shifted(layer: nn.Module, values: Tensor) -> Tensor:
    return values if layer.bias is None else values + layer.bias_scale * layer.bias


def _constant(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype, device=like.device)


def _gathered(values: Tensor, axis: int, positions: Taps) -> Tensor:
    """`values` at these `positions` of an axis, with zeros where they are `PADDED`."""
    with_zero = functional.pad(values, (0, 0) * (values.ndim - 1 - axis) + (0, 1))
    indices = np.where(positions == PADDED, values.shape[axis], positions)
    return with_zero.index_select(axis, torch.as_tensor(indices, device=values.device))
