"""The width for a tolerance, where the distance is known only from measurements at a few widths.

Each measurement forecasts the distance at other widths, within a band. The answer is where the
forecast last crosses the tolerance, and its range is where the two edges of the band do. It is the
last crossing, since a distance can dip below the tolerance and rise again. See
docs/methods/width.md.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, NamedTuple

from widelimit._distance.planning.search import Width, least_width, out_of_reach
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.estimate import Estimate

_FAR = 1000  # A search starts from the rate at this multiple of the width, which is past any dip.
_SLACK = 0.004  # Of the tolerance, in each search.
_PRECISE = 1.2  # A range whose ends are within this factor needs no further measurement.
_CLOSE = 1.25  # A width within this factor of one that was asked for is not measured.
STRIDE = 4  # Widths this far apart show the rate best, and cost little more.
_LEAST_RATE = (
    0.2  # A distance that falls more slowly than width^−0.2 is taken to have levelled off.
)


class Drift(NamedTuple):
    """The distance at n is a forecast's value times (n / its width)^s, for some s in this range."""

    least: float = 0.0
    most: float = 0.0
    likely: float = 0.0

    def including(self, other: "Drift") -> "Drift":
        return Drift(min(self.least, other.least), max(self.most, other.most), self.likely)


@dataclasses.dataclass(frozen=True, eq=False)
class Forecast:
    """The `estimate` at one `width`, carried to others as 1/width. A subclass may know better."""

    width: int
    estimate: Estimate
    drift: Drift = Drift()  # Beforehand. Unless it is 0, the measurements can widen it.
    drift_below: ClassVar[Drift] = Drift()  # A further doubt, below the narrowest width measured.

    def value(self, width: int) -> float:
        return self.estimate.value * self.width / width

    def near(self, width: int) -> Estimate:
        """One whose relative range holds for the `value` near this width."""
        return self.estimate

    def why_none(self) -> str:
        """Why no width serves."""
        return out_of_reach("distance", self.value(MAX_WIDTH))


class Search(abc.ABC):
    """How a question is measured at further widths."""

    rounds: int  # The most further widths.
    points = 1  # Narrower widths are measured until this many stand out from their noise.

    def __init__(self, asked: list[int], forecasts: list[Forecast]) -> None:
        self.asked, self.forecasts = asked, forecasts

    @abc.abstractmethod
    def reachable(self, wanted: int) -> int | None:
        """The width nearest to `wanted` that exists, can be afforded and would tell anything."""

    @abc.abstractmethod
    def measure(self, width: int) -> None:
        """Brings `forecasts` up to date."""


def plan_width(search: Search, tolerance: float) -> Width:
    """Measures nearer and nearer to the answer, until its range is narrow or the rounds run out."""
    for _ in range(search.rounds):
        found = width_from(search.forecasts, tolerance)
        for width in filter(None, map(search.reachable, _wanted(found, search, tolerance))):
            if all(max(width / old, old / width) > _CLOSE for old in search.asked):
                search.asked.append(width)
                search.measure(width)
                break
        else:
            return found
    return width_from(search.forecasts, tolerance)


def _wanted(found: Width, search: Search, tolerance: float) -> Iterator[int]:
    """Widths worth measuring next, the best first."""
    low, high = found.range or (1, None)
    if high and high <= _PRECISE * low:
        return
    measured, resolved = sorted(search.asked), _resolved(search.forecasts)
    # Where a small distance is lost in noise, that of a wider network would be more so.
    lost = [
        each.width for each in search.forecasts if not each.estimate.lower and each not in resolved
    ]
    wanted = [found.estimated, high] if found.estimated and resolved else []
    if not found.estimated and found.range and low > measured[-1]:
        wanted = [STRIDE * measured[-1]]
    yield from (each for each in wanted if each and each < min(lost, default=math.inf))
    if len(resolved) < search.points:
        yield max(measured[0] // STRIDE, 1)
        if not high:  # No narrower network exists, so a wider one may yet be enough.
            yield STRIDE * measured[-1]


def _resolved(forecasts: list[Forecast]) -> list[Forecast]:
    return [each for each in forecasts if each.estimate.kind != "unresolved"]


def width_from(forecasts: list[Forecast], tolerance: float) -> Width:
    """The answer of the forecast that gives the narrowest range, within what was measured."""
    resolved = _resolved(forecasts)
    curve = tuple(sorted((each.width, each.estimate.value) for each in resolved))
    least = 1 + max(
        (each.width for each in forecasts if each.estimate.lower > tolerance), default=0
    )
    enough = [each.width for each in forecasts if each.estimate.upper <= tolerance]

    def merit(forecast: Forecast) -> tuple[bool, float, int]:
        found = answers[forecast]
        low, high = found.range or (MAX_WIDTH, MAX_WIDTH)
        # A forecast says nothing of what lies below a narrower network that meets the tolerance.
        met = [each.width for each in resolved if each.estimate.value <= tolerance]
        passes_another = (
            max(found.estimated or math.inf, min(met, default=math.inf)) < forecast.width
        )
        is_refuted = passes_another or (found.estimated or least) < least
        return is_refuted, (high or math.inf) / low, -low

    if answers := {each: _forecast_width(each, resolved, tolerance) for each in resolved}:
        found = answers[min(resolved, key=merit)]
    elif met := min((each for each in enough if each >= least), default=None):
        found = Width(met, (1, met), "The least width that was measured to meet the tolerance.")
    else:
        found = Width(None, (1, None), "No distance stands out from its noise. Raise effort.")
    if not found.range:
        return found._replace(curve=curve)
    low, high = max(found.range[0], least), found.range[1] or math.inf
    # Below the answer, a width that is wide enough lies in a dip, and limits nothing.
    served = [each for each in enough if each >= max(found.estimated or 0, low)]
    high = min([high if high >= low else math.inf, *served])
    estimated = found.estimated and max(found.estimated, low)
    return Width(estimated, (low, int(high) if high < math.inf else None), found.method, curve)


def _forecast_width(forecast: Forecast, resolved: list[Forecast], tolerance: float) -> Width:
    drift, others = forecast.drift, [each for each in resolved if each.width != forecast.width]
    is_doubted, levelled = drift != Drift(), None
    if is_doubted and others:
        other = min(others, key=lambda each: abs(_span(each, forecast) - math.log(STRIDE)))
        narrow, wide = sorted((forecast, other), key=lambda each: each.width)
        drift = _measured_drift(narrow, wide).including(drift)
        if _has_levelled_off(narrow, wide, resolved) and wide.estimate.value > tolerance:
            levelled = f"The distance hardly falls from width {narrow.width:,} to {wide.width:,}."

    below = forecast.drift_below[:2]
    if narrower := [each for each in others if each.width < forecast.width]:
        below = (0.0, 1 - _rate(max(narrower, key=lambda each: each.width), forecast))

    def crossing(factor: float, edge: Callable[[Iterable[float]], float] | None) -> int | None:
        """Of the forecast itself, or of the `edge` of its band that min or max picks."""

        def distance(width: int) -> float:
            exponents = [*drift[:2], *(below if width < forecast.width else ())]
            growths = ((width / forecast.width) ** each for each in exponents)
            growth = edge(growths) if edge else (width / forecast.width) ** drift.likely
            return factor * forecast.value(width) * growth

        return _last_crossing(distance, tolerance, forecast.width)

    estimated = None if levelled else crossing(1, None)
    near = forecast.near(estimated or MAX_WIDTH)
    shrink, grow = (
        (near.lower / near.value, near.upper / near.value) if near.value else (0, math.inf)
    )
    low, high = crossing(shrink / (1 + _SLACK), min), crossing(grow, max)
    if not estimated:
        return Width(None, (low, None) if low else None, levelled or forecast.why_none())
    method = f"From the distance at width {forecast.width:,}"
    if is_doubted and others:
        method += f", and the rate at which it falls between that and {other.width:,}"
    elif is_doubted:
        method, high = f"{method} alone, so the rate is not known", None
    ends = min(low or 1, estimated), high and max(high, estimated)
    return Width(estimated, ends, f"{method}; not a bound.")


def _last_crossing(distance: Callable[[int], float], tolerance: float, own: int) -> int | None:
    """Past a dip the curve is concave in logarithms, so secants from above skip no crossing."""
    if not distance(MAX_WIDTH) <= tolerance:
        return None
    far = min(_FAR * own, MAX_WIDTH)
    return least_width(distance, tolerance, far * distance(far) / tolerance, _SLACK)


def _span(first: Forecast, second: Forecast) -> float:
    return abs(math.log(first.width / second.width))


def _rate(narrow: Forecast, wide: Forecast) -> float:
    """p, if the distance falls as width^−p between the two."""
    return math.log(narrow.estimate.value / wide.estimate.value) / _span(narrow, wide)


def _measured_drift(narrow: Forecast, wide: Forecast) -> Drift:
    """From how far the `wide` measurement is from what the `narrow` one forecast."""
    forecast = max(narrow.value(wide.width), 1e-300)
    drift = math.log(wide.estimate.value / forecast) / _span(narrow, wide)
    errors = (each.estimate.upper / each.estimate.value - 1 for each in (narrow, wide))
    margin = math.hypot(*errors) / _span(narrow, wide)
    # A drift may be passing or may last, so the estimate takes half of it, and the range both.
    return Drift(drift - margin, drift + margin, drift / 2 if abs(drift) > margin else 0.0)


def _has_levelled_off(narrow: Forecast, wide: Forecast, resolved: list[Forecast]) -> bool:
    """A slow fall that was forecast is the way out of a dip, and so is one that later quickens."""
    is_widest = wide.width == max(each.width for each in resolved)
    is_slow = _rate(narrow, wide) < _LEAST_RATE
    return is_widest and is_slow and _measured_drift(narrow, wide).likely > _LEAST_RATE
