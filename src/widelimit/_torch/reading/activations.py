"""PyTorch's elementwise functions, as activations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from widelimit._networks import layers
from widelimit._networks.activations import Activation, activation, custom_activation
from widelimit._support.checks import Array
from widelimit._torch.reading.replica import require
from widelimit._torch.reading.steps import View
from widelimit._torch.reading.tracing import TracedCall
from widelimit._torch.running.precision import mapped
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
_WITH_SETTINGS = ("leaky_relu", "elu", "hardtanh", "relu6", "softplus", "nonlinearity")
NAMES = (*_SAME_NAME, *_CUSTOM, *_CLAMPS, *_WITH_SETTINGS)
RECTIFIERS = ("where", "maximum", "max", "fmax")
_RECTIFIER_PARTS = ("gt", "ge", "lt", "le", "mul", "neg")  # What their arguments may be made with.
_RECTIFIER = "z above 0, and 0 or a multiple of z below"


@stored_by_name
@dataclasses.dataclass(frozen=True)
class TorchFunction:
    """One of torch.nn.functional on NumPy arrays."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, z: Array) -> Array:
        return self._apply(torch.tensor(z, device="cpu")).numpy()

    def _apply(self, z: Tensor) -> Tensor:
        return getattr(functional, self.name)(z, **dict(self.options))


@dataclasses.dataclass(frozen=True)
class TorchDerivative(TorchFunction):
    def __call__(self, z: Array) -> Array:
        with torch.inference_mode(False), torch.enable_grad():
            points = torch.tensor(z, device="cpu", requires_grad=True)
            return torch.autograd.grad(self._apply(points).sum(), points)[0].numpy()


def activate(call: TracedCall, view: View) -> View:
    note, exact = "", None
    if call.name == "gelu" and call.bind(approximate="none") != ["none"]:
        note = f"{call.where} is the exact GELU, which is within 5e-4 of it."
        exact = TorchFunction("gelu", (("approximate", "tanh"),))
    f = _activation(call)
    slope = _slope_at_zero(call.on, call.result) if 0 in f.kinks else None
    settings = {"note": note, "exact": exact, "slope_at_zero": slope}
    return view.through(view.step.channelwise(layers.Nonlinearity(f), call.where, **settings))


def _slope_at_zero(function: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """What autograd takes for it. `function` acts on each entry of a tensor, maybe in place."""
    zeros = torch.zeros_like(like, requires_grad=True)
    return float(torch.autograd.grad(function(zeros.clone()).sum(), zeros)[0].flatten()[0])


def _activation(call: TracedCall) -> Activation:
    match call.name:
        case "nonlinearity":  # In a module that `to_torch` made.
            return call.args[1]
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


def rectify(call: TracedCall, earlier: list[TracedCall], view_of: Callable[[Any], Any]) -> View:
    """Reads ReLU and its kin where they are spelled out, as in `torch.where(z > 0, z, 0.1 * z)`.

    The spellings differ in their slope at 0, some of them between versions of PyTorch. So the
    expression is evaluated. `view_of` gives the reader's entry for a tensor that is no constant.
    """
    made = (each for each in earlier if each.name in _RECTIFIER_PARTS)
    parts = {id(each.result): each for each in made if each.result is not each.args[0]}
    arguments: list[Tensor] = []

    def evaluate(part: TracedCall, z: Tensor) -> Tensor:
        def replaced(each: Any) -> Any:
            if not view_of(each):
                return each
            if id(each) in parts:
                return evaluate(parts[id(each)], z)
            require(isinstance(view_of(each), View) and each.shape == z.shape, _RECTIFIER)
            arguments.append(each)
            return z

        args, kwargs = mapped(replaced, (part.args, part.kwargs))
        return part.function(*args, **kwargs)

    require(len(call.tensors) > 1 and isinstance(call.result, Tensor), _RECTIFIER)
    ones = torch.ones_like(call.result)
    slope = -float(evaluate(call, -ones).detach().flatten()[0])
    view = view_of(arguments[0])
    require(all(each is arguments[0] for each in arguments) and not view.padding, _RECTIFIER)
    for z in (-1e9, -1e-9, 0, 1e-9, 1e9):
        found, expected = evaluate(call, z * ones), (z if z > 0 else slope * z) * ones
        is_close = torch.allclose(found, expected, rtol=1e-12, atol=0)
        require(is_close and not found.requires_grad, _RECTIFIER)
    f = activation("leaky_relu", slope=slope) if slope else activation("relu")
    at_zero = _slope_at_zero(lambda z: evaluate(call, z), ones)
    require(slope != -1 or not at_zero, "the slope 0 at 0 for an absolute value, as in torch.abs")
    step = view.step.channelwise(layers.Nonlinearity(f), call.where, slope_at_zero=at_zero)
    return view.through(step)
