"""Finds repeated inputs, so that each is computed once and its copies agree exactly."""

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array


def distinct_inputs(x: Array) -> tuple[Array, NDArray[np.intp]]:
    """The distinct inputs in order of first appearance, and `copies` with distinct[copies] = x."""
    seen: dict[bytes, int] = {}
    # Adding 0 turns -0.0 into 0.0.
    copies = np.array([seen.setdefault((row + 0.0).tobytes(), len(seen)) for row in x], np.intp)
    if len(seen) == len(x):
        return x, copies
    return x[np.unique(copies, return_index=True)[1]], copies
