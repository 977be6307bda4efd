"""Rates of convergence, fitted on log-log axes."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from widelimit._support.results import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slope(Result):
    """distance ≈ factor · width^value. The error is that of least squares; it needs 3 widths."""

    value: float
    standard_error: float | None
    factor: float

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.3f}"
        return f"{self.value:.3f}{error}".replace("-", "−")


def fit_slope(widths: Sequence[int], distances: Sequence[float]) -> Slope | None:
    """None unless two distances are positive."""
    pairs = [pair for pair in zip(widths, distances, strict=True) if pair[1] > 0]
    if len(pairs) < 2:
        return None
    log_widths, log_distances = np.log(np.array(pairs, dtype=float)).T
    line = np.polyfit(log_widths, log_distances, 1)
    error = None
    if len(pairs) > 2:
        residual = np.sum((log_distances - np.polyval(line, log_widths)) ** 2) / (len(pairs) - 2)
        error = math.sqrt(residual / (len(pairs) * log_widths.var()))
    return Slope(value=float(line[0]), standard_error=error, factor=math.exp(line[1]))
