"""The kernels of finite networks, where they need no PyTorch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bodies import assert_mean_is, every_body, explicit_outputs
from cases import assert_agrees

import widelimit as wl
from widelimit._finite.sampling import stack
from widelimit._networks.graph import lower
from widelimit.layers import Conv, Dense, Flatten, GlobalAvgPool, Nonlinearity, Sequential

X = np.array([[1.0, 0.5, -1.0], [0.3, 2.0, 0.1], [-1.0, 1.0, 1.0]])
both_kinds = pytest.mark.parametrize("kind", ["nngp", "ntk"])
STACKS = {
    "gaussian": {"outputs": 3},
    "uniform": {"weights": "uniform", "activation": "tanh"},
    "standard": {"parameterization": "standard", "outputs": 2},
    "frozen": {"trainable": ["weights", "biases", False], "activation": "erf"},
}


@every_body
def test_last_covariances_tend_to_the_nngp(net, x):
    assert_mean_is(wl.sample_kernels(net, x, 100, rng=0), wl.nngp(net, x))


def test_a_linear_network_has_wishart_covariances():
    """With one hidden layer of width n, Var A[i, j] = (K[i, j]² + K[i, i] K[j, j]) / n."""
    net = wl.MLP([5], activation="identity")
    kernel, found = X @ X.T / 3, wl.sample_kernels(net, X, 20_000, rng=0)
    variance = (kernel**2 + np.outer(kernel.diagonal(), kernel.diagonal())) / 5
    assert_mean_is((found - kernel) ** 2, variance)


def test_without_a_last_affine_layer_it_is_the_product_of_the_outputs(rng):
    net = Sequential(Conv(4, 2), Nonlinearity("relu"), GlobalAvgPool())
    x = rng.normal(size=(3, 3, 3, 2))
    assert_mean_is(wl.sample_kernels(net, x, 2000, rng=0), wl.nngp(net, x))


@both_kinds
def test_a_single_layer_has_a_fixed_kernel(kind):
    net = Sequential(Flatten(), Dense(2, weight_variance=3, bias_variance=0.5))
    found = wl.sample_kernels(net, X[:, :, None], 4, kind=kind)
    assert_agrees(found, [X @ X.T + 0.5] * 4, 1e-14)


@pytest.mark.parametrize("options", STACKS.values(), ids=STACKS)
def test_the_ntks_of_stacks_tend_to_the_limit(options):
    net = wl.MLP([200, 200], weight_variance=1.5, bias_variance=0.2, **options)
    assert_mean_is(wl.sample_kernels(net, X, 150, kind="ntk", rng=0), wl.ntk(net, X))


@pytest.mark.parametrize("block", [1, stack.BLOCK])
def test_the_ntk_of_a_stack_matches_finite_differences(block, rng, monkeypatch):
    monkeypatch.setattr(stack, "BLOCK", block)
    net = wl.MLP([3, 4], outputs=2, activation="tanh", bias_variance=1, parameterization="standard")
    graph = lower(net, (3,))
    plain = stack.as_stack(graph)
    parameters = plain.draw(2, rng)
    by_node = [each for layer in parameters for each in (None, layer)]
    gradients = []
    for values in (each for layer in parameters for each in layer):
        for index in np.ndindex(values.shape[1:]):
            ends = []
            for step in (1e-6, -1e-6):
                values[:, *index] += step
                ends.append(explicit_outputs(graph, by_node, X))
                values[:, *index] -= step
            gradients.append((ends[0] - ends[1]) / 2e-6)
    expected = np.einsum("pdio,pdjo->dij", gradients, gradients) / 2
    assert_agrees(plain.tangent_kernels(parameters, plain.forward(parameters, X)), expected, 1e-8)


@both_kinds
def test_one_seed_gives_one_result_and_equal_rows_agree(kind):
    net, x = wl.MLP([64, 64], activation="tanh"), X[[0, 1, 0, 2]]
    found = wl.sample_kernels(net, x, 3000, kind=kind, rng=1, workers=1)
    with ThreadPoolExecutor(3) as pool:
        assert (wl.sample_kernels(net, x, 3000, kind=kind, rng=1, executor=pool) == found).all()
    assert (found == found.mT).all() and (found[:, 0] == found[:, 2]).all()


@both_kinds
def test_refusals(kind):
    with pytest.raises(wl.ResourceError, match="memory"):
        wl.sample_kernels(wl.MLP([8]), X, 10**13, kind=kind)
    with pytest.raises(wl.ResourceError, match="core-hours"):
        wl.sample_kernels(wl.MLP([10**11] * 2), X, 1000, kind=kind)
    with pytest.raises(wl.FloatRangeError, match="overflow"):
        wl.sample_kernels(wl.MLP([8]), 1e200 * X, 10, kind=kind, rng=0)
    with pytest.raises(wl.FloatRangeError, match="underflow"):
        wl.sample_kernels(wl.MLP([8]), 1e-200 * X, 10, kind=kind, rng=0)
    with pytest.raises(wl.InputError, match="Unknown kind"):
        wl.sample_kernels(wl.MLP([8]), X, 10, kind=kind.upper())


def test_stacks_do_not_import_pytorch():
    code = """import sys, widelimit as wl
wl.sample_kernels(wl.MLP([4], weights="uniform"), [[1.0]], 2, kind="ntk")
wl.TorchModel(print, width=3), wl.to_torch, wl.empirical_ntk
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
