"""`sample` on MLPs, against explicit weights and closed forms."""

import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit._finite.sampling import affine, output_factors
from widelimit._networks.graph import lower

X = np.array([[1, 1, 1], [1, -1, 0.5], [-0.5, 2, 0], [0, 1, -1], [2, 0.5, -1], [-1, -1, 1.5]])
CUT = stats.truncnorm(-2, 2)
LAWS = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.uniform(-(3**0.5), 3**0.5, shape),
    "rademacher": lambda rng, shape: rng.choice([-1.0, 1.0], shape),
    "truncated_normal": lambda rng, shape: CUT.rvs(shape, random_state=rng) / CUT.std(),
}


def explicit(net, x, draws, rng):
    values = x
    layers = zip((*net.hidden, net.outputs), net.weight_variances, net.bias_variances, strict=True)
    for index, (width, weight_variance, bias_variance) in enumerate(layers):
        values = net.activation(values) if index else values
        fan_in = values.shape[-1]
        weights = LAWS[net.weights](rng, (draws, fan_in, width)) * (weight_variance / fan_in) ** 0.5
        biases = LAWS[net.biases or net.weights](rng, (draws, 1, width)) * bias_variance**0.5
        values = values @ weights + biases
    return values


def assert_same_law(ours, theirs, rng):
    """Kolmogorov–Smirnov tests on a coordinate, on projections and on the length."""
    ours, theirs = (each.reshape(len(each), -1) for each in (ours, theirs))
    directions = np.column_stack([np.eye(ours.shape[1], 1), rng.normal(size=(ours.shape[1], 3))])
    views = [
        np.column_stack([each @ directions, np.linalg.norm(each, axis=1)]).round(9)
        for each in (ours, theirs)
    ]
    assert stats.ks_2samp(*views, method="asymp").pvalue.min() > 1e-4


@pytest.mark.parametrize(
    ("net", "x"),
    [
        (wl.MLP([2, 2], weight_variance=2), X),
        (wl.MLP([1, 1, 1], activation="tanh", weight_variance=4), X[:2]),
        (wl.MLP([7, 5, 6], outputs=2, weight_variance=[1, 2, 3, 4], bias_variance=0.2), X[:2]),
        (wl.MLP([12, 3], activation="gelu", bias_variance=[0.5, 0, 0.1]), X[:3]),
        (wl.MLP([5, 4], activation="sign"), X[:3]),
        (wl.MLP([4, 4], activation="abs"), np.vstack([X[0], -X[0], X[0], 0 * X[0], X[1]])),
        (wl.MLP([], outputs=3, bias_variance=0.5), X[:2]),
        (wl.MLP([3, 2], outputs=2, weight_variance=2), X[:1]),
        (
            wl.MLP([3, 4], activation=wl.activation("leaky_relu", slope=0.4), bias_variance=0.3),
            X[:1],
        ),
        (wl.MLP([3, 2], activation="identity"), X[:1]),
        (wl.MLP([3, 2], weights="uniform", bias_variance=0.5), X[:2]),
        (wl.MLP([2], activation="tanh", weights="rademacher", bias_variance=0.5), X[:2]),
        (wl.MLP([], weights="truncated_normal", weight_variance=3), np.array([[1.0]])),
        (wl.MLP([2], biases="rademacher", weight_variance=0.2, bias_variance=1), X[:2]),
        (wl.MLP([2], weights="rademacher", biases="gaussian", bias_variance=0.3), X[:2]),
    ],
    ids=str,
)
def test_narrow_networks_have_the_law_of_explicit_weights(net, x, rng):
    ours = wl.sample(net, x, 30_000, rng=rng)
    assert ours.shape == (30_000, len(x), net.outputs)
    assert_same_law(ours, explicit(net, x, 30_000, rng), rng)


@pytest.mark.parametrize("weights", ["gaussian", "uniform"])
@pytest.mark.parametrize("outputs", [1, 9])
def test_streaming_in_blocks_keeps_the_law(weights, outputs, rng, monkeypatch):
    monkeypatch.setattr(affine, "BLOCK", 4000)
    net = wl.MLP([19, 11], outputs=outputs, bias_variance=0.05, weights=weights)
    assert_same_law(wl.sample(net, X, 10_000, rng=rng), explicit(net, X, 10_000, rng), rng)


@pytest.mark.parametrize("inputs", [1, 3])
def test_the_atom_at_zero_survives(inputs, rng):
    dead = wl.sample(wl.MLP([4, 5, 4]), X[:inputs], 50_000, rng=rng)[:, -1, 0] == 0
    assert abs(dead.mean() - (1 - (15 / 16) ** 2 * 31 / 32)) < 4 * stats.sem(dead)


@given(
    hidden=st.lists(st.integers(1, 40), max_size=3),
    activation=st.sampled_from(["relu", "tanh", "sign"]),
    weights=st.sampled_from(list(LAWS)),
)
def test_equal_inputs_have_equal_outputs_and_zero_gives_zero(hidden, activation, weights):
    x = np.vstack([X[3], X[1], [-0.0, 1, -1], np.zeros(3)])
    values = wl.sample(wl.MLP(hidden, activation=activation, weights=weights), x, 20, rng=0)
    np.testing.assert_array_equal(values[:, 0], values[:, 2])
    assert not values[:, 3].any()


@pytest.mark.parametrize(("inputs", "width"), [(4, 300), (70, 400), (300, 20)])
def test_factors_of_one_hidden_layer_average_to_the_kernel(inputs, width, rng):
    x = rng.normal(size=(inputs, 5))
    net = wl.MLP([width], weight_variance=2, bias_variance=0.1)
    factors = output_factors(lower(net, x.shape[1:]), x, 200, rng)
    assert factors.shape == (200, min(inputs, width + 1), inputs)
    covariances = factors[..., -4:].mT @ factors[..., -4:]
    error = covariances.mean(axis=0) - wl.nngp(net, x[-4:])
    assert (np.abs(error) < 4.5 * stats.sem(covariances)).all()


def test_factors_without_a_hidden_layer_are_exact(rng):
    x = X[[0, 1, 0]]
    factors = output_factors(lower(wl.MLP([], bias_variance=0.5), x.shape[1:]), x, 3, rng)
    np.testing.assert_allclose(factors.mT @ factors, [x @ x.T / 3 + 0.5] * 3, rtol=1e-14)


def test_a_billion_relu_units_on_one_input(rng):
    net = wl.MLP([10**9] * 3, weight_variance=2)
    variances = np.square(output_factors(lower(net, X[:1].shape[1:]), X[:1], 20_000, rng)).ravel()
    assert stats.kstest(variances, "norm", (2, 2 * (15e-9) ** 0.5)).pvalue > 1e-3
    assert (
        stats.kstest(wl.sample(net, X[:1], 20_000, rng=rng).ravel(), "norm", (0, 2**0.5)).pvalue
        > 1e-3
    )


def test_a_wide_layer_is_never_held_whole():
    wl.sample(wl.MLP([1000]), X, 1)  # Compiles.
    tracemalloc.start()
    try:
        wl.sample(wl.MLP([10**6]), X, 1, rng=0)
        assert tracemalloc.get_traced_memory()[1] < 8 * 10**6 * len(X) / 5
    finally:
        tracemalloc.stop()


def test_nearly_parallel_inputs_keep_their_difference(rng):
    x = np.array([[1, 0], [1, 1e-12]])
    values = wl.sample(wl.MLP([16, 16], weight_variance=2), x, 20_000, rng=rng)
    squares = np.square((values[:, 0, 0] - values[:, 1, 0]) / 1e-12)
    assert abs(squares.mean() - 1) < 4 * stats.sem(squares)


@pytest.mark.parametrize("inputs", [1, 3, 70])
@pytest.mark.parametrize("scale", [2.0**-660, 2.0**660])
def test_relu_draws_scale_with_each_input(inputs, scale, rng):
    net, x = wl.MLP([300, 300], weight_variance=2), rng.normal(size=(inputs, 3))
    scales = np.resize([scale, 1 / scale], (inputs, 1))
    scaled = wl.sample(net, x * scales, 5, rng=1) / scales
    np.testing.assert_allclose(scaled, wl.sample(net, x, 5, rng=1), rtol=0, atol=1e-10)


def test_ten_thousand_layers(rng):
    net = wl.MLP([8] * 10_000, activation="tanh", bias_variance=0.5)
    assert 0.4 < wl.sample(net, X[:2], 40, rng=rng, workers=1).std() < 1.6


@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize(("variance", "fault"), [(1e100, "overflow"), (1e-100, "underflow")])
def test_leaving_the_range_names_the_layer(inputs, variance, fault):
    with pytest.raises(wl.InputError, match=f"{fault}.*layer 7"):
        wl.sample(wl.MLP([32] * 10, weight_variance=variance), X[:inputs], 10, rng=0)


@pytest.mark.parametrize("function", [wl.sample, wl.sample_limit])
def test_one_seed_gives_one_result_whatever_the_workers(function):
    net = wl.MLP([16], outputs=50)
    alone = function(net, X, 15_000, rng=5, workers=1)
    assert len(np.unique(alone[:, 0, 0])) > 14_990
    np.testing.assert_array_equal(alone, function(net, X, 15_000, rng=5, workers=3))
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(alone, function(net, X, 15_000, rng=5, executor=pool))


@pytest.mark.parametrize(
    ("net", "draws", "message"),
    [
        (wl.MLP([8]), 0, "draws must be"),
        (wl.MLP([8]), 10**13, "memory"),
        (wl.MLP([10**9] * 2), 10**4, "core-hours"),
        (wl.MLP([10**11], weights="uniform"), 1, "memory|core-hours"),
        ("relu", 1, "net must be"),
    ],
)
def test_refusals(net, draws, message):
    with pytest.raises(wl.InputError, match=message):
        wl.sample(net, X, draws)


@pytest.mark.parametrize("name", ["relu", "hardtanh"])
def test_signed_sums_on_a_kink_have_its_slope(name):
    """In whole numbers, all eight patterns of signs are exact. Two are 0, and two ±1."""
    net = wl.MLP([400], activation=name, weights="rademacher", weight_variance=3.0)
    z = np.array(list(itertools.product([-1, 1], repeat=3))) @ [[1, 7], [2, 2], [3, 1]] / 10
    x, f = np.array([[0.1, 0.2, 0.3], [0.7, 0.2, 0.1]]), net.activation
    expected = 3 * (f(z).T @ f(z) + x @ x.T * (f.derivative(z).T @ f.derivative(z))) / 8
    found = wl.sample_kernels(net, x, 400, kind="ntk", rng=0)
    assert (abs(found.mean(axis=0) - expected) < 5 * stats.sem(found)).all()


@pytest.mark.parametrize("is_image", [False, True])
def test_signed_sums_that_cancel_have_the_sign_0(is_image):
    """That is so for two patterns in eight, so the outputs have the variance ¾."""
    first, x = wl.layers.Dense(4, weights="rademacher"), np.array([[0.1, 0.2, 0.3]])
    if is_image:
        first, x = wl.layers.Conv(4, (3,), padding="valid", weights="rademacher"), x[..., None]
    rest = wl.layers.Nonlinearity("sign"), wl.layers.Flatten(), wl.layers.Dense(1)
    squares = wl.sample(wl.layers.Sequential(first, *rest), x, 20_000, rng=0).ravel() ** 2
    assert abs(squares.mean() - 0.75) < 5 * stats.sem(squares)


def test_a_signed_sum_goes_to_the_nearest_kink():
    """Beside such terms, all kinks are within rounding of 0."""
    first = wl.layers.Dense(4000, weights="rademacher")
    net = wl.layers.Sequential(first, wl.layers.Nonlinearity("hardtanh"))
    found = wl.sample(net, [[1e16, 1e16]], 1, rng=0).ravel() == 0
    assert abs(found.mean() - 0.5) < 5 * stats.sem(found)
