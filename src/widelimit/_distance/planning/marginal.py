"""The width at which one output, or one difference, is within a tolerance of its limit."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from widelimit._distance.marginals.answer import Marginal, measure_marginal
from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.modules import affordable_draws
from widelimit._distance.planning.planner import Drift, Forecast, Search, plan_width
from widelimit._distance.planning.search import ANY_WIDTH, Width, exact_width
from widelimit._finite.subject import Subject
from widelimit._networks.graph.patterns import has_default_biases
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.errors import InputError
from widelimit._support.estimate import Estimate

_SLACK_ON_MANY_ROWS = 0.004  # They take many quadratures, so their search stops a little sooner.
# Where variances may change with the width, a forecast can be off by 7% for each doubling.
_CHANGING_VARIANCES = Drift(-0.1, 0.1)
_ENOUGH_DRAWS = 400  # Of a module, at effort 1.
_NARROWEST_MODULE = 8  # Narrower ones often lack the heads or groups of their family.
_LONGEST_STEP = 64  # From one measured width to the next.


def marginal_width(
    subject: Subject,
    of: str,
    tolerance: float,
    effort: float,
    seed: int,
    own: Marginal | None = None,
) -> Width:
    """`own` is the subject's distance, if the caller has it."""
    network = subject.network
    if network and network.is_uneven:
        subject, own = subject.at_width(subject.width or 1), None
    estimate, measurement = own or measure_marginal(subject, of, effort, seed)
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
        return exact_width(exact, tolerance, subject.width * estimate.value / tolerance, slack)
    if not network:
        return plan_width(_UnknownFamily(subject, of, effort, seed, measurement), tolerance)
    if has_default_biases(network.graph):
        found = plan_width(_DefaultBiases(subject, of, effort, seed, measurement), tolerance)
        remark = " The biases shrink with the width, as PyTorch's default ones do."
    else:
        search = _FixedVariances(subject, of, effort, seed, measurement)
        found, remark = plan_width(search, tolerance), " The weight and bias variances are kept."
        found = found._replace(curve=search.curve(found.estimated or _LONGEST_STEP * subject.width))
    if not found.estimated:
        return found
    return found.fitted(network.fitting_width)._replace(method=found.method + remark)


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

    def why_none(self) -> str:
        laws = self.measurement.laws
        if not laws or laws.biases == "gaussian" or not self.measurement.bias.any():
            return super().why_none()
        return (
            f"As the network widens it tends to {100 * self.value(MAX_WIDTH):.2g}% from the "
            f"Gaussian, because its last layer's bias is {laws.biases}. With a Gaussian one, it "
            "would tend to 0."
        )


class _MarginalSearch(Search):
    """Measures the marginal distance of a subject at further widths."""

    drift = Drift()
    further_effort = 1.0  # For each further width, as a share of the effort.

    def __init__(self, subject: Subject, of: str, effort: float, seed: int, own: Measurement):
        self.subject, self.of, self.effort, self.seed = subject, of, effort, seed
        self.measurements = [own]
        super().__init__([subject.width or 1], [self.forecast(own)])

    def forecast(self, measured: Measurement) -> Forecast:
        return _SampledLaw(
            measured.width, measured.at(measured.width), self.drift, measurement=measured
        )

    def below(self, wanted: int) -> int:
        """A forecast holds best for wider networks, so the measurement is made a little lower."""
        assert self.subject.network
        return self.subject.network.fitting_width(max(wanted * 3 // 4, 1))

    def measure(self, width: int) -> None:
        resized, effort = self.subject.at_width(width), self.further_effort * self.effort
        if measured := measure_marginal(resized, self.of, effort, self.seed).measurement:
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


class _UnknownFamily(_MarginalSearch):
    """Nothing is known of them but what sampling shows."""

    rounds = 2
    drift = _CHANGING_VARIANCES
    further_effort = 0.6

    def forecast(self, measured: Measurement) -> Forecast:
        """The last bias shrinks as PyTorch's default does, unless two widths show that it stays."""
        first, last, shrinks = self.measurements[0], self.measurements[-1], True
        if first is not last and first.bias_deviation and last.bias_deviation:
            change = math.log(first.bias_deviation / last.bias_deviation)
            shrinks = change / math.log(last.width / first.width) > 0.25  # The default's is 1/2.
        if shrinks:
            measured = dataclasses.replace(measured, biases_shrink_from=measured.width)
        return super().forecast(measured)

    def reachable(self, wanted: int) -> int | None:
        """The width times a power of two, which stays a multiple of the heads or groups."""
        width = start = min(self.asked, key=lambda each: abs(math.log(each / wanted)))
        while 2 * width <= min(wanted, _LONGEST_STEP * start) and self._affords(2 * width):
            width *= 2
        while width > wanted and width % 2 == 0 and width >= 2 * _NARROWEST_MODULE:
            width //= 2
        return width

    @functools.cached_property
    def _affords(self) -> Callable[[int], bool]:
        return functools.cache(self._has_enough_draws)  # Each answer builds and runs modules.

    def _has_enough_draws(self, width: int) -> bool:
        own = self.measurements[0]
        if width > own.width and own.modules < _ENOUGH_DRAWS * self.effort:
            return False  # A wider module affords fewer still.
        try:
            return (
                affordable_draws(self.subject.at_width(width).net, self.subject.x) >= _ENOUGH_DRAWS
            )
        except InputError:  # The module does not exist at that width, or is too large to build.
            return False

    def measure(self, width: int) -> None:
        try:
            super().measure(width)
        except InputError:  # Likewise.
            return
        self.forecasts[0] = self.forecast(self.measurements[0])
