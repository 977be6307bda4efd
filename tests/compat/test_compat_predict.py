"""`predict` against matrix exponentials and explicit inverses."""

import numpy as np
import pytest
from cases import assert_agrees
from scipy import linalg

import widelimit as wl
from widelimit.compat import predict, stax

_, _, kernel_fn = stax.serial(stax.Dense(8, 1.5, 0.3), stax.Erf(), stax.Dense(2, 1.2, 0.1))
X, TESTS, Y = (np.random.default_rng(1).normal(size=size) for size in [(5, 4), (3, 4), (5, 2)])
TESTS = TESTS + 1
DD, SD, SS = kernel_fn(X), kernel_fn(TESTS, X), kernel_fn(TESTS)
TIMES = np.array([[0.0, 0.5], [4.0, 60.0]])
RIDGES = pytest.mark.parametrize(("diag_reg", "absolute"), [(0, False), (0.1, False), (0.1, True)])


def regularized(kernel, diag_reg, absolute):
    return kernel + diag_reg * (1 if absolute else kernel.trace() / 5) * np.eye(5)


def decay(r, t):
    """At a learning rate of 2."""
    return 0 * r if t is None else linalg.expm(-2 * t * r / Y.size)


def expected(kind, t, diag_reg, absolute):
    trains = "nngp" if kind == "nngp" else "ntk"
    r, cross = regularized(getattr(DD, trains), diag_reg, absolute), getattr(SD, trains)
    a = cross @ linalg.solve(r, np.eye(5) - decay(r, t))
    if kind == "ntk":
        return a @ Y, SS.nngp + a @ DD.nngp @ a.T - a @ SD.nngp.T - SD.nngp @ a.T
    twice = cross @ linalg.solve(r, np.eye(5) - decay(r, t) @ decay(r, t))
    return a @ Y, getattr(SS, trains) - twice @ cross.T


@RIDGES
def test_gp_inference(diag_reg, absolute):
    predict_fn = predict.gp_inference(DD, Y, diag_reg, absolute)
    for kind, found in predict_fn(("ntkgp", "NTK", "nngp"), SD, SS)._asdict().items():
        mean, covariance = expected(kind, None, diag_reg, absolute)
        assert_agrees(found.mean, mean, 1e-11)
        assert_agrees(found.covariance, covariance, 1e-11)
    bare = predict.gp_inference(DD.ntk, Y[:, 0], diag_reg, absolute)("ntk", SD.ntk)
    assert_agrees(bare, predict_fn(k_test_train=SD).ntk[:, 0], 1e-12)
    mean, covariance = predict_fn("ntk", None, True)
    assert (mean == Y).all() and covariance.shape == (5, 5) and not covariance.any()


@RIDGES
@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_the_ensemble(kind, diag_reg, absolute):
    predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, X, Y, 2, diag_reg, absolute)
    on_tests, on_train = (predict_fn(TIMES, x, kind, compute_cov=True) for x in (TESTS, None))
    r = regularized(getattr(DD, kind), diag_reg, absolute)
    for place, t in np.ndenumerate(TIMES):
        for found, value in zip(on_tests, expected(kind, t, diag_reg, absolute), strict=True):
            assert_agrees(found[place], value, 1e-11)
        left, prior = decay(r, t), r if kind == "nngp" else DD.nngp
        assert_agrees(on_train.mean[place], Y - left @ Y, 1e-11)
        assert_agrees(on_train.covariance[place], left @ prior @ left, 1e-11)
    at_end = getattr(predict_fn(x_test=TESTS), kind)
    assert_agrees(at_end, expected(kind, None, diag_reg, absolute)[0], 1e-11)


@RIDGES
@pytest.mark.parametrize("t", [None, np.inf, 3.0])
def test_one_linearised_network(t, diag_reg, absolute, rng):
    predict_fn = predict.gradient_descent_mse(DD.ntk, Y, 2, diag_reg, absolute)
    start, start2 = rng.normal(size=(5, 2)), rng.normal(size=(3, 2))
    r = regularized(DD.ntk, diag_reg, absolute)
    moved = (np.eye(5) - decay(r, t if t == 3 else None)) @ (Y - start)
    on_train, on_tests = predict_fn(t, start, start2, SD.ntk)
    assert_agrees(on_train, start + moved, 1e-11)
    assert_agrees(on_tests, start2 + SD.ntk @ linalg.solve(r, moved), 1e-11)
    assert (predict_fn(t, start) == on_train).all()
    assert (predict_fn(t, None, 0, SD.ntk) == predict_fn(t, 0, 0, SD.ntk)[1]).all()


def test_a_kernel_may_keep_the_traced_axes():
    def with_outputs(x1, x2, get):
        return kernel_fn(x1, x2, get)._replace(
            **{kind: np.multiply.outer(kernel_fn(x1, x2, kind), np.eye(2)) for kind in get}
        )

    traced = predict.gradient_descent_mse_ensemble(kernel_fn, X, Y)(TIMES, TESTS, "ntk", True)
    predict_fn = predict.gradient_descent_mse_ensemble(with_outputs, X, Y, trace_axes=())
    full = predict_fn(TIMES, TESTS, "ntk", True)
    assert_agrees(full.mean, traced.mean, 1e-11)
    assert_agrees(full.covariance, np.multiply.outer(traced.covariance, np.eye(2)), 1e-11)
    transposed = predict.gradient_descent_mse(DD.ntk, Y.T, trace_axes=0)(TIMES, None, 0, SD.ntk)
    assert_agrees(transposed.mT, traced.mean, 1e-11)


def test_the_ensemble_pairs_the_patterns_of_tests_and_training_set(rng):
    _, _, graph_fn = stax.serial(stax.Dense(4), stax.Aggregate(), stax.Erf(), stax.Flatten())
    x, a = rng.normal(size=(8, 3, 2)), rng.random((8, 3, 3))
    predict_fn = predict.gradient_descent_mse_ensemble(graph_fn, x[:5], Y, pattern=(a[:5], a[:5]))
    found = predict_fn(2.0, x[5:], "ntk", True, pattern=(a[5:], a[5:]))
    graphs = wl.layers.graph_inputs(x, a)
    flow = wl.gradient_flow(graph_fn.network, graphs[:5], Y)
    ours = flow.predict(graphs[5:], time=2, full_covariance=True)
    assert_agrees(found.mean, ours.mean, 1e-11)
    assert_agrees(found.covariance, ours.covariance, 1e-11)


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_descent_diverges_just_beyond_the_largest_learning_rate(momentum):
    def error_after_descent(rate):
        error, velocity = Y, 0
        for _ in range(3000):
            velocity = momentum * velocity - rate * DD.ntk @ error / Y.size
            error = error + velocity
        return np.linalg.norm(error) / np.linalg.norm(Y)

    rate = predict.max_learning_rate(DD.ntk, Y.size, momentum)
    assert error_after_descent(0.999 * rate) < 1 < error_after_descent(1.001 * rate)


def test_a_singular_kernel_warns_and_stays_finite():
    twice = np.vstack([X, X])
    predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, twice, np.vstack([Y, Y]))
    with pytest.warns(wl.AccuracyWarning, match="diag_reg"):
        assert_agrees(predict_fn(None, TESTS, "nngp"), expected("nngp", None, 0, False)[0], 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: predict.gp_inference(DD.ntk, Y)("ntk", SD.ntk, SS.ntk), "needs both"),
        (lambda: predict.gp_inference(kernel_fn(X, get=("ntk",)), Y)("nngp", SD), "lacks the nngp"),
        (lambda: predict.gp_inference(DD, Y)("ntk", SD.ntk.T), "k_test_train has shape"),
        (lambda: predict.gradient_descent_mse(DD.ntk, Y[:4]), "must have"),
        (lambda: predict.gradient_descent_mse(DD.ntk, Y)(1, 0, 0), "needs k_test_train"),
        (lambda: predict.gradient_descent_mse(DD.ntk, Y)(1, Y.T), "fx_train_0 must have shape"),
        (lambda: predict.gradient_descent_mse(DD.ntk, Y)(-1), "not negative"),
        (lambda: predict.gradient_descent_mse(np.triu(DD.ntk), Y)(1), "symmetric"),
        (lambda: predict.max_learning_rate(SD.ntk), "square"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()
