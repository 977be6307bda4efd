"""Holds BLAS to one thread while our own threads work."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  SciPy brings a BLAS of its own, which must be found too.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """The limit is process-wide, so the first caller sets it and the last one lifts it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.limiter: Any = None

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        with self.lock:
            if not self.holders:
                self.limiter = _controller().limit(limits=1)
            self.holders += 1
        try:
            yield
        finally:
            with self.lock:
                self.holders -= 1
                if not self.holders:
                    self.limiter.restore_original_limits()


_limit = _SharedLimit()


def _forget_other_threads() -> None:
    global _limit
    _limit = _SharedLimit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def one_blas_thread() -> contextlib.AbstractContextManager[None]:
    return _limit.hold()
