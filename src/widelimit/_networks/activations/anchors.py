"""Gaussian integrals at one deviation, from quadrature at a slightly larger one, its anchor.

Points whose deviations agree to about 3% share an anchor, and so share the values of f. Both
conversions are identities. They are written in the shortfall ε = 1 − (deviation / anchor)².
"""

import math

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array
from widelimit._support.compiled import compiled
from widelimit._support.floats import ratio

_BITS = 6
_OFFSET = math.pi / 3  # Irrational, so that deviations just around 1 or 2 are not parted.
_ROUNDING = 1e-17


def rounded_up(deviation: Array) -> tuple[Array, NDArray[np.intp]]:
    """The distinct anchors, and each point's place among them. No point affects another's."""
    mantissa, exponent = np.frexp(deviation * _OFFSET)
    anchor = np.ldexp(np.ceil(mantissa * 2**_BITS), exponent - _BITS) / _OFFSET
    return np.unique(anchor, return_inverse=True)


def shortfall(deviation: Array, anchor: Array) -> Array:
    step = ratio(anchor - deviation, anchor)
    return step * (2 - step)


@compiled
def reweighted_means(
    z: Array, weighted: Array, starts: NDArray[np.intp], place: NDArray[np.intp], shortfalls: Array
) -> Array:
    """Sums of `weighted` (nodes, integrands) under each point's own density, over the first sum.

    The standardised nodes `z` of anchor k begin at `starts[k]`. The first integrand must be 1.
    """
    means = np.zeros((len(place), weighted.shape[1]))
    for point in range(len(place)):
        sums, rate = means[point], -0.5 * shortfalls[point] / (1 - shortfalls[point])
        for node in range(starts[place[point]], starts[place[point] + 1]):
            factor = math.exp(rate * z[node] ** 2)
            for k in range(len(sums)):
                sums[k] += factor * weighted[node, k]
        for k in range(len(sums) - 1, -1, -1):
            sums[k] /= sums[0]
    return means


def extra_terms(terms: int, largest_shortfall: float) -> int:
    """How many more Hermite coefficients an anchor needs than the `terms` of its points."""
    weight, j = (1 - largest_shortfall) ** (terms / 2), 0
    while True:
        factor = largest_shortfall / 2 * (terms + 2 * j + 2) / (j + 1)
        weight *= factor
        if factor < 1 and weight < _ROUNDING:
            return 2 * j
        j += 1


@compiled
def rescaled_coefficients(
    coefficients: Array, place: NDArray[np.intp], shortfalls: Array, terms: int
) -> Array:
    """Hermite coefficients (terms, points) from the anchors' (anchors, terms + extra).

    By the multiplication theorem, aₘ becomes (1 − ε)^(m/2) Σⱼ (−ε/2)ʲ √((m + 2j)!/m!) aₘ₊₂ⱼ / j!.
    The weights' absolute values are nearly a Poisson law in j, so rounding is not amplified.
    """
    count = coefficients.shape[1]
    found, sums, roots = np.empty((terms, len(place))), np.empty(terms), np.empty(count)
    for m in range(count):
        roots[m] = math.sqrt((m + 1) * (m + 2))
    for point in range(len(place)):
        for m in range(terms):
            sums[m] = 0.0
        for j in range((count - terms) // 2, -1, -1):
            step = -shortfalls[point] / (2 * j + 2)
            own, root = coefficients[place[point], 2 * j :], roots[2 * j :]
            for m in range(terms):
                sums[m] = own[m] + step * root[m] * sums[m]
        power, decay = 1.0, shortfalls[point] / (1 + math.sqrt(1 - shortfalls[point]))
        for m in range(terms):
            found[m, point] = power * sums[m]
            power -= decay * power
    return found
