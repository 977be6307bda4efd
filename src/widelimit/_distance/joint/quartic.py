"""A lower bound by Kantorovich duality, from a quartic potential on the leading directions.

For any ψ, W²/2 ≥ E ψ(F) − E ψ(G) − E gap(F), where gap(x) = ψ(x) − min_y [ψ(y) + |x − y|²/2]
(Villani, 2009). Our ψ is optimal to first order in 1/width, then shrunk until that minimum is a
convex problem, whose value can be certified. See docs/methods/bracket.md.
"""

import dataclasses

import numpy as np

from widelimit._distance.joint.eigenbasis import (
    fluctuation,
    hermite_cost,
    second_moments,
    tilted_normals,
)
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint, spans

_SIGNIFICANT = 3  # A mean of A − K within this many standard errors is noise, and set to 0.
_SCALES = (1.0, 0.75, 0.5, 0.3)  # The multiples of ψ that are tried.
_MOST_CONCAVE = 0.95  # The share of the cost's curvature that the potential may cancel.
_NEWTON_STEPS = 30
_SLACK = 1e-3  # Newton's method stops once its certificate adds only this share to the gap.
_NEGLIGIBLE = 1e-24  # A slack that is rounding alone.
_AT_ONCE = 2048


@dataclasses.dataclass(frozen=True)
class Quartic:
    """ψ(z) = quadratic · He₂(z) + quartic · He₄(z), whitened and summed over (pairs of) outputs."""

    values: Array
    outputs: int
    quadratic: Array  # (r, r)
    quartic: Array  # (r², r²), symmetric in all four indices and positive semidefinite.

    @classmethod
    def fitted(
        cls, values: Array, pilot: Array, outputs: int, generator: np.random.Generator
    ) -> "Quartic":
        """The potential that does best on the `pilot`. Its noise costs sharpness, not validity."""
        rank = len(values)
        sample = fluctuation(pilot[:, :rank, :rank])
        mean = sample.mean(axis=0)
        noise = _SIGNIFICANT**2 * sample.var(axis=0) / len(sample)
        mean *= np.maximum(1 - ratio(noise, mean**2), 0)
        moments = _symmetrised(second_moments(sample))
        # Enough of the identity to make them positive semidefinite, so that the quartic is convex.
        deficit = max(-np.linalg.eigvalsh(moments)[0], 0)
        moments += 1.5 * deficit * _symmetrised(np.multiply.outer(np.eye(rank), np.eye(rank)))
        quartic = moments * hermite_cost(values, 4).reshape(moments.shape) / 8
        ideal = cls(values, outputs, mean * hermite_cost(values, 2) / 2, quartic)

        roots = np.sqrt(values)
        concavity = -np.linalg.eigvalsh(2 * ideal._square_term / roots / roots[:, None])[0]
        largest = _MOST_CONCAVE / max(concavity, _MOST_CONCAVE)
        points = min(len(pilot) + 128, _AT_ONCE)
        seed = generator.integers(2**63)  # Common random numbers, for a fair comparison.
        scales = largest * np.array(_SCALES)
        tried = [cls(values, outputs, s * ideal.quadratic, s * quartic) for s in scales]
        found = [psi.squared_distance(pilot, points, np.random.default_rng(seed)) for psi in tried]
        return tried[found.index(max(found))]

    @property
    def rank(self) -> int:
        return len(self.values)

    def squared_distance(self, batch: Array, points: int, generator: np.random.Generator) -> float:
        """An estimate whose mean is at most W²."""
        batch = batch[:, : self.rank, : self.rank]
        flat = fluctuation(batch).reshape(len(batch), -1)
        slopes = self.quadratic.ravel() + (self.outputs + 2) * flat @ self.quartic
        mean_difference = self.outputs * np.vdot(slopes, flat) / len(flat)
        components = np.resize(generator.permutation(len(batch)), points)
        gaps = 0.0
        for span in spans(points, _AT_ONCE):
            checkpoint()
            chosen = batch[components[span]]
            z, importance = tilted_normals(self.values, self.outputs, len(chosen), generator)
            gaps += float(importance @ self.gaps(chosen.mT @ z))
        return float(2 * (mean_difference - gaps / points))

    def gaps(self, x: Array) -> Array:
        """An upper bound on the gap at each point of (points, r, columns).

        Newton's method seeks the minimum, and strong convexity bounds how far above it y still is.
        """
        cost = np.diag(self.values)
        inverse_convexity = np.linalg.inv(cost + 2 * self._square_term)
        start, _, _ = self._expand(x)
        gaps, active, y = np.full(len(x), np.inf), np.arange(len(x)), x
        for _ in range(_NEWTON_STEPS):
            potential, slope, curvature = self._expand(y)
            move = y - x[active]
            slope += cost @ move
            descent = start[active] - potential - _inner(move, cost @ move) / 2
            slack = _inner(slope, inverse_convexity @ slope) / 2
            gaps[active] = np.minimum(gaps[active], descent + slack)
            unsettled = slack > _SLACK * np.abs(descent) + _NEGLIGIBLE
            if not unsettled.any():
                break
            step = np.linalg.solve(curvature[unsettled] + cost, slope[unsettled])
            active, y = active[unsettled], y[unsettled] - step
        return gaps

    @property
    def _square_term(self) -> Array:
        """H in ψ = quartic(S, S) + H · S + a constant, where S = z zᵀ."""
        traces = self.quartic @ np.eye(self.rank).ravel()
        return self.quadratic - 2 * (self.outputs + 2) * traces.reshape(self.quadratic.shape)

    def _expand(self, z: Array) -> tuple[Array, Array, Array]:
        """ψ up to its constant, its gradient, and its Hessian (with several outputs, a ceiling)."""
        gram, square = z @ z.mT, self._square_term
        half = (gram.reshape(len(z), -1) @ self.quartic).reshape(gram.shape)
        return _inner(half + square, gram), (4 * half + 2 * square) @ z, 12 * half + 2 * square


def _inner(left: Array, right: Array) -> Array:
    return np.einsum("pab,pab->p", left, right)


def _symmetrised(moments: Array) -> Array:
    """The mean over the three pairings of four indices, as an (r², r²) matrix."""
    total = moments + moments.transpose(0, 2, 1, 3) + moments.transpose(0, 3, 2, 1)
    return total.reshape(len(moments) ** 2, -1) / 3
