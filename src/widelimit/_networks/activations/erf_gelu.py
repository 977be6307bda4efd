"""Compiled loops for erf and GELU, whose moments are built on one inverse sine."""

import math
from typing import Any

import numpy as np

from widelimit._networks.activations.arcs import arcsine, arcsine_series, small_arcsine
from widelimit._networks.activations.tile import Row
from widelimit._support.checks import Array, Flags
from widelimit._support.compiled import at, borrowed, compiled, inlined


@compiled
def saturation(deviation: Array) -> tuple[Array, Array]:
    """t = d / √(1 + d²) for each deviation d, and t_gap = 1 − t without cancellation."""
    t, t_gap = np.empty(deviation.shape), np.empty(deviation.shape)
    flat = deviation.ravel(), t.ravel(), t_gap.ravel()
    for j in range(deviation.size):
        d = flat[0][j]
        inverse = 1 / (math.sqrt(1 + d * d) if d < 1e150 else d)  # `hypot` is much slower.
        flat[1][j], flat[2][j] = d * inverse, inverse * inverse / (1 + d * inverse)
    return t, t_gap


@inlined
def _sine_arguments(rho: Array, gap: Array, left: Any, right: Any, x: Array, x_gap: Array) -> None:
    """Writes x = ρtt′, and x_gap = 1 − |x| without cancellation. A side is (t, t_gap)."""
    (ts, t_gaps), (t2, t_gap2) = left, right
    for j in range(len(rho)):
        t = at(ts, j)
        x[j] = rho[j] * t * t2[j]
        g = gap[j] if len(gap) else 1 - abs(rho[j])
        x_gap[j] = g * t * t2[j] + at(t_gaps, j) + t * t_gap2[j]


@inlined
def erf_row(
    pairs: tuple[Array, Array], left: Any, right: Any, scale: float, offset: float, out: tuple
) -> None:
    """scale·arcsin(ρtt′) + offset (Williams, 1997), and its slope in ρ.

    `pairs` is (ρ, gap), and a side is its `saturation`. `out` is the moments, the slopes if they
    are wanted, and three spare rows.
    """
    (rho, gap), (moments, slopes, x, x_gap, _) = pairs, out
    ts, t2 = left[0], right[0]
    beyond_half = 0
    for j in range(len(rho)):
        beyond_half += abs(rho[j] * at(ts, j) * t2[j]) > 0.5
    if not beyond_half:  # Up to ½, an arcsine needs neither a root nor the digits of a gap.
        for j in range(len(slopes)):
            both = at(ts, j) * t2[j]
            moments[j] = scale * small_arcsine(rho[j] * both) + offset
            slopes[j] = scale * both / math.sqrt(1 - (rho[j] * both) ** 2)
        for j in range(0 if len(slopes) else len(rho)):
            moments[j] = scale * small_arcsine(rho[j] * (at(ts, j) * t2[j])) + offset
        return
    _sine_arguments(rho, gap, left, right, x, x_gap)
    for j in range(len(slopes)):  # The polynomial runs while the divider is busy.
        moments[j] = arcsine_series(x[j], x_gap[j])
        slopes[j] = scale * at(ts, j) * t2[j] / math.sqrt(x_gap[j] * (2 - x_gap[j]))
    for j in range(0 if len(slopes) else len(rho)):
        moments[j] = arcsine_series(x[j], x_gap[j])
    for j in range(len(rho)):
        moments[j] = scale * arcsine(x[j], x_gap[j], moments[j]) + offset


@inlined
def small_erf_dual(old: Row, new: Row, ts: tuple, inverses: tuple, constants: Array) -> None:
    """`erf_row` and `normalise_row` in one loop, for correlations up to ½ that carry no gaps.

    Each pair of arguments is for the row's point and the columns'. `constants` are erf's two.
    """
    (rho, _, tangents), (t, t2), (inverse, inverse2) = old, ts, inverses
    scale, offset = inverse * constants[0], inverse * constants[1]
    for j in range(len(rho)):
        both = t * t2[j]
        x = rho[j] * both
        new[0][j] = (scale * small_arcsine(x) + offset) * inverse2[j]
        if len(tangents):  # For tiny signals, the factors in brackets are in range only together.
            new[2][j] = tangents[j] * (scale * both * inverse2[j]) / math.sqrt(1 - x * x)


@inlined
def gelu_row(
    pairs: tuple[Array, Array], left: Any, right: Any, factor: float, factors: Any, out: tuple
) -> None:
    """GELU's moments and slopes (Tsuchida et al., 2021), with the arguments of `erf_row`.

    Their common factor dd′ / 2π is the caller's to apply. It may give it here, as a `factor` for
    the row and `factors` for the columns. Below, u is 1 / (1 + d²).
    """
    (rho, gap), (moments, slopes, x, x_gap, angles) = pairs, out
    (ts, t_gaps), (t2, t_gap2) = left, right
    _sine_arguments(rho, gap, left, right, x, x_gap)
    for j in range(len(rho)):
        angles[j] = arcsine_series(x[j], x_gap[j])
        moments[j] = 1 / math.sqrt(x_gap[j] * (2 - x_gap[j]))
    secants = x_gap  # Each takes the place of its gap.
    for j in range(len(rho)):
        u, u2 = at(t_gaps, j) * (1 + at(ts, j)), t_gap2[j] * (1 + t2[j])
        angles[j], square = arcsine(x[j], x_gap[j], angles[j]), x_gap[j] * (2 - x_gap[j])
        secants[j] = secant = moments[j]
        algebraic = at(ts, j) * t2[j] * (square + rho[j] ** 2 * u * u2) * secant
        moments[j] = (rho[j] * (math.pi / 2 + angles[j]) + algebraic) * (factor * at(factors, j))
    for j in range(len(slopes)):
        u, u2 = at(t_gaps, j) * (1 + at(ts, j)), t_gap2[j] * (1 + t2[j])
        secant = secants[j]
        algebraic = x[j] * secant * (u + u2 + (u * secant) * (u2 * secant))
        slopes[j] = (math.pi / 2 + angles[j] + algebraic) * (factor * at(factors, j))


@compiled
def tile_moments(
    pairs: tuple[Array, Array], left: Array, right: Array, with_slope: Flags, erf: Any, gelu: Any
) -> tuple[Array, Array]:
    """A tile's moments, with slopes in the marked rows.

    `erf` is the scale and the offset of `erf_row`, and `gelu` the constant in GELU's factor. One
    of the two is None, which keeps numba from compiling its loops.
    """
    results, size = (np.empty_like(pairs[1]), np.empty_like(pairs[1])), right.shape[1]
    (correlation, gap), right, (moment, slope) = borrowed((pairs, right, results))
    spare = np.empty(size), np.empty(size), np.empty(size)
    saturations = saturation(left), saturation(right)
    for batch in range(gap.shape[0]):
        (t, t_gap), (t2, t_gap2) = borrowed(saturations)
        for i in range(gap.shape[1]):
            row = correlation[batch, i], gap[batch, i]
            sides = (t[batch, i], t_gap[batch, i]), (t2[batch], t_gap2[batch])
            slopes = slope[batch, i, : size * with_slope[batch, i]]
            out = (moment[batch, i], slopes, *borrowed(spare))
            if erf is not None:
                erf_row(row, *sides, erf[0], erf[1], out)
            if gelu is not None:
                gelu_row(row, *sides, gelu * left[batch, i], right[batch], out)
    return results
