"""A user's function, which was written for one library, on the arrays of another."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit._support.arrays import Tensor, is_jax, is_torch
from widelimit._support.errors import NotCoveredError


@contextlib.contextmanager
def jax_like_numpy() -> Iterator[None]:
    """A function that was written with JAX then keeps float64, and gives numbers even under jit."""
    with contextlib.ExitStack() as stack:
        if jax := sys.modules.get("jax"):
            home = jax if hasattr(jax, "enable_x64") else jax.experimental  # Before JAX 0.8.
            stack.enter_context(home.enable_x64(True))
            stack.enter_context(jax.ensure_compile_time_eval())
        yield


def can_trace(function: Any, z: Tensor) -> bool:
    """Whether z is JAX's and `function` was written with JAX, which can then differentiate it."""
    if not is_jax(z):
        return False
    try:
        return bool(sys.modules["jax"].eval_shape(lambda z: function(z), z).shape == z.shape)
    except (TypeError, ValueError, AttributeError, IndexError):
        return False


def in_numpy(z: Tensor, function: Any, derivative: Any) -> Tensor:
    """`function` of each entry of z. It also works under `jit` and `vmap`."""
    if is_torch(z):
        return _torch_function().apply(z, function, derivative)
    import jax

    dtype = z.dtype

    # Numbers cross as bytes, since a callback's thread may have another setting of x64.
    def on_host(raw: Any) -> Any:
        values = function(np.ascontiguousarray(raw).view(dtype).astype(float))
        return values.astype(dtype).view(np.uint8)

    @jax.custom_jvp
    def call(z: Tensor) -> Tensor:
        raw = jax.lax.bitcast_convert_type(z, np.uint8)
        result = jax.ShapeDtypeStruct(raw.shape, raw.dtype)
        raw = jax.pure_callback(on_host, result, raw, vmap_method="expand_dims")
        return jax.lax.bitcast_convert_type(raw, dtype)

    call.defjvps(lambda change, _, z: change * _slope(z, derivative))
    return call(z)


def _slope(z: Tensor, derivative: Any) -> Tensor:
    if derivative is None:
        raise NotCoveredError("A custom activation has no second derivative. Use a built-in.")
    return in_numpy(z, derivative, None)


@functools.cache
def _torch_function() -> Any:
    import torch

    class InNumPy(torch.autograd.Function):
        @staticmethod
        def forward(z: Tensor, function: Any, derivative: Any) -> Tensor:
            values = function(z.detach().cpu().double().numpy())
            return torch.tensor(values, dtype=z.dtype, device=z.device)

        @staticmethod
        def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            z, _, context.derivative = inputs
            context.save_for_backward(z)
            context.save_for_forward(z)

        @staticmethod
        def jvp(context: Any, change: Tensor, *_: Any) -> Tensor:
            return change * _slope(context.saved_tensors[0], context.derivative)

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
            return InNumPy.jvp(context, gradient), None, None  # The Jacobian is diagonal.

        @staticmethod
        def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, Any]:
            return InNumPy.apply(*inputs), axes[0]

    return InNumPy
