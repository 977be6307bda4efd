"""What is kept of sampled features: enough for the law of u = Σ aⱼ φⱼ + b, in a fixed size.

Features come scaled so that the weights a have variance 1, and u has a variance near 1.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from widelimit._finite.sampling.shared import shared_sums
from widelimit._networks.affine import Laws
from widelimit._networks.graph.parameters import variates
from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array

BATCHES = 16  # Independent ones, for the jackknife.
_VARIANCE_BINS = 104
_BIN_RATIO = 1.25  # So the bins reach from 1e-5 to 1e5 of the mean variance.
_OUTPUT_BINS = 2048
_OUTPUT_REACH = math.asinh(300)  # The bins widen outwards, up to 300 deviations.
OUTPUT_EDGES = np.sinh(np.linspace(-_OUTPUT_REACH, _OUTPUT_REACH, _OUTPUT_BINS + 1))


@dataclasses.dataclass(frozen=True)
class Histograms:
    """Sums over draws, for each contrast. A stack of batches has one more axis in front."""

    # (contrasts, bins, 4). Draws are binned by v = Var(Σ aφ | φ). A bin has their number, and the
    # sums of their conditional moments of order 2, 4 and 6.
    moments: Array
    counts: Array  # (contrasts, bins): a histogram of u itself, between `OUTPUT_EDGES`.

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
        bins = (
            steps.clip(0, _VARIANCE_BINS - 1).astype(np.intp) + _VARIANCE_BINS * contrasts[:, None]
        )
        sums = self.moments.reshape(-1, 4)
        for order, values in enumerate((None, v.ravel(), fourth.ravel(), sixth.ravel())):
            sums[:, order] += np.bincount(bins.ravel(), values, len(sums))

    def add_outputs(self, contrasts: NDArray[np.intp], outputs: Array) -> None:
        """`outputs` are (draws, replicates)."""
        places = (np.arcsinh(outputs) / _OUTPUT_REACH + 1) * (_OUTPUT_BINS / 2)
        bins = places.clip(0, _OUTPUT_BINS - 1).astype(np.intp) + _OUTPUT_BINS * contrasts[:, None]
        np.add.at(self.counts.reshape(-1), bins.ravel(), 1.0)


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
