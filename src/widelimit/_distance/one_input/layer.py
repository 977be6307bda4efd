"""One hidden layer: the law of the mean of σ(deviation·z)² over its neurons."""

import math
from typing import NamedTuple

import numpy as np

from widelimit._distance.one_input.laws import Atoms, compress, legendre_panels, repeated_sums
from widelimit._distance.one_input.resolution import Resolution
from widelimit._networks.activations import Activation
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError

# A log ratio that stands for a variance of exactly 0: the exponential of its half underflows.
DEAD = -3000.0
_RELU_RELATIVE_VARIANCE = 5.0  # Var σ² / (E σ²)² for ReLU.


class Neurons(NamedTuple):
    """The law of one neuron's square, with a row for each incoming deviation."""

    rms: Array  # √E σ²
    relative_variance: Array  # Var σ² / (E σ²)²
    square: Array  # σ² / E σ², at the nodes of a rule.
    log_weight: Array


def neuron_squares(f: Activation, deviations: Array, width: int, resolution: Resolution) -> Neurons:
    step = min(1.0, 2 * resolution.panel(1 / math.sqrt(width)) * math.sqrt(width))
    breaks = np.asarray(f.breakpoints, dtype=float)
    sine, cosine, frequency = getattr(f, "wave", (0, 0, 0))
    if frequency:
        # Beyond 5 radians of deviation the phase is uniform to within exp(-50), so cap it there.
        deviations = np.minimum(deviations, 5 / abs(frequency))
        step /= max(1, abs(frequency) * deviations.max())
        grades = 0.25 ** np.arange(1, resolution.points // width)
        zeros = np.arange(-12, 13) * math.pi - math.atan2(cosine, sine)
        if len(grades):
            breaks = (zeros[:, None] + np.concatenate([[0], grades, -grades])).ravel() / frequency
    z, log_weight = _normal_rule(breaks, deviations, step, width, resolution)
    with np.errstate(over="ignore"):
        values = np.abs(f(deviations[:, None] * z))
    peak = values.max(axis=1, keepdims=True)
    if not np.isfinite(peak).all():
        raise FloatRangeError(
            f"The activation {f} is not finite in the tail of the finite network, so the distance "
            "may be infinite. Use an activation that grows more slowly, or smaller variances."
        )
    square = np.divide(values, peak, out=np.ones_like(values), where=peak > 0) ** 2
    weight = np.exp(log_weight)
    mean = np.maximum((weight * square).sum(axis=1, keepdims=True), 1e-300)
    square /= mean
    with np.errstate(over="ignore"):
        variance = (weight * (square - 1) * (square - 1)).sum(axis=1)
    return Neurons((peak * np.sqrt(mean)).ravel(), np.minimum(variance, 1e300), square, log_weight)


def _normal_rule(
    breaks: Array, deviations: Array, step: float, width: int, resolution: Resolution
) -> tuple[Array, Array]:
    """Nodes z and log weights, on panels that end wherever deviation·z is one of `breaks`."""
    # With few neurons, one small z can make the variance small, so panels shrink towards 0.
    graded = step * 0.5 ** np.arange(1, math.ceil(3 * resolution.points / width))
    even = np.arange(step, math.sqrt(2 * resolution.margin) + 2, step)
    reach, half = even[-1], np.concatenate([graded, even])
    breaks = breaks[(np.abs(breaks) / reach < deviations.max()) & (breaks != 0)]
    edges = np.empty((len(deviations), len(breaks) + 2 * len(half) + 1))
    edges[:, len(breaks) :] = np.concatenate([-half, [0], half])
    order = resolution.points + 10
    resolution.spend(edges.size * order)
    with np.errstate(divide="ignore", over="ignore"):
        edges[:, : len(breaks)] = np.clip(breaks / deviations[:, None], -reach, reach)
        edges.sort()
        z, lengths = legendre_panels(edges[:, :-1], edges[:, 1:], order)
        z = z.reshape(len(deviations), -1)
        log_weight = np.log(lengths.reshape(z.shape)) - z * z / 2
    return z, log_weight - np.log(np.exp(log_weight).sum(axis=1, keepdims=True))


def layer_ratios(neurons: Neurons, width: int, resolution: Resolution) -> Atoms:
    """For each row of `neurons`, the law of the logarithm of the mean of `width` squares."""
    variance, used = neurons.relative_variance, neurons.log_weight > -np.inf
    # The mean of the squares is hardly ever below `floors`, so smaller partial sums need no detail.
    # Panels even in log(sum + floor) give them just one, and every doubling then costs the same.
    depth = np.minimum(2 * np.maximum(variance, _RELU_RELATIVE_VARIANCE) / width, 4)
    floors = np.exp(-resolution.points * depth) / 2
    panel = resolution.panel(math.sqrt(variance.max() / width))

    def shrink(laws: Atoms) -> Atoms:
        floor = floors[laws.segment]
        warped = np.log1p(np.minimum(laws.value, 1e250) / floor)
        # Rounding up leaves an atom at 0 in a panel of its own.
        rule = compress(laws._replace(value=warped), np.ceil(warped / panel), resolution.points)
        rule = rule._replace(value=np.expm1(rule.value) * floors[rule.segment])
        return rule.pruned(resolution.p / 2 * np.log1p(rule.value), resolution.margin)

    neuron = Atoms(np.nonzero(used)[0], neurons.square[used] / width, neurons.log_weight[used])
    means = repeated_sums(shrink(neuron), width, shrink, resolution)
    logs = np.log(means.value, out=np.full_like(means.value, DEAD), where=means.value > 0)
    # The true mean is 1. The distance is of order 1/width, so even a slight drift would distort it.
    return means._replace(value=logs).centred(means.value - 1)
