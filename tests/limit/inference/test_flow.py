"""`gradient_flow`, against reference values, the matrix exponential and real training."""

import math

import numpy as np
import pytest
from cases import assert_agrees, reference_cases, reference_mlp
from scipy import linalg, stats

import widelimit as wl
from widelimit.layers import Conv, Dense, Flatten, Nonlinearity, Sequential

NET = wl.MLP([64], weight_variance=2, bias_variance=0.1)


@pytest.mark.parametrize("case", reference_cases("posterior"))
@pytest.mark.parametrize("kernel", ["nngp", "ntk"])
def test_reference_curves(case, kernel):
    unit = np.diag(case["kernels"][kernel]["train_train"]).mean()
    ridge = case["diag_reg"] * (1 if case["diag_reg_absolute"] else unit)
    data = reference_mlp(case), case["train_inputs"], case["train_targets"]
    flow = wl.gradient_flow(*data, kernel=kernel, ridge=ridge, learning_rate=case["learning_rate"])
    for point in [*case["gradient_flow"], case["gp"]]:
        time, expected = point.get("time") or math.inf, point[kernel]
        full = flow.predict(case["test_inputs"], time=time, full_covariance=True)
        assert_agrees(full.mean, expected["mean"], case["rtol"])
        assert_agrees(full.covariance, expected["covariance"], case["rtol"])
        variance = flow.predict(case["test_inputs"], time=time).variance
        assert_agrees(variance, np.diag(expected["covariance"]), case["rtol"])


@pytest.mark.parametrize("time", [0, 300, 1e308, math.inf])
def test_many_images_with_repeats_match_the_matrix_exponential(time, rng):
    net = Sequential(Conv(8, 2, bias_variance=0.1), Nonlinearity("relu"), Flatten(), Dense(1))
    x, tests = rng.normal(size=(2, 300, 2, 2, 1))
    x[290:], y = x[:10], rng.normal(size=300)
    system = wl.ntk(net, x) + 0.05 * np.eye(300)
    decay = linalg.expm(-min(time, 1e6) * system / 300)
    weights = wl.ntk(net, tests, x) @ np.linalg.solve(system, np.eye(300) - decay)
    both = np.hstack([np.eye(300), -weights])
    flow = wl.gradient_flow(net, x, y, ridge=0.05)
    prediction = flow.predict(tests, time=time, full_covariance=True)
    assert_agrees(prediction.mean, weights @ y, 1e-9)
    assert_agrees(prediction.covariance, both @ wl.nngp(net, np.vstack([tests, x])) @ both.T, 1e-9)


def test_wide_networks_really_trained_by_gradient_descent(rng):
    networks, width, steps, rate = 100, 1024, 100, 0.03
    x = np.array([[1, 0], [0, 1], [-1, 0.5], [0.2, -1], [1, 1], [-1, -0.5]])
    y = np.array([1.0, -1, 0.5, 1.5])
    # Weights and bias of a layer side by side, in the NTK parameterization.
    inputs = np.column_stack([x * (2 / 2) ** 0.5, np.full(6, 0.1**0.5)])
    first, second = rng.normal(size=(networks, 3, width)), rng.normal(size=(networks, width, 1))
    bias, scale = rng.normal(size=(networks, 1, 1)), (2 / width) ** 0.5
    for _ in range(steps + 1):
        features = np.maximum(inputs @ first, 0)
        outputs = scale * features @ second + 0.1**0.5 * bias
        step = rate * (outputs[:, :4] - y[:, None]) / 4
        first -= scale * (inputs[:4] * step).mT @ (features[:, :4] > 0) * second.mT
        second -= scale * features[:, :4].mT @ step
        bias -= 0.1**0.5 * step.sum(axis=1, keepdims=True)
    outputs = outputs[..., 0]
    prediction = wl.gradient_flow(NET, x[:4], y, learning_rate=rate).predict(x, time=steps)
    assert (np.abs(outputs.mean(axis=0) - prediction.mean) < 4 * stats.sem(outputs)).all()
    squares = np.square(outputs - prediction.mean)
    assert (np.abs(squares.mean(axis=0) - prediction.variance) < 4 * stats.sem(squares)).all()


def test_a_singular_kernel_needs_no_ridge_at_finite_time_and_ends_at_least_squares(rng):
    x, y, tests = rng.normal(size=(9, 2)), rng.normal(size=9), rng.normal(size=(3, 2))
    flow, best = wl.gradient_flow(wl.MLP([]), x, y), np.linalg.lstsq(x, y)[0]
    early = best - linalg.expm(-4 * x.T @ x / 2 / 9) @ best
    assert_agrees(flow.predict(tests, time=4).mean, tests @ early, 1e-12)
    for time, message in [(1e30, "left untrained"), (math.inf, "added to ridge")]:
        with pytest.warns(wl.AccuracyWarning, match=message):
            assert_agrees(flow.predict(tests, time=time).mean, tests @ best, 1e-5)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("kernel", "targets"), [("ntk", (6, 2)), ("nngp", (6,))])
def test_an_array_of_times_adds_a_first_axis(kernel, targets, full, rng):
    flow = wl.gradient_flow(NET, rng.normal(size=(6, 3)), rng.normal(size=targets), kernel=kernel)
    tests, times = rng.normal(size=(300, 3)), np.array([5, 0, math.inf])
    found = flow.predict(tests, time=times, full_covariance=full)
    singles = [flow.predict(tests, time=time, full_covariance=full) for time in times]
    for name in ["mean", "variance"] + ["covariance"] * full:
        assert np.array_equal(getattr(found, name), [getattr(each, name) for each in singles])
    assert flow.predict(tests, time=[5]).mean.shape == (1, 300, *targets[1:])


@pytest.mark.parametrize("time", [-1, -math.inf, math.nan, "1", [], [1, -2], [[1, 2]]])
def test_bad_times_are_refused(time):
    with pytest.raises(wl.InputError, match="time must"):
        wl.gradient_flow(NET, [[1]], [1]).predict([[2]], time=time)
