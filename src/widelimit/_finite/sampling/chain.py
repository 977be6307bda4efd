"""Gaussian MLPs without their weights: a chain of factors, one for each layer's covariance."""

import dataclasses
import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from widelimit._finite.sampling import affine
from widelimit._networks.activations import Activation
from widelimit._networks.graph import Node, costs
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint


@dataclasses.dataclass(frozen=True)
class FactorChain:
    """Given the layer below, a layer's units are iid N(0, F Fᵀ). F is all that we carry."""

    activation: Activation
    layers: tuple[Node, ...]  # The affine ones.
    x: Array
    first_factor: Array | None = None

    @one_blas_thread()
    @np.errstate(all="ignore")  # The layer checks its own range.
    def prepared(self, draws: int) -> "FactorChain":
        """With the first layer's factor, which all networks share."""
        first, blocks = self.layers[0], affine.copied_blocks(self.x[None])
        compressed = costs.worth_compressing(len(self.x), first.fan_in, draws * first.channels)
        factor = affine.layer_factor(blocks, first, compressed=compressed)
        return dataclasses.replace(self, x=self.x[:, :0], first_factor=factor)

    @property
    def nanoseconds(self) -> float:
        """The rough cost of one draw."""
        points, (first, *later) = len(self.x), self.layers
        if self._has_closed_form:
            outputs = self.layers[-1].channels
            return costs.CHI_SQUARES * len(self.layers) + costs.product(1, 1, outputs)
        smooth = costs.SMOOTH * points if self.activation.slopes is None else 0.0
        return costs.product(points, min(points, first.fan_in + 1), first.channels) + sum(
            costs.node_cost(layer, points) + smooth * layer.fan_in for layer in later
        )

    @property
    def entries(self) -> int:
        """The size of the largest array that one draw holds."""
        points = len(self.x)
        held = [points * self.layers[-1].channels]
        if not self._has_closed_form:
            held += [
                points * min(layer.fan_in, 4 * points + affine.BLOCK // points)
                if layer is self.layers[-1] or self._compresses(layer)
                else points * layer.fan_in
                for layer in self.layers[1:]
            ]
        return max(held)

    def outputs(self, draws: int, generator: np.random.Generator) -> Array:
        last = len(self.layers) - 1
        shape = (draws, len(self.x), self.layers[last].channels)
        if last == 0 or self._compresses(self.layers[last]):
            return affine.weighted_sums([self._factor(last, draws, generator)], shape, generator)
        # Few outputs on many points: their weights cost less than a factor would.
        blocks = self._features(self._factor(last - 1, draws, generator), last, draws, generator)
        return affine.explicit_layer(blocks, self.layers[last], shape, generator)

    def output_factors(self, draws: int, generator: np.random.Generator) -> Array:
        return self._factor(len(self.layers) - 1, draws, generator)

    @property
    def _has_closed_form(self) -> bool:
        """On one input, a homogeneous layer's factor is a number with a known law."""
        return len(self.x) == 1 and self.activation.slopes is not None

    def _compresses(self, layer: Node) -> bool:
        sizes = len(self.x), layer.fan_in, layer.channels
        return self._has_closed_form or costs.worth_compressing(*sizes)

    def _factor(self, index: int, draws: int, generator: np.random.Generator) -> Array:
        """The factor of layer `index`, counted from 0."""
        factor = cast(Array, self.first_factor)
        for step, layer in enumerate(self.layers[1 : index + 1], 1):
            blocks = self._features(factor, step, draws, generator)
            compressed = layer is self.layers[-1] or self._compresses(layer)
            factor = affine.layer_factor(blocks, layer, compressed=compressed)
        return factor

    def _features(
        self, factor: Array, index: int, draws: int, generator: np.random.Generator
    ) -> Iterator[Array]:
        """Blocks of what layer `index` reads, given the factor of the layer below it."""
        width = self.layers[index].fan_in
        if self._has_closed_form:
            checkpoint()
            slopes = cast(tuple[float, float], self.activation.slopes)
            deviation = np.hypot.reduce(factor, axis=-1, keepdims=True, initial=0.0)
            yield deviation * _homogeneous_norms(slopes, width, draws, generator)[:, None, None]
        else:
            yield from map(self.activation, affine.unit_blocks(factor, width, draws, generator))


def _homogeneous_norms(
    slopes: tuple[float, float], width: int, draws: int, generator: np.random.Generator
) -> Array:
    """The length of f(z), z ~ N(0, I): each sign has a binomial count of units, and a χ² sum."""
    negative = generator.binomial(width, 0.5, draws)
    norms = np.zeros(draws)
    for slope, count in zip(slopes, (negative, width - negative), strict=True):
        if slope:
            norms = np.hypot(norms, slope * np.sqrt(generator.standard_gamma(count / 2)))
    return math.sqrt(2) * norms
