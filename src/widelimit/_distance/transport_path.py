"""The averaged flow: an upper bound on the leading eigen-directions that falls as 1/width.

Each network moves a standard normal z along x = P(t) z, from the limit to its own Gaussian. The
mixture also follows the mean velocity given x, in which the networks' fluctuations cancel.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.eigenbasis import Eigenbasis, deviations, pair_weights, tilted_normals
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans

_ENTRIES_AT_ONCE = 2**19
_POINTS_AT_ONCE = 64
_LOG_RANGE = 50.0  # Of the weights. Beyond it they overflow, or turn subnormal and slow.
_SINGLE_PRECISION_RANGE = 1e3  # Up to here, float32 keeps a log weight to about 1e-4.
_NARROW = 0.1  # The variance of the leading whitened entry from which the path needs more nodes.


@dataclasses.dataclass(frozen=True)
class Flow:
    """The path P(t) = I + t (Y − I) + t (1 − t) bend, and a quadrature rule along it."""

    values: Array
    bend: Array
    outputs: int
    times: Array
    weights: Array

    @classmethod
    def fitted(cls, basis: Eigenbasis, pilot: Array, outputs: int, members: int) -> "Flow":
        """The flow that suits batches of `members` networks like those of the `pilot`."""
        squares = np.square(deviations(pilot))
        costs = squares.mean(axis=0) * pair_weights(basis.values[: pilot.shape[-1]]) / 2
        divergence = outputs * np.median(_corner_sums(squares), axis=0) / 2
        rank = _best_rank(_corner_sums(costs), divergence, members)
        values = basis.values[:rank]
        steps = _steps(pilot[:, :rank, :rank], values)
        # Straight paths shrink the mixture midway, and pay to widen it again. This undoes that.
        bend = (steps @ steps.mT).mean(axis=0) * pair_weights(values) / values[:, None]
        nodes, weights = np.polynomial.legendre.leggauss(
            5 if squares[:, 0, 0].mean() > _NARROW else 3
        )
        return cls(values, bend, outputs, (nodes + 1) / 2, weights / 2)

    @property
    def rank(self) -> int:
        return len(self.values)

    def squared_speeds(self, batch: Array, points: int, generator: np.random.Generator) -> Array:
        """At each time, an estimate whose mean is at least the mixture's mean squared speed."""
        members = len(batch) - len(batch) % 2
        steps = _steps(batch[:members, : self.rank, : self.rank], self.values)
        return np.array([self._at(time, steps, points, generator) for time in self.times])

    def _at(self, time: float, steps: Array, points: int, generator: np.random.Generator) -> float:
        paths = np.eye(self.rank) + time * steps + time * (1 - time) * self.bend
        densities, fields = self._members(paths, steps + (1 - 2 * time) * self.bend)
        # Every member starts equally many points, up to a remainder that is shared at random.
        owners = np.resize(generator.permutation(len(paths)), points)
        total = 0.0
        for span in spans(points, max(_POINTS_AT_ONCE, _ENTRIES_AT_ONCE // sum(fields.shape))):
            checkpoint()
            z, tilts = tilted_normals(self.values, self.outputs, len(owners[span]), generator)
            x = paths[owners[span]] @ z
            first, second = _mean_velocities(x, owners[span], densities, fields)
            total += tilts @ (first * second).sum(axis=(1, 2))
        return total / points

    def _members(self, paths: Array, velocities: Array) -> tuple[Array, Array]:
        """Each member's log density, as coefficients of (x xᵀ, 1), and its velocity field.

        Both end in a 1, so that matrix products also shift the logarithms and sum the weights.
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


def _mean_velocities(x: Array, owners: NDArray[np.intp], densities: Array, fields: Array) -> Array:
    """The posterior mean velocity at each point, within each half of the batch.

    The point's owner takes one seat in both. Given it, the halves are independent and alike, so
    their product does not count their noise as speed, as a square would. More than two groups
    would have less noise, but skew it, and Student's limit would then miss too often.
    """
    count, rank, _ = x.shape
    features = np.ones((count, densities.shape[1]), densities.dtype)
    features[:, :-2] = (x @ x.mT)[:, *np.triu_indices(rank)]
    features[:, -1] = 1 - (features * densities[owners]).sum(axis=1)  # The owner's weight is 1.
    sums = np.empty((2, count, fields.shape[1]))
    for half, seats in enumerate(spans(len(fields), len(fields) // 2)):
        weights = features @ densities[seats].T
        np.exp(weights.clip(-_LOG_RANGE, _LOG_RANGE, out=weights), out=weights)
        weights[np.arange(count), owners % weights.shape[1]] = 0
        sums[half] = weights @ fields[seats]
    sums += fields[owners]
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


def _best_rank(bures: Array, divergence: Array, members: int) -> int:
    """The rank with the least predicted bound. Any rank would give a valid one.

    A direction that joins the flow no longer pays its Bures cost. But it tells the members apart,
    so that fewer of them share each point, and less cancels.
    """
    times = np.linspace(0.05, 0.95, 10)[:, None]
    uncancelled = np.exp(np.minimum(times**2 * divergence - math.log(members), 0))
    return int(np.argmax(bures * (1 - np.sqrt(uncancelled).mean(axis=0) ** 2))) + 1


def _corner_sums(matrices: Array) -> Array:
    """The sum of the leading 1 × 1, 2 × 2, ... corner of each matrix."""
    return np.diagonal(matrices.cumsum(axis=-1).cumsum(axis=-2), axis1=-2, axis2=-1)
