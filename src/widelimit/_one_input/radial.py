"""W_p between a scale mixture of Gaussians and one Gaussian, by the quantiles of their norms.

The variable is t = log(|F|² / (outputs·K)), the sum of log(A/K) and log(χ²/outputs).
"""

import math
from collections.abc import Callable

import numpy as np

from widelimit._one_input.chi_square import log_chi_square
from widelimit._one_input.resolution import Resolution
from widelimit._one_input.rules import Laws, legendre_panels
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

_NEGLIGIBLE = -56.0  # Below this t, the norm is under 1e-12 of the limit's and counts as 0.
_POINTS_AT_ONCE = 128
_AFAR = 1e4


def log_relative_distance(law: Laws, resolution: Resolution) -> float:
    """The logarithm of W_p / √(outputs·K), given the law of log(A/K) in ascending order."""
    if np.abs(law.value).max() < 1e-15:
        return -math.inf
    mixture, p = _Mixture(law, resolution), resolution.p
    step = mixture.step
    first_cell = math.ceil(_NEGLIGIBLE / step)
    offsets = np.arange((mixture.high - mixture.low) / step + 2)
    cells = np.unique(np.unique(np.floor((law.value + mixture.low) / step))[:, None] + offsets)
    cells = cells[cells >= first_cell]

    parts = [mixture.log_cost_of_zeros(first_cell * step)]
    if len(cells):
        scan = mixture.log_cost((cells + 0.5) * step)[0]
        busy = cells[scan >= max(scan.max(), parts[0]) - 12 - 2 * resolution.points]
        cells = np.intersect1d(cells, busy[:, None] + [-1, 0, 1])
    if len(cells):
        parts.append(_log_integral(mixture, cells * step, (cells + 1) * step))
    return float(np.logaddexp.reduce(parts)) / p


def _log_integral(mixture: "_Mixture", left: Array, right: Array) -> float:
    order, p = mixture.resolution.points + 2, mixture.resolution.p
    t, weights = legendre_panels(left, right, order)
    cost, gap = mixture.log_cost(t.ravel())
    terms = cost.reshape(t.shape) + np.log(weights)
    if p % 2 == 0:
        return float(_log_sum(terms.ravel()))
    # |gap|^p is not smooth where the gap changes sign: panels end there, and shrink towards it.
    roots = _roots(mixture, t.ravel(), gap)
    grades = np.zeros(1) if p % 1 == 0 else np.array([0, 1, -1, 4, -4, 16, -16]) / 64
    cuts = (roots[:, None] + grades * (right[0] - left[0])).ravel()
    cut = ((left[:, None] < cuts) & (cuts < right[:, None])).any(axis=1)
    if not cut.any():
        return float(_log_sum(terms.ravel()))
    edges = np.unique(np.concatenate([left[cut], right[cut], cuts]))
    inside = ((left[cut, None] <= edges[:-1]) & (edges[1:] <= right[cut, None])).any(axis=0)
    t, weights = legendre_panels(edges[:-1][inside], edges[1:][inside], order)
    pieces = mixture.log_cost(t.ravel())[0] + np.log(weights.ravel())
    return float(_log_sum(np.concatenate([terms[~cut].ravel(), pieces])))


def _roots(mixture: "_Mixture", t: Array, gap: Array) -> Array:
    """Where the gap changes sign, by false position."""
    at = np.flatnonzero((gap[:-1] * gap[1:] < 0) & (np.abs(np.diff(gap)) > 1e-14))
    low, high, gap_low, gap_high = t[at], t[at + 1], gap[at], gap[at + 1]
    roots = low
    for _ in range(4 if len(at) else 0):
        roots = low + (high - low) * gap_low / (gap_low - gap_high)
        found = mixture.partner(roots) - roots
        beyond = found * gap_low > 0
        low, gap_low = np.where(beyond, roots, low), np.where(beyond, found, gap_low)
        high, gap_high = np.where(beyond, high, roots), np.where(beyond, gap_high, found)
    return roots


class _Mixture:
    def __init__(self, law: Laws, resolution: Resolution) -> None:
        self.law, self.resolution = law, resolution
        self.mass_before = np.logaddexp.accumulate(np.append(-np.inf, law.log_weight))
        self.mass_from = np.logaddexp.accumulate(np.append(-np.inf, law.log_weight[::-1]))[::-1]
        self.step = 2 / math.sqrt(resolution.outputs / 2 + 1.5 * resolution.p + 2)  # Of a cell.
        self.limit = log_chi_square(resolution.outputs)
        rare = np.array([-resolution.margin])
        self.low = max(float(self.limit.from_below(rare)[0]), 2 * _NEGLIGIBLE)
        self.high = float(self.limit.from_above(rare)[0])

    def _log_mean(self, log_function: Callable[[Array], Array], t: Array) -> Array:
        logs = np.empty(len(t))
        for span in spans(len(t), _POINTS_AT_ONCE):
            checkpoint()
            u, log_weight = self._near(t[span])
            self.resolution.work += len(u) * _POINTS_AT_ONCE
            logs[span] = _log_sum(log_function(t[span, None] - u) + log_weight)
        return logs

    def _near(self, t: Array) -> tuple[Array, Array]:
        """The law, with all that is out of the reach of t merged into a point on either side."""
        _, u, log_weight = self.law
        spare = 3 * self.step  # Cells overhang the reach of the point that they were made for.
        start, stop = np.searchsorted(u, [t.min() - self.high - spare, t.max() - self.low + spare])
        outside = [self.mass_before[start], self.mass_from[stop]]
        return np.append(u[start:stop], [t.min() - _AFAR, t.max() + _AFAR]), np.append(
            log_weight[start:stop], outside
        )

    def partner(self, t: Array) -> Array:
        """The point of the limit with the same rank as t, found from the smaller tail."""
        below = self._log_mean(self.limit.log_below, t)
        upper = below > math.log(0.7)
        partner = np.empty(len(t))
        partner[~upper] = self.limit.from_below(below[~upper])
        partner[upper] = self.limit.from_above(self._log_mean(self.limit.log_above, t[upper]))
        return partner

    def log_cost(self, t: Array) -> tuple[Array, Array]:
        """The log of the density times |norm - partner's norm|^p, and the gap to the partner."""
        gap = self.partner(t) - t
        moved = np.log(np.maximum(-np.expm1(-np.abs(gap) / 2), 1e-300))
        moved += (t + np.maximum(gap, 0)) / 2
        return self.resolution.p * moved + self._log_mean(self.limit.log_density, t), gap

    def log_cost_of_zeros(self, t: float) -> float:
        """The cost of moving all mass below t, taken to be at 0, to the limit's lowest ranks."""
        top = min(float(self.partner(np.array([t]))[0]), self.high)
        if top <= max(self.low, t + 4):
            return -math.inf
        edges = np.linspace(self.low, top, math.ceil((top - self.low) / self.step) + 1)
        nodes, weights = legendre_panels(edges[:-1], edges[1:], self.resolution.points + 2)
        terms = self.resolution.p / 2 * nodes + self.limit.log_density(nodes) + np.log(weights)
        return float(_log_sum(terms.ravel()))


def _log_sum(logs: Array) -> Array:
    """scipy.special.logsumexp over the last axis, at a tenth of its overhead."""
    peak = logs.max(axis=-1)
    return peak + np.log(np.exp(logs - peak[..., None]).sum(axis=-1))
