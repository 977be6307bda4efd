"""A sweep's file: JSON Lines that only grow, so that a rerun can pick up where one stopped."""

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from widelimit._support.errors import InputError
from widelimit._support.files import if_supported, is_at, is_stream
from widelimit._support.locks import locked
from widelimit._support.memory import require_memory
from widelimit._support.results import SCHEMA

Record: TypeAlias = dict[str, Any]

_OPENING = b'{"schema": %d, "settings": {' % SCHEMA
_COPIES_IN_MEMORY = 8


@contextlib.contextmanager
def open_journal(output: str | os.PathLike[str]) -> Iterator["Journal"]:
    """The journal in `output`, which no other sweep can open until the block ends."""
    path = Path(output)
    with contextlib.ExitStack() as stack:
        with _explained(path):
            if is_stream(path):
                raise _unusable(path, "a sweep reads its output back, so give it a regular file")
            file = stack.enter_context(path.open("a+b", buffering=0))
            if not stack.enter_context(locked(file)):
                raise _unusable(path, "another sweep is using it. Wait, or choose another output")
            size = file.seek(0, os.SEEK_END)
            require_memory(_COPIES_IN_MEMORY * size, f"Reading {path}", "Choose another output.")
            file.seek(0)
            contents = file.readall()
        yield (journal := Journal(path, file, contents))
        journal.require_unchanged()


class Journal:
    """The records in a file. Reading changes nothing, so a file that is refused stays whole."""

    def __init__(self, path: Path, file: io.FileIO, contents: bytes) -> None:
        self.path, self._file, self._length = path, file, len(contents)
        self._place = path.absolute()  # A user's model may change the working folder.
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

    def require_settings(self, settings: Record) -> None:
        for record in self.records:
            for name in settings | record["settings"]:
                if (found := record["settings"].get(name)) != (wanted := settings.get(name)):
                    what = "other inputs" if name == "inputs" else f"{name} {found}, not {wanted}"
                    raise self.refusal(f"it was made with {what}", "repeat its settings")

    def refusal(self, reason: str, remedy: str = "") -> InputError:
        return InputError(
            f"Cannot continue the sweep in {self.path}: {reason}. The file is unchanged. "
            f"Choose another output{remedy and f', or {remedy}'}."
        )

    def start_appending(self) -> Callable[[Record], None]:
        """Drops a half-written last line, and returns the function that adds a record."""
        self.require_unchanged()
        with _explained(self.path):
            if self._sound_length < self._length:
                self._file.truncate(self._sound_length)
            self._length = self._sound_length + self._file.write(self._separator)
        return self._append

    def require_unchanged(self) -> None:
        """The lock does not stop a deletion, and some file systems have no locks."""
        with _explained(self.path):
            status = os.fstat(self._file.fileno())
            if not is_at(status, self._place) or status.st_size != self._length:
                raise _unusable(
                    self.path, "it was deleted, moved or changed during the sweep. Run it again"
                )

    def _append(self, record: Record) -> None:
        line = json.dumps({"schema": SCHEMA} | record, allow_nan=False).encode() + b"\n"
        self.require_unchanged()
        self._length += len(line)
        with _explained(self.path):
            while line:
                line = line[self._file.write(line) :]
            with if_supported():
                os.fsync(self._file.fileno())


def _is_cut_off(last: bytes) -> bool:
    """Whether the text after the last line end is the start of a record, and no more than that."""
    if not _OPENING.startswith(last[: len(_OPENING)]):
        return False
    try:
        json.JSONDecoder().raw_decode(last.decode("latin-1"))
    except (ValueError, RecursionError):
        return True
    return False


def _unusable(path: Path, reason: str | None) -> InputError:
    return InputError(f"Cannot keep the sweep in {path}: {reason}.")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unusable(path, error.strerror) from error
