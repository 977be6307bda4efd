"""Gradient descent on half the mean squared error, and its solution for a fixed kernel.

With N = rows × outputs, a step multiplies the residual along an eigenvector of the kernel by
1 − r, where r = learning_rate × eigenvalue / N is that mode's `rate`. It diverges for r > 2.
"""

import dataclasses
import decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, InputError
from widelimit._support.parallel import checkpoint

_UNSTABLE_RATE = 2.0  # Beyond it, |1 − r| > 1.
_SAFE_RATE = 0.5  # It leaves room for a finite network whose NTK is four times the limit's.


@dataclasses.dataclass(frozen=True)
class Descent:
    """The data and the schedule, already checked."""

    x: NDArray[Any]
    y: Array  # (rows, outputs)
    x_test: NDArray[Any]
    steps: int
    learning_rate: float

    @property
    def step_size(self) -> float:
        """What multiplies the gradient of half the summed squared error."""
        return self.learning_rate / self.y.size

    def mean_over_outputs(self, tangents: Array) -> Array:
        """From NTKs between all outputs at the rows, on the last two axes, to those of the rows."""
        blocks = tangents.reshape(tangents.shape[:-2] + 2 * self.y.shape)
        return np.trace(blocks, axis1=-3, axis2=-1) / self.y.shape[1]

    def rates(self, eigenvalues: Array) -> Array:
        return self.step_size * np.maximum(eigenvalues, 0)

    def gains(self, rates: Array) -> Array:
        """(1 − (1 − r)^steps) / eigenvalue. A mode that would diverge is taken as fitted."""
        slow, fast = (rates > 0) & (rates < 1), rates >= 1
        sums = np.full_like(rates, self.steps)
        sums[slow] = -np.expm1(self.steps * np.log1p(-rates[slow])) / rates[slow]
        sums[fast] = (1 - _factors(rates[fast]) ** self.steps) / rates[fast]
        return self.step_size * sums

    def losses(self, rates: Array, squares: Array) -> Array:
        """The loss after 0, 1, … steps, from each mode's squared residual at the start."""
        losses, shrink = np.empty(self.steps + 1), _factors(rates) ** 2
        for step in range(self.steps + 1):
            checkpoint()
            losses[step] = squares.sum() / (2 * self.y.size)
            squares = squares * shrink
        return losses


def is_unstable(rates: Array) -> NDArray[np.bool_]:
    return rates > _UNSTABLE_RATE


def _factors(rates: Array) -> Array:
    return np.where(is_unstable(rates), 0, 1 - rates)


def safe_rate(sharpness: float) -> float:
    """A learning rate for a loss whose greatest curvature is `sharpness`, eigenvalue / N."""
    return _rounded_down(_SAFE_RATE / sharpness, 2) if sharpness else 1.0


def require_stable(learning_rate: float, sharpness: float, kernel: str) -> None:
    """`kernel` names the NTK that `sharpness` comes from."""
    if learning_rate * sharpness >= _UNSTABLE_RATE:
        largest = _rounded_down(_UNSTABLE_RATE / sharpness * (1 - 1e-9), 3)
        raise InputError(
            f"Gradient descent with {kernel} diverges at learning_rate={learning_rate:g}. The "
            f"largest that will do is {largest:g}. Single networks may diverge below that, so try "
            f"{safe_rate(sharpness):g}."
        )


def require_in_range(*values: Array | float) -> None:
    if not all(np.isfinite(each).all() for each in values):
        raise FloatRangeError("Training overflows float64. Scale x and y down.")


def _rounded_down(value: float, digits: int) -> float:
    return float(decimal.Context(digits, decimal.ROUND_DOWN).create_decimal(value))
