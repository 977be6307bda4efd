"""The distance at one input, refined until two resolutions agree."""

import dataclasses
import math
import sys

from widelimit._distance.one_input.chain import output_law
from widelimit._distance.one_input.chi_square import MANY_DEGREES
from widelimit._distance.one_input.limit import first_deviations, limit_deviations
from widelimit._distance.one_input.radial import log_relative_distance
from widelimit._distance.one_input.resolution import Resolution
from widelimit._networks import MLP
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError, warn_accuracy

_POINTS = (6, 8, 11, 15)
_AIM, _WARN_ABOVE = 1e-6, 1e-3  # Relative errors.
_SPARE_WORK = 4e6  # A further resolution is tried only after less work than this.
_MOST_P = 1000
_VERY_WIDE = 2**22


def one_input_distance(net: MLP, row: Array, p: float) -> tuple[float, float]:
    """W_p between all outputs at `row` and their limit, and an estimate of its numerical error."""
    return distance_at(net, float(first_deviations(net, row.reshape(1, -1))[0]), p)


def distance_at(net: MLP, first: float, p: float) -> tuple[float, float]:
    """`one_input_distance`, from the deviation of the first layer."""
    deviations = limit_deviations(net, first)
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
        errors.append((error + value / width * (len(set(hidden)) > 1)) * (width / least))
    reach = 1 - _VERY_WIDE / least
    slope, earlier_slope = products[2] - products[1], (products[1] - products[0]) / 2
    error = 2 * abs(slope - earlier_slope) + 2 * errors[2] + errors[1]
    return max(products[2] + slope * reach, 0.0), error
