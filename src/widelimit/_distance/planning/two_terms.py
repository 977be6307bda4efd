"""The widths that some measurements allow, if the distance may dip or level off.

The difference from the limit is taken as a sum of two vectors, each a power of the width, and the
distance as its length. They cancel in part if they point apart, which makes a dip, and a power of 0
makes a floor. Every such curve counts, unless the measurements plainly prefer another.
"""

import itertools
import math

import numpy as np
from scipy import linalg

from widelimit._networks.layers import MAX_WIDTH
from widelimit._support.checks import Array
from widelimit._support.estimate import Estimate

_RATES = 2, 1, 0.5, 0  # Each term falls as one of these powers of the width.
_NO_FLOOR = 1e-6  # What the other rates leave at the greatest width is less.
# Of the angle between the two vectors. They lie closest where the vectors are nearly opposed.
_COSINES = -np.cos(math.pi * np.linspace(0, 1, 24) ** 2)
_BALANCES = np.geomspace(3e-3, 3e2, 200)  # The ratio of their lengths at the widest measurement.
_LEAST_MARGIN = 0.04  # Of a squared distance. Two terms on this grid are no more exact.
# The widths at which the curves are read: closely where networks are built, and then by doublings.
_WIDTHS = np.unique([*np.geomspace(1, 1e5, 300).round(), *np.geomspace(1e5, MAX_WIDTH, 34)])


def allowed_widths(
    measured: dict[int, Estimate], most_floor: float, tolerance: float
) -> tuple[int, int | None]:
    """The ends that a range must reach, to hold the last crossing of every curve that fits.

    Further terms matter in narrow networks, so the narrowest are left out until some curve fits.
    """
    widths = sorted(width for width, each in measured.items() if 0 < each.upper < math.inf)
    for first, start in enumerate(widths[:-1]):
        squares = _fitting_squares({width: measured[width] for width in widths[first:]}, most_floor)
        if not squares.size:
            continue
        fails = (squares > tolerance**2) & ((start if first else 1) <= _WIDTHS)
        # For each curve, the first place in `_WIDTHS` from which on it passes.
        at_least, at_most = (fails * np.arange(1, len(_WIDTHS) + 1, dtype=np.int16)).max(axis=2)
        low, high = at_least.min(), at_most.max()
        least = int(_WIDTHS[low - 1]) + 1 if low else start if first else 1
        return least, math.ceil(_WIDTHS[high]) if high < len(_WIDTHS) else None
    return MAX_WIDTH, None  # One measurement could lie in a dip.


def _fitting_squares(measured: dict[int, Estimate], most_floor: float) -> Array:
    """Each squared curve that fits, at its least and its greatest scale: (2, curves, `_WIDTHS`).

    This is a profile likelihood. The misfit is a sum of squares in units of each measurement's
    margin, so a curve is within the same confidence if its misfit exceeds the least by at most 1.
    """
    balance, cosine = (each.ravel() for each in np.meshgrid(_BALANCES, _COSINES))
    one_pair = np.column_stack([np.ones_like(balance), 2 * balance * cosine, balance**2])
    pairs = list(itertools.combinations(_RATES, 2))
    weights = linalg.block_diag(*[one_pair] * len(pairs))
    powers = np.ravel([[2 * fast, fast + slow, 2 * slow] for fast, slow in pairs])[:, None]
    values, lower, upper = np.square([each[:3] for each in measured.values()]).T
    margins = np.max([upper - values, values - lower, _LEAST_MARGIN * values], axis=0)

    shapes = weights @ (max(measured) / np.array(list(measured))) ** powers / margins
    precisions = np.square(shapes).sum(axis=1)
    scales = shapes @ (values / margins) / precisions
    misfits = np.square(scales[:, None] * shapes - values / margins).sum(axis=1)
    floors = scales * (weights @ (max(measured) / MAX_WIDTH) ** powers[:, 0])
    misfits[floors > max(most_floor, _NO_FLOOR) ** 2] = np.finfo(float).max
    fits = (misfits <= misfits.min() + 1) & (misfits.min() <= 1)
    reach = np.sqrt((misfits.min() + 1 - misfits[fits]) / precisions[fits])
    ends = np.array([scales[fits] - reach, scales[fits] + reach])
    return ends[..., None] * (weights[fits] @ (max(measured) / _WIDTHS) ** powers)
