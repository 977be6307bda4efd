"""Chooses the columns and rows in use, and checks each cell among them."""

import difflib
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables.numerals import is_number
from widelimit._tables.records import Column, Sheet, column_label, folded, listed, quoted

Columns: TypeAlias = str | int | Iterable[str | int] | None
Rows: TypeAlias = int | str | range | None
Indices: TypeAlias = NDArray[np.intp]

_RANGE = re.compile(r"\s*(\d*)\s*[-:–]\s*(\d*)\s*")
_DATE_NAME = re.compile(r"(?<![a-z])(date|datum|fecha)(?![a-z])", re.IGNORECASE)
_DATE_RANGES = ((10_000, 80_000), (18_000_000, 22_000_000))


def find_columns(sheet: Sheet, wanted: str | int, flag: str) -> list[Column]:
    """A column by name or position, a range of positions, or several of these with commas."""
    if isinstance(wanted, str) and (column := sheet.named(wanted)):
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


def choose_columns(sheet: Sheet, columns: Columns, target: Column | None = None) -> list[Column]:
    """The columns asked for, or else all that hold numbers; never the `target`."""
    if columns is not None:
        several = isinstance(columns, Iterable) and not isinstance(columns, str)
        wanted: Any = columns if several else [columns]
        found = [column for each in wanted for column in find_columns(sheet, each, "--columns")]
        chosen = [column for column in found if column is not target]
        if not chosen:
            raise InputError("--columns leaves no features. Name at least one.")
        return chosen
    chosen, text, empty = (list[Column]() for _ in range(3))
    for column in sheet.columns:
        if column is not target:
            is_text = column.is_text or holds_dates(column)
            (empty if column.missing.all() else text if is_text else chosen).append(column)
    for kind, group in (("text or date", text), ("empty", empty)):
        if group:
            names = listed([column.name for column in group])
            sheet.notices.append(f"Left out {counted(len(group), f'{kind} column')}: {names}.")
    if not chosen:
        raise InputError("it has no column of numbers to use. Check --delimiter and --decimal.")
    return chosen


def holds_dates(column: Column) -> bool:
    """Whether it is named a date, and holds a spreadsheet's day numbers or such as 20240131."""
    if not _DATE_NAME.search(column.name):
        return False
    known = column.values[~np.isnan(column.values)]
    return any(((low < known) & (known < high)).all() for low, high in _DATE_RANGES)


def choose_rows(sheet: Sheet, rows: Rows) -> Indices:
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
        sheet.notices.append(
            f"Using rows {chosen[0] + 1} to {chosen[-1] + 1} of {sheet.size:,}{steps} (--rows)."
        )
    elif rows[-1] > sheet.size:
        sheet.notices.append(f"Using all {counted(sheet.size, 'row')}, fewer than --rows asks for.")
    return chosen


def complete_rows(sheet: Sheet, columns: list[Column], rows: Indices, drop: bool) -> Indices:
    """Those of `rows` with a number in each of `columns`."""
    require_numbers(sheet, columns, rows)
    gaps = [(column, column.missing[rows]) for column in columns]
    incomplete = np.any([mask for _, mask in gaps], axis=0)
    if not columns or not incomplete.any():
        return rows
    first, count = incomplete.argmax(), int(incomplete.sum())
    culprits = listed([column.name for column, mask in gaps if mask.any()])
    column = next(column for column, mask in gaps if mask[first])
    if count == len(rows):
        raise InputError(
            f"{sheet.place(rows[first], column)} is missing, and --drop-missing would leave no "
            f"rows. Use --columns to leave out some of: {culprits}."
        )
    if not drop:
        raise InputError(
            f"{sheet.place(rows[first], column)} is missing ({column.shown(rows[first])}). Add "
            f"--drop-missing to leave out {counted(count, 'incomplete row')} of {len(rows):,}, or "
            "choose other columns with --columns."
        )
    sheet.notices.append(
        f"Dropped {counted(count, 'row')} of {len(rows):,} for missing cells in {culprits}."
    )
    return rows[~incomplete]


def require_numbers(sheet: Sheet, columns: list[Column], rows: Indices) -> None:
    """Refuse words and infinities. Cells may still be missing."""
    for column in columns:
        _require_numbers(sheet, column, rows)
    assumed = [column.assumption for column in columns if column.assumption][:1]
    sheet.notices += [each for each in assumed if each not in sheet.notices]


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
    elif column.words[row] and row == 0 and sheet.lines is not None and sheet.has_header:
        remedy += f" If the lines above are a title, add --skip-lines {sheet.lines[0] - 1}."
    raise InputError(
        f"{sheet.place(row, column)} has {column.shown(row)}, which is not a "
        f"{'' if column.words[row] else 'finite '}number. {remedy}"
    )


def matrix(columns: Sequence[Column], rows: Indices) -> Array:
    return np.ascontiguousarray(np.array([column.values[rows] for column in columns]).T)
