"""What the graph needs to know of a layer that holds no others."""

import dataclasses
from collections.abc import Generator
from typing import Any, ClassVar, NamedTuple, TypeAlias

from widelimit._networks.base import Layer
from widelimit._support.errors import NotCoveredError

Shape: TypeAlias = tuple[int, ...]


class Signal(NamedTuple):
    """What is known of the values that flow along an edge, in the limit of infinite width."""

    positions: Shape  # (), (length,), (rows, columns), ...
    channels: int
    gaussian: bool = False  # Its channels are independent Gaussian processes with one law.
    centred: bool = False  # Each channel has mean 0.
    alike: bool = True  # Its channels have one law, Gaussian or not.
    # The nodes whose parameters for a channel make that channel random. Signals that share none
    # are independent, channel by channel.
    sources: frozenset[int] = frozenset()
    node: int = 0  # Where it comes from.

    @property
    def shape(self) -> Shape:
        return (*self.positions, self.channels)


def no_limit(reason: str) -> NotCoveredError:
    return NotCoveredError(
        f"{reason} Without a limit, the network can still be sampled as a TorchModel."
    )


def added_field(default: Any) -> Any:
    """A setting that is printed only where it differs from its default."""
    return dataclasses.field(default=default, repr=False)


class Operation(Layer):
    """Base of the layers that become one node of the graph."""

    _is_source: ClassVar[bool] = False  # It has centred parameters of its own for each channel.
    _noise_per_row: ClassVar[bool] = False  # Equal rows of x have different outputs.

    def __repr__(self) -> str:
        # A stored format: its hash identifies sweep journals and unfinished kernels.
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        shown = [f"{f.name}={value!r}" for f, value in values if f.repr or value != f.default]
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def _mixes_positions(self) -> bool:
        """Whether its variances depend on the covariances between different positions."""
        return False

    def _output(self, *inputs: Signal) -> Signal:
        """Raises an `InputError`, whose message continues "layer 3: ", if the inputs do not fit."""
        raise NotImplementedError(f"{type(self).__name__} has no rule for its output.")


class Fixed(Operation):
    """Base of the operations that have no random weights."""

    def _output(self, *inputs: Signal) -> Signal:
        return inputs[0]


class Call(NamedTuple):
    """A composite layer's request to apply one of its parts."""

    layer: Layer
    inputs: tuple[Signal, ...]
    where: str | None = None  # For messages. None is the next number, and "" the composite's name.


# A composite layer yields its calls, is sent the output of each, and returns its own output.
Wiring: TypeAlias = Generator[Call, Signal, Signal]
