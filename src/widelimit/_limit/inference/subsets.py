"""The rows on which settings are chosen, so that the choice holds for the whole table.

A random subset misleads in two ways. It misses rare targets, and its rows lie farther apart than
the table's, so detail that the table resolves looks like noise.
"""

import math

import numpy as np
from numpy.typing import NDArray

from widelimit._limit.inference.training import Indices, Rows
from widelimit._support.checks import Array
from widelimit._support.floats import ratio

_ORDINARY_SQUARE = 9.0  # A value within three standard deviations is drawn as often as any other.
_MOST_COPIES = 10**9  # Sums of them then stay within int64.
_DISPUTED_SHARE = 0.1  # Of the repeated inputs. Copied records hardly ever disagree this often.


def with_rare_rows(values: Array, weights: Array, most: int) -> tuple[Indices, Array]:
    """At most `most` rows, drawn so that those with an unusual value in any column are not missed.

    This is priority sampling. Each row comes with the number that it stands for, and a sum with
    those weights is an unbiased estimate of the sum over all rows. Every call draws the same.
    """
    count = len(values)
    if count <= most:
        return np.arange(count), np.ones(count)
    rarity = np.ones(count)
    for column in values.T:
        column = ratio(column, np.abs(column).max())
        squares = weights * np.square(column - np.average(column, weights=weights))
        rarity = np.maximum(rarity, ratio(squares, _ORDINARY_SQUARE * squares.mean()))
    priorities = rarity / (1 - np.random.default_rng(0).random(count))
    threshold, *_ = top = np.argpartition(priorities, count - most - 1)[count - most - 1 :]
    rows = np.sort(top[1:])
    return rows, np.maximum(priorities[threshold] / rarity[rows], 1)


def neighbourhoods(x: Array, size: int) -> list[Indices]:
    """All rows, in groups of at most `size` that lie close together: the cells of a k-d tree."""
    if len(x) <= size:
        return [np.arange(len(x))]
    from scipy.spatial import cKDTree

    order = cKDTree(x.reshape(len(x), -1), leafsize=size // 4).indices
    return np.array_split(order, 2 ** math.ceil(math.log2(len(x) / size)))


def counted_rows(
    inputs: Array, rows: Rows, *, fewest_distinct: float = 0.0
) -> tuple[Indices, Array]:
    """The rows that differ in their `inputs` or targets, and the weight of each as evidence.

    A copied record would look like proof that there is no noise, so its weight is at most 1. But
    discrete features repeat by chance, and their frequencies are the evidence. That is assumed
    where repeated inputs often disagree, or the share of distinct rows is below `fewest_distinct`.
    """
    table = np.column_stack([inputs, rows.targets])
    table, first, place = np.unique(table, axis=0, return_index=True, return_inverse=True)
    weights = np.bincount(place.reshape(-1), rows.weights).astype(float)
    copies = whole_copies(weights)
    at = np.unique(table[:, : -rows.targets.shape[1]], axis=0, return_inverse=True)[1].reshape(-1)
    repeated, disputed = (np.bincount(at, copies) > 1).sum(), (np.bincount(at) > 1).sum()
    by_chance = disputed > _DISPUTED_SHARE * repeated or len(first) < fewest_distinct * copies.sum()
    return first, np.minimum(weights, 1) * (copies if by_chance else 1)


def whole_copies(weights: Array) -> NDArray[np.int64]:
    """How many observations a row of each weight counts as."""
    return np.clip(weights.round(), 1, _MOST_COPIES).astype(np.int64)
