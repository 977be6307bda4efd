"""Pieces of sentences that messages, reports and figures share."""

import contextlib
from collections.abc import Iterator

LEAST_SHOWN = 1e-5  # A smaller relative distance matters to no one.
_as_flags = False  # Not a context variable, since the command's threads must see it too.


@contextlib.contextmanager
def options_as_flags() -> Iterator[None]:
    """The command's users know the library's arguments as flags."""
    global _as_flags
    _as_flags = True
    try:
        yield
    finally:
        _as_flags = False


def option(name: str, value: str | None = None) -> str:
    """An argument as a message names it: weight_variance=2, or --weight-variance 2."""
    spelled, joiner = (f"--{name.replace('_', '-')}", " ") if _as_flags else (name, "=")
    return spelled if value is None else f"{spelled}{joiner}{value}"


def percent(relative: float) -> str:
    """Two digits of a relative distance, or its meaning where the digits would say nothing."""
    if relative >= 1:
        return "over 100%"
    return "under 0.001%" if 0 < relative < LEAST_SHOWN else f"{float(f'{100 * relative:.2g}'):g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
