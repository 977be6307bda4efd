"""tanh and its relatives as sums of closed forms, for variances beyond the reach of a series.

A logistic variable is a normal one times 2K, where K has Kolmogorov's law.
So sigmoid(z) = E Φ(z / 2K), and a trapezoidal rule in log K gives that to rounding.
"""

import dataclasses
import functools
import itertools

import numpy as np

from widelimit._activations.analytic import Analytic
from widelimit._support.checks import Array, Flags
from widelimit._support.parallel import checkpoint

SCALES = np.geomspace(0.2, 4, 29)


@functools.cache
def _masses() -> Array:
    n = np.arange(1, 40)[:, None]
    density = -np.sum((-1) ** n * n**2 * np.exp(-2 * (n * SCALES) ** 2), axis=0) * SCALES**2
    return density / density.sum()


@dataclasses.dataclass(frozen=True, repr=False)
class ScaleMixture(Analytic):
    """offset + E[sᵖᵒʷᵉʳ · of(z / s)], with s = stretch·K."""

    name = "mixture"
    of: Analytic
    stretch: float
    power: int = 0
    offset: float = 0.0

    @property
    def _terms(self) -> list[tuple[float, float]]:
        scales = self.stretch * SCALES
        return list(zip(_masses() * scales**self.power, scales, strict=True))

    def __call__(self, z: Array) -> Array:
        return self.offset + np.sum([mass * self.of(z / s) for mass, s in self._terms], axis=0)

    def derivative(self, z: Array) -> Array:
        return np.sum([mass / s * self.of.derivative(z / s) for mass, s in self._terms], axis=0)

    @property
    def odd(self) -> bool:
        return self.of.odd and not self.offset

    def moments(
        self, correlation: Array, gap: Array, left: Array, right: Array, sloped: Flags
    ) -> tuple[Array, Array]:
        moment, slope = np.zeros((2, *gap.shape))
        for (mass, s), (mass2, s2) in itertools.product(self._terms, repeat=2):
            checkpoint()
            term, term_slope = self.of.moments(correlation, gap, left / s, right / s2, sloped)
            moment += mass * mass2 * term
            slope[sloped] += mass * mass2 * term_slope[sloped]
        if self.offset and not self.of.odd:
            moment += self.offset * (self._mean(left)[:, :, None] + self._mean(right)[:, None, :])
        return moment + self.offset**2, slope

    def _mean(self, deviation: Array) -> Array:
        """Without the offset: the moment with a constant point, over that constant."""
        constant, ones = np.zeros((len(deviation), 1)), np.ones((*deviation.shape, 1))
        moments = [
            mass * self.of.moments(0 * ones, ones, deviation / s, constant, deviation < 0)[0]
            for mass, s in self._terms
        ]
        return np.sum(moments, axis=0)[..., 0] / self.of(np.zeros(1))
