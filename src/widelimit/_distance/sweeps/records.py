"""Turns a sweep's stored records back into results, checking each field against its type."""

import dataclasses
import functools
import math
import reprlib
import sys
import types
import typing
from typing import Any, TypeVar

from widelimit._distance.sweeps.journal import Journal
from widelimit._support.estimate import stored_kind
from widelimit._support.results import Result

Point = TypeVar("Point", bound=Result)

# JSON has no infinity, so these fields store it as null.
_UNBOUNDED = ("distance.upper", "bound.trivial", "bound.relative")
_WANTED = {float: "a finite number", int: "a whole number", str: "text", bool: "true or false"}
_field_types = functools.cache(typing.get_type_hints)


class _Damaged(Exception):
    def __init__(self, name: str, value: Any, wanted: str) -> None:
        super().__init__(f"{name} is {'null' if value is None else reprlib.repr(value)}, {wanted}")


def stored_seed(journal: Journal) -> int:
    """The seed of a journal that has records."""
    seed = journal.records[0]["settings"].get("seed")
    if type(seed) is not int or seed < 0:
        raise journal.refusal("the seed in record 1 is damaged")
    return seed


def stored_points(journal: Journal, kind: type[Point]) -> list[Point]:
    points = []
    for number, record in enumerate(journal.records, 1):
        try:
            points.append(_result(kind, _with_kind(record), ""))
        except _Damaged as error:
            raise journal.refusal(f"record {number} is damaged ({error})") from None
    return points


def _with_kind(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 of the package stored no kind. A damaged record is left for `_result` to name."""
    match record.get("distance"):
        case {"method": str(method), "lower": int(lower) | float(lower)}:
            return record | {"distance": {"kind": stored_kind(method, lower)} | record["distance"]}
    return record


def _result(kind: Any, record: dict[str, Any], prefix: str) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        name = prefix + field.name
        if field.name in record:
            values[field.name] = _value(_field_types(kind)[field.name], record[field.name], name)
        elif field.default is dataclasses.MISSING:
            raise _Damaged(prefix[:-1] or "it", record, f"with no {field.name}")
    return kind(**values)


def _value(kind: Any, value: Any, name: str) -> Any:
    if value is None and name in _UNBOUNDED:
        return math.inf
    if isinstance(kind, types.UnionType):  # Always `something | None`.
        return None if value is None else _value(typing.get_args(kind)[0], value, name)
    if typing.get_origin(kind) is typing.Literal:
        if value not in typing.get_args(kind):
            raise _Damaged(name, value, f"not one of {', '.join(typing.get_args(kind))}")
        return value
    if dataclasses.is_dataclass(kind):
        if not isinstance(value, dict):
            raise _Damaged(name, value, "not an object")
        return _result(kind, value, f"{name}.")
    if typing.get_origin(kind) is tuple:
        items = typing.get_args(kind)
        if not isinstance(value, list) or (... not in items and len(value) != len(items)):
            raise _Damaged(name, value, "not a list of the right length")
        return tuple(_value(items[0], each, f"an entry of {name}") for each in value)
    is_finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
    if not (is_finite if kind is float else type(value) is kind):
        raise _Damaged(name, value, f"not {_WANTED[kind]}")
    if name.endswith(".value") and value < 0:
        raise _Damaged(name, value, "below 0")
    return value
