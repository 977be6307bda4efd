"""Finds out which inputs a module takes.

Their shape is found by trying some and reading how the module fails. Which axis holds the channels
is left open here: the reader tries each `Layout` in turn.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit._networks.operation import Shape
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._torch.reading.replica import Replica
from widelimit._torch.reading.steps import BATCH, TracedStep, View, in_order
from widelimit._torch.reading.tracing import Trace
from widelimit._torch.running.calls import summary
from widelimit._torch.running.precision import CASTS, tensors_in

_RESHAPES = ("view", "reshape", "unflatten")
_FIRST_LENGTH = 8  # Along each axis of positions. Short, so that a trial is quick.
_USUAL_LENGTHS = (28, 32)  # For a module whose failure does not say which way to go.
_MAX_ENTRIES = 2**25  # In any tensor of a trial: 256 MB.
_FEW_ENTRIES = 2**16  # A module with more at the first length is too large to try at a guess.


def probe(shape: Shape, seed: int = 0) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal((BATCH, *shape)))


class Trial(NamedTuple):
    failure: InputError | None
    advice: int = 0  # 1 if the input should have more positions, −1 if fewer, 0 if unknown.
    progress: int = 0  # The layers with weights that were reached.
    entries: int = 0  # In the largest tensor.


class _Observer:
    """Keeps the last operation that began, which after a failure is the one that failed."""

    def __init__(self) -> None:
        self.name, self.progress, self.entries = "", 0, 0
        self.args: tuple[Any, ...] = ()

    def __call__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name, self.args = name.strip("_"), (*args, *kwargs.values())
        if tensors := tensors_in(args):
            self.entries = max(self.entries, tensors[0].numel())
        if self._is_window() and not self._is_batched():
            raise ValueError("its input has the wrong number of axes for a batch")
        if name.startswith(("conv", "linear", "matmul")):
            self.progress += 1

    def _is_window(self) -> bool:
        is_spatial = self.name.endswith(("1d", "2d", "3d"))
        return is_spatial and ("conv" in self.name or "pool" in self.name)

    def _is_batched(self) -> bool:
        """PyTorch would take an input with one axis less as a single one."""
        return self.args[0].ndim == int(self.name[-2]) + 2

    def mismatch(self) -> tuple[int, int] | None:
        """The size that the failed operation wanted and the one that it got, if they differ."""
        tensors = tensors_in(self.args)
        if self.name.startswith("conv") and self._is_window() and self._is_batched():
            wanted = tensors[1].shape[0 if "transpose" in self.name else 1]
            sizes = wanted, tensors[0].shape[1]
        elif self.name in ("linear", "matmul") and min(each.ndim for each in tensors[:2]):
            sizes = tensors[1].shape[-1 if self.name == "linear" else 0], tensors[0].shape[-1]
        else:
            return None
        return None if sizes[0] == sizes[1] else sizes

    def advice(self) -> int:
        tensors = tensors_in(self.args)
        if self._is_window():
            return int(self._is_batched() and not self.mismatch())
        if self.name == "pad":
            return int(max(self.args[1]) >= min(tensors[0].shape[2:], default=math.inf))
        if not tensors:
            return 0
        wanted = got = tensors[0].numel() / BATCH
        if self.name in ("view", "reshape"):
            sizes = self.args[1] if isinstance(self.args[1], tuple | list) else self.args[1:]
            wanted = got if -1 in sizes[1:] else math.prod(sizes[1:])
        elif self.name == "add" and len(tensors) == 2 and len(tensors[1]) != BATCH:
            wanted = tensors[1].numel()  # A positional embedding.
        elif self.name in ("linear", "matmul") and tensors[0].ndim == 2:
            wanted, got = self.mismatch() or (0, 0)
        elif self.name == "batch_norm" and tensors[0].ndim == 2 and len(tensors) > 1:
            wanted = tensors[1].numel()
        elif self.name == "layer_norm":
            wanted, got = math.prod(self.args[1]), math.prod(tensors[0].shape[-len(self.args[1]) :])
        return int(np.sign(wanted - got))


def attempt(replica: Replica, shape: Shape) -> Trial:
    observer, x = _Observer(), probe(shape)
    try:
        with torch.no_grad():
            output = replica(x, observer)
    except RecursionError:
        raise
    except Exception as error:
        reason = f"it fails ({summary(error)})"
        if sizes := observer.mismatch():
            reason = "it takes {} inputs, but gets {}".format(*sizes)
        reason, advice = f"{reason}, on float inputs of shape {(BATCH, *shape)}", observer.advice()
    else:
        if not isinstance(output, torch.Tensor) or output.shape[:1] == (BATCH,):
            return Trial(None)
        reason = f"its output does not have one row for each input of shape {shape}"
        advice = int(np.sign(BATCH - len(output))) if output.ndim else 0
    remedy = "If the module takes another shape, pass a batch of inputs as example=."
    failure = replica.refusal(f"{reason}. {remedy}")
    return Trial(failure, advice, observer.progress, observer.entries)


def runnable_shapes(replica: Replica) -> Iterator[Shape]:
    """Shapes of one input, the simplest first. If none runs, says why the best one failed."""
    trials: dict[Shape, Trial] = {}

    def tried(before: Shape, after: Shape = (), positions: Shape = ()) -> Trial:
        if (shape := before + positions + after) not in trials:
            trials[shape] = attempt(replica, shape)
        return trials[shape]

    weights = [each.shape for each in replica.originals if each.ndim > 1]
    widths = dict.fromkeys([each[axis] for axis in (1, 0) for each in weights] + [1])
    yield from ((width,) for width in widths if not tried((width,)).failure)
    windows = [len(each) - 2 for each in weights if 2 < len(each) < 6]
    for axes in dict.fromkeys([*windows, 1, 2, 3]):
        for channels_first in (True, False):
            for width in widths:
                before, after = ((width,), ()) if channels_first else ((), (width,))
                if width * _FIRST_LENGTH**axes * BATCH > _MAX_ENTRIES:
                    continue
                if positions := _positions(functools.partial(tried, before, after), axes):
                    yield before + positions + after
    best = max(trials.values(), key=lambda trial: trial.progress if trial.failure else math.inf)
    if best.failure:
        raise best.failure


def _positions(tried: Callable[[Shape], Trial], axes: int) -> Shape | None:
    """Equal lengths if possible. A Linear layer after Flatten may call for an oblong."""
    first = tried((_FIRST_LENGTH,) * axes)
    if first.failure and not first.advice:
        usual = ((length,) * axes for length in _USUAL_LENGTHS if first.entries < _FEW_ENTRIES)
        return next((each for each in usual if not tried(each).failure), None)
    found, too_long = _bisect(tried, (), axes)
    for length in range(1, too_long + 1 if axes > 1 else 0):
        start = (length,) * (axes - 1)
        # Lengths that are too short for some window fail earlier than the square did.
        trial = tried((*start, too_long))
        fits = not trial.failure or trial.progress >= tried((too_long,) * axes).progress
        if fits and (found := _bisect(tried, start, 1)[0]):
            break
    return found


def _bisect(tried: Callable[[Shape], Trial], start: Shape, axes: int) -> tuple[Shape | None, int]:
    """`start` with `axes` equal lengths that fit, or else the least length that is too long."""
    short, long, length = 0, 0, _FIRST_LENGTH
    while length > short:
        positions = start + (length,) * axes
        trial = tried(positions)
        if not trial.failure:
            return positions, 0
        short, long = (length, long) if trial.advice > 0 else (short, length)
        if not trial.advice or (not long and trial.entries * 2**axes > _MAX_ENTRIES):
            return None, 0
        length = (short + long) // 2 if long else 2 * length
    return None, long


class Layout(NamedTuple):
    """How a batch in the module's layout becomes one with its channels last."""

    shape: Shape  # Of one input to the module.
    channel_axis: int | None  # In a batch, after any reshaping. None if the module adds that axis.
    reshaped: Shape | None = None  # What the module first makes of each input.

    def inputs(self, x: Array) -> Array:
        x = np.reshape(x, (len(x), *self.reshaped)) if self.reshaped else x
        return x[..., None] if self.channel_axis is None else np.moveaxis(x, self.channel_axis, -1)

    def takes(self, shape: Shape) -> bool:
        return not self.reshaped or math.prod(shape) == math.prod(self.reshaped)

    def of_probe(self) -> View:
        ours = self.inputs(np.empty((0, *self.shape))).shape[1:]
        index = in_order(ours)
        if self.channel_axis is not None:
            index = np.moveaxis(index, -1, self.channel_axis)
        return View(TracedStep(None, (), ours, "the inputs"), index.reshape(BATCH, *self.shape))

    def resized(self) -> Iterator[Shape]:
        """Shapes with other numbers of positions."""
        axis = None if self.reshaped else self.channel_axis
        channels = None if axis is None else axis % (len(self.shape) + 1) - 1
        for factor, extra in ((2, 1), (1, 1), (1, -1)):
            shape = [n if i == channels else factor * n + extra for i, n in enumerate(self.shape)]
            if tuple(shape) != self.shape and min(shape) > 0:
                yield tuple(shape)

    def notes(self) -> list[str]:
        """What the caller must do to the module's inputs."""
        x = f"x.reshape{(-1, *self.reshaped)}" if self.reshaped else "x"
        if self.channel_axis is None:
            return [f"Inputs end in an axis of channels: pass {x}[..., None]."]
        if self.channel_axis == -1:
            return [] if x == "x" else [f"Inputs come as (inputs, *positions, channels): pass {x}."]
        axes = len(self.reshaped or self.shape) - 1
        kind, names = ("Images", "rows, columns") if axes == 2 else ("Inputs", "*positions")
        remedy = f"pass {x}.permute{(0, *range(2, axes + 2), 1)}"
        return [f"{kind} come with channels LAST, as (inputs, {names}, channels): {remedy}."]


def layouts(replica: Replica, trace: Trace) -> list[Layout]:
    """Those that the traced module may have, the likeliest first."""
    shape, views = tuple(trace.input.shape[1:]), {id(trace.input)}
    plain, reshaped = [Layout(shape, axis) for axis in _channel_axes(shape)], []
    for call in trace.calls:  # It may first give its inputs new axes: x.view(-1, 1, 28, 28).
        if not call.args or id(call.args[0]) not in views:
            continue
        if call.name in (*_RESHAPES, "flatten", "contiguous", "clone", *CASTS):
            views.add(id(call.result))
        if call.name in _RESHAPES and call.result.ndim > 2 and len(call.result) == BATCH:
            new = tuple(call.result.shape[1:])
            reshaped += [Layout(shape, axis, new) for axis in _channel_axes(new)]
    # A module that reshapes to one size takes rows and images alike, and so must our advice.
    has_one_size = reshaped and attempt(replica, (*shape[:-1], 2 * shape[-1])).failure
    return reshaped + plain if has_one_size else plain + reshaped


def _channel_axes(shape: Shape) -> tuple[int | None, ...]:
    return (-1, 1, None) if len(shape) > 1 else (-1, None)
