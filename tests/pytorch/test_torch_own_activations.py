"""Activations that are written out, behind a signal that grows with the width."""

import numpy as np
import pytest

import widelimit as wl

torch = pytest.importorskip("torch")
nn = torch.nn

from families import X  # noqa: E402

QUICK = {"effort": 0.03, "rng": 0}


class Softsign(torch.autograd.Function):
    @staticmethod
    def forward(context, z):
        return z / (1 + z.abs())


SIGNS = {
    "softsign": lambda z: z / (1 + z.abs()),
    "a root": lambda z: z / torch.sqrt(1 + z * z),
    "where": lambda z: torch.where(z.abs() > 1, z.sign(), z),
    "minimum": lambda z: z.sign() * torch.minimum(z.abs(), torch.ones_like(z)),
    "two ramps": lambda z: (z + 1).relu() - (z - 1).relu() - 1,
    "in place": lambda z: z / z.abs().add_(1),
    "a Function": Softsign.apply,
}


class Hidden(nn.Module):
    """Two hidden layers. The second has weights of this `deviation`, and then `f`."""

    def __init__(self, width, deviation, f):
        super().__init__()
        self.first = nn.Parameter(torch.randn(X.shape[1], width) / X.shape[1] ** 0.5)
        self.second = nn.Parameter(deviation * torch.randn(width, width))
        self.head, self.f = nn.Parameter(torch.randn(width, 1) / width**0.5), f

    def forward(self, x):
        return self.f((x @ self.first).relu() @ self.second) @ self.head


def correlations():
    """Of the second layer's sums, by the arc-cosine kernel."""
    directions = X / np.linalg.norm(X, axis=1, keepdims=True)
    angles = np.arccos((directions @ directions.T).clip(-1, 1))
    return ((np.sin(angles) + (np.pi - angles) * np.cos(angles)) / np.pi).clip(-1, 1)


def assert_kernel(make, exact, **options):
    found = wl.estimate_nngp(wl.TorchModel(make, width=64), X, **QUICK | options)
    assert found.exponent == 0 and found.standard_error.max() < 0.05
    assert (np.abs(found.value - exact) < 4 * found.standard_error).all()


@pytest.mark.parametrize(
    "f",
    [torch.tanh, SIGNS["a root"], lambda z: SIGNS["softsign"](z / 50)],
    ids=["tanh, nearly saturated", "a root, nearly saturated", "softsign, still straight"],
)
def test_standard_normal_weights_turn_a_bounded_activation_into_a_sign(f):
    assert_kernel(lambda n: Hidden(n, 1, f), 2 / np.pi * np.arcsin(correlations()))


@pytest.mark.parametrize("name", SIGNS)
@pytest.mark.parametrize("factor", [0.02, 1])
def test_a_signal_that_grows_through_a_factor_is_refused(name, factor):
    def make(n):
        return Hidden(n, n**-0.5, lambda z: SIGNS[name](factor * n**0.5 * z))

    with pytest.raises(wl.NotCoveredError, match="go on growing"):
        wl.estimate_nngp(wl.TorchModel(make, width=64), X, **QUICK)


def test_a_signal_may_grow_through_steps_that_do_not_bend():
    def f(z):
        z = nn.functional.dropout(z * z.shape[1] ** 0.5, 1e-9) + torch.arange(z.shape[1]).sin()
        z = z * torch.rsqrt(z.square().mean(1, keepdim=True) + 1e-5)
        return torch.erf(z)

    assert_kernel(lambda n: Hidden(n, 1, f), 2 / np.pi * np.arcsin(2 * correlations() / 3))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_an_activation_in_torchscript_is_watched_too():
    @torch.jit.script
    def f(z):
        return z / (1 + z.abs())

    model = wl.TorchModel(lambda n: Hidden(n, n**-0.5, lambda z: f(0.02 * n**0.5 * z)), width=64)
    with pytest.raises(wl.NotCoveredError, match="go on growing"):
        wl.estimate_nngp(model, X, **QUICK)


def relu_kernel(kernel):
    scales = np.sqrt(np.outer(kernel.diagonal(), kernel.diagonal()))
    angles = np.arccos((kernel / scales).clip(-1, 1))
    return scales * (np.sin(angles) + (np.pi - angles) * np.cos(angles)) / (2 * np.pi)


@pytest.mark.parametrize("f", [nn.GELU(), lambda z: z * z.sigmoid()], ids=["GELU", "SiLU"])
def test_a_bend_that_fades_as_one_over_the_width_needs_no_wider_modules(f):
    exact = relu_kernel(relu_kernel(X @ X.T / X.shape[1]))
    assert_kernel(lambda n: Hidden(n, 2, lambda z: f(z) / (2 * n**0.5)), exact)


def test_a_sum_of_squares_may_grow_past_a_constant():
    def f(z):
        return z * (z.shape[1] / (1 + z.square().sum(1, keepdim=True))).sqrt()

    assert_kernel(lambda n: Hidden(n, 2 * n**-0.5, f), correlations())


@pytest.mark.parametrize(
    "f",
    [nn.ELU(), nn.ReLU6(), lambda z: (z + 1).relu(), lambda z: z.clamp(-1e4, 1e4)],
    ids=["ELU", "ReLU6", "a shift", "a distant cap"],
)
def test_a_bend_that_lingers_is_refused(f):
    model = wl.TorchModel(lambda n: Hidden(n, 2, lambda z: f(z) / n**0.5), width=64)
    with pytest.raises(wl.NotCoveredError, match="go on growing"):
        wl.estimate_nngp(model, X, **QUICK)


@pytest.mark.parametrize("factor", [lambda n: n**0.25, lambda n: n**0.125, np.log])
def test_a_signal_that_grows_slowly_is_refused(factor):
    model = wl.TorchModel(lambda n: Hidden(n, 0.05 * factor(n) / n**0.5, torch.tanh), width=64)
    with pytest.raises(wl.NotCoveredError, match="go on growing"):
        wl.estimate_nngp(model, X, **QUICK)


def test_the_error_covers_the_diagonal_among_many_rows():
    x = np.random.default_rng(0).standard_normal((48, X.shape[1]))
    model = wl.TorchModel(lambda n: Hidden(n, 1, SIGNS["softsign"]), width=64)
    found = wl.estimate_nngp(model, x, **QUICK)
    errors = found.standard_error.diagonal()
    assert (np.abs(found.value.diagonal() - 1) < 2 * errors).all() and errors.max() < 0.01


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_random_mask_is_no_activation_of_the_memory_that_it_fills(own_generator):
    def f(z):
        generator = torch.Generator().manual_seed(torch.randint(2**30, ()).item())
        stale = z[:, :1].detach() * z.shape[1]  # As `new_empty` may leave it.
        mask = stale.bernoulli_(0.9, generator=generator if own_generator else None)
        return z.sign() * mask / 0.9

    exact = 2 / np.pi * np.arcsin(correlations()) + np.eye(len(X)) / 9
    assert_kernel(lambda n: Hidden(n, n**-0.5, f), exact, effort=0.15)


def test_a_range_is_not_tried_with_a_vast_end():
    lengths = []

    class Lengths(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function is torch.arange and torch.is_tensor(args[0]):
                lengths.append(float(args[0]))
            return function(*args, **kwargs or {})

    def f(z):
        return z * (-1) ** torch.arange(z.new_ones(()), dtype=z.dtype)

    with Lengths():
        assert_kernel(lambda n: Hidden(n, n**-0.5, f), relu_kernel(X @ X.T / X.shape[1]))
    assert max(lengths) == 1
