"""Random streams: one for each chunk of work, so that the workers do not change a result."""

import threading
from typing import Any, TypeAlias

import numpy as np

from widelimit._support.errors import InputError

Seed: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None

_sobol_lock = threading.Lock()


def root_stream(rng: Seed) -> np.random.SeedSequence:
    """A new sequence to spawn streams from. A generator advances; a seed repeats its result."""
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"rng must be a non-negative integer seed, a NumPy Generator or None; got {rng!r}."
        ) from error
    return np.random.SeedSequence(generator.integers(2**32, size=4).tolist())


def whole_seed(rng: Seed) -> int:
    """An integer that stands for `rng`, for a result that records how to repeat it."""
    drawn = int(root_stream(rng).generate_state(1)[0])
    return int(rng) if isinstance(rng, int | np.integer) else drawn


def sobol_sequence(dimensions: int, **options: Any) -> Any:
    """SciPy 1.14 loads its tables on first use, and a thread that joins in gets wrong points."""
    from scipy.stats import qmc

    with _sobol_lock:
        return qmc.Sobol(dimensions, **options)
