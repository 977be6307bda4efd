"""Cholesky's method with pivoting, which finds the rank (Higham, 2002, chapter 10).

SciPy's ``pstrf`` is twice as fast on one thread, but holds the GIL: Ctrl-C would wait 2 s on
6000 rows, and that grows as their cube (benchmarks/own_numerics.py).
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner, checkpoint, spans

_PANEL = 256


def pivoted_cholesky(matrix: Array, runner: Runner) -> Array:
    """R of shape (numerical rank, points) with RᵀR = `matrix`, whose entries are at most 1."""
    count = len(matrix)
    tolerance = 8 * count * np.finfo(np.float64).eps
    factor, rank, remaining = np.zeros((count, count)), 0, np.arange(count)
    while len(remaining):
        with one_blas_thread():
            panel, variances = _panel(matrix, tolerance)
        factor[rank : rank + len(panel), remaining] = panel
        rank += len(panel)
        if len(panel) < _PANEL:
            break
        kept = np.flatnonzero(variances > -math.inf)
        rest, remaining = np.empty((len(kept), len(kept))), remaining[kept]
        update = functools.partial(_update, rest, matrix, kept, panel[:, kept])
        list(Runner(runner.workers).map(update, spans(len(kept), _PANEL), "Factoring"))
        matrix = rest
    return factor[:rank]


def _panel(matrix: Array, tolerance: float) -> tuple[Array, Array]:
    """The next rows of the factor, and the variances still unexplained; -inf marks a pivot."""
    variances, panel = matrix.diagonal().copy(), np.empty((_PANEL, len(matrix)))
    for row in range(_PANEL):
        checkpoint()
        pivot = variances.argmax()
        if variances[pivot] <= tolerance:
            return panel[:row], variances
        panel[row] = (matrix[pivot] - panel[:row, pivot] @ panel[:row]) / np.sqrt(variances[pivot])
        panel[row, variances == -math.inf] = 0
        variances -= np.square(panel[row])
        variances[pivot] = -math.inf
    return panel, variances


def _update(rest: Array, matrix: Array, kept: NDArray[np.intp], panel: Array, rows: slice) -> None:
    rest[rows] = matrix[kept[rows]].take(kept, axis=1) - panel[:, rows].T @ panel
