"""A variance that was measured on a module, and the range in which the true one lies."""

import math
import statistics
from typing import Any

from widelimit._support import checks
from widelimit._support.arrays import is_traced
from widelimit._support.estimate import CONFIDENCE
from widelimit.stored import stored_by_name

REACH = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)  # Of a range, in standard errors.


@stored_by_name
class MeasuredVariance(float):
    """It prints and compares as its value, and arithmetic on it gives a plain float.

    So the range goes wherever the number is copied to, and any other number is without it.
    """

    factors = 1.0, 1.0  # The true variance over this one, at least and at most, at `CONFIDENCE`.

    def to_dict(self) -> float:
        """Records hold the value alone."""
        return float(self)


def with_factors(value: float, factors: tuple[float, float]) -> float:
    if factors == MeasuredVariance.factors:
        return float(value)
    measured = MeasuredVariance(value)
    measured.factors = factors
    return measured


def factors_of(variance: float) -> tuple[float, float]:
    return getattr(variance, "factors", MeasuredVariance.factors)


def variance_range(variance: float) -> tuple[float, float]:
    least, most = factors_of(variance)
    return least * variance, most * variance


def relative_error(variance: float) -> float:
    """The standard error of its logarithm, on the longer side of its range."""
    return max(abs(math.log(each)) for each in factors_of(variance)) / REACH


def checked_variance(value: Any, name: str) -> float:
    checked = checks.real_or_traced(value, name, minimum=0)
    return checked if is_traced(checked) else with_factors(checked, factors_of(value))
