"""The width at which one output, or one difference, is within a tolerance of its limit."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.question import Found, Question
from widelimit._distance.planning.model_width import model_width
from widelimit._distance.planning.search import Width, around, least_width
from widelimit._networks import MLP
from widelimit._networks.layers import MAX_WIDTH
from widelimit._torch import TorchModel

_SLACK = 0.004
_ROUNDS = 5
_GOOD_ERROR = 0.03  # With a larger relative error, it is worth sampling nearer to the answer.
_TRIAL_EFFORT, _FAR = 0.4, 1000


def marginal_width(question: Question, tolerance: float, own: Found | None = None) -> Width:
    """`own` is the answer to the `question`, if the caller has it."""
    if isinstance(question.net, MLP) and len(set(question.net.hidden)) > 1:
        question, own = question.at_width(question.width), None
    own = own or question.answer()
    if not own.measurement and not own.estimate.value:
        return Width(1, (1, 1), "The distance is 0 at any width.")
    if not own.measurement:
        return _exact(question, tolerance, own)
    if isinstance(question.net, TorchModel):
        return model_width(question, tolerance, own.measurement)
    if not question.has_width:
        if own.estimate.value <= tolerance:
            return Width(1, (1, 1), "The network has no hidden layer, and meets the tolerance.")
        return Width(None, None, "The network has no hidden layer to widen.")
    if question.has_default_biases:
        return _searched(question, tolerance, own)
    return _sampled(question, tolerance, own.measurement)


def _exact(question: Question, tolerance: float, own: Found) -> Width:
    known = {question.width: own.estimate.value}

    def relative(width: int) -> float:
        if width not in known:
            known[width] = question.at_width(width).answer().estimate.value
        return known[width]

    # Many rows take many quadratures, so their search stops a little sooner.
    slack = _SLACK * (len(question.x) > 1)
    width = least_width(relative, tolerance, question.width * own.estimate.value / tolerance, slack)
    curve = tuple(sorted(known.items()))
    if width is None:
        return Width(None, None, _out_of_reach(relative(MAX_WIDTH)), curve[:-1])
    least = min(math.ceil(width * (1 - 2 * slack)), width)
    return Width(
        width, (least, width), "The width at which the exact distance meets the tolerance.", curve
    )


def _sampled(question: Question, tolerance: float, measured: Measurement) -> Width:
    """A measurement tells of wider networks only, so it may be repeated at a lower width."""
    own, levels = question.width, [measured]

    def nearest(width: int) -> Measurement:
        below = [each for each in levels if each.width <= width]
        return (
            max(below, key=lambda each: each.width)
            if below
            else min(levels, key=lambda each: each.width)
        )

    def relative(width: int) -> float:
        level = nearest(width)
        return level.value_at(max(width, level.width)) * max(level.width / width, 1)

    def solve(target: float) -> int | None:
        if relative(MAX_WIDTH) > target:
            return None
        width = least_width(relative, target, own * relative(own) / target, _SLACK)
        return width and question.fitting(width)

    asked = {own}
    for _ in range(_ROUNDS):
        if (width := solve(tolerance)) is None:
            return Width(
                None, None, _floor(measured, relative(MAX_WIDTH)), _curve(relative, own, 64 * own)
            )
        level = nearest(width)
        found = level.at(max(width, level.width))
        again = question.fitting(max(width * 3 // 4, 1))
        is_rough = found.standard_error > _GOOD_ERROR * found.value
        is_far = width > 2 * level.width and is_rough and width > max(asked)
        if again in asked or not (width < level.width or (is_far and len(asked) == 1)):
            break
        asked.add(again)
        levels.append(question.at_width(again).answer().measurement or level)
    assert width
    margin = (found.upper - found.value) / max(found.value, 1e-300) + _SLACK
    ends = solve(tolerance * (1 + margin)) or 1, solve(tolerance / (1 + margin))
    method = (
        f"From the law of networks sampled at width {level.width:,}, with the weight and bias "
        "variances kept; not a bound."
    )
    return Width(width, around(width, *ends), method, _curve(relative, own, width))


def _searched(question: Question, tolerance: float, own: Found) -> Width:
    """The limit changes with the width, so each width that is tried is sampled anew.

    A uniform bias can cancel the rest of the kurtosis at some width. The search starts from the
    rate of very wide networks, so as not to stop in that dip.
    """
    trial = dataclasses.replace(question, effort=question.effort * _TRIAL_EFFORT)
    known = {question.width: own.estimate}

    def relative(width: int) -> float:
        if (width := question.fitting(width)) not in known:
            known[width] = trial.at_width(width).answer().estimate
        return known[width].value

    far = question.fitting(min(_FAR * question.width, MAX_WIDTH))
    slack = float(
        np.clip(2 * own.estimate.standard_error / max(own.estimate.value, tolerance), 0.05, 0.3)
    )
    if (width := least_width(relative, tolerance, far * relative(far) / tolerance, slack)) is None:
        return Width(None, None, _out_of_reach(relative(MAX_WIDTH)))
    found = known[width := question.fitting(width)]
    # Near the dip the distance can fall more slowly than 1 / width, which widens the range.
    others = [each for each in known if known[each].value and not 0.7 < each / width < 1.4]
    other = min(others, key=lambda each: abs(math.log(each / width)), default=None)
    rate = 1.0
    if other and found.value:
        rate = math.log(known[other].value / found.value) / math.log(width / other)
    ends = found.lower / tolerance, found.upper / tolerance
    low, high = (width * each ** (1 / min(max(rate, 0.3), 1)) for each in ends)
    method = (
        "By sampling at several widths, with biases that shrink with the width as PyTorch's "
        "default ones do; not a bound."
    )
    curve = tuple(sorted((each, known[each].value) for each in known if each != far))
    return Width(width, around(width, max(math.floor(low), 1), math.ceil(high)), method, curve)


def _curve(relative: Callable[[int], float], own: int, other: int) -> tuple[tuple[int, float], ...]:
    widths = {round(each) for each in np.geomspace(min(own, other), max(own, other), 5)}
    return tuple((width, relative(width)) for width in sorted(widths))


def _out_of_reach(least: float) -> str:
    return (
        f"The tolerance is out of reach: at the largest width, {MAX_WIDTH:.0e}, the relative "
        f"distance is still {least:.2g}."
    )


def _floor(measured: Measurement, least: float) -> str:
    if not measured.laws or measured.laws.biases == "gaussian" or not measured.bias.any():
        return _out_of_reach(least)
    return (
        f"As the network widens it tends to {100 * least:.2g}% from the Gaussian, because its last "
        f"layer's bias is {measured.laws.biases}. With a Gaussian one, it would tend to 0."
    )
