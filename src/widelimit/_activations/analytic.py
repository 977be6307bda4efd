"""The base of smooth activations whose Gaussian moment has a closed form."""

import abc

import numpy as np
from numpy.typing import NDArray

from widelimit._activations.base import Activation, DiagonalMoments
from widelimit._activations.tile import Tile
from widelimit._support.checks import Array, Flags
from widelimit._support.compiled import compiled
from widelimit._support.ratios import ratio

_STEP = 5e-5  # In log deviation; it balances truncation and rounding at about 1e-8.
_ROUNDING = 2e-15
_NEAR = 1e-4  # A larger gap keeps 12 digits in a subtraction.
_DEVIATION, _INVERSE_SIZE, _GAIN, _CURVATURE = range(4)


class Analytic(Activation):
    @abc.abstractmethod
    def moments(
        self, correlation: Array, gap: Array, left: Array, right: Array, sloped: Flags
    ) -> tuple[Array, Array]:
        """E f(u) f(v) and its slope in the correlation, for deviations (batch, points).

        The slope is read only in the rows that are `sloped`, of shape (batch, left points).
        """

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        deviation = np.sqrt(variance).astype(float)
        # Each point with itself, then a slightly smaller and a slightly larger copy of it.
        steps = np.exp(_STEP * np.array([[0, -1, 1, -1], [0, -1, 1, 1]]))
        left, right = np.multiply.outer(steps, deviation).reshape(2, -1, 1)
        parallel = np.ones((len(left), 1, 1))
        with np.errstate(all="ignore"):  # The caller names the layer where a moment overflows.
            moment, slope = self.moments(parallel, 0 * parallel, left, right, left >= 0)
            mean_square, smaller, larger, between = moment.reshape(4, *variance.shape)
            gain = ratio(slope.reshape(4, *variance.shape)[0], mean_square)
            gap = 1 - ratio(between, np.sqrt(smaller) * np.sqrt(larger))
            curvature = np.fmax(gap, 0) / (2 * _STEP) ** 2
            table = np.stack([deviation, ratio(1.0, np.sqrt(mean_square)), gain, curvature], axis=1)
        return DiagonalMoments(mean_square, gain, table)

    def map_correlations(self, tile: Tile, left: Array, right: Array) -> None:
        sloped = _rows_with_near_pairs(tile.gap) | bool(tile.tangent.size)
        with np.errstate(over="ignore"):  # Exponents may reach −inf, which gives the right 0.
            moments = self.moments(
                tile.correlation, tile.gap, left[:, _DEVIATION], right[:, _DEVIATION], sloped
            )
        _normalise(
            tile.correlation, tile.gap, tile.tangent, *moments, sloped, left, right, self.odd
        )


@compiled
def _rows_with_near_pairs(gap: Array) -> Flags:
    found = np.empty(gap.shape[:2], np.bool_)
    for batch in range(gap.shape[0]):
        for i in range(gap.shape[1]):
            row, count = gap[batch, i], 0
            for j in range(len(row)):
                count += row[j] < _NEAR
            found[batch, i] = count > 0
    return found


@compiled
def _normalise(
    correlation: Array,
    gap: Array,
    tangent: Array,
    moment: Array,
    slope: Array,
    sloped: Flags,
    left: Array,
    right: Array,
    odd: bool,
) -> None:
    """Turns moments into correlations and gaps.

    Subtraction loses a small gap, which a chaotic network would then blow up. So an expansion
    about equal points takes its place wherever the two agree to rounding.
    """
    for batch in range(gap.shape[0]):
        deviation2, inverse2 = right[batch, _DEVIATION], right[batch, _INVERSE_SIZE]
        gain2, curvature2 = right[batch, _GAIN], right[batch, _CURVATURE]
        for i in range(gap.shape[1]):
            deviation, inverse = left[batch, _DEVIATION, i], left[batch, _INVERSE_SIZE, i]
            gain, curvature = left[batch, _GAIN, i], left[batch, _CURVATURE, i]
            rho, g = correlation[batch, i], gap[batch, i]
            moments, slopes = moment[batch, i], slope[batch, i]
            if len(tangent):
                tangents = tangent[batch, i]
                for j in range(len(g)):
                    tangents[j] *= slopes[j] * inverse * inverse2[j]
            if not sloped[batch, i]:
                for j in range(len(g)):
                    rho[j] = min(max(moments[j] * inverse * inverse2[j], -1.0), 1.0)
                    g[j] = 1 - abs(rho[j])
                continue
            for j in range(len(g)):
                turned = moments[j] * inverse * inverse2[j]
                direct = max(1 - abs(turned), 0.0)
                stretch = 2 * (deviation - deviation2[j]) / (deviation + deviation2[j] + 1e-300)
                mean_slope = (gain + gain2[j]) / 4 + slopes[j] * inverse * inverse2[j] / 2
                expanded = abs(g[j] * mean_slope) + (curvature + curvature2[j]) / 2 * stretch**2
                same = (g[j] == 0) & (stretch == 0) & (inverse > 0) & (odd | (rho[j] > 0))
                near = same | ((abs(expanded - direct) < _ROUNDING) & (direct < _NEAR))
                g[j] = expanded if near else direct
                rho[j] = np.copysign(1 - expanded, turned) if near else turned
