"""Runs of layers that a tile's rows pass one at a time.

`differentiable` is the reference. It shares neither the loops nor the tables.
"""

import numpy as np
import pytest
from cases import assert_agrees
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit import differentiable
from widelimit._limit.kernels import program
from widelimit._limit.kernels.row_by_row import RowByRow
from widelimit._networks.graph import lower
from widelimit.layers import (
    AvgPool,
    Concatenate,
    Dense,
    Flatten,
    LayerNorm,
    Nonlinearity,
    Product,
    Residual,
    Sequential,
    Sum,
)

DENSE = Dense(8, weight_variance=1.5, bias_variance=0.1)
ERF, GELU, RELU = map(Nonlinearity, ["erf", "gelu", "relu"])
SHIFTED_ERF = Nonlinearity(wl.activation("erf", a=0.7, b=1.3, c=2.0))
GATE = Product(DENSE, Sequential(DENSE, ERF))

# Each of these leaves a Gaussian signal, which any other can take.
BLOCKS = st.recursive(
    st.sampled_from([DENSE, Dense(8), Dense(8, parameterization="standard", bias_variance=0.2)]),
    lambda block: st.one_of(
        st.builds(Sequential, block, st.sampled_from([ERF, GELU, RELU, LayerNorm()]), block),
        st.builds(Sequential, block, st.builds(Residual, st.just(ERF), block)),
        st.builds(Sum, block, block),
        st.builds(Sequential, st.builds(Product, block, block), block),
        st.builds(Sequential, st.builds(Concatenate, block, block), block),
    ),
    max_leaves=8,
)


def run_lengths(net, shape=(3,)):
    steps = program.build_program(lower(net, shape), tangent=True)._for_pairs.nodes
    return [len(rule.places) for rule, _ in steps if isinstance(rule, RowByRow)]


def assert_right(net, x, x2=None, tolerance=1e-11):
    found, expected = wl.kernels(net, x, x2), differentiable.kernels(net, x, x2)
    assert_agrees(found.nngp, expected.nngp, tolerance)
    assert_agrees(found.ntk, expected.ntk, tolerance)
    assert_agrees(wl.nngp(net, x, x2), expected.nngp, tolerance)


@given(BLOCKS)
def test_any_wiring_of_branches(block):
    x = np.random.default_rng(0).normal(size=(19, 3))
    assert_right(Sequential(block, GELU, DENSE), x)


@pytest.mark.parametrize(
    ("layers", "lengths"),
    [
        ([GATE, GATE, DENSE], [7]),
        ([DENSE, ERF] * 40, [64, 16]),
        ([DENSE, Residual(GELU, DENSE)] * 17, [64, 4]),
        ([DENSE, ERF, DENSE, RELU, DENSE, GELU], [3, 2]),
        ([DENSE, Residual(RELU, DENSE, ERF, DENSE)], [3]),
        ([DENSE, RELU, DENSE], []),
    ],
    ids=["gates", "deep", "deep residual", "a kink between", "inside a branch", "only kinks"],
)
def test_a_run_ends_where_one_tile_is_left(layers, lengths, rng):
    net = Sequential(*layers)
    assert run_lengths(net) == lengths
    assert_right(net, rng.normal(size=(21, 3)), rng.normal(size=(5, 3)))


@pytest.mark.parametrize("pooling", [[], [AvgPool((2,))]], ids=["equal positions", "all pairs"])
def test_positions(pooling, rng):
    net = Sequential(GATE, DENSE, GELU, *pooling, Flatten(), DENSE)
    assert run_lengths(net, (4, 3))
    assert_right(net, rng.normal(size=(11, 4, 3)))


@given(BLOCKS, st.sampled_from([ERF, SHIFTED_ERF, GELU]))
def test_rows_that_are_far_apart_or_not(block, f):
    """Most of them are nearly orthogonal. Some have a neighbour at a wide or a narrow angle."""
    x = np.random.default_rng(0).normal(size=(24, 400))
    x[:4] = x[4:8] * [[1], [-1], [1], [-1]] + x[:4] * [[1], [0.5], [0.2], [1e-2]]
    assert_right(Sequential(block, f, DENSE), x * np.linspace(0.7, 3, 24)[:, None])


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
@pytest.mark.parametrize("scale", [1e-78, 1e-152])
def test_tiny_orthogonal_rows_stay_in_range(scale, parameterization):
    """Erf is linear there, so the kernels are those of its slope."""
    dense = Dense(8, parameterization=parameterization)
    steep = Nonlinearity(wl.activation("erf", a=1e3 * np.pi**0.5 / 2, b=1e-3))
    found = wl.kernels(Sequential(dense, steep, dense), scale * np.eye(2))
    expected = wl.kernels(Sequential(dense, dense), scale * np.eye(2))
    assert_agrees(found.nngp, expected.nngp, 1e-11)
    assert_agrees(found.ntk, expected.ntk, 1e-11)


def assert_as_in_whole_tiles(net, x, monkeypatch):
    found = wl.nngp(net, x)
    monkeypatch.setattr(program, "with_runs", lambda steps, tangent: list(steps.nodes))
    expected = wl.nngp(net, x)
    assert expected.min() < 0.99 * expected.max()
    assert_agrees(found, expected, 1e-6)


def test_near_pairs_keep_the_digits_that_whole_tiles_give_them(rng, monkeypatch):
    """A chaotic network magnifies a gap of 10⁻²⁴ until it shows."""
    net = wl.MLP([8] * 90, activation="erf", weight_variance=9)
    x = rng.normal(size=(1, 3)) + 1e-12 * rng.normal(size=(12, 3))
    assert_as_in_whole_tiles(net, x, monkeypatch)


def test_a_bias_brings_orthogonal_rows_near(monkeypatch):
    """It leaves a gap of 10⁻²⁰, which the chaotic layers after it magnify."""
    chaotic = [ERF, Dense(8, weight_variance=9)] * 80
    net = Sequential(Dense(8, weight_variance=1e-20, bias_variance=1), *chaotic)
    assert_as_in_whole_tiles(net, 3 * np.eye(9), monkeypatch)


@pytest.mark.parametrize(
    "common",
    [
        [Dense(8, bias_variance=30)],
        [SHIFTED_ERF, Dense(8)],
        [GELU, Dense(8, weight_variance=3)] * 9,
    ],
    ids=["a bias", "erf's mean", "gelu's mean"],
)
def test_a_constant_part_takes_orthogonal_rows_beyond_half(common):
    """Erf's short series would be wrong there."""
    assert_right(Sequential(Dense(8), *common, ERF, Dense(8)), 9 * np.eye(9))
