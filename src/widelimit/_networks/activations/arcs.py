"""Compiled loops for the dual activations that need an inverse sine or cosine.

With θ = arccos(1 − gap), ReLU's dual is max(ρ, 0) plus an excess (sin θ − θ cos θ) / π (Cho and
Saul, 2009). The tables are Chebyshev fits good to rounding, constant term first, printed by
scripts/fit_arcs.py. Polynomials vectorise: ReLU's dual is 7 times as fast as with the C library's
`asin`, and 4 times as fast as with NumPy's `arccos` (benchmarks/own_numerics.py).
"""

import math

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.compiled import borrowed, compiled, inlined

# fmt: off
# (sin θ − θ cos θ) / (π gap^1.5), for gap in [0, 1]
_EXCESS = (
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
# The same two for gap in [0, _SMALL_GAP], where a deep network's gaps lie
_SMALL_GAP = 0.35
_SMALL_GAP_EXCESS = (
    0.30010543871903533, 0.015005271935972125, 0.002411561559222571, 0.0005582319123248714,
    0.00015541554353012494, 4.84317140072813e-05, 1.618901451080259e-05, 6.106601056816917e-06,
    1.389637630670791e-06, 1.6997718966418948e-06,
)
_SMALL_GAP_ANGLE = (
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

# Loops take these as an argument. Inside a long function the compiler loads a constant
# anew for every use, which makes a polynomial a third slower.
RELU_TABLES = _EXCESS, _ANGLE

# Smaller gaps change no digit of an angle, and their powers would be slow subnormal numbers.
_NEGLIGIBLE_GAP = 1e-70


@inlined
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Horner's rule on the even and the odd powers separately, which halves its latency."""
    square = x * x
    even, odd = coefficients[-2], coefficients[-1]
    for power in range(len(coefficients) - 4, -1, -2):
        even = even * square + coefficients[power]
        odd = odd * square + coefficients[power + 1]
    return even + x * odd


@inlined
def _relu_excess(gap: float) -> float:
    """ReLU's dual, less max(ρ, 0)."""
    return gap * math.sqrt(gap) * _polynomial(_EXCESS, gap)


@inlined
def _angle(gap: float) -> float:
    """θ / π."""
    return math.sqrt(gap) * _polynomial(_ANGLE, gap)


@inlined
def small_arcsine(x: float) -> float:
    """For |x| ≤ ½."""
    return x * _polynomial(_ARCSINE, x * x)


@inlined
def arcsine_series(x: float, gap: float) -> float:
    return _polynomial(_ARCSINE, min(x * x, gap / 2))


@inlined
def arcsine(x: float, gap: float, series: float) -> float:
    """arcsin(x), given gap = 1 − |x|. Beyond ½ it is π/2 − 2 arcsin √(gap/2).

    An earlier loop takes the `arcsine_series`, since one loop for both would wait for it.
    """
    large = np.copysign(math.pi / 2 - math.sqrt(2 * gap) * series, x)
    return x * series if x * x <= gap / 2 else large


@inlined
def arcsines(x: Array, gap: Array, out: Array) -> None:
    for j in range(len(x)):
        out[j] = arcsine_series(x[j], gap[j])
    for j in range(len(x)):
        out[j] = arcsine(x[j], gap[j], out[j])


@compiled
def map_homogeneous(correlation: Array, gap: Array, tangent: Array, linear_share: float) -> None:
    """In place, on flat arrays: ρ ← linear_share·ρ + (1 − linear_share)·ReLU's dual."""
    relu_share = 1 - linear_share
    for j in range(len(tangent)):  # One loop for both kernels takes each root once.
        rho, g = correlation[j], gap[j]
        angle = relu_share * _angle(g)
        correlation[j], gap[j] = _mapped_homogeneous(rho, g, linear_share)
        tangent[j] *= 1 - angle if rho >= 0 else linear_share + angle
    for j in range(0 if len(tangent) else len(gap)):
        correlation[j], gap[j] = _mapped_homogeneous(correlation[j], gap[j], linear_share)


@inlined
def _mapped_homogeneous(rho: float, g: float, linear_share: float) -> tuple[float, float]:
    excess = (1 - linear_share) * _relu_excess(g)
    below_one = g - excess if rho >= 0 else (1 + linear_share) - linear_share * g - excess
    above_minus_one = 1.0 if rho >= 0 else (1 - linear_share) + linear_share * g + excess
    return (rho if rho >= 0 else linear_share * rho) + excess, min(below_one, above_minus_one)


@inlined
def _cubic(table: tuple, first: int, x: float) -> float:
    return ((table[first + 3] * x + table[first + 2]) * x + table[first + 1]) * x + table[first]


@inlined
def scaled_excess(gap: float, scale: float, table: tuple) -> float:
    """ReLU's excess over its gap, times `scale`. In a busy loop, four short chains beat two."""
    root, square = scale * math.sqrt(gap), gap * gap
    total = _cubic(table, len(table) - 4, gap)
    for first in range(len(table) - 8, -1, -4):
        total = total * (square * square) + _cubic(table, first, gap)
    return root * total


@inlined
def finish_homogeneous(
    scales: Array, tangents: Array, rhos: Array, linear_share: float, rounding: float, angles: tuple
) -> None:
    """Multiplies a row of `scales` by the dual, and one of `tangents` by its slope.

    Gaps are found by subtraction, and are 0 within `rounding`.
    """
    for j in range(len(tangents)):  # Covariances need no digits of a small excess, so θ gives it.
        gap = 1 - abs(rhos[j]) if 1 - abs(rhos[j]) > rounding else 0.0
        root = (1 - linear_share) * math.sqrt(gap)
        angle, sine = root * _polynomial(angles, gap), root * math.sqrt(2 - gap)
        slope = linear_share + angle if np.signbit(rhos[j]) else 1 - angle
        scales[j] *= sine * (1 / math.pi) + slope * np.copysign(1 - gap, rhos[j])
        tangents[j] *= slope


def chain_tables(relu_share: float) -> tuple:
    """The tables for `map_relu_chain`: as functions of twice the gap, and times `relu_share`."""
    return tuple(
        tuple(relu_share * each / 2 ** (power + 0.5) for power, each in enumerate(table))
        for table in (*RELU_TABLES, _SMALL_GAP_EXCESS, _SMALL_GAP_ANGLE)
    )


@inlined
def _map_row(squares: Array, tangents: Array, shares: tuple, excess: tuple, angle: tuple) -> None:
    """One row through an affine layer, ρ ← aa′ρ + bb′ with a² + b² = 1, then the activation.

    The row holds squared distances between unit vectors, 2 (1 − ρ). Gaps would take more products.
    """
    a, b, a2, b2 = shares
    for j in range(len(tangents)):
        d = a * a2[j] * squares[j] + ((a - a2[j]) ** 2 + ((b - b2[j]) ** 2 + _NEGLIGIBLE_GAP))
        root = math.sqrt(d)
        tangents[j] = (a * a2[j] * tangents[j] + (1 - d / 2)) * (1 - root * _polynomial(angle, d))
        squares[j] = d - d * root * _polynomial(excess, d)
    if len(tangents):  # That loop has mapped the distances too.
        return
    for j in range(len(squares)):
        d = a * a2[j] * squares[j] + ((a - a2[j]) ** 2 + ((b - b2[j]) ** 2 + _NEGLIGIBLE_GAP))
        squares[j] = d - d * math.sqrt(d) * _polynomial(excess, d)


@inlined
def _farthest(shares: Array, shares2: Array) -> float:
    """The largest difference between the two. An array's `max` and `min` take long to compile."""
    low, high, farthest = 1.0, 0.0, 0.0
    for share in shares:
        low, high = min(low, share), max(high, share)
    for share in shares2:
        farthest = max(farthest, max(high - share, share - low))
    return farthest


@compiled
def map_relu_chain(
    tile: tuple[Array, Array, Array], left: Array, right: Array, upper_only: bool, tables: tuple
) -> None:
    """Many (affine layer, homogeneous activation) pairs, with each row held in cache.

    `tile` is (correlation, gap, tangent). Correlations must be non-negative, so that the gap alone
    describes them. `left` and `right` are (layers, 2, points): a and b, the roots of the weights'
    and the bias's shares of each variance. `tables` is `chain_tables(1 − linear_share)`.
    """
    (correlation, gap, tangent), left, right = borrowed((tile, left, right))
    # Each step rises with the distance, so one ceiling on all shows where short tables serve.
    small, ceiling = np.empty(len(left), np.bool_), 2.0
    for layer in range(len(left)):
        for share in range(2):
            ceiling += _farthest(left[layer, share], right[layer, share]) ** 2
        ceiling = min(ceiling, 2.0)
        small[layer] = ceiling <= 2 * _SMALL_GAP
        ceiling -= ceiling * math.sqrt(ceiling) * _polynomial(tables[0], ceiling)
    for i in range(gap.shape[1]):
        start = i - i % 16 if upper_only else 0  # Rounded down, to fill whole vector registers.
        row, correlations = gap[0, i, start:], correlation[0, i, start:]
        tangents = tangent[0, i, start:] if len(tangent) else row[:0]
        for j in range(len(row)):
            row[j] *= 2
        for layer in range(len(left)):
            own = left[layer, 0, i], left[layer, 1, i]
            shares = (*own, right[layer, 0, start:], right[layer, 1, start:])
            if small[layer]:
                _map_row(row, tangents, shares, tables[2], tables[3])
            else:
                _map_row(row, tangents, shares, tables[0], tables[1])
        for j in range(len(row)):
            row[j] = row[j] / 2 if row[j] > 1e3 * _NEGLIGIBLE_GAP else 0.0
            correlations[j] = 1 - row[j]


@compiled
def map_sign(correlation: Array, gap: Array) -> None:
    """In place, on flat arrays: ρ ← (2/π) arcsin ρ (Cho and Saul, 2009)."""
    angles = np.empty_like(gap)
    arcsines(correlation, gap, angles)
    for j in range(len(gap)):
        correlation[j] = angles[j] / (math.pi / 2)
        gap[j] = min(2 * _angle(gap[j]), 1.0)
