"""W₂ between Gaussians. POT's formula gives 4e-8 for a true 1e-9 (benchmarks/own_numerics.py)."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.transport.clouds import EPS, in_original_units
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory

_SLACK = 1e-6  # Asymmetry and negative eigenvalues up to this are rounding, float32's included.
_LEAST_SCALE = 1e-140  # Of the largest deviation. Dividing twice by a smaller one could overflow.
_CANCELLED = 1e-3  # A distance below this share of the factors' size has lost digits.
_NULL = 1e-12  # Of the largest eigenvalue. Directions below it keep the plain difference.


def gaussian_wasserstein(
    covariance: ArrayLike,
    covariance2: ArrayLike,
    *,
    mean: ArrayLike | None = None,
    mean2: ArrayLike | None = None,
) -> float:
    """The distance W₂ between N(m, A) and N(m′, B), in closed form (Gelbrich, 1990).

    W₂² = |m − m′|² + tr A + tr B − 2 tr (A^½ B A^½)^½. It is evaluated as a sum of squares, so it
    stays accurate for singular and for nearly equal covariances.

    Parameters
    ----------
    covariance, covariance2
        Symmetric positive semidefinite matrices, shape (k, k). A number is a variance.
    mean, mean2
        Shape (k,). Zero by default.

    Returns
    -------
    float
        W₂ itself, not its square.
    """
    checks.same_order(covariance2, "covariance2", checks.column_names(covariance), "covariance")
    a, b = _square(covariance, "covariance"), _square(covariance2, "covariance2")
    if a.shape != b.shape:
        raise InputError(
            f"covariance has shape {a.shape}, but covariance2 has {b.shape}. Give both one size."
        )
    require_memory(16 * a.nbytes, f"Comparing covariances of {len(a):,} rows", "Use fewer rows.")
    half_shift = _mean(mean, "mean", len(a)) / 2 - _mean(mean2, "mean2", len(a)) / 2
    unit = math.frexp(max(np.abs(a).max(), np.abs(b).max()))[1] // 2
    spread = interruptibly(_bures, np.ldexp(a, -2 * unit), np.ldexp(b, -2 * unit))
    return in_original_units(math.hypot(math.ldexp(spread, unit - 1), *half_shift), 1)


def _square(value: Any, name: str) -> Array:
    matrix = checks.finite_array(value, name)
    if matrix.size == 1:
        return matrix.reshape(1, 1)
    if matrix.ndim != 2 or matrix.size == 0 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(
            f"{name} must be a square matrix; its shape is {matrix.shape}. "
            "For a list of variances, use numpy.diag."
        )
    return matrix


def _mean(value: Any, name: str, size: int) -> Array:
    if value is None:
        return np.zeros(size)
    vector = np.atleast_1d(checks.finite_array(value, name))
    if vector.shape != (size,):
        raise InputError(f"{name} must have shape ({size},), like a row of its covariance.")
    return vector


def _factor(matrix: Array, name: str) -> Array:
    """X with X Xᵀ = matrix. Eigenvalues of rounding size become 0, as their roots would be 1e-8."""
    largest = np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > _SLACK * largest:
        raise InputError(f"{name} must be symmetric. Check it, or average it with its transpose.")
    matrix = (matrix + matrix.T) / 2
    # Rank is judged on correlations, so that a small variance is not taken for rounding.
    # If the small entries are themselves rounding, only the unscaled matrix is semidefinite.
    own = np.sqrt(np.maximum(matrix.diagonal(), 0))
    common = math.sqrt(largest) or 1.0
    for scales, slack in ((own, 64 * EPS * len(own)), (np.full_like(own, common), _SLACK)):
        scales = np.where(scales > _LEAST_SCALE * common, scales, common)
        values, vectors = np.linalg.eigh(matrix / scales / scales[:, None])
        if values[0] >= -slack * values[-1]:
            values[values < 4 * EPS * values[-1]] = 0
            return scales[:, None] * vectors * np.sqrt(values)
    raise InputError(
        f"{name} must be positive semidefinite, but it has the eigenvalue "
        f"{values[0]:.3g} times its largest entry. Check how it was computed."
    )


def _bures(a: Array, b: Array) -> float:
    """The least |X − Y| over factors X Xᵀ = A and Y Yᵀ = B (Bhatia et al., 2019)."""
    x, y = _factor(a, "covariance"), _factor(b, "covariance2")
    if np.array_equal(a, b):
        return 0.0
    left, _, right = np.linalg.svd(y.T @ x)
    y = y @ (left @ right)
    value = float(np.linalg.norm(y - x))
    if value > _CANCELLED * np.linalg.norm(x):
        return value
    # Y − X has cancelled, but B − A is exact. With M = (X + Y)/2 and E = Y − X, it equals
    # M Eᵀ + E Mᵀ, and Mᵀ E is symmetric: solve for E in the singular vectors of M.
    left, roots, right = np.linalg.svd((x + y) / 2)
    sums = roots**2 + roots[:, None] ** 2
    change = left.T @ ((b - a) + (b - a).T) @ left / 2
    step = left.T @ (y - x) @ right.T
    np.divide(change * roots, sums, out=step, where=sums > _NULL * sums.max())
    return float(np.linalg.norm(step))
