"""`predict` under JAX's transformations, against its results in NumPy."""

import numpy as np
import pytest
from cases import assert_agrees

import widelimit as wl
from widelimit.compat import predict, stax

jax = pytest.importorskip("jax")
jnp = jax.numpy

X, TESTS, Y = np.split(np.random.default_rng(0).normal(size=(15, 2)), [6, 9])
kernel_fn = stax.serial(stax.Dense(1, 1.5, 0.3), stax.Relu(), stax.Dense(1, 1.5, 0.3))[2]
K, CROSS = kernel_fn(X, None, "ntk"), kernel_fn(TESTS, X, "ntk")


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64():
        yield


def assert_trees_agree(found, expected, tolerance):
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert isinstance(one, jax.Array)
        assert_agrees(np.asarray(one), np.asarray(other), tolerance)


@pytest.mark.parametrize("t", [None, [0.0, 3.0, np.inf]])
def test_an_ensemble_under_jit(t):
    def predicted(x, y, diag_reg):
        predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, x, y, 2.0, diag_reg)
        return predict_fn(t, TESTS, None, True)

    expected = predicted(X, Y, 0.01)
    assert_trees_agree(jax.jit(predicted)(X, Y, 0.01), expected, 1e-9)
    assert_trees_agree(predicted(jnp.asarray(X), Y, 0.01), expected, 1e-15)


def test_a_predictor_outlives_the_traces_that_call_it():
    compiled = jax.jit(kernel_fn, static_argnums=2)
    predict_fn = predict.gradient_descent_mse_ensemble(compiled, X, Y, diag_reg=0.01)
    traced = jax.jit(lambda x: predict_fn(None, x, "ntk"))(TESTS)
    mapped = jax.vmap(lambda t: predict_fn(t, TESTS, "ntk"))(jnp.array([1.0, jnp.inf]))
    assert_trees_agree([traced, mapped[1]], [predict_fn(None, TESTS, "ntk")] * 2, 1e-9)


@pytest.mark.parametrize("t", [None, 2.0])
@pytest.mark.parametrize("kernel", [K, np.eye(6)], ids=["distinct", "equal eigenvalues"])
def test_gradients_equal_differences(kernel, t):
    def total(at):
        changed = kernel + at[0] * X @ X.T
        predict_fn = predict.gradient_descent_mse(changed, Y + at[1], 1 + at[2], 0.1 + at[3])
        return (predict_fn(t and t + at[4], at[5], 0.0, CROSS)[1] ** 2).sum()

    expected = np.array([(total(h) - total(-h)) / 2e-6 for h in 1e-6 * np.eye(6)])
    assert_agrees(np.asarray(jax.jit(jax.grad(total))(np.zeros(6))), expected, 1e-7)


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f])
@pytest.mark.filterwarnings("always::widelimit.AccuracyWarning")
def test_a_singular_kernel_in_float32_gives_least_squares_and_a_warning(transform):
    def predicted(kernel):
        return predict.gp_inference(kernel, Y)("nngp", TESTS @ X.T)

    with jax.enable_x64(False), pytest.warns(wl.AccuracyWarning, match="singular in float32"):
        found = np.asarray(transform(predicted)(jnp.asarray(X @ X.T)))
        jax.effects_barrier()
    assert_agrees(found.astype(float), TESTS @ np.linalg.lstsq(X, Y)[0], 1e-2)


def test_the_largest_learning_rate():
    assert jax.jit(predict.max_learning_rate)(K) == pytest.approx(predict.max_learning_rate(K))


def squared_error(outputs, y):
    return jnp.mean((outputs - y) ** 2) / 2


@pytest.mark.parametrize("t", [None, [[5.0, 0.0, 1.0]]])
def test_descent_on_squared_error_has_the_closed_form(t):
    found = predict.gradient_descent(squared_error, K, Y, 0.5)(t, 0.1, 0.2, CROSS)
    expected = predict.gradient_descent_mse(K, Y, 0.5)(t, 0.1, 0.2, CROSS)
    assert_trees_agree(found, expected, 1e-5)


def test_descent_with_momentum_follows_small_steps_and_goes_on_from_a_state():
    rate, momentum, outputs, velocity = 1e-4, 0.99, 0 * Y, 0 * Y
    for _ in range(400):
        velocity = momentum * velocity - rate * K @ (outputs - Y) / Y.size
        outputs = outputs + velocity
    predict_fn = jax.jit(predict.gradient_descent(squared_error, K, Y, rate, momentum))
    state = predict_fn(250.0, predict_fn(150.0, predict.ODEState(0.0)))
    assert_agrees(np.asarray(state.fx_train), outputs, 1e-2)
