"""Checked training data, with repeated inputs merged."""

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


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSet:
    """m observations of one input act as their mean would, with 1/m of the noise variance.

    Merging them is exact, and removes the commonest cause of a singular kernel.
    """

    x: Array  # The distinct inputs.
    means: Array  # (distinct inputs, targets)
    counts: Array
    copies: NDArray[np.intp]  # For each row as given, its place among the distinct inputs.
    scatter: float  # The length of the targets' deviations from their means.
    target_shape: tuple[int, ...]  # That of one row of y.
    columns: tuple[Any, ...]  # Their names, if x had any.

    @property
    def rows(self) -> int:
        return len(self.copies)

    def require_room(self, matrices: float) -> None:
        """Refuse unless this many matrices of the kernel's size fit in memory."""
        require_memory(
            8.0 * matrices * len(self.x) ** 2,
            f"Training on {len(self.x):,} distinct inputs",
            "Train on fewer.",
        )


def training_set(net: Network, x: ArrayLike, y: ArrayLike) -> TrainingSet:
    check_network(net)
    columns, x = checks.column_names(x), checks.inputs(x)
    graph = lower(net, x.shape[1:])
    y = checked_targets(y, len(x))
    distinct, copies = distinct_points(graph, x)
    targets, counts = y.reshape(len(y), -1), np.bincount(copies).astype(float)
    # As offsets from the first copy, so that equal targets have no scatter at all.
    means = targets[np.unique(copies, return_index=True)[1]]
    np.add.at(means, copies, (targets - means[copies]) / counts[copies, None])
    scatter = math.hypot(*np.hypot.reduce(targets - means[copies], axis=0))
    return TrainingSet(distinct.copy(), means, counts, copies, scatter, y.shape[1:], columns)


def checked_targets(y: ArrayLike, rows: int) -> Array:
    y = checks.finite_array(y, "y")
    if y.ndim not in (1, 2) or len(y) != rows or y.size == 0:
        raise InputError(
            f"y has shape {y.shape}, but x has {rows} inputs. Give y the shape ({rows},), "
            f"or ({rows}, targets) for several targets."
        )
    return y
