"""The activation's step in the forward and the backward pass, in float32 or float64."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations import Activation
from widelimit._support.compiled import compiled, compiled_sums

_LEAST_ROUNDING = 1e-12


def forward(f: Activation, units: NDArray[Any], gain: float, bias: float) -> NDArray[Any]:
    """gain·f(units), followed by a column of `bias`."""
    features = np.empty((*units.shape[:2], units.shape[2] + 1), units.dtype)
    if f.slopes:
        _two_slopes(units, gain * np.array(f.slopes, units.dtype), features)
    else:
        np.multiply(f(units), gain, out=features[..., :-1])
    features[..., -1] = bias
    return features


def backward(
    f: Activation, units: NDArray[Any], gradient: NDArray[Any], gain: float, rounding: float
) -> NDArray[Any]:
    """The gradient in `units`, from that in the features.

    If f has kinks, its slope is averaged over `rounding` times the row's root mean square, to
    either side. A step then feels a kink that it crosses, and keeps the energy far better.
    """
    delta = np.empty_like(units)
    if f.slopes:
        slopes = gain * np.array(f.slopes, units.dtype)
        _rounded_two_slopes(units, gradient, slopes, rounding, delta)
        return delta
    if f.kinks and rounding:
        reach = rounding * np.sqrt(np.mean(units * units, axis=-1, keepdims=True))
        reach[reach == 0] = rounding
        slope = (f(units + reach) - f(units - reach)) / (2 * reach)
    else:
        slope = f.derivative(units)
    return np.multiply(gradient[..., :-1], gain * slope, out=delta)


@compiled
def _two_slopes(units: NDArray[Any], slopes: NDArray[Any], features: NDArray[Any]) -> None:
    below, above = slopes[0], slopes[1]
    for network in range(units.shape[0]):
        for row in range(units.shape[1]):
            z, out = units[network, row], features[network, row]
            for unit in range(len(z)):
                out[unit] = z[unit] * (above if z[unit] > 0 else below)


@compiled_sums
def _rounded_two_slopes(
    units: NDArray[Any],
    gradient: NDArray[Any],
    slopes: NDArray[Any],
    rounding: float,
    delta: NDArray[Any],
) -> None:
    real = units.dtype.type
    middle, half_jump = real((slopes[0] + slopes[1]) / 2), real((slopes[1] - slopes[0]) / 2)
    for network in range(units.shape[0]):
        for row in range(units.shape[1]):
            z, incoming, out = units[network, row], gradient[network, row], delta[network, row]
            square = real(0)
            for unit in range(len(z)):
                square += z[unit] * z[unit]
            reach = max(rounding, _LEAST_ROUNDING) * math.sqrt(square / len(z))
            steepness = real(1 / reach if reach else 0)
            for unit in range(len(z)):
                side = min(max(z[unit] * steepness, real(-1)), real(1))
                out[unit] = incoming[unit] * (middle + half_jump * side)
