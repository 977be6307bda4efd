import pickle
import warnings

import numpy as np
import pytest
from cases import assert_agrees
from limit.kernels.oracles import polar_moment
from scipy import optimize, special

import widelimit as wl
from widelimit import layers
from widelimit._networks.activations import BUILT_IN, moment_matrix
from widelimit._networks.activations.derived import Square

EVERY = [wl.activation(name) for name in sorted(BUILT_IN)] + [
    wl.activation("leaky_relu", slope=-0.4),
    wl.activation("leaky_relu", slope=3),
    wl.activation("elu", alpha=1.7),
    wl.activation("hardtanh", low=0, high=1.5),
    wl.activation("erf", a=-2, b=-0.6, c=0.3),
    wl.activation("cos", a=0.7, b=-1.4, c=2),
]


def assert_one_layer_matches_quadrature(f, u, v, rtol, ntk_rtol):
    found = wl.kernels(wl.MLP([8], activation=f, weight_variance=[2, 1]), [u, v])
    moment = polar_moment(f, f.kinks, u, v)
    tangent = moment + np.dot(u, v) * polar_moment(f.derivative, f.kinks, u, v)
    for matrix, expected, tolerance in ((found.nngp, moment, rtol), (found.ntk, tangent, ntk_rtol)):
        assert abs(matrix[0, 1] - expected) <= tolerance * np.sqrt(matrix[0, 0] * matrix[1, 1])


@pytest.mark.parametrize("angle", [0.003, 1.2, 3.0])
@pytest.mark.parametrize("f", EVERY, ids=str)
def test_moments_match_adaptive_quadrature(f, angle):
    v = 1.1 * np.array([np.cos(angle), np.sin(angle)])
    assert_one_layer_matches_quadrature(f, [0.9, 0], v, 1e-9, 1e-8)


@pytest.mark.parametrize("angle", [1e-4, 0.05, 0.25, 2.0, 3.1])
@pytest.mark.parametrize("deviation", [5, 20])
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus", "silu", "elu", "hardtanh"])
def test_large_variances_keep_the_tight_tolerance(name, deviation, angle):
    v = 0.93 * deviation * np.array([np.cos(angle), np.sin(angle)])
    assert_one_layer_matches_quadrature(wl.activation(name), [deviation, 0], v, 1e-9, 1e-8)


@pytest.mark.parametrize("f", EVERY, ids=str)
def test_derivative_and_lipschitz_constants(f):
    z = np.linspace(-5, 5, 40_000)
    slopes = f.derivative(z)
    np.testing.assert_allclose((f(z + 1e-6) - f(z - 1e-6)) / 2e-6, slopes, rtol=1e-6, atol=1e-7)
    assert f.odd == np.allclose(f(z), -f(-z))
    if f.lipschitz is not None:
        assert f.lipschitz * (1 - 1e-2) <= np.abs(slopes).max() <= f.lipschitz * (1 + 1e-14)
        symmetric = np.sqrt((slopes**2 + slopes[::-1] ** 2) / 2).max()
        assert symmetric <= f.symmetric_lipschitz * (1 + 1e-14)


@pytest.mark.parametrize("f", EVERY, ids=str)
def test_activations_are_values(f):
    assert pickle.loads(pickle.dumps(f)) == f == eval(repr(f), {"activation": wl.activation})
    assert len({f, *EVERY}) == len(EVERY)


@pytest.mark.parametrize("name", ["relu", "gelu", "erf", "sin", "gaussian"])
@pytest.mark.parametrize("scale", [0.5, 4, 18])
def test_custom_functions_without_a_derivative_match_closed_forms(name, scale, rng):
    f = wl.activation(name)
    x = scale * np.array([[1, 1], [1, 1.05], [-1, -0.9], [0.3, -0.1], [0, 0]])
    found, expected = (
        wl.kernels(wl.MLP([8], activation=each), x)
        for each in (wl.custom_activation(f, kinks=f.kinks), f)
    )
    assert_agrees(found.nngp, expected.nngp, 1e-9)
    assert_agrees(found.ntk, expected.ntk, 1e-8)


def test_a_sharp_custom_function_is_resolved():
    x = [[1, 1], [1, 1.05], [-1, 0.4]]
    found, expected = (
        wl.ntk(wl.MLP([8], activation=f), x)
        for f in (wl.custom_activation(lambda z: special.erf(40 * z)), wl.activation("erf", b=40))
    )
    assert_agrees(found, expected, 1e-8)


def test_a_declared_jump_is_integrated():
    step = wl.custom_activation(lambda z: z > 0.5, kinks=[0.5])
    assert wl.nngp(wl.MLP([8], activation=step), [[2.0]]).item() == pytest.approx(
        special.ndtr(-0.25), rel=1e-12
    )


@pytest.mark.parametrize("kink", [0.004, 0.7, 1.4166, -2.3])
@pytest.mark.parametrize(
    "shape",
    [
        lambda z, kink: np.abs(z - kink),  # Its square is smooth.
        lambda z, kink: np.maximum(z - kink, 0),
        lambda z, kink: np.sign(z) * np.abs(z * z - kink**2),  # Its errors cancel in the mean.
    ],
)
def test_an_undeclared_kink_warns_or_does_no_harm(shape, kink):
    def kernel(kinks):
        f = wl.custom_activation(lambda z: shape(z, kink), kinks=kinks)
        return wl.nngp(wl.MLP([8], activation=f), [[1.0, 1], [1, -0.5]])

    with warnings.catch_warnings(record=True, action="always") as caught:
        found = kernel(())
    assert all("declare them" in str(each.message) for each in caught)
    assert_agrees(found, kernel([kink, -kink]), 1e-3 if caught else 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"f": np.log}, "f is nan at z = -6.1"),
        ({"f": lambda z: max(z, 0)}, "np.vectorize"),
        ({"f": lambda z: z.sum()}, "shaped like its argument"),
        ({"f": lambda z: z / np.abs(z).sum()}, "each entry"),
        ({"f": np.tanh, "derivative": np.cos}, "not the derivative"),
        ({"f": lambda z: 2 * z, "lipschitz": 1}, "slope of at least 2"),
        ({"f": np.tanh, "kinks": [np.nan]}, "kinks must be finite"),
        ({"f": "tanh"}, "must be functions"),
    ],
)
def test_bad_custom_functions_are_refused(options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.custom_activation(**options)


def test_nan_far_from_zero_is_found_when_it_is_reached():
    net = wl.MLP([8], activation=wl.custom_activation(lambda z: np.sqrt(z + 50)))
    with pytest.raises(wl.InputError, match="is nan at z"):
        wl.nngp(net, [[20.0]])


def test_a_function_that_works_in_place_does_no_harm():
    f = wl.custom_activation(lambda z: np.tanh(z, out=z))
    x = [[1, 2], [3, -1]]
    assert_agrees(
        wl.ntk(wl.MLP([8], activation=f), x), wl.ntk(wl.MLP([8], activation="tanh"), x), 1e-9
    )


@pytest.mark.parametrize(
    ("name", "bias_variance", "expected"),
    [
        ("relu", 0, 2),
        ("relu", 0.3, 2),
        ("abs", 0, 1),
        ("tanh", 0, 1),
        ("erf", 0, np.pi / 4),
        ("elu", 0, 1),
        ("softplus", 0.1, 2),
    ],
)
def test_known_critical_variances(name, bias_variance, expected):
    found = wl.critical_weight_variance(name, bias_variance=bias_variance)
    assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("name", "bias_variance"), [("gelu", 0), ("silu", 0), ("gelu", 0.05)])
def test_an_unstable_fixed_point_is_reported_and_the_advice_works(name, bias_variance):
    with pytest.warns(wl.AccuracyWarning, match="unstable.*LayerNorm"):
        critical = wl.critical_weight_variance(name, bias_variance=bias_variance)
    assert bias_variance or critical == pytest.approx(4, rel=1e-9)  # The slope at 0 is ½.
    dense = layers.Dense(8, weight_variance=critical, bias_variance=bias_variance)
    plain, normalised = (
        wl.nngp(layers.Sequential(*[dense, *norm, layers.Nonlinearity(name)] * 50, dense), [[1]])
        for norm in ([], [layers.LayerNorm()])
    )
    assert plain > 100 and 0.5 < normalised < 2


@pytest.mark.parametrize("bias_variance", [1e-6, 0.05, 3, 500])
def test_critical_variance_of_erf_with_a_bias(bias_variance):
    def weight_variance(q):
        return np.pi / 4 * np.sqrt(1 + 4 * q)

    def excess(q):
        return weight_variance(q) * 2 / np.pi * np.arcsin(2 * q / (1 + 2 * q)) + bias_variance - q

    expected = weight_variance(optimize.brentq(excess, bias_variance, 1e4, xtol=1e-15))
    found = wl.critical_weight_variance("erf", bias_variance=bias_variance)
    assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_the_critical_variance_parts_order_from_chaos(name):
    critical = wl.critical_weight_variance(name, bias_variance=0.05)

    def correlation(factor):
        net = wl.MLP(
            [8] * 300, activation=name, weight_variance=factor * critical, bias_variance=0.05
        )
        kernel = wl.nngp(net, [[1, 0], [0, 1]])
        return kernel[0, 1] / kernel[0, 0]

    assert correlation(0.9) > 1 - 1e-5 > 0.995 > correlation(1.1)


def test_sign_has_no_critical_variance():
    with pytest.raises(wl.InputError, match="no critical weight variance"):
        wl.critical_weight_variance("sign", bias_variance=0.1)


@pytest.mark.parametrize(
    ("name", "deviation"),
    [("tanh", 30), ("sigmoid", 1e4), ("silu", 20), ("softplus", 15), ("hardtanh", 1)],
)
def test_many_nearly_parallel_rows_agree_with_single_pairs(name, deviation, rng):
    # Together they get a longer series or a sum of closed forms, and alone quadrature.
    x = deviation * (1 + 0.1 * rng.standard_normal((40, 5)))
    net = wl.MLP([8], activation=name)
    alone = np.hstack([wl.ntk(net, x[:1], [row]) for row in x])
    assert_agrees(wl.ntk(net, x)[:1], alone, 1e-9)


@pytest.mark.parametrize("kink", [9, 14])
def test_a_function_that_begins_far_out_in_the_tail(kink):
    f = wl.custom_activation(lambda z: np.maximum(z - kink, 0), kinks=[kink])
    expected = (1 + kink**2) * special.ndtr(-kink) - kink * np.exp(-(kink**2) / 2) / np.sqrt(
        2 * np.pi
    )
    assert wl.nngp(wl.MLP([8], activation=f), [[1.0]]).item() == pytest.approx(
        expected, rel=1e-9, abs=0
    )


def test_fourth_moments_of_saturated_tanh_beside_a_tiny_row(rng):
    x = np.vstack([30 * (1 + 0.1 * rng.standard_normal((40, 2))), [1e-6, 0]])
    square = Square(wl.activation("tanh"), 3.0)
    found = moment_matrix(square, x @ x.T)
    for row in (1, 2, 40):
        assert found[0, row] == pytest.approx(
            polar_moment(square, [], x[0], x[row]), rel=1e-9, abs=0
        )


def test_a_formula_may_overflow_beyond_where_the_moments_have_weight():
    """exp overflows at z = 710, which is 11 deviations out here."""
    x, naive = [[65.0, 65.0], [70.0, -20.0]], wl.custom_activation(lambda z: np.log1p(np.exp(z)))
    found, expected = (wl.nngp(wl.MLP([8], activation=f), x) for f in (naive, "softplus"))
    np.testing.assert_allclose(found, expected, rtol=1e-8)


@pytest.mark.parametrize("f", EVERY, ids=str)
def test_sign_is_the_only_built_in_that_jumps(f):
    assert f._jumps == ((0,) if f.name == "sign" else ())


@pytest.mark.parametrize(
    ("function", "kinks", "expected"),
    [
        (np.sign, [], (0,)),  # Quadrature needs no declaration of a kink at 0.
        (lambda z: 1e-8 * np.sign(z), [0], (0,)),
        (lambda z: 100 * z + 1e-5 * (z > 0), [0], (0,)),
        (lambda z: np.abs(z) + (z > 1), [0, 1], (1,)),
        (lambda z: z * (z < 1e6), [1e6], (1e6,)),
        (lambda z: np.clip(1e8 * z, -1, 1), [-1e-8, 1e-8], ()),
        (lambda z: 1e9 * np.maximum(z, 0), [0], ()),
        (lambda z: 1e6 + np.maximum(z, 0.3), [0.3], ()),
        (np.cbrt, [0], ()),
        (lambda z: np.where(z == 0, 1, (np.exp(z) - 1) / z), [], ()),  # It cancels near 0.
    ],
)
def test_jumps_are_found_at_any_scale(function, kinks, expected):
    assert wl.custom_activation(function, kinks=kinks)._jumps == expected


def test_only_a_jump_that_the_variance_reaches_makes_gradients_infinite():
    step = wl.custom_activation(np.sign)
    assert wl.signal_propagation(wl.MLP([8], activation=step)).chi_1 == np.inf
    cut = wl.custom_activation(lambda z: z * (z > 0) * (z < 1), kinks=[0, 1])
    vanishing = wl.signal_propagation(wl.MLP([8], activation=cut, weight_variance=1))
    assert (vanishing.fixed_variance, vanishing.chi_1) == (0, pytest.approx(0.5))
