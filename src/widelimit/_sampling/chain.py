"""Gaussian MLPs without their weights: a chain of factors, one for each layer's covariance."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from widelimit._activations import Activation
from widelimit._networks import MLP, Node
from widelimit._networks.layers import Dense
from widelimit._sampling import affine, costs
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint


@dataclasses.dataclass(frozen=True)
class FactorChain:
    """Given the layer below, a layer's units are iid N(0, F Fᵀ). F is all that we carry."""

    activation: Activation
    layers: tuple[Dense, ...]
    names: tuple[str, ...]
    x: Array
    first_factor: Array | None = None

    @classmethod
    def of(cls, net: MLP, nodes: tuple[Node, ...], x: Array) -> "FactorChain":
        layers = tuple(cast(Dense, node.layer) for node in nodes[::2])
        return cls(net.activation, layers, tuple(node.where for node in nodes[::2]), x)

    def prepared(self, draws: int) -> "FactorChain":
        """With the first layer's factor, which all networks share."""
        layer, (points, features) = self.layers[0], self.x.shape
        factor = affine.layer_factor(
            affine.copied_blocks(self.x[None]),
            layer,
            features,
            self.names[0],
            compressed=costs.worth_compressing(points, features, draws * layer.width),
        )
        return dataclasses.replace(self, x=self.x[:, :0], first_factor=factor)

    @property
    def nanoseconds(self) -> float:
        """The rough cost of one draw."""
        points, features = self.x.shape
        if self._has_closed_form:
            return costs.CHI_SQUARES * len(self.layers) + costs.product(1, 1, self.layers[-1].width)
        return costs.product(points, min(points, features + 1), self.layers[0].width) + sum(
            costs.gaussian_layer(points, below.width, above.width)
            for below, above in itertools.pairwise(self.layers)
        )

    @property
    def entries(self) -> int:
        """The size of the largest array that one draw holds."""
        points = len(self.x)
        held = [points * self.layers[-1].width]
        if not self._has_closed_form:
            held += [
                points * min(below.width, 4 * points + affine.BLOCK // points)
                if above is self.layers[-1] or self._compresses(below, above)
                else points * below.width
                for below, above in itertools.pairwise(self.layers)
            ]
        return max(held)

    def outputs(self, draws: int, generator: np.random.Generator) -> Array:
        last = len(self.layers) - 1
        shape = (draws, len(self.x), self.layers[last].width)
        if last == 0 or self._compresses(*self.layers[-2:]):
            return affine.weighted_sums([self._factor(last, draws, generator)], shape, generator)
        # Few outputs on many points: their weights cost less than a factor would.
        blocks = self._features(self._factor(last - 1, draws, generator), last, draws, generator)
        fan_in = self.layers[last - 1].width
        return affine.explicit_layer(
            blocks, self.layers[last], fan_in, shape, self.names[last], generator
        )

    def output_factors(self, draws: int, generator: np.random.Generator) -> Array:
        return self._factor(len(self.layers) - 1, draws, generator)

    @property
    def _has_closed_form(self) -> bool:
        return len(self.x) == 1 and self.activation.slopes is not None

    def _compresses(self, below: Dense, above: Dense) -> bool:
        return self._has_closed_form or costs.worth_compressing(
            len(self.x), below.width, above.width
        )

    def _factor(self, index: int, draws: int, generator: np.random.Generator) -> Array:
        """The factor of layer `index`, counted from 0."""
        factor = cast(Array, self.first_factor)
        for step in range(1, index + 1):
            below, above = self.layers[step - 1 : step + 1]
            factor = affine.layer_factor(
                self._features(factor, step, draws, generator),
                above,
                below.width,
                self.names[step],
                compressed=step == len(self.layers) - 1 or self._compresses(below, above),
            )
        return factor

    def _features(
        self, factor: Array, index: int, draws: int, generator: np.random.Generator
    ) -> Iterator[Array]:
        """Blocks of what layer `index` reads, given the factor of the layer below it."""
        width = self.layers[index - 1].width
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
