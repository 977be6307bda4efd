"""Chooses the columns and rows in use, and checks each cell among them."""

import difflib
import re
from collections.abc import Callable

import numpy as np

from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables.numerals import is_number, number, split_amount
from widelimit._tables.records import Column, Sheet, as_list, folded, grouped, listed, quoted

ID_NAME = re.compile(r"(?i:(.*[ _.-])?id)|.*[a-z]I[Dd]")
_RANGE = re.compile(r"\s*(\d*)\s*[-:–]\s*(\d*)\s*")
_DATE_NAME = re.compile(r"(?<![a-z])(date|datum|fecha)(?![a-z])", re.IGNORECASE)
_DATE_RANGES = ((10_000, 80_000), (18_000_000, 22_000_000))  # As day numbers, and as 20240131.
_NEARLY_ALL = 0.9  # Of the rows. It allows for a few repeats, gaps or slips.
_FEWEST_IDS = 10  # Fewer numbers may all differ, or count up, by chance.
_LARGE_ID = 1e5  # Measurements are seldom whole numbers this large.


def apply_options(sheet: Sheet) -> Sheet:
    """Those that name missing values, categories and rows."""
    options = sheet.options
    if gaps := [value for gap in options.gaps if (value := number(gap, ".")) is not None]:
        for column in sheet.columns:
            column.values[np.isin(column.values, gaps)] = np.nan
    for wanted in as_list(options.categories):
        for column in find_columns(sheet, wanted, "--categories"):
            column.is_text = column.declared = True
    _choose_rows(sheet)
    return sheet


def find_columns(sheet: Sheet, wanted: str | int, flag: str) -> list[Column]:
    """A column by name or position, a range of positions, or several of these with commas."""
    if isinstance(wanted, str) and (column := sheet.named(wanted)):
        return [column]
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
        raise InputError(f"it has no header. Give {flag} positions up to {count}, or add --header.")
    names = {folded(column.name): column.name for column in sheet.columns}
    close = difflib.get_close_matches(folded(text), names, n=1)
    hint = f" Did you mean {quoted(names[close[0]])}?" if close else ""
    known = listed(sheet.columns)
    raise InputError(f"it has no column {quoted(text)} for {flag}.{hint} It has: {known}.")


def choose_columns(sheet: Sheet, flaw: Callable[[Column], str | None] | None = None) -> None:
    """The columns asked for, or else those with no `flaw`; by default, those that hold numbers."""
    named, columns = sheet.options.columns is not None, sheet.columns
    if named:
        wanted = as_list(sheet.options.columns)
        columns = [column for each in wanted for column in find_columns(sheet, each, "--columns")]
    columns = [column for column in columns if column is not sheet.target]
    groups = grouped(columns, flaw or _why_not_numeric)
    sheet.features = columns if named else groups.pop(None, [])
    kinds = ((counted(len(group), f"{why} column"), listed(group)) for why, group in groups.items())
    reasons = [f"Left out {kind}: {names}." for kind, names in kinds]
    if not sheet.features:
        remedy = "Name at least one in --columns, or check --delimiter and --decimal."
        raise InputError(" ".join(["it has no column to use.", *reasons, remedy]))
    sheet.notices += [] if named else reasons
    for column in sheet.features:
        if len(sheet.features) > 1 and not named and _may_be_id(column, column.values[sheet.rows]):
            sheet.note(f"{quoted(column.name)} looks like an id. --columns can leave it out.")


def _why_not_numeric(column: Column) -> str | None:
    is_text = column.is_text or holds_dates(column)
    return "empty" if column.missing.all() else "text or date" if is_text else None


def _may_be_id(column: Column, values: Array) -> bool:
    """Whether they count the rows, or nearly all differ and are large or named as ids."""
    are_whole = not column.is_text and np.isfinite(values).all() and not (values % 1).any()
    if not are_whole or len(values) < _FEWEST_IDS:
        return False
    differ = len(np.unique(values)) >= _NEARLY_ALL * len(values)
    are_codes = differ and (np.median(values) >= _LARGE_ID or ID_NAME.fullmatch(column.name))
    return bool(are_codes or (np.diff(values) == 1).mean() > _NEARLY_ALL)


def holds_dates(column: Column) -> bool:
    """Whether it is named a date, and holds a spreadsheet's day numbers or such as 20240131."""
    known = column.values[~np.isnan(column.values)] if _DATE_NAME.search(column.name) else None
    return known is not None and any(((a < known) & (known < b)).all() for a, b in _DATE_RANGES)


def _choose_rows(sheet: Sheet) -> None:
    rows, size = sheet.options.rows, len(sheet.columns[0].values)
    if isinstance(rows, str) and (span := _RANGE.fullmatch(rows)) and (span[1] or ":" in rows):
        rows = range(int(span[1] or 1), int(span[2] or size) + 1)
    elif isinstance(rows, str) and not rows.strip().isdecimal():
        raise InputError(f"--rows takes a count such as 100 or a range such as 5-20: {rows!r}.")
    elif not isinstance(rows, range):
        count = size if rows is None else int(rows) if isinstance(rows, str) else rows
        rows = range(1, checks.integer(count, "--rows") + 1)
    if not rows or rows.step < 0 or not 1 <= rows.start <= size:
        raise InputError(f"--rows must be a rising range that starts from 1 to {size:,}.")
    sheet.rows = np.arange(rows.start, min(rows.stop, size + 1), rows.step) - 1
    if rows != range(1, size + 1):
        used = counted(len(sheet.rows), "row")
        sheet.note(f"Using {used} of {size:,}, from row {rows.start} (--rows).")


def check_cells(sheet: Sheet, columns: list[Column], *, drop: bool, fill: bool = False) -> None:
    """Refuse words and infinities. Refuse gaps too, unless we `drop` their rows or `fill` them."""
    rows = sheet.rows
    for column in columns:
        if column.doubt:
            raise InputError(column.doubt)
        if len(faults := rows[column.words[rows] | np.isinf(column.values[rows])]):
            raise InputError(_not_a_number(sheet, column, faults[0]))
    culprits = [column for column in columns if column.missing[rows].any()]
    if not culprits or (fill and not drop):
        return
    incomplete = np.any([column.missing[rows] for column in culprits], axis=0)
    row, count = rows[incomplete.argmax()], counted(int(incomplete.sum()), "row")
    column = next(column for column in culprits if column.missing[row])
    if incomplete.all() or not drop:
        effect = "would leave no rows" if incomplete.all() else f"drops {count} of {len(rows):,}"
        raise InputError(
            f"{_place(sheet, row, column)} is missing ({quoted(column.cell(row))}). "
            f"--drop-missing {effect}, and --columns can leave out some of: {listed(culprits)}."
        )
    sheet.note(f"Dropped {count} of {len(rows):,} for missing cells in {listed(culprits)}.")
    sheet.rows = rows[~incomplete]


def _not_a_number(sheet: Sheet, column: Column, row: int) -> str:
    cell, name, is_word = column.cell(row), quoted(column.name), column.words[row]
    are_words = column.words[sheet.rows].mean() > _NEARLY_ALL
    remedy = f"Correct it or, if it marks a gap, add --missing {quoted(cell)}."
    remedy += f" If the column holds labels, add --categories {name}."
    if column.unit or split_amount(cell):
        remedy = f"Amounts need one sign or unit throughout. {remedy}"
    elif is_word and is_number(cell) and not column.stored:
        remedy = "Its decimal mark is not the column's: correct it, or check --decimal."
    elif are_words and (column.stored or not sheet.options.training):
        other = "--task classification" if column is sheet.target else "other --columns"
        remedy = f"{name} holds text, so choose {other}."
    kind = "number" if is_word else "finite number"
    return f"{_place(sheet, row, column)} has {quoted(cell)}, which is not a {kind}. {remedy}"


def _place(sheet: Sheet, row: int, column: Column) -> str:
    line = "" if sheet.lines is None else f" (line {sheet.lines[row]})"
    label = f"column {quoted(column.name)}" if sheet.has_header else column.name
    return f"row {row + 1}{line}, {label}"


def matrix(sheet: Sheet) -> Array:
    return np.ascontiguousarray(np.array([each.values[sheet.rows] for each in sheet.features]).T)
