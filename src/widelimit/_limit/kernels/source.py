"""Where the recursion starts: the correlations between the inputs themselves."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._networks.activations.tile import NO_TANGENT, Tile
from widelimit._networks.operation import Shape
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, compiled_sums, stretch
from widelimit._support.floats import ratio

_NEAR = 1e-4  # A dot product leaves smaller gaps fewer than 12 digits.


class Directions(NamedTuple):
    vectors: Array  # (positions, inputs, channels), each scaled by a power of two.
    inverse_norm: Array  # (positions, inputs, 1)


@dataclasses.dataclass(frozen=True)
class Source(KernelRule):
    """K = ⟨x, y⟩ / channels at each position, and T = 0."""

    shape: Shape  # Of one input.
    tangent: bool
    inputs_axis = 1

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        channels = self.shape[-1]
        vectors = state.x.reshape(len(state.x), -1, channels).transpose(1, 0, 2)
        vectors, squares, exponent = in_range(np.ascontiguousarray(vectors))
        moments = np.zeros((1 + self.tangent, *squares.shape), np.longdouble)
        moments[0] = np.ldexp(squares.astype(np.longdouble) / channels, 2 * exponent)
        state.watch_product(moments[0], squares > 0, self.where)
        return moments, Directions(vectors, ratio(1.0, np.sqrt(squares))[..., None])

    def _by_image(self, table: Array) -> Array:
        return table.transpose(1, 0, 2)

    def _across_positions(self, table: Array) -> Array:
        return table.reshape(1, -1, table.shape[-1])

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (vectors, inverse), (vectors2, inverse2) = left, right
        has_positions = self.all_pairs or len(vectors) > 1
        if has_positions:
            vectors, vectors2 = vectors * inverse, vectors2 * inverse2
        correlation = vectors @ vectors2.transpose(0, 2, 1)
        self._clear_diagonal(correlation, left, right)
        tangent = np.zeros(correlation.shape) if self.tangent else NO_TANGENT
        if has_positions:
            return Tile.from_correlation(correlation, tangent)
        gap = np.empty_like(correlation)
        sides = (_read_only(each[0]) for each in (vectors, inverse, vectors2, inverse2))
        _find_angles(correlation[0], gap[0], *sides)
        return Tile(correlation, gap, tangent)

    def _clear_diagonal(self, correlation: Array, left: Tables, right: Tables) -> None:
        """A kernel's diagonal is known already, and would send every row down the slow paths."""
        if left is right and not self.all_pairs:
            np.einsum("pii->pi", correlation)[...] = 0


def _read_only(array: Array) -> Array:
    """numba compiles again for read-only arrays, and users bring both kinds."""
    view = array.view()
    view.flags.writeable = False
    return view


def in_range(vectors: Array) -> tuple[Array, Array, Any]:
    """Vectors whose products stay in range, their squared norms, and the exponents removed."""
    squares = np.einsum("...i,...i", vectors, vectors)
    if squares.max() < 1e100 and not vectors[squares < 1e-100].any():
        return vectors, squares, 0
    exponent = np.frexp(np.abs(vectors).max(axis=-1))[1]
    vectors = np.ldexp(vectors, -exponent[..., None])
    return vectors, np.einsum("...i,...i", vectors, vectors), exponent


@intrinsic
def _fma(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, rounded once."""
    return a(a, b, c), lambda _context, builder, _signature, arguments: builder.fma(*arguments)


@compiled_sums
def _sine_squared(x: Array, inverse: float, pivot: int, y: Array, inverse2: float) -> float:
    """sin² of the angle between nearly parallel vectors, exactly 0 if they are parallel.

    The vector y·x[pivot] − x·y[pivot] is small, and is formed without rounding its products. Its
    part orthogonal to x is that of y, times x[pivot].
    """
    length = along = 0.0
    for k in range(len(x)):
        product = _fma(x[k], y[pivot], 0.0)
        residual = _fma(y[k], x[pivot], -product) - _fma(x[k], y[pivot], -product)
        length += residual * residual
        along += residual * x[k]
    return max(length - (along * inverse) ** 2, 0.0) * (inverse2 / x[pivot]) ** 2


@compiled
def _find_angles(
    products: Array, gap: Array, x: Array, inverse: Array, y: Array, inverse2: Array
) -> None:
    """Turns dot products into correlations, and finds their gaps."""
    factors = stretch(inverse2, 0, len(y))
    for i in range(len(gap)):
        rho, g, factor = products[i], gap[i], inverse[i, 0]
        near = 0
        for j in range(len(g)):
            rho[j] *= factor * factors[j]
            g[j] = 1 - abs(rho[j])
            near += g[j] < _NEAR
        if not near:
            continue
        pivot: Any = np.intp(0)  # For a plain 0, numba would compile `_sine_squared` twice.
        for k in range(x.shape[1]):
            pivot = k if abs(x[i, k]) > abs(x[i, pivot]) else pivot
        for j in range(len(g)):
            if g[j] < _NEAR:
                sine_squared = _sine_squared(x[i], factor, pivot, y[j], factors[j])
                g[j] = sine_squared / (1 + math.sqrt(1 - sine_squared))
                rho[j] = math.copysign(1 - g[j], rho[j])
