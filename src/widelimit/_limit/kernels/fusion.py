"""A rewrite of the steps that takes a run of (Dense, ReLU-like) pairs through one loop."""

import dataclasses
import functools
from typing import cast

import numpy as np

from widelimit._limit.kernels.diagonal import LARGEST, SMALLEST, Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._limit.kernels.rules.activation import Activate
from widelimit._limit.kernels.rules.affine import AffineMap
from widelimit._limit.kernels.rules.sums import root_shares
from widelimit._networks.activations import Tile, arcs
from widelimit._networks.activations.homogeneous import Homogeneous

_LONGEST_CHAIN = 64  # Python gets control back, and can see Ctrl-C, after this many layers.


@dataclasses.dataclass(frozen=True)
class ReluChain(KernelRule):
    """Pairs of layers on vectors, whose activations all have the same `linear_share`.

    The loop needs correlations that are not negative.
    """

    pairs: tuple[tuple[AffineMap, Activate], ...]

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        (diagonal,), shares = inputs, []
        if found := self._within_range(diagonal):
            return found
        for affine, activate in self.pairs:
            diagonal, tables = affine.prepare(state, diagonal)
            shares += tables
            diagonal, _ = activate.prepare(state, diagonal)
        return diagonal.moments, (np.concatenate(shares),)

    def _within_range(self, old: Diagonal) -> tuple[Wide, Tables] | None:
        """The same recursion with one check for all layers, or None if it leaves float64's range.

        On few inputs, the layers' own checks cost several times as much as their arithmetic.
        """
        if any(type(affine) is not AffineMap for affine, _ in self.pairs):  # They may do more.
            return None
        moments, weighted, before, after = old.moments, [], [], []
        for affine, activate in self.pairs:
            moments = moments * affine.weight_variance
            weighted.append(moments[0].copy())
            moments[0] += affine.bias_variance
            if old.has_tangent:
                moments[1] += moments[0]
            before.append(moments)
            moments = moments * cast(Homogeneous, activate.activation).mean_square_slope
            after.append(moments)
        met = np.array(before + after, float)
        if not (met.min() >= SMALLEST and met.max() <= LARGEST):
            return None
        biases = np.array([[affine.bias_variance] for affine, _ in self.pairs], np.longdouble)
        return moments, (root_shares(np.concatenate(weighted), biases, np.array(before)[:, 0, 0]),)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (tile,), (shares,), (shares2,) = tiles, left, right
        arcs.map_relu_chain(tile.arrays, shares, shares2, left is right, self._tables)
        return tile

    @functools.cached_property
    def _tables(self) -> tuple:
        return arcs.chain_tables(_relu_share(self.pairs[0][1]))

    def can_take(self, activate: Activate) -> bool:
        is_alike = _relu_share(activate) == _relu_share(self.pairs[0][1])
        return is_alike and len(self.pairs) < _LONGEST_CHAIN


def _relu_share(rule: KernelRule) -> float:
    """ReLU's share in the dual of an activation that leaves no correlation negative, or else 0."""
    if isinstance(rule, Activate) and isinstance(f := rule.activation, Homogeneous):
        return 1 - f.linear_share if f.linear_share <= 0 else 0.0
    return 0.0


def fused(rules: list[KernelRule]) -> list[KernelRule]:
    """For rules on vectors that follow one another, with no branch between them."""
    result: list[KernelRule] = []
    for rule in rules:
        result.append(rule)
        if not _relu_share(rule):
            continue
        match result[-3:]:
            case [before, AffineMap() as affine, Activate() as activate]:
                pairs = ((affine, activate),)
                if isinstance(before, ReluChain) and before.can_take(activate):
                    result[-3:] = [ReluChain(before.pairs + pairs, where=rule.where)]
                elif isinstance(before, ReluChain) or _relu_share(before):
                    result[-2:] = [ReluChain(pairs, where=rule.where)]
    return [part for rule in result for part in _unless_trivial(rule)]


def _unless_trivial(rule: KernelRule) -> tuple[KernelRule, ...]:
    """One pair without a bias is one pass anyway, and need not wait for the loop to compile."""
    match rule:
        case ReluChain(pairs=[(AffineMap(bias_variance=0), _) as pair]):
            return pair
    return (rule,)
