"""What is recorded of each finite network, whatever trains it."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._finite.training.descent import Descent, is_unstable, require_in_range
from widelimit._finite.training.limit import TrainedLimit
from widelimit._networks.graph import costs
from widelimit._support.checks import Array, Flags

CURVES = 16  # Single networks' training curves that are kept.
_BLOW_UP = 1e12  # A network has diverged if its loss ever exceeds this multiple of its scale,
_FINAL_GROWTH = 100.0  # or ends above this one. In between are those that overshoot and recover.
_EIGEN_SQUARE = 120.0  # Nanoseconds for a symmetric eigenproblem of order n: the coefficient of n²,
_EIGEN_CUBE = 0.25  # and that of n³.


class InitialState(NamedTuple):
    """Networks before training. Points are the training rows, then the tests."""

    outputs: Array  # (draws, points, outputs)
    tangents: Array  # The NTK between all outputs: (draws, points × outputs, rows × outputs).


class FinalState(NamedTuple):
    """The same networks after training. For one that blew up, only the infinite losses count."""

    outputs: Array  # (draws, tests, outputs)
    tangents: Array  # Averaged over the outputs: (draws, rows, rows).
    losses: Array  # (draws, steps + 1)


class Predictions(NamedTuple):
    """Linear predictions, as (draws, signs, tests, outputs).

    The second sign, if there is one, is for the same network with its last layer negated.
    """

    own: Array  # h, under the network's initial NTK.
    shared: Array  # g, under the limit's NTK. Without a limit it is h again.


class Trained(NamedTuple):
    """An entry for each network, but for a few `curves` and the sums that are named `total_`."""

    own: Array
    shared: Array
    outputs: Array  # f
    diverged: Flags
    unstable: Flags  # Whether descent under its initial NTK would diverge.
    errors: Array  # The initial NTK's squared distance from the reference, over its squared norm.
    drifts: Array  # Likewise for the NTK's change in training.
    curves: Array  # The losses of a few that did not diverge.
    total_loss: Array  # Of those that did not diverge.
    total_linear_loss: Array
    total_error: Array  # Of the matrices whose squared norms are `errors`.


@dataclasses.dataclass(frozen=True)
class Recorder:
    """Reduces networks to their record, within the task that drew them."""

    descent: Descent
    limit: TrainedLimit | None
    reference: Array  # The limit's NTK on the training rows, or an estimate of the mean one.

    def ceilings(self, start: InitialState) -> Array:
        """The loss at which each network has blown up, so that its training may stop."""
        return _BLOW_UP * self._loss_scales(start)

    def _loss_scales(self, start: InitialState) -> Array:
        """A network that happens to start well is not held to its own first loss."""
        y = self.descent.y
        usual = self.limit.losses[0] if self.limit else np.mean(y**2) / 2
        return np.maximum(((start.outputs[:, : len(y)] - y) ** 2).mean(axis=(1, 2)) / 2, usual)

    def untrained(self, start: InitialState, signs: int) -> Predictions:
        return self._linear(start, signs)[0]

    def trained(self, start: InitialState, end: FinalState, signs: int) -> Trained:
        predictions, rates, squares = self._linear(start, signs)
        kept = end.losses[:, -1] <= _FINAL_GROWTH * self._loss_scales(start)
        kept &= np.isfinite(end.outputs).all(axis=(1, 2))
        tangents = self.descent.mean_over_outputs(start.tangents[:, : self.descent.y.size])
        norm = np.hypot.reduce(self.reference, axis=None) or 1.0
        errors, drifts = (tangents - self.reference) / norm, (end.tangents - tangents) / norm
        return Trained(
            *predictions,
            outputs=end.outputs,
            diverged=~kept,
            unstable=is_unstable(rates[:, -1]),
            errors=(errors**2).sum(axis=(1, 2)),
            drifts=(drifts**2).sum(axis=(1, 2)),
            curves=end.losses[kept][:CURVES],
            total_loss=end.losses[kept].sum(axis=0),
            total_linear_loss=np.zeros(0) if self.limit else self.descent.losses(rates, squares),
            total_error=errors.sum(axis=0),
        )

    def _linear(self, start: InitialState, signs: int) -> tuple[Predictions, Array, Array]:
        """Also each mode's rate and squared initial residual."""
        y, draws = self.descent.y, len(start.outputs)
        require_in_range(*start)
        initial = start.outputs[:, None] * np.array([1.0, -1.0])[:signs, None, None]
        eigenvalues, modes = np.linalg.eigh(start.tangents[:, : y.size])
        rates = self.descent.rates(eigenvalues)
        residuals = (y - initial[:, :, : len(y)]).reshape(draws, signs, -1) @ modes
        weights = (residuals * self.descent.gains(rates)[:, None]) @ modes.mT
        moves = (weights @ start.tangents[:, y.size :].mT).reshape(draws, signs, -1, y.shape[1])
        own = initial[:, :, len(y) :] + moves
        shared = self.limit.mean + self.limit.shift(initial) if self.limit else own
        return Predictions(own, shared), rates, residuals[:, 0] ** 2


def linear_nanoseconds(descent: Descent) -> float:
    """The rough cost of recording one network's linear predictions."""
    order, tests = descent.y.size, len(descent.x_test) * descent.y.shape[1]
    return _EIGEN_SQUARE * order**2 + _EIGEN_CUBE * order**3 + costs.ENTRY * order * tests


def joined(parts: Iterable[Trained]) -> Trained:
    """One record of them all. Only the totals so far are held."""
    fields: dict[str, list[NDArray]] = {name: [] for name in Trained._fields}
    for part in parts:
        for name, values in fields.items():
            values.append(getattr(part, name))
            if name.startswith("total_"):
                values[:] = [np.sum(values, axis=0)]
        fields["curves"] = [np.concatenate(fields["curves"])[:CURVES]]
    return Trained(*map(np.concatenate, fields.values()))
