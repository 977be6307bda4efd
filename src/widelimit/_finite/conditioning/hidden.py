"""The hidden layers of Gaussian MLPs on fixed rows, as a function of standard normal weights.

Arrays hold many networks: weights are (networks, size), and values are (networks, rows, units).
A layer's *features* Φ are what it reads, scaled and with a column for the bias, so that its units
are Φ W for a standard normal W, and their covariance is A = Φ Φᵀ.

A *reduced* layer computes A^½ N instead, which has the same law and needs only one row of weights
for each row of data. Unlike a Cholesky factor, A^½ is a Lipschitz function of Φ at any rank.
"""

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._networks import MLP
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, compiled_sums
from widelimit._support.floats import ratio
from widelimit._support.normals import standard_normal
from widelimit.stored import stored_by_name

Floats: TypeAlias = NDArray[Any]  # float32 or float64.

_REDUCTION = 4  # From this many features for each row, a reduced layer repays its eigenvectors.
_NULL = 1e-13  # Of the largest eigenvalue. Those below are rounding.
_LEAST_ROUNDING = 1e-12  # Of a kink. It stands for none, and keeps the steepness finite.


class Root(NamedTuple):
    """A^½ = U diag(s) Uᵀ."""

    vectors: Array
    values: Array
    matrix: Floats


class Pass(NamedTuple):
    features: list[Floats]  # Of each affine layer. The last are the readout's.
    units: list[Floats]  # Each hidden layer's pre-activations.
    roots: list[Root | None]  # None where a layer is not reduced.


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class HiddenLayers:
    net: MLP
    inputs: Array  # The first layer's features, in `basis` if there is one.
    basis: Array | None  # Orthonormal columns that span the rows, if they are fewer than features.
    reduced: tuple[bool, ...]

    @classmethod
    def on(cls, net: MLP, x: Array) -> "HiddenLayers":
        inputs, basis = _input_features(net, x), None
        if len(x) < inputs.shape[1]:
            basis = np.linalg.qr(inputs.T)[0]
            inputs = inputs @ basis
        reduced = (False, *(width >= _REDUCTION * len(x) for width in net.hidden[:-1]))
        return cls(net, inputs, basis, reduced)

    @property
    def rows(self) -> int:
        return len(self.inputs)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of each hidden layer's weights."""
        reads = (self.inputs.shape[1], *(width + 1 for width in self.net.hidden))
        layers = zip(reads, self.net.hidden, self.reduced, strict=False)
        return [(self.rows if reduced else count, width) for count, width, reduced in layers]

    @property
    def size(self) -> int:
        """The number of weights of one network."""
        return sum(map(math.prod, self.shapes))

    def draw(self, networks: int, generator: np.random.Generator) -> Array:
        """Weights from the prior."""
        return standard_normal(generator, (networks, self.size))

    def split(self, weights: Floats) -> list[Floats]:
        """Views of each layer's weights."""
        views, start = [], 0
        for shape in self.shapes:
            views.append(weights[:, start : start + math.prod(shape)].reshape(-1, *shape))
            start += math.prod(shape)
        return views

    def forward(self, weights: Floats) -> Pass:
        """In the precision of `weights`."""
        passed = Pass([self.inputs.astype(weights.dtype, copy=False)[None]], [], [])
        for layer, own in enumerate(self.split(weights)):
            root = _root(passed.features[-1]) if self.reduced[layer] else None
            passed.roots.append(root)
            passed.units.append((root.matrix if root else passed.features[-1]) @ own)
            passed.features.append(self._features(layer, passed.units[-1]))
        return passed

    def backward(self, weights: Floats, passed: Pass, gradient: Floats, rounding: float) -> Floats:
        """The gradient in the weights, from `gradient` in the readout's features."""
        result = np.empty_like(weights)
        layers = enumerate(zip(self.split(weights), self.split(result), strict=True))
        for layer, (own, out) in reversed(list(layers)):
            features, root, units = passed.features[layer], passed.roots[layer], passed.units[layer]
            delta = self._through_activation(layer, units, gradient, rounding)
            np.matmul(root.matrix if root else features.mT, delta, out=out)
            if layer:
                gradient = delta @ own.mT
                if root:
                    gradient = _through_root(root, gradient) @ features
        return result

    def extend(self, weights: Array, passed: Pass, x: Array, fresh: list[Array]) -> Array:
        """The readout's features at new rows `x`.

        What the weights leave open is drawn from its conditional law, with the standard normals
        `fresh`, (networks, 1, units) for each layer. The new rows share them, so each has the right
        law jointly with the old rows, though not with the other new ones.
        """
        features = _input_features(self.net, x)[None]
        for layer, own in enumerate(self.split(weights)):
            known = features
            if root := passed.roots[layer]:
                inverse = root.vectors * ratio(1.0, root.values)[:, None]
                known = (features @ passed.features[layer].mT @ inverse) @ root.vectors.mT
            elif layer == 0 and self.basis is not None:
                known = features @ self.basis
            units = known @ own
            if known is not features:
                rest = np.vecdot(features, features) - np.vecdot(known, known)
                units += np.sqrt(np.maximum(rest, 0))[..., None] * fresh[layer]
            features = self._features(layer, units)
        return features

    def _gain(self, layer: int) -> float:
        return math.sqrt(self.net.weight_variances[layer + 1] / self.net.hidden[layer])

    def _features(self, layer: int, units: Floats) -> Floats:
        f, gain = self.net.activation, self._gain(layer)
        features = np.empty((*units.shape[:2], units.shape[2] + 1), units.dtype)
        if f.slopes:
            _two_slopes(units, gain * np.array(f.slopes, units.dtype), features)
        else:
            np.multiply(f(units), gain, out=features[..., :-1])
        features[..., -1] = math.sqrt(self.net.bias_variances[layer + 1])
        return features

    def _through_activation(
        self, layer: int, units: Floats, gradient: Floats, rounding: float
    ) -> Floats:
        """The gradient in `units`, from that in the features.

        If f has kinks, its slope is averaged over `rounding` times the row's root mean square, to
        either side. A step then feels a kink that it crosses, and keeps the energy far better.
        """
        f, gain, delta = self.net.activation, self._gain(layer), np.empty_like(units)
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


def _input_features(net: MLP, x: Array) -> Array:
    gain, bias = math.sqrt(net.weight_variances[0] / x.shape[1]), math.sqrt(net.bias_variances[0])
    return np.column_stack([gain * x, np.full(len(x), bias)])


def _root(features: Floats) -> Root:
    precise = features.astype(float, copy=False)
    covariance = precise @ precise.mT
    overflowed = ~np.isfinite(covariance).all(axis=(1, 2))
    covariance[overflowed] = 0  # LAPACK would fail for all networks at once.
    squares, vectors = np.linalg.eigh(covariance)
    values = np.sqrt(np.where(squares > _NULL * squares[:, -1:], squares, 0))
    matrix = (vectors * values[:, None]) @ vectors.mT
    matrix[overflowed] = np.nan
    return Root(vectors, values, matrix.astype(features.dtype, copy=False))


def _through_root(root: Root, gradient: Floats) -> Floats:
    """C such that C Φ is the gradient in Φ, given that in (Φ Φᵀ)^½: a Sylvester equation."""
    vectors = root.vectors.astype(gradient.dtype, copy=False)
    sums = root.values[:, :, None] + root.values[:, None]
    # A tiny sum meets an equally tiny singular value of Φ, and would magnify its rounding.
    floor = 100 * np.finfo(gradient.dtype).eps * root.values[:, -1:, None]
    rotated = vectors.mT @ (gradient + gradient.mT) @ vectors
    rotated *= sums / (sums * sums + floor * floor + np.finfo(float).tiny)
    return vectors @ rotated @ vectors.mT


@compiled
def _two_slopes(units: Floats, slopes: Floats, features: Floats) -> None:
    below, above = slopes[0], slopes[1]
    for network in range(units.shape[0]):
        for row in range(units.shape[1]):
            z, out = units[network, row], features[network, row]
            for unit in range(len(z)):
                out[unit] = z[unit] * (above if z[unit] > 0 else below)


@compiled_sums
def _rounded_two_slopes(
    units: Floats,
    gradient: Floats,
    slopes: Floats,
    rounding: float,
    delta: Floats,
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
