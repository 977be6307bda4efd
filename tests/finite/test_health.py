"""`check_initialization` of networks, which needs no PyTorch."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from bodies import BODIES, build
from scipy import stats

import widelimit as wl
from widelimit.layers import Conv, Dense, GlobalAvgPool, Nonlinearity, Residual, Scale, Sequential

X = np.random.default_rng(0).normal(size=(20, 10))
RELU = Nonlinearity("relu")
EDGE = {"activation": "tanh", "weight_variance": 1.761, "bias_variance": 0.05}


def residual(blocks, factor):
    branch = RELU, Scale(factor), Dense(64, weight_variance=2)
    return Sequential(Dense(64), *[Residual(*branch)] * blocks, Dense(1))


@pytest.mark.parametrize("name", ["relu", "tanh", "gelu", "hardtanh", "sigmoid"])
def test_a_stack_agrees_with_its_kernels(name):
    # Mean-field theory is exact on orthogonal inputs of one length.
    x, options = 2 * np.eye(4), {"activation": name, "weight_variance": 1.7, "bias_variance": 0.1}
    found = wl.check_initialization(wl.MLP([10**15] * 6, **options), x)
    for depth, layer in enumerate(found.layers):
        (own, other), _ = wl.nngp(wl.MLP([1] * depth, **options), x[:2])
        assert layer.rms == pytest.approx(own**0.5, rel=1e-3)
        assert layer.input_share == pytest.approx(1 - other / own, rel=0.02)
    # The NTK of the first biases alone is their variance times the squared gradient there.
    first = wl.MLP([1] * 6, trainable=["biases"] + [False] * 6, **options)
    assert found.layers[0].gradient == pytest.approx((wl.ntk(first, x)[0, 0] / 0.1) ** 0.5, 1e-3)


@pytest.mark.parametrize("name", BODIES)
def test_every_operation_gives_about_the_size_of_its_kernel(name):
    net, x = build(name)
    found = wl.check_initialization(net, x)
    assert found.passed
    assert found.layers[-1].rms == pytest.approx(wl.nngp(net, x).diagonal().mean() ** 0.5, rel=0.2)


def test_the_shares_of_dead_and_saturated_units_have_closed_forms():
    x = np.eye(5)
    # With correlation 1/2, all of m Gaussians are negative with probability 1 / (m + 1).
    relu = wl.MLP([8], weight_variance=5, bias_variance=1)
    assert wl.check_initialization(relu, x).layers[0].dead == pytest.approx(1 / 6, rel=1e-3)
    tanh = wl.check_initialization(wl.MLP([8], activation="tanh", weight_variance=80), x)
    expected = 2 * stats.norm.sf(np.arctanh(0.98**0.5) / 4)
    assert tanh.layers[0].saturated == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("rows", [slice(None), [0], [0, 1], [0, 0, 0]], ids=str)
@pytest.mark.parametrize(
    "net",
    [
        wl.MLP([]),
        wl.MLP([64, 64]),
        wl.MLP([10**15] * 1000, weight_variance=2),
        wl.MLP([64] * 500, **EDGE),
        wl.MLP([64] * 20, weight_variance=[2] * 20 + [1e-12]),
        wl.MLP([64] * 20, weight_variance=[2] * 20 + [0]),
        residual(50, 0),
    ],
    ids=["linear", "default", "He", "critical tanh", "small readout", "zero readout", "residual"],
)
def test_healthy_networks_pass(net, rows):
    assert wl.check_initialization(net, X[rows]).problems == ()


def test_zero_padding_is_no_fault():
    body = [Conv(8, 3, weight_variance=2), RELU] * 100
    x = np.random.default_rng(0).normal(size=(4, 12, 12, 3))
    assert wl.check_initialization(Sequential(*body, GlobalAvgPool(), Dense(1)), x).passed


@pytest.mark.parametrize(
    ("depth", "options", "fault"),
    [
        (8, {"weight_variance": 1 / 3, "bias_variance": 1 / 192}, "The signal dies"),
        (20, {}, "The activations vanish"),
        (1200, {}, "The activations vanish"),
        (20, {"weight_variance": 4}, "The activations explode"),
        (1200, {"weight_variance": 4}, "The activations overflow"),
        (50, {"activation": "tanh", "weight_variance": 5}, "The gradients explode"),
        (2, {"activation": "tanh", "weight_variance": 64}, "The activation is saturated"),
        (8, {"activation": "sigmoid"}, "The signal dies"),
        (2, {"activation": "tanh", "weight_variance": 0}, "The weights of"),
        (2, {"weight_variance": 0, "bias_variance": 1}, "There is no signal"),
    ],
)
def test_a_fault_is_found_and_its_remedy_works(depth, options, fault):
    found = wl.check_initialization(wl.MLP([64] * depth, **options), X)
    assert not found.passed and found.problems[0].startswith(fault)
    assert all("(Dense)" in problem for problem in found.problems)
    json.dumps(found.to_dict(), allow_nan=False)
    is_he, problem = "activation" not in options, found.problems[0]
    assert ("2/fan-in" if is_he else "1/fan-in") in problem and "biases to 0" in problem
    assert ("Replace sigmoid by tanh" in problem) == (options.get("activation") == "sigmoid")
    advised = {"weight_variance": 2} if is_he else {"activation": "tanh"}
    assert wl.check_initialization(wl.MLP([64] * depth, **advised), X).passed


def test_residual_branches_are_told_to_shrink():
    found = wl.check_initialization(residual(36, 1), X)
    assert "divide each residual branch by the root of their number" in found.problems[0]
    assert wl.check_initialization(residual(36, 1 / 6), X).passed


def test_the_result_fits_a_screen_and_pickles():
    found = wl.check_initialization(wl.MLP([64] * 300), X)
    lines = repr(found).splitlines()
    assert "failed" in lines[0] and len(lines) <= 24 and max(map(len, lines)) <= 100
    assert "layer 301 (Dense)" in repr(found) and len(found.to_dict()["layers"]) == 301
    assert pickle.loads(stored := pickle.dumps(found)) == found and b"_finite" not in stored


def test_bad_arguments_are_refused():
    with pytest.raises(wl.InputError, match="come before the inputs"):
        wl.check_initialization(X, wl.MLP([8]))
    with pytest.raises(wl.InputError, match="Leave it out"):
        wl.check_initialization(wl.MLP([8]), X, output="logits")


def test_a_network_needs_no_pytorch():
    program = (
        "import sys; sys.modules['torch'] = None; import widelimit as wl; "
        "assert wl.check_initialization(wl.MLP([8]), [[1.0], [2.0]]).passed"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
