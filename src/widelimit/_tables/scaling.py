"""Standardises columns, and notices those that would decide the kernel alone."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.constancy import is_constant
from widelimit._support.phrases import counted
from widelimit._tables.records import listed, quoted

_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?(id|index|idx|number|no\.?|nr))|.*[a-z]I[Dd]")
_DOMINANT_SHARE = 0.9
_MOST_DOMINANT = 5


def standardized(values: Array, reference: Array) -> Array:
    """`values` less the mean of each column of `reference`, over its deviation unless that is 0."""
    constant = is_constant(reference)
    # A power of two scales exactly, and keeps sums and squares in range.
    exponents = np.where(constant, 0, np.frexp(np.abs(reference).max(axis=0))[1])
    origin = np.ldexp(reference[0], -exponents)
    offsets = (np.ldexp(reference, -exponents) - origin) * ~constant
    deviations = np.where(constant, 1, offsets.std(axis=0))
    with np.errstate(over="ignore"):  # Only in other rows than the reference's: callers check.
        scaled = (np.ldexp(values, -exponents) - origin - offsets.mean(axis=0)) / deviations
    within_rounding = (reference.min(axis=0) <= values) & (values <= reference.max(axis=0))
    scaled[constant & within_rounding] = 0
    return scaled


def scale_notices(values: Array, names: Sequence[str], scaled: bool, ids: bool) -> Iterator[str]:
    """What a user should know of the raw `values`, which are to be `scaled` or not."""
    dominant, share = _dominant_columns(values)
    if scaled and (flat := list(itertools.compress(names, is_constant(values)))):
        yield f"Standardising set {counted(len(flat), 'constant column')} to 0: {listed(flat)}."
    if dominant and not scaled:
        yield (
            f"The kernel is dominated by {listed([names[index] for index in dominant])}, with "
            f"{share:.1%} of the inputs' squared length. Add --standardize to put the columns on "
            "one scale."
        )
    for index, name in enumerate(names):
        if ids and len(names) > 1 and is_identifier(name, values[:, index], index in dominant):
            yield (
                f"{quoted(name)} looks like an id, and the kernel counts it as a feature. Leave it "
                "out with --columns."
            )


def _dominant_columns(values: Array) -> tuple[list[int], float]:
    """The few columns, if any, that hold most of the squares and dwarf the typical other one."""
    squares = np.square(values / (np.abs(values).max() or 1)).sum(axis=0)
    order = np.argsort(-squares)
    shares = np.cumsum(squares[order]) / (squares.sum() or 1)
    count = int(np.searchsorted(shares, _DOMINANT_SHARE)) + 1
    others = np.intersect1d(order[count:], np.flatnonzero(values.any(axis=0)))
    dwarfs = len(others) and squares.max() >= 100 * np.median(squares[others])
    if not dwarfs or count > _MOST_DOMINANT:
        return [], 0.0
    return order[:count].tolist(), float(shares[count - 1])


def is_named_as_id(name: str) -> bool:
    return _IDENTIFIER.fullmatch(name) is not None


def is_identifier(name: str, values: Array, dominant: bool) -> bool:
    named = is_named_as_id(name)
    if (values % 1).any() or not (named or len(values) >= 10):
        return False
    counts_rows = (np.diff(values) == 1).mean() > 0.9 if len(values) > 1 else False
    long_codes = dominant and np.median(values) >= 1e5
    distinct = (named or long_codes) and len(np.unique(values)) >= 0.9 * len(values)
    return bool(counts_rows or distinct)
