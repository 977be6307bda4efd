"""The rules that change when weights or biases are not Gaussian.

A sum over many weights is Gaussian in the limit whatever their law. The first layer's sum has a
fixed number of terms, and a bias has one, so those two keep their own law.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._limit.kernels.rules.activation import Activate
from widelimit._limit.kernels.rules.affine import AffineMap
from widelimit._limit.kernels.rules.pointwise import Rescale
from widelimit._limit.kernels.rules.sums import add_gradients
from widelimit._limit.kernels.source import Directions, Source, in_range
from widelimit._networks import layers
from widelimit._networks.activations import Activation, Tile, panels
from widelimit._networks.activations.derived import Shifted
from widelimit._networks.activations.homogeneous import Homogeneous
from widelimit._networks.activations.tile import NO_TANGENT
from widelimit._networks.graph import Graph, Node
from widelimit._networks.laws import LAWS, settle_ties
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint, in_parts, spans
from widelimit._support.streams import sobol_sequence

_MAX_INTEGRATED_FEATURES = 128  # A sum of more terms is taken as Gaussian.
_REPLICATES = 4  # Scrambles of the Sobol points. Their spread gives the error.
_FEATURES_AT_ONCE = 2**18  # In one step, over all rows. More would leave the cache.
_MAX_ENUMERATED = 17  # Up to this many signs have fewer patterns than there would be Sobol points.
_BIAS_NODES = 8  # The values of a later layer's bias that are averaged over.
_PARTNERS = 4  # The inputs that each is paired with, to estimate the error.
_CHECKED = 32  # The inputs that estimate the error, if their variances need no features.


def with_other_laws(
    rules: list[KernelRule], graph: Graph[Node], last: int, on_vectors: bool
) -> list[KernelRule]:
    """Rewrites rules that follow one another without a branch, up to the node `last`."""
    result: list[KernelRule] = []
    remaining = iter(enumerate(rules))
    for place, rule in remaining:
        if not isinstance(rule, AffineMap) or not rule.has_other_law:
            result.append(rule)
            continue
        before, after = result[-1] if result else None, rules[place + 1 : place + 2]
        f = after[0].activation if after and isinstance(after[0], Activate) else None
        is_small_first = type(before) is Source and rule.raw_fan_in <= _MAX_INTEGRATED_FEATURES
        if f and on_vectors and not rule.raw_fan_in:
            result.append(BiasMixture(rule, f, where=rule.where))
            next(remaining)
        elif f and on_vectors and is_small_first:
            result[-1] = FirstLayer(**vars(before), affine=rule, activation=f)
            next(remaining)
        elif f := f or _next_activation(rules[place + 1 :], graph.nodes[last + 1 :]):
            result.append(NearlyGaussian(**vars(rule), activation=f))
        else:
            result.append(rule)
    return result


def _next_activation(rules: list[KernelRule], nodes: tuple[Node, ...]) -> Activation | None:
    """The first one to come, unless another affine layer makes the signal Gaussian before it."""
    for rule in rules:
        if isinstance(rule, AffineMap | Activate) and not isinstance(rule, Rescale):
            return getattr(rule, "activation", None)
    return next((n.op.activation for n in nodes if isinstance(n.op, layers.Nonlinearity)), None)


@functools.lru_cache(maxsize=1)
def _neurons(laws: tuple[str, ...]) -> Array:
    """Parameters of first-layer neurons, as (replicates, neurons, len(laws)), up to their sign."""
    if set(laws) == {"rademacher"} and len(laws) <= _MAX_ENUMERATED:
        signs = itertools.product((1.0,), *[(-1.0, 1.0)] * (len(laws) - 1))
        return np.array([list(signs)])
    # Fixed seeds and sizes: the kernel is one function of its inputs, in every call.
    power = 17 if 4 < len(laws) <= 33 else 15  # Few dimensions need fewer; many cost memory.
    cube = np.stack(
        [sobol_sequence(len(laws), seed=seed).random_base2(power) for seed in range(_REPLICATES)]
    )
    for column, law in enumerate(laws):
        cube[..., column] = LAWS[law].quantile(cube[..., column] + 2.0**-31)
    return cube


@functools.lru_cache(maxsize=1)
def _second_moments(laws: tuple[str, ...]) -> Array:
    """The mean of w wᵀ over the `_neurons` w, which is near the identity matrix."""
    neurons = _neurons(laws).reshape(-1, len(laws))
    return neurons.T @ neurons / len(neurons)


class _FirstLayerTables(NamedTuple):
    directions: Directions
    affine: Tables
    x: Array
    inverse_size: Array  # 1 / √E f², as a column.
    deviation: Array  # Before the activation, as a column.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FirstLayer(Source):
    """The first affine layer and activation, as a mean over a fixed set of neurons."""

    affine: AffineMap
    activation: Activation

    def _terms(self, x: Array) -> tuple[Array, tuple[str, ...]]:
        """What each of a neuron's standardised parameters multiplies, and their laws."""
        layer = self.affine
        laws = (layer.laws.weights,) * x.shape[1]
        x = x * math.sqrt(layer.weight_variance / x.shape[1])
        if not layer.bias_variance:
            return x, laws
        return np.c_[x, np.full(len(x), math.sqrt(layer.bias_variance))], (*laws, layer.laws.biases)

    def _features(self, x: Array, rows: int, neurons: Array) -> Iterator[tuple[int, Array]]:
        """(kind, features of `x`). Their products add up to E f f, or for kind 1 to E f′f′.

        The laws are symmetric, so each neuron comes with its negative. If f(z) = αz + β|z|, the two
        add up to α² uv + β² |u||v|, and the mean of uv needs no neurons. Two sets of inputs get the
        same neurons in each step if both give the number of `rows` of the larger.
        """
        f, (x, laws) = self.activation, self._terms(x)
        share = 1 / math.sqrt(2 * len(neurons))
        mirrored = dict(enumerate((f, f.derivative)[: 1 + self.tangent]))
        if isinstance(f, Homogeneous):
            below, above = f.slopes
            even = x * ((above - below) / 2 / math.sqrt(len(neurons)))
            yield 0, x * ((above + below) / 2)
            del mirrored[0]
        for span in spans(len(neurons), _FEATURES_AT_ONCE // rows):
            checkpoint()
            parameters = neurons[span].T
            if 0 not in mirrored:
                z = even @ parameters
                yield 0, np.abs(z, out=z)
            if mirrored:
                z = x @ parameters
                if set(laws) == {"rademacher"}:
                    kinks = *f.kinks, *np.negative(f.kinks)  # f is taken at −z too.
                    z = settle_ties(z, np.abs(x).sum(axis=1, keepdims=True), kinks)
                for (kind, function), signed in itertools.product(mirrored.items(), (z, -z)):
                    yield kind, function(signed) * share

    def _by_replicate(self, x: Array, estimate: Callable[[Array], Array]) -> Array:
        """The `estimate` from each replicate's neurons."""
        _, laws = self._terms(x)
        return np.array(in_parts(estimate, list(_neurons(laws))))

    def _mean_squares(self, x: Array) -> tuple[Array, float]:
        """E f² and perhaps E f′² for each input, and the relative error of the kernels."""
        f = self.activation
        if not isinstance(f, Homogeneous):
            return self._integrated_squares(x)
        # The square of |u| is quadratic in the parameters, so it needs no pass over the neurons.
        (terms, laws), (below, above) = self._terms(x), f.slopes
        form = ((above + below) / 2) ** 2 * np.eye(len(laws))
        form += ((above - below) / 2) ** 2 * _second_moments(laws)
        if not self.tangent:  # A stride could fall in step with the order of the rows.
            others = np.random.default_rng(0).permutation(np.arange(_PARTNERS, len(x)))
            x = np.concatenate([x[:_PARTNERS], x[others[: _CHECKED - _PARTNERS]]])
        found, error = self._integrated_squares(x)
        return np.array([np.vecdot(terms @ form, terms), *found[1:]]), error

    def _integrated_squares(self, x: Array) -> tuple[Array, float]:
        """Pairs each input with itself and a few others. The replicates' spread gives the error."""
        partners = len(x[:_PARTNERS])

        def products(neurons: Array) -> Array:
            sums = np.zeros((1 + self.tangent, len(x), 1 + partners))
            for kind, features in self._features(x, len(x), neurons):
                sums[kind, :, 0] += np.vecdot(features, features)
                sums[kind, :, 1:] += features @ features[:partners].T
            return sums

        replicates = len(sums := self._by_replicate(x, products))
        own = sums[..., 0].mean(axis=0)
        if replicates == 1:
            return own, 0.0
        inverse = ratio(1.0, np.sqrt(own))
        partner = np.c_[np.arange(len(x)), np.tile(range(partners), (len(x), 1))]
        spread = (sums * inverse[..., None] * inverse[:, partner]).var(axis=0, ddof=1)
        return own, 3 * math.sqrt(spread.mean(axis=(1, 2)).max() / replicates)

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        moments, directions = super().update_diagonal(state)
        state.watch_range(moments, self.where)
        first, shares = self.affine.prepare(state, Diagonal(moments))
        state.require_range("overflows")
        x = state.x.reshape(len(state.x), -1)
        own, state.errors.law = self._mean_squares(x)
        deviation = np.sqrt(first.variance.T).astype(float)
        if state.has_stand_ins:
            own[0] = np.where(own[0] > 0, own[0], deviation[:, 0] ** 2)
        moments = first.moments
        moments[0, 0], moments[1:, 0] = own[0], own[1:] * moments[1:, 0]
        state.watch_range(moments, self.affine.where)
        inverse = ratio(1.0, np.sqrt(own[0, :, None]))
        return moments, _FirstLayerTables(directions, shares, x, inverse, deviation)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        rows, is_square = max(len(left.x), len(right.x)), np.array_equal(left.x, right.x)

        def products(neurons: Array) -> Array:
            sums = np.zeros((1 + self.tangent, len(left.x), len(right.x)))
            others = self._features(right.x, rows, neurons)
            for kind, features in self._features(left.x, rows, neurons):
                # NumPy halves the work of an array's product with its own transpose.
                sums[kind] += features @ (features if is_square else next(others)[1]).T
            return sums

        sums = self._by_replicate(left.x, products).mean(axis=0)
        sums *= left.inverse_size
        sums *= right.inverse_size.T
        self._clear_diagonal(sums, left, right)
        tangent = NO_TANGENT
        if self.tangent:
            first = super().update_pairs(left.directions, right.directions)
            first = self.affine.update_pairs(left.affine, right.affine, first)
            tangent = first.tangent * left.deviation * sums[1] * right.deviation.T
        return Tile.from_correlation(sums[:1], tangent)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NearlyGaussian(AffineMap):
    """An affine layer that is taken as Gaussian, with an estimate of what that does to the kernel.

    For a standardised z of excess kurtosis κ, Edgeworth's first correction to the Gaussian E g(z)
    is κ / 24 · E g(z) He₄(z). Here g is the square of the next `activation`, or of its derivative.
    """

    activation: Activation

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        moments, tables = super().update_diagonal(state, *inputs)
        state.watch_range(moments, self.where)
        state.require_range("overflows")
        weight_share, bias_share = (tables[0] ** 2).mean(axis=0)
        weights, biases = (LAWS[law].excess_kurtosis for law in self.laws)
        kurtosis = biases * bias_share**2
        if self.raw_fan_in:  # A sum Σ wᵢxᵢ has Σ xᵢ⁴ / (Σ xᵢ²)² of one weight's kurtosis.
            vectors, squares, _ = in_range(state.x.reshape(len(state.x), -1))
            share = (ratio(vectors**2, squares[:, None]) ** 2).sum(axis=1)
            share = np.minimum(share * vectors.shape[1] / self.raw_fan_in, 1)
            kurtosis += weights * share * weight_share**2
        deviation = np.sqrt(moments[0].mean(axis=0)).astype(float)
        rule = _rule(self.activation, 0.0, deviation)
        z = rule.nodes / np.maximum(deviation, 1e-250)[rule.variable, None]
        response = np.ones(len(deviation))
        for function in (self.activation, self.activation.derivative)[: len(moments)]:
            squared = function(rule.nodes) ** 2
            found = ratio(rule.mean(squared * (z**4 - 6 * z**2 + 3)), rule.mean(squared))
            response = np.maximum(response, np.abs(found))
        state.errors.law = max(state.errors.law, (np.abs(kurtosis) * response).max() / 24)
        return moments, tables


def _rule(f: Activation, mean: float, deviation: Array) -> panels.Quadrature:
    edges = panels.even_edges(1.5, 0)
    return panels.normal_rule(mean, deviation, edges, np.array(f.breakpoints), panels.gauss(16))


@dataclasses.dataclass(frozen=True)
class BiasMixture(KernelRule):
    """A later affine layer and its activation, averaged over the values of the bias."""

    affine: AffineMap
    activation: Activation

    def _biases(self, count: int) -> list[tuple[float, float]]:
        """Values of the bias, with their probabilities."""
        nodes, weights = panels.gauss(count)
        quantiles = LAWS[self.affine.laws.biases].quantile((nodes + 1) / 2)
        values, place = np.unique(quantiles, return_inverse=True)
        masses = np.bincount(place, weights / 2)
        values *= math.sqrt(self.affine.bias_variance / (masses @ values**2))
        return list(zip(values.tolist(), masses.tolist(), strict=True))

    def _given(self, bias: float) -> Activate:
        return Activate(Shifted(self.activation, bias), where=self.where)

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        """Its tables: the activation's for each value of the bias, then two of shares."""
        weighted = inputs[0].moments * self.affine.weight_variance
        weighted[0] = np.maximum(weighted[0], 1e-24 * self.affine.bias_variance)
        weighted[1:] += self.affine.gains.weights * inputs[0].variance + self.affine.gains.biases
        tables: list[Array] = []
        parts = []
        for bias, mass in self._biases(_BIAS_NODES):
            part, table = self._given(bias).update_diagonal(state, Diagonal(weighted))
            tables += table[:1]
            parts.append(mass * part)
        moments = np.sum(parts, axis=0)
        state.errors.law = max(state.errors.law, self._error(weighted[0, 0], len(moments) > 1))
        shares = [np.sqrt(ratio(part[0], moments[0])) for part in parts]
        tangent_shares = self.affine.tangent_shares(inputs[0].variance, weighted[0])
        return moments, (*tables, tangent_shares, np.stack(shares, axis=1).astype(float))

    def _error(self, variance: np.ndarray, tangent: bool) -> float:
        """How much the diagonal moves with four times as many values of the bias."""
        functions = (self.activation, self.activation.derivative)[: 1 + tangent]
        means = np.zeros((2, len(functions), len(variance)))
        for row, count in enumerate((_BIAS_NODES, 4 * _BIAS_NODES)):
            for bias, mass in self._biases(count):
                rule = _rule(self.activation, bias, np.sqrt(variance).astype(float))
                means[row] += [mass * rule.mean(each(rule.nodes) ** 2) for each in functions]
        return float(ratio(np.abs(means[0] - means[1]), means[1]).max())

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (old,) = tiles
        (shares,), (shares2,), tangent = left[-1], right[-1], old.tangent
        add_gradients(old.correlation, tangent, left[-2], right[-2])
        correlation, new_tangent = np.zeros(old.gap.shape), np.zeros(tangent.shape)
        for node, (bias, _) in enumerate(self._biases(_BIAS_NODES)):
            part = Tile(old.correlation.copy(), old.gap.copy(), tangent.copy())
            self._given(bias).update_pairs([left[node]], [right[node]], part)
            share = np.outer(shares[node], shares2[node])
            correlation += share * part.correlation
            if tangent.size:
                new_tangent += share * part.tangent
        return Tile.from_correlation(correlation, new_tangent)
