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
import functools
import itertools
import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn

from widelimit._finite.families.extrapolation import exact_power
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Build, Inputs, Module, Tensor
from widelimit._torch.running.global_state import borrowed, seed_generators
from widelimit._torch.running.initialisation import DrawnLaw, drawn_laws
from widelimit._torch.running.model import CheckedModel
from widelimit._torch.running.readout import Source, product_terms, read

# The axis of the inputs, in the weights of each kind of layer.
_INPUT_AXES = {
    (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d): 1,
    (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention): 1,
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): 0,
}
_ROUNDING = 1e-5  # Of what is read from parameters in float32, relatively.
_UNDONE = 1e-3  # A relative change of the outputs that a normalisation's eps can explain.


class Growth(NamedTuple):
    """How a parameter's deviation must grow with the mimicked width: in the end, as its `power`.

    Where one side of a matrix has a fixed size, Xavier's variance goes as 1 / (width + knee), and
    an orthogonal one's as 1 / max(width, knee). Below the knee, both look constant.
    """

    power: float = 0.0
    knee: float = 0.0
    is_orthogonal: bool = False
    last: float = math.inf  # The width beyond which the deviation is left as it is.

    def shortfall(self, width: float) -> float:
        """The factor by which the variance is below its asymptote."""
        return max(1, self.knee / width) if self.is_orthogonal else 1 + self.knee / width

    def factor(self, built: int, mimicked: float) -> float:
        mimicked = min(mimicked, self.last)
        softened = math.sqrt(self.shortfall(built) / self.shortfall(mimicked))
        return (mimicked / built) ** self.power * softened


class _Example(NamedTuple):
    """One module of a family, and what can be read from it."""

    width: int
    module: Module
    laws: dict[str, DrawnLaw]
    fan_ins: dict[str, int]
    terms: list[int]  # Of each source.

    @classmethod
    def of(cls, model: CheckedModel, sources: list[Source]) -> Self:
        build = functools.partial(calls.materialised, model.build_with_rules, model.x)
        (module, _), laws = drawn_laws(build)
        terms = [each.shape[-1] for each in read(sources, module, model.x)]
        return cls(model.model.width, module, laws, _fan_ins(module, model.x, sources), terms)

    def mean_square(self, name: str) -> tuple[float, float]:
        """That of a parameter, and how far off its logarithm may be."""
        if name in self.laws and self.laws[name].deviation:
            return self.laws[name].deviation ** 2, _ROUNDING
        values = self.module.get_parameter(name).detach()
        return values.abs().square().mean().item(), 5 / math.sqrt(values.numel())


@dataclasses.dataclass(frozen=True)
class Amplifier:
    parameters: dict[str, Growth]  # By name.
    readouts: list[tuple[Growth, Growth]]  # For each source, those of its weights and its bias.
    # The least gain that grows: a mean square times its fan-in, or the width over a distant knee.
    gain: float

    @classmethod
    def between(cls, narrow: CheckedModel, wide: CheckedModel, sources: list[list[Source]]) -> Self:
        growths, gains = {}, []
        readout_names = {each.readout.call[0] for each in sources[1] if each.readout}
        with borrowed(one_thread=True):
            first, second = map(_Example.of, (narrow, wide), sources)
            widths, before = np.array([first.width, second.width]), _dense_parameters(first.module)
            for name, weights in _dense_parameters(second.module).items():
                if name not in before:
                    continue
                axes = round(exact_power(widths, np.array([before[name].numel(), weights.numel()])))
                if axes < 1 or not (before[name].any() and weights.any()):
                    continue
                growth = _of_deviation(name, first, second, may_have_knee=axes == 1)
                # A hidden matrix widens along two axes, and a head only along that of its inputs.
                is_head = second.fan_ins.get(name, 0) > first.fan_ins.get(name, math.inf)
                growth = growth._replace(power=growth.power + max(axes - 1, is_head) / 2)
                growths[name] = growth
                if growth.power > 0 and (axes > 1 or (is_head and name not in readout_names)):
                    fan_in = weights[0].numel() if axes > 1 else second.fan_ins[name]
                    gains.append(second.mean_square(name)[0] * fan_in)
            shrinking = {name: before[name] for name, each in growths.items() if each.power < 0}
            for name in _undone(first.module, narrow.x, shrinking):
                growths[name] = growths[name]._replace(last=second.width)
        knees = (each.knee for each in growths.values() if each.last == math.inf)
        gains += [second.width / knee for knee in knees if knee > first.width]
        pairs = zip(zip(*sources, strict=True), first.terms, second.terms, strict=True)
        readouts = [_of_readout(widths, both, terms, growths) for both, *terms in pairs]
        return cls(growths, readouts, min(gains, default=math.inf))

    def module(self, build: Build, x: Inputs, built: int, mimicked: int) -> Module:
        module = calls.materialised(build, x)
        for name, weights in _dense_parameters(module).items():
            if (factor := self.parameters.get(name, Growth()).factor(built, mimicked)) != 1:
                weights.mul_(factor)
        return module

    def sources(self, sources: list[Source], built: int, mimicked: int) -> list[Source]:
        """Only a readout's features are sampled, so it is amplified here and not in the module."""

        def amplified(source: Source, weights: Growth, bias: Growth) -> Source:
            if not (readout := source.readout):
                return source
            readout = readout._replace(
                weight_deviation=readout.weight_deviation * weights.factor(built, mimicked),
                bias_deviation=readout.bias_deviation * bias.factor(built, mimicked),
            )
            return source._replace(readout=readout)

        return [amplified(each, *pair) for each, pair in zip(sources, self.readouts, strict=True)]


def _dense_parameters(module: Module) -> dict[str, Tensor]:
    named = module.named_parameters()
    return {name: each.detach() for name, each in named if not each.is_sparse and each.numel()}


def _fan_ins(module: Module, x: Inputs, sources: list[Source]) -> dict[str, int]:
    """Of the weights that serve in sums alone. One that is also an embedding must keep its size."""
    found = product_terms(module, x)
    tied = {each.readout.call[0] for each in sources if each.readout and each.readout.is_tied}
    for path, part in module.named_modules():
        own = dict(part.named_parameters(path, recurse=False))
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            tied.update(own)
        for axis in (axis for kinds, axis in _INPUT_AXES.items() if isinstance(part, kinds)):
            found |= {name: p.numel() // p.shape[1 - axis] for name, p in own.items() if p.ndim > 1}
    users = collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    untied = {name for name, each in module.named_parameters() if users[id(each)] == 1} - tied
    return {name: count for name, count in found.items() if name in untied}


def _of_deviation(name: str, first: _Example, second: _Example, may_have_knee: bool) -> Growth:
    """How the parameter's own deviation changes with the width."""
    (square, doubt), (wider, _) = first.mean_square(name), second.mean_square(name)
    change, step = math.log(wider / square), math.log(second.width / first.width)
    narrow, wide = (each.module.get_parameter(name).detach() for each in (first, second))
    if may_have_knee and wide.ndim > 1:
        is_orthogonal = _is_orthogonal(narrow) and _is_orthogonal(wide)
        sides = wide.flatten(1).shape if is_orthogonal else wide.shape[:2]
        widening, fixed = sides if len(wide) > len(narrow) else sides[::-1]
        growth = Growth(-0.5, second.width * fixed / widening, is_orthogonal)
        fits = abs(change - 2 * math.log(growth.factor(first.width, second.width))) < doubt
        if fits and (is_orthogonal or abs(change - round(change / step) * step) > doubt):
            return growth
    return Growth(round(change / step) / 2)


def _is_orthogonal(weights: Tensor) -> bool:
    """Whether it is a multiple of an orthogonal matrix, as far as a few rows or columns show."""
    matrix = weights.flatten(1)
    few = (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[:4]
    gram = few @ few.mH
    apart = (gram - gram[0, 0] * torch.eye(len(few), device=few.device)).abs().max()
    return len(few) > 1 and bool(apart < _ROUNDING * gram[0, 0].abs())


def _undone(module: Module, x: Inputs, parameters: dict[str, Tensor]) -> list[str]:
    """Those whose size a normalisation undoes: that of all together, or of one layer's.

    If they shrank without end, they would meet its eps.
    """

    def outputs(names: list[str], factor: int) -> Array:
        seed_generators(0)
        with contextlib.ExitStack() as restore:
            for name in names:
                restore.callback(parameters[name].mul_(factor).div_, factor)
            return calls.outputs_of(module, x).copy()

    def are_undone(names: list[str]) -> bool:
        with contextlib.suppress(InputError):  # It overflows.
            large, larger = outputs(names, 16), outputs(names, 64)  # Both leave the eps far behind.
            return bool(np.linalg.norm(larger - large) < _UNDONE * np.linalg.norm(large))
        return False

    if not parameters or are_undone([*parameters]):
        return [*parameters]
    layers = itertools.groupby(parameters, lambda name: name.rpartition(".")[0])
    return [name for names in ([*own] for _, own in layers) if are_undone(names) for name in names]


def _of_readout(
    widths: Array, sources: tuple[Source, ...], terms: list[int], growths: dict[str, Growth]
) -> tuple[Growth, Growth]:
    """Its deviations include any factor of the forward pass, so their powers are found anew."""
    readouts = [each.readout for each in sources if each.readout]
    if len(readouts) < len(sources):
        return Growth(), Growth()
    own = growths.get(readouts[0].call[0], Growth())
    gains = np.multiply(terms, [each.weight_deviation**2 for each in readouts])
    biases = np.array([each.bias_variance for each in sources])
    power = exact_power(widths, gains * [own.shortfall(each) for each in widths]) / 2
    return own._replace(power=power), Growth(exact_power(widths, biases) / 2 if biases.all() else 0)
