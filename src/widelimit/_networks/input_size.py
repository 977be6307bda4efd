"""The size of input that a converted module's weights were made for.

It is a check on x, and no part of the network's function. So it is left out wherever networks are
printed or compared, and their journals do not depend on it.
"""

import math
from typing import Any, Literal, NamedTuple, TypeVar

from widelimit._support.errors import InputError
from widelimit.stored import stored_by_name

Sized = TypeVar("Sized")


@stored_by_name
class InputSize(NamedTuple):
    """What is fixed of one input's shape: its last axis, all other axes together, or all axes."""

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


def with_input_size(layer: Sized, size: InputSize | None) -> Sized:
    """Sets it on a `layer` that was just made."""
    if size:
        vars(layer)["_input_size"] = size
    return layer
