"""`distance` on odd inputs, odd networks and bad arguments."""

import functools
import math

import numpy as np
import pytest

import widelimit as wl
from widelimit._networks.graph.patterns import stacks_unrecognised
from widelimit.layers import Dense, Flatten, Nonlinearity, Sequential

X = np.array([(1, 1, 1), (1, -1, 0.5), (-0.5, 2, 0)])
RELU = wl.MLP([32, 32], weight_variance=2)
distance = functools.partial(wl.distance, effort=0.05, rng=1)


@pytest.mark.parametrize(
    ("multiples", "nudge"), [([1, 1, 1], 0), ([1, 0, 3], 0), ([1, 1], 1e-9), ([1e150, 1e-150], 0)]
)
def test_duplicate_zero_and_parallel_rows(multiples, nudge):
    x = np.outer(multiples, X[0])
    x[0, 0] += nudge
    truth = math.hypot(*multiples) * distance(RELU, X[:1]).value
    found = distance(RELU, x)
    assert (found.lower, found.value) == pytest.approx((truth, truth), rel=1e-5)
    assert truth < found.upper < 1.5 * truth


def test_thousands_of_equal_rows_count_as_one_scaled_row():
    many = distance(RELU, np.repeat(X[:2], [3600, 400], axis=0))
    two = distance(RELU, X[:2] * [[60], [20]])
    assert (many.lower, many.limit_size) == pytest.approx((two.lower, two.limit_size), rel=1e-6)
    assert many.upper == pytest.approx(two.upper, rel=1e-3)


def test_antipodal_rows_of_an_odd_network():
    net = wl.MLP([32], activation="erf")
    found, truth = (
        distance(net, [X[0], -X[0]], effort=0.5),
        math.sqrt(2) * distance(net, X[:1]).value,
    )
    assert found.value == pytest.approx(truth, rel=1e-5)
    assert found.upper < 2 * truth


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_the_bracket_scales_with_the_inputs(scale):
    """One seed draws the same networks at every scale, so only rounding may differ.

    That needs distinct eigenvalues, as X's kernel has. Among equal ones rounding picks the
    eigenvectors, and the sampled ends then differ as they do between seeds.
    """
    plain, scaled = distance(RELU, X), distance(RELU, scale * X)
    assert "upper: averaged flow (sampled)" in scaled.method
    found = (scaled.lower / scale, scaled.upper / scale, scaled.relative)
    assert found == pytest.approx((plain.lower, plain.upper, plain.relative), rel=1e-10)


@pytest.mark.parametrize(
    ("net", "x"),
    [
        (wl.MLP([]), np.ones((5000, 2))),
        (Sequential(Flatten(), Dense(3)), np.ones((2, 3, 3, 1))),
        (RELU, np.zeros((3, 2))),
    ],
)
def test_a_gaussian_output_is_at_distance_zero(net, x):
    found = distance(net, x)
    assert (found.lower, found.value, found.upper, found.relative) == (0, 0, 0, 0)


def test_a_constant_variance_is_at_distance_zero():
    found = distance(wl.MLP([8], activation="sign"), X[[0, 0]])
    assert found.lower == 0 and found.upper < 1e-8


def test_zero_inputs_of_an_activation_that_is_not_zero_there():
    net = wl.MLP([8, 8], activation="sigmoid")
    truth = math.sqrt(2) * distance(net, np.zeros((1, 2))).value
    assert 0 < distance(net, np.zeros((2, 2))).value == pytest.approx(truth, rel=1e-5)


def test_width_one():
    found = distance(wl.MLP([1]), X, effort=0.2)
    assert found.lower <= found.value <= found.upper < 1.4 * found.lower


def test_a_width_too_large_to_sample_keeps_the_proven_ends():
    net = wl.MLP([10**9] * 2, weight_variance=2)
    found = distance(net, X, effort=1)
    assert found.upper == wl.bound(net, X).value
    assert found.value == pytest.approx(0.0316 * 256 / 1e9, rel=0.02)
    assert "would need an effort of" in found.method


def test_a_billion_outputs():
    found = distance(wl.MLP([64], outputs=10**9), X)
    assert found.lower <= found.value <= found.upper < 1.5 * found.lower


def test_an_activation_without_a_lipschitz_constant():
    found = distance(wl.MLP([32, 32], activation="sign"), X, effort=0.2)
    assert found.row_range == pytest.approx((0, 0), abs=1e-9)
    assert found.upper < 2 * found.lower


def test_a_deep_network_that_is_almost_always_dead():
    """Its output is 0, except for rare huge values that carry the whole variance: W² = 2 tr K."""
    found = distance(wl.MLP([1] * 200, weight_variance=2), X)
    assert (found.lower, found.upper) == pytest.approx([math.sqrt(2) * found.limit_size] * 2, 1e-4)


def test_a_sampler_that_refuses_leaves_the_proven_ends(monkeypatch):
    def refuse(*arguments):
        raise wl.ResourceError("The sampled values underflow.")

    monkeypatch.setattr("widelimit._distance.joint.sampled.output_factors", refuse)
    found = distance(RELU, X)
    assert found.upper == wl.bound(RELU, X).value
    assert found.method.endswith("sampling failed: The sampled values underflow.")


@pytest.mark.parametrize("bias_variance", [0, 0.01])
def test_sampling_that_misses_the_rare_networks_claims_nothing(bias_variance):
    body = [Dense(1, weight_variance=2), Nonlinearity("relu")] * 40
    with stacks_unrecognised():
        found = distance(Sequential(*body, Dense(1, bias_variance=bias_variance)), X)
    assert (found.lower, found.upper, found.to_dict()["upper"]) == (0, math.inf, None)
    assert "sampling was discarded" in found.method


@pytest.mark.parametrize(
    ("net", "x", "options", "message"),
    [
        (wl.MLP([8], weights="uniform"), X, {}, "empirical_distance"),
        (wl.MLP([8], bias_variance=1, biases="rademacher"), X[:1], {}, "empirical_distance"),
        (Sequential(Dense(8), Nonlinearity("relu")), X, {}, "ends in a Dense"),
        (Sequential(Dense(10**9), Nonlinearity("relu"), Dense(2), Dense(1)), X, {}, "too large"),
        (
            Sequential(*[Dense(4), Nonlinearity("exp")] * 2, Dense(2), Dense(1)),
            X,
            {},
            "may be infinite",
        ),
        (RELU, X, {"p": 1}, "p=1 is known only"),
        (RELU, X, {"p": 0.5}, "p must be at least 1"),
        (RELU, X, {"confidence": 99}, "confidence must be below 1"),
        (RELU, X, {"effort": 0}, "effort must be above 0"),
        (RELU, np.ones((4001, 1)), {}, "at most 4,000"),
        (X, RELU, {}, "net must be an MLP"),
    ],
)
def test_refusals_say_why(net, x, options, message):
    with pytest.raises(wl.InputError, match=message):
        distance(net, x, **options)
