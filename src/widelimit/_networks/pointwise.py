"""The layers that keep the shape, and have no random weights."""

import dataclasses

from widelimit._networks.activations import Activation, as_activation
from widelimit._networks.affine import Trainable, checked_trainable
from widelimit._networks.operation import Fixed, Signal, no_limit
from widelimit._networks.traced import in_general
from widelimit._support import checks


@dataclasses.dataclass(frozen=True, repr=False)
class Identity(Fixed):
    """Passes its input on: the shortcut in a `Sum`, `Concatenate` or `Product`."""


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Nonlinearity(Fixed):
    """Applies an activation: a built-in's name, or an `Activation`."""

    _takes_mean_slope = False  # At a kink at 0, where PyTorch takes f′(0).
    activation: Activation

    def __init__(self, activation: str | Activation) -> None:
        vars(self)["activation"] = as_activation(activation)

    def _output(self, *inputs: Signal) -> Signal:
        if not inputs[0].gaussian:
            raise no_limit(
                "its input is not Gaussian. It must follow Dense, Conv or a sum of them, with "
                "nothing but pooling, scaling, aggregation or LayerNorm in between."
            )
        return inputs[0]._replace(gaussian=False, centred=in_general(self.activation).odd)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LayerNorm(Fixed):
    """Subtracts the mean and divides by √(variance + `eps`). `Scale` adds a learned gain and shift.

    Both are taken `over` "channels", at each position, or over "channels_and_space".
    """

    over: str = "channels"
    eps: float = 1e-12

    def __post_init__(self) -> None:
        checks.one_of(self.over, "over", ("channels", "channels_and_space"))
        vars(self)["eps"] = checks.real(self.eps, "eps", minimum=0)

    def _output(self, *inputs: Signal) -> Signal:
        if not inputs[0].centred:
            raise no_limit(
                "its input does not have mean 0. Put it after Dense or Conv, before the activation."
            )
        return inputs[0]


@dataclasses.dataclass(frozen=True, repr=False)
class Scale(Fixed):
    """Multiplies by `factor`.

    If it is `trainable` (see `Dense`), each channel has a gain that starts at `factor` and a shift
    that starts at 0, as in PyTorch's normalisation layers. The gains' term in the NTK is exact
    unless an activation follows that is not ReLU-like, or follows only after pooling or a sum.
    Then an `AccuracyWarning` gives its share, if that is above 0.1%.
    """

    factor: float = 1.0
    trainable: Trainable = dataclasses.field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        factor = checks.real_or_traced(self.factor, "factor", above=-1e150, below=1e150)
        vars(self)["factor"] = factor
        vars(self)["trainable"] = checked_trainable(self.trainable)


@dataclasses.dataclass(frozen=True, repr=False)
class Dropout(Fixed):
    """Sets each value to 0 with probability `rate`, and divides the others by 1 − `rate`.

    Each row of x gets a mask of its own, so two equal rows are different points. Only the diagonal
    of a square kernel pairs a mask with itself.
    """

    _noise_per_row = True
    rate: float = 0.5

    def __post_init__(self) -> None:
        vars(self)["rate"] = checks.real(self.rate, "rate", minimum=0, below=1)

    def _output(self, *inputs: Signal) -> Signal:
        if self.rate and not inputs[0].sources:
            raise no_limit(
                "on the raw inputs its mask is too small to average out. Put Dense or Conv first."
            )
        return inputs[0]._replace(gaussian=inputs[0].gaussian and not self.rate)
