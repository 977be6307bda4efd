"""What a report holds. Its text and its page are made from these alone."""

import dataclasses
from typing import Any

from widelimit._distance.bounds import Bound
from widelimit._distance.joint.empirical import EmpiricalDistance
from widelimit._distance.joint.true_distance import Distance
from widelimit._distance.marginals.curve import LimitKind
from widelimit._distance.planning.public import RequiredWidth
from widelimit._distance.planning.search import Width
from widelimit._finite.health import InitializationCheck
from widelimit._finite.subject import Subject, subject_of
from widelimit._networks import Network
from widelimit._studies.report.targets import Subset
from widelimit._support.checks import Array
from widelimit._support.estimate import Estimate, Kind, stored_kind
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._torch import TorchModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer(Result):
    """A relative distance, and the width that meets the tolerance, each with its range at 99%.

    For single outputs and differences it has the further fields of a `MarginalDistance`. Where the
    distance levels off above the tolerance, it does so at `floor`.
    """

    relative: float
    relative_range: tuple[float, float]
    kind: Kind
    method: str
    width: int | None
    width_range: tuple[int, int | None] | None
    width_method: str
    floor: float | None = None
    shape: float | None = None
    shape_range: tuple[float, float] | None = None
    limit_kind: LimitKind | None = None
    exponent: float = 0.0
    _sampled_up_to: int | None = None  # As in `Width`.
    _difference: str = ""  # Why `relative` is more than `shape`.
    _obstacle: str = ""  # Why the limit is not plainly Gaussian.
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
            floor=width.floor,
            _sampled_up_to=width.sampled_up_to,
            _curve=width.curve,
        )


def joint_answer(found: Distance, required: RequiredWidth | None, own: int | None = None) -> Answer:
    """`own` is the network's width, unless its layers differ in a way that `required` does not."""
    width = Width(None, None, "The notes say why there is no width.")
    if required:
        points = {own: found.relative, required.estimated: required.tolerance}
        curve = tuple(sorted((n, relative) for n, relative in points.items() if n and found.value))
        width = Width(
            required.estimated, required.estimated_range, required.estimated_method, curve
        )
    estimate = Estimate.between(found.relative, *found.relative_range, found.kind, found.method)
    return Answer.of(estimate, width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerEffect(Result):
    layers: tuple[str, ...]  # Several if their widths are tied, or if the network is deep.
    relative: float
    standard_error: float | None  # None where nothing is sampled.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerEffects(Result):
    """The distance for one `question`, as it is and with some layers at twice their width."""

    question: str
    relative: float
    doubled: tuple[LayerEffect, ...]
    best: tuple[str, ...] | None  # None if no choice is plainly the best.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs(Result):
    rows: int
    features: int
    rows_used: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limit(Result):
    """The limit's kernel K in a few numbers."""

    size: float  # √(outputs · tr K)
    deviation_range: tuple[float, float]
    correlation_range: tuple[float, float] | None  # Between different rows that vary.
    rank: int  # Numerical, of the correlation matrix.
    leading_directions: int  # How many eigenvectors hold 99% of tr K.
    repeated_rows: int


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Illustrations(Result):
    """The numbers that only the page's pictures need."""

    by_rows: dict[int, float]  # The joint distance on subsets of so many rows.
    spectrum: Array
    correlation: Array  # Between evenly spaced rows.
    is_sorted: bool  # Similar rows then stand side by side.
    rows: tuple[int, ...]  # A few, with their `kernel` and draws of the first of their `outputs`.
    kernel: Array
    outputs: Array | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Findings(Result):
    """The fields of a `Report`, whose docstring describes them."""

    network: Network | TorchModel
    inputs: Inputs
    limit: Limit | None
    distance: Distance | None
    bound: Bound | None
    paper_bound: Bound | None
    required_width: RequiredWidth | None
    empirical_distance: EmpiricalDistance | None
    seed: int
    notes: tuple[str, ...]
    _x: Array  # The rows used.
    answers: dict[str, Answer] | None = None
    layer_effects: LayerEffects | None = None
    tolerance: float | None = None
    subset: Subset | None = None
    initialization: InitializationCheck | None = None
    _effort: float = 1.0
    _illustrations: Illustrations | None = None

    @property
    def _subject(self) -> Subject:
        """For what follows from the network's structure."""
        return subject_of(self.network, self._x, Runner())
