"""The one way in which loops are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from widelimit._support.loop_cache import LoopCache

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Serial loops that release the GIL survive threads and forks; numba's parallel ones do not.
# Of fastmath, only fused multiply-add is allowed.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def compiled(loop: Loop) -> Loop:
    """Compile on first call, and cache on disk where there is a place to write.

    The cache notices edits to the loop's own file only, so its callees belong in that file.
    """
    return _cached(loop, _OPTIONS)


def compiled_sums(loop: Loop) -> Loop:
    """As `compiled`, for a loop whose sums may be reordered so that they vectorise."""
    return _cached(loop, _OPTIONS | {"fastmath": {"contract", "reassoc"}})


def inlined(formula: Loop) -> Loop:
    """A formula that compiled loops absorb, so that they still vectorise."""
    return cast(Loop, numba.njit(forceinline=True, **_OPTIONS)(formula))


def _cached(loop: Loop, options: dict[str, Any]) -> Loop:
    dispatcher = numba.njit(**options)(loop)
    with contextlib.suppress(RuntimeError, OSError):  # A read-only install, and no home folder.
        dispatcher._cache = LoopCache(loop)
    return cast(Loop, dispatcher)
