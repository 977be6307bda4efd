"""The built-ins whose moments are integrated numerically."""

import math

import numpy as np

from widelimit._networks.activations.base import built_in
from widelimit._networks.activations.base_integrated import IntegratedActivation
from widelimit._networks.activations.closed_forms import Erf, Gaussian, Gelu
from widelimit._networks.activations.logistic import ScaleMixture
from widelimit._support import checks
from widelimit._support.arrays import (
    is_foreign,
    magnitude,
    namespace,
    negative_part,
    positive_part,
    special,
    step,
)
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
        return namespace(z).tanh(z)

    def derivative(self, z: Array) -> Array:
        decay = namespace(z).exp(-2 * magnitude(z))  # 1 − tanh² would cancel for large |z|.
        return 4 * decay / (1 + decay) ** 2


@built_in
class Sigmoid(IntegratedActivation):
    name = "sigmoid"
    lipschitz = 0.25
    stand_in = ScaleMixture(Erf(a=0.5), math.sqrt(8), offset=0.5)

    def __call__(self, z: Array) -> Array:
        return special(z).expit(z)

    def derivative(self, z: Array) -> Array:
        decay = namespace(z).exp(-magnitude(z))
        return decay / (1 + decay) ** 2


@built_in
class Softplus(IntegratedActivation):
    name = "softplus"
    lipschitz = 1.0
    symmetric_lipschitz = math.sqrt(0.5)

    def __call__(self, z: Array) -> Array:
        if is_foreign(z):  # PyTorch's logaddexp has a second derivative of NaN far from 0.
            xp = namespace(z)
            return positive_part(z) + xp.log1p(xp.exp(-magnitude(z)))
        return np.logaddexp(0, z)

    def derivative(self, z: Array) -> Array:
        return special(z).expit(z)


@built_in
class Silu(IntegratedActivation):
    name = "silu"
    lipschitz = 1.099839320128867  # Reached near z = 2.4, and rounded up.
    symmetric_lipschitz = math.hypot(lipschitz, lipschitz - 1) / math.sqrt(2)  # f′(−z) = 1 − f′(z)
    stand_in = ScaleMixture(Gelu(), 2, power=1)

    def __call__(self, z: Array) -> Array:
        return z * special(z).expit(z)

    def derivative(self, z: Array) -> Array:
        return special(z).expit(z) * (1 + z * special(z).expit(namespace(z).negative(z)))


@built_in
class Elu(IntegratedActivation):
    name = "elu"
    kinks = (0.0,)
    alpha: float = 1.0

    def __call__(self, z: Array) -> Array:
        return positive_part(z) + self.alpha * namespace(z).expm1(negative_part(z))

    def derivative(self, z: Array) -> Array:
        xp = namespace(z)
        return xp.where(xp.greater(z, 0), 1.0, self.alpha * xp.exp(negative_part(z)))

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
        checks.real_or_traced(self.high, "high", above=self.low)

    def __call__(self, z: Array) -> Array:
        if is_foreign(z):  # The libraries' own clip has another slope at the kinks.
            xp = namespace(z)
            return xp.where(z <= self.low, self.low, xp.where(z >= self.high, self.high, z))
        return np.clip(z, self.low, self.high)

    def derivative(self, z: Array) -> Array:
        xp = namespace(z)
        return step(xp.subtract(z, self.low)) * step(-xp.subtract(z, self.high))

    @property
    def odd(self) -> bool:
        return self.low == -self.high

    @property
    def kinks(self) -> tuple[float, ...]:
        return self.low, self.high

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return tuple(sorted({0.0, *self.kinks}))
