"""The law of log(χ²/degrees), with both tails in logarithms."""

import math

import numpy as np
from scipy import special

from widelimit._support.checks import Array

_UNDERFLOW = 1e-280
# SciPy's series for the lower tail stops short from about a million degrees on.
MANY_DEGREES = 200_000


class LogChiSquare:
    """By incomplete gamma functions, and a continued fraction where they underflow."""

    def __init__(self, degrees: int) -> None:
        self.shape = degrees / 2

    def log_density(self, t: Array) -> Array:
        a = self.shape
        return a * (t - np.expm1(np.minimum(t, 500))) + (a * math.log(a) - a - math.lgamma(a))

    def log_below(self, t: Array) -> Array:
        x = self.shape * np.exp(np.minimum(t, 500))
        mass = special.erf(np.sqrt(x)) if self.shape == 0.5 else special.gammainc(self.shape, x)
        return np.log(np.maximum(mass, _UNDERFLOW))

    def log_above(self, t: Array) -> Array:
        a, x = self.shape, self.shape * np.exp(np.minimum(t, 500))
        mass = special.erfc(np.sqrt(x)) if a == 0.5 else special.gammaincc(a, x)
        logs = np.log(np.maximum(mass, _UNDERFLOW))
        if (far := mass < _UNDERFLOW).any():
            fraction = excess = x[far] - a
            for k in range(6, 0, -1):
                fraction = excess + 2 * k - 1 - k * (k - a) / fraction
            logs[far] = self.log_density(t[far]) - np.log(fraction)
        return logs

    def from_below(self, log_mass: Array) -> Array:
        """The inverse of `log_below`."""
        x = special.gammaincinv(self.shape, np.exp(log_mass))
        return np.log(np.maximum(x / self.shape, _UNDERFLOW))

    def from_above(self, log_mass: Array) -> Array:
        """The inverse of `log_above`."""
        x = special.gammainccinv(self.shape, np.maximum(np.exp(log_mass), _UNDERFLOW))
        t = np.log(x / self.shape)
        if (far := log_mass < math.log(_UNDERFLOW)).any():
            for _ in range(8):  # Newton's method in x, in which the tail's log is nearly linear.
                here = self.log_above(t[far])
                slope = np.exp(self.log_density(t[far]) - here)
                t[far] += np.log1p((here - log_mass[far]) / slope)
        return t


class CubeRootNormal(LogChiSquare):
    """Wilson and Hilferty's normal cube root, whose shape is off by less than 1/degrees."""

    def _score(self, t: Array) -> Array:
        return 3 * math.sqrt(self.shape) * (np.expm1(np.minimum(t, 300) / 3) + 1 / (9 * self.shape))

    def _from_score(self, z: Array) -> Array:
        root = z / (3 * math.sqrt(self.shape)) - 1 / (9 * self.shape)
        return 3 * np.log1p(np.maximum(root, -0.999))

    def log_density(self, t: Array) -> Array:
        return t / 3 - self._score(t) ** 2 / 2 + math.log(self.shape / (2 * math.pi)) / 2

    def log_below(self, t: Array) -> Array:
        return special.log_ndtr(self._score(t))

    def log_above(self, t: Array) -> Array:
        return special.log_ndtr(-self._score(t))

    def from_below(self, log_mass: Array) -> Array:
        return self._from_score(special.ndtri_exp(log_mass))

    def from_above(self, log_mass: Array) -> Array:
        return self._from_score(-special.ndtri_exp(log_mass))


def log_chi_square(degrees: int) -> LogChiSquare:
    return (CubeRootNormal if degrees > MANY_DEGREES else LogChiSquare)(degrees)
