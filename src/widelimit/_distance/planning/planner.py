"""The width for a tolerance, where the distance is known only from measurements at a few widths.

Each measurement forecasts the distance at other widths, within a band. The answer is where the
forecast last crosses the tolerance, and its range is where the two edges of the band do. It is the
last crossing, since a distance can dip below the tolerance and rise again. See
docs/methods/width.md.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

from widelimit._distance.planning.search import Width, least_width, out_of_reach
from widelimit._distance.planning.two_terms import allowed_widths
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.estimate import Estimate

_FAR = 1000  # A search starts from the rate at this multiple of the width, which is past any dip.
_SLACK = 0.004  # Of the tolerance, in each search.
_PRECISE = 1.2  # A range whose ends are within this factor needs no further measurement.
_CLOSE = 1.25  # A width within this factor of one that was asked for is not measured.
_TRUSTED = 2  # Up to this multiple of its width, a forecast needs no test of its rate.
STRIDE = 4  # Widths this far apart show the rate best, and cost little more.


class Drift(NamedTuple):
    """The distance at n is a forecast's value times (n / its width)^s, for some s in this range."""

    least: float = 0.0
    most: float = 0.0
    likely: float = 0.0

    def including(self, other: "Drift") -> "Drift":
        return Drift(min(self.least, other.least), max(self.most, other.most), self.likely)


_ANY_RATE = Drift(-1, 1)  # From width^−2 to no change at all, as towards a dip.


@dataclasses.dataclass(frozen=True, eq=False)
class Forecast:
    """The `estimate` at one `width`, carried to others as 1/width. A subclass may know better."""

    width: int
    estimate: Estimate
    drift: Drift = Drift()  # Beforehand. Unless it is 0, the measurements can widen it.
    holds_below: ClassVar[bool] = True  # Whether it speaks for narrower networks too.

    def value(self, width: int) -> float:
        return self.estimate.value * self.width / width

    def near(self, width: int) -> Estimate:
        """One whose relative range holds for the `value` near this width."""
        return self.estimate

    def floor(self) -> float | None:
        """Where it levels off, if it is known to."""
        return None

    def why_none(self) -> str:
        """Why no width serves."""
        return out_of_reach("distance", self.value(MAX_WIDTH))


class Search(abc.ABC):
    """How a question is measured at further widths."""

    rounds: int  # The most further widths.
    points = 1  # Narrower widths are measured until this many stand out from their noise.
    # Set it if the forecasts know of no dips or floors. The range then allows for them, with a
    # floor of at most this.
    most_floor: float | None = None

    def __init__(self, asked: list[int], forecasts: list[Forecast]) -> None:
        self.asked, self.forecasts = asked, forecasts

    @abc.abstractmethod
    def reachable(self, wanted: int) -> int | None:
        """The width nearest to `wanted` that exists, can be afforded and would tell anything."""

    @abc.abstractmethod
    def measure(self, width: int) -> None:
        """Brings `forecasts` up to date."""

    def wanted(self, found: Width) -> Iterator[int]:
        """Widths worth measuring next, the best first."""
        low, high = found.range or (1, None)
        if high and high <= _PRECISE * low:
            return
        measured, resolved = sorted(self.asked), _resolved(self.forecasts)
        # Where a small distance is lost in noise, that of a wider network would be more so.
        lost = [
            each.width
            for each in self.forecasts
            if not each.estimate.lower and all(other.width < each.width for other in resolved)
        ]
        wanted = []
        if found.estimated and resolved:
            below = measured[0] // 2 if low < measured[0] else None
            wanted = [found.estimated, below, high or 2 * found.estimated]
            if self.most_floor is not None and len(measured) > 1 and not high:
                # Only a wider network can show that the distance does not rise again.
                wanted.insert(0, STRIDE * max(found.estimated, measured[-1]))
        if not found.estimated and found.range and low > measured[-1]:
            wanted = [STRIDE * measured[-1]]
        yield from (each for each in wanted if each and each < min(lost, default=math.inf))
        if len(resolved) < self.points or (found.estimated and not high and len(resolved) == 1):
            yield max(measured[0] // STRIDE, 1)
            if not high:  # No narrower network exists, so a wider one may yet be enough.
                yield STRIDE * measured[-1]


def plan_width(search: Search, tolerance: float) -> Width:
    """Measures nearer and nearer to the answer, until its range is narrow or the rounds run out."""
    for _ in range(search.rounds):
        found = width_from(search.forecasts, tolerance, search.most_floor)
        for width in filter(None, map(search.reachable, search.wanted(found))):
            if all(max(width / old, old / width) > _CLOSE for old in search.asked):
                search.asked.append(width)
                search.measure(width)
                break
        else:
            return found
    return width_from(search.forecasts, tolerance, search.most_floor)


def width_on_curve(curve: Callable[[int], Estimate], least: int, tolerance: float) -> Width:
    """For a distance that has a range at every width from `least` up, and so needs no forecast.

    Unless the whole range comes within the tolerance, an estimate would rest on noise.
    """

    def crossing(end: str, start: int) -> int | None:
        def distance(width: int) -> float:
            return float(getattr(curve(max(width, least)), end))

        if not distance(MAX_WIDTH) <= tolerance:
            return None
        if start:
            return least_width(distance, tolerance, start, _SLACK)
        return _last_crossing(distance, tolerance, least)

    if not (high := crossing("upper", 0)):
        low = crossing("lower", 0)
        return Width(None, (low, None) if low else None, "")
    estimated = min(crossing("value", high) or high, high)
    low = min(crossing("lower", estimated) or 1, estimated)
    low = 1 if low <= least else max(math.floor(low * (1 - _SLACK)), least)
    return Width(max(estimated, least), (low, max(high, least)), "")


def _resolved(forecasts: list[Forecast]) -> list[Forecast]:
    return [each for each in forecasts if each.estimate.kind != "unresolved"]


def width_from(
    forecasts: list[Forecast], tolerance: float, most_floor: float | None = None
) -> Width:
    """Each forecast speaks for the widths from its own up to the next that was measured."""
    resolved = sorted(_resolved(forecasts), key=lambda each: each.width)
    curve = tuple((each.width, each.estimate.value) for each in resolved)
    failed = max((each.width for each in forecasts if each.estimate.lower > tolerance), default=0)
    passed = [each.width for each in forecasts if each.estimate.upper <= tolerance]
    if not resolved:
        width = min((each for each in passed if each > failed), default=None)
        method = "The least width that was measured to meet the tolerance."
        noise = "No distance stands out from its noise. Raise effort."
        return Width(width, (failed + 1, width), method if width else noise)

    bands = [_Band(each, resolved, tolerance) for each in resolved]
    (estimated, source), (low, _), (high, _) = (
        _joined(bands, edge) for edge in ("estimated", "low", "high")
    )
    if not estimated:
        open_range = (max(low, failed + 1), None) if low else None
        return Width(None, open_range, source.why_none(), curve, floor=source.levels_off_at())
    if estimated <= failed:  # A measurement refutes the forecast, and so its upper end.
        estimated, high = failed + 1, None
    low = max(min(low or 1, estimated), failed + 1)
    # A width that passed limits the range unless it is below the answer, and so in a dip.
    ends = [max(high, estimated)] if high else []
    high = min([*ends, *(each for each in passed if each >= estimated)], default=None)
    if most_floor is not None:
        measured = {each.width: each.estimate for each in forecasts}
        least, most = allowed_widths(measured, most_floor, tolerance)
        low, high = max(min(low, least), failed + 1), high and most and max(high, most)
    return Width(estimated, (low, high), source.method(), curve, resolved[-1].width)


def _joined(bands: list["_Band"], edge: str) -> tuple[int | None, "_Band"]:
    """The last crossing of one `edge` of the bands laid end to end, and the band that has it."""
    end = None
    for band in reversed(bands):
        crossing = getattr(band, edge)
        if crossing is None or crossing > band.start:
            break
        end = band.start
    return min(crossing or end, end) if end else crossing, band


class _Band:
    """Where one forecast and the edges of its band cross the tolerance. None if they never do."""

    def __init__(self, forecast: Forecast, resolved: list[Forecast], tolerance: float) -> None:
        self.forecast, self.tolerance = forecast, tolerance
        narrower = [each for each in resolved if each.width < forecast.width]
        wider = [each for each in resolved if each.width > forecast.width]
        self.start = 0  # It speaks for the widths above this one.
        self.drift_below = Drift() if forecast.holds_below else _ANY_RATE
        if narrower:
            if forecast.holds_below and forecast.drift != Drift():
                self.drift_below = _measured_drift(narrower[-1], forecast)
            between = math.isqrt(narrower[-1].width * forecast.width)
            self.start = between if forecast.holds_below else forecast.width
        self.drift, self.other, self.floor = forecast.drift, None, 0.0
        if forecast.drift != Drift() and (others := wider or narrower):
            self.other = min(others, key=lambda each: abs(_span(each, forecast) - math.log(STRIDE)))
            narrow, wide = sorted((forecast, self.other), key=lambda each: each.width)
            measured = _measured_drift(narrow, wide)
            self.drift = measured.including(forecast.drift)
            # A fall that is plainly slower than was thought possible may be that towards a floor.
            if not wider and measured.least > forecast.drift.most:
                self.floor = _floor(narrow, wide)

    @functools.cached_property
    def estimated(self) -> int | None:
        if self.floor > self.tolerance:
            return None
        return self._crossing(1, lambda ratio: ratio**self.drift.likely)

    @functools.cached_property
    def low(self) -> int | None:
        shrink = self._near.lower / self._near.value if self._near.value else 0.0
        return self._crossing(shrink / (1 + _SLACK), lambda ratio: min(self._growths(ratio)))

    @functools.cached_property
    def high(self) -> int | None:
        if not self._near.value:
            return None
        grow = self._near.upper / self._near.value
        high = self._crossing(grow, lambda ratio: max(self._growths(ratio)))
        is_untested = self.forecast.drift != Drift() and not self.other
        return None if is_untested and high and high > _TRUSTED * self.forecast.width else high

    @functools.cached_property
    def _near(self) -> Estimate:
        return self.forecast.near(self.estimated or MAX_WIDTH)

    def _growths(self, ratio: float) -> list[float]:
        drift = self.drift.including(self.drift_below) if ratio < 1 else self.drift
        return [ratio**drift.least, ratio**drift.most]

    def _crossing(self, factor: float, growth: Callable[[float], float]) -> int | None:
        """Of the forecast times `factor`, and times the `growth` at that ratio of widths."""
        forecast = self.forecast

        def distance(width: int) -> float:
            return factor * forecast.value(width) * growth(width / forecast.width)

        return _last_crossing(distance, self.tolerance, forecast.width)

    def levels_off_at(self) -> float | None:
        return self.floor if self.floor > self.tolerance else self.forecast.floor()

    def why_none(self) -> str:
        if self.floor <= self.tolerance or not self.other:
            return self.forecast.why_none()
        return (
            f"The distance hardly falls from width {self.other.width:,} to "
            f"{self.forecast.width:,}, and may level off near {100 * self.floor:.2g}%."
        )

    def method(self) -> str:
        text = f"From the distance at width {self.forecast.width:,}"
        if self.other:
            text += f", and the rate at which it falls between that and {self.other.width:,}"
        elif self.forecast.drift != Drift():
            text += " alone, so the rate is not known"
        return f"{text}; not a bound."


def _last_crossing(distance: Callable[[int], float], tolerance: float, own: int) -> int | None:
    """Past a dip the curve is concave in logarithms, so secants from above skip no crossing."""
    if not distance(MAX_WIDTH) <= tolerance:
        return None
    far = min(_FAR * own, MAX_WIDTH)
    return least_width(distance, tolerance, far * distance(far) / tolerance, _SLACK)


def _span(first: Forecast, second: Forecast) -> float:
    return abs(math.log(first.width / second.width))


def _floor(narrow: Forecast, wide: Forecast) -> float:
    """a, if the distance is a + b / width at both. It is no higher than the wide one's."""
    near, far = (each.estimate.value * each.width for each in (narrow, wide))
    return min((far - near) / (wide.width - narrow.width), wide.estimate.value)


def _measured_drift(narrow: Forecast, wide: Forecast) -> Drift:
    """From how far the `wide` measurement is from what the `narrow` one forecast."""
    forecast = max(narrow.value(wide.width), 1e-300)
    drift = math.log(wide.estimate.value / forecast) / _span(narrow, wide)
    errors = (each.estimate.upper / each.estimate.value - 1 for each in (narrow, wide))
    margin = math.hypot(*errors) / _span(narrow, wide)
    # A drift may be passing or may last, so the estimate takes half of it, and the range both.
    return Drift(drift - margin, drift + margin, drift / 2 if abs(drift) > margin else 0.0)
