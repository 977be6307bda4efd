"""Code on the Python array API runs on NumPy, PyTorch and JAX alike. This is what the API lacks.

Neither PyTorch nor JAX is imported unless one of its arrays is at hand.
"""

import importlib
import math
import sys
from typing import Any, TypeAlias

import array_api_compat
import numpy as np
import scipy.special

Tensor: TypeAlias = Any  # An array of any of the three libraries.


def is_torch(value: Any) -> bool:
    """Whether `value` is a tensor, or stands for one as the proxies of `from_torch` do."""
    return hasattr(type(value), "__torch_function__")


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and isinstance(value, jax.Array))


def is_foreign(value: Any) -> bool:
    """Whether `value` is an array of PyTorch or of JAX."""
    if type(value) is np.ndarray:  # The samplers ask often, and JAX's isinstance is slow.
        return False
    return is_torch(value) or is_jax(value)


def is_traced(value: Any) -> bool:
    """Whether a number in place of `value` would lose a gradient, or there is none, as in `jit`."""
    if is_torch(value):
        torch = sys.modules["torch"]
        return (
            value.requires_grad
            or torch._C._functorch.is_functorch_wrapped_tensor(value)
            or torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        )
    jax = sys.modules.get("jax")
    return bool(jax and isinstance(value, jax.core.Tracer))


def is_known(condition: Tensor) -> bool:
    """Whether `condition` is true, as far as anyone can tell: under `jit` or `vmap`, nobody can."""
    try:
        return bool(condition)
    except (TypeError, RuntimeError):  # JAX's error, and PyTorch's.
        return False


def namespace(*arrays: Tensor) -> Any:
    """The functions of the arrays' library. NumPy's serve unless one of them is foreign."""
    foreign = [each for each in arrays if is_foreign(each)]
    if foreign and all(map(is_torch, foreign)):  # array_api_compat would refuse a proxy.
        return importlib.import_module("array_api_compat.torch")
    return array_api_compat.array_namespace(*foreign) if foreign else np


def like(constant: Any, array: Tensor, dtype: Any = None) -> Tensor:
    """`constant` in the library of `array`, on its device and, by default, in its type."""
    xp, dtype = namespace(array), dtype or array.dtype
    if is_foreign(constant) and namespace(constant) is xp:
        return (
            constant.to(array.device, dtype) if hasattr(constant, "to") else constant.astype(dtype)
        )
    if is_torch(array):
        return xp.asarray(np.array(constant), dtype=dtype, device=array.device)
    return xp.asarray(constant, dtype=dtype)  # JAX moves it to the arrays that it meets.


def special(array: Tensor) -> Any:
    """The library's special functions. All three have erf, erfc, ndtr and expit."""
    if is_torch(array):
        return sys.modules["torch"].special
    if is_foreign(array):
        import jax.scipy.special

        return jax.scipy.special
    return scipy.special


def math_for(number: Any) -> Any:
    """`math`, unless the number is held in a foreign array. NumPy's scalars would widen float32."""
    return namespace(number) if is_foreign(number) else math


def detached(array: Tensor) -> Tensor:
    """The same values, through which no gradient passes."""
    if is_torch(array):
        return array.detach()
    return sys.modules["jax"].lax.stop_gradient(array) if is_foreign(array) else array


def correlate(images: Tensor, kernel: Tensor, strides: Any, dilation: Any) -> Tensor:
    """PyTorch's convolution, without padding. `kernel` is (*window, inputs, outputs)."""
    convolve = getattr(sys.modules["torch"], f"conv{len(strides)}d")
    filters = kernel.movedim((-1, -2), (0, 1))
    return convolve(images.movedim(-1, 1), filters, None, strides, 0, dilation).movedim(1, -1)


# The libraries differ in the slopes of `maximum` and `abs` at a tie. In these functions, 0 belongs
# to the negative side, as it does in PyTorch's activations.


def step(z: Tensor) -> Tensor:
    """1 where z > 0, and 0 elsewhere."""
    return like(z > 0, z) if is_foreign(z) else np.greater(z, 0) * 1.0


def positive_part(z: Tensor) -> Tensor:
    if is_torch(z):
        return z.relu()
    return namespace(z).where(z <= 0, 0.0, z) if is_foreign(z) else np.maximum(z, 0.0)


def negative_part(z: Tensor) -> Tensor:
    return namespace(z).where(z > 0, 0.0, z) if is_foreign(z) else np.minimum(z, 0.0)


def magnitude(z: Tensor) -> Tensor:
    return namespace(z).where(z > 0, z, -z) if is_foreign(z) else np.abs(z)
