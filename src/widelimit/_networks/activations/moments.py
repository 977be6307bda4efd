"""Gaussian moments from plain covariances, for code outside the kernel engine."""

import numpy as np

from widelimit._networks.activations.base import Activation, DiagonalMoments
from widelimit._networks.activations.tile import Tile
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, warn_accuracy
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint, spans

DOCUMENTED_ERROR = 1e-9
_ENTRIES_AT_ONCE = 2**16


def warn_if_inaccurate(error: float) -> None:
    """Warns if quadrature's estimate of its relative `error` is above what the docs promise."""
    if error > DOCUMENTED_ERROR:
        warn_accuracy(
            f"The activation's Gaussian moments may be off by about {error:.0e}, relative. "
            "If it has kinks or jumps, declare them with custom_activation(kinks=...). If it "
            "oscillates or grows fast, lower the variances or standardise the inputs."
        )


def second_moment(f: Activation, variance: Array | float) -> Array:
    """E f(u)² for u ~ N(0, variance), elementwise."""
    variances = np.asarray(variance, dtype=float)
    diagonal = _checked_diagonal(f, variances.reshape(1, -1))
    warn_if_inaccurate(diagonal.error)
    return diagonal.mean_square.astype(float).reshape(variances.shape)


def moment_matrix(f: Activation, covariance: Array) -> Array:
    """E f(uᵢ) f(uⱼ) for a centred Gaussian vector u, for each covariance of (..., k, k)."""
    count = covariance.shape[-1]
    stack = covariance.reshape(-1, count, count)
    moments = np.empty(stack.shape)
    error = 0.0
    for batch in spans(len(stack), max(1, _ENTRIES_AT_ONCE // count**2 // 16)):
        variance = np.maximum(np.diagonal(stack[batch], axis1=1, axis2=2), 0)
        diagonal = _checked_diagonal(f, variance)
        inverse = ratio(1.0, np.sqrt(variance))
        rms = np.sqrt(diagonal.mean_square).astype(float)
        for rows in spans(count, max(1, _ENTRIES_AT_ONCE // count)):
            checkpoint()
            rest = slice(rows.start, count)  # The upper triangle is enough.
            correlation = stack[batch, rows, rest] * inverse[:, rows, None] * inverse[:, None, rest]
            tile = Tile.from_correlation(np.ascontiguousarray(correlation))
            left, right = (diagonal.table[..., points].copy() for points in (rows, rest))
            f.map_correlations(tile, left, right)
            moments[batch, rows, rest] = tile.correlation * rms[:, rows, None] * rms[:, None, rest]
            error = max(error, diagonal.error, tile.error)
    warn_if_inaccurate(error)
    upper = np.tri(count, dtype=bool).T
    return np.where(upper, moments, moments.swapaxes(1, 2)).reshape(covariance.shape)


def _checked_diagonal(f: Activation, variance: Array) -> DiagonalMoments:
    diagonal = f.diagonal_moments(variance, tangent=False)
    if not (diagonal.mean_square <= np.finfo(float).max).all():
        raise FloatRangeError(
            f"A moment of the activation {f} leaves float64's range at variance "
            f"{variance.max():.3g}. Lower the variances or standardise the inputs."
        )
    return diagonal
