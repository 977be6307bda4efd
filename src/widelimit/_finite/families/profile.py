"""How large the signals of some modules are, which shows whether they grow with the width.

Importing this file imports PyTorch.
"""

import collections
import contextlib
import math
import re
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from widelimit._support.checks import Array
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.global_state import borrowed, seed_generators
from widelimit._torch.running.readout import Source, covariance

_DRAWS, _MOST_DRAWS = 6, 64
_LEAST_VALUES = 100  # Of each activation's input in one row, over all draws.
_DECIDED = 0.99  # A softmax whose largest weight has this mean is at its asymptote already.
_HOMOGENEOUS = {"relu", "leaky_relu", "prelu"}
# Softmax, attention and normalisation have rules of their own. A range would be as long as its
# vast end. The others do not read their input's values.
_UNTRIED = re.compile("softmax|attention|norm|range|empty|__get")
_ROUNDING = 1e-12
_STRAIGHT = 1e-3  # A function that is this near its asymptote has no bend left.
_VAST = 2.0**20  # A factor that takes a signal to the asymptote, and adds no rounding.
_MASKED = 1e30  # A mask's entries are cut here, so that they do not overflow.
_NOISE = 3  # Standard errors, within which two sizes of an activation's input do not differ.


class Activation(NamedTuple):
    name: str
    call: int  # Its place among those of that name in a forward pass.

    @property
    def has_asymptote(self) -> bool:
        """Whether `profile` can put one in its place."""
        return not _UNTRIED.search(self.name)


Signal = str | Activation  # A submodule's output or input, by its name, or an activation's input.


class Profile(NamedTuple):
    """Sizes are root mean squares. An input's counts only what varies between modules."""

    hidden: dict[Signal, float]
    counts: dict[Signal, int]  # Of their values.
    errors: dict[Signal | None, float]  # Of the logarithms of the activations' sizes.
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

        def differ(key: Signal | None, own: float, other: float) -> bool:
            error = math.hypot(self.errors.get(key, 0), wide.errors.get(key, 0))
            allowed = max(ratio**0.25, math.exp(_NOISE * error))
            return not other / allowed <= own <= other * allowed

        return {key for key, pair in pairs.items() if differ(key, *pair)}

    def moving(self, wide: "Profile", ratio: float) -> tuple[set[Activation], set[Activation]]:
        """The activations that bend, and whose inputs grow. Then those whose inputs shrink."""
        changed = self.differences(wide, ratio) - wide.decided
        keys = {k for k in changed if isinstance(k, Activation) and k.name not in _HOMOGENEOUS}
        growing = {key for key in keys if wide.hidden[key] > self.hidden[key]}
        return growing, {key for key in keys - growing if wide.hidden[key]}

    def distance(self, other: "Profile") -> float:
        """How far the mean covariance has moved, relatively."""
        own, moved = (each.covariances[:_DRAWS].mean(axis=0) for each in (self, other))
        return float(np.linalg.norm(own - moved) / (np.linalg.norm(own) or 1))

    def change(self, other: "Profile") -> float:
        """How far each module's covariance has moved, relatively, if its size is left aside."""
        own, moved = (each.covariances[:_DRAWS] / (each.outputs**2 or 1) for each in (self, other))
        return float(np.linalg.norm(own - moved) / (np.linalg.norm(own) or 1))


def profile(
    build: Build, x: Inputs, sources: list[Source], with_outputs: bool, straight: Set[Activation]
) -> Profile:
    """Signals with few values take more draws, and so do outputs without a readout.

    The `straight` activations are replaced by their asymptotes.
    """
    sizes, covariances = _Sizes(straight), []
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
    errors: dict[Signal | None, float] = {  # Neighbours share a module, so half of them count.
        key: float(np.std(np.divide(each, hidden[key] ** 2))) / 2 / math.sqrt(len(each) / 2)
        for key, each in sizes.squares.items()
        if isinstance(key, Activation) and 0 < hidden[key] < math.inf
    }
    return Profile(hidden, sizes.counts, errors, np.array(covariances), decided)


class _Sizes(torch.overrides.TorchFunctionMode):
    """Collects the mean squares of what submodules give, and of what they and activations take."""

    def __init__(self, straight: Set[Activation]) -> None:
        super().__init__()
        self._straight = straight
        self.counts: dict[Signal, int] = {}
        self.squares: dict[Signal, list[float]] = collections.defaultdict(list)
        self.peaks: dict[Signal, list[float]] = collections.defaultdict(list)  # Of each softmax.
        self._earlier: dict[Signal, torch.Tensor] = {}  # In the module before.
        self._calls = collections.Counter[str]()
        self._bent: dict[int, Any] = {}  # Activations' outputs, which only follow their inputs.

    @contextlib.contextmanager
    def watching(self, module: Module) -> Iterator[None]:
        self._calls.clear()
        self._bent.clear()
        for name, part in module.module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_hook(lambda *call, name=name: self._output(name, call[-1]))
                part.register_forward_pre_hook(lambda *call, name=name: self._read(name, call[1]))
        with self, _Scripted():
            yield

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").rstrip("_"), kwargs or {}
        if name in _HOMOGENEOUS and args and is_plain(args[0]):
            self._input(name, args[0])
        elif name == "scaled_dot_product_attention" and args and is_plain(args[0]):
            # The queries, as if over √d.
            root = math.sqrt(args[0].shape[-1])
            self._input(name, args[0] * root * (kwargs.get("scale") or 1 / root))
        signal = None if _UNTRIED.search(name) else _only_signal([*args, *kwargs.values()])
        bend, asymptote = (0.0, None) if signal is None else _bend(function, args, kwargs, signal)
        key = None
        if bend > _STRAIGHT and id(signal) not in self._bent:
            key = self._input(name, signal)
        elif bend > _ROUNDING:  # It keeps its place, since it may bend at another width.
            self._calls[name] += 1
        result = function(*args, **kwargs)
        if key in self._straight:
            result.detach().copy_(asymptote)
        self._bent.pop(id(result), None)  # It may have been changed in place.
        if bend > _STRAIGHT:
            self._bent[id(result)] = result
        if name in ("softmax", "log_softmax") and is_plain(result):
            # Its logarithms are the scores but for a shift, and are not finite under a mask.
            weights = (result.exp() if name == "log_softmax" else result).detach()
            logs = weights.log().nan_to_num(neginf=math.nan, nan=math.nan)
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            key = self._input(name, logs - logs.nanmean(axis, keepdim=True))
            self.peaks[key].append(weights.amax(-1 if axis is None else axis).nanmean().item())
        return result

    def _output(self, name: str, value: Any) -> None:
        value = value[0] if isinstance(value, tuple) and value else value
        with torch._C.DisableTorchFunction():  # These steps are not the module's.
            if is_plain(value):
                self._record(name, value.detach().double())

    def _read(self, name: str, arguments: tuple) -> None:
        with torch._C.DisableTorchFunction():
            if arguments and is_plain(arguments[0]):
                self._calls[key := f"input of {name}"] += 1
                self._record_varying(f"{key}, call {self._calls[key]}", arguments[0])

    def _input(self, name: str, value: torch.Tensor) -> Activation:
        key = Activation(name, self._calls[name])
        self._calls[name] += 1
        self._record_varying(key, value)
        return key

    def _record_varying(self, key: Signal, value: torch.Tensor) -> None:
        """The difference between two modules leaves out masks, positions and other constants.

        An activation's input that is never negative counts whole, since a mean square varies less
        as it widens.
        """
        value = value.detach().double().clone()
        earlier, self._earlier[key] = self._earlier.get(key), value
        if earlier is not None and earlier.shape == value.shape:
            is_whole = isinstance(key, Activation) and value.min() >= 0
            part = value * (value != earlier) if is_whole else (value - earlier) / math.sqrt(2)
            self._record(key, part.nan_to_num(0, 0, 0))

    def _record(self, key: Signal, value: torch.Tensor) -> None:
        self.counts[key] = value.numel()
        self.squares[key].append(value.square().mean().item())


class _Scripted(TorchDispatchMode):
    """Passes TorchScript's steps through Python, where `_Sizes` sees them."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **kwargs or {})


def _only_signal(arguments: list) -> Any:
    """The tensor among them, if any others just repeat a number. Otherwise None."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    if not all(map(is_plain, tensors)):
        return None
    if len(tensors) > 1:  # One number with several axes is a statistic of one row.
        varied = (t for t in tensors if t.min() != t.max() or t.numel() == 1 < t.ndim)
        tensors = list(varied) or tensors[:1]
    is_signal = len(tensors) == 1 and not isinstance(tensors[0], torch.nn.Parameter)
    return tensors[0] if is_signal else None


def _bend(function: Any, args: tuple, kwargs: dict, signal: torch.Tensor) -> tuple[float, Any]:
    """A function's mean relative gap from its asymptote on this signal, and its leading part.

    It is 0 if a factor on the signal only scales the result. Every activation that bends has a step
    where that fails, such as `tanh(z)`, `1 + z.abs()` or `z > 1`. All runs draw the same random
    numbers, so dropout does not bend.
    """

    def at(factor: float) -> torch.Tensor:
        def copy(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value.clone_state() if isinstance(value, torch.Generator) else value
            copied = value.detach().to("cpu", torch.float64, copy=True)
            return copied.clamp_(-_MASKED, _MASKED).mul_(factor) if value is signal else copied

        with torch.random.fork_rng(devices=[]):
            return function(*map(copy, args), **{key: copy(each) for key, each in kwargs.items()})

    # It may give no tensor, or not take such values.
    with contextlib.suppress(Exception), torch._C._DisableTorchDispatch():
        if (near := at(1)).dtype in (torch.float64, torch.bool) and near._base is None:
            far, further = at(_VAST).double(), at(_VAST**2).double()
            asymptote = torch.where(far == further, far, far / further * far)
            gaps = (near.double() - asymptote).abs() / (near.double().abs() + asymptote.abs())
            bend = torch.where(near == asymptote, 0, gaps).nan_to_num(1).mean().item()
            growth = (further / far).abs().nan_to_num(0)  # ELU's floor vanishes beside its slope.
            return bend, asymptote * (growth > growth.max() / 2)
    return 0.0, None


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor of real numbers, outside any transform of `torch.func`."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(value)
    return value.is_floating_point() and value.numel() > 0 and not is_transformed
