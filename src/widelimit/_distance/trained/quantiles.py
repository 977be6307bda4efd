"""W₂ on the line from the Hermite coefficients of quantile functions, with a jackknife.

Write a law's quantile function as Q(Φ(z)) = Σ a_j h_j(z), with orthonormal Hermite polynomials h_j.
By Parseval's identity, W₂² between two laws is the sum of squared differences of their a_j.
A sample's a_j is a weighted sum of its sorted values, so coupled samples share most of its noise.
See docs/methods/training.md.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit._support.checks import Array, Flags
from widelimit._support.estimate import Estimate, student_reach, unless_unresolved
from widelimit._support.parallel import checkpoint

GROUPS = 32
TERMS = 6
INTERVAL = 0.95  # The confidence of `TrainedDistance.lower` and `upper`.


class Summary(NamedTuple):
    """Of each column of a sample: first with all groups of draws, then with each left out."""

    coefficients: Array  # (1 + GROUPS, columns, TERMS); the first term is the mean.
    variance: Array  # (1 + GROUPS, columns)


def summarise(sample: Array, kept: Flags | None = None) -> Summary:
    """From (draws, dependent values of each draw, columns), of which only `kept` draws count."""
    draws = np.arange(len(sample)) if kept is None else np.flatnonzero(kept)
    groups = np.repeat(draws % GROUPS, sample.shape[1])
    values = sample[draws].reshape(len(groups), -1).T
    centre = values.mean(axis=1)
    values = np.ascontiguousarray(values - centre[:, None])
    weights = functools.cache(_weights)
    coefficients = np.empty((1 + GROUPS, len(values), TERMS))
    variance = np.empty(coefficients.shape[:2])
    for place in range(1 + GROUPS):
        checkpoint()
        rest = np.compress(groups != place - 1, values, axis=1)
        rest.sort()
        coefficients[place] = rest @ weights(rest.shape[1])
        variance[place] = np.vecdot(rest, rest) / rest.shape[1] - coefficients[place, :, 0] ** 2
    coefficients[..., 0] += centre
    return Summary(coefficients, variance)


def gaussian_summary(variance: Array, count: int) -> Summary:
    """What `count` centred Gaussian values give on average, by Blom's expected order statistics.

    A sample falls short of the tails, so this differs from the law's (0, deviation, 0, …).
    """
    scores = special.ndtri((np.arange(count) + 0.625) / (count + 0.25))
    return Summary(
        np.outer(np.sqrt(variance), scores @ _weights(count)), variance * (1 - 1 / count)
    )


def _weights(count: int) -> Array:
    """The integral of h_j φ over each of `count` equally likely intervals, as (count, TERMS)."""
    edges = special.ndtri(np.arange(1, count) / count)
    density = np.exp(-(edges**2) / 2) / math.sqrt(2 * math.pi)
    roots = np.sqrt([math.factorial(term) for term in range(1, TERMS)])
    # −He_{j−1} φ is a primitive of He_j φ, and vanishes at both ends.
    primitives = -np.polynomial.hermite_e.hermevander(edges, TERMS - 2) * density[:, None] / roots
    higher = np.diff(primitives, axis=0, prepend=0, append=0)
    return np.column_stack([np.full(count, 1 / count), higher])


def means(values: Array, kept: Flags) -> Array:
    """The mean over `kept` draws, which are on the first axis, laid out as in a `Summary`."""
    groups = np.arange(len(values))[kept] % GROUPS
    shares = (groups != np.arange(-1, GROUPS)[:, None]).astype(float)
    return shares @ values[kept] / shares.sum(axis=1, keepdims=True)


def root_mean_square(differences: Array) -> Estimate:
    """√(mean over columns of Σ_j a_j²), from replicates (1 + GROUPS, columns, TERMS) of the a_j.

    The range holds at `INTERVAL`.
    """
    flat = differences.reshape(1 + GROUPS, -1) / math.sqrt(differences.shape[1])
    # Scaled so that its Gram matrix noiseᵀ noise is the jackknife's covariance.
    noise = (flat[1:] - flat[1:].mean(axis=0)) * math.sqrt((GROUPS - 1) / GROUPS)
    square = max(float(flat[0] @ flat[0] - (noise**2).sum()), 0)
    # This is 4 aᵀΣa + 4 tr Σ² on average. The true variance has 2 tr Σ², which is also its floor.
    variance = max(4 * ((noise @ flat[0]) ** 2).sum(), 2 * ((noise @ noise.T) ** 2).sum())
    errors, value = student_reach(GROUPS, INTERVAL), math.sqrt(square)
    reach = errors * math.sqrt(variance)
    lower, upper = math.sqrt(max(square - reach, 0)), math.sqrt(square + reach)
    error = max(value - lower, upper - value) / errors
    return Estimate(value, lower, upper, error, unless_unresolved("sampled", lower))
