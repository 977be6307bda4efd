"""Where a noisy, lopsided curve of the loss against the logarithm of the rate has its minimum.

At a distance d from the minimum, the curve is a + b (1 − exp(−g(d) / cap)), with b ≥ 0, and g is

    max(−d, steepness · d)^power,  or  (exp(−p d) − 1) / p + (exp(q d) − 1) / q.

These run from a parabola to a cliff. A few runs cannot choose among them, so every shape, place of
the minimum and level of noise counts in proportion to its likelihood.
"""

import dataclasses
import functools
import itertools
import math
from typing import Literal, TypeAlias

import numpy as np

from widelimit._support.checks import Array, Flags
from widelimit._support.estimate import CONFIDENCE

Losses: TypeAlias = dict[tuple[float, int], float]  # Of one width, by rate and repeat.
Outcome: TypeAlias = Literal["found", "lower edge", "upper edge", "flat", "diverged"]

_TWO_SIDED = list(itertools.product((1, 2), (0.7, 1, 1.4, 2, 3, 6, 500)))  # Power and steepness.
_SMOOTH = list(itertools.product((0.1, 1), (0.5, 1, 1.5, 2.2, 3.3, 5, 10)))  # p and q.
_CAPS = (0.4, 1.5, 10)  # In units of g a decade below the minimum. Losses level off.
_NOISES = np.geomspace(1e-4, 1, 14)  # Deviations of one run, as shares of the span of the losses.
_MISFITS = np.array([0.05, 0.15, 0.5])  # Errors of the shapes, as shares of a loss's excess.
_CELLS = 6  # Places for the minimum between two neighbouring rates.
_RESAMPLES = 50  # Three seeds have only ten distinct ones, and each is fitted once.
# A cliff is as likely at the end of its gap as in the middle, so the errors of two widths would
# exceed their sum in squares if a range ended with the gap.
_BEYOND_GAP = 1.05
_HUGE = 100  # Times the loss of rates that are too small to learn much.
_CLEAR_RISE = 4  # Deviations of the noise. The extremes of ten runs lie about 3 apart by chance.


@dataclasses.dataclass(frozen=True, eq=False)
class LossCurve:
    """The runs of one width. Positive losses are held as logarithms, which evens their noise."""

    rates: Array
    table: Array  # (repeats, rates), less each seed's offset. NaN if not run, inf if diverged.
    ceiling: float  # A loss above it has diverged.

    @classmethod
    def of(cls, losses: Losses) -> "LossCurve":
        rates = sorted({rate for rate, _ in losses})
        repeats = range(1 + max(repeat for _, repeat in losses))
        table = np.array([[losses.get((rate, k), np.nan) for rate in rates] for k in repeats])
        slow = table[0, : table[0].argmin() + 1]
        ceiling = _HUGE * float(np.abs(slow[np.isfinite(slow)]).max(initial=0)) or math.inf
        table[table > ceiling] = np.inf
        if np.nanmin(table) > 0:
            table = np.log(table)
        if (is_shared := np.isfinite(table).all(axis=0)).any():
            table -= np.median((table[:, is_shared] - table[0, is_shared]), axis=1, keepdims=True)
        return cls(np.array(rates), table, ceiling)

    @property
    def means(self) -> Array:
        return np.nanmean(self.table, axis=0)

    @property
    def edges(self) -> Array:
        """The logarithms of the rates between which `fit` gives probabilities."""
        count = len(self.rates)
        places = np.linspace(0, count - 1, _CELLS * (count - 1) + 1)
        return np.interp(places, np.arange(count), np.log(self.rates))

    @functools.cached_property
    def shapes(self) -> Array:
        """Each shape at each rate, with its minimum in each cell: (shapes, cells, rates)."""
        distances = np.log(self.rates) - (self.edges[1:] + self.edges[:-1])[:, None] / 2
        heights = _rises(distances) / _rises(np.array([[-math.log(10)]]))
        return np.concatenate([-np.expm1(-heights / cap) for cap in _CAPS])

    @functools.cached_property
    def fitted(self) -> tuple[Array, float]:
        return self.fit(self.means)

    def fit(self, means: Array) -> tuple[Array, float]:
        """The probability that the minimum is in each cell, and the deviation of a run's noise."""
        x, edges, best = np.log(self.rates), self.edges, means.argmin()
        cliff = x[np.isinf(means) & (x > x[best])].min(initial=np.inf)
        is_kept: Flags = np.isfinite(means) & (x < cliff)
        span = float(np.ptp(means[is_kept])) or 1.0
        excess, table = (means[is_kept] - means[best]) / span, self.table[:, is_kept] / span
        counts = np.isfinite(table).sum(axis=0)
        scatter = counts * np.nanvar(np.where(np.isinf(table), np.nan, table), axis=0)

        # Axes: the level of noise and misfit, then the rate. The shapes err more far from the best.
        noise, misfit = (each.reshape(-1, 1) for each in np.meshgrid(_NOISES, _MISFITS))
        of_run = noise**2 + (misfit * excess) ** 2
        weights = 1 / (of_run / counts + (misfit * excess * (x[is_kept] - x[best])) ** 2)
        # Twice the negative log likelihood. The last term allows for fitting a and b.
        cost = (scatter / of_run + (counts - 1) * np.log(of_run) - np.log(weights)).sum(axis=1)
        cost += 2 * np.log(weights.sum(axis=1))

        shapes = self.shapes[:, :, is_kept].reshape(-1, len(excess))
        cost = cost[:, None] + _residual_squares(shapes, excess, weights)
        likelihood = np.exp(np.maximum((cost.min() - cost) / 2, -100))  # Underflow is slow.
        mass = likelihood.reshape(len(noise), len(self.shapes), -1).sum(axis=1)
        mass *= np.diff(edges) * (edges[:-1] < cliff)
        deviation = span * math.exp(mass.sum(axis=1) @ np.log(noise[:, 0]) / mass.sum())
        # Where no shape fits, as on a plateau, all fit equally badly and rule nothing out. But the
        # minimum lies no further than the first clear rise on each side, or the end of a floor.
        rise = 0 if np.sum(means == means[best]) > 1 else _CLEAR_RISE * deviation
        higher = np.flatnonzero(means > means[best] + rise)
        first, last = (
            higher[higher < best].max(initial=0),
            higher[higher > best].min(initial=len(x)),
        )
        gaps = np.arange(len(edges) - 1) // _CELLS
        mass = mass.sum(axis=0) * ((gaps >= first) & (gaps < last))
        return mass / mass.sum(), deviation

    def outcome(self) -> Outcome:
        """A minimum is found only if the loss clearly rises on both sides of it."""
        if np.isinf(means := self.means).all():
            return "diverged"
        best, counts = means.argmin(), (~np.isnan(self.table)).sum(axis=0)
        # Repeats average the noise out, so a smaller rise is clear between rates that have them.
        noise = self.fitted[1] * np.sqrt((1 / counts + 1 / counts[best]) / 2)
        is_higher = means > means[best] + _CLEAR_RISE * noise
        if is_higher[:best].any():
            return "found" if is_higher[best:].any() else "upper edge"
        return "lower edge" if is_higher.any() else "flat"

    def best_rate(self) -> tuple[float, float, float]:
        """With the ends of its range, which also covers the fits to resampled seeds."""
        repeats, is_repeated = len(self.table), ~np.isnan(self.table).any(axis=0)
        picks = np.sort(np.random.default_rng(0).integers(repeats, size=(_RESAMPLES, repeats)))
        is_stable = np.isfinite(self.means)
        # A few seeds understate their spread, so each resample is moved further from the mean.
        stretch, resampled = 1 / max(repeats - 1, 1), []
        for pick, count in zip(*np.unique(picks, axis=0, return_counts=True), strict=True):
            means = np.where(is_repeated, self.table[pick].mean(axis=0), self.means)
            means[is_stable] += stretch * (means[is_stable] - self.means[is_stable])
            resampled.append(count * self.fit(means)[0])
        least, most = self._quantiles(np.sum(resampled, axis=0), (1 - CONFIDENCE) / 2)
        middle, _ = self._quantiles(self.fitted[0], 0.5)
        # The curve may have any shape between two runs, so the range is no finer than the grid.
        low, high = self.rates[np.searchsorted(self.rates, middle) - 1 :][:2].tolist()
        return middle, min(least, low / _BEYOND_GAP), max(most, high * _BEYOND_GAP)

    def _quantiles(self, mass: Array, tail: float) -> list[float]:
        """The two rates that each have the share `tail` of the `mass` beyond them."""
        below = np.append(0, mass.cumsum()) / mass.sum()
        return np.exp(np.interp([tail, 1 - tail], below, self.edges)).tolist()


def _rises(d: Array) -> Array:
    """Every g(d), along a new first axis."""
    d = d.clip(-50, 50)  # Every cap is reached long before, and exp would overflow.
    two_sided = [np.maximum(-d, steepness * d) ** power for power, steepness in _TWO_SIDED]
    smooth = [np.expm1(-p * d) / p + np.expm1(q * d) / q for p, q in _SMOOTH]
    return np.array(two_sided + smooth)


def _residual_squares(shapes: Array, values: Array, weights: Array) -> Array:
    """Of `values` fitted by a + b · shape with b ≥ 0, for each row of weights and of shapes."""
    total = weights.sum(axis=1, keepdims=True)
    centred = values - weights @ values[:, None] / total
    shapes = shapes - shapes[:, values.argmin(), None]  # The heaviest point, to limit cancellation.
    variance = weights @ shapes.T**2 - (weights / np.sqrt(total) @ shapes.T) ** 2
    covariance = np.maximum((weights * centred) @ shapes.T, 0)
    explained = covariance**2 / np.maximum(variance, np.finfo(float).eps)  # A shape may be level.
    return (weights * centred**2).sum(axis=1, keepdims=True) - explained
