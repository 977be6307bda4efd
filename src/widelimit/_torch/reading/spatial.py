"""Reads the operations that combine or select positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit._networks import layers
from widelimit._networks.operation import Shape
from widelimit._torch.reading.ownership import Parameters
from widelimit._torch.reading.replica import Unsupported, require
from widelimit._torch.reading.steps import BATCH, TracedStep, View, affine, ending_in, in_order
from widelimit._torch.reading.tracing import Length, TracedCall

_LONGEST = 4096  # The largest stride that a layer takes.


def pad(call: TracedCall, view: View) -> View:
    amounts, mode, fill = call.bind(pad=(), mode="constant", value=None)
    if not any(amounts):
        return view
    require(mode == "circular" or (mode == "constant" and not fill), "zeros or circular padding")
    require(min(amounts) >= 0, "padding that is not negative")
    return View(view.step, view.index, (mode, tuple(amounts)))


def convolution(
    call: TracedCall, view: View, weights: Parameters, biases: Parameters | None
) -> View:
    axes, transposed = weights.values.ndim - 2, "transpose" in call.name
    first = {"weight": None, "bias": None, "stride": 1, "padding": 0}
    if transposed:
        *_, stride, padding, extra, groups, dilation = call.bind(
            **first, output_padding=0, groups=1, dilation=1
        )
        # PyTorch has the input channels first, and runs through the window backwards.
        weights = weights.rearranged(lambda w: np.flip(w.swapaxes(0, 1), tuple(range(2, w.ndim))))
    else:
        *_, stride, padding, dilation, groups = call.bind(**first, dilation=1, groups=1)
    require(groups == 1, "groups=1")
    weights = weights.rearranged(lambda w: np.moveaxis(w, 1, -1))
    channels, size = len(weights.values), weights.values.shape[1:-1]
    stride, dilation = _per_axis(stride, axes), _per_axis(dilation, axes)
    if padding != "same":
        padding = _per_axis(0 if padding == "valid" else padding, axes)
    shape, source = (*call.result.shape[2:], channels), view.step
    if not source.positions and not view.padding and math.prod(size + shape[:-1]) == 1:
        _require_layout(view, (1,) * axes)
        step = affine(source, layers.Dense(channels), (channels,), call.where, weights, biases)
        return View(step, in_order(step.shape).reshape(call.result.shape))
    picking = False
    if view.padding:
        require(not transposed and padding == (0,) * axes, "one padding")
        reaches = [(each - 1) * gap for each, gap in zip(size, dilation, strict=True)]
        padding = _explicit_padding(view.padding, reaches)
        # PyTorch centres its first window on the first pixel, which a named padding with a stride
        # need not. So the stride becomes a layer of its own.
        picking = isinstance(padding, str) and max(stride) > 1
    _require_layout(view, source.positions, axes)
    options: Any = {"stride": 1 if picking else stride, "padding": padding, "dilation": dilation}
    if transposed:
        options["output_padding"] = _per_axis(extra, axes)
    layer = (layers.ConvTranspose if transposed else layers.Conv)(channels, size, **options)
    own_shape = (*source.positions, channels) if picking else shape
    step = affine(source, layer, own_shape, call.where, weights, biases)
    if picking:
        step = step.then(layers.AvgPool((1,) * axes, stride=stride), call.where, shape)
    return _channels_first(step)


def _explicit_padding(padding: tuple[str, tuple[int, ...]], reaches: list[int]) -> Any:
    mode, amounts = padding[0], padding[1] + (0,) * (2 * len(reaches) - len(padding[1]))
    require(len(amounts) == 2 * len(reaches), "padding of the positions alone")
    before, after = amounts[-2::-2], amounts[::-2]  # F.pad begins with the last axis.
    if mode == "constant" and before == after:
        return before
    halves = [(reach // 2, reach - reach // 2) for reach in reaches]
    kind = "a circular" if mode == "circular" else "an uneven"
    centred = halves == list(zip(before, after, strict=True))
    require(centred, f'{kind} padding of "same" or (kernel_size − 1) / 2')
    return "circular" if mode == "circular" else "same"


def average_pool(call: TracedCall, view: View) -> View:
    size, stride, padding, ceil_mode, count_include_pad, divisor = call.bind(
        kernel_size=None,
        stride=None,
        padding=0,
        ceil_mode=False,
        count_include_pad=True,
        divisor_override=None,
    )
    require(not ceil_mode and divisor is None, "ceil_mode=False, divisor_override=None")
    axes, source = int(call.name[-2]), view.step
    size, padding = _per_axis(size, axes), _per_axis(padding, axes)
    whole = size == view.index.shape[-axes:] and not any(padding)
    if whole and (not source.positions or all(isinstance(each, Length) for each in size)):
        return _reduce(call, view, range(-axes, 0), is_mean=True)
    _require_layout(view, source.positions, axes)
    layer = layers.AvgPool(
        size,
        stride=_per_axis(stride or size, axes),
        padding=padding,
        count_include_pad=count_include_pad or not any(padding),
    )
    shape = (*call.result.shape[2:], source.shape[-1])
    return _channels_first(source.then(layer, call.where, shape))


def adaptive_pool(call: TracedCall, view: View) -> View:
    axes = int(call.name[-2])
    require(_per_axis(call.bind(output_size=None)[0], axes) == (1,) * axes, "output_size=1")
    return _reduce(call, view, range(-axes, 0), is_mean=True)


def mean_or_sum(call: TracedCall, view: View) -> View:
    axes = call.kwargs.get("axis", call.bind(dim=None)[0])
    axes = range(view.index.ndim) if axes is None else np.atleast_1d(axes).tolist()
    return _reduce(call, view, axes, is_mean=call.name == "mean")


def _reduce(call: TracedCall, view: View, axes: Sequence[int], is_mean: bool) -> View:
    source = view.step
    groups = View(source, ending_in(view.index, axes)).coordinates()
    varies = [bool(np.ptp(each, axis=-1).any()) for each in groups]
    window = tuple(n if v else 1 for n, v in zip(source.positions, varies[1:-1], strict=True))
    if varies[0] or varies[-1] or math.prod(window) != groups[0].shape[-1]:
        raise Unsupported("it reduces over inputs or channels, and not over positions alone.")
    kept = tuple(n // each for n, each in zip(source.positions, window, strict=True))
    firsts = [each.min(axis=-1) for each in groups]
    index = np.ravel_multi_index(firsts, (BATCH, *kept, source.shape[-1]))
    partial = layers.AvgPool if is_mean else layers.SumPool
    if not source.positions:
        step = source
    elif math.prod(kept) > 1:
        step = source.then(partial(window), call.where, (*kept, source.shape[-1]))
    else:
        while type(source.layer) is partial and _takes_whole_axes(source):
            source = source.inputs[0]  # As in x.mean(3).mean(2), which suits any size.
        layer = layers.GlobalAvgPool() if is_mean else layers.GlobalSumPool()
        step = source.then(layer, call.where, source.shape[-1:])
    return View(step, np.reshape(index, call.result.shape))


def _takes_whole_axes(step: TracedStep) -> bool:
    pool, lengths = step.layer, step.inputs[0].positions
    whole = all(size in (1, length) for size, length in zip(pool.size, lengths, strict=True))
    return whole and pool.stride == pool.size and pool.padding == "valid"


def pick(source: TracedStep, position: Shape, where: str) -> TracedStep:
    """Windows of one position, so far apart that all but one fall on padding, and their sum."""
    require(max(source.positions) <= _LONGEST, f"at most {_LONGEST} positions along an axis")
    padding = tuple(-each % _LONGEST for each in position)
    pool = layers.SumPool((1,) * len(position), stride=_LONGEST, padding=padding)
    note = f"{where} picks position {position}, of at most {_LONGEST} along an axis."
    step = source.then(pool, where, (*pool._new_positions(source.positions), source.shape[-1]))
    return step.then(layers.GlobalSumPool(), where, source.shape[-1:], note=note)


def _channels_first(step: TracedStep) -> View:
    return View(step, np.moveaxis(in_order(step.shape), -1, 1))


def _require_layout(view: View, positions: Shape, axes: int | None = None) -> None:
    expected = np.moveaxis(in_order((*positions, view.step.shape[-1])), -1, 1)
    if axes not in (None, len(positions)) or not np.array_equal(view.index, expected):
        raise Unsupported(
            "its input is not laid out as (inputs, channels, *positions), with the channels and "
            "positions of the layers before it."
        )


def _per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * axes if len(values) == 1 else values
