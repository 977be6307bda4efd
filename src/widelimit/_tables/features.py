"""Turns the columns of a table into features. Every statistic comes from the training rows."""

import collections
from typing import NamedTuple

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.floats import is_constant
from widelimit._support.memory import require_memory
from widelimit._support.phrases import counted
from widelimit._tables.kinds import MOST_CATEGORIES, order_is_arbitrary
from widelimit._tables.records import Sheet, listed, quoted

_MOST_CLASSES = 20  # The commonest stand for the target, in the search for wild cells and codes.
_ROWS_PER_FEATURE = 4  # With fewer, a linear fit leaves too little to judge.
_WILD = 10  # A cell this many times as far from the median as all the others is wild.
_VERY_WILD = 100  # Up to half of the cells may be this wild. A slope is followed this far.
_WILD_SHARE = 0.1  # Of the cells that differ from the median. More are a cluster of their own.
_MOST_WILD_SHARE = 0.2  # Of all cells.
_EXTREME_OUTCOME = 3  # Beside an outcome this many times as far out as the others, a cell is real.
_SIGNIFICANT = 4  # The standard errors by which a correlation shows a slope.
_STRONG_CORRELATION = 0.9  # This shows one on any number of rows.
_FEW_CELLS = 5  # Too few to show a slope.


class Features(NamedTuple):
    train: Array
    test: Array
    columns: tuple[str, ...]  # For each feature, the column that it comes from.


def encoded(train: Sheet, test: Sheet, targets: Array, *, clean: bool) -> Features:
    """Numbers are standardised. 0s and 1s are only centred, or a rare 1 would dwarf the rest.

    With `clean`, the training columns are also searched for wild cells and for codes.
    """
    if targets.dtype == object:
        _, codes, counts = np.unique(targets, return_inverse=True, return_counts=True)
        targets = codes[:, None] == np.argsort(-counts)[:_MOST_CLASSES]
    outcomes = standardized(targets.reshape(len(targets), -1).astype(float))
    numeric = [at for at, column in enumerate(train.features) if not column.is_text]
    blocks = [_scaled(train, test, at, outcomes, clean) for at in numeric]
    # Codes with small effects stand out only in what a linear fit leaves of the target.
    if blocks and _ROWS_PER_FEATURE * sum(len(each.columns) for each in blocks) < len(targets):
        fit = np.hstack([each.train for each in blocks])
        outcomes = np.c_[outcomes, outcomes - fit @ np.linalg.lstsq(fit, outcomes)[0]]
    for at, column in enumerate(train.features):
        may_be_codes = clean and not column.is_text and train.options.finds_codes
        if may_be_codes and order_is_arbitrary(column.values[train.rows], outcomes):
            train.note(
                f"The target jumps between neighbouring values of {quoted(column.name)}, so they "
                "count as categories too; --categories '' undoes that."
            )
            blocks.append(_one_hot(train, test, at))
        elif column.is_text:
            blocks.append(_one_hot(train, test, at))
    if sizes := [f"{quoted(x.columns[0])} ({len(x.columns)})" for x in blocks[len(numeric) :]]:
        train.note(f"One-hot encoded the categories of {', '.join(sizes)}.")
    for sheet in (train, test):
        cells = np.concatenate([[], *sheet.imputed.values()])
        if names := listed([name for name, each in sheet.imputed.items() if len(each)]):
            count = counted(len(cells), "missing cell")
            sheet.note(f"Imputed {count} in {names} with the training median.")
        if len(wild := cells[~np.isnan(cells)]):
            sheet.note(f"Of those, {len(wild):,} had a wild value, such as {wild[0]:g}.")
    features, test_features, origins = zip(*blocks, strict=True)
    return Features(np.hstack(features), np.hstack(test_features), sum(origins, ()))


def _scaled(train: Sheet, test: Sheet, at: int, outcomes: Array, trim: bool) -> Features:
    """A gap or a wild cell gets the median. Without `trim`, no training cell counts as wild."""
    name = train.features[at].name
    cells = [sheet.features[at].values[sheet.rows] for sheet in (train, test)]
    low, high = _plausible_range(cells[0], outcomes, trim)
    gaps = [~((low <= each) & (each <= high)) for each in cells]
    train.imputed[name], test.imputed[name] = cells[0][gaps[0]], cells[1][gaps[1]]
    median = 0.0 if gaps[0].all() else np.quantile(cells[0][~gaps[0]], 0.5)
    filled = [np.where(gap, median, each)[:, None] for gap, each in zip(gaps, cells, strict=True)]
    own, new = (standardized(each, filled[0]) for each in filled)
    if 0 < (share := gaps[0].mean()) < 1:  # That a value is missing may itself say something.
        return Features(np.c_[own, gaps[0] - share], np.c_[new, gaps[1] - share], (name, name))
    return Features(own, new, (name,))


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
def _plausible_range(column: Array, outcomes: Array, trim: bool) -> tuple[float, float]:
    """The range beyond which a cell of a training `column`, or of its test rows, is wild."""
    known = ~np.isnan(column)
    values, outcomes = column[known], outcomes[known]
    if not len(values):
        return np.inf, -np.inf
    median = np.quantile(values, 0.5, method="lower")
    distances = np.abs(values - median)
    away, limit = np.sort(distances[distances > 0]), np.inf  # A column may be mostly 0.
    ratios, beyond = away[1:] / away[:-1], np.arange(len(away) - 1, 0, -1)
    shares = np.where(ratios > _VERY_WILD, 0.5, _WILD_SHARE)
    few = beyond <= np.minimum(shares * len(away), _MOST_WILD_SHARE * len(values))
    if trim and len(jumps := np.flatnonzero((ratios > _WILD) & few)):
        usual = distances <= away[jumps[0]]
        swings = np.abs(outcomes - np.median(outcomes, axis=0)).max(axis=1)
        if swings[~usual].max() <= _EXTREME_OUTCOME * swings[usual].max():
            limit, away = away[jumps[0] + 1] / 2, away[: jumps[0] + 1]
            values, outcomes = values[usual], outcomes[usual]
    correlation = np.abs(standardized(values) @ standardized(outcomes)).max() / len(values)
    has_slope = correlation > min(_STRONG_CORRELATION, _SIGNIFICANT / np.sqrt(len(values)))
    without_slope = 1 if len(away) <= min(_FEW_CELLS, _WILD_SHARE * len(values)) else _WILD
    reach = min(limit, (_VERY_WILD if has_slope else without_slope) * away.max(initial=0))
    return min(median - reach, values.min()), max(median + reach, values.max())


def _one_hot(train: Sheet, test: Sheet, at: int) -> Features:
    name, is_text = quoted(train.features[at].name), train.features[at].is_text
    columns = ((sheet.features[at], sheet.rows) for sheet in (train, test))
    texts = ((x.cells if is_text else x.values.astype(str), rows) for x, rows in columns)
    known, new = ([str(cells[row]) for row in rows] for cells, rows in texts)
    counts = collections.Counter(known)
    common = sorted(label for label, _ in counts.most_common(MOST_CATEGORIES))
    places = dict.fromkeys(counts, len(common)) | {label: i for i, label in enumerate(common)}
    width = max(places.values()) + 1
    require_memory(32 * len(known + new) * width, f"encoding {name}", "Use other --columns.")
    if len(counts) > width:
        train.note(f"{name} has {len(counts):,} categories. The rarest count as one.")
    if unseen := [label or "(missing)" for label in new if label not in counts]:
        test.note(
            f"{name} has categories never seen in training, in {counted(len(unseen), 'row')}: "
            f"{listed([*dict.fromkeys(unseen)])}. They count as an average category."
        )
    codes, test_codes = ([places.get(label, width) for label in each] for each in (known, new))
    vectors = np.vstack([np.eye(width) - np.bincount(codes) / len(codes), np.zeros(width)])
    return Features(vectors[codes], vectors[test_codes], (train.features[at].name,) * width)
