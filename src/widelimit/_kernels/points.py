"""Each input's own variances on their way through a network, and their range."""

import dataclasses
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._activations import Activation, DiagonalMoments, Tile
from widelimit._support.errors import FloatRangeError

# Where the platform has extended precision, a variance may leave float64's range and come back.
Wide: TypeAlias = NDArray[np.longdouble]
SMALLEST, LARGEST = np.finfo(float).tiny, np.finfo(float).max
_PROFILES_KEPT = 32


@dataclasses.dataclass
class Points:
    """A block of inputs at one depth. A vector counts as an image with one position."""

    moments: Wide  # (kinds, positions, inputs): the NNGP's diagonal, then perhaps the NTK's.
    own: list[Tile] = dataclasses.field(default_factory=list)  # Each image with itself, to pool.
    skipped: list[Wide] = dataclasses.field(default_factory=list)  # At each open residual block.
    round_up: bool = True  # Where a positive variance loses its digits; see `bracket`.
    underflow: str | None = None  # The first place where one did.
    quadrature_error: float = 0.0
    law_error: float = 0.0
    _profiles: dict[tuple[Activation, bytes], DiagonalMoments] = dataclasses.field(
        default_factory=dict
    )
    # For each input that is out of range now: where it left, and how.
    _strayed: dict[int, tuple[str, str]] = dataclasses.field(default_factory=dict)

    @property
    def variance(self) -> Wide:
        return self.moments[0]

    @property
    def has_tangent(self) -> bool:
        return len(self.moments) > 1

    def diagonal_moments(self, activation: Activation, variance: Wide) -> DiagonalMoments:
        """Deep networks settle on a few variances, so recent profiles are often wanted again."""
        if activation.scale_free:
            return activation.diagonal_moments(variance, self.has_tangent)
        rounded = variance.astype(float)
        key = activation, rounded.tobytes()
        if key not in self._profiles:
            if len(self._profiles) == _PROFILES_KEPT:
                self._profiles.clear()
            self._profiles[key] = activation.diagonal_moments(rounded, self.has_tangent)
        return self._profiles[key]

    def bracket(self, variance: Wide, lost: NDArray[np.bool_], limit: Any, where: str) -> None:
        """Where `variance` is known only to lie between 0 and `limit`, set it to one of those ends.

        A result is trusted only if both ends give the same one.
        """
        if lost.any():
            self.underflow = self.underflow or where
            variance[lost] = limit / 2 * self.round_up

    def watch_product(self, variance: Wide, positive: NDArray[np.bool_], where: str) -> None:
        """`bracket`, for a product that should be `positive` but may have underflowed."""
        limit = np.finfo(variance.dtype).tiny
        self.bracket(variance, positive & (variance < limit), limit, where)

    def watch_range(self, where: str) -> None:
        """Notes the inputs whose variances left float64's range at `where`, or came back."""
        highest = self.moments.max()
        if highest <= LARGEST and self.variance.min() >= SMALLEST:
            self._strayed.clear()
            return
        largest = self.variance.max(axis=0)
        above = ~(self.moments.max(axis=(0, 1)) <= LARGEST)
        inside = ~above & (largest >= SMALLEST)
        self._strayed = {index: how for index, how in self._strayed.items() if not inside[index]}
        for index in np.flatnonzero(~inside & (above | (largest > 0))).tolist():
            self._strayed.setdefault(index, (where, "overflows" if above[index] else "underflows"))
        if not np.isfinite(highest):
            self.require_range("overflows")

    def require_range(self, *faults: str) -> None:
        for where, fault in self._strayed.values():
            if fault in faults:
                raise range_error(fault, where)


def range_error(fault: str, where: str) -> FloatRangeError:
    remedy = "Lower" if fault == "overflows" else "Raise"
    return FloatRangeError(
        f"The kernel {fault} float64 at {where}. {remedy} weight_variance (see "
        "critical_weight_variance), use fewer layers, or rescale the inputs."
    )
