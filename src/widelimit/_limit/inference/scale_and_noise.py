"""Chooses each target's scale and noise by marginal likelihood.

The model is y ~ N(0, a² (K + r I)), where K has a mean diagonal of 1. The noise variance is a² r,
and r is called the noise ratio. One eigendecomposition of K serves every r and every target.
On many rows that would cost far more than the fit, so the likelihood is the product of those of
neighbourhoods. Every row still counts, and with its nearest neighbours.
"""

import math
from typing import NamedTuple

import numpy as np

from widelimit._limit.inference.sparse import Spectrum
from widelimit._limit.inference.subsets import counted_rows, neighbourhoods, whole_copies
from widelimit._limit.inference.training import Indices, Rows, TrainingSet
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, warn_accuracy
from widelimit._support.parallel import Runner

_NEIGHBOURS = 1000  # The rows in one eigendecomposition.
_STEPS_PER_DECADE = 10  # The noise ratio is chosen on a grid.
_LOWEST_DECADE = -10  # Just above the eigenvalues that float64 resolves.
_HIGHEST_DECADE = 1  # With ten times as much noise, a few rows show no signal.
_ROWS_PER_RATIO = 100  # Many rows resolve a weak signal, so the highest ratio grows with them.
_RATIO_IF_CONSTANT = 1e-6  # A constant target says nothing, and leans faintly to this one.
_RESOLVED = 1e-11  # Smaller eigenvalues of K are mostly rounding.
_NEGLIGIBLE_NOISE = 1e-200  # Relative to a target's variance.
_FACTOR_ENTRIES = 2**28  # In the Cholesky factors of all groups together.
_SIGNIFICANT_GAIN = 5.0  # In log likelihood, for a free scale. Chance gives it once in 600 tables.
_DECISIVE_GAIN = 10.0  # Beyond it, the network's own scale covered 63% to 83% of a noisy sine.
_MISJUDGED = 4.0  # With noise variances this far apart, a significant gain is enough.
_UNNOTICED_NOISE = 1e-6  # Relative to the targets' mean square.
_HARMLESS_LOSS = 2.0  # Of log likelihood, for a target that shares its ratio with others.


class Group(NamedTuple):
    """Targets that share a noise ratio, and so one factorisation. Both are for the given K."""

    columns: Indices
    amplitudes: Array
    ratio: float


class Modes(NamedTuple):
    """The eigenvalues of K / `prior`, how often each occurs, and y's squares along them."""

    eigenvalues: Array
    counts: Array
    energies: Array  # (eigenvalues, targets)
    prior: float
    unexplained: float = 0.0  # tr(K − Q) / prior, where a sparse fit has Q in place of K.

    @classmethod
    def joined(cls, parts: list["Modes"]) -> "Modes":
        """Those of independent groups of rows."""
        counts = np.concatenate([part.counts for part in parts])
        prior = sum(part.prior * (part.counts.sum() / counts.sum()) for part in parts) or 1.0
        eigenvalues = np.concatenate([part.eigenvalues * (part.prior / prior) for part in parts])
        return cls(eigenvalues, counts, np.vstack([part.energies for part in parts]), prior)


def exact_modes(kernel: Array, data: TrainingSet, rows: Rows, runner: Runner) -> Modes:
    """For the targets of `rows`, whose distinct inputs are those of `data` and of `kernel`."""
    counted, weights = counted_rows(data.copies.astype(float), rows)
    at, targets = data.copies[counted], rows.targets[counted]
    totals, means = np.bincount(at, weights), np.zeros((len(data.x), targets.shape[1]))
    np.add.at(means, at, targets * (weights / totals[at])[:, None])

    def modes_of(inputs: Indices) -> Modes:
        roots = np.sqrt(totals[inputs])[:, None]
        matrix = kernel[np.ix_(inputs, inputs)] * roots * roots.T
        prior = float((matrix.diagonal() / len(inputs)).sum())
        eigenvalues, vectors = np.linalg.eigh(matrix / (prior or 1))
        energies = np.square(vectors.T @ (roots * means[inputs]))
        return Modes(np.maximum(eigenvalues, 0), np.ones(len(inputs)), energies, prior)

    groups = neighbourhoods(data.x, _NEIGHBOURS)
    with one_blas_thread():
        parts = list(Runner(runner.workers).map(modes_of, groups, "Choosing the noise"))
        # Targets at one input differ by noise alone, so their scatter has the eigenvalue 0.
        if repeats := int(whole_copies(weights).sum()) - len(data.x):
            scatter = weights @ np.square(targets - means[at])
            parts.append(Modes(np.zeros(1), np.full(1, repeats), scatter[None], 0.0))
    return Modes.joined(parts)


def sparse_modes(spectrum: Spectrum) -> Modes:
    """For all rows. Their likelihood is then Titsias's bound."""
    kept = spectrum.eigenvalues > _RESOLVED * spectrum.eigenvalues[-1]
    eigenvalues = spectrum.eigenvalues[kept]
    energies = np.square(spectrum.products[kept]) / eigenvalues[:, None]
    rest = np.maximum(spectrum.squares - energies.sum(axis=0), 0)
    prior = (eigenvalues.sum() + spectrum.unexplained) / spectrum.count or 1.0
    return Modes(
        np.append(eigenvalues, 0) / prior,
        np.append(np.ones(len(eigenvalues)), max(spectrum.count - len(eigenvalues), 0)),
        np.vstack([energies, rest]) * np.square(spectrum.sizes),
        prior * spectrum.unit,
        spectrum.unexplained / prior,
    )


def likeliest_groups(
    modes: Modes,
    entries: int,
    noise: Array | None,
    least_ratio: float,
    pooled: bool,
    least_noise: Array | None = None,
) -> list[Group]:
    """Each group will store that many `entries`. `pooled` targets share their amplitude too.

    `noise` holds each target's variance if it is known. Otherwise the two floors apply.
    """
    if pooled:
        modes.energies[:] = modes.energies.mean(axis=1, keepdims=True)
    with one_blas_thread():
        if noise is None:
            ratios, squares, scores = with_unknown_noise(modes, least_noise)
            scores[ratios < least_ratio] = -np.inf
        else:
            ratios, squares, scores = _with_noise(modes, noise)
    root = math.sqrt(modes.prior)
    return [
        Group(columns, np.sqrt(squares[best, columns]) / root, float(ratios[best] * modes.prior))
        for best, columns in _grouped(scores, max(1, _FACTOR_ENTRIES // entries))
    ]


def noise_and_kernel_scale(modes: Modes, unit: float) -> tuple[float, float]:
    """One noise variance and one a² for all targets, from the `modes` of y / `unit`.

    a² is 1, unless the data plainly reject it. A prior that is too small takes signal for noise and
    gives too narrow a band, and one that is too large takes noise for signal.
    """
    from scipy import optimize

    with np.errstate(over="ignore", invalid="ignore"):
        energies = modes.energies.mean(axis=1, keepdims=True)
        energies *= np.square(unit / np.sqrt(modes.prior))
        most = float(energies.sum() + modes.unexplained + 1)  # No likelier ratio lies above this.
        if not np.isfinite(most * modes.prior):
            raise FloatRangeError("y is too large to choose its noise in float64. Scale y down.")
    targets, modes = modes.energies.shape[1], modes._replace(energies=energies)

    def loss(decade: float) -> float:
        return -_log_likelihoods(modes, np.full(1, 10.0**decade), np.ones((1, 1))).item()

    step = 1 / _STEPS_PER_DECADE
    with one_blas_thread():
        start = min(np.arange(_LOWEST_DECADE, math.log10(most) + step, step), key=loss)
        found = optimize.minimize_scalar(loss, bounds=(start - step, start + step))
        ratios, squares, scores = with_unknown_noise(modes)
    best, own = scores.argmax(), float(10.0**found.x)
    scale, free = float(squares[best, 0]), float(ratios[best] * squares[best, 0])
    gain = targets * (scores.max() + found.fun) if energies.any() else 0.0
    unnoticed = _UNNOTICED_NOISE * float(energies.sum() / modes.counts.sum())
    low, high = sorted((own, free))
    needed = _SIGNIFICANT_GAIN if high > _MISJUDGED * low else _DECISIVE_GAIN
    if gain > needed and high > unnoticed:
        return free * modes.prior, scale
    return own * modes.prior, 1.0


def _ratios(lowest_decade: int, modes: Modes) -> Array:
    reach = max(modes.unexplained, modes.counts.sum() / _ROWS_PER_RATIO, 1)
    highest = _HIGHEST_DECADE + math.ceil(math.log10(reach))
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


def with_unknown_noise(modes: Modes, least: Array | None = None) -> tuple[Array, Array, Array]:
    """The ratios tried, and for each ratio and target the best a² and its log likelihood."""
    ratios = _ratios(_LOWEST_DECADE, modes)
    misfits = (1 / (modes.eigenvalues + ratios[:, None])) @ modes.energies
    constant = ~modes.energies.any(axis=0)  # Such a target says nothing of either number.
    squares = np.where(constant, 1, misfits / modes.counts.sum())
    if least is not None:
        squares = np.maximum(squares, least / ratios[:, None])
    scores = _log_likelihoods(modes, ratios, squares)
    scores[:, constant] = -1e-3 * np.abs(np.log(ratios / _RATIO_IF_CONSTANT))[:, None]
    return ratios, squares, scores


def _with_noise(modes: Modes, noise: Array) -> tuple[Array, Array, Array]:
    """As `with_unknown_noise`, where a² r must equal `noise`. The first ratio is 0."""
    kept = modes.eigenvalues > _RESOLVED
    modes = Modes(modes.eigenvalues[kept], modes.counts[kept], modes.energies[kept], *modes[3:])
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


def _grouped(scores: Array, most: int) -> list[tuple[int, Indices]]:
    """Each group's ratio and columns. Targets give up their best ratio only to save memory."""
    losses = scores.max(axis=0) - scores
    groups: list[tuple[int, Indices]]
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
