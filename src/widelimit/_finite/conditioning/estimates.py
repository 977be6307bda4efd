"""What each method returns, and how its batches become intervals for a distance."""

import math
from typing import NamedTuple

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.estimate import student_reach
from widelimit._support.floats import ratio
from widelimit.stored import stored_by_name


class Tests(NamedTuple):
    """Some test rows, and the limit's posterior there."""

    x: Array
    mean: Array  # (tests, targets)
    deviation: Array  # (tests, 1)


@stored_by_name
class Diagnostics(NamedTuple):
    """The worst over some quantities. None where it does not apply to the method."""

    r_hat: float | None = None
    effective_samples: float | None = None
    expansion_parameter: float | None = None


class Moments(NamedTuple):
    """Each is (tests, targets)."""

    mean: Array
    variance: Array
    mean_standard_error: Array
    variance_standard_error: Array


@stored_by_name
class Evidence(NamedTuple):
    """The log evidence less the limit's."""

    shift: float
    standard_error: float
    caveat: str | None = None


def worst(*found: Diagnostics) -> Diagnostics:
    columns = ([each for each in column if each is not None] for column in zip(*found, strict=True))
    picks = zip((max, min, max), columns, strict=True)
    return Diagnostics(*(pick(column) if column else None for pick, column in picks))


def effort_for(effort: float) -> str:
    """`effort`, rounded up to two digits."""
    unit = 10.0 ** (math.floor(math.log10(effort)) - 1)
    return f"effort={math.ceil(effort / unit) * unit:g}"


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
