"""Chooses variances, and optionally the depth, by marginal likelihood."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.families import Model, arranged, limit_of
from widelimit._limit.inference.system import solve_system
from widelimit._limit.inference.training import KERNELS, TrainingSet, training_set
from widelimit._limit.kernels import kernel_diagonals, kernel_matrices
from widelimit._networks import MLP, Network
from widelimit._networks.graph import as_mlp, lower
from widelimit._networks.graph.lowering import vector_shape
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._networks.graph.rescaling import mean_variances, with_variances
from widelimit._networks.mlp import MAX_DEPTH
from widelimit._support import checks
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import FloatRangeError, InputError, warn_accuracy
from widelimit._support.parallel import Runner
from widelimit._support.progress import progress_bar
from widelimit._support.results import Result

# Weight, bias and noise variance. The last two move with the mean square of the targets.
_LOWEST = (1e-6, 1e-8, 1e-8)
_HIGHEST = (1e6, 1e3, 1e2)
_FIRST_STEPS = (0.4, 1.5, 1.5)  # In logarithms.
_TOLERANCE = 1e-3  # Of the log likelihood.
_ROUNDS = 4  # A simplex can collapse early, so the search restarts.
_LEAST_GAIN = 20 * _TOLERANCE  # A round that gains less is the last.
_TRIALS = 200  # In one round.
_EDGE = 0.1  # A logarithm this near the end of its range is taken to be held there.
_TARGET_RANGE = 1e140  # The square of y's size, times the variances tried, must fit in float64.
_MOST_DEPTHS = 1000
_NEW_WIDTH = 256  # For the layers that a network with none gains.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Tuning(Result):
    """The settings that `tune` found, for ``posterior(net, x, y, noise_variance=...)``.

    Attributes
    ----------
    net
        The network, with the chosen variances and depth. For a `TorchModel` it is the limit's
        network, which takes channels last.
    noise_variance
        In the squared units of y.
    log_marginal_likelihood
        At these settings: a local maximum.
    """

    net: Network
    noise_variance: float
    log_marginal_likelihood: float


def tune(
    net: Network | Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    depths: Iterable[int] | None = None,
    kernel: str = "nngp",
    noise_variance: float | None = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Tuning:
    """Maximise the marginal likelihood of `posterior` over the weight, bias and noise variances.

    The Nelder–Mead method searches their logarithms, from the best of `net`'s own variances and
    a coarse grid. It fits the posterior about 200 times for each depth. Layers of unequal variance
    keep their proportions. The prior mean is 0, so centre and scale `x` and `y` first.

    Parameters
    ----------
    net, x, y, kernel
        As for `posterior`.
    depths
        Up to 1000 numbers of hidden layers to compare, for an `MLP` or the same plain stack of
        layers. By default the depth is kept.
    noise_variance
        A known noise variance, which is then not tuned.
    workers, executor, progress
        The number of threads, an executor or Dask client for the kernels, and a progress bar.
    """
    net, layout = limit_of(net, x)
    data, runner = training_set(net, arranged(layout, x), y), Runner(workers, executor)
    kernel = checks.one_of(kernel, "kernel", KERNELS)
    if noise_variance is not None:
        noise_variance = checks.real(noise_variance, "noise_variance", minimum=0)
    nets = [net] if depths is None else _at_depths(net, data.x, depths)
    data.require_room()
    with progress_bar("Tuning", len(nets) * _TRIALS, progress) as advance:
        searches = (
            _NegativeLogEvidence(each, data, kernel, noise_variance, runner, advance)
            for each in nets
        )
        results = [search.maximum() for search in searches]
    best, caveat = max(results, key=lambda result: result[0].log_marginal_likelihood)
    if caveat:
        warn_accuracy(caveat)
    if layout:
        logging.getLogger("widelimit").warning(
            "The tuned network takes inputs of shape %s, with channels last, and not the module's "
            "layout.",
            data.x.shape[1:],
        )
    return best


@dataclasses.dataclass(frozen=True)
class _NegativeLogEvidence:
    """A point holds the logarithms of the weight, bias and, unless it is known, noise variance."""

    net: Network
    data: TrainingSet
    kernel: str
    noise: float | None
    runner: Runner
    advance: Callable[[], None]

    def maximum(self) -> tuple[Tuning, str | None]:
        """The likeliest settings, and what the user should know of them."""
        from scipy import optimize

        size, unit = 3 if self.noise is None else 2, self._unit
        lowest = np.log(_LOWEST[:size]) + np.log([1, min(unit, 1), unit][:size])
        highest = np.log(_HIGHEST[:size]) + np.log([1, max(unit, 1), unit][:size])
        weight_variance, bias_variance = mean_variances(self.net)
        grid = (
            {weight_variance, self._matching_weight_variance, 0.5, 1.0, 2.0, 4.0},
            {bias_variance, 0.02, 0.5 * unit},
            {0.01 * unit, 0.3 * unit},
        )
        starts = sorted(itertools.product(*grid[:size]))
        points = np.clip(np.log(np.maximum(starts, 1e-300)), lowest, highest)
        losses = [self._loss(point) for point in points]
        point, loss = points[np.argmin(losses)], min(losses)
        bounds = optimize.Bounds(lowest, highest)
        options: dict[str, Any] = {"fatol": _TOLERANCE, "xatol": math.inf, "maxfev": _TRIALS}
        for _ in range(_ROUNDS if loss < math.inf else 0):
            steps = np.diag(np.where(point > (lowest + highest) / 2, -1, 1) * _FIRST_STEPS[:size])
            options["initial_simplex"] = np.vstack([point, point + steps])
            step = optimize.minimize(
                self._loss, point, method="Nelder-Mead", bounds=bounds, options=options
            )
            gain, point, loss = loss - step.fun, step.x, step.fun
            if gain < _LEAST_GAIN:
                break
        result = self._fit(point)
        return result, self._caveat(result, point < lowest + _EDGE, point > highest - _EDGE)

    @functools.cached_property
    def _unit(self) -> float:
        """The mean square of the targets."""
        weighted = np.sqrt(self.data.counts)[:, None] * self.data.means
        length = np.hypot.reduce(weighted, axis=None, initial=self.data.scatter)
        size = float(length) / math.sqrt(self.data.rows * weighted.shape[1]) or 1.0
        if not 1 / _TARGET_RANGE < size < _TARGET_RANGE:
            raise FloatRangeError(f"y is of size {size:.1g}, too far from 1 to tune for. Scale it.")
        return size**2

    @functools.cached_property
    def _matching_weight_variance(self) -> float:
        """About where the prior is as large as the targets: elsewhere, all looks like noise."""
        nets = (with_variances(self.net, weight_variance, 0) for weight_variance in (1.9, 2.0))
        priors = (kernel_diagonals(net, self.data.x, (self.kernel,), self.runner) for net in nets)
        with contextlib.suppress(FloatRangeError):  # Too deep for any but the critical variance.
            low, high = (float(each.mean()) for (each,) in priors)
            if 0 < low < high:
                power = math.log(high / low) / math.log(2.0 / 1.9)
                return 2 * math.exp(min((math.log(self._unit) - math.log(high)) / power, 100))
        return 2.0

    def _fit(self, point: Array) -> Tuning:
        weight_variance, bias_variance, *tuned = np.exp(point).tolist()
        net = with_variances(self.net, weight_variance, bias_variance)
        noise = tuned[0] if self.noise is None else self.noise
        (matrix,) = kernel_matrices(net, self.data.x, None, (self.kernel,), self.runner)
        system = solve_system(matrix, self.data, noise, self.runner)
        return Tuning(
            net=net,
            noise_variance=noise + system.regularization,
            log_marginal_likelihood=system.log_marginal_likelihood,
        )

    def _loss(self, point: Array) -> float:
        self.advance()
        try:
            return -self._fit(point).log_marginal_likelihood
        except FloatRangeError:  # These variances take a deep network out of the range of float64.
            return math.inf

    def _caveat(self, result: Tuning, at_lowest: Flags, at_highest: Flags) -> str | None:
        if result.log_marginal_likelihood == -math.inf:
            raise InputError(
                "y is impossible for every variance tried, as when equal inputs have different "
                "targets and noise_variance is 0. Leave noise_variance out, and scale x and y."
            )
        within_reach = _LOWEST[0] < self._matching_weight_variance < _HIGHEST[0]
        if at_highest.any() or not within_reach:
            return (
                "The best variances may lie beyond the range that tune searches. "
                "Centre and scale x and y, and tune again."
            )
        if at_lowest[2:].any() and self.data.rows > len(self.data.x):
            return (
                "Repeated inputs with equal targets drove the noise variance to its floor. "
                "If they are copies, not separate measurements, drop them and tune again."
            )
        return None


def plain_stack(net: Network) -> MLP | None:
    """The MLP that `net` is on vectors, however it is written; or None if it is no plain stack."""
    if isinstance(net, MLP):  # It says more than its graph, such as an activation with no layer.
        return net
    with contextlib.suppress(InputError):  # It takes no vectors.
        graph = lower(net, shape := vector_shape(net))
        parameterizations = {node.op.parameterization for node in affine_nodes(graph)}
        if len(parameterizations) == 1 and (stack := as_mlp(graph)):
            return dataclasses.replace(stack, input_features=shape[0] if shape[0] > 1 else None)
    return None


def _at_depths(net: Network, x: Array, depths: Iterable[int]) -> list[Network]:
    stack = plain_stack(net) if x.ndim == 2 else None
    layers = (node.op for node in affine_nodes(lower(net, x.shape[1:])))
    kinds = {(each.weight_variance, each.bias_variance, each.trainable) for each in layers}
    if not stack or len(kinds) > 1:
        raise InputError(
            "depths needs an MLP on vectors, whose layers have the same variances and are trained "
            "alike. Otherwise call tune for each network, and compare the likelihoods."
        )
    if not isinstance(depths, Iterable) or not (
        depths := checks.at_most(depths, "depths", _MOST_DEPTHS)
    ):
        raise InputError(f"depths must be a list of depths, such as [1, 2, 4]; got {depths!r}.")
    return list(dict.fromkeys(at_depth(stack, depth, "depths") for depth in depths))


def at_depth(net: MLP, depth: int, name: str) -> MLP:
    """`net` with this many hidden layers, and its mean variances in each. `name` is for errors."""
    depth = checks.integer(depth, name, minimum=0, maximum=MAX_DEPTH)
    weight_variance, bias_variance = mean_variances(net)
    width = net.hidden[-1] if net.hidden else _NEW_WIDTH
    trained = set(net._for_each_layer(net.trainable))
    return dataclasses.replace(
        net,
        hidden=(*net.hidden, *[width] * depth)[:depth],
        weight_variance=weight_variance,
        bias_variance=bias_variance,
        trainable=trained.pop() if len(trained) == 1 else net.trainable,
    )
