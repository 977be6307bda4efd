"""The activations that only `stax` offers, against quadrature of their definitions."""

import math

import numpy as np
import pytest
from cases import assert_agrees
from scipy import special

import widelimit as wl
from widelimit.compat import stax


def erf_moment(covariance, variance, variance2):
    """Written for numbers only."""
    return (
        2
        / math.pi
        * math.asin(2 * covariance / math.sqrt((1 + 2 * variance) * (1 + 2 * variance2)))
    )


def erf_slope(covariance, variance, variance2):
    return 4 / np.pi / np.sqrt((1 + 2 * variance) * (1 + 2 * variance2) - 4 * covariance**2)


# Each with its function, which also takes complex numbers so that it can be differentiated.
CASES = {
    "two slopes": (stax.ABRelu(0.3, -2), lambda z: np.where(z.real > 0, -2, 0.3) * z),
    "lower slope alone": (stax.ABRelu(1, 0), lambda z: (z.real < 0) * z),
    "equal slopes": (stax.ABRelu(2, 2), lambda z: 2 * z),
    "gabor": (stax.Gabor(), lambda z: np.exp(-z * z) * np.sin(z)),
    "hermite": (stax.Hermite(4), lambda z: (z**4 - 6 * z**2 + 3) / np.sqrt(24)),
    "constant": (stax.Monomial(0), lambda z: 1 + 0 * z),
    "monomial": (stax.Monomial(5), lambda z: z**5),
    "polynomial": (stax.Polynomial([1, -2, 0, 0.5]), lambda z: 1 - 2 * z + z**3 / 2),
    "step": (stax.RectifiedMonomial(0), lambda z: (z.real > 0) + 0 * z),
    "ramp": (stax.RectifiedMonomial(1), lambda z: (z.real > 0) * z),
    "rectified": (stax.RectifiedMonomial(4), lambda z: (z.real > 0) * z**4),
    "given moment": (stax.Elementwise(special.erf, erf_moment), special.erf),
    "given moments": (stax.Elementwise(special.erf, erf_moment, erf_slope), special.erf),
    "given function": (stax.Elementwise(np.sin), np.sin),
    "numerical": (stax.ElementwiseNumerical(np.sin, 25, np.cos), np.sin),
}
# Among them are a parallel pair and an opposite one.
X = np.array([[1.0, 0.2], [-0.3, 0.9], [0.5, 0.1], [-1.0, -0.2]])


def moment(f, u, v):
    """E f(⟨u, g⟩) f(⟨v, g⟩) for g ~ N(0, I), in polar coordinates, split where a sign changes."""
    nodes, weights = special.roots_legendre(64)
    flips = [np.arctan2(w[1], w[0]) + turn * np.pi / 2 for w in (u, v) for turn in (1, 3)]
    edges = np.sort([0, 2 * np.pi, *np.mod(flips, 2 * np.pi)])[:, None]
    halves = np.diff(edges, axis=0) / 2
    angles, r = (edges[:-1] + halves * (nodes + 1)).ravel(), 6 * (nodes + 1)
    a, b = (np.outer(w @ [np.cos(angles), np.sin(angles)], r) for w in (u, v))
    radial = 6 * weights * r * np.exp(-r * r / 2)
    return (halves * weights).ravel() @ (f(a) * f(b)) @ radial / (2 * np.pi)


@pytest.mark.parametrize(("layer", "f"), CASES.values(), ids=CASES)
def test_both_kernels_match_quadrature(layer, f):
    def derivative(z):
        return f(z + 1e-20j).imag / 1e-20

    found = stax.serial(stax.Dense(8, math.sqrt(2)), layer)[2](X)
    nngp, slopes = ([[moment(g, u, v) for v in X] for u in X] for g in (f, derivative))
    assert_agrees(found.nngp, nngp, 1e-9)
    assert_agrees(found.ntk, X @ X.T * slopes, 1e-8)
    assert_agrees(layer[1]((), X), f(X), 1e-14)


@pytest.mark.parametrize("name", [name for name in CASES if "given" not in name])
def test_the_derivative_is_that_of_the_function(name):
    layer, f = CASES[name]
    (nonlinearity,) = layer[2].network.layers
    assert_agrees(nonlinearity.activation.derivative(X), f(X + 1e-20j).imag / 1e-20, 1e-13)


def test_a_high_hermite_polynomial_raises_correlations_to_its_degree():
    x = X / np.linalg.norm(X, axis=1, keepdims=True)
    found = stax.serial(stax.Dense(8, math.sqrt(2)), stax.Hermite(12))[2](x)
    assert_agrees(found.nngp, (x @ x.T) ** 12, 1e-12)
    assert_agrees(found.ntk, 12 * (x @ x.T) ** 12, 1e-12)


def test_the_step_is_one_at_a_zero_input():
    kernel_fn = stax.serial(stax.Dense(8), stax.RectifiedMonomial(0))[2]
    assert_agrees(kernel_fn([[0.0], [1.0]]).nngp, [[1, 0.5], [0.5, 0.5]], 1e-14)


def test_two_slopes_have_the_distance_of_a_scaled_leaky_relu():
    """f(z) = −2·leaky_relu(z), and the next layer's weights are symmetric."""
    model = stax.serial(stax.Dense(8), stax.ABRelu(0.6, -2), stax.Dense(1, b_std=0.5))
    leaky = wl.activation("leaky_relu", slope=-0.3)
    net = wl.MLP([8], activation=leaky, weight_variance=[1, 4], bias_variance=[0, 0.25])
    found, expected = (wl.distance(each, X[:1]) for each in (model[2].network, net))
    assert found.upper == pytest.approx(expected.upper, rel=1e-6)


def test_exp_normalized_is_a_kernel_without_a_function():
    init_fn, apply_fn, kernel_fn = stax.serial(stax.Dense(8), stax.ExpNormalized(0.7, -0.5))
    gram = X @ X.T / 2
    scale = np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))
    factor = np.exp(0.7 * (gram / scale - 0.5))
    assert_agrees(kernel_fn(X).nngp, scale * factor, 1e-14)
    assert_agrees(kernel_fn(X).ntk, 0.7 * gram * factor, 1e-14)
    with pytest.raises(wl.NotCoveredError, match="no finite network"):
        apply_fn(init_fn(0, X.shape)[1], X)


def test_approximate_gelu_changes_only_the_finite_network():
    exact, approximate = stax.Gelu(), stax.Gelu(approximate=True)
    tanh = np.tanh(np.sqrt(2 / np.pi) * (X + 0.044715 * X**3))
    assert_agrees(approximate[1]((), X), X * (1 + tanh) / 2, 1e-14)
    assert approximate[2].network == exact[2].network


def relu_moment(covariance, variance, variance2):
    root = np.sqrt(np.maximum(variance * variance2 - covariance**2, 0))
    return (root + (np.pi - np.arctan2(root, covariance)) * covariance) / (2 * np.pi)


def lifted_erf_moment(covariance, variance, variance2):
    scale = np.sqrt((1 + 2 * variance) * (1 + 2 * variance2))
    return 2 / np.pi * np.arcsin(2 * covariance / scale) + 0.25


@pytest.mark.parametrize("scale", [1e-3, 1, 10])
@pytest.mark.parametrize(
    ("given", "layer"), [(relu_moment, stax.Relu()), (lifted_erf_moment, stax.Erf(c=0.5))]
)
def test_differences_of_a_moment_hold_for_parallel_and_blank_inputs(given, layer, scale):
    near = X[0] + np.outer(10.0 ** -np.arange(1, 9), X[1])
    x, dense = scale * np.vstack([X, near, 0 * X[:2]]), stax.Dense(8, 1.4, 0.0, 0, -1, "standard")
    found, expected = (
        stax.serial(dense, each, dense, each, dense)[2](x, None, "ntk")
        for each in (stax.Elementwise(nngp_fn=given), layer)
    )
    assert np.abs(found / expected - 1).max() < 1e-6  # As documented.


@pytest.mark.parametrize("x", [X, X[:1]])
def test_a_moment_that_differences_cannot_resolve_warns(x):
    def sign_moment(covariance, variance, variance2):
        return 2 / np.pi * np.arcsin(covariance / np.sqrt(variance * variance2))

    def rounded_moment(*arguments):
        return relu_moment(*arguments).astype(np.float32)

    for given in (rounded_moment, sign_moment):
        kernel_fn = stax.serial(stax.Dense(8), stax.Elementwise(nngp_fn=given))[2]
        kernel_fn(x, get="nngp")
        with pytest.warns(wl.AccuracyWarning, match="Give d_nngp_fn"):
            kernel_fn(x)
    with pytest.raises(wl.InputError, match="moment is NaN"):
        kernel_fn(0 * x)


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
@pytest.mark.parametrize(
    "layer",
    [stax.Erf(), stax.Gelu(), stax.Sin(), stax.Exp(), stax.Relu(), *(c[0] for c in CASES.values())],
)
def test_a_gate_leaves_the_branch_beside_it_alone(layer, parameterization):
    """The branches start alike, so they share one tile, which the gate reads first."""
    x, dense = np.vstack([X, [0, 0]]), stax.Dense(8, 0.9, 0.0, 0, -1, parameterization)
    gate = stax.serial(dense, layer)
    product = stax.serial(stax.FanOut(2), stax.parallel(gate, dense), stax.FanInProd())
    found, first, second = (model[2](x) for model in (product, gate, dense))
    assert_agrees(found.nngp, first.nngp * second.nngp, 1e-14)
    assert_agrees(found.ntk, first.ntk * second.nngp + first.nngp * second.ntk, 1e-14)


def test_the_arrays_that_a_moment_returns_are_not_changed():
    returned = []

    def remembered(covariance, *_):
        returned.append((2 * covariance, 2 * covariance))
        return returned[-1][0]

    stax.serial(stax.Dense(8), stax.Elementwise(nngp_fn=remembered))[2](X, get="nngp")
    assert any(values.shape[-2:] == (len(X), len(X)) for values, _ in returned)
    assert all((values == copy).all() for values, copy in returned)
