"""Compiled loops for the moments that need an inverse sine or cosine.

The C library's `acos` keeps a loop scalar. These polynomials vectorise, and are Chebyshev fits
good to a unit of rounding. Coefficients run from the constant term up. θ is arccos(1 − gap).
"""

import math

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, inlined

# fmt: off
# (sin θ − θ cos θ) / (π gap^1.5), for gap in [0, 1]
_LIFT = (
    0.3001054387190353, 0.015005271935981597, 0.0024115615586107688, 0.0005582319269919874,
    0.0001554153531936233, 4.843370701406519e-05, 1.6168495672590502e-05, 6.273868204906117e-06,
    4.863271207255582e-07, 4.781296999801139e-06, -6.569713412240095e-06, 8.748939096378084e-06,
    -7.541540726598919e-06, 4.51881604069071e-06, -1.6148755497423985e-06, 2.813695167153694e-07,
)
# θ / (π √gap), for gap in [0, 1]
_ANGLE = (
    0.45015815807855303, 0.03751317983988008, 0.00844046546388464, 0.0025120432974823598,
    0.0008547923809992142, 0.0003147212278025862, 0.0001220302122001055, 4.9303473932375846e-05,
    1.9218498609603548e-05, 1.3268934867512014e-05, -1.1568855652224852e-05, 3.977513565698344e-05,
    -7.298844485644686e-05, 0.00010999004147684668, -0.0001246230275504505, 0.00010671701100644761,
    -6.641961767728451e-05, 2.8591608060074715e-05, -7.622411903950459e-06, 9.671532284861643e-07,
)
# The same two for gap in [0, _NARROW], where a deep network's gaps lie
_NARROW = 0.35
_NARROW_LIFT = (
    0.30010543871903533, 0.015005271935972125, 0.002411561559222571, 0.0005582319123248714,
    0.00015541554353012494, 4.84317140072813e-05, 1.618901451080259e-05, 6.106601056816917e-06,
    1.389637630670791e-06, 1.6997718966418948e-06,
)
_NARROW_ANGLE = (
    0.45015815807855303, 0.037513179839880055, 0.008440465463886224, 0.002512043297446579,
    0.0008547923836981862, 0.0003147210801074845, 0.00012203402221446366, 4.9248289949621225e-05,
    1.971771669599992e-05, 1.027640832595921e-05, 7.32608970086593e-07, 4.3266448208036705e-06,
)
# arcsin(√z) / √z, for z in [0, 1/4]
_ARCSINE = (
    1.0, 0.16666666666666796, 0.07499999999966611, 0.04464285717686322, 0.030381942642327187,
    0.022372216106072148, 0.017351600625343435, 0.01398088299217101, 0.011398850408440755,
    0.010778675120995992, 0.0037180577483250537, 0.02166805886905636, -0.02093065831518245,
    0.03257934796692842,
)
# fmt: on

# Smaller gaps change no digit of an angle, and their powers would be slow subnormal numbers.
_NEGLIGIBLE_GAP = 1e-70


@inlined
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Even and odd powers apart, which halves the chain of dependent steps."""
    square = x * x
    even, odd = coefficients[-2], coefficients[-1]
    for power in range(len(coefficients) - 4, -1, -2):
        even = even * square + coefficients[power]
        odd = odd * square + coefficients[power + 1]
    return even + x * odd


@inlined
def _lift(gap: float) -> float:
    """What ReLU adds to the positive part of a correlation."""
    return gap * math.sqrt(gap) * _polynomial(_LIFT, gap)


@inlined
def _angle(gap: float) -> float:
    """θ / π."""
    return math.sqrt(gap) * _polynomial(_ANGLE, gap)


@inlined
def _arcsine(x: float, gap: float) -> float:
    """arcsin(x), given gap = 1 − |x|; relatively accurate near 0."""
    small = abs(x) <= 0.5
    z = x * x if small else gap / 2
    series = _polynomial(_ARCSINE, z)
    return x * series if small else np.copysign(math.pi / 2 - 2 * math.sqrt(z) * series, x)


@compiled
def turn_homogeneous(correlation: Array, gap: Array, tangent: Array, likeness: float) -> None:
    """Slopes a and b, with likeness = 2ab / (a² + b²). The arrays are flat."""
    bend = 1 - likeness
    for j in range(len(tangent)):
        turned = bend * _angle(gap[j])
        tangent[j] *= 1 - turned if correlation[j] >= 0 else likeness + turned
    for j in range(len(gap)):
        rho, g = correlation[j], gap[j]
        lift = bend * _lift(g)
        below_one = g - lift if rho >= 0 else (1 + likeness) - likeness * g - lift
        above_minus_one = 1.0 if rho >= 0 else bend + likeness * g + lift
        correlation[j] = (rho if rho >= 0 else likeness * rho) + lift
        gap[j] = min(below_one, above_minus_one)


@inlined
def _rectify_row(
    gaps: Array, tangents: Array, bend: float, lift: tuple[float, ...], angle: tuple[float, ...]
) -> None:
    for j in range(len(tangents)):
        tangents[j] *= 1 - bend * math.sqrt(gaps[j]) * _polynomial(angle, gaps[j])
    for j in range(len(gaps)):
        gaps[j] -= bend * gaps[j] * math.sqrt(gaps[j]) * _polynomial(lift, gaps[j])


@compiled
def turn_rectifier_chain(
    correlation: Array, gap: Array, tangent: Array, left: Array, right: Array, bends: Array
) -> None:
    """Many (affine layer, homogeneous activation) pairs, with each row held in cache.

    Correlations must be non-negative, so that the gap alone describes them. `left` and `right`
    are (layers, 2, points): the roots of the weights' and the bias's shares of each variance.
    """
    for i in range(gap.shape[1]):
        gaps = gap[0, i]
        tangents = tangent[0, i] if len(tangent) else gaps[:0]
        for layer in range(len(bends)):
            kept, added = left[layer, 0, i], left[layer, 1, i]
            kept2, added2 = right[layer, 0], right[layer, 1]
            # Several short loops beat one long one, whose steps would wait for each other.
            wide = 0
            for j in range(len(gaps)):
                shift = (kept - kept2[j]) ** 2 + (added - added2[j]) ** 2
                g = kept * kept2[j] * gaps[j] + (0.5 * shift + _NEGLIGIBLE_GAP)
                gaps[j] = g
                wide += g > _NARROW
            for j in range(len(tangents)):
                tangents[j] = kept * kept2[j] * tangents[j] + (1 - gaps[j])
            if wide:
                _rectify_row(gaps, tangents, bends[layer], _LIFT, _ANGLE)
            else:
                _rectify_row(gaps, tangents, bends[layer], _NARROW_LIFT, _NARROW_ANGLE)
        correlations = correlation[0, i]
        for j in range(len(gaps)):
            gaps[j] = gaps[j] if gaps[j] > 1e3 * _NEGLIGIBLE_GAP else 0.0
            correlations[j] = 1 - gaps[j]


@compiled
def turn_sign(correlation: Array, gap: Array) -> None:
    """The arrays are flat."""
    for j in range(len(gap)):
        correlation[j] = _arcsine(correlation[j], gap[j]) / (math.pi / 2)
        gap[j] = min(2 * _angle(gap[j]), 1.0)


@compiled
def erf_moments(
    correlation: Array, gap: Array, left: Array, right: Array, scale: float, offset: float
) -> tuple[Array, Array]:
    """scale·arcsin(ρtt′) + offset, and its slope in ρ. The sides hold t and 1 − t."""
    moment, slope = np.empty_like(gap), np.empty_like(gap)
    for batch in range(gap.shape[0]):
        t2, rest2 = right[batch, 0], right[batch, 1]
        for i in range(gap.shape[1]):
            t, rest = left[batch, 0, i], left[batch, 1, i]
            rho, g = correlation[batch, i], gap[batch, i]
            moments, slopes = moment[batch, i], slope[batch, i]
            for j in range(len(g)):
                both = t * t2[j]
                below_one = g[j] * both + rest + t * rest2[j]
                moments[j] = scale * _arcsine(rho[j] * both, below_one) + offset
                slopes[j] = scale * both / math.sqrt(below_one * (2 - below_one))
    return moment, slope


@compiled
def gelu_moments(correlation: Array, gap: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """The moment and its slope in ρ. The sides hold t = √(q / (1 + q)), 1 − t and √(q / 2π)."""
    moment, slope = np.empty_like(gap), np.empty_like(gap)
    for batch in range(gap.shape[0]):
        t2, rest2, size2 = right[batch, 0], right[batch, 1], right[batch, 2]
        for i in range(gap.shape[1]):
            t, rest, size = left[batch, 0, i], left[batch, 1, i], left[batch, 2, i]
            u = rest * (1 + t)
            rho, g = correlation[batch, i], gap[batch, i]
            moments, slopes = moment[batch, i], slope[batch, i]
            for j in range(len(g)):
                both, u2 = t * t2[j], rest2[j] * (1 + t2[j])
                x, below_one = rho[j] * both, g[j] * both + rest + t * rest2[j]
                cosine_squared = below_one * (2 - below_one)
                secant = 1 / math.sqrt(cosine_squared)
                angle = math.pi / 2 + _arcsine(x, below_one)
                shared = (u * secant) * (u2 * secant)
                curved = both * cosine_squared * secant * (1 + rho[j] ** 2 * shared)
                moments[j] = size * size2[j] * (rho[j] * angle + curved)
                slopes[j] = size * size2[j] * (angle + x * secant * (u + u2 + shared))
    return moment, slope
