"""Borrows the settings that PyTorch keeps for the whole process, and puts them back.

Modules draw their weights and masks from a global generator, which only one thread at a time can
have to itself, hence the lock.
"""

import contextlib
import os
import pickle
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit._support.errors import import_extra
from widelimit._support.parallel import checkpoint

SEEDS = 2**32  # PyTorch's generator reads only the low 32 bits of a seed.
_lock = threading.RLock()


def import_torch() -> Any:
    return import_extra("torch", "torch")


@contextlib.contextmanager
def borrowed(*, one_thread: bool = False, default_type: Any = None) -> Iterator[Any]:
    """Yields torch, with the CPU as the default device and with gradients enabled.

    Rounding depends on the number of threads, so a seeded result needs `one_thread`.
    """
    torch, lock = import_torch(), _lock
    with contextlib.ExitStack() as restore:
        while not lock.acquire(timeout=0.1):
            checkpoint()
        restore.callback(lock.release)
        restore.enter_context(saved_generators())
        if default_type:
            restore.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(default_type)
        if not torch.empty(0).is_cpu:  # Naming a device slows every operation.
            restore.enter_context(torch.device("cpu"))
        if one_thread:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        with torch.inference_mode(False), torch.enable_grad():
            yield torch


@contextlib.contextmanager
def saved_generators() -> Iterator[None]:
    """Puts back the state of every generator that `seed_generators` sets."""
    torch = import_torch()
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
        restore.callback(random.setstate, random.getstate())
        yield


def seed_generators(seed: int) -> None:
    """Seeds PyTorch, and the global generators of NumPy and Python, which some modules use."""
    import_torch().default_generator.manual_seed(seed)
    # All three are Mersenne twisters, which would repeat each other if they were seeded alike.
    np.random.seed([seed, 1])  # noqa: NPY002
    random.seed(2 * SEEDS + seed)


@contextlib.contextmanager
def device_generator(device: Any) -> Iterator[None]:
    """Seeds an accelerator's generator from the state of Python's, and puts it back afterwards.

    If it was drawn on, the host's generators advance. So they alone decide and show what is random.
    """
    torch = import_torch()
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "get_rng_state"):
        yield
        return
    saved, seed = backend.get_rng_state(device), hash(random.getstate()[1]) % SEEDS
    seeded = torch.Generator(device).manual_seed(seed).get_state()
    backend.set_rng_state(seeded, device)
    try:
        yield
        if not torch.equal(backend.get_rng_state(device), seeded):
            random.random(), torch.rand(1, device="cpu")
    finally:
        backend.set_rng_state(saved, device)


def python_generators() -> bytes:
    """The state of the generators other than PyTorch's, to tell whether some code drew on them."""
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))  # noqa: NPY002


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
