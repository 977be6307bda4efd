"""Functions made from an activation, whose moments other parts need."""

import dataclasses

from widelimit._networks.activations.base import Activation
from widelimit._networks.activations.base_integrated import IntegratedActivation
from widelimit._support.checks import Array


@dataclasses.dataclass(frozen=True, repr=False)
class Square(IntegratedActivation):
    """z ↦ (f(z) / unit)², for fourth moments. `unit` keeps them within float64's range."""

    name = "square"
    of: Activation
    unit: float

    def __call__(self, z: Array) -> Array:
        return (self.of(z) / self.unit) ** 2

    def derivative(self, z: Array) -> Array:
        return 2 * (self.of(z) / self.unit) * (self.of.derivative(z) / self.unit)

    @property
    def stand_in(self) -> Activation | None:
        return getattr(self.of, "square_stand_in", None)

    @property
    def kinks(self) -> tuple[float, ...]:
        return self.of.kinks

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return self.of.breakpoints


@dataclasses.dataclass(frozen=True, repr=False)
class Shifted(IntegratedActivation):
    """z ↦ f(z + shift): the activation for one value of a bias whose law is not Gaussian."""

    name = "shifted"
    allowed_tails = (1e-5, 1e-4)  # Such kernels are promised to 1e-3 only.
    of: Activation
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
