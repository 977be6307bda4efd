"""What PyTorch and JAX each spell in their own way: loops, angles, precision and records."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from widelimit._limit.kernels.public import Kernels
from widelimit._networks.activations import arcs
from widelimit._support.arrays import Tensor, is_foreign, is_jax, is_torch, like, namespace

# Entries in the largest array of a block. A CPU is quickest within its cache, and any other device
# with much work for each launch.
_ENTRIES_ON_CPU, _ENTRIES_ELSEWHERE = 2**18, 2**24


def block_entries(array: Tensor) -> int:
    if is_torch(array):
        on_cpu = array.device.type == "cpu"
    else:
        on_cpu = not is_foreign(array) or sys.modules["jax"].default_backend() == "cpu"
    return _ENTRIES_ON_CPU if on_cpu else _ENTRIES_ELSEWHERE


def in_blocks(
    function: Callable[..., tuple[Tensor, ...]], arrays: tuple[Tensor, ...], cost: int
) -> tuple[Tensor, ...]:
    """`function` of the `arrays`, some rows at a time. A row takes `cost` entries of memory.

    The backward pass computes each block again, so only one block's inner values exist at a time.
    """
    xp, count = namespace(*arrays), len(arrays[0])
    size = max(block_entries(arrays[0]) // cost, 1)
    if count <= size:
        return function(*arrays)
    if is_torch(arrays[0]):
        blocks = zip(*(each.split(size) for each in arrays), strict=True)
        found = [_checkpointed(function, *block) for block in blocks]
    elif is_foreign(arrays[0]):
        found = _scanned(function, arrays, size)
    else:
        found = [function(*(each[i : i + size] for each in arrays)) for i in range(0, count, size)]
    return tuple(xp.concat(list(pieces)) for pieces in zip(*found, strict=True))


def _checkpointed(function: Callable[..., Any], *block: Tensor) -> Any:
    import torch.utils.checkpoint

    if torch._C._are_functorch_transforms_active():  # torch.func cannot take checkpoints.
        return function(*block)
    options = {"use_reentrant": False, "preserve_rng_state": False}
    return torch.utils.checkpoint.checkpoint(function, *block, **options)


def _scanned(function: Callable[..., Any], arrays: tuple[Tensor, ...], size: int) -> list[Any]:
    """A loop that `jit` compiles once, over blocks of one size. Repeats of a row fill the last."""
    import jax

    count = len(arrays[0])
    blocks = -(-count // size)
    size = -(-count // blocks)

    def stacked(array: Tensor) -> Tensor:
        padding = [(0, blocks * size - count)] + [(0, 0)] * (array.ndim - 1)
        return jax.numpy.pad(array, padding, mode="edge").reshape(blocks, size, *array.shape[1:])

    body = jax.checkpoint(lambda block: function(*block), prevent_cse=False)
    found = jax.lax.map(body, tuple(map(stacked, arrays)))
    return [[each.reshape(-1, *each.shape[2:])[:count] for each in found]]


def computed_once(array: Tensor) -> Tensor:
    """JAX's compiler would compute it again for each of its readers, unless it ends in a division.

    Through a few convolutions, that repeats the first layer hundreds of times.
    """
    if not is_jax(array):
        return array
    return array / sys.modules["jax"].lax.optimization_barrier(like(1, array))


def atan2(y: Tensor, x: Tensor) -> Tensor:
    return _polynomial_atan2()(y, x) if is_jax(y) else namespace(y).atan2(y, x)


@functools.cache
def _polynomial_atan2() -> Any:
    """On a CPU, JAX's own calls the C library for each entry, which is ten times as slow."""
    import jax
    from jax import numpy as jnp

    @jax.custom_jvp
    def angle(y: Tensor, x: Tensor) -> Tensor:
        radius = jnp.sqrt(x * x + y * y)
        gap, series = 1 - abs(x) / radius, 0.0
        for coefficient in reversed(arcs.RELU_TABLES[1]):  # Of θ / (π √gap).
            series = series * gap + coefficient
        length = jnp.sqrt(radius * (radius + abs(x)))  # |y| / length is √gap.
        obtuse = jnp.where(y >= 0, length, -length) - y * series
        return math.pi * jnp.where(x >= 0, y * series, obtuse) / length

    angle.defjvps(
        lambda dy, _, y, x: dy * (x / (x * x + y * y)),
        lambda dx, _, y, x: dx * (-y / (x * x + y * y)),
    )
    return lambda y, x: angle(*jnp.broadcast_arrays(y, x))


def full_precision(array: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Under autocast, and in JAX on a GPU, products of matrices would keep only three digits."""
    if is_torch(array):
        torch = sys.modules["torch"]
        if torch._C._is_any_autocast_enabled():
            return torch.autocast(array.device.type, enabled=False)
    elif is_foreign(array):
        return sys.modules["jax"].default_matmul_precision("highest")
    return np.errstate(all="ignore")  # The result is checked as a whole.


def record(nngp: Tensor, ntk: Tensor) -> Kernels:
    """It can be returned from a function that `jit` or `vmap` transforms."""
    if is_foreign(nngp):
        _register(is_torch(nngp))
    return Kernels(nngp=nngp, ntk=ntk)


@functools.cache
def _register(with_torch: bool) -> None:
    if with_torch:
        sys.modules["torch"].export.register_dataclass(Kernels)
    else:
        sys.modules["jax"].tree_util.register_dataclass(Kernels, ["nngp", "ntk"], [])
