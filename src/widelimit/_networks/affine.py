"""The layers that have weights and biases."""

import dataclasses
import math
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from widelimit._networks.laws import LAWS
from widelimit._networks.operation import Operation, Signal, added_field
from widelimit._networks.variances import checked_variance
from widelimit._networks.windows import PADDED, Padding, Sizes, Taps, Windowed, per_axis
from widelimit._support import checks
from widelimit._support.arrays import is_traced
from widelimit._support.errors import InputError
from widelimit.stored import stored_by_name

MAX_WIDTH = 10**15
PARAMETERIZATIONS = ("ntk", "standard")

Trainable: TypeAlias = bool | str


@stored_by_name
class Laws(NamedTuple):
    weights: str
    biases: str


def checked_trainable(value: Any, name: str = "trainable") -> Trainable:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, str) or value not in ("weights", "biases"):
        raise InputError(f"{name} must be True, False, 'weights' or 'biases'; got {value!r}.")
    return value


def trains(trainable: Trainable) -> tuple[bool, bool]:
    """Whether the weights are trained, and whether the biases are."""
    return trainable in (True, "weights"), trainable in (True, "biases")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Affine(Operation):
    """Base of the layers that have weights and biases."""

    _is_source = True
    weight_variance: float = 1.0
    bias_variance: float = 0.0
    weights: str = added_field("gaussian")
    biases: str | None = added_field(None)
    parameterization: str = added_field("ntk")
    trainable: Trainable = added_field(True)

    def __post_init__(self) -> None:
        for name in ("weight_variance", "bias_variance"):
            vars(self)[name] = checked_variance(getattr(self, name), name)
        checks.one_of(self.weights, "weights", LAWS)
        if isinstance(self.biases, bool):
            raise InputError(
                "biases names their law. For a layer without any, leave bias_variance at 0 and "
                'pass trainable="weights".'
            )
        checks.one_of(self.weights if self.biases is None else self.biases, "biases", LAWS)
        checks.one_of(self.parameterization, "parameterization", PARAMETERIZATIONS)
        vars(self)["trainable"] = checked_trainable(self.trainable)

    @property
    def _laws(self) -> Laws:
        """Biases that are all 0 count as Gaussian."""
        has_biases = is_traced(self.bias_variance) or self.bias_variance
        return Laws(self.weights, self.biases or self.weights if has_biases else "gaussian")

    @property
    def _is_gaussian(self) -> bool:
        return self._laws == ("gaussian", "gaussian")

    def _rates(self, fan_in: int) -> tuple[float, float]:
        """The learning rates that make plain gradient descent on a weight, and on a bias, equal to
        descent in this layer's parameterization (Sohl-Dickstein et al., 2020)."""
        weights, biases = trains(self.trainable)
        if self.parameterization == "standard":
            return float(weights), float(biases)
        return weights * self.weight_variance / fan_in, biases * self.bias_variance


@dataclasses.dataclass(frozen=True, repr=False)
class Dense(Affine):
    """An affine layer of `width` units. Where there are positions, it acts at each of them.

    Parameters
    ----------
    weight_variance, bias_variance
        Weights have variance ``weight_variance / fan_in``, and biases ``bias_variance``.
    weights, biases
        Their laws, as for `MLP`.
    parameterization
        What gradient descent moves, which decides the NTK. With "ntk" it is parameters of variance
        1, which the layer scales. With "standard" it is the weights and biases themselves, as in
        PyTorch; the NTK then grows with the widths.
    trainable
        True, False, or only the "weights" or the "biases". What is frozen adds nothing to the NTK.
        A layer without biases has ``bias_variance=0, trainable="weights"``.
    """

    width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["width"] = checks.integer(self.width, "width", maximum=MAX_WIDTH)

    def _with_width(self, width: int) -> Self:
        return dataclasses.replace(self, width=width)

    def _output(self, *inputs: Signal) -> Signal:
        return Signal(inputs[0].positions, self.width, gaussian=True, centred=True)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Conv(Affine, Windowed):
    """A convolution in one to three dimensions, with one bias for each of its `channels`.

    Weights have variance ``weight_variance / (filter area × input channels)``, at the borders too.

    Parameters
    ----------
    size
        A number for a square filter on images, or one for each axis: ``(5,)`` or ``(3, 3, 3)``.
    stride, dilation
        A number, or one for each axis.
    padding
        "valid" (none), "same" (zeros, the odd one after), "circular" (as much, wrapped around), or
        the number of zeros on each side, again one number or one for each axis.
    weight_variance, bias_variance, weights, biases, parameterization, trainable
        As for `Dense`.
    """

    channels: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Padding
    dilation: Sizes = added_field(1)

    def __init__(
        self,
        channels: int,
        size: Sizes,
        *,
        stride: Sizes = 1,
        padding: int | Padding = "same",
        dilation: Sizes = 1,
        weight_variance: float = 1.0,
        bias_variance: float = 0.0,
        weights: str = "gaussian",
        biases: str | None = None,
        parameterization: str = "ntk",
        trainable: Trainable = True,
    ) -> None:
        super().__init__(
            weight_variance=weight_variance,
            bias_variance=bias_variance,
            weights=weights,
            biases=biases,
            parameterization=parameterization,
            trainable=trainable,
        )
        self._set_window(size, stride, padding, dilation)
        vars(self)["channels"] = checks.integer(channels, "channels", maximum=MAX_WIDTH)

    def _with_width(self, width: int) -> Self:
        return dataclasses.replace(self, channels=width)

    def _output(self, *inputs: Signal) -> Signal:
        positions = self._new_positions(inputs[0].positions)
        return Signal(positions, self.channels, gaussian=True, centred=True)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class ConvTranspose(Conv):
    """A transposed convolution, which multiplies the number of positions by about its `stride`.

    With "same" padding, n positions become n × stride. With "valid", as in Keras, they become
    n × stride + max(size − stride, 0). With a number, as in PyTorch, they become
    (n − 1) × stride + size − 2 × padding + `output_padding`. The other arguments are those of
    `Conv`, and so is the fan-in: the filter's area times the input channels.
    """

    output_padding: Sizes = added_field(0)

    def __init__(
        self, channels: int, size: Sizes, *, output_padding: Sizes = 0, **options: Any
    ) -> None:
        super().__init__(channels, size, **options)
        extra = per_axis(output_padding, "output_padding", len(self.size), minimum=0)
        if self.padding == "circular" or (any(extra) and isinstance(self.padding, str)):
            raise InputError(
                "ConvTranspose takes the padding 'same' or 'valid', or else numbers for both "
                "padding and output_padding."
            )
        vars(self)["output_padding"] = extra if any(extra) else 0

    @property
    def _steps(self) -> tuple[int, ...]:
        """It is a convolution of stride 1 on the input with stride − 1 zeros between positions."""
        return (1,) * len(self.size)

    def _axis_taps(self, axis: int, length: int) -> Taps:
        offsets, stride = self._offsets(axis), self.stride[axis]
        extent = offsets[-1] + 1
        before, outputs = extent - 1, length * stride
        if self.padding == "same":
            before = min(before, math.ceil((extent + stride - 2) / 2))
        elif isinstance(self.padding, str):
            outputs += max(extent - stride, 0)
        else:
            extra = np.broadcast_to(self.output_padding, len(self.size))[axis]
            before -= self.padding[axis]
            outputs += extent - stride - 2 * self.padding[axis] + extra
            if outputs < 1:
                raise InputError(f"its padding {self.padding} crops away every position. Lower it.")
        taps, remainder = np.divmod(np.arange(outputs)[:, None] + offsets - before, stride)
        return np.where((remainder == 0) & (taps >= 0) & (taps < length), taps, PADDED)
