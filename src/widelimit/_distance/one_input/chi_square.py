"""The law of log(χ²/degrees), with log tails where SciPy's `logsf` underflows to −inf."""

import math

import numpy as np
from scipy import special

from widelimit._support.checks import Array

_FAR = 500.0  # Tails below about exp(-500) are about to underflow.
_TERMS = 20  # Of a continued fraction.
_NEWTON_STEPS = 12  # Towards a quantile in the far tail.
# SciPy's series for the lower tail stops short from about a million degrees on.
MANY_DEGREES = 200_000


class LogChiSquare:
    """By incomplete gamma functions, and continued fractions in the far tails."""

    def __init__(self, degrees: int) -> None:
        self.shape = degrees / 2
        # With many degrees SciPy is slow in the tails, and the fractions take over early.
        self.near = _FAR if degrees < 200 else 12.0

    def log_density(self, t: Array) -> Array:
        a = self.shape
        return a * (t - np.expm1(np.minimum(t, 500))) + (a * math.log(a) - a - math.lgamma(a))

    def log_tail(self, t: Array, upper: bool) -> Array:
        """The logarithm of the mass above t, or below it."""
        a, logs = self.shape, np.zeros(t.shape)
        x, side = a * np.exp(np.minimum(t, 500)), 1 if upper else -1
        near = (x - a * (1 + t) < self.near) & (t > -_FAR)
        erf, gamma = (special.erfc, special.gammaincc) if upper else (special.erf, special.gammainc)
        logs[near] = np.log(erf(np.sqrt(x[near])) if a == 0.5 else gamma(a, x[near]))
        if (far := ~near & (side * t > 0)).any():
            fraction = beyond = side * ((x := x[far]) - a)
            for k in range(_TERMS, 0, -1):
                if upper:
                    fraction = beyond + 2 * k - 1 - k * (k - a) / fraction
                else:
                    fraction = beyond + k - 1 + k * x / fraction
            logs[far] = self.log_density(t[far]) - np.log(fraction)
        return logs

    def from_below(self, log_mass: Array) -> Array:
        """The t with this mass below it."""
        a, start = self.shape, np.maximum(log_mass, -_FAR)
        x = special.gammaincinv(a, np.exp(start))
        # Where x underflows, the mass is x^a / Γ(a + 1).
        tiny = (start + math.lgamma(a + 1)) / a - math.log(a)
        t = np.where(x > 1e-200, np.log(np.maximum(x, 1e-200) / a), tiny)
        if (far := log_mass < -_FAR).any():
            for _ in range(_NEWTON_STEPS):
                here = self.log_tail(t[far], upper=False)
                t[far] += (log_mass[far] - here) * self._mills(here, t[far])
        return t

    def from_above(self, log_mass: Array) -> Array:
        """The t with this mass above it."""
        x = special.gammainccinv(self.shape, np.exp(np.maximum(log_mass, -_FAR)))
        t = np.log(x / self.shape)
        if (far := log_mass < -_FAR).any():
            for _ in range(_NEWTON_STEPS):  # In exp(t), in which the tail's log is nearly linear.
                here = self.log_tail(t[far], upper=True)
                t[far] += np.log1p((here - log_mass[far]) * self._mills(here, t[far]))
        return t

    def _mills(self, log_tail: Array, t: Array) -> Array:
        """Mills's ratio, tail / density, capped by twice its asymptote in case the logs cancel."""
        mills = np.exp(np.minimum(log_tail - self.log_density(t), 1))
        return np.minimum(mills, 2 / np.abs(self.shape * np.expm1(t)))


class CubeRootNormal(LogChiSquare):
    """χ²'s cube root as a normal (Wilson and Hilferty, 1931). The error is below 1/degrees."""

    def _score(self, t: Array) -> Array:
        return 3 * math.sqrt(self.shape) * (np.expm1(np.minimum(t, 300) / 3) + 1 / (9 * self.shape))

    def _from_score(self, z: Array) -> Array:
        root = z / (3 * math.sqrt(self.shape)) - 1 / (9 * self.shape)
        return 3 * np.log1p(np.maximum(root, -0.999))

    def log_density(self, t: Array) -> Array:
        return t / 3 - self._score(t) ** 2 / 2 + math.log(self.shape / (2 * math.pi)) / 2

    def log_tail(self, t: Array, upper: bool) -> Array:
        return special.log_ndtr(-self._score(t) if upper else self._score(t))

    def from_below(self, log_mass: Array) -> Array:
        return self._from_score(special.ndtri_exp(log_mass))

    def from_above(self, log_mass: Array) -> Array:
        return self._from_score(-special.ndtri_exp(log_mass))


def log_chi_square(degrees: int) -> LogChiSquare:
    return (CubeRootNormal if degrees > MANY_DEGREES else LogChiSquare)(degrees)
