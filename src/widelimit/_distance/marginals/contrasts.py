"""Chooses the contrasts over which a marginal distance is averaged.

A contrast is the output at one row, or the difference between the outputs at two.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array, Flags
from widelimit._support.errors import FloatRangeError, NotCoveredError, warn_accuracy
from widelimit._support.phrases import counted

MARGINAL_QUESTIONS = ("outputs", "differences")
MOST_CONTRASTS = 96  # At effort 1.
_PAIRS_PER_STRATUM = 64  # Random candidates, since all pairs would be too many to sort.
_FEW = 0.1  # If a greater share of the differences is left out, the user is warned.
_JUMP = 100  # A ratio of squared steps between strata that marks an edge.
_SIZE_SHARE = 0.3  # Of log size in the blend.


class Contrasts(NamedTuple):
    rows: NDArray[np.intp]  # (contrasts, 1) for outputs, and (contrasts, 2) for differences.
    counts: Array  # How many rows or pairs each stands for.
    left_out: float = 0.0  # The share of all that was dropped as having no variance.

    @property
    def are_pairs(self) -> bool:
        return self.rows.shape[1] == 2

    def among(self, population: int) -> "Contrasts":
        """As a sample of this many."""
        return self._replace(counts=self.counts * (population / self.counts.sum()))

    def kept(self, flags: Flags) -> "Contrasts":
        """Differences that are exactly 0 cannot be told from those that rounding has erased."""
        left_out = float(self.counts[~flags].sum() / self.counts.sum())
        lost = "are 0 or are lost in rounding, as when depth draws all inputs together"
        if self.are_pairs and not flags.any():
            raise FloatRangeError(f"The differences between these rows {lost}.")
        if self.are_pairs and left_out > _FEW:
            warn_accuracy(f"{left_out:.0%} of the differences are left out. They {lost}.")
        return Contrasts(self.rows[flags], self.counts[flags], left_out)

    def mean(self, values: Array) -> Array:
        """Along the last axis."""
        return values @ (self.counts / self.counts.sum())

    def root_mean(self, squares: Array) -> float:
        """Of one estimate for each contrast, which noise may have made negative."""
        return math.sqrt(max(float(self.mean(squares)), 0.0))

    def sampling_variance(self, values: Array) -> float:
        """Of that mean. Neighbouring strata are alike, so their differences show their spread."""
        if len(values) < 2:
            return 0.0
        halves = np.pad(np.square(np.diff(values)) / 2, 1, mode="edge")
        # A jump on one side alone is the edge of an unusual stratum, not this one's spread.
        before, after = halves[:-1], halves[1:]
        spreads = np.minimum(before + after, _JUMP * np.minimum(before, after)) / 2
        spreads *= np.maximum(1 - 1 / self.counts, 0)
        return float(spreads @ np.square(self.counts / self.counts.sum()))

    def __str__(self) -> str:
        population = round(self.counts.sum())
        total = counted(population, "pair" if self.are_pairs else "row")
        text = total if len(self.rows) == population else f"{len(self.rows)} of {total}"
        dropped = f", without the {100 * self.left_out:.2g}% that do not vary"
        return text + dropped if self.left_out else text


def choose_contrasts(
    of: str, x: Array, rows: NDArray[np.intp], most: int, generator: np.random.Generator
) -> Contrasts:
    """At most `most` of these `rows` of `x`, or of their pairs.

    A contrast's distance depends much on the size of its row, or of its pair's difference. So they
    are sorted by that size into strata, and one is drawn from each. Strata are even in a blend of
    rank and log size, so that a few contrasts of unusual size get one of their own.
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
        return Contrasts(candidates, np.ones(len(candidates))).among(population)
    flat = x.reshape(len(x), -1) / (np.abs(x).max() or 1)
    vectors = flat[rows] if of == "outputs" else flat[candidates[:, 0]] - flat[candidates[:, 1]]
    sizes = np.log(np.maximum(np.einsum("ij,ij->i", vectors, vectors), 1e-300))
    shuffle = generator.permutation(len(sizes))  # Equal sizes must not keep the table's order.
    order = shuffle[sizes[shuffle].argsort(kind="stable")]
    growth = (sizes[order] - sizes.min()) / max(np.ptp(sizes), 1.0)
    blend = (1 - _SIZE_SHARE) * np.arange(len(order)) / len(order) + _SIZE_SHARE * growth
    strata = np.minimum(most * blend / blend[-1], most - 1).astype(np.intp)
    _, starts, counts = np.unique(strata, return_index=True, return_counts=True)
    chosen = order[starts + generator.integers(counts)]
    return Contrasts(candidates[chosen], counts.astype(float)).among(population)
