"""Output files that are either complete or untouched."""

import contextlib
import errno
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

from widelimit._support.errors import InputError

# These stand for a stream that is already open, even when it leads to a regular file.
_OPEN_STREAMS = ("/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")

drafts: set[Path] = set()
"""Files in the making that a process must remove if it ends without unwinding."""


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or anything else that a regular file must not replace."""
    return str(path).startswith(_OPEN_STREAMS) or (path.exists() and not path.is_file())


@contextlib.contextmanager
def atomic_output(
    path: str | os.PathLike[str], mode: Literal["w", "wb"] = "w"
) -> Iterator[IO[Any]]:
    """A stream whose contents replace `path` if the block ends without an error.

    Text is UTF-8, with line ends as written. Links are followed; devices and pipes are written
    directly. A path that cannot be written is refused on entry, before the block does its work.
    """
    path = Path(path)
    with explained(path):
        direct = is_stream(path)
    if direct:
        with _CheckedFile(path, "a", path).buffered(mode) as stream:
            yield stream
        return
    target = writable_target(path)
    # Unlike tempfile's private files, this one gets the usual permissions.
    draft = target.parent / f".{target.name[:40]}.{secrets.token_hex(6)}.part"
    drafts.add(draft)
    try:
        file = _CheckedFile(draft, "x", path)
        with file.buffered(mode) as stream:
            yield stream
            stream.flush()
            file.sync()
        with explained(path):
            replace(target, draft)
    finally:
        discard(draft)


def writable_target(path: Path) -> Path:
    """The file that `path` leads to, unless that is read-only."""
    with explained(path):
        target = Path(os.path.realpath(path))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "It is read-only")
    return target


def replace(target: Path, draft: Path) -> None:
    """In one step, and keeping the permissions of an older `target`."""
    if target.exists():
        shutil.copymode(target, draft)
    draft.replace(target)


def discard(draft: Path) -> None:
    with contextlib.suppress(OSError):
        draft.unlink()
    drafts.discard(draft)


class _CheckedFile(io.FileIO):
    """A file whose every failed write raises an error that names `output`."""

    def __init__(self, path: Path, mode: str, output: Path) -> None:
        self.output = output
        with explained(output):
            super().__init__(path, mode)

    def buffered(self, mode: str) -> IO[Any]:
        binary = io.BufferedWriter(self)
        return binary if mode == "wb" else io.TextIOWrapper(binary, "utf-8", newline="")

    def write(self, data: Any) -> int:
        with explained(self.output):
            return super().write(data)

    def sync(self) -> None:
        with explained(self.output):
            os.fsync(super().fileno())

    def fileno(self) -> int:
        # Given a descriptor, NumPy writes through C's buffer, and misses a failure to empty it.
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns the system's errors into refusals to write `path`."""
    try:
        yield
    except BrokenPipeError:  # The reader has had enough, as `head` does. No advice applies.
        raise
    except OSError as error:
        advice = f"{error.strerror}. Choose another path."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = f"{error.strerror}. Make room, or choose another path."
        if error.errno == errno.ENOENT:
            advice = f"the folder {Path(os.path.realpath(path)).parent} does not exist. Create it."
        raise InputError(f"Cannot write {path}: {advice}") from error
