"""Rates of convergence, fitted on log-log axes."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from widelimit._distance.joint.true_distance import Distance
from widelimit._support.results import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slope(Result):
    """distance ≈ factor · width^value. The error is that of least squares; it needs 3 widths.

    `fitted_to` is "exact", "sampled" or "estimate". An estimate is of first order in 1/width, so
    its slope is near −1 by construction, and says nothing of the true distance. What is known of
    that is `true_range`: the least and the greatest slope of any values inside the brackets.
    """

    value: float
    standard_error: float | None
    factor: float
    fitted_to: str | None = None  # None in a result that was stored without it.
    true_range: tuple[float, float] | None = None  # None if a bracket is open, or assumes a rate.

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.3f}"
        return f"{self.value:.3f}{error}".replace("-", "−")

    def brief(self) -> str:
        """Only what is known of the true distance's slope."""
        if self.fitted_to != "estimate":
            return f"slope {self}"
        if self.true_range is None:
            return "true slope unknown"
        least, greatest = math.floor(100 * self.true_range[0]), math.ceil(100 * self.true_range[1])
        return f"true slope {least / 100:.2f} to {greatest / 100:.2f}".replace(" -", " −")

    def explained(self) -> str:
        """`brief`, and what it rests on."""
        if self.fitted_to != "estimate":
            return f"{self.brief()}, from {self.fitted_to} distances"
        source = "from the brackets" if self.true_range else "as no brackets pin it"
        return f"{self.brief()}, {source}; the estimate, which assumes −1, has {self}"


def fit_slope(widths: Sequence[int], distances: Sequence[float]) -> Slope | None:
    """Of sampled values. None unless two distances are positive."""
    pairs = [pair for pair in zip(widths, distances, strict=True) if pair[1] > 0]
    if len(pairs) < 2:
        return None
    log_widths, log_distances = np.log(np.array(pairs, dtype=float)).T
    line = np.polyfit(log_widths, log_distances, 1)
    error = None
    if len(pairs) > 2:
        residual = np.sum((log_distances - np.polyval(line, log_widths)) ** 2) / (len(pairs) - 2)
        error = math.sqrt(residual / (len(pairs) * log_widths.var()))
    return Slope(
        value=float(line[0]), standard_error=error, factor=math.exp(line[1]), fitted_to="sampled"
    )


def kind_of(distances: Sequence[Distance]) -> str:
    """What the least trustworthy of their values is: "exact", "sampled" or "estimate"."""
    kinds = {each.kind for each in distances}
    if "extrapolated" in kinds:
        return "estimate"
    return "exact" if kinds <= {"exact"} else "sampled"


def distance_slope(widths: Sequence[int], distances: Sequence[Distance], of: str) -> Slope | None:
    """`fit_slope`, with what the distances' kinds and ranges say of it."""
    slope = fit_slope(widths, [each.value for each in distances])
    if slope is None:
        return None
    ends, true_range = np.array([(each.lower, each.upper) for each in distances]), None
    # A joint distance is bracketed without the rate 1/width, but any other range may rest on it.
    assumes_rate = of != "joint" and kind_of(distances) == "estimate"
    if ends.min() > 0 and ends.max() < math.inf and not assumes_rate:
        # The fitted slope is linear in the logarithms, so its extremes are at the brackets' ends.
        centred = np.log(np.array(widths, dtype=float))
        centred -= centred.mean()
        terms = np.log(ends) * centred[:, None] / (centred @ centred)
        true_range = float(terms.min(axis=1).sum()), float(terms.max(axis=1).sum())
    return dataclasses.replace(slope, fitted_to=kind_of(distances), true_range=true_range)
