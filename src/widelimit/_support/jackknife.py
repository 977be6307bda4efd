"""The jackknife over independent batches.

An array of *replicates* holds a statistic of the whole sample first, and then the same statistic
of the sample without each batch in turn.
"""

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.estimate import CONFIDENCE, student_reach
from widelimit._support.floats import ratio

BATCHES = 16


def replicated_sums(batches: Array) -> Array:
    """The replicates of a sum, from each batch's part of it."""
    total = batches.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - batches])


def debiased(replicates: Array) -> Array:
    """The statistic without its bias of order 1 / draws."""
    whole, left_out = replicates[0], replicates[1:]
    return whole + (len(left_out) - 1) * (whole - left_out.mean(axis=0))


def standard_error(replicates: Array) -> Array:
    left_out = replicates[1:]
    return np.sqrt(len(left_out) - 1) * left_out.std(axis=0)


def length_range(replicates: Array) -> tuple[float, float, float]:
    """A vector's length, without what noise adds to it, and the ends of its range."""
    batches = len(replicates) - 1
    estimates = replicates[0] + (batches - 1) * (replicates[0] - replicates[1:])  # One from each.
    unit = float(np.abs(estimates).max()) or 1.0  # Their fourth powers must stay in range.
    found = length_interval((estimates / unit) @ (estimates / unit).T, batches, CONFIDENCE)
    length, lower, upper = (unit * float(each) for each in found)
    return length, lower, upper


def length_interval(products: Array, chains: int, confidence: float) -> tuple[Array, Array, Array]:
    """A vector's length and limits, from its estimates' inner `products` (..., batches, batches).

    The square is estimated from pairs in different chains, so that noise does not add to it. With Σ
    the covariance of the mean estimate, its variance is 4 w² σ² + 2 tr Σ² at a true length w, where
    σ² is Σ along the vector. The limits are the w from which the estimate is just not too far.
    """
    batches = products.shape[-1]
    chain = np.arange(batches) * chains // batches
    square = products[..., chain[:, None] != chain].mean(axis=-1)
    along = products.mean(axis=-1)
    plain_square = along.mean(axis=-1)
    variance = ratio(along.var(axis=-1, ddof=1) / batches, plain_square)
    centred = products - along[..., None] - along[..., None, :] + plain_square[..., None, None]
    spread = centred[..., ~np.eye(batches, dtype=bool)].var(axis=-1)
    spread /= (batches - 2) ** 2 * (1 - 1 / chains)  # tr Σ², and more as pairs are left out.
    # One direction's share of the noise, which is a χ² and so has a long upper tail.
    typical = ratio(spread, np.einsum("...ii->...", centred) / (batches * (batches - 1)))
    variance = np.maximum(variance, typical / 2)
    t = student_reach(batches, confidence)

    def limit(estimate: Array, sign: int) -> Array:
        shift = 2 * t * t * variance
        reach = np.sqrt(shift * (shift + 2 * estimate) + 2 * t * t * spread)
        return np.sqrt(np.maximum(estimate + shift + sign * reach, 0))

    square = np.maximum(square, 0)
    lower = limit(np.maximum(square - max(t * t - 1, 0) * typical, 0), -1)
    return np.sqrt(square), lower, limit(square, 1)
