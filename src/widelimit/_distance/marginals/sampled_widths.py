"""The widths at which a graph is sampled, and how often. They follow from its size alone.

The shape of an output's law is measured to a relative error that does not depend on the width.
Its variance differs from the limit's by 1/width, under noise of √(1/width) for each draw, so a
wide network is better measured at a narrower width. That leaves an error of second order.
"""

import math
from typing import NamedTuple

from widelimit._finite.sampling.shared import feature_nanoseconds
from widelimit._finite.subject import NetworkSubject
from widelimit._networks import layers
from widelimit._networks.graph import Graph, Node, lower
from widelimit._networks.graph.patterns import affine_nodes, input_shape
from widelimit._networks.graph.rescaling import next_fitting_width, with_width
from widelimit._support.budget import Budget, require_effort
from widelimit._support.errors import NotCoveredError

_BUDGET = Budget(nanoseconds=5e9, least=512, most=1.5e6)
_DRAW_COST = 300.0  # Nanoseconds to enter a draw in the histograms,
_FEATURE_COST = 8.0  # each of its features,
_CHANNEL_COST = 40.0  # and each of its channels.
_LEAST_WIDTH = 4  # Below it, the terms of second order are as large as the first.
_MOST_WIDTH = 4096  # Beyond it, they are far below the noise.
_CHANNEL_SHARE = 0.3  # Of the budget, where every channel is a draw.
_APART = 4  # The ratio of two widths whose variances are compared.
# The distance's relative errors are about depth / width, and √(_NOISE × width / depth / draws).
_NOISE = 0.8


class SampledWidth(NamedTuple):
    graph: Graph[Node]
    width: int
    draws: int  # Of networks, each on one contrast.
    cost: float  # Nanoseconds for a draw, over the level's share of the budget.


def has_independent_channels(graph: Graph[Node]) -> bool:
    """Whether the last layer reads one hidden layer, whose channels never meet."""
    meeting = layers.LayerNorm | layers.Attend | layers.Join
    return len(affine_nodes(graph)) == 2 and not any(isinstance(n.op, meeting) for n in graph.nodes)


def can_rescale(subject: NetworkSubject) -> bool:
    try:
        return bool(subject.width and subject.fitting_width(1))
    except NotCoveredError:
        return False


def plan_sampled_widths(
    subject: NetworkSubject, rows: int, effort: float, knows_limit: bool
) -> list[SampledWidth]:
    """One level, or if the limit's variance is not known, a narrow and a wide one."""
    net, graph = subject.net, subject.graph
    own, by_channel = subject.width or 1, has_independent_channels(graph)

    def level(width: int, share: float = 1.0) -> SampledWidth:
        sized = graph
        if width != own:
            width = next_fitting_width(net, graph, width)
            sized = lower(with_width(net, graph, width), input_shape(graph))
        cost = feature_nanoseconds(sized, rows) + _DRAW_COST + _FEATURE_COST * sized.last.fan_in
        cost += _CHANNEL_COST * width if by_channel else 0
        return SampledWidth(
            sized, width, int(_BUDGET.affordable(cost, effort, share)), cost / share
        )

    widths = [own]
    while can_rescale(subject) and widths[-1] > _LEAST_WIDTH:
        widths.append(min(widths[-1] * 2 // 3, _MOST_WIDTH))
    if by_channel:
        # Every channel is a draw, so far fewer networks will do.
        fits = (level(width, _CHANNEL_SHARE) for width in widths if width <= _MOST_WIDTH)
        plan = [next((each for each in fits if each.draws >= 4 * _BUDGET.least), level(widths[-1]))]
    elif knows_limit:
        plan = min(([level(width)] for width in widths), key=lambda each: _error(each, own))
    else:
        narrow = {own, *(max(width // _APART, min(_LEAST_WIDTH, own)) for width in widths)}
        pairs = ([level(width, 0.4), level(_APART * width, 0.6)] for width in sorted(narrow))
        plan = min(pairs, key=lambda each: _error(each, own))
    needed = max(_BUDGET.least_effort(each.cost) for each in plan)
    remedy = "Use smaller inputs or fewer layers, or narrow its widest layers"
    require_effort(needed, effort, "This network", remedy)
    return [each._replace(draws=max(each.draws, _BUDGET.least)) for each in plan]


def _error(plan: list[SampledWidth], own: int) -> float:
    """The relative error of the distance that `plan` would give at the width `own`."""
    narrow, *wide = plan
    depth = max(len(affine_nodes(narrow.graph)) - 1, 1)
    # A wider network that stands for the limit is itself off by this share of the narrow one's gap.
    reference_error = 1 / _APART if wide else 0.0
    width_change_error = 0.0 if narrow.width == own else 1.0
    bias = depth / narrow.width * (width_change_error + reference_error)
    variance = sum(narrow.width**2 / each.width / (each.draws + 1e-9) for each in plan)
    return math.hypot(bias, math.sqrt(_NOISE * variance / depth) / (1 - reference_error))
