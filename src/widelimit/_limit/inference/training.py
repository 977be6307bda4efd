"""Checked training data: as it was given, and with repeated inputs merged."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._limit.kernels import distinct_points
from widelimit._networks import Network
from widelimit._networks.graph import check_network, lower
from widelimit._support import checks
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit.stored import stored_by_name

Indices = NDArray[np.intp]

KERNELS = ("nngp", "ntk")
FACTOR_ROOM = 1.1  # In kernels. The factor overwrites the kernel, but its blocks need some more.
_WEIGHT_RANGE = 1e100  # Products of weights then stay within float64.


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class Anchors:
    """The inputs that a fitted model compares tests with."""

    x: Array
    target_shape: tuple[int, ...]  # That of one row of y.
    columns: tuple[Any, ...]  # Their names, if x had any.


@dataclasses.dataclass(frozen=True, eq=False)
class Rows(Anchors):
    """The rows as given. One of weight w has 1/w of the noise variance, as w copies would."""

    targets: Array  # (rows, targets)
    weights: Array  # All above 0. One that all rows share is broadcast, and takes no memory.

    def take(self, which: Indices | Flags | slice) -> "Rows":
        x, targets, weights = self.x[which], self.targets[which], self.weights[which]
        return dataclasses.replace(self, x=x, targets=targets, weights=weights)

    def in_units(self, units: Array | float, columns: Indices | slice = slice(None)) -> "Rows":
        """With these `columns` of the targets alone, divided by `units`."""
        targets = self.targets[:, columns] / units
        shape = targets.shape[1:] if self.target_shape else ()
        return dataclasses.replace(self, targets=targets, target_shape=shape)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSet(Anchors):
    """m observations of one input act as their mean would, with 1/m of the noise variance.

    Merging them is exact, and removes the commonest cause of a singular kernel. So `x` holds the
    distinct inputs.
    """

    means: Array  # (distinct inputs, targets)
    counts: Array  # The total weight at each.
    copies: Indices  # For each row as given, its place among the distinct inputs.
    scatter: float  # The length of the targets' deviations from their means.

    @property
    def rows(self) -> int:
        return len(self.copies)

    def require_room(self, matrices: float = FACTOR_ROOM, remedy: str = "Train on fewer.") -> None:
        """Refuse unless this many matrices of the kernel's size fit in memory."""
        what = f"Training on {len(self.x):,} distinct inputs"
        require_memory(8.0 * matrices * len(self.x) ** 2, what, remedy)


def checked_rows(
    net: Network, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Rows:
    """Rows of weight 0 are left out."""
    check_network(net)
    columns, x = checks.column_names(x), checks.inputs(x)
    lower(net, x.shape[1:])  # A network that does not fit x is the first thing to say.
    y = checked_targets(y, len(x))
    rows = Rows(x, y.shape[1:], columns, y.reshape(len(y), -1), _checked_weights(weights, len(x)))
    return rows if rows.weights.all() else rows.take(rows.weights > 0)


def training_set(net: Network, x: ArrayLike, y: ArrayLike) -> TrainingSet:
    return merged(net, checked_rows(net, x, y))


def merged(net: Network, rows: Rows) -> TrainingSet:
    distinct, copies = distinct_points(lower(net, rows.x.shape[1:]), rows.x)
    targets, weights = rows.targets, rows.weights[:, None]
    counts = np.bincount(copies, weights[:, 0]).astype(float)
    # As offsets from the first copy, so that equal targets have no scatter at all.
    means = targets[np.unique(copies, return_index=True)[1]]
    np.add.at(means, copies, (targets - means[copies]) / (counts[copies, None] / weights))
    scatter = math.hypot(*np.hypot.reduce((targets - means[copies]) * np.sqrt(weights), axis=0))
    return TrainingSet(
        distinct.copy(), rows.target_shape, rows.columns, means, counts, copies, scatter
    )


def _checked_weights(weights: ArrayLike | None, rows: int) -> Array:
    found = checks.finite_array(1 if weights is None else weights, "sample_weight")
    if found.shape not in ((), (rows,)):
        raise InputError(
            f"sample_weight has shape {found.shape}, but x has {rows} inputs. Give one for each."
        )
    if not found.any():
        raise InputError("Every sample weight is zero. Give at least one row a weight above 0.")
    if found.min() < 0 or found.max() > _WEIGHT_RANGE or found[found > 0].min() < 1 / _WEIGHT_RANGE:
        raise InputError(
            f"Each sample_weight must be 0, or from {1 / _WEIGHT_RANGE:g} to {_WEIGHT_RANGE:g}; "
            f"those that are not 0 run from {found[found != 0].min():g} to {found.max():g}."
        )
    return np.broadcast_to(found, rows)


def checked_targets(y: ArrayLike, rows: int) -> Array:
    y = checks.finite_array(y, "y")
    if y.ndim not in (1, 2) or len(y) != rows or y.size == 0:
        raise InputError(
            f"y has shape {y.shape}, but x has {rows} inputs. Give y the shape ({rows},), "
            f"or ({rows}, targets) for several targets."
        )
    return y
