"""The limit's eigenbasis, and sampled covariances A in it. See docs/methods/bracket.md."""

import dataclasses

import numpy as np

from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly

# Below this share of the largest eigenvalue, whitening would magnify the kernel's own error.
_RESOLVED = 1e-8


@dataclasses.dataclass(frozen=True)
class Eigenbasis:
    """K = unit² · vectors · diag(values) · vectorsᵀ, with the largest value first."""

    values: Array
    vectors: Array
    unit: float

    @classmethod
    def of(cls, kernel: Array) -> "Eigenbasis":
        """The basis of a kernel that is not zero."""
        peak = kernel.diagonal().max()
        with one_blas_thread():
            values, vectors = interruptibly(np.linalg.eigh, kernel / peak)
        return cls(np.maximum(values[::-1], 0), vectors[:, ::-1].copy(), float(np.sqrt(peak)))

    @property
    def rank(self) -> int:
        """How many directions can be whitened. The others are coupled as they are, not dropped."""
        return int(np.count_nonzero(self.values > _RESOLVED * self.values[0]))

    def whitener(self, rank: int) -> Array:
        """Maps values on the inputs to `rank` coordinates that the limit makes standard normal."""
        return self.vectors[:, :rank] / np.sqrt(self.values[:rank]) / self.unit

    def triangles(self, factors: Array, rank: int) -> Array:
        """Triangular T with TᵀT the whitened A. Its leading blocks are the T of lower ranks."""
        return np.asarray(np.linalg.qr(_with_rows(factors @ self.whitener(rank), rank), mode="r"))

    def tail_costs(self, factors: Array, rank: int) -> Array:
        """For each network, the squared cost of coupling all but the `rank` leading directions.

        It is the variance that the leading ones explain, plus the squared Bures distance (Gelbrich,
        1990) from the residual to the limit. With rank 0 only the Bures distance remains.
        """
        if rank == len(self.values):
            return np.zeros(len(factors))
        rotated = _with_rows(factors / self.unit @ self.vectors, rank)
        head, tail, values = rotated[..., :rank], rotated[..., rank:], self.values[rank:]
        span = np.linalg.qr(head).Q
        unexplained = tail - span @ (span.mT @ tail)
        fidelity = interruptibly(np.linalg.svdvals, unexplained * np.sqrt(values)).sum(axis=-1)
        return np.maximum(np.square(tail).sum(axis=(1, 2)) + values.sum() - 2 * fidelity, 0)


def fluctuation(triangles: Array) -> Array:
    """D = TᵀT − I: how far each whitened covariance is from the limit's."""
    return triangles.mT @ triangles - np.eye(triangles.shape[-1])


def hermite_cost(values: Array, degree: int) -> Array:
    """The weight 1 / (1/λ_a + 1/λ_b + ...) in W² of a density's Hermite term of degree 2 or 4."""
    pairs = np.add.outer(1 / values, 1 / values)
    return 1 / (pairs if degree == 2 else np.add.outer(pairs, pairs))


def second_moments(matrices: Array) -> Array:
    """The mean of D_ab D_cd, of shape (r, r, r, r)."""
    flat = matrices.reshape(len(matrices), -1)
    return (flat.T @ flat / len(flat)).reshape(matrices.shape[1:] * 2)


def tilted_normals(
    values: Array, outputs: int, count: int, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Importance sampling for E h(z zᵀ), with z standard normal (r, outputs): points and weights.

    Our integrands grow like the sixth power of the leading coordinates, so those are drawn wider.
    """
    rank = len(values)
    if outputs <= rank:
        points = generator.standard_normal((count, rank, outputs))
    else:  # z zᵀ is Wishart, and has an (r, r) factor (Bartlett, 1933).
        points = np.tril(generator.standard_normal((count, rank, rank)))
        freedom = outputs - np.arange(rank)
        points[:, range(rank), range(rank)] = np.sqrt(generator.chisquare(freedom, (count, rank)))
    extra = 4 * values / values.sum() / outputs
    exponents = outputs * np.log1p(extra).sum() - np.square(points).sum(axis=2) @ extra
    return points * np.sqrt(1 + extra)[:, None], np.exp(exponents / 2)


def _with_rows(factors: Array, rows: int) -> Array:
    missing = rows - factors.shape[1]
    return np.pad(factors, ((0, 0), (0, missing), (0, 0))) if missing > 0 else factors
