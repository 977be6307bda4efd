"""The border with JAX, which is imported only once one of its arrays is at hand.

Concrete values are computed with in NumPy, in float64, and traced ones in JAX. Either way, a result
is JAX's if an argument was.
"""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from widelimit._networks.traced import traced_settings
from widelimit._support import checks
from widelimit._support.arrays import Tensor, is_jax, is_traced
from widelimit._support.errors import FloatRangeError, warn_accuracy
from widelimit.compat._left_out import left_out


class _ImportedOnUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect every module must not load JAX.
            raise AttributeError(name)
        try:
            return getattr(importlib.import_module("jax"), name)
        except ImportError:
            raise left_out("automatic differentiation without JAX", "Install jax.") from None


jax: Any = _ImportedOnUse()


@functools.cache
def compiled(function: Callable[..., Any], static: int) -> Any:
    """`function` under `jit`, for which its first `static` arguments are constants."""
    return jax.jit(function, static_argnums=tuple(range(static)))


def _leaves(trees: Any) -> list[Any]:
    return jax.tree.leaves(trees) if sys.modules.get("jax") else []


def any_jax(*trees: Any) -> bool:
    return any(map(is_jax, _leaves(trees)))


def any_traced(*trees: Any) -> bool:
    return any(is_jax(each) and is_traced(each) for each in _leaves(trees))


def has_traced_settings(holder: Any) -> bool:
    return any_jax(traced_settings(holder))


def array(value: Any, name: str) -> Tensor:
    """`checks.finite_array`, but that traced values pass."""
    if any_traced(value):
        return as_jax(value)
    is_bfloat = is_jax(value) and value.dtype.kind == "V"  # NumPy does not count it as a number.
    return checks.finite_array(np.asarray(value, float) if is_bfloat else value, name)


def number(value: Any, name: str, **limits: float) -> Any:
    """`checks.real`, but that a traced number passes."""
    return value if any_traced(value) and not np.ndim(value) else checks.real(value, name, **limits)


def as_jax(value: Any) -> Tensor:
    """An array of floats."""
    return jax.numpy.asarray(value, float_type(value))


def float_type(*trees: Any) -> Any:
    """That in which JAX would combine the arrays in `trees`, under its present setting of x64."""
    arrays = [each for each in _leaves(trees) if isinstance(each, np.ndarray) or is_jax(each)]
    return jax.numpy.result_type(float, *(each for each in arrays if each.dtype != object))


def returned(result: Tensor, *arguments: Any) -> Tensor:
    """`result` in the library and the type that the `arguments` call for."""
    if not any_jax(result, arguments):
        return result
    dtype = float_type(arguments)
    if is_jax(result):
        return result.astype(dtype)
    if np.abs(result).max() > float(jax.numpy.finfo(dtype).max) and np.isfinite(result).all():
        raise FloatRangeError(f"The result overflows {dtype}. Turn on jax_enable_x64.")
    with jax.ensure_compile_time_eval():  # It stays concrete inside jit too.
        return jax.device_put(np.asarray(result, dtype))


def warn_if(condition: Tensor, message: str) -> None:
    """An `AccuracyWarning` that waits until a traced `condition` is known."""

    @jax.custom_batching.custom_vmap  # Under vmap there is one callback, not one for each entry.
    def anywhere(flags: Tensor) -> Tensor:
        return flags.any()

    anywhere.def_vmap(lambda size, batched, flags: (anywhere(flags), False))
    jax.debug.callback(lambda holds: warn_accuracy(message) if holds else None, anywhere(condition))


class Pytree:
    """A dataclass that JAX can look into. It is registered when first made with JAX imported."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if sys.modules.get("jax"):
            _register(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@functools.cache
def _register(kind: Any) -> None:
    static = list(getattr(kind, "_static", ()))
    names = [field.name for field in dataclasses.fields(kind) if field.name not in static]
    jax.tree_util.register_dataclass(kind, names, static)
