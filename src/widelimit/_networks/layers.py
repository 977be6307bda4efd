"""The layers that networks are composed of."""

import dataclasses
from typing import Any, TypeAlias

from widelimit._activations import Activation, as_activation
from widelimit._networks.base import Composite, Layer
from widelimit._support import checks
from widelimit._support.errors import InputError

MAX_WIDTH = 10**15
PADDINGS = ("same", "valid", "circular")

Padding: TypeAlias = str | tuple[int, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Affine(Layer):
    """Base of the layers that have weights and biases."""

    weight_variance: float = 1.0
    bias_variance: float = 0.0

    def __post_init__(self) -> None:
        for name in ("weight_variance", "bias_variance"):
            vars(self)[name] = checks.real(getattr(self, name), name, minimum=0)


@dataclasses.dataclass(frozen=True)
class Dense(Affine):
    """An affine layer of `width` units. On images it mixes the channels at each position.

    Weights are Gaussian with variance ``weight_variance / fan_in``, and biases with
    ``bias_variance``.
    """

    width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["width"] = checks.integer(self.width, "width", maximum=MAX_WIDTH)


@dataclasses.dataclass(frozen=True, init=False)
class Conv(Affine):
    """A two-dimensional convolution, with one bias for each of its `channels`.

    Weights have variance ``weight_variance / (filter area × input channels)``, at the borders
    too. `size` and `stride` are a number or (rows, columns). `padding` is "valid" (none),
    "same" (zeros, the odd one after), "circular" (as much, wrapped around), or the number of
    zeros on each side, again a number or (rows, columns).
    """

    channels: int
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: Padding

    def __init__(
        self,
        channels: int,
        size: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] = 1,
        padding: int | Padding = "same",
        weight_variance: float = 1.0,
        bias_variance: float = 0.0,
    ) -> None:
        super().__init__(weight_variance=weight_variance, bias_variance=bias_variance)
        vars(self).update(
            _window(size, stride, padding),
            channels=checks.integer(channels, "channels", maximum=MAX_WIDTH),
        )


@dataclasses.dataclass(frozen=True, init=False)
class AvgPool(Layer):
    """The mean over windows of `size`, padded zeros included. `stride` is `size` by default."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: Padding

    def __init__(
        self,
        size: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] | None = None,
        padding: int | Padding = "valid",
    ) -> None:
        vars(self).update(_window(size, size if stride is None else stride, padding))


@dataclasses.dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """The mean of each channel over all positions."""


@dataclasses.dataclass(frozen=True)
class Flatten(Layer):
    """Turns the positions and channels of an image into the features of a vector."""


@dataclasses.dataclass(frozen=True, init=False)
class Nonlinearity(Layer):
    """Applies an activation: a built-in's name, or an `Activation`."""

    activation: Activation

    def __init__(self, activation: str | Activation) -> None:
        vars(self)["activation"] = as_activation(activation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerNorm(Layer):
    """Subtracts the mean and divides by √(variance + `eps`), with no learned scale or shift.

    Both are taken `over` "channels", at each position, or over "channels_and_space".
    """

    over: str = "channels"
    eps: float = 1e-12

    def __post_init__(self) -> None:
        checks.one_of(self.over, "over", ("channels", "channels_and_space"))
        vars(self)["eps"] = checks.real(self.eps, "eps", minimum=0)


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Sequential(Composite):
    """A network, or a part of one, that applies `layers` in order.

    If a whole network is given `input_channels`, it refuses images with another number of them.
    That catches images whose channels come first.
    """

    _parts_field = "layers"
    layers: tuple[Layer, ...]
    input_channels: int | None

    def __init__(self, *layers: Layer, input_channels: int | None = None) -> None:
        if input_channels is not None:
            input_channels = checks.integer(input_channels, "input_channels")
        self._hold(layers)
        vars(self)["input_channels"] = input_channels


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Residual(Composite):
    """x + branch(x), unscaled. The branch must keep the shape and end in `Dense` or `Conv`."""

    _parts_field = "branch"
    branch: tuple[Layer, ...]

    def __init__(self, *branch: Layer) -> None:
        self._hold(branch)


def _window(size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    return {
        "size": _pair(size, "size"),
        "stride": _pair(stride, "stride"),
        "padding": checks.one_of(padding, "padding", PADDINGS)
        if isinstance(padding, str)
        else _pair(padding, "padding", minimum=0),
    }


def _pair(value: Any, name: str, minimum: int = 1) -> tuple[int, int]:
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise InputError(f"{name} must be a number or (rows, columns); got {value!r}.")
    rows, columns = (checks.integer(each, name, minimum=minimum, maximum=4096) for each in pair)
    return rows, columns
