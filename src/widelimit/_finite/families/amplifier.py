"""Makes a narrow module compute what a far wider one of its family would.

If hidden weights keep a small deviation, such as 0.02, a sum of n grows as √n. Activations
and attention then saturate only at widths that nobody can build. But a unit's law depends on the
width mainly through the variance of that sum. So a module of width n, whose weights are √(N / n)
times as large, mimics the width N, up to terms in 1/n. See docs/methods/families.md.

Importing this file imports PyTorch.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from widelimit._finite.families.extrapolation import exact_power
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.global_state import borrowed, seed_generators
from widelimit._torch.running.model import CheckedModel
from widelimit._torch.running.readout import Source, covariance, read

_SATURATING = 30  # A gain at which activations are near their asymptotes.
_PILOT_DRAWS, _NOISY_PILOT_DRAWS = 6, 64
_ACTIVATIONS = {"relu", "gelu", "silu", "tanh", "sigmoid", "erf", "elu", "softplus"}
_WEIGHTED_SUMS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


@dataclasses.dataclass(frozen=True)
class Amplifier:
    """The powers of N / n by which each deviation is multiplied."""

    parameters: dict[str, float]  # By name.
    readouts: list[tuple[float, float]]  # For each source, those of its weights and its bias.
    gain: float  # The least of the gains that grow: a matrix's mean square times its fan-in.

    @classmethod
    def between(
        cls, narrow: CheckedModel, wide: CheckedModel, sources: list[list[Source]]
    ) -> Self | None:
        """None unless some hidden matrix has a gain that grows, and is still small."""
        widths, powers, gains = np.array([narrow.model.width, wide.model.width]), {}, []
        with narrow.example() as first, wide.example() as second:
            before, sums = _dense_parameters(first), _untied_sums(second)
            for name, weights in _dense_parameters(second).items():
                if name not in before:
                    continue
                both = before[name], weights
                axes = round(exact_power(widths, np.array([each.numel() for each in both])))
                squares = np.array([each.abs().square().mean().item() for each in both])
                if axes < 1 or not squares.all():
                    continue
                own = round(math.log(squares[1] / squares[0], widths[1] / widths[0]))
                # A hidden matrix widens along two axes, and a head only along that of its inputs.
                is_head = name in sums and weights.shape[1] > before[name].shape[1]
                powers[name] = (own + max(axes - 1, is_head)) / 2
                if axes > 1 and powers[name] > 0:
                    gains.append(squares[1] * weights[0].numel())
            if min(gains, default=math.inf) >= _SATURATING:
                return None
            features = read(sources[0], first, narrow.x), read(sources[1], second, wide.x)
        pairs = zip(zip(*sources, strict=True), zip(*features, strict=True), strict=True)
        return cls(powers, [_readout_powers(widths, *each) for each in pairs], min(gains))

    def module(self, build: Build, x: Inputs, ratio: float) -> Module:
        module = calls.materialised(build, x)
        for name, weights in _dense_parameters(module).items():
            if power := self.parameters.get(name):
                weights.mul_(ratio**power)
        return module

    def sources(self, sources: list[Source], ratio: float) -> list[Source]:
        """Only a readout's features are sampled, so it is amplified here and not in the module."""

        def amplified(source: Source, weights: float, bias: float) -> Source:
            if not (readout := source.readout):
                return source
            readout = readout._replace(
                weight_deviation=readout.weight_deviation * ratio**weights,
                bias_deviation=readout.bias_deviation * ratio**bias,
            )
            return source._replace(readout=readout)

        return [amplified(each, *pair) for each, pair in zip(sources, self.readouts, strict=True)]

    def profile(self, model: CheckedModel, sources: list[Source], ratio: float) -> "Profile":
        """Outputs without a readout are few and random, so they take more draws."""
        draws = _PILOT_DRAWS if all(each.readout for each in sources) else _NOISY_PILOT_DRAWS
        sizes, sources, variances = _Sizes(), self.sources(sources, ratio), []
        with borrowed(one_thread=True):
            for seed in range(draws):
                seed_generators(seed)
                module = self.module(model.build, model.x, ratio)
                with sizes.watching(module) if seed < _PILOT_DRAWS else contextlib.nullcontext():
                    variances.append(np.trace(covariance(sources, module, model.x)))
        hidden = {key: math.sqrt(np.mean(each)) for key, each in sizes.squares.items()}
        return Profile(hidden, sizes.counts, sizes.scores, math.sqrt(np.mean(variances)))


class Profile(NamedTuple):
    """How large the signals of some modules are, in root mean square."""

    hidden: dict[str | int, float]  # A submodule's output by name, an activation's input by number.
    counts: dict[str | int, int]  # Of their values.
    scores: set[int]  # The activations that are a softmax of attention.
    outputs: float

    def differences(self, wide: "Profile", ratio: float) -> set[str | int | None]:
        """The signals that are off by over half a factor of √`ratio`. None is the outputs."""
        pairs: dict[str | int | None, tuple[float, float]] = {None: (self.outputs, wide.outputs)}
        for key, size in wide.hidden.items():  # Others that do not widen have too few values.
            if key in wide.scores or wide.counts[key] > self.counts.get(key, 0):
                pairs[key] = self.hidden.get(key, math.inf), size
        allowed = ratio**0.25
        return {key for key, (a, b) in pairs.items() if not b / allowed <= a <= b * allowed}


class _Sizes(torch.overrides.TorchFunctionMode):
    """Collects the mean squares of what submodules give, and of what activations take."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[Any, int] = {}
        self.squares: dict[Any, list[float]] = collections.defaultdict(list)
        self.scores: set[int] = set()
        self._calls = itertools.count()

    @contextlib.contextmanager
    def watching(self, module: Module) -> Iterator[None]:
        self._calls = itertools.count()
        for name, part in module.module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_hook(lambda *call, name=name: self._record(name, call[-1]))
        with self:
            yield

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").rstrip("_"), kwargs or {}
        if args and name in _ACTIVATIONS:
            self._record(next(self._calls), args[0])
        elif args and name == "scaled_dot_product_attention":  # The queries, as if over √d.
            root = math.sqrt(args[0].shape[-1])
            self._record(next(self._calls), args[0] * root * (kwargs.get("scale") or 1 / root))
        result = function(*args, **kwargs)
        if name == "softmax" and result.ndim > 2:
            # Its logarithms are the scores but for a shift, and are not finite under a mask.
            logs = result.detach().log().nan_to_num(neginf=math.nan, nan=math.nan)
            self.scores.add(key := next(self._calls))
            self._record(key, (logs - logs.nanmean(-1, keepdim=True)).nan_to_num())
        return result

    def _record(self, key: Any, value: Any) -> None:
        value = value[0] if isinstance(value, tuple) and value else value
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel():
            self.counts[key] = value.numel()
            self.squares[key].append(value.detach().double().square().mean().item())


def _dense_parameters(module: Module) -> dict[str, torch.Tensor]:
    named = module.named_parameters()
    return {name: each.detach() for name, each in named if not each.is_sparse and each.numel()}


def _untied_sums(module: Module) -> set[str]:
    """The names of weights whose second axis is their fan-in. An embedding's is not."""
    sums = (name for name, each in module.named_modules() if isinstance(each, _WEIGHTED_SUMS))
    users = collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    untied = {name for name, each in module.named_parameters() if users[id(each)] == 1}
    return {f"{name}.weight" for name in sums} & untied


def _readout_powers(
    widths: np.ndarray, sources: tuple[Source, ...], features: tuple[torch.Tensor, ...]
) -> tuple[float, float]:
    if not all(readouts := [each.readout for each in sources]):
        return 0.0, 0.0
    terms = np.array([each.shape[-1] for each in features])
    gains = terms * [each.weight_deviation**2 for each in filter(None, readouts)]
    biases = np.array([each.bias_variance for each in sources])
    return exact_power(widths, gains) / 2, exact_power(widths, biases) / 2 if biases.all() else 0.0
