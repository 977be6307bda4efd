"""The module that `to_torch` returns, and its rule for each operation and activation.

The rules are those that `_networks/graph/forward.py` has in NumPy. Their values have the shape
(inputs, *positions, channels). Importing this file imports PyTorch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from widelimit._networks import layers
from widelimit._networks.activations import Activation
from widelimit._networks.affine import trains
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.forward import AffineParameters
from widelimit._networks.graph.patterns import split_inputs
from widelimit._networks.operation import Operation, Shape
from widelimit._networks.pooling import GlobalPool, WindowPool
from widelimit._networks.windows import PADDED, Taps
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, NotCoveredError
from widelimit.stored import stored_by_name

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_MECHANISMS = {
    "softmax": functools.partial(torch.softmax, dim=-1),
    "identity": lambda logits: logits,
    "relu": torch.relu,
    "abs": torch.abs,
}


@stored_by_name
class FiniteNetwork(nn.Module):
    """A graph with the `parameters` of one network, as `draw_parameters` gives them."""

    def __init__(self, graph: Graph[Node], shape: Shape, parameters: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.input_shape = graph, shape
        self.layers = nn.ModuleList(map(FiniteLayer, graph.nodes[1:], parameters[1:]))

    def forward(self, x: Any) -> Tensor:
        like = next(self.parameters())
        x = torch.as_tensor(x, dtype=like.dtype, device=like.device)
        if x.shape[1:] != self.input_shape:
            raise InputError(
                f"This module takes inputs of shape {self.input_shape}, with channels last, but "
                f"each one in x has shape {tuple(x.shape[1:])}."
            )
        features, adjacency = split_inputs(self.graph, x)
        steps = [None, *self.layers]

        def apply(index: int, *values: Tensor) -> Tensor:
            edges = [adjacency] if isinstance(self.graph.nodes[index].op, layers.Aggregate) else []
            return steps[index](*values, *edges)  # type: ignore[misc]

        return self.graph.walk(features, apply)


@stored_by_name
class FiniteLayer(nn.Module):
    """One node. It acts with `weight_scale` × `weight` and `bias_scale` × `bias`, if it has them.

    An affine layer's `weight` has PyTorch's layout: (channels, input channels, *window).
    """

    def __init__(self, node: Node, parameters: Any) -> None:
        super().__init__()
        self.op = op = node.op
        if not isinstance(parameters, AffineParameters):
            self.weight = self.bias = None
            return
        weights, biases = parameters.weights[0], parameters.biases[0, 0]
        trains_weights, trains_biases = trains(op.trainable)
        self.weight_scale = self.bias_scale = 1.0
        if isinstance(op, layers.Affine):
            weights = weights.T.reshape(node.channels, -1, *getattr(op, "size", ()))
            if op.parameterization == "ntk":
                self.weight_scale = math.sqrt(op.weight_variance / node.fan_in)
                self.bias_scale = math.sqrt(op.bias_variance)
        else:
            weights = weights[0]
        self.weight = _parameter(weights, self.weight_scale, trains_weights)
        stays_zero = not (self.bias_scale and (trains_biases or getattr(op, "bias_variance", 0)))
        self.bias = None if stays_zero else _parameter(biases, self.bias_scale, trains_biases)

    def forward(self, *values: Tensor) -> Tensor:
        return forward(self.op, self, *values)

    def extra_repr(self) -> str:
        return repr(self.op)


def _parameter(values: Array, scale: float, trained: bool) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(values / (scale or 1)).contiguous(), trained)


@functools.singledispatch
def forward(op: Operation, layer: FiniteLayer, *values: Tensor) -> Tensor:
    raise NotImplementedError(f"{type(op).__name__} has no rule in PyTorch.")


@forward.register
def _(op: layers.Dense, layer: FiniteLayer, values: Tensor) -> Tensor:
    return _shifted(layer, functional.linear(layer.weight_scale * values, layer.weight))


@forward.register
def _(op: layers.Conv, layer: FiniteLayer, values: Tensor) -> Tensor:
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
def _(op: layers.Nonlinearity, layer: FiniteLayer, values: Tensor) -> Tensor:
    return activate(op.activation, values)


@forward.register
def _(op: WindowPool, layer: FiniteLayer, values: Tensor) -> Tensor:
    positions = values.shape[1:-1]
    for axis, taps in enumerate(op._taps(positions), 1):
        values = _gathered(values, axis, taps.ravel()).unflatten(axis, taps.shape).sum(axis + 1)
    return values / _constant(op._divisor(positions), values)[..., None]


@forward.register
def _(op: GlobalPool, layer: FiniteLayer, values: Tensor) -> Tensor:
    return values.flatten(1, -2).sum(1) / op._divisor(values.shape[1:-1])


@forward.register
def _(op: layers.Flatten, layer: FiniteLayer, values: Tensor) -> Tensor:
    return values.flatten(1)


@forward.register
def _(op: layers.Add, layer: FiniteLayer, first: Tensor, second: Tensor) -> Tensor:
    return first + second


@forward.register
def _(op: layers.Multiply, layer: FiniteLayer, first: Tensor, second: Tensor) -> Tensor:
    return first * second


@forward.register
def _(op: layers.Join, layer: FiniteLayer, first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second], dim=-1)


@forward.register
def _(op: layers.Identity, layer: FiniteLayer, values: Tensor) -> Tensor:
    return values


@forward.register
def _(op: layers.Scale, layer: FiniteLayer, values: Tensor) -> Tensor:
    return op.factor * values if layer.weight is None else _shifted(layer, layer.weight * values)


@forward.register
def _(op: layers.Dropout, layer: FiniteLayer, values: Tensor) -> Tensor:
    return functional.dropout(values, op.rate, layer.training)


@forward.register
def _(op: layers.Aggregate, layer: FiniteLayer, values: Tensor, adjacency: Tensor) -> Tensor:
    return adjacency.mT @ values


@forward.register
def _(op: layers.Positions, layer: FiniteLayer, values: Tensor) -> Tensor:
    features = _constant(op._features(tuple(values.shape[1:-1])), values)
    return features.unflatten(0, values.shape[1:-1]).expand(*values.shape[:-1], -1)


@forward.register
def _(op: layers.Attend, layer: FiniteLayer, values: Tensor, keys: Tensor) -> Tensor:
    heads = min(op.heads, values.shape[-1], keys.shape[-1])  # Rescaling may leave few channels.
    by_head = (each.flatten(1, -2).tensor_split(heads, dim=-1) for each in (values, keys))
    mechanism = _MECHANISMS[op.mechanism]
    outputs = [mechanism(k @ k.mT / k.shape[-1]) @ v for v, k in zip(*by_head, strict=True)]
    return torch.cat(outputs, dim=-1).reshape(values.shape)


@forward.register
def _(op: layers.LayerNorm, layer: FiniteLayer, values: Tensor) -> Tensor:
    axes = (-1,) if op.over == "channels" else tuple(range(1, values.ndim))
    centred = values - values.mean(axes, keepdim=True)
    # In units of the largest entry, as squares leave the range of float64 long before values do.
    # The result does not depend on that unit, so it needs no gradient.
    unit = centred.detach().abs().amax(axes, keepdim=True).clamp(min=op.eps**0.5)
    unit = torch.where(unit == 0, 1, unit)
    scaled = centred / unit
    variance = scaled.square().mean(axes, keepdim=True) + (op.eps**0.5 / unit).square()
    return scaled / torch.where(variance == 0, 1, variance).sqrt()


def _shifted(layer: FiniteLayer, values: Tensor) -> Tensor:
    return values if layer.bias is None else values + layer.bias_scale * layer.bias


def _constant(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype, device=like.device)


def _gathered(values: Tensor, axis: int, positions: Taps) -> Tensor:
    """`values` at these `positions` of an axis, with zeros where they are `PADDED`."""
    with_zero = functional.pad(values, (0, 0) * (values.ndim - 1 - axis) + (0, 1))
    indices = np.where(positions == PADDED, values.shape[axis], positions)
    return with_zero.index_select(axis, torch.as_tensor(indices, device=values.device))


def _homogeneous(f: Any, z: Tensor) -> Tensor:
    return functional.leaky_relu(z, f.below)  # Unlike torch.abs, it has our derivative at 0.


def _wave(f: Any, z: Tensor) -> Tensor:
    sine, cosine, b = f.wave
    return sine * torch.sin(b * z) + cosine * torch.cos(b * z)


NATIVE: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "relu": lambda f, z: torch.relu(z),
    "leaky_relu": _homogeneous,
    "abs": _homogeneous,
    "identity": lambda f, z: z,
    "sign": lambda f, z: torch.sign(z),
    "tanh": lambda f, z: torch.tanh(z),
    "sigmoid": lambda f, z: torch.sigmoid(z),
    # Beyond the threshold PyTorch returns z. The default of 20 is exact only in float32.
    "softplus": lambda f, z: functional.softplus(z, threshold=40),
    "silu": lambda f, z: functional.silu(z),
    "gelu": lambda f, z: functional.gelu(z),
    "elu": lambda f, z: functional.elu(z, f.alpha),
    "hardtanh": lambda f, z: functional.hardtanh(z, f.low, f.high),
    "erf": lambda f, z: f.a * torch.erf(f.b * z) + f.c,
    "sin": _wave,
    "cos": _wave,
    "rbf": _wave,
    "exp": lambda f, z: f.a * torch.exp(f.b * z),
    "gaussian": lambda f, z: f.a * torch.exp(f.b * z.square()),
}


def activate(f: Activation, z: Tensor) -> Tensor:
    return NATIVE[f.name](f, z) if f.name in NATIVE else _InNumPy.apply(z, f, f.derivative)


class _InNumPy(torch.autograd.Function):
    """A NumPy function of each entry, with its derivative. It also works under `torch.func`."""

    @staticmethod
    def forward(z: Tensor, function: Any, derivative: Any) -> Tensor:
        values = function(z.detach().cpu().double().numpy())
        return torch.tensor(values, dtype=z.dtype, device=z.device)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        z, _, context.derivative = inputs
        context.save_for_backward(z)
        context.save_for_forward(z)

    @staticmethod
    def jvp(context: Any, change: Tensor, *_: Any) -> Tensor:
        if context.derivative is None:
            raise NotCoveredError("A custom activation has no second derivative. Use a built-in.")
        return change * _InNumPy.apply(context.saved_tensors[0], context.derivative, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _InNumPy.jvp(context, gradient), None, None  # The Jacobian is diagonal.

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, Any]:
        return _InNumPy.apply(*inputs), axes[0]
