"""The sparse variational posterior of Titsias (2009), from the moments of the training rows.

The function is φᵀu plus an independent remainder with the kernel K − Q. The data inform only the
standard normal u, by linear regression, and the remainder keeps its prior.
"""

import dataclasses
import math

import numpy as np

from widelimit._limit.inference.inducing import Spectrum
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit.stored import stored_by_name

_RESOLVED = 100 * float(np.finfo(np.float64).eps)  # Relative to the largest eigenvalue.


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class SparseSystem:
    """Answers as a `System` does, with the inducing inputs in place of the training inputs."""

    to_features: Array  # Shared by all targets' systems, and so stored once.
    informed: Array  # The root of the prior variance that the data remove from each feature.
    precisions: Array  # Each feature's eigenvalue, plus the noise.
    coefficients: Array
    regularization: float
    log_marginal_likelihood: float

    def mean(self, cross: Array) -> Array:
        return cross @ self.coefficients

    def whitened(self, cross: Array) -> Array:
        return (cross @ self.to_features) * self.informed

    def leverages(self, cross: Array) -> Array:
        """How far a training row of weight 1 at each test moves the mean towards its target."""
        return np.square(cross @ self.to_features) @ (1 / self.precisions)

    def caveat(self, option: str) -> str | None:
        if not self.regularization:
            return None
        return (
            "The rows do not determine the values at the inducing inputs in float64, so a "
            f"regularization of {self.regularization:.2g} was added to {option}. Give a larger "
            f"{option} to choose it yourself."
        )


def least_noise(spectrum: Spectrum) -> float:
    """With less, the rounding of the eigenvalues would matter."""
    eigenvalues = spectrum.eigenvalues
    return max(_RESOLVED * (eigenvalues[-1] or 1) - eigenvalues[0], 0) * spectrum.unit


def solve_sparse(spectrum: Spectrum, noise: float) -> SparseSystem:
    added = max(least_noise(spectrum) - noise, 0.0)
    relative = (noise + added) / spectrum.unit
    totals = spectrum.eigenvalues + relative
    with np.errstate(over="ignore", invalid="ignore"):
        weights = spectrum.products / totals[:, None]
        coefficients = spectrum.to_features @ weights * spectrum.sizes
    if not np.isfinite(coefficients).all():
        raise FloatRangeError("y is too large for this kernel in float64. Scale y down, or x up.")
    informed = np.sqrt(spectrum.eigenvalues / totals * spectrum.unit)
    bound = _bound(spectrum, weights, noise + added) if relative else -math.inf
    return SparseSystem(spectrum.to_features, informed, totals, coefficients, float(added), bound)


def _bound(spectrum: Spectrum, weights: Array, noise: float) -> float:
    """log N(y; 0, Q + noise) − tr(K − Q) / (2 noise), summed over the targets."""
    with np.errstate(over="ignore", divide="ignore"):
        residuals = np.maximum(spectrum.squares - (weights * spectrum.products).sum(axis=0), 0)
        misfit = np.square(np.sqrt(residuals) * spectrum.sizes / math.sqrt(noise)).sum()
        log_ratio = math.log(spectrum.unit) - math.log(noise)
        log_determinant = np.logaddexp(0, np.log(spectrum.eigenvalues) + log_ratio).sum()
        log_determinant += spectrum.rows * (math.log(2 * math.pi) + math.log(noise))
        trace = np.float64(spectrum.unexplained) * spectrum.unit / noise
        return -0.5 * float(misfit + len(spectrum.sizes) * (log_determinant + trace))
