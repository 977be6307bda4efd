"""The main job: everything about one network on one set of inputs."""

import dataclasses
import os
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bounds import bound_from, spectra_of
from widelimit._finite.health import InitializationCheck, health_of
from widelimit._finite.subject import ModuleSubject, NetworkSubject, subject_of
from widelimit._finite.variance_errors import without_variance_errors
from widelimit._networks import Network
from widelimit._networks.graph import is_gaussian
from widelimit._networks.graph.patterns import has_default_biases
from widelimit._studies.report import limit, verdict
from widelimit._studies.report.findings import Answer, Findings, Inputs
from widelimit._studies.report.layer_effects import layer_effects
from widelimit._studies.report.questions import QUESTIONS
from widelimit._studies.report.study import Study
from widelimit._studies.report.targets import checked_target
from widelimit._support import checks
from widelimit._support.budget import checked_effort
from widelimit._support.errors import FloatRangeError, InputError
from widelimit._support.files import atomic_output
from widelimit._support.parallel import Runner
from widelimit._support.results import SCHEMA
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel

MAX_ROWS = 2000


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Report(Findings):
    """What `report` found. A part that does not apply is None, and `notes` says why.

    Attributes
    ----------
    network
        The network.
    initialization
        What `check_initialization` found. If it did not pass, the report says that first.
    answers
        The opening table. For "outputs", "differences" and "joint", it has the ``relative``
        distance and the ``width`` that meets the `tolerance`, each with its range and its method.
        The first two also have the ``shape`` and the ``limit_kind`` of `marginal_distance`.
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
        The results of the functions of those names. On a few rows, the first two may have had
        only a part of the `effort`.
    bound, paper_bound
        `bound` with the sharpest method, and with the paper's.
    seed
        Repeats the report when passed as `rng`.
    notes
        A sentence for each thing that was left out.
    """

    def to_dict(self) -> dict[str, Any]:
        """What ``widelimit report --json`` prints."""
        return {"schema": SCHEMA} | super().to_dict()

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the page of ``widelimit report --output``: one file, with its pictures inside."""
        from widelimit._studies.report.page import render_page  # Matplotlib is slow to import.

        found = self
        # A report that was stored before version 2 has its kernel in place of the illustrations.
        if "_kernel" in vars(self) and (network := self._subject.network):
            effort = self._effort if self.distance else 0.0
            drawn = limit.illustrate(
                network, limit.described_limit(network), effort, self.seed, None
            )
            found = dataclasses.replace(self, _illustrations=drawn)
        with atomic_output(Path(path), "w") as stream:
            stream.write(render_page(found))

    def _repr_html_(self) -> str:
        from widelimit._studies.report.page import render_summary

        return render_summary(self)

    def __repr__(self) -> str:
        return verdict.plain_text(self)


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
    whole = subject = subject_of(net, x, Runner(workers, executor, progress))
    given, seed, notes = len(whole.x), whole_seed(rng), []
    if given > MAX_ROWS:
        subject = whole.on_rows(np.sort(np.random.default_rng(seed).permutation(given)[:MAX_ROWS]))
        notes.append(f"Every figure is for a random {MAX_ROWS:,} of the {given:,} rows.")
    study = Study(
        subject=subject,
        whole=whole,
        target=None if target is None else checked_target(target, given),
        tolerance=checks.real(tolerance, "tolerance", above=0),
        effort=checked_effort(effort),
        seed=seed,
        notes=notes,
    )
    health = _health(study)
    absent = dict.fromkeys(("limit", "bound", "paper_bound", "empirical_distance"))
    try:
        parts = _about_the_limit(study)
    except FloatRangeError as reason:
        if subject.network and (not health or health.passed):
            raise
        parts = {}
        notes.append(f"No kernel. {reason}")
    found = {key: study.attempt(each.name, each.answer, study) for key, each in QUESTIONS.items()}
    answers: dict[str, Answer] = {key: answer for key, answer in found.items() if answer}
    subset = study.targets.subset if study.targets else None
    if subset and study.conditioned:
        subset = dataclasses.replace(subset, conditioned=tuple(study.conditioned[1]))
    if network := subject.network:
        settings = without_variance_errors(network), answers, study.effort, seed
        parts["layer_effects"] = study.attempt("advice on layers", layer_effects, *settings)
    return Report(
        network=net,
        inputs=Inputs(rows=given, features=whole.x[0].size, rows_used=len(subject.x)),
        answers=answers,
        distance=study.distance,
        required_width=study.required_width,
        subset=subset,
        initialization=health,
        tolerance=study.tolerance,
        seed=seed,
        notes=tuple(notes),
        _x=subject.as_given.copy(),
        _effort=study.effort,
        **absent | parts,
    )


def _health(study: Study) -> InitializationCheck | None:
    try:
        return health_of(study.subject, study.seed)
    except InputError as reason:  # If the model cannot run at all, the first question says so.
        study.notes.append(f"No check of the initialisation. {reason}")
        return None


def _about_the_limit(study: Study) -> dict[str, Any]:
    """The fields of a `Report` that need the limit's kernel."""
    if steady := study.subject.steady:
        return _about_a_network(steady, study)
    modules = cast(ModuleSubject, study.subject)
    if not modules.limit or not modules.described:
        study.notes.append(
            "The modules do not convert, so their limit was sought by sampling, as estimate_nngp "
            "does for its kernel. There is no bound, and no row for all inputs together. "
            f"{modules.refusal}"
        )
        return {}
    study.notes.append(
        "There is no bound, and no row for all inputs together, since these need variances that do "
        "not change with the width."
    )
    described = limit.described_limit(modules.limit)
    drawn = limit.illustrate(modules.described, described, 0.0, study.seed, None)
    return {"limit": limit.summarise(described), "_illustrations": drawn}


def _about_a_network(subject: NetworkSubject, study: Study) -> dict[str, Any]:
    if has_default_biases(subject.graph):
        study.notes.append(
            "These are PyTorch's default biases, which vanish as the model widens. Each distance "
            "is from the Gaussian process with this width's variances, and the model's limit can "
            "be much farther. For the distance from that, pass a TorchModel."
        )
    described = limit.described_limit(subject)
    parts: dict[str, Any] = {"limit": limit.summarise(described)}
    # For other laws, the note on the joint distance covers the bounds too.
    is_covered, drawn = study.distance or is_gaussian(subject.graph), None
    if is_covered and (spectra := study.attempt("proven bound", spectra_of, subject)):
        parts["bound"] = study.attempt("proven bound", bound_from, spectra)
        parts["paper_bound"] = study.attempt("bound from the paper", bound_from, spectra, "paper")
    if described is not subject:
        study.notes.append(
            f"On over {limit.ROWS_WITH_OTHER_LAWS} rows the kernel for these laws is slow. So the "
            "limit is described for Gaussian weights, and there is no two-sample estimate."
        )
    elif samples := study.attempt("two-sample estimate", limit.two_samples, subject, study.seed):
        parts["empirical_distance"], drawn = samples
    effort = study.effort if study.distance else 0.0
    return parts | {
        "_illustrations": limit.illustrate(subject, described, effort, study.seed, drawn)
    }
