"""Finds where the data start, and which of the rows above them names the columns."""

import collections
import itertools
import re
import statistics
from collections.abc import Sequence

from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables.cells import Grid, Row
from widelimit._tables.numerals import is_number, is_word, number, rich_in_numbers
from widelimit._tables.records import folded, quoted

_TOP_ROWS = 50
_SAMPLE_CELLS = 10_000
_UNIT = re.compile(
    r"[(\[].*[)\]]|[kcmµμn]?[mglsLVAW]|k?(Hz|Pa)|min|h|°[CF]?|%|[€$£]|\w+/\w+|units?"
)
_HEADER_OPTIONS = "Add --header if it holds the column names, or --no-header if it holds data."


def filled_length(cells: list[str]) -> int:
    """The length without trailing empty cells."""
    length = len(cells)
    while length and not cells[length - 1].strip():
        length -= 1
    return length


class Outline:
    """The width of the table and its numeric columns, from rows spread over all of it."""

    def __init__(self, rows: Grid) -> None:
        wanted = max(5, min(200, _SAMPLE_CELLS // len(rows[-1].cells)))
        spread = [row.cells for row in rows[:: -max(1, len(rows) // wanted)]]
        sample = rich_in_numbers(spread, spread) or spread
        lengths = collections.Counter(map(len, sample))
        self.width = max(lengths, key=lambda length: (lengths[length], length))
        self.filled = max(filled_length(cells) for cells in sample if len(cells) == self.width)
        last = [row.cells for row in rows[-10:]]
        labels = [cells[0].strip() for cells in rich_in_numbers(last, last)]
        self.has_row_labels = all(map(is_word, labels)) or _steps(labels) <= {1}
        self.numeric = [
            index
            for index, cells in enumerate(itertools.zip_longest(*sample, fillvalue=""))
            if sum(map(is_number, cells)) >= max(1, sum(map(is_word, cells)))
        ]

    def numbers(self, row: Row) -> list[str]:
        return list(filter(is_number, self._numeric_cells(row)))

    def words(self, row: Row) -> list[str]:
        return list(filter(is_word, self._numeric_cells(row)))

    def _numeric_cells(self, row: Row) -> list[str]:
        return [row.cells[index].strip() for index in self.numeric if index < len(row.cells)]


def find_header(
    rows: Grid, outline: Outline, header: bool | None, aligned: bool, notices: list[str]
) -> tuple[int | None, int]:
    """The index of the header, if there is one, and that of the first row of data."""
    start = _first_data_row(rows, outline)
    found = None if header is False else _best_header(rows[:start], rows[start], outline)
    if found is not None:
        room_for_units = found + 1 < start and len(outline.numeric) > 1
        return found, found + 1 + (room_for_units and _is_units(rows[found + 1], outline))
    if header is None and start and not aligned:
        _refuse_misfit_header(rows[start - 1], rows[start], outline)
    while start and len(rows[start - 1].cells) == outline.width:
        if _is_title(rows, start - 1, outline):
            break
        start -= 1  # Rows of missing values, or of words that should be reported.
    if header or (header is None and _is_numeric_header(rows[start:], outline, notices)):
        return start, start + 1
    return None, start


def find_header_of_text(
    rows: Grid, outline: Outline, header: bool | None, names: Sequence[str], notices: list[str]
) -> tuple[int | None, int]:
    """`find_header` for a table with no numbers. Categories recur below, and names do not."""
    start = next(at for at, row in enumerate(rows) if filled_length(row.cells) >= outline.filled)
    cells = [cell.strip() for cell in rows[start].cells[: outline.filled]]
    if header is None and names:
        header = not set(map(folded, names)).isdisjoint(map(folded, cells))
    elif header is None:
        later = (map(str.strip, row.cells) for row in rows[start + 1 : 1000])
        below = {pair for each in later for pair in enumerate(each)}
        header = 2 * sum(pair in below for pair in enumerate(cells)) < len(cells)
        taken = "column names" if header else "data"
        notices.append(f"Took line {rows[start].line} for {taken}. {_HEADER_OPTIONS}")
    return (start, start + 1) if header else (None, start)


def _is_title(rows: Grid, index: int, outline: Outline) -> bool:
    """Whether it is a lone text, padded with separators, where no row's label could stand."""
    cells = rows[index].cells
    lone_text = len(cells) > 1 and filled_length(cells) == 1 and is_word(cells[0])
    return lone_text and (index == 0 or 0 in outline.numeric)


def _named(row: Row) -> int:
    return len({cell.strip() for cell in row.cells} - {""})


def _first_data_row(rows: Grid, outline: Outline) -> int:
    def is_plain_data(row: Row) -> bool:
        full = filled_length(row.cells) >= outline.filled
        return full and not outline.words(row) and bool(outline.numbers(row))

    for index, row in enumerate(rows):
        if len(outline.numbers(row)) < max(1, len(outline.words(row))):
            continue
        # A detail such as "Rows, 150" is told from data by the header that follows it.
        below = itertools.takewhile(lambda each: not is_plain_data(each), rows[index:_TOP_ROWS])
        if not any(
            _named(later) >= outline.filled and outline.words(later) and not outline.numbers(later)
            for later in below
        ):
            return index
    return min(1, len(rows) - 1)


def _best_header(top: Grid, first: Row, outline: Outline) -> int | None:
    def fits(row: Row) -> bool:
        length = filled_length(row.cells)
        lacks_index_name = outline.has_row_labels and len(row.cells) == outline.filled - 1 > 1
        wide_enough = len(row.cells) >= outline.filled and length >= min(2, outline.filled)
        named = outline.words(row) and length <= outline.width
        return bool(named and (wide_enough or (lacks_index_name and row.line + 1 == first.line)))

    def merit(index: int) -> tuple[bool, int, bool, int]:
        row = top[index]
        adjacent = top[-1].line - row.line == len(top) - 1 - index
        # With one numeric column, the later row may be data with a stray word: keep it as data.
        later = index if len(outline.numeric) > 1 or not adjacent else 2 * len(top) - index
        return not outline.numbers(row), _named(row), not _is_units(row, outline), later

    return max((index for index, row in enumerate(top) if fits(row)), key=merit, default=None)


def _is_units(row: Row, outline: Outline) -> bool:
    if {cell.strip() for cell in row.cells} <= {"", "-"}:
        return True
    words = outline.words(row)
    known = sum(bool(_UNIT.fullmatch(word)) for word in words)
    return bool(words) and not outline.numbers(row) and 2 * known >= len(words)


def _refuse_misfit_header(above: Row, first: Row, outline: Outline) -> None:
    if above.line + 1 != first.line or not outline.words(above):
        return
    names = filled_length(above.cells)
    if len(above.cells) == 1 and outline.width == 2 and all(map(_is_whole, first.cells)):
        raise InputError(
            f"line {above.line} has one name, but line {first.line} has two cells. If that is one "
            f"number with a decimal comma, add --decimal , and if line {above.line} is a title, "
            f"add --skip-lines {above.line}."
        )
    if names > 1 and len(above.cells) != outline.width:
        raise InputError(
            f"line {above.line} has {names} names, but the rows below it have "
            f"{counted(outline.width, 'cell')}. Give each column a name, or check --delimiter and "
            f"--decimal. If that line is a title, add --skip-lines {above.line}."
        )


def _is_whole(cell: str) -> bool:
    return len(cell) < 40 and cell.strip().removeprefix("-").isdecimal()


def _is_numeric_header(rows: Grid, outline: Outline, notices: list[str]) -> bool:
    """Whether a first row of numbers names the columns. Doubt is an error or a notice."""
    first, numbers = rows[0], outline.numbers(rows[0])
    cells = [cell.strip() for cell in first.cells[: filled_length(first.cells)]]
    counting = list(map(str, range(len(cells))))  # What pandas names an array's columns.
    if len(cells) > 1 and cells[0] in ("", "Unnamed: 0") and cells[1:] == counting[:-1]:
        return True
    if numbers and (words := outline.words(first)):
        raise InputError(
            f"line {first.line} has numbers, but also {quoted(words[0])} in the numeric column "
            f"{cells.index(words[0]) + 1}. If it is row 1 of the data, correct that cell; if it "
            "holds the column names, add --header."
        )
    below = [cell for row in rows[1:6] for cell in outline.numbers(row)]
    if len(numbers) < 2 or not below:
        return False
    if cells == counting and len(cells) > 2:
        fractions_below = statistics.mean(map(_is_whole, below)) < 0.2
        if fractions_below or (len(cells) > 4 and below[0] != str(len(cells))):
            notices.append(
                f"Took line {first.line} (0, 1, 2, ...) for column names, as pandas writes them. "
                "Add --no-header if it holds data."
            )
            return True
    if all(map(_is_year, numbers)) and not any(map(_is_year, below)):
        raise InputError(f"line {first.line} has years, unlike the rest. {_HEADER_OPTIONS}")
    steps = _steps(numbers)
    if len(steps) == 1 and min(steps) > 0 and not any(map(_is_whole, below)):
        notices.append(f"Read line {first.line} as data. Add --header if it holds column names.")
    return False


def _steps(cells: list[str]) -> set[int]:
    """The differences between neighbours, or {0} unless all are whole numbers."""
    whole = all(map(_is_whole, cells))
    return {int(b) - int(a) for a, b in itertools.pairwise(cells)} if whole else {0}


def _is_year(cell: str) -> bool:
    return _is_whole(cell) and 1900 <= (number(cell, ".") or 0) <= 2100
