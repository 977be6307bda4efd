"""tanh and its relatives as sums of closed forms, for variances beyond the reach of a series.

A logistic variable is a normal one times 2K, where K has Kolmogorov's law (Stefanski, 1991).
So sigmoid(z) = E Φ(z / 2K), and a trapezoidal rule in log K gives that to rounding. Where
the rows' lengths vary widely, this is 6 to 14 times as fast as interpolated quadrature.
"""

import dataclasses
import functools
import itertools

import numpy as np

from widelimit._networks.activations.base_closed_form import ClosedFormActivation, MomentAndSlope
from widelimit._networks.activations.tile import NO_TANGENT, Tile
from widelimit._support.arrays import Tensor
from widelimit._support.checks import Array, Flags
from widelimit._support.parallel import checkpoint

_NODES = np.geomspace(0.2, 4, 29)  # Values of K. Its density is negligible beyond them.


@functools.cache
def _masses() -> Array:
    """The weights of the nodes: the density of log K, by its alternating series."""
    n = np.arange(1, 40)[:, None]
    density = -np.sum((-1) ** n * n**2 * np.exp(-2 * (n * _NODES) ** 2), axis=0) * _NODES**2
    return density / density.sum()


@functools.cache
def gauss_rule(count: int) -> tuple[Array, Array]:
    """Fewer deviations 2K, and their weights: Gauss's rule for log K (Golub and Welsch, 1969)."""
    logs = np.log(2 * _NODES)
    powers = np.vander(logs - _masses() @ logs, count, increasing=True)
    basis, _ = np.linalg.qr(np.sqrt(_masses())[:, None] * powers)
    nodes, vectors = np.linalg.eigh(basis.T * logs @ basis)
    return np.exp(nodes), vectors[0] ** 2


@dataclasses.dataclass(frozen=True, repr=False)
class ScaleMixture(ClosedFormActivation):
    """offset + E[sᵖᵒʷᵉʳ · of(z / s)], with s = stretch·K."""

    name = "mixture"
    of: ClosedFormActivation
    stretch: float
    power: int = 0
    offset: float = 0.0

    @property
    def _terms(self) -> list[tuple[float, float]]:
        scales = self.stretch * _NODES
        return list(zip((_masses() * scales**self.power).tolist(), scales.tolist(), strict=True))

    def __call__(self, z: Tensor) -> Tensor:
        return self.offset + sum(mass * self.of(z / s) for mass, s in self._terms)

    def derivative(self, z: Tensor) -> Tensor:
        return sum(mass / s * self.of.derivative(z / s) for mass, s in self._terms)

    @property
    def odd(self) -> bool:
        return self.of.odd and not self.offset

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        moment, slope = np.zeros((2, *tile.gap.shape))
        for (mass, s), (mass2, s2) in itertools.product(self._terms, repeat=2):
            checkpoint()
            term, term_slope = self.of.moments(tile, left / s, right / s2, with_slope)
            moment += mass * mass2 * term
            slope[with_slope] += mass * mass2 * term_slope[with_slope]
        if self.offset and not self.of.odd:
            moment += self.offset * (self._mean(left)[:, :, None] + self._mean(right)[:, None, :])
        return moment + self.offset**2, slope

    def _mean(self, deviation: Array) -> Array:
        """E f(u) − offset. For v = 0, E of(u) of(v) is of(0) E of(u), so `moments` gives it."""
        zero, ones = np.zeros((len(deviation), 1)), np.ones((*deviation.shape, 1))
        uncorrelated, no_slope = Tile(0 * ones, ones, NO_TANGENT), np.zeros(deviation.shape, bool)
        moments = [
            mass * self.of.moments(uncorrelated, deviation / s, zero, no_slope)[0]
            for mass, s in self._terms
        ]
        return np.sum(moments, axis=0)[..., 0] / self.of(np.zeros(1))
