"""What a finite posterior returns, and what each of its methods returns to it."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.inference import Prediction
from widelimit._support.checks import Array
from widelimit._support.estimate import DistanceResult, Kind, unless_unresolved
from widelimit._support.results import Result
from widelimit.stored import stored_by_name


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FinitePrediction(Result):
    """The finite network's posterior at test inputs, without observation noise.

    Attributes
    ----------
    mean, variance
        Shape (tests,) or (tests, targets), as y has one dimension or two. Unlike the limit's, the
        variance depends on the target.
    mean_standard_error, variance_standard_error
        Their Monte Carlo errors. For "first_order" they also allow for the terms left out.
    limit
        The `Prediction` of the infinitely wide network.
    method
        As in `FinitePosterior`.
    converged, r_hat, effective_samples
        As in `FinitePosterior`, and over the means and variances at these tests too.
    """

    mean: Array
    variance: Array
    mean_standard_error: Array
    variance_standard_error: Array
    limit: Prediction
    method: str
    converged: bool
    r_hat: float | None
    effective_samples: float | None

    def __repr__(self) -> str:
        names = "mean", "variance", "mean_standard_error", "variance_standard_error"
        arrays = ", ".join(f"{name}={_short(getattr(self, name))}" for name in names)
        return f"FinitePrediction({arrays}, method={self.method!r}, converged={self.converged})"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PosteriorDistance(DistanceResult):
    """W₂ between the finite network's posterior and the limit's, at each test input alone.

    Attributes
    ----------
    value
        An estimate in the units of y, shaped like the predicted mean. It is 0 where the noise of
        sampling hides the distance.
    lower, upper
        An interval for each entry.
    relative
        `value` divided by `limit_deviation`, or 0 where the limit is certain.
    limit_deviation
        The limit's posterior standard deviation, of shape (tests,).
    rms, rms_lower, rms_upper
        The root mean square of the relative distance over all tests and targets, and its interval.
        Tests at which the limit is certain are left out.
    relative_range
        That interval of `rms`, as a pair.
    kind
        "sampled"; "extrapolated", for the method "first_order"; "exact", if there is nothing to
        sample; or "unresolved", if the interval reaches 0 or the method did not converge.
    confidence
        The approximate probability with which each interval holds.
    method, converged, r_hat, effective_samples
        As in `FinitePrediction`.
    """

    value: Array
    lower: Array
    upper: Array
    relative: Array
    limit_deviation: Array
    rms: float
    rms_lower: float
    rms_upper: float
    kind: Kind
    confidence: float
    method: str
    converged: bool
    r_hat: float | None
    effective_samples: float | None

    @property
    def relative_range(self) -> tuple[float, float]:
        return self.rms_lower, self.rms_upper

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "kind" not in state:  # Stored by version 1.
            ends = state["rms_lower"], state["rms_upper"]
            is_expansion = state["method"] == "first_order"
            state["kind"] = posterior_kind(*ends, is_expansion, state["converged"])
        vars(self).update(state)

    def __repr__(self) -> str:
        return (
            f"PosteriorDistance(rms={self.rms:.3g}, rms_lower={self.rms_lower:.3g}, "
            f"rms_upper={self.rms_upper:.3g}, relative={_short(self.relative)}, "
            f"method={self.method!r}, converged={self.converged})"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogEvidence(Result):
    """log p(y) under the finite network, with every constant.

    Attributes
    ----------
    value, standard_error
        An estimate and its error.
    limit
        The same for the infinitely wide network, which is exact.
    method
        "tempering" after Hamiltonian Monte Carlo, and otherwise as in `FinitePosterior`.
    converged
        False if the estimate came with an `AccuracyWarning`.
    """

    value: float
    standard_error: float
    limit: float
    method: str
    converged: bool


def posterior_kind(lower: float, upper: float, is_expansion: bool, converged: bool) -> Kind:
    if not converged:
        return "unresolved"
    if not upper:
        return "exact"
    return unless_unresolved("extrapolated" if is_expansion else "sampled", lower)


def _short(values: Array) -> str:
    with np.printoptions(precision=4, threshold=6, edgeitems=2):
        return " ".join(str(values).split())


class Tests(NamedTuple):
    """Some test rows, and the limit's posterior there."""

    x: Array
    mean: Array  # (tests, targets)
    deviation: Array  # (tests, 1)


@stored_by_name
class Diagnostics(NamedTuple):
    """The worst over some quantities. None where it does not apply to the method."""

    r_hat: float | None = None
    effective_samples: float | None = None
    expansion_parameter: float | None = None


class Moments(NamedTuple):
    """Each is (tests, targets)."""

    mean: Array
    variance: Array
    mean_standard_error: Array
    variance_standard_error: Array


@stored_by_name
class Evidence(NamedTuple):
    """The log evidence less the limit's."""

    shift: float
    standard_error: float
    caveat: str | None = None


def worst(*found: Diagnostics) -> Diagnostics:
    columns = ([each for each in column if each is not None] for column in zip(*found, strict=True))
    picks = zip((max, min, max), columns, strict=True)
    return Diagnostics(*(pick(column) if column else None for pick, column in picks))


def effort_for(effort: float) -> str:
    """`effort`, rounded up to two digits."""
    unit = 10.0 ** (math.floor(math.log10(effort)) - 1)
    return f"effort={math.ceil(effort / unit) * unit:g}"
