"""Several inputs: gathers every bound that holds for the network, and keeps the best two."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.bounds import bound
from widelimit._distance.joint.effort import least_effort, plan_sampling
from widelimit._distance.joint.eigenbasis import Eigenbasis
from widelimit._distance.joint.first_order import mlp_estimate, sampled_estimate
from widelimit._distance.joint.many_rows import ManyRows
from widelimit._distance.joint.sampled import End, Networks, Sampled, draw_pilot, sampled_bounds
from widelimit._distance.one_input import row_distances
from widelimit._networks import MLP
from widelimit._networks.graph import Graph, Node, lower
from widelimit._support.checks import Array
from widelimit._support.errors import ConvergenceError, FloatRangeError, ResourceError
from widelimit._support.estimate import CONFIDENCE, Estimate
from widelimit._support.parallel import Runner

_TIGHT = 1.05  # A proven bracket that sampling would not improve.
_ESTIMATE = "first order in 1/width"


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network with hidden layers, on inputs where its limit is not zero."""

    x: Array  # The distinct rows.
    copies: NDArray[np.intp]  # For each row as given, its place in `x`.
    outputs: int
    kernel: Array  # Of `x`.
    effort: float
    stream: np.random.SeedSequence
    runner: Runner
    confidence: float = CONFIDENCE

    @property
    def roots(self) -> Array:
        """m equal rows are as far from their limit as one row whose output is scaled by √m."""
        return np.sqrt(np.bincount(self.copies))

    def basis(self) -> Eigenbasis:
        largest = self.roots.max()  # Divided out, since the kernel may be near float64's limit.
        basis = Eigenbasis.of(self.kernel * np.outer(self.roots / largest, self.roots / largest))
        return dataclasses.replace(basis, unit=basis.unit * largest)

    def networks(self, graph: Graph[Node], basis: Eigenbasis) -> Networks:
        plan = plan_sampling(graph, len(self.x), self.effort)
        return Networks(graph, self.x, self.roots, self.outputs, basis, plan)

    def sample(self, networks: Networks, pilot: Array) -> Sampled:
        return sampled_bounds(networks, pilot, self.confidence, self.stream, self.runner)


def mlp_bracket(net: MLP, problem: Problem) -> tuple[Estimate, tuple[float, float]]:
    """Also the least and the greatest distance of one row alone."""
    x, variances = problem.x[problem.copies], problem.kernel.diagonal()[problem.copies]
    runner = problem.runner
    rows, errors = row_distances(net, x, 2, runner)
    lowers = [End(math.hypot(*np.maximum(rows - errors, 0)), "single rows (proven)")]
    # A row's root mean square is within its own distance of the limit's.
    sizes = math.sqrt(net.outputs) * np.sqrt(variances)
    uppers = [End(math.hypot(*sizes, *(sizes + rows + errors)), "independent coupling (proven)")]
    if net.activation.lipschitz is not None:
        options = {"workers": runner.workers, "executor": runner.executor}
        proven = bound(net, x, progress=runner.progress, **options)
        uppers.append(End(proven.value, "layer-by-layer bound (proven)"))

    basis = problem.basis()
    (own,) = problem.stream.spawn(1)  # What it spawns leaves the flow's streams as they are.
    generator = np.random.default_rng(own)
    value = mlp_estimate(net, x, variances, basis.values / basis.values.sum(), rows, generator)
    note = ""
    if min(end.value for end in uppers) > _TIGHT * lowers[0].value:
        sampled = _sampled_if_possible(net, problem, basis, value, lowers[0].value, own)
        lowers, uppers, note = [*lowers, *sampled.lowers], [*uppers, *sampled.uppers], sampled.note
    bracket = _best(value, f"{_ESTIMATE}, calibrated on single rows", lowers, uppers, note)
    return bracket, (float(rows.min()), float(rows.max()))


def sampled_bracket(graph: Graph[Node], problem: Problem) -> Estimate:
    """Only what follows from the output being Gaussian given the last features."""
    basis = problem.basis()
    networks = problem.networks(graph, basis)
    pilot = draw_pilot(networks, problem.stream, problem.runner)
    sampled = problem.sample(networks, pilot)
    value = sampled_estimate(basis, pilot, problem.outputs)
    lowers = [End(0.0, "none found"), *sampled.lowers]
    uppers = [End(math.inf, "none found"), *sampled.uppers]
    return _best(value, f"{_ESTIMATE}, from sampled moments", lowers, uppers, sampled.note)


def _sampled_if_possible(
    net: MLP,
    problem: Problem,
    basis: Eigenbasis,
    estimate: float,
    proven: float,
    own: np.random.SeedSequence,
) -> Sampled:
    """An MLP has proven ends to fall back on."""
    # The output units are alike, so the sampler need make room for only one.
    graph = lower(dataclasses.replace(net, outputs=1), problem.x.shape[1:])
    if problem.effort < (needed := least_effort(graph, len(problem.x))):
        return Sampled(note=f"sampling would need an effort of {math.ceil(10 * needed) / 10:,}")
    try:
        networks, stream, runner = problem.networks(graph, basis), problem.stream, problem.runner
        pilot = draw_pilot(networks, stream, runner)
        many = ManyRows(net, networks, pilot, estimate, proven, problem.effort, own, runner)
        return many.bounds(problem.confidence) or problem.sample(networks, pilot)
    except (ConvergenceError, FloatRangeError, ResourceError) as error:
        return Sampled(note=f"sampling failed: {error}")


def _best(value: float, source: str, lowers: list[End], uppers: list[End], note: str) -> Estimate:
    """The first of `lowers` is certain. A sampled end that contradicts another is passed over."""
    upper = min((end for end in uppers if end.value >= lowers[0].value), key=lambda end: end.value)
    lower = max((end for end in lowers if end.value <= upper.value), key=lambda end: end.value)
    parts = [
        f"lower: {lower.source}",
        f"upper: {upper.source}",
        f"value: {source} (estimate)",
        note,
    ]
    kept = min(max(value, lower.value), upper.value)
    return Estimate.between(
        kept, lower.value, upper.value, "extrapolated", "; ".join(filter(None, parts))
    )
