"""Marginal distances against quadrature, the exact Gaussian distance, and explicit networks."""

import math

import numpy as np
import pytest
from cases import reference_cases
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import widelimit as wl
from widelimit._distance.marginals import networks
from widelimit._distance.marginals.answer import measure_marginal
from widelimit._finite.subject import subject_of
from widelimit._networks.graph.patterns import stacks_unrecognised
from widelimit._support.parallel import SERIAL
from widelimit.layers import (
    Aggregate,
    Concatenate,
    Conv,
    Dense,
    Dropout,
    GlobalAvgPool,
    Identity,
    LayerNorm,
    Nonlinearity,
    Residual,
    Sequential,
)

RELU, ROW, PAIR = Nonlinearity("relu"), [[1.0, 1.0, 1.0]], [[1.0, 0.3], [0.2, 1.0]]
CASES = {case.id: case.values[0] for case in reference_cases("marginals")}


def measured(case, **options):
    settings = {
        name: case[name] for name in ("activation", "weights", "weight_variance", "bias_variance")
    }
    of = "outputs" if len(case["inputs"]) == 1 else "differences"
    return wl.marginal_distance(
        wl.MLP(case["hidden_widths"], **settings), case["inputs"], of=of, **options
    )


def assert_near(found, truth, error=0.0, rel=0.05):
    assert abs(found.relative - truth) < 4 * math.hypot(found.standard_error, error)
    assert found.relative == pytest.approx(truth, rel=rel)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_values(name):
    assert_near(
        measured(CASES[name], effort=0.15, rng=0), CASES[name]["relative"], CASES[name]["error"]
    )


@pytest.mark.parametrize("name", ["tanh-uniform-277-output", "relu-uniform-24x20-difference"])
@pytest.mark.slow
def test_the_standard_error_over_seeds(name):
    found = [measured(CASES[name], effort=0.01, rng=seed) for seed in range(30)]
    scores = [(each.relative - CASES[name]["relative"]) / each.standard_error for each in found]
    # For 30 standard scores, both limits are about 3.5 of their own standard errors away.
    assert abs(np.mean(scores)) < 0.65 and 0.55 < np.std(scores) < 1.5


@pytest.mark.parametrize("knows_limit", [True, False])
@pytest.mark.parametrize(
    ("activation", "hidden"), [("tanh", [4096] * 3), ("relu", [300, 900]), ("relu", [3] * 4)]
)
def test_sampling_agrees_with_quadrature(activation, hidden, knows_limit, monkeypatch):
    net = wl.MLP(hidden, activation=activation, weight_variance=2, bias_variance=0.1)
    exact = wl.distance(net, ROW).relative
    assert wl.marginal_distance(net, ROW).relative == pytest.approx(exact, rel=1e-12)
    monkeypatch.setattr(networks, "is_gaussian", lambda _: knows_limit)
    with stacks_unrecognised():
        found = wl.marginal_distance(net._as_layers(), ROW, effort=0.15, rng=0)
    assert found.method.startswith("sampled")
    assert_near(found, exact, rel=0.1)


def test_a_lattice_of_outputs_is_farther_than_its_kurtosis_says():
    """With signs for weights and activation, √n times the output is a sum of n signs."""
    width = 400
    scores = stats.norm.ppf(stats.binom.cdf(np.arange(-1, width + 1), width, 0.5))
    places = (2 * np.arange(width + 1) - width) / math.sqrt(width)
    exact = math.sqrt(2 + 2 * places @ np.diff(stats.norm.pdf(scores)))
    net = wl.MLP([width], activation="sign", weights="rademacher")
    found = wl.marginal_distance(net, [[1.0]], effort=0.1, rng=0)
    assert found.relative == pytest.approx(exact, rel=0.03) and exact > 50 * 2 / width / 96**0.5


def test_a_uniform_bias_alone():
    """The monotone coupling of a uniform with a normal has the correlation √(3/π)."""
    net = wl.MLP([8], weights="uniform", weight_variance=[1, 0], bias_variance=1)
    found = wl.marginal_distance(net, ROW, effort=0.05, rng=0)
    assert_near(found, math.sqrt(2 - 2 * math.sqrt(3 / math.pi)), rel=0.01)


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ((3, 2, 2), [Conv(3, 2), RELU, Conv(3, 2, bias_variance=0.2), RELU, GlobalAvgPool()]),
        ((4,), [Dense(6), Residual(LayerNorm(), RELU, Dense(6)), RELU, Dropout(0.3)]),
        ((2,), [Concatenate(Identity(), Sequential(Dense(3, weight_variance=9), RELU))]),
        ((3, 2 + 3), [Dense(4), Aggregate(), RELU, GlobalAvgPool()]),
    ],
)
def test_other_networks_against_their_sorted_outputs(shape, body):
    net, x = Sequential(*body, Dense(1)), np.random.default_rng(0).normal(size=(2, *shape))
    outputs, kernel = wl.sample(net, x, 160_000, rng=1)[..., 0], wl.nngp(net, x)
    differences = outputs @ [1, -1] / math.sqrt(kernel.trace() - 2 * kernel[0, 1])
    parts = np.sort(differences.reshape(8, 2, -1))
    moved = parts - special.ndtri((np.arange(parts.shape[-1]) + 0.5) / parts.shape[-1])
    roots = np.sqrt(moved.prod(axis=1).mean(axis=1))
    found = wl.marginal_distance(net, x, of="differences", effort=0.05, rng=0)
    assert_near(found, roots.mean(), stats.sem(roots))


def test_a_sample_of_the_rows_stands_for_all(rng):
    net = wl.MLP([24], activation="tanh", weight_variance=2)
    x = rng.normal(size=(500, 2)) * rng.lognormal(size=(500, 1))
    exact = wl.marginal_distance(net, x)
    with stacks_unrecognised():
        found = [
            wl.marginal_distance(net._as_layers(), x, effort=0.02, rng=seed) for seed in range(12)
        ]
    assert "of 500 rows" in found[0].method
    scores = [(each.relative - exact.relative) / each.standard_error for each in found]
    assert np.abs(scores).max() < 4 and np.std(scores) > 0.2


def test_an_offset_does_not_hide_the_differences():
    plain, offset = (wl.MLP([32], bias_variance=[0, bias]) for bias in (0, 100))
    outputs = [wl.marginal_distance(net, PAIR).relative for net in (plain, offset)]
    found = [
        wl.marginal_distance(net, PAIR, of="differences", effort=0.02, rng=0)
        for net in (plain, offset)
    ]
    assert outputs[1] < outputs[0] / 100 and found[0] == found[1]


@settings(max_examples=5)
@given(st.integers(-400, 400))
def test_the_scale_of_a_relu_networks_inputs_does_not_matter(power):
    net = wl.MLP([12, 12], weights="uniform")
    found = [
        wl.marginal_distance(net, np.ldexp(PAIR, each), of="differences", effort=0.002, rng=0)
        for each in (0, power)
    ]
    assert found[1].relative == pytest.approx(found[0].relative, rel=1e-6)


@pytest.mark.parametrize("width", [6, 16, 64])
def test_the_inversion_alone_is_right_in_narrow_layers(width):
    """It is all there is when a distance is carried to another width."""
    net = wl.MLP([width])
    with stacks_unrecognised():
        subject = subject_of(wl.MLP([2]), ROW, SERIAL)
        measured = measure_marginal(subject, "outputs", 0.1, 0).measurement
    inverted = math.sqrt(measured._inversion(width, slice(1))[0, 0])
    assert inverted == pytest.approx(wl.distance(net, ROW).relative, rel=0.03)
