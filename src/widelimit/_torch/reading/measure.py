"""Gives the steps their variances, laws and trainability, from their parameters."""

import dataclasses
import math
from typing import Any

import numpy as np

from widelimit._networks import layers
from widelimit._networks.activations.unlisted import with_slope_at_zero
from widelimit._networks.affine import Trainable
from widelimit._support.checks import Array
from widelimit._torch.reading import parameters
from widelimit._torch.reading.ownership import Ledger
from widelimit._torch.reading.refusals import refusal
from widelimit._torch.reading.steps import Step

_FEW_BIASES = 16
_NOISY = 1000  # With fewer weights, a measured variance is several per cent off.


@dataclasses.dataclass
class Measured:
    layers: dict[Step, Any]  # A separate object for each step, so that its id names the step.
    notes: list[str]
    weights: str  # The likeliest laws for all layers together.
    biases: str
    mixed: bool  # Some layer plainly has another.


def measure(steps: list[Step], parameterization: str) -> Measured:
    _check_parameters(steps)
    affine = [step for step in steps if isinstance(step.layer, layers.Affine)]
    weights, mixed = parameters.likeliest_law(
        step.weights.values for step in affine if step.weights
    )
    biases, mixed_biases = parameters.likeliest_law(
        (step.biases.values for step in affine if step.biases), expected=weights
    )
    measured = Measured({}, [], weights, biases, mixed or mixed_biases)
    kinks_matter = _reaches_a_kink(steps)
    for step in steps:
        settings: dict[str, Any] = {}
        if kinks_matter and step.slope_at_zero is not None:
            settings["activation"] = with_slope_at_zero(step.layer.activation, step.slope_at_zero)
        if isinstance(step.layer, layers.Affine):
            settings = _affine_settings(step, measured) | {"parameterization": parameterization}
        if parameterization == "standard" and (step.weights or step.biases):
            settings["trainable"] = _trainable(step)
        measured.layers[step] = dataclasses.replace(step.layer, **settings)
        if step.note and step.note not in measured.notes:
            measured.notes.append(step.note)
    return measured


def _reaches_a_kink(steps: list[Step]) -> bool:
    """Whether some input can put a unit exactly on a kink at 0. A random bias rules that out."""
    shifted: set[Step] = set()
    for step in steps:
        if isinstance(step.layer, layers.Affine):
            is_shifted = bool(step.biases and step.biases.values.any())
        else:
            keeps_shift = isinstance(step.layer, layers.Scale | layers.LayerNorm | layers.Add)
            is_shifted = keeps_shift and any(each in shifted for each in step.inputs)
        if is_shifted:
            shifted.add(step)
    return any(step.slope_at_zero is not None and step.inputs[0] not in shifted for step in steps)


def _check_parameters(steps: list[Step]) -> None:
    ledger, seen = Ledger(), set()
    for step in steps:
        is_affine = isinstance(step.layer, layers.Affine)
        for name, found in (("weights", step.weights), ("biases", step.biases)):
            # The branches of a concatenation share out the gains of one normalisation.
            if not found or (not is_affine and id(found) in seen):
                continue
            seen.add(id(found))
            fault = parameters.fault(found.values) if is_affine else None
            if not fault and (user := ledger.claim(found, step.where)):
                fault = f"equal those of {user}, in whole or in part"
            if fault:
                raise refusal(
                    step.where,
                    f"its {name} {fault}. The limit describes independent, centred parameters, "
                    "each used once: pass a module that was freshly initialised in that way.",
                )


def _trainable(step: Step) -> Trainable:
    weights, biases = (bool(each and each.trainable) for each in (step.weights, step.biases))
    return weights if weights == biases else "weights" if weights else "biases"


def _affine_settings(step: Step, measured: Measured) -> dict[str, Any]:
    assert step.weights
    weights, biases = step.weights.values, step.biases.values if step.biases else np.zeros(1)
    fan_in = weights[0].size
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
    measured.notes.append(
        f"{step.where} has weight_variance {weight_variance:.4g} and bias_variance "
        f"{bias_variance:.4g} ({note})."
    )
    # A small layer says little about its law, so it keeps the common one unless it rules that out.
    law = parameters.likeliest_law([weights], expected=measured.weights)[0]
    usual = measured.biases if law == measured.weights else law
    bias_law = parameters.likeliest_law([biases], expected=usual)[0] if biases.any() else law
    return {
        "weight_variance": weight_variance,
        "bias_variance": bias_variance,
        "weights": law,
        "biases": None if bias_law == law else bias_law,
    }


def _is_default(weights: Array, biases: Array, fan_in: int) -> bool:
    """Whether both could be uniform within ±1/√fan_in, the weights filling that range."""
    reach, bias_reach = (
        math.sqrt(fan_in) * float(np.abs(each).max()) for each in (weights, biases)
    )
    return (
        max(reach, bias_reach) < 1.005
        and min(reach + 0.005, 1) ** weights.size > 1e-4
        and bias_reach**biases.size > 1e-4
    )
