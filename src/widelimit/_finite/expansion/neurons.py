"""Single neurons of each hidden layer, as the nodes of a randomised quasi-Monte Carlo rule."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from widelimit._finite.expansion.fluctuations import HiddenLayer, PairMoments
from widelimit._networks import MLP
from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint
from widelimit._support.sobol import sobol_sequence

AT_ONCE = 256  # Counts of neurons are multiples of it.
_MOST_SOBOL_DIMENSIONS = 2048  # Scrambling more takes longer than it saves.
_SOBOL_BITS = 30
_TILT = 4  # The variance added to the normals, over all directions.


@dataclasses.dataclass(frozen=True)
class Neurons:
    """Scaled outputs s, whose products s sᵀ average to a layer's kernel without its bias."""

    outputs: Array  # (neurons, k)
    weights: Array  # (neurons,), which sum to 1.

    def mean_products(self) -> Array:
        return self.outputs.T @ (self.outputs * self.weights[:, None])

    def raw_moments(self) -> PairMoments:
        """Those of s sᵀ, not centred."""
        squares = self.outputs**2
        weighted = squares * self.weights[:, None]
        fourth = squares.T @ weighted
        return PairMoments(fourth, (weighted * self.outputs).T @ self.outputs, fourth)


def neurons_by_layer(
    net: MLP, x: Array, layers: tuple[HiddenLayer, ...], count: int, seed: np.random.SeedSequence
) -> Iterator[Neurons]:
    """One replicate. Its layers may share their points, since results are linear in each."""
    # Made from a copy of the seed's state, since SciPy spawns from it, which would change it.
    generator = np.random.default_rng(seed.generate_state(4))
    points = np.concatenate([*_cube(len(x) + 1, count, generator)])
    normals = LAWS["gaussian"].quantile(points[:, :-1])
    biases = LAWS[net.biases or net.weights].quantile(points[:, -1:])
    for depth, layer in enumerate(layers):
        checkpoint()
        if depth or net.is_gaussian:
            fields, weights = _tilted(normals, layer.root[::-1])
            fields += layer.other_bias * biases
        else:
            fields, weights = _first_fields(net, x, count, generator), np.ones(count)
        yield Neurons(net.activation(fields) * layer.gain, weights / weights.sum())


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


def _first_fields(net: MLP, x: Array, count: int, generator: np.random.Generator) -> Array:
    """The first layer sums a fixed number of weights, so it keeps their law at any width."""
    weights, biases = LAWS[net.weights], LAWS[net.biases or net.weights]
    scaled = x.T * math.sqrt(net.weight_variances[0] / x.shape[1])
    bias = math.sqrt(net.bias_variances[0])
    return np.concatenate(
        [
            weights.quantile(points[:, 1:]) @ scaled + bias * biases.quantile(points[:, :1])
            for points in _cube(1 + x.shape[1], count, generator)
        ]
    )
