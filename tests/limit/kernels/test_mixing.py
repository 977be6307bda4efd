"""Attention and graphs, whose first layers act on features, and whose pooling is taken early."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import widelimit as wl
from widelimit import differentiable
from widelimit.layers import (
    Aggregate,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool,
    GlobalSumPool,
    LayerNorm,
    Nonlinearity,
    PositionalEmbedding,
    Residual,
    SelfAttention,
    Sequential,
    graph_inputs,
)

DENSE = Dense(8, weight_variance=1.5, bias_variance=0.3)
BLOCKS = {
    "dense": [DENSE],
    "no bias": [Dense(8)],
    "standard": [Dense(8, bias_variance=0.2, parameterization="standard")],
    "norm": [LayerNorm()],
    "positions": [PositionalEmbedding(8)],
    "attention": [SelfAttention(8, bias_variance=0.1)],
    "residual attention": [Residual(LayerNorm(), SelfAttention(8, key_variance=3))],
    "perceptron": [Residual(LayerNorm(), DENSE, Nonlinearity("gelu"), DENSE)],
    "linear branch": [Residual(DENSE)],
    "dropout": [Dropout(0.2), DENSE],
    "edges": [Aggregate(), DENSE],
}
ENDS = [GlobalAvgPool(), GlobalSumPool(), Flatten()]


@example(["residual attention", "perceptron"], ENDS[0], 3)
@example(["positions", "residual attention", "perceptron", "residual attention"], ENDS[0], 3)
@example(["residual attention", "perceptron"], ENDS[0], 250)  # Too many to take on features.
@example(["edges", "linear branch"], ENDS[0], 3)
@given(
    st.lists(st.sampled_from(list(BLOCKS)), max_size=4).flatmap(
        lambda names: st.permutations([*names, "attention"])
    ),
    st.sampled_from(ENDS),
    st.sampled_from([1, 3, 120]),
)
def test_both_kernels_are_those_of_the_plain_rules(names, end, channels):
    rng = np.random.default_rng(channels)
    x = rng.standard_normal((5, 4, channels))
    x[1, 2], x[3] = 0, 0
    if "edges" in names:
        x = graph_inputs(x, rng.random((5, 4, 4)) * (rng.random((5, 4, 4)) < 0.6))
    net = Sequential(DENSE, *(each for name in names for each in BLOCKS[name]), end, Dense(1))
    for others in (None, x[1:4]):
        found, expected = wl.kernels(net, x, others), differentiable.kernels(net, x, others)
        assert found.nngp == pytest.approx(expected.nngp, rel=1e-9, abs=1e-12)
        assert found.ntk == pytest.approx(expected.ntk, rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("depth", [0, 1, 2, 30])
def test_equal_inputs_on_both_sides_are_parallel(depth, rng):
    """Each later bias has another weight in the NTK. ReLU would magnify a rounding to 1e-8."""
    tail = [Dense(8, bias_variance=0.5)] * depth
    body = DENSE, Residual(SelfAttention(8)), *tail, Dense(8), Nonlinearity("relu")
    net, x = Sequential(*body, GlobalAvgPool(), Dense(1)), rng.standard_normal((40, 4, 5))
    np.testing.assert_allclose(wl.ntk(net, x, x[1:]), wl.ntk(net, x)[:, 1:], rtol=1e-12)
