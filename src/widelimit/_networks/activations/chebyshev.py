"""Polynomial interpolation in Chebyshev points."""

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy import fft

from widelimit._support.checks import Array


class Interval(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: Array) -> "Interval":
        return cls(float(values.min()), float(values.max()))

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2

    def nodes(self, degree: int) -> Array:
        """The extrema of T_degree, from high to low. Twice the degree adds one between each two."""
        return self.middle + self.radius * np.cos(np.linspace(0, math.pi, degree + 1))

    def basis(self, points: Array, degree: int) -> Array:
        """T₀ … T_degree at `points`, as (degree + 1, points)."""
        standardised = (points - self.middle) / (self.radius or 1.0)
        return np.asarray(chebyshev.chebvander(standardised, degree), float).T


def coefficients(values: Array, axis: int = 0) -> Array:
    """From `values` at the nodes to the interpolant's coefficients, along one axis."""
    degree = values.shape[axis] - 1
    if degree == 0:
        return values
    found = fft.dct(values, type=1, axis=axis) / degree
    found.swapaxes(0, axis)[::degree] /= 2
    return found


def interleaved(old: Array, new: Array) -> Array:
    """The values at twice the degree, from those at the old nodes and at the ones between."""
    values = np.empty((len(old) + len(new), *old.shape[1:]))
    values[::2], values[1::2] = old, new
    return values


def gaussian_degree(log_deviation: Interval, error: float) -> int:
    """A degree that gives any normal expectation to about `error`, as a function of log σ.

    The density is analytic and integrable for |Im log σ| < π/4, whatever it is integrated against.
    """
    if not log_deviation.radius:
        return 0
    return math.ceil(-math.log(error) / math.asinh(math.pi / 4 / log_deviation.radius)) + 1
