"""Leaves no unfinished file behind when the command is told to end."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from widelimit._support import files

_SHOW_CURSOR = b"\x1b[?25h"


@contextlib.contextmanager
def tidy_termination() -> Iterator[None]:
    """Handles SIGTERM and SIGHUP, unless they are ignored, as under nohup, or already handled."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, _end)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _end(number: int, _: Any) -> None:
    # An exception would wait for the threads, and compiled code that calls Python can swallow it.
    for draft in list(files.drafts):
        files.discard(draft)
    with contextlib.suppress(OSError):
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR)  # A progress bar hides it.
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process survives the default action.
