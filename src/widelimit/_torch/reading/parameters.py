"""What an array of parameters says of the initialisation that drew it."""

import math
from collections.abc import Iterable

import numpy as np
from scipy import special

from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array

_FALSE_ALARM = 1e-9  # For each test of each array.
_SPARSE = 0.1  # A larger share of zeros cannot come from rounding.
_ROWS_TESTED = 64  # For orthogonality, which shows in any few rows.
_POWER_STEPS = 20  # A singular value that stands out of the bulk has converged by then.
_DECISIVE = 6.0  # A difference of log likelihoods.
# What each law's log likelihood must make up before it is chosen, as the rarer laws need more.
_HANDICAPS = {"gaussian": 0.0, "uniform": 1.0, "rademacher": 1.0, "truncated_normal": 5.0}
_CUT = float(LAWS["truncated_normal"].quantile(np.ones(1))[0])  # In its own deviations.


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
        matrix = values.reshape(len(values), -1) / _root_mean_square(values)
        return _dependence(matrix, resolution(values))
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


def likeliest_law(arrays: Iterable[Array], expected: str | None = None) -> tuple[str, bool]:
    """One law for all `arrays`, each at its own scale, and whether any of them plainly differs.

    It is never a law that the first array rules out, since the first layer shapes the limit.
    """
    scores = np.array([_log_likelihoods(each) for each in arrays if each.size > 1 and each.any()])
    if not len(scores):
        return expected or "gaussian", False
    handicaps = np.array([-_DECISIVE if law == expected else _HANDICAPS[law] for law in _HANDICAPS])
    each = scores - handicaps
    rejected = each < each.max(axis=1, keepdims=True) - _DECISIVE
    pooled = np.where(rejected[0], -math.inf, np.maximum(scores, -1e100).sum(axis=0) - handicaps)
    choice = int(pooled.argmax())
    return list(_HANDICAPS)[choice], bool(rejected[:, choice].any())


def _log_likelihoods(values: Array) -> list[float]:
    """Under each law of `_HANDICAPS`, at about its best scale."""
    count, sizes = values.size, np.abs(values) / _root_mean_square(values)
    peak = float(sizes.max())
    sigma = max(peak, _CUT) / 2  # Of the normal before it was cut.
    gaussian = -0.5 * math.log(2 * math.pi * math.e)
    truncated = -0.5 / sigma**2 - math.log(sigma * math.sqrt(2 * math.pi) * math.erf(math.sqrt(2)))
    # A bounded law gains about 1 by fitting its bound to the largest value.
    return [
        count * gaussian,
        -count * math.log(2 * peak) - 1,
        10.0 * count if np.ptp(sizes) == 0 else -math.inf,
        count * truncated - 1,
    ]


def _root_mean_square(values: Array) -> float:
    return float(np.linalg.norm(values.ravel())) / math.sqrt(values.size)
