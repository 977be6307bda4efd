"""From a classifier's scores to probabilities, fitted to leave-one-out scores by log loss.

The probability of a class is proportional to softplus(score / softness) ** power. A small softness
with power 1 takes the scores for probabilities, as regression on one-hot labels makes them where
classes overlap. A large one gives the softmax, which suits classes that separate. Either way the
highest score has the highest probability.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from widelimit._inference.gaussian_process import Posterior
from widelimit._inference.sparse_system import SparseSystem
from widelimit._inference.system import System
from widelimit._inference.training import Rows, TrainingSet, random_rows
from widelimit._kernels import kernel_matrices
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner, spans

_MOST_ROWS = 2000
_SOFTNESSES = 10.0 ** np.linspace(-2, 0.5, 11)
_LEAST_POWER, _MOST_POWER = 1e-4, 1e3
_BLOCK = 256


class HeldOut(NamedTuple):
    """What the posterior would predict at some training rows, each without that row."""

    means: Array  # (rows, classes)
    labels: NDArray[np.intp]
    weights: Array


@dataclasses.dataclass(frozen=True)
class Link:
    softness: float
    power: float

    def __call__(self, scores: Array) -> Array:
        return special.softmax(self.power * _log_softplus(scores / self.softness), axis=1)


def fit_link(scores: Array, labels: NDArray[np.intp], weights: Array) -> Link:
    from scipy import optimize

    # As in Platt's scaling, one imagined row of each class keeps the probabilities from 0 and 1.
    rows, classes = np.maximum(weights, 1).sum(), scores.shape[1]
    targets = (rows * np.equal.outer(labels, np.arange(classes)) + 1) / (rows + classes)

    def best(softness: float) -> tuple[float, Link]:
        logits = _log_softplus(scores / softness)

        def slope(power: float) -> float:  # The log loss is convex in the power.
            errors = special.softmax(power * logits, axis=1) - targets
            return float(weights @ (errors * logits).sum(axis=1))

        if slope(_LEAST_POWER) >= 0:
            power = _LEAST_POWER
        elif slope(_MOST_POWER) <= 0:
            power = _MOST_POWER
        else:
            power = optimize.brentq(slope, _LEAST_POWER, _MOST_POWER)
        losses = -(targets * special.log_softmax(power * logits, axis=1)).sum(axis=1)
        return round(weights @ losses / weights.sum(), 9), Link(float(softness), power)

    with one_blas_thread():
        return min(map(best, _SOFTNESSES), key=lambda found: found[0])[1]


def exactly_held_out(fitted: Posterior, scale: float, runner: Runner) -> HeldOut:
    """For a posterior whose targets are one-hot labels, less 1 / classes, over `scale`.

    Leaving out a whole input has a closed form (Rasmussen and Williams, 2006, section 5.4.2). The
    other rows at that input are then put back, since a test may repeat a training input too.
    """
    data, system = fitted._data, fitted._system
    assert isinstance(data, TrainingSet) and isinstance(system, System)
    inputs, classes = random_rows(len(data.x), _MOST_ROWS), data.means.shape[1]
    noise = fitted.noise_variance + fitted.regularization
    blocks = [inputs[span] for span in spans(len(inputs), _BLOCK)]
    parts = Runner(runner.workers).map(system.leave_one_out, blocks, "Calibrating")
    residuals, variances = map(np.concatenate, zip(*parts, strict=True))

    shares = data.means[inputs] * scale + 1 / classes
    at, labels = np.nonzero(shares > 1e-9)
    averages, totals = data.means[inputs[at]], data.counts[inputs[at]]
    weights = totals * shares[at, labels]
    removed = np.minimum(weights, 1)
    others = np.where(totals - removed > 1e-9 * totals, totals - removed, 0)
    own = (np.equal.outer(labels, np.arange(classes)) - 1 / classes) / scale
    means, variances = averages - residuals[at], np.maximum(variances[at] - noise / totals, 0)
    pull = totals[:, None] * averages - removed[:, None] * own - others[:, None] * means
    spread = np.where(others * variances > 0, others * variances + noise, np.inf)
    return HeldOut(means + (variances / spread)[:, None] * pull, labels, weights)


def sparsely_held_out(fitted: Posterior, rows: Rows, scale: float, runner: Runner) -> HeldOut:
    """The mean is a ridge regression, so a row's leverage says how much it predicts itself.

    The `rows` hold the targets before their division by `scale`.
    """
    system, some = fitted._system, rows.take(random_rows(len(rows.x), _MOST_ROWS))
    assert isinstance(system, SparseSystem)
    (cross,) = kernel_matrices(fitted.net, some.x, fitted._data.x, (fitted.kernel,), runner)
    with one_blas_thread():
        means, leverages = system.mean(cross), system.leverages(cross)
    leverages = np.minimum(np.minimum(some.all_weights, 1) * leverages, 1 - 1e-12)[:, None]
    means = (means - leverages * some.targets / scale) / (1 - leverages)
    return HeldOut(means, some.targets.argmax(axis=1), some.all_weights)


def _log_softplus(values: Array) -> Array:
    return np.where(values < -30, values, np.log(np.logaddexp(0, np.maximum(values, -30))))
