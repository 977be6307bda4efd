"""The marginal distance of a subject, by the best method that its structure allows."""

import math
from typing import NamedTuple

import numpy as np

from widelimit._distance.joint.estimates import exact_rows
from widelimit._distance.marginals.measurement import Measurement
from widelimit._distance.marginals.modules import measure_model
from widelimit._distance.marginals.networks import measure_network
from widelimit._finite.subject import NetworkSubject, Subject
from widelimit._networks import layers
from widelimit._networks.graph import is_gaussian
from widelimit._support.errors import NotCoveredError
from widelimit._support.estimate import Estimate
from widelimit._support.phrases import counted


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
        measurement, sampled = measure_model(
            subject.net, subject.x, of, effort, stream, subject.runner
        )
    elif is_gaussian(network.graph) and network.width is None:
        return Marginal(Estimate.exact(0.0, 0.0, "with no hidden layer the output is Gaussian"))
    elif is_gaussian(network.graph) and network.stack and of == "outputs":
        return Marginal(_exact(network))
    else:
        measurement, sampled = measure_network(network, of, effort, stream)
    if measurement is None:
        return Marginal(Estimate.exact(0.0, 0.0, f"the {of} do not vary"))
    measurement.warn_of_heavy_tails()
    if measurement.width != (width := subject.width or 1):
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
