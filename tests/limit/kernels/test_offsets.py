"""Convolutions taken one offset at a time, against explicit sums and against whole tiles."""

import itertools
import pickle
import tracemalloc
from unittest import mock

import mpmath as mp
import numpy as np
import pytest
from cases import assert_agrees
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from limit.kernels.oracles import MOMENTS

import widelimit as wl
from widelimit._limit.kernels import program
from widelimit._limit.kernels.offsets import ByOffsets, rule
from widelimit._networks.graph import lower
from widelimit.layers import (
    AvgPool,
    Concatenate,
    Conv,
    ConvTranspose,
    Dense,
    Flatten,
    GlobalAvgPool,
    GlobalSumPool,
    LayerNorm,
    Nonlinearity,
    Residual,
    Scale,
    Sequential,
    Sum,
    SumPool,
)

RELU = Nonlinearity("relu")
CLOSED_FORMS = [
    *map(wl.activation, ["relu", "abs", "identity", "sign", "erf", "gelu", "rbf", "gaussian"]),
    wl.activation("leaky_relu", slope=0.3),
    wl.activation("leaky_relu", slope=-2.5),
    wl.activation("erf", a=2, b=-0.7, c=0.3),
    wl.activation("cos", a=1.5, b=-0.8, c=0.4),
    wl.activation("exp", a=0.7, b=-0.4),
]


def conv(size=3, **options):
    return Conv(8, size, **{"weight_variance": 1.5, "bias_variance": 0.1} | options)


def myrtle(f=RELU, **options):
    block = conv(**options), f
    return Sequential(*block * 2, AvgPool(2), *block, AvgPool(2), *block, GlobalAvgPool(), Dense(1))


def rewritten(net, x):
    source = program.build_program(lower(net, x.shape[1:]), tangent=True).source
    return source if isinstance(source, ByOffsets) else None


def assert_same_as_whole_tiles(net, x, x2=None, rtol=1e-13):
    assert rewritten(net, x)
    found, alone = wl.kernels(net, x, x2), wl.nngp(net, x, x2)
    with mock.patch.object(program, "by_offsets", lambda steps: None):
        expected = wl.kernels(net, x, x2)
    assert_agrees(alone, expected.nngp, rtol)
    assert_agrees(found.nngp, expected.nngp, rtol)
    assert_agrees(found.ntk, expected.ntk, rtol)


@pytest.mark.parametrize("name", ["relu", "erf", "gelu", "sin"])
def test_a_residual_network_against_explicit_sums(name, rng):
    f, x, length = Nonlinearity(name), rng.normal(size=(2, 4, 2)), 4
    net = Sequential(conv((3,)), Residual(f, conv((3,))), AvgPool((2,)), f, GlobalAvgPool())
    points = list(itertools.product(range(2), range(length)))

    def convolved(old):
        def mean(i, p, j, q, kind):
            terms = (old.get(((i, p + t), (j, q + t)), (0, 0))[kind] for t in (-1, 0, 1))
            return 1.5 * mp.fsum(terms) / 3

        new = {(a, b): mean(*a, *b, 0) + mp.mpf(0.1) for a, b in old}
        return {(a, b): (k, k + mean(*a, *b, 1)) for (a, b), k in new.items()}

    def activated(old):
        found = {(a, b): MOMENTS[name](old[a, a][0], old[b, b][0], old[a, b][0]) for a, b in old}
        return {pair: (k, slope * old[pair][1]) for pair, (k, slope) in found.items()}

    def pooled(old, size):
        new = {}
        for ((i, p), (j, q)), both in old.items():
            pair = (i, p // size), (j, q // size)
            new[pair] = new.get(pair, 0) + np.array(both) / size**2
        return new

    with mp.workdps(40):
        skip = convolved({(a, b): (mp.fdot(x[a], x[b]) / 2, 0) for a in points for b in points})
        branch = convolved(activated(skip))
        summed = {pair: np.add(skip[pair], branch[pair]) for pair in skip}
        expected = np.array(list(pooled(activated(pooled(summed, 2)), 2).values()), float)
    found = wl.kernels(net, x)
    assert rewritten(net, x)
    assert_agrees(np.column_stack([found.nngp.ravel(), found.ntk.ravel()]), expected, 1e-14)


@pytest.mark.parametrize("f", CLOSED_FORMS, ids=str)
def test_every_closed_form(f, rng):
    x = rng.normal(size=(5, 4, 8, 3))
    assert_same_as_whole_tiles(myrtle(Nonlinearity(f)), x)
    assert_same_as_whole_tiles(myrtle(Nonlinearity(f), bias_variance=0), x[:1], -x[1:3])


@st.composite
def convolutional(draw):
    axes = draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    def padding():
        return draw(st.sampled_from(["same", "same", "valid", "circular", (1,) * axes]))

    def window(stride=None):
        options = {"stride": stride or per_axis(1, 2), "dilation": per_axis(1, 2)}
        options["parameterization"] = draw(st.sampled_from(["ntk", "standard"]))
        options["bias_variance"] = draw(st.sampled_from([0, 0.2]))
        return conv(per_axis(1, 4), padding="same" if stride else padding(), **options)

    f, one = Nonlinearity(draw(st.sampled_from(["relu", "leaky_relu", "erf", "gelu"]))), (1,) * axes
    pool = draw(st.sampled_from([AvgPool, SumPool]))
    blocks = [
        lambda: [f, window()],
        lambda: [Residual(LayerNorm(), f, window(one), Scale(0.5))],
        lambda: [f, Sum(window(stride := per_axis(1, 2)), window(stride))],
        lambda: [f, Concatenate(window(one), window(one)), window()],
        lambda: [pool(per_axis(1, 3), stride=per_axis(1, 2), padding=padding())],
    ]
    body = [
        each for block in draw(st.lists(st.sampled_from(blocks), max_size=3)) for each in block()
    ]
    head = draw(st.sampled_from([GlobalAvgPool, GlobalSumPool, Flatten]))
    shape = (*per_axis(2, (12, 6, 4)[axes - 1]), draw(st.integers(1, 5)))
    return Sequential(window(), *body, f, head(), Dense(1)), shape


@settings(max_examples=80)
@given(convolutional())
def test_any_windows(case):
    net, shape = case
    x = np.random.default_rng(0).normal(size=(4, *shape))
    x[0], x[1, :2] = 0, 0
    try:
        assume(rewritten(net, x))
    except wl.InputError:  # A window is larger than what is left of the image.
        assume(False)
    assume(wl.nngp(net, x).any())  # Windows that see only padding leave nothing to compare with.
    assert_same_as_whole_tiles(net, x, rtol=1e-12)


@pytest.mark.parametrize("shape", [(2,), (3,), (7,), (3, 1), (1, 3), (5, 6), (2, 3, 4)])
@pytest.mark.parametrize("head", [GlobalAvgPool, Flatten])
def test_filters_that_are_three_wide_keep_their_edges(shape, head, rng):
    """The activation sums their columns itself, also where a stride has spaced the positions."""
    leaky = Nonlinearity(wl.activation("leaky_relu", slope=-0.4))
    usual, strided = (conv((3,) * len(shape), stride=stride) for stride in (1, 2))
    body = usual, RELU, strided, RELU, usual, Residual(leaky, usual, RELU, usual), RELU
    assert_same_as_whole_tiles(Sequential(*body, head(), Dense(1)), rng.normal(size=(5, *shape, 2)))


def test_offsets_that_cannot_reach_the_output_are_left_out():
    def offsets(*layers):
        source = rewritten(Sequential(conv(), RELU, *layers), np.zeros((1, 16, 16, 1)))
        return source.stages[0].offsets

    assert offsets(GlobalAvgPool()) == 16**2
    assert offsets(conv(stride=4), GlobalAvgPool()) == 4**2
    assert offsets(AvgPool(2), Flatten()) == 3**2
    assert offsets(Flatten()) == 1


def test_the_tables_of_equal_layers_are_shared():
    def peak_bytes(depth):
        net = Sequential(*[conv((3,)), RELU] * depth, GlobalAvgPool())
        tracemalloc.start()
        assert rewritten(net, np.zeros((1, 256, 1)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(40) < 1.5 * peak_bytes(2)


@pytest.mark.parametrize(
    "layers",
    [
        [ConvTranspose(8, 3, stride=2)],
        [conv(padding="valid"), conv(padding="circular")],
        [Sum(AvgPool(2), conv(stride=2))],
    ],
    ids=["transposed", "circular after a crop", "a branch round a pooling"],
)
def test_windows_that_mix_offsets_keep_whole_tiles(layers):
    assert not rewritten(Sequential(conv(), RELU, *layers, GlobalAvgPool()), np.zeros((1, 6, 6, 1)))


@pytest.mark.parametrize("f", ["relu", "sign"])
def test_equal_patches_stay_parallel_through_many_residual_blocks(f, rng):
    """A gap that rounding left there would move the kernels by about 1e-8."""
    x = np.zeros((4, 6, 6, 1))
    x[:, 0, 0, 0] = rng.normal(size=4)
    block = Residual(Nonlinearity(f), conv(1, weight_variance=0.03, bias_variance=0.007))
    net = Sequential(conv(), *[block] * 150, GlobalAvgPool())
    assert_same_as_whole_tiles(net, x, x.copy(), 1e-12)


@pytest.mark.parametrize("scales", [(1e-150, 1e-140, 1), (1e150, 1, 1e-100)])
def test_each_image_has_a_scale_of_its_own(scales, rng):
    x, net = rng.normal(size=(3, 4, 4, 2)), myrtle(bias_variance=0)
    found = wl.ntk(net, x * np.reshape(scales, (3, 1, 1, 1)))
    np.testing.assert_allclose(found / np.outer(scales, scales), wl.ntk(net, x), rtol=1e-13)


def test_the_bits_do_not_depend_on_how_pairs_are_grouped(rng, monkeypatch):
    x, net = rng.normal(size=(13, 8, 8, 3)), myrtle(Nonlinearity("leaky_relu"))
    expected = wl.ntk(net, x, workers=1)
    monkeypatch.setattr(rule, "_WORK_AT_ONCE", 10**4)
    monkeypatch.setattr(rule, "_ROW", 40)
    np.testing.assert_array_equal(wl.ntk(net, x, workers=3), expected)
    monkeypatch.setattr(rule, "_HELD", 800)  # Three lanes, and blocks of three.
    assert_agrees(wl.ntk(net, x), expected, 1e-15)


def test_a_program_that_was_pickled_gives_the_same_bits(rng):
    x = rng.normal(size=(3, 4, 4, 1))
    built = program.build_program(lower(myrtle(), x.shape[1:]), tangent=True)
    block = built.prepare(x)
    copy, left, right = (pickle.loads(pickle.dumps(each)) for each in (built, block, block))
    tiles = built.run(block, block), copy.run(left, right)
    np.testing.assert_array_equal(*(np.triu(tile.tangent, 1) for tile in tiles))
