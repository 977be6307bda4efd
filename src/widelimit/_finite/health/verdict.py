"""Turns the measurements of a model's layers into problems, each with its remedy.

A fault of depth compounds: every layer multiplies a size by about the same factor. Healthy models
have single large steps too, at an embedding, a normalisation or a small branch. So a trend leaves
out the readout, and counts its largest step as its smallest. At the edge of chaos sizes still
drift, as a power of the depth, so the change that is allowed grows with the depth.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._finite.health.results import InitializationCheck, LayerHealth
from widelimit._support.phrases import counted

_LEAST_CHANGE = 100  # PyTorch's default loses √6 in each ReLU layer, and so fails from seven on.
MOST_DEAD = 0.8  # A healthy deep ReLU network has half its units off for all inputs,
_DEAD_BY_CHANCE = 2.5  # give or take 0.5 / √units. This is five such deviations.
_FEWEST_OFF = 16  # Fewer values than this can all be negative by chance.
MOST_SATURATED = 0.5  # A tanh reaches it at a deviation of 4.
_LARGE_INPUTS = 3.0  # The schemes assume 1. Token ids are large too, but their embedding is not.
_FEWEST_IN_BATCH = 8  # The statistics of fewer inputs are noise, which BatchNorm magnifies.
FLAT_SLOPE = 0.02  # Of an activation's greatest. A tanh has it at ±0.99.

_RECTIFIERS = {"relu", "relu6", "leaky_relu", "prelu"}
_NEED_NORMS = {"gelu", "silu", "mish", "recurrent layer"}  # No scheme keeps their size stable.
_UNIT_SLOPES = {"tanh", "hardtanh", "elu", "selu", "identity"}


@dataclasses.dataclass(kw_only=True)
class Survey:
    """The layers of a model, and what else decides its verdict and the choice of a remedy."""

    layers: list[LayerHealth]
    units: list[int]  # Of each layer.
    activations: list[str]  # By name, once for each use.
    x: NDArray[Any]  # The different inputs that it ran on.
    has_branches: bool
    has_dropout: bool
    has_batch_norm: bool = False
    stuck: Sequence[str] = ()  # Layers whose weights are 0, and will stay so.
    detached: Sequence[str] = ()  # Layers that affect the outputs, but not through autograd.
    symmetric: Sequence[str] = ()  # Layers whose units are all equal, and will stay so.
    notes: Sequence[str] = ()


def different_rows(x: NDArray[Any], most: int) -> NDArray[Any]:
    """Up to `most`, from all over `x`."""
    spread = np.linspace(0, len(x) - 1, min(len(x), 4 * most)).round().astype(int)
    places = list({x[place].tobytes(): place for place in spread}.values())
    return x[places[:: math.ceil(len(places) / most)]]


def judge(survey: Survey, method: str) -> InitializationCheck:
    notes, layers = list(survey.notes), survey.layers
    problems = _overflow(survey, "activations", [e for e in layers if math.isinf(e.rms)])
    if survey.has_batch_norm and len(survey.x) < _FEWEST_IN_BATCH:
        notes.append(f"Only overflow was checked: BatchNorm needs {_FEWEST_IN_BATCH} inputs.")
    elif not survey.x.any():
        notes.append("Only overflow was checked: the inputs are all 0.")
    else:
        broken = [each for each in reversed(layers) if each.gradient == math.inf]
        problems = problems or _overflow(survey, "gradients", broken)
        problems = problems or [*_trends(survey), *_inactive_units(survey), *_blockages(survey)]
        if len(survey.x) == 1:
            notes.append("The signal was not measured: it needs two different inputs.")
    return InitializationCheck(
        passed=not problems,
        problems=tuple(problems),
        layers=tuple(layers),
        notes=tuple(notes),
        method=f"{method}, on {counted(len(survey.x), 'different input')}.",
    )


def _overflow(survey: Survey, what: str, broken: list[LayerHealth]) -> list[str]:
    cause = next(_trends(survey), None) if broken else None
    cause = cause or (
        "Look there for parameters that are NaN, and for a function that is undefined at its "
        f"inputs. If there are none: {_remedy(survey, grows=True)}"
    )
    return [f"The {what} overflow or are NaN, first at {each.name}. {cause}" for each in broken[:1]]


def _allowed_change(survey: Survey, field: str, direction: int) -> float:
    """A healthy size changes by at most the depth, and a healthy signal by its square.

    So may a gradient through BatchNorm. Narrow layers add a random decay, whose logarithm has a
    mean and a variance of about depth/width.
    """
    depth, width = len(survey.activations), statistics.median(survey.units)
    if field == "signal" or (field == "gradient" and survey.has_batch_norm):
        return max(_LEAST_CHANGE, depth**2)
    chance = np.exp(min(3 * depth / width, math.log(depth or 1))) if direction < 0 else 1
    return max(_LEAST_CHANGE, depth * chance)


def _trend(survey: Survey, field: str, direction: int, opening: str, remedy: str) -> list[str]:
    """A problem if `field` rises too far to its peak, or falls too far to the last hidden layer."""
    hidden = survey.layers[-2::-1] if field == "gradient" else survey.layers[:-1]
    kept = [each for each in hidden if 0 < (getattr(each, field) or 0) < math.inf]
    logs = direction * np.log10([getattr(each, field) for each in kept])
    end = int(logs.argmax()) if kept and direction > 0 else len(kept) - 1
    steps = np.diff(logs[: end + 1])
    if len(steps) < 2:
        return []
    total = steps.sum()
    steady = total - steps.max() + max(steps.min(), 0)
    if steady <= math.log10(_allowed_change(survey, field, direction)):
        return []
    factor = f"{round(10**total, 1 - int(total)):,.0f}" if total < 6 else f"1e{total:.0f}"
    return [f"{opening} by a factor of {factor} from {kept[0].name} to {kept[end].name}. {remedy}"]


def _trends(survey: Survey) -> Iterator[str]:
    trend = functools.partial(_trend, survey)
    for_growth, for_decay = _remedy(survey, grows=True), _remedy(survey)
    yield from trend("rms", 1, "The activations explode: they grow", for_growth)
    vanishing = trend("rms", -1, "The activations vanish: they shrink", for_decay)
    dying = trend("signal", -1, "The signal dies: the differences between inputs shrink", for_decay)
    yield from vanishing or dying
    if survey.has_batch_norm and not survey.has_branches:
        for_growth = "BatchNorm does that at any scale of the weights. Use LayerNorm in its place."
    yield from trend("gradient", 1, "The gradients explode: they grow", for_growth)
    yield from trend("gradient", -1, "The gradients vanish: they shrink", for_decay)


def _inactive_units(survey: Survey) -> Iterator[str]:
    dead, saturated = {}, {}
    for layer, units in zip(survey.layers, survey.units, strict=True):
        by_chance = 0.5 + _DEAD_BY_CHANCE / math.sqrt(units)
        if units * len(survey.x) >= _FEWEST_OFF:
            by_chance = min(by_chance, 1)
        if layer.dead and layer.dead >= max(MOST_DEAD, by_chance):
            dead[layer.name] = layer.dead
        if layer.saturated and layer.saturated > MOST_SATURATED:
            saturated[layer.name] = layer.saturated
    if dead:
        yield (
            f"ReLUs are dead after {listed([*dead])}: up to {max(dead.values()):.0%} of them are "
            f"off for every input. {_remedy(survey)}"
        )
    if saturated:
        yield (
            f"The activation is saturated after {listed([*saturated])}: it is flat at up to "
            f"{max(saturated.values()):.0%} of its values. {_remedy(survey, grows=True)}"
        )


def _blockages(survey: Survey) -> Iterator[str]:
    if survey.detached:
        yield (
            f"No gradient reaches {listed(survey.detached)}, though the outputs depend on it. "
            "Remove the detach() or no_grad() in between, or freeze it with requires_grad_(False)."
        )
    if survey.symmetric:
        yield (
            f"All units of {listed(survey.symmetric)} are equal and get the same gradient, so they "
            f"stay equal. {_remedy(survey)}"
        )
    if survey.stuck:
        yield (
            f"The weights of {listed(survey.stuck)} are 0 and get no gradient, so they stay 0. "
            f"{_remedy(survey)}"
        )
    elif {each.input_share for each in survey.layers} - {None} == {0}:
        names = listed([each.name for each in survey.layers])
        yield f"There is no signal: all inputs give the same values in {names}. {_remedy(survey)}"


def _remedy(survey: Survey, grows: bool = False) -> str:
    """The scheme that is critical for the commonest activation, and what else the model needs."""
    usual = statistics.mode(survey.activations or ["identity"])
    gain = "2/fan-in (He)" if usual in _RECTIFIERS | _NEED_NORMS else "1/fan-in (LeCun)"
    steps = [f"draw the weights with variance {gain}", "set the biases to 0"]
    if usual in _NEED_NORMS:
        steps.append(f"put a LayerNorm before each {usual}")
    elif usual not in _RECTIFIERS | _UNIT_SLOPES:
        steps.insert(0, f"replace {usual} by tanh")
    if grows and min(survey.layers[0].rms, np.abs(survey.x).mean()) > _LARGE_INPUTS:
        steps.insert(0, "standardise the inputs")
    if grows and survey.has_dropout:
        steps.append("multiply the variance after each dropout by the share that it keeps")
    if grows and survey.has_branches:
        steps.append("divide each residual branch by the root of their number")
    # Each layer multiplies the size by a random factor of variance about 1/width.
    if statistics.median(survey.units) < (width := 2 * len(survey.activations)):
        steps.append(f"widen the layers to {width:,} units")
    text = f"{', '.join(steps[:-1])} and {steps[-1]}."
    return text[0].upper() + text[1:]


def listed(names: Sequence[str]) -> str:
    if len(names) > 3:
        return f"{len(names):,} layers from {names[0]} to {names[-1]}"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
