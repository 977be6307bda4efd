"""Chooses the columns and rows in use, and checks each cell among them."""

import difflib
import numbers
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables.numerals import MISSING_LABELS, is_number
from widelimit._tables.records import Column, Sheet, column_label, listed, quoted

Columns: TypeAlias = str | int | Iterable[str | int] | None
Rows: TypeAlias = int | str | range | None
Indices: TypeAlias = NDArray[np.intp]

_RANGE = re.compile(r"\s*(\d*)\s*[-:–]\s*(\d*)\s*")
_DATE_NAME = re.compile(r"(?<![a-z])(date|datum|fecha)(?![a-z])", re.IGNORECASE)
_DATE_RANGES = ((10_000, 80_000), (18_000_000, 22_000_000))


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()


def named_column(sheet: Sheet, name: str) -> Column | None:
    matches = [column for column in sheet.columns if column.name == name] or [
        column for column in sheet.columns if folded(column.name) == folded(name)
    ]
    if len(matches) > 1:
        raise InputError(
            f"{len(matches)} columns are named {quoted(name)}. Rename them, or use a position."
        )
    return matches[0] if matches else None


def find_columns(sheet: Sheet, wanted: str | int, flag: str) -> list[Column]:
    """A column by name or position, a range of positions, or several of these with commas."""
    if isinstance(wanted, str) and (column := named_column(sheet, wanted)):
        return [column]
    if not isinstance(wanted, str | numbers.Integral):
        raise InputError(f"{flag} takes names or positions; got {wanted!r}.")
    text, count = str(wanted).strip(), len(sheet.columns)
    if "," in text:
        parts = filter(str.strip, text.split(","))
        return [column for part in parts for column in find_columns(sheet, part, flag)]
    span = _RANGE.fullmatch(text)
    if text.isdecimal() or span:
        first, last = (int(span[1] or 0), int(span[2] or count)) if span else (int(text),) * 2
        if not 1 <= first <= last <= count:
            raise InputError(f"{flag} has {text}, but positions run from 1 to {count}.")
        return sheet.columns[first - 1 : last]
    if not sheet.has_header:
        raise InputError(
            f"it has no header, so no column is named {quoted(text)}. Give {flag} positions from "
            f"1 to {count}, or add --header."
        )
    names = {folded(column.name): column.name for column in sheet.columns}
    close = difflib.get_close_matches(folded(text), names, n=1)
    hint = f" Did you mean {quoted(names[close[0]])}?" if close else ""
    raise InputError(
        f"it has no column {quoted(text)} for {flag}.{hint} It has: {listed(list(names.values()))}."
    )


def choose_columns(
    sheet: Sheet, columns: Columns, notices: list[str], target: Column | None = None
) -> list[Column]:
    """The columns asked for, or else all that hold numbers; never the `target`."""
    if columns is not None:
        wanted = (
            columns if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
        )
        found = [column for each in wanted for column in find_columns(sheet, each, "--columns")]
        chosen = [column for column in found if column is not target]
        if not chosen:
            raise InputError("--columns leaves no features. Name at least one.")
        return chosen
    chosen = []
    text: list[Column] = []
    empty: list[Column] = []
    for column in sheet.columns:
        if column is not target:
            is_text = column.is_text or _holds_dates(column)
            (empty if column.missing.all() else text if is_text else chosen).append(column)
    for kind, group in (("text or date", text), ("empty", empty)):
        if group:
            names = listed([column.name for column in group])
            notices.append(f"Left out {counted(len(group), f'{kind} column')}: {names}.")
    if not chosen:
        raise InputError("it has no column of numbers to use. Check --delimiter and --decimal.")
    return chosen


def _holds_dates(column: Column) -> bool:
    """Whether it is named a date, and holds a spreadsheet's day numbers or such as 20240131."""
    if not _DATE_NAME.search(column.name):
        return False
    known = column.values[~np.isnan(column.values)]
    return any(((low < known) & (known < high)).all() for low, high in _DATE_RANGES)


def choose_rows(sheet: Sheet, rows: Rows, notices: list[str]) -> Indices:
    if rows is None:
        return np.arange(sheet.size)
    if isinstance(rows, str) and (span := _RANGE.fullmatch(rows)) and (span[1] or ":" in rows):
        rows = range(int(span[1] or 1), int(span[2] or sheet.size) + 1)
    elif not isinstance(rows, range):
        if isinstance(rows, str) and not rows.strip().isdecimal():
            raise InputError(f"--rows takes a count such as 100 or a range such as 5-20: {rows!r}.")
        rows = range(1, checks.integer(int(rows) if isinstance(rows, str) else rows, "--rows") + 1)
    if not rows or rows.step < 0 or not 1 <= rows.start <= sheet.size:
        raise InputError(f"--rows must be a rising range that starts from 1 to {sheet.size:,}.")
    chosen = np.arange(rows.start, min(rows.stop, sheet.size + 1), rows.step) - 1
    if len(chosen) < sheet.size:
        steps = f", in steps of {rows.step}" if rows.step > 1 else ""
        notices.append(
            f"Using rows {chosen[0] + 1} to {chosen[-1] + 1} of {sheet.size:,}{steps} (--rows)."
        )
    elif rows[-1] > sheet.size:
        notices.append(f"Using all {counted(sheet.size, 'row')}, fewer than --rows asks for.")
    return chosen


def missing_labels(column: Column) -> NDArray[np.bool_]:
    if column.cells is None:
        return column.missing
    return np.array([cell.strip().lower() in MISSING_LABELS for cell in column.cells])


def complete_rows(
    sheet: Sheet,
    columns: Sequence[Column],
    rows: Indices,
    drop_missing: bool,
    notices: list[str],
    labels: Column | None = None,
) -> Indices:
    """Those of `rows` with a number in each of `columns`, and with one of the `labels`."""
    for column in columns:
        _require_numbers(sheet, column, rows)
    gaps = [(column, column.missing[rows]) for column in columns]
    gaps += [(labels, missing_labels(labels)[rows])] if labels else []
    incomplete = np.any([mask for _, mask in gaps], axis=0)
    if not incomplete.any():
        return rows
    first, count = incomplete.argmax(), int(incomplete.sum())
    culprits = listed([column.name for column, mask in gaps if mask.any()])
    if count == len(rows):
        column = next(column for column, mask in gaps if mask[first])
        raise InputError(
            f"{sheet.place(rows[first], column)} is missing, and --drop-missing would leave no "
            f"rows. Use --columns to leave out some of: {culprits}."
        )
    if not drop_missing:
        column = next(column for column, mask in gaps if mask[first])
        raise InputError(
            f"{sheet.place(rows[first], column)} is missing ({column.shown(rows[first])}). Add "
            f"--drop-missing to leave out {counted(count, 'incomplete row')} of {len(rows):,}, or "
            "choose other columns with --columns."
        )
    notices.append(
        f"Dropped {counted(count, 'row')} of {len(rows):,} for missing cells in {culprits}."
    )
    return rows[~incomplete]


def _require_numbers(sheet: Sheet, column: Column, rows: Indices) -> None:
    if column.doubt:
        raise InputError(column.doubt)
    faults = rows[column.words[rows] | np.isinf(column.values[rows])]
    if not len(faults):
        return
    row = faults[0]
    if column.is_text:
        raise InputError(
            f"column {column_label(column.name)} holds text, such as {column.shown(row)} in row "
            f"{row + 1}. Choose numeric columns with --columns."
        )
    remedy = "Correct it, or leave the column out with --columns."
    if column.words[row] and column.cells and is_number(column.cells[row]):
        remedy = "Its decimal mark is not the column's: correct it, or check --decimal."
    elif column.words[row] and row == 0 and sheet.lines and sheet.has_header:
        remedy += f" If the lines above are a title, add --skip-lines {sheet.lines[0] - 1}."
    raise InputError(
        f"{sheet.place(row, column)} has {column.shown(row)}, which is not a "
        f"{'' if column.words[row] else 'finite '}number. {remedy}"
    )


def matrix(columns: Sequence[Column], rows: Indices) -> Array:
    return np.ascontiguousarray(np.array([column.values[rows] for column in columns]).T)
