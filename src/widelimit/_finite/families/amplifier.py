"""Makes a narrow module compute what a far wider one of its family would.

If hidden weights keep a small deviation, such as 0.02, a sum of n grows as √n. Activations
and attention then saturate only at widths that nobody can build. But a unit's law depends on the
width mainly through the variance of that sum. So a module of width n, whose weights are √(N / n)
times as large, mimics the width N, up to terms in 1/n. See docs/methods/families.md.

Importing this file imports PyTorch.
"""

import collections
import dataclasses
import math
from typing import Self

import numpy as np
import torch
from torch import nn

from widelimit._finite.families.extrapolation import exact_power
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.model import CheckedModel
from widelimit._torch.running.readout import Source, read

_WEIGHTED_SUMS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


@dataclasses.dataclass(frozen=True)
class Amplifier:
    """The powers of N / n by which each deviation is multiplied."""

    parameters: dict[str, float]  # By name.
    readouts: list[tuple[float, float]]  # For each source, those of its weights and its bias.
    # The least gain that grows, of the hidden matrices: a mean square times its fan-in.
    gain: float

    @classmethod
    def between(cls, narrow: CheckedModel, wide: CheckedModel, sources: list[list[Source]]) -> Self:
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
            features = read(sources[0], first, narrow.x), read(sources[1], second, wide.x)
        pairs = zip(zip(*sources, strict=True), zip(*features, strict=True), strict=True)
        readouts = [_readout_powers(widths, *each) for each in pairs]
        return cls(powers, readouts, min(gains, default=math.inf))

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
