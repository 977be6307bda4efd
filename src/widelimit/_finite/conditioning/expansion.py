"""The posterior's correction of order 1/width, from samples of single neurons.

The letters are those of docs/methods/finite-posterior.md: P = (K + noise)⁻¹, α = P y, and r is a
test row less its regression on the training rows. X is one neuron's effect on the last covariance.
It is never formed, so memory is that of a few kernels for each layer.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from widelimit._finite.conditioning.kernel_map import KernelMap, Linear, Spread
from widelimit._limit.kernels import layer_matrices
from widelimit._networks import MLP
from widelimit._support.checks import Array
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import SERIAL, checkpoint, spans

_ENTRIES_AT_ONCE = 2**16
_CUMULANT_TESTS = 8  # With more tests, a share of the neurons serves for rᵀXr, which is costly.


class Terms(NamedTuple):
    """One batch's estimates: three numbers, and arrays that broadcast to (tests, targets)."""

    log_evidence: Any
    likelihood_variance: Any  # Var ℓ
    fluctuation: Any  # ⟨tr XPXP⟩
    mean: Array
    variance: Array
    third_cumulant: Array
    fourth_cumulant: Array


class _Layer(NamedTuple):
    width: int
    gain: float  # √c_w of the layer that reads it.
    root: Array  # Standard normal rows times this are neurons' pre-activations.
    onward: Linear | None  # The derivative of all later layers. None for the identity.
    centre: Array  # The mean of X before it is centred.
    kernel_map: KernelMap | None  # None in the first layer, whose covariance is not random.

    def times(self, s: Array, vectors: Array) -> Array:
        """X w for each neuron. `s` has a row for each, and `vectors` one for each or for all."""
        if self.onward is None:
            return s * np.vecdot(s, vectors)[:, None] - vectors @ self.centre
        (pair, row), squares = self.onward, s * s
        product = (
            s * ((s * vectors) @ pair) + squares * (vectors @ row.T) + (squares * vectors) @ row
        )
        return product - vectors @ self.centre

    def traces(self, s: Array, matrix: Array) -> Array:
        """tr(X·matrix) for each neuron."""
        pair, row = self.onward or (1.0, 0.0)
        uncentred = np.vecdot(s @ (pair * matrix), s) + (s * s) @ (2 * row * matrix).sum(axis=1)
        return uncentred - np.vdot(self.centre, matrix)

    def forms(self, s: Array, vectors: Array) -> Array:
        """wᵀXw for each neuron and each column w of `vectors`."""
        centre = _forms(self.centre, vectors)
        if self.onward is None:
            return np.square(s @ vectors) - centre
        pair, row = self.onward
        forms = (s * s) @ (2 * vectors * (row @ vectors)) - centre
        for column, vector in enumerate(vectors.T):
            used = np.flatnonzero(vector)
            scaled = s[:, used] * vector[used]
            forms[:, column] += np.vecdot(scaled @ pair[np.ix_(used, used)], scaled)
        return forms

    def weighted_sum(self, s: Array, weights: Array) -> Array:
        """Σ weights·X over the neurons."""
        total = (s.T * weights) @ s
        return (self.onward(total) if self.onward else total) - weights.sum() * self.centre


@dataclasses.dataclass(frozen=True, eq=False)
class Expansion:
    """Everything is over the training rows and then the tests, padded with zeros where needed."""

    net: MLP
    layers: list[_Layer]
    precision: Array  # P
    precision_root: Array  # (training rows, all rows), with P as its Gram matrix.
    coefficients: Array  # α, as (targets, rows).
    residuals: Array  # r, as (rows, tests).
    signal: float  # tr PKPK

    @classmethod
    def about(cls, net: MLP, x: Array, y: Array, noise: Array, x_test: Array) -> "Expansion":
        found = layer_matrices(net, np.concatenate([x, x_test]), None, ("nngp",), SERIAL)
        kernels = [kernel for _, (kernel,) in found]
        rows, kernel = len(x), kernels[-1]
        factor = np.linalg.cholesky(kernel[:rows, :rows] + np.diag(noise))
        root = linalg.solve_triangular(factor, np.eye(rows, len(kernel)), lower=True)
        whitened = root @ kernel
        residuals = np.eye(len(kernel))[:, rows:] - root.T @ whitened[:, rows:]
        coefficients = (root[:, :rows] @ y).T @ root
        signal = float(np.square(whitened @ root.T).sum())
        return cls(net, _layers(net, kernels), root.T @ root, root, coefficients, residuals, signal)

    def sample(self, neurons: int, seed: np.random.SeedSequence) -> Terms:
        """From so many neurons of each layer."""
        generator, rows = np.random.default_rng(seed), len(self.precision)
        alpha, r = self.coefficients, self.residuals
        shift, spread = np.zeros((rows, rows)), Spread(*np.zeros((3, rows, rows)))
        totals = Terms(0.0, 0.0, 0.0, *np.zeros((4, r.shape[1], len(alpha))))
        for layer in self.layers:
            if layer.kernel_map:
                linear = layer.kernel_map.linear
                shift, spread = (
                    linear(shift) + layer.kernel_map.drift(spread),
                    spread.mapped(linear),
                )
            moments = np.zeros((3, rows, rows))
            for span in spans(neurons, max(256, _ENTRIES_AT_ONCE // rows)):
                checkpoint()
                count = span.stop - span.start
                units = standard_normal(generator, (count, len(layer.root))) @ layer.root
                s, share = layer.gain * self.net.activation(units), count / neurons
                terms = self._neuron_terms(layer, s, generator)
                totals = Terms(*_add(totals, terms, share / layer.width))
                if layer.onward:
                    squares = s * s
                    moments += (
                        np.array([s.T @ s, (squares * s).T @ s, squares.T @ squares]) / neurons
                    )
            spread = Spread(*_add(spread, _neuron_spread(*moments), 1 / layer.width))
        trace = np.vdot(alpha @ shift, alpha) - len(alpha) * np.vdot(shift, self.precision)
        return totals._replace(
            log_evidence=totals.log_evidence + trace / 2,
            mean=totals.mean + r.T @ shift @ alpha.T,
            variance=totals.variance + _forms(shift, r)[:, None],
        )

    def _neuron_terms(self, layer: _Layer, s: Array, generator: np.random.Generator) -> Terms:
        """Averages over the neurons `s`. Each has a probe ξ ~ N(0, P), so that E XξξᵀX = XPX."""
        count, r, targets = len(s), self.residuals, len(self.coefficients)
        probes = standard_normal(generator, (count, len(self.precision_root))) @ self.precision_root
        probed = layer.times(s, probes)
        fluctuation = float(np.square(probed @ self.precision_root.T).sum()) / count
        a, quadratic = -targets * layer.traces(s, self.precision), 0.0
        b, mean = np.empty((count, r.shape[1], targets)), np.zeros((r.shape[1], targets))
        for target, alpha in enumerate(self.coefficients):
            pushed = layer.times(s, alpha)
            solved = pushed @ self.precision
            a += pushed @ alpha
            quadratic += np.vdot(pushed, solved) / count
            b[..., target] = pushed @ r
            if r.size:
                mean[:, target] -= layer.times(s, solved).mean(axis=0) @ r
        ac = _forms(layer.weighted_sum(s, a / count), r)
        variance = ac / 2 - np.square(probed @ r).mean(axis=0)
        some = math.ceil(count * _CUMULANT_TESTS / max(r.shape[1], 1)) if layer.onward else count
        c = layer.forms(s[:some], r)[..., None]
        return Terms(
            log_evidence=(a @ a / count - 4 * quadratic + 2 * targets * fluctuation) / 8,
            likelihood_variance=a @ a / count / 4,
            fluctuation=fluctuation,
            mean=mean + np.tensordot(a, b, 1) / (2 * count),
            variance=variance[:, None] + np.square(b).mean(axis=0),
            third_cumulant=3 * (b[:some] * c).mean(axis=0),
            fourth_cumulant=3 * np.square(c).mean(axis=0),
        )


def _forms(matrix: Array, vectors: Array) -> Array:
    return (vectors * (matrix @ vectors)).sum(axis=0)


def _add(totals: tuple, terms: tuple, factor: float) -> list:
    return [total + factor * term for total, term in zip(totals, terms, strict=True)]


def _neuron_spread(products: Array, cubes: Array, squares: Array) -> Spread:
    """Of s_a s_b, from the means of s_a s_b, s_a³ s_b and s_a² s_b².

    Centring by the sample's own means keeps the cancellations between nearly parallel rows.
    """
    own = products.diagonal()[:, None]
    return Spread(squares - products**2, cubes - own * products, squares - own * own.T)


def _layers(net: MLP, kernels: list[Array]) -> list[_Layer]:
    layers: list[_Layer] = []
    onward: Linear | None = None
    for index, width in reversed(list(enumerate(net.hidden))):
        kernel, weight_variance = kernels[index], net.weight_variances[index + 1]
        values, vectors = np.linalg.eigh(kernel)
        used = values > np.finfo(float).eps * values[-1]
        root = (vectors[:, used] * np.sqrt(values[used])).T
        mean = kernels[index + 1] - net.bias_variances[index + 1]
        kernel_map = KernelMap.about(kernel, net.activation, weight_variance) if index else None
        centre = onward(mean) if onward else mean
        layers.append(_Layer(width, math.sqrt(weight_variance), root, onward, centre, kernel_map))
        if kernel_map:
            onward = onward.after(kernel_map.linear) if onward else kernel_map.linear
    return layers[::-1]
