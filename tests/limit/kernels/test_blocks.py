"""Blocks of inputs that are prepared together, against the same blocks prepared one by one."""

import tracemalloc

import numpy as np
import pytest

import widelimit as wl
from widelimit._limit.kernels import program, tiling
from widelimit._networks.graph import lower
from widelimit._support.parallel import spans
from widelimit.layers import (
    Aggregate,
    AvgPool,
    Conv,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    Nonlinearity,
    Residual,
    SelfAttention,
    Sequential,
    graph_inputs,
)

DENSE, CONV = Dense(8, bias_variance=0.1), Conv(8, (3,), bias_variance=0.1)
STANDARD = Dense(8, bias_variance=0, parameterization="standard")
GELU, RELU = Nonlinearity("gelu"), Nonlinearity("relu")
ATTENTION = Residual(LayerNorm(), SelfAttention(8))
NETWORKS = {
    "ReLU chain": [Flatten(), *[DENSE, RELU] * 3, DENSE],
    "row by row": [Flatten(), DENSE, Residual(GELU, DENSE)],
    "stand-ins": [Flatten(), STANDARD, RELU, STANDARD],
    "by offsets": [CONV, RELU, AvgPool((2,)), CONV, GELU, GlobalAvgPool()],
    "erf by offsets": [CONV, RELU, CONV, Nonlinearity("erf"), GlobalAvgPool()],
    "equal positions": [DENSE, RELU, Flatten(), DENSE],
    "attention": [DENSE, ATTENTION, Residual(GELU, DENSE), ATTENTION, GlobalAvgPool()],
    "graph": [Aggregate(), DENSE, RELU, Aggregate(), DENSE, Flatten()],
    "positions kept": [CONV, RELU, Dropout(0.2), CONV],
}


@pytest.mark.parametrize("at_once", [8, 100])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_bit_is_the_same(name, at_once, rng, monkeypatch):
    net, x = Sequential(*NETWORKS[name]), 0.2 * rng.normal(size=(18, 4, 3))
    x[5], x[9] = 0, 50 * x[9]  # A large input sends its neighbours down erf's other path.
    x = graph_inputs(x, rng.random((18, 4, 4))) if name == "graph" else x
    monkeypatch.setattr(tiling, "blocks_of", lambda _, count: spans(count, 4))
    found = []
    for inputs in (0, at_once):
        monkeypatch.setattr(program.Program, "inputs_at_once", inputs)
        kernels = wl.kernels(net, x, keep_positions=name == "positions kept")
        found.append([kernels.nngp, kernels.ntk])
    np.testing.assert_array_equal(*found)


def test_wide_inputs_are_not_copied_all_at_once(rng):
    """One tiny row has its whole group scaled into range."""
    net, x = wl.MLP([8, 8]), rng.normal(size=(4000, 2000))
    x[5] *= 1e-60
    wl.nngp(net, x[:9], x[:1])  # It compiles.
    tracemalloc.start()
    try:
        wl.nngp(net, x, x[:1], workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.7 * x.nbytes


@pytest.mark.parametrize("count", [256, 500, 512, 1536, 4096, 50_000])
def test_blocks_cover_the_inputs_and_avoid_lengths_that_share_cache_sets(count):
    blocks = tiling.blocks_of(program.build_program(lower(wl.MLP([8]), (3,)), False), count)
    assert np.array_equal(np.r_[*blocks], np.arange(count))
    assert blocks[0].stop % 256
    assert blocks[0].stop <= 520
