"""A .npy file in the making, which outlives the process that writes it.

Until it is complete, K.npy is written as K.npy.unfinished. In format 1, that holds:

- 128 bytes of `_HEADER`: the format's name, and the `Progress`. NumPy refuses such a file.
- The array, as little-endian float64 in C order, where a .npy file has it.
- A newline, the settings as JSON, and another newline.

To finish, NumPy's header replaces ours, the file is renamed, and the settings are cut off. They
move to an extended attribute, the receipt, where the file system has those.
"""

import contextlib
import errno
import hashlib
import io
import json
import math
import mmap
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from rich.filesize import decimal

from widelimit._support import files
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, ResourceError
from widelimit._support.locks import locked

Settings: TypeAlias = dict[str, Any]

_SUFFIX = ".unfinished"
_FAMILY = b"widelimit unfinished array "
_FORMAT = _FAMILY + b"1\n"
_HEADER = struct.Struct("<32sQd3d56x")  # Within one sector, so a power cut cannot tear it.
_SETTINGS_BYTES = 2**12  # At most.
_LONGEST_NAME = 255
_RECEIPT = "user.widelimit.settings"


class NoMemoryMapsError(InputError):
    """The file system cannot map files, as with some shared folders."""


class Progress(NamedTuple):
    steps: int = 0
    seconds: float = 0.0
    errors: tuple[float, ...] = (0.0, 0.0, 0.0)  # The worst estimates in those steps.


@contextlib.contextmanager
def open_unfinished(output: Path) -> Iterator["Unfinished"]:
    """The unfinished file of `output`, which no other run can open until the block ends.

    Opening changes nothing in it. A file that this run leaves without finished steps is removed.
    """
    target = files.writable_target(output)
    with contextlib.ExitStack() as holding:
        with files.explained(output):
            path = _beside(target)
            if path.is_symlink() or files.is_stream(path):
                raise _in_the_way(path, output)
            file = holding.enter_context(io.FileIO(path, "r+", opener=_open_or_create))
            # A run that ended since the opening has renamed the file, or removed it.
            if not holding.enter_context(locked(file)) or not _is_at(file, path):
                raise InputError(f"Another run is writing {output}. Wait, or choose another name.")
            unfinished = Unfinished(output, target, file, holding)
        try:
            yield unfinished
        finally:
            if path in files.drafts:
                unfinished.release_on_windows()
                files.discard(path)


class Unfinished:
    """`settings` and `progress` are those on disk. The settings are None if they are missing."""

    def __init__(
        self, output: Path, target: Path, file: io.FileIO, holding: contextlib.ExitStack
    ) -> None:
        self.output, self.path = output, _beside(target)
        self._target, self._file, self._holding = target, file, holding
        self._map: mmap.mmap | None = None
        self._sound = True
        header = file.read(_HEADER.size)
        self.settings, self.progress = self._read_settings(), Progress()
        if header.startswith(_FORMAT) and len(header) == _HEADER.size:
            _, steps, seconds, *errors = _HEADER.unpack(header)
            self.progress = Progress(steps, seconds, tuple(errors))
        elif header.startswith(np.lib.format.MAGIC_PREFIX) and self.settings:
            self.progress = Progress(self.settings["steps"])  # It was only not yet renamed.
        elif header.startswith(_FAMILY) and not header.startswith(_FORMAT):
            raise InputError(
                f"{self.path} has the format of another version of widelimit. Finish it with "
                "that version, or delete it."
            )
        elif not _FORMAT.startswith(header.rstrip(b"\0")):  # A crash can leave less, or zeros.
            raise _in_the_way(self.path, output)
        if self.is_empty:
            files.drafts.add(self.path)

    @property
    def is_empty(self) -> bool:
        return self.settings is None and not self.progress.steps

    def _read_settings(self) -> Settings | None:
        size = self._file.seek(0, os.SEEK_END)
        self._file.seek(max(0, size - _SETTINGS_BYTES))
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            _, line, _ = self._file.readall().rsplit(b"\n", 2)
            settings = json.loads(line)
            if _array_end(settings) + len(line) + 2 == size and type(settings["steps"]) is int:
                return settings
        return None

    def start(self, settings: Settings) -> None:
        """Empties the file for an array of `settings["shape"]`, made in `settings["steps"]`."""
        files.drafts.add(self.path)
        self.settings, self.progress = settings, Progress()
        with files.explained(self.output):
            self._file.truncate(0)
            self._write_progress(self.progress)
            end = _array_end(settings)
            # A disk that reports no size at all is left to refuse for itself.
            if (disk := shutil.disk_usage(self.path)).total and end > disk.free:
                raise ResourceError(
                    f"Cannot write {self.output}: it needs {decimal(end)}, and the disk has "
                    f"{decimal(disk.free)} free. Make room, or choose another path."
                )
            _reserve(self._file, end)
            self._write(end, b"\n" + json.dumps(settings, allow_nan=False).encode() + b"\n")

    def array(self) -> Array:
        """The array, as a memory map."""
        assert self.settings is not None
        end = _array_end(self.settings)
        with files.explained(self.output):
            _reserve(self._file, end)  # A copy of the file may have holes.
            try:
                self._map = mmap.mmap(self._file.fileno(), end)
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise
                raise NoMemoryMapsError(
                    f"The file system of {self.output} has no memory maps, so a run that writes "
                    "there cannot be resumed."
                ) from error
        return np.frombuffer(self._map, "<f8", offset=_HEADER.size).reshape(self.settings["shape"])

    def record(self, progress: Progress) -> None:
        """Notes `progress`, once everything that the array holds so far is on disk."""
        if self._sound:
            self._sync()
            with files.explained(self.output):
                self._write_progress(progress)
            self.progress = progress
            files.drafts.discard(self.path)

    def finish(self) -> None:
        """Replaces the output. The array must be complete, and no longer in use."""
        assert self.settings is not None
        self._sync()
        self._map = None
        header, layout = io.BytesIO(), {"descr": "<f8", "fortran_order": False}
        np.lib.format.write_array_header_1_0(
            header, layout | {"shape": tuple(self.settings["shape"])}
        )
        with files.explained(self.output):
            self._write(0, header.getvalue())
            os.fsync(self._file.fileno())
            self.release_on_windows()
            files.replace(self._target, self.path)
            files.drafts.discard(self.path)
            if self._file.closed:
                os.truncate(self._target, _array_end(self.settings))
            else:
                self._file.truncate(_array_end(self.settings))
                _leave_receipt(self._file.fileno(), self.settings)

    def finished_settings(self) -> Settings | None:
        """Those of the run that wrote the output, if it has its receipt and is unchanged since."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            receipt = json.loads(os.getxattr(self._target, _RECEIPT))  # Only Linux has this call.
            if receipt["format"] == 1 and receipt["stamp"] == _stamp(self._target.stat()):
                return dict(receipt["settings"])
        return None

    def release_on_windows(self) -> None:
        """There an open file can be neither renamed nor removed."""
        if os.name == "nt":
            self._map = None
            self._holding.close()

    def _sync(self) -> None:
        assert self._map is not None
        # After a failure the system may drop the pages, and report success the next time.
        try:
            with files.explained(self.output):
                self._map.flush()
                os.fsync(self._file.fileno())
        except InputError:
            self._sound = False
            raise

    def _write_progress(self, progress: Progress) -> None:
        self._write(0, _HEADER.pack(_FORMAT, progress.steps, progress.seconds, *progress.errors))

    def _write(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        while data:
            data = data[self._file.write(data) :]


def _beside(target: Path) -> Path:
    name = target.name
    if len(os.fsencode(name + _SUFFIX)) > _LONGEST_NAME:
        name = f"{name[:40]}.{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"
    return target.with_name(name + _SUFFIX)


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)


def _is_at(file: io.FileIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _in_the_way(path: Path, output: Path) -> InputError:
    return InputError(
        f"Cannot write {output}: {path} is in the way, and is no unfinished run. "
        "Move it, or choose another name."
    )


def _array_end(settings: Settings) -> int:
    return _HEADER.size + 8 * math.prod(settings["shape"])


def _reserve(file: io.FileIO, size: int) -> None:
    """Claims the disk space now. Through a map, a write that finds the disk full is a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    while (end := file.seek(0, os.SEEK_END)) < size:
        file.write(bytes(min(2**22, size - end)))


def _leave_receipt(descriptor: int, settings: Settings) -> None:
    receipt = {"format": 1, "stamp": _stamp(os.fstat(descriptor)), "settings": settings}
    with contextlib.suppress(OSError, AttributeError):
        os.setxattr(descriptor, _RECEIPT, json.dumps(receipt).encode())


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]
