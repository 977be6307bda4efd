"""The limit's deviation √K at one input, layer by layer. K itself could overflow."""

import functools
import math

import numpy as np

from widelimit._distance.one_input.layer import neuron_squares
from widelimit._distance.one_input.resolution import Resolution
from widelimit._networks import MLP
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint
from widelimit._support.ranges import check_deviation

_LARGEST = 1e300


def first_deviations(net: MLP, x: Array) -> Array:
    """The deviation of a first-layer unit at each row, without squaring an entry."""
    with np.errstate(over="ignore"):
        norms = np.hypot.reduce(np.abs(x), axis=1)
        signal = norms * math.sqrt(net.weight_variances[0] / x.shape[1])
    deviations = np.hypot(signal, math.sqrt(net.bias_variances[0]))
    for extreme in (deviations.max(initial=1), deviations[deviations > 0].min(initial=1)):
        check_deviation(extreme, _LARGEST, 1)
    return deviations


def limit_deviations(net: MLP, first: float) -> list[float]:
    """√K at every affine layer, from that of the first."""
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
