"""`layer_kernels`, against networks that are cut short."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bodies import every_body
from cases import assert_agrees

import widelimit as wl
from widelimit._limit.kernels import program
from widelimit.layers import Conv, Dense, Flatten, GlobalAvgPool, Nonlinearity, Sequential, Sum

X = np.array([(1, 1, 1), (1, -1, 0.5), (0, 0, 0), (1, 1, 1), (-0.5, 2, 0)])


def assert_same(found, expected):
    assert_agrees(found.nngp, expected.nngp, 1e-12)
    assert_agrees(found.ntk, expected.ntk, 1e-12)


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "tanh", "parameterization": "standard"}, {"weights": "rademacher"}],
    ids=str,
)
@pytest.mark.parametrize("x2", [None, X[:2] / 2])
def test_each_layer_is_the_end_of_a_shorter_network(options, x2):
    nets = [
        wl.MLP([8] * depth, weight_variance=2, bias_variance=0.1, **options) for depth in range(3)
    ]
    for found, net in zip(wl.layer_kernels(nets[-1], X, x2), nets, strict=True):
        assert_same(found, wl.kernels(net, X, x2))
        assert found.layer == f"layer {len(net.hidden) + 1} (Dense)"


@every_body
def test_one_pass_agrees_with_a_pass_for_each_layer(net, x):
    together, apart = (wl.layer_kernels(net, x, keep_positions=keep) for keep in (False, True))
    assert_same(together[-1], wl.kernels(net, x))
    for mean, whole in zip(together, apart, strict=True):
        positions = np.prod(whole.ntk.shape[2 : whole.ntk.ndim // 2 + 1], dtype=int)
        blocks = whole.ntk.reshape(3, 3, positions, positions)
        assert_agrees(mean.ntk, np.einsum("abpp->ab", blocks) / positions, 1e-12)


def test_branches_and_positions_in_many_tiles(rng, monkeypatch):
    start, x = [Conv(4, 2, bias_variance=0.1), Nonlinearity("relu")], rng.normal(size=(4, 3, 3, 2))
    branches = Conv(4, 1, weight_variance=3), Conv(4, 3)
    net = Sequential(*start, Sum(*branches), GlobalAvgPool(), Dense(1))
    cut = [Sequential(*start, each, Flatten()) for each in branches]
    expected = [wl.kernels(each, x) for each in (Sequential(start[0], Flatten()), *cut, net)]
    monkeypatch.setattr(program, "TILE_ENTRIES", 1)
    with ThreadPoolExecutor(2) as pool:
        found = wl.layer_kernels(net, x, executor=pool)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)
    loaded = pickle.loads(pickle.dumps(found[0]))
    assert json.loads(json.dumps(loaded.to_dict()))["layer"] in repr(loaded)


@pytest.mark.parametrize(("variance", "fault"), [(1e-200, "underflows"), (1e200, "overflows")])
def test_a_layer_out_of_range_is_named_even_if_the_output_is_not(variance, fault):
    net = wl.MLP([8, 8], weight_variance=[variance, variance, 1 / variance])
    with pytest.raises(wl.FloatRangeError, match=f"{fault} float64 at layer 2"):
        wl.layer_kernels(net, X[:2])
