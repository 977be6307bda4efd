"""The width at which all rows together are within a tolerance of their limit."""

import math
from collections.abc import Iterator

from widelimit._distance.bounds import bound_from, spectra_of
from widelimit._distance.joint.effort import plan_sampling
from widelimit._distance.joint.estimates import estimate_distance, exact_rows
from widelimit._distance.joint.true_distance import (
    Distance,
    joint_distance,
    joint_spread,
    require_bracket,
)
from widelimit._distance.planning.planner import Forecast, Search, plan_width
from widelimit._distance.planning.search import ANY_WIDTH, Width, exact_width
from widelimit._finite.subject import NetworkSubject
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.errors import FloatRangeError, NotCoveredError, ResourceError
from widelimit._support.estimate import Estimate

_SLACK = 0.02  # The estimate for several inputs is no more accurate than this.
_FIRST_WIDTH = 32  # Cheap to sample, and near enough to the rate 1/width to point at the answer.
_LEAST_AFFORDED_WIDTH = 8
_MOST_SAMPLED_WIDTH = 2**20
# The estimate's relative variance is in proportion to width / draws, so wider needs more draws.
_DRAWS_PER_UNIT = 24
_NEAR_ENOUGH = 1.5  # An answer within this factor of a sampled width is not sampled again.


def joint_widths(
    subject: NetworkSubject, tolerance: float, effort: float, seed: int, own: Distance | None = None
) -> tuple[Width, Width]:
    """The estimated width, and the guaranteed one. `own` is the subject's distance, if known."""
    if subject.width is None or not subject.size:
        why = "its output is zero" if subject.width else "it has no hidden layer"
        method = f"The network equals its limit, since {why}: any width serves."
        return (ANY_WIDTH._replace(method=method),) * 2
    proven = _guaranteed(subject, tolerance)
    if subject.stack:
        found = _of_stack(subject, tolerance, seed)
    else:
        require_bracket(len(subject.x), 2)
        search = _SampledEstimates(subject, effort, seed)
        found = plan_width(search, tolerance).fitted(subject.fitting_width)
        own = own or joint_distance(subject.at_width(search.asked[-1]), effort, seed)
    if proven.estimated and proven.estimated < (found.estimated or math.inf):
        found = proven._replace(method="The guaranteed width, which is below the estimate.")
    if not (width := found.estimated):
        return found._replace(range=None), proven
    # The true distance over its estimate, at least and at most, is carried on as 1/width.
    if (subject.stack and len(subject.x) == 1) or (own and not own.value):
        least, most = 1.0, 1.0
    elif own:
        least, most = own.lower / own.value, own.upper / own.value
    else:  # The rows' exact distances give a lower bound, and only the proof an upper one.
        rows, _ = exact_rows(subject.at_width(width))
        least, most = math.hypot(*rows) / (tolerance * subject.size), math.inf
    high = min(width * most, proven.estimated or math.inf)
    low = max(math.floor(width * min(least, 1)), 1)
    ends = low, math.ceil(high) if high <= MAX_WIDTH else None
    if own and not (subject.stack and len(subject.x) == 1):  # A bracket has the variances' errors.
        return found._replace(range=ends), proven
    return found._replace(range=joint_spread(subject, effort).widths(ends)), proven


def _of_stack(subject: NetworkSubject, tolerance: float, seed: int) -> Width:
    assert subject.stack
    # About right for ReLU and too wide for most others, which is the cheap side to start from.
    start = 2 * len(subject.stack.hidden) * math.sqrt(subject.outputs) / tolerance
    slack = _SLACK if len(subject.x) > 1 else 0.0
    what = "estimated distance" if slack else "exact distance"
    found = exact_width(
        lambda n: estimate_distance(subject.at_width(n), seed), tolerance, start, slack, what
    )
    method = "The width at which the estimated distance meets the tolerance; not a bound."
    return found._replace(method=method) if found.estimated and slack else found


def _guaranteed(subject: NetworkSubject, tolerance: float) -> Width:
    try:
        spectra = spectra_of(subject)
    except (NotCoveredError, ResourceError, FloatRangeError) as refusal:
        return Width(None, None, str(refusal))

    def relative(width: int) -> float:
        return bound_from(spectra, "sharpest", [width] * len(spectra.unit)).relative

    return exact_width(relative, tolerance, MAX_WIDTH, what="proven bound")


class _SampledEstimates(Search):
    """The first-order estimate from sampled networks. It has no range, short of a whole bracket."""

    rounds = 2

    def __init__(self, subject: NetworkSubject, effort: float, seed: int) -> None:
        self.subject, self.effort, self.seed = subject, effort, seed
        super().__init__([self._affordable(_FIRST_WIDTH)], [])
        self.measure(self.asked[0])

    def wanted(self, found: Width) -> Iterator[int]:
        return filter(None, [found.estimated])

    def reachable(self, wanted: int) -> int | None:
        width = self._affordable(min(wanted, _MOST_SAMPLED_WIDTH))
        return None if 1 / _NEAR_ENOUGH < width / self.asked[-1] < _NEAR_ENOUGH else width

    def _affordable(self, width: int) -> int:
        while width > _LEAST_AFFORDED_WIDTH:
            resized = self.subject.at_width(self.subject.fitting_width(width))
            plan = plan_sampling(resized.graph, len(resized.x), self.effort)
            if plan.batches * plan.members >= _DRAWS_PER_UNIT * width:
                break
            width = max(width * 2 // 3, _LEAST_AFFORDED_WIDTH)
        return self.subject.fitting_width(width)

    def measure(self, width: int) -> None:
        """The last measurement is the nearest to the answer, so it takes the others' place."""
        value = estimate_distance(self.subject.at_width(width), self.seed, self.effort)
        self.forecasts = [Forecast(width, Estimate.between(value, 0, math.inf, "extrapolated", ""))]
