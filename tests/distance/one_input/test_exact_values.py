"""The exact distance at one input, against values found in other ways."""

import math

import numpy as np
import pytest
from cases import reference_cases, reference_mlp
from scipy import integrate, signal, stats

import widelimit as wl
from widelimit._distance.one_input import chain, one_input_distance

ONES = np.ones(3)


def agree(first, second):
    return abs(first[0] - second[0]) <= first[1] + second[1]


@pytest.mark.parametrize("case", reference_cases("exact_wasserstein"))
def test_reference_values(case):
    value, error = one_input_distance(reference_mlp(case), np.array(case["input"]), case["p"])
    assert value == pytest.approx(case["distance"], rel=case["rtol"], abs=0)
    # The reported error covers the true one. Refinement stops once it is 1e-6, plus rounding.
    assert abs(value - case["distance"]) <= error <= 1.01e-6 * case["distance"]


@pytest.mark.parametrize("width", [10**9, 10**12 + 1, 10**15])
@pytest.mark.parametrize(("p", "constant"), [(1, 0.943758), (2, 1.530931), (8, 14.98144)])
def test_very_wide_relu_follows_the_first_order_law(width, p, constant):
    net = wl.MLP([width, width // 2], weight_variance=[1, 2, 2])
    value, error = one_input_distance(net, ONES, p)
    assert value == pytest.approx(constant * 3 / width, rel=2e-6, abs=0)
    assert error < 1e-5 * value


def test_very_wide_tanh_follows_the_first_order_law():
    second, fourth = (stats.norm.expect(lambda z, k=k: np.tanh(z) ** k) for k in (2, 4))
    expected = math.sqrt(second * 3 / 32) * (fourth / second**2 - 1) / 1e11
    value, error = one_input_distance(wl.MLP([10**11], activation="tanh"), ONES, 2)
    assert abs(value - expected) <= error <= 1e-5 * expected


def linear_network_distance(degrees, p):
    """|F|² is a product of χ² variables, the output's last: convolve their laws in logarithms."""
    step = 0.002
    t = np.arange(-20_000, 20_001) * step
    density, *others = (stats.loggamma.pdf(t, n / 2, loc=-math.log(n / 2)) for n in degrees)
    for other in others:
        density = np.maximum(signal.fftconvolve(density, other, "same"), 0) * step
    density[density < 1e-14] = 0
    above = integrate.cumulative_simpson(density[::-1], dx=step, initial=0)[::-1]
    partner = stats.chi.isf(np.clip(above, 1e-300, 1 - 1e-16), degrees[-1])
    cost = np.abs(math.sqrt(degrees[-1]) * np.exp(t / 2) - partner) ** p
    return (step * density @ cost) ** (1 / p)


@pytest.mark.parametrize(
    ("hidden", "outputs", "p"),
    [([16], 1000, 2), ([8, 32], 500, 1), ([5], 4, 1.3), ([40] * 60, 3, 2), ([2000], 300_000, 2)],
)
def test_many_outputs_depth_and_fractional_p(hidden, outputs, p):
    net = wl.MLP(hidden, outputs=outputs, activation="identity")
    expected = linear_network_distance([*hidden, outputs], p)
    assert one_input_distance(net, ONES, p)[0] == pytest.approx(expected, rel=3e-6)


def test_countless_outputs_show_the_variance_itself():
    net = wl.MLP([6], outputs=10**15, activation="identity")
    expected = math.sqrt(1e15 * (2 - 2 * stats.chi.mean(6) / math.sqrt(6)))
    assert one_input_distance(net, ONES, 2)[0] == pytest.approx(expected, rel=1e-6)


def test_gelu_against_explicit_weights(rng):
    net = wl.MLP([3, 2], activation="gelu", weight_variance=2, bias_variance=0.05)
    values = np.ones((20, 20_000, 3))
    for width in (3, 2, 1):
        fan_in = values.shape[-1]
        weights = rng.normal(0, math.sqrt(2 / fan_in), (*values.shape, width))
        output = np.einsum("bdi,bdij->bdj", values, weights)
        output += rng.normal(0, math.sqrt(0.05), output.shape)
        values = output * stats.norm.cdf(output)
    limit = stats.halfnorm.ppf((np.arange(20_000) + 0.5) / 20_000) * wl.nngp(net, [ONES])[0] ** 0.5
    batches = np.abs(np.sort(np.abs(output[..., 0])) - limit).mean(axis=1)
    assert abs(one_input_distance(net, ONES, 1)[0] - batches.mean()) < 4 * stats.sem(batches)


@pytest.mark.parametrize(("hidden", "bias"), [([4, 6], 0.0), ([64] * 40, 0.0), ([200] * 100, 0.1)])
def test_the_general_chain_agrees_with_the_homogeneous_one(hidden, bias):
    unknown = wl.custom_activation(lambda z: np.maximum(z, 0), kinks=[0])
    general, homogeneous = (
        one_input_distance(
            wl.MLP(hidden, activation=f, weight_variance=1.9, bias_variance=bias), ONES, 2
        )
        for f in (unknown, "relu")
    )
    assert agree(general, homogeneous)
    assert general[1] < 1e-5 * general[0]


@pytest.mark.parametrize(("name", "width"), [("tanh", 64), ("gelu", 10**6)])
def test_a_tabulated_layer_agrees_with_a_computed_one(name, width, monkeypatch):
    net = wl.MLP([width] * 20, activation=name, weight_variance=2)
    computed = one_input_distance(net, ONES, 2)
    monkeypatch.setattr(chain, "_LONG_RUN", 0)
    tabulated = one_input_distance(net, ONES, 2)
    assert tabulated != computed
    assert agree(tabulated, computed)


def test_a_wave_of_large_variance_has_a_uniform_phase():
    # With one neuron, F = sin(phase)·z. Its tail at r is a mean over the phase.
    r, phase = np.linspace(0, 3, 3001)[1:] ** 2, (np.arange(2000) + 0.5) * math.pi / 4000
    tail = 2 * stats.norm.sf(r[:, None] / np.sin(phase)).mean(axis=1)
    expected = integrate.trapezoid(np.abs(tail - 2 * stats.norm.sf(r * math.sqrt(2))), r)
    value, _ = one_input_distance(wl.MLP([1], activation="sin"), 1e150 * ONES, 1)
    assert value == pytest.approx(expected, rel=1e-4)
