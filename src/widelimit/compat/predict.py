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
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from widelimit._limit.inference.matrix_flow import largest_learning_rate
from widelimit._limit.kernels.driver import KINDS
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.compat._kernel import answer, requested
from widelimit.compat._left_out import refusing_names
from widelimit.compat._training import Gaussian, Training, as_matrix, at_each, checked_times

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
    training = Training(y_train, trace_axes, diag_reg, diag_reg_absolute_scale)

    def predict_fn(get: Any = None, k_test_train: Any = None, k_test_test: Any = None) -> Any:
        kinds = requested(get, (*KINDS, "ntkgp"), KINDS)
        needs_both = "ntk" in kinds and k_test_train is not None and k_test_test is not None
        if needs_both and not all(map(_has_fields, (k_train_train, k_test_train))):
            raise InputError(
                "The covariance for get='ntk' needs both the nngp and the ntk, in k_train_train "
                "and in k_test_train. Pass what kernel_fn returns for get=('nngp', 'ntk')."
            )
        train = functools.partial(_field, k_train_train, "k_train_train")
        cross, test = (
            None if kernel is None else functools.partial(_field, kernel, name)
            for kernel, name in ((k_test_train, "k_test_train"), (k_test_test, "k_test_test"))
        )
        end = checked_times(None)
        values = {kind: training.predict(kind, end, train, cross, test) for kind in kinds}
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
    training = Training(y_train, trace_axes, diag_reg, diag_reg_absolute_scale, learning_rate)
    training.square(k_train_train, "k_train_train", training.rows)

    def predict_fn(
        t: Any = None, fx_train_0: Any = 0.0, fx_test_0: Any = None, k_test_train: Any = None
    ) -> Any:
        if fx_test_0 is None and fx_train_0 is None:
            raise InputError("There is nothing to predict. Give fx_train_0 or fx_test_0.")
        if fx_test_0 is not None and k_test_train is None:
            raise InputError("fx_test_0 needs k_test_train, the kernel of tests and training set.")
        times, flow = checked_times(t), training.flow("given", lambda _: k_train_train)
        start = training.flat(0 if fx_train_0 is None else fx_train_0, "fx_train_0", training.rows)
        residual, results = training.targets - start, []
        if fx_train_0 is not None:
            own = flow.regularized()

            def on_train(time: float) -> Array:
                if time == math.inf:
                    return training.y
                return training.shaped(start + flow.mean(own, residual, time), training.rows)

            results.append(at_each(times, on_train))
        if fx_test_0 is not None:
            cross, rows, _ = training.cross(k_test_train)
            before = training.flat(fx_test_0, "fx_test_0", rows)

            def on_test(time: float) -> Array:
                return training.shaped(before + flow.mean(cross, residual, time), rows)

            results.append(at_each(times, on_test))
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
    training = Training(y_train, trace_axes, diag_reg, diag_reg_absolute_scale, learning_rate)
    train_options = kernel_fn_train_train_kwargs
    on_train: dict[str, Any] = {}

    def compute(x1: Any, x2: Any, kinds: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
        found = kernel_fn(x1, x2, tuple(kinds), **options) if kinds else None
        if len(kinds) > 1 and not _has_fields(found):
            raise InputError(f"kernel_fn must return the fields that get names: {tuple(kinds)}.")
        return {kind: _field(found, "The result of kernel_fn", kind) for kind in kinds}

    def predict_fn(
        t: Any = None,
        x_test: Any = None,
        get: Any = None,
        compute_cov: bool = False,
        **kernel_fn_test_test_kwargs: Any,
    ) -> Any:
        kinds, times = requested(get, KINDS, KINDS), checked_times(t)
        test_options = kernel_fn_test_test_kwargs
        if x_test is None and test_options:
            raise InputError(f"{', '.join(test_options)} would describe x_test, which is None.")
        cross_options = _cross_options(train_options, test_options)
        needed = [kind for kind in KINDS if kind in kinds or (compute_cov and kind == "nngp")]
        missing = [kind for kind in needed if kind not in on_train]
        on_train.update(compute(x_train, None, missing, train_options))
        cross, test = None, on_train.get if compute_cov else None
        if x_test is not None:
            cross = compute(x_test, x_train, needed, cross_options).get
            if compute_cov:
                test = compute(x_test, None, ["nngp"], train_options | test_options).get
        values = {kind: training.predict(kind, times, on_train.get, cross, test) for kind in kinds}
        return answer(get, "Gaussians", values)

    return predict_fn


def max_learning_rate(
    ntk_train_train: Any, y_train_size: int | None = None, momentum: float = 0.0, eps: float = 1e-12
) -> float:
    """2 (1 + momentum) y_train_size / (λ + eps), for the kernel's largest eigenvalue λ.

    Beyond it, gradient descent diverges. `y_train_size` is by default the kernel's number of rows.
    """
    kernel = as_matrix(ntk_train_train, "ntk_train_train").values
    size = len(kernel) if y_train_size is None else checks.integer(y_train_size, "y_train_size")
    momentum, eps = checks.real(momentum, "momentum", minimum=0), checks.real(eps, "eps", minimum=0)
    return largest_learning_rate(kernel, size, momentum, eps)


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
