import numpy as np
import pytest
from cases import assert_agrees, reference_cases, reference_mlp

import widelimit as wl
from widelimit import layers

INTEGRATED = {"tanh", "sigmoid", "softplus", "silu", "elu"}


@pytest.mark.parametrize("case", reference_cases("mlp_kernels"))
def test_mlp_kernels(case):
    net, x, x2 = reference_mlp(case), case["inputs"], case.get("inputs2")
    expected = case["independent"]
    integrated = case["activation"] in INTEGRATED
    both = wl.kernels(net, x, x2)
    assert_agrees(wl.nngp(net, x, x2), expected["nngp"], 1e-9 if integrated else expected["rtol"])
    assert_agrees(both.nngp, expected["nngp"], 1e-9 if integrated else expected["rtol"])
    assert_agrees(both.ntk, expected["ntk"], 1e-8 if integrated else expected["rtol"])


@pytest.mark.parametrize("case", reference_cases("edge_cases", "nngp", "ntk"))
def test_edge_cases(case):
    kernel = getattr(wl, case["kind"])(reference_mlp(case), case["inputs"])
    assert_agrees(kernel, case["value"], case["rtol"])


def layer_from(description):
    options = dict(description)
    match options.pop("type"):
        case "dense":
            return layers.Dense(8, **options)
        case "conv":
            return layers.Conv(8, options.pop("size"), **options)
        case "avg_pool":
            return layers.AvgPool(options.pop("size"), **options)
        case "global_avg_pool":
            return layers.GlobalAvgPool()
        case "flatten":
            return layers.Flatten()
        case "layer_norm":
            return layers.LayerNorm(**options)
        case "residual":
            return layers.Residual(*map(layer_from, options["branch"]))
        case name:
            return layers.Nonlinearity(name)


@pytest.mark.parametrize("case", reference_cases("architectures"))
def test_architectures(case):
    net = layers.Sequential(*map(layer_from, case["layers"]))
    both = wl.kernels(net, case["inputs"], case.get("inputs2"))
    expected = case["independent"]
    assert_agrees(both.nngp, expected["nngp"], expected["rtol"])
    assert_agrees(both.ntk, expected["ntk"], expected["rtol"])
    assert_agrees(wl.nngp(net, case["inputs"], case.get("inputs2")), both.nngp, 1e-14)


@pytest.mark.parametrize("depth", [1, 2, 5, 30])
def test_the_lectures_compositional_arccosine_kernel(depth, rng):
    x = rng.standard_normal((6, 5))
    x *= np.sqrt(5) / np.linalg.norm(x, axis=1, keepdims=True)
    t = (x @ x.T / 5).clip(-1, 1)
    for _ in range(depth):
        t = ((np.sqrt(1 - t**2) + t * (np.pi - np.arccos(t))) / np.pi).clip(-1, 1)
    # √2·ReLU with variance 1/fan-in is ReLU with the factor 2 moved into the next weights.
    net = wl.MLP([1000] * depth, weight_variance=[1] + [2] * depth)
    assert_agrees(wl.nngp(net, x), t, 1e-13)
