"""Keeps Ctrl-C working during one long call into compiled code."""

import concurrent.futures
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from widelimit._support.blas import one_blas_thread
from widelimit._support.parallel import checkpoint

Outcome = TypeVar("Outcome")

_POLL_SECONDS = 0.1  # The longest that Ctrl-C goes unnoticed.
_THREAD_NAME = "widelimit-solver"


def interruptibly(function: Callable[..., Outcome], *arguments: Any, **options: Any) -> Outcome:
    """Call a function that releases the GIL but cannot be stopped.

    It runs in a daemon thread, with BLAS on one thread. After Ctrl-C it finishes there unobserved,
    or ends with the process.
    """
    future: concurrent.futures.Future[Outcome] = concurrent.futures.Future()

    def run() -> None:
        try:
            with one_blas_thread():
                outcome = function(*arguments, **options)
            future.set_result(outcome)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    while not concurrent.futures.wait([future], _POLL_SECONDS).done:
        checkpoint()
    return future.result()


def exit_if_still_solving(status: int) -> None:
    """A normal exit frees BLAS's buffers under a call that is still running, and so crashes."""
    if any(thread.name == _THREAD_NAME for thread in threading.enumerate()):
        try:
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(status)
