"""A sweep's file: JSON Lines that only grow, so that a rerun can pick up where one stopped."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from widelimit._support.errors import InputError
from widelimit._support.results import SCHEMA

Record: TypeAlias = dict[str, Any]

_OPENING = b'{"schema":'


class Journal:
    """The records in a file. Reading changes nothing, so a file that is refused stays whole."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        with self._explained():
            contents = self.path.read_bytes() if self.path.exists() else b""
        *lines, last = contents.split(b"\n")
        self.records = [
            self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()
        ]
        self._sound_length, self._separator = len(contents), b""
        if _is_cut_off(last, after_records=bool(self.records)):
            self._sound_length -= len(last)
        elif last:
            self.records.append(self._parse(last, len(lines) + 1))
            self._separator = b"\n"

    def _parse(self, line: bytes, number: int) -> Record:
        record = _loaded(line)
        if not isinstance(record, dict) or not isinstance(record.get("schema"), int):
            raise self.refusal(f"line {number} is not the record of a sweep")
        if record["schema"] != SCHEMA:
            raise self.refusal(f"it has schema {record['schema']}, and this version reads {SCHEMA}")
        if not isinstance(record.get("settings"), dict):
            raise self.refusal(f"line {number} is not the record of a sweep")
        return record

    def require_settings(self, settings: Record) -> None:
        for record in self.records:
            for name, wanted in settings.items():
                if (found := record["settings"].get(name)) != wanted:
                    what = "other inputs" if name == "inputs" else f"{name} {found}, not {wanted}"
                    raise self.refusal(f"it was made with {what}")

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"Cannot continue the sweep in {self.path}: {reason}. The file is unchanged. "
            "Choose another output, or repeat the settings that made it."
        )

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Record], None]]:
        """Drops a half-written last line, and yields the function that adds a record."""
        with contextlib.ExitStack() as stack:
            with self._explained():
                stream = stack.enter_context(self.path.open("ab"))
                stream.truncate(self._sound_length)
                stream.write(self._separator)

            def append(record: Record) -> None:
                line = json.dumps({"schema": SCHEMA} | record, allow_nan=False)
                with self._explained():
                    stream.write(line.encode() + b"\n")
                    stream.flush()
                    os.fsync(stream.fileno())

            yield append

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot keep the sweep in {self.path}: {error.strerror}.") from error


def _loaded(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _is_cut_off(last: bytes, after_records: bool) -> bool:
    """Whether the text after the last line end is what a killed sweep leaves."""
    ours = after_records or _OPENING.startswith(last[: len(_OPENING)])
    return ours and _loaded(last) is None
