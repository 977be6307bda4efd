"""Turns the columns of a table into features, for `predict --auto`.

Every choice and every statistic comes from the training rows alone.
"""

import itertools
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.phrases import counted
from widelimit._tables import scaling, selection
from widelimit._tables.numerals import MISSING_LABELS, is_number
from widelimit._tables.records import Column, Sheet, folded, listed, quoted
from widelimit._tables.selection import Indices

_DATE = re.compile(
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d\d?[- ][A-Z][a-z]+[- ]\d{2,4}|[A-Z][a-z]+ \d\d?, \d{4})"
    r"([ T].*)?"
)
_AMOUNT = re.compile(r"[-+]?([$€£¥] ?[-\d.,]+|[\d.,]+ ?[^\d\s]{1,5})")
_REMEDIES = {
    "identifier": "To use a column that was taken for an id, name it in --columns.",
    "amount": "To use a column of amounts, save it as plain numbers, with no units or signs.",
}
_MOST_CATEGORIES = 50  # In one column. The rarer ones share a feature.
_ALWAYS_CATEGORIES = 10
_SAMPLE = 10_000


class _Features(NamedTuple):
    train: Array
    test: Array
    columns: tuple[str, ...]  # For each feature, the column that it comes from.


def as_text(column: Column, rows: Indices) -> list[str]:
    if column.cells is None:
        return [repr(value).removesuffix(".0") for value in column.values[rows].tolist()]
    return [unicodedata.normalize("NFC", column.cells[row].strip()) for row in rows]


def usable_columns(sheet: Sheet, target: Column, rows: Indices) -> list[Column]:
    """All but the `target`, and those that cannot help to predict it."""
    groups: dict[str | None, list[Column]] = {}
    for column in sheet.columns:
        if column is not target:
            groups.setdefault(_fault(column, rows, sheet), []).append(column)
    chosen = groups.pop(None, [])
    reasons = [_left_out(fault, group) for fault, group in groups.items() if fault]
    if not chosen:
        raise InputError(" ".join(["it has no column to predict from.", *reasons]))
    sheet.notices += reasons
    numeric = [column for column in chosen if not column.is_text]
    if len(chosen) > 1 and (doubtful := [each for each in numeric if _may_be_id(each, rows)]):
        sheet.notices.append(
            f"Kept {_names(doubtful)}, whose values might be identifiers. If they are, choose the "
            "other columns with --columns."
        )
    return chosen


def _left_out(fault: str, columns: list[Column]) -> str:
    kind = counted(len(columns), f"{fault} column")
    return f"Left out {kind}: {_names(columns)}. {_REMEDIES.get(fault, '')}".strip()


def _fault(column: Column, rows: Indices, sheet: Sheet) -> str | None:
    if not column.is_text:
        if column.missing[rows].all():
            return "empty"
        if selection.holds_dates(column):
            return "date"
        # A count or a large whole number may be a quantity, so a header has the last word.
        is_id = scaling.is_named_as_id(column.name) or not sheet.has_header
        is_id = is_id and len(sheet.columns) > 2 and _may_be_id(column, rows)
        return "identifier" if is_id else None
    if column.doubt:  # Such as Parquet's lists.
        return "unreadable"
    known = [label for label in categories(column, rows[:: len(rows) // _SAMPLE + 1]) if label]
    distinct = set(known)
    if known and all(map(_DATE.fullmatch, distinct)):
        return "date"
    few = 2 if len(distinct) == len(known) == len(rows) else _ALWAYS_CATEGORIES
    if len(distinct) <= max(few, len(known) / 2):
        return None
    return "amount" if all(map(_AMOUNT.fullmatch, distinct)) else "identifier"


def _may_be_id(column: Column, rows: Indices) -> bool:
    values = column.values[rows]
    values = values[np.isfinite(values)]
    return len(values) > 0 and scaling.is_identifier(column.name, values, dominant=True)


class Side(NamedTuple):
    """The part of a table that is in use."""

    sheet: Sheet
    columns: list[Column]
    rows: Indices


def encoded(train: Side, test: Side) -> _Features:
    """Numbers are standardised. 0s and 1s are only centred, or a rare 1 would dwarf the rest."""
    numeric = [not column.is_text for column in train.columns]
    blocks, sizes = [], []
    if any(numeric):
        own, theirs = (
            side._replace(columns=list(itertools.compress(side.columns, numeric)))
            for side in (train, test)
        )
        selection.require_numbers(*theirs)
        blocks.append(_imputed(own, theirs))
    for column, twin in zip(train.columns, test.columns, strict=True):
        if column.is_text:
            if doubt := column.doubt or (twin.is_text and twin.doubt):
                raise InputError(doubt)
            found = categories(column, train.rows), categories(twin, test.rows)
            blocks.append(_one_hot(column.name, *found, train.sheet.notices, test.sheet.notices))
            sizes.append(f"{quoted(column.name)} ({len(blocks[-1].columns)})")
    if sizes:
        train.sheet.notices.append(f"One-hot encoded the categories of {', '.join(sizes)}.")
    features, test_features, names = zip(*blocks, strict=True)
    return _Features(np.hstack(features), np.hstack(test_features), sum(names, ()))


def _imputed(train: Side, test: Side) -> _Features:
    from sklearn.impute import SimpleImputer

    columns = train.columns
    tables = [selection.matrix(side.columns, side.rows) for side in (train, test)]
    gaps = [np.isnan(table) for table in tables]
    for side, table, missing in zip((train, test), tables, gaps, strict=True):
        for index in np.flatnonzero(missing.any(axis=0)):  # By column, to save memory.
            known = np.where(gaps[0][:, index], np.nan, tables[0][:, index])
            imputer = SimpleImputer(strategy="median", keep_empty_features=True)
            table[:, [index]] = imputer.fit(known[:, None]).transform(table[:, [index]])
        if missing.any():
            culprits = [columns[index] for index in np.flatnonzero(missing.any(axis=0))]
            side.sheet.notices.append(
                f"Imputed {counted(int(missing.sum()), 'missing cell')} in {_names(culprits)} with "
                "the training median."
            )
    train.sheet.notices.append(f"Standardised {counted(len(columns), 'column')} of numbers.")
    # That a value is missing may itself say something, so it becomes a feature.
    marked = np.flatnonzero(gaps[0].any(axis=0))
    shares = gaps[0][:, marked].mean(axis=0)
    features, test_features = (
        np.hstack([scaling.standardized(table, tables[0]), missing[:, marked] - shares])
        for table, missing in zip(tables, gaps, strict=True)
    )
    names = [column.name for column in columns]
    return _Features(features, test_features, (*names, *(names[index] for index in marked)))


def _one_hot(
    name: str, known: list[str], new: list[str], notices: list[str], test_notices: list[str]
) -> _Features:
    from sklearn.preprocessing import OneHotEncoder

    seen = set(known)
    new = _respelled(name, new, seen, test_notices)
    size = 32.0 * (len(known) + len(new)) * min(len(seen), _MOST_CATEGORIES)
    require_memory(size, f"encoding {quoted(name)}", "Leave it out with --columns.")
    encoder = OneHotEncoder(
        handle_unknown="ignore", max_categories=_MOST_CATEGORIES + 1, sparse_output=False
    )
    features = encoder.fit_transform(_as_column(known))
    test_features = encoder.transform(_as_column(new))
    if sum(is_number(each) or bool(_AMOUNT.fullmatch(each)) for each in seen) > _ALWAYS_CATEGORIES:
        notices.append(
            f"{quoted(name)} mixes numbers with words or units, so each value is a category. To "
            "use them as quantities, save plain numbers, with NA for a missing one."
        )
    if len(seen) > _MOST_CATEGORIES:
        notices.append(
            f"{quoted(name)} has {len(seen):,} categories. All but the {_MOST_CATEGORIES} "
            "commonest count as one."
        )
    if unseen := [label for label in new if label not in seen]:
        shown = listed([label or "(missing)" for label in dict.fromkeys(unseen)])
        test_notices.append(
            f"{quoted(name)} has categories never seen in training, in "
            f"{counted(len(unseen), 'row')}: {shown}. They count as an average category."
        )
    shares = features.mean(axis=0)
    features -= shares
    test_features -= shares * test_features.any(axis=1, keepdims=True)
    return _Features(features, test_features, (name,) * len(shares))


def _respelled(name: str, new: list[str], seen: set[str], notices: list[str]) -> list[str]:
    """A label joins the one training category that differs from it in spelling alone."""
    alike: dict[str, list[str]] = {}
    for label in seen:
        alike.setdefault(_plain(label), []).append(label)
    found = {label: alike.get(_plain(label), []) for label in dict.fromkeys(new)}
    twins = {
        label: each[0] for label, each in found.items() if len(each) == 1 and label not in seen
    }
    if twins:
        notices.append(
            f"Took {listed([*twins])} in {quoted(name)} for {listed([*twins.values()])}."
        )
    return [twins.get(label, label) for label in new]


def _plain(label: str) -> str:
    return {"1": "true", "0": "false"}.get(label) or folded(label)


def categories(column: Column, rows: Indices) -> list[str]:
    """The labels, with "" for every spelling of a missing one, which is a category too."""
    return ["" if label.lower() in MISSING_LABELS else label for label in as_text(column, rows)]


def _as_column(values: list[str]) -> NDArray[Any]:
    return np.array(values, object)[:, None]


def _names(columns: list[Column]) -> str:
    return listed([column.name for column in columns])
