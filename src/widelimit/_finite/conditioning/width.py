"""The width at which the posterior comes within a tolerance of its limit, to first order."""

import dataclasses
import math

from numpy.typing import ArrayLike

from widelimit._finite.conditioning import first_order
from widelimit._finite.conditioning.posterior import FinitePosterior, relative_distances
from widelimit._support import checks
from widelimit._support.parallel import Runner
from widelimit._support.results import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class PosteriorWidth(Result):
    """A width for every hidden layer, with a range. `caveat` says why not to trust it, if so."""

    estimated: int
    lower: int
    upper: int
    caveat: str | None


def posterior_width(
    fitted: FinitePosterior,
    x_test: ArrayLike,
    tolerance: float,
    runner: Runner,
    confidence: float = 0.99,
) -> PosteriorWidth:
    """Where the `rms` of `FinitePosterior.distance` falls to `tolerance`. No network is drawn.

    To first order the distance is c/n and the expansion parameter is e/n, so one run at n = 1
    serves every width. The range is where either end of the distance's interval meets `tolerance`.
    """
    tolerance = checks.real(tolerance, "tolerance", above=0)
    net = fitted._problem.net
    first_order.require_expandable(net, "Measure the distance at a few widths.")
    narrowest = dataclasses.replace(net, hidden=(1,) * len(net.hidden))
    method = dataclasses.replace(fitted._problem, net=narrowest).with_parameter(runner)
    _, overall, _ = relative_distances(
        method, fitted._limit_at(x_test, runner)[1], confidence, runner
    )
    middle, least, most = overall / tolerance
    # These invert `first_order.widened`.
    least, most = (
        least - method.parameter,
        (most + math.sqrt(most * (most + 2 * method.parameter))) / 2,
    )
    estimated, lower, upper = (max(1, math.ceil(each)) for each in (middle, least, most))
    caveat = None
    if method.parameter > first_order.LARGEST_PARAMETER * estimated:
        holds = math.ceil(method.parameter / first_order.LARGEST_PARAMETER)
        caveat = f"The first-order correction holds only from a width of about {holds:,}."
        if not middle:
            caveat = "The noise of sampling hides the first-order correction. Raise the effort."
        lower, upper = 1, max(upper, holds)
    return PosteriorWidth(estimated=estimated, lower=lower, upper=upper, caveat=caveat)
