"""A user's NumPy function on arrays of PyTorch or JAX, with the derivative that it is given."""

import functools
from typing import Any

import array_api_compat
import numpy as np

from widelimit._support.arrays import Tensor
from widelimit._support.errors import NotCoveredError


def in_numpy(z: Tensor, function: Any, derivative: Any) -> Tensor:
    """`function` of each entry of z. It also works under `jit` and `vmap`."""
    if array_api_compat.is_torch_array(z):
        return _torch_function().apply(z, function, derivative)
    import jax

    def on_host(z: Any) -> Any:
        return function(np.asarray(z, float)).astype(z.dtype)

    @jax.custom_jvp
    def call(z: Tensor) -> Tensor:
        result = jax.ShapeDtypeStruct(z.shape, z.dtype)
        return jax.pure_callback(on_host, result, z, vmap_method="expand_dims")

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
