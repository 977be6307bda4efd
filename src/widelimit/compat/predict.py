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
from typing import Any

import numpy as np

from widelimit._limit.inference.flow import largest_learning_rate
from widelimit._limit.kernels.driver import KINDS
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.arrays import Tensor, is_jax
from widelimit._support.errors import InputError
from widelimit.compat import _jax
from widelimit.compat._descent import ODEState, gradient_descent
from widelimit.compat._functions import KernelFn
from widelimit.compat._kernel import answer, requested
from widelimit.compat._solving import (
    Gaussian,
    Training,
    as_matrix,
    at_each,
    checked_times,
    field,
    has_fields,
    is_end,
)

__all__ = [
    "Gaussian",
    "ODEState",
    "gp_inference",
    "gradient_descent",
    "gradient_descent_mse",
    "gradient_descent_mse_ensemble",
    "max_learning_rate",
]

ODEState.__module__ = gradient_descent.__module__ = Gaussian.__module__ = __name__  # For pickles.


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
    training = Training(k_train_train, y_train, trace_axes, diag_reg, diag_reg_absolute_scale)

    def predict_fn(get: Any = None, k_test_train: Any = None, k_test_test: Any = None) -> Any:
        kinds = requested(get, (*KINDS, "ntkgp"), KINDS)
        needs_both = "ntk" in kinds and k_test_train is not None and k_test_test is not None
        if needs_both and not all(map(has_fields, (k_train_train, k_test_train))):
            raise InputError(
                "The covariance for get='ntk' needs both the nngp and the ntk, in k_train_train "
                "and in k_test_train. Pass what kernel_fn returns for get=('nngp', 'ntk')."
            )
        end, tests = np.array(math.inf), (k_test_train, k_test_test)
        values = {kind: training.predict(kind, end, *tests) for kind in kinds}
        values = {k: training.returned(each, k_train_train, *tests) for k, each in values.items()}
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
    training = Training(
        k_train_train, y_train, trace_axes, diag_reg, diag_reg_absolute_scale, learning_rate
    )
    training.square(k_train_train, "k_train_train", training.rows)

    def predict_fn(
        t: Any = None, fx_train_0: Any = 0.0, fx_test_0: Any = None, k_test_train: Any = None
    ) -> Any:
        if fx_test_0 is None and fx_train_0 is None:
            raise InputError("There is nothing to predict. Give fx_train_0 or fx_test_0.")
        if fx_test_0 is not None:
            cross, rows = training.cross(k_test_train)
            before = training.flat(fx_test_0, "fx_test_0", rows)
        times = checked_times(t)
        start = training.flat(0 if fx_train_0 is None else fx_train_0, "fx_train_0", training.rows)
        flow = training.flow("ntk", times, start, (fx_test_0, k_test_train) if times.ndim else ())

        def trained(before: Tensor, cross: Tensor, rows: Shape, time: float) -> Tensor:
            return training.shaped(before + flow.mean(cross, training.targets - start, time), rows)

        results = []
        if fx_train_0 is not None:
            on_train = functools.partial(trained, start, flow.regularized(), training.rows)
            results.append(at_each(times, lambda t: training.y if is_end(t) else on_train(t), flow))
        if fx_test_0 is not None:
            results.append(at_each(times, functools.partial(trained, before, cross, rows), flow))
        arguments = k_train_train, t, fx_train_0, fx_test_0, k_test_train
        results = [training.returned(each, *arguments) for each in results]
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
    training = Training(
        on_train, y_train, trace_axes, diag_reg, diag_reg_absolute_scale, learning_rate
    )

    def compute(x1: Any, x2: Any, kinds: Sequence[str], options: dict[str, Any]) -> Any:
        if isinstance(kernel_fn, KernelFn):  # So that its results are not rounded to float32.
            x1, x2 = (_jax.array(x, "x") if is_jax(x) else x for x in (x1, x2))
        found = kernel_fn(x1, x2, tuple(kinds), **options) if kinds else None
        if len(kinds) > 1 and not has_fields(found):
            raise InputError(f"kernel_fn must return the fields that get names: {tuple(kinds)}.")
        fields = {kind: field(found, "The result of kernel_fn", kind) for kind in kinds}
        return types.SimpleNamespace(**fields)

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
        if _jax.any_traced(vars(on_train)):  # An earlier call's trace may have ended.
            vars(on_train).clear()
        missing = [kind for kind in needed if not hasattr(on_train, kind)]
        vars(on_train).update(vars(compute(x_train, None, missing, train_options)))
        cross, test = None, on_train if compute_cov else None
        if x_test is not None:
            cross = compute(x_test, x_train, needed, cross_options)
            if compute_cov:
                test = compute(x_test, None, ["nngp"], train_options | test_options)
        values = {kind: training.predict(kind, times, cross, test) for kind in kinds}
        values = {k: training.returned(each, x_train, x_test, t) for k, each in values.items()}
        return answer(get, "Gaussians", values)

    return predict_fn


def max_learning_rate(
    ntk_train_train: Any, y_train_size: int | None = None, momentum: float = 0.0, eps: float = 1e-12
) -> Any:
    """2 (1 + momentum) y_train_size / (λ + eps), for the kernel's largest eigenvalue λ.

    Beyond it, gradient descent diverges. `y_train_size` is by default the kernel's number of rows.
    """
    kernel = as_matrix(ntk_train_train, "ntk_train_train")[0]
    size = len(kernel) if y_train_size is None else checks.integer(y_train_size, "y_train_size")
    momentum, eps = _jax.number(momentum, "momentum", minimum=0), checks.real(eps, "eps", minimum=0)
    if is_jax(kernel):
        largest = _jax.jax.numpy.linalg.eigvalsh(kernel)[-1]
        return 2 * (1 + momentum) * size / (largest + eps)
    rate = largest_learning_rate(kernel, size, momentum, eps)
    return _jax.returned(rate, ntk_train_train)


def _cross_options(train: dict[str, Any], test: dict[str, Any]) -> dict[str, Any]:
    options = train | test
    for name in train.keys() & test.keys():
        if all(isinstance(each[name], tuple) and len(each[name]) == 2 for each in (train, test)):
            options[name] = test[name][0], train[name][0]
        elif train[name] is not test[name] and not np.array_equal(train[name], test[name]):
            raise InputError(f"{name} must be the same for the training set and for the tests.")
    return options
