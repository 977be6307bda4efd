"""Finds where a falling function of the width meets a tolerance, in few calls."""

import math
from collections.abc import Callable
from typing import NamedTuple

from widelimit._networks.layers import MAX_WIDTH

_SECANT_STEPS = 8


class Width(NamedTuple):
    estimated: int | None
    range: tuple[int, int | None] | None
    method: str
    curve: tuple[tuple[int, float], ...] = ()  # Widths, with the distance that was found at each.
    sampled_up_to: int | None = None  # The widest that the answer was sampled at, if any was.
    floor: float | None = None  # Where the distance levels off, if that is why no width serves.

    def fitted(self, fitting: Callable[[int], int]) -> "Width":
        """With the estimate and the range's upper end raised to widths that can be built."""
        if not self.estimated or not self.range:
            return self
        estimated, (low, high) = fitting(self.estimated), self.range
        return self._replace(
            estimated=estimated, range=(low, high and max(fitting(high), estimated))
        )


ANY_WIDTH = Width(1, (1, 1), "")


def exact_width(
    distance: Callable[[int], float],
    tolerance: float,
    start: float,
    slack: float = 0.0,
    what: str = "exact distance",
) -> Width:
    """For a `distance` that has no noise, and is cheap enough to ask at any width."""
    known: dict[int, float] = {}
    width = least_width(lambda n: known.setdefault(n, distance(n)), tolerance, start, slack)
    curve = tuple(sorted(each for each in known.items() if each[0] < MAX_WIDTH))
    if width is None:
        return Width(None, None, out_of_reach(what, known[MAX_WIDTH]), curve)
    least = min(math.ceil(width * (1 - 2 * slack)), width)
    method = f"The least width at which the {what} is within the tolerance."
    return Width(width, (least, width), method, curve)


def out_of_reach(what: str, least: float) -> str:
    return (
        f"The tolerance is out of reach: at the largest width, {MAX_WIDTH:.0e}, the relative "
        f"{what} is still {least:.2g}."
    )


def least_width(
    distance: Callable[[int], float], tolerance: float, start: float, slack: float = 0.0
) -> int | None:
    """The least width with `distance` at most `tolerance`, or None if there is none.

    With `slack`, any width will do whose distance is within that fraction below the tolerance.
    A distance is nearly a power of the width, so secants in logarithms need only a few steps.
    """
    fails, serves = 0, MAX_WIDTH + 1
    target = math.log(tolerance) + math.log1p(-slack / 2)
    points: list[tuple[float, float]] = []
    guess = start
    while serves - fails > 1:
        width = math.ceil(min(max(guess, fails + 1), serves - 1))
        value = distance(width)
        if (1 - slack) * tolerance < value <= tolerance:
            return width
        fails, serves = (fails, width) if value <= tolerance else (width, serves)
        points.append((math.log(width), math.log(value) if value else -math.inf))
        guess = _secant(points, target) if value else 0
        outside = not fails - 1 < guess < serves + 1 and fails > 0 and serves <= MAX_WIDTH
        if outside or (len(points) >= _SECANT_STEPS and len(points) % 2):
            guess = math.sqrt(max(fails, 1) * serves)
    return serves if serves <= MAX_WIDTH else None


def _secant(points: list[tuple[float, float]], target: float) -> float:
    (x0, y0), (x1, y1) = points[-2:][0], points[-1]
    # Between close widths the slope is rounding noise. The 1/width law stands in for it.
    slope = (y1 - y0) / (x1 - x0) if abs(x1 - x0) > 1e-6 and y0 > -math.inf else -1.0
    return math.exp(min(x1 + (target - y1) / min(slope, -0.1), 100))
