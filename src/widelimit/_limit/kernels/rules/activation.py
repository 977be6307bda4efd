"""Activations, through their dual functions (Daniely et al., 2016)."""

import dataclasses
from typing import Any

import numpy as np

from widelimit._limit.kernels.diagonal import SMALLEST, Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._networks.activations import Activation, DiagonalMoments, Tile
from widelimit._networks.activations.base_closed_form import ClosedFormActivation
from widelimit._networks.activations.unlisted import RectifiedMonomial
from widelimit._support.checks import Array, Flags
from widelimit._support.floats import ratio


@dataclasses.dataclass(frozen=True)
class Activate(KernelRule):
    """K ← E f(u) f(v), and T ← T · E f′(u) f′(v)."""

    activation: Activation

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        (old,) = inputs
        f, variance = self.activation, old.variance
        blank = state.is_blank(self, variance)
        if not f.scale_free:  # Its moments are computed in float64.
            state.watch_range(old.moments, self.where)
            state.require_range("overflows")
            variance = variance * (variance >= SMALLEST)
        if _is_step(f):  # A stand-in would see half of its value at 0.
            variance = variance * ~blank
        found = state.moments_of(f, variance, old.has_tangent)
        moments = np.empty_like(old.moments)
        moments[0] = found.mean_square
        if not f.scale_free:
            lost = (old.variance > variance) & (moments[0] == 0)
            if isinstance(f, ClosedFormActivation):  # Its mean square is in float64 too.
                small = (found.mean_square < SMALLEST) & ~blank
                if small.any() and not f.is_zero:
                    lost |= small
            state.bracket(moments[0], lost, SMALLEST, self.where)
        if old.has_tangent:
            moments[1] = old.moments[1] * ratio(moments[0], variance) * found.gain
        state.errors.quadrature = max(state.errors.quadrature, found.error)
        if state.has_stand_ins and self.treats_zeros_apart:
            return moments, (found.table, self._at_zeros(blank, old, found, moments))
        return moments, (found.table,)

    @property
    def treats_zeros_apart(self) -> bool:
        return 0 in self.activation.kinks

    def _at_zeros(
        self, at_zero: Flags, old: Diagonal, found: DiagonalMoments, moments: Wide
    ) -> Array:
        """Corrects the `moments` of points that are exactly 0, and returns their table.

        The table marks them as independent of all points, and holds the factor of their slope.
        """
        f = self.activation
        square, factor = self.slope_at_zero(old, found)
        moments[1] = np.where(at_zero, old.moments[1] * square, moments[1])
        if 0 in f.kinks and not f(np.zeros(1)).any():  # A jump, as in sign, must not magnify them.
            moments[0] = np.where(at_zero, np.minimum(moments[0], 1e20 * old.variance), moments[0])
        return np.stack([at_zero, np.where(at_zero, factor, 1.0)], axis=1)

    def slope_at_zero(self, old: Diagonal, found: DiagonalMoments) -> tuple[Any, float]:
        """Its square, and its ratio to the mean of the two slopes, which a stand-in variance sees.

        It is f′(0), as in PyTorch.
        """
        below, slope, above = self.activation.derivative(np.array([-SMALLEST, 0, SMALLEST]))
        factor = 2 * slope / (below + above) if below + above else 0.0
        return (factor * (below + above) / 2) ** 2, factor

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (tile,) = tiles
        if len(left) > 1 or len(right) > 1:
            (at_zero, factor), (at_zero2, factor2) = exact_zeros(left), exact_zeros(right)
            independent = at_zero[:, :, None] + at_zero2[:, None] > 0
            tile.correlation = np.where(independent, 0.0, tile.correlation)
            tile.gap = np.where(independent, 1.0, tile.gap)
            tile.tangent = tile.tangent * (factor[:, :, None] * factor2[:, None])
        self.activation.map_correlations(tile, left[0], right[0])
        return tile


def _is_step(f: Activation) -> bool:
    return isinstance(f, RectifiedMonomial) and f.degree == 0


def exact_zeros(tables: Tables) -> Array:
    """Where a point is exactly 0, and so independent of all others; and its slope's factor."""
    return tables[1].swapaxes(0, 1) if len(tables) > 1 else np.array([[[0.0]], [[1.0]]])
