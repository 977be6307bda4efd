"""Progress bars, on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

_FIRST_LINE_SECONDS = 5  # A shorter run prints nothing.
_MOST_SECONDS_BETWEEN_LINES = 600  # So that a log shows that the job is alive.
_SPEED_SECONDS = 3600  # The bar's time left comes from at most this much of the past.


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. The bar is erased at the end."""
    if not (console := show and _screen()):  # A disabled bar may still print a line.
        yield lambda: None
        return
    from rich.progress import Progress

    with Progress(
        *Progress.get_default_columns(),
        "left",
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=_SPEED_SECONDS,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda: bar.advance(task)


@contextlib.contextmanager
def time_left(
    label: str, total: int, done: int, notify: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """A `progress_bar`; or, for the log of a batch job, lines at growing intervals."""
    if _screen():
        with progress_bar(label, total, total > 1, done) as advance:
            yield advance
        return
    start, steps, due = time.monotonic(), 0, float(_FIRST_LINE_SECONDS)
    last_spent, last_steps = 0.0, 0

    def count() -> None:
        nonlocal steps, due, last_spent, last_steps
        steps += 1
        if (spent := time.monotonic() - start) >= due and (left := total - done - steps):
            due = spent + min(spent, _MOST_SECONDS_BETWEEN_LINES)
            percent = 100 * (done + steps) // total
            pace = (spent - last_spent) / (steps - last_steps)  # Workers may have come or gone.
            last_spent, last_steps = spent, steps
            notify(f"{label}: {percent}% done, about {duration(pace * left)} left.")

    yield count


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _screen() -> Any:
    """The console on standard error, if it can show a bar."""
    from rich.console import Console

    console = Console(stderr=True)
    return console if console.is_terminal or console.is_jupyter else None
