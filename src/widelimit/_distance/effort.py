"""How much to sample. It follows from the problem's size, so a seed gives one result anywhere."""

import dataclasses
import math

from widelimit._networks import Network, lower
from widelimit._networks.layers import Affine
from widelimit._sampling import costs
from widelimit._sampling.forward import ForwardPass
from widelimit._support.checks import Array

MOST_DIRECTIONS = 48
_BATCHES = 12
_LEAST_MEMBERS = 2
_MOST_ENTRIES = 2**23  # Of one batch's factors.
_MEMBERS_PER_UNIT = 24  # A batch of M adds about width/M to the flow's W², relatively.
_POINTS = 4096
_OVERRUN = 3  # Any sampling beats none by far, so the least may exceed the budget this many times.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Independent `batches` of `members` networks each, after a pilot of the same size."""

    batches: int
    members: int
    tail_members: int  # Those of a batch whose whole covariance is used, not just its head.
    at_once: int
    budget: float  # Nanoseconds on one core, in all.
    effort: float

    @property
    def quartic_rank(self) -> int:
        """More directions have more moments than the pilot can tell from noise."""
        return min(round(self.members ** (1 / 3)), 12)

    @property
    def quartic_points(self) -> int:
        return max(round(_POINTS * self.effort * _BATCHES / self.batches), 256)

    def flow_points(self, rank: int, times: int) -> int:
        pair = 1.5 + 0.05 * rank**2
        affordable = 0.3 * self.budget / (self.batches * times * self.members * pair)
        return max(min(round(affordable), self.quartic_points), 128)


def least_effort(net: Network, x: Array) -> float:
    """The effort below which nothing is sampled."""
    least = (_BATCHES + 1) * _LEAST_MEMBERS * _network_cost(net, x)
    return least / (_OVERRUN * _budget(len(x)))


def plan_sampling(net: Network, x: Array, effort: float) -> Plan:
    rows, budget, network = len(x), effort * _budget(len(x)), _network_cost(net, x)
    head = min(rows, MOST_DIRECTIONS)
    member = network + 4000 + 400 * head**2
    body = lower(net, x.shape[1:])[:-1]
    widths = [node.after.shape[-1] for node in body if isinstance(node.layer, Affine)]
    wanted = effort * _MEMBERS_PER_UNIT * max(min(widths, default=0), 128) * math.sqrt(head / 4)
    members = max(min(wanted, 0.65 * budget / (member * (_BATCHES + 1))), _LEAST_MEMBERS)
    # Effort that no longer fits in a batch goes into more batches.
    surplus = max(members * head**2 / _MOST_ENTRIES, 1)
    batches, members = round(_BATCHES * surplus), round(members / surplus)

    terms = min(rows, body[-1].after.shape[-1] + 1)
    tail = 8000 + terms * rows * (0.1 * rows + 0.5 * terms + 150)
    tail_members = max(min(round(0.15 * budget / (batches * tail)), members), 1)
    at_once = max(min(int(2e8 / (member + tail)), 2**20 // (terms * rows)), 1)
    return Plan(batches, members, tail_members, at_once, budget, effort)


def _budget(rows: int) -> float:
    return 16e9 + 8e6 * min(rows, 2000)


def _network_cost(net: Network, x: Array) -> float:
    nodes = lower(net, x.shape[1:])
    terms = nodes[-1].before.shape[0]
    return ForwardPass(nodes[:-1], x).nanoseconds + costs.compression(len(x), terms)
