"""Standard streams that are closed, full, or no longer read."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

from widelimit._support import files
from widelimit._support.errors import InputError

_READER_LEFT = 1


class _Notices:
    """A stream that discards everything after a failed write. No work is lost for a notice."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, action: Any, *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.failure = self.failure or error
            # Python flushes the stream again at exit, and would complain if that failed.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.stream.fileno())


class _Results(_Notices):
    """Here a failed write ends the command, but only once its output files are complete."""

    def _attempt(self, action: Any, *arguments: str) -> None:
        super()._attempt(action, *arguments)
        if self.failure and not files.drafts:
            if isinstance(self.failure, BrokenPipeError):
                raise SystemExit(_READER_LEFT)
            reason = "it is closed" if self.failure.errno == errno.EBADF else self.failure.strerror
            raise InputError(f"Cannot write to standard output: {reason}.")


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    _replace_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    results: Any = _Results(sys.stdout)
    notices: Any = _Notices(sys.stderr)
    with contextlib.redirect_stdout(results), contextlib.redirect_stderr(notices):
        try:
            yield
        finally:
            _Notices(results.stream).flush()  # After an error, a second one would add nothing.


def _replace_closed_streams() -> None:
    """Otherwise an output file would get a closed stream's descriptor, and with it the notices.

    Each stand-in takes the lowest free descriptor, which is its own. Standard output's is
    read-only, so that writing results still fails.
    """
    for name, access, mode in (
        ("stdin", os.O_RDONLY, "r"),
        ("stdout", os.O_RDONLY, "w"),
        ("stderr", os.O_WRONLY, "w"),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, access), mode))
