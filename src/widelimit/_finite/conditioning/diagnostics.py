"""Whether chains have converged, by the definitions that ArviZ and Stan use.

SciPy has neither R̂ nor the effective sample size. ArviZ would be a dependency for just these three
functions, so it serves only the tests, as their oracle.

Draws have the shape (chains, draws, ...), and each result has the shape of the trailing axes.
"""

import math

import numpy as np
import scipy  # It loads `stats`, which is slow, on first use.
from scipy import fft, special

from widelimit._support.checks import Array
from widelimit._support.floats import ratio


def r_hat(draws: Array) -> Array:
    """The rank-normalised split R̂: the larger of that of the draws and of their spread."""
    halves = _split(draws)
    folded = np.abs(halves - np.median(halves, axis=(0, 1)))
    return np.maximum(
        _scale_reduction(_normal_scores(halves)), _scale_reduction(_normal_scores(folded))
    )


def bulk_ess(draws: Array) -> Array:
    """The effective sample size of the rank-normalised split chains."""
    return _ess(_normal_scores(_split(draws)))


def mean_standard_error(draws: Array) -> Array:
    """The Monte Carlo standard error of the mean."""
    return draws.std(axis=(0, 1), ddof=1) / np.sqrt(_ess(_split(draws)))


def _split(draws: Array) -> Array:
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


def _normal_scores(draws: Array) -> Array:
    ranks = scipy.stats.rankdata(draws.reshape(-1, *draws.shape[2:]), axis=0)
    return special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(draws.shape)


def _variances(draws: Array) -> tuple[Array, Array]:
    """The variance within a chain, and the same with the chains' differences included."""
    within = draws.var(axis=1, ddof=1).mean(axis=0)
    return within, within * (1 - 1 / draws.shape[1]) + draws.mean(axis=1).var(axis=0, ddof=1)


def _is_constant(draws: Array) -> Array:
    return np.ptp(draws, axis=(0, 1)) == 0


def _scale_reduction(draws: Array) -> Array:
    """1 for a constant, and infinite for chains that are stuck at different values."""
    within, whole = _variances(draws)
    return np.where(_is_constant(draws), 1.0, np.sqrt(ratio(whole, within, empty=np.inf)))


def _ess(draws: Array) -> Array:
    """Sums pairs of autocorrelations while they are positive, and makes them decrease (Geyer)."""
    chains, length = draws.shape[:2]
    within, whole = _variances(draws)
    padded = fft.next_fast_len(2 * length)
    spectrum = fft.rfft(draws - draws.mean(axis=1, keepdims=True), padded, axis=1)
    covariance = fft.irfft(np.square(np.abs(spectrum)).mean(axis=0), padded, axis=0) / length
    correlation = 1 - ratio(within - covariance[:length], whole)
    correlation[0] = 1
    count = max((length - 1) // 2, 1)
    even = correlation[: 2 * count : 2]
    pairs = even + correlation[1 : 2 * count : 2]
    summed = np.logical_and.accumulate(pairs > 0)
    summed[-1] = False
    time = 2 * (np.minimum.accumulate(pairs) * summed).sum(axis=0) - 1
    # The even lag of the first pair left out is added too, which helps antithetic chains.
    end = summed.sum(axis=0, keepdims=True)
    last, last_pair = (np.take_along_axis(each, end, axis=0)[0] for each in (even, pairs))
    time += np.where((last > 0) | (last_pair >= 0), last, 0)
    total = chains * length
    return np.where(_is_constant(draws), total, total / np.maximum(time, 1 / math.log10(total)))
