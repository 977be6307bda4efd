"""Values against the compiled engine, and gradients against its central differences."""

import dataclasses
import functools

import numpy as np
import pytest
from activations import EVERY_ACTIVATION, PARAMETERS, awkward_rows
from bodies import BODIES, build
from cases import cancelling_stretches

import widelimit as wl
from widelimit import differentiable, layers
from widelimit.differentiable import _libraries


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")

    def array(self, value, dtype="float64"):
        return self.module.tensor(np.array(value), dtype=getattr(self.module, dtype))

    def value_and_gradients(self, function, *arguments, dtype="float64"):
        arguments = [self.array(each, dtype).requires_grad_() for each in arguments]
        value = function(*arguments)
        return value.item(), self.module.autograd.grad(value, arguments)

    def vmap(self, function):
        return self.module.vmap(function)

    def jit(self, function):
        return function


class Jax:
    def __init__(self):
        self.module = pytest.importorskip("jax")

    def array(self, value, dtype="float64"):
        return self.module.numpy.asarray(value, dtype)

    def value_and_gradients(self, function, *arguments, dtype="float64"):
        both = self.module.value_and_grad(function, tuple(range(len(arguments))))
        return self.module.jit(both)(*(self.array(each, dtype) for each in arguments))

    def vmap(self, function):
        return self.module.vmap(function)

    def jit(self, function):
        return self.module.jit(function)


@pytest.fixture(params=[Torch, Jax])
def library(request):
    library = request.param()
    if request.param is Torch:
        yield library
    else:
        with library.module.enable_x64():
            yield library


def assert_right(library, kernels_of, *arguments, step=1e-6, tolerance=1e-6):
    """A random weighting of both kernels, along random directions of each argument."""
    rng = np.random.default_rng(1)
    weights = rng.normal(size=(2, *kernels_of(wl, *arguments).nngp.shape))

    def total(engine, weights, *arguments):
        found = kernels_of(engine, *arguments)
        return (weights[0] * found.nngp + weights[1] * found.ntk).sum()

    exact = functools.partial(total, wl, weights)
    traced = functools.partial(total, differentiable, library.array(weights))
    value, gradients = library.value_and_gradients(traced, *arguments)
    scale = total(wl, np.abs(weights), *arguments)
    assert value == pytest.approx(exact(*arguments), rel=1e-9, abs=1e-9 * abs(scale))
    for place, gradient in enumerate(gradients):
        direction = rng.normal(size=np.shape(arguments[place]))
        ends = (
            exact(*arguments[:place], arguments[place] + h * direction, *arguments[place + 1 :])
            for h in (step, -step)
        )
        wanted = np.subtract(*ends) / (2 * step)
        found = np.sum(np.asarray(gradient) * direction)
        assert found == pytest.approx(wanted, rel=tolerance, abs=tolerance), place


def with_variances(net, weight, bias):
    """Both are scaled in each affine layer that `net` holds directly."""
    return layers.Sequential(
        *(
            dataclasses.replace(
                each,
                weight_variance=weight * each.weight_variance,
                bias_variance=bias * each.bias_variance,
            )
            if isinstance(each, layers.Dense | layers.Conv)
            else each
            for each in net.layers
        )
    )


@pytest.mark.parametrize("name", [name for name in BODIES if name != "other laws"])
def test_every_layer(library, name):
    net, x = build(name)

    def kernels_of(engine, x, weight, bias):
        return engine.kernels(with_variances(net, weight, bias), x)

    assert_right(library, kernels_of, x, 1.2, 0.8)


@pytest.mark.parametrize("f", EVERY_ACTIVATION, ids=str)
def test_every_activation_at_equal_rows_and_rows_of_zeros(library, f):
    def kernels_of(engine, x, weight, bias):
        net = wl.MLP([8], activation=f, weight_variance=weight, bias_variance=bias)
        return engine.kernels(net, x)

    # Central differences cancel a corner, but for a term of the order of their step.
    assert_right(library, kernels_of, awkward_rows(), 1.2, 0.3, step=3e-6, tolerance=1e-4)


@pytest.mark.parametrize("name", ["relu", "erf", "gelu", "tanh", "elu", "hardtanh", "cos", "silu"])
def test_rows_of_zeros_without_biases(library, name):
    def kernels_of(engine, x, x2):
        return engine.kernels(wl.MLP([8], activation=name), x, x2)

    x = awkward_rows()
    assert_right(library, kernels_of, x[4:], x[:4], tolerance=1e-5)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_of_activations(library, name):
    def kernels_of(engine, *values):
        f = wl.activation(name, **dict(zip(PARAMETERS[name], values, strict=True)))
        return engine.kernels(wl.MLP([8, 8], activation=f, bias_variance=0.1), awkward_rows()[:3])

    assert_right(library, kernels_of, *PARAMETERS[name].values(), step=1e-5)


def test_settings_of_composite_layers_and_the_edges_of_graphs(library, rng):
    def kernels_of(engine, features, edges, key, position, factor, each_layer):
        net = layers.Sequential(
            layers.Dense(8, weight_variance=each_layer[0]),
            layers.PositionalEmbedding(8, variance=position),
            layers.Aggregate(),
            layers.SelfAttention(8, key_variance=key, value_variance=each_layer[1]),
            layers.Scale(factor, trainable=True),
            layers.Nonlinearity("relu"),
        )
        return engine.kernels(net, layers.graph_inputs(features, edges), keep_positions=True)

    graph = rng.normal(size=(2, 3, 2)), rng.random((3, 3))
    assert_right(library, kernels_of, *graph, 0.7, 0.4, -1.5, np.array([1.0, 2.0]))


@pytest.mark.parametrize("name", ["pooled dropout", "zero weights"])
def test_blocks_change_nothing(library, name, rng, monkeypatch):
    net, x = build(name)
    x = rng.normal(size=(7, *x.shape[1:]))
    monkeypatch.setattr(_libraries, "_ENTRIES_ON_CPU", 4 * x[0, ..., 0].size ** 2)

    def kernels_of(engine, x, x2, weight):
        return engine.kernels(with_variances(net, weight, 1), x, x2)

    assert_right(library, kernels_of, x, x[:5] + 0.5, 1.2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("name", ["relu", "tanh", "elu", "hardtanh", "gelu"])
def test_the_type_is_kept(library, name, dtype, tolerance):
    x = np.round(8 * awkward_rows()) / 8  # Both types hold it exactly.
    net = wl.MLP([8] * 3, activation=name, weight_variance=[1.5, 2, 1, 1], bias_variance=0.1)
    found = differentiable.ntk(net, given := library.array(x, dtype), x)
    assert (type(found), found.dtype) == (type(given), given.dtype)
    # One entry of hardtanh's is 0.004, a difference of terms near 1, and keeps their rounding.
    rounding = 2 * float(np.finfo(np.float32).eps) * (name == "hardtanh")
    assert np.array(found.tolist()) == pytest.approx(wl.ntk(net, x), rel=tolerance, abs=rounding)


def test_a_variance_in_single_precision_costs_no_digits(library):
    def total(variance):
        narrow = variance.float() if isinstance(library, Torch) else variance.astype("float32")
        net = wl.MLP([7], weight_variance=narrow)
        return differentiable.ntk(net, library.array(awkward_rows()[:, :3])).sum()

    exact = wl.ntk(wl.MLP([7], weight_variance=1.25), awkward_rows()[:, :3]).sum()
    assert library.value_and_gradients(total, 1.25)[0] == pytest.approx(exact, rel=1e-12)


def test_vmap_over_variances_returns_both_kernels(library):
    x, variances = awkward_rows(), np.array([[1.0, 2.0], [0.5, 3.0]])

    def kernels_of(each_layer):
        return differentiable.kernels(wl.MLP([8], weight_variance=each_layer), library.array(x))

    found = library.vmap(kernels_of)(library.array(variances))
    for ntk, each in zip(found.ntk, variances, strict=True):
        assert np.asarray(ntk) == pytest.approx(wl.ntk(wl.MLP([8], weight_variance=each), x))


@pytest.mark.parametrize("function", [wl.nngp, wl.distance, wl.marginal_distance, wl.sample_limit])
def test_functions_without_gradients_refuse_a_traced_network(library, function):
    def call(variance):
        options = {"count": 1} if function is wl.sample_limit else {}
        return function(wl.MLP([8], weight_variance=variance), np.ones((1, 2)), *options.values())

    with pytest.raises(wl.NotCoveredError, match=r"widelimit\.differentiable"):
        library.value_and_gradients(call, 2.0)


@pytest.mark.parametrize(
    ("x", "message"), [([[1, np.nan]], "finite"), ([1, 2], "ambiguous"), (np.ones((0, 2)), "empty")]
)
def test_bad_inputs(library, x, message):
    with pytest.raises(wl.InputError, match=message):
        differentiable.nngp(wl.MLP([8]), library.array(x))


@pytest.mark.parametrize("name", [name for name in BODIES if name != "other laws"])
def test_every_array_is_made_on_the_inputs_device(name):
    """PyTorch refuses to mix tensors of its "meta" device, which are empty, with the CPU's."""
    net, x = build(name)
    x = Torch().array(x, "float32").to("meta").requires_grad_()
    differentiable.ntk(net, x).sum().backward()
    assert x.grad.device.type == "meta"


def test_autocast_costs_no_digits():
    torch, net = Torch().module, wl.MLP([8])
    with torch.autocast("cpu"):
        found = differentiable.nngp(net, Torch().array(awkward_rows(), "float32"))
    assert found.numpy() == pytest.approx(wl.nngp(net, awkward_rows()), abs=1e-6)


def test_the_backward_pass_keeps_no_inner_values_of_blocks(rng, monkeypatch):
    torch, sizes = Torch().module, []
    monkeypatch.setattr(_libraries, "_ENTRIES_ON_CPU", 2**12)
    x = torch.tensor(rng.normal(size=(200, 3)), requires_grad=True)

    def count(saved):
        sizes.append(saved.numel())
        return saved

    with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        kernel = differentiable.ntk(wl.MLP([8] * 4), x)
    assert sum(sizes) < 3 * kernel.numel()  # Without blocks, a layer keeps twenty kernels' worth.


def test_an_optimiser_may_move_the_variances_of_a_network_in_place():
    torch, x = Torch().module, awkward_rows()
    variances = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    net, optimizer = wl.MLP([8], weight_variance=variances), torch.optim.SGD([variances], 0.01)
    for _ in range(2):
        differentiable.nngp(net, x).sum().backward()
        optimizer.step()
    moved = wl.MLP([8], weight_variance=variances.tolist())
    assert differentiable.nngp(net, x).detach().numpy() == pytest.approx(wl.nngp(moved, x))
    variances.data[0] = -1
    with pytest.raises(wl.InputError, match="weight_variance must be at least 0"):
        differentiable.nngp(net, x)


def test_a_model_takes_images_in_its_own_layout(rng):
    nn = Torch().module.nn

    def make(width):
        convolution, readout = nn.Conv2d(2, width, 3, bias=False), nn.Linear(6 * width, 1, False)
        for each in (convolution, readout):
            nn.init.kaiming_normal_(each.weight)
        return nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), readout)

    model, x = wl.TorchModel(make, width=16), Torch().array(rng.normal(size=(3, 2, 4, 5)))
    assert differentiable.ntk(model, x).numpy() == pytest.approx(wl.ntk(model, x), rel=1e-9)


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1e4])
@pytest.mark.parametrize("name", ["erf", "tanh", "sin", "elu", "hardtanh"])
def test_single_precision_at_tiny_and_huge_inputs(name, scale, rng):
    """The gradient's reference is float64, which the other tests hold to central differences."""
    torch, net = Torch(), wl.MLP([8, 8], activation=name)
    x, gradients = scale * rng.normal(size=(3, 5)), []
    for dtype in ("float32", "float64"):
        given = torch.array(x, dtype).requires_grad_()
        found, wanted = differentiable.ntk(net, given), wl.ntk(net, x)
        assert found.detach().numpy() == pytest.approx(wanted, abs=1e-4 * wanted.max())
        gradients.append(torch.module.autograd.grad(found.sum(), given)[0].numpy())
    assert gradients[0] == pytest.approx(gradients[1], abs=1e-3 * np.abs(gradients[1]).max())


def test_a_signal_that_dies_out_leaves_finite_gradients(rng):
    x = Torch().array(rng.normal(size=(3, 5)), "float32").requires_grad_()
    differentiable.ntk(wl.MLP([8] * 55, weight_variance=1 / 3), x).sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")  # PyTorch's forward mode calls it.
def test_forward_mode_reaches_a_variance():
    torch, x = Torch(), awkward_rows()
    forward = torch.module.autograd.forward_ad
    with forward.dual_level():
        net = wl.MLP([8], weight_variance=forward.make_dual(torch.array(2.0), torch.array(1.0)))
        value, slope = forward.unpack_dual(differentiable.nngp(net, torch.array(x)))
        with pytest.raises(wl.NotCoveredError, match=r"widelimit\.differentiable"):
            wl.nngp(net, x)
    assert slope.numpy() == pytest.approx(value.numpy())  # The kernel goes as the variance squared.


@pytest.mark.parametrize("name", ["relu", "erf", "sin", "elu"])
def test_second_derivatives(name, rng):
    torch, net = Torch(), wl.MLP([8, 8], activation=name, bias_variance=0.1)
    x = torch.array(rng.normal(size=(3, 2))).requires_grad_()
    kernel = functools.partial(differentiable.ntk, net)
    assert torch.module.autograd.gradgradcheck(kernel, x, fast_mode=True)


@pytest.mark.parametrize("scale", [1, 1e18])
def test_float32_pooling_keeps_the_small_mean_of_a_wave(scale, library, rng):
    wave = np.sin(2 * np.pi * np.arange(64)[:, None] / 64 + rng.uniform(0, 6, (20, 1, 4)))
    means = 2e-3 * rng.normal(size=(20, 4))
    x = library.array(scale * (wave + means[:, None]), "float32")
    net = layers.Sequential(layers.Dense(8, bias_variance=0), layers.GlobalAvgPool())
    found, expected = np.asarray(differentiable.nngp(net, x)), means @ means.T / 4
    np.testing.assert_allclose(found / scale**2, expected, atol=3e-3 * expected.max())


@pytest.mark.parametrize("summing", ["window", "all", "graph"])
def test_long_stretches_of_equal_values_cancel_in_float32(summing, library, rng):
    net, batches = cancelling_stretches(summing, rng)
    kernel = library.jit(functools.partial(differentiable.nngp, net))
    assert not any(kernel(library.array(x, "float32")).any() for x in batches)


@pytest.mark.parametrize("summing", ["window", "all", "graph"])
def test_float32_keeps_one_odd_value_in_long_stretches(summing, library):
    x, body = np.repeat([1.0, -1.0], [200, 199]).reshape(1, -1, 1), [layers.GlobalAvgPool()]
    if summing == "window":
        body = [layers.AvgPool((399,)), layers.Flatten()]
    if summing == "graph":
        x = layers.graph_inputs(x, np.full((1, 399, 399), 1 / 399))
        body = [layers.Aggregate(), layers.Flatten()]
    net = layers.Sequential(layers.Dense(8, bias_variance=0), *body)
    found = library.jit(functools.partial(differentiable.nngp, net))(library.array(x, "float32"))
    assert float(found[0, 0]) == pytest.approx(399**-2, rel=1e-2)


def test_float32_keeps_what_centring_leaves_of_a_common_class(library):
    """One node of 300 has a class of its own. Normalised, every node has the variance 1."""
    x = layers.graph_inputs(np.eye(2)[None, [1] + [0] * 299], np.eye(300)[None] - 1 / 300)
    dense = layers.Dense(8, bias_variance=0.1)
    net = layers.Sequential(dense, layers.Aggregate(), layers.LayerNorm(), layers.Flatten())
    found = library.jit(functools.partial(differentiable.nngp, net))(library.array(x, "float32"))
    assert float(found[0, 0]) == pytest.approx(1, rel=1e-5)


def test_float32_windows_keep_a_small_channel_beside_one_that_cancels(library):
    x = np.c_[np.tile([1.0, -1.0], 200), np.full(400, 2e-3)][None]
    net = layers.Sequential(layers.Dense(8), layers.AvgPool((400,)), layers.Flatten())
    found = library.jit(functools.partial(differentiable.nngp, net))(library.array(x, "float32"))
    assert float(found[0, 0]) == pytest.approx(2e-6, rel=0.03)  # Float32's spacing near ½.


def test_float32_graphs_do_not_zero_a_small_channel_beside_one_that_cancels(library):
    """A running total of 400 terms near ½ would leave this variance only its first digit."""
    x = np.c_[np.tile([1.0, -1.0], 200), np.full(400, 2e-3)][None]
    x = layers.graph_inputs(x, np.full((1, 400, 400), 1 / 400))
    net = layers.Sequential(layers.Dense(8), layers.Aggregate(), layers.Flatten())
    found = library.jit(functools.partial(differentiable.nngp, net))(library.array(x, "float32"))
    assert 1e-6 < float(found[0, 0]) < 4e-6
    assert float(found[0, 0]) == pytest.approx(2e-3**2 / 2, rel=0.05)


@pytest.mark.parametrize("scale", [2.0**-55, 2.0**55])
def test_float32_gradients_of_the_ntk_scale_with_the_inputs(scale, library, rng):
    """Without biases, ReLU's NTK is quadratic in the inputs, and so its gradient is linear."""
    net, x = wl.MLP([8, 8], bias_variance=0), rng.normal(size=(4, 3))

    def total(rows):
        return differentiable.ntk(net, rows).sum()

    _, (expected,) = library.value_and_gradients(total, x)
    _, (found,) = library.value_and_gradients(total, scale * x, dtype="float32")
    np.testing.assert_allclose(np.asarray(found) / scale, expected, rtol=1e-4, atol=1e-4)
