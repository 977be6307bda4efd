"""Chooses the rows, or the pairs of rows, over which a marginal distance is averaged."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array, Flags
from widelimit._support.errors import NotCoveredError
from widelimit._support.phrases import counted

QUESTIONS = ("outputs", "differences")
MOST_ITEMS = 96
_PAIRS_PER_STRATUM = 64


class Items(NamedTuple):
    rows: NDArray[np.intp]  # (items, 1) for outputs, and (items, 2) for differences.
    population: int  # How many there were to choose from.

    @property
    def are_pairs(self) -> bool:
        return self.rows.shape[1] == 2

    def kept(self, flags: Flags) -> "Items":
        """The others have no variance, and nor has a like share of those that were not chosen."""
        return Items(self.rows[flags], max(round(self.population * flags.mean()), int(flags.sum())))

    def sampling_variance(self, values: Array) -> float:
        """Of the mean of `values`. Neighbouring strata are alike, so their differences show it."""
        if len(values) < 2:
            return 0.0
        unseen = 1 - len(values) / self.population
        return unseen * float(np.square(np.diff(values)).mean()) / 2 / len(values)

    def __str__(self) -> str:
        total = counted(self.population, "pair" if self.are_pairs else "row")
        return total if len(self.rows) == self.population else f"{len(self.rows)} of {total}"


def choose_items(
    of: str, x: Array, rows: NDArray[np.intp], most: int, generator: np.random.Generator
) -> Items:
    """At most `most` of these `rows` of `x`, or of their pairs.

    An item's distance depends much on the size of its row, or of its pair's difference. So they
    are sorted by that size into equal strata, and one is drawn from each.
    """
    if of == "outputs":
        candidates, population = rows[:, None], len(rows)
    elif len(rows) < 2:
        raise NotCoveredError("Differences need at least two different rows of x.")
    else:
        population = math.comb(len(rows), 2)
        # The pairs (i, j) with j < i are numbered i (i − 1) / 2 + j.
        count = min(_PAIRS_PER_STRATUM * most, population)
        numbers = generator.choice(population, count, replace=False).tolist()
        later = [(1 + math.isqrt(1 + 8 * number)) // 2 for number in numbers]
        pairs = [(i, number - math.comb(i, 2)) for i, number in zip(later, numbers, strict=True)]
        candidates = rows[np.array(pairs)]
    if len(candidates) <= most:
        return Items(candidates, population)
    flat = x.reshape(len(x), -1) / (np.abs(x).max() or 1)
    vectors = flat[rows] if of == "outputs" else flat[candidates[:, 0]] - flat[candidates[:, 1]]
    shuffle = generator.permutation(len(candidates))  # Equal sizes must not keep the table's order.
    order = shuffle[np.einsum("ij,ij->i", vectors, vectors)[shuffle].argsort(kind="stable")]
    places = (np.arange(most) + generator.random(most)) * (len(order) / most)
    return Items(candidates[order[places.astype(np.intp)]], population)
