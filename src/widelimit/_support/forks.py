"""Forked processes that work ahead on tasks which threads cannot share.

A fork inherits its function, so lambdas, notebooks and scripts without a main guard all work, and
nothing is imported again. It can also inherit a lock that nobody will release, or a device that it
may not use. So if one fails, warns or stalls, the caller does the remaining tasks itself, and meets
any error or warning in its own process.
"""

import collections
import contextlib
import gc
import multiprocessing
import os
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


def affordable_forks(cores: int, seconds: float) -> int:
    """Those that this much work repays. Each may need as much memory as this process ever did.

    macOS's own libraries do not survive a fork, and a pool's workers have shared out the cores.
    """
    is_main = threading.current_thread() is threading.main_thread()
    wanted = min(cores, int(seconds / _WORTH_A_FORK))
    if wanted < 2 or sys.platform != "linux" or not is_main or multiprocessing.parent_process():
        return 0
    import resource  # Windows has none.

    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return min(wanted, available_memory() // peak)


@contextlib.contextmanager
def working_ahead(
    function: Callable[[Task], Outcome],
    tasks: Sequence[Task],
    forks: int,
    seconds: float,
    is_sound: Callable[[], bool],
) -> Iterator[Callable[[Task], Outcome]]:
    """Yields a stand-in for `function`, which must be called on each of `tasks` in order.

    `seconds` is the cost of one task. Each fork asks `is_sound()` first, and gives up if not.
    """
    readers, cleanup = collections.deque[Connection](), contextlib.ExitStack()

    def serve(share: Sequence[Task], writer: Connection) -> None:
        try:
            gc.freeze()  # Collecting the caller's objects would copy their pages.
            for reader in readers:
                reader.close()  # If the caller is killed, the next send then fails.
            warnings.showwarning = lambda *_: os._exit(1)
            for task in share if is_sound() else ():
                writer.send(function(task))
        finally:
            os._exit(0)

    def start(share: Sequence[Task]) -> None:
        reader, writer = multiprocessing.Pipe()
        readers.append(cleanup.enter_context(reader))
        context = multiprocessing.get_context("fork")
        fork = context.Process(target=serve, args=(share, writer), daemon=True)
        # Python and JAX warn that a fork may stall.
        with writer, warnings.catch_warnings(action="ignore"):
            fork.start()
        cleanup.callback(fork.join)
        cleanup.callback(fork.kill)

    def outcome(task: Task) -> Outcome:
        with contextlib.suppress(OSError, EOFError):
            if readers and readers[0].poll(_PATIENCE * (1 + seconds)):
                readers.rotate(-1)
                return readers[-1].recv()
        cleanup.close()
        return function(task)

    # After a fork, OpenBLAS starts its threads again as soon as it is allowed more than one.
    with one_blas_thread() if forks else contextlib.nullcontext(), cleanup:
        cleanup.callback(readers.clear)
        try:
            for number in range(forks):
                start(tasks[number::forks])
        except OSError:  # The system allows no more processes.
            cleanup.close()
        yield outcome if readers else function
