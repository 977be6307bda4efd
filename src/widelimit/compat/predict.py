"""Stands in for `neural_tangents.predict`. The formulas are those of `widelimit.gradient_flow`.

The functions share these arguments.

diag_reg, diag_reg_absolute_scale
    The ridge. It is relative to the mean of the training kernel's diagonal, unless absolute.
trace_axes
    The axes of `y_train` that the kernels lack. They have each other axis twice.
t
    A time or an array of times, whose axes then come first in the result. None is infinity.
"""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.inference.flow import MatrixFlow, largest_learning_rate
from widelimit._limit.kernels.driver import KINDS
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.compat._kernel import answer, axes_of, paired, requested
from widelimit.compat._left_out import refusing_names

__all__ = [
    "Gaussian",
    "gp_inference",
    "gradient_descent_mse",
    "gradient_descent_mse_ensemble",
    "max_learning_rate",
]

__getattr__ = refusing_names(
    __name__, {"gradient_descent ODEState": "For squared error, use gradient_descent_mse."}
)


class Gaussian(NamedTuple):
    """A prediction. The covariance has each axis of the mean twice, but for the `trace_axes`."""

    mean: Array
    covariance: Array


def gp_inference(
    k_train_train: Any,
    y_train: Any,
    diag_reg: float = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: int | Sequence[int] = (-1,),
) -> Callable[..., Any]:
    """Returns `predict_fn(get, k_test_train, k_test_test)`, for predictions at infinite time.

    `get` is "nngp" for the posterior, "ntk" for the trained ensemble, "ntkgp" for the posterior
    whose prior is the NTK, or several of them. Each kernel is an array, or has the fields `nngp`
    and `ntk`. The prediction is a mean, or with `k_test_test` a `Gaussian`.
    """
    training = _Training(k_train_train, y_train, trace_axes, diag_reg, diag_reg_absolute_scale)

    def predict_fn(get: Any = None, k_test_train: Any = None, k_test_test: Any = None) -> Any:
        kinds = requested(get, (*KINDS, "ntkgp"), KINDS)
        needs_both = "ntk" in kinds and k_test_train is not None and k_test_test is not None
        if needs_both and not all(map(_has_fields, (k_train_train, k_test_train))):
            raise InputError(
                "The covariance for get='ntk' needs both the nngp and the ntk, in k_train_train "
                "and in k_test_train. Pass what kernel_fn returns for get=('nngp', 'ntk')."
            )
        end = np.array(math.inf)
        values = {kind: training.predict(kind, end, k_test_train, k_test_test) for kind in kinds}
        return answer(get, "Gaussians", values)

    return predict_fn


def gradient_descent_mse(
    k_train_train: Any,
    y_train: Any,
    learning_rate: float = 1.0,
    diag_reg: float = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: int | Sequence[int] = (-1,),
) -> Callable[..., Any]:
    """Returns `predict_fn(t, fx_train_0, fx_test_0, k_test_train)`, for one linearised network.

    From its outputs before training, that gives those at the time `t`: on the training set, on the
    tests, or as a pair, according to which of the two are not None.
    """
    training = _Training(
        k_train_train, y_train, trace_axes, diag_reg, diag_reg_absolute_scale, learning_rate
    )
    training.square(k_train_train, "k_train_train", training.rows)

    def predict_fn(
        t: Any = None, fx_train_0: Any = 0.0, fx_test_0: Any = None, k_test_train: Any = None
    ) -> Any:
        if fx_test_0 is None and fx_train_0 is None:
            raise InputError("There is nothing to predict. Give fx_train_0 or fx_test_0.")
        if fx_test_0 is not None and k_test_train is None:
            raise InputError("fx_test_0 needs k_test_train, the kernel of tests and training set.")
        times, flow = _checked_times(t), training.flow("ntk")
        start = training.flat(0 if fx_train_0 is None else fx_train_0, "fx_train_0", training.rows)

        def trained(before: Array, cross: Array, rows: Shape, time: float) -> Array:
            return training.shaped(before + flow.mean(cross, training.targets - start, time), rows)

        results = []
        if fx_train_0 is not None:
            on_train = functools.partial(trained, start, flow.regularized(), training.rows)
            results.append(_at_each(times, lambda t: training.y if t == math.inf else on_train(t)))
        if fx_test_0 is not None:
            cross, rows = training.cross(k_test_train)
            before = training.flat(fx_test_0, "fx_test_0", rows)
            results.append(_at_each(times, functools.partial(trained, before, cross, rows)))
        return results[0] if len(results) == 1 else tuple(results)

    return predict_fn


def gradient_descent_mse_ensemble(
    kernel_fn: Callable[..., Any],
    x_train: Any,
    y_train: Any,
    learning_rate: float = 1.0,
    diag_reg: float = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: int | Sequence[int] = (-1,),
    **kernel_fn_train_train_kwargs: Any,
) -> Callable[..., Any]:
    """Returns `predict_fn(t, x_test, get, compute_cov)`, for an ensemble of infinite networks.

    `get` is "ntk" to train all layers, "nngp" to train the last one, or both. The prediction is a
    mean, or with `compute_cov` a `Gaussian`. Without `x_test` it is that on the training set.
    Further keywords of either function go to `kernel_fn`. Of a pair such as `pattern`, the kernel
    between tests and training set gets one member from each.
    """
    train_options, on_train = kernel_fn_train_train_kwargs, types.SimpleNamespace()
    training = _Training(
        on_train, y_train, trace_axes, diag_reg, diag_reg_absolute_scale, learning_rate
    )

    def compute(x1: Any, x2: Any, kinds: Sequence[str], options: dict[str, Any]) -> Any:
        found = kernel_fn(x1, x2, tuple(kinds), **options) if kinds else None
        if len(kinds) > 1 and not _has_fields(found):
            raise InputError(f"kernel_fn must return the fields that get names: {tuple(kinds)}.")
        fields = {kind: _field(found, "The result of kernel_fn", kind) for kind in kinds}
        return types.SimpleNamespace(**fields)

    def predict_fn(
        t: Any = None,
        x_test: Any = None,
        get: Any = None,
        compute_cov: bool = False,
        **kernel_fn_test_test_kwargs: Any,
    ) -> Any:
        kinds, times = requested(get, KINDS, KINDS), _checked_times(t)
        test_options = kernel_fn_test_test_kwargs
        if x_test is None and test_options:
            raise InputError(f"{', '.join(test_options)} would describe x_test, which is None.")
        cross_options = _cross_options(train_options, test_options)
        needed = [kind for kind in KINDS if kind in kinds or (compute_cov and kind == "nngp")]
        missing = [kind for kind in needed if not hasattr(on_train, kind)]
        vars(on_train).update(vars(compute(x_train, None, missing, train_options)))
        cross, test = None, on_train if compute_cov else None
        if x_test is not None:
            cross = compute(x_test, x_train, needed, cross_options)
            if compute_cov:
                test = compute(x_test, None, ["nngp"], train_options | test_options)
        values = {kind: training.predict(kind, times, cross, test) for kind in kinds}
        return answer(get, "Gaussians", values)

    return predict_fn


def max_learning_rate(
    ntk_train_train: Any, y_train_size: int | None = None, momentum: float = 0.0, eps: float = 1e-12
) -> float:
    """2 (1 + momentum) y_train_size / (λ + eps), for the kernel's largest eigenvalue λ.

    Beyond it, gradient descent diverges. `y_train_size` is by default the kernel's number of rows.
    """
    kernel = _as_matrix(ntk_train_train, "ntk_train_train")[0]
    size = len(kernel) if y_train_size is None else checks.integer(y_train_size, "y_train_size")
    momentum, eps = checks.real(momentum, "momentum", minimum=0), checks.real(eps, "eps", minimum=0)
    return largest_learning_rate(kernel, size, momentum, eps)


class _Training:
    """Translates between the shapes of neural-tangents and the matrices of `MatrixFlow`.

    The axes of the targets in `trace_axes` become the columns of a matrix, and the others its rows.
    """

    def __init__(
        self, kernel: Any, y: Any, trace_axes: Any, ridge: float, absolute: bool, rate: float = 1.0
    ) -> None:
        self._kernel = kernel
        self.y = checks.finite_array(y, "y_train").copy()
        if not self.y.size or not self.y.ndim:
            raise InputError(f"y_train has shape {self.y.shape}. Give it (inputs, outputs).")
        # The only axis of a vector is that of the inputs, which every kernel has.
        self._traced = axes_of(trace_axes, self.y.ndim, "trace_axes") if self.y.ndim > 1 else ()
        self._last = tuple(range(-len(self._traced), 0))
        shape = np.moveaxis(self.y, self._traced, self._last).shape
        kept = len(shape) - len(self._traced)
        self.rows, self._columns = shape[:kept], shape[kept:]
        self.targets = self.flat(self.y, "y_train", self.rows)
        self._ridge, self._absolute = checks.real(ridge, "diag_reg", minimum=0), absolute
        self._learning_rate = checks.real(rate, "learning_rate", above=0)
        self._flows: dict[str, MatrixFlow] = {}

    def flat(self, outputs: Any, name: str, rows: Shape) -> Array:
        """The matrix of `outputs`, which may be a number."""
        array = checks.finite_array(outputs, name)
        shape = self.shaped(np.empty((math.prod(rows), math.prod(self._columns))), rows).shape
        try:
            array = np.broadcast_to(array, shape)
        except ValueError:
            raise InputError(f"{name} must have shape {shape}; it has {array.shape}.") from None
        return np.moveaxis(array, self._traced, self._last).reshape(math.prod(rows), -1)

    def shaped(self, matrix: Array, rows: Shape) -> Array:
        """The inverse of `flat`."""
        return np.moveaxis(matrix.reshape(rows + self._columns), self._last, self._traced)

    def cross(self, kernel: Any) -> tuple[Array, Shape]:
        """The matrix of a kernel between tests and training set, and the shape of the tests."""
        matrix, rows, columns = _as_matrix(kernel, "k_test_train")
        if columns != self.rows:
            raise InputError(
                f"k_test_train has shape {np.shape(kernel)}, but y_train has shape {self.y.shape} "
                f"and trace_axes {self._traced}. Its second axis of each pair must be {self.rows}."
            )
        return matrix, rows

    def square(self, kernel: Any, name: str, rows: Shape) -> Array:
        matrix, *sides = _as_matrix(kernel, name)
        if sides != [rows, rows]:
            raise InputError(
                f"{name} has shape {np.shape(kernel)}, but must have {_twice(rows)}, as y_train "
                f"has shape {self.y.shape} and trace_axes {self._traced}."
            )
        return matrix

    def _on_train(self, kind: str) -> Array:
        return self.square(_field(self._kernel, "k_train_train", kind), "k_train_train", self.rows)

    def flow(self, kind: str) -> MatrixFlow:
        """That of the "nngp" or of the "ntk", which is factored on first use."""
        if kind not in self._flows:
            matrix = self._on_train(kind)
            ridge = self._ridge * (1 if self._absolute else float(matrix.diagonal().mean()))
            self._flows[kind] = MatrixFlow(matrix, self.targets, ridge, self._learning_rate)
        return self._flows[kind]

    def predict(self, kind: str, times: Array, cross: Any, test: Any) -> Array | Gaussian:
        """The mean over initialisations, and with the kernel `test` the covariance.

        Without the kernel `cross`, the prediction is that on the training set.
        """
        trains, prior = "nngp" if kind == "nngp" else "ntk", "ntk" if kind == "ntkgp" else "nngp"
        if cross is None and np.isinf(times).all():  # The targets are fitted exactly.
            mean, shape = _at_each(times, lambda _: self.y), times.shape + _twice(self.rows)
            return mean if test is None else Gaussian(mean, np.zeros(shape))
        flow = self.flow(trains)
        if cross is None:
            between, rows = flow.regularized(), self.rows
        else:
            between, rows = self.cross(_field(cross, "k_test_train", trains))
        mean = _at_each(times, lambda t: self.shaped(flow.mean(between, self.targets, t), rows))
        if test is None:
            return mean
        nngp = None  # Needed only where another kernel trains.
        if cross is None and prior == trains:
            before = between
        elif cross is None:
            before = self._on_train(prior)
            nngp = before, before
        else:
            before = self.square(_field(test, "k_test_test", prior), "k_test_test", rows)
            if prior != trains:
                nngp = self._on_train(prior), self.cross(_field(cross, "k_test_train", prior))[0]

        def covariance(time: float) -> Array:
            return paired(flow.covariance(between, before, time, nngp).reshape(rows * 2))

        return Gaussian(mean, _at_each(times, covariance))


def _as_matrix(kernel: Any, name: str) -> tuple[Array, Shape, Shape]:
    """A kernel with its two sides flattened, and the shapes that they had."""
    array = checks.finite_array(kernel, name)
    if array.ndim % 2 or not array.ndim or not array.size:
        raise InputError(f"{name} has shape {array.shape}, but a kernel has its axes in pairs.")
    rows, columns = array.shape[::2], array.shape[1::2]
    by_side = array.transpose(*range(0, array.ndim, 2), *range(1, array.ndim, 2))
    return by_side.reshape(math.prod(rows), -1), rows, columns


def _twice(rows: Shape) -> Shape:
    return tuple(np.repeat(rows, 2).tolist())


def _checked_times(t: Any) -> Array:
    """`t` as an array, in which None is infinity."""
    checks.refuse_non_numbers(t, "t")
    try:
        times = np.asarray(math.inf if t is None else t, dtype=float)
    except (TypeError, ValueError):
        times = np.empty(0)
    if not times.size or not (times >= 0).all():
        raise InputError(f"t must be None, or one or more times that are not negative; got {t!r}.")
    return times


def _at_each(times: Array, function: Callable[[float], Array]) -> Array:
    """The axes of `times` come first."""
    values = np.array([function(float(time)) for time in times.flat])
    return values.reshape(times.shape + values.shape[1:])


def _has_fields(kernel: Any) -> bool:
    return any(hasattr(kernel, kind) for kind in KINDS)


def _field(kernel: Any, name: str, kind: str) -> Any:
    """A bare array stands for whichever kernel is wanted."""
    if not _has_fields(kernel):
        return kernel
    if (found := getattr(kernel, kind, None)) is None:
        raise InputError(f"{name} lacks the {kind}. Ask kernel_fn for get=('nngp', 'ntk').")
    return found


def _cross_options(train: dict[str, Any], test: dict[str, Any]) -> dict[str, Any]:
    options = train | test
    for name in train.keys() & test.keys():
        if all(isinstance(each[name], tuple) and len(each[name]) == 2 for each in (train, test)):
            options[name] = test[name][0], train[name][0]
        elif not np.array_equal(train[name], test[name]):
            raise InputError(f"{name} must be the same for the training set and for the tests.")
    return options
