"""The dual of many pairs, interpolated from quadrature on a grid.

The dual depends on a pair through three numbers only: log A, log B and δ of `pair_grid`. For B > 0
it is analytic in all three, even if f has kinks. So the pairs are sorted into boxes in those
coordinates, and each box gets a Chebyshev interpolant. See docs/methods/kernels.md.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import NDArray
from scipy import fft

from widelimit._networks.activations.base import Activation
from widelimit._networks.activations.moments import DOCUMENTED_ERROR
from widelimit._networks.activations.pair_grid import PairGrid
from widelimit._networks.activations.pair_quadrature import MAX_LEVEL, Duals, Pairs, integrate_pairs
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import FloatRangeError
from widelimit._support.parallel import checkpoint, spans

Indices: TypeAlias = NDArray[np.intp]

_DELTA, _LOG_A, _LOG_B = range(3)
_WIDEST = {_LOG_A: math.log(3) / 2, _LOG_B: math.log(16) / 2}  # The radii of a box.
_DEGREES = (4, 8, 16, 32)  # In δ.
_PAIRS_PER_NODE = 6  # One value of δ costs about as much as the quadrature of so many pairs.
_GAUSSIAN_ERROR = 1e-12  # Of the interpolant along log A and log B.
_GAP_ERROR = 1e-10  # Relative; a tenth of what is documented.
_SLOPE_ERROR = 1e-9  # Likewise.
_ROUNDING = 1e-15  # Of f(u) − f(v), whose size is √gap.
_PAIRS_AT_ONCE = 1024


class Interval(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: Array) -> "Interval":
        return cls(float(values.min()), float(values.max()))

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2

    def nodes(self, degree: int) -> Array:
        """The extrema of T_degree, from high to low. Twice the degree adds one between each two."""
        return self.middle + self.radius * np.cos(np.linspace(0, math.pi, degree + 1))

    def basis(self, points: Array, degree: int) -> Array:
        """T₀ … T_degree at `points`, as (degree + 1, points)."""
        standardised = (points - self.middle) / (self.radius or 1.0)
        return np.asarray(chebyshev.chebvander(standardised, degree), float).T


class _Box(NamedTuple):
    delta: Interval
    log_a: Interval
    log_b: Interval


def map_pairs(f: Activation, pairs: Pairs, level: int, tangent: bool) -> tuple[Duals, float]:
    """As `integrate_pairs`, which gets the pairs that are too few or too scattered for a grid."""
    level, coordinates = min(level, MAX_LEVEL), _coordinates(pairs)
    values, error = np.zeros((3, len(pairs.gap))), 0.0
    kinds = (pairs.correlation < 0) + 2 * (pairs.gap == 0)
    waiting, unserved = [np.flatnonzero(kinds == kind) for kind in range(4)], []
    while waiting:
        members = waiting.pop()
        if len(members) < _PAIRS_PER_NODE * _DEGREES[1]:
            unserved.append(members)
            continue
        points = coordinates[:, members]
        box = _Box(*map(Interval.around, points))
        if wide := [axis for axis, radius in _WIDEST.items() if box[axis].radius > radius]:
            waiting += _halves(members, points[wide[0]])
            continue
        found = _interpolate(f, pairs.take(members), points, box, level, tangent)
        if found is None:
            unserved.append(members)
            continue
        values[:, members], accepted, box_error = found
        error, rest = max(error, box_error), members[~accepted]
        if len(rest):  # The dual is sharpest near δ = 0, so δ is split at a quarter of its range.
            along = np.sqrt(points[_DELTA]) if box.delta.radius else points[_LOG_B]
            waiting += _halves(rest, along[~accepted])
    rest = np.concatenate(unserved)
    values[:, rest], rest_error = integrate_pairs(f, pairs.take(rest), level, tangent)
    return Duals(*values), max(error, rest_error)


def _coordinates(pairs: Pairs) -> Array:
    """δ, log A and log B. The dual is even in δ. Where B = 0, its logarithm is left as 0."""
    smaller = np.minimum(pairs.deviation, pairs.deviation2)
    with np.errstate(over="ignore"):
        delta = np.log1p(np.abs(pairs.deviation - pairs.deviation2) / smaller) / 2
    log_mean = np.log(np.sqrt(pairs.deviation) * np.sqrt(pairs.deviation2))
    log_b = log_mean + np.log(np.where(pairs.gap > 0, pairs.gap / 2, 1)) / 2
    return np.stack([delta, log_mean + np.log1p(-pairs.gap / 2) / 2, log_b * (pairs.gap > 0)])


def _halves(members: Indices, values: Array) -> list[Indices]:
    lower = values <= Interval.around(values).middle
    if lower.all():
        lower = np.arange(len(members)) % 2 == 0
    return [members[lower], members[~lower]]


def _interpolate(
    f: Activation, pairs: Pairs, points: Array, box: _Box, level: int, tangent: bool
) -> tuple[Duals, Flags, float] | None:
    """The interpolated dual, the pairs for which it is accurate, and an estimate of their error.

    None if the grid's quadrature fails, or disagrees with `integrate_pairs` on the outermost pairs.
    """
    first, error = integrate_pairs(f, pairs.take(slice(1)), level, tangent)
    # Where quadrature itself fails, as at an undeclared kink, a warning follows in any case.
    noise = 10 * error if error > DOCUMENTED_ERROR else 0.0
    sign, dual_sign = (math.copysign(1, each.correlation[0]) for each in (pairs, first))
    a, b = (np.exp(side.nodes(_gaussian_degree(side))) for side in box[1:])
    grid = PairGrid(f, a, b if pairs.gap[0] else 0 * b, sign, dual_sign, level, tangent)
    try:
        with np.errstate(all="ignore"):
            series, errors = _fit(grid, box, points[_LOG_B], noise)
    except FloatRangeError:  # The box's corners may reach further than any pair.
        return None
    if not np.isfinite(series).all():
        return None

    values = _evaluate(series, box, points)
    allowed = _tolerance(values, noise)
    gap, slope = values[0].clip(0, 2), values[1] if tangent else np.zeros(len(pairs.gap))
    dual = Duals(dual_sign * (1 - gap), np.minimum(gap, 2 - gap), slope)
    accepted = (errors <= allowed).all(axis=0) & (gap < 1.99)  # Then 2 − gap keeps its digits.
    if not accepted.any():
        return dual, accepted, error

    kept = points[:, accepted]
    outermost = [*kept[[_LOG_A, _LOG_B]].argmax(axis=1), kept[_LOG_B].argmin()]
    probes = np.flatnonzero(accepted)[np.unique(outermost)]
    expected, probe_error = integrate_pairs(f, pairs.take(probes), level, tangent)
    expected_gap = np.where(dual_sign * expected.correlation > 0, expected.gap, 2 - expected.gap)
    misses = np.abs(values[:, probes] - [expected_gap, expected.slope][: len(values)])
    if not (misses <= 4 * allowed[:, probes]).all():
        return None
    return dual, accepted, max(error, probe_error, misses[0].max(), errors[0, accepted].max())


def _tolerance(values: Array, noise: float) -> Array:
    """For the gap and the slope, along the first axis. A missed kink of f is a jump of f′."""
    gap, slope = np.abs(values[0]), np.maximum(np.abs(values[1:]), 1)
    for_gap = _GAP_ERROR * gap + _ROUNDING * np.sqrt(gap) + _ROUNDING**2 + noise
    return np.stack([for_gap, *(max(_SLOPE_ERROR, math.sqrt(noise)) * slope)])


def _fit(grid: PairGrid, box: _Box, log_b: Array, noise: float) -> tuple[Array, Array]:
    """Coefficients (δ, gap or slope, A, B), and an estimate of their errors for each pair.

    The degree in δ doubles for as long as that costs less than the pairs that it may serve.
    """
    degrees = _DEGREES if box.delta.radius else (0,)
    values = np.array([grid.integrate(delta) for delta in box.delta.nodes(degrees[0])])
    # The nodes in B on either side of each pair. They descend.
    above = np.searchsorted(-box.log_b.nodes(len(grid.b) - 1), -log_b).clip(1, len(grid.b)) - 1
    below = np.minimum(above + 1, len(grid.b) - 1)
    for degree in degrees:
        if degree >= len(values):
            between = [grid.integrate(delta) for delta in box.delta.nodes(degree)[1::2]]
            values = np.insert(values, range(1, len(values)), between, axis=0)
        in_delta = _coefficients(values)
        # The dual is sharpest in δ where B is smallest, so the error is found for each B.
        tail = np.abs(in_delta[1:][-max(2, degree // 8) :]).sum(axis=0).max(axis=1)
        allowed = _tolerance(values.swapaxes(0, 1), noise).min(axis=(1, 2))
        unresolved = (tail > allowed).any(axis=0)
        if np.sum(unresolved[above] | unresolved[below]) < _PAIRS_PER_NODE * degree:
            break
    series = _coefficients(_coefficients(in_delta, 2), 3)
    everywhere = 8 * np.finfo(float).eps * np.abs(values).max(axis=(0, 2, 3))
    for axis in (2, 3):
        if series.shape[axis] > 1:
            everywhere += np.abs(series.take(-1, axis)).sum(axis=(0, 2))
    return series, np.maximum(tail[:, above], tail[:, below]) + everywhere[:, None]


def _evaluate(series: Array, box: _Box, points: Array) -> Array:
    deltas, fields, count_a, count_b = series.shape
    values, matrix = np.empty((fields, points.shape[1])), series.reshape(-1, count_b)
    for span in spans(points.shape[1], _PAIRS_AT_ONCE):
        checkpoint()
        in_delta, in_a, in_b = (
            side.basis(each[span], count - 1)
            for side, each, count in zip(box, points, (deltas, count_a, count_b), strict=True)
        )
        partial = (matrix @ in_b).reshape(deltas, fields, count_a, -1)
        partial = np.einsum("dfap,ap->dfp", partial, in_a)
        values[:, span] = np.einsum("dfp,dp->fp", partial, in_delta)
    return values


def _coefficients(values: Array, axis: int = 0) -> Array:
    """From `values` at the nodes to the interpolant's coefficients, along one axis."""
    degree = values.shape[axis] - 1
    if degree == 0:
        return values
    found = fft.dct(values, type=1, axis=axis) / degree
    found.swapaxes(0, axis)[::degree] /= 2
    return found


def _gaussian_degree(log_deviation: Interval) -> int:
    """A degree that gives any normal expectation to `_GAUSSIAN_ERROR`, as a function of log σ.

    The density is analytic and integrable for |Im log σ| < π/4, whatever it is integrated against.
    """
    if not log_deviation.radius:
        return 0
    rate = math.asinh(math.pi / 4 / log_deviation.radius)
    return math.ceil(-math.log(_GAUSSIAN_ERROR) / rate) + 1
