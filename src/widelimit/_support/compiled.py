"""The one way in which loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import extending

from widelimit._support.loop_cache import keep_on_disk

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
        try:
            return _uncounted_view(context, builder, signature, arguments)
        except (AttributeError, ImportError, TypeError):  # numba has changed its internals.
            return context.compile_internal(builder, _slice, signature, arguments)

    if array.layout != "C":
        return None
    return array.copy(ndim=1)(array, numba.intp, numba.intp), generate


def _uncounted_view(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    whole = context.make_array(signature.args[0])(context, builder, arguments[0])
    first, count = arguments[1:]
    if context.enable_boundscheck:
        from numba.core.cgutils import do_boundscheck

        last, size = builder.sub(builder.add(first, count), count.type(1)), whole.nitems
        with builder.if_then(builder.icmp_signed("!=", count, count.type(0))):
            for index in (first, last):
                do_boundscheck(context, builder, index, size)
    view = context.make_array(signature.return_type)(context, builder)
    data, size = builder.gep(whole.data, [first]), whole.itemsize
    context.populate_array(
        view, data=data, shape=[count], strides=[size], itemsize=size, meminfo=None
    )
    return view._getvalue()


def _slice(array: Any, start: int, length: int) -> Any:
    return array.ravel()[start : start + length]


def _cached(loop: Loop, options: dict[str, Any]) -> Loop:
    dispatcher = numba.njit(**options)(loop)
    keep_on_disk(dispatcher, loop)
    return cast(Loop, dispatcher)
