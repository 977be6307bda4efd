"""Standardises columns, and finds the cells and columns that would decide the kernel alone."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.constancy import is_constant
from widelimit._support.phrases import counted
from widelimit._tables.records import listed


def standardized(values: Array, reference: Array | None = None) -> Array:
    """`values` on the scale of the columns of `reference`, or their own. A constant one gives 0."""
    reference = values if reference is None else reference
    constant = is_constant(reference)
    # A power of two scales exactly, and keeps sums and squares in range.
    exponents = np.frexp(np.abs(reference).max(axis=0))[1]
    origin = np.ldexp(reference[0], -exponents)
    offsets = np.ldexp(reference, -exponents) - origin
    scaled = np.ldexp(values, -exponents) - origin - offsets.mean(axis=0)
    return np.where(constant, 0, scaled / np.where(constant, 1, offsets.std(axis=0)))


@np.errstate(over="ignore")
def plausible_range(column: Array, outcomes: Array, *, trim: bool) -> tuple[float, float]:
    """The range beyond which a cell of a training `column`, or of its test rows, is wild.

    With `trim`, a few training cells are wild if they are 10 times as far from the median as all
    the others, unless the standardised `outcomes` are extreme there too. A test cell may be 10
    times as far out as the training cells, or 100 times in a column that the outcomes follow.
    """
    known = ~np.isnan(column)
    values, outcomes = column[known], outcomes[known]
    if not len(values):
        return np.inf, -np.inf
    median = np.quantile(values, 0.5, method="lower")
    distances = np.abs(values - median)
    away = np.sort(distances[distances > 0])
    # Counted among the cells that differ from the median, so that a column may be mostly 0.
    ratios, beyond = away[1:] / away[:-1], np.arange(len(away) - 1, 0, -1)
    few = beyond <= np.minimum(np.where(ratios > 100, 0.5, 0.1) * len(away), 0.2 * len(values))
    limit = np.inf
    if trim and len(jumps := np.flatnonzero((ratios > 10) & few)):
        usual = distances <= away[jumps[0]]
        swings = np.abs(outcomes - np.median(outcomes, axis=0)).max(axis=1)
        if swings[~usual].max() <= 3 * swings[usual].max():
            limit, away = away[jumps[0] + 1] / 2, away[: jumps[0] + 1]
            values, outcomes = values[usual], outcomes[usual]
    correlation = np.abs(standardized(values) @ standardized(outcomes)).max() / len(values)
    factor = 100 if correlation > min(0.9, 4 / np.sqrt(len(values))) else 10
    if factor == 10 and len(away) <= min(5, 0.1 * len(values)):  # Too few rows to show a slope.
        factor = 1
    reach = min(limit, factor * away.max(initial=0))
    return min(median - reach, values.min()), max(median + reach, values.max())


def scale_notices(values: Array, names: Sequence[str], scaled: bool) -> Iterator[str]:
    """What a user should know of the raw `values`, which are to be `scaled` or not."""
    if scaled and (flat := list(itertools.compress(names, is_constant(values)))):
        yield f"Standardising set {counted(len(flat), 'constant column')} to 0: {listed(flat)}."
    squares = np.square(values / (np.abs(values).max() or 1)).sum(axis=0)
    order = np.argsort(-squares)
    shares = np.cumsum(squares[order]) / (squares.sum() or 1)
    count = int(np.searchsorted(shares, 0.9)) + 1
    others = np.intersect1d(order[count:], np.flatnonzero(values.any(axis=0)))
    dwarfs = len(others) and squares.max() >= 100 * np.median(squares[others])
    if dwarfs and count <= 5 and not scaled:
        yield (
            f"The kernel is dominated by {listed([names[at] for at in order[:count]])}, with "
            f"{shares[count - 1]:.1%} of the inputs' squared length. Add --standardize to put the "
            "columns on one scale."
        )
