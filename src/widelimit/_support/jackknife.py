"""The jackknife over independent batches.

An array of *replicates* holds a statistic of the whole sample first, and then the same statistic
of the sample without each batch in turn.
"""

import numpy as np

from widelimit._support.checks import Array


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
