"""W₂² between a law, scaled to variance 1, and the standard normal: the cost of its shape alone.

Each function takes several replicates of one contrast's sums, and returns a value for each.
"""

import math

import numpy as np
from scipy import special

from widelimit._distance.marginals.histograms import OUTPUT_EDGES
from widelimit._networks.laws import Law
from widelimit._support.checks import Array
from widelimit._support.floats import ratio

_STEP = 0.2  # Of t. The inversion then sees the law within 2π / 0.2 = 31 deviations.
_REACHES = 10, 20, 40, 80  # t goes on to each in turn,
_NEGLIGIBLE = 1e-6  # until the characteristic function is this small.
_PLACES = np.arange(0.0, 15.0, 0.04)
_SCORES = np.arange(0.02, 5.5, 0.04)
_MASSES = 2 * 0.04 * np.exp(-(_SCORES**2) / 2) / math.sqrt(2 * math.pi)


def histogram_cost(counts: Array) -> Array:
    """From the correlation ρ of the monotone coupling with the normal: W² = 2 − 2ρ."""
    used = np.flatnonzero(counts[0])
    counts, edges = counts[:, used[0] : used[-1] + 1], OUTPUT_EDGES[used[0] : used[-1] + 2]
    masses = ratio(counts, counts.sum(axis=1, keepdims=True))
    scores = special.ndtri(np.pad(masses.cumsum(axis=1), [(0, 0), (1, 0)]).clip(1e-16, 1 - 1e-16))
    middles, lengths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    centred = middles - (masses @ middles)[:, None]
    variance = (masses * centred**2).sum(axis=1)
    normal_means = -np.diff(np.exp(-(scores**2) / 2)) / math.sqrt(2 * math.pi)
    # Rounding to a bin's middle adds a cost of its own, which Sheppard's correction takes out.
    rounding = ratio(masses @ lengths**2 / 12, variance)
    return 2 - 2 * ratio((centred * normal_means).sum(axis=1), np.sqrt(variance)) - rounding


def inverted_cost(moments: Array, bias: float, bias_law: Law, terms: float) -> Array:
    """For the bias plus the normalised sum of `terms` independent copies of the sampled sum.

    The characteristic function is inverted by Gil-Pelaez's formula.
    """
    moments = moments[:, moments[0, :, 0] > 0]
    masses = ratio(moments[..., 0], moments[..., 0].sum(axis=1, keepdims=True))
    v, fourth, sixth = (ratio(moments[..., order], moments[..., 0]) for order in (1, 2, 3))
    if not (unit := float(masses[0] @ v[0]) + bias**2):
        return np.zeros(len(moments))
    v, fourth, sixth, bias = v / unit, fourth / unit**2, sixth / unit**3, bias / math.sqrt(unit)
    mean = (masses * v).sum(axis=1, keepdims=True)

    cumulants = fourth - 3 * v**2, sixth - 15 * fourth * v + 30 * v**3

    def characteristic(t: Array, chosen: slice) -> Array:
        parts = (each[chosen] for each in (masses, v, mean, *cumulants))
        logarithm = _log_characteristic(t * t / terms, *parts)
        return np.exp(terms * logarithm) * bias_law.characteristic(bias * t)

    for reach in _REACHES:
        t = np.arange(_STEP / 2, reach, _STEP)
        if has_decayed := np.abs(characteristic(t[-len(t) // 4 :], slice(1))).max() < _NEGLIGIBLE:
            break
    function = characteristic(t, slice(None))
    # A law with an atom or an edge would make the inversion ring. A little noise smooths it.
    noise = 0.0 if has_decayed else (5 / reach) ** 2
    variance = mean + bias**2 + noise
    excess = function * np.exp(-noise * t * t / 2) - np.exp(-variance * t * t / 2)
    places = _PLACES / np.sqrt(np.maximum(variance, 1e-300))
    tails = special.ndtr(-places) - excess @ (
        np.sin(np.outer(t, _PLACES)) * (_STEP / np.pi / t[:, None])
    )
    scores = np.maximum.accumulate(-special.ndtri(tails.clip(1e-13, 0.5)), axis=1)
    moved = [np.interp(_SCORES, z, y - z) for z, y in zip(scores, places, strict=True)]
    return np.square(moved) @ _MASSES


def _log_characteristic(
    squares: Array, masses: Array, v: Array, mean: Array, kappa4: Array, kappa6: Array
) -> Array:
    """At t² = `squares`, for a mixture of bins that each follow their Edgeworth series."""
    first = kappa4[..., None] * squares**2 / 24
    series = first - kappa6[..., None] * squares**3 / 720 + first * first / 2
    # Relative to the Gaussian's, term by term, since for a wide network the two nearly cancel.
    # The terms that are linear in the exponent have mean 0.
    exponent = np.minimum((mean - v)[..., None] * squares / 2, 600)
    growth = np.expm1(exponent)
    relative = np.einsum("rb,rbt->rt", masses, growth - exponent + (growth + 1) * series)
    return np.minimum(np.log1p(np.maximum(relative, 1e-16 - 1)) - mean * squares / 2, 0)
