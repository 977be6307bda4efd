"""What the joint distance needs short of a bracket. The subject keeps whatever is costly."""

import dataclasses
import functools
import math

import numpy as np

from widelimit._distance.joint.effort import plan_sampling, require_sampling
from widelimit._distance.joint.eigenbasis import Eigenbasis
from widelimit._distance.joint.first_order import mlp_estimate, sampled_estimate
from widelimit._distance.joint.sampled import Networks, draw_pilot
from widelimit._distance.one_input import row_distances
from widelimit._finite.subject import NetworkSubject
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import input_shape
from widelimit._support.checks import Array
from widelimit._support.streams import Seed, root_stream

_SPECTRUM_ROWS = 2000


def exact_rows(subject: NetworkSubject, outputs: int | None = None) -> Array:
    """For a plain stack, W₂ of each row alone and its numerical error. By default, all outputs'."""
    assert subject.stack
    net = dataclasses.replace(subject.stack, outputs=outputs or subject.outputs)
    compute = functools.partial(row_distances, net, subject.flat, 2, subject.runner)
    return subject.once(lambda: np.array(compute()), "by row", net.hidden, net.outputs)


def networks_of(subject: NetworkSubject, graph: Graph[Node], effort: float) -> Networks:
    """Networks of this `graph`, to be sampled on the distinct rows in the limit's eigenbasis.

    m equal rows are as far from their limit as one row whose output is scaled by √m.
    """
    rows, copies = subject.distinct
    rows, plan = (
        rows.reshape(len(rows), *input_shape(graph)),
        plan_sampling(graph, len(rows), effort),
    )
    return Networks(
        graph, rows, np.sqrt(np.bincount(copies)), subject.outputs, basis_of(subject), plan
    )


def basis_of(subject: NetworkSubject) -> Eigenbasis:
    def compute() -> Eigenbasis:
        roots = np.sqrt(np.bincount(subject.distinct[1]))
        largest = roots.max()  # Divided out, since the kernel may be near float64's limit.
        basis = Eigenbasis.of(subject.distinct_kernel * np.outer(roots / largest, roots / largest))
        return dataclasses.replace(basis, unit=basis.unit * largest)

    return subject.once(compute, "basis")


def estimate_distance(subject: NetworkSubject, rng: Seed, effort: float = 1.0) -> float:
    """The `relative` of `distance`, without its bracket.

    For a plain stack no network is drawn, and with one seed the result is smooth in the widths.
    Any other network takes as many draws as its bracket would at this `effort`.
    """
    if subject.width is None or not subject.size:
        return 0.0
    stream = root_stream(rng)
    if not subject.stack:
        require_sampling(subject.graph, len(subject.x), effort)
        networks = networks_of(subject, subject.graph, effort)
        pilot = draw_pilot(networks, stream, subject.runner, networks.plan.batches)
        return sampled_estimate(networks.basis, pilot, subject.outputs) / subject.size
    if len(subject.x) == 1:
        return float(exact_rows(subject)[0][0]) / subject.size
    return stack_estimate(subject, stream.spawn(1)[0]) / subject.size


def stack_estimate(subject: NetworkSubject, stream: np.random.SeedSequence) -> float:
    """W₂ to first order in 1/width."""
    assert subject.stack
    variances, some = subject.variances, subject
    if (step := math.ceil(len(variances) / _SPECTRUM_ROWS)) > 1:
        spaced = np.argsort(-variances, kind="stable")[::step]
        some = subject.once(lambda: subject.on_rows(spaced), "spaced rows")
    rows, generator = exact_rows(subject)[0], np.random.default_rng(stream)
    return mlp_estimate(subject.stack, subject.flat, variances, some.spectrum, rows, generator)
