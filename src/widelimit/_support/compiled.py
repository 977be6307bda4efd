"""The one way in which loops are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import extending
from numba.core import cgutils

from widelimit._support.loop_cache import LoopCache

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Serial loops that release the GIL survive threads and forks; numba's parallel ones do not.
# Of fastmath, only fused multiply-add is allowed.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def compiled(loop: Loop) -> Loop:
    """Compile on first call, and cache on disk where there is a place to write."""
    return _cached(loop, _OPTIONS)


def compiled_sums(loop: Loop) -> Loop:
    """As `compiled`, for a loop whose sums may be reordered so that they vectorise."""
    return _cached(loop, _OPTIONS | {"fastmath": {"contract", "reassoc"}})


def inlined(formula: Loop) -> Loop:
    """A formula that compiled loops absorb, and still vectorise. Python can run it too."""
    return cast(Loop, extending.register_jitable(forceinline=True, **_OPTIONS)(formula))


def subroutine(part: Loop) -> Loop:
    """A part of a long loop. It compiles sooner than a loop that Python can call."""
    return cast(Loop, extending.register_jitable(**_OPTIONS)(part))


def at(values: Any, index: int) -> float:
    """An entry of a row. A number stands for a row that repeats it."""
    return values if isinstance(values, float) else values[index]


@extending.overload(at, jit_options={"forceinline": True})
def _(values, index):  # type: ignore[no-untyped-def]  # numba compares the signatures.
    if isinstance(values, numba.types.Float):
        return lambda values, index: values
    return lambda values, index: values[index]


@extending.intrinsic
def stretch(_context: Any, array: Any, start: Any, length: Any) -> Any:
    """`array.ravel()[start:][:length]`, which is valid while the caller of the loop holds `array`.

    A slice would clip its ends and count references, which makes convolutions four times as slow.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = context.make_array(signature.args[0])(context, builder, arguments[0])
        first, count = arguments[1:]
        if context.enable_boundscheck:
            last = builder.sub(builder.add(first, count), count.type(1))
            with builder.if_then(builder.icmp_signed("!=", count, count.type(0))):
                for index in (first, last):
                    cgutils.do_boundscheck(context, builder, index, whole.nitems)
        view = context.make_array(signature.return_type)(context, builder)
        data, size = builder.gep(whole.data, [first]), whole.itemsize
        context.populate_array(
            view, data=data, shape=[count], strides=[size], itemsize=size, meminfo=None
        )
        return view._getvalue()

    if array.layout != "C":
        return None
    return array.copy(ndim=1)(array, numba.intp, numba.intp), generate


def _cached(loop: Loop, options: dict[str, Any]) -> Loop:
    dispatcher = numba.njit(**options)(loop)
    with contextlib.suppress(RuntimeError, OSError):  # A read-only install, and no home folder.
        dispatcher._cache = LoopCache(loop)
    return cast(Loop, dispatcher)
