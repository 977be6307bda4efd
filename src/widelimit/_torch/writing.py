"""The module that `to_torch` returns. Importing this file imports PyTorch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from widelimit._networks import layers
from widelimit._networks.activations import Activation
from widelimit._networks.affine import trains
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.forward import AffineParameters, forward
from widelimit._networks.graph.patterns import split_inputs
from widelimit._networks.operation import Shape
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.stored import stored_by_name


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
        if isinstance(self.op, layers.Dropout):  # Its masks come from PyTorch's generator.
            return nn.functional.dropout(values[0], self.op.rate, self.training)
        if isinstance(self.op, layers.Nonlinearity):
            return nonlinearity(values[0], self.op.activation)
        inputs = [each[None] for each in values]  # `forward` takes a stack of networks.
        if self.weight is None:
            edges = inputs.pop() if isinstance(self.op, layers.Aggregate) else None
            return forward(self.op, edges, *inputs).squeeze(0)
        weights = self.weight[None]
        if isinstance(self.op, layers.Affine):
            weights = self.weight.reshape(1, *self.weight.shape[:2], -1).transpose(1, 3)
        biases = weights.new_zeros(1) if self.bias is None else self.bias_scale * self.bias
        parameters = AffineParameters(weights, biases[None, None])
        return forward(self.op, parameters, self.weight_scale * inputs[0]).squeeze(0)

    def extra_repr(self) -> str:
        return repr(self.op)


def nonlinearity(z: Tensor, f: Activation) -> Tensor:
    """f(z). `from_torch` sees one call that names f, in place of the arithmetic of f."""
    if isinstance(z, torch.fx.Proxy):
        return torch.overrides.handle_torch_function(nonlinearity, (z,), z, f)
    return f(z)


def _parameter(values: Array, scale: float, trained: bool) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(values / (scale or 1)).contiguous(), trained)
