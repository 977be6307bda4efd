"""What a report holds. Pickles name these classes, so they stay here."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from widelimit._distance.bounds import Bound
from widelimit._distance.joint import Distance, EmpiricalDistance
from widelimit._distance.planning import RequiredWidth
from widelimit._networks import Network
from widelimit._networks.graph import lower
from widelimit._networks.graph.rescaling import hidden_widths
from widelimit._studies.report.after_data import Subset
from widelimit._studies.report.answers import Answer
from widelimit._studies.report.layer_effects import LayerEffects
from widelimit._support.checks import Array
from widelimit._support.files import atomic_output
from widelimit._support.results import SCHEMA, Result
from widelimit._torch import TorchModel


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


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Report(Result):
    """What `report` found. A part that does not apply is None, and `notes` says why.

    Attributes
    ----------
    network
        The network.
    answers
        The opening table. For "outputs", "differences" and "joint", it has the ``relative``
        distance and the ``width`` that meets the `tolerance`, each with its range and its method.
    subset
        With a target, `answers` also has "posterior" and "trained". These are the rows they used.
    layer_effects
        The distance with each hidden layer doubled in turn, and the ``best`` to double.
    inputs
        ``rows`` and ``features`` as given, and ``rows_used``.
    limit
        The kernel in brief: ``size``, ``deviation_range``, ``correlation_range``, numerical
        ``rank``, the ``leading_directions`` that hold 99% of its trace, and ``repeated_rows``.
    distance, required_width, empirical_distance
        The results of the functions of those names.
    bound, paper_bound
        `bound` with the sharpest method, and with the paper's.
    seed
        Repeats the report when passed as `rng`.
    notes
        A sentence for each thing that was left out.
    """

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
    _x: Array  # The rows used, and their kernel: the page draws them.
    _kernel: Array | None
    answers: dict[str, Answer] | None = None
    layer_effects: LayerEffects | None = None
    tolerance: float | None = None
    subset: Subset | None = None
    _effort: float = 1.0

    def to_dict(self) -> dict[str, Any]:
        """What ``widelimit report --json`` prints."""
        return {"schema": SCHEMA} | super().to_dict()

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the page of ``widelimit report --output``: one file, with its pictures inside."""
        from widelimit._studies.report.page import render_page

        with atomic_output(Path(path), "w") as stream:
            stream.write(render_page(self))

    def _repr_html_(self) -> str:
        from widelimit._studies.report.page import render_summary

        return render_summary(self)

    def __repr__(self) -> str:
        from widelimit._studies.report import verdict

        return verdict.plain_text(self)


def own_width(net: Network | TorchModel, x: Array) -> int | None:
    """That of the narrowest hidden layer, if there is any."""
    if isinstance(net, TorchModel):
        return net.width
    return min(filter(None, hidden_widths(lower(net, x.shape[1:]))), default=None)
