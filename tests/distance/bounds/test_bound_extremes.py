import math

import numpy as np
import pytest

import widelimit as wl
from widelimit import layers

X = np.array([(1, 1, 1), (1, -1, 0.5), (-0.5, 2, 0)])


@pytest.mark.parametrize("method", ["sharpest", "paper"])
@pytest.mark.parametrize(
    ("name", "scale", "like"),
    [
        ("relu", 1e-200, "relu"),
        ("relu", 1e200, "relu"),
        ("tanh", 1e-150, "identity"),
        ("gelu", 1e150, "relu"),
    ],
)
def test_extreme_scales(name, scale, like, method):
    found = wl.bound(wl.MLP([999], activation=name), scale * X[:2], method=method)
    expected = wl.bound(wl.MLP([999], activation=like), X[:2], method=method)
    if name == like or method == "paper":
        assert found.value / scale == pytest.approx(expected.value, rel=1e-8)
    else:  # Only homogeneous activations get the per-direction costs.
        assert expected.value <= found.value / scale < 2 * expected.value


def test_saturated_tanh_is_sign():
    # With one row its squares are all 1: only the allowance for quadrature is left.
    assert wl.bound(wl.MLP([100], activation="tanh"), 1e150 * X[:1]).value < 1e-6
    orthogonal = wl.bound(wl.MLP([100], activation="tanh"), 1e150 * np.eye(2), method="paper")
    assert orthogonal.constants == pytest.approx([math.sqrt(2)])


@pytest.mark.parametrize("method", ["sharpest", "paper"])
@pytest.mark.parametrize(
    ("net", "x"),
    [
        (wl.MLP([]), X),
        (wl.MLP([8, 8]), 0 * X),
        (wl.MLP([8, 8], activation="tanh"), 0 * X),
        (wl.MLP([8, 8], weight_variance=[1, 1, 0], bias_variance=1), X),
    ],
)
def test_gaussian_networks_have_bound_zero(net, x, method):
    found = wl.bound(net, x, method=method)
    assert found.value == found.relative == 0
    assert found.terms == (0,) * len(net.hidden)


def test_the_rate_holds_at_any_width():
    found = wl.bound(wl.MLP([10**15], weight_variance=2), X[:1])
    assert found.value == pytest.approx(math.sqrt(10 / 1e15), rel=1e-9)


@pytest.mark.slow
def test_depth_ten_thousand():
    net = wl.MLP([10**12] * 10_000, weight_variance=2)
    assert wl.bound(net, X[:1]).value == pytest.approx(1e4 * math.sqrt(10 / 1e12), rel=1e-6)
    with pytest.raises(wl.InputError, match=r"overflows float64 at layer 1\d\d"):
        wl.bound(wl.MLP([256] * 200, weight_variance=2), 1e280 * X[:1], method="paper")


@pytest.mark.parametrize(
    ("net", "x", "options", "message"),
    [
        (layers.Sequential(layers.Dense(3), layers.Dense(1)), X, {}, "fully connected"),
        (wl.MLP([8], weights="uniform"), X, {}, "empirical_distance"),
        (wl.MLP([8], bias_variance=1, biases="uniform"), X, {}, "uniform biases"),
        (wl.MLP([8], activation="sign"), X, {}, "no Lipschitz constant"),
        (wl.MLP([8], activation=wl.custom_activation(np.tanh)), X, {}, "lipschitz="),
        (X, wl.MLP([8]), {}, "come before the inputs"),
        (wl.MLP([8]), X[0], {}, "one-dimensional"),
        (wl.MLP([8]), np.ones((2, 3, 3, 1)), {}, "not images"),
        (wl.MLP([8]), X, {"method": "papers"}, "Did you mean 'paper'"),
        (wl.MLP([8]), X, {"measure": [0.5, 0.5]}, "measure must have one entry"),
        (wl.MLP([8]), X, {"measure": [1, 1, -1]}, "measure must not be negative"),
        (wl.MLP([8]), np.arange(5000)[:, None], {}, "at most 4,000"),
        (wl.MLP([8] * 10_000), np.arange(2000)[:, None], {}, "would take too long"),
        (wl.MLP([8] * 300, weight_variance=1e-9), X[:1], {}, "vanishes at layer"),
        (wl.MLP([8], activation="gelu"), 1e200 * X, {}, "overflows at layer 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(net, x, options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.bound(net, x, **options)


@pytest.mark.parametrize("scale", [0.5, 2, 1e3, 1e150])
def test_waves_of_any_variance(scale):
    wave = wl.activation("sin", a=2, c=0.7)
    # E cos(k(scale·z + c)) = cos(kc)·exp(−k²·scale²/2)
    twice, four_times = (math.cos(k * 0.7) * math.exp(-((k * scale) ** 2) / 2) for k in (2, 4))
    second, fourth = 2 * (1 - twice), 2 * (3 - 4 * twice + four_times)
    found = wl.bound(wl.MLP([8], activation=wave), scale * X[:1], method="paper")
    assert found.constants == pytest.approx([math.sqrt(fourth / second - second)], rel=1e-9)
