"""Tells a column that is constant up to rounding from one that varies."""

import numpy as np

from widelimit._support.checks import Array, Flags

_LEAST_ROUNDINGS = 16
_MOST_ROUNDED_VALUES = 64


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
