"""What a kernel function returns, and the argument `get` that selects from it."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.compat._jax import Pytree
from widelimit.compat._left_out import refusing_names
from widelimit.stored import stored_by_name

_refuse = refusing_names("Kernel", {"dot_general mask reverse slice transpose": ""})


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class Kernel(Pytree):
    """Everything that `kernel_fn` knows of a model's outputs. It is a pytree, and can be an input.

    Attributes
    ----------
    nngp, ntk
        Shape (len(x1), len(x2)), followed by each axis of positions twice, or once if
        `diagonal_spatial`.
    cov1, cov2
        The NNGP kernel of each input with itself, or within the whole batch unless
        `diagonal_batch`. `cov2` is None without `x2`.
    shape1, shape2
        The shapes of the finite network's outputs.
    is_reversed
        Always false: positions keep their order.
    """

    nngp: Array
    ntk: Array
    cov1: Array
    cov2: Array | None
    x1_is_x2: bool
    is_gaussian: bool
    is_reversed: bool
    is_input: bool
    diagonal_batch: bool
    diagonal_spatial: bool
    shape1: Shape
    shape2: Shape
    batch_axis: int
    channel_axis: int
    mask1: None = None
    mask2: None = None

    _static = (
        *("is_gaussian", "is_reversed", "is_input", "diagonal_batch", "diagonal_spatial"),
        *("shape1", "shape2", "batch_axis", "channel_axis"),
    )

    def asdict(self) -> dict[str, Any]:
        return dict(vars(self))

    def astuple(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    def __getattr__(self, name: str) -> Any:
        return _refuse(name)


FIELDS = tuple(field.name for field in dataclasses.fields(Kernel))


def requested(get: Any, choices: Collection[str], default: tuple[str, ...]) -> tuple[str, ...]:
    """The names in `get`, which is None, one name or several, in any case."""
    if get is None:
        return default
    given = get if isinstance(get, tuple | list) else [get]
    names = tuple(checks.one_of(str(each).lower(), "get", choices) for each in given)
    if not names or len(set(names)) < len(names):
        raise InputError(f"get must name at least one result, and none twice; got {get!r}.")
    return names


def answer(get: Any, type_name: str, values: dict[str, Any]) -> Any:
    """The one value if `get` is a string, and otherwise a named tuple."""
    return values[get.lower()] if isinstance(get, str) else _record(type_name, values)


def _record(type_name: str, values: dict[str, Any]) -> Any:
    return _record_type(type_name, tuple(values))(**values)


@functools.cache
def _record_type(type_name: str, names: tuple[str, ...]) -> Any:
    def reduce(record: Any) -> Any:  # Pickle cannot import a type that was made at run time.
        return _record, (type_name, record._asdict())

    base = collections.namedtuple(type_name, names)  # type: ignore[misc]
    return stored_by_name(type(type_name, (base,), {"__slots__": (), "__reduce__": reduce}))


def paired(array: Array, first: int = 0) -> Array:
    """From the axes (a, b, …, a′, b′, …) to (a, a′, b, b′, …). The `first` few stay in place."""
    order = np.arange(first, array.ndim).reshape(2, -1).T
    return array.transpose(*range(first), *order.flat)


def axes_of(value: Any, count: int, name: str) -> tuple[int, ...]:
    """One axis or several, of an array that has `count`, as sorted numbers from 0."""
    given = np.ravel(value).tolist()
    axes = {checks.integer(each, name, minimum=-count, maximum=count - 1) % count for each in given}
    return tuple(sorted(axes))


def contraction(
    shape: Shape, shape2: Shape, trace_axes: Any, diagonal_axes: Any, summed: str = ""
) -> tuple[str, int]:
    """For `einsum` on outputs of these shapes, and the number of entries that it traces.

    `summed` names further axes of both, which follow the outputs' and are summed over.
    """
    traced = axes_of(trace_axes, len(shape), "trace_axes")
    diagonal = axes_of(diagonal_axes, len(shape), "diagonal_axes")
    if set(traced) & set(diagonal):
        raise InputError("An axis cannot be in both trace_axes and diagonal_axes.")
    if any(shape[axis] != shape2[axis] for axis in (*traced, *diagonal)):
        raise InputError("To trace the batch axis or take its diagonal, x2 must match x1.")
    left, right, result = "abcdefgh"[: len(shape)], "", ""
    for axis, letter in enumerate(left):
        right += letter if axis in (*traced, *diagonal) else letter.upper()
        if axis not in traced:
            result += letter if axis in diagonal else letter + letter.upper()
    return f"{left}{summed},{right}{summed}->{result}", math.prod(shape[axis] for axis in traced)
