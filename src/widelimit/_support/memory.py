"""Refuses work that cannot fit in memory, before any of it is allocated."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
from rich.filesize import decimal

from widelimit._support.errors import ResourceError

_ALWAYS_FITS = 2**26  # Bytes. For less, asking the system costs more than the work.
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1, by the controller's name: the files with the cap and the usage, and the
# entries of memory.stat that count as usage although the kernel gives them up on demand.
_ACCOUNTS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def require_memory(size: float, what: str, remedy: str) -> None:
    """Raise unless `size` bytes are free. `what` starts the message and `remedy` ends it."""
    if not fits(size):
        raise ResourceError(
            f"{what} would need {decimal(int(size))} of memory, and {decimal(available_memory())} "
            f"is free. {remedy}"
        )


def fits(size: float) -> bool:
    return size <= _ALWAYS_FITS or size <= available_memory()


@functools.cache
def keep_freed_pages() -> None:
    """Lets the allocator reuse tiles' memory, which it would otherwise return and fault in again.

    glibc keeps twice as much free memory as the largest block that was ever freed, up to 32 MB. So
    this frees one such block, without touching it. It nearly halves a pooled convolution.
    """
    bytes(2**25 - 2**13)


def available_memory() -> int:
    """The bytes that the machine, the container and ulimit all leave to this process."""
    rooms = [psutil.virtual_memory().available, *_room_in_groups(), *_room_under_ulimit()]
    return max(0, min(rooms))


def _room_under_ulimit() -> Iterator[int]:
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (cap := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield cap - size


def _room_in_groups() -> Iterator[int]:
    """The cap of every enclosing control group applies. A container sees its own as the root."""
    try:
        lines = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller in _ACCOUNTS.keys() & controllers.split(","):
            for each in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # It is hidden, or its cap is "max".
                    yield _room_in(_GROUPS / controller / each, *_ACCOUNTS[controller])


def _room_in(folder: Path, cap: str, usage: str, caches: tuple[str, ...]) -> int:
    room = int((folder / cap).read_text()) - int((folder / usage).read_text())
    entries = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return room + sum(int(entries.get(name, 0)) for name in caches)
