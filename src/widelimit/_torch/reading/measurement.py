"""From steps to layers, with the variances, laws and trainability of their parameters."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from widelimit._networks import MLP, layers
from widelimit._networks.activations.derived import with_slope_at_zero
from widelimit._networks.affine import Trainable
from widelimit._networks.base import InputSize, with_input_size
from widelimit._networks.variances import relative_error
from widelimit._torch.reading import parameters, schemes
from widelimit._torch.reading.ownership import Ledger
from widelimit._torch.reading.replica import refusal
from widelimit._torch.reading.schemes import Drawn, KnownLaws
from widelimit._torch.reading.steps import TracedStep

_SPREAD_POSITIONS = layers.Flatten | layers.Positions  # They make channels of the positions.


class MeasuredLayers:
    """The `layers` for some steps, and `notes` on what was measured and assumed."""

    def __init__(self, steps: list[TracedStep], parameterization: str, known: KnownLaws) -> None:
        _check_parameters(steps)
        affine = [step for step in steps if step.is_affine]
        drawn = dict(zip(affine, schemes.initialisation(steps, known), strict=True))
        # For each affine step, the relative standard errors of its weight and bias variances.
        self.errors = {
            step: (relative_error(weights.variance), relative_error(biases.variance))
            for step, (weights, biases) in drawn.items()
        }
        # The commonest laws, which parameters that are all 0 are given too.
        of_weights, of_biases = (
            [each.law for each in kind if each.variance]
            for kind in zip(*drawn.values(), strict=True)
        )
        self._weights = statistics.mode(of_weights or ["gaussian"])
        self._biases = statistics.mode(of_biases or [self._weights])
        self._mixed = len(set(of_weights)) > 1 or len(set(of_biases)) > 1
        self.notes: list[str] = []
        # Each layer is a separate object, so its id names its step.
        self.layers: dict[TracedStep, Any] = {}
        kinks_matter = _reaches_a_kink(steps)
        for step in steps:
            settings: dict[str, Any] = {}
            if kinks_matter and (slope := step.slope_at_zero) is not None:
                settings["activation"] = with_slope_at_zero(step.layer.activation, slope)
            if step.is_affine:
                settings = self._variances_and_laws(step, *drawn[step])
                settings["parameterization"] = parameterization
            if parameterization == "standard" and step.parameters:
                settings["trainable"] = _trainable(step)
            self.layers[step] = dataclasses.replace(step.layer, **settings)
            if step.note and step.note not in self.notes:
                self.notes.append(step.note)

    def _variances_and_laws(
        self, step: TracedStep, weights: Drawn, biases: Drawn
    ) -> dict[str, Any]:
        self.notes.append(f"{step.where} has weight_variance {weights} and bias_variance {biases}.")
        law = weights.law if weights.variance else self._weights
        return {
            "weight_variance": weights.variance,
            "bias_variance": biases.variance,
            "weights": law,
            "biases": biases.law if biases.variance and biases.law != law else None,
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
        if self._mixed:  # An MLP has one law for its weights, and one for its biases.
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

    def law_notes(self) -> list[str]:
        weights, biases = self._weights, self._biases
        of_biases = "" if biases == weights else f", and biases {biases}"
        notes = [f"Weights are {weights}{of_biases}."]
        for step, layer in self.layers.items():
            if step.is_affine:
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
