"""How large the signals of some modules are, which shows whether they grow with the width.

Importing this file imports PyTorch.
"""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit._support.checks import Array
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.global_state import borrowed, seed_generators
from widelimit._torch.running.readout import Source, covariance

_DRAWS, _MOST_DRAWS = 6, 64
_LEAST_VALUES = 100  # Of each activation's input in one row, over all draws.
_DECIDED = 0.99  # A softmax whose largest weight has this mean is at its asymptote already.
_HOMOGENEOUS = {"relu", "leaky_relu", "prelu"}
# What these give depends on their input's scale.
_BENDING = {
    *("tanh", "sigmoid", "special_expit", "erf", "erfc", "special_ndtr", "softsign", "atan"),
    *("hardtanh", "relu6", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "tanhshrink"),
    *("gelu", "silu", "mish", "elu", "selu", "celu", "softplus", "log_sigmoid", "glu"),
    *("sin", "cos", "exp", "expm1", "asinh"),
}


class Activation(NamedTuple):
    name: str
    call: int  # Its place among those of that name in a forward pass.


Signal = str | Activation  # A submodule's output or input, by its name, or an activation's input.


class Profile(NamedTuple):
    """Sizes are root mean squares. An input's counts only what varies between modules."""

    hidden: dict[Signal, float]
    counts: dict[Signal, int]  # Of their values.
    covariances: Array  # Of the outputs, for each module.
    decided: set[Signal]  # The scores whose softmax picks one entry.

    @property
    def outputs(self) -> float:
        return math.sqrt(np.einsum("dii", self.covariances).mean())

    def differences(self, wide: "Profile", ratio: float) -> set[Signal | None]:
        """The signals that are off by over half a factor of √`ratio`. None is the outputs."""
        pairs: dict[Signal | None, tuple[float, float]] = {None: (self.outputs, wide.outputs)}
        for key, size in wide.hidden.items():  # Others that do not widen have too few values.
            widens = wide.counts[key] > self.counts.get(key, math.inf)
            if key in self.hidden and (widens or isinstance(key, Activation)):  # Experts may idle.
                pairs[key] = self.hidden[key], size
        allowed = ratio**0.25
        return {key for key, (a, b) in pairs.items() if not b / allowed <= a <= b * allowed}

    def moving(self, wide: "Profile", ratio: float) -> list[tuple[float, float]]:
        """Both sizes of the inputs that differ, of activations that bend."""
        changed = self.differences(wide, ratio) - wide.decided
        keys = (key for key in changed if isinstance(key, Activation))
        return [(self.hidden[k], wide.hidden[k]) for k in keys if k.name not in _HOMOGENEOUS]

    def change(self, other: "Profile") -> float:
        """How far each module's covariance has moved, relatively, if its size is left aside."""
        own, moved = (each.covariances[:_DRAWS] / (each.outputs**2 or 1) for each in (self, other))
        return float(np.linalg.norm(own - moved) / (np.linalg.norm(own) or 1))


def profile(build: Build, x: Inputs, sources: list[Source], with_outputs: bool) -> Profile:
    """Signals with few values take more draws, and so do outputs without a readout."""
    sizes, covariances = _Sizes(), []
    least = _MOST_DRAWS if with_outputs and not all(each.readout for each in sources) else _DRAWS
    with borrowed(one_thread=True):
        for seed in range(_MOST_DRAWS):
            counts = (count for key, count in sizes.counts.items() if isinstance(key, Activation))
            watches = seed < _DRAWS or seed * min(counts, default=math.inf) < _LEAST_VALUES * len(x)
            if not watches and seed >= least:
                break
            seed_generators(seed)
            module = build()
            with sizes.watching(module) if watches else contextlib.nullcontext():
                covariances.append(covariance(sources, module, x))
    hidden = {key: math.sqrt(np.mean(each)) for key, each in sizes.squares.items()}
    decided = {key for key, each in sizes.peaks.items() if np.mean(each) > _DECIDED}
    return Profile(hidden, sizes.counts, np.array(covariances), decided)


class _Sizes(torch.overrides.TorchFunctionMode):
    """Collects the mean squares of what submodules give, and of what they and activations take."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[Signal, int] = {}
        self.squares: dict[Signal, list[float]] = collections.defaultdict(list)
        self.peaks: dict[Signal, list[float]] = collections.defaultdict(list)  # Of each softmax.
        self._earlier: dict[Signal, torch.Tensor] = {}  # In the module before.
        self._calls = collections.Counter[str]()

    @contextlib.contextmanager
    def watching(self, module: Module) -> Iterator[None]:
        self._calls.clear()
        for name, part in module.module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_hook(lambda *call, name=name: self._output(name, call[-1]))
                part.register_forward_pre_hook(lambda *call, name=name: self._read(name, call[1]))
        with self:
            yield

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").rstrip("_"), kwargs or {}
        if not (args and is_plain(args[0])):
            return function(*args, **kwargs)
        is_capped = name in ("clamp", "clip") and (len(args) > 2 or "max" in kwargs)
        if name in _BENDING or name in _HOMOGENEOUS or is_capped:
            self._input(name, args[0])
        elif name == "scaled_dot_product_attention":  # The queries, as if over √d.
            root = math.sqrt(args[0].shape[-1])
            self._input(name, args[0] * root * (kwargs.get("scale") or 1 / root))
        result = function(*args, **kwargs)
        if name in ("softmax", "log_softmax"):
            # Its logarithms are the scores but for a shift, and are not finite under a mask.
            weights = (result.exp() if name == "log_softmax" else result).detach()
            logs = weights.log().nan_to_num(neginf=math.nan, nan=math.nan)
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            key = self._input(name, logs - logs.nanmean(axis, keepdim=True))
            self.peaks[key].append(weights.amax(-1 if axis is None else axis).nanmean().item())
        return result

    def _output(self, name: str, value: Any) -> None:
        value = value[0] if isinstance(value, tuple) and value else value
        if is_plain(value):
            self._record(name, value.detach().double())

    def _read(self, name: str, arguments: tuple) -> None:
        if arguments and is_plain(arguments[0]):
            self._calls[key := f"input of {name}"] += 1
            self._record_varying(f"{key}, call {self._calls[key]}", arguments[0])

    def _input(self, name: str, value: torch.Tensor) -> Activation:
        key = Activation(name, self._calls[name])
        self._calls[name] += 1
        self._record_varying(key, value)
        return key

    def _record_varying(self, key: Signal, value: torch.Tensor) -> None:
        """The difference between two modules leaves out masks, positions and other constants."""
        value = value.detach().double().clone()
        earlier, self._earlier[key] = self._earlier.get(key), value
        if earlier is not None and earlier.shape == value.shape:
            self._record(key, (value - earlier).nan_to_num(0, 0, 0) / math.sqrt(2))

    def _record(self, key: Signal, value: torch.Tensor) -> None:
        self.counts[key] = value.numel()
        self.squares[key].append(value.square().mean().item())


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor of real numbers, outside any transform of `torch.func`."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(value)
    return value.is_floating_point() and value.numel() > 0 and not is_transformed
