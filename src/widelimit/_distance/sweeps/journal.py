"""A sweep's file: JSON Lines that only grow, so that a rerun can pick up where one stopped."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import reprlib
import sys
import types
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from widelimit._support.errors import InputError
from widelimit._support.estimate import stored_kind
from widelimit._support.files import LockedFile, explained, is_stream
from widelimit._support.memory import require_memory
from widelimit._support.results import SCHEMA, Result

Record: TypeAlias = dict[str, Any]
Point = TypeVar("Point", bound=Result)

_OPENING = b'{"schema": %d, "settings": {' % SCHEMA
_COPIES_IN_MEMORY = 8
# JSON has no infinity, so these fields store it as null.
_UNBOUNDED = ("distance.upper", "bound.trivial", "bound.relative", "loss")
_WANTED = {float: "a finite number", int: "a whole number", str: "text", bool: "true or false"}
_field_types = functools.cache(typing.get_type_hints)


@contextlib.contextmanager
def open_journal(output: str | os.PathLike[str]) -> Iterator["Journal"]:
    """The journal in `output`, which no other sweep can open until the block ends."""
    if is_stream(path := Path(output)):
        raise InputError(f"Cannot write {path}: a sweep reads it back, so give a regular file.")
    with LockedFile(path, "a+", path) as file:
        yield (journal := Journal(file))
        journal.require_unchanged()


class Journal:
    """The records in a file. Reading changes nothing, so a file that is refused stays whole."""

    def __init__(self, file: LockedFile) -> None:
        self.path, size = file.output, file.identity.st_size
        require_memory(_COPIES_IN_MEMORY * size, f"Reading {self.path}", "Choose another output.")
        with explained(self.path):
            file.seek(0)
            contents = file.readall()
        self._file, self._length = file, len(contents)
        *lines, last = contents.split(b"\n")
        self.records = [
            self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()
        ]
        self._sound_length, self._separator = len(contents), b""
        # A power cut can leave zeros in place of the last bytes written.
        if _is_cut_off(last.rstrip(b"\0 \t\r") if self.records else last):
            self._sound_length -= len(last)
        else:
            self.records.append(self._parse(last, len(lines) + 1))
            self._separator = b"\n"

    def _parse(self, line: bytes, number: int) -> Record:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and type(schema := record.get("schema")) is int:
            if schema != SCHEMA:
                raise self.refusal(f"it has schema {schema}, and this version reads {SCHEMA}")
            if isinstance(record.get("settings"), dict):
                return record
        raise self.refusal(f"line {number} is not the record of a sweep")

    def seed(self) -> int:
        """That of a journal that has records."""
        seed = self.records[0]["settings"].get("seed")
        if type(seed) is not int or seed < 0:
            raise self.refusal("the seed in record 1 is damaged")
        return seed

    def points(self, kind: type[Point], settings: Record) -> list[Point]:
        """The records as results. All must have been made with these `settings`."""
        points = []
        for number, record in enumerate(self.records, 1):
            for name in settings | record["settings"]:
                if (found := record["settings"].get(name)) != (wanted := settings.get(name)):
                    what = "other inputs" if name == "inputs" else f"{name} {found}, not {wanted}"
                    raise self.refusal(f"it was made with {what}", "repeat its settings")
            try:
                points.append(_result(kind, _with_kind(record), ""))
            except _Damaged as error:
                raise self.refusal(f"record {number} is damaged ({error})") from None
        return points

    def refusal(self, reason: str, remedy: str = "") -> InputError:
        return InputError(
            f"Cannot continue the sweep in {self.path}: {reason}. The file is unchanged. "
            f"Choose another output{remedy and f', or {remedy}'}."
        )

    def start_appending(self) -> Callable[[Record], None]:
        """Drops a half-written last line, and returns the function that adds a record."""
        self.require_unchanged()
        if self._sound_length < self._length:
            with explained(self.path):
                self._length = self._file.truncate(self._sound_length)
        self._write(self._separator)
        return self._append

    def require_unchanged(self) -> None:
        if not self._file.is_in_place or self._file.seek(0, os.SEEK_END) != self._length:
            raise self._file.taken_away()

    def _append(self, record: Record) -> None:
        self.require_unchanged()
        self._write(json.dumps({"schema": SCHEMA} | record, allow_nan=False).encode() + b"\n")
        self._file.sync()

    def _write(self, data: bytes) -> None:
        self._file.write_at(self._length, data)
        self._length += len(data)


def _is_cut_off(last: bytes) -> bool:
    """Whether the text after the last line end is the start of a record, and no more than that."""
    if not _OPENING.startswith(last[: len(_OPENING)]):
        return False
    try:
        json.JSONDecoder().raw_decode(last.decode("latin-1"))
    except (ValueError, RecursionError):
        return True
    return False


class _Damaged(Exception):
    def __init__(self, name: str, value: Any, wanted: str) -> None:
        super().__init__(f"{name} is {'null' if value is None else reprlib.repr(value)}, {wanted}")


def _with_kind(record: Record) -> Record:
    """Version 1 of the package stored no kind. A damaged record is left for `_result` to name."""
    match record.get("distance"):
        case {"method": str(method), "lower": int(lower) | float(lower)}:
            return record | {"distance": {"kind": stored_kind(method, lower)} | record["distance"]}
    return record


def _result(kind: Any, record: Record, prefix: str) -> Any:
    """The dataclass `kind`, with each field checked against its type."""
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
