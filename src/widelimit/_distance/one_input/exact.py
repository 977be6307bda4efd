"""The distance at one input, refined until two resolutions agree."""

import dataclasses
import functools
import math
import sys

import numpy as np

from widelimit._distance.one_input.chain import output_law
from widelimit._distance.one_input.chi_square import MANY_DEGREES
from widelimit._distance.one_input.layer import neuron_squares
from widelimit._distance.one_input.radial import log_relative_distance
from widelimit._distance.one_input.resolution import Resolution
from widelimit._networks import MLP
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError, warn_accuracy
from widelimit._support.floats import check_deviation
from widelimit._support.parallel import checkpoint

_POINTS = (6, 8, 11, 15)  # In a panel, at each resolution in turn.
_AIM = 1e-6  # The relative error at which refining stops.
_WARN_ABOVE = 1e-3  # A relative error that may show in a printed result.
_SPARE_WORK = 4e6  # A further resolution is tried only after less work than this.
_MOST_P = 1000
_VERY_WIDE = 2**22  # The widest network that `_extrapolated` computes.
_LARGEST = 1e300  # Of a deviation.


def one_input_distance(net: MLP, row: Array, p: float) -> tuple[float, float]:
    """W_p between all outputs at `row` and their limit, and an estimate of its numerical error."""
    return distance_at(net, float(first_deviations(net, row.reshape(1, -1))[0]), p)


def distance_at(net: MLP, first: float, p: float) -> tuple[float, float]:
    """`one_input_distance`, from the deviation of the first layer."""
    deviations = _limit_deviations(net, first)
    if not net.hidden or not deviations[-1] or not net.weight_variances[-1]:
        return 0.0, 0.0
    if p > _MOST_P:
        raise NotCoveredError(
            f"p must be at most {_MOST_P}, as only the far tails then count; got {p:g}."
        )
    with one_blas_thread():
        value, error = _refined(net, deviations, p)
        if min(net.hidden) > 4 * _VERY_WIDE and error > _AIM * value:
            value2, error2 = _extrapolated(net, deviations, p)
            value, error = (value2, error2) if error2 < error else (value, error)
    if error > _WARN_ABOVE * value + 10 * _rounding(net, deviations, p):
        warn_accuracy(
            f"The distance at one input is {value:.3g}, but only to within {error:.2g}: the "
            "network's variance has a law too rough or too heavy-tailed to resolve further."
        )
    return value, error


def first_deviations(net: MLP, x: Array) -> Array:
    """The deviation of a first-layer unit at each row, without squaring an entry."""
    with np.errstate(over="ignore"):
        norms = np.hypot.reduce(np.abs(x), axis=1)
        signal = norms * math.sqrt(net.weight_variances[0] / x.shape[1])
    deviations = np.hypot(signal, math.sqrt(net.bias_variances[0]))
    for extreme in (deviations.max(initial=1), deviations[deviations > 0].min(initial=1)):
        check_deviation(extreme, _LARGEST, 1)
    return deviations


def _limit_deviations(net: MLP, first: float) -> list[float]:
    """The limit's √K at every affine layer, from that of the first. K itself could overflow."""
    f, deviations = net.activation, [first]

    @functools.lru_cache(maxsize=2)  # Deep networks often reach a fixed point.
    def feature_rms(deviation: float) -> float:
        if f.slopes is not None:
            return deviation * math.hypot(*f.slopes) / math.sqrt(2)
        checkpoint()
        resolution = Resolution(points=8, p=2, outputs=1)
        return float(neuron_squares(f, np.array([deviation]), 2**20, resolution).rms[0])

    for weight, bias in zip(net.weight_variances[1:], net.bias_variances[1:], strict=True):
        rms = feature_rms(deviations[-1])
        deviations.append(math.hypot(math.sqrt(weight) * rms, math.sqrt(bias)))
        if weight and rms:
            check_deviation(deviations[-1], _LARGEST, len(deviations))
    return deviations


def _rounding(net: MLP, deviations: list[float], p: float) -> float:
    """The distance's rounding error: it is a difference of norms, rounded in every layer."""
    roundings = (16 + 4 * len(net.hidden)) * math.sqrt(net.outputs + p)
    return roundings * sys.float_info.epsilon * deviations[-1]


def _refined(net: MLP, deviations: list[float], p: float) -> tuple[float, float]:
    rounding = _rounding(net, deviations, p)
    log_size = math.log(deviations[-1]) + math.log(net.outputs) / 2
    value = change = math.inf
    for points in _POINTS:
        resolution = Resolution(points, p, net.outputs)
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
    # Every resolution shares some errors, such as `CubeRootNormal`'s, so no change shows them.
    shared = 1e-9 + (1 / net.outputs if net.outputs > MANY_DEGREES else 0)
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
