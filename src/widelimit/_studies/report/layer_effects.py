"""Which hidden layer to widen: the distance with each doubled in turn."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from widelimit._distance.joint import estimate_distance
from widelimit._distance.marginals.question import Question
from widelimit._networks import Network
from widelimit._networks.graph import as_mlp, lower
from widelimit._networks.graph.default_biases import with_biases_following
from widelimit._networks.graph.rescaling import hidden_widths, width_groups, with_doubled
from widelimit._networks.layers import MAX_WIDTH
from widelimit._studies.report.answers import Answer
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner
from widelimit._support.results import Result

_MOST_GROUPS, _MOST_LAYERS = 8, 256
_ESTIMATED_ROWS, _SAMPLED_ROWS = 256, 5
_SIGNIFICANT = 2.5  # Standard errors.
_EQUAL = 0.02  # The first-order estimate does not tell smaller differences apart.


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


def layer_effects(
    net: Network, x: Array, answers: dict[str, Answer], effort: float, seed: int, runner: Runner
) -> LayerEffects | None:
    """Each change is measured as a ratio, on a few of the rows. None if there is no choice."""
    graph = lower(net, x.shape[1:])
    if mlp := as_mlp(graph):
        net, x = mlp, x.reshape(len(x), -1)
        graph = lower(net, x.shape[1:])
    is_estimated = bool(mlp and mlp.is_gaussian and "joint" in answers)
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
    rows = x if is_estimated else np.unique(x, axis=0)
    rows = np.random.default_rng(seed).permutation(rows)[
        : _ESTIMATED_ROWS if is_estimated else _SAMPLED_ROWS
    ]

    def estimated(each: Any) -> tuple[float, float]:
        return estimate_distance(as_mlp(lower(each, x.shape[1:])) or each, rows, seed, runner), 0.0

    def sampled(each: Any) -> tuple[float, float]:
        share = effort * min(1.5 / (len(groups) + 1), 0.5)
        found = Question.checked(each, rows, question, share, seed, runner).answer().estimate
        return found.value, found.standard_error

    measure: Callable[[Any], tuple[float, float]] = estimated if is_estimated else sampled
    if not (base := measure(net)[0]):
        return None
    doubled = (with_biases_following(with_doubled(net, graph, group), graph) for group in groups)
    found = np.array([measure(each) for each in doubled])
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
