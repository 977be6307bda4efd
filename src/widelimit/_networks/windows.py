"""Which positions a sliding window reads."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.operation import Operation, Shape
from widelimit._support import checks
from widelimit._support.arrays import Tensor, namespace
from widelimit._support.errors import InputError
from widelimit._support.phrases import counted

PADDED = -1
_PADDINGS = ("same", "valid", "circular")
_LARGEST = 4096

Sizes: TypeAlias = int | tuple[int, ...]
Padding: TypeAlias = str | tuple[int, ...]
# Along one axis, as (outputs, window size): the positions that are read, or `PADDED` for a zero.
Taps: TypeAlias = NDArray[np.intp]


class Windowed(Operation):
    """Base of the layers that slide a window over the positions."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Padding
    dilation: Sizes = 1

    def _set_window(self, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> None:
        axes = len(size) if isinstance(size, tuple | list) else 2
        if not 1 <= axes <= 3:
            raise InputError(
                f"size must be a number, or one for each of 1 to 3 axes; got {size!r}."
            )
        vars(self).update(
            size=per_axis(size, "size", axes),
            stride=per_axis(stride, "stride", axes),
            padding=checks.one_of(padding, "padding", _PADDINGS)
            if isinstance(padding, str)
            else per_axis(padding, "padding", axes, minimum=0),
        )
        if max(dilation := per_axis(dilation, "dilation", axes)) > 1:
            vars(self)["dilation"] = dilation

    def _taps(self, positions: Shape) -> tuple[Taps, ...]:
        return tuple(self._axis_taps(axis, length) for axis, length in enumerate(positions))

    def _offsets(self, axis: int) -> NDArray[np.intp]:
        return np.arange(self.size[axis]) * np.broadcast_to(self.dilation, len(self.size))[axis]

    def _axis_taps(self, axis: int, length: int) -> Taps:
        offsets, stride = self._offsets(axis), self.stride[axis]
        extent = offsets[-1] + 1
        if self.padding in ("same", "circular"):
            outputs = math.ceil(length / stride)
            before = max((outputs - 1) * stride + extent - length, 0) // 2
        else:
            before = 0 if isinstance(self.padding, str) else self.padding[axis]
            outputs = (length + 2 * before - extent) // stride + 1
        taps = np.arange(outputs)[:, None] * stride + offsets - before
        if self.padding == "circular":
            return taps % length
        return np.where((taps >= 0) & (taps < length), taps, PADDED)

    @property
    def _steps(self) -> tuple[int, ...]:
        """The window's strides over the padded input."""
        return self.stride

    def _padded(self, axis: int, values: Tensor, along: int) -> Tensor:
        """`values`, whose axis `along` holds the positions of the window's `axis`, with padding.

        The taps say what lies at each place of the padded input, so one rule serves all paddings.
        """
        xp, taps = namespace(values), self._axis_taps(axis, values.shape[along])
        places = np.arange(len(taps))[:, None] * self._steps[axis] + self._offsets(axis)
        sources = np.full(places.max() + 1, PADDED)
        sources[places] = taps
        # Runs of neighbours are sliced, since the gradient of a gather is slow.
        breaks = np.flatnonzero((np.diff(sources) != 1) | (sources[:-1] == PADDED)) + 1
        before = [slice(None)] * along
        zero = xp.zeros_like(values[*before, :1])
        runs = [
            zero if run[0] == PADDED else values[*before, run[0] : run[-1] + 1]
            for run in np.split(sources, breaks)
        ]
        return xp.concat(runs, axis=along) if len(runs) > 1 else runs[0]

    def _tap_slices(self, axis: int, padded_length: int) -> list[slice]:
        """What each tap reads of the padded input."""
        offsets = self._offsets(axis).tolist()
        span = padded_length - offsets[-1]
        return [slice(offset, offset + span, self._steps[axis]) for offset in offsets]

    def _new_positions(self, positions: Shape) -> Shape:
        require_positions(positions)
        if len(positions) != len(self.size):
            raise InputError(
                f"its window {self.size} has {counted(len(self.size), 'dimension')}, but its input "
                f"has the positions {positions}. Give size one number for each axis, as in (3,), "
                "and check that x ends in an axis of channels."
            )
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
            "it needs images or sequences, but gets vectors. Give x the shape (inputs, *positions, "
            "channels), and put this layer before Flatten or GlobalAvgPool."
        )


def per_axis(value: Any, name: str, axes: int, minimum: int = 1) -> tuple[int, ...]:
    values = value if isinstance(value, tuple | list) else (value,) * axes
    if len(values) != axes:
        raise InputError(
            f"{name} must be a number, or one for each of the window's {axes} axes; got {value!r}."
        )
    return tuple(checks.integer(each, name, minimum=minimum, maximum=_LARGEST) for each in values)
