"""Functions made from an activation, for its fourth moments, other laws and PyTorch's slopes."""

import dataclasses
import math
from typing import cast

import numpy as np

from widelimit._networks.activations.base import Activation
from widelimit._networks.activations.base_integrated import IntegratedActivation
from widelimit._networks.activations.homogeneous import Homogeneous
from widelimit._support.arrays import is_foreign, namespace
from widelimit._support.checks import Array


@dataclasses.dataclass(frozen=True, repr=False)
class _Derived(Activation):
    of: Activation

    @property
    def kinks(self) -> tuple[float, ...]:
        return self.of.kinks

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return self.of.breakpoints


@dataclasses.dataclass(frozen=True, repr=False)
class Square(_Derived, IntegratedActivation):
    """z ↦ (f(z) / unit)², for fourth moments. `unit` keeps them within float64's range."""

    name = "square"
    unit: float

    def __call__(self, z: Array) -> Array:
        return (self.of(z) / self.unit) ** 2

    def derivative(self, z: Array) -> Array:
        return 2 * (self.of(z) / self.unit) * (self.of.derivative(z) / self.unit)

    @property
    def stand_in(self) -> Activation | None:
        return getattr(self.of, "square_stand_in", None)


@dataclasses.dataclass(frozen=True, repr=False)
class Shifted(_Derived, IntegratedActivation):
    """z ↦ f(z + shift): the activation for one value of a bias whose law is not Gaussian."""

    name = "shifted"
    allowed_tails = (1e-5, 1e-4)  # Such kernels are promised to 1e-3 only.
    shift: float

    def __call__(self, z: Array) -> Array:
        return self.of(z + self.shift)

    def derivative(self, z: Array) -> Array:
        return self.of.derivative(z + self.shift)

    @property
    def kinks(self) -> tuple[float, ...]:
        return tuple(point - self.shift for point in self.of.kinks)

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return tuple(point - self.shift for point in self.of.breakpoints)


@dataclasses.dataclass(frozen=True, repr=False)
class _WithSlopeAtZero(_Derived):
    """The activation `of`, with another convention for the derivative at its kink at 0."""

    name = "with_slope_at_zero"
    slope: float

    def __call__(self, z: Array) -> Array:
        if is_foreign(z):  # So that automatic differentiation finds `slope` too.
            return namespace(z).where(z == 0, self.of(0 * z) + self.slope * z, self.of(z))
        return self.of(z)

    def derivative(self, z: Array) -> Array:
        xp = namespace(z)
        return xp.where(xp.equal(z, 0), self.slope, self.of.derivative(z))

    def __str__(self) -> str:
        settings = [*self.of._settings(), f"slope_at_zero={self.slope:g}"]
        return f"{self.of.name}({', '.join(settings)})"


class HomogeneousWithSlope(_WithSlopeAtZero, Homogeneous):
    @property
    def slopes(self) -> tuple[float, float]:
        return cast(Homogeneous, self.of).slopes


class IntegratedWithSlope(_WithSlopeAtZero, IntegratedActivation):
    @property
    def lipschitz(self) -> float | None:
        return self.of.lipschitz


def with_slope_at_zero(f: Activation, slope: float) -> Activation:
    """The slope matters to the NTK where a pre-activation is exactly 0, as at a blank input."""
    if math.isclose(f.derivative(np.zeros(1))[0], slope):
        return f
    return (HomogeneousWithSlope if isinstance(f, Homogeneous) else IntegratedWithSlope)(f, slope)
