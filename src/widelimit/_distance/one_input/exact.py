"""The distance at one input, refined until two resolutions agree.

It depends on the input only through the first layer's deviation, so many rows are interpolated.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev
from numpy.typing import ArrayLike

from widelimit._distance.one_input.chain import output_law
from widelimit._distance.one_input.laws import Resolution
from widelimit._distance.one_input.layer import neuron_squares
from widelimit._distance.one_input.radial import MANY_DEGREES, log_relative_distance
from widelimit._distance.one_input.stable_law import log_absolute_moment
from widelimit._finite.subject import NetworkSubject
from widelimit._networks import MLP
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError, warn_accuracy
from widelimit._support.floats import check_deviation, ratio
from widelimit._support.parallel import Runner, checkpoint

POINTS = (6, 8, 11, 15)  # In a panel, at each resolution in turn.
_AIM = 1e-6  # The relative error at which refining stops.
_WARN_ABOVE = 1e-3  # A relative error that may show in a printed result.
_SPARE_WORK = 4e6  # A further resolution is tried only after less work than this.
_SHARED_ERROR = 1e-9  # Relative. Every resolution has it, so no change between them shows it.
_MOST_P = 1000
_VERY_WIDE = 2**22  # The widest network that `_extrapolated` computes.
_LARGEST = 1e300  # Of a deviation.

_NODES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2  # Every other one is a Chebyshev grid too.
_MISFIT = 1e-5  # Of an interpolant, in log W. With more, its range is halved.
_LEAST_LENGTH = 1e-6  # Of a range. Rows of one norm differ by rounding, but nodes must be distinct.


def stack_on_one_row(subject: NetworkSubject, question: str) -> MLP:
    """The subject's network with one output, for a `question` that needs that output's law."""
    if not subject.stack:
        raise NotCoveredError(
            f"{question} needs an MLP, or a plain stack of Dense layers with one activation. For "
            "other networks, use marginal_distance, or draw outputs with sample."
        )
    if not subject.stack.is_gaussian:
        raise NotCoveredError(
            f"{question} needs a net whose weights and biases have the default law, 'gaussian'. "
            "For other laws, use marginal_distance, or draw outputs with sample."
        )
    if len(subject.x) > 1:
        raise NotCoveredError(
            f"{question} is for one row, but x has {len(subject.x):,}. Give one at a time: x[:1]."
        )
    return dataclasses.replace(subject.stack, outputs=1)


def one_input_distance(net: MLP, row: Array, p: float) -> tuple[float, float]:
    """W_p between all outputs at `row` and their limit, and an estimate of its numerical error."""
    return distance_given(net, row_deviations(net, row), p)


def row_deviations(net: MLP, row: Array, alpha: float = 2) -> list[float]:
    """The limit's deviation at every affine layer. A stable law's is √2 times its scale."""
    return _limit_deviations(net, float(_first_deviations(net, row[None], alpha)[0]), alpha)


def _distance_at(net: MLP, first: float, p: float) -> tuple[float, float]:
    """`one_input_distance`, from the deviation of the first layer."""
    return distance_given(net, _limit_deviations(net, first), p)


def distance_given(
    net: MLP, deviations: list[float], p: float, alpha: float = 2
) -> tuple[float, float]:
    """W_p and its error, from the limit's deviations. With `alpha` below 2, for one output."""
    if not net.hidden or not deviations[-1] or not net.weight_variances[-1]:
        return 0.0, 0.0
    if p > _MOST_P:
        raise NotCoveredError(
            f"p must be at most {_MOST_P}, as only the far tails then count; got {p:g}."
        )
    with one_blas_thread():
        value, error = _refined(net, deviations, p, alpha)
        # Stable weights need not give the rate 1/width, on which extrapolation rests.
        if alpha == 2 and min(net.hidden) > 4 * _VERY_WIDE and error > _AIM * value:
            value2, error2 = _extrapolated(net, deviations, p)
            value, error = (value2, error2) if error2 < error else (value, error)
    if error > _WARN_ABOVE * value + 10 * _rounding(net, deviations, p, alpha):
        warn_accuracy(
            f"The distance at one input is {value:.3g}, but only to within {error:.2g}: the "
            "network's variance has a law too rough or too heavy-tailed to resolve further."
        )
    return value, error


def _norm(values: ArrayLike, alpha: float) -> Array:
    """(Σ |value|^α)^(1/α) over the last axis, without raising a large value to a power."""
    sizes = np.abs(values)
    if alpha == 2:
        return np.hypot.reduce(sizes, axis=-1)
    peak = sizes.max(axis=-1, keepdims=True)
    return peak[..., 0] * np.linalg.norm(ratio(sizes, peak), alpha, axis=-1)


def _first_deviations(net: MLP, x: Array, alpha: float = 2) -> Array:
    """The deviation of a first-layer unit at each row, without squaring an entry."""
    weight, bias = math.sqrt(net.weight_variances[0]), math.sqrt(net.bias_variances[0])
    with np.errstate(over="ignore"):
        signal = _norm(x, alpha) * (weight / x.shape[1] ** (1 / alpha))
        # A signal that overflows is refused below.
        signal = np.minimum(signal, _LARGEST)
    deviations = _norm(np.column_stack([signal, np.full(len(x), bias)]), alpha)
    for extreme in (deviations.max(initial=1), deviations[deviations > 0].min(initial=1)):
        check_deviation(extreme, _LARGEST, 1)
    return deviations


def _limit_deviations(net: MLP, first: float, alpha: float = 2) -> list[float]:
    """The limit's √K at every affine layer, from that of the first. K itself could overflow."""
    f, deviations = net.activation, [first]

    @functools.lru_cache(maxsize=2)  # Deep networks often reach a fixed point.
    def feature_rms(deviation: float) -> float:
        if f.slopes is not None:
            return deviation * math.hypot(*f.slopes) / math.sqrt(2)
        checkpoint()
        resolution = Resolution(8 if alpha == 2 else POINTS[-1], p=2, outputs=1, alpha=alpha)
        width = 2**20  # As good as infinite.
        return float(neuron_squares(f, np.array([deviation]), width, resolution).rms[0])

    for weight, bias in zip(net.weight_variances[1:], net.bias_variances[1:], strict=True):
        rms = feature_rms(deviations[-1])
        deviations.append(float(_norm([math.sqrt(weight) * rms, math.sqrt(bias)], alpha)))
        if weight and rms:
            check_deviation(deviations[-1], _LARGEST, len(deviations))
    return deviations


def _rounding(net: MLP, deviations: list[float], p: float, alpha: float) -> float:
    """The distance's rounding error: it is a difference of norms, rounded in every layer."""
    roundings = (16 + 4 * len(net.hidden)) * math.sqrt(net.outputs + p)
    if alpha < 2:  # The norms grow without bound as p nears α.
        roundings *= math.exp(log_absolute_moment(alpha, p) / p)
    return roundings * sys.float_info.epsilon * deviations[-1]


def _refined(net: MLP, deviations: list[float], p: float, alpha: float = 2) -> tuple[float, float]:
    rounding = _rounding(net, deviations, p, alpha)
    log_size = math.log(deviations[-1]) + math.log(net.outputs) / 2
    value = change = math.inf
    for points in POINTS:
        resolution = Resolution(points, p, net.outputs, alpha)
        law = output_law(net, deviations, resolution)
        log_value = log_size + log_relative_distance(law, resolution)
        if log_value > math.log(sys.float_info.max) - 2:
            raise FloatRangeError(
                f"The distance W_{p:g} is too large for float64: the finite network has very heavy "
                "tails. Use a lower p, wider layers or fewer of them."
            )
        change, value = abs(math.exp(log_value) - value), math.exp(log_value)
        if change <= _AIM * value / 3 + rounding:
            break
        spare = _SPARE_WORK * (5 if change > 10 * _AIM * value else 1)
        if change < math.inf and resolution.work > spare:
            break
    shared = _SHARED_ERROR + (1 / net.outputs if net.outputs > MANY_DEGREES else 0)
    return value, 3 * change + rounding + shared * value


def _extrapolated(net: MLP, deviations: list[float], p: float) -> tuple[float, float]:
    """For widths n at which rounding hides W: n·W is smooth in 1/n, so extrapolate it linearly."""
    least = min(net.hidden)
    products, errors = [], []
    for width in (_VERY_WIDE // 4, _VERY_WIDE // 2, _VERY_WIDE):
        hidden = tuple(each * width // least for each in net.hidden)
        value, error = _refined(dataclasses.replace(net, hidden=hidden), deviations, p)
        products.append(value * (width / least))
        uneven = value / width if len(set(hidden)) > 1 else 0.0  # Unequal widths were rounded.
        errors.append((error + uneven) * (width / least))
    reach = 1 - _VERY_WIDE / least
    slope, earlier_slope = products[2] - products[1], (products[1] - products[0]) / 2
    error = 2 * abs(slope - earlier_slope) + 2 * errors[2] + errors[1]
    return max(products[2] + slope * reach, 0.0), error


def row_distances(net: MLP, x: Array, p: float, runner: Runner) -> Array:
    """W_p of each row of `x` alone, with all outputs, and the numerical errors: shape (2, rows)."""
    firsts, row_of = np.unique(_first_deviations(net, x), return_inverse=True)
    if net.activation.slopes is not None and not any(net.bias_variances[1:]) and firsts[-1]:
        # The output is then proportional to the first layer's deviation, and so is the distance.
        return np.outer(_distance_at(net, float(firsts[-1]), p), firsts[row_of] / firsts[-1])

    def compute(deviations: Array) -> Array:
        task = functools.partial(_distance_at, net, p=p)
        return np.array(list(runner.map(task, deviations.tolist(), "Single rows")))

    return _interpolated(compute, firsts)[row_of].T


def variance_gaps(net: MLP, x: Array) -> Array:
    """For each row, the output's deviation over the limit's, less 1. It is good to three digits."""
    if net.activation.slopes is not None or len(net.hidden) < 2:
        return np.zeros(len(x))

    def gap(first: float) -> float:
        law = output_law(net, _limit_deviations(net, first), Resolution(POINTS[0], 2, 1))
        return math.expm1(math.log1p(np.exp(law.log_weight) @ np.expm1(law.value)) / 2)

    firsts = _first_deviations(net, x)
    with one_blas_thread():
        if len(distinct := np.unique(firsts)) <= len(_NODES[::2]):
            return np.array(list(map(gap, distinct)))[np.searchsorted(distinct, firsts)]
        logs = np.log(np.maximum(firsts, distinct[distinct > 0][0]))
        nodes = logs.min() + max(np.ptp(logs), _LEAST_LENGTH) * _NODES[::2]
        return Chebyshev.fit(nodes, list(map(gap, np.exp(nodes))), len(nodes) - 1)(logs)


def _interpolated(compute: Callable[[Array], Array], firsts: Array) -> Array:
    """Rows of (value, error) at sorted deviations, by Chebyshev pieces of log W in log deviation.

    The error is the misfit of the interpolant through half of the nodes, at the other half.
    """
    if len(firsts) <= len(_NODES):
        return compute(firsts)
    if not firsts[0]:
        return np.vstack([compute(firsts[:1]), _interpolated(compute, firsts[1:])])
    logs = np.log(firsts)
    low, length = logs[0], max(logs[-1] - logs[0], _LEAST_LENGTH)
    values, errors = compute(np.exp(low + length * _NODES)).T
    if (values <= errors).all():  # Indistinguishable from 0, so there is no logarithm to fit.
        return np.tile([0.0, 2 * (values + errors).max()], (len(firsts), 1))
    if (values > errors).all():
        heights, noise = np.log(values), (errors / values).max()
        rough = Chebyshev.fit(_NODES[::2], heights[::2], len(_NODES) // 2)
        misfit = np.abs(rough(_NODES) - heights).max()
        if misfit <= _MISFIT + 3 * noise:
            found = np.exp(Chebyshev.fit(_NODES, heights, len(_NODES) - 1)((logs - low) / length))
            # Interpolation on these nodes magnifies their errors less than three times.
            return np.column_stack([found, found * np.expm1(misfit + 3 * noise)])
    middle = int(np.clip(np.searchsorted(logs, low + length / 2), 1, len(firsts) - 1))
    if length <= _LEAST_LENGTH:
        return np.tile([values[0], np.ptp(values) + errors.max()], (len(firsts), 1))
    return np.vstack([_interpolated(compute, part) for part in np.split(firsts, [middle])])
