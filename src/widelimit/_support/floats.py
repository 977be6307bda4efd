"""Arithmetic at the edges of float64: empty denominators, rounding, and the ends of its range."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array, Flags
from widelimit._support.errors import FloatRangeError
from widelimit._support.phrases import option

_LEAST_ROUNDINGS = 16  # Any arithmetic can leave a spread of so many.
_MOST_ROUNDED_VALUES = 64  # More different values than this are not rounding.
SHORT_SUM = 32  # Terms.


def ratio(top: Any, bottom: NDArray[Any], empty: float = 0.0) -> NDArray[Any]:
    """top / bottom where bottom is positive, and `empty` elsewhere."""
    positive = np.greater(bottom, 0)
    if positive.all():
        return np.asarray(top / bottom)
    return np.where(positive, top / np.where(positive, bottom, 1), empty)


def is_constant(values: Array) -> Flags:
    """For each column of `values`, whether it varies by no more than rounding explains.

    A value that was computed from n others, such as the step of a grid, carries up to n roundings.
    Those are few multiples of the larger numbers' spacing, so many different values are a signal.
    Whole numbers up to 2^53 carry none, so any difference between them is real.
    """
    columns = values.reshape(len(values), -1)
    peak = np.abs(columns).max(axis=0)
    spread = (columns / np.where(peak > 0, peak, 1) - np.sign(columns[0])).std(axis=0)
    roundings = spread / np.finfo(float).eps
    constant = roundings <= _LEAST_ROUNDINGS
    for index in np.flatnonzero(~constant & (roundings <= len(values))):
        constant[index] = len(np.unique(columns[:, index])) <= _MOST_ROUNDED_VALUES
    exact = (columns % 1 == 0).all(axis=0) & (peak <= 2**53)
    return np.where(exact, (columns == columns[0]).all(axis=0), constant).reshape(values.shape[1:])


def check_deviation(deviation: float, limit: float, layer: int) -> None:
    """Raise unless 1/`limit` < `deviation` < `limit`."""
    if not 1 / limit < deviation < limit:
        raise FloatRangeError(
            f"The variance {'vanishes' if deviation < 1 else 'overflows'} at layer {layer}: it "
            f"leaves the range of float64. Rescale x, or bring {option('weight_variance')} "
            "closer to critical_weight_variance."
        )


def drift(terms: Any) -> Any:
    """How many times a short sum's rounding a running total may reach. Equal terms round alike."""
    return (terms / SHORT_SUM).clip(1)
