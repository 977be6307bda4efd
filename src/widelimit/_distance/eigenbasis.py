"""The limit's eigenbasis, and sampled networks as seen from it."""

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
        """Upper triangular T with TᵀT the whitened covariance. Its corners serve lower ranks."""
        return np.asarray(np.linalg.qr(_with_rows(factors @ self.whitener(rank), rank), mode="r"))

    def tail_costs(self, factors: Array, rank: int) -> Array:
        """For each network, the squared cost of all but the `rank` leading directions.

        Their regression on the leading ones is paid in full, and what is left is coupled as in
        the Bures distance. With rank 0 this is the Bures distance itself.
        """
        if rank == len(self.values):
            return np.zeros(len(factors))
        turned = _with_rows(factors / self.unit @ self.vectors, rank)
        head, tail, values = turned[..., :rank], turned[..., rank:], self.values[rank:]
        span = np.linalg.qr(head).Q
        unexplained = tail - span @ (span.mT @ tail)
        fidelity = interruptibly(np.linalg.svdvals, unexplained * np.sqrt(values)).sum(axis=-1)
        return np.maximum(np.square(tail).sum(axis=(1, 2)) + values.sum() - 2 * fidelity, 0)


def deviations(triangles: Array) -> Array:
    """D = TᵀT − I: how far each whitened covariance is from the limit's."""
    return triangles.mT @ triangles - np.eye(triangles.shape[-1])


def pair_weights(values: Array) -> Array:
    """1 / (1/λ_a + 1/λ_b): what a second Hermite polynomial costs to transport."""
    return 1 / np.add.outer(1 / values, 1 / values)


def quadruple_weights(values: Array) -> Array:
    """1 / (1/λ_a + 1/λ_b + 1/λ_c + 1/λ_d), the same for a fourth one."""
    pairs = np.add.outer(1 / values, 1 / values)
    return 1 / np.add.outer(pairs, pairs)


def second_moments(matrices: Array) -> Array:
    """The mean of D_ab D_cd, of shape (r, r, r, r)."""
    flat = matrices.reshape(len(matrices), -1)
    return (flat.T @ flat / len(flat)).reshape(matrices.shape[1:] * 2)


def tilted_normals(
    values: Array, outputs: int, count: int, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Points z and weights that average any function of z zᵀ, for z standard (r, outputs).

    Our integrands grow like the sixth power of the leading coordinates, so those are drawn wider.
    """
    rank = len(values)
    if outputs <= rank:
        points = generator.standard_normal((count, rank, outputs))
    else:  # Bartlett's factor of the Wishart matrix, whatever the number of outputs.
        points = np.tril(generator.standard_normal((count, rank, rank)))
        freedom = outputs - np.arange(rank)
        points[:, range(rank), range(rank)] = np.sqrt(generator.chisquare(freedom, (count, rank)))
    extra = 4 * values / values.sum() / outputs
    exponents = outputs * np.log1p(extra).sum() - np.square(points).sum(axis=2) @ extra
    return points * np.sqrt(1 + extra)[:, None], np.exp(exponents / 2)


def _with_rows(factors: Array, rows: int) -> Array:
    missing = rows - factors.shape[1]
    return np.pad(factors, ((0, 0), (0, missing), (0, 0))) if missing > 0 else factors
