"""Tells a column that is constant up to rounding from one that varies."""

import numpy as np

from widelimit._support.checks import Array, Flags

_LEAST_ROUNDINGS = 16


def is_constant(values: Array) -> Flags:
    """For each column of `values`, whether it varies by no more than rounding explains.

    A value that was computed from n others, such as the step of a grid, carries up to n roundings.
    Whole numbers up to 2^53 carry none, so any difference between them is real.
    """
    peak = np.abs(values).max(axis=0)
    spread = (values / np.where(peak > 0, peak, 1) - np.sign(values[0])).std(axis=0)
    exact = (values % 1 == 0).all(axis=0) & (peak <= 2**53)
    rounding = max(len(values), _LEAST_ROUNDINGS) * np.finfo(float).eps
    return np.where(exact, (values == values[0]).all(axis=0), spread <= rounding)
