"""The forward and backward pass of plain stacks with explicit weights, many networks at once.

Values have the shape (draws, inputs, units). The inputs, which all networks share, have 1 in place
of draws.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from widelimit._finite.sampling.affine import BLOCK, with_ties
from widelimit._networks.activations import Activation
from widelimit._networks.graph import Graph, Node, as_mlp, costs
from widelimit._networks.graph.forward import AffineParameters, draw_parameters
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans


class ForwardPass(NamedTuple):
    features: list[Array]  # What each affine layer reads.
    slopes: list[Array]  # The activation's derivative at each hidden layer.
    outputs: Array


@dataclasses.dataclass(frozen=True)
class Stack:
    """Dense layers with one activation between them, of any law and parameterization."""

    activation: Activation
    layers: tuple[Node, ...]  # The affine ones.

    @property
    def size(self) -> int:
        """The number of parameters of one network."""
        return sum((layer.fan_in + 1) * layer.channels for layer in self.layers)

    def draw(self, draws: int, generator: np.random.Generator) -> list[AffineParameters]:
        return [draw_parameters(layer.op, layer, draws, generator) for layer in self.layers]

    def forward(self, parameters: Sequence[AffineParameters], x: Array) -> ForwardPass:
        features, slopes = [x.reshape(1, len(x), -1)], []
        for layer, (weights, biases) in zip(self.layers, parameters[:-1], strict=False):
            checkpoint()
            values = features[-1] @ weights[:, 0] + biases
            values = with_ties(values, features[-1], layer, self.activation.kinks)
            features.append(self.activation(values))
            slopes.append(self.activation.derivative(values))
        weights, biases = parameters[-1]
        return ForwardPass(features, slopes, features[-1] @ weights[:, 0] + biases)

    def backward(
        self, parameters: Sequence[AffineParameters], passed: ForwardPass, gradient: Array
    ) -> Iterator[tuple[int, Array]]:
        """Each hidden layer's index and the gradient δ at its pre-activations, from the top down.

        `gradient` is that at the last hidden layer's activations, for several functions at once:
        (draws, inputs, functions, units). Each δ has that layout. A layer's weights then have the
        gradient featuresᵀ δ, and `Affine._rates` turns it into a step.
        """
        for index in reversed(range(len(passed.slopes))):
            checkpoint()
            delta = gradient * passed.slopes[index][:, :, None]
            if index:
                flat = delta.reshape(len(delta), -1, delta.shape[-1])
                gradient = (flat @ parameters[index].weights[:, 0].mT).reshape(*delta.shape[:3], -1)
            yield index, delta

    def tangent_kernels(
        self,
        parameters: Sequence[AffineParameters],
        passed: ForwardPass,
        columns: int | None = None,
        by_output: bool = False,
    ) -> Array:
        """Each network's NTK of all inputs with the first `columns` of them, or with all.

        It is the mean over outputs, or `by_output` has a row and a column for each output of an
        input. A layer with features h adds (weights' rate × h·h′ + biases' rate) × δ·δ′.
        """
        draws, rows, outputs = passed.outputs.shape
        columns, kept = columns or rows, outputs if by_output else 1
        readout = parameters[-1].weights[:, 0].mT

        def own_kernel(index: int) -> Array:
            layer, features = self.layers[index], passed.features[index]
            weights, biases = layer.op._rates(layer.fan_in)
            return (weights * (features @ features[:, :columns].mT) + biases)[:, :, None, :, None]

        kernels = np.zeros((draws, rows, kept, columns, kept))
        kernels += own_kernel(-1) * np.eye(kept)[:, None]
        widest = max(layer.fan_in for layer in self.layers[1:] or self.layers)
        for span in spans(outputs, max(kept, BLOCK // (draws * rows * widest))):
            for index, delta in self.backward(parameters, passed, readout[:, None, span]):
                flat = delta.reshape(draws, rows * kept, -1)
                products = (flat @ flat[:, : columns * kept].mT).reshape(kernels.shape)
                products *= own_kernel(index) * (kept / outputs)
                kernels += products
        return kernels.reshape(draws, rows * kept, -1)

    def tangent_nanoseconds(self, rows: int) -> float:
        """The rough cost of drawing one network and its NTK on so many inputs."""
        outputs = self.layers[-1].channels
        forward = sum(costs.product(rows, each.fan_in, each.channels) for each in self.layers)
        backward = sum(
            costs.product(rows * outputs, each.channels, each.fan_in, variate=0)
            for each in self.layers[1:-1]
        )
        terms = sum(each.fan_in for each in self.layers)
        terms += outputs * sum(each.channels for each in self.layers[:-1])
        return forward + backward + costs.product(rows, terms, rows, variate=0)


def as_stack(graph: Graph[Node]) -> Stack | None:
    mlp = as_mlp(graph)
    return Stack(mlp.activation, tuple(affine_nodes(graph))) if mlp else None
