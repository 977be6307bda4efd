"""The distance of one output, or of one difference, by the best method that the subject allows."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.joint.estimates import exact_rows
from widelimit._distance.marginals.contrasts import MARGINAL_QUESTIONS
from widelimit._distance.marginals.histograms import BATCHES
from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.modules import measure_model
from widelimit._distance.marginals.networks import measure_network
from widelimit._finite.subject import NetworkSubject, Subject, subject_of
from widelimit._networks import Network, layers
from widelimit._networks.graph import is_gaussian
from widelimit._support import checks
from widelimit._support.budget import checked_effort
from widelimit._support.errors import NotCoveredError
from widelimit._support.estimate import DistanceResult, Estimate, Kind, stored_kind
from widelimit._support.parallel import Runner
from widelimit._support.phrases import counted
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel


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
        "unresolved", if the range reaches 0.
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "kind" not in state:  # Stored by version 1.
            value, error = state["relative"], state["standard_error"]
            found = Estimate.sampled(value, error, BATCHES)
            kind = stored_kind(state["method"], found.lower)
            found = Estimate.exact(value, error, "") if kind == "exact" else found
            state |= {"relative_range": (found.lower, found.upper), "kind": kind}
        vars(self).update(state)

    def __repr__(self) -> str:
        return (
            f"MarginalDistance(relative={self.relative:.4g}, "
            f"standard_error={self.standard_error:.2g}, of={self.of!r}, method={self.method!r})"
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
    """How far one output at initialisation, or the difference of two, is from its Gaussian limit.

    For u = f(xᵢ) or u = f(xᵢ) − f(xⱼ) at one output unit, it is W₂(u, limit) over the limit's
    standard deviation. The result is the root mean square over rows, or over pairs of distinct
    rows, so it does not grow with their number. Those whose limit has no variance are left out.

    Only the last layer's input is sampled, so there is no noise floor: the error is relative.
    The law of the weights is kept.

    Parameters
    ----------
    net
        Any network that ends in `Dense`, or a `TorchModel`. A `TorchModel` has no known limit, so
        it is compared with the Gaussian of its own mean and variance. Its limit can be much
        farther, since these may change with the width.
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
    found = measure_marginal(subject, of, effort, whole_seed(rng)).estimate
    return MarginalDistance(
        relative=found.value,
        standard_error=found.standard_error,
        relative_range=(found.lower, found.upper),
        kind=found.kind,
        of=of,
        method=found.method,
    )


class Marginal(NamedTuple):
    estimate: Estimate
    measurement: Measurement | None = None  # None if the estimate is exact.


def require_last_dense(subject: Subject) -> None:
    if subject.network and not isinstance((last := subject.network.graph.last).op, layers.Dense):
        raise NotCoveredError(
            "The marginal distance needs a net that ends in a Dense layer, but it ends in "
            f"{last.where}. Add a Dense layer, or use empirical_distance."
        )


def measure_marginal(subject: Subject, of: str, effort: float, seed: int) -> Marginal:
    require_last_dense(subject)
    network, stream = subject.network, np.random.SeedSequence(seed)
    if not network:
        measurement = measure_model(subject.net, subject.x, of, effort, stream, subject.runner)
    elif is_gaussian(network.graph) and network.width is None:
        return Marginal(Estimate.exact(0.0, 0.0, "with no hidden layer the output is Gaussian"))
    elif is_gaussian(network.graph) and network.stack and of == "outputs":
        return Marginal(_exact(network))
    else:
        measurement = measure_network(network, of, effort, stream)
    if measurement is None:
        return Marginal(Estimate.exact(0.0, 0.0, f"the {of} do not vary"))
    measurement.warn_of_heavy_tails()
    sampled, width = measurement.method, subject.width or 1
    if measurement.width != width:
        how = "with independent channels" if measurement.by_channel else "by the rate 1/width"
        sampled += f", then at width {width:,} {how}"
    return Marginal(measurement.at(width)._replace(method=f"sampled: {sampled}"), measurement)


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
