"""W_p between a scale mixture of Gaussians and one Gaussian, by the quantiles of their norms.

The variable is t = log(|F|² / (outputs·K)), the sum of log(A/K) and log(χ²/outputs). The
optimal map T takes t to the limit's point of equal rank, and the shift is T(t) − t.
With stable weights there is one output, and the square of a stable variable replaces χ².
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from widelimit._distance.one_input.laws import Atoms, Resolution, legendre_panels
from widelimit._distance.one_input.stable_law import log_stable
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

_NEGLIGIBLE = -56.0  # Below this t, the norm is under 1e-12 of the limit's and counts as 0.
_ROUNDING = 1e-15  # A law of log(A/K) that stays within this of 0 is the limit's.
_SHIFT_NOISE = 1e-14  # A shift that changes sign by less does so by rounding.
_UPPER_RANK = 0.7  # Above it, a rank is taken from the upper tail.
_POINTS_AT_ONCE = 128
_AFAR = 1e4  # A distance in t at which χ²'s distribution function is exactly 0 or 1.

_FAR = 500.0  # Tails below about exp(-500) are about to underflow.
_MOST_T = 500.0  # A larger t is capped before exp(t), which would overflow.
_SLOW_DEGREES = 200  # From here SciPy is slow in the tails, so the fractions take over early:
_EARLY = 12.0  # below about exp(-12).
_TERMS = 20  # Of a continued fraction.
_NEWTON_STEPS = 12  # Towards a quantile in the far tail.
# SciPy's series for the lower tail stops short from about a million degrees on.
MANY_DEGREES = 200_000


def log_relative_distance(law: Atoms, resolution: Resolution) -> float:
    """The logarithm of W_p / √(outputs·K), given the law of log(A/K) in ascending order."""
    if np.abs(law.value).max() < _ROUNDING:
        return -math.inf
    alpha, p = resolution.alpha, resolution.p
    mixture = Mixture(law._replace(value=law.value * (2 / alpha)), resolution, windowed=alpha == 2)
    step = mixture.step
    first_cell = math.ceil(_NEGLIGIBLE / step)
    parts = [mixture.log_cost_of_zeros(first_cell * step)]
    if alpha == 2:
        offsets = np.arange((mixture.high - mixture.low) / step + 2)
        cells = np.unique(np.unique(np.floor((law.value + mixture.low) / step))[:, None] + offsets)
        cells = cells[cells >= first_cell]
    else:  # Past the last cell both tails are powers, so the cost falls as exp(−(α − p) t / 2).
        end = math.ceil((max(mixture.law.value.max(), 0) + mixture.high) / step)
        cells = np.arange(first_cell, end, dtype=float)
        parts.append(mixture.log_cost(np.array([end * step]))[0][0] - math.log((alpha - p) / 2))
    if len(cells):  # Integrate only around the cells whose midpoint shows a cost that counts.
        scan = mixture.log_cost((cells + 0.5) * step)[0]
        margin = 12 + 2 * resolution.points  # In log cost. Like every cut-off, it is refined.
        significant = cells[scan >= max(scan.max(), *parts) - margin]
        cells = np.intersect1d(cells, significant[:, None] + [-1, 0, 1])
    if len(cells):
        parts.append(_log_integral(mixture, cells * step, (cells + 1) * step))
    return float(np.logaddexp.reduce(parts)) / p


def _log_integral(mixture: "Mixture", left: Array, right: Array) -> float:
    order, p = mixture.resolution.points + 2, mixture.resolution.p
    t, weights = legendre_panels(left, right, order)
    cost, shift = mixture.log_cost(t.ravel())
    terms = cost.reshape(t.shape) + np.log(weights)
    if p % 2 == 0:
        return float(_log_sum(terms.ravel()))
    # |shift|^p is not smooth where the shift changes sign: panels end there, and shrink towards it.
    roots = _roots(mixture, t.ravel(), shift)
    grades = np.zeros(1) if p % 1 == 0 else np.array([0, 1, -1, 4, -4, 16, -16]) / 64
    cuts = (roots[:, None] + grades * (right[0] - left[0])).ravel()
    cut = ((left[:, None] < cuts) & (cuts < right[:, None])).any(axis=1)
    edges = np.unique(np.concatenate([left[cut], right[cut], cuts]))
    inside = ((left[cut, None] <= edges[:-1]) & (edges[1:] <= right[cut, None])).any(axis=0)
    t, weights = legendre_panels(edges[:-1][inside], edges[1:][inside], order)
    pieces = mixture.log_cost(t.ravel())[0] + np.log(weights.ravel())
    return float(_log_sum(np.concatenate([terms[~cut].ravel(), pieces])))


def _roots(mixture: "Mixture", t: Array, shift: Array) -> Array:
    """Where the shift changes sign, by false position."""
    at = np.flatnonzero((shift[:-1] * shift[1:] < 0) & (np.abs(np.diff(shift)) > _SHIFT_NOISE))
    low, high, shift_low, shift_high = t[at], t[at + 1], shift[at], shift[at + 1]
    roots = low
    for _ in range(4 if len(at) else 0):
        roots = low + (high - low) * shift_low / (shift_low - shift_high)
        found = mixture.transport(roots) - roots
        beyond = found * shift_low > 0
        low, shift_low = np.where(beyond, roots, low), np.where(beyond, found, shift_low)
        high, shift_high = np.where(beyond, high, roots), np.where(beyond, shift_high, found)
    return roots


class Mixture:
    """The network's law of t. If `windowed`, masses below exp(−margin) of a point's are ignored."""

    def __init__(self, law: Atoms, resolution: Resolution, *, windowed: bool) -> None:
        self.law, self.resolution, outputs = law, resolution, resolution.outputs
        self.windowed = windowed
        self.mass_before = np.logaddexp.accumulate(np.append(-np.inf, law.log_weight))
        self.mass_from = np.logaddexp.accumulate(np.append(-np.inf, law.log_weight[::-1]))[::-1]
        self.step = 2 / math.sqrt(outputs / 2 + 1.5 * resolution.p + 2)  # Cell width.
        gaussian = (CubeRootNormal if outputs > MANY_DEGREES else LogChiSquare)(outputs)
        self.limit = gaussian if resolution.alpha == 2 else log_stable(resolution.alpha)
        rare = np.array([-resolution.margin])
        self.low = max(float(self.limit.quantile(rare, upper=False)[0]), 2 * _NEGLIGIBLE)
        self.high = float(self.limit.quantile(rare, upper=True)[0])

    def _log_mean(self, log_function: Callable[[Array], Array], t: Array) -> Array:
        logs = np.empty(len(t))
        for span in spans(len(t), _POINTS_AT_ONCE):
            checkpoint()
            u, log_weight = self._near(t[span])
            self.resolution.work += len(u) * _POINTS_AT_ONCE
            logs[span] = _log_sum(log_function(t[span, None] - u) + log_weight)
        return logs

    def _near(self, t: Array) -> tuple[Array, Array]:
        """The law's points within χ²'s range of t, and one far point for the mass on each side."""
        u, log_weight = self.law.value, self.law.log_weight
        if not self.windowed:
            return u, log_weight
        spare = 3 * self.step  # Whole cells extend a little beyond a point's range.
        start, stop = np.searchsorted(u, [t.min() - self.high - spare, t.max() - self.low + spare])
        far = [t.min() - _AFAR, t.max() + _AFAR]
        outside = [self.mass_before[start], self.mass_from[stop]]
        return np.append(u[start:stop], far), np.append(log_weight[start:stop], outside)

    def log_density(self, t: Array) -> Array:
        return self._log_mean(self.limit.log_density, t)

    def transport(self, t: Array) -> Array:
        """T(t). Each rank is taken from the smaller tail, which keeps its digits."""
        below = self._log_mean(lambda s: self.limit.log_tail(s, upper=False), t)
        upper = below > math.log(_UPPER_RANK)
        above = self._log_mean(lambda s: self.limit.log_tail(s, upper=True), t[upper])
        image = np.empty(len(t))
        image[~upper] = self.limit.quantile(below[~upper], upper=False)
        image[upper] = self.limit.quantile(above, upper=True)
        return image

    def log_cost(self, t: Array) -> tuple[Array, Array]:
        """The log of the density times |norm at t − norm at T(t)|^p, and the shift."""
        shift = self.transport(t) - t
        moved = np.log(np.maximum(-np.expm1(-np.abs(shift) / 2), 1e-300))
        moved += (t + np.maximum(shift, 0)) / 2
        return self.resolution.p * moved + self.log_density(t), shift

    def log_cost_of_zeros(self, t: float) -> float:
        """The cost of moving all mass below t, taken to be at 0, to the limit's lowest ranks."""
        top = min(float(self.transport(np.array([t]))[0]), self.high)
        if top <= max(self.low, t + 4):
            return -math.inf
        edges = np.linspace(self.low, top, math.ceil((top - self.low) / self.step) + 1)
        nodes, weights = legendre_panels(edges[:-1], edges[1:], self.resolution.points + 2)
        terms = self.resolution.p / 2 * nodes + self.limit.log_density(nodes) + np.log(weights)
        return float(_log_sum(terms.ravel()))


def _log_sum(logs: Array) -> Array:
    """On the last axis. SciPy's logsumexp is 4 to 10 times slower (benchmarks/own_numerics.py)."""
    peak = logs.max(axis=-1)
    return peak + np.log(np.exp(logs - peak[..., None]).sum(axis=-1))


class LogChiSquare:
    """The law of log(χ²/degrees). Continued fractions give the tails where SciPy's underflow."""

    def __init__(self, degrees: int) -> None:
        self.shape = degrees / 2
        self.near = _FAR if degrees < _SLOW_DEGREES else _EARLY

    def log_density(self, t: Array) -> Array:
        a = self.shape
        return a * (t - np.expm1(np.minimum(t, _MOST_T))) + (a * math.log(a) - a - math.lgamma(a))

    def log_tail(self, t: Array, upper: bool) -> Array:
        """The logarithm of the mass above t, or below it."""
        a, logs = self.shape, np.zeros(t.shape)
        x, side = a * np.exp(np.minimum(t, _MOST_T)), 1 if upper else -1
        near = (x - a * (1 + t) < self.near) & (t > -_FAR)
        erf, gamma = (special.erfc, special.gammaincc) if upper else (special.erf, special.gammainc)
        logs[near] = np.log(erf(np.sqrt(x[near])) if a == 0.5 else gamma(a, x[near]))
        if (far := ~near & (side * t > 0)).any():
            fraction = beyond = side * ((x := x[far]) - a)
            for k in range(_TERMS, 0, -1):
                if upper:
                    fraction = beyond + 2 * k - 1 - k * (k - a) / fraction
                else:
                    fraction = beyond + k - 1 + k * x / fraction
            logs[far] = self.log_density(t[far]) - np.log(fraction)
        return logs

    def quantile(self, log_mass: Array, upper: bool) -> Array:
        """The t with this mass above it, or below it."""
        a, start = self.shape, np.maximum(log_mass, -_FAR)
        x = (special.gammainccinv if upper else special.gammaincinv)(a, np.exp(start))
        # Where x underflows, the mass below it is x^a / Γ(a + 1).
        tiny = (start + math.lgamma(a + 1)) / a - math.log(a)
        t = np.where(x > 1e-200, np.log(np.maximum(x, 1e-200) / a), tiny)
        if (far := log_mass < -_FAR).any():
            for _ in range(_NEWTON_STEPS):
                here = self.log_tail(t[far], upper)
                step = (log_mass[far] - here) * self._mills(here, t[far])
                # The upper tail's log is nearly linear in exp(t), so its step is taken there.
                t[far] += np.log1p(-step) if upper else step
        return t

    def _mills(self, log_tail: Array, t: Array) -> Array:
        """Mills's ratio, tail / density, capped by twice its asymptote in case the logs cancel."""
        mills = np.exp(np.minimum(log_tail - self.log_density(t), 1))
        return np.minimum(mills, 2 / np.abs(self.shape * np.expm1(t)))


class CubeRootNormal(LogChiSquare):
    """χ²'s cube root as a normal (Wilson and Hilferty, 1931). The error is below 1/degrees."""

    def _score(self, t: Array) -> Array:
        return 3 * math.sqrt(self.shape) * (np.expm1(np.minimum(t, 300) / 3) + 1 / (9 * self.shape))

    def log_density(self, t: Array) -> Array:
        return t / 3 - self._score(t) ** 2 / 2 + math.log(self.shape / (2 * math.pi)) / 2

    def log_tail(self, t: Array, upper: bool) -> Array:
        return special.log_ndtr(-self._score(t) if upper else self._score(t))

    def quantile(self, log_mass: Array, upper: bool) -> Array:
        score = -special.ndtri_exp(log_mass) if upper else special.ndtri_exp(log_mass)
        root = score / (3 * math.sqrt(self.shape)) - 1 / (9 * self.shape)
        return 3 * np.log1p(np.maximum(root, -0.999))
