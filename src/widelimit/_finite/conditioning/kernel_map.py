"""One layer's map of covariances, Φ(K)_ab = c_w E f(u_a) f(u_b), to second order about its limit.

An entry depends only on K_ab, K_aa and K_bb, so every derivative is one matrix of K's size.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from widelimit._networks.activations import Activation, Tile
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint
from widelimit._support.ratios import ratio

_STEP = 2e-3  # Of a variance, relative; and of a correlation, times 1 − ρ².
_PARALLEL = 1e-7  # Of 1 − ρ². Below it ρ hardly fluctuates, and is taken as fixed.


class Linear(NamedTuple):
    """The map X ↦ (pair_ab X_ab + row_ab X_aa + row_ba X_bb) of symmetric matrices."""

    pair: Array
    row: Array

    @property
    def on_diagonal(self) -> Array:
        return self.pair.diagonal() + 2 * self.row.diagonal()

    def __call__(self, change: Array) -> Array:
        through_rows = self.row * change.diagonal()[:, None]
        return self.pair * change + through_rows + through_rows.T

    def after(self, first: "Linear") -> "Linear":
        row = self.pair * first.row + self.row * first.on_diagonal[:, None]
        return Linear(self.pair * first.pair, row)


class Spread(NamedTuple):
    """The covariances among A_ab, A_aa and A_bb, which is all that a second derivative meets."""

    pair_pair: Array  # Var A_ab
    pair_row: Array  # Cov(A_ab, A_aa)
    row_row: Array  # Cov(A_aa, A_bb)

    def mapped(self, linear: Linear) -> "Spread":
        pair, row = linear
        with_pair = pair * self.pair_pair + row * self.pair_row + row.T * self.pair_row.T
        with_row = (
            pair * self.pair_row + row * self.row_row.diagonal()[:, None] + row.T * self.row_row
        )
        gain = linear.on_diagonal[:, None]
        variance = pair * with_pair + row * with_row + (row * with_row).T
        return Spread(variance, gain * with_row, gain * gain.T * self.row_row)


@dataclasses.dataclass(frozen=True)
class KernelMap:
    """Derivatives in the correlation (c), and in the relative variances of row i and column j."""

    correlation: Array
    inverse_deviation: Array  # (rows, 1)
    d_c: Array
    d_i: Array
    d_cc: Array
    d_ci: Array
    d_ii: Array
    d_ij: Array

    @classmethod
    def about(cls, kernel: Array, f: Activation, weight_variance: float) -> "KernelMap":
        """By central differences."""
        inverse = ratio(1.0, np.sqrt(kernel.diagonal()))[:, None]
        correlation = (kernel * inverse * inverse.T).clip(-1, 1)
        room = 1 - correlation**2
        step = np.where(room > _PARALLEL, _STEP * room, 0)
        sides = {
            move: f.diagonal_moments(kernel.diagonal()[None] * (1 + move * _STEP), tangent=False)
            for move in (-1, 0, 1)
        }

        def at(c: int, i: int, j: int) -> Array:
            checkpoint()
            tile = Tile.from_correlation((correlation + c * step)[None])
            f.map_correlations(tile, sides[i].table, sides[j].table)
            left, right = (np.sqrt(sides[each].mean_square).astype(float) for each in (i, j))
            return weight_variance * tile.correlation[0] * left.T * right

        per_step, middle = ratio(1.0, step), at(0, 0, 0)
        c_up, c_down, i_up, i_down = at(1, 0, 0), at(-1, 0, 0), at(0, 1, 0), at(0, -1, 0)
        crossed = at(0, 1, -1)
        return cls(
            correlation,
            inverse,
            d_c=(c_up - c_down) * per_step / 2,
            d_i=(i_up - i_down) / (2 * _STEP),
            d_cc=(c_up + c_down - 2 * middle) * per_step**2,
            d_ci=(at(1, 1, 0) + at(-1, -1, 0) - at(1, -1, 0) - at(-1, 1, 0))
            * per_step
            / (4 * _STEP),
            d_ii=(i_up + i_down - 2 * middle) / _STEP**2,
            d_ij=(at(0, 1, 1) + at(0, -1, -1) - crossed - crossed.T) / (4 * _STEP**2),
        )

    @property
    def linear(self) -> Linear:
        inverse = self.inverse_deviation
        row = (self.d_i - self.d_c * self.correlation / 2) * inverse**2
        return Linear(self.d_c * inverse * inverse.T, row)

    def drift(self, spread: Spread) -> Array:
        """½ Φ″ : V, the shift in the mean of Φ(A) that the fluctuation of A causes."""
        rho, inverse = self.correlation, self.inverse_deviation
        scale = inverse * inverse.T
        # For relative changes e of A_ab, and i and j of its variances, δρ = e − ρ(i + j)/2.
        ee, ij = spread.pair_pair * scale * scale, spread.row_row * scale * scale
        ei, ii = spread.pair_row * scale * inverse**2, ij.diagonal()[:, None]
        ci = ei - rho * (ii + ij) / 2
        cc = ee - rho * (ei + ei.T + ci + ci.T) / 2
        # ρ is not linear in the covariance, so it has a drift of its own. `half` is row i's share.
        own = rho * (3 * ii + ij) / 8 - ei / 2
        half = self.d_c * own + self.d_cc * cc / 4 + self.d_ci * ci
        half += (self.d_ii * ii + self.d_ij * ij) / 2
        return half + half.T
