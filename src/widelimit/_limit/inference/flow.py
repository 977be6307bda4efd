"""Infinitely wide networks trained by gradient flow on squared error."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.families import Layout, Model, arranged, limit_of
from widelimit._limit.inference.prediction import Prediction, Predictor, Rule
from widelimit._limit.inference.system import System, solve_system
from widelimit._limit.inference.training import FACTOR_ROOM, KERNELS, TrainingSet, training_set
from widelimit._limit.kernels import kernel_matrices
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, warn_accuracy
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.results import Result

_MOST_TIMES = 100_000
_LEAST_EFFECT = 1e-6  # A mode whose rate times the duration is below this has not begun to train.
_NOTICED_SHARE = 1e-4  # Of y's largest loading. More than this, left untrained, earns a warning.
_ASYMMETRY = 1e-4  # Relative. Loose enough for a kernel that was computed in float32.


class Dynamics:
    """The solution of gradient flow, for a class that holds the training kernel's system."""

    _ridge_name: ClassVar[str] = "ridge"  # In messages.
    ridge: float
    learning_rate: float
    _data: TrainingSet
    _system: System
    _nngp: Array | None

    def _converged(self, nngp: Array, ntk: Array | None = None) -> tuple[Array, Array, Array]:
        if ntk is None:
            whitened = self._system.whitened(nngp)
            return self._system.mean(nngp), whitened, whitened
        return self._system.mean(ntk), *self._explained(self._system.weights(ntk), nngp)

    def _explained(self, weights: Array, nngp: Array) -> tuple[Array, Array]:
        """The two factors of what training all layers takes from the prior covariance."""
        assert self._nngp is not None
        return weights, 2 * nngp - weights @ self._nngp

    def _rule_at(self, time: float) -> tuple[Rule, str | None]:
        if time == math.inf:
            return self._converged, self._system.caveat(self._ridge_name)
        _, modes = self._spectrum
        loadings = modes.T @ self._data.means
        gains, twice, caveat = self._gains_at(time, loadings)

        def rule(nngp: Array, ntk: Array | None = None) -> tuple[Array, Array, Array]:
            projected = (nngp if ntk is None else ntk) @ modes
            scaled = projected * gains
            if ntk is None:
                return scaled @ loadings, projected * twice, projected
            return scaled @ loadings, *self._explained(scaled @ modes.T, nngp)

        return rule, caveat

    def _gains_at(self, time: float, loadings: Array) -> tuple[Array, Array, str | None]:
        """Each mode's gain at `time` and at twice that, and any caveat for these `loadings`."""
        rates, _ = self._spectrum
        duration = self.learning_rate * time / (self._data.rows * self._data.means.shape[1])
        # Rates below the rounding of the largest are unknown, which matters only if they act.
        resolution = len(rates) * np.finfo(np.float64).eps * float(rates[-1])
        lost = (rates <= resolution) & (duration > _LEAST_EFFECT / float(resolution or 1.0))
        gains, twice = (np.where(lost, 0, _gains(rates, each)) for each in (duration, 2 * duration))
        caveat = None
        if np.abs(loadings[lost]).max(initial=0) > _NOTICED_SHARE * np.abs(loadings).max():
            caveat = (
                f"Part of y lies in {lost.sum()} directions in which the training kernel is 0 in "
                f"float64. They were left untrained. Give a {self._ridge_name}, or a shorter time."
            )
        return gains, twice, caveat

    @functools.cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        """The eigenvalues of kernel + ridge, and eigenvectors that carry the inputs' counts."""
        self._data.require_room(5)
        roots = np.sqrt(self._data.counts)
        matrix = np.triu(self._system.factor, 1)
        np.fill_diagonal(matrix, self._system.variances)
        matrix *= np.outer(roots, roots)
        rates, modes = interruptibly(np.linalg.eigh, matrix, "U")
        return np.maximum(rates, 0) + self.ridge, modes * roots[:, None]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GradientFlow(Dynamics, Result):
    """The training curve of an ensemble of infinitely wide networks, from `gradient_flow`.

    Attributes
    ----------
    net, kernel, ridge, learning_rate
        As given. For a `TorchModel`, `net` is its limit's network, which takes channels last.
    regularization
        What is added to `ridge` at infinite time because the kernel is singular in float64.
    """

    net: Network
    kernel: str
    ridge: float
    learning_rate: float
    regularization: float
    _data: TrainingSet = dataclasses.field(repr=False)
    _system: System = dataclasses.field(repr=False)
    _nngp: Array | None = dataclasses.field(repr=False)  # Only beside the NTK.
    _layout: Layout = dataclasses.field(default=None, repr=False)

    def predict(
        self,
        x_test: ArrayLike,
        *,
        time: ArrayLike = math.inf,
        full_covariance: bool = False,
        workers: int | None = None,
        executor: Any = None,
        progress: bool = False,
    ) -> Prediction:
        """The mean and variance over initialisations, at `x_test` after training for `time`.

        Gradient descent with small steps of `learning_rate` reaches `time` after that many steps.
        The first finite time diagonalises the kernel; later ones reuse that.

        `time` may also be a one-dimensional array. The prediction's arrays then gain a first axis,
        with one entry for each time, so ``mean[i]`` is the mean at ``time[i]``.
        """
        runner = Runner(workers, executor, progress)
        predictor = Predictor(self.net, self._data, _kinds(self.kernel), runner)
        tests = predictor.checked(arranged(self._layout, x_test, "x_test"))
        is_array = np.iterable(time) and not isinstance(time, str | bytes)
        times = map(_checked_time, _times(time) if is_array else [time])
        rules, caveats = zip(*map(self._rule_at, times), strict=True)
        for caveat in dict.fromkeys(filter(None, caveats)):
            warn_accuracy(caveat)
        if not is_array:
            return predictor.predict(tests, rules[0], full_covariance)
        columns = self._data.means.shape[1] + 1 + (len(tests) if full_covariance else 0)
        what = f"{len(rules):,} predictions at {len(tests):,} tests"
        require_memory(24.0 * len(rules) * len(tests) * columns, what, "Ask for fewer.")
        curve = list(predictor.predict_each(tests, rules, full_covariance))
        return Prediction(
            np.array([each.mean for each in curve]),
            np.array([each.variance for each in curve]),
            np.array([each.covariance for each in curve]) if full_covariance else None,
        )


def _checked_time(time: object) -> float:
    is_infinite = isinstance(time, float | np.floating) and time == math.inf
    return math.inf if is_infinite else checks.real(time, "time", minimum=0)


def _times(values: Any) -> list[Any]:
    checks.refuse_non_numbers(values, "time")
    times = checks.at_most(values, "time", _MOST_TIMES)
    if not times or any(map(np.iterable, times)):
        raise InputError(
            "time must be a number, or a one-dimensional array of at least one number."
        )
    return [each.item() if hasattr(each, "item") else each for each in times]


def _gains(rates: Array, duration: float) -> Array:
    """(1 − exp(−duration × rate)) / rate, and 0 for a rate of 0 that would act for ever."""
    gains = np.full_like(rates, duration if duration < math.inf else 0)
    positive = rates > 0
    with np.errstate(over="ignore"):
        gains[positive] = -np.expm1(-duration * rates[positive]) / rates[positive]
    return gains


def _kinds(kernel: str) -> tuple[str, ...]:
    return ("nngp",) if kernel == "nngp" else ("nngp", "ntk")


def gradient_flow(
    net: Network | Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: str = "ntk",
    ridge: float = 0.0,
    learning_rate: float = 1.0,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> GradientFlow:
    """Train infinitely wide networks on half the mean squared error, for any time.

    Write K for the NNGP, G for the `kernel`, d for the n training inputs, s for the tests, c for
    the number of targets, and R = G_dd + ridge I. After a time t (Lee et al., 2019),

        A(t) = G_sd R⁻¹ (I − exp(−learning_rate t R / (n c))),    mean = A(t) y,
        covariance = K_ss + A(t) K_dd A(t)ᵀ − A(t) K_ds − K_sd A(t)ᵀ    for "ntk",
        covariance = K_ss − A(2t) K_ds                                  for "nngp".

    Parameters
    ----------
    net, x, y
        As for `posterior`.
    kernel
        "ntk" trains every trainable layer, in the network's own parameterization. "nngp" trains
        the last layer only, and ends at the posterior whose noise variance is `ridge`.
    ridge
        Added to the training kernel's diagonal. Absolute, not relative to its trace.
    learning_rate
        Multiplies the time.
    workers, executor, progress
        The number of threads, an executor or Dask client for the kernels, and progress bars.
    """
    net, layout = limit_of(net, x)
    data, runner = training_set(net, arranged(layout, x), y), Runner(workers, executor, progress)
    kernel = checks.one_of(kernel, "kernel", KERNELS)
    ridge = checks.real(ridge, "ridge", minimum=0)
    learning_rate = checks.real(learning_rate, "learning_rate", above=0)
    data.require_room(FACTOR_ROOM * len(_kinds(kernel)))
    matrices = kernel_matrices(net, data.x, None, _kinds(kernel), runner)
    system = solve_system(matrices[-1], data, ridge, runner)
    return GradientFlow(
        net=net,
        kernel=kernel,
        ridge=ridge,
        learning_rate=learning_rate,
        regularization=system.regularization,
        _data=data,
        _system=system,
        _nngp=matrices[0] if kernel == "ntk" else None,
        _layout=layout,
    )


class MatrixFlow(Dynamics):
    """Training with the matrix `kernel` on `targets`, in the notation of `gradient_flow`.

    At infinite time, a `kernel` that is also the prior gives the posterior of a Gaussian process.
    """

    _ridge_name = "diag_reg"

    def __init__(self, kernel: Array, targets: Array, ridge: float, learning_rate: float) -> None:
        _check_kernel(kernel)
        rows = len(kernel)
        self.kernel, self.ridge, self.learning_rate = kernel, ridge, learning_rate
        # There are no inputs to compare, so every row counts as a distinct one.
        self._data = TrainingSet(
            np.empty((rows, 0)), targets.shape[1:], (), targets, np.ones(rows), np.arange(rows), 0.0
        )
        self._system = solve_system(kernel.copy(), self._data, ridge, Runner())
        self._nngp = None

    @property
    def is_singular(self) -> bool:
        return bool(self._system.regularization)

    def regularized(self) -> Array:
        """R. Passed as `cross`, it predicts the outputs that the flow fits to the targets."""
        return self.kernel + self.ridge * np.eye(len(self.kernel))

    def mean(self, cross: Array, targets: Array, time: float) -> Array:
        """A(t) targets, for the kernel `cross` between the tests and the training inputs."""
        if time == math.inf:
            caveat = self._system.caveat(self._ridge_name)
            solved = self._system.weights(targets.T).T
        else:
            _, modes = self._spectrum
            gains, _, caveat = self._gains_at(time, loadings := modes.T @ targets)
            solved = modes @ (gains[:, None] * loadings)
        if caveat:
            warn_accuracy(caveat)
        return cross @ solved

    def covariance(
        self, cross: Array, prior: Array, time: float, nngp: tuple[Array, Array] | None = None
    ) -> Array:
        """Of the tests' outputs, whose covariance was `prior` before training.

        If the kernel that trains is not that of the prior, `nngp` holds K_dd and K_sd.
        """
        if nngp is not None:
            self._nngp = nngp[0]
        rule, _ = self._rule_at(time)
        _, left, right = rule(cross) if nngp is None else rule(nngp[1], cross)
        covariance = prior - left @ right.T
        covariance = (covariance + covariance.T) / 2
        np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), 0))
        return covariance


def largest_learning_rate(kernel: Array, size: int, momentum: float, floor: float) -> float:
    """2 (1 + momentum) size / (λ + floor), for the largest eigenvalue λ of `kernel`.

    Beyond it, gradient descent on half the mean squared error of `size` targets diverges.
    """
    _check_kernel(kernel)
    largest = float(interruptibly(np.linalg.eigvalsh, kernel)[-1]) + floor
    return 2 * (1 + momentum) * size / largest if largest > 0 else math.inf


def _check_kernel(kernel: Array) -> None:
    if kernel.shape != kernel.T.shape:
        raise InputError(f"The training kernel must be square; its shape is {kernel.shape}.")
    diagonal = kernel.diagonal()
    if diagonal.min() < 0 or np.abs(kernel - kernel.T).max() > _ASYMMETRY * diagonal.max():
        raise InputError(
            "The training kernel must be symmetric, with no negative diagonal entry. Pass the "
            "kernel of the training inputs with themselves."
        )
