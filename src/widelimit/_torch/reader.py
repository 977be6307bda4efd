"""Turns PyTorch modules into layers, one at a time."""

import dataclasses
import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from widelimit._activations import Activation, activation
from widelimit._networks import layers
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._torch import parameters

_ACTIVATIONS: dict[str, Callable[[Any], Activation]] = {
    "ReLU": lambda _: activation("relu"),
    "LeakyReLU": lambda module: activation("leaky_relu", slope=module.negative_slope),
    "Tanh": lambda _: activation("tanh"),
    "Sigmoid": lambda _: activation("sigmoid"),
    "GELU": lambda _: activation("gelu"),
    "SiLU": lambda _: activation("silu"),
    "Softplus": lambda _: activation("softplus"),
    "ELU": lambda module: activation("elu", alpha=module.alpha),
    "Hardtanh": lambda module: activation("hardtanh", low=module.min_val, high=module.max_val),
}
_OTHERS = ("Linear", "Conv2d", "AvgPool2d", "AdaptiveAvgPool2d", "Flatten", "Identity", "Dropout")
_KINDS = (*_OTHERS, *_ACTIVATIONS)
_FEW_BIASES = 16
_NOISY = 1000  # With fewer weights, a measured variance is several per cent off.


@dataclasses.dataclass
class Reader:
    """Collects the layers, their parameters, and what had to be assumed."""

    nn: Any  # torch.nn
    found: list[layers.Layer] = dataclasses.field(default_factory=list)
    weights: list[Array] = dataclasses.field(default_factory=list)
    biases: list[Array] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    _holds_images: bool = False
    _width: int | None = None  # The features or channels so far, where they are known.
    _owners: dict[bytes, str] = dataclasses.field(default_factory=dict)

    def read(self, module: Any, path: str = "module") -> None:
        if self._is(module, "Sequential"):
            for index, child in enumerate(module):
                self.read(child, f"{path}[{index}]")
            return
        where = f"{path} ({type(module).__name__})"
        try:
            self.found += self._layers(module, where)
        except InputError as reason:
            raise InputError(f"Cannot convert {where}: {reason}") from None

    def _is(self, module: Any, kind: str) -> bool:
        """A subclass counts only if it computes the same thing."""
        base = getattr(self.nn, kind)
        return isinstance(module, base) and type(module).forward is base.forward

    def _layers(self, module: Any, where: str) -> list[layers.Layer]:
        match next((each for each in _KINDS if self._is(module, each)), None):
            case "Linear" if self._holds_images:
                raise InputError("on images it would mix their columns. Put nn.Flatten() first.")
            case "Linear":
                return [layers.Dense(module.out_features, **self._variances(module, where))]
            case "Conv2d":
                return self._convolution(module, where)
            case "AvgPool2d":
                self._holds_images = True
                return _pooling(module)
            case "AdaptiveAvgPool2d":
                _require(_pair(module.output_size) == (1, 1), "output_size=1")
                self._holds_images = True
                return [layers.GlobalAvgPool()]
            case "Flatten":
                _require(
                    module.start_dim == 1 and module.end_dim in (-1, 3), "start_dim=1, end_dim=-1"
                )
                self._holds_images, self._width = False, None
                return [layers.Flatten()]
            case "Dropout" if module.training and module.p:
                raise InputError("it drops units in training mode. Call module.eval() first.")
            case "Identity" | "Dropout":
                return []
            case None:
                raise InputError(
                    f"it is not supported. Use an nn.Sequential of {', '.join(_KINDS)}, "
                    "or describe the network with widelimit.layers."
                )
            case kind:
                if kind == "Softplus":
                    _require(module.beta == 1 and module.threshold >= 20, "beta=1, threshold=20")
                if kind == "GELU" and module.approximate != "none":
                    self.notes.append(f"{where} is the exact GELU, which is within 5e-4 of it.")
                return [layers.Nonlinearity(_ACTIVATIONS[kind](module))]

    def _convolution(self, module: Any, where: str) -> list[layers.Layer]:
        _require(module.groups == 1 and _pair(module.dilation) == (1, 1), "groups=1, dilation=1")
        self._holds_images = True
        channels, size, variances = (
            module.out_channels,
            module.kernel_size,
            self._variances(module, where),
        )
        padding, stride = _padding(module), module.stride
        if padding == (0, 0) and size == (1, 1) and layers.GlobalAvgPool() in self.found:
            return [layers.Dense(channels, **variances)]
        if padding == (0, 0) or module.padding_mode == "zeros":
            return [layers.Conv(channels, size, stride=stride, padding=padding, **variances)]
        _require(module.padding_mode == "circular", 'padding_mode="zeros" or "circular"')
        centred = padding == "same" or tuple(2 * each + 1 for each in padding) == size
        _require(centred, 'a circular padding of "same" or (kernel_size − 1) / 2')
        # PyTorch centres its first window on the first pixel, which a strided "circular" need not.
        picking = [] if stride == (1, 1) else [layers.AvgPool(1, stride=stride)]
        return [layers.Conv(channels, size, padding="circular", **variances), *picking]

    def _variances(self, module: Any, where: str) -> dict[str, Any]:
        weights = self._values(module.weight, "weights", where)
        if self._width not in (None, weights.shape[1]):
            raise InputError(f"it takes {weights.shape[1]} inputs, but gets {self._width}.")
        self._width, fan_in = len(weights), weights[0].size
        biases = np.zeros(1) if module.bias is None else self._values(module.bias, "biases", where)
        self.weights.append(weights)
        self.biases.append(biases)
        weight_variance = fan_in * float(np.square(weights).mean())
        bias_variance = float(np.square(biases).mean())
        note = f"from {weights.size:,} weights" + (" only" if weights.size < _NOISY else "")
        if biases.any() and biases.size < _FEW_BIASES:
            if _is_default(weights, biases):
                bias_variance = 1 / (3 * fan_in)
                note += "; too few biases to measure, so PyTorch's default of 1 / (3 fan_in)"
            else:
                note += f", and biases that number only {biases.size}"
        self.notes.append(
            f"{where} has weight_variance {weight_variance:.4g} and bias_variance "
            f"{bias_variance:.4g} ({note})."
        )
        return {"weight_variance": weight_variance, "bias_variance": bias_variance}

    def _values(self, tensor: Any, name: str, where: str) -> Array:
        if self.nn.parameter.is_lazy(tensor) or tensor.is_meta or not tensor.numel():
            raise InputError(f"its {name} have no values yet. Initialise it, or run it once.")
        _require(tensor.is_floating_point(), "real parameters")
        values = tensor.detach().cpu().double().numpy()
        fault = parameters.fault(values)
        if not fault and values.size > 1 and values.any():
            owner = self._owners.setdefault(hashlib.sha256(values.tobytes()).digest(), where)
            fault = None if owner == where else f"equal those of {owner}"
        if fault:
            raise InputError(
                f"its {name} {fault}. The limit describes independent, centred parameters: "
                "pass a module that was freshly initialised in that way."
            )
        return values


def _is_default(weights: Array, biases: Array) -> bool:
    """Whether both could be uniform within ±1/√fan_in, the weights filling that range."""
    root = math.sqrt(weights[0].size)
    reach, bias_reach = (root * float(np.abs(each).max()) for each in (weights, biases))
    return (
        max(reach, bias_reach) < 1.005
        and min(reach + 0.005, 1) ** weights.size > 1e-4
        and bias_reach**biases.size > 1e-4
    )


def _pooling(module: Any) -> list[layers.Layer]:
    plain = not module.ceil_mode and module.divisor_override is None
    _require(plain, "ceil_mode=False, divisor_override=None")
    padding = _padding(module)
    _require(module.count_include_pad or padding == (0, 0), "count_include_pad=True")
    return [layers.AvgPool(module.kernel_size, stride=module.stride, padding=padding)]


def _padding(module: Any) -> Any:
    if module.padding == "same":
        return "same"
    return _pair(0 if module.padding == "valid" else module.padding)


def _pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value, value)


def _require(holds: bool, setting: str) -> None:
    if not holds:
        raise InputError(f"it is supported only with {setting}.")
