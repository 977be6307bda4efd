"""The width at which the posterior comes within a tolerance of its limit, to first order."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.planning.planner import Forecast, width_from
from widelimit._distance.planning.search import ANY_WIDTH, Width
from widelimit._finite.conditioning import first_order
from widelimit._finite.conditioning.posterior import FinitePosterior, relative_distances
from widelimit._finite.conditioning.sensitivity import posterior_spreads
from widelimit._support.estimate import CONFIDENCE, Estimate
from widelimit._support.parallel import Runner


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Expanded(Forecast):
    sampled: tuple[float, float, float]  # c, and the ends of its range.
    parameter: float

    def near(self, width: int) -> Estimate:
        ends = first_order.widened(np.array(self.sampled), self.parameter / width).tolist()
        return Estimate.between(ends[0], ends[1], ends[2], "extrapolated", "")


def posterior_width(
    fitted: FinitePosterior, x_test: ArrayLike, tolerance: float, runner: Runner
) -> Width:
    """Where the `rms` of `FinitePosterior.distance` falls to `tolerance`. No network is drawn.

    To first order the distance is c/n and the expansion parameter is e/n, so one run at n = 1
    serves every width.
    """
    net = fitted._problem.net
    if not net.hidden:
        return ANY_WIDTH._replace(method="With no hidden layer the posterior is the limit's.")
    first_order.require_expandable(net, "Measure the distance at a few widths.")
    narrowest = dataclasses.replace(net, hidden=(1,) * len(net.hidden))
    method = dataclasses.replace(fitted._problem, net=narrowest).with_parameter(runner)
    tests = fitted._limit_at(x_test, runner)[1]
    _, overall, _ = relative_distances(method, tests, CONFIDENCE, runner)
    overall[1:] = posterior_spreads(method, tests.x, runner)[0].ends(*overall[1:])
    value, lower, upper = overall.tolist()
    holds = math.ceil(method.parameter / first_order.LARGEST_PARAMETER)
    most = max(math.ceil(upper / tolerance + method.parameter / 2), holds, 1)
    if not value:
        reason = "The noise of sampling hides the first-order correction. Raise the effort."
        return Width(None, (1, most), reason)
    if value / tolerance < holds:
        reason = f"The first-order correction holds only from a width of about {holds:,}."
        return Width(None, (1, most), reason)
    nominal = Estimate.between(value, 0, math.inf, "extrapolated", "")
    forecast = _Expanded(1, nominal, sampled=(value, lower, upper), parameter=method.parameter)
    found = width_from([forecast], tolerance)
    return found._replace(method="From the correction of order 1/width; not a bound.", curve=())
