"""How much to sample. It follows from the problem's size, so a seed gives one result anywhere.

Costs are rough nanoseconds on one core.
"""

import dataclasses
import math

from widelimit._networks import Network, Node, lower
from widelimit._networks.layers import Affine, Nonlinearity
from widelimit._sampling import costs
from widelimit._sampling.forward import ForwardPass
from widelimit._support.checks import Array

MOST_DIRECTIONS = 48
_BUDGET = 17e9
_NETWORKS_SHARE, _FLOW_SHARE, _TAILS_SHARE = 0.65, 0.25, 0.1
_OVERRUN = 3  # Any sampling beats none by far, so the least may exceed the budget this many times.
_UNINTERRUPTED = 2e8
_CALLS = 8e4  # Python's own time for one layer of one batch.
_SMOOTH_ACTIVATION = 12.0

_BATCHES = 12
_LEAST_MEMBERS = 2
_MEMBERS_PER_UNIT = 16  # A batch of M adds about width/M to the flow's W², relatively.
_LEAST_WIDTH = 128  # Narrower networks need as many members, for their heavier tails.
_POINTS, _LEAST_POINTS = 2048, 256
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
        return min(round(self.members ** (1 / 3)), 12)

    def flow_points(self, rank: int, times: int) -> int:
        point = self.batches * times * self.members * (2.5 + 0.05 * rank**2)
        return max(min(round(_FLOW_SHARE * self.budget / point), self.points), _LEAST_POINTS)


def least_effort(net: Network, x: Array) -> float:
    """The effort below which nothing is sampled."""
    nodes = lower(net, x.shape[1:])
    arithmetic = _LEAST_MEMBERS * _network_cost(nodes, x) + _tail_cost(nodes, len(x))
    return (_BATCHES + 1) * (arithmetic / _OVERRUN + _CALLS * len(nodes)) / _BUDGET


def plan_sampling(net: Network, x: Array, effort: float) -> Plan:
    nodes, rows, budget = lower(net, x.shape[1:]), len(x), effort * _BUDGET
    head, terms = min(rows, MOST_DIRECTIONS), _terms(nodes, rows)
    # Besides drawing it: its optimal map, its inverses along the path, and its projection.
    member = _network_cost(nodes, x) + 4000 + 400 * head**2 + 0.3 * rows * terms * head
    tail = _tail_cost(nodes, rows)

    widths = [node.after.shape[-1] for node in nodes[:-1] if isinstance(node.layer, Affine)]
    width = max(min(widths), _LEAST_WIDTH)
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


def _terms(nodes: tuple[Node, ...], rows: int) -> int:
    """The rows of a network's last factor."""
    return min(rows, nodes[-1].before.shape[0] + 1)


def _tail_cost(nodes: tuple[Node, ...], rows: int) -> float:
    """Two changes of basis, and two singular value decompositions."""
    terms = _terms(nodes, rows)
    return 8000 + terms * rows * (0.1 * rows + 0.5 * terms + 150)


def _network_cost(nodes: tuple[Node, ...], x: Array) -> float:
    last = costs.compression(len(x), nodes[-1].before.shape[0])
    return 1.4 * (ForwardPass(nodes[:-1], x).nanoseconds + last) + len(x) * _smooth_cost(nodes)


def _smooth_cost(nodes: tuple[Node, ...]) -> float:
    """What transcendental activations cost one input, beyond a pass over the array."""
    return sum(
        _SMOOTH_ACTIVATION * math.prod(node.before.shape)
        if isinstance(node.layer, Nonlinearity) and node.layer.activation.slopes is None
        else _smooth_cost(node.branch)
        for node in nodes
    )
