"""The main job: everything about one network on one set of inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bounds import bound_from, layer_spectra
from widelimit._distance.joint import distance, empirical_distance
from widelimit._distance.marginals.items import QUESTIONS
from widelimit._distance.marginals.question import Question
from widelimit._distance.planning import plan_width
from widelimit._finite.sampling import draw_nanoseconds
from widelimit._limit.kernels import distinct_rows, kernel_matrices, limit_size
from widelimit._networks import Network
from widelimit._networks.graph import as_mlp, is_gaussian, lower
from widelimit._networks.graph.default_biases import has_default_biases
from widelimit._networks.graph.rescaling import with_gaussian_laws
from widelimit._studies.report.after_data import (
    AfterData,
    Subset,
    checked_target,
    choose_subset,
    standard_targets,
)
from widelimit._studies.report.answers import Answer, joint_answer, marginal_answer
from widelimit._studies.report.findings import Inputs, Limit, Report, own_width
from widelimit._studies.report.layer_effects import layer_effects
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import (
    ConvergenceError,
    FloatRangeError,
    MissingExtraError,
    NotCoveredError,
    ResourceError,
)
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import Runner
from widelimit._support.ratios import ratio
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel
from widelimit._torch.running import calls

MAX_ROWS = 2000
# The bracket would take most of a minute, and the other parts grow with the rows too.
_MANY_ROWS, _SHARE_ON_MANY_ROWS = 1000, 0.5
_SAMPLING_NANOSECONDS = 4e9
_SAMPLE_ENTRIES = 2**23
_LEAST_DRAWS = 20
_ROWS_WITH_OTHER_LAWS = 100

Part = TypeVar("Part")


def report(
    net: Network | TorchModel,
    x: ArrayLike,
    *,
    target: ArrayLike | None = None,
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
    target
        A number or a class label for each row, or a column for each output. It adds the rows for
        `finite_posterior` and `trained_distance`, on the standardised target at a few random rows.
    tolerance
        The relative distance for `required_width`.
    """
    given = calls.checked_inputs(x) if isinstance(net, TorchModel) else checks.inputs(x)
    tolerance = checks.real(tolerance, "tolerance", above=0)
    effort = checks.real(effort, "effort", above=0)
    work = _Work(tolerance, effort, whole_seed(rng), Runner(workers, executor, progress))
    labels = None if target is None else checked_target(target, len(given))
    rows = given
    if len(given) > MAX_ROWS:
        rows = given[np.sort(np.random.default_rng(work.seed).permutation(len(given))[:MAX_ROWS])]
        work.notes.append(f"Every figure is for a random {MAX_ROWS:,} of the {len(given):,} rows.")

    if isinstance(net, TorchModel):
        parts = dict.fromkeys(("limit", "distance", "bound", "paper_bound", "required_width"))
        parts |= {"empirical_distance": None, "_kernel": None}
        work.notes.append(
            "A TorchModel is known only by sampling, so each distance is from the Gaussian of its "
            "own mean and variance. Its limit can be much farther, since these may change with the "
            "width, as they do with PyTorch's default biases. There is no kernel, bound or row for "
            "all inputs together."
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
    if labels is not None:
        add = functools.partial(_add_answers_after_data, answers, net, given, labels, work)
        parts["subset"] = work.attempt("distance after data", add)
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
        except (
            NotCoveredError,
            ResourceError,
            ConvergenceError,
            FloatRangeError,
            MissingExtraError,
        ) as reason:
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


def _add_answers_after_data(
    answers: dict[str, Answer], net: Any, x: Array, target: Any, work: _Work
) -> Subset:
    y, what = standard_targets(net, x, target)
    subset = choose_subset(x, work.seed)
    data = AfterData(net, x, y, what, subset, work.tolerance, work.effort, work.seed, work.runner)
    width = None if isinstance(net, TorchModel) else _common_width(net, x)
    if found := work.attempt("distance after conditioning", lambda: data.conditioned(width)):
        answers["posterior"] = found
    if found := work.attempt("distance after training", data.trained):
        answers["trained"] = found
    return subset


def _joint_parts(net: Network, rows: Array, work: _Work) -> dict[str, Any]:
    """The fields of a `Report` that concern all rows together."""
    graph, runner = lower(net, rows.shape[1:]), work.runner
    options: dict[str, Any] = {"rng": work.seed, **vars(runner)}
    if has_default_biases(graph):
        work.notes.append(
            "These are PyTorch's default biases, which vanish as the model widens. Each distance "
            "is from the Gaussian process with this width's variances, and the model's limit can "
            "be much farther."
        )
    is_slow = not is_gaussian(graph) and len(rows) > _ROWS_WITH_OTHER_LAWS
    (kernel,) = kernel_matrices(
        with_gaussian_laws(net) if is_slow else net, rows, None, ("nngp",), runner
    )
    effort = work.effort * (_SHARE_ON_MANY_ROWS if len(rows) > _MANY_ROWS else 1)
    found = work.attempt("joint distance", lambda: distance(net, rows, effort=effort, **options))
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
