"""Which positions a sliding window reads."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.operation import Operation, Shape
from widelimit._support import checks
from widelimit._support.errors import InputError

PADDED = -1
_PADDINGS = ("same", "valid", "circular")

Padding: TypeAlias = str | tuple[int, int]
# Along one axis, as (outputs, window size): the positions that are read, or `PADDED` for a zero.
Taps: TypeAlias = NDArray[np.intp]


class Windowed(Operation):
    """Base of the layers that slide a window over the positions."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: Padding

    def _set_window(self, size: Any, stride: Any, padding: Any) -> None:
        vars(self).update(
            size=_pair(size, "size"),
            stride=_pair(stride, "stride"),
            padding=checks.one_of(padding, "padding", _PADDINGS)
            if isinstance(padding, str)
            else _pair(padding, "padding", minimum=0),
        )

    def _taps(self, positions: Shape) -> tuple[Taps, ...]:
        return tuple(self._axis_taps(axis, length) for axis, length in enumerate(positions))

    def _axis_taps(self, axis: int, length: int) -> Taps:
        size, stride = self.size[axis], self.stride[axis]
        if self.padding in ("same", "circular"):
            outputs = math.ceil(length / stride)
            before = max((outputs - 1) * stride + size - length, 0) // 2
        else:
            before = 0 if isinstance(self.padding, str) else self.padding[axis]
            outputs = (length + 2 * before - size) // stride + 1
        taps = np.arange(outputs)[:, None] * stride + np.arange(size) - before
        if self.padding == "circular":
            return taps % length
        return np.where((taps >= 0) & (taps < length), taps, PADDED)

    def _new_positions(self, positions: Shape) -> Shape:
        require_positions(positions)
        new = tuple(map(len, self._taps(positions)))
        if 0 in new:
            raise InputError(
                f"its window {self.size} is larger than its input {positions}. Use a smaller size "
                'or padding="same", and check that channels come last in x.'
            )
        return new


def require_positions(positions: Shape) -> None:
    if not positions:
        raise InputError(
            "it needs images, but gets vectors. Give x the shape (inputs, rows, columns, "
            "channels), and put this layer before Flatten or GlobalAvgPool."
        )


def _pair(value: Any, name: str, minimum: int = 1) -> tuple[int, int]:
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise InputError(f"{name} must be a number or (rows, columns); got {value!r}.")
    rows, columns = (checks.integer(each, name, minimum=minimum, maximum=4096) for each in pair)
    return rows, columns
