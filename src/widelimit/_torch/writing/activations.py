"""Activations in PyTorch. Importing this file imports PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from widelimit._networks.activations import Activation
from widelimit._support.errors import NotCoveredError


def _homogeneous(f: Any, z: Tensor) -> Tensor:
    return functional.leaky_relu(z, f.below)  # Unlike torch.abs, it has our derivative at 0.


def _wave(f: Any, z: Tensor) -> Tensor:
    sine, cosine, b = f.wave
    return sine * torch.sin(b * z) + cosine * torch.cos(b * z)


NATIVE: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "relu": lambda f, z: torch.relu(z),
    "leaky_relu": _homogeneous,
    "abs": _homogeneous,
    "identity": lambda f, z: z,
    "sign": lambda f, z: torch.sign(z),
    "tanh": lambda f, z: torch.tanh(z),
    "sigmoid": lambda f, z: torch.sigmoid(z),
    # Beyond the threshold PyTorch returns z. The default of 20 is exact only in float32.
    "softplus": lambda f, z: functional.softplus(z, threshold=40),
    "silu": lambda f, z: functional.silu(z),
    "gelu": lambda f, z: functional.gelu(z),
    "elu": lambda f, z: functional.elu(z, f.alpha),
    "hardtanh": lambda f, z: functional.hardtanh(z, f.low, f.high),
    "erf": lambda f, z: f.a * torch.erf(f.b * z) + f.c,
    "sin": _wave,
    "cos": _wave,
    "rbf": _wave,
    "exp": lambda f, z: f.a * torch.exp(f.b * z),
    "gaussian": lambda f, z: f.a * torch.exp(f.b * z.square()),
}


def activate(f: Activation, z: Tensor) -> Tensor:
    return NATIVE[f.name](f, z) if f.name in NATIVE else _InNumPy.apply(z, f, f.derivative)


class _InNumPy(torch.autograd.Function):
    """A NumPy function of each entry, with its derivative. It also works under `torch.func`."""

    @staticmethod
    def forward(z: Tensor, function: Any, derivative: Any) -> Tensor:
        values = function(z.detach().cpu().double().numpy())
        return torch.tensor(values, dtype=z.dtype, device=z.device)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        z, _, context.derivative = inputs
        context.save_for_backward(z)
        context.save_for_forward(z)

    @staticmethod
    def jvp(context: Any, change: Tensor, *_: Any) -> Tensor:
        if context.derivative is None:
            raise NotCoveredError("A custom activation has no second derivative. Use a built-in.")
        return change * _InNumPy.apply(context.saved_tensors[0], context.derivative, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _InNumPy.jvp(context, gradient), None, None  # The Jacobian is diagonal.

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, Any]:
        return _InNumPy.apply(*inputs), axes[0]
