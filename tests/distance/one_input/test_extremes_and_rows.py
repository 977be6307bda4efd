import math

import numpy as np
import pytest
from scipy import special

import widelimit as wl
from widelimit._distance.one_input import one_input_distance, row_distances
from widelimit._support.parallel import SERIAL, Runner

ONES = np.ones(3)


@pytest.mark.parametrize(
    ("net", "row"),
    [
        (wl.MLP([]), ONES),
        (wl.MLP([8, 8], activation="tanh"), 0 * ONES),
        (wl.MLP([8, 8], weight_variance=[1, 1, 0], bias_variance=1), ONES),
        (wl.MLP([8], activation="sigmoid"), 0 * ONES),
        (wl.MLP([1, 8], activation="sign", bias_variance=0.3), ONES),
    ],
    ids=["linear", "zero input", "no last weights", "constant features", "sign"],
)
def test_networks_that_are_gaussian(net, row):
    value, error = one_input_distance(net, row, 2)
    assert value == 0
    assert error < 1e-13


def test_a_layer_without_weights_forgets_the_past():
    cut = wl.MLP([2, 16], activation="tanh", weight_variance=[1, 0, 1], bias_variance=[0, 1, 0])
    expected, _ = one_input_distance(wl.MLP([16], activation="tanh"), ONES, 2)
    assert one_input_distance(cut, ONES, 2)[0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("name", "scale", "like"),
    [
        ("relu", 1e-150, "relu"),
        ("relu", 1e200, "relu"),
        ("tanh", 1e-150, "identity"),
        ("gelu", 1e150, "relu"),
    ],
)
def test_extreme_scales(name, scale, like):
    value, _ = one_input_distance(wl.MLP([20, 30], activation=name), scale * ONES, 3)
    expected, _ = one_input_distance(wl.MLP([20, 30], activation=like), ONES, 3)
    assert value / scale == pytest.approx(expected, rel=1e-7)


def test_a_very_deep_network_is_as_far_as_an_independent_one():
    # E|F|² = K, but almost every draw is nearly 0: no coupling beats the independent one.
    value, error = one_input_distance(wl.MLP([256] * 10_000, weight_variance=2), ONES, 2)
    assert abs(value - 2) <= error < 1e-5


@pytest.mark.parametrize("name", ["relu", "tanh"])
def test_a_contracting_network_forgets_its_depth(name):
    deep, shallow = (
        one_input_distance(wl.MLP([64] * depth, activation=name, bias_variance=0.5), ONES, 2)
        for depth in (10_000, 30)
    )
    assert deep[0] == pytest.approx(shallow[0], rel=1e-5)


@pytest.mark.parametrize(
    ("net", "p", "message"),
    [
        (wl.MLP([64] * 10_000), 2, "vanishes at layer 1995"),
        (wl.MLP([64] * 10_000, weight_variance=8), 2, "overflows at layer 997"),
        (wl.MLP([2] * 10_000, weight_variance=2, bias_variance=1), 2, "would take minutes"),
        (wl.MLP([8, 8], activation="exp"), 2, "may be infinite"),
        (wl.MLP([8]), 1e6, "p must be at most"),
    ],
    ids=["vanishing", "exploding", "endless", "infinite", "high p"],
)
def test_refusals(net, p, message):
    with pytest.raises(wl.InputError, match=message):
        one_input_distance(net, ONES, p)


def test_an_unresolved_activation_warns():
    rough = wl.custom_activation(lambda z: np.sin(200 * z))
    with pytest.warns(wl.AccuracyWarning, match="only to within"):
        one_input_distance(wl.MLP([64], activation=rough), ONES, 2)


def test_the_distance_rises_with_p():
    values = [one_input_distance(wl.MLP([64]), ONES, p)[0] for p in (1, 1.01, 2.5, 20, 100)]
    assert np.all(np.diff(values) > 0)


@pytest.mark.parametrize(
    "net",
    [
        wl.MLP([64], outputs=2, activation="tanh"),
        wl.MLP([32, 32], bias_variance=0.1),
        wl.MLP([32, 32], bias_variance=[0.1, 0, 0]),
    ],
    ids=["tanh", "relu with biases", "relu"],
)
def test_rows_agree_with_single_inputs(net, rng):
    x = rng.normal(size=(500, 3)) * np.exp(rng.normal(size=(500, 1)) / 2)
    x[0], x[1] = 0, -x[2]
    values, errors = row_distances(net, x, 2, SERIAL)
    assert np.all(errors <= 2e-5 * values)
    for row in (0, 1, 2, *np.argsort(values)[5::120]):
        value, error = one_input_distance(net, x[row], 2)
        assert abs(values[row] - value) <= errors[row] + error


def test_rows_of_one_norm_and_any_workers(rng):
    net = wl.MLP([64], activation="tanh")
    x = rng.normal(size=(300, 3)) * (1 + 1e-12 * rng.normal(size=(300, 1)))
    x *= math.sqrt(3) * (1 + 1e-13 * np.arange(300))[:, None] / np.linalg.norm(x, axis=1)[:, None]
    values, _ = row_distances(net, x, 2, SERIAL)
    np.testing.assert_allclose(values, one_input_distance(net, ONES, 2)[0], rtol=1e-8)
    np.testing.assert_array_equal(values, row_distances(net, x, 2, Runner(workers=2))[0])


@pytest.mark.parametrize(("name", "outputs"), [("cos", 2), ("gaussian", 30)])
def test_a_bounded_variance_has_no_far_tail(name, outputs):
    net = wl.MLP([33], outputs=outputs, activation=name, weight_variance=2)
    value, error = one_input_distance(net, ONES, 8)
    assert error < 1e-6 * value < 1e-6


def test_a_very_high_order_against_the_laplace_law():
    # Two linear units give a Laplace variable of variance 1, whose quantiles are explicit.
    p = 200
    log_tail = -np.linspace(1e-3, 2000, 400_000)
    gap = -log_tail / np.sqrt(2) + special.ndtri_exp(log_tail - np.log(2))
    log_cost = special.logsumexp(p * np.log(np.abs(gap)) + log_tail) + np.log(
        log_tail[0] - log_tail[1]
    )
    found = wl.distance(wl.MLP([2], activation="identity"), [[1.0]], p=p)
    assert found.value == pytest.approx(np.exp(log_cost / p), rel=1e-6)
