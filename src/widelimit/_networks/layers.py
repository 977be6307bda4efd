"""The layers that networks are composed of."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

from widelimit._activations import Activation, as_activation
from widelimit._networks.base import Composite, Layer
from widelimit._networks.laws import LAWS
from widelimit._networks.operation import Call, Fixed, Operation, Shape, Signal, Wiring, in_series
from widelimit._networks.windows import Padding, Windowed, require_positions
from widelimit._support import checks
from widelimit._support.errors import InputError, NotCoveredError

MAX_WIDTH = 10**15


class Laws(NamedTuple):
    weights: str
    biases: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Affine(Operation):
    """Base of the layers that have weights and biases."""

    _is_source = True
    weight_variance: float = 1.0
    bias_variance: float = 0.0
    weights: str = dataclasses.field(default="gaussian", repr=False)
    biases: str | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("weight_variance", "bias_variance"):
            vars(self)[name] = checks.real(getattr(self, name), name, minimum=0)
        checks.one_of(self.weights, "weights", LAWS)
        checks.one_of(self.biases or self.weights, "biases", LAWS)

    @property
    def _laws(self) -> Laws:
        """Biases that are all 0 count as Gaussian."""
        return Laws(self.weights, self.biases or self.weights if self.bias_variance else "gaussian")

    @property
    def _is_gaussian(self) -> bool:
        return self._laws == ("gaussian", "gaussian")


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

    def _with_width(self, width: int) -> Self:
        return dataclasses.replace(self, width=width)

    def _output(self, *inputs: Signal) -> Signal:
        return Signal(inputs[0].positions, self.width, gaussian=True, centred=True)


@dataclasses.dataclass(frozen=True, init=False)
class Conv(Affine, Windowed):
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
        **laws: Any,
    ) -> None:
        super().__init__(weight_variance=weight_variance, bias_variance=bias_variance, **laws)
        self._set_window(size, stride, padding)
        vars(self)["channels"] = checks.integer(channels, "channels", maximum=MAX_WIDTH)

    def _with_width(self, width: int) -> Self:
        return dataclasses.replace(self, channels=width)

    def _output(self, *inputs: Signal) -> Signal:
        positions = self._new_positions(inputs[0].positions)
        return Signal(positions, self.channels, gaussian=True, centred=True)


@dataclasses.dataclass(frozen=True, init=False)
class AvgPool(Fixed, Windowed):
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
        self._set_window(size, size if stride is None else stride, padding)

    @property
    def _mixes_positions(self) -> bool:
        return math.prod(self.size) > 1  # A window of one position only picks some.

    def _output(self, *inputs: Signal) -> Signal:
        return inputs[0]._replace(positions=self._new_positions(inputs[0].positions))


@dataclasses.dataclass(frozen=True)
class GlobalAvgPool(Fixed):
    """The mean of each channel over all positions."""

    _mixes_positions = True

    def _output(self, *inputs: Signal) -> Signal:
        require_positions(inputs[0].positions)
        return inputs[0]._replace(positions=())


@dataclasses.dataclass(frozen=True)
class Flatten(Fixed):
    """Turns the positions and channels of an image into the features of a vector."""

    def _output(self, *inputs: Signal) -> Signal:
        (signal,) = inputs
        if not signal.positions:
            return signal
        # Features from different positions differ in variance, so they no longer have one law.
        return signal._replace(positions=(), channels=math.prod(signal.shape), gaussian=False)


@dataclasses.dataclass(frozen=True, init=False)
class Nonlinearity(Fixed):
    """Applies an activation: a built-in's name, or an `Activation`."""

    activation: Activation

    def __init__(self, activation: str | Activation) -> None:
        vars(self)["activation"] = as_activation(activation)

    def _output(self, *inputs: Signal) -> Signal:
        inputs[0].require_gaussian()
        return inputs[0]._replace(gaussian=False, centred=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerNorm(Fixed):
    """Subtracts the mean and divides by √(variance + `eps`), with no learned scale or shift.

    Both are taken `over` "channels", at each position, or over "channels_and_space".
    """

    over: str = "channels"
    eps: float = 1e-12

    def __post_init__(self) -> None:
        checks.one_of(self.over, "over", ("channels", "channels_and_space"))
        vars(self)["eps"] = checks.real(self.eps, "eps", minimum=0)

    def _output(self, *inputs: Signal) -> Signal:
        inputs[0].require_gaussian()
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class Add(Fixed):
    """The sum of two signals. Their kernels add if they are independent and one has mean 0."""

    def _output(self, *inputs: Signal) -> Signal:
        first, second = inputs
        if not first.sources:
            raise NotCoveredError(
                "it would add to the raw inputs. Put a Dense or Conv layer first."
            )
        if not second.centred or not first.sources.isdisjoint(second.sources):
            raise NotCoveredError(
                "its branch is correlated with its input, so their kernels do not add. "
                "End the branch in a Dense or Conv layer."
            )
        if first.shape != second.shape:
            raise InputError(
                f"its branch turns shape {first.shape} into {second.shape}. Make the two equal."
            )
        gaussian = first.gaussian and second.gaussian
        return first._replace(gaussian=gaussian, sources=first.sources | second.sources)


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

    def _as_layers(self) -> "Sequential":
        return self

    def _check_input(self, shape: Shape) -> None:
        if len(shape) > 1 and self.input_channels not in (None, shape[-1]):
            raise InputError(
                f"net takes images with {self.input_channels} channel(s), but each image in x has "
                f"shape {shape}. Channels come last: for PyTorch's layout, pass "
                "x.permute(0, 2, 3, 1)."
            )

    def _wire(self, signal: Signal) -> Wiring:
        return in_series(self.layers, signal)


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Residual(Composite):
    """x + branch(x), unscaled. The branch must keep the shape and end in `Dense` or `Conv`."""

    _parts_field = "branch"
    branch: tuple[Layer, ...]

    def __init__(self, *branch: Layer) -> None:
        self._hold(branch)

    def _wire(self, signal: Signal) -> Wiring:
        branch = yield from in_series(self.branch, signal)
        return (yield Call(Add(), (signal, branch), where=""))
