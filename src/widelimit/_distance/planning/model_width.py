"""The width for a `TorchModel`, of which nothing is known but what sampling shows."""

import dataclasses
import math

from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.modules import affordable_draws
from widelimit._distance.marginals.question import Question
from widelimit._distance.planning.search import Width, around, least_width
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.errors import InputError

_FURTHER_WIDTHS, _FURTHER_EFFORT = 2, 0.6
_ENOUGH_DRAWS = 400  # At effort 1.
_FAR = 2**10
_DRIFT = 0.07  # The least doubt of a prediction, in log distance for each doubling of the width.
_LEAST_RATE = 0.2
_SLACK = 0.01


def model_width(question: Question, tolerance: float, own: Measurement) -> Width:
    """Samples nearer and nearer to the answer. Each width tests what the one before predicted."""
    levels = [_with_bias_rate(own, None)]
    for _ in range(_FURTHER_WIDTHS):
        if not (found := _next_level(question, levels, _wanted(levels[-1], tolerance))):
            break
        levels[-1:] = [_with_bias_rate(levels[-1], found), _with_bias_rate(found, levels[-1])]
    points = {each.width: each.at(each.width) for each in levels}
    curve = tuple(sorted((width, each.value) for width, each in points.items()))
    resolved = [
        each for each in levels if points[each.width].value > 2 * points[each.width].standard_error
    ]
    if not resolved:
        met = [width for width, each in points.items() if each.upper <= tolerance]
        if met:
            return Width(min(met), (1, min(met)), "The least width sampled, which meets it.", curve)
        return Width(None, None, "The distance is lost in the sampling noise. Raise effort.", curve)

    wanted = _wanted(resolved[-1], tolerance)
    resolved.sort(key=lambda each: abs(math.log(each.width / wanted)))
    level, nearest = resolved[0], points[resolved[0].width]
    # How much the distance grew with each doubling of the width, beyond what was predicted.
    drift = 0.0
    if len(resolved) > 1:
        narrow, wide = sorted(resolved[:2], key=lambda each: each.width)
        gap = math.log(points[wide.width].value / _predicted(narrow, wide.width))
        noise = math.hypot(
            *(points[n].standard_error / points[n].value for n in (narrow.width, wide.width))
        )
        drift = gap / math.log2(wide.width / narrow.width) * (abs(gap) > 2 * noise)
        if drift > (1 - _LEAST_RATE) * math.log(2) and points[wide.width].value > tolerance:
            reason = f"The distance hardly falls from width {narrow.width:,} to {wide.width:,}."
            return Width(None, None, reason, curve)

    def solve(factor: float, drift: float) -> int | None:
        return _solve(level, tolerance * factor, drift)

    # A drift may be passing, or may last: the estimate takes half of it, and the range both.
    if (width := solve(1, drift / 2)) is None:
        return Width(None, None, "No width is predicted to meet the tolerance.", curve)
    margin = nearest.upper / nearest.value
    drifts = min(drift, 0) - _DRIFT, max(drift, 0) + _DRIFT
    ends = [solve(factor, each) for factor in (margin, 1 / margin) for each in drifts]
    known = [each for each in ends if each]
    sampled = ", ".join(f"{each:,}" for each, _ in curve)
    method = f"From modules sampled at width {sampled}, and carried on from there; not a bound."
    high = max(known) if len(known) == len(ends) else None
    return Width(width, around(width, min(known, default=width), high), method, curve)


def _with_bias_rate(level: Measurement, other: Measurement | None) -> Measurement:
    """The last bias shrinks as PyTorch's default does, unless `other` shows that it stays."""
    shrinks = True
    if other and level.bias_deviation and other.bias_deviation:
        change = math.log(level.bias_deviation / other.bias_deviation)
        shrinks = change / math.log(other.width / level.width) > 0.25
    return (
        level if shrinks == level.bias_shrinks else dataclasses.replace(level, bias_shrinks=shrinks)
    )


def _predicted(level: Measurement, width: int) -> float:
    relative = level.value_at(max(width, level.width))
    return max(relative * max(level.width / width, 1), 1e-300)


def _solve(level: Measurement, target: float, drift: float = 0.0) -> int | None:
    """It starts from the rate of very wide modules, so as not to stop in a bias's dip."""

    def relative(width: int) -> float:
        return _predicted(level, width) * math.exp(drift * math.log2(width / level.width))

    far = min(_FAR * level.width, MAX_WIDTH)
    if relative(MAX_WIDTH) > target:
        return None
    return least_width(relative, target, far * _predicted(level, far) / target, _SLACK)


def _wanted(level: Measurement, tolerance: float) -> int:
    """Where to sample next. A distance that is lost in the noise is easier to see lower down."""
    found = level.at(level.width)
    if found.value <= 2 * found.standard_error:
        return max(level.width // 8, 1)
    return _solve(level, tolerance) or MAX_WIDTH


def _next_level(question: Question, levels: list[Measurement], wanted: int) -> Measurement | None:
    """At the width times a power of two, which stays a multiple of the heads or groups."""
    start = width = levels[-1].width
    trial = dataclasses.replace(question, effort=_FURTHER_EFFORT * question.effort)
    try:
        while wanted > 1.5 * width and width < 64 * start:
            if affordable_draws(question.at_width(2 * width).net, question.x) < _ENOUGH_DRAWS:
                break
            width *= 2
        while wanted < width / 1.5 and width % 2 == 0 and width >= max(16, start // 4):
            width //= 2
        if width == start and len(levels) == 1 and wanted > 1.5 * width and width % 2 == 0:
            width //= 2  # A wider module costs too much, but a narrower one also tests the rate.
        if any(width == each.width for each in levels):
            return None
        return trial.at_width(width).answer().measurement
    except InputError:  # The module does not exist at that width, or cannot be afforded.
        return None
