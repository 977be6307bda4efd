"""From steps to layers, with the variances, laws and trainability of their parameters."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from widelimit._networks import MLP, layers
from widelimit._networks.activations.derived import with_slope_at_zero
from widelimit._networks.affine import Trainable
from widelimit._networks.base import InputSize, with_input_size
from widelimit._support.checks import Array
from widelimit._torch.reading import parameters
from widelimit._torch.reading.ownership import Ledger
from widelimit._torch.reading.replica import refusal
from widelimit._torch.reading.steps import TracedStep

_FEW_BIASES = 16  # Fewer say less about their variance than PyTorch's default does.
_NOISY = 1000  # With fewer weights, a measured variance is several per cent off.
_ROUNDING = 0.005  # Of a bound in bfloat16, relative.
_UNLIKELY = 1e-4  # Uniform values that stay this improbably far below a bound have a lower one.
_SPREAD_POSITIONS = layers.Flatten | layers.Positions  # They make channels of the positions.

# The law and the deviation of parameters that need no measuring, by their `Parameters.storage`.
KnownLaws: TypeAlias = Mapping[Any, tuple[str, float]]


class MeasuredLayers:
    """The `layers` for some steps, and `notes` on what was measured and assumed."""

    def __init__(self, steps: list[TracedStep], parameterization: str, known: KnownLaws) -> None:
        _check_parameters(steps)
        self._known = known
        # For each affine step, the relative standard errors of its weight and bias variances.
        self.errors: dict[TracedStep, tuple[float, float]] = {}
        affine = [step for step in steps if step.is_affine]
        # The likeliest laws for all layers together, and whether some layer plainly has another.
        self._weights, mixed_weights = parameters.likeliest_law(
            step.weights.values for step in affine if step.weights
        )
        self._biases, mixed_biases = parameters.likeliest_law(
            (step.biases.values for step in affine if step.biases), expected=self._weights
        )
        self._mixed = mixed_weights or mixed_biases
        self.notes: list[str] = []
        # Each layer is a separate object, so its id names its step.
        self.layers: dict[TracedStep, Any] = {}
        kinks_matter = _reaches_a_kink(steps)
        for step in steps:
            settings: dict[str, Any] = {}
            if kinks_matter and (slope := step.slope_at_zero) is not None:
                settings["activation"] = with_slope_at_zero(step.layer.activation, slope)
            if step.is_affine:
                settings = self._variances_and_laws(step) | {"parameterization": parameterization}
            if parameterization == "standard" and step.parameters:
                settings["trainable"] = _trainable(step)
            self.layers[step] = dataclasses.replace(step.layer, **settings)
            if step.note and step.note not in self.notes:
                self.notes.append(step.note)

    def _variances_and_laws(self, step: TracedStep) -> dict[str, Any]:
        assert step.weights
        weights, biases = step.weights.values, step.biases.values if step.biases else np.zeros(1)
        fan_in = weights[0].size
        exact = [self._known.get(each.storage) for each in step.parameters.values()]
        self.errors[step] = (0, 0) if all(exact) else (weights.size**-0.5, biases.size**-0.5)
        if all(exact):
            (law, deviation), (bias_law, bias_deviation) = [*exact, ("gaussian", 0.0)][:2]
            return {
                "weight_variance": fan_in * deviation**2,
                "bias_variance": bias_deviation**2,
                "weights": law,
                "biases": None if bias_law == law or not bias_deviation else bias_law,
            }
        weight_variance = fan_in * float(np.square(weights).mean())
        bias_variance = float(np.square(biases).mean())
        note = f"from {weights.size:,} weights" + (" only" if weights.size < _NOISY else "")
        if biases.any() and biases.size < _FEW_BIASES:
            # PyTorch takes a transposed convolution's fan-in from its output channels.
            transposed = isinstance(step.layer, layers.ConvTranspose)
            default_fan_in = weights[..., 0].size if transposed else fan_in
            if _is_default(weights, biases, default_fan_in):
                bias_variance = 1 / (3 * default_fan_in)
                note += "; too few biases to measure, so PyTorch's default of 1 / (3 fan_in)"
            else:
                note += f", and biases that number only {biases.size}"
        self.notes.append(
            f"{step.where} has weight_variance {weight_variance:.4g} and bias_variance "
            f"{bias_variance:.4g} ({note})."
        )
        # A small layer says little about its law, so it keeps the common one if it can.
        law = parameters.likeliest_law([weights], expected=self._weights)[0]
        usual = self._biases if law == self._weights else law
        bias_law = parameters.likeliest_law([biases], expected=usual)[0] if biases.any() else law
        return {
            "weight_variance": weight_variance,
            "bias_variance": bias_variance,
            "weights": law,
            "biases": None if bias_law == law else bias_law,
        }

    def wired(self) -> layers.Wired:
        """Messages name the layers by their places in the module."""
        numbers = {step: number for number, step in enumerate(self.layers, 1)}
        inputs = [[numbers.get(each, 0) for each in step.inputs] for step in self.layers]
        names = [step.where for step in self.layers]
        return layers.Wired(*self.layers.values(), inputs=inputs, names=names)

    def as_mlp(self, chain: Sequence[layers.Layer], features: int) -> MLP | None:
        dense = [layer for layer in chain[::2] if isinstance(layer, layers.Dense)]
        activations = {getattr(layer, "activation", None) for layer in chain[1::2]}
        if len(chain) != 2 * len(dense) - 1 or len(activations) > 1 or None in activations:
            return None
        trainable = [layer.trainable for layer in dense]
        return MLP(
            [layer.width for layer in dense[:-1]],
            outputs=dense[-1].width,
            activation=next(iter(activations), None) or "identity",
            weight_variance=[layer.weight_variance for layer in dense],
            bias_variance=[layer.bias_variance for layer in dense],
            weights=self._weights,
            biases=None if self._biases == self._weights else self._biases,
            parameterization=dense[0].parameterization,
            trainable=trainable[0] if len(set(trainable)) == 1 else trainable,
            input_features=features,
        )

    def law_notes(self, is_mlp: bool) -> list[str]:
        weights, biases = self._weights, self._biases
        of_biases = "" if biases == weights else f", and biases {biases}"
        notes = [f"Weights are {weights}{of_biases}."]
        if is_mlp and self._mixed:
            notes.append("The layers differ in law. All are given the first layer's.")
        for step, layer in self.layers.items():
            if step.is_affine and not is_mlp:
                own_biases = layer._laws.biases if layer.bias_variance else biases
                if (layer.weights, own_biases) != (weights, biases):
                    of_biases = f" and {own_biases} biases" if layer.bias_variance else ""
                    notes.append(f"But {step.where} has {layer.weights} weights{of_biases}.")
        return notes

    def fix_sizes(self) -> InputSize | None:
        """Gives a size to each layer that lays out positions for weights. Returns that of x."""
        channels_read: set[TracedStep] = set()  # Their number of channels is some layer's fan-in.
        for step in reversed(self.layers):
            passes_on = step in channels_read and not isinstance(step.layer, _SPREAD_POSITIONS)
            if step.is_affine or passes_on:
                channels_read.update(step.inputs)
        start = next(iter(self.layers)).inputs[0]
        raw = {start}
        for step, layer in self.layers.items():
            source = step.inputs[0]
            if not step.is_affine and raw.issuperset(step.inputs):
                raw.add(step)
            if isinstance(layer, layers.Flatten) and step in channels_read & raw:
                with_input_size(layer, InputSize("values", math.prod(source.shape)))
            elif isinstance(layer, _SPREAD_POSITIONS) and step in channels_read:
                # A hidden layer's channels change with the width.
                with_input_size(layer, InputSize("positions", math.prod(source.positions)))
        return InputSize("features", start.shape[-1]) if start in channels_read else None


def frozen_notes(steps: list[TracedStep], parameterization: str) -> list[str]:
    named = [(name, each, step.where) for step in steps for name, each in step.parameters.items()]
    frozen = [f"the {name} of {where}" for name, each, where in named if not each.trainable]
    if not frozen:
        return []
    if parameterization == "ntk":
        return ['Some parameters require no gradient, which parameterization="ntk" ignores.']
    if len(frozen) == len(named):
        return [
            "No parameter requires a gradient, so the NTK is 0. To train them all, call "
            "module.requires_grad_() first."
        ]
    return [f"These are frozen, and add nothing to the NTK: {', '.join(dict.fromkeys(frozen))}."]


def _reaches_a_kink(steps: list[TracedStep]) -> bool:
    """Whether some input can put a unit exactly on a kink at 0. A random bias rules that out."""
    shifted: set[TracedStep] = set()
    for step in steps:
        if step.is_affine:
            is_shifted = bool(step.biases and step.biases.values.any())
        else:
            keeps_shift = isinstance(step.layer, layers.Scale | layers.LayerNorm | layers.Add)
            is_shifted = keeps_shift and any(each in shifted for each in step.inputs)
        if is_shifted:
            shifted.add(step)
    return any(step.slope_at_zero is not None and step.inputs[0] not in shifted for step in steps)


def _check_parameters(steps: list[TracedStep]) -> None:
    ledger, seen = Ledger(), set()
    for step in steps:
        for name, drawn in step.parameters.items():
            # The branches of a concatenation share out the gains of one normalisation.
            if not step.is_affine and id(drawn) in seen:
                continue
            seen.add(id(drawn))
            fault = parameters.fault(drawn.values) if step.is_affine else None
            if not fault and (user := ledger.claim(drawn, step.where)):
                fault = f"equal those of {user}, in whole or in part"
            if fault:
                raise refusal(
                    step.where,
                    f"its {name} {fault}. The limit describes independent, centred parameters, "
                    "each used once: pass a module that was freshly initialised in that way.",
                )


def _trainable(step: TracedStep) -> Trainable:
    weights, biases = (bool(each and each.trainable) for each in (step.weights, step.biases))
    if weights == biases:
        return weights
    return "weights" if weights else "biases"


def _is_default(weights: Array, biases: Array, fan_in: int) -> bool:
    """Whether both could be uniform within ±1/√fan_in, the weights filling that range."""
    reach, bias_reach = (math.sqrt(fan_in) * float(abs(each).max()) for each in (weights, biases))
    chance = min(min(reach + _ROUNDING, 1) ** weights.size, min(bias_reach, 1) ** biases.size)
    return max(reach, bias_reach) < 1 + _ROUNDING and chance > _UNLIKELY
