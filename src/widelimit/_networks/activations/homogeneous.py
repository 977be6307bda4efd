"""Activations whose effect on a correlation does not depend on the variances."""

import abc
import math

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations import arcs
from widelimit._networks.activations.base import Activation, DiagonalMoments, built_in
from widelimit._networks.activations.tile import Tile
from widelimit._support.arrays import is_foreign, positive_part, step
from widelimit._support.checks import Array


def _no_table(variance: NDArray[np.floating]) -> Array:
    return np.empty((len(variance), 0, variance.shape[1]))


class Homogeneous(Activation):
    """f(z) is z times one of its two `slopes`. If the upper one is not 1, override `__call__`."""

    scale_free = True

    @property
    @abc.abstractmethod
    def slopes(self) -> tuple[float, float]: ...

    def __call__(self, z: Array) -> Array:
        if is_foreign(z):
            return self.derivative(z) * z
        choose = np.maximum if self.slopes[0] <= 1 else np.minimum
        return choose(z, np.multiply(self.slopes[0], z)) + 0.0  # The sum turns −0.0 into 0.0.

    def derivative(self, z: Array) -> Array:
        above = step(z)  # np.where branches, and is slower.
        return self.slopes[0] * (1 - above) + self.slopes[1] * above

    @property
    def mean_square_slope(self) -> float:
        return (self.slopes[0] ** 2 + self.slopes[1] ** 2) / 2

    @property
    def lipschitz(self) -> float:
        return max(map(abs, self.slopes))

    @property
    def symmetric_lipschitz(self) -> float:
        return math.sqrt(self.mean_square_slope)

    @property
    def odd(self) -> bool:
        return self.slopes[0] == self.slopes[1]

    @property
    def kinks(self) -> tuple[float, ...]:
        return () if self.odd else (0.0,)

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return (0.0,)

    @property
    def linear_share(self) -> float:
        """s = 2ab / (a² + b²) for slopes a and b. The dual of f is s·ρ + (1 − s)·ReLU's dual."""
        return 1.0 if self.odd else math.prod(self.slopes) / self.mean_square_slope

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        mean_square = variance * self.mean_square_slope
        return DiagonalMoments(mean_square, np.ones(variance.shape), _no_table(variance))

    def map_correlations(self, tile: Tile, left: Array, right: Array) -> None:
        arcs.map_homogeneous(*tile.flat(), self.linear_share)


@built_in
class Relu(Homogeneous):
    name = "relu"
    slopes = (0.0, 1.0)

    def __call__(self, z: Array) -> Array:
        return positive_part(z)

    def derivative(self, z: Array) -> Array:
        return step(z)


@built_in
class LeakyRelu(Homogeneous):
    name = "leaky_relu"
    slope: float = 0.01

    @property
    def slopes(self) -> tuple[float, float]:
        return self.slope, 1.0


@built_in
class Abs(Homogeneous):
    name = "abs"
    slopes = (-1.0, 1.0)


@built_in
class Identity(Homogeneous):
    name = "identity"
    slopes = (1.0, 1.0)


@built_in
class Sign(Activation):
    """Its derivative is taken as 0, so the NTK equals the NNGP kernel."""

    name = "sign"
    odd = scale_free = True
    kinks = breakpoints = (0.0,)

    def __call__(self, z: Array) -> Array:
        if is_foreign(z):  # The array API's sign fails under PyTorch's vmap.
            return step(z) - step(-z) + 0 * z
        return np.sign(z) * 1.0

    def derivative(self, z: Array) -> Array:
        return 0 * step(z)

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        return DiagonalMoments(np.sign(variance), np.zeros(variance.shape), _no_table(variance))

    def map_correlations(self, tile: Tile, left: Array, right: Array) -> None:
        arcs.map_sign(*tile.flat()[:2])
        tile.tangent[...] = 0
