"""Forked processes that work ahead on tasks which threads cannot share.

A fork inherits its function, so lambdas, notebooks and scripts without a main guard all work, and
nothing is imported again. It can also inherit a lock that nobody will release, or a device that it
may not use. So if one fails, warns or stalls, the caller does the remaining tasks itself, and meets
any error or warning in its own process. What a fork prints travels with its results.
"""

import collections
import contextlib
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from widelimit._support.blas import one_blas_thread
from widelimit._support.memory import available_memory
from widelimit._support.parallel import Outcome, Task

_WORTH_A_FORK = 0.15  # Seconds of work, which outweigh a fork and the pages that it copies.
_PATIENCE = 10  # A fork has stalled after this many seconds, plus as many times its task's cost.
_has_stalled = threading.Event()  # Later forks would inherit the cause, so there are none.


def affordable_forks(cores: int, seconds: float) -> int:
    """Those that this much work repays. Each may need as much memory as this process ever did.

    macOS's own libraries do not survive a fork, and a pool's workers have shared out the cores.
    """
    is_main = threading.current_thread() is threading.main_thread()
    wanted = min(cores, int(seconds / _WORTH_A_FORK))
    if wanted < 2 or sys.platform != "linux" or not is_main or multiprocessing.parent_process():
        return 0
    if _has_stalled.is_set():
        return 0
    import resource  # Windows has none.

    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    forks = min(wanted, available_memory() // peak)
    return forks if forks > 1 else 0  # The caller only waits, so one fork gains nothing.


def _leave_signals_to_the_caller() -> None:
    """A signal often reaches the whole group, and a handler that saves a file must run once."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


def _with_printed_text(function: Callable[..., Outcome], *task: object) -> tuple[Outcome, str, str]:
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        return function(*task), out.getvalue(), errors.getvalue()


@contextlib.contextmanager
def working_ahead(
    function: Callable[[Task], Outcome],
    tasks: Sequence[Task],
    forks: int,
    seconds: float,
    is_sound: Callable[[], bool],
) -> Iterator[Callable[[Task], Outcome]]:
    """Yields a stand-in for `function`, which must be called on each of `tasks` in order.

    `seconds` is the cost of one task. Each fork asks `is_sound()` first, and gives up if not. That
    call should repeat work of the caller's, since its warnings and printed text are dropped.
    """
    readers, cleanup = collections.deque[Connection](), contextlib.ExitStack()

    def serve(share: Sequence[Task], writer: Connection) -> None:
        try:
            _leave_signals_to_the_caller()
            gc.freeze()  # Collecting the caller's objects would copy their pages.
            for reader in readers:
                reader.close()  # If the caller is killed, the next send then fails.
            warnings.showwarning = lambda *_: None
            may_work, _, _ = _with_printed_text(is_sound)
            warnings.showwarning = lambda *_: os._exit(1)
            for task in share if may_work else ():
                writer.send(_with_printed_text(function, task))
        finally:
            os._exit(0)

    def start(share: Sequence[Task]) -> None:
        reader, writer = multiprocessing.Pipe()
        readers.append(cleanup.enter_context(reader))
        context = multiprocessing.get_context("fork")
        fork = context.Process(target=serve, args=(share, writer), daemon=True)
        with writer, warnings.catch_warnings():
            # Python and JAX warn that a fork may stall. The fork inherits this filter too.
            warnings.filterwarnings("ignore", message=r".*\bfork\(\)")
            fork.start()
        cleanup.callback(fork.join)
        cleanup.callback(fork.kill)

    def received() -> tuple[Outcome, str, str] | None:
        with contextlib.suppress(OSError, EOFError):
            if readers[0].poll(_PATIENCE * (1 + seconds)):
                readers.rotate(-1)
                return readers[-1].recv()
            _has_stalled.set()
        return None

    def outcome(task: Task) -> Outcome:
        if not readers or not (reply := received()):
            cleanup.close()
            return function(task)
        found, out, errors = reply
        print(out, end="")
        print(errors, end="", file=sys.stderr)
        return found

    # After a fork, OpenBLAS starts its threads again as soon as it is allowed more than one.
    with one_blas_thread() if forks else contextlib.nullcontext(), cleanup:
        cleanup.callback(readers.clear)
        try:
            for number in range(forks):
                start(tasks[number::forks])
        except OSError:  # The system allows no more processes.
            cleanup.close()
        yield outcome if readers else function
