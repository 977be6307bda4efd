"""The width at which the trained distance meets a tolerance, from measurements at a few widths."""

import dataclasses
import math

import numpy as np

from widelimit._distance.planning.planner import STRIDE, Drift, Forecast, Search, plan_width
from widelimit._distance.trained.effort import BUDGET, affordable
from widelimit._distance.trained.measure import DivergedError, measure
from widelimit._distance.trained.results import TrainedDistance, WidthRange
from widelimit._finite.training.descent import Descent
from widelimit._finite.training.trainer import Trainer
from widelimit._finite.variance_errors import Spread
from widelimit._networks.graph.patterns import is_gaussian
from widelimit._networks.laws import LAWS
from widelimit._networks.layers import MAX_WIDTH, Dense
from widelimit._support.errors import InputError
from widelimit._support.estimate import Estimate
from widelimit._support.floats import ratio

# Smooth networks approach the rate 1/width, but ReLU's mean can be as slow as 1/√width.
_DRIFT = Drift(0, 0.5)
_EFFORT_SHARE = 0.5  # Of the effort, for each further width.
_OVERRUN = 1.5
_NARROWEST = 4
_DIVERGED = Estimate(math.inf, math.inf, math.inf, math.inf, "unresolved")


def width_range(
    trainer: Trainer,
    descent: Descent,
    own: TrainedDistance,
    tolerance: float,
    effort: float,
    stream: np.random.SeedSequence,
    spread: Spread,
) -> WidthRange:
    """`own` is the measurement of the subject as it is, and `spread` that of its variances."""
    if trainer.subject.width is None:
        is_met = own.lower <= tolerance and not own.diverged
        reason = f"The network has no hidden layer, so {'any' if is_met else 'no'} width serves."
        return unmeasured(tolerance, 1 if is_met else None, reason)
    search = _TrainedWidths(trainer, descent, own, _EFFORT_SHARE * effort, stream)
    found = plan_width(search, tolerance)
    lower, upper = spread.widths(found.range, 1 - _DRIFT.most) or (MAX_WIDTH, None)
    points = {each.width: each.estimate for each in sorted(search.forecasts, key=lambda f: f.width)}
    remarks = [found.method, *search.refusals.values()]
    if diverged := [f"{width:,}" for width, each in points.items() if each is _DIVERGED]:
        remarks.append(f"Networks diverged at {', '.join(diverged)}, which counts as too narrow.")
    if upper is None:
        remarks.append("The measurements set no upper end.")
    return WidthRange(
        lower=lower,
        upper=upper,
        tolerance=tolerance,
        widths=tuple(points),
        distances=tuple(each.value for each in points.values()),
        standard_errors=tuple(each.standard_error for each in points.values()),
        method=" ".join(remarks),
    )


def unmeasured(tolerance: float, upper: int | None, reason: str) -> WidthRange:
    nothing: dict = {"widths": (), "distances": (), "standard_errors": ()}
    return WidthRange(lower=1, upper=upper, tolerance=tolerance, method=reason, **nothing)


def _most_floor(trainer: Trainer, descent: Descent) -> float:
    """A bound on what no width removes. A module may hold anything that does not widen."""
    network = trainer.subject.network
    if network and is_gaussian(network.graph):
        return 0.0
    if not network or not isinstance(last := network.graph.last.op, Dense):
        return math.inf
    # The last bias keeps its law, and training takes a share of it out of each output.
    limit = trainer.limit(descent)
    shares = ratio(last.bias_variance * (1 - limit.smoother.sum(axis=1)) ** 2, limit.variance)
    return LAWS[last._laws.biases].distance_from_normal * math.sqrt(shares.mean())


class _TrainedWidths(Search):
    rounds = points = 3

    def __init__(
        self,
        trainer: Trainer,
        descent: Descent,
        own: TrainedDistance,
        effort: float,
        stream: np.random.SeedSequence,
    ) -> None:
        self.trainer, self.descent, self.effort, self.stream = trainer, descent, effort, stream
        self.refusals: dict[int, str] = {}
        # A wider network must fit the budget, or else cost little more than the given one.
        self.least_draws = min(BUDGET.least, self._affordable(trainer) / _OVERRUN)
        width, network = trainer.subject.width or 1, trainer.subject.network
        super().__init__([width], [])
        self.most_floor = _most_floor(trainer, descent)
        if network and network.is_uneven:
            self.measure(width)
            self.rounds -= 1
        else:
            self._record(width, own)

    def _affordable(self, trainer: Trainer) -> float:
        return affordable(trainer.ensemble(self.descent), self.descent, self.effort)

    def reachable(self, wanted: int) -> int | None:
        """To three binary digits, since many architectures need a width with factors of 2."""
        widest = max(self.asked)
        wanted = min(max(wanted, min(_NARROWEST, *self.asked)), STRIDE * widest)
        unit = 2 ** max(wanted.bit_length() - 3, 0)
        width = wanted if wanted == STRIDE * widest else unit * round(wanted / unit)
        for each in (width, 2 * widest) if width > 2 * widest else (width,):
            try:
                networks = self._affordable(self.trainer.at_width(each))
            except InputError as refusal:  # As when attention's heads do not divide the width.
                self.refusals[each] = f"The width {each:,} was skipped: {refusal}"
                continue
            if each <= widest or networks >= self.least_draws:
                return each
        return None

    def measure(self, width: int) -> None:
        other = self.trainer.at_width(width)
        # The standard parameterization's NTK grows with the width, so the rate must follow it.
        scale = self.trainer.sharpness / other.sharpness if other.sharpness else 1.0
        scaled = dataclasses.replace(self.descent, learning_rate=self.descent.learning_rate * scale)
        try:
            self._record(width, measure(other, scaled, self.effort, self.stream.spawn(1)[0]).result)
        except DivergedError:
            self.forecasts.append(Forecast(width, _DIVERGED))

    def _record(self, width: int, found: TrainedDistance) -> None:
        estimate = _DIVERGED if found.diverged else found._estimate
        self.forecasts.append(Forecast(width, estimate, _DRIFT))
