"""A report in progress: its settings, its notes, and the parts that several questions need."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

from widelimit._distance.joint.true_distance import Distance, joint_distance
from widelimit._distance.planning.joint import joint_widths
from widelimit._distance.planning.public import RequiredWidth, as_required
from widelimit._finite.subject import Subject
from widelimit._studies.report.targets import Targets, choose_targets
from widelimit._support import errors

# The bracket would take most of a minute, and the other parts grow with the rows too.
_MANY_ROWS, _SHARE_ON_MANY_ROWS = 1000, 0.5
# After these a report goes on without the part. Any other error is the user's to mend.
_PASSED_OVER = (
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

    def attempt(self, name: str, compute: Callable[..., Part], *arguments: Any) -> Part | None:
        """None if the part cannot be had, with a note that says why."""
        try:
            return compute(*arguments)
        except _PASSED_OVER as reason:
            self.notes.append(f"No {name}. {reason}")
            return None

    @functools.cached_property
    def distance(self) -> Distance | None:
        if not (network := self.subject.network):
            return None
        effort = self.effort * (_SHARE_ON_MANY_ROWS if len(network.x) > _MANY_ROWS else 1)
        return self.attempt("joint distance", joint_distance, network, effort, self.seed)

    @functools.cached_property
    def required_width(self) -> RequiredWidth | None:
        if not self.distance:
            return None
        settings = self.tolerance, self.effort, self.seed
        widths = self.attempt("width", joint_widths, self.subject.network, *settings, self.distance)
        return widths and as_required(*widths, self.tolerance, "joint")

    @functools.cached_property
    def targets(self) -> Targets | None:
        if self.target is None:
            return None
        return self.attempt(
            "distance after data", choose_targets, self.whole, self.target, self.seed
        )
