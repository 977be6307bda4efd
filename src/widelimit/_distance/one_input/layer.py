"""One hidden layer: the law of the mean of σ(deviation·z)² over its neurons.

With stable weights, read |σ|^α for the square, and a stable z for the normal one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit._distance.one_input.laws import (
    Atoms,
    Indices,
    Resolution,
    compress,
    legendre_panels,
    one_law,
    ranges,
    repeated_sums,
)
from widelimit._distance.one_input.stable_law import stable_rule
from widelimit._networks.activations import Activation
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.floats import ratio
from widelimit._support.parallel import spans

# A log ratio that stands for a variance of exactly 0: the exponential of its half underflows.
DEAD = -3000.0
_RELU_RELATIVE_VARIANCE = 5.0  # Var σ² / (E σ²)² for ReLU.
_UNIFORM_PHASE = 5  # Radians of deviation, from which a wave's phase is uniform to within exp(-50).

_LOG_RANGE = 620.0  # Of a deviation. Stencils reach further, and must stay within float64.
TABLE_REACH = _LOG_RANGE - 50  # Of the limit's deviation, which leaves room for the law around it.
_STRETCH = 0.8, 1.25  # The range of the factor by which a mixture of neighbours is stretched.
_STENCIL = np.arange(-4, 6)
_BARYCENTRIC = (-1.0) ** _STENCIL * special.comb(len(_STENCIL) - 1, _STENCIL + 4)
_KNEE = 8.0  # Beyond this log deviation an activation hardly changes, and the grid thins out.


class Neurons(NamedTuple):
    """The law of one neuron's square, with a row for each incoming deviation."""

    rms: Array  # √E σ²
    relative_variance: Array  # Var σ² / (E σ²)²
    square: Array  # σ² / E σ², at the nodes of a rule.
    log_weight: Array


def neuron_squares(f: Activation, deviations: Array, width: int, resolution: Resolution) -> Neurons:
    alpha = resolution.alpha
    rule = _gaussian_rule if alpha == 2 else stable_rule
    values, log_weight = rule(f, deviations, width, resolution)
    peak = values.max(axis=1, keepdims=True)
    if not np.isfinite(peak).all():
        raise FloatRangeError(
            f"The activation {f} is not finite in the tail of the finite network, so the distance "
            "may be infinite. Use an activation that grows more slowly, or smaller variances."
        )
    square = np.divide(values, peak, out=np.ones_like(values), where=peak > 0) ** alpha
    weight = np.exp(log_weight)
    mean = np.maximum((weight * square).sum(axis=1, keepdims=True), 1e-300)
    square /= mean
    with np.errstate(over="ignore"):
        variance = (weight * (square - 1) * (square - 1)).sum(axis=1)
    rms = (peak * mean ** (1 / alpha)).ravel()
    return Neurons(rms, np.minimum(variance, 1e300), square, log_weight)


def _gaussian_rule(
    f: Activation, deviations: Array, width: int, resolution: Resolution
) -> tuple[Array, Array]:
    """|f(deviation·z)| at the nodes of a rule, and the log weights; a row for each deviation."""
    step = min(1.0, 2 * resolution.panel(1 / math.sqrt(width)) * math.sqrt(width))
    breaks = np.asarray(f.breakpoints, dtype=float)
    sine, cosine, frequency = getattr(f, "wave", (0, 0, 0))
    if frequency:
        deviations = np.minimum(deviations, _UNIFORM_PHASE / abs(frequency))
        step /= max(1, abs(frequency) * deviations.max())
        grades = 0.25 ** np.arange(1, resolution.points // width)
        zeros = np.arange(-12, 13) * math.pi - math.atan2(cosine, sine)  # To 7 deviations.
        if len(grades):
            breaks = (zeros[:, None] + np.concatenate([[0], grades, -grades])).ravel() / frequency
    z, log_weight = _normal_rule(breaks, deviations, step, width, resolution)
    with np.errstate(over="ignore"):
        return np.abs(f(deviations[:, None] * z)), log_weight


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
    # Under a power tail, what is rare for one neuron still happens to one of many.
    margin = resolution.margin + (math.log(width) if resolution.alpha < 2 else 0)

    def shrink(laws: Atoms) -> Atoms:
        floor = floors[laws.segment]
        warped = np.log1p(np.minimum(laws.value, 1e250) / floor)
        # Rounding up leaves an atom at 0 in a panel of its own.
        rule = compress(laws._replace(value=warped), np.ceil(warped / panel), resolution.points)
        rule = rule._replace(value=np.expm1(rule.value) * floors[rule.segment])
        return rule.pruned(resolution.tilt * np.log1p(rule.value), margin)

    neuron = Atoms(np.nonzero(used)[0], neurons.square[used] / width, neurons.log_weight[used])
    means = repeated_sums(shrink(neuron), width, shrink, resolution)
    logs = np.log(means.value, out=np.full_like(means.value, DEAD), where=means.value > 0)
    # The true mean is 1. The distance is of order 1/width, so even a slight drift would distort it.
    return means._replace(value=logs).centred(means.value - 1)


class LayerTable:
    """A layer's law on a grid of incoming deviations, for chains that need it many times.

    E σ² is interpolated through ten grid points (Berrut and Trefethen, 2004). The law around that
    mean is a mixture of the two neighbours' laws, stretched to the interpolated variance.
    """

    def __init__(self, f: Activation, width: int, resolution: Resolution) -> None:
        self.f, self.width, self.resolution = f, width, resolution
        self.density = 2 * resolution.points * _KNEE
        self.origin = int(self.density * np.arcsinh(_LOG_RANGE / _KNEE)) + len(_STENCIL)
        # For each grid point: log(root mean square / deviation), and the relative variance of σ².
        self.moments = np.full((2, 2 * self.origin + 1), np.nan)
        self.starts, self.sizes = np.zeros((2, 2 * self.origin + 1), np.intp)
        self.values, self.log_weights = np.empty((2, 0))

    def step(self, law: Atoms, deviation: float) -> tuple[Atoms, float] | None:
        """As `VarianceChain.step`; None where the activation vanishes, and has no logarithm."""
        alpha = self.resolution.alpha
        wanted = np.append(law.value, 0) / alpha  # The last is the limit itself.
        shifts = np.clip(wanted, -_LOG_RANGE - np.log(deviation), _LOG_RANGE - np.log(deviation))
        place = self.density * np.arcsinh((np.log(deviation) + shifts) / _KNEE)
        left = np.floor(place).astype(np.intp) + self.origin
        stencils = left[:, None] + _STENCIL
        self._fill_moments(stencils)
        moments = self.moments[:, stencils]
        if not np.isfinite(moments).all():
            return None
        fraction = np.clip(place - np.floor(place), 1e-16, 1 - 1e-16)
        weights = _BARYCENTRIC / (fraction[:, None] - _STENCIL)
        log_ratio, variance = (moments * weights).sum(axis=2) / weights.sum(axis=1)

        centres = alpha * (shifts + log_ratio - log_ratio[-1])
        if wanted.min() <= DEAD / alpha and not self.f(np.zeros(1))[0]:
            centres[wanted <= DEAD / alpha] = DEAD
        ratios = self._mixtures(left[:-1], fraction[:-1], variance[:-1])
        values = ratios.value + centres[ratios.segment]
        log_weights = ratios.log_weight + law.log_weight[ratios.segment]
        return one_law(values, log_weights), deviation * np.exp(log_ratio[-1])

    def _mixtures(self, left: Indices, fraction: Array, variance: Array) -> Atoms:
        """Laws of log ratios between grid points, stretched to mean 1 and this `variance`."""
        neighbours = np.column_stack([left, left + 1]).ravel()
        self._fill_laws(neighbours)
        shares = np.column_stack([1 - fraction, fraction])
        self.resolution.spend(2 * self.sizes[neighbours].sum())
        i, j = ranges(self.starts[neighbours], self.sizes[neighbours])
        mixed = (shares * self.moments[1, neighbours].reshape(-1, 2)).sum(axis=1)
        stretch = np.sqrt(np.clip(ratio(variance, mixed, 1.0), *_STRETCH))
        segment, log_weight = i // 2, np.log(shares.ravel())[i] + self.log_weights[j]
        value = self.values[j] * stretch[segment]
        return Atoms(segment, value, log_weight).centred(np.expm1(value))

    def _neurons(self, missing: Indices) -> Iterator[tuple[Indices, Array, Neurons]]:
        missing = np.unique(missing)
        for span in spans(len(missing), 8):
            deviations = np.exp(_KNEE * np.sinh((missing[span] - self.origin) / self.density))
            neurons = neuron_squares(self.f, deviations, self.width, self.resolution)
            yield missing[span], deviations, neurons

    def _fill_moments(self, wanted: Indices) -> None:
        for index, deviations, neurons in self._neurons(wanted[np.isnan(self.moments[0, wanted])]):
            with np.errstate(divide="ignore"):
                self.moments[:, index] = np.log(neurons.rms / deviations), neurons.relative_variance

    def _fill_laws(self, wanted: Indices) -> None:
        for index, _, neurons in self._neurons(wanted[self.sizes[wanted] == 0]):
            ratios = layer_ratios(neurons, self.width, self.resolution)
            spread = np.sqrt(neurons.relative_variance.max() / self.width)
            panel = self.resolution.panels(ratios.value, spread)
            ratios = compress(ratios, panel, self.resolution.points)
            self.sizes[index] = np.bincount(ratios.segment)
            self.starts[index] = len(self.values) + np.cumsum(self.sizes[index]) - self.sizes[index]
            self.values = np.concatenate([self.values, ratios.value])
            self.log_weights = np.concatenate([self.log_weights, ratios.log_weight])
