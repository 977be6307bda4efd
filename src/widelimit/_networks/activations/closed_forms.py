"""The smooth built-ins that have closed forms. Most are listed in Han et al. (2022)."""

import abc
import math
from typing import Any

import numpy as np

from widelimit._networks.activations import erf_gelu
from widelimit._networks.activations.base import built_in, graded_breakpoints
from widelimit._networks.activations.base_closed_form import ClosedFormActivation, MomentAndSlope
from widelimit._networks.activations.tile import Tile
from widelimit._support import checks
from widelimit._support.arrays import math_for, namespace, special
from widelimit._support.checks import Array, Flags
from widelimit._support.compiled import inlined


def _outer(left: Array, right: Array) -> tuple[Array, Array]:
    return left[:, :, None], right[:, None, :]


@inlined
def wave_moments(rho: Any, gap: Any, left: Any, right: Any, sine: float, cosine: float) -> Any:
    """For sine·sin(z) + cosine·cos(z), at the deviations `left` and `right`."""
    both = left * right
    envelope = np.exp(-((left - right) ** 2) / 2 - both * gap)
    sines = -envelope * np.expm1(-2 * both * np.abs(rho)) / 2
    cosines = envelope - sines  # E cos(u) cos(v); `sines` becomes E sin(u) sin(v).
    sines = np.copysign(sines, rho)
    return sine**2 * sines + cosine**2 * cosines, both * (sine**2 * cosines + cosine**2 * sines)


@inlined
def exp_moments(rho: Any, left: Any, right: Any, a: float) -> Any:
    moment = a**2 * np.exp((left**2 + right**2) / 2 + left * right * rho)
    return moment, left * right * moment


@inlined
def gaussian_moments(rho: Any, gap: Any, left: Any, right: Any, a: float, b: float) -> Any:
    both = 2 * b * left * right
    sine_squared = gap * (2 - gap)  # 1 − ρ²
    root = np.sqrt(1 - 2 * b * (left**2 + right**2) + sine_squared * both * both)
    moment = a**2 / root
    return moment, rho * (both / root) ** 2 * moment


@built_in
class Erf(ClosedFormActivation):
    name = "erf"
    a: float = 1.0
    b: float = 1.0
    c: float = 0.0

    def __call__(self, z: Array) -> Array:
        return self.a * special(z).erf(namespace(z).multiply(z, self.b)) + self.c

    def derivative(self, z: Array) -> Array:
        xp = namespace(z)
        return 2 / math.sqrt(math.pi) * self.a * self.b * xp.exp(-(xp.multiply(z, self.b) ** 2))

    @property
    def lipschitz(self) -> float:
        return 2 / math.sqrt(math.pi) * abs(self.a * self.b)

    @property
    def odd(self) -> bool:
        return self.c == 0

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return graded_breakpoints((), 0.5 / (abs(self.b) or 1), steps=3)

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        left, right = (math.sqrt(2) * abs(self.b) * side for side in (left, right))
        constants = self.a**2 * 2 / math.pi, self.c**2
        return erf_gelu.tile_moments(tile.arrays[:2], left, right, with_slope, constants, None)

    def curvature(self, deviation: Array, gain: Array) -> Array:
        """Half the mixed derivative of log E f(u) f(v), in the logs of the two deviations."""
        unsaturated = 1 / (1 + 2 * (self.b * deviation) ** 2)
        growth = gain * unsaturated  # The first derivative.
        return growth * (1 / (2 - unsaturated) - growth) / 2


@built_in
class Gelu(ClosedFormActivation):
    name = "gelu"
    # Both are reached at z = √2, and rounded up.
    lipschitz = 1.128904145185155
    symmetric_lipschitz = 0.8034428566059134

    def __call__(self, z: Array) -> Array:
        return z * special(z).ndtr(z)

    def derivative(self, z: Array) -> Array:
        xp = namespace(z)
        return special(z).ndtr(z) + z * xp.exp(-xp.square(z) / 2) / math.sqrt(2 * math.pi)

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        sides, constant = (left.copy(), right.copy()), 1 / (2 * math.pi)
        return erf_gelu.tile_moments(tile.arrays[:2], *sides, with_slope, None, constant)


class Wave(ClosedFormActivation):
    @property
    @abc.abstractmethod
    def wave(self) -> tuple[float, float, float]:
        """(s, c, b) with f(z) = s·sin(bz) + c·cos(bz)."""

    def __call__(self, z: Array) -> Array:
        xp, (sine, cosine, b) = namespace(z), self.wave
        return sine * xp.sin(xp.multiply(z, b)) + cosine * xp.cos(xp.multiply(z, b))

    def derivative(self, z: Array) -> Array:
        xp, (sine, cosine, b) = namespace(z), self.wave
        return b * (sine * xp.cos(xp.multiply(z, b)) - cosine * xp.sin(xp.multiply(z, b)))

    @property
    def lipschitz(self) -> float:
        sine, cosine, b = self.wave
        return math.hypot(sine, cosine) * abs(b)

    @property
    def odd(self) -> bool:
        return self.wave[1] == 0

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        sine, cosine, b = self.wave
        left, right = _outer(abs(b) * left, abs(b) * right)
        return wave_moments(tile.correlation, tile.gap, left, right, sine, cosine)


@built_in
class Sin(Wave):
    name = "sin"
    a: float = 1.0
    b: float = 1.0
    c: float = 0.0

    @property
    def wave(self) -> tuple[float, float, float]:
        return self.a * math_for(self.c).cos(self.c), self.a * math_for(self.c).sin(self.c), self.b


@built_in
class Cos(Sin):
    name = "cos"

    @property
    def wave(self) -> tuple[float, float, float]:
        return -self.a * math_for(self.c).sin(self.c), self.a * math_for(self.c).cos(self.c), self.b


@built_in
class Rbf(Wave):
    name = "rbf"
    gamma: float = 1.0

    def __post_init__(self) -> None:
        checks.real_or_traced(self.gamma, "gamma", minimum=0)

    @property
    def wave(self) -> tuple[float, float, float]:
        return 1.0, 1.0, math_for(self.gamma).sqrt(2 * self.gamma)


@built_in
class Exp(ClosedFormActivation):
    name = "exp"
    a: float = 1.0
    b: float = 1.0

    def __call__(self, z: Array) -> Array:
        xp = namespace(z)
        return self.a * xp.exp(xp.multiply(z, self.b))

    def derivative(self, z: Array) -> Array:
        return self.b * self(z)

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        left, right = _outer(self.b * left, self.b * right)
        return exp_moments(tile.correlation, left, right, self.a)


@built_in
class Gaussian(ClosedFormActivation):
    name = "gaussian"
    a: float = 1.0
    b: float = -1.0

    def __call__(self, z: Array) -> Array:
        xp = namespace(z)
        return self.a * xp.exp(self.b * xp.square(z))

    def derivative(self, z: Array) -> Array:
        return namespace(z).multiply(z, 2 * self.b) * self(z)

    @property
    def lipschitz(self) -> float | None:
        return abs(self.a) * math.sqrt(-2 * self.b / math.e) if self.b <= 0 else None

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return graded_breakpoints((), 0.5 / (math.sqrt(abs(self.b)) or 1), steps=3)

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        return gaussian_moments(tile.correlation, tile.gap, *_outer(left, right), self.a, self.b)
