"""Where results are written. No output replaces an input of the same run, or another output."""

import contextlib
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, cast

from widelimit._cli.terminal import notice, printable, redirected, results
from widelimit._support.errors import InputError
from widelimit._support.files import atomic_output, is_stream

claimed: dict[Path, str] = {}  # What each file is to the command that is running.


def claim_input(file: str) -> None:
    path = "/dev/stdin" if file == "-" else os.path.expanduser(file)  # noqa: PTH111  Never raises.
    claimed[Path(path)] = "the input file"


def claim_output(path: Path) -> None:
    require_unclaimed(path)
    claimed[path] = "also another output of this command"


def require_unclaimed(output: Path) -> None:
    for other, role in claimed.items():
        if _would_replace(output, other):
            raise InputError(f"The output {output} is {role}. Choose another name.")


def _would_replace(output: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):  # A file that does not exist yet has only its name.
        return not is_stream(output) and output.samefile(other)
    return os.path.normcase(os.path.realpath(output)) == os.path.normcase(os.path.realpath(other))


def suffix_of(path: Path, flag: str, *allowed: str) -> str:
    if path.suffix.lower() not in allowed:
        raise InputError(f"{flag} must end in {' or '.join(allowed)}; got {str(path)!r}.")
    return path.suffix.lower()


@contextlib.contextmanager
def writing(path: Path | None, mode: Literal["w", "wb"] = "w") -> Iterator[IO[Any]]:
    """Standard output, or a file that appears only when complete. Enter it before the work."""
    if path is None:
        screen = types.SimpleNamespace(write=lambda text: results().write(printable(text)))
        yield cast(IO[str], screen) if results().isatty() else results()
        return
    claim_output(path)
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
