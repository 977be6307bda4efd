"""PyTorch's elementwise functions, as activations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from widelimit._networks import layers
from widelimit._networks.activations import Activation, activation, custom_activation
from widelimit._support.checks import Array
from widelimit._torch.reading.refusals import require
from widelimit._torch.reading.steps import Value
from widelimit._torch.reading.tracing import Call
from widelimit.stored import stored_by_name

_SAME_NAME = ("relu", "tanh", "sigmoid", "silu", "gelu", "abs", "erf", "sin", "cos", "exp")
# Those that have no built-in, with their kinks.
_CUSTOM = {
    "selu": (0,),
    "celu": (0,),
    "mish": (),
    "softsign": (0,),
    "tanhshrink": (),
    "log_sigmoid": (),
    "hardswish": (-3, 3),
    "hardsigmoid": (-3, 3),
}
_CLAMPS = ("clamp", "clip", "clamp_min")
NAMES = (*_SAME_NAME, *_CUSTOM, *_CLAMPS, "leaky_relu", "elu", "hardtanh", "relu6", "softplus")


@stored_by_name
@dataclasses.dataclass(frozen=True)
class TorchFunction:
    """One of torch.nn.functional on NumPy arrays. Pickled networks name this class."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, z: Array) -> Array:
        return self._apply(torch.tensor(z, device="cpu")).numpy()

    def _apply(self, z: Any) -> Any:
        return getattr(functional, self.name)(z, **dict(self.options))


@dataclasses.dataclass(frozen=True)
class TorchDerivative(TorchFunction):
    def __call__(self, z: Array) -> Array:
        with torch.inference_mode(False), torch.enable_grad():
            points = torch.tensor(z, device="cpu", requires_grad=True)
            return torch.autograd.grad(self._apply(points).sum(), points)[0].numpy()


def activate(call: Call, value: Value) -> Value:
    note, exact = "", None
    if call.name == "gelu" and call.bind(approximate="none") != ["none"]:
        note = f"{call.where} is the exact GELU, which is within 5e-4 of it."
        exact = TorchFunction("gelu", (("approximate", "tanh"),))
    f = _activation(call)
    slope = slope_at_zero(call.on, call.result) if 0 in f.kinks else None
    settings = {"note": note, "exact": exact, "slope_at_zero": slope}
    return value.through(value.step.channelwise(layers.Nonlinearity(f), call.where, **settings))


def slope_at_zero(function: Callable[[Any], Any], like: Any) -> float:
    """What autograd takes for it. `function` acts on each entry of a tensor, maybe in place."""
    zeros = torch.zeros_like(like, requires_grad=True)
    return float(torch.autograd.grad(function(zeros.clone()).sum(), zeros)[0].flatten()[0])


def _activation(call: Call) -> Activation:
    match call.name:
        case "leaky_relu":
            return activation("leaky_relu", slope=call.bind(negative_slope=0.01)[0])
        case "elu":
            return activation("elu", alpha=call.bind(alpha=1.0)[0])
        case "relu6":
            return activation("hardtanh", low=0, high=6)
        case "hardtanh":
            low, high = call.bind(min_val=-1.0, max_val=1.0)
            return activation("hardtanh", low=low, high=high)
        case name if name in _CLAMPS:
            low, high = call.bind(min=None, max=None)
            if np.isscalar(low) and low == 0 and high is None:
                return activation("relu")
            require(np.isscalar(low) and np.isscalar(high), "min=0 alone, or with two numbers")
            return activation("hardtanh", low=low, high=high)
        case "softplus":
            beta, threshold = call.bind(beta=1, threshold=20)
            require(threshold >= 20, "threshold=20")
            return activation("softplus") if beta == 1 else _custom("softplus", (), beta=beta)
        case "celu":
            return _custom("celu", (0,), alpha=call.bind(alpha=1.0)[0])
        case name if name in _CUSTOM:
            return _custom(name.replace("_", ""), _CUSTOM[name])
        case name:
            return activation(name)


@functools.lru_cache(maxsize=32)
def _custom(name: str, kinks: tuple[float, ...], **options: float) -> Activation:
    settings = name, tuple(options.items())
    return custom_activation(TorchFunction(*settings), TorchDerivative(*settings), kinks=kinks)
