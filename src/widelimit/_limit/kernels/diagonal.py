"""Each input's kernel with itself on its way through a network, and the watch on its range."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations import Activation, DiagonalMoments, Tile, warn_if_inaccurate
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import FloatRangeError, warn_accuracy
from widelimit._support.floats import drift
from widelimit._support.phrases import option

# Where the platform has extended precision, a variance may leave float64's range and come back.
Wide: TypeAlias = NDArray[np.longdouble]
SMALLEST = np.finfo(float).tiny
LARGEST = np.finfo(float).max
_MOMENTS_KEPT = 32  # Results of an activation, for each block of inputs.
_APPROXIMATION_ERROR = 1e-3  # What the docs promise for other laws and for learned gains.
# Tiles hold the NTK over the deviations. In the standard parameterization a point can have an NTK
# but no variance, as where zero biases meet blank pixels. It then gets this much of its NTK as a
# variance, within the two limits below.
_STAND_IN = 1e-100
_LEAST_STAND_IN = 1e-290  # Well clear of underflow.
_NEGLIGIBLE = 1e-40  # The most that it may be of its image's largest variance.
_RESIDUE = 3 * np.finfo(float).eps  # The most rounding in a sum's variance, over its largest value.


class Diagonal(NamedTuple):
    """A block of inputs at one node. A vector counts as an image with one position."""

    moments: Wide  # (kinds, positions, inputs): the NNGP's diagonal, then perhaps the NTK's.
    own: Tile | None = None  # Each image with itself, where all pairs of positions are needed.

    @property
    def variance(self) -> Wide:
        return self.moments[0]

    @property
    def has_tangent(self) -> bool:
        return len(self.moments) > 1


@dataclasses.dataclass
class Errors:
    """The worst error estimates of one call, so that it warns once."""

    quadrature: float = 0.0
    law: float = 0.0
    gain: float = 0.0

    def note(self, other: "Errors") -> None:
        self.quadrature = max(self.quadrature, other.quadrature)
        self.law = max(self.law, other.law)
        self.gain = max(self.gain, other.gain)

    def warn(self) -> None:
        warn_if_inaccurate(self.quadrature)
        if self.law > _APPROXIMATION_ERROR:
            warn_accuracy(
                f"With these laws of weights and biases, the kernel may be off by about "
                f"{self.law:.1e}, relative, which is above {_APPROXIMATION_ERROR:g}."
            )
        if self.gain > _APPROXIMATION_ERROR:
            warn_accuracy(
                "The NTK's term for learned gains is approximate before this activation, and is "
                f"up to {self.gain:.1e} of the NTK there. Freeze the gains for an exact result."
            )


@dataclasses.dataclass
class DiagonalPass:
    """What all rules share while the diagonal of some blocks of inputs is computed."""

    x: Array
    adjacency: Array | None
    blocks: list[slice]  # Their places in `x`.
    round_up: bool  # See `bracket`.
    underflow: str | None = None  # The first place where a variance lost its digits.
    # A first pass has no stand-ins, and so finds the blank points. If any needs one, a second pass
    # takes over its `blanks`. They hold each rule, so that no other can take its id.
    needs_stand_ins: bool = False
    has_stand_ins: bool = False
    blanks: dict[int, tuple[object, Flags]] = dataclasses.field(default_factory=dict)
    errors: Errors = dataclasses.field(default_factory=Errors)
    _known: dict[tuple, DiagonalMoments] = dataclasses.field(default_factory=dict)
    # For each input that is out of range now: where it left, and how.
    _strayed: dict[int, tuple[str, str]] = dataclasses.field(default_factory=dict)

    def moments_of(self, f: Activation, variance: Wide, tangent: bool) -> DiagonalMoments:
        """Deep networks settle on a few variances, so recent results are often wanted again."""
        if f.scale_free:
            return f.diagonal_moments(variance, tangent)
        rounded = variance.astype(float)
        key = f, rounded.tobytes()
        if key not in self._known:
            if len(self._known) == _MOMENTS_KEPT:
                self._known.clear()
            self._known[key] = f.diagonal_moments(rounded, tangent)
        return self._known[key]

    def is_blank(self, rule: object, variance: Wide) -> Flags:
        """The points that `rule` finds exactly 0 without stand-ins. A rule has one such answer."""
        return self.blanks.setdefault(id(rule), (rule, variance == 0))[1]

    def add_stand_ins(self, moments: NDArray[Any], where: str, bend: float = np.inf) -> Wide:
        """Gives a variance to the points that have only an NTK, and returns what it has added.

        `bend` is the variance at which activations stop being linear, if the units are known.
        """
        lacking = (moments[0] == 0) & (moments[-1] > 0)  # Nowhere, if there is no NTK.
        self.needs_stand_ins |= bool(lacking.any())
        if not (self.has_stand_ins and lacking.any()):
            return np.zeros_like(moments[0])
        brightest = moments[0].max(axis=0)
        most = _NEGLIGIBLE * np.where(brightest > 0, np.minimum(brightest, bend), bend)
        if (lacking & (most < _LEAST_STAND_IN)).any():
            raise range_error("underflows", where)
        added = lacking * np.clip(_STAND_IN * moments[1], _LEAST_STAND_IN, most)
        moments[0] += added
        return added

    def bracket(self, variance: Wide, lost: Flags, limit: np.floating, where: str) -> None:
        """Where `variance` is known only to lie between 0 and `limit`, set it to one of those ends.

        A result is trusted only if both ends give the same one.
        """
        if lost.any():
            self.underflow = self.underflow or where
            variance[lost] = limit / 2 if self.round_up else 0

    def watch_product(self, variance: Wide, positive: Flags, where: str) -> None:
        """`bracket`, for a product that should be `positive` but may have underflowed."""
        limit = np.finfo(variance.dtype).tiny
        self.bracket(variance, positive & (variance < limit), limit, where)

    def watch_range(self, moments: Wide, where: str) -> None:
        """Notes the inputs whose `moments` left float64's range at `where`, or came back."""
        rounded = moments.astype(float)  # Extended precision is slow even to compare.
        if rounded.max() <= LARGEST and rounded[0].min() >= SMALLEST:
            self._strayed.clear()
            return
        largest = moments[0].max(axis=0)
        above = ~(moments.max(axis=(0, 1)) <= LARGEST)
        inside = ~above & (largest >= SMALLEST)
        self._strayed = {index: how for index, how in self._strayed.items() if not inside[index]}
        for index in np.flatnonzero(~inside & (above | (largest > 0))).tolist():
            self._strayed.setdefault(index, (where, "overflows" if above[index] else "underflows"))
        if not np.isfinite(moments.max()):
            self.require_range("overflows")

    def require_range(self, *faults: str) -> None:
        for where, fault in self._strayed.values():
            if fault in faults:
                raise range_error(fault, where)


def without_residue(sums: NDArray[Any], deviations: NDArray[Any], terms: Any) -> NDArray[Any]:
    """The variances of `sums`, with 0 where the terms cancel.

    Rounding would otherwise choose the side of a kink, and normalisation would magnify it.
    `deviations` adds up the terms' deviations, and `terms` is the longest running total's length.
    """
    limit = _RESIDUE * drift(np.asarray(terms)) * np.square(deviations)
    return np.ascontiguousarray(np.where(sums > limit, sums, 0))


def range_error(fault: str, where: str) -> FloatRangeError:
    remedy = "Lower" if fault == "overflows" else "Raise"
    return FloatRangeError(
        f"The kernel {fault} float64 at {where}. {remedy} {option('weight_variance')} (see "
        "critical_weight_variance), use fewer layers, or rescale the inputs."
    )
