"""The recursions for the mean m and the covariance V of a fluctuation, in the limit's units.

With J and H the first two derivatives of a layer's kernel map, s a neuron's scaled output, and n
the layer's width,

    m ← J m + ½ H : (V + Q / 3),    V ← J V Jᵀ + Cov(s sᵀ) / n.

Q is the fourth cumulant that weights of excess kurtosis κ give the layer's input: κ E s⊗⁴ / n, of
the layer below. The factor ⅓ is Edgeworth's 1/24 over the 1/8 with which V enters (Price's rule:
a derivative in the covariance is half a second derivative of the integrand).
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widelimit._finite.expansion.fluctuations import HiddenLayer, Linear, PairMoments
from widelimit._finite.expansion.neurons import AT_ONCE, Neurons, neurons_by_layer
from widelimit._networks import MLP
from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans
from widelimit.stored import stored_by_name


class Entrywise(NamedTuple):
    mean: Array
    variance: Array
    largest: Array  # For each layer, the largest variance or absolute mean of an entry.


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Expansion:
    """Each method gives one replicate's estimate, from `count` neurons of each layer."""

    net: MLP
    x: Array
    layers: tuple[HiddenLayer, ...]
    count: int

    def entrywise(self, seed: np.random.SeedSequence) -> Entrywise:
        """The moments that involve two rows close among themselves, so this needs memory k²."""
        mean = np.zeros((len(self.x),) * 2)
        moments = cumulant = PairMoments(mean, mean, mean)
        kurtosis, largest = LAWS[self.net.weights].excess_kurtosis, [0.0]
        with np.errstate(over="ignore", invalid="ignore"):  # The caller checks the range.
            for layer, neurons in self._neurons(seed):
                if layer.kernel_map:
                    slope = layer.kernel_map.slope
                    mean = slope(mean) + layer.kernel_map.shift(
                        moments.plus(cumulant, kurtosis / 3)
                    )
                    moments = slope.moments(moments)
                raw = neurons.raw_moments()
                centred = raw.plus(PairMoments.of(neurons.mean_products()[None]), -1)
                moments = moments.plus(centred, 1 / layer.width)
                cumulant = PairMoments(*(each / layer.width for each in raw))
                largest.append(max(moments.entry_entry.max(), np.abs(mean).max()))
        variance = np.maximum(moments.entry_entry + moments.entry_entry.T, 0) / 2
        return Entrywise(mean, variance, np.array(largest))

    def covariance(self, seed: np.random.SeedSequence) -> Array:
        """Of the upper triangle's entries: Σ Cov(J s sᵀ) / n, with J through all later layers."""
        rows, columns = np.triu_indices(len(self.x))
        total = np.zeros((len(rows), len(rows)))
        for onward, (layer, neurons) in zip(self._onward(), self._neurons(seed), strict=True):
            entry, mean = (
                onward.entry[rows, columns],
                onward(neurons.mean_products())[rows, columns],
            )
            for span in spans(self.count, 4 * AT_ONCE):
                checkpoint()
                left, right = neurons.outputs[span, rows], neurons.outputs[span, columns]
                changes = left * (entry * right + onward.row[rows, columns] * left) - mean
                changes += onward.row[columns, rows] * right**2
                changes *= np.sqrt(neurons.weights[span, None] / layer.width)
                total += changes.T @ changes
        return total

    def _neurons(self, seed: np.random.SeedSequence) -> Iterator[tuple[HiddenLayer, Neurons]]:
        drawn = neurons_by_layer(self.net, self.x, self.layers, self.count, seed)
        return zip(self.layers, drawn, strict=True)

    def _onward(self) -> list[Linear]:
        """For each layer, the derivative of the last kernel in the one that its neurons make."""
        shape = (len(self.x),) * 2
        maps = [Linear(np.ones(shape), np.zeros(shape))][: len(self.layers)]
        for layer in reversed(self.layers):
            if layer.kernel_map:
                maps.append(maps[-1].after(layer.kernel_map.slope))
        return maps[::-1]
