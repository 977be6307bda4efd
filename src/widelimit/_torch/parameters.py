"""What an array of parameters says of the initialisation that drew it."""

import math
from collections.abc import Iterable

import numpy as np
from scipy import special

from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array

_FALSE_ALARM = 1e-9
_DECISIVE = 6.0  # A difference of log likelihoods.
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
    if (zeros := np.mean(values == 0)) > 0.1 and zeros * values.size > 1:
        return f"are sparse: {zeros:.0%} of them are 0"
    score = abs(values.mean()) / values.std(ddof=1) * math.sqrt(values.size)
    if 2 * special.stdtr(values.size - 1, -score) < _FALSE_ALARM:
        return f"are not centred: their mean is {values.mean():.3g}, deviation {values.std():.3g}"
    if values.ndim > 1:
        return _dependence(values.reshape(len(values), -1) / _root_mean_square(values))
    return None


def _dependence(matrix: Array) -> str | None:
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    rows, columns = matrix.shape
    gram = matrix[:64] @ matrix[:64].T / columns
    if rows > 1 and matrix.size > 8 and np.abs(gram - np.eye(len(gram))).max() < 1e-4:
        return "are orthogonal, and so not independent"
    vector = np.random.default_rng(0).standard_normal(rows)
    for _ in range(20):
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
