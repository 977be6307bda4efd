"""Checked training data: as it was given, and with repeated inputs merged."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._graph import check_network, lower
from widelimit._kernels import distinct_points
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory

KERNELS = ("nngp", "ntk")
_WEIGHT_RANGE = 1e100
_MOST_COPIES = 10**9
_DISPUTED_SHARE = 0.1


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
    weights: Array | None = None  # All above 0.

    def take(self, which: Any) -> "Rows":
        weights = None if self.weights is None else self.weights[which]
        return dataclasses.replace(
            self, x=self.x[which], targets=self.targets[which], weights=weights
        )

    @property
    def all_weights(self) -> Array:
        return np.ones(len(self.x)) if self.weights is None else self.weights


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSet(Anchors):
    """m observations of one input act as their mean would, with 1/m of the noise variance.

    Merging them is exact, and removes the commonest cause of a singular kernel. So `x` holds the
    distinct inputs.
    """

    means: Array  # (distinct inputs, targets)
    counts: Array  # The total weight at each.
    copies: NDArray[np.intp]  # For each row as given, its place among the distinct inputs.
    scatter: float  # The length of the targets' deviations from their means.

    @property
    def rows(self) -> int:
        return len(self.copies)

    def require_room(self, matrices: float, remedy: str = "Train on fewer.") -> None:
        """Refuse unless this many matrices of the kernel's size fit in memory."""
        require_memory(
            8.0 * matrices * len(self.x) ** 2,
            f"Training on {len(self.x):,} distinct inputs",
            remedy,
        )


def checked_rows(
    net: Network, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Rows:
    """Rows of weight 0 are left out."""
    check_network(net)
    columns, x = checks.column_names(x), checks.inputs(x)
    lower(net, x.shape[1:])  # A network that does not fit x is the first thing to say.
    y = checked_targets(y, len(x))
    rows = Rows(x, y.shape[1:], columns, y.reshape(len(y), -1), _checked_weights(weights, len(x)))
    return rows if rows.weights is None or rows.weights.all() else rows.take(rows.weights > 0)


def labelled_rows(
    net: Network, x: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
) -> tuple[NDArray[Any], Rows]:
    """The classes that have any weight, and rows whose targets are one-hot less 1 / classes."""
    x, labels = checks.inputs(x), np.asarray(labels)
    if labels.shape != (len(x),):
        raise InputError(f"Give one label for each of the {len(x)} inputs; got {labels.shape}.")
    weights = _checked_weights(weights, len(x))
    classes = np.unique(labels if weights is None else labels[weights > 0])
    require_memory(
        24.0 * len(x) * len(classes),
        f"{len(classes):,} classes on {len(x):,} rows",
        "If the target is a quantity, use regression.",
    )
    one_hot = np.equal.outer(np.searchsorted(classes, labels), np.arange(len(classes)))
    return classes, checked_rows(net, x, one_hot - 1 / len(classes), weights)


def training_set(net: Network, x: ArrayLike, y: ArrayLike) -> TrainingSet:
    return merged(net, checked_rows(net, x, y))


def merged(net: Network, rows: Rows) -> TrainingSet:
    distinct, copies = distinct_points(lower(net, rows.x.shape[1:]), rows.x)
    targets, weights = rows.targets, rows.all_weights[:, None]
    counts = np.bincount(copies, weights[:, 0]).astype(float)
    # As offsets from the first copy, so that equal targets have no scatter at all.
    means = targets[np.unique(copies, return_index=True)[1]]
    np.add.at(means, copies, (targets - means[copies]) / (counts[copies, None] / weights))
    scatter = math.hypot(*np.hypot.reduce((targets - means[copies]) * np.sqrt(weights), axis=0))
    return TrainingSet(
        distinct.copy(), rows.target_shape, rows.columns, means, counts, copies, scatter
    )


def random_rows(count: int, most: int) -> NDArray[np.intp]:
    """All rows in order, or `most` of them at random. The choice is the same in every call."""
    rng = np.random.default_rng(0)
    return np.arange(count) if count <= most else rng.choice(count, most, replace=False)


def evidence_rows(
    inputs: Array, rows: Rows, most: int, *, fewest_distinct: float = 0.0
) -> tuple[NDArray[np.intp], Array]:
    """At most `most` rows on which to choose settings, in random order, and their weights.

    A copied record would look like proof that there is no noise, so rows with equal targets and
    equal `inputs` count once, and so does a weight above 1. But discrete features repeat by chance,
    and their frequencies are the evidence. That is assumed where repeated inputs often disagree,
    or where the share of distinct rows is below `fewest_distinct`.
    """
    table = np.column_stack([inputs, rows.targets])
    table, first, place = np.unique(table, axis=0, return_index=True, return_inverse=True)
    weights, rng = np.bincount(place.reshape(-1), rows.all_weights), np.random.default_rng(0)
    copies = np.clip(weights.round(), 1, _MOST_COPIES).astype(np.int64)
    at = np.unique(table[:, : -rows.targets.shape[1]], axis=0, return_inverse=True)[1].reshape(-1)
    repeated, disputed = (np.bincount(at, copies) > 1).sum(), (np.bincount(at) > 1).sum()
    by_chance = disputed > _DISPUTED_SHARE * repeated or len(first) < fewest_distinct * copies.sum()
    if by_chance and copies.max() > 1:
        drawn = rng.choice(copies.sum(), min(most, copies.sum()), replace=False)
        order = np.searchsorted(copies.cumsum(), drawn, side="right")
    else:
        order = rng.permutation(len(first))[:most]
    return first[order], np.minimum(weights[order], 1)


def _checked_weights(weights: ArrayLike | None, rows: int) -> Array | None:
    if weights is None:
        return None
    found = checks.finite_array(weights, "sample_weight")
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
