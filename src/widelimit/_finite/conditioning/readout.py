"""Bayesian linear regression on given features: the last layer, integrated out.

Rows are divided by their noise's deviation, so the targets have the covariance Φ Φᵀ + I. With more
rows than features, Φᵀ Φ + I is factored instead. Arrays have a leading axis of networks.
"""

import dataclasses
import math

import numpy as np

from widelimit._finite.conditioning.hidden import Floats
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled

_LOOP_SIZE = 40  # Up to here a plain loop factors a matrix faster than products of its blocks.


@dataclasses.dataclass(frozen=True, eq=False)
class Readout:
    features: Floats  # Φ
    whitener: Floats  # L⁻¹, where L Lᵀ is Φ Φᵀ + I or Φᵀ Φ + I.
    weights: Floats  # Their posterior mean, (features, targets).
    residuals: Floats  # y − Φ·weights, which is also α = (Φ Φᵀ + I)⁻¹ y.

    @classmethod
    def fit(cls, features: Floats, targets: Floats) -> "Readout":
        by_rows = features.shape[1] <= features.shape[2]
        gram = features @ features.mT if by_rows else features.mT @ features
        np.einsum("nii->ni", gram)[...] += 1
        whitener = inverse_cholesky(gram)
        if by_rows:
            residuals = whitener.mT @ (whitener @ targets)
            return cls(features, whitener, features.mT @ residuals, residuals)
        weights = whitener.mT @ (whitener @ (features.mT @ targets))
        return cls(features, whitener, weights, targets - features @ weights)

    @property
    def _by_rows(self) -> bool:
        return self.features.shape[1] <= self.features.shape[2]

    def log_likelihood(self) -> Array:
        """log N(y; 0, Φ Φᵀ + I) without its powers of 2π. It is −inf where Φ overflowed."""
        misfit = sum(np.einsum("nij,nij->n", each, each) for each in (self.weights, self.residuals))
        log_root = np.log(np.einsum("nii->ni", self.whitener)).sum(axis=1)
        return np.fmax(self.weights.shape[2] * log_root - misfit / 2, -np.inf)

    def gradient(self) -> Floats:
        """Of the log likelihood in Φ: (α αᵀ − targets·(Φ Φᵀ + I)⁻¹) Φ."""
        inverse = self.whitener.mT @ self.whitener
        inverse *= -self.weights.shape[2]
        gradient = inverse @ self.features if self._by_rows else self.features @ inverse
        _add_product(gradient, self.residuals, np.ascontiguousarray(self.weights.mT))
        return gradient

    def predict(self, features: Array) -> tuple[Array, Array]:
        """The means (networks, tests, targets) and variances (networks, tests) at new features."""
        if self._by_rows:
            explained = features @ self.features.mT @ self.whitener.mT
            variances = np.vecdot(features, features) - np.vecdot(explained, explained)
        else:
            whitened = features @ self.whitener.mT
            variances = np.vecdot(whitened, whitened)
        return features @ self.weights, np.maximum(variances, 0)


@compiled
def _add_product(total: Floats, left: Floats, right: Floats) -> None:
    """total += left @ right, for which NumPy is slow when there are few targets to sum over."""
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
    """The row operations that turn each matrix into Lᵀ turn the identity into L⁻¹."""
    size, real = matrices.shape[1], matrices.dtype.type
    inverses = np.zeros_like(matrices)
    both, pivot_row = np.empty((size, size), matrices.dtype), np.empty(size, matrices.dtype)
    for index in range(len(matrices)):
        # The identity's columns take the place of those that have been eliminated.
        both[:] = matrices[index]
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
