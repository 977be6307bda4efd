"""Output files: some are either complete or untouched, and a later run continues the others."""

import contextlib
import errno
import io
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

from widelimit._support.errors import InputError

Opener: TypeAlias = Callable[[str, int], int]

# These stand for a stream that is already open, even when it leads to a regular file.
_OPEN_STREAMS = ("/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")

# With these errors a file system declines a call, as network and shared folders do. Nothing failed.
_DECLINED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}
_DECLINED |= {errno.ENODEV, errno.EPERM, errno.EACCES}

drafts: dict[Path, os.stat_result | None] = {}
"""Files in the making that a process must remove if it ends without unwinding.

Where another run may reuse the name, the value identifies our own file.
"""

_held: set["LockedFile"] = set()


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or anything else that a regular file must not replace."""
    exists = os.path.exists(path)  # noqa: PTH110  Never raises.
    return str(path).startswith(_OPEN_STREAMS) or (exists and not path.is_file())


@contextlib.contextmanager
def atomic_output(
    path: str | os.PathLike[str], mode: Literal["w", "wb"] = "w"
) -> Iterator[IO[Any]]:
    """A stream whose contents replace `path` if the block ends without an error.

    Text is UTF-8, with line ends as written. Links are followed; devices and pipes are written
    directly. A path that cannot be written is refused on entry, before the block does its work.
    """
    path = Path(path)
    if is_stream(path):
        with OutputFile(path, "a", path).buffered(mode) as stream:
            yield stream
        return
    target = writable_target(path)
    draft = private_name(target)
    drafts[draft] = None
    try:
        file = OutputFile(draft, "x", path, opener_for(target))
        with file.buffered(mode) as stream:
            yield stream
            stream.flush()
            file.sync()
        with explained(path):
            copy_permissions(target, draft)
            draft.replace(target)
    finally:
        discard(draft)


def writable_target(path: Path) -> Path:
    """The file that `path` leads to, unless that is read-only."""
    with explained(path):
        target = Path(os.path.realpath(path))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "It is read-only")
    return target


def private_name(target: Path) -> Path:
    """A name beside `target` that no other run uses."""
    return target.parent / f".{target.name[:40]}.{secrets.token_hex(6)}.part"


def opener_for(target: Path) -> Opener:
    """Creates files that nobody can read who cannot read `target`, so that no chmod is needed."""

    def opener(path: str, flags: int) -> int:
        mode = _for_any_group(target.stat().st_mode) | 0o600 if target.exists() else 0o666
        return os.open(path, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), mode)

    return opener


def copy_permissions(target: Path, draft: Path) -> bool:
    """Gives `draft` the owner and mode of an older `target`, as far as the file system allows.

    Returns False if that leaves `draft` readable by more people than `target`.
    """
    if not target.exists():
        return True
    old, new = target.stat(), draft.stat()
    if new.st_gid != old.st_gid:
        with contextlib.suppress(OSError):
            os.chown(draft, -1, old.st_gid)
    same_group = draft.stat().st_gid == old.st_gid
    mode = stat.S_IMODE(old.st_mode) if same_group else _for_any_group(old.st_mode)
    with contextlib.suppress(OSError):
        draft.chmod(mode)
    if new.st_uid != old.st_uid:
        with contextlib.suppress(OSError):
            os.chown(draft, old.st_uid, -1)
    return not draft.stat().st_mode & ~mode & (stat.S_IRGRP | stat.S_IROTH)


def _for_any_group(mode: int) -> int:
    """`mode`, with only those rights for the group and for others that both of them have."""
    shared = mode & mode >> 3 & stat.S_IRWXO
    return mode & stat.S_IRWXU | shared << 3 | shared


def is_at(status: os.stat_result, path: Path) -> bool:
    """Whether `path` still leads to the open file that has this `status`."""
    try:
        return os.path.samestat(status, path.stat())
    except FileNotFoundError:
        return False


def discard(draft: Path) -> None:
    with contextlib.suppress(OSError):
        if (own := drafts.get(draft)) is None or is_at(own, draft):
            draft.unlink()
    drafts.pop(draft, None)


@contextlib.contextmanager
def if_supported() -> Iterator[None]:
    """Skips the rest of the block if the file system declines a call. Real failures are raised."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DECLINED:
            raise


class OutputFile(io.FileIO):
    """A file whose every failed write raises an error that names `output`."""

    def __init__(self, path: Path, mode: str, output: Path, opener: Opener | None = None) -> None:
        self.output = output
        with explained(output):
            super().__init__(path, mode, opener=opener)
        self.descriptor = super().fileno()

    def buffered(self, mode: str) -> IO[Any]:
        binary = io.BufferedWriter(self)
        return binary if mode == "wb" else io.TextIOWrapper(binary, "utf-8", newline="")

    def write(self, data: Any) -> int:
        with explained(self.output):
            return super().write(data)

    def sync(self) -> None:
        with explained(self.output), if_supported():
            os.fsync(self.descriptor)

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
        folder = Path(os.path.realpath(path)).parent
        if error.errno == errno.ENOENT and not folder.exists():
            advice = f"the folder {folder} does not exist. Create it."
        raise InputError(f"Cannot write {path}: {advice}") from error


class LockedFile(OutputFile):
    """A file with one writer at a time, by the system's lock, which ends with its process.

    The lock does not stop a deletion, after which another run may take the name, and some file
    systems have no locks. So a run checks `is_in_place` before it records, renames or removes.
    """

    def __init__(self, path: Path, mode: str, output: Path, opener: Opener | None = None) -> None:
        import filelock

        super().__init__(path, mode, output, opener)
        self._place = path.absolute()  # A user's model may change the working folder.
        self.identity, is_free = os.fstat(self.descriptor), True
        _held.add(self)
        with contextlib.suppress(OSError):  # A file system without locks must stay usable.
            is_free = filelock.lock_descriptor(self.descriptor, blocking=False)
        # A run that ended since the opening has renamed the file, or removed it.
        if not is_free or not self.is_in_place:
            self.close()
            raise InputError(f"Another run is writing {output}. Wait, or choose another name.")

    def close(self) -> None:
        if self in _held:
            import filelock

            _held.remove(self)
            with contextlib.suppress(OSError):  # Closing the file frees it too.
                filelock.unlock_descriptor(self.descriptor)
        super().close()

    @property
    def is_in_place(self) -> bool:
        with explained(self.output):
            return is_at(self.identity, self._place)

    def require_in_place(self) -> None:
        if not self.is_in_place:
            raise self.taken_away()

    def taken_away(self) -> InputError:
        return InputError(
            f"Cannot write {self.output}: {self._place.name} was deleted, moved or changed during "
            "the run. Unless another run has taken over, start it again."
        )

    def write_at(self, offset: int, data: bytes) -> None:
        self.seek(offset)
        while data:
            data = data[self.write(data) :]


def _close_inherited() -> None:
    """A forked worker shares its parent's locks, and would keep them if the parent were killed."""
    while _held:
        _held.pop().close()  # It is no longer held, so this leaves the parent's lock in force.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
