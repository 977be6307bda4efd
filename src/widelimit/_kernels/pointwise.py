"""The rules of layers that act at each position alone."""

import copy
import dataclasses

import numpy as np

from widelimit._activations import Activation, Tile, arcs
from widelimit._activations.homogeneous import Homogeneous
from widelimit._kernels import sums
from widelimit._kernels.points import SMALLEST, Points, Wide
from widelimit._kernels.rule import Rule, Side
from widelimit._networks import layers
from widelimit._support.checks import Array
from widelimit._support.ratios import ratio


def _root_shares(first: Wide, second: Wide | float, total: Wide) -> Array:
    # A point without variance keeps its old direction, which is as good as any.
    shares = np.zeros((len(total), 2, total.shape[1]))
    shares[:, 0] = 1
    positive = total > 0
    np.divide(first, total, out=shares[:, 0], where=positive)
    np.divide(second, total, out=shares[:, 1], where=positive)
    return np.sqrt(shares, out=shares)


@dataclasses.dataclass(frozen=True)
class Affine(Rule):
    """K ← w K + b, and T ← w T + the new K."""

    layer: layers.Affine

    def measure(self, points: Points) -> Side:
        moments = points.moments * self.layer.weight_variance
        if self.layer.weight_variance and not self.layer.bias_variance:
            points.watch_product(moments[0], points.variance > 0, self.where)
        weighted = moments[0].copy()
        moments[0] += self.layer.bias_variance
        moments[1:] += moments[0]
        points.moments = moments
        return [_root_shares(weighted, self.layer.bias_variance, moments[0])]

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        tile = tiles[-1]
        if self.layer.bias_variance:
            sums.add_bias(tile.correlation, tile.gap, tile.tangent, left[0], right[0])
        elif tile.tangent.size:
            tile.tangent += tile.correlation


@dataclasses.dataclass(frozen=True)
class Activate(Rule):
    """K ← E f(u) f(v), and T ← T · E f′(u) f′(v)."""

    activation: Activation

    def measure(self, points: Points) -> Side:
        variance = points.variance
        if not self.activation.scale_free:
            points.require_range("overflows")
            variance = variance * (variance >= SMALLEST)  # The range watch remembers these.
        profile = points.diagonal_moments(self.activation, variance)
        moments = np.empty_like(points.moments)
        moments[0] = profile.mean_square
        if not self.activation.scale_free:
            lost = (points.variance > variance) & (moments[0] == 0)
            points.bracket(moments[0], lost, SMALLEST, self.where)
        if points.has_tangent:
            moments[1] = points.moments[1] * ratio(moments[0], variance) * profile.gain
        points.moments = moments
        points.quadrature_error = max(points.quadrature_error, profile.error)
        return [profile.table]

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        self.activation.map_correlations(tiles[-1], left[0], right[0])


@dataclasses.dataclass(frozen=True)
class RectifierChain(Rule):
    """(Dense, ReLU-like) pairs on vectors, after a ReLU-like layer, fused into one loop."""

    pairs: tuple[tuple[Affine, Activate], ...]

    @staticmethod
    def bend(rule: Rule) -> float:
        """1 − linear_share if `rule` is homogeneous and leaves no correlation negative, else 0."""
        if isinstance(rule, Activate) and isinstance(rule.activation, Homogeneous):
            return 1 - rule.activation.linear_share if rule.activation.linear_share <= 0 else 0.0
        return 0.0

    def measure(self, points: Points) -> Side:
        shares = []
        for affine, activate in self.pairs:
            shares.append(affine.prepare(points)[0])
            activate.prepare(points)
        return [np.concatenate(shares)]

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        tile = tiles[-1]
        bends = np.array([self.bend(activate) for _, activate in self.pairs])
        arrays = tile.correlation, tile.gap, tile.tangent
        arcs.map_relu_chain(arrays, left[0], right[0], bends, left is right)


@dataclasses.dataclass(frozen=True)
class Normalise(Rule):
    """LayerNorm changes each point's scale, and no correlation."""

    layer: layers.LayerNorm

    def measure(self, points: Points) -> Side:
        variance = points.variance
        if self.layer.over == "channels_and_space":
            variance = variance.mean(axis=0)
        points.moments = ratio(points.moments, variance + self.layer.eps)
        return []

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        pass


class Fork(Rule):
    """Opens a residual block."""

    def measure(self, points: Points) -> Side:
        points.skipped.append(points.moments)
        return []

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        tiles.append(copy.deepcopy(tiles[-1]))


class Join(Rule):
    """Closes a residual block. The two paths are uncorrelated, so their kernels add."""

    def measure(self, points: Points) -> Side:
        skip, branch = points.skipped.pop(), points.moments
        points.moments = skip + branch
        return [_root_shares(skip[0], branch[0], points.variance)]

    def apply(self, tiles: list[Tile], left: Side, right: Side) -> None:
        branch, skip = tiles.pop(), tiles[-1]
        arrays, arrays2 = ((tile.correlation, tile.gap, tile.tangent) for tile in (skip, branch))
        sums.add_branch(arrays, arrays2, left[0], right[0])
        skip.error = branch.error
