"""The layers that put others in series, or side by side."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from widelimit._networks.base import Composite, Layer
from widelimit._networks.merges import CORRELATED, Add, Join, Multiply
from widelimit._networks.operation import Call, Operation, Shape, Signal, Wiring, no_limit
from widelimit._support import checks
from widelimit._support.errors import InputError


def _in_series(layers: tuple[Layer, ...], signal: Signal) -> Wiring:
    for layer in layers:
        signal = yield Call(layer, (signal,))
    return signal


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
            axes = ", ".join(map(str, (0, *range(2, len(shape) + 1), 1)))
            raise InputError(
                f"net takes inputs with {self.input_channels} channel(s), but each one in x has "
                f"shape {shape}. Channels come last: for PyTorch's layout, pass x.permute({axes})."
            )
        if self._input_size:
            self._input_size.check(shape)

    def _wire(self, signal: Signal) -> Wiring:
        if not signal.node:  # As a part of another network, it may still read the inputs.
            self._check_input(signal.shape)
        return (yield from _in_series(self.layers, signal))


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Residual(Composite):
    """x + branch(x), unscaled. The branch must keep the shape and end in `Dense` or `Conv`."""

    _parts_field = "branch"
    branch: tuple[Layer, ...]

    def __init__(self, *branch: Layer) -> None:
        self._hold(branch)

    def _wire(self, signal: Signal) -> Wiring:
        branch = yield from _in_series(self.branch, signal)
        if not branch.centred:
            raise no_limit(CORRELATED)
        return (yield Call(Add(), (signal, branch), where=""))


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class _SideBySide(Composite):
    """Gives its input to each branch, and merges their outputs."""

    _parts_field = "branches"
    _merge: ClassVar[Operation]
    branches: tuple[Layer, ...]

    def __init__(self, *branches: Layer) -> None:
        self._hold(branches)

    def _wire(self, signal: Signal) -> Wiring:
        total = yield Call(self.branches[0], (signal,))
        for branch in self.branches[1:]:
            output = yield Call(branch, (signal,))
            total = yield Call(self._merge, (total, output), where="")
        return total


class Sum(_SideBySide):
    """The sum of `branches` that each take the input. A branch of several layers is a `Sequential`.

    At most one may be `Identity`, and at most one may end in an activation that is not odd.
    """

    _merge = Add()


class Product(_SideBySide):
    """The product of `branches`, entry by entry, as in a gated unit. See `Sum`.

    All but one must have a `Dense` or `Conv` layer of their own.
    """

    _merge = Multiply()


class Concatenate(_SideBySide):
    """The channels of all `branches`, which weigh in the kernel by their number. See `Sum`.

    Activations belong inside the branches, since the joined channels do not have one law.
    """

    _merge = Join()


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Wired(Composite):
    """Layers connected in any way, as tracing finds them. The last one gives the output.

    Each layer has its `inputs`: 0 for that of the whole, or the number, from 1, of an earlier
    layer. Every layer but the last must be read. `names` replace the numbers in messages.
    """

    parts: tuple[Layer, ...]
    inputs: tuple[tuple[int, ...], ...]
    names: tuple[str, ...]

    def __init__(
        self, *parts: Layer, inputs: Sequence[Sequence[int]], names: Sequence[str] = ()
    ) -> None:
        self._hold(parts)
        vars(self).update(inputs=tuple(map(tuple, inputs)), names=tuple(names))

    def _wire(self, signal: Signal) -> Wiring:
        signals, names = [signal], self.names or [None] * len(self.parts)
        for layer, inputs, name in zip(self.parts, self.inputs, names, strict=True):
            signals.append((yield Call(layer, tuple(signals[each] for each in inputs), name)))
        return signals[-1]
