"""The sampled ends of the bracket: a pilot chooses the method, and fresh batches evaluate it."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit._distance.joint.effort import MOST_DIRECTIONS, Plan
from widelimit._distance.joint.eigenbasis import Eigenbasis
from widelimit._distance.joint.quartic import Quartic
from widelimit._distance.joint.transport_path import Flow
from widelimit._finite.sampling import output_factors
from widelimit._networks.graph import Graph, Node
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import ConvergenceError
from widelimit._support.floats import ratio
from widelimit._support.parallel import Runner, checkpoint, spans
from widelimit._support.phrases import counted, option

_PARTS = 3  # The flow, the Bures coupling and the quartic share the risk equally.
_PILOT_TASKS = 2
_KERNEL_ERROR = 1e-9  # Relative. A distance below it cannot be told from 0.
_WILD = 1e6  # Times the limit. With a finite second moment, no sample would reach it.
_ALIKE = 1e-12  # A relative variance that is rounding alone.
_COCHRAN = 25  # A mean is near enough to normal from this many times the squared skewness.


class End(NamedTuple):
    """One end of a bracket, and what produced it."""

    value: float
    source: str


class Sampled(NamedTuple):
    """Bounds that hold together at the confidence asked for. If none, `note` says why."""

    lowers: tuple[End, ...] = ()
    uppers: tuple[End, ...] = ()
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Networks:
    """Draws networks in groups that fit in memory and leave room for Ctrl-C."""

    graph: Graph[Node]
    x: Array
    roots: Array  # Of the number of times that each row counts.
    outputs: int
    basis: Eigenbasis
    plan: Plan

    def factors(self, count: int, generator: np.random.Generator) -> Iterator[Array]:
        for span in spans(count, self.plan.at_once):
            checkpoint()
            factors = output_factors(self.graph, self.x, span.stop - span.start, generator)
            factors *= self.roots
            if np.abs(factors).max() > _WILD * self.basis.unit:
                raise ConvergenceError(
                    f"Some finite networks are over {_WILD:,.0f} times the size of their limit, so "
                    "the distance may be infinite. Scale x down, or lower "
                    f"{option('weight_variance')}."
                )
            yield factors

    def end(self, square: float, side: int) -> float:
        """A lower (−1) or upper (1) end, from its square in the eigenbasis's unit."""
        allowance = _KERNEL_ERROR * math.sqrt(self.outputs * self.basis.values.sum())
        return self.basis.unit * max(math.sqrt(square) + side * allowance, 0)

    def limit(self, squares: Array, side: int, risk: float) -> float:
        """The same, from each batch's estimate of the square."""
        return self.end(float(_student_limit(squares, side, risk)), side)


def draw_pilot(
    networks: Networks, stream: np.random.SeedSequence, runner: Runner, batches: int = 1
) -> Array:
    """Whitened triangular factors, on as many leading directions as any method may take."""
    draw = functools.partial(_pilot, networks)
    streams = stream.spawn(batches * _PILOT_TASKS)
    return np.concatenate(list(runner.map(draw, streams, "Pilot networks")))


def sampled_bounds(
    networks: Networks,
    pilot: Array,
    confidence: float,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Sampled:
    basis, plan = networks.basis, networks.plan
    generator = np.random.default_rng(stream.spawn(1)[0])
    with one_blas_thread():
        flow = Flow.fitted(basis, pilot, networks.outputs, plan.members)
        leading = basis.values[: min(plan.quartic_rank, basis.rank)]
        quartic = Quartic.fitted(leading, pilot, networks.outputs, generator)
    evaluate = functools.partial(_batch, networks, flow, quartic)
    batches = runner.map(evaluate, stream.spawn(plan.batches), "Bracketing the distance")
    speeds, tails, bures, duals, moments = map(np.array, zip(*batches, strict=True))
    if is_heavy_tailed(moments.mean(axis=0), plan.members * plan.batches):
        note = "sampling was discarded: the networks drawn were dead, or too heavy-tailed"
        return Sampled(note=note)

    risk = (1 - confidence) / _PARTS
    # Any tangent of (∫ √u dt)² is above that concave function, and linear in each batch.
    least = speeds.std(axis=0) / len(speeds) ** 0.5
    roots = np.sqrt(np.maximum(_student_limit(speeds, 1, risk), least))
    lengths = (flow.weights @ roots) * (speeds @ ratio(flow.weights, roots))
    flow_name = "averaged flow" + _on(flow.rank, basis, " and Gaussian coupling of the rest")
    quartic_name = "quartic test function" + _on(quartic.rank, basis)
    lower = End(networks.limit(duals, -1, risk), f"{quartic_name} (sampled)")
    by_flow = End(networks.limit(lengths + tails, 1, risk), f"{flow_name} (sampled)")
    by_bures = End(networks.limit(bures, 1, risk), "Bures coupling (sampled)")
    return Sampled((lower,), (by_flow, by_bures))


def _student_limit(means: Array, side: int, risk: float) -> Array:
    """A one-sided limit on a mean that cannot be negative, from the `means` of the batches."""
    error = means.std(axis=0, ddof=1) / math.sqrt(len(means))
    margin = -special.stdtrit(len(means) - 1, risk) * error
    return np.maximum(means.mean(axis=0) + side * margin, 0)


def _on(rank: int, basis: Eigenbasis, rest: str = "") -> str:
    return "" if rank == basis.rank else f" on {counted(rank, 'leading direction')}{rest}"


def _pilot(networks: Networks, stream: np.random.SeedSequence) -> Array:
    rank = min(networks.basis.rank, MOST_DIRECTIONS)
    count = math.ceil(networks.plan.members / _PILOT_TASKS)
    groups = networks.factors(count, np.random.default_rng(stream))
    return np.concatenate([networks.basis.triangles(factors, rank) for factors in groups])


def _batch(
    networks: Networks, flow: Flow, quartic: Quartic, stream: np.random.SeedSequence
) -> tuple[Array, float, float, float, Array]:
    """The flow's squared speeds; the squared tail, Bures and quartic ends; `size_moments`."""
    basis, plan, generator = networks.basis, networks.plan, np.random.default_rng(stream)
    heads, sizes, tails, bures = [], [], list[float](), list[float]()
    for factors in networks.factors(plan.members, generator):
        heads.append(basis.triangles(factors, max(flow.rank, quartic.rank)))
        sizes.append(np.square(factors / basis.unit).sum(axis=(1, 2)) / basis.values.sum())
        for span in spans(min(plan.tail_members - len(tails), len(factors)), plan.tails_at_once):
            checkpoint()
            tails.extend(networks.outputs * basis.tail_costs(factors[span], flow.rank))
            bures.extend(networks.outputs * basis.tail_costs(factors[span], 0))
    batch = np.concatenate(heads)
    speeds = flow.squared_speeds(batch, plan.flow_points(flow.rank, len(flow.times)), generator)
    dual = quartic.squared_distance(batch, plan.points, generator)
    return speeds, fmean(tails), fmean(bures), dual, size_moments(np.concatenate(sizes))


def size_moments(sizes: Array) -> Array:
    """The means of the first three powers of tr A / tr K."""
    return (sizes[:, None] ** np.arange(1, 4)).mean(axis=0)


def is_heavy_tailed(moments: Array, count: int) -> bool:
    """Whether rare networks carry the output's variance, so that sample means would mislead."""
    mean, square, cube = moments
    variance = square - mean**2
    if variance <= mean**2:  # Light tails, unless all that we saw is the same dead network.
        return bool(variance <= _ALIKE * mean**2 and mean < 0.5)
    skewness = (cube - 3 * mean * variance - mean**3) / variance / math.sqrt(variance)
    return bool(cube == 0 or _COCHRAN * skewness**2 > count)
