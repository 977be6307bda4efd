"""Where a noisy, lopsided curve of the loss against the logarithm of the rate has its minimum.

At a distance d from the minimum, the curve is a + b / (1/g + 1/cap), with b ≥ 0 and

    g(d) = (exp(−p d) − 1) / p + (exp(q d) − 1) / q.

Small p and q give a parabola, and a large q a cliff. A few runs cannot choose among these shapes,
so every shape, place of the minimum and level of noise counts in proportion to its likelihood.
"""

import itertools
import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from widelimit._support.checks import Array, Flags
from widelimit._support.estimate import CONFIDENCE

Losses: TypeAlias = dict[tuple[float, int], float]  # Of one width, by rate and repeat.
Outcome: TypeAlias = Literal["found", "lower edge", "upper edge", "flat", "diverged"]

# p, q and the cap, which is in units of g a decade below the minimum. Real losses level off.
_SHAPES = np.array(list(itertools.product((0.1, 1, 3), (0.1, 1, 3, 10, 100), (0.5, 2, 20))))
_NOISES = np.geomspace(1e-4, 1, 14)  # Deviations of one run, as shares of the span of the losses.
_MISFITS = np.array([0.05, 0.15, 0.5])  # Errors of the shapes, as shares of a loss's excess.
_CELLS = 6  # Places for the minimum between two neighbouring rates.
_RESAMPLES = 50  # Three seeds have only ten distinct ones, and each is fitted once.
_HUGE = 100  # Times the loss of rates that are too small to learn much.
_CLEAR_RISE = 4  # Deviations of the noise. The extremes of ten runs lie about 3 apart by chance.


class Curve(NamedTuple):
    """The runs of one width. Positive losses are held as logarithms, which evens their noise."""

    rates: Array
    table: Array  # (repeats, rates), less each seed's offset. NaN if not run, inf if diverged.
    ceiling: float  # A loss above it has diverged.

    @classmethod
    def of(cls, losses: Losses) -> "Curve":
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

        centres = (edges[1:] + edges[:-1]) / 2
        shapes = _shapes(x[is_kept] - centres[:, None]).reshape(-1, len(excess))
        cost = cost[:, None] + _residual_squares(shapes, excess, weights)
        mass = np.exp((cost.min() - cost) / 2).reshape(len(noise), len(_SHAPES), -1).sum(axis=1)
        mass = (mass + np.finfo(float).tiny) * np.diff(edges) * (centres < cliff)
        mass /= mass.sum()
        return mass.sum(axis=0), span * math.exp(mass.sum(axis=1) @ np.log(noise[:, 0]))

    def outcome(self) -> Outcome:
        """A minimum is found only if the loss clearly rises on both sides of it."""
        if np.isinf(means := self.means).all():
            return "diverged"
        best = means.argmin()
        is_higher = means > means[best] + _CLEAR_RISE * self.fit(means)[1]
        if is_higher[:best].any():
            return "found" if is_higher[best:].any() else "upper edge"
        return "lower edge" if is_higher.any() else "flat"

    def best_rate(self) -> tuple[float, float, float]:
        """With the ends of its range, which also covers the fits to resampled seeds."""
        repeats, is_repeated = len(self.table), ~np.isnan(self.table).any(axis=0)
        picks = np.sort(np.random.default_rng(0).integers(repeats, size=(_RESAMPLES, repeats)))
        resampled = []
        for pick, count in zip(*np.unique(picks, axis=0, return_counts=True), strict=True):
            means = np.where(is_repeated, self.table[pick].mean(axis=0), self.means)
            resampled.append(count * self.fit(means)[0])
        least, most = self._quantiles(np.sum(resampled, axis=0), (1 - CONFIDENCE) / 2)
        middle, _ = self._quantiles(self.fit(self.means)[0], 0.5)
        return middle, min(least, middle), max(most, middle)

    def _quantiles(self, mass: Array, tail: float) -> list[float]:
        below = np.append(0, mass.cumsum()) / mass.sum()
        return np.exp(np.interp([tail, 1 - tail], below, self.edges)).tolist()


def _shapes(distances: Array) -> Array:
    """Each of the shapes at `distances`, along a new first axis."""
    p, q, cap = _SHAPES.T[:, :, None, None]

    def g(d: Array | float) -> Array:
        # The cap is reached long before an exponent of 100.
        return np.expm1(np.minimum(-p * d, 100)) / p + np.expm1(np.minimum(q * d, 100)) / q

    height = g(distances) / g(-math.log(10))
    return height / (1 + height / cap)


def _residual_squares(shapes: Array, values: Array, weights: Array) -> Array:
    """Of `values` fitted by a + b · shape with b ≥ 0, for each row of weights and of shapes."""
    total = weights.sum(axis=1, keepdims=True)
    centred = values - weights @ values[:, None] / total
    shapes = shapes - shapes[:, values.argmin(), None]  # The heaviest point, to limit cancellation.
    variance = weights @ shapes.T**2 - (weights @ shapes.T) ** 2 / total
    covariance = np.maximum((weights * centred) @ shapes.T, 0)
    explained = np.divide(covariance**2, variance, out=np.zeros_like(variance), where=variance > 0)
    return np.maximum((weights * centred**2).sum(axis=1, keepdims=True) - explained, 0)
