"""The layers of stax with weights or windows, and its pooling, normalisation and dropout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit._networks import layers
from widelimit._networks.operation import Operation
from widelimit._support import checks
from widelimit._support.errors import InputError
from widelimit.compat import _jax
from widelimit.compat._blocks import CHANNELS_LAST, AffineLeaf, Leaf
from widelimit.compat._functions import Triple, triple
from widelimit.compat._left_out import left_out

LAST_AXIS = slice(-1, None)
_LARGEST_DEVIATION = 1e150  # Its square is still finite.


def variance(deviation: Any, name: str) -> Any:
    return _jax.number(deviation, name, minimum=0, below=_LARGEST_DEVIATION) ** 2


def if_traced(value: Any) -> Any:
    return value if _jax.any_traced(value) else None


def variances(W_std: Any, b_std: Any, name: str = "W_std") -> dict[str, Any]:
    """The arguments of `layers.Dense` that stand for these deviations."""
    weights = {"weight_variance": variance(W_std, name)}
    if b_std is None:
        return weights | {"trainable": "weights"}
    return weights | {"bias_variance": variance(b_std, "b_std")}


def usual_axes(name: str, batch_axis: int, channel_axis: int) -> dict[str, tuple[Any, slice]]:
    """For `Leaf.axes`. What is wrong for every shape is refused at once."""
    if batch_axis > 0:
        raise left_out(f"{name}(batch_axis={batch_axis})", CHANNELS_LAST)
    if channel_axis == 0 or channel_axis < -1:
        raise left_out(f"{name}(channel_axis={channel_axis})", CHANNELS_LAST)
    return {"batch_axis": (batch_axis, slice(1)), "channel_axis": (channel_axis, LAST_AXIS)}


def _fixed(op: Operation, batch_axis: int, channel_axis: int) -> Triple:
    name = type(op).__name__
    return triple(Leaf(name, op, axes=usual_axes(name, batch_axis, channel_axis)))


def _affine_options(W_std: Any, b_std: Any, parameterization: str, s: Any) -> dict[str, Any]:
    checks.refuse_non_numbers(s, "s")
    if np.any(np.not_equal(s, 1)):
        raise left_out(f"the width scaling s={s}", "Give the layers their full widths.")
    return variances(W_std, b_std) | {"parameterization": str(parameterization).lower()}


def _window(size: Any, strides: Any, padding: str) -> dict[str, Any]:
    checks.refuse_non_numbers([size, strides], "A window")
    if np.ndim(size) != 1:
        raise InputError(f"A window needs one length for each axis, as in (3, 3); got {size!r}.")
    return {
        "size": tuple(size),
        "stride": 1 if strides is None else tuple(np.ravel(strides).tolist()),
        "padding": str(padding).lower(),
    }


def _convolution(op: layers.Conv, dimension_numbers: Any, b_std: Any) -> Triple:
    if dimension_numbers is not None:
        positions = str(dimension_numbers[0])[1:-1]
        if tuple(dimension_numbers) != (f"N{positions}C", f"{positions}IO", f"N{positions}C"):
            raise left_out(f"dimension_numbers={dimension_numbers}", CHANNELS_LAST)
    return triple(AffineLeaf(type(op).__name__, op, b_std=if_traced(b_std)))


def Dense(
    out_dim: int,
    W_std: float = 1.0,
    b_std: float | None = None,
    batch_axis: int = 0,
    channel_axis: int = -1,
    parameterization: str = "ntk",
    s: tuple[int, int] = (1, 1),
) -> Triple:
    """`layers.Dense`, with deviations in place of variances. Without `b_std` it has no biases."""
    op = layers.Dense(out_dim, **_affine_options(W_std, b_std, parameterization, s))
    axes = usual_axes("Dense", batch_axis, channel_axis)
    return triple(AffineLeaf("Dense", op, axes=axes, b_std=if_traced(b_std)))


def Conv(
    out_chan: int,
    filter_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str = "VALID",
    W_std: float = 1.0,
    b_std: float | None = None,
    dimension_numbers: tuple[str, str, str] | None = None,
    parameterization: str = "ntk",
    s: tuple[int, int] = (1, 1),
) -> Triple:
    """`layers.Conv`. `padding` is "VALID", "SAME" or "CIRCULAR"."""
    options = _affine_options(W_std, b_std, parameterization, s)
    op = layers.Conv(out_chan, **_window(filter_shape, strides, padding), **options)
    return _convolution(op, dimension_numbers, b_std)


def ConvTranspose(
    out_chan: int,
    filter_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str = "VALID",
    W_std: float = 1.0,
    b_std: float | None = None,
    dimension_numbers: tuple[str, str, str] | None = None,
    parameterization: str = "ntk",
    s: tuple[int, int] = (1, 1),
) -> Triple:
    """`layers.ConvTranspose`. `padding` is "VALID" or "SAME"."""
    if str(padding).upper() == "CIRCULAR":
        raise left_out("ConvTranspose(padding='CIRCULAR')", "Use 'SAME' or 'VALID'.")
    options = _affine_options(W_std, b_std, parameterization, s)
    op = layers.ConvTranspose(out_chan, **_window(filter_shape, strides, padding), **options)
    return _convolution(op, dimension_numbers, b_std)


def AvgPool(
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str = "VALID",
    normalize_edges: bool = False,
    batch_axis: int = 0,
    channel_axis: int = -1,
) -> Triple:
    """The mean over windows, by default at a stride of 1. `normalize_edges` leaves out padding."""
    window = _window(window_shape, strides, padding)
    op = layers.AvgPool(**window, count_include_pad=not normalize_edges)
    return _fixed(op, batch_axis, channel_axis)


def SumPool(
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str = "VALID",
    batch_axis: int = 0,
    channel_axis: int = -1,
) -> Triple:
    """The sum over windows, by default at a stride of 1."""
    op = layers.SumPool(**_window(window_shape, strides, padding))
    return _fixed(op, batch_axis, channel_axis)


def GlobalAvgPool(batch_axis: int = 0, channel_axis: int = -1) -> Triple:
    """The mean of each channel over all positions."""
    return _fixed(layers.GlobalAvgPool(), batch_axis, channel_axis)


def GlobalSumPool(batch_axis: int = 0, channel_axis: int = -1) -> Triple:
    """The sum of each channel over all positions."""
    return _fixed(layers.GlobalSumPool(), batch_axis, channel_axis)


def Flatten(batch_axis: int = 0, batch_axis_out: int = 0) -> Triple:
    """Turns positions and channels into the features of a vector."""
    if batch_axis_out not in (0, -2):
        raise left_out(f"Flatten(batch_axis_out={batch_axis_out})", "The batch axis stays first.")
    return _fixed(layers.Flatten(), batch_axis, -1)


def Identity() -> Triple:
    """Passes its input on."""
    return triple(Leaf("Identity", layers.Identity()))


def LayerNorm(
    axis: int | Sequence[int] = -1, eps: float = 1e-12, batch_axis: int = 0, channel_axis: int = -1
) -> Triple:
    """Normalises over `axis`: that of the channels, or all but that of the batch."""
    axes, over = usual_axes("LayerNorm", batch_axis, channel_axis), "channels"
    axes["axis"] = axis, LAST_AXIS
    if np.size(axis) != 1:
        axes["axis"], over = (axis, slice(1, None)), "channels_and_space"
    return triple(Leaf("LayerNorm", layers.LayerNorm(over=over, eps=eps), axes=axes))


def Dropout(rate: float, mode: str = "train") -> Triple:
    """*Keeps* each value with probability `rate`. With `mode="test"` it keeps all."""
    if not 0 < (rate := checks.real(rate, "rate")) <= 1:
        raise InputError(f"rate is the probability to keep a value, in (0, 1]; got {rate:g}.")
    if checks.one_of(mode, "mode", ("train", "test")) == "test" or rate == 1:
        return Identity()
    return triple(Leaf("Dropout", layers.Dropout(1 - rate)))


def Aggregate(
    aggregate_axis: int | Sequence[int] | None = None,
    batch_axis: int = 0,
    channel_axis: int = -1,
    to_dense: None = None,
    implementation: str = "DENSE",
) -> Triple:
    """`layers.Aggregate`. The adjacency matrices are the `pattern` of `apply_fn` or `kernel_fn`."""
    if to_dense is not None or str(implementation).upper() != "DENSE":
        raise left_out(
            "sparse patterns (to_dense, implementation='SPARSE')",
            "Pass patterns of shape (graphs, nodes, nodes).",
        )
    axes = usual_axes("Aggregate", batch_axis, channel_axis)
    if aggregate_axis is not None:
        axes["aggregate_axis"] = aggregate_axis, slice(1, -1)
    return triple(Leaf("Aggregate", layers.Aggregate(), axes=axes))
