"""The distance of a family's outputs from its limit, as a function of the width.

In the limit's units, a law with the mean m and the deviation σ, whose shape is w from the normal,
has W² = m² + (σ − 1)² + σ w². The first two terms are called the scale here.
"""

import abc
import dataclasses
import functools
import math
from typing import Literal, TypeAlias

import numpy as np

from widelimit._distance.marginals.contrasts import Contrasts
from widelimit._finite.families.extrapolation import FAR
from widelimit._support.checks import Array
from widelimit._support.estimate import Estimate, Kind, student_reach, unless_unresolved
from widelimit._support.jackknife import BATCHES, length_range
from widelimit._support.phrases import percent

LimitKind: TypeAlias = Literal["gaussian", "not gaussian", "vanishes", "diverges", "undecided"]

_ALIKE = 1.05  # Two distances within this factor need no explanation.
_UNRESOLVED = 4  # A range whose ends are further apart than this factor says little.
VANISHING_BIASES = "the biases shrink as the model widens, and have no part in the limit"


class Trend(abc.ABC):
    """How some contrasts approach their limit."""

    contrasts: Contrasts
    outputs: int = 1  # That they stand for.
    exponent: float  # The outputs go as this power of the width.
    is_power_known: bool = True  # Beyond the sampled widths.
    kind: LimitKind  # Once that power is divided out.
    obstacle: str = ""  # Unless the kind is "gaussian", a sentence that says why.
    cause: str = "the variances change with the width"  # Why σ is not 1.

    @abc.abstractmethod
    def scale(self, width: int) -> tuple[Array, Array, float]:
        """The replicates of σ and of m, and how far they may be off beyond their noise."""

    @abc.abstractmethod
    def shape(self, width: int) -> tuple[Array, float]:
        """w² for each contrast, and the standard error of the root of their mean."""


@dataclasses.dataclass(frozen=True, eq=False)
class FamilyCurve:
    trends: list[Trend]
    widths: tuple[int, ...]  # Those that were sampled. Nothing is known below the first.
    method: str

    @property
    def exponent(self) -> float:
        return max(each.exponent for each in self.trends)

    @property
    def obstacle(self) -> Trend | None:
        """A trend that does not plainly tend to a Gaussian, if there is one."""
        others = (each for each in self.trends if each.kind != "gaussian")
        return max(others, key=lambda each: each.kind == "not gaussian", default=None)

    @property
    def limit_kind(self) -> LimitKind:
        if not all(each.is_power_known for each in self.trends):
            return "undecided"
        return kind_of_limit(self.exponent, self.obstacle.kind if self.obstacle else "gaussian")

    def at(self, width: int) -> Estimate:
        return self._both(min(max(width, self.widths[0]), FAR))[0]

    def shape_at(self, width: int) -> Estimate:
        """The distance from the Gaussian of that width's own mean and variance."""
        return self._both(min(max(width, self.widths[0]), FAR))[1]

    def difference_at(self, width: int) -> str:
        """A sentence on what sets the distance apart from that of the shape, if anything does."""
        if self.at(width).lower <= _ALIKE * self.shape_at(width).upper:
            return ""
        trend = max(self.trends, key=lambda each: np.square(each.scale(width)[0][0] - 1).mean())
        deviations, means = (each[0] for each in trend.scale(width)[:2])
        if trend.contrasts.mean(means**2) > trend.contrasts.mean((deviations - 1) ** 2):
            return "at this width the mean is not yet the limit's"
        factor = math.exp(trend.contrasts.mean(np.log(np.maximum(deviations, 1e-300))))
        size = _in_words(factor)
        return f"at this width the standard deviation is {size} the limit's: {trend.cause}"

    @functools.cached_property
    def _known(self) -> dict[int, tuple[Estimate, Estimate]]:
        return {}

    def _both(self, width: int) -> tuple[Estimate, Estimate]:
        if width not in self._known:
            self._known[width] = self._measure(width)
        return self._known[width]

    def _measure(self, width: int) -> tuple[Estimate, Estimate]:
        total, reach = sum(each.outputs for each in self.trends), student_reach(BATCHES)
        gaps, sums = [], np.zeros(6)  # Mean squares over the outputs, which are named below.
        for trend in self.trends:
            share, contrasts = trend.outputs / total, trend.contrasts
            (deviations, means, doubt), (costs, error) = trend.scale(width), trend.shape(width)
            roots = np.sqrt(share * contrasts.counts / contrasts.counts.sum())
            gaps += [(deviations - 1) * roots, means * roots]
            squares = means[0] ** 2 + (deviations[0] - 1) ** 2 + deviations[0] * costs
            mean_costs = contrasts.mean(np.array([costs, deviations[0] * costs]))
            of_rows = [share * contrasts.sampling_variance(each) for each in (costs, squares)]
            sums += share * np.array([*mean_costs, error**2, doubt**2, *of_rows])
        # w and √σ w; the errors of w and of the scale; and what sampling rows adds to w² and W².
        own, stretched, error, doubt, own_rows, of_rows = np.sqrt(np.maximum(sums, 0)).tolist()
        kind: Kind = "sampled" if width in self.widths else "extrapolated"
        shape = Estimate.sampled(own, math.hypot(error, _of_root(own, own_rows)), BATCHES, kind)
        shape_method = f"{self.method}; from the Gaussian of its own mean and variance"

        scale, least, most = length_range(np.concatenate(gaps, axis=1))
        value = math.hypot(scale, stretched)
        margin = reach * error * (stretched / own if own else 1)
        lower = math.hypot(max(least - doubt, 0), max(stretched - margin, 0))
        upper = math.hypot(most + doubt, stretched + margin)
        below, above = (
            math.hypot(each, reach * _of_root(value, of_rows))
            for each in (value - lower, upper - value)
        )
        lower, upper = max(value - below, 0.0), value + above
        kind = unless_unresolved(kind, lower if upper <= _UNRESOLVED * lower else 0)
        error = max(below, above) / reach
        found = Estimate(value, lower, upper, error, kind, self.method)
        return found, shape._replace(method=shape_method)


def kind_of_limit(exponent: float, otherwise: LimitKind) -> LimitKind:
    if not exponent:
        return otherwise
    return "vanishes" if exponent < 0 else "diverges"


def _in_words(factor: float) -> str:
    """For a sentence that goes on with "the limit's"."""
    if factor < 0.5:
        return f"{percent(factor)} of"
    if factor < 1.1:
        return f"{percent(abs(factor - 1))} {'below' if factor < 1 else 'above'}"
    return f"{float(f'{factor:.3g}'):,g} times" if factor < 1e5 else "over 100,000 times"


def _of_root(root: float, error: float) -> float:
    """The error of a `root`, from that of its square."""
    return math.sqrt(root**2 + error) - root
