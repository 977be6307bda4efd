"""The widths at which a graph is sampled, and how often. They follow from its size alone.

The shape of an output's law is measured to a relative error that does not depend on the width.
Its variance differs from the limit's by 1/width, under noise of √(1/width) for each draw, so a
wide network is better measured at a narrower width. That leaves an error of second order.
"""

import math
from typing import NamedTuple

from widelimit._finite.sampling.shared import feature_nanoseconds
from widelimit._networks import Network, layers
from widelimit._networks.graph import Graph, Node, lower
from widelimit._networks.graph.patterns import affine_nodes, input_shape
from widelimit._networks.graph.rescaling import hidden_widths, next_fitting_width, with_width
from widelimit._support.errors import NotCoveredError, ResourceError

_BUDGET = 5e9  # Nanoseconds on one core, at effort 1.
_OVERRUN = 10
_TALLY, _TALLY_ENTRY, _TALLY_CHANNEL = 300.0, 8.0, 40.0  # Nanoseconds for a draw, and its parts.
_LEAST_DRAWS, _MOST_DRAWS = 512, 1.5e6
_LEAST_WIDTH, _MOST_WIDTH = 4, 4096
_CHANNEL_SHARE = 0.3
_APART = 4  # The ratio of two widths whose variances are compared.
# The distance's relative errors are about depth / width, and √(_NOISE × width / depth / draws).
_NOISE = 0.8


class Level(NamedTuple):
    graph: Graph[Node]
    width: int
    draws: int  # Of networks, each on one item.


def own_width(graph: Graph[Node]) -> int:
    return min(filter(None, hidden_widths(graph)), default=1)


def has_independent_channels(graph: Graph[Node]) -> bool:
    """Whether the last layer reads one hidden layer, whose channels never meet."""
    meeting = layers.LayerNorm | layers.Attend | layers.Join
    return len(affine_nodes(graph)) == 2 and not any(isinstance(n.op, meeting) for n in graph.nodes)


def can_rescale(net: Network, graph: Graph[Node]) -> bool:
    try:
        return graph.last.input_is_random and bool(next_fitting_width(net, graph, 1))
    except NotCoveredError:
        return False


def plan_levels(
    net: Network, graph: Graph[Node], rows: int, effort: float, knows_limit: bool
) -> list[Level]:
    """One level, or if the limit's variance is not known, a narrow and a wide one."""
    own, by_channel = own_width(graph), has_independent_channels(graph)

    def level(width: int, share: float = 1.0) -> Level:
        sized = graph
        if width != own:
            width = next_fitting_width(net, graph, width)
            sized = lower(with_width(net, graph, width), input_shape(graph))
        cost = feature_nanoseconds(sized, rows) + _TALLY + _TALLY_ENTRY * sized.last.fan_in
        cost += _TALLY_CHANNEL * width * by_channel
        return Level(sized, width, int(effort * min(share * _BUDGET / cost, _MOST_DRAWS)))

    widths = [own]
    while can_rescale(net, graph) and widths[-1] > _LEAST_WIDTH:
        widths.append(min(widths[-1] * 2 // 3, _MOST_WIDTH))
    if by_channel:
        # Every channel is a draw, so far fewer networks will do.
        fits = (level(width, _CHANNEL_SHARE) for width in widths if width <= _MOST_WIDTH)
        plan = [next((each for each in fits if each.draws >= 4 * _LEAST_DRAWS), level(widths[-1]))]
    elif knows_limit:
        plan = min(([level(width)] for width in widths), key=lambda each: _error(each, own))
    else:
        narrow = {own, *(max(width // _APART, min(_LEAST_WIDTH, own)) for width in widths)}
        pairs = ([level(width, 0.4), level(_APART * width, 0.6)] for width in sorted(narrow))
        plan = min(pairs, key=lambda each: _error(each, own))
    if (draws := min(each.draws for each in plan)) * _OVERRUN / min(effort, 1) < _LEAST_DRAWS:
        needed = math.ceil(effort * _LEAST_DRAWS / _OVERRUN / max(draws, 1))
        raise ResourceError(
            f"This network is too large to sample at effort={effort:g}. Use smaller inputs or "
            "fewer layers, or narrow its widest layers"
            + (f", or raise effort to {needed}." if draws else ".")
        )
    return [each._replace(draws=max(each.draws, _LEAST_DRAWS)) for each in plan]


def _error(plan: list[Level], own: int) -> float:
    narrow, *wide = plan
    depth = max(len(affine_nodes(narrow.graph)) - 1, 1)
    noise = sum(narrow.width**2 / each.width / (each.draws + 1e-9) for each in plan)
    reach = (narrow.width != own) + bool(wide) / _APART
    return math.hypot(
        depth / narrow.width * reach, math.sqrt(_NOISE * noise / depth) / (1 - bool(wide) / _APART)
    )
