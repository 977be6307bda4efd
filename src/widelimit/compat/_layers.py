"""The layers of stax but for activations and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit._networks import layers
from widelimit._networks.graph.forward import forward
from widelimit._networks.graph.parameters import AffineParameters
from widelimit._networks.operation import Operation, Shape
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.normals import standard_normal
from widelimit.compat._blocks import CHANNELS_LAST, Extras, Leaf
from widelimit.compat._functions import Triple, triple
from widelimit.compat._left_out import left_out

_LAST = slice(-1, None)


class _Affine(Leaf):
    """Its parameters are (W, b). b is None without `b_std`, and W is (*filter, inputs, outputs)."""

    op: layers.Affine

    def _shapes(self, shape: Shape) -> tuple[Shape, Shape | None]:
        width = self.output_shape(shape)[-1]
        biases = (*[1] * (len(shape) - 1), width) if self.op.trainable is True else None
        return (*getattr(self.op, "size", ()), shape[-1], width), biases

    def draw(self, shape: Any, generator: np.random.Generator) -> Any:
        weights, biases = drawn(self._shapes(shape), generator)
        if self.op.parameterization == "standard":
            weights = weights * math.sqrt(self.op.weight_variance / weights[..., 0].size)
            biases = None if biases is None else biases * math.sqrt(self.op.bias_variance)
        return weights, biases

    def apply(self, params: Any, x: Any, extras: Extras) -> Array:
        weights, biases = checked_parameters(self.name, params, self._shapes(x.shape))
        return affine(self.op, weights, biases, x[None])[0]


class _Dropout(Leaf):
    def apply(self, params: Any, x: Any, extras: Extras) -> Array:
        if extras.generator is None:
            raise InputError("Dropout needs a key for its masks: apply_fn(params, x, rng=key).")
        return forward(self.op, int(extras.generator.integers(2**63)), x[None])[0]


class _Aggregate(Leaf):
    def output_shape(self, shape: Any) -> Shape:
        if len(shape) > 3:
            raise left_out("Aggregate on several axes of positions", "Flatten them into one.")
        return super().output_shape(shape)

    def apply(self, params: Any, x: Any, extras: Extras) -> Array:
        adjacency = layers.graph_inputs(x, extras.pattern)[..., x.shape[-1] :]  # type: ignore[arg-type]
        return forward(self.op, adjacency, x[None])[0]


def affine(op: layers.Affine, weights: Array, biases: Array | None, values: Array) -> Array:
    """`forward` for one network, whose parameters are those that gradient descent moves."""
    weight_scale, bias_scale = np.sqrt(op._rates(weights[..., 0].size))
    parameters = AffineParameters(
        weights.reshape(1, -1, *weights.shape[-2:]),
        np.zeros(1) if biases is None else bias_scale * biases.reshape(1, 1, -1),
    )
    return forward(op, parameters, weight_scale * values)


def drawn(shapes: Sequence[Shape | None], generator: np.random.Generator) -> Any:
    return tuple(None if each is None else standard_normal(generator, each) for each in shapes)


def checked_parameters(name: str, params: Any, shapes: Sequence[Shape | None]) -> list[Any]:
    given = params if isinstance(params, tuple | list) else [params]
    checks.refuse_non_numbers(given, "params")
    found = [None if each is None else np.shape(each) for each in given]
    if found != list(shapes):
        raise InputError(
            f"On these inputs {name} needs parameters of shapes {list(shapes)}, but has {found}. "
            "Call init_fn with the inputs' shape, and pass the second value that it returns."
        )
    return [None if each is None else np.asarray(each, dtype=float) for each in given]


def variance(deviation: Any, name: str) -> float:
    return checks.real(deviation, name, minimum=0, below=1e150) ** 2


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
    return {"batch_axis": (batch_axis, slice(1)), "channel_axis": (channel_axis, _LAST)}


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


def _check_dimension_numbers(numbers: Any) -> None:
    if numbers is not None:
        positions = str(numbers[0])[1:-1]
        if tuple(numbers) != (f"N{positions}C", f"{positions}IO", f"N{positions}C"):
            raise left_out(f"dimension_numbers={numbers}", CHANNELS_LAST)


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
    return triple(_Affine("Dense", op, axes=usual_axes("Dense", batch_axis, channel_axis)))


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
    _check_dimension_numbers(dimension_numbers)
    options = _affine_options(W_std, b_std, parameterization, s)
    op = layers.Conv(out_chan, **_window(filter_shape, strides, padding), **options)
    return triple(_Affine("Conv", op))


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
    _check_dimension_numbers(dimension_numbers)
    if str(padding).upper() == "CIRCULAR":
        raise left_out("ConvTranspose(padding='CIRCULAR')", "Use 'SAME' or 'VALID'.")
    options = _affine_options(W_std, b_std, parameterization, s)
    op = layers.ConvTranspose(out_chan, **_window(filter_shape, strides, padding), **options)
    return triple(_Affine("ConvTranspose", op))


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
    over, named = (
        ("channels", _LAST) if np.size(axis) == 1 else ("channels_and_space", slice(1, None))
    )
    axes = usual_axes("LayerNorm", batch_axis, channel_axis) | {"axis": (axis, named)}
    return triple(Leaf("LayerNorm", layers.LayerNorm(over=over, eps=eps), axes=axes))


def Dropout(rate: float, mode: str = "train") -> Triple:
    """*Keeps* each value with probability `rate`. With `mode="test"` it keeps all."""
    if not 0 < (rate := checks.real(rate, "rate")) <= 1:
        raise InputError(f"rate is the probability to keep a value, in (0, 1]; got {rate:g}.")
    if checks.one_of(mode, "mode", ("train", "test")) == "test" or rate == 1:
        return Identity()
    return triple(_Dropout("Dropout", layers.Dropout(1 - rate)))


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
    return triple(_Aggregate("Aggregate", layers.Aggregate(), axes=axes))
