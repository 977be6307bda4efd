"""`sample` on networks of layers."""

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit._graph import lower
from widelimit._sampling import output_factors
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
IMAGES = np.random.default_rng(0).normal(0.5, 1, size=(3, 4, 3, 2))


@pytest.mark.parametrize(
    "body",
    [
        [Conv(8, 3, bias_variance=0.2), RELU, Flatten()],
        [Conv(8, (2, 3), stride=(2, 1)), RELU, GlobalAvgPool()],
        [Conv(8, 2, padding="valid"), RELU, AvgPool(2, stride=1, padding="same"), Flatten()],
        [Conv(8, 3, stride=2, padding="circular"), AvgPool(2), RELU, Flatten()],
        [Conv(8, 1), Residual(Conv(8, 2, bias_variance=0.3)), GlobalAvgPool()],
        [Dense(200), RELU, Conv(100, 2), Residual(RELU, Conv(100, 1)), RELU, GlobalAvgPool()],
        [Conv(200, 2), LayerNorm(), RELU, GlobalAvgPool()],
        [Conv(200, 2), LayerNorm(over="channels_and_space", eps=0.5), RELU, Flatten()],
        [AvgPool(2), Flatten()],
    ],
    ids=lambda body: "-".join(type(layer).__name__ for layer in body),
)
def test_the_sampled_covariance_tends_to_the_kernel(body, rng):
    net = Sequential(*body, Dense(50, weight_variance=2, bias_variance=0.1))
    kernel = wl.nngp(net, IMAGES)
    values = wl.sample(net, IMAGES, 400, rng=rng)
    factors = output_factors(lower(net, IMAGES.shape[1:]), IMAGES, 400, rng)
    for covariances in (values @ values.mT / 50, factors.mT @ factors):
        error = np.abs(covariances.mean(axis=0) - kernel)
        assert (error < 4.5 * stats.sem(covariances) + 1e-12).all()


def test_a_narrow_convolution_has_the_law_of_explicit_weights(rng):
    draws, image = 20_000, IMAGES[:1]
    windows = np.lib.stride_tricks.sliding_window_view(image[0], (2, 2), axis=(0, 1))
    filters = rng.normal(size=(draws, 2, 2, 2, 2)) / 8**0.5
    features = np.maximum(np.einsum("rcijk,dijko->drco", windows, filters), 0).mean(axis=(1, 2))
    theirs = (features * rng.normal(size=(draws, 2))).sum(axis=1) / 2**0.5
    net = Sequential(Conv(2, 2, padding="valid"), RELU, GlobalAvgPool(), Dense(1))
    assert stats.ks_2samp(wl.sample(net, image, draws, rng=rng).ravel(), theirs).pvalue > 1e-3


def test_dense_layers_have_the_law_of_the_mlp(rng):
    x = np.array([[1.0, 2], [0, -1]])
    net = Sequential(Dense(5), RELU, Dense(4, bias_variance=0.3), RELU, Dense(1))
    mlp = wl.MLP([5, 4], bias_variance=[0, 0.3, 0])
    differences = (np.diff(wl.sample(each, x, 20_000, rng=rng)[..., 0]) for each in (net, mlp))
    assert stats.ks_2samp(*(each.ravel().round(9) for each in differences)).pvalue > 1e-3


@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
def test_layer_norm_at_any_scale(scale):
    values = wl.sample(Sequential(Dense(5), LayerNorm(eps=0)), [[scale, 0]], 10, rng=0)
    np.testing.assert_allclose(values.mean(axis=-1), 0, atol=1e-14)
    np.testing.assert_allclose(values.var(axis=-1), float(scale > 0))


def test_images_too_large_to_hold_are_refused():
    with pytest.raises(wl.InputError, match="memory"):
        wl.sample(Sequential(Conv(10**10, 1), GlobalAvgPool()), IMAGES, 1)
