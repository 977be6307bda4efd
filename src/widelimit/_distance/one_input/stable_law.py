"""The symmetric stable law of index 1 < α < 2, and quadrature of an activation over it.

S has the characteristic function exp(−|t|^α). At α = 2 its variance is 2, so Z = S/√2 takes the
place of the standard normal, and a unit is its *deviation* times Z, as in a Gaussian network.
"""

import functools
import math

import numpy as np
import scipy  # It loads `interpolate`, which is slow, on first use.
from numpy.typing import NDArray
from scipy import special

from widelimit._distance.one_input.laws import Resolution, legendre_panels
from widelimit._networks.activations import Activation
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError

_END = 40.0  # Of the table, in log |S|. Beyond it the laws are pure powers, to rounding.
_STEP = 0.005  # Near α = 2 the Gaussian centre gives way to the tail within six of these.
_SERIES_BELOW, _SERIES_ABOVE = 0.1, 16.0  # In |S|. There, so many terms reach rounding:
_TERMS = 20
# The transform of log |S| is below 1e-20 past the last frequency. Their spacing aliases exp(−50).
_SPACING, _FREQUENCIES = 0.125, 520
_NEWTON_STEPS = 3

LINEAR_GROWTH = 0.999  # A measured exponent from which an activation counts as linear.
_PANEL = 0.5  # In the logarithm of an activation's argument.
_LOG_LARGEST = 690.0


def log_absolute_moment(alpha: float, order: complex | NDArray) -> NDArray:
    """log E |S|^order, for −1 < Re order < α. At α = 2, for any order above −1."""
    heavy = (
        special.loggamma(1 - order / alpha) - special.loggamma(1 - order / 2) if alpha < 2 else 0
    )
    return order * math.log(2) + special.loggamma((1 + order) / 2) - math.log(math.pi) / 2 + heavy


def _tabulate(alpha: float, s: Array) -> Array:
    """For log |S|, at each `s`: the density, the mass below and the mass above.

    SciPy's `levy_stable` rounds α near 1, and its tails lose their relative accuracy.
    """
    x, k = np.exp(s), np.arange(1, _TERMS + 1)
    small, large = x < _SERIES_BELOW, x > _SERIES_ABOVE
    middle, signs, table = ~small & ~large, 2 / math.pi * (-1.0) ** (k + 1), np.empty((3, len(s)))

    odd = 2 * k - 1
    terms = (
        signs * special.gamma(odd / alpha) / alpha / special.factorial(odd) * x[small, None] ** odd
    )
    table[:, small] = terms @ odd, terms.sum(axis=1), 1 - terms.sum(axis=1)

    sines = 2 / math.pi * np.sin(k * math.pi * (2 - alpha) / 2)  # The signs, times sin(kπα/2).
    terms = sines * special.gamma(k * alpha) / special.factorial(k) * x[large, None] ** (-k * alpha)
    table[:, large] = terms @ (k * alpha), 1 - terms.sum(axis=1), terms.sum(axis=1)

    # Between the series, Fourier inversion: the moments of imaginary order are the transform.
    omega = _SPACING * (np.arange(_FREQUENCIES) + 0.5)
    waves = np.exp(log_absolute_moment(alpha, 1j * omega) - 1j * np.outer(s[middle], omega))
    excess = waves.imag @ (_SPACING / math.pi / omega)
    table[:, middle] = waves.real.sum(axis=1) * _SPACING / math.pi, 0.5 - excess, 0.5 + excess
    # Within 1e-12 of α = 2 the tail drowns in that sum's rounding, and is known from its series.
    drowned = middle & (table[2] < 1e-13)
    tail = sines[0] * math.gamma(alpha) * x[drowned] ** -alpha + special.erfc(x[drowned] / 2)
    centre = x[drowned] * np.exp(-(x[drowned] ** 2) / 4) / math.sqrt(math.pi)
    table[:, drowned] = alpha * tail + centre, 1 - tail, tail
    return table


class LogStable:
    """The law of t = log Z², with the methods of `LogChiSquare`."""

    def __init__(self, alpha: float) -> None:
        s = np.arange(-_END, _END, _STEP)
        self.alpha, self.t = alpha, 2 * s - math.log(2)
        self.logs = np.log(_tabulate(alpha, s) / [[2], [1], [1]])
        splines = (scipy.interpolate.make_interp_spline(self.t, each, k=5) for each in self.logs)
        self.density, self.below, self.above = map(scipy.interpolate.PPoly.from_spline, splines)

    def _beyond(self, t: Array) -> tuple[Array, Array, Array]:
        """t within the table, and the change of a power law's logarithm beyond each end."""
        inside = np.clip(t, self.t[0], self.t[-1])
        return inside, np.minimum(t - inside, 0) / 2, -self.alpha * np.maximum(t - inside, 0) / 2

    def log_density(self, t: Array) -> Array:
        inside, before, after = self._beyond(t)
        return self.density(inside) + before + after

    def log_tail(self, t: Array, upper: bool) -> Array:
        inside, before, after = self._beyond(t)
        return self.above(inside) + after if upper else self.below(inside) + before

    def quantile(self, log_mass: Array, upper: bool) -> Array:
        sign, table = (-1, self.logs[2]) if upper else (1, self.logs[1])
        t = np.interp(sign * log_mass, sign * table, self.t)
        for _ in range(_NEWTON_STEPS):
            here = self.log_tail(t, upper)
            t = t + sign * (log_mass - here) * np.exp(here - self.log_density(t))
        return t


log_stable = functools.lru_cache(maxsize=4)(LogStable)


def growth_exponent(f: Activation, at: float = 1e24) -> float:
    """The γ with which |f(z)| grows as |z|^γ around `at`. It is 0 for a bounded f."""
    window = np.outer([-1, 1], np.geomspace(0.1, 1, 50))  # Enough to meet the crest of a wave.
    try:
        with np.errstate(all="ignore"):
            near, far = (float(np.abs(f(end * window)).max()) for end in (at / 1e6, at))
    except FloatRangeError:  # A custom activation refuses to overflow.
        return math.inf
    if not math.isfinite(far):
        return math.inf
    return math.log(far / near, 1e6) if far > near > 0 else 0.0


def stable_rule(
    f: Activation, deviations: Array, width: int, resolution: Resolution
) -> tuple[Array, Array]:
    """|f(deviation·Z)| at the nodes of a rule, and the log weights, with a row for each deviation.

    All deviations share the nodes and differ in the weights. So the rule's error is smooth in the
    deviation, and does not hide the small fluctuations of a wide layer.
    """
    alpha, law, is_dead = resolution.alpha, log_stable(resolution.alpha), deviations == 0
    logs = np.log(np.where(is_dead, deviations.max() or 1, deviations))[:, None]
    log_rarity = resolution.margin + math.log(width)
    low, top = logs.min() - resolution.margin, max(logs.max(), 0) + 1.5 * log_rarity
    grid = _PANEL * np.arange(math.floor(low / _PANEL), math.ceil(top / _PANEL) + 1)
    sides = [_side(f, sign, grid, resolution) for sign in (-1, 1)]
    s, lengths, values = (np.concatenate(each) for each in zip(*sides, strict=True))
    resolution.spend(len(deviations) * len(s))
    t = 2 * (s - logs)
    log_weight = law.log_density(t) + np.log(lengths)
    log_weight -= special.logsumexp(log_weight, axis=1, keepdims=True)

    # Neurons too rare for any layer to hold one still count in the mean, so they share one value.
    is_rare = t > law.quantile(np.array([-log_rarity]), upper=True)
    rare = np.where(is_rare, log_weight, -np.inf)
    with np.errstate(divide="ignore"):
        log_sum = special.logsumexp(rare + alpha * np.log(values), axis=1, keepdims=True)
    shared = np.exp((log_sum - special.logsumexp(rare, axis=1, keepdims=True)) / alpha)
    values = np.where(is_rare, shared, values)
    values[is_dead] = np.abs(f(np.zeros(1)))
    return values, log_weight


def _side(f: Activation, sign: int, grid: Array, resolution: Resolution) -> tuple[Array, ...]:
    """On one side of 0: nodes in log |argument|, their lengths, and |f| there."""
    sine, cosine, frequency = getattr(f, "wave", (0, 0, 0))
    counts = np.arange(-16 * resolution.points, 16 * resolution.points + 1)
    # Short panels go on for a while, in case f oscillates. A wave's end at its zeros.
    even = (counts * math.pi - math.atan2(cosine, sine)) / frequency if frequency else 2.0 * counts
    breaks = sign * np.concatenate([even, f.breakpoints])
    cuts = np.log(breaks[breaks > 0])
    edges = np.union1d(grid, cuts[(grid[0] < cuts) & (cuts < grid[-1])])
    order = resolution.points + 6
    s, lengths = legendre_panels(edges[:-1], edges[1:], order)
    # |f|^α times the density falls as a power, so the last node can stand for all beyond it.
    growth = min(growth_exponent(f, math.exp(min(grid[-1], _LOG_LARGEST))), LINEAR_GROWTH)
    decay = resolution.alpha * (1 - growth)
    lengths[-1, -1] += math.exp(-decay * (grid[-1] - s[-1, -1])) / decay
    z = sign * np.exp(np.minimum(s, _LOG_LARGEST))
    if frequency:  # Past the short panels, each node's mass is spread evenly over half a period.
        far = np.abs(z[:, 0]) > (sign * even).max()
        phases, shares = legendre_panels(np.array([even[0]]), np.array([even[1]]), order)
        s = np.vstack([s[~far], np.outer(s[far], np.ones(order))])
        lengths = np.vstack([lengths[~far], np.outer(lengths[far], shares / shares.sum())])
        z = np.vstack([z[~far], phases.repeat(len(s) - (~far).sum(), axis=0)])
    with np.errstate(over="ignore"):
        return s.ravel(), lengths.ravel(), np.abs(f(z.ravel()))
