"""The layers that combine positions without any weights."""

import dataclasses
import functools
import math

import numpy as np

from widelimit._networks.operation import Fixed, Shape, Signal, added_field
from widelimit._networks.windows import PADDED, Padding, Sizes, Windowed, require_positions
from widelimit._support.checks import Array


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class WindowPool(Fixed, Windowed):
    """Base of the layers that add up each window."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Padding

    @property
    def _mixes_positions(self) -> bool:
        return math.prod(self.size) > 1  # A window of one position only picks some.

    def _divisor(self, positions: Shape) -> float | Array:
        """What the sum is divided by: one number, or one for each output position."""
        return 1.0

    def _output(self, *inputs: Signal) -> Signal:
        return inputs[0]._replace(positions=self._new_positions(inputs[0].positions))


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class SumPool(WindowPool):
    """The sum over windows. The arguments are those of `AvgPool`."""

    def __init__(
        self, size: Sizes, *, stride: Sizes | None = None, padding: int | Padding = "valid"
    ) -> None:
        self._set_window(size, size if stride is None else stride, padding)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class AvgPool(WindowPool):
    """The mean over windows. `size` and `padding` are as for `Conv`; `stride` is `size` by default.

    Padded zeros count in the mean, unless `count_include_pad` is false.
    """

    count_include_pad: bool = added_field(True)

    def __init__(
        self,
        size: Sizes,
        *,
        stride: Sizes | None = None,
        padding: int | Padding = "valid",
        count_include_pad: bool = True,
    ) -> None:
        self._set_window(size, size if stride is None else stride, padding)
        vars(self)["count_include_pad"] = bool(count_include_pad)

    def _divisor(self, positions: Shape) -> float | Array:
        if self.count_include_pad:
            return math.prod(self.size)
        counts = ((taps != PADDED).sum(axis=1) for taps in self._taps(positions))
        return np.maximum(functools.reduce(np.multiply.outer, counts), 1.0)


class GlobalPool(Fixed):
    """Base of the layers that add up all positions."""

    _mixes_positions = True

    def _divisor(self, positions: Shape) -> float:
        return 1.0

    def _output(self, *inputs: Signal) -> Signal:
        require_positions(inputs[0].positions)
        return inputs[0]._replace(positions=())


@dataclasses.dataclass(frozen=True, repr=False)
class GlobalSumPool(GlobalPool):
    """The sum of each channel over all positions."""


@dataclasses.dataclass(frozen=True, repr=False)
class GlobalAvgPool(GlobalPool):
    """The mean of each channel over all positions."""

    def _divisor(self, positions: Shape) -> float:
        return math.prod(positions)


@dataclasses.dataclass(frozen=True, repr=False)
class Flatten(Fixed):
    """Turns the positions and channels of an image into the features of a vector."""

    def _output(self, *inputs: Signal) -> Signal:
        (signal,) = inputs
        if not signal.positions:
            return signal
        # Features from different positions differ in variance, so they no longer have one law.
        channels = math.prod(signal.shape)
        return signal._replace(positions=(), channels=channels, gaussian=False, alike=False)
