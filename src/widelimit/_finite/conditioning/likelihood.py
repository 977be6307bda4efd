"""The likelihood of a network's hidden weights, with the last layer integrated out."""

import dataclasses
import math

import numpy as np

from widelimit._finite.conditioning.hidden import Floats, HiddenLayers, Pass
from widelimit._networks import MLP
from widelimit._networks.activations import second_moment
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled
from widelimit.stored import stored_by_name

_SINGLE_CONDITION = 3e5  # Forces are float32 while tr K / noise is below it.
_SINGLE_RANGE = 1e12  # And while the variances are within this factor of 1.
_LOOP_SIZE = 40  # Up to here a plain loop factors a matrix faster than products of its blocks.
# Nanoseconds in float32 on one core, fitted to networks of 8 to 1024 units on 4 to 2000 rows.
_PER_PRODUCT = 0.021
_PER_VALUE = 1.2
_PER_SMOOTH_VALUE = 4.0
_PER_WEIGHT = 0.6
_PER_EIGEN_ENTRY = 75.0
_PER_FACTOR_ENTRY = 4.0


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class Likelihood:
    """ℓ = log N(y; 0, A + noise), up to a constant, where A is a network's last covariance.

    Either all networks of a batch share the targets and the noise, or each has its own.
    """

    layers: HiddenLayers
    scales: Array  # 1 / the noise's deviation, (1 or networks, rows, 1).
    targets: Array  # Times `scales`, (1 or networks, rows, targets).
    precision: type[np.floating]  # Of a chain's weights and forces.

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

    def readout(self, passed: Pass) -> "Regression":
        features = passed.features[-1]
        scales, targets = (each.astype(features.dtype) for each in (self.scales, self.targets))
        return Regression(features * scales, targets)

    @np.errstate(all="ignore")
    def fit(self, weights: Floats) -> tuple[Array, Array]:
        """Each network's ℓ and residuals, in float64. ℓ is −inf for one that overflows."""
        readout = self.readout(self.layers.forward(weights.astype(float)))
        return readout.log_likelihood(), readout.residuals

    @np.errstate(all="ignore")
    def force(self, weights: Floats, rounding: float) -> Floats:
        """The gradient of ℓ in the precision of `weights`, with kinks rounded."""
        passed = self.layers.forward(weights)
        gradient = self.readout(passed).gradient()
        gradient *= self.scales.astype(weights.dtype)
        return self.layers.backward(weights, passed, gradient, rounding)

    def at_kernel(self, kernel: Array) -> float:
        """ℓ with `kernel` in place of A, for shared targets."""
        scales = self.scales[0]
        factor = np.linalg.cholesky(kernel * scales * scales.T + np.eye(len(kernel)))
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
        per_value = _PER_VALUE if layers.net.activation.slopes else _PER_SMOOTH_VALUE
        for layer, (count, width) in enumerate(layers.shapes):
            products += 3 * rows * count * width
            other += per_value * rows * width
            if layers.reduced[layer]:
                products += rows**2 * (2.5 * layers.net.hidden[layer - 1] + 6 * rows)
                other += _PER_EIGEN_ENTRY * rows**2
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


class Regression:
    """The last layer: Bayesian linear regression on the features Φ of each network of a batch.

    Rows are divided by their noise's deviation, so the targets have the covariance Φ Φᵀ + I. With
    more rows than features, Φᵀ Φ + I is factored instead.
    """

    def __init__(self, features: Floats, targets: Floats) -> None:
        self.features, self.by_rows = features, features.shape[1] <= features.shape[2]
        gram = features @ features.mT if self.by_rows else features.mT @ features
        np.einsum("nii->ni", gram)[...] += 1
        self.whitener = whitener = inverse_cholesky(gram)
        # The weights are the posterior mean, and the residuals y − Φ·weights equal (Φ Φᵀ + I)⁻¹ y.
        if self.by_rows:
            self.residuals = whitener.mT @ (whitener @ targets)
            self.weights = features.mT @ self.residuals
        else:
            self.weights = whitener.mT @ (whitener @ (features.mT @ targets))
            self.residuals = targets - features @ self.weights

    def log_likelihood(self) -> Array:
        """log N(y; 0, Φ Φᵀ + I) without its powers of 2π. It is −inf where Φ overflowed."""
        misfit = sum(np.einsum("nij,nij->n", each, each) for each in (self.weights, self.residuals))
        log_root = np.log(np.einsum("nii->ni", self.whitener)).sum(axis=1)
        return np.fmax(self.weights.shape[2] * log_root - misfit / 2, -np.inf)

    def gradient(self) -> Floats:
        """Of the log likelihood in Φ: (α αᵀ − targets·(Φ Φᵀ + I)⁻¹) Φ."""
        inverse = self.whitener.mT @ self.whitener
        inverse *= -self.weights.shape[2]
        gradient = inverse @ self.features if self.by_rows else self.features @ inverse
        _add_product(gradient, self.residuals, np.ascontiguousarray(self.weights.mT))
        return gradient

    def predict(self, features: Array) -> tuple[Array, Array]:
        """The means (networks, tests, targets) and variances (networks, tests) at new features."""
        if self.by_rows:
            explained = features @ self.features.mT @ self.whitener.mT
            variances = np.vecdot(features, features) - np.vecdot(explained, explained)
        else:
            whitened = features @ self.whitener.mT
            variances = np.vecdot(whitened, whitened)
        return features @ self.weights, np.maximum(variances, 0)


@compiled
def _add_product(total: Floats, left: Floats, right: Floats) -> None:
    """total += left @ right. With few targets to sum over, NumPy makes a force 4% slower."""
    for network in range(len(total)):
        for row in range(total.shape[1]):
            out = total[network, row]
            for target in range(left.shape[2]):
                factor, term = left[network, row, target], right[network, target]
                for column in range(len(out)):
                    out[column] += factor * term[column]


def inverse_cholesky(matrices: Floats) -> Floats:
    """L⁻¹ for each matrix L Lᵀ. One that is not positive definite gives NaN, and spares the rest.

    SciPy's routines hold the GIL, so chains could not share the cores, and NumPy's compute in
    float64 whatever they are given. Halving leaves nearly all the work to matrix products.
    """
    inverse = np.zeros_like(matrices)
    _invert_blocks(matrices, inverse)
    return inverse


def _invert_blocks(matrices: Floats, inverse: Floats) -> None:
    size = matrices.shape[1]
    if size <= _LOOP_SIZE:
        inverse[...] = _eliminate(np.array(matrices, order="C"))
        return
    top, bottom = slice(size // 2), slice(size // 2, None)
    _invert_blocks(matrices[:, top, top], inverse[:, top, top])
    below = matrices[:, bottom, top] @ inverse[:, top, top].mT
    _invert_blocks(matrices[:, bottom, bottom] - below @ below.mT, inverse[:, bottom, bottom])
    inverse[:, bottom, top] = inverse[:, bottom, bottom] @ -(below @ inverse[:, top, top])


@compiled
def _eliminate(matrices: Floats) -> Floats:
    """The row operations that turn each matrix into Lᵀ turn the identity into L⁻¹.

    It overwrites `matrices`.
    """
    size, real = matrices.shape[1], matrices.dtype.type
    inverses = np.zeros_like(matrices)
    pivot_row = np.empty(size, matrices.dtype)
    for index in range(len(matrices)):
        # The identity's columns take the place of those that have been eliminated.
        both = matrices[index]
        for pivot in range(size):
            square = both[pivot, pivot]
            scale = real(1 / math.sqrt(square)) if square > 0 else real(np.nan)
            both[pivot, pivot] = 1
            for column in range(size):
                pivot_row[column] = both[pivot, column] * scale
            for column in range(pivot + 1):
                inverses[index, pivot, column] = pivot_row[column]
            for row in range(pivot + 1, size):
                multiple = pivot_row[row]
                both[row, pivot] = 0
                for column in range(size):
                    both[row, column] -= multiple * pivot_row[column]
    return inverses
