"""Compiled loops for Mehler's series, E f(u) f(v) = Σ aₘ bₘ ρᵐ (Daniely et al., 2016).

aₘ and bₘ are f's coefficients in the orthonormal Hermite polynomials hₘ, at each point's variance.
"""

import math

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, compiled_sums

_LOG_ROUNDING = math.log(1e-17)
_NEAR = 1e-4  # Gaps below this are summed without cancellation.


@compiled_sums
def hermite_coefficients(z: Array, weighted: Array, starts: NDArray[np.intp], terms: int) -> Array:
    """Σ weighted·hₘ(z) over each variable's nodes, as (variables, terms)."""
    coefficients, roots = np.empty((len(starts) - 1, terms + 3)), np.empty((2, terms + 3))
    for m in range(terms + 3):
        roots[0, m], roots[1, m] = 1 / math.sqrt(m + 1), math.sqrt(m / (m + 1))
    for variable in range(len(starts) - 1):
        nodes = z[starts[variable] : starts[variable + 1]]
        current = weighted[starts[variable] : starts[variable + 1]].copy()
        previous, sums = np.zeros(len(nodes)), coefficients[variable]
        for m in range(0, terms, 4):  # With one term a pass, memory would set the pace.
            up = roots[0, m], roots[0, m + 1], roots[0, m + 2], roots[0, m + 3]
            down = roots[1, m], roots[1, m + 1], roots[1, m + 2], roots[1, m + 3]
            first = second = third = fourth = 0.0
            for j in range(len(nodes)):
                h0 = current[j]
                h1 = up[0] * nodes[j] * h0 - down[0] * previous[j]
                h2 = up[1] * nodes[j] * h1 - down[1] * h0
                h3 = up[2] * nodes[j] * h2 - down[2] * h1
                previous[j], current[j] = h3, up[3] * nodes[j] * h3 - down[3] * h2
                first, second, third, fourth = first + h0, second + h1, third + h2, fourth + h3
            sums[m], sums[m + 1], sums[m + 2], sums[m + 3] = first, second, third, fourth
    return coefficients[:, :terms]


@compiled
def sum_series(correlation: Array, left: Array, right: Array) -> Array:
    """The series for each pair, from coefficients (batch, terms, points)."""
    total = np.zeros_like(correlation)
    for batch in range(correlation.shape[0]):
        for i in range(correlation.shape[1]):
            rho, sums = correlation[batch, i], total[batch, i]
            largest = 1e-300
            for j in range(len(rho)):
                largest = max(largest, abs(rho[j]))
            terms = left.shape[1]
            if terms * math.log(largest) < _LOG_ROUNDING:
                terms = min(terms, int(_LOG_ROUNDING / math.log(largest)) + 2)
            # Horner's rule, two terms a pass to halve memory traffic. Tables have an even length.
            for m in range(terms + terms % 2 - 2, -1, -2):
                even, odd = left[batch, m, i], left[batch, m + 1, i]
                even2, odd2 = right[batch, m], right[batch, m + 1]
                for j in range(len(rho)):
                    sums[j] = (sums[j] * rho[j] + odd * odd2[j]) * rho[j] + even * even2[j]
    return total


@compiled
def series_gaps(correlation: Array, gap: Array, mapped: Array, left: Array, right: Array) -> Array:
    """1 − |mapped|. Near 1 it is Σ (aₘ − bₘ)²/2 + aₘ bₘ (1 − ρᵐ), which does not cancel."""
    new_gap = np.empty_like(gap)
    for batch in range(gap.shape[0]):
        for i in range(gap.shape[1]):
            rho, g, result = correlation[batch, i], gap[batch, i], new_gap[batch, i]
            for j in range(len(g)):
                result[j] = max(1 - abs(mapped[batch, i, j]), 0.0)
                if rho[j] > 0 and mapped[batch, i, j] > 1 - _NEAR:
                    total = power_gap = 0.0  # The second is 1 − ρᵐ.
                    for m in range(left.shape[1]):
                        a, b = left[batch, m, i], right[batch, m, j]
                        total += (a - b) ** 2 / 2 + a * b * power_gap
                        power_gap = power_gap * rho[j] + g[j]
                    result[j] = abs(total)
    return new_gap
