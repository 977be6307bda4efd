"""The bases of all layers."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, cast

from widelimit._support.errors import InputError
from widelimit._support.results import Result, plain
from widelimit.stored import stored_by_name

Value = TypeVar("Value")


@stored_by_name
class InputSize(NamedTuple):
    """The size of input that a converted module's weights were made for.

    It fixes one input's last axis, all other axes together, or all axes. It is a check on x, and no
    part of the network's function. So it is left out wherever networks are printed or compared, and
    their journals do not depend on it.
    """

    of: Literal["features", "positions", "values", "shape"]
    size: Any

    def check(self, shape: tuple[int, ...]) -> None:
        found = {
            "features": shape[-1],
            "positions": math.prod(shape[:-1]),
            "values": math.prod(shape),
            "shape": shape,
        }[self.of]
        if found != self.size:
            wanted = f"shape {self.size}" if self.of == "shape" else f"{self.size:,} {self.of}"
            raise InputError(
                f"x does not fit the network, which takes {wanted} but gets the shape {shape}. "
                "Give x the size that the module takes: one input in each row, features last."
            )


def with_input_size(layer: Value, size: InputSize | None) -> Value:
    """Sets it on a `layer` that was just made."""
    if size:
        vars(layer)["_input_size"] = size
    return layer


@dataclasses.dataclass(frozen=True)
class Layer(Result):
    """Base of all layers."""

    _input_size: ClassVar[InputSize | None] = None  # See `with_input_size`.

    def to_dict(self) -> dict[str, Any]:
        """The layer's type and settings as plain Python values."""
        return {"type": type(self).__name__} | super().to_dict()


@stored_by_name
class Shell(NamedTuple):
    """A `Composite` without its parts."""

    kind: type["Composite"]
    size: int
    settings: dict[str, Any]
    input_size: InputSize | None = None

    def filled(self, parts: Sequence[Layer]) -> "Composite":
        composite = object.__new__(self.kind)
        vars(composite).update({self.kind._parts_field: tuple(parts)} | self.settings)
        return with_input_size(composite, self.input_size)


class Composite(Layer):
    """Base of the layers that hold others.

    A network that was grown as Sequential(net, layer) nests as deep as it is long. So printing,
    comparing and pickling go through a flat outline, and never recurse.
    """

    _parts_field: ClassVar[str] = "parts"

    def _hold(self, parts: tuple[Any, ...]) -> None:
        name = type(self).__name__
        if not parts:
            raise InputError(f"{name} needs at least one layer.")
        for position, part in enumerate(parts, 1):
            if not isinstance(part, Layer):
                raise InputError(
                    f"Argument {position} of {name} is {part!r}, not a layer. Pass layers one by "
                    f"one, as in {name}(Nonlinearity('relu'), Dense(64)), or unpack a list with *."
                )
        vars(self)[self._parts_field] = parts

    def _wire(self, signal: Any) -> Any:
        """The `Wiring` that takes `signal` through the parts."""
        raise NotImplementedError(f"{type(self).__name__} has no wiring.")

    def to_dict(self) -> dict[str, Any]:
        """The layer's type, parts and settings as plain Python values."""

        def join(shell: Shell, parts: list[Any]) -> dict[str, Any]:
            head = {"type": shell.kind.__name__, shell.kind._parts_field: parts}
            return head | plain(shell.settings)

        return fold(outline(self), plain, join)

    def __repr__(self) -> str:
        # A stored format: its hash identifies sweep journals and unfinished kernels.
        def join(shell: Shell, parts: list[Any]) -> str:
            if hasattr(shell.kind, "_call"):  # Its constructor makes its parts from settings.
                return shell.kind._call(shell.filled(parts))
            settings = [f"{name}={value!r}" for name, value in shell.settings.items() if value]
            return f"{shell.kind.__name__}({', '.join([*map(str, parts), *settings])})"

        return str(fold(outline(self), lambda layer: cast(Any, layer), join))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Composite) and _compared(self) == _compared(other)

    def __hash__(self) -> int:
        return hash(tuple(each for each in outline(self) if isinstance(each, Layer)))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_outline, (outline(self),)


def outline(layer: Layer) -> list[Layer | Shell]:
    """Every layer within `layer`, in order, with each composite after its parts."""
    pending: list[Layer] = [layer]
    entries: list[Layer | Shell] = []
    while pending:
        if isinstance(layer := pending.pop(), Composite):
            settings = dict(vars(layer))
            pending.extend(parts := settings.pop(layer._parts_field))
            input_size = settings.pop("_input_size", None)
            entries.append(Shell(type(layer), len(parts), settings, input_size))
        else:
            entries.append(layer)
    return entries[::-1]


def _compared(layer: Layer) -> list[Layer | Shell]:
    """The outline without its input sizes, which are only checks."""
    entries = outline(layer)
    return [each._replace(input_size=None) if isinstance(each, Shell) else each for each in entries]


def fold(
    entries: list[Layer | Shell],
    single: Callable[[Layer], Value],
    join: Callable[[Shell, list[Value]], Value],
) -> Value:
    """The value of an outline, from that of each `single` layer and a rule to `join` parts."""
    values: list[Value] = []
    for entry in entries:
        if isinstance(entry, Shell):
            values[-entry.size :] = [join(entry, values[-entry.size :])]
        else:
            values.append(single(entry))
    return values[0]


def from_outline(entries: list[Layer | Shell]) -> Layer:
    """Pickles know this function by its name."""
    return fold(entries, lambda layer: layer, Shell.filled)
