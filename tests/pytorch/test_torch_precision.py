"""The float64 copy is the user's function. Plain PyTorch on the module itself is the reference."""

import copy
import functools
import random

import numpy as np
import pytest
from cases import assert_agrees
from pytorch.test_torch_kernels import Net

import widelimit as wl

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = [
    pytest.mark.filterwarnings("ignore:With these laws", "ignore:Sparse (CSR|invariant)"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore:The NTK's term for"),
]
needs_rms_norm = pytest.mark.skipif(not hasattr(nn, "RMSNorm"), reason="It came with PyTorch 2.4.")
X = np.array([[1.0, 0.5, -1.0], [0.25, 2.0, 0.125], [-1.0, 1.0, 1.5]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def own_ntk(module, x):
    outputs, rows = module(x.clone()).reshape(len(x), -1), []
    for value in outputs.flatten():
        found = torch.autograd.grad(
            value, list(module.parameters()), retain_graph=True, materialize_grads=True
        )
        parts = [torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for g in found]
        rows.append(torch.cat([each.double().flatten() for each in parts]))
    jacobian = torch.stack(rows).reshape(len(x), -1).numpy()
    return jacobian @ jacobian.T / outputs.shape[1]


def around(function, width=16, **parts):
    """`function(m, z)` between two layers."""
    layers = {"a": nn.Linear(3, width), "c": nn.Linear(width, 2)}
    return Net(lambda m, x: m.c(function(m, m.a(x))), **layers, **parts)


def assert_samples_are_the_modules(make, x, tolerance=1e-5):
    made = []

    def recording(width):
        made.append(copy.deepcopy(module := make(width)))
        return module

    model = wl.TorchModel(recording, width=8)
    assert_agrees(wl.sample(model, x, 1, rng=0)[0], made[-1](x.clone()).detach().numpy(), tolerance)
    found = wl.sample_kernels(model, x, 1, kind="ntk", rng=0)[0]
    assert_agrees(found, own_ntk(made[-1], x), tolerance)


CASTS = {  # With the module's type, and whether the cast copies there.
    "double": (lambda z: z.double(), torch.float32, True),
    "float": (lambda z: z.float(), torch.float32, False),
    "float of bfloat16": (lambda z: z.float(), torch.bfloat16, True),
    "float of float64": (lambda z: z.float(), torch.float64, True),
    "double of float64": (lambda z: z.double(), torch.float64, False),
    "copy": (lambda z: z.to(z.dtype, copy=True), torch.float32, True),
    "own type": (lambda z: z.to(z.dtype), torch.float32, False),
    "there and back": (lambda z: z.double().float(), torch.float32, True),
    "type": (lambda z: z.type(torch.DoubleTensor), torch.float32, True),
    "own type's name": (lambda z: z.type(z.type()), torch.float32, False),
    "type_as": (lambda z: z.type_as(torch.ones(1, dtype=torch.float64)), torch.float32, True),
    "as_tensor": (lambda z: torch.as_tensor(z, dtype=torch.float64), torch.float32, True),
    "as_tensor alone": (torch.as_tensor, torch.float32, False),
}


@pytest.mark.parametrize(("cast", "dtype", "copies"), CASTS.values(), ids=CASTS)
def test_a_cast_copies_where_pytorchs_does(cast, dtype, copies):
    def build(cast):
        def forward(m, z):
            return z + m.b(cast(z).relu_().to(z.dtype))

        torch.manual_seed(0)
        return around(forward, b=nn.Linear(16, 16)).to(dtype)

    module, twin = build(cast), build(lambda z: z.clone() if copies else z)
    x = torch.tensor(X, dtype=dtype)
    assert torch.allclose(module(x), twin(x), 0, 1e-6)
    assert_agrees(wl.empirical_ntk(module, X), own_ntk(twin.double(), x.double()), 1e-12)
    assert wl.from_torch(module, quiet=True) == wl.from_torch(twin, quiet=True)


@needs_rms_norm
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_rms_norm_keeps_its_default_eps(dtype):
    module = nn.Sequential(nn.Linear(3, 64, bias=False), nn.RMSNorm(64), nn.Linear(64, 256, False))
    module.register_buffer("steps", torch.tensor(0))
    x = (2.0**-11 * torch.tensor(X)).to(dtype)
    module = module.to(dtype)
    outputs = module(x).detach().double()
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-12)
    assert_agrees(wl.empirical_ntk(module[:2], x), own_ntk(module[:2], x), tolerance)
    # The limit differs from one module by its width, and a wrong eps by a factor.
    found = np.trace(wl.nngp(wl.from_torch(module, quiet=True), x))
    assert found == pytest.approx(float(outputs.square().mean(axis=1).sum()), rel=0.2)


DEPEND_ON_THE_TYPE = {
    "rms_norm": lambda m, z: F.rms_norm(1e-4 * z, z.shape[-1:]),
    "finfo": lambda m, z: z / (1e-7 * z.square() + torch.finfo(z.dtype).eps) * 1e-7,
    "finfo of the default": lambda m, z: z * 1e7 * torch.finfo().eps,
    "branch": lambda m, z: z.tanh() if z.dtype == torch.float32 else z,
    "promotion": lambda m, z: z if (z * z.double()).dtype == torch.float64 else -z,
    "float": lambda m, z: z.float().softmax(-1, dtype=torch.float32),
    "pinv": lambda m, z: z * torch.linalg.pinv(torch.tensor([[1, 0], [0, 1e-9]])).sum(),
    "nan_to_num": lambda m, z: z * torch.nan_to_num(torch.tensor(torch.inf)).log(),
    "integer buffer": lambda m, z: z * m.factor,
}


@pytest.mark.parametrize("name", DEPEND_ON_THE_TYPE)
def test_whatever_depends_on_the_type_sees_the_modules_own(name):
    if name == "rms_norm" and not hasattr(F, name):
        pytest.skip("It came with PyTorch 2.4.")

    def make(width):
        module = around(DEPEND_ON_THE_TYPE[name], width)
        module.register_buffer("factor", torch.tensor(2))
        return module

    module, x = make(8), torch.tensor(X).float()
    assert_agrees(wl.empirical_ntk(module, x), own_ntk(module, x), 1e-5)
    assert_samples_are_the_modules(make, x)


@pytest.mark.parametrize("side", [True, False])
@pytest.mark.parametrize("coin", [lambda z: z[0, 0] > 0, lambda z: random.random() < 0.5])
def test_a_branch_that_only_some_draws_take_sees_the_modules_own_type(coin, side):
    def draws(eps):
        def forward(m, z):
            return z * 1e7 * eps(z) if coin(z) == side else z

        return wl.sample(wl.TorchModel(functools.partial(around, forward), width=4), X, 12, rng=0)

    expected = draws(lambda z: torch.finfo(torch.float32).eps)
    assert (draws(lambda z: torch.finfo(z.dtype).eps) == expected).all()
    assert (draws(lambda z: 1e-7) != expected).any()


def test_a_branch_that_only_a_large_batch_takes_sees_the_modules_own_type():
    def draws(eps):
        make = functools.partial(around, lambda m, z: z * 1e7 * eps(z) if len(z) > 9 else z)
        return wl.sample(wl.TorchModel(make, width=4), np.tile(X, (10, 1)), 3, rng=0)

    expected = draws(lambda z: torch.finfo(torch.float32).eps)
    assert (draws(lambda z: torch.finfo(z.dtype).eps) == expected).all()


@pytest.mark.parametrize("side", [0, 1])
def test_a_branch_on_how_many_rows_were_selected_sees_the_modules_own_type(side):
    def draws(eps):
        def forward(m, z):
            return z * 1e7 * eps(z) if len((z[:1, 0] > 0).nonzero()) == side else z

        return wl.sample(wl.TorchModel(functools.partial(around, forward), width=4), X, 12, rng=0)

    expected = draws(lambda z: torch.finfo(torch.float32).eps)
    assert (draws(lambda z: torch.finfo(z.dtype).eps) == expected).all()
    assert (draws(lambda z: 1e-7) != expected).any()


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNNCell])
@pytest.mark.parametrize("scale", [lambda z: 1, lambda z: 1e7 * torch.finfo(z.dtype).eps])
def test_a_recurrent_layer_gives_its_own_values_whether_or_not_the_type_matters(layer, scale):
    def make(width):
        return around(lambda m, z: scale(z) * m.body(z)[0] + z, width, body=layer(width, width))

    assert_samples_are_the_modules(make, torch.tensor(X).float())


def test_an_integer_buffer_may_be_a_factor():
    module = around(lambda m, z: z * m.factor)
    module.register_buffer("factor", torch.tensor(2))
    assert wl.layers.Scale(2) in wl.from_torch(module, quiet=True).layers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_noise_is_the_one_that_the_module_would_draw(dtype):
    module = around(lambda m, z: F.dropout(z) * torch.randn_like(z) + torch.rand(16).to(z))
    module, x = module.to(dtype), torch.tensor(X, dtype=dtype)
    assert_agrees(wl.empirical_ntk(module, x), own_ntk(module, x), 8 * torch.finfo(dtype).eps)


def in_script(z):
    return z if z.dtype == torch.float32 else 2 * z


def test_a_copy_that_is_another_function_is_refused():
    scripted, x = torch.jit.script(in_script), torch.tensor(X).float()

    class Backward(torch.autograd.Function):
        forward = staticmethod(lambda _, z: z.clone())
        backward = staticmethod(lambda _, g: g * g.element_size())

    for function, what in ((scripted, "outputs"), (Backward.apply, "gradients")):
        make = functools.partial(around, lambda m, z, function=function: function(z))
        module, state = make(8), torch.get_rng_state()
        with pytest.raises(wl.NotCoveredError, match=rf"its {what} then move.*module.double"):
            wl.empirical_ntk(module, x)
        with pytest.raises(wl.NotCoveredError, match=f"its {what} then move"):
            wl.sample(wl.TorchModel(make, width=8), x, 2)
        assert torch.equal(state, torch.get_rng_state()) and module.a.weight.grad is None
        assert_agrees(wl.empirical_ntk(module.double(), x), own_ntk(module, x.double()), 1e-12)
    with pytest.raises(wl.NotCoveredError, match="its outputs then move"):
        wl.from_torch(around(lambda m, z: z * m.a.weight.element_size()))


def test_the_check_would_catch_a_cast_that_failed_to_copy(monkeypatch):
    cast = "widelimit._torch.running.precision.Precision._cast"
    monkeypatch.setattr(cast, lambda self, name, function, args, kwargs: args[0])
    with pytest.raises(wl.NotCoveredError, match="its outputs then move"):
        wl.empirical_ntk(around(lambda m, z: z.double().relu_().float() + z), X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_amplified_rounding_is_no_reason_to_refuse(dtype):
    chaotic = nn.Sequential(nn.Linear(3, 16))
    for _ in range(40):
        chaotic.extend([nn.Tanh(), nn.Linear(16, 16)])
        nn.init.normal_(chaotic[-1].weight, std=1.0)
    difference = around(lambda m, z: ((z + 2**-12).tanh() - z.tanh()) * 2**12)
    for module in (chaotic.append(nn.Linear(16, 1)).to(dtype), difference.to(dtype)):
        expected = own_ntk(copy.deepcopy(module).double(), torch.tensor(X))
        assert_agrees(wl.empirical_ntk(module, X), expected, 1e-6)


@pytest.mark.parametrize(
    ("head", "biases"), [(nn.Tanh(), [9, 9]), (nn.Sigmoid(), [18, 18]), (nn.Softmax(1), [18, 0])]
)
def test_a_slope_that_rounds_to_zero_is_no_reason_to_refuse(head, biases):
    module = nn.Sequential(nn.Linear(3, 2), head)
    module[0].bias.data = torch.tensor(biases).float()
    module[0].weight.data /= 10
    expected = own_ntk(copy.deepcopy(module).double(), torch.tensor(X))
    assert_agrees(wl.empirical_ntk(module, X), expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_within_a_backward_pass_is_no_reason_to_refuse(dtype):
    for _ in range(10):  # On two rows BatchNorm gives about ±1, so its gradient all but cancels.
        module = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1, affine=False)).to(dtype)
        expected = own_ntk(copy.deepcopy(module).double(), torch.tensor(X[:2]))
        assert_agrees(wl.empirical_ntk(module, X[:2]), expected, 1e-6)


def by_autograd(m, x):
    x = x.requires_grad_()
    return torch.autograd.grad(m.u(x).sum(), x, create_graph=True)[0]


def at_a_hidden_layer(m, x):
    z = m.u[0](x)
    return torch.autograd.grad(m.u[1:](z).sum(), z, create_graph=True)[0][:, :2]


def with_parameters_passed(m, x):
    def value(parameters, row):
        return torch.func.functional_call(m.u, parameters, (row,)).sum()

    slope = torch.func.vmap(torch.func.grad(value, argnums=1), in_dims=(None, 0))
    return slope(dict(m.u.named_parameters()), x)


DERIVATIVES = {
    "autograd.grad": by_autograd,
    "hidden": at_a_hidden_layer,
    "functional": lambda m, x: torch.autograd.functional.jacobian(
        lambda x: m.u(x).sum(), x, create_graph=True
    ),
    "jacrev": lambda m, x: torch.func.vmap(torch.func.jacrev(m.u))(x)[:, 0],
    "grad": lambda m, x: torch.func.grad(lambda x: m.u(x).sum())(x),
    "jvp": lambda m, x: torch.func.jvp(m.u, (x,), (torch.ones_like(x),))[1],
    "hessian": lambda m, x: torch.func.vmap(torch.func.hessian(m.u))(x)[:, 0, 0],
    "functional_call": with_parameters_passed,
}


def differentiating(name, width):
    layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1, bias=False)
    return Net(DERIVATIVES[name], u=nn.Sequential(*layers))


def spectral(width):
    def forward(m, z):
        return torch.fft.irfft(torch.fft.rfft(z) * m.modes, n=width).tanh()

    modes = nn.Parameter(torch.randn(width // 2 + 1, dtype=torch.cfloat))
    return around(forward, width, modes=modes)


def complex_layers(width):
    linear = functools.partial(nn.Linear, dtype=torch.cfloat)
    layers = {"a": linear(3, width), "c": linear(width, 1)}
    return Net(lambda m, x: m.c(m.a(x.to(torch.cfloat)).tanh()).abs(), **layers)


def masked(width):
    layers = {"a": nn.Linear(3, width), "c": nn.Linear(width, 1)}
    return Net(lambda m, x: m.c(m.a(torch.where(~x, 1.0, -2.0)).relu()), **layers)


def on_a_graph(layout, width):
    module = around(lambda m, z: torch.sparse.mm(m.edges, z).relu(), width)
    module.register_buffer("edges", torch.ones(3, 3).tril().to_sparse(layout=layout))
    return module


def with_a_view(width):
    module = around(lambda m, z: z.tanh() + (z @ m.transposed).sum(-1, keepdim=True), width)
    module.transposed = module.c.weight.t()
    return module


FLOATS = torch.tensor(X).float()
UNUSUAL = {name: (functools.partial(differentiating, name), FLOATS) for name in DERIVATIVES} | {
    "spectral": (spectral, FLOATS),
    "complex": (complex_layers, FLOATS),
    "boolean": (masked, FLOATS > 0.3),
    "coo": (functools.partial(on_a_graph, torch.sparse_coo), FLOATS),
    "csr": (functools.partial(on_a_graph, torch.sparse_csr), FLOATS),
}


@pytest.mark.parametrize(("make", "x"), UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_modules_have_their_own_outputs_and_ntk(make, x):
    module = make(8)
    with torch.no_grad():
        found = wl.empirical_ntk(module, x)
    assert found.any()
    assert_agrees(found, own_ntk(module, x), 1e-5)
    if make is not UNUSUAL["csr"][0]:  # PyTorch cannot deep-copy that layout.
        assert_samples_are_the_modules(make, x)


def test_draws_keep_gradients_only_if_their_outputs_depend_on_them():
    enabled = []

    def plain(m, z):
        enabled.append(torch.is_grad_enabled())
        return z

    def guarded(m, z):
        return torch.autograd.grad(z.sin().sum(), z, create_graph=True)[0] if z.grad_fn else z

    for draw in (wl.sample, wl.sample_kernels):
        draw(wl.TorchModel(functools.partial(around, plain), width=4), X, 5, rng=0)
        assert not any(enabled[-5:])
    assert_samples_are_the_modules(functools.partial(around, guarded), torch.tensor(X).float())


def test_a_model_may_have_lazy_buffers_alone():
    def make(norm):
        return wl.TorchModel(lambda n: nn.Sequential(nn.Linear(3, n), norm()), width=4)

    lazy = make(lambda: nn.LazyBatchNorm1d(affine=False))
    plain = make(lambda: nn.BatchNorm1d(4, affine=False))
    for draw in (wl.sample, functools.partial(wl.sample_kernels, kind="ntk")):
        assert_agrees(draw(lazy, X, 2, rng=0), draw(plain, X, 2, rng=0), 1e-12)


def test_masks_may_come_as_numbers():
    module, x = masked(8), X > 0.3
    assert (wl.empirical_ntk(module, x.astype(float)) == wl.empirical_ntk(module, x)).all()


def test_a_view_of_a_models_weights_keeps_its_gradients():
    def through_self(width):
        return around(lambda m, z: z.tanh() + (z @ m.c.weight.t()).sum(-1, keepdim=True), width)

    def in_a_closure(width):
        view = (module := around(lambda m, z: z + (z @ view).sum(), width)).c.weight.t()
        return module

    def ntk(make):
        return wl.sample_kernels(wl.TorchModel(make, width=4), X, 2, kind="ntk", rng=0)

    assert_agrees(ntk(with_a_view), ntk(through_self), 1e-12)
    with pytest.raises(wl.InputError, match="Read them from self"):
        ntk(in_a_closure)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autograd.grad", "jacrev", "spectral", "boolean", "csr"])
def test_unusual_models_have_distances(name):
    make, x = UNUSUAL[name]
    model = wl.TorchModel(make, width=4)
    outputs = wl.sample(model, x, 1, rng=0).shape[2]
    kernels = wl.sample_kernels(model, x, 2, rng=0)
    assert (np.linalg.eigvalsh(kernels) > -1e-12).all() and kernels.any()
    assert wl.report(model, x, effort=0.01, rng=0).to_dict()["inputs"]["rows"] > 0
    effort = 0.1 if name in DERIVATIVES else 0.01  # Without a linear readout, it needs more draws.
    assert 0 < wl.marginal_distance(model, x, effort=effort, rng=0).standard_error < 0.2
    y = np.ones((3, outputs))
    trained = wl.trained_distance(model, x, y, x, steps=2, learning_rate=0.01, effort=0.01, rng=0)
    assert 0 < trained.relative < 2


def test_the_default_device_changes_nothing():
    module = nn.Sequential(nn.Linear(3, 16), nn.SELU(), nn.Linear(16, 1))
    layers = wl.layers
    net = layers.Sequential(
        layers.Dense(4), layers.LayerNorm(), layers.Nonlinearity("relu"), layers.Dense(1)
    )
    model = wl.TorchModel(functools.partial(around, lambda m, z: z + torch.ones(4)), width=4)

    def results():
        return [
            wl.empirical_ntk(module, X),
            wl.ntk(wl.from_torch(module, quiet=True), X),
            wl.empirical_ntk(wl.to_torch(net, X, rng=0), X),
            wl.sample_kernels(net, X, 2, kind="ntk", rng=0),
            wl.sample(model, X, 3, rng=0),
            wl.sample_kernels(model, X, 3, rng=0),
            wl.sample_kernels(model, X, 3, kind="ntk", rng=0),
        ]

    expected = results()
    torch.set_default_device("meta")  # It stands in for a GPU.
    try:
        found = results()
        assert torch.empty(0).is_meta
    finally:
        torch.set_default_device(None)
    assert all(map(np.array_equal, found, expected))
