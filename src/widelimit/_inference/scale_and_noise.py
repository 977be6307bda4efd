"""Chooses each target's scale and noise by marginal likelihood.

The model is y ~ N(0, a² (K + r I)), where K has a mean diagonal of 1. The noise variance is a² r,
and r is called the noise ratio. One eigendecomposition of K serves every r and every target.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._inference.inducing import Spectrum
from widelimit._inference.training import Rows, evidence_rows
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


class Modes(NamedTuple):
    """The eigenvalues of K / `prior`, how often each occurs, and y's squares along them."""

    eigenvalues: Array
    counts: Array
    energies: Array  # (eigenvalues, targets)
    prior: float
    unexplained: float = 0.0  # tr(K − Q) / prior, where a sparse fit has Q in place of K.

    def above(self, least: float) -> "Modes":
        kept = self.eigenvalues > least
        return Modes(self.eigenvalues[kept], self.counts[kept], self.energies[kept], *self[3:])


def exact_modes(kernel: Array, copies: NDArray[np.intp], rows: Rows) -> Modes:
    """For a subset of the `rows`, which lie at the `copies` of the kernel's rows."""
    chosen, weights = evidence_rows(copies.astype(float), rows, _SUBSET)
    roots = np.sqrt(weights)[:, None]
    matrix = kernel[np.ix_(copies[chosen], copies[chosen])] * roots * roots.T
    prior = float((matrix.diagonal() / len(chosen)).sum()) or 1.0
    with one_blas_thread():
        eigenvalues, vectors = np.linalg.eigh(matrix / prior)
        energies = np.square(vectors.T @ (roots * rows.targets[chosen]))
    return Modes(np.maximum(eigenvalues, 0), np.ones(len(chosen)), energies, prior)


def sparse_modes(spectrum: Spectrum) -> Modes:
    """For all rows. Their likelihood is then Titsias's bound."""
    kept = spectrum.eigenvalues > _RESOLVED * spectrum.eigenvalues[-1]
    eigenvalues = spectrum.eigenvalues[kept]
    energies = np.square(spectrum.products[kept]) / eigenvalues[:, None]
    rest = np.maximum(spectrum.squares - energies.sum(axis=0), 0)
    prior = (eigenvalues.sum() + spectrum.unexplained) / spectrum.rows or 1.0
    return Modes(
        np.append(eigenvalues, 0) / prior,
        np.append(np.ones(len(eigenvalues)), max(spectrum.rows - len(eigenvalues), 0)),
        np.vstack([energies, rest]) * np.square(spectrum.sizes),
        prior * spectrum.unit,
        spectrum.unexplained / prior,
    )


def likeliest_groups(
    modes: Modes, noise: Array | None, entries: int, pooled: bool, least_ratio: float
) -> list[Group]:
    """`noise` holds each target's known noise variance. `pooled` targets share their amplitude too.

    Each group will store that many `entries`.
    """
    if pooled:
        modes.energies[:] = modes.energies.mean(axis=1, keepdims=True)
    with one_blas_thread():
        if noise is None:
            ratios, squares, scores = _with_unknown_noise(modes)
            scores[ratios < least_ratio] = -np.inf
        else:
            ratios, squares, scores = _with_noise(modes.above(_RESOLVED), noise)
    root = math.sqrt(modes.prior)
    return [
        Group(columns, np.sqrt(squares[best, columns]) / root, ratios[best] * modes.prior)
        for best, columns in _grouped(scores, max(1, _FACTOR_ENTRIES // entries))
    ]


def _ratios(lowest_decade: int, modes: Modes) -> Array:
    highest = _HIGHEST_DECADE + math.ceil(math.log10(max(modes.unexplained, 1)))
    steps = np.arange(lowest_decade * _STEPS_PER_DECADE, highest * _STEPS_PER_DECADE + 1)
    return 10.0 ** (steps / _STEPS_PER_DECADE)


def _log_likelihoods(modes: Modes, ratios: Array, squares: Array) -> Array:
    """Up to a constant, for each ratio and target, at a² = `squares`."""
    variances = modes.eigenvalues + ratios[:, None]
    log_determinants = (np.log(variances) * modes.counts).sum(axis=1, keepdims=True)
    with np.errstate(over="ignore"):  # A hopeless ratio may score -inf.
        misfits = (1 / variances) @ modes.energies / squares
        misfits += modes.unexplained / np.where(ratios > 0, ratios, np.inf)[:, None]
    return -(misfits + log_determinants + modes.counts.sum() * np.log(squares)) / 2


def _with_unknown_noise(modes: Modes) -> tuple[Array, Array, Array]:
    """The ratios tried, and for each ratio and target the best a² and its log likelihood."""
    ratios = _ratios(_LOWEST_DECADE, modes)
    misfits = (1 / (modes.eigenvalues + ratios[:, None])) @ modes.energies
    constant = ~modes.energies.any(axis=0)  # Such a target says nothing of either number.
    squares = np.where(constant, 1, misfits / modes.counts.sum())
    scores = _log_likelihoods(modes, ratios, squares)
    scores[:, constant] = -1e-3 * np.abs(np.log(ratios / _RATIO_IF_CONSTANT))[:, None]
    return ratios, squares, scores


def _with_noise(modes: Modes, noise: Array) -> tuple[Array, Array, Array]:
    """As `_with_unknown_noise`, where a² r must equal `noise`. The first ratio is 0."""
    noisy = noise > _NEGLIGIBLE_NOISE
    lowest = _LOWEST_DECADE + math.floor(math.log10(noise[noisy].min(initial=1)))
    ratios = np.append(0, _ratios(lowest, modes))
    squares = np.ones((len(ratios), len(noise)))
    with np.errstate(over="ignore"):
        squares[1:, noisy] = noise[noisy] / ratios[1:, None]
    varying = modes.energies.any(axis=0)
    misfits = (1 / modes.eigenvalues) @ modes.energies[:, varying]
    squares[0, varying] = misfits / max(modes.counts.sum(), 1)
    if not len(modes.energies):  # The kernel is 0, so every ratio is as likely as any other.
        squares = np.minimum(squares, squares[-1])
    scores = _log_likelihoods(modes, ratios, squares)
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
