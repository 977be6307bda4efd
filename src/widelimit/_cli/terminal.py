"""Notices on standard error, and results on standard output or in a file."""

import contextlib
import json
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, cast

from widelimit._cli import paths
from widelimit._cli.streams import redirected, results
from widelimit._support.errors import InputError
from widelimit._support.files import atomic_output

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, since a terminal would obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def notice(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def console() -> Any:
    from rich.console import Console

    class PlainConsole(Console):
        def render_str(self, text: str, **options: Any) -> Any:
            return super().render_str(printable(text), **options)

    return PlainConsole(file=results(), markup=False, highlight=False, emoji=False)


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)


def suffix_of(path: Path, flag: str, *allowed: str) -> str:
    if path.suffix.lower() not in allowed:
        raise InputError(f"{flag} must end in {' or '.join(allowed)}; got {str(path)!r}.")
    return path.suffix.lower()


def refuse_overwriting(output: Path | None, *sources: str | None) -> None:
    """Keeps `output`, and every later output of this run, from replacing the `sources`."""
    for source in filter(None, sources):
        paths.claim_input(source)
    if output:
        paths.require_unclaimed(output)


@contextlib.contextmanager
def writing(path: Path | None, mode: Literal["w", "wb"] = "w") -> Iterator[IO[Any]]:
    """Standard output, or a file that appears only when complete. Enter it before the work."""
    if path is None:
        screen = types.SimpleNamespace(write=lambda text: results().write(printable(text)))
        yield cast(IO[str], screen) if results().isatty() else results()
        return
    paths.claim_output(path)
    with atomic_output(redirected(path), mode) as stream:
        yield stream
    notice(f"Wrote {path}")


@contextlib.contextmanager
def plotting(path: Path | None) -> Iterator[Any]:
    """Axes to draw on, or None. Enter it before the work, so that a bad path is refused early."""
    if path is None:
        yield None
        return
    from widelimit.plots._style import canvas

    kind = suffix_of(path, "--plot", ".png", ".svg", ".pdf")[1:]
    with writing(path, "wb") as stream:
        figure = canvas(7, 5)
        yield figure.subplots()
        figure.savefig(stream, format=kind)


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    """Says why a first run is slow. numba sends this event only when its cache has no answer."""
    from numba.core import event

    class FirstCompilation(event.Listener):
        announced = False

        def on_start(self, _: Any) -> None:
            if not self.announced:
                self.announced = True
                notice("Compiling for this machine. Later runs reuse the result, and are quicker.")

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", FirstCompilation()):
        yield
