import numpy as np
import pytest
from cases import assert_agrees
from limit.kernels.oracles import MOMENTS, polar_moment, precise_kernels

import widelimit as wl

AWKWARD = np.array(
    [
        [0, 0, 0],
        [1, 2, -3],
        [1, 2, -3],
        [-1, -2, 3],
        [3, 6, -9],
        [1, 2, -3 + 2e-13],
        [1, 2 + 1e-9, -3],
        [1 + 1e-5, 2, -3],
        [-1, -2 + 1e-8, 3],
        [0.3, -1, 0.2],
    ]
)
extended_range = pytest.mark.skipif(
    np.finfo(np.longdouble).maxexp <= 1024, reason="this platform has no extended precision"
)


def assert_matches_oracle(name, net, x, rtol, digits=80, oracle=None):
    """Every entry, relative to its own two variances."""
    found = wl.kernels(net, x)
    expected = precise_kernels(oracle or name, net, x, digits)
    for matrix, truth in zip((found.nngp, found.ntk), expected, strict=True):
        scale = np.sqrt(np.diag(truth))
        assert (np.abs(matrix - truth) <= rtol * scale[:, None] * scale).all()


@pytest.mark.parametrize("bias_variance", [0, 0.3])
@pytest.mark.parametrize("name", sorted(set(MOMENTS) - {"sign"}))
def test_zero_duplicate_opposite_and_nearly_parallel_rows(name, bias_variance):
    net = wl.MLP([8] * 6, activation=name, weight_variance=1.7, bias_variance=bias_variance)
    assert_matches_oracle(name, net, AWKWARD, 1e-12)


@pytest.mark.parametrize("depth", [1, 3, 8, 50])
def test_sign_tells_parallel_from_nearly_parallel(depth):
    assert_matches_oracle("sign", wl.MLP([8] * depth, activation="sign"), AWKWARD, 1e-12)


def test_diagonals_are_exact_at_any_depth(rng):
    x = rng.integers(-5, 6, (20, 4))
    sign = wl.MLP([8] * 500, activation="sign", weight_variance=1.5, bias_variance=0.25)
    assert (np.diag(wl.nngp(sign, x)) == 1.75).all()
    np.testing.assert_allclose(np.diag(wl.nngp(sign, x, x[:-1])), 1.75, rtol=4e-16)
    relu = wl.MLP([8] * 500, weight_variance=2)
    assert (np.diag(wl.ntk(relu, x)) == 501 * (x**2).sum(axis=1) / 2).all()


@pytest.mark.parametrize("scale", [1e-150, 1e-20, 1e4, 1e20, 1e150])
@pytest.mark.parametrize("name", sorted(MOMENTS))
def test_scaled_inputs(name, scale):
    x = scale * np.array([[1, 2], [-1, -2], [2, 1.1], [3, -1]])
    net = wl.MLP([8] * 2, activation=name, weight_variance=1.5)
    assert_matches_oracle(name, net, x, 1e-12, digits=700)


def test_rows_of_very_different_scales():
    x = np.array([[1e-150, 2e-150], [3e150, -1e150], [1, 1]])
    assert_matches_oracle("relu", wl.MLP([8] * 3, weight_variance=2), x, 1e-13)


@pytest.mark.parametrize("name", ["erf", "gelu"])
def test_saturation_with_nearly_parallel_rows(name):
    x = 1e8 * np.array([[1, 2], [1, 2 + 1e-8], [1.5, 3], [-1, -2 - 1e-9]])
    assert_matches_oracle(name, wl.MLP([8], activation=name), x, 1e-12)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("tanh", "sign"),
        ("hardtanh", "sign"),
        ("softplus", "relu"),
        ("silu", "relu"),
        ("elu", "relu"),
    ],
)
def test_huge_inputs_reach_the_piecewise_limit(name, limit):
    x = 1e150 * np.array([[1, 2], [2, 1.1], [1, 2.001], [-1, -2]])
    net = wl.MLP([8], activation=name)
    assert_agrees(wl.nngp(net, x), precise_kernels(limit, net, x)[0], 1e-9)
    assert np.isfinite(wl.ntk(net, x)).all()


@pytest.mark.parametrize("name", ["tanh", "hardtanh", "elu"])
def test_tiny_inputs_see_the_slope_at_zero(name):
    x = 1e-150 * np.array([[1, 2], [2, 1.1], [-1, -2], [0, 0]])
    assert_matches_oracle("identity", wl.MLP([8] * 3, activation=name), x, 1e-12)


@pytest.mark.parametrize("integrate", [False, True])
def test_chaos_amplifies_a_gap_and_not_its_rounding(integrate):
    erf = wl.activation("erf")
    activation = wl.custom_activation(erf, erf.derivative) if integrate else erf
    net = wl.MLP([8] * 120, activation=activation, weight_variance=6)
    x = np.array([[1, 2], [2 * 0.5 + 2e-9, 2 - 1e-9], [-1, -2]])
    assert precise_kernels("erf", net, x)[0][0, 1] < 0.9 * wl.nngp(net, x)[0, 0]
    assert_matches_oracle("erf", net, x, 1e-8)


@pytest.mark.parametrize(("name", "weight_variance"), [("relu", 2), ("erf", 0.7)])
@pytest.mark.slow
def test_depth_ten_thousand(name, weight_variance):
    net = wl.MLP([8] * 10_000, activation=name, weight_variance=weight_variance, bias_variance=0.01)
    assert_matches_oracle(name, net, [[1, 2], [2, -1]], 1e-11, digits=40)


@pytest.mark.parametrize(
    ("weight_variance", "message"),
    [(200, r"overflows float64 at layer 155 "), (0.02, r"underflows float64 at layer 154 ")],
)
def test_an_error_names_the_layer_where_the_range_was_left(weight_variance, message):
    # The variance at layer l is 2·100^l·x², or 2·100^−l·x².
    x = [[0.5]] if weight_variance > 1 else [[1.0]]
    with pytest.raises(wl.InputError, match=message):
        wl.nngp(wl.MLP([8] * 3000, weight_variance=weight_variance), x)


def test_an_activation_that_overflows_names_its_layer():
    with pytest.raises(wl.InputError, match=r"overflows float64 at layer 3 \(Nonlinearity"):
        wl.nngp(wl.MLP([8] * 5, activation="exp"), [[1.0]])


def test_an_ntk_that_overflows_leaves_the_nngp_available():
    net = wl.MLP([8] * 700, activation="erf", weight_variance=100)
    assert np.isfinite(wl.nngp(net, [[1.0], [2.0]])).all()
    with pytest.raises(wl.InputError, match="overflows float64 at layer"):
        wl.ntk(net, [[1.0], [2.0]])


@extended_range
@pytest.mark.parametrize("factor", [1e200, 1e-200])
def test_a_variance_may_leave_the_range_and_return(factor):
    net = wl.MLP([8] * 5, weight_variance=[factor] * 3 + [1 / factor] * 3)
    assert_matches_oracle("relu", net, [[1, 2], [2, -1]], 1e-13)


@pytest.mark.parametrize("name", ["relu", "gelu", "tanh"])
def test_a_last_bias_rescues_a_variance_that_vanished(name):
    net = wl.MLP([8] * 200, activation=name, weight_variance=1e-3, bias_variance=[0] * 200 + [0.5])
    np.testing.assert_allclose(wl.nngp(net, [[1, 2], [2, -1]]), 0.5, rtol=1e-15)


@pytest.mark.parametrize("name", ["erf", "sin", "exp"])
@pytest.mark.parametrize("factor", [1e-158, 1e-170])
def test_a_mean_square_that_underflows_is_refused_unless_a_bias_hides_it(name, factor):
    x, f = [[1, 2], [2, -1]], wl.activation(name, a=factor)
    with pytest.raises(wl.InputError, match="underflows float64"):
        wl.nngp(wl.MLP([8], activation=f, weight_variance=[1, 1e300]), x)
    assert (wl.nngp(wl.MLP([8], activation=f, bias_variance=0.25), x) == 0.25).all()
    assert not wl.ntk(wl.MLP([8], activation=wl.activation(name, a=0)), x).any()


def test_no_hidden_layer_and_one_row():
    net = wl.MLP([], weight_variance=3, bias_variance=0.5)
    assert wl.nngp(net, [[1, 3]]).tolist() == wl.ntk(net, [[1, 3]]).tolist() == [[15.5]]


@pytest.mark.parametrize("name", ["relu", "sigmoid", "cos"])
def test_zero_weight_variance(name):
    net = wl.MLP([8, 8], activation=name, weight_variance=[1, 0, 1])
    at_zero = wl.activation(name)(np.zeros(1)).item()
    np.testing.assert_allclose(wl.ntk(net, [[1, 2], [2, -1]]), at_zero**2, rtol=1e-14)


def test_any_kind_of_array_is_read_and_left_alone(rng):
    net = wl.MLP([8, 8], bias_variance=0.1)
    integers = rng.integers(-100, 100, (7, 6))
    expected = wl.ntk(net, integers.astype(float))
    frozen = integers.astype(float)
    frozen.flags.writeable = False
    strided = np.repeat(frozen, 2, axis=1)[:, ::2]
    kinds = [integers.astype(kind) for kind in (np.int8, np.float32, ">f8", object)]
    for x in (*kinds, frozen, strided, np.asfortranarray(frozen), integers.tolist()):
        assert (wl.ntk(net, x) == expected).all()
        assert np.array_equal(x, integers)


@pytest.mark.parametrize(
    ("name", "weight_variance"), [("hardtanh", 0.3), ("elu", 0.2), ("tanh", 0.5)]
)
def test_an_ordered_network_settles_at_its_fixed_point(name, weight_variance):
    f = wl.activation(name)

    def mean_square(function, q):
        return polar_moment(function, f.kinks, [np.sqrt(q), 0], [np.sqrt(q), 0])

    net = wl.MLP([8] * 300, activation=f, weight_variance=weight_variance, bias_variance=0.4)
    found = wl.kernels(net, [[1, 2], [2, -3]])
    q = found.nngp[0, 0]
    np.testing.assert_allclose(found.nngp, weight_variance * mean_square(f, q) + 0.4, rtol=1e-10)
    tangent = q / (1 - weight_variance * mean_square(f.derivative, q))
    np.testing.assert_allclose(found.ntk, tangent, rtol=1e-9)
