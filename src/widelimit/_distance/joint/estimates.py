"""What the joint distance needs short of a bracket. The subject keeps whatever is costly.

The central estimate is W₂ to first order in 1/width. It is no bound; see docs/methods/bracket.md.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.joint.effort import plan_sampling, require_sampling
from widelimit._distance.joint.eigenbasis import (
    Eigenbasis,
    fluctuation,
    hermite_cost,
    second_moments,
)
from widelimit._distance.joint.sampled import Networks, draw_pilot
from widelimit._distance.one_input import one_input_distance, row_distances
from widelimit._finite.expansion import fluctuations
from widelimit._finite.subject import NetworkSubject
from widelimit._networks import MLP
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import input_shape
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint, spans
from widelimit._support.streams import Seed, root_stream

_SPECTRUM_ROWS = 2000  # Of more rows, evenly spaced ones stand for the kernel's spectrum.
_MOST_ROWS = 32  # The moments have four indices.
_WORK = 2**23  # Entries of fluctuations, over all layers.
_LEAST_COUNT = 64  # Of fluctuations. A network too deep for so many gets fewer rows.
_MOST_COUNT = 16384
_LEAST_SPREAD = 1e-5  # Below this variance of A/K, first order is as good as exact.
_PARALLEL = 1e-4  # Keeps the growth finite when the chosen rows are parallel.
_LEAST_SHARE = 0.02  # Single rows that carry less of W² than this cannot calibrate the rest.


def exact_rows(subject: NetworkSubject, outputs: int | None = None) -> Array:
    """For a plain stack, W₂ of each row alone and its numerical error. By default, all outputs'."""
    assert subject.stack
    net = dataclasses.replace(subject.stack, outputs=outputs or subject.outputs)
    compute = functools.partial(row_distances, net, subject.flat, 2, subject.runner)
    return subject.once(compute, "by row", net.hidden, net.outputs)


def networks_of(subject: NetworkSubject, graph: Graph[Node], effort: float) -> Networks:
    """Networks of this `graph`, to be sampled on the distinct rows in the limit's eigenbasis.

    m equal rows are as far from their limit as one row whose output is scaled by √m.
    """
    rows, copies = subject.distinct
    roots, plan = np.sqrt(np.bincount(copies)), plan_sampling(graph, len(rows), effort)

    def basis() -> Eigenbasis:
        shares = roots / roots.max()  # The kernel may be near float64's limit.
        scaled = Eigenbasis.of(subject.distinct_kernel * np.outer(shares, shares))
        return dataclasses.replace(scaled, unit=scaled.unit * roots.max())

    x = rows.reshape(len(rows), *input_shape(graph))
    return Networks(graph, x, roots, subject.outputs, subject.once(basis, "basis"), plan)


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
    """The first-order formula, times the ratio of the rows' exact distances to its own for them."""
    net, variances, generator = subject.stack, subject.variances, np.random.default_rng(stream)
    assert net
    exact = math.hypot(*exact_rows(subject)[0])
    depth = len(net.hidden)
    most = min(max(math.isqrt(_WORK // (_LEAST_COUNT * depth)), 4), _MOST_ROWS)
    chosen, masses = _representatives(variances, most)
    count = min(max(_WORK // (depth * len(chosen) ** 2), _LEAST_COUNT), _MOST_COUNT)
    with one_blas_thread():
        kernels = fluctuations.limit_kernels(net, subject.flat[chosen])
        shift, changes = fluctuations.sampled_fluctuations(net, kernels, count, generator)
        roots = np.sqrt(masses)
        basis = Eigenbasis.of(fluctuations.standardised(kernels[-1])[1] * roots * roots[:, None])
        whitener = roots[:, None] * basis.whitener(basis.rank)
        mean, sample = (whitener.T @ each @ whitener for each in (shift, changes))
        values = basis.unit**2 * basis.values[: basis.rank]
        seen = _squared_distance(values, (mean, mean), sample, net.outputs)

    # The same formula on each row alone, from the same sample: most of their noise cancels.
    first, second = (each.mean(axis=0) for each in _halves(changes.diagonal(0, 1, 2) ** 2))
    shifts = shift.diagonal() ** 2 / 4
    alone = net.outputs * masses @ (shifts + (net.outputs + 2) * first * second / 32)
    # From the chosen rows to all: empirically, W² − `alone` is proportional to `_pair_sum` − ½.
    of_all, of_chosen = (_pair_sum(each) - 0.5 + _PARALLEL for each in (_spectrum(subject), values))
    total = alone + max(seen - alone, 0) * (of_all / of_chosen)
    size = math.hypot(*np.sqrt(variances))
    if alone > _LEAST_SHARE * seen:
        estimate = exact * math.sqrt(total / alone)
    else:
        estimate = size * math.sqrt(total)
    # At small widths the formula overshoots, so cap it by the cost of independent draws.
    limit = math.sqrt(net.outputs) * size
    return max(min(estimate, math.hypot(limit, limit + exact)), exact)


def sampled_estimate(basis: Eigenbasis, pilot: Array, outputs: int) -> float:
    """The first-order formula with the moments of sampled networks."""
    rank = min(pilot.shape[-1], _MOST_ROWS)
    sample = fluctuation(pilot[:, :rank, :rank])
    values, means = basis.values[:rank], [each.mean(axis=0) for each in _halves(sample)]
    with one_blas_thread():
        total = _squared_distance(values, means, sample, outputs)
    if rank < basis.rank:
        # Take the other directions to be Wishart, with the entry variance of the last one sampled.
        variance = np.square(sample[:, -1, rank // 2 : -1]).mean()
        unseen = _pair_sum(basis.values) - _pair_sum(values)
        total += outputs * (outputs + 1) / 8 * variance**2 * unseen
    # Calibrate on a linear network with the same Var(A/K) = 2/width, whose distance is exact.
    width = max(round(2 / max(np.square(sample[:, 0, 0]).mean(), _LEAST_SPREAD)), 1)
    linear = MLP([width], outputs=outputs, activation="identity")
    first_order = math.sqrt(outputs * (outputs + 2) / 8) / width
    calibration = one_input_distance(linear, np.ones(1), 2)[0] / first_order
    return calibration * basis.unit * math.sqrt(total)


def _spectrum(subject: NetworkSubject) -> Array:
    if (step := math.ceil(len(subject.x) / _SPECTRUM_ROWS)) == 1:
        return subject.spectrum
    spaced = np.argsort(-subject.variances, kind="stable")[::step]
    return subject.once(lambda: subject.on_rows(spaced), "spaced rows").spectrum


def _representatives(variances: Array, most: int) -> tuple[NDArray[np.intp], Array]:
    """At most `most` rows, and masses with which they stand for tr K."""
    shares = variances / variances.max()
    shares /= shares.sum()
    if len(shares) <= most:
        return np.arange(len(shares)), shares
    order = np.argsort(shares, kind="stable")
    picks = np.searchsorted(np.cumsum(shares[order]), (np.arange(most) + 0.5) / most)
    chosen, repeats = np.unique(order[picks], return_counts=True)
    return chosen, repeats / most


def _halves(sample: Array) -> list[Array]:
    """Independent halves. A product of their means has no bias, as the square of one has."""
    return np.array_split(sample, 2)


def _squared_distance(values: Array, means: Sequence[Array], sample: Array, outputs: int) -> float:
    """W² of the directions with eigenvalues `values`, from two independent `means` of D."""
    first, second = map(second_moments, _halves(sample))
    paired = first * (outputs * second + 2 * second.transpose(0, 2, 1, 3))
    shift = max(float(np.vdot(means[0] * means[1], hermite_cost(values, 2))), 0)
    spread = max(float(np.vdot(paired, hermite_cost(values, 4))), 0)
    return outputs * (shift / 2 + spread / 8)


def _pair_sum(values: Array) -> float:
    """Σ λ_a λ_b / (λ_a + λ_b)."""
    total = 0.0
    for span in spans(len(values), 256):
        checkpoint()
        total += values[span] @ ratio(values, values[span, None] + values).sum(axis=1)
    return total
