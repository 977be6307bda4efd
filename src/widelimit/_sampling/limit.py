"""Draws from the Gaussian process that a network tends to."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._kernels import kernel_matrices
from widelimit._networks import Network, check_network, lower
from widelimit._sampling import costs, tasks
from widelimit._sampling.normals import standard_normal
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.distinct import distinct_inputs
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, root_stream


def sample_limit(
    net: Network,
    x: ArrayLike,
    draws: int,
    *,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Array:
    """Draws from the infinite-width limit: each output is N(0, K), K = ``nngp(net, x)``.

    K may be singular: the draws then lie in its range, and no jitter is added.
    The arguments are those of `sample`.

    Returns
    -------
    Shape (draws, inputs, outputs). Equal inputs have exactly equal outputs.
    """
    check_network(net)
    x, draws = checks.inputs(x), checks.integer(draws, "draws")
    runner, stream = Runner(workers, executor, progress), root_stream(rng)
    last = lower(net, x.shape[1:])[-1]
    if not last.after.gaussian:
        raise InputError(
            f"The outputs of {last.where} do not tend to independent Gaussian processes. "
            "End net in a Dense layer."
        )
    distinct, copies = distinct_inputs(x)
    count, outputs = len(distinct), last.after.shape[0]
    shape, nanoseconds = (draws, len(x), outputs), costs.product(count, count, outputs)
    tasks.require_feasible(shape, nanoseconds, runner)
    require_memory(24.0 * count**2, f"Factoring the kernel of {count:,} inputs", "Use fewer.")
    (kernel,) = kernel_matrices(net, distinct, None, ("nngp",), runner)
    draw = functools.partial(gaussian_draws, covariance_factor(kernel), outputs)
    return tasks.collect(draw, shape, copies, nanoseconds, stream, runner)


def covariance_factor(covariance: Array) -> Array:
    """F of shape (points, numerical rank) with F Fᵀ = `covariance`, which is overwritten."""
    from scipy.linalg import lapack

    # On correlations, so that the rank does not depend on the scale of each point.
    deviations = np.sqrt(covariance.diagonal())
    divisors = np.where(deviations > 0, deviations, 1)
    covariance /= divisors
    covariance /= divisors[:, None]
    tolerance = 8 * len(covariance) * np.finfo(np.float64).eps
    with one_blas_thread():
        triangle, order, rank, _ = lapack.dpstrf(covariance.T, tolerance, lower=1, overwrite_a=1)
    return np.tril(triangle[:, :rank])[np.argsort(order)] * deviations[:, None]


def gaussian_draws(
    factor: Array, outputs: int, draws: int, generator: np.random.Generator
) -> Array:
    """Shape (draws, points, outputs), each output N(0, F Fᵀ) for the `factor` F."""
    values = standard_normal(generator, (draws * outputs, factor.shape[1])) @ factor.T
    return values.reshape(draws, outputs, -1).mT
