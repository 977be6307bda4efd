"""The rows of a report's opening table: for each question, a distance and a width."""

import dataclasses

from widelimit._distance import Distance
from widelimit._marginals.question import Question
from widelimit._planning import RequiredWidth
from widelimit._planning.marginal_width import marginal_width
from widelimit._planning.search import Width
from widelimit._support.errors import NotCoveredError, ResourceError
from widelimit._support.results import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer(Result):
    """A relative distance, and the width that meets the tolerance, each with its range at 99%."""

    relative: float
    relative_range: tuple[float, float]
    method: str
    width: int | None
    width_range: tuple[int, int | None] | None
    width_method: str
    _curve: tuple[tuple[int, float], ...] = ()  # As in `Width`. The page draws it.

    @classmethod
    def of(cls, relative: float, ends: tuple[float, float], method: str, width: Width) -> "Answer":
        return cls(
            relative=relative,
            relative_range=(max(ends[0], 0.0), ends[1]),
            method=method,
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
    return Answer.of(found.estimate.relative, found.range, found.method, width)


def joint_answer(found: Distance, required: RequiredWidth | None, own: int | None = None) -> Answer:
    """`own` is the network's width, unless its layers differ in a way that `required` does not."""
    width = Width(None, None, "The notes say why there is no width.")
    if required:
        curve = {own: found.relative, required.estimated: required.tolerance}
        points = tuple(sorted((n, relative) for n, relative in curve.items() if n and found.value))
        width = Width(
            required.estimated, required.estimated_range, required.estimated_method, points
        )
    size = found.limit_size or 1.0
    return Answer.of(found.relative, (found.lower / size, found.upper / size), found.method, width)
