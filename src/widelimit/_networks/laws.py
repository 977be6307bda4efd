"""The laws that weights and biases may follow, each symmetric with variance 1."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
from scipy import special

from widelimit._support.arrays import Tensor, detached, namespace
from widelimit._support.checks import Array

# A standard normal cut at ±2, as in JAX and Keras, then stretched back to variance 1.
_KEPT = math.erf(math.sqrt(2))
_EDGE = 4 * math.exp(-2) / math.sqrt(2 * math.pi) / _KEPT
_CUT_VARIANCE = 1 - _EDGE
CUT_DEVIATION = math.sqrt(_CUT_VARIANCE)
_CUT_FOURTH_MOMENT = 3 * _CUT_VARIANCE - 4 * _EDGE
_TIE = 8 * np.finfo(float).eps  # Of the sum of the terms' sizes. So much counts as rounding.


@dataclasses.dataclass(frozen=True)
class Law:
    quantile: Callable[[Array], Array]
    excess_kurtosis: float

    @functools.cached_property
    def _nodes(self) -> tuple[Array, Array]:
        """Values and masses, by Gauss–Legendre quadrature of a bounded law's quantile function."""
        nodes, weights = special.roots_legendre(512)
        return self.quantile((nodes[256:] + 1) / 2), weights[256:]

    @property
    def sixth_cumulant(self) -> float:
        if not self.excess_kurtosis:
            return 0.0
        values, masses = self._nodes
        return float(masses @ values**6) - 15 * self.excess_kurtosis - 15

    @property
    def distance_from_normal(self) -> float:
        """W₂."""
        levels = (np.arange(2048) + 0.5) / 2048
        return math.sqrt(np.square(self.quantile(levels) - special.ndtri(levels)).mean())

    def characteristic(self, t: Array) -> Array:
        """E cos(tX), for |t| up to a few hundred."""
        if not self.excess_kurtosis:
            return np.exp(-t * t / 2)
        values, masses = self._nodes
        return np.cos(t[..., None] * values) @ masses


LAWS = {
    "gaussian": Law(special.ndtri, 0.0),
    "uniform": Law(lambda u: math.sqrt(12) * (u - 0.5), -1.2),
    "rademacher": Law(lambda u: np.copysign(1.0, u - 0.5), -2.0),
    "truncated_normal": Law(
        lambda u: special.ndtri(0.5 + _KEPT * (u - 0.5)) / CUT_DEVIATION,
        _CUT_FOURTH_MOMENT / _CUT_VARIANCE**2 - 3,
    ),
}


def settle_ties(sums: Tensor, sizes: Tensor, kinks: Iterable[float]) -> Tensor:
    """The `sums`, moved to the nearest of the `kinks` or to 0 where only rounding lies between.

    Signed sums of round numbers often fall on a kink, and rounding must not pick their side.
    `sizes` adds up the terms without their signs. Gradients stay as they are.
    """
    xp, values = namespace(sums), detached(sums)
    nearest, shift = xp.where(xp.isfinite(sizes), _TIE * detached(sizes), 0.0), 0.0
    for kink in {0.0, *map(float, kinks)}:
        shift = xp.where((distance := xp.abs(kink - values)) <= nearest, kink - values, shift)
        nearest = xp.minimum(nearest, distance)
    return sums + shift
