"""The main job: everything about one network on one set of inputs."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit._bounds import Bound, bound_from, layer_spectra
from widelimit._distance import Distance, EmpiricalDistance, distance, empirical_distance
from widelimit._graph import as_mlp, is_gaussian, lower
from widelimit._graph.rescaling import hidden_widths, with_gaussian_laws
from widelimit._kernels import distinct_rows, kernel_matrices, limit_size
from widelimit._marginals.items import QUESTIONS
from widelimit._marginals.question import Question
from widelimit._networks import Network
from widelimit._planning import RequiredWidth, plan_width
from widelimit._sampling import draw_nanoseconds
from widelimit._studies.answers import Answer, joint_answer, marginal_answer
from widelimit._studies.layer_effects import LayerEffects, layer_effects
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import (
    ConvergenceError,
    FloatRangeError,
    NotCoveredError,
    ResourceError,
)
from widelimit._support.files import atomic_output
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import Runner
from widelimit._support.ratios import ratio
from widelimit._support.results import SCHEMA, Result
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel, calls

MAX_ROWS = 2000
_SAMPLING_NANOSECONDS = 4e9
_SAMPLE_ENTRIES = 2**23
_LEAST_DRAWS = 20
_ROWS_WITH_OTHER_LAWS = 100

Part = TypeVar("Part")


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
    _effort: float = 1.0

    def to_dict(self) -> dict[str, Any]:
        """What ``widelimit report --json`` prints."""
        return {"schema": SCHEMA} | super().to_dict()

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the page of ``widelimit report --output``: one file, with its pictures inside."""
        from widelimit._html import render_page

        with atomic_output(Path(path), "w") as stream:
            stream.write(render_page(self))

    def _repr_html_(self) -> str:
        from widelimit._html import render_summary

        return render_summary(self)

    def __repr__(self) -> str:
        from widelimit._studies import verdict

        return verdict.plain_text(self)


def report(
    net: Network | TorchModel,
    x: ArrayLike,
    *,
    tolerance: float = 0.01,
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Report:
    """Wide enough for what? For each question, the distance to the limit and the width it needs.

    The questions are one output, the difference between two inputs, and all rows together. The
    layer to widen, the proven bounds, the limit and a two-sample estimate follow. Of more than 2000
    inputs it takes a random 2000, and says so.

    Parameters
    ----------
    net, x, effort, rng, workers, executor, progress
        As for `marginal_distance`.
    tolerance
        The relative distance for `required_width`.
    """
    given = calls.checked_inputs(x) if isinstance(net, TorchModel) else checks.inputs(x)
    tolerance = checks.real(tolerance, "tolerance", above=0)
    effort = checks.real(effort, "effort", above=0)
    work = _Work(tolerance, effort, whole_seed(rng), Runner(workers, executor, progress))
    rows = given
    if len(given) > MAX_ROWS:
        rows = given[np.sort(np.random.default_rng(work.seed).permutation(len(given))[:MAX_ROWS])]
        work.notes.append(f"Every figure is for a random {MAX_ROWS:,} of the {len(given):,} rows.")

    if isinstance(net, TorchModel):
        parts = dict.fromkeys(("limit", "distance", "bound", "paper_bound", "required_width"))
        parts |= {"empirical_distance": None, "_kernel": None}
        work.notes.append(
            "A TorchModel has no known limit, so each distance is from the Gaussian of its own "
            "mean and variance. There is no kernel, no bound and no row for all inputs together."
        )
    else:
        parts = _joint_parts(net, rows, work)
    answers = _marginal_answers(net, rows, work)
    if not isinstance(net, TorchModel):
        if found := parts["distance"]:
            answers["joint"] = joint_answer(
                found, parts["required_width"], _common_width(net, rows)
            )
        parts["layer_effects"] = work.attempt(
            "advice on layers",
            lambda: layer_effects(net, rows, answers, effort, work.seed, work.runner),
        )
    return Report(
        network=net,
        inputs=Inputs(rows=len(given), features=given[0].size, rows_used=len(rows)),
        answers=answers,
        tolerance=tolerance,
        seed=work.seed,
        notes=tuple(work.notes),
        _x=rows.copy(),
        _effort=effort,
        **parts,
    )


@dataclasses.dataclass(frozen=True)
class _Work:
    tolerance: float
    effort: float
    seed: int
    runner: Runner
    notes: list[str] = dataclasses.field(default_factory=list)

    def attempt(self, name: str, part: Callable[[], Part]) -> Part | None:
        try:
            return part()
        except (NotCoveredError, ResourceError, ConvergenceError, FloatRangeError) as reason:
            self.notes.append(f"No {name}. {reason}")
            return None


def _marginal_answers(net: Any, rows: Array, work: _Work) -> dict[str, Answer]:
    def answer(of: str) -> Answer:
        question = Question.checked(net, rows, of, work.effort, work.seed, work.runner)
        return marginal_answer(question, work.tolerance)

    names = {"outputs": "distance of one output", "differences": "distance of differences"}
    asked = QUESTIONS if (rows != rows[0]).any() else QUESTIONS[:1]
    found = {of: work.attempt(names[of], functools.partial(answer, of)) for of in asked}
    return {of: each for of, each in found.items() if each}


def _joint_parts(net: Network, rows: Array, work: _Work) -> dict[str, Any]:
    """The fields of a `Report` that concern all rows together."""
    graph, runner = lower(net, rows.shape[1:]), work.runner
    options: dict[str, Any] = {"rng": work.seed, **vars(runner)}
    is_slow = not is_gaussian(graph) and len(rows) > _ROWS_WITH_OTHER_LAWS
    (kernel,) = kernel_matrices(
        with_gaussian_laws(net) if is_slow else net, rows, None, ("nngp",), runner
    )
    found = work.attempt(
        "joint distance", lambda: distance(net, rows, effort=work.effort, **options)
    )
    spectra = sharpest = paper = width = sampled = None
    if found or is_gaussian(graph):  # Otherwise one note covers the bounds and the width too.
        spectra = work.attempt("proven bound", lambda: layer_spectra(net, rows, None, runner))
    if spectra is not None:
        sharpest = work.attempt("proven bound", lambda: bound_from(spectra))
        paper = work.attempt("bound from the paper", lambda: bound_from(spectra, "paper"))
    if found:
        settings = work.tolerance, work.seed, runner, spectra, work.effort, found
        width = work.attempt("width", lambda: plan_width(net, rows, *settings))
    if is_slow:
        work.notes.append(
            f"On over {_ROWS_WITH_OTHER_LAWS} rows the kernel for these laws is slow. So the limit "
            "is described for Gaussian weights, and there is no two-sample estimate."
        )
    else:
        # In several dimensions, transport costs a nanosecond for each coordinate of each pair.
        dimension = len(rows) * graph.last.channels
        most = (
            min(1000, int(math.sqrt(_SAMPLING_NANOSECONDS / dimension)))
            if dimension > 1
            else 100_000
        )
        sampled = work.attempt(
            "two-sample estimate",
            lambda: empirical_distance(
                net, rows, draws=affordable_draws(net, rows, most), **options
            ),
        )
    return {
        "limit": _summarise(kernel, graph.last.channels, len(rows) - len(distinct_rows(rows)[0])),
        "distance": found,
        "bound": sharpest,
        "paper_bound": paper,
        "required_width": width,
        "empirical_distance": sampled,
        "_kernel": kernel,
    }


def own_width(net: Network | TorchModel, x: Array) -> int | None:
    """That of the narrowest hidden layer, if there is any."""
    if isinstance(net, TorchModel):
        return net.width
    return min(filter(None, hidden_widths(lower(net, x.shape[1:]))), default=None)


def _common_width(net: Network, x: Array) -> int | None:
    mlp = as_mlp(lower(net, x.shape[1:]))
    return None if mlp and len(set(mlp.hidden)) > 1 else own_width(net, x)


def affordable_draws(net: Network, x: Array, most: int) -> int:
    """As many draws as take a few seconds and a few hundred megabytes, up to `most`."""
    cost, outputs = draw_nanoseconds(net, x), lower(net, x.shape[1:]).last.channels
    most = min(most, _SAMPLE_ENTRIES // (len(x) * outputs))
    draws = int(min(most, _SAMPLING_NANOSECONDS / max(cost, 1)))
    if draws < _LEAST_DRAWS:
        raise ResourceError(
            "Sampling takes too long, or too much memory, for a report; see sample."
        )
    return round(draws, 2 - len(str(draws)))


def _summarise(kernel: Array, outputs: int, repeated_rows: int) -> Limit:
    deviation = np.sqrt(kernel.diagonal())
    varying = np.flatnonzero(deviation)
    inverse = ratio(1.0, deviation)
    correlation = (kernel * inverse * inverse[:, None])[np.ix_(varying, varying)].clip(-1, 1)
    between = correlation[np.triu_indices(len(varying), 1)]
    rank = leading = 0
    if len(varying):
        with one_blas_thread():
            rank = int(interruptibly(np.linalg.matrix_rank, correlation, hermitian=True))
            shares = interruptibly(np.linalg.eigvalsh, kernel / kernel.max())[::-1].cumsum()
        leading = 1 + int(np.argmax(shares >= 0.99 * shares[-1]))
    return Limit(
        size=limit_size(kernel.diagonal(), outputs),
        deviation_range=(float(deviation.min()), float(deviation.max())),
        correlation_range=(float(between.min()), float(between.max())) if len(between) else None,
        rank=rank,
        leading_directions=leading,
        repeated_rows=repeated_rows,
    )
