"""The rows and the standardised targets on which a report conditions and trains."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._finite.subject import Subject
from widelimit._limit.kernels import distinct_rows
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, NotCoveredError
from widelimit._support.floats import is_constant, ratio
from widelimit._support.results import Result

_CONDITIONED_ROWS = 32  # Chains, and training, then take well under a minute each.
_TRAINED_ROWS = 16
_TEST_ROWS = 10
_MOST_CONDITIONED_ROWS = 2000  # By the correction of first order.
_MOST_OUTPUTS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subset(Result):
    """The rows of x that the answers after data rest on, counted from 0."""

    conditioned: tuple[int, ...]
    trained: tuple[int, ...]
    tests: tuple[int, ...]


class Targets(NamedTuple):
    y: Array  # For every row, with a column for each output.
    what: str
    subset: Subset
    others: list[int]  # All rows that differ from the tests, or a random few thousand.

    def described(self, rows: list[int]) -> str:
        return f"{len(rows)} random rows and {self.what}, at {len(self.subset.tests)} other rows"


def choose_targets(subject: Subject, target: NDArray[Any], seed: int) -> Targets:
    y, what = standard_targets(target, subject.outputs)
    places = distinct_rows(subject.x.astype(float))[1]
    subset = _choose_subset(places, seed)
    others = np.flatnonzero(~np.isin(places, places[list(subset.tests)]))
    others = np.random.default_rng([seed, 2]).permutation(others)[:_MOST_CONDITIONED_ROWS]
    return Targets(y, what, subset, sorted(others.tolist()))


def checked_target(target: ArrayLike, rows: int) -> NDArray[Any]:
    """Numbers, or the labels of classes as text."""
    checks.refuse_non_numbers(target, "target")
    values = np.asarray(target)
    are_text = [isinstance(each, str) for each in values.flat] if values.dtype.kind in "OUS" else []
    if (is_text := any(are_text)) and not all(are_text):
        raise InputError(
            f"target has labels, but none at index {are_text.index(False)}. Drop such rows."
        )
    values = values.astype(str) if is_text else checks.finite_array(target, "target")
    if values.shape[:1] != (rows,) or values.ndim > (1 if is_text else 2):
        raise InputError(
            f"target needs a value for each of the {rows:,} rows; got shape {values.shape}."
        )
    return values[:, 0] if values.shape[1:] == (1,) else values


def _choose_subset(places: NDArray[np.intp], seed: int) -> Subset:
    """At random among the distinct rows, so that no test row is a training row."""
    first = np.unique(places, return_index=True)[1]
    if len(first) < 3:
        raise NotCoveredError("It needs at least three different rows.")
    order = np.random.default_rng([seed, 1]).permutation(first).tolist()
    count = min(_TEST_ROWS, max(len(order) // 3, min(len(order) - 2, 2)))  # BatchNorm needs two.
    tests, rest = tuple(order[:count]), tuple(order[count:])
    return Subset(conditioned=rest[:_CONDITIONED_ROWS], trained=rest[:_TRAINED_ROWS], tests=tests)


def standard_targets(target: NDArray[Any], outputs: int) -> tuple[Array, str]:
    """A column for each of the network's outputs, of mean 0 and variance 1, and what they are."""
    if outputs > _MOST_OUTPUTS:
        raise NotCoveredError(
            f"The network has {outputs:,} outputs, and a report trains at most {_MOST_OUTPUTS:,}."
        )
    what = "the standardised target"
    if outputs > 1 and target.ndim == 1:
        what += " at every output"
    if target.ndim == 1:
        classes, counts = np.unique(target, return_counts=True)
        if 1 < len(classes) == outputs:
            target, what = target[:, None] == classes, "standardised one-hot labels"
        elif target.dtype.kind == "U":
            commonest = str(classes[counts.argmax()])
            target, what = target == commonest, f"whether the class is {commonest!r}, standardised"
    elif target.shape[1] != outputs:
        raise InputError(
            f"target has {target.shape[1]} columns, but the network has {outputs} outputs."
        )
    columns = target.reshape(len(target), -1).astype(float)
    if is_constant(columns).any():
        raise NotCoveredError("The target, or one of its columns, is constant.")
    values = ratio(columns, np.abs(columns).max(axis=0))
    values -= values.mean(axis=0)
    deviation = values.std(axis=None if target.dtype == bool else 0)  # Classes share one scale.
    return np.broadcast_to(values / deviation, (len(target), outputs)), what
