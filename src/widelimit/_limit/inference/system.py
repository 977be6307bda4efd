"""The linear system (K + noise I) α = y, regularised only as float64 demands.

Its Cholesky factor is computed in place and in blocks. On 4000 rows LAPACK's is no more than a
tenth faster. Through SciPy it holds the GIL, and so ignores Ctrl-C, throughout; through NumPy it
needs two more matrices in memory (benchmarks/own_numerics.py).
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from scipy import linalg

from widelimit._limit.inference.training import Indices, TrainingSet
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.parallel import Runner, checkpoint, spans
from widelimit._support.progress import progress_bar
from widelimit.stored import stored_by_name

_EPS = float(np.finfo(np.float64).eps)
# Limits on how far the kernel's rounding may move the mean, relative to the targets.
_STATED_ERROR = 1e-4  # Beyond it, a warning.
_SINGULAR_ERROR = 0.05  # Beyond it, noise is added.
_REGULARISED_ERROR = 1e-6  # What the added noise must reach.
TOO_LARGE = "y is too large for this kernel in float64. Scale y down, or x up."
_BLOCK = 256  # Enough columns for BLAS to run at full speed.
_MOST_ROWS = 1024  # In one thread's task.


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
            return noise_added("The training kernel is singular", self.regularization, option)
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


def noise_added(reason: str, regularization: float, option: str) -> str:
    return (
        f"{reason} in float64, so a regularization of {regularization:.2g} was added to {option}. "
        f"Give a larger {option} to choose it yourself."
    )


def factor_in_place(matrix: Array, deviations: Array, least_pivot: float, runner: Runner) -> bool:
    """Write L, with L Lᵀ = C, to the lower triangle of `matrix`; fail at a pivot too small.

    C has a unit diagonal, and C_ij = matrix_ij / (deviations_i deviations_j) above it. The entries
    above the diagonal are kept, so that a failed attempt can be repeated.
    """
    count, threads = len(matrix), Runner(runner.workers)
    blocks = spans(count, _BLOCK)
    show = runner.progress and len(blocks) > 1
    with one_blas_thread(), progress_bar("Factoring", len(blocks), show) as advance:
        for block in blocks:
            above = np.triu(_correlations(matrix, deviations, block, block), 1)
            done = matrix[block, : block.start]
            try:
                corner: Any = np.linalg.cholesky(above.T + np.eye(len(above)) - done @ done.T)
            except np.linalg.LinAlgError:
                return False
            if not corner.diagonal().min() ** 2 > least_pivot:
                return False
            np.copyto(matrix[block, block], corner, where=np.tri(len(corner), dtype=bool))
            solve = functools.partial(_factor_rows, matrix, deviations, block, corner)
            list(threads.map(solve, _even_spans(block.stop, count), "Factoring"))
            advance()
    return True


def forward_solve(factor: Array, rows: Array) -> Array:
    """Overwrite `rows` with rows L⁻ᵀ, for the L in the lower triangle of `factor`."""
    for block in spans(len(factor), _BLOCK):
        checkpoint()
        rest = rows[:, block] - rows[:, : block.start] @ factor[block, : block.start].T
        rows[:, block] = _divided(rest, factor[block, block], transposed=True)
    return rows


def backward_solve(factor: Array, rows: Array) -> Array:
    """Overwrite `rows` with rows L⁻¹."""
    for block in reversed(spans(len(factor), _BLOCK)):
        checkpoint()
        rest = rows[:, block] - rows[:, block.stop :] @ factor[block.stop :, block]
        rows[:, block] = _divided(rest, factor[block, block], transposed=False)
    return rows


def _even_spans(start: int, stop: int) -> list[slice]:
    """Row blocks for the threads. They ignore the number of workers, so rounding does too."""
    parts = 4 * -(-(stop - start) // (4 * _MOST_ROWS))
    size = max(_BLOCK // 2, -(-(stop - start) // max(parts, 1)))
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _correlations(matrix: Array, deviations: Array, rows: slice, columns: slice) -> Array:
    return matrix[rows, columns] / np.outer(deviations[rows], deviations[columns])


def _factor_rows(
    matrix: Array, deviations: Array, block: slice, corner: Array, rows: slice
) -> None:
    rest = _correlations(matrix, deviations, block, rows)
    rest -= matrix[block, : block.start] @ matrix[rows, : block.start].T
    matrix[rows, block] = _divided(rest.T, corner, transposed=True)


def _divided(rows: Array, corner: Array, *, transposed: bool) -> Array:
    """`rows` times the inverse of the lower triangle of `corner`, or of its transpose."""
    return linalg.blas.dtrsm(1.0, corner.T, rows, side=1, trans_a=not transposed, overwrite_b=1)
