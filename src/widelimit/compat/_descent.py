"""Training in function space on any loss, by JAX's solver of differential equations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from widelimit._support.arrays import Tensor
from widelimit._support.errors import InputError
from widelimit.compat import _jax
from widelimit.compat._jax import jax
from widelimit.compat._solving import Training, checked_times


@dataclasses.dataclass(frozen=True)
class ODEState(_jax.Pytree):
    """The outputs on the training set and on the tests, and with momentum their velocities."""

    fx_train: Tensor = None
    fx_test: Tensor = None
    qx_train: Tensor = None
    qx_test: Tensor = None


def gradient_descent(
    loss: Callable[[Tensor, Tensor], Any],
    k_train_train: Any,
    y_train: Any,
    learning_rate: float = 1.0,
    momentum: float | None = None,
    trace_axes: int | Sequence[int] = (-1,),
) -> Callable[..., Any]:
    """Returns `predict_fn(t, fx_train_or_state_0, fx_test_0, k_test_train)`. It needs JAX.

    It is that of `gradient_descent_mse`, for any `loss(outputs, y_train)`. Given an `ODEState`, it
    returns one, from which training can go on. The outputs f follow f′ = −K ∇loss in the time
    learning_rate · t. With momentum, they follow f″ = −K ∇loss − (1 − momentum) f′ / √learning_rate
    in the time √learning_rate · t (Lee et al., 2019).
    """
    training = Training(k_train_train, y_train, trace_axes, 0.0, True, learning_rate)
    kernel = training.square(k_train_train, "k_train_train", training.rows)
    speed = learning_rate if momentum is None else learning_rate**0.5
    gradient = jax.grad(lambda outputs: loss(training.shaped(outputs, training.rows), y_train))

    def predict_fn(
        t: Any = None,
        fx_train_or_state_0: Any = 0.0,
        fx_test_0: Any = None,
        k_test_train: Any = None,
    ) -> Any:
        start = given = fx_train_or_state_0
        if not isinstance(given, ODEState):
            start = ODEState(given, fx_test_0)
        if start.fx_train is None and start.fx_test is None:
            raise InputError("There is nothing to predict. Give fx_train_or_state_0 or fx_test_0.")
        if momentum is None and not (start.qx_train is None and start.qx_test is None):
            raise InputError("The state has velocities, but momentum is None.")
        sets = {"train": (kernel, training.rows)}
        if start.fx_test is not None:
            sets["test"] = training.cross(k_test_train)
        dtype = _jax.float_type(k_train_train, y_train, start)
        state = {}  # The fields of an `ODEState`, as matrices.
        for of, (_, rows) in sets.items():
            for name in [f"fx_{of}"] if momentum is None else [f"fx_{of}", f"qx_{of}"]:
                value = 0.0 if (value := getattr(start, name)) is None else value
                state[name] = jax.numpy.asarray(training.flat(value, name, rows), dtype)

        def slope(state: dict[str, Tensor], time: Tensor) -> dict[str, Tensor]:
            slopes, pull = {}, -gradient(state["fx_train"])
            for of, (matrix, _) in sets.items():
                slopes[f"fx_{of}"] = force = jax.numpy.asarray(matrix, dtype) @ pull
                if momentum is not None:
                    slopes[f"fx_{of}"] = state[f"qx_{of}"]
                    slopes[f"qx_{of}"] = force - (1 - momentum) / speed * state[f"qx_{of}"]
            return slopes

        if t is None:
            found, shape = _settled(slope, state), ()
        else:
            times = jax.numpy.asarray(checked_times(t) * speed, dtype)
            found, shape = _integrated(slope, state, times.ravel()), times.shape
        for name, values in found.items():
            values = jax.vmap(functools.partial(training.shaped, rows=sets[name[3:]][1]))(values)
            found[name] = values.reshape(shape + values.shape[1:])
        if isinstance(given, ODEState):
            return ODEState(**found)
        results = [
            found[name] for name in ("fx_train", "fx_test") if getattr(start, name) is not None
        ]
        return results[0] if len(results) == 1 else tuple(results)

    return predict_fn


def _integrated(slope: Callable[..., Any], state: Any, times: Tensor) -> Any:
    """The states at these `times`, in any order, on a new first axis."""
    from jax.experimental.ode import odeint

    order = times.argsort()
    # The solver gives NaN for a first step of length 0, so it starts just before.
    path = jax.numpy.concatenate([jax.numpy.full(1, -1e-24, times.dtype), times[order]])
    return jax.tree.map(lambda each: each[1:][order.argsort()], odeint(slope, state, path))


def _settled(slope: Callable[..., Any], state: Any) -> Any:
    """The state at infinite time. The time is doubled until that changes nothing."""
    jnp, dtype = jax.numpy, state["fx_train"].dtype

    def doubled(carry: Any) -> Any:
        old, time, _, largest = carry
        new = jax.tree.map(lambda each: each[0], _integrated(slope, old, time[None]))
        change = jnp.abs(new["fx_train"] - old["fx_train"]).max()
        return new, 2 * time, change, jnp.maximum(largest, change)

    def moving(carry: Any) -> Tensor:
        return carry[2] > max(1e-6, 100 * jnp.finfo(dtype).eps) * carry[3]

    first = state, jnp.ones((), dtype), jnp.ones((), dtype), jnp.zeros((), dtype)
    last = jax.lax.while_loop(lambda c: moving(c) & (c[1] < 2**24), doubled, first)
    _jax.warn_if(moving(last), "The outputs were still moving at the time 2²⁴. Give a finite t.")
    return jax.tree.map(lambda each: each[None], last[0])
