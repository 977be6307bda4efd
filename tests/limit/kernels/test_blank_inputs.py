"""Points with an NTK but no variance: blank inputs under zero biases that are trained.

`differentiable` is the reference, since it keeps covariances and needs no stand-in variances.
"""

import itertools

import numpy as np
import pytest
from cases import assert_agrees, cancelling_stretches

import widelimit as wl
from widelimit import differentiable
from widelimit._limit.kernels import program
from widelimit._networks.activations import Tile
from widelimit.compat import stax
from widelimit.layers import (
    Aggregate,
    AvgPool,
    Conv,
    Dense,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    Nonlinearity,
    Sequential,
    graph_inputs,
)

STANDARD = {"weight_variance": 1.69, "bias_variance": 0, "parameterization": "standard"}
CONV, DENSE = Conv(8, (3,), **STANDARD), Dense(8, **STANDARD)


@pytest.fixture(params=["by offsets", "whole tiles"])
def either_engine(request, monkeypatch):
    if request.param == "whole tiles":
        monkeypatch.setattr(program, "by_offsets", lambda steps: None)


@pytest.fixture
def x(rng):
    x = rng.normal(size=(4, 8, 1))
    x[1], x[2, 2:], x[3, :-1] = 0, 0, 0
    return x


def stax_conv(size=3):
    return stax.Conv(8, (size,), None, "SAME", 1.3, 0.0, parameterization="standard")


def stax_dense():
    return stax.Dense(8, 1.3, 0.0, parameterization="standard")


@pytest.mark.parametrize("pooling", [[], [AvgPool((2,))]], ids=["plain", "pooled"])
@pytest.mark.parametrize("names", list(itertools.product(["gelu", "erf", "leaky_relu"], repeat=2)))
def test_blank_pixels_through_two_activations(names, pooling, x, either_engine):
    first, second = map(Nonlinearity, names)
    body = CONV, first, CONV, *pooling, second, CONV, Nonlinearity("erf")
    net = Sequential(*body, GlobalAvgPool(), DENSE)
    assert_agrees(wl.ntk(net, x, x[1:]), differentiable.ntk(net, x, x[1:]), 1e-13)


@pytest.mark.parametrize("f", [stax.Erf(), stax.Gelu(), stax.Sin()])
def test_compat_pools_blank_images_after_a_smooth_activation(f, x, either_engine):
    """Without a kink, its mean slope is the slope."""
    body = [stax_conv(), f, stax.AvgPool((2,), (2,))] * 2
    kernel_fn = stax.serial(*body, stax.GlobalAvgPool(), stax_dense())[2]
    expected = differentiable.ntk(kernel_fn.network, x, x[1:])
    assert_agrees(kernel_fn(x, x[1:], "ntk"), expected, 1e-13)


@pytest.mark.parametrize("summing", [[], [Aggregate()]], ids=["pooling", "a graph"])
def test_values_that_cancel_keep_the_gradient_of_their_bias(summing, either_engine):
    x = np.array([[[1.0], [-1.0]], [[2.0], [3.0]]])
    net = Sequential(DENSE, Nonlinearity("erf"), *summing, GlobalAvgPool(), DENSE)
    if summing:
        x = graph_inputs(x, np.full((2, 2, 2), 0.5))
    assert_agrees(wl.ntk(net, x), differentiable.ntk(net, x), 1e-13)


@pytest.mark.parametrize("kernels", [wl.kernels, differentiable.kernels])
@pytest.mark.parametrize("summing", ["window", "all", "graph"])
@pytest.mark.parametrize("norm", [[], [LayerNorm()]], ids=["plain", "normalised"])
@pytest.mark.parametrize("name", ["leaky_relu", "abs", "gelu"])
@pytest.mark.parametrize("dense", [DENSE, Dense(8, bias_variance=0)], ids=["standard", "ntk"])
def test_values_that_cancel_up_to_rounding_are_blank(
    dense, name, norm, summing, kernels, rng, either_engine
):
    """A mean commutes with a dense layer, and one of these whole numbers is exact."""
    x = 3.0 * rng.integers(-9, 10, (12, 1 if summing == "all" else 2, 3, 2))
    x[:8, 0, 2] = -x[:8, 0, 0] - x[:8, 0, 1]
    x, means = x.reshape(12, -1, 2), x.sum(axis=2) / 3
    layer = {"window": AvgPool((3,)), "all": GlobalAvgPool(), "graph": Aggregate()}[summing]
    if summing == "graph":  # Each node gets the mean of its group of three.
        x = graph_inputs(x, np.tile(np.kron(np.eye(2), np.full((3, 3), 1 / 3)), (12, 1, 1)))
    head = *norm, Nonlinearity(name), *[GlobalAvgPool()] * (summing != "all"), DENSE
    found = kernels(Sequential(dense, layer, *head), x, x[1:])
    means = means[:, 0] if summing == "all" else means
    expected = differentiable.kernels(Sequential(dense, *head), means, means[1:])
    assert_agrees(found.nngp, expected.nngp, 1e-9)
    assert_agrees(found.ntk, expected.ntk, 1e-7)


@pytest.mark.parametrize("kernel", [wl.nngp, differentiable.nngp])
@pytest.mark.parametrize("summing", ["window", "all", "graph"])
def test_long_stretches_of_equal_values_cancel(summing, kernel, rng):
    net, batches = cancelling_stretches(summing, rng)
    assert not any(kernel(net, x).any() for x in batches)


@pytest.mark.parametrize("kernel", [wl.nngp, differentiable.nngp])
def test_long_stretches_cancel_in_the_standard_parameterization(kernel, rng):
    x = rng.integers(-999, 999, (12, 3, 2)) / 1024
    x[:, 2] -= x.sum(axis=1)
    net = Sequential(DENSE, DENSE, GlobalAvgPool(), LayerNorm(), DENSE)
    assert not kernel(net, np.repeat(x, 50, axis=1)).any()


def test_a_blank_row_passes_many_gates():
    """Each gate is 0 and has the slope 0 there, which leaves the gradient of the last bias."""
    gate = stax.parallel(stax_dense(), stax.serial(stax_dense(), stax.Erf()))
    blocks = [stax.FanOut(2), gate, stax.FanInProd()] * 6
    kernel_fn = stax.serial(*blocks, stax_dense())[2]
    assert_agrees(kernel_fn(np.array([[0.0, 0.0], [1.0, 2.0]]), None, "ntk")[0], [1, 1], 1e-14)


def test_a_tiny_row_is_not_taken_for_the_blank_one_beside_it():
    net = Sequential(DENSE, Nonlinearity("relu"), DENSE, Nonlinearity("relu"), DENSE)
    x = np.array([[1e-60, 2e-60], [1.0, -1.0], [0.0, 0.0]])
    for alone, beside in zip(
        vars(wl.kernels(net, x[:2])).values(), vars(wl.kernels(net, x)).values(), strict=True
    ):
        np.testing.assert_allclose(beside[:2, :2], alone, rtol=1e-14)


def test_a_pixel_too_faint_for_its_image_counts_as_blank(either_engine):
    x = np.array([[[1e5], [1e-150], [1.0]], [[1e5], [1e-150], [2.0]]])
    net = Sequential(*[Conv(8, (1,), **STANDARD), Nonlinearity("erf")] * 2, GlobalAvgPool())
    assert_agrees(wl.ntk(net, x), differentiable.ntk(net, x * (x > 1e-9)), 1e-13)


def test_many_graphs_with_lone_nodes_agree_with_a_few(rng):
    """NumPy lays out large temporary arrays otherwise than small ones."""
    x = graph_inputs(rng.normal(size=(128, 4, 3)), 1.0 * (rng.random((128, 4, 4)) < 0.4))
    net = Sequential(Aggregate(), DENSE, Nonlinearity("relu"), Flatten(), DENSE)
    assert_agrees(wl.ntk(net, x)[:9, :9], differentiable.ntk(net, x[:9]), 1e-13)


@pytest.mark.parametrize("name", ["relu", "sign"])
def test_activations_change_a_tile_in_any_layout(name, rng):
    f, rho = wl.activation(name), rng.uniform(-1, 1, (2, 3, 3))
    table = f.diagonal_moments(np.ones((2, 3)), tangent=True).table
    arrays = rho, 1 - abs(rho), rho + 2
    tiles = [Tile(*(np.array(each, order=order) for each in arrays)) for order in "CF"]
    for tile in tiles:
        f.map_correlations(tile, table, table)
    np.testing.assert_allclose(tiles[1].arrays, tiles[0].arrays, rtol=1e-15)


@pytest.mark.parametrize(
    ("name", "weight_variance", "depth", "scale"),
    [("relu", 1 / 3, 70, 1), ("erf", 100, 80, 1), ("gelu", 1, 2, 1e-60), ("erf", 1, 2, 1e60)],
)
def test_a_variance_far_below_its_ntk_is_not_taken_for_blank(
    name, weight_variance, depth, scale, either_engine
):
    x = scale * np.array([[[1.0], [0], [0], [0]]])
    conv = Conv(8, (3,), **STANDARD | {"weight_variance": weight_variance})
    net = Sequential(*[conv, Nonlinearity(name)] * depth, Flatten(), DENSE)
    found, expected = wl.kernels(net, x), differentiable.kernels(net, x)
    assert_agrees(found.nngp, expected.nngp, 1e-12)
    assert_agrees(found.ntk, expected.ntk, 1e-12)


def test_a_blank_row_stays_where_a_chaotic_network_is_linear():
    """Each layer multiplies its NTK by the weight variance and by erf′(0)², and adds a bias's 1."""
    dense = Dense(8, **STANDARD | {"weight_variance": 16})
    net = Sequential(*[dense, Nonlinearity("erf")] * 100, dense)
    assert_agrees(wl.ntk(net, [[0.0]]), [[sum((64 / np.pi) ** k for k in range(101))]], 1e-12)


def test_an_image_as_faint_as_its_stand_ins_is_refused(x):
    with pytest.raises(wl.FloatRangeError, match="rescale the inputs"):
        wl.ntk(Sequential(CONV, Nonlinearity("relu"), CONV, Flatten(), DENSE), 1e-140 * x)


def test_a_huge_pixel_leaves_the_others_their_share():
    net = Sequential(CONV, Nonlinearity("erf"), Flatten(), DENSE)
    huge, large = (np.array([[[size], [1], [2], [1]]]) for size in (1e148, 1e20))
    assert_agrees(wl.nngp(net, huge), differentiable.nngp(net, large), 1e-14)


@pytest.mark.parametrize("head", [Flatten(), GlobalAvgPool()])
def test_a_window_of_one_position_only_picks_positions(head, x):
    found = differentiable.ntk(Sequential(DENSE, AvgPool((1,), stride=2), head, DENSE), x)
    assert_agrees(found, wl.ntk(Sequential(DENSE, head, DENSE), x[:, ::2]), 1e-13)
