"""Draws from the Gaussian process that a network tends to."""

import ctypes
import functools

import numpy as np
from numba.extending import get_cython_function_address
from numpy.typing import NDArray

from widelimit._networks.graph import Graph, Node, costs
from widelimit._support import tasks
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError
from widelimit._support.interrupts import interruptibly
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import Runner


def require_gaussian_limit(graph: Graph[Node]) -> None:
    if not graph.last.gaussian:
        raise NotCoveredError(
            f"The outputs of {graph.last.where} do not tend to independent Gaussian processes. "
            "End net in a Dense layer."
        )


def sample_gaussian(
    covariance: Array,
    scales: Array,
    shape: tuple[int, int, int],
    copies: NDArray[np.intp],
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Array:
    """A sample of `shape` whose outputs are N(0, `covariance`) on the distinct inputs.

    `covariance` is overwritten. Its rounding is relative to the variances `scales`, and the rank
    is judged in those units, so that a small input is not lost beside a large one.
    """
    deviations = np.sqrt(scales)
    divisors = np.where(deviations > 0, deviations, 1)
    covariance /= divisors
    covariance /= divisors[:, None]
    factor = pivoted_cholesky(covariance)
    factor *= deviations
    rank, count = factor.shape
    draw = functools.partial(_draws, factor, shape[2])
    nanoseconds = costs.product(count, rank, shape[2]) + shape[1] * shape[2]
    size = tasks.task_size(nanoseconds, overhead=factor.size)  # Each task reads the whole factor.
    return tasks.collect(draw, shape, copies, size, stream, runner)


def pivoted_cholesky(matrix: Array) -> Array:
    """R of shape (numerical rank, points) with RᵀR = `matrix`, whose entries are at most 1.

    `matrix` is overwritten. LAPACK's ``dpstrf`` is called by its address, because SciPy's wrapper
    holds the GIL: Ctrl-C would wait for seconds on 6000 rows (benchmarks/own_numerics.py).
    """
    matrix, count = np.require(matrix, np.float64, ["C", "W"]), len(matrix)
    tolerance = np.array(8 * count * np.finfo(np.float64).eps)
    if matrix.diagonal().max(initial=0) <= tolerance:  # LAPACK takes any positive first pivot.
        return np.empty((0, count))
    size, rank, status = (np.array(each, np.intc) for each in (count, 0, 0))
    pivots, work = np.empty(count, np.intc), np.empty(2 * count)
    # Fortran's lower triangle is the upper one in C's order.
    arguments = np.array(b"L"), size, matrix, size, pivots, rank, tolerance, work, status
    address = get_cython_function_address("scipy.linalg.cython_lapack", "dpstrf")
    dpstrf = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(address)
    interruptibly(dpstrf, *(each.ctypes for each in arguments))  # Each keeps its array alive.
    return np.triu(matrix[:rank]).take(np.argsort(pivots), axis=1)


def _draws(factor: Array, outputs: int, draws: int, generator: np.random.Generator) -> Array:
    values = standard_normal(generator, (draws * outputs, len(factor))) @ factor
    return values.reshape(draws, outputs, -1).mT
