"""Chooses the rows, or the pairs of rows, over which a marginal distance is averaged."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._support.errors import NotCoveredError
from widelimit._support.phrases import counted

QUESTIONS = ("outputs", "differences")
MOST_ITEMS = 96


class Items(NamedTuple):
    rows: NDArray[np.intp]  # (items, 1) for outputs, and (items, 2) for differences.
    population: int  # How many there were to choose from.

    @property
    def are_pairs(self) -> bool:
        return self.rows.shape[1] == 2

    def first(self, count: int) -> "Items":
        """They are in random order, so any number of them is a random sample too."""
        return self._replace(rows=self.rows[:count])

    def __str__(self) -> str:
        total = counted(self.population, "pair" if self.are_pairs else "row")
        return total if len(self.rows) == self.population else f"{len(self.rows)} of {total}"


def choose_items(
    of: str, rows: NDArray[np.intp], most: int, generator: np.random.Generator
) -> Items:
    """At most `most` of these `rows`, or of their pairs, in random order."""
    if of == "outputs":
        return Items(generator.permutation(rows)[:most, None], len(rows))
    if len(rows) < 2:
        raise NotCoveredError("Differences need at least two different rows of x.")
    population = math.comb(len(rows), 2)
    # The pairs (i, j) with j < i are numbered i (i − 1) / 2 + j.
    numbers = generator.choice(population, min(most, population), replace=False).tolist()
    later = [(1 + math.isqrt(1 + 8 * number)) // 2 for number in numbers]
    pairs = [(i, number - math.comb(i, 2)) for i, number in zip(later, numbers, strict=True)]
    return Items(rows[np.array(pairs)], population)
