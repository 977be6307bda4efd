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


def assert_kernel(make, exact):
    found = wl.estimate_nngp(wl.TorchModel(make, width=64), X, **QUICK)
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
