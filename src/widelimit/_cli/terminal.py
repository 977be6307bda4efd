"""Results on standard output, and notices on standard error.

Either stream may be closed, full, no longer read, or written to by users' code.
"""

import contextlib
import errno
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from widelimit._support import files
from widelimit._support.errors import InputError

_READER_LEFT = 1
_TEXT: Any = {"encoding": "utf-8", "errors": "backslashreplace"}
_STDOUT, _STDERR = 1, 2
_STDOUT_PATHS = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, since a terminal would obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def notice(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def console() -> Any:
    from rich.console import Console

    class PlainConsole(Console):
        def render_str(self, text: str, **options: Any) -> Any:
            return super().render_str(printable(text), **options)

    return PlainConsole(file=results(), markup=False, highlight=False, emoji=False)


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    """Says why a first run is slow. numba sends this event only when its cache has no answer."""
    from numba.core import event

    class FirstCompilation(event.Listener):
        announced = False

        def on_start(self, _: Any) -> None:
            if not self.announced:
                self.announced = True
                notice("Compiling for this machine. Later runs reuse the result, and are quicker.")

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", FirstCompilation()):
        yield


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


_results: list[Any] = []  # The stream of each command that is running.


def results() -> Any:
    """Where a command prints its results. `sys.stdout` may lead elsewhere."""
    return _results[-1] if _results else sys.stdout


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    _replace_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(**_TEXT)
    _results.append(_Results(sys.stdout))
    notices: Any = _Notices(sys.stderr)
    with contextlib.redirect_stdout(results()), contextlib.redirect_stderr(notices):
        try:
            yield
        finally:
            # After an error, a second one would add nothing.
            _Notices(_results.pop().stream).flush()


@contextlib.contextmanager
def reserved_stdout(for_good: bool) -> Iterator[None]:
    """Whatever else is written to standard output, by Python or by C, goes to standard error.

    C's buffers and `atexit` still write as the process ends, hence `for_good`.
    """
    ours, original = results(), results().stream
    with contextlib.ExitStack() as restore:
        ours.flush()
        duplicate = restore.enter_context(open(os.dup(_STDOUT), "w", **_TEXT))  # noqa: PTH123
        with contextlib.suppress(io.UnsupportedOperation):  # A caller may keep results in memory.
            if original.fileno() == _STDOUT:
                ours.stream = duplicate
                restore.callback(setattr, ours, "stream", original)
        if not for_good:
            restore.callback(os.dup2, duplicate.fileno(), _STDOUT)
        restore.callback(_Notices(original).flush)
        restore.callback(_Notices(duplicate).flush)
        os.dup2(_STDERR, _STDOUT)
        restore.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield
        ours.flush()


def redirected(output: Path) -> Path:
    """`output`, or if that names standard output, where `reserved_stdout` has moved it."""
    names = {str(output), str(output.readlink() if os.path.islink(output) else output)}  # noqa: PTH114
    if names.isdisjoint(_STDOUT_PATHS) or sys.stdout is results():
        return output
    return Path(f"/dev/fd/{results().fileno()}")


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
