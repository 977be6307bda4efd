"""The law of the output's variance given the last features: a Markov chain over the layers.

A is the finite network's variance and K the limit's; see docs/methods/one-input.md. The state is
the law of log(A/K), which keeps every digit of a small fluctuation and cannot overflow.
With stable weights, the deviation to the power α takes the place of the variance throughout.
"""

import collections
import itertools
import math

import numpy as np

from widelimit._distance.one_input import laws
from widelimit._distance.one_input.laws import Atoms, Resolution, independent_sums, one_law
from widelimit._distance.one_input.layer import (
    DEAD,
    TABLE_REACH,
    LayerTable,
    layer_ratios,
    neuron_squares,
)
from widelimit._networks import MLP
from widelimit._support.checks import Array
from widelimit._support.parallel import spans

_POINT_MASS = one_law(np.zeros(1), np.zeros(1))
_NODES_AT_ONCE = 24
_LONG_RUN = 32  # With more layers of one width, a table of the layer pays for itself.
_FINE_PANEL = 0.1  # So it does with narrower panels, which come with many outputs.
_MANY_POINTS = 100  # In a law. With fewer, narrow panels alone do not repay a table.
_UNCHANGED = 1e-14  # A relative change of √K that is rounding alone.
_STATIONARY = 1e-11  # The same for the logarithms of a law's moments.
_SETTLING = 100  # Layers of one width that a law is expected to need, once K is unchanged.
_FORECAST_EVERY = 25  # Layers.
_LAYER_WORK = 3e3  # Fitted: what any layer costs.
_NARROW_LAYER_WORK = 1e5  # Fitted: a layer also costs this over its width.


def output_law(net: MLP, deviations: list[float], resolution: Resolution) -> Atoms:
    """The law of log(A/K) at the output, given the limit's √K at every affine layer."""
    chain = VarianceChain(net, deviations, resolution)
    law, start = _POINT_MASS, 0
    layers = zip(net.hidden, net.weight_variances[1:], net.bias_variances[1:], strict=True)
    for (width, weight, bias), run in itertools.groupby(layers):
        count = len(list(run))
        law = chain.through(law, range(start, start + count), width, weight, bias)
        start += count
    return law


class VarianceChain:
    def __init__(self, net: MLP, deviations: list[float], resolution: Resolution) -> None:
        self.f, self.deviations, self.resolution = net.activation, deviations, resolution
        self.uses = collections.Counter(net.hidden)
        self.scale_free: dict[int, Atoms] = {}
        self.tables: dict[int, LayerTable] = {}
        self.steps, self.work_before = 0, 0.0
        moving = np.flatnonzero(np.abs(np.diff(deviations)) > _UNCHANGED * np.array(deviations[1:]))
        settling = moving.max(initial=0) + _SETTLING if len(self.uses) == 1 else math.inf
        self.last_layer = int(min(len(net.hidden), settling))
        if self.f.slopes is None or any(net.bias_variances[1:]):
            widths = net.hidden[: self.last_layer]
            resolution.foresee(sum(_LAYER_WORK + _NARROW_LAYER_WORK / width for width in widths))

    def through(self, law: Atoms, layers: range, width: int, weight: float, bias: float) -> Atoms:
        """The law after a run of equal layers."""
        homogeneous, resolution = self.f.slopes is not None, self.resolution
        if not weight or not self.deviations[layers.stop]:
            return _POINT_MASS
        if homogeneous and not bias:  # The logarithm is then a sum of independent steps.
            steps = laws.repeated_sums(self.ratios(width), len(layers), self.shrink, resolution)
            self.forecast(layers.stop)
            return self.shrink(independent_sums(law, steps, resolution))
        for layer in layers:
            self.forecast(layer)
            before, after = self.deviations[layer : layer + 2]
            signal, rms = self.step(law, before, width)
            if not rms:
                law = _POINT_MASS
                continue
            if bias:
                odds = resolution.alpha * (math.log(rms) + (math.log(weight) - math.log(bias)) / 2)
                signal = signal._replace(value=_with_bias(signal.value, odds))
            previous, law = law, self.shrink(signal)
            if abs(after - before) <= _UNCHANGED * after and self.settled(previous, law):
                break
        return law

    def forecast(self, layer: int) -> None:
        """Refuse early if the remaining layers, at the recent pace, are too many."""
        self.steps += 1
        if self.steps % _FORECAST_EVERY == 0:
            pace = (self.resolution.work - self.work_before) / _FORECAST_EVERY
            if self.steps > _FORECAST_EVERY:  # The first layers also fill the tables.
                self.resolution.foresee(pace * (self.last_layer - layer))
            self.work_before = self.resolution.work

    def ratios(self, width: int) -> Atoms:
        """The log of what a layer multiplies the variance by, for a homogeneous activation."""
        if width not in self.scale_free:
            neurons = neuron_squares(self.f, np.ones(1), width, self.resolution)
            self.scale_free[width] = self.shrink(layer_ratios(neurons, width, self.resolution))
        return self.scale_free[width]

    def step(self, law: Atoms, deviation: float, width: int) -> tuple[Atoms, float]:
        """The law of the features' log mean square over its limit, and the root of that limit."""
        f, resolution = self.f, self.resolution
        if f.slopes is not None:
            rms = deviation * math.hypot(*f.slopes) / math.sqrt(2)
            return independent_sums(law, self.ratios(width), resolution), rms
        fine = len(law.value) > _MANY_POINTS and resolution.panel(0) < _FINE_PANEL
        in_range = deviation and abs(math.log(deviation)) < TABLE_REACH
        if in_range and (fine or self.uses[width] > _LONG_RUN):
            if width not in self.tables:
                self.tables[width] = LayerTable(f, width, resolution)
            if outcome := self.tables[width].step(law, deviation):
                return outcome

        rms = float(neuron_squares(f, np.array([deviation]), width, resolution).rms[0])
        if not rms:
            return law, rms
        with np.errstate(over="ignore"):
            deviations = np.minimum(deviation * np.exp(law.value / resolution.alpha), 1e305)
        values, log_weights = [], []
        for span in spans(len(deviations), _NODES_AT_ONCE):
            neurons = neuron_squares(f, deviations[span], width, resolution)
            ratios = layer_ratios(neurons, width, resolution)
            with np.errstate(divide="ignore"):
                centres = resolution.alpha * np.log(neurons.rms / rms)
            values.append(ratios.value + centres[ratios.segment])
            log_weights.append(ratios.log_weight + law.log_weight[span][ratios.segment])
        return one_law(np.concatenate(values), np.concatenate(log_weights)), rms

    def shrink(self, law: Atoms) -> Atoms:
        """Nearly the same law on fewer points."""
        resolution, u = self.resolution, np.maximum(law.value, DEAD)
        spread = math.sqrt(np.exp(law.log_weight) @ np.minimum(u * u, 1))
        law = laws.compress(law._replace(value=u), resolution.panels(u, spread), resolution.points)
        return law.pruned(resolution.tilt * law.value, resolution.margin)

    def settled(self, previous: Atoms, law: Atoms) -> bool:
        """Whether the chain has reached its stationary law, by moments from low to high."""
        powers = (0.25, 0.5, 1, self.resolution.tilt + 1)
        old, new = (
            np.array([each.log_mean(power * each.value)[0] for power in powers])
            for each in (previous, law)
        )
        return bool(np.abs(new - old).max() <= _STATIONARY * np.abs(new).max() + 1e-15)


def _with_bias(u: Array, odds: float) -> Array:
    """log(s·exp(u) + 1 - s), where the signal's share s of the variance has these log odds."""
    log_signal, log_bias = -np.logaddexp(0, -odds), -np.logaddexp(0, odds)
    near = np.log1p(np.exp(log_signal) * np.expm1(np.clip(u, -1, 1)))
    far = np.abs(u) > 1
    near[far] = np.logaddexp(u[far] + log_signal, log_bias)
    return near
