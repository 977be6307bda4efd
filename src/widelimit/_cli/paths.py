"""The files that one run reads and writes, so that no output replaces another of them."""

import contextlib
import os
from pathlib import Path

from widelimit._support.errors import InputError
from widelimit._support.files import is_stream

_roles: dict[Path, str] = {}


def forget() -> None:
    _roles.clear()


def claim_input(file: str) -> None:
    path = "/dev/stdin" if file == "-" else os.path.expanduser(file)  # noqa: PTH111  Never raises.
    _roles[Path(path)] = "the input file"


def claim_output(path: Path) -> None:
    require_unclaimed(path)
    _roles[path] = "also another output of this command"


def require_unclaimed(output: Path) -> None:
    for other, role in _roles.items():
        if _would_replace(output, other):
            raise InputError(f"The output {output} is {role}. Choose another name.")


def _would_replace(output: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):  # A file that does not exist yet has only its name.
        return not is_stream(output) and output.samefile(other)
    return os.path.normcase(os.path.realpath(output)) == os.path.normcase(os.path.realpath(other))
