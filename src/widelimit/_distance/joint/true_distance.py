"""The Wasserstein distance between a finite network and its Gaussian limit.

On several inputs it is bracketed: every bound that holds is gathered, and the best two are kept.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bounds import bound_from, spectra_of
from widelimit._distance.joint.effort import least_effort, require_sampling
from widelimit._distance.joint.estimates import (
    estimate_distance,
    exact_rows,
    networks_of,
    sampled_estimate,
    stack_estimate,
)
from widelimit._distance.joint.many_rows import ManyRows
from widelimit._distance.joint.sampled import End, Sampled, draw_pilot, sampled_bounds
from widelimit._distance.one_input import one_input_distance
from widelimit._finite.subject import NetworkSubject, network_subject
from widelimit._finite.variance_errors import Spread, spread_of
from widelimit._networks import Network
from widelimit._networks.graph import Graph, Node, is_gaussian, lower
from widelimit._networks.layers import Dense
from widelimit._support import checks
from widelimit._support.budget import checked_effort
from widelimit._support.errors import (
    ConvergenceError,
    FloatRangeError,
    NotCoveredError,
    ResourceError,
)
from widelimit._support.estimate import CONFIDENCE, DistanceResult, Estimate, Kind, stored_kind
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, root_stream

MAX_ROWS = 4000
_TIGHT = 1.05  # A proven bracket that sampling would not improve.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Distance(DistanceResult):
    """W_p between a finite network's outputs and their limit, with a bracket around it.

    Attributes
    ----------
    value
        Exact for a plain stack on one input. Otherwise an estimate, kept inside the bracket.
    lower, upper
        The true distance lies between them. For an exact value they carry its numerical error.
        `upper` is infinite if nothing bounds the distance.
    relative
        `value` divided by `limit_size`.
    relative_range
        `lower` and `upper`, divided likewise.
    kind
        "exact", or "extrapolated" for a `value` of first order in 1/width. The bracket does not
        rest on that rate. An exact value counts as "sampled" if it depends on variances that
        `from_torch` could only measure. In a sweep of outputs or differences it is as in
        `MarginalDistance`.
    method
        What produced each number, and whether it is exact, proven, sampled or an estimate.
    p
        The order of the distance.
    confidence
        The probability with which sampled ends hold, all together.
    limit_size
        The root mean square norm of the limit, √(outputs · tr K).
    row_range
        The least and the greatest exact distance of one row alone. None but for a plain stack.
    """

    value: float
    lower: float
    upper: float
    relative: float
    kind: Kind
    method: str
    p: float
    confidence: float
    limit_size: float
    row_range: tuple[float, float] | None

    @property
    def relative_range(self) -> tuple[float, float]:
        size = self.limit_size or 1.0
        return self.lower / size, self.upper / size

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "kind" not in state:  # Stored by version 1.
            state["kind"] = stored_kind(state["method"], state["lower"])
        vars(self).update(state)

    def __repr__(self) -> str:
        return (
            f"Distance(value={self.value:.4g}, lower={self.lower:.4g}, upper={self.upper:.4g}, "
            f"relative={self.relative:.4g}, p={self.p:g}, method={self.method!r})"
        )


def distance(
    net: Network,
    x: ArrayLike,
    *,
    p: float = 2,
    confidence: float = 0.99,
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Distance:
    """The true Wasserstein distance from a finite network to its limit, with no noise floor.

    It is W_p(F, G) = min (E ‖F − G‖^p)^(1/p) over couplings of the network's outputs F on all of
    `x` with the limit's, G. For an MLP on one input it is computed exactly. Otherwise W₂ is
    bracketed. The lower end is the better of the rows' exact distances and a quartic test
    function (Kantorovich duality). The upper end is the best of an averaged flow (Benamou and
    Brenier, 2000), the Bures coupling and `bound`. For an MLP on rows that spread over many
    directions, Markov chains along the heat path take the flow's place, and norms of blocks of
    directions add to the test function.

    Parameters
    ----------
    net
        Any network with Gaussian weights and biases that ends in `Dense`. A `Sequential` that is
        a plain stack of dense layers counts as the `MLP` that it is. For other laws, use
        `marginal_distance`.
    x
        Shape (inputs, features), or (inputs, rows, columns, channels). At most 4000 inputs.
    p
        Any order from 1 up for an MLP on one input. Otherwise 2.
    confidence
        The probability with which the bracket holds. Sampled ends are Student limits over
        independent batches, so it is approximate.
    effort
        Scales the amount of sampling. More takes longer, and narrows the bracket. At 1, a large
        table takes up to about a minute of CPU time. Up to 0.1 no chains are run.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and a progress bar.
    """
    subject = network_subject(net, x, Runner(workers, executor, progress))
    p = checks.real(p, "p", minimum=1)
    confidence = checks.real(confidence, "confidence", above=0, below=1)
    return joint_distance(subject, checked_effort(effort), rng, p, confidence)


def joint_distance(
    subject: NetworkSubject,
    effort: float,
    rng: Seed,
    p: float = 2.0,
    confidence: float = CONFIDENCE,
) -> Distance:
    stack, stream, rows = subject.stack, root_stream(rng), len(subject.x)
    require_gaussian_given_features(subject.graph)
    # Without a hidden layer any number of rows will do, since the whole kernel is never needed.
    if subject.width and not (stack and rows == 1):
        require_bracket(rows, p)
        if not stack:
            require_sampling(subject.graph, len(subject.distinct[0]), effort)
    size, row_range = subject.size, None
    if not subject.width or not size:
        reason = "with no hidden layer the output is Gaussian" if size else "the output is zero"
        found, row_range = Estimate.exact(0.0, 0.0, reason), (0.0, 0.0) if stack else None
    elif stack and rows == 1:
        value, error = map(float, one_input_distance(stack, subject.flat[0], p))
        method = "quadrature over the law of the output's variance, with no sampling"
        found, row_range = Estimate.exact(value, error, method), (value, value)
    elif stack:
        found, alone = _stack_bracket(subject, effort, confidence, stream), exact_rows(subject)[0]
        row_range = float(alone.min()), float(alone.max())
    else:
        found = _sampled_bracket(subject, effort, confidence, stream)
    found = joint_spread(subject, effort, p).around(found, confidence)
    return as_distance(found, size, p, confidence, row_range)


def as_distance(
    found: Estimate, size: float, p: float, confidence: float, row_range: tuple[float, float] | None
) -> Distance:
    return Distance(
        value=found.value,
        lower=found.lower,
        upper=found.upper,
        relative=found.value / size if size else 0.0,
        kind=found.kind,
        method=found.method,
        p=p,
        confidence=confidence,
        limit_size=size,
        row_range=row_range,
    )


def joint_spread(subject: NetworkSubject, effort: float, p: float = 2.0) -> Spread:
    """What the errors of measured variances do to the relative distance."""

    def rough(each: NetworkSubject, effort: float) -> float:
        if p == 2 or not each.width:
            return estimate_distance(each, 0, effort)
        return joint_distance(each, effort, 0, p).relative  # It is exact, on one input.

    return spread_of(subject, rough, effort)


def require_gaussian_given_features(graph: Graph[Node]) -> None:
    """Every method here rests on the outputs being Gaussian, given the last layer's input."""
    if not isinstance(graph.last.op, Dense):
        raise NotCoveredError(
            "The true distance needs a net that ends in a Dense layer, but it ends in "
            f"{graph.last.where}. Add a Dense layer, or use empirical_distance."
        )
    if not is_gaussian(graph):
        raise NotCoveredError(
            "The distance of all rows together needs a net with Gaussian weights and biases. "
            "For other laws, use marginal_distance or empirical_distance, and give required_width "
            'or sweep of="outputs".'
        )


def require_bracket(rows: int, p: float) -> None:
    if p != 2:
        raise NotCoveredError(
            f"p={p:g} is known only for an MLP on one input. Use p=2, give an MLP one row of x "
            "at a time, or use empirical_distance."
        )
    if rows > MAX_ROWS:
        raise ResourceError(
            f"x has {rows:,} rows, and distance takes at most {MAX_ROWS:,}. Give it a random "
            "subset of them."
        )


def _stack_bracket(
    subject: NetworkSubject, effort: float, confidence: float, stream: np.random.SeedSequence
) -> Estimate:
    """A plain stack has proven ends, which sampling may improve."""
    net, (rows, errors) = subject.stack, exact_rows(subject)
    assert net
    lowers = [End(math.hypot(*np.maximum(rows - errors, 0)), "single rows (proven)")]
    # A row's root mean square is within its own distance of the limit's.
    sizes = math.sqrt(net.outputs) * np.sqrt(subject.variances)
    uppers = [End(math.hypot(*sizes, *(sizes + rows + errors)), "independent coupling (proven)")]
    if net.activation.lipschitz is not None:
        uppers.append(End(bound_from(spectra_of(subject)).value, "layer-by-layer bound (proven)"))

    (own,) = stream.spawn(1)  # What it spawns leaves the flow's streams as they are.
    value, proven, runner = stack_estimate(subject, own), lowers[0].value, subject.runner
    # The output units are alike, so the sampler need make room for only one.
    graph = lower(dataclasses.replace(net, outputs=1), subject.flat.shape[1:])
    if min(end.value for end in uppers) <= _TIGHT * proven:
        sampled = Sampled()
    elif effort < (needed := least_effort(graph, len(subject.distinct[0]))):
        sampled = Sampled(note=f"sampling would need an effort of {math.ceil(10 * needed) / 10:,}")
    else:
        try:
            networks = networks_of(subject, graph, effort)
            pilot = draw_pilot(networks, stream, runner)
            many = ManyRows(net, networks, pilot, value, proven, effort, own, runner)
            sampled = many.bounds(confidence) or sampled_bounds(
                networks, pilot, confidence, stream, runner
            )
        except (ConvergenceError, FloatRangeError, ResourceError) as error:
            sampled = Sampled(note=f"sampling failed: {error}")
    return _best(value, "calibrated on single rows", lowers, uppers, sampled)


def _sampled_bracket(
    subject: NetworkSubject, effort: float, confidence: float, stream: np.random.SeedSequence
) -> Estimate:
    """Only what follows from the output being Gaussian given the last features."""
    networks = networks_of(subject, subject.graph, effort)
    pilot = draw_pilot(networks, stream, subject.runner)
    sampled = sampled_bounds(networks, pilot, confidence, stream, subject.runner)
    value = sampled_estimate(networks.basis, pilot, subject.outputs)
    lowers, uppers = [End(0.0, "none found")], [End(math.inf, "none found")]
    return _best(value, "from sampled moments", lowers, uppers, sampled)


def _best(
    value: float, source: str, lowers: list[End], uppers: list[End], sampled: Sampled
) -> Estimate:
    """`lowers` and `uppers` are certain. A sampled end that contradicts another is passed over."""
    lowers, uppers = [*lowers, *sampled.lowers], [*uppers, *sampled.uppers]
    upper = min((end for end in uppers if end.value >= lowers[0].value), key=lambda end: end.value)
    lower = max((end for end in lowers if end.value <= upper.value), key=lambda end: end.value)
    method = f"lower: {lower.source}; upper: {upper.source}; "
    method += f"value: first order in 1/width, {source} (estimate)"
    if sampled.note:
        method += f"; {sampled.note}"
    kept = min(max(value, lower.value), upper.value)
    return Estimate.between(kept, lower.value, upper.value, "extrapolated", method)
