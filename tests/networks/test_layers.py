import copy
import pickle

import numpy as np
import pytest
from cases import assert_agrees

import widelimit as wl
from widelimit.layers import (
    AvgPool,
    Conv,
    Dense,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    Nonlinearity,
    Residual,
    Sequential,
)

RELU = Nonlinearity("relu")


def test_nested_layers_equal_the_mlp_on_flattened_images(rng):
    x = rng.standard_normal((5, 3, 4, 2))
    affine = Dense(8, weight_variance=1.5, bias_variance=0.2)
    net = Sequential(Flatten(), affine)
    for _ in range(1500):  # Deeper than Python's recursion limit.
        net = Sequential(net, RELU, affine)
    mlp = wl.MLP([8] * 1500, weight_variance=1.5, bias_variance=0.2)
    assert (wl.ntk(net, x) == wl.ntk(mlp, x.reshape(5, -1))).all()


@pytest.mark.parametrize("activation", ["tanh", "gelu", "elu", "sign"])
def test_one_convolution_is_an_mlp_on_patches(activation, rng):
    x = rng.standard_normal((3, 4, 3, 2))
    patches = np.lib.stride_tricks.sliding_window_view(x, (2, 2), axis=(1, 2)).reshape(18, 8)
    mlp = wl.MLP([8], activation=activation, bias_variance=[0.2, 0])
    between = wl.ntk(mlp, patches).reshape(3, 6, 3, 6)
    start = Conv(8, 2, padding="valid", bias_variance=0.2), Nonlinearity(activation)
    pooled, flat = (Sequential(*start, end, Dense(1)) for end in (GlobalAvgPool(), Flatten()))
    assert_agrees(wl.ntk(pooled, x), between.mean(axis=(1, 3)), 1e-9)
    assert_agrees(wl.ntk(flat, x), np.einsum("ipjp->ij", between) / 6, 1e-9)


def test_circular_padding_with_global_pooling_ignores_shifts(rng):
    image = rng.standard_normal((5, 4, 2))
    net = Sequential(*[Conv(8, 3, padding="circular"), RELU] * 2, GlobalAvgPool(), Dense(1))
    kernel = wl.ntk(net, [image, np.roll(image, (2, 1), axis=(0, 1))])
    np.testing.assert_allclose(kernel, kernel[0, 0], rtol=1e-13)


@pytest.mark.parametrize("end", [GlobalAvgPool(), Flatten()])
@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_images_that_are_scaled_blank_or_sparse(end, scale, rng):
    x = rng.standard_normal((4, 5, 5, 1)) * (rng.random((4, 5, 5, 1)) < 0.2)
    x[0] = 0
    net = Sequential(*[Conv(8, 2), RELU] * 2, end, Dense(1))
    kernel = wl.ntk(net, x)
    assert not kernel[0].any()
    assert_agrees(wl.ntk(net, scale * x), scale**2 * kernel, 1e-13)


@pytest.mark.parametrize(
    ("parts", "shape", "message"),
    [
        ([RELU, Dense(1)], (3,), r"layer 1 \(Nonlinearity\): its input is not Gaussian"),
        ([Dense(4), RELU, RELU, Dense(1)], (3,), r"layer 3 \(Nonlinearity\)"),
        ([Dense(4), RELU, LayerNorm(), Dense(1)], (3,), r"layer 3 \(LayerNorm\)"),
        ([Conv(4, 2), Flatten(), RELU], (3, 3, 1), r"layer 3 \(Nonlinearity\)"),
        ([Dense(4), Residual(Dense(4), RELU)], (3,), r"layer 2 \(Residual\).*correlated"),
        ([Dense(4), Residual(Residual(Dense(4)))], (3,), r"layer 2 \(Residual\).*correlated"),
        ([Dense(4), Residual(RELU, Dense(5))], (3,), r"shape \(4,\) into \(5,\)"),
        ([Dense(4), Residual(RELU, RELU, Dense(4))], (3,), r"layer 2\.2 \(Nonlinearity\)"),
        ([Residual(Dense(3)), Dense(1)], (3,), "raw inputs"),
        ([Conv(4, 2), Flatten()], (3,), r"layer 1 \(Conv\): it needs images"),
        ([Conv(4, 5, padding="valid"), Flatten()], (3, 3, 1), "larger than its input"),
        ([Conv(4, 2), AvgPool(2)], (4, 4, 1), "ends in images"),
        ([Flatten()], (3, 3, 1), "no weights"),
        ([Conv(4, 2), GlobalAvgPool()], (1000, 1000, 1), "would need .* TB"),
    ],
)
def test_compositions_without_a_rule_are_refused(parts, shape, message):
    with pytest.raises(wl.InputError, match=message):
        wl.nngp(Sequential(*parts), np.ones((1, *shape)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Sequential([Dense(1)]), "unpack a list"),
        (lambda: Residual(), "at least one layer"),
        (lambda: Conv(4, (1, 2, 3, 4)), "size must be"),
        (lambda: Conv(4, 3, padding="SAME"), "Did you mean 'same'"),
        (lambda: Dense(4, weight_variance=-1), "weight_variance"),
        (lambda: LayerNorm(over="batch"), "Unknown over"),
    ],
)
def test_bad_layers_are_refused(build, message):
    with pytest.raises(wl.InputError, match=message):
        build()


@pytest.mark.parametrize("wrap", [Sequential, lambda net: Residual(net, Dense(2))])
def test_a_deeply_nested_network_prints_compares_and_pickles(wrap):
    net = Dense(2)
    for _ in range(1500):
        net = wrap(net)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(net)))
    assert twin == net != wrap(net) and hash(twin) == hash(net)
    assert repr(net).count(f"{type(net).__name__}(") == 1500
    assert net.to_dict()["type"] == type(net).__name__
