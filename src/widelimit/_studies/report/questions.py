"""The questions of a report's opening table. Each is one function, and one entry in `QUESTIONS`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from widelimit._distance.marginals.answer import measure_marginal, shape_of
from widelimit._distance.planning.marginal import marginal_width
from widelimit._distance.planning.posterior import posterior_width
from widelimit._distance.planning.search import Width
from widelimit._distance.trained.public import train
from widelimit._studies.report.findings import Answer, joint_answer
from widelimit._studies.report.study import (
    FEW_ROWS,
    NOISE_VARIANCE,
    OTHER_WIDENING,
    PASSED_OVER,
    Study,
)
from widelimit._support.errors import NotCoveredError
from widelimit._support.estimate import Estimate

_STEPS = 100  # Of training.
_READABLE_RANGE = 0.05  # Either side of a distance, relatively. Nobody picks a width more finely.


def _marginal(of: str, study: Study) -> Answer | None:
    subject, effort, seed = study.subject, study.effort, study.seed
    if of == "differences" and (subject.x == subject.x[0]).all():
        return None
    enough = _READABLE_RANGE / study.sharpness if len(subject.x) <= FEW_ROWS else 0.0
    own = measure_marginal(subject, of, effort, seed, enough)
    width = _planned(marginal_width, subject, of, study.tolerance, effort, seed, own, enough)
    answer = dataclasses.replace(
        Answer.of(own.estimate, width), limit_kind=own.limit_kind, exponent=own.exponent
    )
    if own.shape or not subject.network:  # That of an exact distance takes further quadratures.
        shape = shape_of(subject, own)
        answer = dataclasses.replace(answer, shape=shape.value, shape_range=shape[1:3])
    if curve := own.curve:
        answer = dataclasses.replace(
            answer,
            _difference=curve.difference_at(subject.width or 1),
            _obstacle=curve.obstacle.obstacle if curve.obstacle else "",
        )
    return answer


def _joint(study: Study) -> Answer | None:
    found = study.distance
    return joint_answer(found, study.required_width, _even_width(study)) if found else None


def _posterior(study: Study) -> Answer | None:
    if not (targets := study.targets) or not (conditioned := study.conditioned):
        return None
    assert study.whole.steady
    (fitted, rows), runner = conditioned, study.whole.runner
    tests = study.whole.steady.x[list(targets.subset.tests)]
    found = fitted.distance(tests, **vars(runner))
    if not found.converged:
        raise NotCoveredError("The sampler did not converge. Raise effort.")
    width = Width(None, None, OTHER_WIDENING)
    if study.whole.widens_as_steady:
        width = _planned(posterior_width, fitted, tests, study.tolerance, runner)
    points = {_even_width(study): found.rms, width.estimated: study.tolerance}
    width = width._replace(curve=tuple(sorted((n, value) for n, value in points.items() if n)))
    method = (
        f"sampled: finite_posterior ({found.method}) with noise variance {NOISE_VARIANCE}, "
        f"on {targets.described(rows)}"
    )
    return Answer.of(Estimate.between(found.rms, *found.relative_range, found.kind, method), width)


def _trained(study: Study) -> Answer | None:
    if not (targets := study.targets):
        return None
    rows, whole = list(targets.subset.trained), study.whole
    found = train(
        whole.on_rows(rows),
        targets.y[rows],
        whole.as_given[list(targets.subset.tests)],
        steps=_STEPS,
        learning_rate=None,
        tolerance=study.tolerance,
        effort=study.effort,
        rng=study.seed,
    )
    method = (
        f"sampled: trained_distance after {_STEPS} steps at learning rate {found.learning_rate:g}, "
        f"on {targets.described(rows)}"
    )
    if not whole.network:
        method += ", against the model's own linearisation"
    assert found.width
    points = zip(found.width.widths, found.width.distances, strict=True)
    curve = tuple(each for each in points if math.isfinite(each[1]))
    # No one rate is assumed, so there is a range and no single width.
    width = Width(None, (found.width.lower, found.width.upper), found.width.method, curve)
    return Answer.of(
        Estimate.between(found.relative, *found.relative_range, found.kind, method), width
    )


def _planned(plan: Callable[..., Width], *arguments: Any) -> Width:
    """A distance is worth giving even where its width cannot be found."""
    try:
        return plan(*arguments)
    except PASSED_OVER as reason:
        return Width(None, None, str(reason))


def _even_width(study: Study) -> int | None:
    """The subject's width, unless it is not among the networks that a width stands for."""
    network = study.subject.network
    return None if network and network.is_uneven else study.subject.width


class Question(NamedTuple):
    label: str  # In the table, where {rows} stands for "200 rows".
    name: str  # In a note: "No distance of differences."
    answer: Callable[[Study], Answer | None]  # None where the question does not arise.


QUESTIONS = {
    "outputs": Question(
        "One output", "distance of one output", functools.partial(_marginal, "outputs")
    ),
    "differences": Question(
        "Differences between inputs",
        "distance of differences",
        functools.partial(_marginal, "differences"),
    ),
    "joint": Question("All {rows} together", "joint distance", _joint),
    "posterior": Question(
        "After conditioning on {rows}", "distance after conditioning", _posterior
    ),
    "trained": Question("After training on {rows}", "distance after training", _trained),
}
