"""The law of the output's variance given the last features: a Markov chain over the layers.

The state is the limit's deviation √K and the law of log(A/K), which keeps every digit of a
small fluctuation, and has no range to leave.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np

from widelimit._networks import MLP
from widelimit._one_input.layer import DEAD, layer_ratios, neuron_squares
from widelimit._one_input.rules import (
    Laws,
    Resolution,
    compress,
    independent_sums,
    one_law,
    repeated_sums,
)
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.parallel import spans

_CERTAIN = one_law(np.zeros(1), np.zeros(1))
_SMALLEST, _LARGEST = 1e-300, 1e300
_NODES_AT_ONCE = 24


def first_deviations(net: MLP, x: Array) -> Array:
    """The deviation of a first-layer unit at each row, without squaring an entry."""
    with np.errstate(over="ignore"):
        signal = np.hypot.reduce(np.abs(x), axis=1) * math.sqrt(
            net.weight_variances[0] / x.shape[1]
        )
    deviations = np.hypot(signal, math.sqrt(net.bias_variances[0]))
    for extreme in (deviations.max(), deviations[deviations > 0].min(initial=1)):
        _check_range(extreme, 1)
    return deviations


def limit_deviations(net: MLP, first: float) -> list[float]:
    """√K at every affine layer, from that of the first."""
    f, deviations = net.activation, [first]
    resolution = Resolution(8, 2, 1)
    for weight, bias in zip(net.weight_variances[1:], net.bias_variances[1:], strict=True):
        if f.slopes is not None:
            size = deviations[-1] * math.hypot(*f.slopes) / math.sqrt(2)
        else:
            size = float(neuron_squares(f, np.array(deviations[-1:]), 2**20, resolution)[0][0])
        deviations.append(math.hypot(math.sqrt(weight) * size, math.sqrt(bias)))
        if weight and size:
            _check_range(deviations[-1], len(deviations))
    return deviations


def _check_range(deviation: float, layer: int) -> None:
    if not _SMALLEST < deviation < _LARGEST:
        raise InputError(
            f"The variance {'vanishes' if deviation < 1 else 'overflows'} at layer {layer}: it "
            "leaves the range of float64. Rescale x, or bring weight_variance closer to "
            "critical_weight_variance."
        )


def output_law(net: MLP, deviations: list[float], resolution: Resolution) -> Laws:
    """The law of log(A/K) at the output, given `limit_deviations`."""
    chain = _Chain(net, resolution)
    law, start = _CERTAIN, 0
    layers = zip(net.hidden, net.weight_variances[1:], net.bias_variances[1:], strict=True)
    for (width, weight, bias), run in itertools.groupby(layers):
        count = len(list(run))
        law = chain.through(law, deviations[start : start + count + 1], width, weight, bias)
        start += count
    return law


@dataclasses.dataclass
class _Chain:
    net: MLP
    resolution: Resolution
    scale_free: dict[int, Laws] = dataclasses.field(default_factory=dict)

    def through(
        self, law: Laws, deviations: list[float], width: int, weight: float, bias: float
    ) -> Laws:
        """The law after a run of equal layers."""
        homogeneous = self.net.activation.slopes is not None
        if not weight or not deviations[-1]:
            return _CERTAIN
        if homogeneous and not bias:  # The logarithm is then a sum of independent steps.
            steps = repeated_sums(self.ratios(width), len(deviations) - 1, self.shrink)
            return self.shrink(independent_sums(law, steps))
        step: Callable[..., tuple[Laws, float]] = self.scaled if homogeneous else self.general
        for before, after in itertools.pairwise(deviations):
            signal, size = step(law, before, width)
            if not size:
                law = _CERTAIN
                continue
            if bias:
                odds = 2 * (math.log(size) + (math.log(weight) - math.log(bias)) / 2)
                signal = signal._replace(value=_with_bias(signal.value, odds))
            previous, law = law, self.shrink(signal)
            if abs(after - before) <= 1e-14 * after and self.settled(previous, law):
                break
        return law

    def ratios(self, width: int) -> Laws:
        """What a layer multiplies the variance by, for a homogeneous activation."""
        if width not in self.scale_free:
            _, *neuron = neuron_squares(self.net.activation, np.ones(1), width, self.resolution)
            self.scale_free[width] = layer_ratios(neuron[0], neuron[1], width, self.resolution)
        return self.scale_free[width]

    def scaled(self, law: Laws, deviation: float, width: int) -> tuple[Laws, float]:
        """The law of the features' log mean square over its limit, and the root of that limit."""
        size = deviation * math.hypot(*self.net.activation.slopes or ()) / math.sqrt(2)
        return independent_sums(law, self.ratios(width)), size

    def general(self, law: Laws, deviation: float, width: int) -> tuple[Laws, float]:
        """The same as `scaled`, for any activation."""
        f, resolution = self.net.activation, self.resolution
        size = float(neuron_squares(f, np.array([deviation]), width, resolution)[0][0])
        if not size:
            return law, size
        with np.errstate(over="ignore"):
            deviations = np.minimum(deviation * np.exp(law.value / 2), 1e306)
        values, log_weights = [], []
        for span in spans(len(deviations), _NODES_AT_ONCE):
            sizes, squares, weights = neuron_squares(f, deviations[span], width, resolution)
            ratios = layer_ratios(squares, weights, width, resolution)
            with np.errstate(divide="ignore"):
                values.append(ratios.value + 2 * np.log(sizes / size)[ratios.owner])
            log_weights.append(ratios.log_weight + law.log_weight[span][ratios.owner])
        return one_law(np.concatenate(values), np.concatenate(log_weights)), size

    def shrink(self, law: Laws) -> Laws:
        """Compress on panels that widen away from A = K, where the distance is less sensitive."""
        resolution, u = self.resolution, np.maximum(law.value, DEAD)
        width = resolution.panel(math.sqrt(np.exp(law.log_weight) @ np.minimum(u * u, 1)))
        knee = 4 * (resolution.widest_panel / width - 1)  # The panels widen no further from here.
        graded = np.minimum(u, knee)
        position = np.copysign(4 / width * np.log1p(np.abs(graded) / 4), graded)
        position += (u - graded) / resolution.widest_panel
        law = compress(law._replace(value=u), np.rint(position), resolution.points)
        return law.pruned(resolution.p / 2 * law.value, resolution.margin)

    def settled(self, previous: Laws, law: Laws) -> bool:
        """Whether the chain has reached its stationary law, by moments from low to high."""
        powers = (0.25, 0.5, 1, self.resolution.p / 2 + 1)
        old, new = (
            np.array([each.log_mean(power * each.value)[0] for power in powers])
            for each in (previous, law)
        )
        return bool(np.abs(new - old).max() <= 1e-11 * np.abs(new).max() + 1e-15)


def _with_bias(u: Array, odds: float) -> Array:
    """log(s·exp(u) + 1 - s), where the signal's share s of the variance has these log odds."""
    log_signal, log_bias = -np.logaddexp(0, -odds), -np.logaddexp(0, odds)
    near = np.log1p(np.exp(log_signal) * np.expm1(np.clip(u, -1, 1)))
    far = np.abs(u) > 1
    near[far] = np.logaddexp(u[far] + log_signal, log_bias)
    return near
