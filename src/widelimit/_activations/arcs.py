"""Compiled loops for the moments that need an inverse sine or cosine.

The C library's `acos` keeps a loop scalar. These polynomials vectorise, and are Chebyshev fits
good to a unit of rounding. Coefficients run from the constant term up. θ is arccos(1 − gap).
"""

import math

import numpy as np

from widelimit._support.checks import Array, Flags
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
def _arcsines(x: Array, gap: Array, out: Array) -> None:
    """arcsin(x), given gap = 1 − |x|; relatively accurate near 0. `out` is neither of them."""
    for j in range(len(x)):
        out[j] = _polynomial(_ARCSINE, min(x[j] * x[j], gap[j] / 2))
    for j in range(len(x)):
        large = np.copysign(math.pi / 2 - math.sqrt(2 * gap[j]) * out[j], x[j])
        out[j] = x[j] * out[j] if x[j] * x[j] <= gap[j] / 2 else large


@compiled
def turn_homogeneous(correlation: Array, gap: Array, tangent: Array, linear_share: float) -> None:
    """Slopes a and b, with linear_share = 2ab / (a² + b²). The arrays are flat."""
    bend = 1 - linear_share
    for j in range(len(tangent)):
        turned = bend * _angle(gap[j])
        tangent[j] *= 1 - turned if correlation[j] >= 0 else linear_share + turned
    for j in range(len(gap)):
        rho, g = correlation[j], gap[j]
        lift = bend * _lift(g)
        below_one = g - lift if rho >= 0 else (1 + linear_share) - linear_share * g - lift
        above_minus_one = 1.0 if rho >= 0 else bend + linear_share * g + lift
        correlation[j] = (rho if rho >= 0 else linear_share * rho) + lift
        gap[j] = min(below_one, above_minus_one)


@inlined
def _rectify_row(
    gaps: Array,
    tangents: Array,
    shares: tuple[float, float, Array, Array],
    bend: float,
    lift: tuple[float, ...],
    angle: tuple[float, ...],
) -> None:
    kept, added, kept2, added2 = shares
    for j in range(len(tangents)):
        shift = (kept - kept2[j]) ** 2 + (added - added2[j]) ** 2
        g = kept * kept2[j] * gaps[j] + (0.5 * shift + _NEGLIGIBLE_GAP)
        root = bend * math.sqrt(g)
        tangents[j] = (kept * kept2[j] * tangents[j] + (1 - g)) * (1 - root * _polynomial(angle, g))
        gaps[j] = g - g * root * _polynomial(lift, g)
    if len(tangents):
        return
    for j in range(len(gaps)):
        shift = (kept - kept2[j]) ** 2 + (added - added2[j]) ** 2
        gaps[j] = kept * kept2[j] * gaps[j] + (0.5 * shift + _NEGLIGIBLE_GAP)
    for j in range(len(gaps)):
        gaps[j] -= gaps[j] * (bend * math.sqrt(gaps[j])) * _polynomial(lift, gaps[j])


@compiled
def map_relu_chain(
    tile: tuple[Array, Array, Array], left: Array, right: Array, bends: Array, upper_only: bool
) -> None:
    """Many (affine layer, homogeneous activation) pairs, with each row held in cache.

    `tile` is (correlation, gap, tangent). Correlations must be non-negative, so that the gap alone
    describes them. `left` and `right` are (layers, 2, points): the roots of the weights' and the
    bias's shares of each variance.
    """
    correlation, gap, tangent = tile
    narrow, ceiling = np.empty(len(bends), np.bool_), 1.0  # Every step is monotone in the gap.
    for layer in range(len(bends)):
        for share in range(2):
            own, other = left[layer, share], right[layer, share]
            ceiling += 0.5 * max(own.max() - other.min(), other.max() - own.min()) ** 2
        ceiling = min(ceiling, 1.0)
        narrow[layer] = ceiling <= _NARROW
        ceiling -= bends[layer] * _lift(ceiling)
    for i in range(gap.shape[1]):
        start = i - i % 16 if upper_only else 0
        gaps = gap[0, i, start:]
        tangents = tangent[0, i, start:] if len(tangent) else gaps[:0]
        for layer in range(len(bends)):
            own = left[layer, 0, i], left[layer, 1, i]
            shares = (*own, right[layer, 0, start:], right[layer, 1, start:])
            if narrow[layer]:
                _rectify_row(gaps, tangents, shares, bends[layer], _NARROW_LIFT, _NARROW_ANGLE)
            else:
                _rectify_row(gaps, tangents, shares, bends[layer], _LIFT, _ANGLE)
        correlations = correlation[0, i, start:]
        for j in range(len(gaps)):
            gaps[j] = gaps[j] if gaps[j] > 1e3 * _NEGLIGIBLE_GAP else 0.0
            correlations[j] = 1 - gaps[j]


@compiled
def turn_sign(correlation: Array, gap: Array) -> None:
    """The arrays are flat."""
    angles = np.empty_like(gap)
    _arcsines(correlation, gap, angles)
    for j in range(len(gap)):
        correlation[j] = angles[j] / (math.pi / 2)
        gap[j] = min(2 * _angle(gap[j]), 1.0)


@compiled
def _saturation(deviation: Array) -> tuple[Array, Array]:
    """t = d / √(1 + d²), and 1 − t without cancellation."""
    t, rest = np.empty(len(deviation)), np.empty(len(deviation))
    for j in range(len(deviation)):
        inverse = 1 / math.hypot(1.0, deviation[j])
        t[j] = deviation[j] * inverse
        rest[j] = inverse * inverse / (1 + t[j])
    return t, rest


@inlined
def _contract(
    rho: Array,
    gap: Array,
    t: float,
    rest: float,
    t2: Array,
    rest2: Array,
    x: Array,
    below_one: Array,
) -> None:
    """x = ρtt′, and 1 − |x| without cancellation."""
    for j in range(len(gap)):
        x[j] = rho[j] * t * t2[j]
        below_one[j] = gap[j] * t * t2[j] + rest + t * rest2[j]


@compiled
def erf_moments(
    correlation: Array,
    gap: Array,
    left: Array,
    right: Array,
    sloped: Flags,
    scale: float,
    offset: float,
) -> tuple[Array, Array]:
    """scale·arcsin(ρtt′) + offset, and its slope in ρ for the `sloped` rows."""
    moment, slope = np.empty_like(gap), np.empty_like(gap)
    x, below_one = np.empty(gap.shape[2]), np.empty(gap.shape[2])
    for batch in range(gap.shape[0]):
        (ts, rests), (t2, rest2) = _saturation(left[batch]), _saturation(right[batch])
        for i in range(gap.shape[1]):
            t, rest, rho, g = ts[i], rests[i], correlation[batch, i], gap[batch, i]
            moments, slopes = moment[batch, i], slope[batch, i]
            _contract(rho, g, t, rest, t2, rest2, x, below_one)
            _arcsines(x, below_one, moments)
            for j in range(len(g)):
                moments[j] = scale * moments[j] + offset
            for j in range(len(g) if sloped[batch, i] else 0):
                slopes[j] = scale * t * t2[j] / math.sqrt(below_one[j] * (2 - below_one[j]))
    return moment, slope


@compiled
def gelu_moments(
    correlation: Array, gap: Array, left: Array, right: Array, sloped: Flags
) -> tuple[Array, Array]:
    """The moment, and its slope in ρ for the `sloped` rows. u is 1 / (1 + d²)."""
    moment, slope = np.empty_like(gap), np.empty_like(gap)
    x, below_one = np.empty(gap.shape[2]), np.empty(gap.shape[2])
    angles = np.empty(gap.shape[2])
    for batch in range(gap.shape[0]):
        (ts, rests), (t2, rest2) = _saturation(left[batch]), _saturation(right[batch])
        size2, u2 = right[batch], np.empty(len(t2))
        for j in range(len(t2)):
            u2[j] = rest2[j] * (1 + t2[j])
        for i in range(gap.shape[1]):
            t, rest, rho, g = ts[i], rests[i], correlation[batch, i], gap[batch, i]
            size, u = left[batch, i] / (2 * math.pi), rest * (1 + t)
            moments, slopes = moment[batch, i], slope[batch, i]
            _contract(rho, g, t, rest, t2, rest2, x, below_one)
            _arcsines(x, below_one, angles)
            for j in range(len(g)):
                square = below_one[j] * (2 - below_one[j])
                curved = t * t2[j] * (square + rho[j] ** 2 * u * u2[j]) / math.sqrt(square)
                moments[j] = size * size2[j] * (rho[j] * (math.pi / 2 + angles[j]) + curved)
            for j in range(len(g) if sloped[batch, i] else 0):
                secant = 1 / math.sqrt(below_one[j] * (2 - below_one[j]))
                bent = x[j] * secant * (u + u2[j] + (u * secant) * (u2[j] * secant))
                slopes[j] = size * size2[j] * (math.pi / 2 + angles[j] + bent)
    return moment, slope
