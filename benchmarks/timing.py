"""The one way in which benchmarks take a time."""

import time

COMPARED_REPEATS = 3  # For each side of a comparison with the peer.
LONG_SECONDS = 10  # A call that takes so long averages over the host's noise, and is not repeated.


def best_time(work, repeats=9):
    """The least wall time of `repeats` calls after a warm-up, and the last result."""
    result, best = work(), float("inf")
    for _ in range(repeats):
        del result
        start = time.perf_counter()
        result = work()
        best = min(best, time.perf_counter() - start)
        if best > LONG_SECONDS:
            break
    return best, result
