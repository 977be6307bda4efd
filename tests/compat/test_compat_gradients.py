"""A number whose gradient is wanted gets one or is refused. It never comes out as 0 instead."""

import inspect

import numpy as np
import pytest

import widelimit as wl
from widelimit.compat import predict, stax

X = np.array([[1.0, 0.5], [0.0, 2.0]])
REQUIRED = {"filter_shape": (2,), "window_shape": (2,), "coef": [1, 2], "rate": 0.5, "fn": np.sin}


def with_argument(layer, name):
    """Makes the layer with this argument, and a plain value for each other that it needs."""
    parameters = inspect.signature(layer).parameters
    options = {
        key: REQUIRED.get(key, 2) for key, each in parameters.items() if each.default is each.empty
    }
    options |= {"pos_emb_type": "SUM"} if "pos_emb_type" in parameters else {}
    return lambda value: layer(**options | {name: value})


CALLS = {
    f"{layer}({name})": with_argument(getattr(stax, layer), name)
    for layer in stax.__all__
    for name, each in inspect.signature(getattr(stax, layer)).parameters.items()
    if each.annotation in (float, float | None)
} | {
    "coef": lambda value: stax.Polynomial([1, value]),
    "all of coef": lambda value: stax.Polynomial(value[None]),
    "s": lambda value: stax.Dense(2, s=(1, value)),
    "width": lambda value: stax.Dense(value),
    "params": lambda value: stax.Dense(1)[1]((value.reshape(1, 1), None), X[:, :1]),
    "diag_reg": lambda value: predict.gp_inference(X @ X.T, X, value),
    "learning_rate": lambda value: predict.gradient_descent_mse(X @ X.T, X, value),
    "t": lambda value: predict.gradient_descent_mse(X @ X.T, X)(value),
    "times": lambda value: predict.gradient_descent_mse(X @ X.T, X)([[2, value]]),
    "fx_train_0": lambda value: predict.gradient_descent_mse(X @ X.T, X)(1, value),
    "ensemble": lambda value: predict.gradient_descent_mse_ensemble(stax.Dense(1)[2], X, X, value),
    "momentum": lambda value: predict.max_learning_rate(X @ X.T, momentum=value),
    "MLP": lambda value: wl.nngp(wl.MLP([4], weight_variance=[2, value]), X),
}


NEVER_TRACED = [
    *("Dropout(rate)", "LayerNorm(eps)", "GlobalSelfAttention(pos_emb_p_norm)"),
    *("coef", "all of coef", "s", "width"),
]


@pytest.mark.parametrize("name", NEVER_TRACED)
def test_jax_may_give_a_number_but_not_trace_it(name):
    jax, call = pytest.importorskip("jax"), CALLS[name]
    call(jax.numpy.array(1.0))
    for transform in (jax.grad, jax.jit):
        with pytest.raises(wl.NotCoveredError, match="traced by JAX"):
            transform(lambda value: (call(value), 0.0)[1])(1.0)


@pytest.mark.parametrize("name", [key for key in CALLS if "(" in key and key not in NEVER_TRACED])
def test_jax_may_trace_every_other_setting_of_a_layer(name):
    jax, x = pytest.importorskip("jax"), np.stack([X, X.T, X + 1], axis=1)

    def kernel(value):
        return stax.serial(stax.Dense(2, 0.3), CALLS[name](value))[2](x, None, "nngp")

    traced = jax.make_jaxpr(kernel)(1.0).jaxpr
    assert any(traced.invars[0] is each for step in traced.eqns for each in step.invars)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_pytorch_may_give_a_number_but_not_ask_for_its_gradient(call):
    torch = pytest.importorskip("torch")
    value = torch.tensor(1.0, requires_grad=True)
    call(value.detach())
    with pytest.raises(wl.NotCoveredError, match="requires a gradient"):
        call(value)


@pytest.mark.parametrize("number", [lambda value: value, float], ids=["arrays", "numbers"])
def test_a_tracer_that_a_moment_captures_is_refused(number):
    jax = pytest.importorskip("jax")

    def kernel(scale):
        layer = stax.Elementwise(nngp_fn=lambda covariance, *_: scale * number(covariance))
        return stax.serial(stax.Dense(1), layer)[2](X, None, "nngp").sum()

    assert kernel(jax.numpy.array(2.0)) == pytest.approx((X @ X.T).sum())
    with pytest.raises(wl.NotCoveredError, match="traced by JAX"):
        jax.grad(kernel)(2.0)


def test_a_concrete_jax_scalar_keeps_its_value():
    jnp = pytest.importorskip("jax").numpy
    kernel_fn = stax.Dense(jnp.array(3), jnp.array(2.0), jnp.array(0.5))[2]
    assert kernel_fn(X, None, "nngp") == pytest.approx(2 * X @ X.T + 0.25)
