"""Whether an array of parameters can be independent draws from one centred law."""

import math

import numpy as np
from scipy import special

from widelimit._support.checks import Array

_FALSE_ALARM = 1e-9  # For each test of each array.
_SPARSE = 0.1  # A larger share of zeros cannot come from rounding.
_ROWS_TESTED = 64  # For orthogonality, which shows in any few rows.
_POWER_STEPS = 20  # A singular value that stands out of the bulk has converged by then.


def fault(values: Array) -> str | None:
    """Why `values` are plainly not independent draws from one centred law, if they are not."""
    if not np.isfinite(values).all():
        return "are not all finite"
    if values.size < 2 or not values.any():
        return None
    if np.ptp(values) == 0:
        return f"all equal {values.flat[0]:.3g}"
    if (zeros := np.mean(values == 0)) > _SPARSE and zeros * values.size > 1:
        return f"are sparse: {zeros:.0%} of them are 0"
    score = abs(values.mean()) / values.std(ddof=1) * math.sqrt(values.size)
    if 2 * special.stdtr(values.size - 1, -score) < _FALSE_ALARM:
        return f"are not centred: their mean is {values.mean():.3g}, deviation {values.std():.3g}"
    if values.ndim > 1:
        size = float(np.linalg.norm(values.ravel())) / math.sqrt(values.size)
        return _dependence(values.reshape(len(values), -1) / size, resolution(values))
    return None


def resolution(values: Array) -> float:
    """The eps of the coarsest type that holds `values`, which may have passed through it."""
    with np.errstate(over="ignore"):
        single, half = values.astype(np.float32), values.astype(np.float16)
    if not (single == values).all():
        return 2.0**-52
    if not (single.view(np.uint32) & 0xFFFF).any():  # bfloat16 is the upper half of float32.
        return 2.0**-7
    return 2.0**-10 if (half == values).all() else 2.0**-23


def _is_orthogonal(matrix: Array, eps: float) -> bool:
    """Whether its rows' products are far closer to the identity than those of independent rows."""
    rows, columns = matrix.shape
    is_discrete = len(np.unique(np.abs(matrix[:, :_ROWS_TESTED]))) <= 2
    if rows < (8 if is_discrete else 2) or matrix.size <= 8:  # These can be so by chance.
        return False
    errors = matrix @ matrix.T / columns - np.eye(rows)
    # For independent entries this is chi-squared. Rows of ±1 all have one length.
    statistic = columns * np.square(np.triu(errors)).sum()
    freedom = rows * (rows - 1) // 2 + (0 if is_discrete else rows - 1)
    is_rounding = statistic < freedom * max(eps, 1e-5) ** 2
    return bool(is_rounding or special.chdtr(freedom, statistic) < _FALSE_ALARM)


def _dependence(matrix: Array, eps: float) -> str | None:
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    rows, columns = matrix.shape
    if _is_orthogonal(matrix[:_ROWS_TESTED], eps):
        return "are orthogonal, and so not independent"
    matrix = matrix.clip(-4, 4)  # One huge entry of a heavy-tailed law is no correlation.
    vector = np.random.default_rng(0).standard_normal(rows)
    for _ in range(_POWER_STEPS):
        vector = matrix @ (vector / np.linalg.norm(vector) @ matrix)
    # Independent entries keep the largest singular value near √rows + √columns.
    edge = math.sqrt(rows) + math.sqrt(columns)
    if math.sqrt(np.linalg.norm(vector)) > edge + math.sqrt(-2 * math.log(_FALSE_ALARM)):
        return "are correlated, as after training"
    return None
