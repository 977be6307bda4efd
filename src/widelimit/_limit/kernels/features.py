"""A rewrite of the steps that takes the first attention or aggregation on features, not on tiles.

Until the first activation, every step is linear in each input. Its kernels are then K = Φ Φᵀ and
T = Φ diag(w) Φᵀ, for a few features Φ of each point. Mixing those costs little, and is done once
for each input instead of once for each pair.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.kernels.rule import Step, Tables
from widelimit._limit.kernels.rules.affine import AffineMap
from widelimit._limit.kernels.rules.mixing import Mix, PositionKernel
from widelimit._limit.kernels.rules.pointwise import Normalise
from widelimit._limit.kernels.rules.spatial import PoolAll
from widelimit._limit.kernels.rules.sums import AddKernels
from widelimit._limit.kernels.source import Source
from widelimit._networks.activations.tile import Tile
from widelimit._networks.graph import Graph
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled

_MOST_FEATURES = 200  # With more, their products cost as much as the steps that they replace.


class Features(NamedTuple):
    values: Array  # (positions × inputs, features). Each row has length 1, or is 0.
    weights: Array  # (features,): those of the NTK.


class _Factors(NamedTuple):
    """K = U + V and T = a U + b V, where a and b are the two `weights`.

    Most features have one of two weights. Those enter only U or only V, so both kernels together
    cost little more than K alone. Any other feature is split between the two, and its share in one
    is negative if its weight is not between a and b.
    """

    u_values: Array  # U = u_values · diag(u_shares) · u_valuesᵀ
    u_shares: Array
    v_values: Array
    v_shares: Array
    weights: Array


@dataclasses.dataclass(frozen=True)
class Products:
    """Stands for a step that has `Features`, and makes its tile."""

    tangent: bool
    all_pairs = True

    def tables(self, features: Features) -> Tables:
        if not self.tangent:
            return features
        values, weights = features
        (a, _), *others = Counter(weights.tolist()).most_common(2)
        b = others[0][0] if others else a + 1  # If all weights are equal, V is 0.
        if np.abs(weights - b).max() > 2 * abs(a - b):  # Large shares would magnify the rounding.
            a, b = weights.min(), weights.max()
        shares = (weights - b) / (a - b)
        in_u, in_v = shares != 0, shares != 1
        parts = values[:, in_u], shares[in_u], values[:, in_v], 1 - shares[in_v]
        return _Factors(*parts, np.array([a, b]))

    def update_pairs(self, left: Tables, right: Tables) -> Tile:
        if not self.tangent:
            return Tile.from_correlation((left.values @ right.values.T)[None])
        u = (left.u_values * left.u_shares) @ right.u_values.T
        v = (left.v_values * left.v_shares) @ right.v_values.T
        _both_kernels(u.reshape(-1), v.reshape(-1), *left.weights)
        return Tile.from_correlation(u[None], v[None])


@compiled
def _both_kernels(u: Array, v: Array, a: float, b: float) -> None:
    for j in range(len(u)):
        u[j], v[j] = u[j] + v[j], a * u[j] + b * v[j]


def linear_steps(steps: Graph[Step]) -> list[int]:
    """Those that are worth taking on features. There are none unless one of them mixes."""
    counts: dict[int, int] = {}
    for place, (rule, inputs) in enumerate(steps.nodes):
        if rule and rule.all_pairs and all(each in counts for each in inputs):
            added = _added_features(rule, steps.nodes[0].rule.tangent)
            count = sum(counts[each] for each in inputs) + (added or 0)
            if added is not None and count <= _MOST_FEATURES:
                counts[place] = count
    linear = list(counts)
    for place in counts:
        # If a step's input becomes a tile anyway, a pass over that is cheaper than more products.
        rule, inputs = steps.nodes[place]
        shared = len(inputs) == 1 and not set(steps.readers[inputs[0]]) <= set(counts)
        if not set(inputs) <= set(linear) or (shared and not isinstance(rule, Mix | PoolAll)):
            linear.remove(place)
    return linear if any(isinstance(steps.nodes[each].rule, Mix) for each in linear) else []


def _added_features(rule: Any, tangent: bool) -> int | None:
    """None if the rule cannot be taken on features."""
    if type(rule) is Source:
        return rule.shape[-1]
    if type(rule) is AffineMap and (rule.adds_own_kernel or not tangent):
        return 1
    if isinstance(rule, PositionKernel):
        return rule.features.shape[1]
    return 0 if isinstance(rule, Normalise | AddKernels | Mix | PoolAll) else None


def features_of(
    steps: Graph[Step], linear: list[int], tables: Sequence[Tables]
) -> dict[int, Features]:
    """The `Features` of each `linear` step, for one block of inputs."""
    found: dict[int, Features] = {}
    for place in linear:
        rule, inputs = steps.nodes[place]
        found[place] = _updated(rule, tables[place], *(found[each] for each in inputs))
    return found


def _updated(rule: Any, tables: Tables, *inputs: Features) -> Features:
    """As the rule's `update_pairs`, for one side."""
    if isinstance(rule, Source | PositionKernel):
        values = tables[0][0] * tables[1][0] if isinstance(rule, Source) else tables[0][0].T
        return Features(values, np.zeros(values.shape[1]))
    values, weights = inputs[0]
    match rule:
        case AffineMap():  # A bias is one more feature, and the layer adds its K to T.
            bias = Features(np.ones((len(values), 1)), np.zeros(1))
            values, weights = _joined(tables[0][0], inputs[0], bias)
            return Features(values, weights + 1)
        case AddKernels():
            return _joined(tables[0][0], *inputs)
        case Mix():
            by_input = values.reshape(-1, len(tables[0]), len(weights)).swapaxes(0, 1)
            values = (tables[0] @ by_input).swapaxes(0, 1).reshape(values.shape)
        case PoolAll():
            before, after = (each[0].T for each in tables)
            values = after * (before * values).reshape(-1, len(after), len(weights)).sum(axis=0)
    return Features(values, weights)


def _joined(shares: Array, *parts: Features) -> Features:
    values = [share[:, None] * each.values for share, each in zip(shares, parts, strict=True)]
    return Features(np.hstack(values), np.concatenate([each.weights for each in parts]))
