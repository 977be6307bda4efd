"""One ordered map for threads, a caller's executor and a Dask client."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from widelimit._support import checks, cluster
from widelimit._support.blas import one_blas_thread
from widelimit._support.errors import InputError
from widelimit._support.progress import progress_bar
from widelimit.stored import stored_by_name

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

_EXECUTOR_BACKLOG = 64  # Tasks kept waiting, since an executor does not tell its workers.


class _Scope(NamedTuple):
    """What a task takes from the calls of `Runner.map` that it runs under."""

    stops: tuple[threading.Event, ...] = ()
    pool: ThreadPoolExecutor | None = None  # The threads that may take parts of it.


_OUTSIDE = _Scope()
_scope = contextvars.ContextVar("scope", default=_OUTSIDE)


def checkpoint() -> None:
    """Leave a task that nobody waits for any more. Ctrl-C reaches the main thread only."""
    if any(stop.is_set() for stop in _scope.get().stops):
        raise CancelledError


def in_parts(function: Callable[[Task], Outcome], parts: Sequence[Task]) -> list[Outcome]:
    """`function(part)` for each part of a long task. Threads that have no task left take some.

    The task starts at the front and its helpers at the back, so it waits only for parts under way.
    """
    scope, offers = _scope.get(), {}
    if scope.pool is None:
        return [function(part) for part in parts]
    with contextlib.suppress(RuntimeError):  # A pool refuses work once the main thread has ended.
        for index in reversed(range(1, len(parts))):
            context = contextvars.copy_context()  # It holds NumPy's error state.
            offers[index] = scope.pool.submit(context.run, _run, function, parts[index], scope)
    return [
        offers[index].result() if index in offers and not offers[index].cancel() else function(part)
        for index, part in enumerate(parts)
    ]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run(function: Callable[[Task], Outcome], task: Task, scope: _Scope = _OUTSIDE) -> Outcome:
    token = _scope.set(scope)
    try:
        checkpoint()
        with one_blas_thread():
            return function(task)
    finally:
        _scope.reset(token)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[tuple[ThreadPoolExecutor, _Scope]]:
    """A pool, and the scope of its tasks. On leaving, they are told to stop."""
    stop = threading.Event()
    with ThreadPoolExecutor(count, "widelimit") as pool:
        try:
            yield pool, _Scope((*_scope.get().stops, stop), pool)
        finally:
            stop.set()


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Runner:
    """Where tasks run: the `workers`, `executor` and `progress` options of public functions."""

    workers: int | None = None
    executor: Any = None
    progress: bool = False

    def __post_init__(self) -> None:
        if self.workers is not None:
            object.__setattr__(self, "workers", checks.integer(self.workers, "workers"))
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise InputError(
                "executor must be a concurrent.futures executor or a Dask client; "
                f"got {self.executor!r}."
            )

    @property
    def threads(self) -> int:
        return self.workers or usable_cores()

    @property
    def is_cluster(self) -> bool:
        return hasattr(self.executor, "scheduler_info")

    def share(self, value: Any) -> Any:
        """A stand-in for `value`, to put in many tasks. A cluster is sent the value only once."""
        return cluster.share(self.executor, value) if self.is_cluster else value

    def share_results(
        self, function: Callable[[Task], Any], tasks: list[Task], label: str
    ) -> list[Any]:
        """`share(function(task))` for each task, computed by a cluster."""
        return cluster.Sender(self.executor, functools.partial(_run, function), label).submit(tasks)

    def map(
        self,
        function: Callable[[Task], Outcome],
        tasks: Iterable[Task],
        label: str,
        total: int | None = None,
    ) -> Generator[Outcome]:
        """`function(task)` for each task, in order, with only a few results held at once.

        For an executor, both must pickle. Give `total` if `tasks` has no length.
        A cluster is sent `function` once, so bind to it the data that all tasks need.
        A task that can take over half a second should call `checkpoint` on its way.
        """
        if total is None:
            total = len(tasks) if isinstance(tasks, Sized) else 0
        backlog = max(_EXECUTOR_BACKLOG, 2 * self.threads)
        if self.is_cluster:
            run = functools.partial(_run, function)
            outcomes = cluster.map_in_order(self.executor, run, tasks, label, backlog)
        elif self.executor is not None:
            futures = (self.executor.submit(_run, function, task) for task in tasks)
            outcomes = _in_order(futures, backlog)
        elif self.threads == 1 or total == 1:
            outcomes = (self._here(function, task) for task in tasks)
        else:
            outcomes = self._on_threads(function, tasks)
        with (
            progress_bar(label, total, bool(self.progress) and total != 1) as advance,
            contextlib.closing(outcomes),
        ):
            for outcome in outcomes:
                advance()
                yield outcome

    def _here(self, function: Callable[[Task], Outcome], task: Task) -> Outcome:
        """On the caller's thread. Others start only if the task has parts for them."""
        if self.threads == 1:
            return _run(function, task, _scope.get())
        with _threads(self.threads - 1) as (_, scope):
            return _run(function, task, scope)

    def _on_threads(self, function: Callable[[Task], Outcome], tasks: Iterable[Task]) -> Any:
        with one_blas_thread(), _threads(self.threads) as (pool, scope):
            futures = (pool.submit(_run, function, task, scope) for task in tasks)
            yield from _in_order(futures, 4 * self.threads)


SERIAL = Runner(workers=1)


def _in_order(futures: Iterator[Any], backlog: int) -> Generator[Any]:
    pending: collections.deque[Any] = collections.deque()
    try:
        pending.extend(itertools.islice(futures, backlog))
        while pending:
            checkpoint()
            outcome = pending[0].result()
            pending.popleft()
            pending.extend(itertools.islice(futures, 1))
            yield outcome
    finally:
        for future in pending:
            future.cancel()


def spans(count: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover range(count)."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
