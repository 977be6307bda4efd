"""How finely laws are kept, and how much work that may take."""

import dataclasses
import math

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.errors import ResourceError

# Work is counted in points handled, some five million a second, so that it is the same anywhere.
_MOST_WORK = 1.5e8  # At six points. It grows with them, so that refining is rarely refused.
_MOST_AT_ONCE = 2e7
_STEP_WORK = 2000  # Fitted: the interpreter's time for one step.


@dataclasses.dataclass
class Resolution:
    """Every cut-off tightens with `points`, so results at two values show the whole error."""

    points: int  # In each panel.
    p: float
    outputs: int
    work: float = 0.0

    @property
    def margin(self) -> float:
        """Events rarer than exp(-margin) are dropped. A high p looks further into the tails."""
        return 16 + 3 * self.points + 3 * self.p

    @property
    def widest_panel(self) -> float:
        """In log variance: the widest panel on which the weight A^(p/2) is still resolved."""
        return min(8 + self.p / 32, 32) / self.p

    def panel(self, spread: float) -> float:
        """The width of a panel in log variance, for a law with this deviation.

        Given the variance, the output's log norm has deviation about 1/√outputs, which smooths out
        finer detail. Where that is far below `spread`, the spread itself sets the scale.
        """
        coarse = min(spread, 1) * 3 / self.points
        return min(1, self.widest_panel, max(5 / math.sqrt(self.outputs), coarse))

    def panels(self, u: Array, spread: float) -> Array:
        """The panel of each log ratio. Panels widen away from 0, where there is less mass."""
        width = self.panel(spread)
        graded = np.minimum(u, 4 * (self.widest_panel / width - 1))
        position = np.copysign(4 / width * np.log1p(np.abs(graded) / 4), graded)
        return np.rint(position + (u - graded) / self.widest_panel)

    def spend(self, points: int) -> None:
        """Count one step on so many points, before they are allocated."""
        self.work += points + _STEP_WORK
        self.foresee(0 if points < _MOST_AT_ONCE else math.inf)

    def foresee(self, work: float) -> None:
        """Refuse now if this much more work would pass the limit."""
        if self.work + work > _MOST_WORK * (self.points / 6) ** 4:
            raise ResourceError(
                "The exact distance would take minutes: the network is too deep for its "
                "width, or p is too high. Use fewer or wider layers, a lower p, or "
                "empirical_distance."
            )
