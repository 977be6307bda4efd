"""Splits text into rows of cells, and finds the delimiter."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator

from widelimit._support.errors import InputError
from widelimit._tables.numerals import is_number, is_word
from widelimit._tables.records import Options, Row

_SEPARATORS = "\t;|,"
_WIDE_GAP = re.compile(r"\s{2,}|\t")
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 20_000


def split_text(text: str, options: Options) -> tuple[list[Row], str | None]:
    """The rows, with comments, and their delimiter: a space for any gaps, None for one column."""
    # Not splitlines(), which also breaks at characters that may stand inside a cell.
    numbered = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    lines = [
        (number, line)
        for number, line in numbered
        if number > options.skip_lines and line.strip() and not line.startswith("```")
    ]
    delimiter = options.delimiter
    if lines and (declared := re.fullmatch(r'"?sep=([^"])"?\s*', lines[0][1])):  # Excel's hint.
        delimiter, lines = delimiter or declared[1], lines[1:]
    sample = _sample([line for _, line in lines])
    delimiter = delimiter or _likeliest_delimiter(sample, options.decimal)
    if delimiter == " ":
        return list(_aligned_rows(lines, sample)), delimiter
    return list(_delimited_rows(lines, delimiter or "\0")), delimiter


def _sample(lines: list[str]) -> list[str]:
    """Lines from all over the file, so that a long preamble is outvoted."""
    lines = [line for line in lines if not line.lstrip().startswith("#")] or lines
    typical = len(lines[-1]) if lines else 1
    count = max(8, min(_SAMPLE_LINES, _SAMPLE_CHARACTERS // typical))
    return lines[:: max(1, len(lines) // count)]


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
    if delimiter == " " and '"' not in line:
        return line.split()
    if '"' not in line or len(line) > csv.field_size_limit():
        return line.split(delimiter)
    line = " ".join(line.split()) if delimiter == " " else line
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _wide_cells(line: str) -> list[str]:
    return _cells(_WIDE_GAP.sub("\t", line.strip()), "\t")


def _aligned_rows(lines: Iterable[tuple[int, str]], sample: list[str]) -> Iterator[Row]:
    """Any gap parts cells, unless wider gaps show that single spaces belong to names."""
    rows = [cells for cells in map(_aligned_cells, sample) if any(map(is_number, cells))]
    width = statistics.mode(map(len, rows)) if rows else 0
    for number, line in lines:
        cells = _cells(line, " ")
        if len(cells) > width and len(wide := _wide_cells(line)) >= max(2, width - 1):
            cells = cells if any(map(_is_glued, wide)) else wide
        yield Row(number, cells)


def _aligned_cells(line: str) -> list[str]:
    wide = _wide_cells(line)
    serves = len(wide) > 1 and any(map(is_number, wide)) and not any(map(_is_glued, wide))
    return wide if serves else _cells(line, " ")


def _is_glued(cell: str) -> bool:
    parts = cell.split()
    return len(parts) > 1 and all(map(is_number, parts))


def _likeliest_delimiter(sample: list[str], decimal: str | None) -> str | None:
    candidates = [each for each in _SEPARATORS + " " if any(each in line for line in sample)]
    if decimal == "," and "," in candidates and not any('"' in line for line in sample):
        candidates.remove(",")
    scores = {each: score for each in candidates if (score := _score(sample, each))}
    return max(scores, key=scores.__getitem__, default=None)


def _score(sample: list[str], delimiter: str) -> tuple[bool, bool, int] | None:
    """Whether rows are equally long, whether no cell is left unsplit, and the digits found."""
    split = (
        _aligned_cells(line) if delimiter == " " else _cells(line, delimiter) for line in sample
    )
    pairs = zip(sample, split, strict=True)
    rows = [(line, cells) for line, cells in pairs if any(map(is_number, cells))]
    several = [(line, cells) for line, cells in rows if len(cells) > 1]
    if 2 * len(several) <= len(rows):
        return None
    widths = [len(cells) for _, cells in several]
    others = set(_SEPARATORS) - {delimiter}
    unsplit = sum(
        (delimiter == " " and "\t" in line)
        or any(is_word(cell) and (others & set(cell) or _is_glued(cell)) for cell in cells)
        for line, cells in several
    )
    found = sum(len(cell.strip()) for _, cells in several for cell in cells if is_number(cell))
    regular = widths.count(statistics.mode(widths)) >= 0.6 * len(several)
    # One title with a number in it does not make a delimiter.
    with_digits = sum(any(map(str.isdigit, line)) for line in sample)
    return regular and 2 * len(several) > with_digits, 2 * unsplit < len(several), found
