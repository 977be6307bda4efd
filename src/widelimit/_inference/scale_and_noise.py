"""Chooses each target's scale and noise by marginal likelihood.

The model is y ~ N(0, a² (K + r I)), where K has a mean diagonal of 1. The noise variance is a² r,
and r is called the noise ratio. One eigendecomposition of K serves every r and every target.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import warn_accuracy

_SUBSET = 1000
_STEPS_PER_DECADE = 10
_LOWEST_DECADE, _HIGHEST_DECADE = -10, 1  # Of the noise ratio.
_RATIO_IF_CONSTANT = 1e-6
_RESOLVED = 1e-11  # Smaller eigenvalues of K are mostly rounding.
_NEGLIGIBLE_NOISE = 1e-200  # Relative to a target's variance.
_FACTOR_ENTRIES = 2**28  # In the Cholesky factors of all groups together.
_HARMLESS_LOSS = 2.0  # Of log likelihood, for a target that shares its ratio with others.


@dataclasses.dataclass(frozen=True)
class Group:
    """Targets that share a noise ratio, and so one factorisation. Both are for the given K."""

    columns: NDArray[np.intp]
    amplitudes: Array
    ratio: float


def likeliest_groups(
    kernel: Array, copies: NDArray[np.intp], y: Array, noise: Array | None, *, pooled: bool
) -> list[Group]:
    """For the columns of `y`, whose rows lie at the `copies` of the kernel's rows.

    `noise` holds each column's known noise variance. `pooled` columns share their amplitude too.
    """
    # A copied row would look like proof that there is no noise.
    rows = np.unique(np.column_stack([copies, y]), axis=0, return_index=True)[1]
    rows = np.random.default_rng(0).permutation(rows)[:_SUBSET]
    matrix = kernel[np.ix_(copies[rows], copies[rows])]
    prior = float((matrix.diagonal() / len(rows)).sum()) or 1.0
    with one_blas_thread():
        eigenvalues, modes = np.linalg.eigh(matrix / prior)
        energies = np.square(modes.T @ y[rows])
        if pooled:
            energies[:] = energies.mean(axis=1, keepdims=True)
        if noise is None:
            ratios, squares, scores = _with_unknown_noise(np.maximum(eigenvalues, 0), energies)
        else:
            resolved = eigenvalues > _RESOLVED
            ratios, squares, scores = _with_noise(eigenvalues[resolved], energies[resolved], noise)
    return [
        Group(columns, np.sqrt(squares[best, columns]) / math.sqrt(prior), ratios[best] * prior)
        for best, columns in _grouped(scores, max(1, _FACTOR_ENTRIES // kernel.size))
    ]


def _ratios(lowest_decade: int) -> Array:
    steps = np.arange(lowest_decade * _STEPS_PER_DECADE, _HIGHEST_DECADE * _STEPS_PER_DECADE + 1)
    return 10.0 ** (steps / _STEPS_PER_DECADE)


def _log_likelihoods(variances: Array, energies: Array, squares: Array) -> Array:
    """Up to a constant, for each ratio (a row of `variances`) and target, at a² = `squares`."""
    log_determinants = np.log(variances).sum(axis=1, keepdims=True)
    with np.errstate(over="ignore"):  # A hopeless ratio may score -inf.
        misfits = (1 / variances) @ energies / squares
    return -(misfits + log_determinants + len(energies) * np.log(squares)) / 2


def _with_unknown_noise(eigenvalues: Array, energies: Array) -> tuple[Array, Array, Array]:
    """The ratios tried, and for each ratio and target the best a² and its log likelihood."""
    ratios = _ratios(_LOWEST_DECADE)
    variances = eigenvalues + ratios[:, None]
    constant = ~energies.any(axis=0)  # Such a target says nothing of either number.
    squares = np.where(constant, 1, (1 / variances) @ energies / len(energies))
    scores = _log_likelihoods(variances, energies, squares)
    scores[:, constant] = -1e-3 * np.abs(np.log(ratios / _RATIO_IF_CONSTANT))[:, None]
    return ratios, squares, scores


def _with_noise(eigenvalues: Array, energies: Array, noise: Array) -> tuple[Array, Array, Array]:
    """As `_with_unknown_noise`, where a² r must equal `noise`. The first ratio is 0."""
    noisy = noise > _NEGLIGIBLE_NOISE
    lowest = _LOWEST_DECADE + math.floor(math.log10(noise[noisy].min(initial=1)))
    ratios = np.append(0, _ratios(lowest))
    squares = np.ones((len(ratios), len(noise)))
    with np.errstate(over="ignore"):
        squares[1:, noisy] = noise[noisy] / ratios[1:, None]
    varying = energies.any(axis=0)
    squares[0, varying] = (1 / eigenvalues) @ energies[:, varying] / max(len(energies), 1)
    if not len(energies):  # The kernel is 0, so every ratio is as likely as any other.
        squares = np.minimum(squares, squares[-1])
    scores = _log_likelihoods(eigenvalues + ratios[:, None], energies, squares)
    return ratios, squares, np.where((ratios > 0)[:, None] == noisy, scores, -np.inf)


def _grouped(scores: Array, most: int) -> list[tuple[int, NDArray[np.intp]]]:
    """Each group's ratio and columns. Targets give up their best ratio only to save memory."""
    losses = scores.max(axis=0) - scores
    groups: list[tuple[int, NDArray[np.intp]]]
    for allowed in (0.0, *(_HARMLESS_LOSS * 4.0 ** np.arange(12))):
        groups, left = [], np.arange(scores.shape[1])
        while len(left):
            served = losses[:, left] <= allowed
            columns = left[served[served.sum(axis=1).argmax()]]
            best = int(losses[::-1, columns].sum(axis=1).argmin())  # Of equals, the largest ratio.
            groups.append((len(losses) - 1 - best, columns))
            left = np.setdiff1d(left, columns)
        if len(groups) <= most:
            break
    if allowed > _HARMLESS_LOSS:
        warn_accuracy(
            "The targets differ in their share of noise, but with this many rows they must share "
            "it to save memory. Fit them one at a time."
        )
    return groups
