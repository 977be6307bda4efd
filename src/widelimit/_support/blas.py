"""Holds BLAS to one thread, because its rounding depends on the number of threads.

A build keeps its thread count either for the process (OpenBLAS with pthreads) or for each thread
(MKL, OpenMP). So every thread that computes takes the limit. It restores its own counts when it
leaves, and the last thread to leave restores those of the process.
"""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import threadpoolctl


@dataclasses.dataclass(eq=False)
class _Library:
    get: Callable[[], int | None]
    set: Callable[[int], Any]

    @functools.cached_property
    def is_process_wide(self) -> bool:
        """Whether a limit that another thread sets shows here. Ask while the count is above 1.

        The answer depends on the build, the platform and the version of threadpoolctl.
        """
        other = threading.Thread(target=self.set, args=(1,))
        other.start()
        other.join()
        return self.get() == 1


def _library(found: Any) -> _Library:
    on_openmp = found.internal_api == "openblas" and found.threading_layer == "openmp"
    if on_openmp and hasattr(getattr(found, "dynlib", None), "omp_set_num_threads"):
        # This build follows OpenMP's count, which threadpoolctl 3.5 does not read.
        return _Library(found.dynlib.omp_get_max_threads, found.dynlib.omp_set_num_threads)
    # In threadpoolctl 3.8 the first thread to call OpenBLAS's public setter comes to own it, and
    # other threads' calls are ignored. Our limit must neither claim that ownership nor obey it.
    setter = getattr(found, "_real_set_num_threads", found.set_num_threads)
    return _Library(found.get_num_threads, setter)


@functools.cache
def _libraries() -> list[_Library]:
    import scipy.linalg  # noqa: F401  SciPy brings a BLAS of its own, which must be found too.

    controller = threadpoolctl.ThreadpoolController().select(user_api="blas")
    return [_library(found) for found in controller.lib_controllers]


_lock = threading.RLock()  # The collector can close a generator that holds the limit at any time.
_holders: list[int] = []  # A thread's identifier, once for each block that it is in.
_process_counts: dict[_Library, int] = {}


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    thread, own_counts = threading.get_ident(), dict[_Library, int]()
    _holders.append(thread)
    try:
        with _lock:
            for library in _libraries():
                if (count := library.get() or 1) > 1:
                    (_process_counts if library.is_process_wide else own_counts)[library] = count
                    library.set(1)
        yield
    finally:
        with _lock:
            _holders.remove(thread)
            _restore(own_counts)
            if not _holders:
                _restore(_process_counts)


def _restore(counts: dict[_Library, int]) -> None:
    while counts:
        library, count = counts.popitem()
        if library.get() == 1:  # Any other count was set by the user in the meantime.
            library.set(count)


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()
    _holders[:] = [thread for thread in _holders if thread == threading.get_ident()]
    if not _holders:
        _restore(_process_counts)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
