"""The likelihood of a network's hidden weights, with the last layer integrated out."""

import dataclasses
from typing import Any

import numpy as np

from widelimit._finite.conditioning.hidden import Floats, HiddenLayers, Pass
from widelimit._finite.conditioning.readout import Readout
from widelimit._networks import MLP
from widelimit._networks.activations import second_moment
from widelimit._support.checks import Array
from widelimit.stored import stored_by_name

# Forces are float32 while tr K / noise is below the first, and variances are within the second.
_SINGLE_CONDITION, _SINGLE_RANGE = 3e5, 1e12
# Nanoseconds in float32 on one core, fitted to networks of 8 to 1024 units on 4 to 2000 rows.
_PER_PRODUCT, _PER_VALUE, _PER_SMOOTH_VALUE, _PER_WEIGHT = 0.021, 1.2, 4.0, 0.6
_PER_EIGEN_ENTRY, _PER_FACTOR_ENTRY = 75.0, 4.0


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class Likelihood:
    """ℓ = log N(y; 0, A + noise), up to a constant, where A is a network's last covariance.

    Either all networks of a batch share the targets and the noise, or each has its own.
    """

    layers: HiddenLayers
    scales: Array  # 1 / the noise's deviation, (1 or networks, rows, 1).
    targets: Array  # Times `scales`, (1 or networks, rows, targets).
    precision: Any  # The type in which a chain holds its weights and computes its forces.

    @classmethod
    def of(cls, layers: HiddenLayers, targets: Array, noise: Array | float) -> "Likelihood":
        """For `targets` ([networks,] rows, targets) and `noise` variances ([networks,] rows)."""
        scales = np.atleast_2d(np.ones(layers.rows) / np.sqrt(noise))[..., None]
        variances = layer_variances(layers.net, np.vecdot(layers.inputs, layers.inputs))
        condition = (variances[-1] * scales[..., 0] ** 2).sum(axis=1).max()
        sizes = [*variances.max(axis=1), np.square(targets * scales).max() + 1]
        single = condition < _SINGLE_CONDITION and all(
            1 / _SINGLE_RANGE < size < _SINGLE_RANGE for size in sizes
        )
        return cls(layers, scales, targets * scales, np.float32 if single else np.float64)

    def readout(self, passed: Pass) -> Readout:
        features = passed.features[-1]
        scales, targets = (each.astype(features.dtype) for each in (self.scales, self.targets))
        return Readout.fit(features * scales, targets)

    def __call__(self, weights: Floats) -> Array:
        """ℓ of each network, in float64. It is −inf for one that overflows."""
        with np.errstate(all="ignore"):
            return self.readout(self.layers.forward(weights.astype(float))).log_likelihood()

    def force(self, weights: Floats, rounding: float) -> Floats:
        """The gradient of ℓ in the precision of `weights`, with kinks rounded."""
        with np.errstate(all="ignore"):
            passed = self.layers.forward(weights)
            gradient = self.readout(passed).gradient()
            gradient *= self.scales.astype(weights.dtype)
            return self.layers.backward(weights, passed, gradient, rounding)

    def at_kernel(self, kernel: Array) -> float:
        """ℓ with `kernel` in place of A, for shared targets."""
        factor = np.linalg.cholesky(
            kernel * self.scales[0] * self.scales[0].T + np.eye(len(kernel))
        )
        misfit = np.square(np.linalg.solve(factor, self.targets[0])).sum()
        return float(-misfit / 2 - self.targets.shape[2] * np.log(factor.diagonal()).sum())

    @property
    def nanoseconds(self) -> float:
        """The rough cost of one network's force. Its ℓ costs about as much."""
        layers, rows = self.layers, self.layers.rows
        last = layers.net.hidden[-1] + 1
        side = min(rows, last)
        products = 1.7 * rows * last * side + side**3
        other = _PER_FACTOR_ENTRY * side**2 + _PER_WEIGHT * layers.size
        per_value = _PER_VALUE if layers.activation.slopes else _PER_SMOOTH_VALUE
        reads = (0, *layers.net.hidden)
        for (count, width), read, reduced in zip(
            layers.shapes, reads, layers.reduced, strict=False
        ):
            products += 3 * rows * count * width + reduced * rows**2 * (2.5 * read + 6 * rows)
            other += per_value * rows * width + reduced * _PER_EIGEN_ENTRY * rows**2
        return (_PER_PRODUCT * products + other) * (1 if self.precision is np.float32 else 2)

    @property
    def entries(self) -> int:
        """Roughly how many numbers the work on one network holds at once."""
        layers = self.layers
        return 4 * layers.size + 5 * layers.rows * sum(width + 1 for width in layers.net.hidden)


def layer_variances(net: MLP, first: Array) -> Array:
    """The limit's variance at each affine layer and row, given that at the `first` layer."""
    variances = [first]
    for weight, bias in zip(net.weight_variances[1:], net.bias_variances[1:], strict=True):
        variances.append(weight * second_moment(net.activation, variances[-1]) + bias)
    return np.array(variances)
