"""One run of the user's training, with the global generators seeded."""

import contextlib
import functools
import math
import numbers
import random
import reprlib
import sys
from collections.abc import Callable, Iterator
from typing import SupportsFloat, TypeAlias

import numpy as np

from widelimit._support.errors import InputError
from widelimit._torch.running import global_state

Train: TypeAlias = Callable[[int, float], SupportsFloat]


def run(train: Train, task: tuple[int, float, int]) -> float:
    """The loss for a width, rate and seed. It is infinite if the run diverged."""
    width, rate, seed = task
    call = f"train({width}, {rate:g})"
    with global_state._lock:  # Threads share the generators, so they take turns.
        had_torch = "torch" in sys.modules
        try:
            with _seeded(seed), np.errstate(over="ignore", invalid="ignore"):
                loss = train(width, rate)
        except Exception as error:
            # PyTorch reports a step beyond float32 as a RuntimeError with these words.
            is_overflow = isinstance(error, OverflowError | FloatingPointError)
            if not is_overflow and "without overflow" not in str(error):
                raise InputError(
                    f"The training failed at width {width} and rate {rate:g}, with "
                    f"{type(error).__name__}: {error}. Call {call} to see why. If this is how it "
                    "diverges, catch the error and return math.inf."
                ) from error
            loss = math.inf
        if not had_torch and "torch" in sys.modules:  # `train` imported it, too late for the seed.
            return run(train, task)
    if getattr(loss, "ndim", None) == 0 and hasattr(loss, "item"):
        loss = loss.item()
    if isinstance(loss, bool) or not isinstance(loss, numbers.Real):
        raise InputError(
            f"{call} returned {reprlib.repr(loss)}. It must return one loss, as a float or a "
            "tensor with no axes."
        )
    return float(loss) if math.isfinite(loss) else math.inf


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Unlike `global_state.borrowed`, it needs no PyTorch, and keeps the user's default device."""
    with contextlib.ExitStack() as restore:
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
        restore.callback(random.setstate, random.getstate())
        if torch := sys.modules.get("torch"):
            restore.enter_context(global_state.saved_generators())
            global_state.seed_generators(seed)
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            torch.cuda.manual_seed_all(seed)  # It waits until a GPU is first used.
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # Rounding depends on the number of threads.
        else:  # The same streams as `seed_generators` gives.
            np.random.seed([seed, 1])  # noqa: NPY002
            random.seed(2 * global_state.SEEDS + seed)
        yield


def name_of(train: Train) -> str:
    """What a journal can know of a training: its name, and the plain values bound to it."""
    if not isinstance(train, functools.partial):
        return getattr(train, "__name__", type(train).__name__)
    bound = [*enumerate(train.args), *sorted(train.keywords.items())]
    plain = [f"{key}={value!r}" for key, value in bound if isinstance(value, str | int | float)]
    return f"{name_of(train.func)}({', '.join(plain)})"
