"""Splits text into rows of cells, and finds the delimiter."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from widelimit._support.errors import InputError
from widelimit._tables.aligned import aligned_rows, is_glued, spaced_cells
from widelimit._tables.numerals import is_number, is_word
from widelimit._tables.records import Options, Row

_SEPARATORS = "\t;|,"
_REMARK = re.compile(r"^([-+\d.,;eE\s]*\d)\s+# .*")  # After a row of numbers.
_DECORATION = re.compile(
    r"```\w*\s*|(?=[-=|:+ ]*(---|===))[-=|:+ ]+"
)  # Code fences and ruled lines.
_COMMENT = re.compile(r"\s*#(?![0-9a-fA-F]+[,;\t])")
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 20_000


def split_text(text: str, options: Options) -> tuple[list[Row], str | None]:
    """The rows, with comments, and their delimiter: a space for any gaps, None for one column."""
    # Not splitlines(), which also breaks at characters that may stand inside a cell.
    numbered = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    lines = [
        (number, _REMARK.sub(r"\1", line) if " # " in line else line)
        for number, line in numbered
        if number > options.skip_lines and line.strip() and not _DECORATION.fullmatch(line)
    ]
    delimiter = options.delimiter
    if lines and (declared := re.fullmatch(r'"?sep=([^"])"?\s*', lines[0][1])):  # Excel's hint.
        delimiter, lines = delimiter or declared[1], lines[1:]
    sample = _sample([line for _, line in lines])
    delimiter = delimiter or _likeliest_delimiter(sample, options.decimal)
    if delimiter == " ":
        rows = list(aligned_rows(lines, sample))
    else:
        rows = list(_delimited_rows(lines, delimiter or "\0"))
    if len(rows) > 1 and all(line.startswith('"') for _, line in lines[:2]):
        names, first = rows[0].cells, rows[1].cells
        if len(names) == len(first) - 1 and first[0].isdecimal() and all(map(is_word, names)):
            names.insert(0, "")  # R's write.table quotes row names, and gives them no heading.
    return rows, delimiter


def _sample(lines: list[str]) -> list[str]:
    """Lines from all over the file, so that a long preamble is outvoted."""
    lines = [line for line in lines if not _COMMENT.match(line)] or lines
    typical = len(lines[-1]) if lines else 1
    count = max(8, min(_SAMPLE_LINES, _SAMPLE_CHARACTERS // typical))
    return lines[:3] + lines[3 :: max(1, len(lines) // count)]


def _delimited_rows(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    remaining = iter(lines)
    for number, line in remaining:
        if '"' not in line or line.lstrip().startswith("#"):
            yield Row(number, _cells(line, delimiter))
            continue
        # A quoted cell may run over several lines, which the csv reader then takes for itself.
        following = (each + "\n" for _, each in itertools.chain([(number, line)], remaining))
        closed = iter(["\n"])
        reader = csv.reader(
            itertools.chain(following, closed), delimiter=delimiter, skipinitialspace=True
        )
        try:
            cells = next(reader)
            next(closed)
        except (csv.Error, StopIteration):
            raise InputError(
                f'a quotation mark (") opens on line {number} and does not close. '
                "Close it or remove it."
            ) from None
        yield Row(number, cells)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return spaced_cells(line)
    if '"' not in line or len(line) > csv.field_size_limit():
        return line.split(delimiter)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _likeliest_delimiter(sample: list[str], decimal: str | None) -> str | None:
    candidates = [each for each in _SEPARATORS + " " if any(each in line for line in sample)]
    if decimal == "," and "," in candidates and not any('"' in line for line in sample):
        candidates.remove(",")
    scores = {each: score for each in candidates if (score := _score(sample, each))}
    return max(scores, key=scores.__getitem__, default=None)


class _Score(NamedTuple):
    """What speaks for a delimiter, the weightiest first."""

    rows_are_alike: bool
    cells_are_single: bool
    header_fits: bool
    is_visible: bool
    characters_in_numbers: int


def _score(sample: list[str], delimiter: str) -> _Score | None:
    rows = [(line, _cells(line, delimiter)) for line in sample]
    numeric = [(line, cells) for line, cells in rows if any(map(is_number, cells))]
    several = [(line, cells) for line, cells in numeric if len(cells) > 1]
    if 2 * len(several) <= len(numeric):
        return None
    widths = [len(cells) for _, cells in several]
    width, others = statistics.mode(widths), set(_SEPARATORS) - {delimiter}
    unsplit = sum(
        (delimiter == " " and "\t" in line)
        or any(is_word(cell) and (others & set(cell) or is_glued(cell)) for cell in cells)
        for line, cells in several
    )
    # One title with a number in it does not make a delimiter.
    with_digits = sum(any(map(str.isdigit, line)) for line in sample)
    return _Score(
        widths.count(width) >= 0.6 * len(several) and 2 * len(several) >= with_digits,
        2 * unsplit < len(several),
        any(len(cells) == width and not any(map(is_number, cells)) for _, cells in rows),
        delimiter != " ",
        sum(len(cell.strip()) for _, cells in several for cell in cells if is_number(cell)),
    )
