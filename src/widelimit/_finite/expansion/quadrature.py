"""Integrates the expansion over single neurons by randomised quasi-Monte Carlo, for any weights.

Weights of excess kurtosis κ give a layer's input the fourth cumulant Q = κ E s⊗⁴ / n, of the layer
below, and the mean then sees V + Q / 3 in place of V. The factor ⅓ is Edgeworth's 1/24 over the 1/8
with which V enters (Price's rule: a derivative in the covariance is half a second derivative of the
integrand).
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from widelimit._finite.expansion.fluctuations import (
    HiddenLayer,
    PairMoments,
    neuron_powers,
    onward_slopes,
)
from widelimit._networks import MLP
from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans
from widelimit._support.streams import sobol_sequence
from widelimit.stored import stored_by_name

AT_ONCE = 256  # Counts of neurons are multiples of it.
_MOST_SOBOL_DIMENSIONS = 2048  # Scrambling more takes longer than it saves.
_SOBOL_BITS = 30
_TILT = 4  # The variance added to the normals, over all directions.


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Expansion:
    """Each method gives one replicate's estimate, from `count` neurons of each layer."""

    net: MLP
    x: Array
    layers: tuple[HiddenLayer, ...]
    count: int

    def entrywise(self, seed: np.random.SeedSequence) -> tuple[Array, Array, Array]:
        """Each entry's mean and variance, and the largest size of either at each layer."""
        mean = np.zeros((len(self.x),) * 2)
        moments = with_cumulant = PairMoments(mean, mean, mean)
        kurtosis, largest = LAWS[self.net.weights].excess_kurtosis, [0.0]
        with np.errstate(over="ignore", invalid="ignore"):  # The caller checks the range.
            for layer, outputs, weights in self._neurons(seed):
                if layer.kernel_map:
                    mean = layer.kernel_map.next_mean(mean, with_cumulant)
                _, cubes, squares = powers = neuron_powers(outputs, weights)
                moments = layer.next_moments(moments, powers)
                with_cumulant = moments.plus((squares, cubes, squares), kurtosis / 3 / layer.width)
                largest.append(max(moments.entry_entry.max(), np.abs(mean).max()))
        variance = np.maximum(moments.entry_entry + moments.entry_entry.T, 0) / 2
        return mean, variance, np.array(largest)

    def covariance(self, seed: np.random.SeedSequence) -> Array:
        """Of the upper triangle's entries: Σ Cov(J s sᵀ) / n, with J through all later layers."""
        rows, columns = np.triu_indices(len(self.x))
        total = np.zeros((len(rows), len(rows)))
        layers = zip(onward_slopes(self.layers), self._neurons(seed), strict=True)
        for onward, (layer, outputs, weights) in layers:
            mean = outputs.T @ (outputs * weights)
            mean = (onward(mean) if onward else mean)[rows, columns]
            for span in spans(self.count, 4 * AT_ONCE):
                checkpoint()
                left, right = outputs[span, rows], outputs[span, columns]
                changes = left * right
                if onward:
                    changes *= onward.entry[rows, columns]
                    changes += onward.row[rows, columns] * left**2
                    changes += onward.row[columns, rows] * right**2
                changes = (changes - mean) * np.sqrt(weights[span] / layer.width)
                total += changes.T @ changes
        return total

    def _neurons(self, seed: np.random.SeedSequence) -> Iterator[tuple[HiddenLayer, Array, Array]]:
        """Each layer, its neurons' scaled outputs (count, k), and their weights (count, 1).

        The layers may share their points, since results are linear in each.
        """
        # Made from a copy of the seed's state, since SciPy spawns from it, which would change it.
        net, generator = self.net, np.random.default_rng(seed.generate_state(4))
        points = np.concatenate([*_cube(len(self.x) + 1, self.count, generator)])
        normals = LAWS["gaussian"].quantile(points[:, :-1])
        biases = LAWS[net.biases or net.weights].quantile(points[:, -1:])
        for depth, layer in enumerate(self.layers):
            checkpoint()
            if depth or net.is_gaussian:
                fields, weights = _tilted(normals, layer.root[::-1])
                fields += layer.other_bias * biases
            else:
                fields = np.concatenate([*self._first_fields(generator)])
                weights = np.ones(self.count)
            yield layer, net.activation(fields) * layer.gain, weights[:, None] / weights.sum()

    def _first_fields(self, generator: np.random.Generator) -> Iterator[Array]:
        """The first layer sums a fixed number of weights, so it keeps their law at any width."""
        net, features = self.net, self.x.shape[1]
        weights, biases = LAWS[net.weights], LAWS[net.biases or net.weights]
        scaled = self.x.T * math.sqrt(net.weight_variances[0] / features)
        bias = math.sqrt(net.bias_variances[0])
        for points in _cube(1 + features, self.count, generator):
            yield weights.quantile(points[:, 1:]) @ scaled + bias * biases.quantile(points[:, :1])


def _cube(dimensions: int, count: int, generator: np.random.Generator) -> Iterator[Array]:
    """Batches of points inside the unit cube, each uniformly distributed."""
    sobol = None
    if dimensions <= _MOST_SOBOL_DIMENSIONS:
        sobol = sobol_sequence(dimensions, bits=_SOBOL_BITS, seed=generator)
    for _ in range(count // AT_ONCE):
        checkpoint()
        if sobol:
            cells = sobol.random(AT_ONCE)
        else:
            cells = generator.integers(2**_SOBOL_BITS, size=(AT_ONCE, dimensions)) / 2**_SOBOL_BITS
        yield cells + 0.5 / 2**_SOBOL_BITS


def _tilted(normals: Array, root: Array) -> tuple[Array, Array]:
    """Gaussian fields, and their importance weights.

    Fourth moments come from the tails, so the leading directions are drawn wider. That bounds the
    weighted integrand, which quasi-Monte Carlo needs to converge fast.
    """
    sizes = np.square(root / (np.abs(root).max(axis=0) + np.finfo(float).tiny)).sum(axis=1)
    extra = _TILT * sizes / (sizes.sum() or 1)
    return (normals * np.sqrt(1 + extra)) @ root, np.exp(-np.square(normals) @ extra / 2)
