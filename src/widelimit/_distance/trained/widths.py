"""The width at which the trained distance meets a tolerance, from measurements at a few widths.

No one rate holds: smooth networks approach 1/width, but ReLU's mean can be as slow as 1/√width. So
the range allows for both, and for any rate that the measurements themselves allow.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from widelimit._distance.trained.effort import LEAST_DRAWS, affordable
from widelimit._distance.trained.measure import DivergedError, measure
from widelimit._distance.trained.results import TrainedDistance, WidthRange
from widelimit._distance.trained.subjects import Subject
from widelimit._finite.training.descent import Descent
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner

_FURTHER_WIDTHS = 3
_EFFORT_SHARE = 0.5  # Of the effort, for each further width.
_OVERRUN = 1.5
_STRIDE = 4
_NARROWEST = 4
_CLOSE = 1.2  # A width within this factor of a measured one is not measured again.
_SLOW, _FAST = 0.5, 1.0
_RATE_REACH = 2.0  # Standard errors.


class Point(NamedTuple):
    """The distance at a width. It is infinite if any network diverged."""

    width: int
    value: float = math.inf
    standard_error: float = math.inf
    lower: float = math.inf
    upper: float = math.inf

    @classmethod
    def of(cls, width: int, found: TrainedDistance) -> "Point":
        if found.diverged:
            return cls(width)
        return cls(width, found.relative, found.standard_error, found.lower, found.upper)


def width_range(
    subject: Subject,
    descent: Descent,
    first: TrainedDistance,
    tolerance: float,
    effort: float,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> WidthRange:
    """`first` is the measurement of the subject as it is."""
    if subject.width is None:
        return _without_width(first, tolerance)
    effort *= _EFFORT_SHARE
    points = [] if subject.has_unequal_stack else [Point.of(subject.width, first)]
    # A wider network must fit the budget, or else cost little more than the given one.
    least = min(LEAST_DRAWS, affordable(subject.ensemble(descent), descent, effort) / _OVERRUN)
    refusals: dict[int, str] = {}
    for child in stream.spawn(_FURTHER_WIDTHS):
        for width in _candidates(points, tolerance) if points else [subject.width]:
            try:
                other = subject.at_width(width)
                networks = affordable(other.ensemble(descent), descent, effort)
            except InputError as refusal:  # As when attention's heads do not divide the width.
                refusals[width] = f" The width {width:,} was skipped: {refusal}"
                continue
            if networks < least and width > max([subject.width, *(each.width for each in points)]):
                continue
            # The standard parameterization's NTK grows with the width, so the rate must follow it.
            scale = subject.sharpness / other.sharpness if other.sharpness else 1.0
            scaled = dataclasses.replace(descent, learning_rate=descent.learning_rate * scale)
            try:
                points.append(Point.of(width, measure(other, scaled, effort, child, runner)[0]))
            except DivergedError:
                points.append(Point(width))
            break
    found = range_from(sorted(points), tolerance) if points else unmeasured(tolerance, None, "")
    return dataclasses.replace(found, method=found.method + "".join(refusals.values()))


def _candidates(points: list[Point], tolerance: float) -> list[int]:
    """Widths worth measuring next, the best first: towards the crossing, else for the rate."""
    widths = sorted(point.width for point in points)
    above = max((point for point in points if point.value > tolerance), default=None)
    wanted = [widths[0] / _STRIDE]
    if above and above.width == widths[-1]:
        if above.lower > 0:  # Otherwise it is lost in noise, and a wider one would be more so.
            wanted = [_STRIDE * above.width, 2 * above.width, *wanted]
    elif above:
        within = min(point for point in points if point.width > above.width)
        share = 0.5
        if within.value > 0 and above.value < math.inf:
            share = math.log(above.value / tolerance) / math.log(above.value / within.value)
        wanted = [_round_width(above.width * (within.width / above.width) ** share), *wanted]
    rounded = (max(round(width), min(_NARROWEST, widths[0])) for width in wanted)
    return [new for new in rounded if all(max(new / old, old / new) > _CLOSE for old in widths)]


def _round_width(width: float) -> int:
    """To three binary digits, since many architectures need a width with factors of 2."""
    unit = 2 ** max(math.floor(math.log2(width)) - 2, 0)
    return unit * round(width / unit)


def range_from(points: list[Point], tolerance: float) -> WidthRange:
    """From measurements in order of width."""
    # What was measured, with no rate at all: too narrow up to here, and wide enough from there.
    least = 1 + max((point.width for point in points if point.lower > tolerance), default=0)
    enough = (point.width for point in points if point.upper <= tolerance and point.width >= least)
    lower, upper = float(least), float(min(enough, default=math.inf))
    resolved = [point for point in points if 0 < point.lower < math.inf]
    method = f"From the distances at the widths {', '.join(f'{p.width:,}' for p in points)}"
    if len(resolved) > 1:
        rate, error = _fitted_rate(resolved, tolerance)
        slow, fast = min(rate - _RATE_REACH * error, _SLOW), max(rate + _RATE_REACH * error, _FAST)
        ranges = [_crossings(point, tolerance, slow, fast) for point in resolved]
        start, end = min(ranges, key=lambda ends: (ends[1] / ends[0], -ends[0]))
        if end > MAX_WIDTH:  # With no upper end the ratios say nothing, so all points count.
            start = max(each for each, _ in ranges)
        if max(start, lower) <= min(end, upper):
            lower, upper = max(start, lower), min(end, upper)
        method += f", if it falls as width^−p for some p from {max(slow, 0):.2f} to {fast:.2f}"
        method += "; not a bound."
    else:
        method += ". Fewer than two are finite and stand out from their noise, so no rate is known."
    if diverged := [f"{point.width:,}" for point in points if point.value == math.inf]:
        method += f" Networks diverged at {', '.join(diverged)}, which counts as too narrow."
    if upper > MAX_WIDTH:
        method += " The measurements set no upper end."
    widths, distances, errors, _, _ = zip(*points, strict=True)
    return WidthRange(
        lower=math.ceil(min(lower, MAX_WIDTH)),
        upper=math.ceil(upper) if upper <= MAX_WIDTH else None,
        tolerance=tolerance,
        widths=widths,
        distances=distances,
        standard_errors=errors,
        method=method,
    )


def _fitted_rate(points: list[Point], tolerance: float) -> tuple[float, float]:
    """p in distance ∝ width^−p, and its standard error, from the three nearest the tolerance."""
    near = sorted(points, key=lambda point: abs(math.log(point.value / tolerance)))[:3]
    widths, values, errors = np.array([point[:3] for point in near], dtype=float).T
    weights = values / np.maximum(errors, 1e-6 * values)
    line, covariance = np.polyfit(np.log(widths), np.log(values), 1, w=weights, cov="unscaled")
    return -float(line[0]), math.sqrt(covariance[0, 0])


def _crossings(point: Point, tolerance: float, slow: float, fast: float) -> tuple[float, float]:
    """The least and the greatest width at which a power law through `point` meets `tolerance`."""

    def crossing(distance: float, rate: float) -> float:
        steps = math.log(distance / tolerance) / max(rate, 1e-9)
        return max(point.width * math.exp(min(steps, math.log(2 * MAX_WIDTH))), 1)

    ends = [crossing(end, rate) for end in (point.lower, point.upper) for rate in (slow, fast)]
    return min(ends), max(ends)


def _without_width(found: TrainedDistance, tolerance: float) -> WidthRange:
    met = found.lower <= tolerance and not found.diverged
    reason = f"The network has no hidden layer, so {'any' if met else 'no'} width serves."
    return unmeasured(tolerance, 1 if met else None, reason)


def unmeasured(tolerance: float, upper: int | None, reason: str) -> WidthRange:
    return WidthRange(
        lower=1,
        upper=upper,
        tolerance=tolerance,
        widths=(),
        distances=(),
        standard_errors=(),
        method=reason,
    )
