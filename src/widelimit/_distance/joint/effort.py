"""How much to sample. It follows from the problem's size, so a seed gives one result anywhere."""

import dataclasses
import math

from widelimit._networks.graph import Graph, Node, costs
from widelimit._networks.graph.rescaling import hidden_widths
from widelimit._support.budget import require_effort

MOST_DIRECTIONS = 48  # Of the kernel, that the flow moves.
MOST_QUARTIC_DIRECTIONS = 12  # That the test function reads. Its moments have four indices.
_BUDGET = 17e9  # Nanoseconds on one core, at effort 1.
_NETWORKS_SHARE, _FLOW_SHARE, _TAILS_SHARE = 0.65, 0.25, 0.1
_OVERRUN = 3  # Any sampling beats none by far, so the least may exceed the budget this many times.
_UNINTERRUPTED = 2e8  # Nanoseconds between two checks for Ctrl-C.

QUICK_EFFORT = 0.1  # Up to here no chains are run.
_HEAT_BUDGET = 58e9  # What the heat path gets in place of the flow, at effort 1.
_LEAST_FORCES = 2000  # With fewer, the flow gives the better bound.
_FORCES = 40_000  # The most at effort 1.

_BATCHES = 12
_LEAST_MEMBERS = 2
_MEMBERS_PER_UNIT = 16  # A batch of M adds about width/M to the flow's W², relatively.
_LEAST_WIDTH = 128  # Narrower networks need as many members, for their heavier tails.
_POINTS = 2048  # At effort 1.
_LEAST_POINTS = 256
_MOST_TAILS = 512
_MOST_ENTRIES = 2**22  # In one array of a batch.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Independent `batches` of `members` networks each, after one more as pilot."""

    batches: int
    members: int
    tail_members: int  # Those of a batch whose whole covariance is used, not just its head.
    points: int  # At which a batch's integrands are evaluated.
    at_once: int
    tails_at_once: int
    budget: float

    @property
    def quartic_rank(self) -> int:
        """More directions have more moments than the pilot can tell from noise."""
        return min(round(self.members ** (1 / 3)), MOST_QUARTIC_DIRECTIONS)

    def flow_points(self, rank: int, times: int) -> int:
        point = self.batches * times * self.members * costs.mixture_term(rank)
        return max(min(round(_FLOW_SHARE * self.budget / point), self.points), _LEAST_POINTS)


def least_effort(graph: Graph[Node], rows: int) -> float:
    """The effort below which nothing is sampled."""
    tail = costs.tail_coupling(rows, _terms(graph, rows))
    arithmetic = _LEAST_MEMBERS * _network_cost(graph, rows) + tail
    overhead = costs.BRACKET_NODE * len(graph.nodes[1:])
    return (_BATCHES + 1) * (arithmetic / _OVERRUN + overhead) / _BUDGET


def require_sampling(graph: Graph[Node], rows: int, effort: float) -> None:
    what = "The distance of any network but a plain stack comes from sampling, and this one"
    require_effort(least_effort(graph, rows), effort, what, "Use fewer inputs or narrower layers")


def plan_sampling(graph: Graph[Node], rows: int, effort: float) -> Plan:
    budget, head, terms = effort * _BUDGET, min(rows, MOST_DIRECTIONS), _terms(graph, rows)
    member = _network_cost(graph, rows) + costs.optimal_map(rows, terms, head)
    tail = costs.tail_coupling(rows, terms)

    width = max(min(filter(None, hidden_widths(graph)), default=0), _LEAST_WIDTH)
    wanted = effort * _MEMBERS_PER_UNIT * width * math.sqrt(max(head / 4, 1))
    members = max(min(wanted, _NETWORKS_SHARE * budget / (member * (_BATCHES + 1))), _LEAST_MEMBERS)
    # Effort that no longer fits in a batch goes into more batches.
    surplus = max(members * head**2 / _MOST_ENTRIES, 1)
    batches, members = round(_BATCHES * surplus), round(members / surplus)
    tails = _TAILS_SHARE * budget / (batches * tail)
    if rows <= head:  # The flow takes nearly all directions, so little depends on the rest.
        tails = min(tails, effort * _MOST_TAILS)
    return Plan(
        batches=batches,
        members=members,
        tail_members=max(min(round(tails), members), 1),
        points=max(round(_POINTS * effort / surplus), _LEAST_POINTS),
        at_once=max(min(int(_UNINTERRUPTED / member), _MOST_ENTRIES // (terms * rows)), 1),
        tails_at_once=max(int(_UNINTERRUPTED / tail), 1),
        budget=budget,
    )


def heat_budget(force: float, effort: float) -> float:
    """Nanoseconds for the heat path, or 0 if too few forces of that cost are affordable."""
    budget = effort * min(_HEAT_BUDGET, _FORCES * force)
    return budget if budget >= _LEAST_FORCES * force else 0.0


def _terms(graph: Graph[Node], rows: int) -> int:
    """The rows of a network's last factor."""
    return min(rows, graph.last.fan_in + 1)


def _network_cost(graph: Graph[Node], rows: int) -> float:
    last = costs.compression(rows, graph.last.fan_in)
    return costs.BRACKET_DRAW_FACTOR * (costs.forward_pass(graph.nodes[:-1], rows) + last)
