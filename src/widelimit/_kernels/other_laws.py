"""The rules that change when weights or biases are not Gaussian.

A sum over many weights is Gaussian in the limit whatever their law. The first layer's sum has a
fixed number of terms, and a bias has one, so those two keep their own law.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from widelimit._activations import Activation, Tile, panels
from widelimit._activations.derived import Shifted
from widelimit._activations.tile import NO_TANGENT
from widelimit._kernels.points import Points
from widelimit._kernels.pointwise import Activate, Affine
from widelimit._kernels.rule import Rule, Side
from widelimit._kernels.source import Source, in_range
from widelimit._networks import layers
from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans
from widelimit._support.ratios import ratio

MAX_INTEGRATED_FEATURES = 128
_REPLICATES = 4
_NEURONS_AT_ONCE = 1024
_MAX_ENUMERATED = 17
_BIAS_NODES = 8


@functools.lru_cache(maxsize=1)
def _neurons(laws: tuple[str, ...]) -> Array:
    """Parameters of first-layer neurons, as (replicates, neurons, len(laws)), up to their sign."""
    if set(laws) == {"rademacher"} and len(laws) <= _MAX_ENUMERATED:
        signs = itertools.product((1.0,), *[(-1.0, 1.0)] * (len(laws) - 1))
        return np.array([list(signs)])
    from scipy.stats import qmc

    # Fixed seeds and sizes: the kernel is one function of its inputs, in every call.
    power = 17 if 4 < len(laws) <= 33 else 15  # Few dimensions need fewer; many cost memory.
    cube = np.stack(
        [qmc.Sobol(len(laws), seed=seed).random_base2(power) for seed in range(_REPLICATES)]
    )
    for column, law in enumerate(laws):
        cube[..., column] = LAWS[law].quantile(cube[..., column] + 2.0**-31)
    return cube


@dataclasses.dataclass(frozen=True, kw_only=True)
class FirstLayer(Source):
    """The first affine layer and activation, as a mean over a fixed set of neurons."""

    affine: Affine
    activation: Activation
    weights: str
    biases: str

    def _features(self, x: Array) -> Iterator[tuple[int, Array]]:
        """Each replicate's number with (kinds, inputs, neurons): f, and f′ for the NTK."""
        layer, count = self.affine.layer, x.shape[1]
        laws = (self.weights,) * count + (self.biases,) * bool(layer.bias_variance)
        functions = (self.activation, self.activation.derivative)[: 1 + self.tangent]
        neurons = _neurons(laws)
        share = 1 / math.sqrt(2 * neurons.shape[0] * neurons.shape[1])
        for replicate, span in itertools.product(
            range(len(neurons)), spans(neurons.shape[1], _NEURONS_AT_ONCE)
        ):
            checkpoint()
            weights, biases = np.split(neurons[replicate, span].T, [count])
            z = (x @ weights) * math.sqrt(layer.weight_variance / count)
            z += math.sqrt(layer.bias_variance) * biases.sum(axis=0)
            for signed in (z, -z):
                yield replicate, np.stack([function(signed) * share for function in functions])

    def prepare(self, x: Array, round_up: bool) -> tuple[Points, Side]:
        points, side = super().prepare(x, round_up)
        (shares,) = self.affine.prepare(points)
        points.require_range("overflows")
        # Each input with itself and with a few others; the replicates' spread gives the error.
        sums = np.zeros((_REPLICATES, 1 + self.tangent, len(x), 1 + len(x[:4])))
        replicates = 1
        with np.errstate(over="ignore", invalid="ignore"):
            for replicate, features in self._features(x):
                sums[replicate, ..., 0] += np.einsum("kin,kin->ki", features, features)
                sums[replicate, ..., 1:] += features @ features[:, :4].transpose(0, 2, 1)
                replicates = replicate + 1
        own = sums[..., 0].sum(axis=0)
        deviation = np.sqrt(points.variance[0]).astype(float)
        points.moments[0, 0], points.moments[1:, 0] = own[0], own[1:] * points.moments[1:, 0]
        points.watch_range(self.affine.where)
        if replicates > 1:
            inverse = ratio(1.0, np.sqrt(own))
            partner = np.hstack(
                [np.arange(len(x))[:, None], np.tile(range(len(x[:4])), (len(x), 1))]
            )
            spread = (sums * inverse[..., None] * inverse[:, partner]).var(axis=0, ddof=1)
            points.law_error = 3 * math.sqrt(replicates * spread.mean(axis=(1, 2)).max())
        return points, [*side, shares, x, ratio(1.0, np.sqrt(own[0]))[:, None], deviation[:, None]]

    def tile(self, left: Side, right: Side) -> Tile:
        (x, inverse, deviation), (x2, inverse2, deviation2) = left[3:], right[3:]
        sums = np.zeros((1 + self.tangent, len(x), len(x2)))
        for (_, features), (_, features2) in zip(
            self._features(x), self._features(x2), strict=True
        ):
            sums += features @ features2.transpose(0, 2, 1)
        tangent = NO_TANGENT
        if self.tangent:
            first = [super().tile(left[:2], right[:2])]
            self.affine.apply(first, left[2:3], right[2:3])
            tangent = first[0].tangent * sums[1] * (deviation * inverse) * (deviation2 * inverse2).T
        return Tile.from_correlation(sums[:1] * inverse * inverse2.T, tangent)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ManyFeatures(Source):
    """With many features the first layer is nearly Gaussian. This estimates how nearly."""

    affine: Affine
    activation: Activation
    weights: str
    biases: str

    def prepare(self, x: Array, round_up: bool) -> tuple[Points, Side]:
        points, side = super().prepare(x, round_up)
        first = Points(points.moments)
        weight_share, bias_share = self.affine.prepare(first)[0][0] ** 2
        first.require_range("overflows")
        vectors, squares, _ = in_range(x)
        peaked = (ratio(vectors**2, squares[:, None]) ** 2).sum(axis=1)
        kurtosis = LAWS[self.weights].excess_kurtosis * peaked * weight_share**2
        kurtosis += LAWS[self.biases].excess_kurtosis * bias_share**2
        # Edgeworth's first correction to E g(z) is kurtosis / 24 · E g(z) He₄(z).
        deviation = np.sqrt(first.variance[0]).astype(float)
        rule = _rule(self.activation, 0.0, deviation)
        z = rule.nodes / np.maximum(deviation, 1e-250)[rule.variable, None]
        response = np.ones(len(x))
        for function in (self.activation, self.activation.derivative)[: 1 + self.tangent]:
            squared = function(rule.nodes) ** 2
            found = ratio(rule.mean(squared * (z**4 - 6 * z**2 + 3)), rule.mean(squared))
            response = np.maximum(response, np.abs(found))
        points.law_error = (np.abs(kurtosis) * response).max() / 24
        return points, side


def _rule(f: Activation, mean: float, deviation: Array) -> panels.Quadrature:
    edges = panels.even_edges(1.5, 0)
    return panels.normal_rule(mean, deviation, edges, np.array(f.breakpoints), panels.gauss(16))


@dataclasses.dataclass(frozen=True)
class BiasMixture(Rule):
    """A later affine layer and its activation, averaged over the values of the bias."""

    layer: layers.Affine
    activation: Activation
    law: str

    def _biases(self, count: int) -> list[tuple[float, float]]:
        """Values of the bias, with their probabilities."""
        nodes, weights = panels.gauss(count)
        values, place = np.unique(LAWS[self.law].quantile((nodes + 1) / 2), return_inverse=True)
        masses = np.bincount(place, weights / 2)
        values *= math.sqrt(self.layer.bias_variance / (masses @ values**2))
        return list(zip(values.tolist(), masses.tolist(), strict=True))

    def _given(self, bias: float) -> Activate:
        return Activate(Shifted(self.activation, bias), where=self.where)

    def measure(self, points: Points) -> Side:
        weighted = points.moments * self.layer.weight_variance
        weighted[0] = np.maximum(weighted[0], 1e-24 * self.layer.bias_variance)
        weighted[1:] += weighted[0] + self.layer.bias_variance
        points.moments = weighted
        points.watch_range(self.where)
        tables: list[Array] = []
        parts = []
        for bias, mass in self._biases(_BIAS_NODES):
            points.moments = weighted
            tables += self._given(bias).measure(points)
            parts.append(mass * points.moments)
        points.moments = np.sum(parts, axis=0)
        points.law_error = max(points.law_error, self._error(weighted[0, 0], points.has_tangent))
        shares = [np.sqrt(ratio(part[0], points.variance)) for part in parts]
        bias_ratio = np.sqrt(self.layer.bias_variance / weighted[0])
        return [*tables, np.stack([*shares, bias_ratio], axis=1).astype(float)]

    def _error(self, variance: np.ndarray, tangent: bool) -> float:
        """How much the diagonal moves with four times as many values of the bias."""
        functions = (self.activation, self.activation.derivative)[: 1 + tangent]
        means = np.zeros((2, len(functions), len(variance)))
        for row, count in enumerate((_BIAS_NODES, 4 * _BIAS_NODES)):
            for bias, mass in self._biases(count):
                rule = _rule(self.activation, bias, np.sqrt(variance).astype(float))
                means[row] += [mass * rule.mean(each(rule.nodes) ** 2) for each in functions]
        return float(ratio(np.abs(means[0] - means[1]), means[1]).max())

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        old = tiles[-1]
        shares, shares2 = left[-1][0], right[-1][0]
        tangent = old.tangent
        if tangent.size:
            tangent = tangent + old.correlation + np.outer(shares[-1], shares2[-1])
        correlation, new_tangent = np.zeros(old.gap.shape), np.zeros(tangent.shape)
        for node, (bias, _) in enumerate(self._biases(_BIAS_NODES)):
            part = Tile(old.correlation.copy(), old.gap.copy(), tangent.copy())
            self._given(bias).apply([part], [left[node]], [right[node]])
            share = np.outer(shares[node], shares2[node])
            correlation += share * part.correlation
            if tangent.size:
                new_tangent += share * part.tangent
        tiles[-1] = Tile.from_correlation(correlation, new_tangent)
