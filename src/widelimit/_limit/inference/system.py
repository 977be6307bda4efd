"""The linear system (K + noise I) α = y, exact or sparse, regularised only as float64 demands."""

import dataclasses
import math

import numpy as np

from widelimit._limit.inference.cholesky import backward_solve, factor_in_place, forward_solve
from widelimit._limit.inference.inducing import Spectrum
from widelimit._limit.inference.training import Indices, TrainingSet
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.parallel import Runner
from widelimit.stored import stored_by_name

_EPS = float(np.finfo(np.float64).eps)
# Limits on how far the kernel's rounding may move the mean, relative to the targets.
_STATED_ERROR = 1e-4  # Beyond it, a warning.
_SINGULAR_ERROR = 0.05  # Beyond it, noise is added.
_REGULARISED_ERROR = 1e-6  # What the added noise must reach.
TOO_LARGE = "y is too large for this kernel in float64. Scale y down, or x up."


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class System:
    """K + noise = D L Lᵀ D, where the diagonal D keeps inputs of any scale within range."""

    factor: Array  # L. The kernel is still above its diagonal.
    variances: Array  # The kernel's diagonal.
    deviations: Array  # D
    coefficients: Array  # D α, of shape (inputs, targets).
    regularization: float
    rounding_error: float  # Of the mean at a typical input, relative to the targets.
    worst_rounding_error: float  # At the largest input.
    log_marginal_likelihood: float

    def mean(self, cross: Array) -> Array:
        """For the kernel `cross` between tests and training inputs."""
        return (cross / self.deviations) @ self.coefficients

    def whitened(self, cross: Array) -> Array:
        """V with V Vᵀ = cross (K + noise)⁻¹ crossᵀ."""
        return forward_solve(self.factor, cross / self.deviations)

    def weights(self, cross: Array) -> Array:
        """cross (K + noise)⁻¹."""
        return backward_solve(self.factor, self.whitened(cross)) / self.deviations

    def leave_one_out(self, inputs: Indices) -> tuple[Array, Array]:
        """At these training inputs, the error and the noisy variance of the others' prediction."""
        units = np.equal.outer(inputs, np.arange(len(self.factor))).astype(float)
        precisions = np.square(forward_solve(self.factor, units)).sum(axis=1)
        deviations = self.deviations[inputs]
        errors = self.coefficients[inputs] * (deviations / precisions)[:, None]
        return errors, np.square(deviations) / precisions

    def caveat(self, option: str) -> str | None:
        """What the user should know, if anything. `option` names the noise."""
        if self.regularization:
            return _added("The training kernel is singular", self.regularization, option)
        if self.worst_rounding_error > _STATED_ERROR:
            return (
                "The training kernel is nearly singular: rounding may move the mean by "
                f"{self.worst_rounding_error:.1g} of the targets' size. Give a larger {option}."
            )
        return None


def solve_system(kernel: Array, data: TrainingSet, noise: float, runner: Runner) -> System:
    """Factor the training `kernel`, in its own memory."""
    variances = kernel.diagonal().copy()
    system = _attempt(kernel, variances, data, noise, 0.0, runner)
    if system and system.rounding_error <= _SINGULAR_ERROR:
        return system
    # The limit of vanishing noise is approached from above. Noise biases the mean, but too little
    # of it magnifies rounding, by as much as the targets lie outside the kernel's range.
    typical = float((variances / len(variances)).sum()) + noise
    added = 16 * _least_pivot(len(kernel)) * typical
    while True:
        system = _attempt(kernel, variances, data, noise, added, runner)
        if system and system.rounding_error <= _REGULARISED_ERROR:
            return system
        added *= min(2 * system.rounding_error / _REGULARISED_ERROR, 1e8) if system else 30


def _least_pivot(count: int) -> float:
    return 8 * _EPS * math.sqrt(count)


def _attempt(
    kernel: Array, variances: Array, data: TrainingSet, noise: float, added: float, runner: Runner
) -> System | None:
    noise += added
    deviations = np.hypot(np.sqrt(variances), np.sqrt(noise / data.counts))
    # Where the prior and the noise both vanish, an observation says nothing about the others.
    random = deviations > 0
    deviations[~random] = 1
    if not factor_in_place(kernel, deviations, _least_pivot(len(kernel)), runner):
        return None
    with np.errstate(over="ignore", invalid="ignore"), one_blas_thread():
        targets = np.ascontiguousarray(data.means.T) * random / deviations
        size = float(np.abs(targets).max()) or 1.0
        whitened = forward_solve(kernel, targets / size)
        misfit = np.square(size * np.linalg.norm(whitened))
        coefficients = backward_solve(kernel, whitened)
        # A prediction is a sum of these coefficients, times at most its input's deviation.
        spread = _EPS * np.linalg.norm(coefficients, axis=1).max()
        spread *= size / (np.abs(data.means[random]).max(initial=0) or 1)
        typical, worst = (
            spread * np.quantile(deviations[random], [0.5, 1]) if random.any() else (0, 0)
        )
        coefficients = size * coefficients.T
    if not np.isfinite(coefficients).all():
        raise FloatRangeError(TOO_LARGE)
    log_determinant = 2 * (np.log(kernel.diagonal()) + np.log(deviations))[random].sum()
    normaliser = len(targets) * (log_determinant + random.sum() * math.log(2 * math.pi))
    likelihood = -0.5 * float(misfit + normaliser) + _log_density_of_repeats(data, noise)
    if data.means[~random].any():
        likelihood = -math.inf
    return System(kernel, variances, deviations, coefficients, added, typical, worst, likelihood)


def _log_density_of_repeats(data: TrainingSet, noise: float) -> float:
    """Of the targets at repeated inputs, given their means. Without noise they must agree."""
    if noise == 0:
        return -math.inf if data.scatter else 0.0
    scatter = data.scatter / math.sqrt(noise)
    normaliser = (data.rows - len(data.x)) * (math.log(2 * math.pi) + math.log(noise))
    normaliser += float(np.log(data.counts).sum())
    return -0.5 * (scatter * scatter + data.means.shape[1] * normaliser)


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class SparseSystem:
    """The posterior of Titsias (2009), with the inducing inputs in place of the training inputs.

    The function is φᵀu plus an independent remainder with the kernel K − Q. The data inform only
    the standard normal u, by linear regression, and the remainder keeps its prior.
    """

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
        reason = "The rows do not determine the values at the inducing inputs"
        return _added(reason, self.regularization, option) if self.regularization else None


def solve_sparse(spectrum: Spectrum, noise: float) -> SparseSystem:
    added = max(spectrum.least_noise - noise, 0.0)
    relative = (noise + added) / spectrum.unit
    totals = spectrum.eigenvalues + relative
    with np.errstate(over="ignore", invalid="ignore"):
        weights = spectrum.products / totals[:, None]
        coefficients = spectrum.to_features @ weights * spectrum.sizes
    if not np.isfinite(coefficients).all():
        raise FloatRangeError(TOO_LARGE)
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
        log_determinant += spectrum.count * (math.log(2 * math.pi) + math.log(noise))
        trace = np.float64(spectrum.unexplained) * spectrum.unit / noise
        return -0.5 * float(misfit + len(spectrum.sizes) * (log_determinant + trace))


def _added(reason: str, regularization: float, option: str) -> str:
    return (
        f"{reason} in float64, so a regularization of {regularization:.2g} was added to {option}. "
        f"Give a larger {option} to choose it yourself."
    )
