"""Sums of independent signals, which are a bias or two branches, and products of branches.

A sum over its deviation is a·(first part) + b·(second part), where each part has variance 1 and
a² + b² = 1. So for two points, 1 − ρ = a a′ (1 − ρ₁) + b b′ (1 − ρ₂) + ((a − a′)² + (b − b′)²) / 2.
No term is negative, so a small gap keeps its digits.
"""

import dataclasses

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._networks.activations.tile import APART, Row, Tile, row_of
from widelimit._support.checks import Array
from widelimit._support.compiled import borrowed, compiled, inlined


def root_shares(first: Wide, second: Wide | float, total: Wide) -> Array:
    """The table (positions, 2, inputs) for a `total` variance with these two parts."""
    shares = np.empty((len(total), 2, total.shape[1]))
    with np.errstate(invalid="ignore"):
        shares[:, 0], shares[:, 1] = first / total, second / total
    # A point without variance keeps its old direction, which is as good as any.
    np.copyto(shares, [[1.0], [0.0]], where=np.isnan(shares))
    return np.sqrt(shares, out=shares)


@inlined
def _ends(correlation: float, gap: float) -> tuple[float, float]:
    """1 − correlation and 1 + correlation."""
    return (gap, 1 + correlation) if correlation >= 0 else (1 - correlation, gap)


@inlined
def _combine(
    rho: float, gap: float, rho2: float, gap2: float, a: float, a2: float, b: float, b2: float
) -> tuple[float, float]:
    below, above = _ends(rho, gap)
    below2, above2 = _ends(rho2, gap2)
    shift = ((a - a2) ** 2 + (b - b2) ** 2) / 2
    below = a * a2 * below + b * b2 * below2 + shift
    above = a * a2 * above + b * b2 * above2 + shift
    rho = a * a2 * rho + b * b2 * rho2
    rho = 1 - below if below < 0.25 else above - 1 if above < 0.25 else rho
    return rho, min(below, above)


@inlined
def add_bias_to_row(row: Row, left: tuple[float, float], right: tuple[Array, Array]) -> None:
    """An affine layer. Its own parameters add the new NNGP to the NTK."""
    (rho, g, tangents), (a, b), (a2, b2), near = row, left, right, 0
    for j in range(len(g)):
        near += abs(a * a2[j] * rho[j] + b * b2[j]) > 1 - APART
    for j in range(len(rho)):
        if near:
            rho[j], g[j] = _combine(rho[j], g[j], 1.0, 0.0, a, a2[j], b, b2[j])
        else:
            rho[j] = a * a2[j] * rho[j] + b * b2[j]
            if len(g):
                g[j] = 1 - abs(rho[j])
        if len(tangents):
            tangents[j] = a * a2[j] * tangents[j] + rho[j]


@compiled
def add_bias(tile: Row, left: Array, right: Array) -> None:
    (right,), rows, columns = borrowed((right,)), left.shape[2], right.shape[2]
    for batch in range(len(left)):
        shares = right[batch, 0], right[batch, 1]
        for i in range(rows):
            row = row_of(tile, (batch * rows + i) * columns, columns)
            add_bias_to_row(row, (left[batch, 0, i], left[batch, 1, i]), shares)


@compiled
def add_gradients(correlation: Array, tangent: Array, left: Array, right: Array) -> None:
    """An affine layer's NTK in any parameterization, from the correlation of its input."""
    correlation, tangent, right = borrowed((correlation, tangent, right))
    for batch in range(tangent.shape[0]):
        old2, weights2, biases2 = right[batch, 0], right[batch, 1], right[batch, 2]
        for i in range(tangent.shape[1]):
            old, weights, biases = left[batch, 0, i], left[batch, 1, i], left[batch, 2, i]
            rho, tangents = correlation[batch, i], tangent[batch, i]
            for j in range(len(rho)):
                own = weights * weights2[j] * rho[j] + biases * biases2[j]
                tangents[j] = old * old2[j] * tangents[j] + own


@inlined
def add_rows(row: Row, other: Row, left: tuple[float, float], right: tuple[Array, Array]) -> None:
    (rho, g, tangents), (rho2, g2, tangents2), (a, b), (a2, b2) = row, other, left, right
    near = 0
    for j in range(len(g)):
        near += abs(a * a2[j] * rho[j] + b * b2[j] * rho2[j]) > 1 - APART
    for j in range(len(rho)):
        if near:
            rho[j], g[j] = _combine(rho[j], g[j], rho2[j], g2[j], a, a2[j], b, b2[j])
        else:
            rho[j] = a * a2[j] * rho[j] + b * b2[j] * rho2[j]
            if len(g):
                g[j] = 1 - abs(rho[j])
        if len(tangents):
            tangents[j] = a * a2[j] * tangents[j] + b * b2[j] * tangents2[j]


@compiled
def _add_branch(skip: Row, branch: Row, left: Array, right: Array) -> None:
    (right,), rows, columns = borrowed((right,)), left.shape[2], right.shape[2]
    for batch in range(len(left)):
        shares = right[batch, 0], right[batch, 1]
        for i in range(rows):
            start = (batch * rows + i) * columns
            both = row_of(skip, start, columns), row_of(branch, start, columns)
            add_rows(*both, (left[batch, 0, i], left[batch, 1, i]), shares)


@dataclasses.dataclass(frozen=True)
class AddKernels(KernelRule):
    """A weighted sum of the two kernels."""

    weights: tuple[float, float] = (1.0, 1.0)

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        first, second = (w * each.moments for w, each in zip(self.weights, inputs, strict=True))
        moments = first + second
        return moments, (root_shares(first[0], second[0], moments[0]),)

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        _add_branch(tiles[0].flat(), tiles[1].flat(), *left, *right)
        return tiles[0]


@inlined
def multiply_rows(row: Row, other: Row) -> None:
    (rho, g, tangents), (rho2, g2, tangents2) = row, other
    for j in range(len(rho)):
        if len(tangents):
            tangents[j] = tangents[j] * rho2[j] + rho[j] * tangents2[j]
        rho[j] *= rho2[j]
        if len(g):
            g[j] += g2[j] * (1 - g[j])  # 1 − |ρ₁ρ₂|, without cancellation.


@compiled
def _multiply(first: Row, second: Row) -> None:
    multiply_rows(first, second)


class MultiplyKernels(KernelRule):
    """K ← K₁ K₂ for independent branches, and by the product rule T ← T₁ K₂ + K₁ T₂."""

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        first, second = inputs
        moments = first.moments * second.variance
        state.watch_product(moments[0], np.minimum(first.variance, second.variance) > 0, self.where)
        moments[1:] += first.variance * second.moments[1:]
        return moments, ()

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        _multiply(tiles[0].flat(), tiles[1].flat())
        return tiles[0]
