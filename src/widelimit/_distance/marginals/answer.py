"""The distance of one output, or of one difference, by the best method that the subject allows."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.joint.estimates import exact_rows
from widelimit._distance.marginals.contrasts import MARGINAL_QUESTIONS
from widelimit._distance.marginals.curve import FamilyCurve, LimitKind, kind_of_limit
from widelimit._distance.marginals.described import described_curve
from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.modules import sampled_curve
from widelimit._distance.marginals.networks import measure_network
from widelimit._distance.marginals.survey import Survey, survey
from widelimit._distance.one_input.exact import variance_gaps
from widelimit._finite.subject import ModuleSubject, NetworkSubject, Subject, subject_of
from widelimit._finite.variance_errors import spread_of
from widelimit._networks import Network, layers
from widelimit._networks.graph import is_gaussian
from widelimit._networks.graph.patterns import has_default_biases
from widelimit._support import checks
from widelimit._support.budget import checked_effort
from widelimit._support.errors import FloatRangeError, NotCoveredError
from widelimit._support.estimate import DistanceResult, Estimate, Kind, stored_kind
from widelimit._support.jackknife import BATCHES
from widelimit._support.parallel import Runner
from widelimit._support.phrases import counted
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel

_EFFORT_BESIDE_KERNELS = 0.25  # Exact kernels give most of the distance if the variances change.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MarginalDistance(DistanceResult):
    """What `marginal_distance` found.

    Attributes
    ----------
    relative
        W₂ over the limit's standard deviation, in root mean square over rows or pairs of rows.
    standard_error
        That of sampling networks and rows, with an allowance for a change of width. For an exact
        value, its numerical error.
    relative_range
        Its range at 99%.
    kind
        "exact"; "sampled"; "extrapolated", from narrower networks by the rate 1/width; or
        "unresolved", if the range reaches 0 or, for a `TorchModel`, spans a factor of four.
    shape, shape_range
        The relative distance from the Gaussian of the network's own mean and variance, and its
        range. It is less than `relative` where these change with the width.
    limit_kind
        What the outputs become as the network widens: "gaussian"; "not gaussian", so that the
        distance levels off; "vanishes" or "diverges", as a power of the width; or "undecided".
    exponent
        That power. It is divided out of the outputs before they are compared with their limit.
    of
        "outputs" or "differences".
    method
        Begins with "exact" or "sampled", and says what was computed.
    """

    relative: float
    standard_error: float
    relative_range: tuple[float, float]
    kind: Kind
    of: str
    method: str
    shape: float | None = None  # These are None only in a result that version 1 stored.
    shape_range: tuple[float, float] | None = None
    limit_kind: LimitKind | None = None
    exponent: float = 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "kind" not in state:  # Stored by version 1.
            value, error = state["relative"], state["standard_error"]
            found = Estimate.sampled(value, error, BATCHES)
            kind = stored_kind(state["method"], found.lower)
            found = Estimate.exact(value, error, "") if kind == "exact" else found
            state |= {"relative_range": (found.lower, found.upper), "kind": kind}
        vars(self).update(state)

    def __repr__(self) -> str:
        shape = "" if self.shape is None else f"shape={self.shape:.4g}, "
        limit = f"limit_kind={self.limit_kind!r}, " if self.limit_kind else ""
        limit += f"exponent={self.exponent:g}, " if self.exponent else ""
        return (
            f"MarginalDistance(relative={self.relative:.4g}, "
            f"standard_error={self.standard_error:.2g}, kind={self.kind!r}, {shape}{limit}"
            f"of={self.of!r}, method={self.method!r})"
        )


def marginal_distance(
    net: Network | TorchModel,
    x: ArrayLike,
    *,
    of: str = "outputs",
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> MarginalDistance:
    """How far one output at initialisation, or the difference of two, is from its limit.

    For u = f(xᵢ) or u = f(xᵢ) − f(xⱼ) at one output unit, it is W₂(u, limit) over the limit's
    standard deviation. The result is the root mean square over rows, or over pairs of distinct
    rows, and over the outputs. So it does not grow with their number. Those whose limit has no
    variance are left out. If the limit is not Gaussian, the Gaussian of its variance stands for it.

    Only the last layer's input is sampled, so there is no noise floor: the error is relative.
    The law of the weights is kept.

    Parameters
    ----------
    net
        Any network that ends in `Dense`, or a `TorchModel`. The limit of a `TorchModel` is that of
        ``make(width)`` as the width grows, so it allows for variances that change with the width.
    x
        As for `sample`. Of many rows or pairs, a random sample is taken.
    of
        "outputs", or "differences", which an offset common to all rows cannot hide.
    effort
        Scales the amount of sampling.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and a progress bar.
    """
    of, effort = checks.one_of(of, "of", MARGINAL_QUESTIONS), checked_effort(effort)
    subject = subject_of(net, x, Runner(workers, executor, progress))
    marginal = measure_marginal(subject, of, effort, whole_seed(rng))
    found, shape = marginal.estimate, shape_of(subject, marginal)
    return MarginalDistance(
        relative=found.value,
        standard_error=found.standard_error,
        relative_range=(found.lower, found.upper),
        kind=found.kind,
        of=of,
        method=found.method,
        shape=shape.value,
        shape_range=(shape.lower, shape.upper),
        limit_kind=marginal.limit_kind,
        exponent=marginal.exponent,
    )


class Marginal(NamedTuple):
    estimate: Estimate
    shape: Estimate | None = None  # None if the estimate is exact.
    limit_kind: LimitKind = "gaussian"
    exponent: float = 0.0
    measurement: Measurement | None = None  # Of a network that was sampled.
    curve: FamilyCurve | None = None  # Of a family of modules, unless the estimate is exact.


def require_last_dense(subject: Subject) -> None:
    if subject.network and not isinstance((last := subject.network.graph.last).op, layers.Dense):
        raise NotCoveredError(
            "The marginal distance needs a net that ends in a Dense layer, but it ends in "
            f"{last.where}. Add a Dense layer, or use empirical_distance."
        )


def measure_marginal(
    subject: Subject, of: str, effort: float, seed: int, enough: float = 0.0
) -> Marginal:
    """Sampling may stop at a range of ± `enough` times the value, if the variances are steady."""
    require_last_dense(subject)
    if subject.network:
        found = _of_network(subject.network, of, effort, seed, enough)
        spread = spread_of(subject, functools.partial(rough_marginal, of), effort)
        shape = found.shape and spread.around(found.shape)
        return found._replace(estimate=spread.around(found.estimate), shape=shape)
    modules = cast(ModuleSubject, subject)
    return _of_described(modules, of, effort, seed, enough) or _of_sampled(
        modules, of, effort, seed
    )


def rough_marginal(of: str, subject: NetworkSubject, effort: float) -> float:
    """For `spread_of`, which needs a positive value from a fixed seed."""
    found = _of_network(subject, of, effort, 0).estimate
    return math.hypot(found.value, found.standard_error)


def _of_network(
    subject: NetworkSubject, of: str, effort: float, seed: int, enough: float = 0.0
) -> Marginal:
    graph, width = subject.graph, subject.width or 1
    if is_gaussian(graph) and subject.width is None:
        return Marginal(Estimate.exact(0.0, 0.0, "with no hidden layer the output is Gaussian"))
    if is_gaussian(graph) and subject.stack and of == "outputs":
        return Marginal(_exact(subject))
    if not (measurement := _sampled(subject, of, effort, seed, enough)):
        return _constant(of)
    sampled = measurement.method
    if measurement.width != width:
        how = "with independent channels" if measurement.by_channel else "by the rate 1/width"
        sampled += f", then at width {width:,} {how}"
    found = measurement.at(width)._replace(method=f"sampled: {sampled}")
    keeps_bias = of == "outputs" and not has_default_biases(graph)
    is_other = subject.width is None or (keeps_bias and graph.last.op._laws.biases != "gaussian")
    shape = measurement.shape_at(width) if measurement.variance_gap else found
    return Marginal(found, shape, "not gaussian" if is_other else "gaussian", 0.0, measurement)


def _sampled(
    subject: NetworkSubject, of: str, effort: float, seed: int, enough: float = 0.0
) -> Measurement | None:
    if measurement := measure_network(subject, of, effort, np.random.SeedSequence(seed), enough):
        measurement.warn_of_heavy_tails()
    return measurement


def _constant(of: str) -> Marginal:
    return Marginal(Estimate.exact(0.0, 0.0, f"the {of} do not vary"))


def _of_described(
    subject: ModuleSubject, of: str, effort: float, seed: int, enough: float
) -> Marginal | None:
    """None unless the modules convert, to networks that end in a dense layer."""
    if not subject.family or not subject.described:
        return None
    network, exponent = subject.described, subject.family.exponent
    if not isinstance(network.graph.last.op, layers.Dense):
        return None
    if subject.steady:
        found = _of_network(network, of, effort, seed, enough)
        if not (measurement := found.measurement):
            return found._replace(limit_kind=kind_of_limit(exponent, "gaussian"), exponent=exponent)
    elif not (measurement := _sampled(network, of, _EFFORT_BESIDE_KERNELS * effort, seed)):
        return _constant(of)
    curve = described_curve(subject, measurement)
    return _on_curve(curve, subject.width) if curve else None


def _of_sampled(subject: ModuleSubject, of: str, effort: float, seed: int) -> Marginal:
    def surveyed(may_round: bool) -> Survey:
        settings = effort, seed, subject.runner, may_round
        return subject.once(
            lambda: survey(subject.net, subject.x, *settings), effort, seed, may_round
        )

    if of == "differences" and (subject.x == subject.x[0]).all():
        raise NotCoveredError("Differences need at least two different rows of x.")
    try:
        found = surveyed(may_round=True)
    except FloatRangeError:  # A few of the modules may overflow float32.
        found = surveyed(may_round=False)
    if found.has_rounded_away(of):
        found = surveyed(may_round=False)
    curve = sampled_curve(found, of, len(subject.x))
    return _on_curve(curve, subject.width) if curve else _constant(of)


def _on_curve(curve: FamilyCurve, width: int) -> Marginal:
    return Marginal(
        curve.at(width), curve.shape_at(width), curve.limit_kind, curve.exponent, None, curve
    )


def shape_of(subject: Subject, marginal: Marginal) -> Estimate:
    """That of an exact distance follows from W² = (σ − 1)² + σ w², as the outputs are centred."""
    if marginal.shape or not (found := marginal.estimate).value or not subject.steady:
        return marginal.shape or marginal.estimate
    network = subject.steady
    assert network.stack
    varying = network.variances > 0
    if not (gaps := variance_gaps(network.stack, network.flat[varying])).any():
        return found
    squares = exact_rows(network, outputs=1)[0][varying] ** 2 / network.variances[varying]
    value = math.sqrt(max(np.mean((squares - gaps**2) / (1 + gaps)), 0))
    return Estimate.exact(value, found.standard_error + 1e-3 * found.value, "")


def _exact(subject: NetworkSubject) -> Estimate:
    varying = subject.variances > 0
    if not (count := int(varying.sum())):
        return Estimate.exact(0.0, 0.0, "the outputs do not vary")
    deviations = np.sqrt(subject.variances[varying])
    value, error = (
        math.hypot(*(each[varying] / deviations)) / math.sqrt(count)
        for each in exact_rows(subject, outputs=1)
    )
    method = f"quadrature over the law of the output's variance, on {counted(count, 'row')}"
    return Estimate.exact(value, error, method)
