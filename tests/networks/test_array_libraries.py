"""Activations and the forward pass on arrays of PyTorch and JAX, against NumPy's results."""

import numpy as np
import pytest
from bodies import every_body, explicit_outputs
from cases import assert_agrees

import widelimit as wl
from widelimit import layers
from widelimit._networks.activations import derived, unlisted
from widelimit._networks.activations.base import BUILT_IN
from widelimit._networks.graph import lower
from widelimit._networks.graph.forward import draw_parameters, forward
from widelimit._networks.graph.patterns import split_inputs

POINTS = np.array([-25, -2.5, -1, -0.3, 0, 0.4, 1, 3, 21])
ACTIVATIONS = [
    *map(wl.activation, BUILT_IN),
    wl.activation("erf", a=2, b=0.5, c=1),
    wl.activation("cos", a=2, b=0.5, c=1),
    wl.activation("leaky_relu", slope=3),
    derived.with_slope_at_zero(wl.activation("abs"), 0.0),
    derived.with_slope_at_zero(wl.activation("elu", alpha=2), 1.0),
    derived.Square(wl.activation("tanh"), 2.0),
    unlisted.TwoSlopes(-0.5, 2.0),
    unlisted.Polynomial((1.0, -2.0, 0.5)),
    unlisted.HermiteSeries((1.0, -2.0, 0.5, 3.0)),
    *map(unlisted.RectifiedMonomial, range(3)),
    unlisted.Gabor(),
    wl.custom_activation(np.arctan),
]


@pytest.fixture(params=["torch", "jax"])
def library(request):
    """How to make an array, and the library's `grad` and `vmap`."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        yield module.tensor, module.func.grad, module.func.vmap
    else:
        with module.enable_x64():
            yield module.numpy.asarray, module.grad, module.vmap


@pytest.mark.parametrize("f", ACTIVATIONS, ids=str)
def test_activations_and_their_slopes(f, library):
    array, grad, vmap = library
    z, single = array(POINTS), array(POINTS.astype(np.float32))
    assert_agrees(np.asarray(f(z)), f(POINTS), 1e-14)
    for slopes in f.derivative(z), vmap(grad(f))(z):
        assert_agrees(np.asarray(slopes), f.derivative(POINTS), 1e-14)
    assert f(single).dtype == f.derivative(single).dtype == single.dtype


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus", "silu", "gelu", "elu"])
def test_second_derivatives_are_finite_far_out(name, library):
    array, grad, vmap = library
    f, points = wl.activation(name), np.array([-1e4, -0.7, 1e-3, 1e4])
    expected = (f.derivative(points + 1e-6) - f.derivative(points - 1e-6)) / 2e-6
    for second in grad(grad(f)), grad(f.derivative):
        np.testing.assert_allclose(vmap(second)(array(points)), expected, atol=1e-9)


@every_body
def test_the_forward_pass_in_jax(net, x, rng):
    jax = pytest.importorskip("jax")
    graph = lower(net, x.shape[1:], keep_positions=True)
    parameters = [draw_parameters(node.op, node, 1, rng) for node in graph.nodes]

    def outputs(x):
        features, adjacency = split_inputs(graph, x)

        def apply(index, *values):
            op = graph.nodes[index].op
            given = adjacency if isinstance(op, layers.Aggregate) else parameters[index]
            return forward(op, given, *values)

        return graph.walk(features, apply)

    with jax.enable_x64():
        found = np.asarray(jax.jit(outputs)(x[None]))
    assert_agrees(found, explicit_outputs(graph, parameters, x), 1e-12)


def test_layer_norm_has_its_gradient_at_equal_channels(library):
    array, grad, _ = library
    found = grad(lambda z: forward(layers.LayerNorm(eps=0.25), None, z)[0, 0, 0])
    np.testing.assert_allclose(found(array(np.ones((1, 1, 2))))[0, 0], [1, -1])
