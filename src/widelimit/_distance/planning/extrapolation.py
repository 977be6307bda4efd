"""The width for a network whose distance is known only by sampling."""

import math

from widelimit._distance.joint.effort import plan_sampling
from widelimit._distance.joint.estimates import estimate_by_sampling
from widelimit._distance.joint.true_distance import require_bracket, require_effort
from widelimit._networks import Network
from widelimit._networks.graph import lower
from widelimit._networks.graph.rescaling import next_fitting_width, with_width
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed

_FIRST_WIDTH, _LEAST_AFFORDED_WIDTH = 32, 8
_ROUNDS = 3
_CLOSE = 1.5  # An answer within this factor of the sampled width is not sampled again.
# The estimate's relative variance is in proportion to width / draws, so wider needs more draws.
_DRAWS_PER_UNIT = 24


def extrapolated_width(
    net: Network, x: Array, distance: float, effort: float, rng: Seed, runner: Runner
) -> tuple[int | None, str, Network]:
    """The width at which `net` is at this `distance`, how it was found, and the network sampled.

    The distance falls as 1/width. It is sampled as near to the answer as the effort allows.
    """
    graph, shape = lower(net, x.shape[1:]), x.shape[1:]
    require_bracket(len(x), 2)

    def affordable(width: int) -> int:
        while width > _LEAST_AFFORDED_WIDTH:
            rescaled = with_width(net, graph, next_fitting_width(net, graph, width))
            plan = plan_sampling(lower(rescaled, shape), len(x), effort)
            if plan.batches * plan.members >= _DRAWS_PER_UNIT * width:
                break
            width = max(width * 2 // 3, _LEAST_AFFORDED_WIDTH)
        return next_fitting_width(net, graph, width)

    width = affordable(_FIRST_WIDTH)
    for _ in range(_ROUNDS):
        sampled, rescaled = width, with_width(net, graph, width)
        require_effort(lower(rescaled, shape), len(x), effort)
        needed = width * estimate_by_sampling(rescaled, x, effort, rng, runner) / distance
        if needed > MAX_WIDTH:
            reason = f"The tolerance is out of reach: it needs a width above {MAX_WIDTH:.0e}."
            return None, reason, rescaled
        width = affordable(max(math.ceil(min(needed, 2**20)), 1))
        if 1 / _CLOSE < width / sampled < _CLOSE:
            break
    method = (
        f"The narrowest hidden layer's width, from sampling at width {sampled:,} and a distance "
        "that falls as 1/width; not a bound."
    )
    return next_fitting_width(net, graph, max(math.ceil(needed), 1)), method, rescaled
