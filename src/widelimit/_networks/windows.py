"""Which positions a sliding window reads."""

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.layers import AvgPool, Conv

PADDED = -1


def window_taps(layer: Conv | AvgPool, axis: int, length: int) -> NDArray[np.intp]:
    """Positions read along `axis` (0 for rows), as (outputs, window size); `PADDED` is a zero."""
    size, stride = layer.size[axis], layer.stride[axis]
    if layer.padding not in ("same", "circular"):
        before = 0 if isinstance(layer.padding, str) else layer.padding[axis]
        outputs = (length + 2 * before - size) // stride + 1
    else:
        outputs = -(-length // stride)
        before = max((outputs - 1) * stride + size - length, 0) // 2
    taps = np.arange(outputs)[:, None] * stride + np.arange(size) - before
    if layer.padding == "circular":
        return taps % length
    return np.where((taps >= 0) & (taps < length), taps, PADDED)
