"""How much work a call may do.

Each algorithm has a formula for its own cost, in nanoseconds on one core. The amount of sampling
follows from that formula and never from a clock, so one seed gives one result on any machine.
"""

import dataclasses
import math

from widelimit._support import checks
from widelimit._support.errors import ResourceError
from widelimit._support.parallel import Runner

MAX_EFFORT = 10_000
_MOST_HOURS = 4  # Of one core, for one call.
_CLUSTER_FACTOR = 1000  # An executor may stand for a cluster, so it is allowed this much more.
_HOUR = 3.6e12


def checked_effort(effort: float) -> float:
    return checks.real(effort, "effort", above=0, below=MAX_EFFORT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """What a method spends on its draws at effort 1. All but `least` grows with the effort."""

    nanoseconds: float
    least: int = 1  # With fewer draws the method does not work.
    most: float = math.inf  # A small problem stops here, and leaves the rest of the time unspent.
    overrun: float = 10  # The least draws may cost this many times the budget.

    def affordable(self, cost: float, effort: float = 1.0, share: float = 1.0) -> float:
        """The draws, at `cost` each, that a `share` of the budget pays for."""
        return effort * min(share * self.nanoseconds / cost, self.most)

    def draws(self, cost: float, effort: float, share: float = 1.0) -> int:
        return max(round(self.affordable(cost, effort, share)), self.least)

    def least_effort(self, cost: float, share: float = 1.0) -> float:
        """0 if effort 1 pays for the least draws, since a lower effort only asks for haste."""
        needed = self.least / (self.overrun * self.affordable(cost, 1.0, share))
        return needed if needed > 1 else 0.0


def require_effort(needed: float, effort: float, what: str, remedy: str) -> None:
    """`what` starts the message, and `remedy`, which has no full stop, ends it."""
    if effort < needed:
        more = f", or raise effort to {math.ceil(needed)}" if needed + 1 < MAX_EFFORT else ""
        raise ResourceError(f"{what} is too large to sample at effort={effort:g}. {remedy}{more}.")


def require_time(nanoseconds: float, what: str, remedy: str, runner: Runner) -> None:
    """Refuses work that would not end. `what` starts the message and `remedy` ends it."""
    limit = _MOST_HOURS * (1 if runner.executor is None else _CLUSTER_FACTOR)
    if (hours := nanoseconds / _HOUR) > limit:
        rounded = float(f"{hours:.2g}")
        raise ResourceError(
            f"{what} would take about {rounded:,.0f} core-hours, and the limit for one call is "
            f"{limit:,}. {remedy}"
        )
