"""Sobol' sequences, safe to start from several threads."""

import threading
from typing import Any

_lock = threading.Lock()


def sobol_sequence(dimensions: int, **options: Any) -> Any:
    """SciPy 1.14 loads its tables on first use, and a thread that joins in gets wrong points."""
    from scipy.stats import qmc

    with _lock:
        return qmc.Sobol(dimensions, **options)
