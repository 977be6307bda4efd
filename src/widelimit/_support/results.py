"""The base of result classes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from widelimit.stored import stored_by_name

SCHEMA = 1  # The version of every JSON format that the package writes.


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A frozen record that converts to strict JSON."""

    def to_dict(self) -> dict[str, Any]:
        """The public fields as plain Python values. Infinity becomes None, as JSON has none."""
        return {
            field.name: plain(getattr(self, field.name))
            for field in dataclasses.fields(self)
            if not field.name.startswith("_")
        }


def plain(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
