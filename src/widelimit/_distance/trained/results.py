"""What `trained_distance` returns."""

import dataclasses
import math

from widelimit._distance.trained.quantiles import GROUPS, INTERVAL
from widelimit._support.checks import Array
from widelimit._support.estimate import (
    DistanceResult,
    Estimate,
    Kind,
    student_reach,
    unless_unresolved,
)
from widelimit._support.results import Result


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class WidthRange(Result):
    """The widths among which the trained distance is estimated to fall to a tolerance.

    A width is meant as in `required_width`: that of every hidden layer in a plain stack, and
    otherwise that of the narrowest.

    Attributes
    ----------
    lower, upper
        The range. `upper` is None if the measurements do not show that any width serves.
    tolerance
        The relative distance that was asked for.
    widths, distances, standard_errors
        What was measured. A distance is infinite where any network diverged.
    method
        What the range rests on.
    """

    lower: int
    upper: int | None
    tolerance: float
    widths: tuple[int, ...]
    distances: tuple[float, ...]
    standard_errors: tuple[float, ...]
    method: str

    def __repr__(self) -> str:
        return (
            f"WidthRange(lower={self.lower}, upper={self.upper}, tolerance={self.tolerance:g}, "
            f"widths={self.widths})"
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainedDistance(DistanceResult):
    """Finite networks after gradient descent, beside their limit after the same steps.

    Everything about finite networks is a sampled estimate. A relative number is taken at each test
    row and output in units of the limit's deviation there, and then as a root mean square. Arrays
    have a row for each test, and a column for each output if `y` has columns.

    For a `TorchModel`, the ensemble of its own linearisations takes the place of the limit.

    Attributes
    ----------
    relative, standard_error, lower, upper
        The relative W₂ between a trained output's law and the limit's, and a 95% interval for it.
    relative_range, kind
        Its range at 99%; and "sampled", or "unresolved" if that reaches 0.
    mean, variance, mean_error, variance_error
        The trained outputs' moments over initialisations, and the standard errors of those.
    limit_mean, limit_variance
        The limit's.
    coupling, coupling_error
        The relative gap between one network and its linear prediction, which starts from the same
        outputs and takes the same steps under the limit's NTK; and its standard error.
    row_coupling, row_coupling_error
        The same root mean square gap at each test, in the units of `y`.
    linearisation_gap
        As `coupling`, but under the network's own initial NTK. It is small in the lazy regime.
    ntk_error, ntk_drift
        How far a network's NTK on the training rows starts from the limit's, and how far it moves
        in training: root mean square Frobenius norms, over that of the limit's. For a `TorchModel`
        the mean NTK stands for the limit's.
    loss, limit_loss
        The mean training loss after 0, 1, …, `steps` steps.
    loss_curves
        The same for up to 16 single networks, one in each row.
    networks, diverged
        How many were trained, and how many of them diverged and are left out.
    steps, learning_rate
        As given.
    compared_with
        "limit", or "linearisation" for a `TorchModel`.
    method
        What was sampled, and what was left out.
    width
        The range of widths for the `tolerance`, if one was given.
    """

    relative: float
    standard_error: float
    lower: float
    upper: float
    mean: Array
    mean_error: Array
    variance: Array
    variance_error: Array
    limit_mean: Array
    limit_variance: Array
    coupling: float
    coupling_error: float
    row_coupling: Array
    row_coupling_error: Array
    linearisation_gap: float
    ntk_error: float
    ntk_drift: float
    loss: Array
    limit_loss: Array
    loss_curves: Array
    networks: int
    diverged: int
    steps: int
    learning_rate: float
    compared_with: str
    method: str
    width: WidthRange | None = None
    _range: tuple[float, float] | None = None  # Where measured variances have widened both.

    @property
    def relative_range(self) -> tuple[float, float]:
        """Both intervals are symmetric about the squared distance."""
        if self._range:
            return self._range
        square = self.relative**2
        reach = (self.upper**2 - square) * student_reach(GROUPS) / student_reach(GROUPS, INTERVAL)
        return math.sqrt(max(square - reach, 0)), math.sqrt(square + reach)

    @property
    def kind(self) -> Kind:
        return unless_unresolved("sampled", self.relative_range[0])

    @property
    def _estimate(self) -> Estimate:
        return Estimate(self.relative, *self.relative_range, self.standard_error, self.kind)

    def __repr__(self) -> str:
        notes = f", diverged={self.diverged}" if self.diverged else ""
        notes += f", width={self.width}" if self.width else ""
        return (
            f"TrainedDistance(relative={self.relative:.3g} ± {self.standard_error:.2g}, "
            f"coupling={self.coupling:.3g}, ntk_error={self.ntk_error:.3g}, "
            f"ntk_drift={self.ntk_drift:.3g}, networks={self.networks}{notes})"
        )
