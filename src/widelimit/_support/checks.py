"""Checks of arguments. Each returns the value in the form that the package computes with."""

import difflib
import inspect
import itertools
import numbers
import sys
from collections.abc import Collection, Iterable, Sized
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._support.arrays import Tensor, detached, is_traced
from widelimit._support.errors import InputError, NotCoveredError, ResourceError

Array: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]

_LARGEST_COUNT = 10**18  # It still fits int64.
_MASS_ROUNDING = 1e-6  # Loose enough for probabilities that were rounded to float32.
_MOST_AXES = 6  # One more than inputs have. A list that holds itself would never end.


def finite_array(value: Any, name: str) -> Array:
    """A finite, C-ordered float64 array. It may share memory with `value`: never write to it."""
    if hasattr(type(value), "detach"):  # NumPy refuses tensors that track gradients, and bfloat16.
        if not value.ndim:
            refuse_non_numbers(value, name)
        value = value.detach() if value.is_meta else value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    refuse_non_numbers(value, name)
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        array = np.asarray(array, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"{name} must be a dense, rectangular array of real numbers ({error}). "
            "Leave out text, and give every row the same length."
        ) from error
    with np.errstate(all="ignore"):
        # One pass that takes no memory, but large numbers may overflow it. `sum` is half as fast.
        total = np.einsum("i->", array.ravel())
    if not (np.isfinite(total) or np.isfinite(array).all()):
        index = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        entry = f"{name}{list(index)}" if index else name
        found = "NaN" if np.isnan(array[index]) else "infinite"
        raise InputError(f"{name} must be finite, but {entry} is {found}. Remove or replace it.")
    return array


def refuse_non_numbers(value: Any, name: str) -> None:
    """Refuse what would lose its meaning as plain numbers: masks, dates and gradients."""
    level = [value]
    for _ in range(_MOST_AXES):  # A list may hold masked rows or entries, at any depth.
        kinds = set(map(type, level))
        has_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)
        if has_masks and any(map(np.ma.is_masked, level)):
            raise InputError(f"{name} has masked entries. Fill them, or drop their rows.")
        _refuse_gradients(level, kinds, name)
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        level = [item for each in level if isinstance(each, list | tuple) for item in each]
    if columns := column_names(value):
        for column, kind in zip(columns, getattr(value, "dtypes", ()), strict=False):
            if getattr(kind, "kind", "") in ("M", "m") or getattr(kind, "is_temporal", bool)():
                raise InputError(
                    f"{name} has dates or times in the column {column!r}. Leave it out, or convert "
                    "it to real numbers in a unit of your choice."
                )


def _refuse_gradients(values: list[Any], kinds: set[type], name: str) -> None:
    """A derivative through our results would come out as 0."""
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", ())
    if any(issubclass(kind, tracer) for kind in kinds):
        raise NotCoveredError(
            f"{name} is traced by JAX, but this function has no gradients. Call it outside "
            "jax.grad, jax.jit and jax.vmap. The kernels in widelimit.differentiable can be traced."
        )
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if any(issubclass(kind, tensor) for kind in kinds) and any(
        isinstance(each, tensor) and is_traced(each) for each in values
    ):
        raise NotCoveredError(
            f"{name} requires a gradient, but this function has no gradients. Call .detach() on "
            "the tensor. The kernels in widelimit.differentiable have gradients."
        )


def _scalar(value: Any, name: str) -> Any:
    """The number in an array that has no axes. Any other `value` is returned as it is."""
    if getattr(value, "ndim", None) != 0 or np.ma.is_masked(value):
        return value
    _refuse_gradients([value], {type(value)}, name)
    return value.item()


def inputs(value: Any, name: str = "x") -> Array:
    """Vectors (inputs, features), or else (inputs, *positions, channels)."""
    array = finite_array(value, name)
    input_shape(array.shape, name)
    return array


def inputs_like(value: Any, name: str, other: Array) -> Array:
    """Inputs with the same features as `other`, which the user knows as x."""
    array = finite_array(value, name)
    input_shape(array.shape, name, other.shape)
    return array


def input_shape(shape: tuple[int, ...], name: str, other: tuple[int, ...] = ()) -> None:
    if 0 in shape:
        raise InputError(f"{name} is empty: its shape is {shape}. Give at least one input.")
    if len(shape) == 1:
        raise InputError(
            f"{name} is one-dimensional, which is ambiguous. Use {name}.reshape(1, -1) for one "
            f"input, or {name}.reshape(-1, 1) for many inputs with one feature each."
        )
    if not 2 <= len(shape) <= 5:
        raise InputError(
            f"{name} has shape {shape}. Reshape it to (inputs, features), or to "
            "(inputs, *positions, channels) with one to three axes of positions."
        )
    if other and shape[1:] != other[1:]:
        found, wanted = (" × ".join(map(str, each[1:])) for each in (shape, other))
        raise InputError(
            f"{name} has {found} features, but x has {wanted}. "
            "Give both the same features, in the same order."
        )


def column_names(value: Any) -> tuple[Any, ...]:
    """Those of a data frame or a table; none for an array."""
    if isinstance(value, np.ndarray | list | None):
        return ()
    # Arrow's `columns` are the data. A static look-up ignores a pandas column of either name.
    for attribute in ("column_names", "columns"):
        if inspect.getattr_static(value, attribute, None) is not None:
            return tuple(getattr(value, attribute))
    return ()


def same_order(value: Any, name: str, columns: tuple[Any, ...], other: str = "x") -> None:
    """Features are matched by position, so one of the `other`'s that moved would go unnoticed."""
    known = set(columns)
    for found, wanted in zip(column_names(value), columns, strict=False):
        if found != wanted and found in known:
            raise InputError(
                f"{name} has the column {found!r} where {other} has {wanted!r}. Put the columns in "
                f"the same order: {name}[{other}.columns]."
            )


def integer(value: Any, name: str, *, minimum: int = 1, maximum: int = _LARGEST_COUNT) -> int:
    """A whole number within limits; a float such as 1e6 counts."""
    value = _scalar(value, name)
    whole = isinstance(value, numbers.Integral) or (
        isinstance(value, numbers.Real) and float(value).is_integer()
    )
    if not whole or isinstance(value, bool) or value < minimum:
        raise InputError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")
    if value > maximum:
        raise InputError(f"{name} must be at most {maximum:,}; got {value!r}.")
    return int(value)


def real(
    value: Any,
    name: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> float:
    """A finite number with `minimum` <= value and `above` < value < `below`."""
    value = _scalar(value, name)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and abs(value) <= sys.float_info.max):  # An integer may be beyond float64.
        raise InputError(f"{name} must be a finite number; got {value!r}.")
    number = float(value)
    if minimum is not None and number < minimum:
        raise InputError(f"{name} must be at least {minimum:g}; got {number:g}.")
    if above is not None and number <= above:
        raise InputError(f"{name} must be above {above:g}; got {number:g}.")
    if below is not None and number >= below:
        raise InputError(f"{name} must be below {below:g}; got {number:g}.")
    return number


def real_or_traced(value: Any, name: str, **limits: Any) -> Tensor:
    """As `real`, but an array that takes gradients stays one. Under `jit` it cannot be checked."""
    if not any(map(is_traced, (value, *limits.values()))):
        return real(value, name, **limits)
    if getattr(value, "ndim", 0):
        raise InputError(f"{name} must be one number; its shape is {tuple(value.shape)}.")
    try:
        number, *ends = (float(detached(each)) for each in (value, *limits.values()))
    except (TypeError, RuntimeError):  # JAX's error and PyTorch's, for a value that is not known.
        return value
    real(number, name, **dict(zip(limits, ends, strict=True)))
    return value


def at_most(values: Iterable[Any], name: str, limit: int) -> list[Any]:
    """`values` as a list. One beyond the `limit` is refused without being read to its end."""
    kept = list(itertools.islice(values, limit + 1))
    if len(kept) > limit:
        huge = not isinstance(values, Sized) or (isinstance(values, range) and values[2**62 :])
        count = "too many" if huge else f"{len(values):,}"  # type: ignore[arg-type]
        raise ResourceError(f"{name} has {count} values; the limit is {limit:,}.")
    return kept


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value).lower(), list(choices), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"Unknown {name} {value!r}.{hint} Choose from: {', '.join(choices)}.")


def probabilities(value: Any, name: str, count: int) -> Array:
    """`count` non-negative masses that sum to 1."""
    array = finite_array(value, name)
    if array.shape != (count,):
        raise InputError(
            f"{name} must have one entry for each of the {count} rows; its shape is {array.shape}."
        )
    if array.min() < 0:
        raise InputError(f"{name} must not be negative; entry {array.argmin()} is {array.min():g}.")
    total = array.sum()
    if abs(total - 1) > _MASS_ROUNDING:
        raise InputError(f"{name} must sum to 1, not {total:g}. Divide it by its sum.")
    return array / total
