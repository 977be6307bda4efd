"""A .npy file in the making, which outlives the process that writes it.

Until it is complete, K.npy is written as K.npy.unfinished. In format 2, that holds:

- 128 bytes of `_HEADER`: the format's name, and the `Progress`. NumPy refuses such a file.
- The array, as little-endian float64 in C order, where a .npy file has it.
- For each step, 4 bytes: the checksum of its part of the array, or 0 if it is not done. Format 1
  lacks these.
- A newline, the settings as JSON, and another newline.

To finish, NumPy's header replaces ours, the file is renamed, and all that follows the array is cut
off. The settings move to an extended attribute, the receipt, where the file system has those.
"""

import contextlib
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
from numpy.typing import NDArray
from rich.filesize import decimal

from widelimit._support import files
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, ResourceError

Settings: TypeAlias = dict[str, Any]
Checksums: TypeAlias = NDArray[np.uint32]

_SUFFIX = ".unfinished"
_FAMILY = b"widelimit unfinished array "
_FORMAT = _FAMILY + b"2\n"
_READABLE = (_FAMILY + b"1\n", _FORMAT)
CHECKSUM = np.dtype("<u4")
_HEADER = struct.Struct("<32sQd3d56x")  # Within one sector, so a power cut cannot tear it.
_SETTINGS_BYTES = 2**12  # At most.
_LONGEST_NAME = 255  # Bytes, on the usual file systems.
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
    with contextlib.closing(Unfinished(output)) as unfinished:
        unfinished.read()
        yield unfinished


class Unfinished:
    """`settings`, `progress` and `checksums` are those on disk, and empty if they are missing."""

    def __init__(self, output: Path) -> None:
        self.output, self._target = output, files.writable_target(output)
        self.path = _beside(self._target)
        self.settings: Settings = {}
        self.progress, self.checksums = Progress(), np.zeros(0, CHECKSUM)
        self._map: mmap.mmap | None = None
        self._sound = True
        self.file = self._open()

    def _open(self) -> files.LockedFile:
        if os.path.islink(self.path) or files.is_stream(self.path):  # noqa: PTH114  Never raises.
            raise self._in_the_way()
        return files.LockedFile(self.path, "r+", self.output, files.opener_for(self._target))

    def close(self) -> None:
        """A draft holds no work, and is removed."""
        if files.drafts.get(self.path) is self.file.identity:
            self._release_on_windows()
            files.discard(self.path)
        self.file.close()

    def read(self) -> None:
        with files.explained(self.output):
            header, trailer = _ends(self.file)
            self._read_trailer(trailer)
        self.progress = self._progress_in(header)
        if self.is_empty:
            files.drafts[self.path] = self.file.identity

    def _read_trailer(self, trailer: bytes) -> None:
        size = self.file.seek(0, os.SEEK_END)
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            _, line, _ = trailer.rsplit(b"\n", 2)
            settings = json.loads(line)
            between, steps = size - len(line) - 2 - _array_end(settings), settings["steps"]
            if type(steps) is int and between in (0, CHECKSUM.itemsize * steps):
                self.file.seek(_array_end(settings))
                self.checksums = np.frombuffer(self.file.readall()[:between], CHECKSUM)
                self.settings = settings

    def _progress_in(self, header: bytes) -> Progress:
        if header.startswith(_READABLE) and len(header) == _HEADER.size:
            _, steps, seconds, *errors = _HEADER.unpack(header)
            return Progress(steps, seconds, tuple(errors))
        if header.startswith(np.lib.format.MAGIC_PREFIX) and self.settings:
            return Progress(self.settings["steps"])  # It was only not yet renamed.
        # A crash can leave less than a header, or zeros.
        if any(each.startswith(header.rstrip(b"\0")) for each in _READABLE):
            return Progress()
        if header.startswith(_FAMILY) and not header.startswith(_READABLE):
            raise InputError(
                f"{self.path} has the format of another version of widelimit. Finish it with "
                "that version, or delete it."
            )
        raise self._in_the_way()

    @property
    def is_empty(self) -> bool:
        return not self.settings and not self.progress.steps

    def start(self, settings: Settings) -> None:
        """Begins an array of `settings["shape"]`, which is made in `settings["steps"]`."""
        with files.explained(self.output):
            # Without locks another run may still write to this file, so it is never reused.
            self.file.require_in_place()
            self._release_on_windows()
            self.path.unlink()
            self.file.close()
            self.file = self._open()
            files.drafts[self.path] = self.file.identity
            self.settings, self.progress = settings, Progress()
            self._write_progress(self.progress)
            end = _array_end(settings)
            # A disk that reports no size at all is left to refuse for itself.
            with files.if_supported():
                if (disk := shutil.disk_usage(self.path)).total and end > disk.free:
                    raise ResourceError(
                        f"Cannot write {self.output}: it needs {decimal(end)}, and the disk has "
                        f"{decimal(disk.free)} free. Make room, or choose another path."
                    )
            _reserve(self.file, end)
        self.write_trailer(np.zeros(settings["steps"], CHECKSUM))

    def write_trailer(self, checksums: Checksums) -> None:
        """Writes all that follows the array. This also brings format 1 up to date."""
        line = json.dumps(self.settings, allow_nan=False).encode()
        self.file.write_at(_array_end(self.settings), checksums.tobytes() + b"\n" + line + b"\n")
        self.checksums = checksums.copy()

    def array(self) -> Array:
        """The array, as a memory map."""
        end = _array_end(self.settings)
        with files.explained(self.output):
            _reserve(self.file, end)  # A copy of the file may have holes.
        try:
            self._map = mmap.mmap(self.file.descriptor, end)
        except OSError as error:
            raise NoMemoryMapsError(
                f"The system refuses a memory map of {self.output} ({error.strerror}), so a run "
                "that writes there cannot be resumed."
            ) from error
        return np.frombuffer(self._map, "<f8", offset=_HEADER.size).reshape(self.settings["shape"])

    def record(self, progress: Progress, checksums: Checksums) -> None:
        """Notes the steps that are done, once everything that the array holds is on disk."""
        if not self._sound:
            return
        self._sync()
        self.file.require_in_place()
        if len(changed := np.flatnonzero(checksums != self.checksums)):
            offset = _array_end(self.settings) + CHECKSUM.itemsize * int(changed[0])
            self.file.write_at(offset, checksums[changed[0] : changed[-1] + 1].tobytes())
        self._write_progress(progress)
        self.progress, self.checksums = progress, checksums.copy()
        files.drafts.pop(self.path, None)

    def finish(self) -> None:
        """Replaces the output. The array must be complete, and no longer in use."""
        assert self._map is not None
        self._sync()
        layout = {"descr": "<f8", "fortran_order": False, "shape": tuple(self.settings["shape"])}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), layout)
        with files.explained(self.output):
            self.file.require_in_place()
            self.file.write_at(0, header.getvalue())
            self._sync()
            if files.copy_permissions(self._target, self.path):
                return self._rename(_array_end(self.settings))
        # The output is private, and this older file cannot be made so. A new file can.
        with files.atomic_output(self.output, "wb") as stream:
            stream.write(memoryview(self._map)[: _array_end(self.settings)])
        files.drafts[self.path] = self.file.identity  # So that it goes when it is closed.

    def _rename(self, size: int) -> None:
        """A rename takes whatever has the name by then, so the file is checked under another."""
        aside, own = files.private_name(self._target), _ends(self.file)
        self._release_on_windows()
        try:
            self.path.rename(aside)
            with io.FileIO(aside) as moved:  # Some file systems give a renamed file a new identity.
                if _ends(moved) != own:
                    raise self.file.taken_away()
            aside.replace(self._target)
        finally:
            if aside.exists():
                aside.rename(self.path)
        self._map = None
        files.drafts.pop(self.path, None)
        # NumPy ignores whatever follows the array, and only Linux has extended attributes.
        with contextlib.suppress(OSError, AttributeError):
            if self.file.closed:
                os.truncate(self._target, size)
            else:
                self.file.truncate(size)
                stamp = _stamp(self.file.descriptor)
                receipt = {"format": 1, "stamp": stamp, "settings": self.settings}
                os.setxattr(self.file.descriptor, _RECEIPT, json.dumps(receipt).encode())

    def finished_settings(self) -> Settings | None:
        """Those of the run that wrote the output, if it has its receipt and is unchanged since."""
        with (
            contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError),
            io.FileIO(self._target) as output,
        ):
            receipt = json.loads(os.getxattr(output.fileno(), _RECEIPT))  # Only Linux has this.
            if receipt["format"] == 1 and receipt["stamp"] == _stamp(output.fileno()):
                return dict(receipt["settings"])
        return None

    def _in_the_way(self) -> InputError:
        return InputError(
            f"Cannot write {self.output}: {self.path} is in the way, and is no unfinished run. "
            "Move it, or choose another name."
        )

    def _release_on_windows(self) -> None:
        """There an open file can be neither renamed nor removed."""
        if os.name == "nt":
            self._map = None
            self.file.close()

    def _sync(self) -> None:
        assert self._map is not None
        # After a failure the system may drop the pages, and report success the next time.
        try:
            with files.explained(self.output), files.if_supported():
                self._map.flush()
            self.file.sync()
        except InputError:
            self._sound = False
            raise

    def _write_progress(self, progress: Progress) -> None:
        steps, seconds, errors = progress
        self.file.write_at(0, _HEADER.pack(_FORMAT, steps, seconds, *errors))


def _beside(target: Path) -> Path:
    name = target.name
    if len(os.fsencode(name + _SUFFIX)) > _LONGEST_NAME:
        name = f"{name[:40]}.{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"
    return target.with_name(name + _SUFFIX)


def _ends(file: io.FileIO) -> tuple[bytes, bytes]:
    """The header and the settings, which tell a complete array from any other."""
    file.seek(0)
    header = file.read(_HEADER.size)
    file.seek(max(0, file.seek(0, os.SEEK_END) - _SETTINGS_BYTES))
    return header, file.readall()


def _array_end(settings: Settings) -> int:
    return _HEADER.size + 8 * math.prod(settings["shape"])


def _reserve(file: files.LockedFile, size: int) -> None:
    """Claims the disk space now. Through a map, a write that finds the disk full is a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        with files.if_supported():
            return os.posix_fallocate(file.descriptor, 0, size)
    while (end := file.seek(0, os.SEEK_END)) < size:
        file.write(bytes(min(2**22, size - end)))


def _stamp(descriptor: int) -> list[int]:
    status = os.fstat(descriptor)
    return [status.st_size, status.st_mtime_ns]
