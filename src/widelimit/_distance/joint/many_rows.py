"""An MLP's sampled ends where the averaged flow would be loose: the heat path, and block norms.

Pilots decide whether to come here, so that the ends themselves are evaluated on fresh networks.
"""

import dataclasses
import functools
import math

import numpy as np

from widelimit._distance.joint import block_norms
from widelimit._distance.joint.block_norms import BlockNorms
from widelimit._distance.joint.effort import MOST_QUARTIC_DIRECTIONS, QUICK_EFFORT, heat_budget
from widelimit._distance.joint.heat_bound import heat_bound, plan_heat
from widelimit._distance.joint.heat_path import HeatPath
from widelimit._distance.joint.quartic import Quartic
from widelimit._distance.joint.sampled import (
    End,
    Networks,
    Sampled,
    is_heavy_tailed,
    sampled_bounds,
    size_moments,
)
from widelimit._distance.joint.transport_path import flow_forecast
from widelimit._finite.conditioning.hidden import HiddenLayers
from widelimit._networks import MLP
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner

_LOOSE = 2.5  # The flow keeps the work unless it would end this many times above the estimate.
_PARTS = 3  # The heat path, the lower end, and the flow if it is needed after all, share the risk.
_RESOLVED = 1e-5  # Relative. The heat path has no bands for a smaller distance.
_FORECAST_NETWORKS = 2  # For the cost of the flow's tail, which varies little among them.
_PILOT_BATCHES = 2
_LOWER_SHARE = 0.6  # Of the networks that the flow would have had.
_LEAST_MEMBERS = 8
_MOST_OUTPUTS = 256
_RANGE = 1e100  # Of the outputs' size. Beyond it the noise's variance could leave float64.


@dataclasses.dataclass(frozen=True)
class ManyRows:
    net: MLP
    networks: Networks
    pilot: Array
    estimate: float  # Of the distance.
    proven: float  # The lower end to beat.
    effort: float
    stream: np.random.SeedSequence
    runner: Runner

    @one_blas_thread()
    def bounds(self, confidence: float) -> Sampled | None:
        """None where the effort is better spent on the flow."""
        networks, stream, runner = self.networks, self.stream, self.runner
        basis, risk = networks.basis, (1 - confidence) / _PARTS
        is_in_range = self.net.outputs <= _MOST_OUTPUTS and 1 / _RANGE < basis.unit < _RANGE
        if self.effort <= QUICK_EFFORT or not is_in_range:
            return None
        generator = np.random.default_rng(stream.spawn(1)[0])
        flow = self._flow_forecast(generator)
        if flow <= max(_LOOSE * self.estimate, _RESOLVED * basis.unit):
            return None
        path = HeatPath(HiddenLayers.on(self.net, networks.x), networks.roots, basis)
        if not (budget := heat_budget(path.force_nanoseconds(), self.effort)):
            return None
        head = min(round(math.sqrt(networks.plan.members) / 2), MOST_QUARTIC_DIRECTIONS, basis.rank)
        edges = block_norms.candidate_edges(max(head, 1), len(basis.values))
        draw = functools.partial(_draw, networks, edges)
        pilots = runner.map(draw, stream.spawn(_PILOT_BATCHES), "Pilot networks")
        norms = np.concatenate([each for _, each in pilots])
        sizes = norms[..., -1].mean(axis=1) / (self.net.outputs * basis.values.sum())
        if is_heavy_tailed(size_moments(sizes), len(sizes)):
            return None
        plan = plan_heat(path, self.estimate / basis.unit, budget, stream, runner)
        if basis.unit * plan.forecast > flow:
            return None

        heat = heat_bound(path, plan, risk, stream, runner)
        upper = End(networks.end(heat**2, 1), "heat path (sampled)")
        lowers = self._lower(edges, norms, risk, generator)
        if upper.value <= flow:
            return Sampled(lowers, (upper,))
        rest = sampled_bounds(networks, self.pilot, 1 - risk, stream, runner)
        return Sampled((*lowers, *rest.lowers), (upper, *rest.uppers))

    def _flow_forecast(self, generator: np.random.Generator) -> float:
        basis, outputs = self.networks.basis, self.net.outputs
        rank, uncancelled = flow_forecast(basis, self.pilot, outputs, self.networks.plan.members)
        groups = self.networks.factors(_FORECAST_NETWORKS, generator)
        tail = np.concatenate([basis.tail_costs(factors, rank) for factors in groups]).mean()
        return math.hypot(self.estimate, basis.unit * math.sqrt(outputs * (tail + uncancelled)))

    def _lower(
        self, edges: list[int], norms: Array, risk: float, generator: np.random.Generator
    ) -> tuple[End, ...]:
        """The quartic on the leading directions, and block norms on the rest. Squares add."""
        basis, plan, outputs = self.networks.basis, self.networks.plan, self.net.outputs
        quartic = Quartic.fitted(basis.values[: edges[0]], self.pilot, outputs, generator)
        blocks = BlockNorms.fitted(basis.values, edges, norms, outputs)
        forecast = quartic.squared_distance(self.pilot, plan.points, generator) + blocks.forecast
        if self.networks.end(max(forecast, 0), -1) <= self.proven:
            return ()
        evaluate = functools.partial(_squared_lower, self.networks, quartic, blocks)
        squares = self.runner.map(evaluate, self.stream.spawn(plan.batches), "The lower end")
        value = self.networks.limit(np.array(list(squares)), -1, risk)
        return (End(value, "quartic test function and norms of blocks (sampled)"),)


def _draw(
    networks: Networks, edges: list[int], stream: np.random.SeedSequence
) -> tuple[Array, Array]:
    """A batch's whitened factors on the directions before the first edge, and its norms."""
    basis, generator = networks.basis, np.random.default_rng(stream)
    share = _LOWER_SHARE * block_norms.COLUMNS / block_norms.columns(networks.outputs)
    members = max(round(share * networks.plan.members), _LEAST_MEMBERS)
    heads, norms = [], []
    for factors in networks.factors(members, generator):
        heads.append(basis.triangles(factors, edges[0]))
        norms.append(block_norms.squared_norms(basis, factors, edges, networks.outputs, generator))
    return np.concatenate(heads), np.concatenate(norms)


def _squared_lower(
    networks: Networks, quartic: Quartic, blocks: BlockNorms, stream: np.random.SeedSequence
) -> float:
    heads, norms = _draw(networks, blocks.edges, stream)
    generator = np.random.default_rng(stream.spawn(1)[0])
    head = quartic.squared_distance(heads, networks.plan.points, generator)
    return head + blocks.squared_distance(norms)
