"""Chooses a network for a table by its leave-one-out error.

`tune` maximises the marginal likelihood, which trusts the noise to be Gaussian. On class labels
that chose networks which predicted worse than the default, and on quantities it did no better.

Each feature also gets a weight variance of its own in the first layer, which is automatic relevance
determination. That makes too many settings for a simplex, so the search follows gradients.
"""

import dataclasses
import functools
import math
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from widelimit._limit.inference.sparse import Inducing
from widelimit._limit.inference.subsets import counted_rows, whole_copies, with_rare_rows
from widelimit._limit.inference.training import Rows
from widelimit._limit.inference.tuning import at_depth, plain_stack
from widelimit._limit.kernels import kernel_matrices
from widelimit._networks import MLP, Network
from widelimit._networks.activations import activation
from widelimit._networks.graph.rescaling import mean_variances, with_gaussian_laws, with_variances
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.floats import is_constant
from widelimit._support.parallel import SERIAL, Runner, checkpoint

ARCHITECTURE = ("depth", "activation")
VARIANCES = ("weight_variance", "bias_variance")
# Activations and depths. One rbf layer has the Gaussian kernel, and deep ReLU layers a rough one.
_FAMILIES = (("relu", 1), ("relu", 3), ("relu", 8), ("erf", 1), ("erf", 3), ("rbf", 1))
_FIRST_GUESS = (2.0, 0.3, 0.1)  # Of the weight, bias and noise variances.
_VARIANCE_RANGES = ((1e-2, 1e2), (1e-3, 1e2), (1e-8, 1e2))  # For standardised features.
_LEAST_LABEL_NOISE = 1e-2  # With less, a smooth kernel overshoots where the labels jump.
_MOST_LOG_SCALE = 6.0  # The prior stops a scale long before. This only bounds a trial step.
_SCALE_SPREAD = 0.25  # The prior deviation of a feature's log scale. More overfits small tables.
_ROWS_TO_COMPARE = 500  # For each family.
_ROWS_TO_REFINE = 1000  # For the best of them.
_ROWS_TO_SCREEN = 4000  # For copies.
_FEWEST_DISTINCT = 0.2  # If a smaller share of the rows differ, the features are discrete.
_SEARCH_LIMITS = {"maxfun": 30, "ftol": 1e-4, "gtol": 1e-4}  # Each trial takes five kernels.
_FAILED_LOSS = 1e3  # Above any real one, so the search steps back.
_STEP = 1e-6  # Of finite differences.
_BITS = 24  # Of the features and targets that the search sees.
# A point holds the logarithms of the `VARIANCES`, of the noise ratio, and of the features' scales.
_NOISE = len(VARIANCES)
_SCALES = slice(_NOISE + 1, None)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """Marginal likelihood chooses each target's scale, and its noise unless that is given."""

    classify: bool = False  # Whether y holds labels. They share their scale and their noise.
    kernel: str = "nngp"
    noise_variance: ArrayLike | None = None
    inducing: Inducing = None
    tune: bool = False
    kept: Collection[str] = ()  # The network's settings that tuning must leave alone.


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """A network, for inputs whose features are multiplied by `scales`."""

    net: Network
    scales: Array | None = None
    rows: int = 0  # The number that it was chosen on.
    least_ratio: float = 0.0  # Of the noise that the fit may choose to the kernel's mean diagonal.

    def inputs(self, x: Array) -> Array:
        return x if self.scales is None else x * self.scales


def choose_network(net: Network, rows: Rows, settings: Settings, runner: Runner) -> Choice:
    """`net` with the best `ARCHITECTURE` and `VARIANCES`, apart from those that must be kept."""
    labels, features = settings.classify, rows.x.shape[1]
    rows = dataclasses.replace(rows, targets=_rounded(rows.targets, rows.weights))
    rows = _sample(_without_copies(_sample(rows, _ROWS_TO_SCREEN, labels)), _ROWS_TO_REFINE, labels)
    rows = dataclasses.replace(rows, x=_rounded(rows.x))
    few = _sample(rows, _ROWS_TO_COMPARE, labels)
    scaled = rows.x.ndim == 2 and features > 1 and plain_stack(net)
    start = np.concatenate([np.log(_FIRST_GUESS), np.zeros(features if scaled else 0)])
    searches = [_LeaveOneOut(each, settings, few) for each in _families(net, settings.kept)]
    threads = Runner(runner.workers, progress=runner.progress)
    results = threads.map(lambda search: search.minimum(start), searches, "Tuning")
    _, net, point = min(results, key=lambda result: result[0])
    if len(few.x) < len(rows.x):
        _, net, point = _LeaveOneOut(net, settings, rows, Runner(runner.workers)).minimum(point)
    scales = np.exp(point[_SCALES]) if scaled else None
    return Choice(net, scales, len(rows.x), _LEAST_LABEL_NOISE if labels else 0.0)


def _rounded(values: Array, weights: Array | None = None) -> Array:
    """To `_BITS` binary digits of a typical row's largest entry, or of the range if that is less.

    Standardised data differs in its last digits with the units that it came in. Where the loss is
    flat, the search would magnify that difference until it ends at another network. For the same
    reason, `weights` must give the unit that repeated rows would.
    """
    sizes = np.abs(values).reshape(len(values), -1).max(axis=1)
    typical = np.quantile(sizes, 0.5, weights=weights, method="inverted_cdf")
    unit = min(typical, np.ptp(values, axis=0).max())
    shift = _BITS - math.frexp(max(unit, 1e-290 * sizes.max()))[1]  # The largest must not overflow.
    return np.ldexp(np.round(np.ldexp(values, shift)), -shift)


def _sample(rows: Rows, most: int, labels: bool) -> Rows:
    """Unusual targets are drawn more often, and weigh less in return.

    A rare class keeps its weight: the search only has to learn what sets the class apart.
    """
    chosen, stands_for = with_rare_rows(rows.targets, rows.weights, most)
    rows = rows.take(chosen)
    if labels:
        return rows
    return dataclasses.replace(rows, weights=rows.weights * stands_for / stands_for.max())


def _without_copies(rows: Rows) -> Rows:
    """No weight is above 1. Rows that repeat by chance stand once for each observation."""
    flat = rows.x.reshape(len(rows.x), -1)
    chosen, weights = counted_rows(flat, rows, fewest_distinct=_FEWEST_DISTINCT)
    ends = whole_copies(weights).cumsum()
    drawn = np.random.default_rng(0).choice(ends[-1], min(_ROWS_TO_SCREEN, ends[-1]), replace=False)
    order = np.searchsorted(ends, drawn, side="right")
    return dataclasses.replace(rows.take(chosen[order]), weights=np.minimum(weights[order], 1))


def _families(net: Network, kept: Collection[str]) -> list[Network]:
    if set(ARCHITECTURE) <= set(kept) or not (stack := plain_stack(net)):
        return [net]
    by_layer = any(name in kept and isinstance(getattr(stack, name), tuple) for name in VARIANCES)
    nets = (
        dataclasses.replace(
            stack if "depth" in kept or by_layer else at_depth(stack, depth, "depth"),
            activation=stack.activation if "activation" in kept else activation(name),
        )
        for name, depth in _FAMILIES
    )
    return list(dict.fromkeys(nets))


@dataclasses.dataclass(frozen=True)
class _LeaveOneOut:
    """The loss of one family of networks, as a function of a point."""

    net: Network
    settings: Settings
    rows: Rows
    runner: Runner = SERIAL

    def minimum(self, start: Array) -> tuple[float, Network, Array]:
        """The least loss near `start`, with its network and its point."""
        from scipy import optimize

        targets = _standardised(self.rows)
        if not targets.size:  # Constant targets favour no network.
            return 0, self._at(start, self.net), start
        bounds = np.full((len(start), 2), [-_MOST_LOG_SCALE, _MOST_LOG_SCALE])
        bounds[: len(_VARIANCE_RANGES)] = np.log(_VARIANCE_RANGES)
        if self.settings.classify:
            bounds[_NOISE, 0] = math.log(_LEAST_LABEL_NOISE)
        method = {"method": "L-BFGS-B", "jac": True, "bounds": bounds, "options": _SEARCH_LIMITS}
        with one_blas_thread():
            result = optimize.minimize(self.loss, start, (targets,), **method)
        return result.fun, self._at(result.x, self.net), result.x

    def loss(self, point: Array, targets: Array) -> tuple[float, Array]:
        """With the prior on the scales, for each target and row; and its gradient."""
        checkpoint()
        gradient, log_scales = np.zeros(len(point)), point[_SCALES]
        try:
            net, x = self._at(point, self._stand_in), self.rows.x
            x = x * np.exp(log_scales) if len(log_scales) else x
            matrix = self._matrix(net, x)
            loss, d_loss_d_kernel, gradient[_NOISE] = _leave_one_out(
                matrix, point[_NOISE], targets, self.rows.weights
            )
            for index, name in enumerate(VARIANCES):
                if name not in self.settings.kept:
                    nudged = point + _STEP * np.eye(1, len(point), index)[0]
                    moved = self._matrix(self._at(nudged, self._stand_in), x)
                    gradient[index] = np.vdot(d_loss_d_kernel, moved - matrix) / _STEP
            if len(log_scales):
                gradient[_SCALES] = self._scale_gradient(net, x, matrix, d_loss_d_kernel)
        except (FloatRangeError, np.linalg.LinAlgError):
            return _FAILED_LOSS, np.zeros(len(point))
        loss += np.square(log_scales / _SCALE_SPREAD).sum() / 2
        gradient[_SCALES] += log_scales / _SCALE_SPREAD**2
        return loss / targets.size, gradient / targets.size

    @functools.cached_property
    def _stand_in(self) -> Network:
        """It takes an extra feature. Other laws have nearly its kernel, at a far higher cost."""
        net = with_gaussian_laws(self.net)
        stack = plain_stack(net) if self.rows.x.ndim == 2 else None
        return dataclasses.replace(stack, input_features=None) if stack else net

    def _at(self, point: Array, net: Network) -> Network:
        is_kept = [name in self.settings.kept for name in VARIANCES]
        variances = np.where(is_kept, mean_variances(net), np.exp(point[:_NOISE]))
        return with_variances(net, *variances.tolist())

    def _matrix(self, net: Network, x: Array, extra: tuple[float, float] = (0, 0)) -> Array:
        """The kernel, with an `extra` feature on each side if there are scales."""
        x2 = None
        if isinstance(net, MLP) and x.shape[1] > 1:
            stretch = math.sqrt(1 + 1 / x.shape[1])  # Undoes the extra feature's share of fan-in.
            x, x2 = (stretch * np.column_stack([x, np.full(len(x), each)]) for each in extra)
        x2 = None if extra[0] == extra[1] else x2
        return kernel_matrices(net, x, x2, (self.settings.kernel,), self.runner)[0]

    def _scale_gradient(
        self, net: Network, x: Array, matrix: Array, d_loss_d_kernel: Array
    ) -> Array:
        """Two more kernels give the gradient in every feature's scale.

        To first order, an extra feature with the values a and b at two rows adds
        P (a − b)² + R a² + Rᵀ b² to their kernel. Probes with a = b and with b = 0 find P and R.
        """
        step = _STEP * (float(np.square(x).mean()) or 1)
        probe = math.sqrt(step)
        both, one = ((self._matrix(net, x, (probe, b)) - matrix) / step for b in (probe, 0))
        apart, alone = d_loss_d_kernel * (one + one.T - both) / 2, d_loss_d_kernel * one
        return 4 * (alone.sum(axis=1) @ np.square(x) - (x * (apart @ x)).sum(axis=0))


def _standardised(rows: Rows) -> Array:
    """The targets that vary, with mean 0 and variance 1, times the roots of the weights."""
    targets, weights = rows.targets[:, ~is_constant(rows.targets)], rows.weights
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
    d_kernel = (half @ half.T - (cross + cross.T) / 2) * (freedom / squares)
    d_noise = noise * np.trace(d_kernel)
    # The loss ignores the scale of the whole covariance, so a larger `size` acts as more noise.
    d_kernel[np.diag_indices(count)] += d_noise / count
    return freedom / 2 * math.log(squares / targets.size), d_kernel * scaling, d_noise
