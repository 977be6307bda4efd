"""Several inputs: gathers every bound that holds for the network, and keeps the best two."""

import dataclasses
import math

import numpy as np

from widelimit._distance.bounds import bound_from, spectra_of
from widelimit._distance.joint.effort import least_effort
from widelimit._distance.joint.estimates import exact_rows, networks_of, stack_estimate
from widelimit._distance.joint.first_order import sampled_estimate
from widelimit._distance.joint.many_rows import ManyRows
from widelimit._distance.joint.sampled import End, Sampled, draw_pilot, sampled_bounds
from widelimit._finite.subject import NetworkSubject
from widelimit._networks.graph import lower
from widelimit._support.errors import ConvergenceError, FloatRangeError, ResourceError
from widelimit._support.estimate import Estimate

_TIGHT = 1.05  # A proven bracket that sampling would not improve.
_ESTIMATE = "first order in 1/width"


def stack_bracket(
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
    source = f"{_ESTIMATE}, calibrated on single rows"
    return _best(
        value, source, [*lowers, *sampled.lowers], [*uppers, *sampled.uppers], sampled.note
    )


def sampled_bracket(
    subject: NetworkSubject, effort: float, confidence: float, stream: np.random.SeedSequence
) -> Estimate:
    """Only what follows from the output being Gaussian given the last features."""
    networks = networks_of(subject, subject.graph, effort)
    pilot = draw_pilot(networks, stream, subject.runner)
    sampled = sampled_bounds(networks, pilot, confidence, stream, subject.runner)
    value = sampled_estimate(networks.basis, pilot, subject.outputs)
    lowers = [End(0.0, "none found"), *sampled.lowers]
    uppers = [End(math.inf, "none found"), *sampled.uppers]
    return _best(value, f"{_ESTIMATE}, from sampled moments", lowers, uppers, sampled.note)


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
