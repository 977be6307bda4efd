"""The main job: everything about one network on one set of inputs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit._bounds import Bound, bound_from, layer_spectra
from widelimit._distance import Distance, EmpiricalDistance, distance, empirical_distance
from widelimit._graph import lower
from widelimit._kernels import distinct_rows, kernel_matrices, limit_size
from widelimit._networks import Network
from widelimit._planning import RequiredWidth, plan_width
from widelimit._sampling import draw_nanoseconds
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import (
    ConvergenceError,
    FloatRangeError,
    NotCoveredError,
    ResourceError,
)
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import Runner
from widelimit._support.ratios import ratio
from widelimit._support.results import SCHEMA, Result
from widelimit._support.streams import Seed, whole_seed

MAX_ROWS = 2000
_SAMPLING_NANOSECONDS = 4e9
_SAMPLE_ENTRIES = 2**23
_LEAST_DRAWS = 20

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

    network: Network
    inputs: Inputs
    limit: Limit
    distance: Distance | None
    bound: Bound | None
    paper_bound: Bound | None
    required_width: RequiredWidth | None
    empirical_distance: EmpiricalDistance | None
    seed: int
    notes: tuple[str, ...]
    _x: Array  # The rows used, and their kernel: the page draws them.
    _kernel: Array

    def to_dict(self) -> dict[str, Any]:
        """What ``widelimit report --json`` prints."""
        return {"schema": SCHEMA} | super().to_dict()

    def __repr__(self) -> str:
        names = (
            "network",
            "distance",
            "bound",
            "paper_bound",
            "required_width",
            "empirical_distance",
        )
        lines = [f"{name}: {getattr(self, name)!r}" for name in names]
        return "\n  ".join([f"Report on {self.inputs.rows_used} inputs", *lines, *self.notes])


def report(
    net: Network,
    x: ArrayLike,
    *,
    tolerance: float = 0.01,
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Report:
    """The limit, the distance to it, the bounds, the width for `tolerance`, and a sampled check.

    Of more than 2000 inputs it takes a random 2000, and says so.

    Parameters
    ----------
    net, x, effort, rng, workers, executor, progress
        As for `distance`.
    tolerance
        The relative distance for `required_width`.
    """
    given = checks.inputs(x)
    outputs = lower(net, given.shape[1:]).last.channels
    tolerance = checks.real(tolerance, "tolerance", above=0)
    effort = checks.real(effort, "effort", above=0)
    runner, seed = Runner(workers, executor, progress), whole_seed(rng)
    notes: list[str] = []
    rows = given
    if len(given) > MAX_ROWS:
        rows = given[np.sort(np.random.default_rng(seed).permutation(len(given))[:MAX_ROWS])]
        notes.append(f"Every figure is for a random {MAX_ROWS:,} of the {len(given):,} rows.")
    (kernel,) = kernel_matrices(net, rows, None, ("nngp",), runner)

    def attempt(name: str, part: Callable[[], Part]) -> Part | None:
        try:
            return part()
        except (NotCoveredError, ResourceError, ConvergenceError, FloatRangeError) as reason:
            notes.append(f"No {name}. {reason}")
            return None

    options: dict[str, Any] = {"rng": seed, **vars(runner)}
    found = attempt("true distance", lambda: distance(net, rows, effort=effort, **options))
    spectra = attempt("proven bound", lambda: layer_spectra(net, rows, None, runner))
    sharpest = paper = None
    if spectra is not None:
        sharpest = attempt("proven bound", lambda: bound_from(spectra))
        paper = attempt("bound from the paper", lambda: bound_from(spectra, "paper"))
    width = attempt(
        "width", lambda: plan_width(net, rows, tolerance, seed, runner, spectra, effort)
    )
    # In several dimensions, transport costs a nanosecond for each coordinate of each pair.
    dimension = len(rows) * outputs
    most = (
        100_000 if dimension == 1 else min(1000, int(math.sqrt(_SAMPLING_NANOSECONDS / dimension)))
    )
    sampled = attempt(
        "two-sample estimate",
        lambda: empirical_distance(net, rows, draws=affordable_draws(net, rows, most), **options),
    )
    return Report(
        network=net,
        inputs=Inputs(rows=len(given), features=given[0].size, rows_used=len(rows)),
        limit=_summarise(kernel, outputs, len(rows) - len(distinct_rows(rows)[0])),
        distance=found,
        bound=sharpest,
        paper_bound=paper,
        required_width=width,
        empirical_distance=sampled,
        seed=seed,
        notes=tuple(notes),
        _x=rows.copy(),
        _kernel=kernel,
    )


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
