"""Attention and graphs, where each input mixes its positions with a matrix of its own."""

import abc
import dataclasses
from typing import Any

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide, without_residue
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._networks.activations import Tile
from widelimit._networks.activations.tile import NO_TANGENT
from widelimit._networks.attention import MECHANISMS
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, inlined, stretch
from widelimit._support.floats import ratio

_FEW_TERMS = 24  # In a row of M. BLAS is quicker with more, since it then gains by packing them.
_COLUMNS = 128  # So many of each position stay in the first cache.


@compiled
def _mix_rows(matrices: Array, values: Array) -> Array:
    """out[k, p, i] = Σ matrices[i, p, q] values[q, i, k], four terms at a time, zeros left out."""
    positions, count, length = values.shape
    out, sums = np.empty((length, positions * count)), np.empty((positions * count, _COLUMNS + 8))
    weights, starts = np.zeros(positions + 4), np.zeros(positions + 4, np.intp)
    for first in range(0, length, _COLUMNS):
        width = min(_COLUMNS, length - first)
        for i in range(count):
            for p in range(positions):
                terms = 0
                for q in range(positions):
                    weights[terms], starts[terms] = matrices[i, p, q], (q * count + i) * length
                    terms += matrices[i, p, q] != 0
                for spare in range(terms, terms + 4):
                    weights[spare], starts[spare] = 0, starts[0]
                row = stretch(sums, (p * count + i) * sums.shape[1], width)
                for t in range(0, max(terms, 1), 4):
                    _add_four(row, values, first, stretch(starts, t, 4), stretch(weights, t, 4), t)
        for k in range(width):
            for point in range(len(sums)):
                out[first + k, point] = sums[point, k]
    return out


@inlined
def _add_four(row: Array, values: Array, first: int, starts: Any, w: Array, done: int) -> None:
    n = len(row)
    a, b = stretch(values, starts[0] + first, n), stretch(values, starts[1] + first, n)
    c, d = stretch(values, starts[2] + first, n), stretch(values, starts[3] + first, n)
    for k in range(n):
        row[k] = (row[k] if done else 0.0) + w[0] * a[k] + w[1] * b[k] + w[2] * c[k] + w[3] * d[k]


class Mix(KernelRule):
    """K(x, y) ← M(x) K(x, y) M(y)ᵀ, and the same for T. Its one table is (inputs, new, old)."""

    paired_inputs = slice(1)
    inputs_axis = 0

    @abc.abstractmethod
    def _matrices(self, state: DiagonalPass, *inputs: Diagonal) -> Array:
        """M for each input."""

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        old, matrices = inputs[0], self._matrices(state, *inputs)
        assert old.own is not None
        # Scales are divided out, since the products below are taken in float64.
        largest, peak = old.variance.max(axis=0), np.abs(matrices).max(axis=(1, 2))
        deviations = np.sqrt(ratio(old.moments, largest).T).astype(float)  # Of K, and of T.
        matrices = ratio(matrices, peak[:, None, None])
        uncancelled = (np.abs(matrices) @ deviations).T
        matrices = matrices * deviations[:, None, :, 0]
        kernels = (old.own.correlation, old.own.tangent)[: len(old.moments)]
        sums = [((matrices @ own) * matrices).sum(axis=-1).T for own in kernels]
        mixed = without_residue(np.array(sums), uncancelled, np.count_nonzero(matrices, axis=2).T)
        state.add_stand_ins(mixed, self.where)  # Values may cancel where gradients do not.
        return mixed * (largest * peak * peak), (ratio(matrices, np.sqrt(mixed[0]).T[..., None]),)

    def _by_image(self, table: Array) -> Array:
        return table

    def _across_positions(self, table: Array) -> Array:
        return table

    def update_own(self, tables: Tables, *tiles: Tile) -> Tile:
        (matrices,) = tables
        return tiles[0].mapped(lambda values: matrices @ values @ matrices.mT)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        def mixed(values: Array) -> Array:
            if not values[0, 0, 0] and not values.any():  # The NTK, before the first weights.
                return values
            # Each half-step mixes the rows' positions and transposes, so two give M K Mᵀ.
            for (matrices,) in (left, right):
                count, _, positions = matrices.shape
                values = values.reshape(positions, count, -1)
                if np.count_nonzero(matrices) <= _FEW_TERMS * positions * count:
                    values = _mix_rows(np.ascontiguousarray(matrices), values)
                else:
                    values = np.ascontiguousarray((matrices @ values.transpose(1, 0, 2)).T)
            return values.reshape(1, len(values), -1)

        return tiles[0].mapped(mixed)


@dataclasses.dataclass(frozen=True)
class AttentionWeights(Mix):
    """In the limit, the logits are the keys' kernel of the input with itself (Hron et al., 2020).

    Training moves them by an amount that vanishes with the width, so they add nothing to T.
    """

    mechanism: str

    def _matrices(self, state: DiagonalPass, *inputs: Diagonal) -> Array:
        keys = inputs[1]
        assert keys.own is not None
        state.watch_range(keys.moments, self.where)
        state.require_range("overflows")
        deviation = np.sqrt(keys.variance.T).astype(float)
        logits = keys.own.correlation * deviation[:, :, None] * deviation[:, None, :]
        return MECHANISMS[self.mechanism](logits)


class Edges(Mix):
    def _matrices(self, state: DiagonalPass, *inputs: Diagonal) -> Array:
        assert state.adjacency is not None
        return state.adjacency.mT


@dataclasses.dataclass(frozen=True, eq=False)
class PositionKernel(KernelRule):
    """Features of the positions alone: one K for every pair of inputs, and T = 0."""

    features: Array

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        moments, squares = np.zeros_like(inputs[0].moments), np.square(self.features).sum(axis=1)
        moments[0] = squares[:, None] / len(squares)
        directions = ratio(self.features, np.sqrt(squares)[:, None])
        return moments, (np.repeat(directions[..., None], len(state.x), axis=2),)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        correlation = left[0].mT @ right[0]
        tangent = np.zeros(correlation.shape) if tiles[0].tangent.size else NO_TANGENT
        return Tile.from_correlation(correlation, tangent)
