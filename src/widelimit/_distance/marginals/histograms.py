"""What is kept of sampled features: enough for the law of u = Σ aⱼ φⱼ + b, in a fixed size.

Features come scaled so that the weights a have variance 1, and u has a variance near 1. The *cost*
of a law's shape is W₂² between the standard normal and that law, scaled to variance 1. It is found
from several replicates of one contrast's sums at once, with a value for each.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

from widelimit._finite.sampling.layerwise import shared_sums
from widelimit._networks.affine import Laws
from widelimit._networks.graph.forward import variates
from widelimit._networks.laws import LAWS, Law
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.jackknife import BATCHES, replicated_sums

MOST_REPLICATES = 256  # More last layers on one draw of the features add little.
_VARIANCE_BINS = 104
_BIN_RATIO = 1.25  # So the bins reach from 1e-5 to 1e5 of the mean variance.
_OUTPUT_BINS = 2048
_OUTPUT_REACH = math.asinh(300)  # The bins widen outwards, up to 300 deviations.
_OUTPUT_EDGES = np.sinh(np.linspace(-_OUTPUT_REACH, _OUTPUT_REACH, _OUTPUT_BINS + 1))

_STEP = 0.2  # Of t. The inversion then sees the law within 2π / 0.2 = 31 deviations.
_REACHES = 10, 20, 40, 80  # t goes on to each in turn,
_NEGLIGIBLE = 1e-6  # until the characteristic function is this small.
_PLACES = np.arange(0.0, 15.0, 0.04)
_SCORES = np.arange(0.02, 5.5, 0.04)
_MASSES = 2 * 0.04 * np.exp(-(_SCORES**2) / 2) / math.sqrt(2 * math.pi)


@dataclasses.dataclass(frozen=True)
class Histograms:
    """Sums over draws, for each contrast. A stack of batches has one more axis in front."""

    # (contrasts, bins, 4). Draws are binned by v = Var(Σ aφ | φ). A bin has their number, and the
    # sums of their conditional moments of order 2, 4 and 6.
    moments: Array
    counts: Array  # (contrasts, bins): a histogram of u itself, between `_OUTPUT_EDGES`.

    @classmethod
    def empty(cls, *shape: int) -> "Histograms":
        return cls(np.zeros((*shape, _VARIANCE_BINS, 4)), np.zeros((*shape, _OUTPUT_BINS)))

    def batch(self, index: int) -> "Histograms":
        return Histograms(self.moments[index % BATCHES], self.counts[index % BATCHES])

    def add(self, other: "Histograms") -> None:
        self.moments[...] += other.moments
        self.counts[...] += other.counts

    def add_moments(self, contrasts: NDArray[np.intp], features: Array, law: str) -> None:
        """`features` are (draws, terms, sums): a draw may hold many independent sums."""
        squares = features * features
        v = squares.sum(axis=1)
        fourth, sixth = 3 * v * v, 15 * v * v * v
        if law != "gaussian":
            kappa4 = LAWS[law].excess_kurtosis * np.einsum("dts,dts->ds", squares, squares)
            kappa6 = np.einsum("dts,dts,dts->ds", squares, squares, squares)
            fourth += kappa4
            sixth += 15 * kappa4 * v + LAWS[law].sixth_cumulant * kappa6
        steps = np.log(np.maximum(v, 1e-30)) / math.log(_BIN_RATIO) + _VARIANCE_BINS / 2
        bins = _bins(steps, _VARIANCE_BINS, contrasts)
        sums = self.moments.reshape(-1, 4)
        for order, values in enumerate((None, v.ravel(), fourth.ravel(), sixth.ravel())):
            sums[:, order] += np.bincount(bins, values, len(sums))

    def add_outputs(self, contrasts: NDArray[np.intp], outputs: Array) -> None:
        """`outputs` are (draws, replicates)."""
        places = (np.arcsinh(outputs) / _OUTPUT_REACH + 1) * (_OUTPUT_BINS / 2)
        np.add.at(self.counts.reshape(-1), _bins(places, _OUTPUT_BINS, contrasts), 1.0)

    def mean_variances(self) -> Array:
        """Of the sum over the weights, as (replicates, contrasts), from a stack of batches."""
        sums = replicated_sums(self.moments[..., :2].sum(axis=2))
        return ratio(sums[..., 1], sums[..., 0])

    def spreads(self) -> Array:
        """For each contrast about Var(v) / E(v)², from a stack of batches."""
        bins = self.moments.sum(axis=0)
        count, second, fourth, _ = bins.sum(axis=1).T
        between = ratio(bins[..., 1] ** 2, bins[..., 0]).sum(axis=1)
        return np.maximum(ratio(np.maximum(between, fourth / 3) * count, second**2) - 1, 0)


def _bins(places: Array, count: int, contrasts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Indices into all contrasts' histograms, laid end to end with `count` bins each."""
    return (places.clip(0, count - 1).astype(np.intp) + count * contrasts[:, None]).ravel()


def drawn_outputs(
    features: Array, laws: Laws, bias: Array, replicates: int, generator: np.random.Generator
) -> Array:
    """u for several last layers on each draw of `features`, whose biases have these deviations."""
    shape = len(features), replicates
    if laws.weights == "gaussian":
        lengths = np.sqrt(np.einsum("dt,dt->d", features, features))
        sums = lengths[:, None] * variates(generator, "gaussian", shape)
    else:
        sums = shared_sums(features[:, None], replicates, laws.weights, generator)[:, 0]
    return sums + bias[:, None] * variates(generator, laws.biases, shape) if bias.any() else sums


def histogram_cost(counts: Array) -> Array:
    """From the correlation ρ of the monotone coupling with the normal: W² = 2 − 2ρ."""
    used = np.flatnonzero(counts[0])
    counts, edges = counts[:, used[0] : used[-1] + 1], _OUTPUT_EDGES[used[0] : used[-1] + 2]
    masses = ratio(counts, counts.sum(axis=1, keepdims=True))
    scores = special.ndtri(np.pad(masses.cumsum(axis=1), [(0, 0), (1, 0)]).clip(1e-16, 1 - 1e-16))
    middles, lengths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    centred = middles - (masses @ middles)[:, None]
    variance = (masses * centred**2).sum(axis=1)
    normal_means = -np.diff(np.exp(-(scores**2) / 2)) / math.sqrt(2 * math.pi)
    # Rounding to a bin's middle adds a cost of its own, which Sheppard's correction takes out.
    rounding = ratio(masses @ lengths**2 / 12, variance)
    return 2 - 2 * ratio((centred * normal_means).sum(axis=1), np.sqrt(variance)) - rounding


def inverted_cost(
    moments: Array, bias: float, bias_law: Law, terms: float, thinning: float = 1.0
) -> Array:
    """For the bias plus the normalised sum of `terms` independent copies of the sampled sum.

    The characteristic function is inverted by Gil-Pelaez's formula. Each copy's own terms, given
    its variance, are `thinning` times as many as were sampled.
    """
    moments = moments[:, moments[0, :, 0] > 0]
    masses = ratio(moments[..., 0], moments[..., 0].sum(axis=1, keepdims=True))
    v, fourth, sixth = (ratio(moments[..., order], moments[..., 0]) for order in (1, 2, 3))
    if not (unit := float(masses[0] @ v[0]) + bias**2):
        return np.zeros(len(moments))
    v, fourth, sixth, bias = v / unit, fourth / unit**2, sixth / unit**3, bias / math.sqrt(unit)
    mean = (masses * v).sum(axis=1, keepdims=True)

    cumulants = (fourth - 3 * v**2) / thinning, (sixth - 15 * fourth * v + 30 * v**3) / thinning**2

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
