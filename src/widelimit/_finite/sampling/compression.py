"""Shortens a factor F of shape (draws, points, terms) to a square one with the same F Fᵀ.

A Gaussian matrix applied to F depends on it only through F Fᵀ, so the law of what follows is
kept. Forming F Fᵀ would lose half the digits of nearly parallel rows, and a Cholesky factor of it
would need jitter, which gives dead networks a non-zero output. Orthogonalising does neither.
"""

import math

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.compiled import compiled
from widelimit._support.interrupts import interruptibly

_FEW_POINTS = 64


def compress(factor: Array) -> Array:
    """At most as many terms as points. `factor` is overwritten."""
    draws, points, terms = factor.shape
    if terms <= points:
        return factor
    if points > _FEW_POINTS:
        is_long = factor.size * points > 1e9
        return interruptibly(_householder, factor) if is_long else _householder(factor)
    triangles = np.zeros((draws, points, points))
    _gram_schmidt(np.ascontiguousarray(factor), triangles)
    return triangles


def _householder(factor: Array) -> Array:
    return np.ascontiguousarray(np.swapaxes(np.linalg.qr(factor.mT, mode="r"), 1, 2))


@compiled
def _gram_schmidt(factors: Array, triangles: Array) -> None:
    """Modified Gram–Schmidt, whose triangle is as accurate as Householder's (Björck, 1967).

    NumPy's batched QR takes twice as long up to 6 points and 1.3 times at 32, and draws level
    near `_FEW_POINTS` (benchmarks/own_numerics.py).
    """
    for draw in range(len(factors)):
        rows = factors[draw]
        for point in range(len(rows)):
            unit = rows[point]
            triangles[draw, point, point] = _normalise(unit)
            for later in range(point + 1, len(rows)):
                row = rows[later]
                overlap = np.dot(unit, row)
                triangles[draw, later, point] = overlap
                for term in range(len(row)):
                    row[term] -= overlap * unit[term]


@compiled
def _normalise(row: Array) -> float:
    """Scale `row` to length 1, unless it is 0, and return its former length."""
    peak = 1.0
    square = np.dot(row, row)
    if square < 1e-280 or square > 1e280:  # It may have under- or overflowed.
        peak = 0.0
        for term in range(len(row)):
            peak = max(peak, abs(row[term]))
        if peak == 0:
            return 0.0
        for term in range(len(row)):
            row[term] /= peak
        square = np.dot(row, row)
    inverse = 1 / math.sqrt(square)
    for term in range(len(row)):
        row[term] *= inverse
    return peak * math.sqrt(square)
