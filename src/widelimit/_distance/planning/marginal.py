"""The width at which one output, or one difference, is within a tolerance of its limit."""

import dataclasses
import functools
import math

import numpy as np

from widelimit._distance.marginals.answer import Marginal, measure_marginal, rough_marginal
from widelimit._distance.marginals.curve import FamilyCurve
from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.planning.planner import Drift, Forecast, Search, plan_width, width_on_curve
from widelimit._distance.planning.search import ANY_WIDTH, Width, exact_width
from widelimit._finite.families.extrapolation import FAR
from widelimit._finite.subject import Subject
from widelimit._finite.variance_errors import widths_of, without_variance_errors
from widelimit._networks.graph.patterns import has_default_biases
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.estimate import Estimate
from widelimit._support.phrases import option, percent

_SLACK_ON_MANY_ROWS = 0.004  # They take many quadratures, so their search stops a little sooner.
# Where variances may change with the width, a forecast can be off by 7% for each doubling.
_CHANGING_VARIANCES = Drift(-0.1, 0.1)
_NARROWER_TRIES = 3
_LONGEST_STEP = 64  # From one measured width to the next.


def marginal_width(
    subject: Subject,
    of: str,
    tolerance: float,
    effort: float,
    seed: int,
    own: Marginal | None = None,
    enough: float = 0.0,
) -> Width:
    """`own` is the subject's distance, if the caller has it. `enough` is `measure_marginal`'s."""
    found = _width(without_variance_errors(subject), of, tolerance, effort, seed, own, enough)
    rough = functools.partial(rough_marginal, of)
    return found._replace(range=widths_of(subject, found.estimated, found.range, rough, effort))


def _width(
    subject: Subject,
    of: str,
    tolerance: float,
    effort: float,
    seed: int,
    own: Marginal | None,
    enough: float,
) -> Width:
    network = subject.network
    if network and network.is_uneven:
        subject, own = subject.at_width(subject.width or 1), None
    own = own or measure_marginal(subject, of, effort, seed, enough)
    if own.curve:
        return _of_family(subject, of, tolerance, effort, seed, own.curve)
    estimate, measurement = own.estimate, own.measurement
    if not measurement and not estimate.value:
        return ANY_WIDTH._replace(method="The distance is 0 at any width.")
    if subject.width is None:
        if estimate.value > tolerance:
            return Width(None, None, "The network has no hidden layer to widen.")
        return ANY_WIDTH._replace(
            method="The network has no hidden layer, and meets the tolerance."
        )
    if not measurement:

        def exact(width: int) -> float:
            return measure_marginal(subject.at_width(width), of, effort, seed).estimate.value

        slack = _SLACK_ON_MANY_ROWS if len(subject.x) > 1 else 0.0
        start = subject.width * estimate.value / tolerance
        return exact_width(exact, tolerance, start, slack).fitted(subject.fitting_width)
    assert network
    if has_default_biases(network.graph):
        found = plan_width(
            _DefaultBiases(subject, of, effort, seed, measurement, enough), tolerance
        )
        remark = " The biases shrink with the width, as PyTorch's default ones do."
    else:
        search = _FixedVariances(subject, of, effort, seed, measurement, enough)
        found, remark = plan_width(search, tolerance), " The weight and bias variances are kept."
        found = found._replace(curve=search.curve(found.estimated or _LONGEST_STEP * subject.width))
    if not found.estimated:
        return found
    return found.fitted(network.fitting_width)._replace(method=found.method + remark)


def _of_family(
    subject: Subject, of: str, tolerance: float, effort: float, seed: int, curve: FamilyCurve
) -> Width:
    """Modules that convert are cheap to sample again, if the answer lies below the first sample."""
    found = width_on_curve(curve.at, curve.widths[0], tolerance)
    for _ in range(_NARROWER_TRIES if subject.limit else 0):
        least = curve.widths[0]
        if not found.range or found.range[0] > 1 or not found.estimated:
            break
        share = min(curve.at(least).value / tolerance, 1)
        narrower = subject.fitting_width(max(int(least * share * 3 / 4), 1))
        lower = narrower < least and measure_marginal(subject.at_width(narrower), of, effort, seed)
        if not lower or not lower.curve:
            break
        curve = lower.curve
        found = width_on_curve(curve.at, curve.widths[0], tolerance)

    widest = curve.widths[-1]
    end = max(found.estimated or _LONGEST_STEP * widest, widest, subject.width or 1)
    widths = sorted({round(each) for each in np.geomspace(curve.widths[0], end, 7)})
    known = (each for each in widths if math.isfinite(curve.at(each).upper))
    found = found._replace(curve=tuple((each, curve.at(each).value) for each in known))
    obstacle, far = curve.obstacle, curve.at(FAR)
    why = f" {obstacle.obstacle}" if obstacle else ""
    if found.estimated:
        method = (
            f"From modules of width {widest:,} and less, and their way to the limit; not a bound."
        )
        return found.fitted(subject.fitting_width)._replace(method=method, sampled_up_to=widest)
    if obstacle and obstacle.kind == "not gaussian" and far.value > tolerance / 2:
        level = f"near {percent(far.value)}" if far.value < 1 else "above 100%"
        return found._replace(method=f"The distance levels off {level}.{why}", floor=far.value)
    if obstacle and obstacle.kind == "undecided":
        return found._replace(method=obstacle.obstacle)
    more = why or f" Raise {option('effort')}."
    return found._replace(method=f"The samples do not show where the tolerance is met.{more}")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _SampledLaw(Forecast):
    """The sampled law of the last features gives the distance of any wider network."""

    measurement: Measurement
    holds_below = False

    @functools.cached_property
    def _values(self) -> dict[int, float]:
        return {}

    def value(self, width: int) -> float:
        sampled = max(width, self.width)
        if sampled not in self._values:
            self._values[sampled] = self.measurement.value_at(sampled)
        return self._values[sampled] * sampled / width

    def near(self, width: int) -> Estimate:
        return self.measurement.at(max(width, self.width))

    def floor(self) -> float | None:
        laws = self.measurement.laws
        stays = laws and laws.biases != "gaussian" and self.measurement.bias.any()
        return self.value(MAX_WIDTH) if stays and not self.measurement.biases_shrink_from else None

    def why_none(self) -> str:
        if not (floor := self.floor()) or not self.measurement.laws:
            return super().why_none()
        return (
            f"As the network widens the distance levels off near {percent(floor)}, because its "
            f"last layer's bias is {self.measurement.laws.biases}. With a Gaussian one, it would "
            "tend to 0."
        )


class _MarginalSearch(Search):
    """Measures the marginal distance of a subject at further widths."""

    drift = Drift()
    further_effort = 1.0  # For each further width, as a share of the effort.

    def __init__(
        self, subject: Subject, of: str, effort: float, seed: int, own: Measurement, enough: float
    ):
        self.subject, self.of, self.effort, self.seed = subject, of, effort, seed
        self.measurements, self.enough = [own], enough
        super().__init__([subject.width or 1], [self.forecast(own)])

    def forecast(self, measured: Measurement) -> Forecast:
        return _SampledLaw(
            measured.width, measured.at(measured.width), self.drift, measurement=measured
        )

    def below(self, wanted: int) -> int:
        """A forecast holds best for wider networks, so the measurement is made a little lower."""
        return self.subject.fitting_width(max(wanted * 3 // 4, 1))

    def measure(self, width: int) -> None:
        resized, effort = self.subject.at_width(width), self.further_effort * self.effort
        found = measure_marginal(resized, self.of, effort, self.seed, self.enough)
        if measured := found.measurement:
            self.measurements.append(measured)
            self.forecasts.append(self.forecast(measured))


class _FixedVariances(_MarginalSearch):
    """Networks whose weight and bias variances are the same at every width."""

    rounds = 3

    def reachable(self, wanted: int) -> int | None:
        """The sampler picks its own best width below the one asked for, so one wider try serves."""
        narrowest, is_first = min(each.width for each in self.forecasts), len(self.asked) == 1
        is_beyond = is_first and wanted > max(self.asked[0], 2 * narrowest)
        return self.below(wanted) if wanted < narrowest or is_beyond else None

    def curve(self, end: int) -> tuple[tuple[int, float], ...]:
        """A few points from the subject's width to `end`, each from the nearest forecast below."""
        widths = sorted({round(each) for each in np.geomspace(self.asked[0], end, 5)})
        forecasts = sorted(self.forecasts, key=lambda each: each.width)

        def value(width: int) -> float:
            below = [each for each in forecasts if each.width <= width]
            return (below[-1] if below else forecasts[0]).value(width)

        return tuple((width, value(width)) for width in widths)


class _DefaultBiases(_MarginalSearch):
    """The limit changes with the width, so a forecast from afar is in doubt."""

    rounds = 4
    drift = _CHANGING_VARIANCES
    further_effort = 0.4

    def forecast(self, measured: Measurement) -> Forecast:
        # It may have sampled narrower networks, but with the biases of the width asked for.
        width = self.asked[-1] if len(self.measurements) > 1 else self.subject.width or 1
        shrinking = dataclasses.replace(measured, biases_shrink_from=width)
        return _SampledLaw(width, shrinking.at(width), self.drift, measurement=shrinking)

    def reachable(self, wanted: int) -> int:
        return self.below(wanted)
