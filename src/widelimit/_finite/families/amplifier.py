"""Makes a narrow module compute what a far wider one of its family would.

If hidden weights keep a small deviation, such as 0.02, a sum of n grows as √n. Activations
and attention then saturate only at widths that nobody can build. But a unit's law depends on the
width mainly through the variance of that sum. So a module of width n, whose weights are √(N / n)
times as large, mimics the width N, up to terms in 1/n. See docs/methods/families.md.

Importing this file imports PyTorch.
"""

import dataclasses
import math
from typing import Self

import numpy as np

from widelimit._finite.families.extrapolation import exact_power
from widelimit._finite.families.growth import Example, Growth, dense_parameters, growth_of
from widelimit._support.checks import Array
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.global_state import borrowed
from widelimit._torch.running.model import CheckedModel
from widelimit._torch.running.readout import Source

_EPS_NAMES = "eps", "variance_epsilon"  # In normalisation layers.
_LEAST_EPS = 1e-9  # Of a layer's own. Less would let it magnify the rounding of float32.


@dataclasses.dataclass(frozen=True)
class Amplifier:
    parameters: dict[str, Growth]  # By name.
    readouts: list[tuple[Growth, Growth]]  # For each source, those of its weights and its bias.
    # The least gain that grows: a mean square times its fan-in, or the width over a distant knee.
    gain: float
    scaled: set[str]  # The first layers whose weights also stand for a factor on their outputs.
    shrinks: bool  # Whether some matrix shrinks as the width grows.
    widest: int  # Of the real modules.

    @classmethod
    def between(cls, narrow: CheckedModel, wide: CheckedModel, sources: list[list[Source]]) -> Self:
        with borrowed(one_thread=True):
            first, second = map(Example.of, (narrow, wide), sources)
        growths, gains, first_layers = _compared(first, second, sources[1])
        widths, scaled = np.array([first.width, second.width]), set()
        pairs = zip(zip(*sources, strict=True), first.terms, second.terms, strict=True)
        readouts = [_of_readout(widths, both, terms, growths) for both, *terms in pairs]
        for name, growth in growths.items():
            layer = name.rpartition(".")[0]
            factors = np.array([each.factors.get(layer) or 1 for each in (first, second)])
            if layer in first_layers and (power := exact_power(widths, factors)):
                growths[name] = growth._replace(power=growth.power + power)
                scaled.add(layer.removeprefix("module."))
        gains += [second.width / each.knee for each in growths.values() if each.knee > first.width]
        matrices = (name for name in growths if second.parameters[name].ndim > 1)
        shrinks = any(growths[name].power < 0 for name in matrices)
        return cls(growths, readouts, min(gains, default=math.inf), scaled, shrinks, second.width)

    def module(self, build: Build, x: Inputs, built: int, mimicked: int) -> Module:
        """A signal that shrinks would meet a normalisation's eps, so that shrinks faster still."""
        module = calls.materialised(build, x)
        for name, weights in dense_parameters(module).items():
            if (factor := self.parameters.get(name, Growth()).factor(built, mimicked)) != 1:
                weights.mul_(factor)
        for part in module.modules() if self.shrinks and mimicked > self.widest else ():
            for name in _EPS_NAMES:
                if isinstance(vars(part).get(name), float):
                    vars(part)[name] *= max((self.widest / mimicked) ** 2, _LEAST_EPS)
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


def _compared(
    first: Example, second: Example, sources: list[Source]
) -> tuple[dict[str, Growth], list[float], set[str]]:
    """Each parameter's growth, the gains that grow, and the layers that widen a fixed size."""
    widths, before = np.array([first.width, second.width]), first.parameters
    readouts = {each.readout.call[0] for each in sources if each.readout}
    growths, gains, first_layers = {}, [], set()
    for name, weights in second.parameters.items():
        if name not in before or not (before[name].any() and weights.any()):
            continue
        axes = round(exact_power(widths, np.array([before[name].numel(), weights.numel()])))
        if axes < 1:
            continue
        own = growth_of(name, first, second, may_have_knee=axes == 1)
        # A hidden matrix widens along two axes, and a head only along that of its inputs.
        is_head = second.fan_ins.get(name, 0) > first.fan_ins.get(name, math.inf)
        growths[name] = own._replace(power=own.power + max(axes - 1, is_head) / 2)
        if growths[name].power > 0 and (axes > 1 or (is_head and name not in readouts)):
            fan_in = weights[0].numel() if axes > 1 else second.fan_ins[name]
            gains.append(second.mean_square(name)[0] * fan_in)
        if axes == 1 and weights.ndim > 1 and not is_head:
            first_layers.add(name.rpartition(".")[0])
    return growths, gains, first_layers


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
