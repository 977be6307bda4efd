"""Gathers the commands, and turns errors and signals into messages and exit statuses."""

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

import widelimit
from widelimit._cli import arrays, outputs, predict, report, reproduce, sweep, user_code
from widelimit._cli.help import EXAMPLES, PAPER, Command, Group
from widelimit._cli.options import with_option_groups
from widelimit._cli.terminal import guarded_streams, notice
from widelimit._support import files
from widelimit._support.errors import WidelimitError
from widelimit._support.phrases import options_as_flags

_REFUSED = 2  # The exit status, as for a usage error.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_SHOW_CURSOR = b"\x1b[?25h"

app = typer.Typer(
    cls=Group,
    epilog=PAPER,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    report.report,
    arrays.kernel,
    arrays.sample,
    sweep.sweep,
    reproduce.reproduce,
    predict.predict,
):
    example = f"Example: widelimit {command.__name__} {EXAMPLES[command.__name__]}"
    app.command(cls=Command, epilog=example)(user_code.shielded(with_option_groups(command)))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"widelimit {widelimit.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """What Gaussian process does a network become at infinite width, how far is the finite
    network from it, and how wide must it be? Start with: widelimit report
    """


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # The process is our own.
        # Imports leave many objects and little garbage. Looking for it took a sixth of a report.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for framework in ("PYTORCH", "JAX", "TENSORFLOW", "CUPY"):  # POT would import each it finds.
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{framework}", "1")
    outputs.claimed.clear()
    with guarded_streams(), _tidy_termination(), options_as_flags(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: notice(f"Warning: {message}")
        status = _exit_status(arguments)
        # The module is heavy, and no solver can be running unless it has been loaded.
        if status and (interrupts := sys.modules.get("widelimit._support.interrupts")):
            interrupts.exit_if_still_solving(status)
    raise SystemExit(status)


def _exit_status(arguments: list[str]) -> Any:
    try:
        _run(arguments)
    except SystemExit as ending:  # Typer always ends so.
        return ending.code
    except (WidelimitError, OSError) as error:
        notice(f"Error: {error}")
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        notice(f"Error: Out of memory{detail}. Use fewer rows, draws or --workers.")
    except Exception as error:
        if not (message := user_code.blame(error)):
            raise
        notice(f"Error: {message}")
    return _REFUSED


def _run(arguments: list[str]) -> None:
    try:
        app(arguments, prog_name="widelimit", obj=arguments)
    except SystemExit as ending:
        if not ending.code:
            sys.stdout.flush()  # It is no success if the last results cannot be written.
        raise


@contextlib.contextmanager
def _tidy_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP remove unfinished files, unless they are ignored or already handled."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, _end)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _end(number: int, _: object) -> None:
    # An exception would wait for the threads, and compiled code that calls Python can swallow it.
    for draft in list(files.drafts):
        files.discard(draft)
    with contextlib.suppress(OSError):
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR)  # A progress bar hides it.
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process survives the default action.
