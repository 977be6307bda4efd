"""Writes a picture to the file that --plot names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from widelimit._cli import terminal


@contextlib.contextmanager
def plotting(path: Path | None) -> Iterator[Any]:
    """Axes to draw on, or None. Enter it before the work, so that a bad path is refused early."""
    if path is None:
        yield None
        return
    from widelimit.plots._style import canvas

    kind = terminal.suffix_of(path, "--plot", ".png", ".svg", ".pdf")[1:]
    with terminal.writing(path, "wb") as stream:
        figure = canvas(7, 5)
        yield figure.subplots()
        figure.savefig(stream, format=kind)
