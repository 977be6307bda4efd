"""From estimates at a few widths to their limit, as a series in 1/width.

All arrays hold the replicates of the jackknife, as (widths, replicates, quantities). See
docs/methods/families.md.
"""

import dataclasses
import functools
import math

import numpy as np
import scipy  # It loads `interpolate`, which is slow, on first use.

from widelimit._support.checks import Array
from widelimit._support.jackknife import length_range, standard_error

FAR = 10**12  # A width that stands for the limit, and leaves room for layers that are wider still.
_DEGREE = 2
FITTED_WIDTHS = _DEGREE + 2  # One more than there are terms, to test them.
# If the terms go as 1/√width, the limit is off by about this many times what a fourth term changes.
_MISFIT = 5
_SLOWER = 1.3  # A change that is this many times what 1/width would leave is not dying away.
_FURTHER_STEPS = 8  # Such a change may go on for about this many more doublings.
_PRECISE_POWER = 0.08  # A standard error that tells whole powers from halves.
_BRIDGE_ERROR = 0.1  # Of the way to a bridge's nearer end: what its narrow modules may get wrong.


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """a + b / width + c / width², through the widths from the one at `start` upwards."""

    widths: Array
    replicates: Array
    start: int
    may_settle: bool

    @property
    def limit(self) -> Array:
        """If the values have not settled, the widest stands for it."""
        return self._coefficients[0] if self.is_settled else self.replicates[-1]

    def at(self, width: int) -> Array:
        if self.is_settled and width >= self.widths[self.start]:
            return np.polynomial.polynomial.polyval(self.widths[-1] / width, self._coefficients)
        place = np.interp(-1 / width, -1 / self.widths, range(len(self.widths)))
        below, above = self.replicates[[math.floor(place), math.ceil(place)]]
        return below + place % 1 * (above - below)

    def doubt(self, width: int) -> float:
        """How far the way from this width to the limit may be off, beyond its noise."""
        # What the fit misses falls with the width, like its other terms.
        return self.error * (min(self.widths[-1] / width, 1) if self.is_settled else 1)

    @functools.cached_property
    def is_settled(self) -> bool:
        """Whether each change is as much smaller than the one before as 1/width makes it."""
        if len(self.widths) - self.start < FITTED_WIDTHS or not self.may_settle:
            return False
        steps, changes = np.diff(1 / self.widths[self.start :]), self._changes
        return all(
            changes[place][1] <= _SLOWER * steps[place] / steps[place - 1] * changes[place - 1][2]
            for place in range(1, len(steps))
        )

    @functools.cached_property
    def error(self) -> float:
        """How far the `limit` may be off beyond its noise, in root mean square."""
        if len(self.widths) - self.start < FITTED_WIDTHS:
            return math.inf
        if self.is_settled:
            return _MISFIT * _size(self._fit(_DEGREE + 1)[0] - self.limit)[1]
        # Changes that shrink by a ratio r add up to r / (1 − r) times the last. We double that.
        (earlier, _, _), (_, _, last) = self._changes[-2:]
        return last * min(
            2 * last / (earlier - last) if last < earlier else math.inf, _FURTHER_STEPS
        )

    @property
    def errors(self) -> Array | float:
        """The same for each quantity."""
        return self.error

    @functools.cached_property
    def _changes(self) -> list[tuple[float, float, float]]:
        return list(map(_size, np.diff(self.replicates[self.start :], axis=0)))

    @functools.cached_property
    def _coefficients(self) -> Array:
        return self._fit(_DEGREE)

    def _fit(self, degree: int) -> Array:
        widths, values = self.widths[self.start :], self.replicates[self.start :]
        return _least_squares(np.vander(widths[-1] / widths, degree + 1, increasing=True), values)


@dataclasses.dataclass(frozen=True, eq=False)
class BridgedSeries(Series):
    """The series of modules that mimic a vast width, joined to the values of the `real` ones.

    The `bridge` is one narrow module that mimics each width between. It is shifted, so that it
    starts at the widest real modules and ends at the limit.
    """

    real: Series
    bridge: Series

    def at(self, width: int) -> Array:
        if width <= self.real.widths[-1]:
            return self.real.at(width)
        steps, progress = self.bridge.replicates, self.progress(width)
        first, last = self.real.replicates[-1] - steps[0], self.limit - steps[-1]
        return self._path(self._place(width)) + (1 - progress) * first + progress * last

    @functools.cached_property
    def error(self) -> float:
        """The vast width may be short of the limit, by less than the bridge's last step."""
        return super().error + self.bridge._changes[-1][0]

    @property
    def errors(self) -> Array:
        """That step may move only a few quantities, such as a kernel's diagonal."""
        return np.maximum(self.error, np.abs(np.subtract(*self.bridge.replicates[-2:, 0])))

    def progress(self, width: int) -> float:
        """From 0 at the start of the bridge to 1 at its end."""
        behind, ahead = self._from_ends(width)
        return behind / (behind + ahead) if ahead else float(width > self.real.widths[-1])

    def doubt(self, width: int) -> float:
        return self.error * (1 - self.progress(width)) + _BRIDGE_ERROR * min(self._from_ends(width))

    def _from_ends(self, width: int) -> list[float]:
        gaps = self._path(self._place(width))[0] - self.bridge.replicates[[0, -1], 0]
        return np.sqrt(np.square(gaps).mean(axis=1)).tolist()

    def _place(self, width: int) -> float:
        return math.log(np.clip(width, *self.bridge.widths[[0, -1]]))

    @functools.cached_property
    def _path(self) -> "scipy.interpolate.PchipInterpolator":
        return scipy.interpolate.PchipInterpolator(
            np.log(self.bridge.widths), self.bridge.replicates
        )


def powers(widths: Array, logs: Array) -> Array:
    """For each quantity, the power of the width that it tends to, from its logarithms.

    The quantities share one power, a whole number if the noise allows it, unless one plainly
    differs from the others.
    """
    widths, logs = widths[-FITTED_WIDTHS:], logs[-FITTED_WIDTHS:]
    if len(widths) < 3:
        return np.zeros(logs.shape[-1])
    terms = np.column_stack([np.log(widths), np.ones(len(widths)), widths[0] / widths])
    slopes = _least_squares(terms, logs)[0]
    if standard_error(slopes.mean(axis=1)) > 2 * _PRECISE_POWER:  # The third term is too noisy.
        slopes = _least_squares(terms[-3:, :2], logs[-3:])[0]
    usual = float(np.median(slopes[0]))
    is_half = abs(usual % 1 - 0.5) < 0.15 and standard_error(slopes.mean(axis=1)) < _PRECISE_POWER
    usual = math.floor(usual) + 0.5 if is_half else round(usual)
    differs = np.abs(slopes[0] - usual) > 0.5 + 4 * standard_error(slopes)
    return np.where(differs, slopes[0].round(), usual)


def exact_power(widths: Array, values: Array) -> float:
    """That of a variance that is known without noise. Minus infinity if it is 0."""
    if len(widths) < 2 or not values[-2:].all():
        return 0.0 if values[-1] else -math.inf
    return round(2 * math.log(values[-1] / values[-2], widths[-1] / widths[-2])) / 2


def _least_squares(terms: Array, values: Array) -> Array:
    """The coefficients. Each width counts by its precision, which all quantities share."""
    errors = np.array([np.linalg.norm(standard_error(each)) for each in values])
    errors = np.maximum(errors / (errors.max() or 1), 1e-3)
    return np.tensordot(np.linalg.pinv(terms / errors[:, None]) / errors, values, 1)


def _size(replicates: Array) -> tuple[float, float, float]:
    """The root mean square over the quantities, without their noise, and the ends of its range."""
    return length_range(replicates / math.sqrt(replicates.shape[1]))
