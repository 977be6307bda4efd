"""The built-ins whose moments are integrated numerically."""

import math

import numpy as np
from scipy import special

from widelimit._networks.activations.base import built_in
from widelimit._networks.activations.base_integrated import IntegratedActivation
from widelimit._networks.activations.closed_forms import Erf, Gaussian, Gelu
from widelimit._networks.activations.logistic import ScaleMixture
from widelimit._support import checks
from widelimit._support.checks import Array


@built_in
class Tanh(IntegratedActivation):
    name = "tanh"
    lipschitz = 1.0
    odd = True
    stand_in = ScaleMixture(Erf(), math.sqrt(2))
    # The stand-in for `derived.Square`: tanh² = 1 − tanh′, and erf′ is a Gaussian.
    square_stand_in = ScaleMixture(Gaussian(a=-2 / math.sqrt(math.pi)), math.sqrt(2), -1, offset=1)

    def __call__(self, z: Array) -> Array:
        return np.tanh(z)

    def derivative(self, z: Array) -> Array:
        decay = np.exp(-2 * np.abs(z))  # 1 − tanh² would cancel for large |z|.
        return 4 * decay / (1 + decay) ** 2


@built_in
class Sigmoid(IntegratedActivation):
    name = "sigmoid"
    lipschitz = 0.25
    stand_in = ScaleMixture(Erf(a=0.5), math.sqrt(8), offset=0.5)

    def __call__(self, z: Array) -> Array:
        return special.expit(z)

    def derivative(self, z: Array) -> Array:
        decay = np.exp(-np.abs(z))
        return decay / (1 + decay) ** 2


@built_in
class Softplus(IntegratedActivation):
    name = "softplus"
    lipschitz = 1.0
    symmetric_lipschitz = math.sqrt(0.5)

    def __call__(self, z: Array) -> Array:
        return np.logaddexp(0, z)

    def derivative(self, z: Array) -> Array:
        return special.expit(z)


@built_in
class Silu(IntegratedActivation):
    name = "silu"
    lipschitz = 1.099839320128867  # Reached near z = 2.4, and rounded up.
    symmetric_lipschitz = math.hypot(lipschitz, lipschitz - 1) / math.sqrt(2)  # f′(−z) = 1 − f′(z)
    stand_in = ScaleMixture(Gelu(), 2, power=1)

    def __call__(self, z: Array) -> Array:
        return z * special.expit(z)

    def derivative(self, z: Array) -> Array:
        return special.expit(z) * (1 + z * special.expit(np.negative(z)))


@built_in
class Elu(IntegratedActivation):
    name = "elu"
    kinks = (0.0,)
    alpha: float = 1.0

    def __call__(self, z: Array) -> Array:
        return np.maximum(z, 0) + self.alpha * np.expm1(np.minimum(z, 0))

    def derivative(self, z: Array) -> Array:
        return np.where(np.greater(z, 0), 1.0, self.alpha * np.exp(np.minimum(z, 0)))

    @property
    def lipschitz(self) -> float:
        return max(1.0, abs(self.alpha))

    @property
    def symmetric_lipschitz(self) -> float:
        return math.sqrt((1 + self.alpha**2) / 2)


@built_in
class Hardtanh(IntegratedActivation):
    name = "hardtanh"
    lipschitz = 1.0
    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        checks.real(self.high, "high", above=self.low)

    def __call__(self, z: Array) -> Array:
        return np.clip(z, self.low, self.high)

    def derivative(self, z: Array) -> Array:
        return (np.greater(z, self.low) & np.less(z, self.high)).astype(float)

    @property
    def odd(self) -> bool:
        return self.low == -self.high

    @property
    def kinks(self) -> tuple[float, ...]:
        return self.low, self.high

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return tuple(sorted({0.0, *self.kinks}))
