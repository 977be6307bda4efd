"""A report in progress: its settings, its notes, and the parts that several questions need."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.joint.true_distance import Distance, joint_distance
from widelimit._distance.planning.joint import joint_widths
from widelimit._distance.planning.public import RequiredWidth, as_required
from widelimit._finite.conditioning import FinitePosterior, finite_posterior
from widelimit._finite.conditioning.first_order import LARGEST_PARAMETER, is_expandable
from widelimit._finite.subject import NetworkSubject, Subject
from widelimit._studies.report.targets import Targets, choose_targets
from widelimit._support import errors

# The bracket would take most of a minute, and the other parts grow with the rows too.
_MANY_ROWS, _SHARE_ON_MANY_ROWS = 1000, 0.5
FEW_ROWS = 12  # On more, ranges are seldom narrower than a reader can use.
_FIRST_EFFORT = 0.25  # On few rows, it usually gives a readable bracket,
_READABLE_BRACKET = 0.2  # whose ends differ by at most this share.
NOISE_VARIANCE = 0.1  # Of the posterior, on standardised targets.
_POSTERIOR_EFFORT, _LEAST_POSTERIOR_EFFORT = 0.4, 0.25  # Shorter chains seldom converge.
OTHER_WIDENING = (
    "Its width is found only where the hidden layers have the model's width, and the size of the "
    "outputs does not change with it."
)
# After these a report goes on without the part. Any other error is the user's to mend.
PASSED_OVER = (
    errors.NotCoveredError,
    errors.ResourceError,
    errors.ConvergenceError,
    errors.FloatRangeError,
    errors.MissingExtraError,
)

Part = TypeVar("Part")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    subject: Subject  # On the rows that the report uses.
    whole: Subject  # On all the rows that were given, as the `target` is.
    target: NDArray[Any] | None
    tolerance: float
    effort: float
    seed: int
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def sharpness(self) -> float:
        """How much narrower than a reader needs the ranges are to be. An effort above 1 asks so."""
        return math.sqrt(max(self.effort, 1))

    def attempt(self, name: str, compute: Callable[..., Part], *arguments: Any) -> Part | None:
        """None if the part cannot be had, with a note that says why."""
        try:
            return compute(*arguments)
        except PASSED_OVER as reason:
            self.notes.append(f"No {name}. {reason}")
            return None

    @functools.cached_property
    def distance(self) -> Distance | None:
        if not (network := self.subject.steady):
            return None
        effort = self.effort * (_SHARE_ON_MANY_ROWS if len(network.x) > _MANY_ROWS else 1)
        return self.attempt("joint distance", self._bracket, network, effort)

    def _bracket(self, network: NetworkSubject, effort: float) -> Distance:
        first = _FIRST_EFFORT * self.sharpness**2
        if network.stack and len(network.x) <= FEW_ROWS and 2 * first <= effort:
            found = joint_distance(network, first, self.seed)
            if found.upper - found.lower <= _READABLE_BRACKET / self.sharpness * found.lower:
                return found
        return joint_distance(network, effort, self.seed)

    @functools.cached_property
    def required_width(self) -> RequiredWidth | None:
        if not self.distance:
            return None
        if not self.subject.widens_as_steady:
            self.notes.append(f"No width for all rows together. {OTHER_WIDENING}")
            return None
        settings = self.tolerance, self.effort, self.seed
        widths = self.attempt("width", joint_widths, self.subject.steady, *settings, self.distance)
        return widths and as_required(*widths, self.tolerance, "joint")

    @functools.cached_property
    def targets(self) -> Targets | None:
        if self.target is None:
            return None
        return self.attempt(
            "distance after data", choose_targets, self.whole, self.target, self.seed
        )

    @functools.cached_property
    def conditioned(self) -> tuple[FinitePosterior, list[int]] | None:
        return self.targets and self.attempt("distance after conditioning", self._fit, self.targets)

    def _fit(self, targets: Targets) -> tuple[FinitePosterior, list[int]]:
        """The distance grows with the rows, so all are used if the quickest method holds."""
        if not (network := self.whole.steady):
            raise errors.NotCoveredError(
                "It needs a plain stack of dense layers, with Gaussian weights whose variances do "
                "not change with the width."
            )
        effort = max(_POSTERIOR_EFFORT * self.effort, _LEAST_POSTERIOR_EFFORT)
        options: dict[str, Any] = {
            "noise_variance": NOISE_VARIANCE,
            "effort": effort,
            "rng": self.seed,
        }
        options |= vars(network.runner)

        def fit(rows: list[int], method: str) -> FinitePosterior:
            x, y = network.x[rows], targets.y[rows]
            return finite_posterior(network.net, x, y, method=method, **options)

        rows, few = targets.others, list(targets.subset.conditioned)
        if len(rows) > len(few) and _may_expand(network.on_rows(rows)):
            with warnings.catch_warnings(action="ignore", category=errors.AccuracyWarning):
                fitted = fit(rows, "first_order")
            if fitted.converged:
                return fitted, rows
        return fit(few, "auto"), few


def _may_expand(subject: NetworkSubject) -> bool:
    """The expansion parameter is at least about the degrees of freedom over the last width."""
    if not (net := subject.stack) or not (net.is_gaussian and net.hidden and is_expandable(net)):
        return False
    eigenvalues = subject.spectrum * subject.variances.sum() if subject.size else np.zeros(1)
    freedom = np.sum(eigenvalues / (eigenvalues + NOISE_VARIANCE))
    return bool(freedom - 2 <= LARGEST_PARAMETER * net.hidden[-1])
