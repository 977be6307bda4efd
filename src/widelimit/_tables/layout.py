"""Finds the table among rows of cells: its header and data, but not comments, titles or totals."""

import collections
import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables import numerals, records
from widelimit._tables.numerals import MOST, is_number, is_word, split_amount, typed_columns
from widelimit._tables.records import Column, Grid, Row, Sheet, filled_length, quoted

_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/A)")
_SUMMARY = re.compile(r"((grand )?totals?|sum|summe|gesamt|average):?", re.IGNORECASE)
_UNNAMED_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?")
_TOP_ROWS = 1000  # A header is looked for among these.
SAMPLED_ROWS = 200  # From all over the table, so that a long preamble is outvoted.
_SAMPLED_CELLS = 10_000  # Of a wide table, fewer rows are taken.
_FEW = 5  # The rows, or the cells of a row, that first make a pattern.
_RECURRING = 3  # A word that is this often in a column, such as 3+, is no sign of a header.
_TOTAL_TOLERANCE = 1e-3  # Relative. The cells above a total were rounded too.
_UNIT = re.compile(r"[(\[].*[)\]]|[kcmµμn]?[mglsLVAW]|k?(Hz|Pa)|min|°[CF]?|[h%€$£]|\w+/\w+|units?")
_WHOLE = re.compile(r"\s*-?\d+\s*")
_YEAR = re.compile(r"(19|20)\d\d")
_HEADER_OPTIONS = "Add --header if it holds the column names, or --no-header if it holds data."


class _Outline:
    """The width of the table and its numeric columns, from rows spread over all of it."""

    def __init__(self, rows: Grid) -> None:
        wanted = max(_FEW, min(SAMPLED_ROWS, _SAMPLED_CELLS // len(rows[-1].cells)))
        spread = [row.cells for row in rows[:: -max(1, len(rows) // wanted)]]
        sample = numerals.rich_in_numbers(spread) or spread
        lengths = collections.Counter(map(len, sample))
        self.width = max(lengths, key=lambda length: (lengths[length], length))
        self.filled = max(filled_length(cells) for cells in sample if len(cells) == self.width)
        full = [cells for cells in spread if filled_length(cells) == self.filled]
        sample = full if len(full) > 2 * len(sample) + _FEW else sample  # Few labels are numbers.
        columns = itertools.zip_longest(*sample, fillvalue="")
        counts = ((sum(map(is_number, cells)), sum(map(is_word, cells))) for cells in columns)
        self.numeric = [at for at, (numbers, words) in enumerate(counts) if numbers >= (words or 1)]
        self.seen = collections.Counter(pair for cells in spread for pair in enumerate(cells))

    def numbers(self, row: Row) -> list[str]:
        return [x for at in self.numeric for x in row.cells[at : at + 1] if is_number(x)]

    def words(self, row: Row) -> list[str]:
        """Those where numbers belong, unless they recur."""
        cells = ((at, x) for at in self.numeric for x in row.cells[at : at + 1] if is_word(x))
        return [cell.strip() for at, cell in cells if self.seen[at, cell] < _RECURRING]

    def is_complete(self, row: Row) -> bool:
        if not self.numeric:
            return filled_length(row.cells) >= self.filled
        return len(row.cells) >= self.filled and bool(self.numbers(row)) and not self.words(row)


def lay_out(sheet: Sheet, split: Iterable[Row]) -> None:
    def report(lines: np.ndarray, noun: str, kind: str = "", text: str = "") -> None:
        if len(lines):
            sheet.note(f"Skipped {counted(len(lines), noun)}{kind}, from line {lines[0]}{text}.")

    delimiter, options = sheet.delimiter, sheet.options
    # In a single column, "" is a missing value. In a wider table it is an empty row.
    grid = Grid.of(r if not delimiter or filled_length(r.cells) else Row(r.line, []) for r in split)
    rows = grid[grid.lengths > 0]
    if not rows or not (body := rows[~(marked := _comments(sheet, rows))]):
        raise InputError("it has no rows of data.")
    outline, above = _Outline(body), rows[: marked.argmin()]
    names = _commented_header(above[-1], outline, options.header) if above else None
    header = options.header if not names else None if outline.numeric else False
    found, start = _header(sheet, body, outline, header)
    if titles := body[:start][np.arange(start) != found]:
        report(titles.lines, "line", " of titles or units", f": {quoted(titles[0].cells[0])}")
    report(rows.lines[marked][len(above) if names else 0 :], "comment", " (#)")
    names, top = names if found is None else body[found].cells, body.lines[:start].max(initial=0)
    if not (body := body[start:]):
        raise InputError("it has only a header, and no rows of data.")
    empty = grid.lines[grid.lengths == 0]
    # A workbook or a single column has no separators to show an empty row, only a gap.
    if not delimiter and (len(grid) < 3 or 1 in np.diff(grid.lines)):
        empty = np.setdiff1d(np.arange(rows[0].line, body[-1].line), grid.lines, assume_unique=True)
    sheet.empty_lines = empty[empty > top]
    report(sheet.empty_lines, "empty row")
    if _ends_in_totals(sheet, body, outline.width):
        report(body.lines[-1:], "row", " of totals")
        body = body[:-1]
    sheet.lines, sheet.has_header = body.lines, names is not None
    sheet.columns = _columns(sheet, names or [], body, outline.width)
    if not names and delimiter == "," and not (options.delimiter or options.decimal):
        _note_comma_pairs(sheet)


def _comments(sheet: Sheet, rows: Grid) -> np.ndarray:
    """A line that starts with # is a row if it has the table's shape, and # can start its label."""
    marked = np.array([text.lstrip().startswith("#") for text in rows.texts], bool)
    outline = _Outline(plain := rows[~marked] or rows)

    def is_row(row: Row) -> bool:
        first, *rest = map(str.strip, row.cells)
        is_spaced = first == "#" or first.startswith("# ")
        if 0 in outline.numeric:  # Here #1 is a row that was commented out.
            is_label = any(map(is_number, rest)) and not is_spaced and is_word(first[1:])
            return is_label or bool(_SPREADSHEET_ERROR.fullmatch(first))
        may_be_prose = is_spaced and (row.line <= plain[0].line or not rest)
        return not (may_be_prose or outline.words(row))

    if kept := [row.line for row in rows[marked & (rows.lengths == outline.width)] if is_row(row)]:
        sheet.note(f"Read {counted(len(kept), 'line')} with # as data, from line {kept[0]}.")
    return marked & ~np.isin(rows.lines, kept)


def _commented_header(comment: Row, outline: _Outline, header: bool | None) -> list[str] | None:
    """The names in a comment just above the data, where numpy.savetxt puts them."""
    cells = [comment.cells[0].lstrip().lstrip("#"), *comment.cells[1:]]
    text = " ".join(cells)
    for names in (re.split("[,;]", text), cells, cells[not cells[0] :], text.split()):
        if filled_length(names) == outline.filled and (header or any(map(is_word, names))):
            return None if header is False else names
    return None


def _ends_in_totals(sheet: Sheet, body: Grid, width: int) -> bool:
    """Whether the last row has a label such as Total, and the sums or means to go with it."""
    label, training = next(filter(str.strip, body[-1].cells), ""), sheet.options.training
    if not _SUMMARY.fullmatch(label.strip()) or any(label in row.cells for row in body[:-1]):
        return False
    # An ordinary row may well meet a mean or two. Ratios in a row of totals are not sums.
    summarize, share = (np.mean, 1) if "average" in label.lower() else (np.sum, 0.5)
    agree = []
    for column in typed_columns(sheet, [""] * width, body.columns(width)):
        above, last = column.values[:-1][np.isfinite(column.values[:-1])], column.values[-1]
        if len(above) > 1 and np.isfinite(last):
            rounded = [round(summarize(above), digits) for digits in range(1, 9)]
            agree.append(np.isclose(rounded, last, rtol=_TOTAL_TOLERANCE, atol=0).any())
    if agree and np.mean(agree) >= share and not (training and training.has_label(label)):
        return True
    sheet.note(f"Read the last row, {quoted(label)}, as data. Delete it if it is a summary.")
    return False


def _columns(sheet: Sheet, names: list[str], body: Grid, width: int) -> list[Column]:
    for line, cells in body[body.lengths != width]:
        # With spaces between the cells, nothing shows which of them a short row lacks.
        if filled_length(cells) > width or sheet.delimiter == " ":
            raise InputError(
                f"line {line} has {counted(len(cells), 'cell')}, but other rows have {width}. "
                "Quote a cell that holds the delimiter, write NA for a gap, or give --delimiter."
            )
    records.require_room(cells=len(body) * width - int(body.lengths.sum()))  # To fill short rows.
    texts, titles = body.columns(width), [*map(records.column_name, names), *[""] * width]
    # In a test table that is matched by position, an empty column keeps its place.
    training = sheet.options.training
    whole = not names and training and not training.is_padded and training.layout(width)
    kept = [at for at in range(width) if whole or titles[at] or any(map(str.strip, texts[at]))]
    sheet.is_padded, kept = len(kept) < width, kept or [0]
    while names and len(kept) > 1 and _UNNAMED_INDEX.fullmatch(titles[kept[0]]):
        if not all(cell.strip().isdecimal() or is_word(cell) for cell in texts[kept[0]]):
            break
        sheet.note("Left out the unnamed first column, which labels the rows.")
        del kept[0]
    titles = [titles[at] or f"column {position}" for position, at in enumerate(kept, 1)]
    return typed_columns(sheet, titles, [texts[at] for at in kept])


def _note_comma_pairs(sheet: Sheet) -> None:
    whole, fractions = sheet.columns[0].values, len(sheet.columns) == 2 and sheet.columns[1].cells
    if fractions and all(map(str.isdecimal, fractions)) and not np.modf(whole)[0].any():
        remedy = "Add --decimal , for one column with decimal commas, or --delimiter , for two."
        if any(re.match(r"0\d", cell) for cell in fractions):
            raise InputError(f"its commas can be read in two ways. {remedy}")
        sheet.note(f"Read two columns of whole numbers. {remedy}")


def _header(sheet: Sheet, rows: Grid, outline: _Outline, header: bool | None) -> tuple[Any, int]:
    """The index of the header, or None, and that of the first row of data."""
    training, top = sheet.options.training, rows[:_TOP_ROWS]
    found = _training_header(top, training) if training and header is not False else None
    if found is None and training and (layout := training.layout(outline.width)):
        outline.numeric = [at for at, each in enumerate(layout) if not (each.is_text or each.unit)]
    start = next((at for at, row in enumerate(top) if outline.is_complete(row)), len(top))
    if found is None and header is not False and outline.numeric:
        found = _best_header(top[:start], outline, header)
    if found is not None:
        sheet.has_units = found + 1 < start and _is_units(top[found + 1], outline, training)
        return found, found + (2 if sheet.has_units else 1)
    first = start
    while first and _may_be_data(top[first - 1], outline, training):
        first -= 1
    if header is None and not outline.numeric and start < len(top):
        header = _is_header_of_text(sheet, top[start:])
    elif header is None and first < len(top):
        if first and sheet.delimiter != " ":
            _refuse_misfit_header(top[first - 1], top[first], outline)
        if not training or training.has_header:
            header = _is_numeric_header(sheet, top[first:], outline)
    found = min(first if outline.numeric else start, len(top) - 1) if header else None
    return found, first if found is None else found + 1


def _training_header(top: Grid, training: Sheet) -> int | None:
    """The row of a test table that names the training table's features."""
    needed = {records.folded(column.name) for column in training.features}
    for index, row in enumerate(top if training.has_header else ()):
        if needed <= {*map(records.folded, row.cells)}:
            return index if all(map(training.named, filter(is_number, row.cells))) else None
        if not any(map(is_word, row.cells)):  # Names may be numbers, but do not follow the data.
            break
    return None


def _best_header(top: Grid, outline: _Outline, header: bool | None) -> int | None:
    """Of the rows with words where the data have numbers, the one that names most columns."""

    def merit(index: int) -> tuple[bool, int, bool, int]:
        row = top[index]
        adjacent = top[-1].line - row.line == len(top) - 1 - index
        # With one numeric column, the later row may be data with a stray word: keep it as data.
        order = 2 * len(top) - index if adjacent and len(outline.numeric) == 1 else index
        names = len({cell.strip() for cell in row.cells} - {""})
        return not outline.numbers(row), names, not _is_units(row, outline, None), order

    def fits(row: Row) -> bool:
        named = min(2, outline.filled) <= filled_length(row.cells) <= outline.width
        return named and len(row.cells) >= outline.filled and bool(outline.words(row))

    found = max((index for index, row in enumerate(top) if fits(row)), key=merit, default=None)
    if found is not None and not header:
        words = outline.words(row := top[found])
        if len(outline.numbers(row)) >= len(words):
            raise InputError(
                f"line {row.line} has numbers, but also {quoted(words[0])} in the numeric column "
                f"{[*map(str.strip, row.cells)].index(words[0]) + 1}. {_HEADER_OPTIONS}"
            )
    return found


def _is_units(row: Row, outline: _Outline, training: Sheet | None) -> bool:
    known = [bool(_UNIT.fullmatch(word)) for word in outline.words(row)]
    dashes = {*map(str.strip, row.cells)} <= {"", "-"} and (not training or training.has_units)
    is_units = dashes or 0 < len(known) <= 2 * sum(known)
    return is_units and len(outline.numeric) > 1 and not outline.numbers(row)


def _may_be_data(row: Row, outline: _Outline, training: Sheet | None) -> bool:
    """A title has another width than the table, or is a lone text where numbers belong."""
    if len(row.cells) == outline.width:
        return not (outline.width > 1 == filled_length(row.cells) and outline.words(row))
    is_short_row = outline.numbers(row) and not outline.words(row)
    return bool(is_short_row or (training and training.has_label(row.cells[0])))


def _refuse_misfit_header(above: Row, first: Row, outline: _Outline) -> None:
    names = filled_length(above.cells)
    is_pair = len(first.cells) == 2 and all(map(_WHOLE.fullmatch, first.cells))  # 1,5 may be 1.5.
    misfits = len(above.cells) != outline.width and (names > 1 or is_pair)
    if misfits and above.line + 1 == first.line and outline.words(above):
        raise InputError(
            f"line {above.line} has {counted(names, 'name')}, but the rows below it have "
            f"{counted(outline.width, 'cell')}. Give each column a name, or check --delimiter and "
            f"--decimal. If that line is a title, add --skip-lines {above.line}."
        )


def _is_header_of_text(sheet: Sheet, rows: Grid) -> bool:
    """For a table with no plain numbers. Categories recur below, and names do not."""
    cells = [cell.strip() for cell in rows[0].cells[: filled_length(rows[0].cells)]]
    if training := sheet.options.training:
        return any(training.named(cell) and not training.has_label(cell) for cell in cells)
    below = {(at, cell.strip()) for row in rows[1:] for at, cell in enumerate(row.cells)}
    like_data = sum(pair in below or bool(split_amount(pair[1])) for pair in enumerate(cells))
    is_header = 2 * like_data < len(cells)
    taken = "column names" if is_header else "data"
    sheet.note(f"Took line {rows[0].line} for {taken}. {_HEADER_OPTIONS}")
    return is_header


def _is_numeric_header(sheet: Sheet, rows: Grid, outline: _Outline) -> bool:
    """Whether a first row of numbers is 0, 1, 2, ..., as pandas names an array's columns."""
    line, numbers = rows[0].line, outline.numbers(rows[0])
    cells = [cell.strip() for cell in rows[0].cells[: filled_length(rows[0].cells)]]
    below = [cell for row in rows[1 : 1 + _FEW] for cell in outline.numbers(row)]
    has_index = len(cells) > 1 and cells[0] == ""
    if cells[has_index:] == list(map(str, range(len(cells) - has_index))) and below:
        fractions_below = sum(not _WHOLE.fullmatch(cell) for cell in below) > MOST * len(below)
        goes_on = len(cells) < _FEW or below[0] == str(len(cells))
        if has_index or (len(cells) > 2 and (fractions_below or not goes_on)):
            sheet.note(f"Took line {line} for pandas' names. Add --no-header if it holds data.")
            return True
    years = len(numbers) > 1 and all(_YEAR.fullmatch(cell.strip()) for cell in numbers)
    if years and below and not any(_YEAR.fullmatch(cell.strip()) for cell in below):
        raise InputError(f"line {line} has years, unlike the rest. {_HEADER_OPTIONS}")
    return False
