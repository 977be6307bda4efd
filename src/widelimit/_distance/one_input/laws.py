"""Laws on the line as weighted points, kept small by a Gauss rule on each panel."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations.panels import gauss
from widelimit._support.checks import Array
from widelimit._support.errors import ResourceError
from widelimit._support.parallel import checkpoint

# Work is counted in points handled, some five million a second, so that it is the same anywhere.
_MOST_WORK = 1.5e8  # At six points. It grows with them, so that refining is rarely refused.
_MOST_AT_ONCE = 2e7  # Points in one step, which must fit in memory.
_STEP_WORK = 2000  # Fitted: the interpreter's time for one step.
_LEAST_SHARE = 1e-28  # Of a panel's mass. A node of its rule that has less is rounding.
_BREAKDOWN = 1e-13  # A shorter Lanczos vector means that the panel has run out of points.

Indices: TypeAlias = NDArray[np.intp]


@dataclasses.dataclass
class Resolution:
    """Every cut-off tightens with `points`, so results at two values show the whole error."""

    points: int  # In each panel.
    p: float
    outputs: int
    alpha: float = 2.0  # The index of stable weights. At 2 they are Gaussian.
    work: float = 0.0

    @property
    def tilt(self) -> float:
        """The power of the variance that decides the far tails. A stable tail goes by its mean."""
        return self.p / 2 if self.alpha == 2 else 1.0

    @property
    def margin(self) -> float:
        """Events rarer than exp(-margin) are dropped. A high p looks further into the tails."""
        return 16 + 3 * self.points + 3 * self.p

    @property
    def widest_panel(self) -> float:
        """In log variance: the widest panel on which the weight A^tilt is still resolved."""
        return min(4 + self.tilt / 32, 16) / self.tilt

    def panel(self, spread: float) -> float:
        """The width of a panel in log variance, for a law with this deviation.

        Given the variance, the output's log norm has deviation about 1/√outputs, which smooths out
        finer detail. Where that is far below `spread`, the spread itself sets the scale.
        """
        coarse = min(spread, 1) * 3 / self.points
        return min(1, self.widest_panel, max(5 / math.sqrt(self.outputs), coarse))

    def panels(self, u: Array, spread: float) -> Array:
        """The panel of each log ratio. Panels widen away from 0, where there is less mass."""
        width = self.panel(spread)
        graded = np.minimum(u, 4 * (self.widest_panel / width - 1))
        position = np.copysign(4 / width * np.log1p(np.abs(graded) / 4), graded)
        return np.rint(position + (u - graded) / self.widest_panel)

    def spend(self, points: int) -> None:
        """Count one step on so many points, before they are allocated."""
        self.work += points + _STEP_WORK
        self.foresee(0 if points < _MOST_AT_ONCE else math.inf)

    def foresee(self, work: float) -> None:
        """Refuse now if this much more work would pass the limit."""
        if self.work + work > _MOST_WORK * (self.points / 6) ** 4:
            raise ResourceError(
                "The exact distance would take minutes: the network is too deep for its "
                "width, or p is too high. Use fewer or wider layers, a lower p, or "
                "empirical_distance."
            )


class Atoms(NamedTuple):
    """Several discrete laws in flat arrays, each in one segment of consecutive points."""

    segment: Indices  # The number of the law that each point belongs to.
    value: Array
    log_weight: Array  # A logarithm, because tails go below 1e-308.

    def take(self, index: NDArray) -> "Atoms":
        return Atoms(self.segment[index], self.value[index], self.log_weight[index])

    def log_mean(self, log_factor: Array | float = 0.0) -> Array:
        """At each point, log E exp(`log_factor`) under the law that it belongs to."""
        starts, sizes = _runs(self.segment)
        logs = self.log_weight + log_factor
        peak = np.maximum.reduceat(logs, starts)
        sums = np.add.reduceat(np.exp(logs - peak.repeat(sizes)), starts)
        return np.repeat(peak + np.log(sums), sizes)

    def pruned(self, log_tilt: Array, margin: float) -> "Atoms":
        """Drops points with less than exp(−margin) of both the mass and E exp(`log_tilt`)."""
        tilted = self.log_weight + log_tilt - self.log_mean(log_tilt)
        kept = self.take(np.maximum(self.log_weight, tilted) > -margin)
        return kept._replace(log_weight=kept.log_weight - kept.log_mean())

    def centred(self, excess: Array) -> "Atoms":
        """Laws of log X, shifted so that E X = 1. `excess` is X − 1 at each point."""
        drift = np.bincount(self.segment, np.exp(self.log_weight) * excess)
        return self._replace(value=self.value - np.log1p(np.maximum(drift, -0.5))[self.segment])


def one_law(value: Array, log_weight: Array) -> Atoms:
    return Atoms(np.zeros(value.size, np.intp), value.ravel(), log_weight.ravel())


def legendre_panels(left: Array, right: Array, order: int) -> tuple[Array, Array]:
    """Gauss-Legendre nodes and weights on each interval, along a new last axis."""
    nodes, weights = gauss(order)
    half = (right - left)[..., None] / 2
    return left[..., None] + half * (1 + nodes), half * weights


def ranges(starts: Indices, counts: Indices) -> tuple[Indices, Indices]:
    """All of several ranges in one array: the number of each entry's range, and the entry."""
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + np.repeat(starts - (np.cumsum(counts) - counts), counts)


def independent_sums(first: Atoms, second: Atoms, resolution: Resolution) -> Atoms:
    """The law of X + Y in each segment, with a point for every pair."""
    starts, sizes = _runs(second.segment)
    if first is second:  # Each unordered pair once.
        begin = np.arange(len(first.segment))
        counts = (starts + sizes)[first.segment] - begin
    else:
        begin, counts = starts[first.segment], sizes[first.segment]
    resolution.spend(counts.sum())
    i, j = ranges(begin, counts)
    log_weight = first.log_weight[i] + second.log_weight[j]
    if first is second:
        log_weight += np.where(i == j, 0.0, math.log(2))
    return Atoms(first.segment[i], first.value[i] + second.value[j], log_weight)


def repeated_sums(
    term: Atoms, count: int, shrink: Callable[[Atoms], Atoms], resolution: Resolution
) -> Atoms:
    """The laws of sums of `count` independent copies, by binary doubling."""
    total = term
    for bit in f"{count:b}"[1:]:
        total = shrink(independent_sums(total, total, resolution))
        if bit == "1":
            total = shrink(independent_sums(total, term, resolution))
    return total


def compress(laws: Atoms, panel: Array, points: int) -> Atoms:
    """Replace each law's points with one `panel` number by a Gauss rule (Golub and Welsch, 1969).

    The first 2·`points` moments of every panel survive, and all weights stay positive, so even
    the far tails keep their relative accuracy.
    """
    checkpoint()
    index = (panel - panel.min()).astype(np.intp)
    key = laws.segment * (index.max() + 1) + index
    order = np.argsort(key.astype(np.min_scalar_type(key.max())), kind="stable")
    segment, value, log_weight = laws.take(order)
    starts, sizes = _runs(key[order])

    low, high = np.minimum.reduceat(value, starts), np.maximum.reduceat(value, starts)
    centre, radius = (low + high) / 2, (high - low) / 2
    t = (value - np.repeat(centre, sizes)) / np.repeat(np.where(radius > 0, radius, 1), sizes)
    peak = np.maximum.reduceat(log_weight, starts)
    vector = np.exp((log_weight - np.repeat(peak, sizes)) / 2)
    mass = np.add.reduceat(vector * vector, starts)
    vector /= np.repeat(np.sqrt(mass), sizes)

    nodes, vectors = np.linalg.eigh(_jacobi_matrices(t, vector, starts, sizes, points))
    share = vectors[:, 0] ** 2
    rule, node = np.nonzero(share > _LEAST_SHARE)
    return Atoms(
        segment[starts][rule],
        np.clip(centre[rule] + radius[rule] * nodes[rule, node], low[rule], high[rule]),
        peak[rule] + np.log(mass[rule] * share[rule, node]),
    )


def _jacobi_matrices(t: Array, vector: Array, starts: Indices, sizes: Indices, size: int) -> Array:
    """Lanczos's recurrence on all panels at once, from √weights. It fills the lower triangles."""
    matrices = np.zeros((len(starts), size, size))
    behind: Array | float = 0.0
    for k in range(size):
        following = t * vector - behind
        matrices[:, k, k] = np.add.reduceat(following * vector, starts)
        if k + 1 == size:
            break
        following -= matrices[:, k, k].repeat(sizes) * vector
        norm = np.sqrt(np.add.reduceat(following * following, starts))
        alive = norm > _BREAKDOWN
        matrices[:, k + 1, k] = norm * alive
        behind = matrices[:, k + 1, k].repeat(sizes) * vector
        vector = following * (alive / np.maximum(norm, _BREAKDOWN)).repeat(sizes)
    return matrices


def _runs(key: Indices) -> tuple[Indices, Indices]:
    """The start and the length of each run of equal keys."""
    edges = np.concatenate([[0], np.flatnonzero(key[1:] != key[:-1]) + 1, [len(key)]])
    return edges[:-1], edges[1:] - edges[:-1]
