import concurrent.futures
import multiprocessing

import numpy as np
import pytest
from cases import assert_agrees
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import ortho_group

import widelimit as wl
from widelimit import differentiable, layers
from widelimit._limit.kernels import kernel_diagonals, program, tiling
from widelimit._networks.activations import BUILT_IN
from widelimit._support.parallel import SERIAL

networks = st.builds(
    wl.MLP,
    st.lists(st.just(8), max_size=3),
    activation=st.sampled_from(sorted(set(BUILT_IN) - {"exp", "sign"})),
    weight_variance=st.floats(0.1, 3),
    bias_variance=st.sampled_from([0, 0.01, 1]),
)
tables = arrays(
    float,
    st.tuples(st.integers(1, 6), st.just(3)),
    elements=st.integers(-8, 8).map(lambda n: n / 4),
)
POOLED = layers.Sequential(
    layers.Conv(4, 3, bias_variance=0.1),
    layers.Residual(
        layers.Nonlinearity("tanh"), layers.AvgPool(2, stride=1, padding="same"), layers.Conv(4, 2)
    ),
    layers.Nonlinearity("relu"),
    layers.Flatten(),
    layers.Dense(1),
)
CASES = [
    (wl.MLP([8] * 3, weight_variance=2, bias_variance=0.1), (5,)),
    (wl.MLP([8] * 2, activation="tanh"), (5,)),
    (wl.MLP([8] * 2, activation="gelu"), (5,)),
    (POOLED, (3, 4, 2)),
]


@given(networks, tables)
def test_symmetric_and_positive_semidefinite(net, x):
    both = wl.kernels(net, x)
    for matrix in (both.nngp, both.ntk, both.ntk - both.nngp):
        assert (matrix == matrix.T).all()
        assert np.linalg.eigvalsh(matrix).min() >= -1e-10 * both.ntk.max()


@given(networks, tables, st.integers(0, 1000))
def test_invariant_under_permutation_and_rotation(net, x, seed):
    order = np.random.default_rng(seed).permutation(len(x))
    moved = x[order] @ ortho_group.rvs(3, random_state=seed)
    assert_agrees(wl.ntk(net, moved), wl.ntk(net, x)[np.ix_(order, order)], 1e-9)


@given(networks, tables, tables)
def test_a_rectangle_is_a_block_of_the_square(net, x, x2):
    square = wl.ntk(net, np.vstack([x, x2]))
    np.testing.assert_allclose(
        wl.ntk(net, x, x2), square[: len(x), len(x) :], rtol=0, atol=1e-10 * square.max()
    )


@pytest.mark.parametrize(("net", "shape"), CASES)
def test_tiles_panels_and_workers_do_not_matter(net, shape, rng, monkeypatch):
    x = rng.standard_normal((23, *shape))
    x *= np.geomspace(0.1, 3, 23).reshape(-1, *[1] * len(shape))  # So series differ in length.
    whole = wl.ntk(net, x)
    assert_agrees(kernel_diagonals(net, x, ("ntk",), SERIAL)[0], np.diag(whole), 1e-14)
    monkeypatch.setattr(program, "TILE_ENTRIES", 16 if len(shape) == 1 else 2000)
    monkeypatch.setattr(tiling, "PANEL_BYTES", 3000)
    tiled = wl.ntk(net, x, workers=1)
    assert_agrees(tiled, whole, 1e-11)
    assert_agrees(wl.ntk(net, x[:9], x), whole[:9], 1e-11)
    assert (tiled == tiled.T).all()
    assert (wl.ntk(net, x, workers=3) == tiled).all()
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        assert (wl.ntk(net, x, executor=executor) == tiled).all()


@pytest.mark.parametrize("rows", [257, 263, 1025])
@pytest.mark.parametrize("features", [3, 200])
def test_long_rows_of_erf_match_its_closed_form(rows, features, rng):
    """With many features, only the rows of a planted pair have an arcsine beyond ½."""
    x = rng.standard_normal((rows, features)) * rng.uniform(0.5, 2, (rows, 1))
    x[-1], x[-2] = x[0] + 0.3 * x[1], 0.3 * x[1] - x[2]
    inner = x @ x.T / features
    both = np.outer(*[1 + 2 * np.diag(inner)] * 2)
    nngp = 2 / np.pi * np.arcsin(2 * inner / np.sqrt(both))
    net = wl.MLP([8], activation="erf", weight_variance=1, bias_variance=0)
    assert_agrees(wl.nngp(net, x), nngp, 1e-14)
    assert_agrees(wl.ntk(net, x), nngp + inner * 4 / np.pi / np.sqrt(both - 4 * inner**2), 1e-13)


def test_each_layer_of_a_stack_keeps_its_own_slopes(rng):
    names = ["relu"] * 3 + ["abs"] * 3 + [wl.activation("leaky_relu", slope=-0.3), "relu"] * 2
    dense = layers.Dense(8, weight_variance=1.3, bias_variance=0.2)
    body = [each for name in names for each in (dense, layers.Nonlinearity(name))]
    net, x = layers.Sequential(*body, dense), rng.standard_normal((6, 4))
    found, expected = wl.kernels(net, x), differentiable.kernels(net, x)
    assert_agrees(found.nngp, expected.nngp, 1e-14)
    assert_agrees(found.ntk, expected.ntk, 1e-13)


def test_equal_rows_give_equal_entries(rng):
    place = rng.integers(0, 300, 700)
    x = rng.standard_normal((300, 37))[place]
    x[:, 0] = np.copysign(0, rng.standard_normal(700))
    first = [place.tolist().index(each) for each in place]
    net = wl.MLP([8] * 3, bias_variance=0.1)
    kernel = wl.ntk(net, x)
    assert (kernel == kernel[np.ix_(first, first)]).all()
    assert_agrees(kernel[:, :50], np.hstack([wl.ntk(net, x, [row]) for row in x[:50]]), 1e-13)


@pytest.mark.parametrize("scale", [1, 1e308])
@pytest.mark.parametrize("features", [1, 8, 9, 100])
def test_one_feature_anywhere_tells_rows_apart(features, scale):
    x = scale * (1 - np.eye(features + 1, features) / 2)
    distinct, place = tiling.distinct_rows(np.concatenate([x, x[::-1]]))
    assert (distinct == x).all()
    assert place.tolist() == [*range(len(x)), *reversed(range(len(x)))]


def test_out_takes_a_memory_map(rng, tmp_path):
    x = rng.standard_normal((300, 4))[rng.integers(0, 300, 300)]
    out = np.lib.format.open_memmap(tmp_path / "kernel.npy", "w+", shape=(300, 300))
    assert wl.nngp(wl.MLP([8]), x, out=out) is out
    out.flush()
    assert (np.load(tmp_path / "kernel.npy") == wl.nngp(wl.MLP([8]), x)).all()


def test_calls_from_threads_and_forked_processes(rng):
    net, x = wl.MLP([8] * 3, activation="erf"), rng.standard_normal((300, 5))
    expected = wl.ntk(net, x)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all((each == expected).all() for each in pool.map(wl.ntk, [net] * 8, [x] * 8))
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        context = multiprocessing.get_context(method)
        with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
            assert (pool.submit(wl.ntk, net, x).result(timeout=120) == expected).all()
            assert (wl.ntk(net, x, executor=pool) == expected).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: wl.nngp(net, [1, 2, 3]), r"x.reshape\(1, -1\)"),
        (lambda net: wl.nngp(net, [[1, np.nan]]), r"x\[0, 1\] is NaN"),
        (lambda net: wl.nngp(net, [[1, 2], [3]]), "same length"),
        (lambda net: wl.nngp(net, [["a"]]), "real numbers"),
        (lambda net: wl.nngp(net, [[1j]]), "real numbers"),
        (lambda net: wl.nngp(net, np.empty((0, 3))), "x is empty"),
        (lambda net: wl.nngp(net, [[1, 2]], [[1, 2, 3]]), "x2 has 3 features, but x has 2"),
        (lambda net: wl.nngp([[1, 2]], net), "net must be an MLP"),
        (lambda net: wl.nngp(net, np.ones((1, 2, 2, 1))), "not images"),
        (lambda net: wl.nngp(net, [[1]], workers=0), "workers must be"),
        (lambda net: wl.nngp(net, [[1]], out=np.empty((2, 2))), "out must be"),
        (lambda net: wl.nngp(net, np.ones((10**6, 1))), r"would need 8\.0 TB.*out="),
        (lambda _: wl.MLP([8], weight_variance=-1), "weight_variance must be at least 0"),
        (lambda _: wl.MLP([8], bias_variance=[0, np.nan]), r"bias_variance\[1\] must be a finite"),
        (lambda _: wl.MLP([8], weight_variance=[1]), "Give one number, or 2"),
        (lambda _: wl.MLP([8], activation="rleu"), "Did you mean 'relu'"),
        (lambda _: wl.MLP([8], activation=np.tanh), "custom_activation"),
        (lambda _: wl.MLP([8], weights="cauchy"), "Unknown weights"),
        (lambda _: wl.MLP([8, 0]), r"hidden\[1\] must be a whole number"),
        (lambda _: wl.MLP([8], weight_variance=10**400), "must be a finite number"),
        (lambda _: wl.activation("leaky_relu", slope=1e200), "slope must be below"),
        (lambda net: wl.sample(net, [[1]], 1e308), "draws must be at most"),
        (lambda _: wl.MLP(range(1, 10**10)), "9,999,999,999 values; the limit is 100,000"),
        (lambda _: wl.MLP([8], bias_variance=range(10**30)), "too many values"),
        (lambda net: wl.tune(net, [[1]], [1], depths=range(1, 10**10)), "the limit is 1,000"),
        (lambda net: wl.nngp(net, list(np.ma.masked_equal([[1, 2], [3, 4]], 4))), "masked"),
        (lambda net: wl.nngp(net, [(1, np.ma.masked)]), "masked"),
        (lambda _: wl.MLP([8], bias_variance=np.ma.masked_equal([1, 2], 2)), "got masked"),
        (lambda _: wl.MLP(8), "list of widths"),
        (lambda _: wl.activation("relu", slope=1), "no parameter 'slope'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(wl.WidelimitError, match=message) as caught:
        call(wl.MLP([8]))
    assert isinstance(caught.value, ValueError)
