"""The rows of a report's opening table: for each question, a distance and a width."""

import dataclasses
from typing import Any

from widelimit._distance.joint import Distance
from widelimit._distance.marginals.question import Question
from widelimit._distance.planning import RequiredWidth
from widelimit._distance.planning.marginal_width import marginal_width
from widelimit._distance.planning.search import Width
from widelimit._support.errors import NotCoveredError, ResourceError
from widelimit._support.estimate import Estimate, Kind, stored_kind
from widelimit._support.results import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer(Result):
    """A relative distance, and the width that meets the tolerance, each with its range at 99%."""

    relative: float
    relative_range: tuple[float, float]
    kind: Kind
    method: str
    width: int | None
    width_range: tuple[int, int | None] | None
    width_method: str
    _curve: tuple[tuple[int, float], ...] = ()  # As in `Width`. The page draws it.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "kind" not in state:  # Stored by version 1.
            state["kind"] = stored_kind(state["method"], state["relative_range"][0])
        vars(self).update(state)

    @classmethod
    def of(cls, found: Estimate, width: Width) -> "Answer":
        return cls(
            relative=found.value,
            relative_range=(found.lower, found.upper),
            kind=found.kind,
            method=found.method,
            width=width.estimated,
            width_range=width.range,
            width_method=width.method,
            _curve=width.curve,
        )


def marginal_answer(question: Question, tolerance: float) -> Answer:
    found = question.answer()
    try:
        width = marginal_width(question, tolerance, found)
    except (NotCoveredError, ResourceError) as reason:
        width = Width(None, None, str(reason))
    return Answer.of(found.estimate, width)


def joint_answer(found: Distance, required: RequiredWidth | None, own: int | None = None) -> Answer:
    """`own` is the network's width, unless its layers differ in a way that `required` does not."""
    width = Width(None, None, "The notes say why there is no width.")
    if required:
        curve = {own: found.relative, required.estimated: required.tolerance}
        points = tuple(sorted((n, relative) for n, relative in curve.items() if n and found.value))
        width = Width(
            required.estimated, required.estimated_range, required.estimated_method, points
        )
    estimate = Estimate.between(found.relative, *found.relative_range, found.kind, found.method)
    return Answer.of(estimate, width)
