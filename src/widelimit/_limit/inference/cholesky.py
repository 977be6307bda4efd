"""Cholesky factors in place and in blocks.

On 4000 rows LAPACK's is no more than a tenth faster. Through SciPy it holds the GIL, and so ignores
Ctrl-C, throughout; through NumPy it needs two more matrices in memory (benchmarks/own_numerics.py).
"""

import functools
from typing import Any

import numpy as np
from scipy import linalg

from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner, checkpoint, spans
from widelimit._support.progress import progress_bar

_BLOCK = 256  # Enough columns for BLAS to run at full speed.
_MOST_ROWS = 1024  # In one thread's task.


def factor_in_place(matrix: Array, deviations: Array, least_pivot: float, runner: Runner) -> bool:
    """Write L, with L Lᵀ = C, to the lower triangle of `matrix`; fail at a pivot too small.

    C has a unit diagonal, and C_ij = matrix_ij / (deviations_i deviations_j) above it. The entries
    above the diagonal are kept, so that a failed attempt can be repeated.
    """
    count, threads = len(matrix), Runner(runner.workers)
    blocks = spans(count, _BLOCK)
    show = runner.progress and len(blocks) > 1
    with one_blas_thread(), progress_bar("Factoring", len(blocks), show) as advance:
        for block in blocks:
            above = np.triu(_correlations(matrix, deviations, block, block), 1)
            done = matrix[block, : block.start]
            try:
                corner: Any = np.linalg.cholesky(above.T + np.eye(len(above)) - done @ done.T)
            except np.linalg.LinAlgError:
                return False
            if not corner.diagonal().min() ** 2 > least_pivot:
                return False
            np.copyto(matrix[block, block], corner, where=np.tri(len(corner), dtype=bool))
            solve = functools.partial(_factor_rows, matrix, deviations, block, corner)
            list(threads.map(solve, _even_spans(block.stop, count), "Factoring"))
            advance()
    return True


def forward_solve(factor: Array, rows: Array) -> Array:
    """Overwrite `rows` with rows L⁻ᵀ, for the L in the lower triangle of `factor`."""
    for block in spans(len(factor), _BLOCK):
        checkpoint()
        rest = rows[:, block] - rows[:, : block.start] @ factor[block, : block.start].T
        rows[:, block] = _divided(rest, factor[block, block], transposed=True)
    return rows


def backward_solve(factor: Array, rows: Array) -> Array:
    """Overwrite `rows` with rows L⁻¹."""
    for block in reversed(spans(len(factor), _BLOCK)):
        checkpoint()
        rest = rows[:, block] - rows[:, block.stop :] @ factor[block.stop :, block]
        rows[:, block] = _divided(rest, factor[block, block], transposed=False)
    return rows


def _even_spans(start: int, stop: int) -> list[slice]:
    """Row blocks for the threads. They ignore the number of workers, so rounding does too."""
    parts = 4 * -(-(stop - start) // (4 * _MOST_ROWS))
    size = max(_BLOCK // 2, -(-(stop - start) // max(parts, 1)))
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _correlations(matrix: Array, deviations: Array, rows: slice, columns: slice) -> Array:
    return matrix[rows, columns] / np.outer(deviations[rows], deviations[columns])


def _factor_rows(
    matrix: Array, deviations: Array, block: slice, corner: Array, rows: slice
) -> None:
    rest = _correlations(matrix, deviations, block, rows)
    rest -= matrix[block, : block.start] @ matrix[rows, : block.start].T
    matrix[rows, block] = _divided(rest.T, corner, transposed=True)


def _divided(rows: Array, corner: Array, *, transposed: bool) -> Array:
    """`rows` times the inverse of the lower triangle of `corner`, or of its transpose."""
    return linalg.blas.dtrsm(1.0, corner.T, rows, side=1, trans_a=not transposed, overwrite_b=1)
