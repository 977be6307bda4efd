"""What a report says and draws of the limit: a summary, and the numbers behind each picture."""

import contextlib
import math

import numpy as np

from widelimit._distance.joint.empirical import EmpiricalDistance, compare_samples
from widelimit._distance.joint.estimates import estimate_distance
from widelimit._finite.sampling import draw_nanoseconds
from widelimit._finite.subject import NetworkSubject
from widelimit._limit.kernels import distinct_rows
from widelimit._networks.graph import is_gaussian
from widelimit._networks.graph.rescaling import with_gaussian_laws
from widelimit._studies.report.findings import Illustrations, Limit
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import ConvergenceError, FloatRangeError, ResourceError
from widelimit._support.floats import ratio
from widelimit._support.interrupts import interruptibly
from widelimit._support.streams import root_stream

ROWS_WITH_OTHER_LAWS = 100  # On more, the kernel of weights that are not Gaussian is slow.
_TWO_SAMPLES = 4e9  # Nanoseconds of sampling for the two-sample estimate,
_PICTURES = 2e8  # and for further draws that only a picture shows.
_SAMPLE_ENTRIES = 2**23
_LEAST_DRAWS = 20
_DRAWS_IN_PICTURES = 20_000
_DRAWS_ON_A_LINE = 100_000  # Transport in one dimension is a sort,
_DRAWS_IN_SPACE = 1000  # and in more an assignment.
_PAIRED_ROWS = 4
_MOST_ROWS_DRAWN = 400  # The heat map has about as many pixels.
_MOST_ROWS_UNSORTED = 16  # A reader can still find each row in it.
_SUBSETS = 5
_SUBSET_EFFORT = 0.05  # Of the effort, for each. A line on logarithmic axes needs little.


def described_limit(subject: NetworkSubject) -> NetworkSubject:
    """The subject, or where its own kernel would be slow, its twin with Gaussian weights."""
    is_slow = not is_gaussian(subject.graph) and len(subject.x) > ROWS_WITH_OTHER_LAWS
    return subject.with_net(with_gaussian_laws(subject.net)) if is_slow else subject


def summarise(subject: NetworkSubject) -> Limit:
    deviations = np.sqrt(subject.variances)
    correlation = _correlation(subject, np.flatnonzero(deviations))
    between, rank, leading = correlation[np.triu_indices(len(correlation), 1)], 0, 0
    if len(correlation):
        with one_blas_thread():
            rank = int(interruptibly(np.linalg.matrix_rank, correlation, hermitian=True))
        leading = 1 + int(np.argmax(subject.spectrum.cumsum() >= 0.99))
    return Limit(
        size=subject.size,
        deviation_range=(float(deviations.min()), float(deviations.max())),
        correlation_range=(float(between.min()), float(between.max())) if len(between) else None,
        rank=rank,
        leading_directions=leading,
        repeated_rows=len(subject.x) - len(distinct_rows(subject.x)[0]),
    )


def _correlation(subject: NetworkSubject, rows: np.ndarray) -> Array:
    kernel = subject.kernel_at(rows)
    inverse = ratio(1.0, np.sqrt(kernel.diagonal()))
    return (kernel * inverse * inverse[:, None]).clip(-1, 1)


def two_samples(subject: NetworkSubject, seed: int) -> tuple[EmpiricalDistance, Array]:
    # In several dimensions, transport costs a nanosecond for each coordinate of each pair.
    dimension = len(subject.x) * subject.outputs
    in_space = min(_DRAWS_IN_SPACE, int(math.sqrt(_TWO_SAMPLES / dimension)))
    draws = _affordable(subject, _TWO_SAMPLES, in_space if dimension > 1 else _DRAWS_ON_A_LINE)
    if not draws:
        raise ResourceError(
            "Sampling takes too long, or too much memory, for a report; see sample."
        )
    return compare_samples(subject, draws, 2.0, seed)


def _affordable(subject: NetworkSubject, nanoseconds: float, most: int) -> int:
    """A round number of draws that take this time and a few hundred megabytes, or else 0."""
    most = min(most, _SAMPLE_ENTRIES // (len(subject.x) * subject.outputs))
    draws = int(min(most, nanoseconds / max(draw_nanoseconds(subject.graph, subject.x), 1)))
    return round(draws, 2 - len(str(draws))) if draws >= _LEAST_DRAWS else 0


def illustrate(
    subject: NetworkSubject, limit: NetworkSubject, effort: float, seed: int, drawn: Array | None
) -> Illustrations | None:
    """`limit` is the `described_limit`. `drawn` is a sample on all rows, if there is one yet."""
    if not limit.size:
        return None
    count = len(limit.x)
    correlation = _correlation(limit, np.arange(0, count, math.ceil(count / _MOST_ROWS_DRAWN)))
    if is_sorted := len(correlation) > _MOST_ROWS_UNSORTED:
        # The first direction is common to all rows, and the second is what sets them apart.
        order = np.linalg.eigh(correlation)[1][:, -2].argsort()
        correlation = correlation[np.ix_(order, order)]
    rows = np.flatnonzero(limit.variances)[:_PAIRED_ROWS]
    few, outputs = (
        subject.on_rows(rows),
        None if drawn is None else drawn[:_DRAWS_IN_PICTURES, rows],
    )
    draws = _affordable(few, _TWO_SAMPLES if drawn is None else _PICTURES, _DRAWS_IN_PICTURES)
    if draws > (0 if outputs is None else len(outputs)):
        with contextlib.suppress(ResourceError, FloatRangeError):  # The notes say so already.
            outputs = few.draw("outputs", draws, root_stream(seed))
    return Illustrations(
        by_rows=_joint_by_rows(subject, effort, seed),
        spectrum=limit.spectrum,
        correlation=correlation,
        is_sorted=is_sorted,
        rows=tuple(rows.tolist()),
        kernel=limit.kernel_at(rows),
        outputs=None if outputs is None else outputs[..., :1].copy(),
    )


def _joint_by_rows(subject: NetworkSubject, effort: float, seed: int) -> dict[int, float]:
    """Estimates on nested random subsets, short of all the rows. With no `effort`, none."""
    order, curve = np.random.default_rng(seed).permutation(len(subject.x)), {}
    counts = {round(each) for each in np.geomspace(1, len(order), _SUBSETS + 1)} - {len(order)}
    for count in sorted(counts) if effort and is_gaussian(subject.graph) else ():
        with contextlib.suppress(ResourceError, ConvergenceError, FloatRangeError):
            curve[count] = estimate_distance(
                subject.on_rows(order[:count]), seed, _SUBSET_EFFORT * effort
            )
    return {count: value for count, value in curve.items() if value}
