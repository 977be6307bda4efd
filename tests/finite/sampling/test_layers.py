"""`sample` on networks of layers."""

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit._networks.graph.patterns import stacks_unrecognised
from widelimit.layers import Conv, Dense, GlobalAvgPool, LayerNorm, Nonlinearity, Sequential

RELU = Nonlinearity("relu")
IMAGES = np.random.default_rng(0).normal(0.5, 1, size=(3, 4, 3, 2))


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
    with stacks_unrecognised():
        layerwise = wl.sample(net, x, 20_000, rng=rng)
    differences = (
        np.diff(each[..., 0]) for each in (layerwise, wl.sample(mlp, x, 20_000, rng=rng))
    )
    assert stats.ks_2samp(*(each.ravel().round(9) for each in differences)).pvalue > 1e-3


@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
def test_layer_norm_at_any_scale(scale):
    values = wl.sample(Sequential(Dense(5), LayerNorm(eps=0)), [[scale, 0]], 10, rng=0)
    np.testing.assert_allclose(values.mean(axis=-1), 0, atol=1e-14)
    np.testing.assert_allclose(values.var(axis=-1), float(scale > 0))


def test_images_too_large_to_hold_are_refused():
    with pytest.raises(wl.InputError, match="memory"):
        wl.sample(Sequential(Conv(10**10, 1), GlobalAvgPool()), IMAGES, 1)
