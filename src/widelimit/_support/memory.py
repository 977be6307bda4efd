"""Refuses work that cannot fit in memory, before any of it is allocated."""

import psutil
from rich.filesize import decimal

from widelimit._support.errors import ResourceError

_ALWAYS_FITS = 2**26


def require_memory(size: float, what: str, remedy: str) -> None:
    """Raise unless `size` bytes are free. `what` starts the message and `remedy` ends it."""
    if size > _ALWAYS_FITS and size > (free := psutil.virtual_memory().available):
        raise ResourceError(
            f"{what} would need {decimal(int(size))} of memory, and {decimal(free)} is free. "
            f"{remedy}"
        )
