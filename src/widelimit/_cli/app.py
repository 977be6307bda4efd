"""Gathers the commands, and turns errors into messages and exit statuses."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import widelimit
from widelimit._cli import arrays, predict, report, reproduce, sweep
from widelimit._cli.options import with_option_groups
from widelimit._cli.terminal import notice
from widelimit._support.errors import WidelimitError

_INTERRUPTED = 130

app = typer.Typer(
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
    app.command()(with_option_groups(command))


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


def _show_warning(message: Warning | str, *_: Any) -> None:
    notice(f"Warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    for framework in ("PYTORCH", "JAX", "TENSORFLOW", "CUPY"):  # POT would import each it finds.
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{framework}", "1")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            app(arguments, prog_name="widelimit", obj=arguments)
        except WidelimitError as error:
            notice(f"Error: {error}")
            raise SystemExit(2) from None
        except SystemExit as ending:
            if ending.code == _INTERRUPTED:
                from widelimit._support.interrupts import exit_if_still_solving

                exit_if_still_solving(_INTERRUPTED)
            raise
