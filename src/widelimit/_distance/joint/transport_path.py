"""The averaged flow: an upper bound on the leading eigen-directions that falls as 1/width.

Each network moves a standard normal z along x = P(t) z, from the limit to its own Gaussian. The
velocity E[ẋ | x], in which their fluctuations cancel, moves the mixture of these the same way. So
its root mean square, integrated over t, bounds W₂ (Benamou and Brenier, 2000).
"""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.joint.eigenbasis import (
    Eigenbasis,
    fluctuation,
    hermite_cost,
    tilted_normals,
)
from widelimit._networks.activations.panels import gauss
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

_ENTRIES_AT_ONCE = 2**19
_POINTS_AT_ONCE = 64
_LOG_RANGE = 50.0  # Of the weights. Beyond it they overflow, or turn subnormal and slow.
_SINGLE_PRECISION_RANGE = 1e3  # Up to here, float32 keeps a log weight to about 1e-4.
_NARROW = 0.1  # The variance of the leading whitened entry from which the path needs more nodes.


@dataclasses.dataclass(frozen=True)
class Flow:
    """The path P(t) = I + t (Y − I) + t (1 − t) correction, and a quadrature rule in t."""

    values: Array
    correction: Array
    outputs: int
    times: Array
    weights: Array

    @classmethod
    def fitted(cls, basis: Eigenbasis, pilot: Array, outputs: int, members: int) -> "Flow":
        """The flow that suits batches of `members` networks like those of the `pilot`."""
        rank, _ = flow_forecast(basis, pilot, outputs, members)
        values = basis.values[:rank]
        steps = _steps(pilot[:, :rank, :rank], values)
        # On straight paths the mean covariance dips by t (1 − t) E (Y − I)(Y − I)ᵀ. Cancel the dip.
        correction = (steps @ steps.mT).mean(axis=0) * hermite_cost(values, 2) / values[:, None]
        is_narrow = np.square(fluctuation(pilot[:, :1, :1])).mean() > _NARROW
        nodes, weights = gauss(5 if is_narrow else 3)
        return cls(values, correction, outputs, (nodes + 1) / 2, weights / 2)

    @property
    def rank(self) -> int:
        return len(self.values)

    def squared_speeds(self, batch: Array, points: int, generator: np.random.Generator) -> Array:
        """At each time, an estimate whose mean is at least the mixture's mean squared speed."""
        members = len(batch) - len(batch) % 2
        steps = _steps(batch[:members, : self.rank, : self.rank], self.values)
        return np.array([self._at(time, steps, points, generator) for time in self.times])

    def _at(self, time: float, steps: Array, points: int, generator: np.random.Generator) -> float:
        paths = np.eye(self.rank) + time * steps + time * (1 - time) * self.correction
        densities, fields = self._coefficients(paths, steps + (1 - 2 * time) * self.correction)
        # The mixture's component that generates each point: all equally often, in random order.
        components = np.resize(generator.permutation(len(paths)), points)
        total = 0.0
        for span in spans(points, max(_POINTS_AT_ONCE, _ENTRIES_AT_ONCE // sum(fields.shape))):
            checkpoint()
            chosen = components[span]
            z, importance = tilted_normals(self.values, self.outputs, len(chosen), generator)
            first, second = _mean_velocities(paths[chosen] @ z, chosen, densities, fields)
            total += importance @ (first * second).sum(axis=(1, 2))
        return total / points

    def _coefficients(self, paths: Array, velocities: Array) -> tuple[Array, Array]:
        """Each network's log density, as coefficients of (x xᵀ, 1), and its linear velocity field.

        Both get a last column of 1s, by which `_mean_velocities` shifts logs and sums weights.
        """
        rows, columns = np.triu_indices(self.rank)
        densities = np.ones((len(paths), len(rows) + 2))
        fields = np.ones((len(paths), self.rank**2 + 1))
        for span in _chunks(paths):
            checkpoint()
            inverses = np.linalg.inv(paths[span])
            precisions = (inverses.mT @ inverses - np.eye(self.rank))[:, rows, columns]
            densities[span, :-2] = precisions * np.where(rows == columns, -0.5, -1.0)
            densities[span, -2] = -self.outputs * np.linalg.slogdet(paths[span]).logabsdet
            unwhitened = np.sqrt(self.values)[:, None] * (velocities[span] @ inverses)
            fields[span, :-1] = unwhitened.reshape(len(inverses), -1)
        size = max(np.abs(densities[:, :-2]).sum(axis=1).max(), np.abs(paths).max() ** 2)
        if self.outputs * size < _SINGLE_PRECISION_RANGE:
            return densities.astype(np.float32), fields.astype(np.float32)
        return densities, fields


def _mean_velocities(x: Array, components: NDArray, densities: Array, fields: Array) -> Array:
    """Estimates E[velocity | x] twice, once from each half of the batch.

    The network that generated x replaces one member of each half. Given it, the two estimates are
    independent with one mean, so their product is free of the noise that a square would add. More
    groups would have less variance but more skew, and Student's limit would then miss too often.
    """
    count, rank, _ = x.shape
    features = np.ones((count, densities.shape[1]), densities.dtype)
    features[:, :-2] = (x @ x.mT)[:, *np.triu_indices(rank)]
    # Shift the log densities so that the generating network has weight 1.
    features[:, -1] = 1 - (features * densities[components]).sum(axis=1)
    sums = np.empty((2, count, fields.shape[1]))
    for half, members in enumerate(spans(len(fields), len(fields) // 2)):
        weights = features @ densities[members].T
        np.exp(weights.clip(-_LOG_RANGE, _LOG_RANGE, out=weights), out=weights)
        weights[np.arange(count), components % weights.shape[1]] = 0
        sums[half] = weights @ fields[members]
    sums += fields[components]
    return (sums[..., :-1] / sums[..., -1:]).reshape(2, count, rank, rank) @ x


def _chunks(matrices: Array) -> list[slice]:
    return spans(len(matrices), max(1, _ENTRIES_AT_ONCE // 4 // matrices[0].size))


def _steps(triangles: Array, values: Array) -> Array:
    """Y − I, where Y Yᵀ = TᵀT and Λ Y is symmetric: each network's own optimal map."""
    steps = np.empty(triangles.shape)
    for span in _chunks(triangles):
        checkpoint()
        left, _, right = np.linalg.svd(triangles[span] * values)
        steps[span] = triangles[span].mT @ (left @ right) - np.eye(len(values))
    return steps


def flow_forecast(basis: Eigenbasis, pilot: Array, outputs: int, members: int) -> tuple[int, float]:
    """The rank with the least predicted bound, and the Bures cost of one output that it leaves.

    A direction in the flow saves its Bures cost. But it adds to the Kullback–Leibler divergence
    between networks, so fewer of them have weight at any point, and less of their velocity cancels.
    Any rank would give a valid bound.
    """
    squares = np.square(fluctuation(pilot))
    costs = squares.mean(axis=0) * hermite_cost(basis.values[: pilot.shape[-1]], 2) / 2
    bures, divergence = _corner_sums(costs), outputs * np.median(_corner_sums(squares), axis=0) / 2
    times = np.linspace(0.05, 0.95, 10)[:, None]
    uncancelled = np.exp(np.minimum(times**2 * divergence - math.log(members), 0))
    left = np.sqrt(uncancelled).mean(axis=0) ** 2
    best = int(np.argmax(bures * (1 - left)))
    return best + 1, float(bures[best] * left[best])


def _corner_sums(matrices: Array) -> Array:
    """The sum of the leading 1 × 1, 2 × 2, ... corner of each matrix."""
    return np.diagonal(matrices.cumsum(axis=-1).cumsum(axis=-2), axis1=-2, axis2=-1)
