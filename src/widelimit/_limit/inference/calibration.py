"""From a classifier's scores to probabilities, fitted to leave-one-out scores by log loss.

The probability of a class is proportional to softplus(score / softness) ** power. A small softness
with power 1 takes the scores for probabilities, as regression on one-hot labels makes them where
classes overlap. A large one gives the softmax, which suits classes that separate. Either way the
highest score has the highest probability.

A rare class has scores near 0 that say much in small differences, so they are first stretched and
shifted, as in Platt's scaling.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit._limit.inference.gaussian_process import Posterior
from widelimit._limit.inference.sparse import SparseSystem
from widelimit._limit.inference.subsets import with_rare_rows
from widelimit._limit.inference.system import System
from widelimit._limit.inference.training import Indices, Rows, TrainingSet
from widelimit._limit.kernels import kernel_matrices
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner, spans
from widelimit.stored import stored_by_name

_MOST_ROWS = 2000  # Each held-out score costs as much as a test's variance.
_MOST_SCREENED_ROWS = 30_000  # A sparse fit scores this many, to find the telling ones among them.
_RARE_SHARE = 0.1  # Of the commonest class's weight.
_FEWEST_RARE_ROWS = 5  # Fewer held-out scores say too little about a class.
# Beside a rare class's own slope and shift, a smaller power only opens a long, flat valley.
_LEAST_CORRECTED_POWER = 0.5
_STEPS_TO_COMPARE = 15  # Of L-BFGS, for each softness.
_STEPS_TO_REFINE = 60  # For the best of them.
_LEAST_STRETCH = 1e-3  # In softnesses for each deviation of the scores. It keeps their order.
_SOFTNESSES = 10.0 ** np.linspace(-2, 0.5, 11)  # From clipped scores to nearly the softmax.
_POWER_RANGE = (1e-4, 1e3)  # From equal odds to certainty.
_ROUNDING = 1e-9  # A smaller share of an input's weight is none.
_EXPONENTIAL_BELOW = -30  # There the softplus is the exponential, to rounding.
_BLOCK = 256  # The held-out rows in one thread's task.


@stored_by_name
class HeldOut(NamedTuple):
    """What the posterior would predict at some training rows, each without that row."""

    means: Array  # (rows, classes)
    labels: Indices
    weights: Array


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Link:
    softness: float
    power: float
    slopes: Array | float = 1.0
    shifts: Array | float = 0.0

    def corrected(self, scores: Array) -> Array:
        return self.slopes * scores + self.shifts

    def logits(self, scores: Array) -> Array:
        return self.power * _log_softplus(self.corrected(scores) / self.softness)


def rare_classes(rows: Rows) -> tuple[int, ...]:
    """For `rows` whose targets are one-hot labels."""
    weights = rows.weights @ rows.targets
    counts = np.maximum(rows.weights, 1) @ rows.targets
    is_rare = (weights < _RARE_SHARE * weights.max()) & (counts >= _FEWEST_RARE_ROWS)
    return tuple(np.flatnonzero(is_rare).tolist())


def fit_link(scores: Array, labels: Indices, weights: Array, rare: tuple[int, ...]) -> Link:
    # As in Platt's scaling, one imagined row of each class keeps the probabilities from 0 and 1.
    rows, classes = np.maximum(weights, 1).sum(), scores.shape[1]
    targets = (rows * np.equal.outer(labels, np.arange(classes)) + 1) / (rows + classes)
    loss = _LogLoss(scores, targets, weights / weights.sum())
    with one_blas_thread():
        softnesses = _SOFTNESSES[::2] if rare else _SOFTNESSES
        links = [loss.best_power(float(softness)) for softness in softnesses]
        if rare:
            links = [loss.corrected(link, list(rare), _STEPS_TO_COMPARE) for link in links]
        best = min(links, key=lambda link: round(loss.of(link), 9))
        return loss.corrected(best, list(rare), _STEPS_TO_REFINE) if rare else best


class _LogLoss(NamedTuple):
    scores: Array
    targets: Array
    weights: Array  # They sum to 1.

    def of(self, link: Link) -> float:
        logs = special.log_softmax(link.logits(self.scores), axis=1)
        return -float(self.weights @ (self.targets * logs).sum(axis=1))

    def best_power(self, softness: float) -> Link:
        from scipy import optimize

        logits = _log_softplus(self.scores / softness)

        def slope(power: float) -> float:  # The log loss is convex in the power.
            errors = special.softmax(power * logits, axis=1) - self.targets
            return float(self.weights @ (errors * logits).sum(axis=1))

        least, most = _POWER_RANGE
        if slope(least) >= 0:
            return Link(softness, least)
        return Link(softness, most if slope(most) <= 0 else optimize.brentq(slope, least, most))

    def corrected(self, start: Link, rare: list[int], steps: int) -> Link:
        """`start` with a better power, and a better slope and shift for each `rare` class."""
        from scipy import optimize

        classes, centres = self.scores.shape[1], self.weights @ self.scores[:, rare]
        spreads = np.sqrt(self.weights @ np.square(self.scores[:, rare] - centres))
        spreads[spreads == 0] = 1
        standard = (self.scores[:, rare] - centres) / spreads
        arguments, weights = self.scores / start.softness, self.weights[:, None]
        # The loss's curvature in a class's parameters is about its share, which sets their units.
        shares = (self.weights @ self.targets)[rare]
        share_of_others = 1 - (self.weights @ self.targets).max()
        units = np.sqrt(share_of_others / np.r_[share_of_others, shares, shares])

        def loss(point: Array) -> tuple[float, Array]:
            point = point * units
            power, (stretches, levels) = point[0], point[1:].reshape(2, -1)
            arguments[:, rare] = stretches * standard + levels
            logits = _log_softplus(arguments)
            logs = special.log_softmax(power * logits, axis=1)
            errors = weights * (np.exp(logs) - self.targets)
            slopes = np.exp(special.log_expit(arguments[:, rare]) - logits[:, rare])
            by_argument = power * errors[:, rare] * slopes
            by_stretch, by_level = (by_argument * standard).sum(axis=0), by_argument.sum(axis=0)
            gradient = np.r_[(errors * logits).sum(), by_stretch, by_level]
            value = -float((weights * self.targets * logs).sum())
            return value / share_of_others, gradient * units / share_of_others

        slopes, shifts = (np.full(classes, each) for each in (start.slopes, start.shifts))
        own = np.r_[slopes[rare] * spreads, slopes[rare] * centres + shifts[rare]] / start.softness
        lowest = np.r_[_LEAST_CORRECTED_POWER, np.repeat([_LEAST_STRETCH, -np.inf], len(rare))]
        first = np.maximum(np.r_[start.power, own], lowest) / units
        bounds, options = optimize.Bounds(lowest / units, np.inf), {"maxfun": steps}
        result = optimize.minimize(
            loss, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        found = result.x * units
        stretches, levels = found[1:].reshape(2, -1) * start.softness
        slopes[rare], shifts[rare] = stretches / spreads, levels - stretches / spreads * centres
        return Link(start.softness, float(found[0]), slopes, shifts)


def exactly_held_out(fitted: Posterior, offset: Array, scale: float, runner: Runner) -> HeldOut:
    """For a posterior whose targets are one-hot labels, less `offset`, over `scale`.

    Leaving out a whole input has a closed form (Rasmussen and Williams, 2006, section 5.4.2). The
    other rows at that input are then put back, since a test may repeat a training input too.
    """
    data, system = fitted._data, fitted._system
    assert isinstance(data, TrainingSet) and isinstance(system, System)
    noise, classes = fitted.noise_variance + fitted.regularization, data.means.shape[1]
    scores = data.means - system.coefficients * (noise / data.counts / system.deviations)[:, None]
    inputs, stands_for = with_rare_rows(np.c_[data.means, scores], data.counts, _MOST_ROWS)
    blocks = [inputs[span] for span in spans(len(inputs), _BLOCK)]
    parts = Runner(runner.workers).map(system.leave_one_out, blocks, "Calibrating")
    residuals, variances = map(np.concatenate, zip(*parts, strict=True))

    shares = data.means[inputs] * scale + offset
    at, labels = np.nonzero(shares > _ROUNDING)
    averages, totals = data.means[inputs[at]], data.counts[inputs[at]]
    weights = totals * shares[at, labels]
    removed = np.minimum(weights, 1)
    others = np.where(totals - removed > _ROUNDING * totals, totals - removed, 0)
    own = (np.equal.outer(labels, np.arange(classes)) - offset) / scale
    means, variances = averages - residuals[at], np.maximum(variances[at] - noise / totals, 0)
    pull = totals[:, None] * averages - removed[:, None] * own - others[:, None] * means
    spread = np.where(others * variances > 0, others * variances + noise, np.inf)
    return HeldOut(means + (variances / spread)[:, None] * pull, labels, weights * stands_for[at])


def sparsely_held_out(
    fitted: Posterior, rows: Rows, offset: Array, scale: float, runner: Runner
) -> HeldOut:
    """The mean is a ridge regression, so a row's leverage says how much it predicts itself.

    The `rows` hold one-hot labels. The posterior's targets are those less `offset`, over `scale`.
    """
    system = fitted._system
    assert isinstance(system, SparseSystem)
    screened, stands_for = with_rare_rows(rows.targets, rows.weights, _MOST_SCREENED_ROWS)
    rows = rows.take(screened)
    weights, means = rows.weights * stands_for, fitted._mean(rows.x, runner)
    chosen, stands_for = with_rare_rows(np.c_[rows.targets, means], weights, _MOST_ROWS)
    some = rows.take(chosen)
    (cross,) = kernel_matrices(fitted.net, some.x, fitted._data.x, (fitted.kernel,), runner)
    with one_blas_thread():
        leverages = system.leverages(cross)
    leverages = np.minimum(np.minimum(some.weights, 1) * leverages, 1 - 1e-12)[:, None]
    means = (means[chosen] - leverages * (some.targets - offset) / scale) / (1 - leverages)
    return HeldOut(means, some.targets.argmax(axis=1), weights[chosen] * stands_for)


def _log_softplus(values: Array) -> Array:
    softplus = np.logaddexp(0, np.maximum(values, _EXPONENTIAL_BELOW))
    return np.where(values < _EXPONENTIAL_BELOW, values, np.log(softplus))
