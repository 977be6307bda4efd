"""How a module is called, so that all other code sees one array in and one tensor out.

Arguments that have a row for each input are flattened and put side by side in one float64 array,
which holds token ids and masks exactly. Its rows can then be chosen, compared and sent like any
others. The remaining arguments, such as flags or a causal mask, stay in the `Signature`.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from widelimit._limit.families import unwrapped
from widelimit._support.errors import InputError
from widelimit._torch.running.calls import Inputs, Module, Tensor, checked_inputs, run
from widelimit._torch.running.global_state import borrowed, import_torch

Output: TypeAlias = Callable[[Any], Any] | str | int | None
Arguments: TypeAlias = tuple[Any, ...] | dict[str, Any]  # Positional ones, or keywords.
# Of an argument with rows: its place among the leaves, the shape of a row, and its type's name.
Column: TypeAlias = tuple[int, tuple[int, ...], str]

_ADDITIVE = "additive mask"  # Of 0 and -inf. It is packed as 0 and 1, since rows must be finite.
_LARGEST_ID = 2**53  # Beyond it, float64 skips whole numbers.
_MOST_READINGS = 16  # All there are, if four arguments are in doubt.
_SEQUENCE_LAYERS = {f"torch.nn.modules.{name}" for name in ("rnn", "activation", "transformer")}


class Signature(NamedTuple):
    """Without `shared`, the module takes the rows as its one argument."""

    output: Output = None
    shared: Arguments | None = None  # With None in the place of each of the `columns`.
    columns: tuple[Column, ...] = ()

    def pack(self, x: Any, name: str = "x") -> Inputs:
        """The rows of `x`. Those that are packed already stay as they are."""
        if self.shared is None or self.has_packed(x):
            return checked_inputs(unwrapped(x), name)
        if isinstance(x, Mapping) and isinstance(self.shared, dict) and set(x) == set(self.shared):
            x = {key: x[key] for key in self.shared}
        given, shared = _leaves(x, name), _leaves(self.shared, name)
        if list(given) != list(shared):
            raise InputError(f"{name} must have the arguments that x has: {', '.join(shared)}.")
        paths = list(given)
        parts = [
            _packed(given.pop(paths[at]), paths[at], shape, kind)
            for at, shape, kind in self.columns
        ]
        for path, value in given.items():
            if not _is_same(value, shared[path]):
                raise InputError(f"{path} has no row for each input, so it must be as it is in x.")
        if len(set(map(len, parts))) > 1:
            raise InputError(f"The arguments in {name} differ in their numbers of rows.")
        return np.concatenate(parts, axis=1)

    def has_packed(self, x: Any) -> bool:
        size = sum(math.prod(shape) for _, shape, _ in self.columns)
        return isinstance(x, np.ndarray) and x.shape[1:] == (size,)

    def fingerprint(self) -> str:
        """All that the rows leave out, in full. Sweeps' journals store its hash."""
        leaves = _leaves(self.shared).items()
        shared = {at: v if (found := _array(v)) is None else found.tolist() for at, v in leaves}
        return repr((self.columns, shared))

    def unpack(self, rows: Tensor, convert: Callable[[Tensor], Tensor]) -> Arguments:
        """The module's arguments, with each tensor passed through `convert`."""
        if self.shared is None:
            return (convert(rows),)
        torch, leaves = import_torch(), list(_leaves(self.shared).values())
        parts = rows.split([math.prod(shape) for _, shape, _ in self.columns], dim=1)
        for (place, shape, kind), part in zip(self.columns, parts, strict=True):
            part = part.reshape(-1, *shape)
            is_mask = kind == _ADDITIVE
            leaves[place] = (1 - part.double()).log() if is_mask else part.to(getattr(torch, kind))
        # Copies, since the module may work in place.
        return _filled(
            self.shared, (convert(v.clone()) if torch.is_tensor(v) else v for v in leaves)
        )

    def call(self, module: Module, arguments: Arguments) -> Any:
        if _takes_time_first(module) and next(_tensors(arguments)).ndim == 3:
            raise InputError(
                f"This {type(module).__name__} reads the first axis as time, but that axis must "
                "count the inputs. Build it with batch_first=True, and give x that layout."
            )
        return self.pick(module(**arguments) if isinstance(arguments, dict) else module(*arguments))

    def pick(self, result: Any) -> Any:
        """The tensor that `output` stands for. If there is none, `calls.run` says so."""
        if callable(self.output):
            result = self.output(result)
        elif self.output is not None:
            result = _chosen(result, self.output)
        elif (logits := _parts(result).get("logits", getattr(result, "logits", None))) is not None:
            result = logits
        return next(_tensors(result), result)


def read_arguments(
    x: Any, output: Output, module_for: Callable[[Signature], Module]
) -> tuple[Signature, Inputs]:
    """The signature of `x`, and its rows. Where there is doubt, it is what a module accepts."""
    if len(readings := _readings(unwrapped(x), output)) > 1:
        for signature in readings:
            with borrowed(one_thread=True), contextlib.suppress(InputError):
                rows = signature.pack(x)
                run(module_for(signature), rows[[0, 1, 0] if len(rows) == 2 else [0, 1]])
                return signature, rows
    return readings[0], readings[0].pack(x)


def _readings(x: Any, output: Output) -> list[Signature]:
    """The ways to read `x`, with the likeliest first.

    The first array counts the inputs, unless it is named as a mask. Any other of its length has a
    row for each. But if that is also the length of a sequence, then such an array may be shared, as
    a causal mask is.
    """
    is_call = isinstance(x, tuple) and not all(map(_is_numbers, x))
    if not (is_call or isinstance(x, Mapping)):
        return [Signature(output)]
    leaves = _leaves(x)
    paths = list(leaves)
    arrays = {at: found for at, v in enumerate(leaves.values()) if (found := _array(v)) is not None}
    if not arrays:
        raise InputError("x holds no array. At least one argument must have a row for each input.")
    first = min(arrays, key=lambda place: "mask" in paths[place])
    count = len(arrays[first])
    with_rows = [place for place, array in arrays.items() if len(array) == count]
    is_in_doubt = count > 1 and any(count in array.shape[1:] for array in arrays.values())
    doubtful = [place for place in reversed(with_rows) if place != first and is_in_doubt]

    def reading(left_out: Iterable[int]) -> Signature:
        places = [place for place in with_rows if place not in left_out]
        shared = (None if at in places else _shared(v) for at, v in enumerate(leaves.values()))
        columns = tuple((at, arrays[at].shape[1:], _type_name(arrays[at])) for at in places)
        return Signature(output, _filled(x, shared), columns)

    choices = (each for n in range(len(with_rows)) for each in itertools.combinations(doubtful, n))
    return list(map(reading, itertools.islice(choices, _MOST_READINGS)))


def checked_output(output: Any) -> Output:
    if isinstance(output, bool) or not (callable(output) or isinstance(output, str | int | None)):
        raise InputError(
            "output must be a key, an attribute's name, an index, or a function of what the "
            f"module returns; got {output!r}."
        )
    return output


def _takes_time_first(module: Module) -> bool:
    """As PyTorch's own layers for sequences do by default. Another module may swap the axes."""
    return type(module).__module__ in _SEQUENCE_LAYERS and not all(
        getattr(part, "batch_first", True) for part in module.modules()
    )


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numbers, value))
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _is_branch(value: Any) -> bool:
    return isinstance(value, Mapping) or (
        isinstance(value, list | tuple) and not _is_numbers(value)
    )


def _leaves(value: Any, path: str = "x") -> dict[str, Any]:
    """What nested tuples, lists and mappings hold, by the expressions that reach it."""
    if not _is_branch(value):
        return {path: value}
    found = (_leaves(part, f"{path}[{key!r}]") for key, part in _parts(value, named=False).items())
    return {each: leaf for leaves in found for each, leaf in leaves.items()}


def _filled(value: Any, leaves: Iterator[Any]) -> Any:
    """`value` with other leaves."""
    if not _is_branch(value):
        return next(leaves)
    if isinstance(value, Mapping):
        return {key: _filled(part, leaves) for key, part in value.items()}
    return getattr(value, "_make", type(value))([_filled(part, leaves) for part in value])


def _array(value: Any) -> Inputs | None:
    """None unless `value` is a dense array of real numbers, with at least one axis."""
    if hasattr(type(value), "detach"):
        if value.layout != import_torch().strided:
            return None
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
        with contextlib.suppress(ValueError):  # The rows of a list may differ in length.
            array = np.asarray(value)
            return array if array.dtype.kind in "biuf" and array.size else None
    return None


def _shared(value: Any) -> Any:
    if hasattr(type(value), "detach"):
        return value.detach().cpu().clone()
    array = None if isinstance(value, list) else _array(value)
    return value if array is None else import_torch().tensor(array.copy())


def _is_same(value: Any, shared: Any) -> bool:
    value, torch = _shared(value), import_torch()
    if torch.is_tensor(value) and torch.is_tensor(shared):
        return torch.equal(value.to_dense().to(shared.dtype), shared.to_dense())
    return type(value) is type(shared) and value == shared


def _type_name(array: Inputs) -> str:
    if array.dtype.kind != "f":
        return array.dtype.name if array.dtype.name in ("bool", "uint8", "int32") else "int64"
    is_hidden = np.isneginf(array)
    return _ADDITIVE if is_hidden.any() and not array[~is_hidden].any() else "float64"


def _packed(value: Any, path: str, shape: tuple[int, ...], kind: str) -> Inputs:
    if (array := _array(value)) is None or array.shape[1:] != shape:
        raise InputError(f"{path} must have rows of shape {shape}, as in x. Pad them alike.")
    if kind == _ADDITIVE and not array[~np.isneginf(array)].any():
        return np.isneginf(array).reshape(len(array), -1).astype(float)
    rows = checked_inputs(value if isinstance(value, np.ma.MaskedArray) else array, path)
    rows = rows.reshape(len(array), -1).astype(float)
    if kind == _ADDITIVE or (kind != "float64" and (rows.astype(kind) != rows).any()):
        raise InputError(f"{path} must have the type that it has in x: {kind}.")
    if kind == "int64" and np.abs(rows).max() >= _LARGEST_ID:
        raise InputError(f"{path} has whole numbers beyond 2^53. Number its values from 0.")
    return rows


def _parts(value: Any, named: bool = True) -> dict[Any, Any]:
    """What a container holds, by key or position. `named` reads the fields of a record too."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if named and dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _chosen(result: Any, output: str | int) -> Any:
    parts = _parts(result)
    if isinstance(output, int) and output not in parts and -len(parts) <= output < len(parts):
        output = list(parts)[output]
    if (found := parts.get(output, getattr(result, str(output), None))) is None:
        held = f", which holds {', '.join(map(repr, parts))}" if parts else ""
        raise InputError(
            f"output={output!r} is not in what the module returns: a {type(result).__name__}{held}."
        )
    return found


def _tensors(value: Any) -> Iterator[Tensor]:
    if import_torch().is_tensor(value):
        yield value
    for part in _parts(value).values():
        yield from _tensors(part)
