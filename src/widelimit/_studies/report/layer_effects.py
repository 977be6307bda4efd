"""Which hidden layer to widen: the distance with each doubled in turn."""

import math
import re

import numpy as np

from widelimit._distance.joint.estimates import estimate_distance
from widelimit._distance.marginals.answer import measure_marginal
from widelimit._finite.subject import NetworkSubject
from widelimit._networks.graph import is_gaussian
from widelimit._networks.graph.rescaling import hidden_widths, width_groups, with_doubled
from widelimit._networks.layers import MAX_WIDTH
from widelimit._studies.report.findings import Answer, LayerEffect, LayerEffects

_MOST_GROUPS = 8  # The layers of a deeper network are doubled several at a time.
_MOST_LAYERS = 256
_ESTIMATED_ROWS = 256  # The ratios hardly depend on the rows, so a few will do,
_SAMPLED_ROWS = 5  # and fewer still where each must be sampled.
_SIGNIFICANT = 2.5  # Standard errors.
_EQUAL = 0.02  # The first-order estimate does not tell smaller differences apart.


def layer_effects(
    subject: NetworkSubject, answers: dict[str, Answer], effort: float, seed: int
) -> LayerEffects | None:
    """Each change is measured as a ratio, on a few of the rows. None if there is no choice."""
    graph = subject.graph
    is_estimated = bool(subject.stack and is_gaussian(graph) and "joint" in answers)
    question = "joint" if is_estimated else "differences" if "differences" in answers else "outputs"
    widths = [*filter(None, hidden_widths(graph))]
    if not 1 < len(widths) <= _MOST_LAYERS or 2 * max(widths) > MAX_WIDTH:
        return None
    groups = width_groups(graph)
    if len(groups) < 2 or question not in answers or not answers[question].relative:
        return None
    size = math.ceil(len(groups) / _MOST_GROUPS)
    groups = [
        [node for group in groups[start : start + size] for node in group]
        for start in range(0, len(groups), size)
    ]
    if is_estimated:
        rows, count = np.arange(len(subject.x)), _ESTIMATED_ROWS
    else:
        rows, count = np.unique(subject.x, axis=0, return_index=True)[1], _SAMPLED_ROWS
    few = subject.on_rows(np.random.default_rng(seed).permutation(rows)[:count])
    share = min(1.5 / (len(groups) + 1), 0.5)  # Of the effort, for each measurement.

    def measure(each: NetworkSubject) -> tuple[float, float]:
        if is_estimated:
            return estimate_distance(each, seed), 0.0
        found = measure_marginal(each, question, share * effort, seed).estimate
        return found.value, found.standard_error

    if not (base := measure(few)[0]):
        return None
    found = np.array(
        [measure(few.resized(with_doubled(few.net, graph, group))) for group in groups]
    )
    values, errors = found.T * (answers[question].relative / base)
    effects = tuple(
        LayerEffect(
            layers=tuple(_name(graph.nodes[node].where) for node in sorted(group)),
            relative=float(value),
            standard_error=None if is_estimated else float(error),
        )
        for group, value, error in zip(groups, values, errors, strict=True)
    )
    best, second = values.argsort()[:2]
    doubt = max(_SIGNIFICANT * math.hypot(errors[best], errors[second]), _EQUAL * values[best])
    return LayerEffects(
        question=question,
        relative=answers[question].relative,
        doubled=effects,
        best=effects[best].layers if values[second] - values[best] > doubt else None,
    )


def _name(where: str) -> str:
    """The number alone, of a place such as "layer 2.1 (Conv)"."""
    return re.sub(r"^layer | \(\w+\)$", "", where)
