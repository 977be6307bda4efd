"""The posterior at a test row, as the mixture of sampled networks' Gaussian posteriors."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from widelimit._finite.conditioning.hidden import Floats
from widelimit._finite.conditioning.likelihood import Likelihood
from widelimit._finite.conditioning.results import Tests
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled
from widelimit._support.errors import FloatRangeError
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import Runner, checkpoint, spans
from widelimit.stored import stored_by_name

_BATCH_ENTRIES = 2**20
_BATCH_NANOSECONDS = 1e8
_MIXTURE_ENTRIES = 2**22
_NODES, _NODE_WEIGHTS = special.roots_hermitenorm(24)
_NODES, _NODE_WEIGHTS = _NODES[3:-3], _NODE_WEIGHTS[3:-3]  # The six left out weigh 1e-9 together.
_POINT_MASS = 1e-6  # The deviation given to a network that is certain, relative to the limit's.
_QUANTILE_TOLERANCE = 1e-6


@stored_by_name
class Batch(NamedTuple):
    """Some networks. Without `weights`, they are drawn from the prior whenever they are needed."""

    networks: int
    seed: np.random.SeedSequence
    weights: Floats | None = None


def batch_size(likelihood: Likelihood) -> int:
    by_time = _BATCH_NANOSECONDS / likelihood.nanoseconds
    return max(1, int(min(by_time, _BATCH_ENTRIES / likelihood.entries)))


def tests_at_once(networks: int, likelihood: Likelihood) -> int:
    return max(1, _MIXTURE_ENTRIES // (networks * likelihood.targets.shape[2]))


@dataclasses.dataclass(frozen=True)
class NetworkMixture:
    means: Array  # (networks, tests, targets)
    variances: Array  # (networks, tests, 1)
    log_likelihoods: Array

    @classmethod
    def at(
        cls, x: Array, likelihood: Likelihood, batches: list[Batch], runner: Runner
    ) -> "NetworkMixture":
        parts = runner.map(functools.partial(_components, likelihood, x), batches, "Networks")
        means, variances, logs = map(np.concatenate, zip(*parts, strict=True))
        if not (np.isfinite(means).all() and np.isfinite(variances).all()):
            raise FloatRangeError("A network's prediction overflows float64. Scale x or y down.")
        return cls(means, variances[..., None], logs)

    def second_moments(self, mean: Array) -> Array:
        """Each network's, about `mean`. They average to the mixture's variance."""
        return self.variances + np.square(self.means - mean)

    def displacements(
        self, tests: Tests, weights: Array, batches: int, workers: int | None
    ) -> Array:
        """As the methods' `displacements`, for networks with `weights` that sum to 1.

        The terms are the gaps between the two quantile functions at Gauss–Hermite nodes. A batch's
        estimate is the whole mixture's, moved by that batch's first-order influence on it.
        """
        found = np.zeros((*tests.mean.shape, batches, len(_NODES)))
        batch = np.arange(len(weights)) * batches // len(weights)

        def fill(row: int) -> None:
            scale = tests.deviation[row, 0]
            deviations = np.maximum(np.sqrt(self.variances[:, row, 0]) / scale, _POINT_MASS)
            for target, mean in enumerate(tests.mean[row]):
                checkpoint()
                means = (self.means[:, row, target] - mean) / scale
                _quantile_gaps(means, deviations, weights, batch, _NODES, found[row, target])

        list(Runner(workers).map(fill, np.flatnonzero(tests.deviation).tolist(), "Quantiles"))
        return found * np.sqrt(_NODE_WEIGHTS / _NODE_WEIGHTS.sum())


def _components(likelihood: Likelihood, x: Array, batch: Batch) -> tuple[Array, Array, Array]:
    layers, generator = likelihood.layers, np.random.default_rng(batch.seed)
    stored = batch.weights
    weights = layers.draw(batch.networks, generator) if stored is None else stored.astype(float)
    means = np.empty((batch.networks, len(x), likelihood.targets.shape[2]))
    variances = np.empty(means.shape[:2])
    at_once = max(16, _BATCH_ENTRIES // (len(weights) * max(layers.net.hidden)))
    with np.errstate(all="ignore"):  # The caller checks the results.
        passed = layers.forward(weights)
        readout = likelihood.readout(passed)
        fresh = [standard_normal(generator, (batch.networks, 1, n)) for n in layers.net.hidden]
        for rows in spans(len(x), at_once):
            checkpoint()
            features = layers.extend(weights, passed, x[rows], fresh)
            means[:, rows], variances[:, rows] = readout.predict(features)
        return means, variances, readout.log_likelihood()


@compiled
def _quantile_gaps(
    means: Array,
    deviations: Array,
    weights: Array,
    batch: NDArray[np.intp],
    nodes: Array,
    gaps: Array,
) -> None:
    """Newton's method on the logarithm of the nearer tail, inside a bracket that it bisects."""
    tails, previous = np.empty(len(means)), 0.0
    for node, z in enumerate(nodes):
        side = 1.0 if z > 0 else -1.0
        wanted = math.erfc(abs(z) / math.sqrt(2)) / 2
        own = means + z * deviations  # The mixture's quantile lies among those of its parts.
        low, high = own.min(), own.max()
        quantile, tail, density = min(max(z + previous, low), high), 0.0, 0.0
        for attempt in range(100):
            tail, density = 0.0, 0.0
            for i in range(len(means)):
                score = side * (quantile - means[i]) / (deviations[i] * math.sqrt(2))
                tails[i] = math.erfc(score) / 2
                tail += weights[i] * tails[i]
                density += weights[i] * math.exp(-score * score) / deviations[i]
            density /= math.sqrt(2 * math.pi)
            step = side * math.log(tail / wanted) * tail / density
            low, high = (quantile, high) if side * (tail - wanted) > 0 else (low, quantile)
            if abs(step) < _QUANTILE_TOLERANCE or high - low < _QUANTILE_TOLERANCE:
                break
            newton = low < quantile + step < high and attempt < 20
            quantile = quantile + step if newton else (low + high) / 2
        previous = quantile - z
        gaps[:, node] = previous
        if density > 0:
            influence = side * len(gaps) / density
            for i in range(len(means)):
                gaps[batch[i], node] += influence * weights[i] * (tails[i] - tail)
