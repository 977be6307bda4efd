"""`signal_propagation`, against known values, deep kernels and explicit networks."""

import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit._limit.kernels import phase_grid
from widelimit._networks.activations import BUILT_IN
from widelimit.layers import Conv, Dense, Flatten, Nonlinearity, Sequential

X = math.sqrt(2) * np.array([[1, 0], [0.6, 0.8]])  # Of mean square 1.


def network(activation, weights, biases, depth=1):
    options = {"weight_variance": weights, "bias_variance": biases}
    return wl.MLP([500] * depth, activation=activation, **options)


def propagated(*settings, **options):
    return wl.signal_propagation(network(*settings), **options)


def followed(*settings):
    """The variance and the correlation at each layer."""
    kernels = np.array([each.nngp for each in wl.layer_kernels(network(*settings), X)])
    return kernels[:, 0, 0], kernels[:, 0, 1] / kernels[:, 0, 0]


def test_tanh_is_critical_at_the_known_variance():
    assert [propagated("tanh", w, 0.05).phase for w in (1.755, 1.765)] == ["ordered", "chaotic"]
    for biases in (0, 0.05):
        found = propagated(
            "tanh", wl.critical_weight_variance("tanh", bias_variance=biases), biases
        )
        assert (found.phase, found.correlation_depth_scale) == ("critical", math.inf)


@given(st.floats(0.1, 10), st.floats(0.01, 2))
def test_erf_obeys_its_closed_forms(weights, biases):
    found = propagated("erf", weights, biases)
    q, c = found.fixed_variance, found.fixed_correlation
    for correlation in (1, c):
        mapped = weights * 2 / math.pi * math.asin(2 * q * correlation / (1 + 2 * q)) + biases
        assert mapped == pytest.approx(q * correlation, rel=1e-9)
    slopes = [
        weights * 4 / math.pi / math.sqrt((1 + 2 * q) ** 2 - (2 * q * r) ** 2) for r in (1, c)
    ]
    assert found.chi_1 == pytest.approx(slopes[0], rel=1e-9)
    assert math.exp(-1 / found.correlation_depth_scale) == pytest.approx(slopes[1], rel=1e-7)
    assert math.exp(-1 / found.variance_depth_scale) == pytest.approx(
        slopes[0] / (1 + 2 * q), rel=1e-8
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (("relu", 1, 0.5), ("ordered", 1, 1, 0.5, 1 / math.log(2))),
        (("relu", 1, 0), ("ordered", 0, 1, 0.5, math.inf)),
        (("relu", 2, 0), ("critical", 2, 1, 1, math.inf)),
        (("relu", 2, 0.1), ("critical", math.inf, 1, 1, math.inf)),
        (("relu", 3, 0.1), ("chaotic", math.inf, 1, 1.5, math.inf)),
        (("identity", 1, 0), ("critical", 1, None, 1, math.inf)),
        (("identity", 1, 1), ("critical", math.inf, 1, 1, math.inf)),
        (("identity", 2, 1), ("chaotic", math.inf, None, 2, math.inf)),
        (("sign", 3, 0), ("chaotic", 3, 0, math.inf, 1 / math.log(math.pi / 2))),
        (("tanh", 0.5, 0), ("ordered", 0, None, 0.5, math.inf)),
        (("tanh", 0, 0.3), ("ordered", 0.3, 1, 0, 0)),
        (("softplus", 3, 0), ("chaotic", math.inf, 1, 1.5, math.inf)),
        (("exp", 1, 0), ("chaotic", math.inf, 0, math.inf, 0)),
    ],
    ids=str,
)
def test_scale_free_activations_and_limits(settings, expected):
    found = pickle.loads(pickle.dumps(propagated(*settings)))
    numbers = found.fixed_variance, found.fixed_correlation, found.chi_1
    assert (found.phase, *numbers, found.correlation_depth_scale) == pytest.approx(expected)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["phase"] in repr(found)


@pytest.mark.parametrize(
    "settings",
    [("tanh", 1, 0.3), ("tanh", 5, 0.1), ("gelu", 1.5, 0.3), ("sign", 1, 0.2), ("cos", 4, 0.3)],
    ids=str,
)
def test_deep_kernels_reach_the_fixed_points_at_the_depth_scales(settings):
    found, (variances, correlations) = propagated(*settings), followed(*settings, 70)
    for values, fixed, scale in (
        (variances, found.fixed_variance, found.variance_depth_scale),
        (correlations, found.fixed_correlation, found.correlation_depth_scale),
    ):
        errors = np.abs(values - fixed)
        assert errors[-1] < 1e-5
        if scale:
            last = np.flatnonzero(errors > 1e-8)[-1]
            assert 1 / math.log(errors[last - 1] / errors[last]) == pytest.approx(scale, rel=0.01)


def test_a_vanishing_variance_freezes_the_correlation():
    correlations = followed("tanh", 0.5, 0, 40)[1]
    assert correlations[-1] == pytest.approx(correlations[-2], abs=1e-10) and correlations[-1] < 0.7


@pytest.mark.parametrize("weights", [1.0, 3.0])
def test_explicit_networks_stretch_differences_by_chi_1(weights, rng):
    found, width = propagated("tanh", weights, 0.05), 300
    z, variances, stretches = rng.normal(size=width) * found.fixed_variance**0.5, [], []
    for _ in range(100):
        matrix = rng.normal(size=(width, width)) * math.sqrt(weights / width)
        difference = rng.normal(size=width)
        stretches.append(np.sum((matrix @ (difference / np.cosh(z) ** 2)) ** 2) / width)
        z = matrix @ np.tanh(z) + rng.normal(size=width) * 0.05**0.5
        variances.append(np.mean(z**2))
    for values, expected in ((variances, found.fixed_variance), (stretches, found.chi_1)):
        blocks = np.reshape(values, (10, 10)).mean(axis=1)  # Neighbouring layers are correlated.
        assert abs(blocks.mean() - expected) < 4 * stats.sem(blocks)


def test_under_gelu_the_start_decides():
    small, large = (propagated("gelu", 2.5, 0, input_variance=each) for each in (0.01, 10))
    assert (small.fixed_variance, small.chi_1) == pytest.approx((0, 2.5 / 4))
    assert (large.fixed_variance, large.chi_1) == pytest.approx((math.inf, 2.5 / 2))


def test_two_fixed_points_close_together_are_not_stepped_over():
    """q ↦ 3q² + b has the fixed points (1 ± √(1 − 12b)) / 6."""
    square = wl.custom_activation(np.square, derivative=lambda z: 2 * z)
    found = propagated(square, 1, (1 - 1e-6) / 12, input_variance=1e-3)
    assert found.fixed_variance == pytest.approx((1 - 1e-3) / 6, rel=1e-7)
    assert propagated(square, 1, (1 + 1e-6) / 12, input_variance=1e-3).fixed_variance == math.inf


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_phase_diagram_agrees_for_every_activation(name):
    weights, biases = np.array([0.7, 3.1]), np.array([0, 0.2])
    variance, chi_1 = phase_grid(wl.activation(name), weights, biases, 1.0)
    for (row, column), expected in np.ndenumerate(variance):
        found = propagated(name, weights[column], biases[row])
        assert found.fixed_variance == pytest.approx(expected, rel=0.01)
        assert min(found.chi_1, 100) == pytest.approx(min(chi_1[row, column], 100), rel=0.01)


def test_which_networks_it_takes():
    stack = [Flatten(), Dense(9, weight_variance=7), Nonlinearity("erf"), Dense(9, bias_variance=1)]
    found = wl.signal_propagation(Sequential(*stack, Nonlinearity("erf"), Dense(1)))
    assert found.chi_1 == pytest.approx(propagated("erf", 1, 1).chi_1)
    uniform = wl.MLP([9], weights="uniform", bias_variance=1)
    assert "taken as Gaussian" in wl.signal_propagation(uniform).method
    uneven = wl.MLP([9] * 3, weight_variance=[1, 1, 2, 1])
    for net in (uneven, wl.MLP([]), Sequential(Conv(2, 2), *stack)):
        with pytest.raises(wl.NotCoveredError, match="layer_kernels"):
            wl.signal_propagation(net)
    with pytest.raises(wl.InputError, match="input_variance"):
        propagated("erf", 1, 1, input_variance=0)


def test_a_converted_stack_may_begin_by_flattening():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    stack = torch.nn.Linear(6, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256)
    for weight in (stack[0].weight, stack[2].weight):
        torch.nn.init.kaiming_normal_(weight)
    for bias in (stack[0].bias, stack[2].bias):
        torch.nn.init.zeros_(bias)
    module = torch.nn.Sequential(torch.nn.Flatten(), *stack)
    found = wl.signal_propagation(wl.from_torch(module, example=torch.ones(1, 2, 3), quiet=True))
    assert found.chi_1 == pytest.approx(1, rel=4 * (2 / 1536) ** 0.5)
