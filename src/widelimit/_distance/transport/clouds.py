"""Weighted point clouds, plans between them, and lengths that neither overflow nor underflow."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, InputError
from widelimit._support.parallel import checkpoint, spans

Blocks: TypeAlias = Iterator[tuple[slice, Array]]  # Consecutive rows of a matrix.

EPS = float(np.finfo(float).eps)

# Coordinates are scaled up to 2^490: squares still fit, and small differences get the most room.
_TOP_EXPONENT = 490
_BLOCK_ENTRIES = 2**21
_BLOCK_OPERATIONS = 2**27


class Cloud(NamedTuple):
    points: Array  # (count, dimension)
    masses: Array  # Positive, with sum 1.

    @property
    def size(self) -> int:
        return len(self.masses)

    @property
    def is_uniform(self) -> bool:
        return bool((self.masses == self.masses[0]).all())

    def pairs_off_with(self, other: "Cloud") -> bool:
        """Whether some permutation is an optimal plan."""
        return self.size == other.size and self.is_uniform and other.is_uniform


class Coupling(NamedTuple):
    """`masses[k]` goes from point `sources[k]` to point `targets[k]`."""

    sources: NDArray[np.intp]
    targets: NDArray[np.intp]
    masses: Array
    g: Array  # The dual potential of each point of the second cloud.

    def lengths(self, one: Cloud, two: Cloud) -> Array:
        return lengths(one.points[self.sources] - two.points[self.targets])


def checked_clouds(
    points: Any, points2: Any, weights: Any, weights2: Any
) -> tuple[Cloud, Cloud, int]:
    """Both clouds divided by 2^unit, which is exact, and that whole number `unit`."""
    checks.same_order(points2, "points2", checks.column_names(points), "points")
    one, two = _cloud(points, weights, ""), _cloud(points2, weights2, "2")
    if one.points.shape[1] != two.points.shape[1]:
        raise InputError(
            f"points has {one.points.shape[1]} coordinates for each point, but points2 has "
            f"{two.points.shape[1]}. Give both one point in each row, with the same columns."
        )
    unit = math.frexp(max(np.abs(one.points).max(), np.abs(two.points).max()))[1] - _TOP_EXPONENT
    one, two = (Cloud(np.ldexp(cloud.points, -unit), cloud.masses) for cloud in (one, two))
    return one, two, unit


def _cloud(points: Any, weights: Any, suffix: str) -> Cloud:
    array = checks.finite_array(points, f"points{suffix}")
    if array.ndim == 0 or array.size == 0:
        raise InputError(
            f"points{suffix} has shape {array.shape}. Give at least one point, one in each row."
        )
    array = array.reshape(len(array), -1)
    if weights is None:
        return Cloud(array, np.full(len(array), 1 / len(array)))
    masses = checks.probabilities(weights, f"weights{suffix}", len(array))
    return Cloud(array[masses > 0], masses[masses > 0])


def in_original_units(value: float, unit: int) -> float:
    try:
        return math.ldexp(value, unit)
    except OverflowError:
        raise FloatRangeError(
            "The result is too large for a float64. Divide both arguments by a common factor."
        ) from None


def lengths(vectors: Array) -> Array:
    """The Euclidean norm of each row."""
    largest = np.abs(vectors).max(axis=1)
    return largest * np.linalg.norm(vectors / np.where(largest > 0, largest, 1)[:, None], axis=1)


def power_mean(values: Array, masses: Array | float, p: float) -> float:
    """(Σ mass · value^p)^(1/p) of non-negative values, whatever p and their scale."""
    largest = values.max()
    if largest == 0:
        return 0.0
    return float(largest * np.sum(masses * (values / largest) ** p) ** (1 / p))


def row_blocks(rows: int, columns: int, dimension: int = 1) -> Iterator[slice]:
    """Pieces of a matrix that are short enough for Ctrl-C to get in between."""
    entries = min(_BLOCK_ENTRIES, _BLOCK_OPERATIONS // dimension)
    for block in spans(rows, max(1, entries // columns)):
        checkpoint()
        yield block


def distance_blocks(one: Cloud, two: Cloud) -> Blocks:
    # cdist subtracts coordinates. Expanding |x - y|² would lose close pairs far from the origin.
    from scipy.spatial.distance import cdist

    for rows in row_blocks(one.size, *two.points.shape):
        yield rows, cdist(one.points[rows], two.points)


def distance_matrix(one: Cloud, two: Cloud) -> Array:
    distances = np.empty((one.size, two.size))
    for rows, block in distance_blocks(one, two):
        distances[rows] = block
    return distances


def weighted_median(values: Array, masses: Array) -> float:
    order = np.argsort(values)
    return float(values[order[np.searchsorted(np.cumsum(masses[order]), masses.sum() / 2)]])
