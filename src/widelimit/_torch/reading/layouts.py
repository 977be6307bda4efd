"""How a batch in a module's layout becomes one with its channels last."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from widelimit._networks.operation import Shape
from widelimit._torch.reading.probes import BATCH
from widelimit._torch.reading.steps import in_order
from widelimit._torch.reading.tracing import Trace
from widelimit._torch.running.precision import CASTS

_RESHAPES = ("view", "reshape", "unflatten")


class Layout(NamedTuple):
    channel_axis: int | None  # In a batch, after any reshaping. None if the module adds that axis.
    reshaped: Shape | None = None  # What the module first makes of each input.

    def inputs(self, x: Any) -> Any:
        x = np.reshape(x, (len(x), *self.reshaped)) if self.reshaped else x
        return x[..., None] if self.channel_axis is None else np.moveaxis(x, self.channel_axis, -1)

    def takes(self, shape: Shape) -> bool:
        return not self.reshaped or math.prod(shape) == math.prod(self.reshaped)

    def of_probe(self, shape: Shape) -> tuple[Any, Shape]:
        """The index (see `Value`) of a probe of `shape`, and our shape for one of its inputs."""
        ours = self.inputs(np.empty((0, *shape))).shape[1:]
        index = in_order(ours)
        if self.channel_axis is not None:
            index = np.moveaxis(index, -1, self.channel_axis)
        return index.reshape(BATCH, *shape), ours

    def notes(self, shape: Shape) -> list[str]:
        """What the caller must do to inputs of `shape`."""
        x = f"x.reshape{(-1, *self.reshaped)}" if self.reshaped else "x"
        if self.channel_axis is None:
            return [f"Inputs end in an axis of channels: pass {x}[..., None]."]
        if self.channel_axis == -1:
            return [f"Inputs come as (inputs, *positions, channels): pass {x}."] * (x != "x")
        axes = len(self.reshaped or shape) - 1
        kind, names = ("Images", "rows, columns") if axes == 2 else ("Inputs", "*positions")
        order = (0, *range(2, axes + 2), 1)
        return [
            f"{kind} come with channels LAST, as (inputs, {names}, channels): pass "
            f"{x}.permute{order}."
        ]


def plain_layouts(shape: Shape) -> list[Layout]:
    return [Layout(axis) for axis in ((-1, 1, None) if len(shape) > 1 else (-1, None))]


def reshaped_layouts(recorded: Trace) -> Iterator[Layout]:
    """Those of a module that first gives its inputs new axes, as `x.view(-1, 1, 28, 28)` does."""
    views = {id(recorded.input)}
    for call in recorded.calls:
        if not call.args or id(call.args[0]) not in views:
            continue
        if call.name in (*_RESHAPES, "flatten", "contiguous", "clone", *CASTS):
            views.add(id(call.result))
        if call.name in _RESHAPES and call.result.ndim > 2 and len(call.result) == BATCH:
            shape = tuple(call.result.shape[1:])
            yield from (each._replace(reshaped=shape) for each in plain_layouts(shape))
