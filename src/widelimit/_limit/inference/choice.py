"""Chooses a network for a table by its leave-one-out error.

`tune` maximises the marginal likelihood, which trusts the noise to be Gaussian. On class labels
that chose networks which predicted worse than the default, and on quantities it did no better.

Each feature also gets a weight variance of its own in the first layer, which is automatic relevance
determination. That makes too many settings for a simplex, so the search follows gradients.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy import linalg

from widelimit._limit.inference.subsets import counted_rows, whole_copies, with_rare_rows
from widelimit._limit.inference.training import Rows
from widelimit._limit.inference.tuning import at_depth
from widelimit._limit.kernels import kernel_matrices
from widelimit._networks import MLP, Network
from widelimit._networks.activations import activation
from widelimit._networks.graph.rescaling import mean_variances, with_gaussian_laws, with_variances
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.constancy import is_constant
from widelimit._support.errors import FloatRangeError
from widelimit._support.parallel import SERIAL, Runner, checkpoint

SETTINGS = ("depth", "activation", "weight_variance", "bias_variance")
# Activations and depths. One rbf layer has the Gaussian kernel, and deep ReLU layers a rough one.
_FAMILIES = (("relu", 1), ("relu", 3), ("relu", 8), ("erf", 1), ("erf", 3), ("rbf", 1))
_FIRST_GUESS = 2.0, 0.3, 0.1
_LEAST_VARIANCES, _MOST_VARIANCE = (1e-2, 1e-3), 1e2
# Labels jump at a class's edge. With little noise a smooth kernel would overshoot there.
_LEAST_NOISE, _LEAST_LABEL_NOISE = 1e-8, 1e-2
_MOST_LOG_SCALE = 6.0
_SCALE_SPREAD = 0.25  # The prior deviation of a feature's log scale. More overfits small tables.
_ROWS_TO_COMPARE, _ROWS_TO_REFINE, _ROWS_TO_SCREEN = 500, 1000, 4000
_FEWEST_DISTINCT = 0.2  # If a smaller share of the rows differ, the features are discrete.
_MOST_TRIALS = 30
_STEP = 1e-6


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """A network, for inputs whose features are multiplied by `scales`."""

    net: Network
    scales: Array | None = None
    rows: int = 0  # The number that it was chosen on.
    least_ratio: float = 0.0  # Of the noise that the fit may choose to the kernel's mean diagonal.

    def inputs(self, x: Array) -> Array:
        return x if self.scales is None else x * self.scales


def choose_network(
    net: Network, rows: Rows, runner: Runner, *, kernel: str, kept: Collection[str], labels: bool
) -> Choice:
    """`net` with the best `SETTINGS`, apart from those that must be `kept`."""
    rows = _sample(_without_copies(_sample(rows, _ROWS_TO_SCREEN, labels)), _ROWS_TO_REFINE, labels)
    few, nets = _sample(rows, _ROWS_TO_COMPARE, labels), _families(net, kept)
    scaled = isinstance(net, MLP) and rows.x.shape[1] > 1
    point = np.concatenate([np.log(_FIRST_GUESS), np.zeros(rows.x.shape[1] * scaled)])
    fixed = "weight_variance" in kept, "bias_variance" in kept
    least = _LEAST_LABEL_NOISE if labels else _LEAST_NOISE
    searches = [_Search(each, kernel, fixed, few, point, least) for each in nets]
    threads = Runner(runner.workers, progress=runner.progress)
    best = min(threads.map(_Search.run, searches, "Tuning"), key=lambda found: found.loss)
    if len(few.x) < len(rows.x):
        best = _Search(
            best.net, kernel, fixed, rows, best.point, least, Runner(runner.workers)
        ).run()
    scales = np.exp(best.point[3:]) if scaled else None
    return Choice(best.net, scales, len(rows.x), least if labels else 0.0)


def _sample(rows: Rows, most: int, labels: bool) -> Rows:
    """Unusual targets are drawn more often, and weigh less in return.

    A rare class keeps its weight: the search only has to learn what sets the class apart.
    """
    chosen, stands_for = with_rare_rows(rows.targets, rows.all_weights, most)
    rows = rows.take(chosen)
    if labels:
        return rows
    return dataclasses.replace(rows, weights=rows.all_weights * stands_for / stands_for.max())


def _without_copies(rows: Rows) -> Rows:
    """No weight is above 1. Rows that repeat by chance stand once for each observation."""
    flat = rows.x.reshape(len(rows.x), -1)
    chosen, weights = counted_rows(flat, rows, fewest_distinct=_FEWEST_DISTINCT)
    ends = whole_copies(weights).cumsum()
    drawn = np.random.default_rng(0).choice(ends[-1], min(_ROWS_TO_SCREEN, ends[-1]), replace=False)
    order = np.searchsorted(ends, drawn, side="right")
    return dataclasses.replace(rows.take(chosen[order]), weights=np.minimum(weights[order], 1))


def _families(net: Network, kept: Collection[str]) -> list[Network]:
    if not isinstance(net, MLP):
        return [net]
    by_layer = any(name in kept and isinstance(getattr(net, name), tuple) for name in SETTINGS[2:])
    found = (
        dataclasses.replace(
            net if "depth" in kept or by_layer else at_depth(net, depth, "depth"),
            activation=net.activation if "activation" in kept else activation(name),
        )
        for name, depth in _FAMILIES
    )
    return list(dict.fromkeys(found))


class _Found(NamedTuple):
    loss: float
    net: Network
    point: Array


@dataclasses.dataclass(frozen=True)
class _Search:
    """A point holds the logarithms of the weight, bias and noise variances, then of the scales.

    The noise is relative to the kernel's mean diagonal.
    """

    net: Network
    kernel: str
    kept: tuple[bool, bool]  # The weight variance, and the bias variance.
    rows: Rows
    start: Array
    least_noise: float = _LEAST_NOISE
    runner: Runner = SERIAL

    def run(self) -> _Found:
        from scipy import optimize

        targets = _standardised(self.rows)
        if not targets.size:  # Constant targets favour no network.
            return _Found(0, self._net(self.start), self.start)
        lowest = *_LEAST_VARIANCES, self.least_noise
        bounds = [(math.log(each), math.log(_MOST_VARIANCE)) for each in lowest]
        bounds += itertools.repeat((-_MOST_LOG_SCALE, _MOST_LOG_SCALE), len(self.start) - 3)
        with one_blas_thread():
            found = optimize.minimize(
                self._loss,
                self.start,
                args=(targets,),
                jac=True,
                method="L-BFGS-B",
                bounds=bounds,
                options={"maxfun": _MOST_TRIALS, "ftol": 1e-4, "gtol": 1e-4},
            )
        return _Found(found.fun, self._net(found.x), found.x)

    def _net(self, point: Array) -> Network:
        variances = np.where(self.kept, mean_variances(self.net), np.exp(point[:2]))
        return with_variances(self.net, *variances.tolist())

    def _matrix(self, point: Array, extra: tuple[float, float] = (0, 0)) -> Array:
        """The kernel, with an `extra` feature on each side if there are scales."""
        x, x2 = self.rows.x, None
        if len(point) > 3:
            stretch = math.sqrt(1 + 1 / x.shape[1])  # Undoes the extra feature's share of fan-in.
            sides = (np.c_[x * np.exp(point[3:]), np.full(len(x), each)] for each in extra)
            x, x2 = (stretch * each for each in sides)
        x2 = None if extra[0] == extra[1] else x2
        # Other laws have nearly the same kernel, at a far higher cost.
        net = with_gaussian_laws(self._net(point))
        if isinstance(net, MLP):  # It must take the extra feature.
            net = dataclasses.replace(net, input_features=None)
        (matrix,) = kernel_matrices(net, x, x2, (self.kernel,), self.runner)
        return matrix

    def _loss(self, point: Array, targets: Array) -> tuple[float, Array]:
        """With the prior on the scales, for each target and row; and its gradient."""
        checkpoint()
        gradient = np.zeros(len(point))
        try:
            matrix = self._matrix(point)
            weights = self.rows.all_weights
            loss, pull, gradient[2] = _leave_one_out(matrix, point[2], targets, weights)
            for index in np.flatnonzero(np.logical_not(self.kept)):
                moved = self._matrix(point + _STEP * (np.arange(len(point)) == index))
                gradient[index] = np.vdot(pull, moved - matrix) / _STEP
            if len(point) > 3:
                gradient[3:] = self._scale_gradient(point, matrix, pull)
        except (FloatRangeError, np.linalg.LinAlgError):  # The search then steps back.
            return 1e3, np.zeros(len(point))
        loss += np.square(point[3:] / _SCALE_SPREAD).sum() / 2
        gradient[3:] += point[3:] / _SCALE_SPREAD**2
        return loss / targets.size, gradient / targets.size

    def _scale_gradient(self, point: Array, matrix: Array, pull: Array) -> Array:
        """Two more kernels give the gradient in every feature's scale.

        To first order, an extra feature with the values a and b at two rows adds
        P (a − b)² + R a² + Rᵀ b² to their kernel. Probes with a = b and with b = 0 find P and R.
        """
        x = self.rows.x * np.exp(point[3:])
        step = _STEP * (float(np.square(x).mean()) or 1)
        probe = math.sqrt(step)
        both, one = ((self._matrix(point, (probe, b)) - matrix) / step for b in (probe, 0))
        apart = pull * (one + one.T - both) / 2
        return 4 * ((pull * one).sum(axis=1) @ np.square(x) - (x * (apart @ x)).sum(axis=0))


def _standardised(rows: Rows) -> Array:
    """The targets that vary, with mean 0 and variance 1, times the roots of the weights."""
    targets, weights = rows.targets[:, ~is_constant(rows.targets)], rows.all_weights
    targets = targets / np.abs(targets).max(axis=0)
    targets = (targets - weights @ targets / weights.sum()) * np.sqrt(weights)[:, None]
    return targets / np.sqrt(np.square(targets).mean(axis=0))


def _leave_one_out(
    matrix: Array, log_noise: float, targets: Array, weights: Array
) -> tuple[float, Array, float]:
    """Minus the Gaussian log likelihood of the errors, and its gradients in the kernel and noise.

    With P the inverse covariance, row i's error is (P y)_i / P_ii (Rasmussen and Williams, 2006,
    section 5.4.2).
    """
    count, roots = len(matrix), np.sqrt(weights)
    size = float(matrix.diagonal() @ (weights / count)) or 1.0
    scaling, noise = np.outer(roots, roots / size), math.exp(log_noise)
    factor = np.linalg.cholesky(matrix * scaling + noise * np.eye(count))
    inverse = np.triu(linalg.lapack.dpotri(factor.T)[0])
    inverse += np.triu(inverse, 1).T
    solved, precisions = inverse @ targets, inverse.diagonal()[:, None]
    errors = solved / precisions
    squares = float(np.square(errors).sum())
    freedom = count * max(targets.shape[1] - 1, 1)  # One-hot labels have one column to spare.
    half = inverse * np.sqrt((np.square(errors) / precisions).sum(axis=1))
    cross = inverse @ (errors / precisions) @ solved.T
    pull = (half @ half.T - (cross + cross.T) / 2) * (freedom / squares)
    by_noise = noise * np.trace(pull)
    # The loss ignores the scale of the whole covariance, so a larger `size` acts as more noise.
    pull[np.diag_indices(count)] += by_noise / count
    return freedom / 2 * math.log(squares / targets.size), pull * scaling, by_noise
