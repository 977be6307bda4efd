"""Two-dimensional quadrature for a whole grid of pairs, from one set of values of f.

Every centred Gaussian pair is u = exp(δ) (S + T) and v = ±exp(−δ) (S − T), for independent
S ~ N(0, A²) and T ~ N(0, B²). The deviations of u and v have the ratio exp(2δ), and the angle θ
between u and ±v has tan(θ/2) = B/A. As functions of S and T, the integrands depend on δ alone,
while A and B enter only the weights.
"""

import dataclasses
import math

import numpy as np

from widelimit._networks.activations import panels
from widelimit._networks.activations.base import Activation
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

_ORDER = 12  # The nodes of a panel.
_WIDTH = 2.7  # Of the narrowest panel, in standard deviations.
_REACH = 8.1  # Of all panels, in standard deviations.
_NODES_AT_ONCE = 2**13  # Few enough to stay in cache.


@dataclasses.dataclass(frozen=True)
class PairGrid:
    """The pairs with any A of `a` and any B of `b`."""

    f: Activation
    a: Array
    b: Array  # All positive, or the single value 0.
    sign: float  # Of the correlation between u and v.
    dual_sign: float  # The gap is measured from this end, as 1 − dual_sign·dual.
    level: int  # Of refinement, as in `panels`.
    tangent: bool

    def integrate(self, delta: float) -> Array:
        """The gap and, for the NTK, the dual's slope, as (1 or 2, len(a), len(b))."""
        stretch, stretch2 = math.exp(delta), self.sign * math.exp(-delta)
        s_edges, t_edges = (_edges(each, self.level) for each in (self.a, self.b))
        breakpoints = panels.refined(self.f.breakpoints, self.level)
        # f(u) has its breakpoints at S + T = `cuts`, and f(v) at S − T = `cuts2`.
        cuts, cuts2 = (
            each[np.abs(each) < s_edges[-1] + t_edges[-1]]
            for each in (breakpoints / stretch, breakpoints / stretch2)
        )
        if self.b[0]:
            # The integral over S has a kink wherever one side's kink meets the other's breakpoint.
            kinks = np.array([0.0, *self.f.kinks])[:, None]
            meetings = np.append(kinks / stretch - cuts2, cuts - kinks / stretch2) / 2
            t_edges = np.union1d(t_edges, meetings.clip(t_edges[0], t_edges[-1]))
            t, t_weights = _rule(t_edges)
            t_weights = t_weights * np.exp(-0.5 * (t / self.b[:, None]) ** 2) / self.b[:, None]
        else:
            t, t_weights = np.zeros(1), np.ones((1, 1))

        # Scales that make f(u) and f(v) nearly equal, so that their difference is small.
        s, weights = _rule(np.union1d(s_edges, np.append(cuts, cuts2).clip(*s_edges[[0, -1]])))
        roots = np.sqrt(weights / self.a[0]) * np.exp(-0.25 * (s / np.median(self.a)) ** 2)
        scale, scale2 = (1 / _norm(roots * self.f(each * s)) for each in (stretch, stretch2))

        given_t = np.empty((len(t), len(self.a), 4 + self.tangent))
        size = _ORDER * (len(s_edges) + len(cuts) + len(cuts2))
        for span in spans(len(t), max(1, _NODES_AT_ONCE // size)):
            checkpoint()
            some = t[span, None]
            fixed = np.broadcast_to(s_edges, (len(some), len(s_edges)))
            edges = np.hstack([fixed, cuts - some, cuts2 + some]).clip(s_edges[0], s_edges[-1])
            s, weights = _rule(np.sort(edges))
            u, v = stretch * (s + some), stretch2 * (s - some)
            first, second = self.f(u) * scale, self.f(v) * (scale2 * self.dual_sign)
            difference = first - second
            integrands = [first**2, second**2, difference**2, difference * (first + second)]
            if self.tangent:
                slopes = self.f.derivative(u) * (scale * self.a[0])
                integrands.append(slopes * (self.f.derivative(v) * (scale2 * self.a[0])))
            densities = (s / self.a[0])[:, None] ** 2 * (-0.5 * (self.a[0] / self.a[:, None]) ** 2)
            weighted = np.stack(integrands, axis=1) * (weights / self.a[0])[:, None]
            given_t[span] = np.exp(densities, out=densities) @ weighted.mT
        return self._normalised(np.tensordot(given_t, t_weights, (0, 1)).swapaxes(0, 1))

    def _normalised(self, moments: Array) -> Array:
        """The densities' constant factors cancel here.

        With r² = E f(u)² and r′² = E f(v)², the gap is (E (f(u) − f(v))² − (r − r′)²) / 2rr′.
        """
        rms, rms2 = np.sqrt(moments[:2])
        gap = (moments[2] - (moments[3] / (rms + rms2)) ** 2) / 2
        variance = (np.hypot(self.a[:, None], self.b) / self.a[0]) ** 2  # The product σσ′.
        return np.stack([gap, *(variance * moments[4:])]) / (rms * rms2)


def _edges(deviations: Array, level: int) -> Array:
    """Panels that suit every centred normal law with these `deviations`: each doubles the reach."""
    narrowest, reach = _WIDTH * deviations.min(), _REACH * (1 + 0.75 * level) * deviations.max()
    if not reach:
        return np.zeros(1)
    count = math.ceil(math.log2(reach / narrowest))
    edges = np.array([0, *narrowest * 2.0 ** np.arange(count), reach])
    for _ in range(level):
        edges = np.union1d(edges, (edges[1:] + edges[:-1]) / 2)
    return np.union1d(-edges, edges)


def _rule(edges: Array) -> tuple[Array, Array]:
    """Gauss–Legendre nodes and weights for the panels between `edges`, along the last axis."""
    nodes, weights = panels.gauss(_ORDER)
    half, shape = np.diff(edges)[..., None] / 2, (*edges.shape[:-1], -1)
    points = edges[..., :-1, None] + half * (nodes + 1)
    return points.reshape(shape), (half * weights).reshape(shape)


def _norm(values: Array) -> np.floating:
    largest = np.abs(values).max()  # Divided out, so that squares stay in range.
    return largest * np.linalg.norm(values / largest)
