"""Prints the polynomial tables of src/widelimit/_networks/activations/arcs.py.

    python scripts/fit_arcs.py

Each table interpolates its function at Chebyshev points of [0, end], in 50-digit arithmetic. Its
length is even, because `arcs._polynomial` takes the coefficients in pairs.
"""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

import mpmath

DIGITS = 50
SMALL_GAP = 0.35


def relu_excess(gap):
    theta = mpmath.acos(1 - gap)
    return (mpmath.sin(theta) - theta * (1 - gap)) / (mpmath.pi * gap**1.5)


def angle(gap):
    return mpmath.acos(1 - gap) / (mpmath.pi * mpmath.sqrt(gap))


def arcsine(square):
    return mpmath.asin(mpmath.sqrt(square)) / mpmath.sqrt(square)


class Fit(NamedTuple):
    function: Callable
    end: float
    length: int

    def coefficients(self):
        """Constant term first."""
        with mpmath.workdps(DIGITS):
            highest_first = mpmath.chebyfit(self.function, [0, self.end], self.length)
        return tuple(float(each) for each in reversed(highest_first))


FITS = {
    "_EXCESS": Fit(relu_excess, 1, 16),
    "_ANGLE": Fit(angle, 1, 20),
    "_SMALL_GAP_EXCESS": Fit(relu_excess, SMALL_GAP, 10),
    "_SMALL_GAP_ANGLE": Fit(angle, SMALL_GAP, 12),
    "_ARCSINE": Fit(arcsine, 0.25, 14),
}

if __name__ == "__main__":
    for name, fit in FITS.items():
        numbers = " ".join(f"{each!r}," for each in fit.coefficients())
        print(f"{name} = (", textwrap.indent(textwrap.fill(numbers, 96), "    "), ")", sep="\n")
