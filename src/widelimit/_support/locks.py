"""The system's lock on an open file. It needs no second file, and it ends with its process."""

import contextlib
import io
import os
from collections.abc import Iterator

_held: set[io.FileIO] = set()


@contextlib.contextmanager
def locked(file: io.FileIO) -> Iterator[bool]:
    """Yields False at once if another thread or process has the file."""
    import filelock

    def unlock() -> None:
        with contextlib.suppress(OSError):  # Closing the file frees it too.
            filelock.unlock_descriptor(file.fileno())

    with contextlib.ExitStack() as stack:
        _held.add(file)
        stack.callback(_held.discard, file)
        try:
            if free := filelock.lock_descriptor(file.fileno(), blocking=False):
                stack.callback(unlock)
        except OSError:  # Some network file systems have no locks, and must stay usable.
            free = True
        yield free


def _close_inherited() -> None:
    """A forked worker shares its parent's locks, and would keep them if the parent were killed."""
    while _held:
        _held.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
