"""Splits text into rows of cells, and finds the delimiter."""

import importlib.util
import itertools
import re
import statistics
import sys
from collections.abc import Iterator
from typing import Any

from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables.layout import SAMPLED_ROWS, lay_out
from widelimit._tables.numerals import is_number, is_word, rich_in_numbers, split_amount
from widelimit._tables.records import Options, Row, Sheet, require_room

# The csv module limits a cell's length for the whole process. A second instance has its own limit.
_spec: Any = importlib.util.find_spec("_csv")
csv: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(csv)
csv.field_size_limit(2**31 - 1)

Lines = Iterator[tuple[int, str]]  # Each with its number.

_SEPARATORS = "\t;|,"
_REMARK = re.compile(r"^([-+\d.,;eE\s]*\d)\s+# .*")  # After a row of numbers.
_DECORATION = re.compile(r"\s*|```\w*\s*|(?=[-=|:+ ]*(---|===))[-=|:+ ]+")  # Fences, ruled lines.
_COMMENT = re.compile(r"\s*#(?![^\s,;]+[,;\t])")
_SAMPLED_CHARACTERS = 20_000  # Long lines are slow to split in every way, so fewer are taken.
_ALIKE_SHARE = 0.6  # Of the rows. A true delimiter gives this many one width.
_QUOTING = 'Within quotes, write a quotation mark as "", not as \\".'


def read_text(sheet: Sheet, text: str) -> None:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    require_room(size := sys.getsizeof(text), text.count("\n"))
    lines = text.split("\n")  # splitlines() also breaks at characters that may stand in a cell.
    del text
    for index, line in enumerate(lines):  # Ignored lines are emptied, so the rest keep their place.
        ignored = index < sheet.options.skip_lines or _DECORATION.fullmatch(line)
        lines[index] = "" if ignored else _REMARK.sub(r"\1", line) if " # " in line else line
    delimiter = sheet.options.delimiter
    if declared := re.fullmatch(r'"?sep=([^"])"?\s*', next(filter(None, lines), "")):  # By Excel.
        delimiter, lines[lines.index(declared[0])] = delimiter or declared[1], ""
    sample = _sample(list(filter(None, lines)))
    sheet.delimiter = delimiter = delimiter or _likeliest_delimiter(sample, sheet.options)
    gap = None if delimiter == " " else delimiter or "\0"  # A space stands for any gap.
    widths = [line.count(gap) + 1 if gap else len(line.split()) for line in lines]
    require_room(size, len(lines), max(widths), sum(widths))
    numbered = ((at, line) for at, line in enumerate(lines, 1) if line)
    rows = _delimited_rows(numbered, gap, sheet) if gap else _aligned_rows(numbered, sample)
    top = list(itertools.islice(rows, 2))
    if len(top) == 2 and len(top[0].cells) == len(top[1].cells) - 1:
        # R quotes row names, and pandas indents the header above them. Neither gives them a name.
        is_index = lines[top[0].line - 1][0] in '" ' or (not gap and is_word(top[1].cells[0]))
        if is_index and top[0].line + 1 == top[1].line and all(map(is_word, top[0].cells)):
            top[0].cells.insert(0, "")
    del lines, widths  # The lines are then freed once the last row is split.
    lay_out(sheet, itertools.chain(top, rows))


def _sample(lines: list[str]) -> list[str]:
    lines = [line for line in lines if not _COMMENT.match(line)] or lines
    count = max(8, min(SAMPLED_ROWS, _SAMPLED_CHARACTERS // len(lines[-1]))) if lines else 1
    return lines[:3] + lines[3 :: max(1, len(lines) // count)]


def _delimited_rows(lines: Lines, delimiter: str, sheet: Sheet) -> Iterator[Row]:
    joined = []
    for at, line in lines:
        if '"' not in line or line.lstrip().startswith("#"):
            yield Row(at, _cells(line, delimiter))
            continue
        # A quoted cell may run over several lines, which the csv reader then takes for itself.
        following, end = (each + "\n" for _, each in lines), iter(["\n"])
        source = itertools.chain([line + "\n"], following, end)
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
        yield Row(at, next(reader))
        if not next(end, None):
            raise InputError(f"a quotation mark opens on line {at} and does not close. {_QUOTING}")
        joined += [at] * (reader.line_num - 1)
    if joined:
        sheet.note(
            f'Joined {counted(len(joined), "line")} to the row above, since a quotation mark (") '
            f"opens on line {joined[0]}. If they are rows, remove it. {_QUOTING}"
        )


def _aligned_rows(lines: Lines, sample: list[str]) -> Iterator[Row]:
    """Any gap parts cells, unless a line has the table's width only with spaces in its names."""
    body = rich_in_numbers([_cells(line, " ") for line in sample])
    width = min(statistics.multimode(map(len, body)), default=0)
    for at, line in lines:
        cells, words = _cells(line, " "), _cells(" ".join(line.split()), " ")
        is_data, is_indented = any(map(is_number, cells)), line[0] == " " and sample[-1][0] != " "
        if is_data and len(cells) > width:
            runs = itertools.groupby(cells, is_word)
            cells = [x for are_words, run in runs for x in ([" ".join(run)] if are_words else run)]
        elif len(cells) != width == len(words) and not (is_data or is_indented):
            cells = words  # Names, of which some stand close. An indent would be an index's place.
        yield Row(at, cells)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":  # Wide gaps part the cells, if they leave none that hides numbers.
        wide = _cells(re.sub(r"\s{2,}|\t", "\t", line.strip()), "\t")
        if len(wide) > 1 and not any(map(_is_glued, wide)):
            return wide
        line = " ".join(line.split())
    if '"' not in line:
        return line.split(delimiter)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _is_glued(cell: str) -> bool:
    """Whether it is several cells. Room 12 is a name, but Oslo -1.5 is not."""
    parts = cell.split()
    measured = any(is_number(part) and not part.isdecimal() for part in parts)
    return len(parts) > 1 and (measured or all(map(is_number, parts)))


def _likeliest_delimiter(sample: list[str], options: Options) -> str | None:
    """None stands for a single column."""
    candidates = [each for each in _SEPARATORS + " " if any(each in line for line in sample)]
    mark, training = options.decimal, options.training
    if training and len(training.features) == 1 and training.delimiter != " ":
        lone = training.features[0]  # Its labels, units and decimal commas are not to be split.
        candidates = [x for x in candidates if x != " " or not (lone.is_text or lone.unit)]
        if training.delimiter != "," and not any("," in x and is_word(x) for x in sample):
            mark = mark or lone.mark
    if mark == "," and not any('"' in line for line in sample):
        candidates = [each for each in candidates if each != ","]
    scores = {each: score for each in candidates if (score := _score(sample, each))}
    return max(scores, key=scores.__getitem__, default=None)


def _score(sample: list[str], delimiter: str) -> tuple[int, ...] | None:
    """What speaks for a delimiter, the weightiest first."""
    split = [_cells(line, delimiter) for line in sample]
    # Titles have no say if the last line shows that the data have numbers.
    data = [x for x in split if any(map(is_number, x)) or not any(map(is_number, split[-1]))]
    rows = [cells for cells in data if len(cells) > 1]
    in_numbers = sum(len(cell.strip()) for cells in rows for cell in cells if is_number(cell))
    if 2 * len(rows) <= len(data) or (delimiter == " " and not in_numbers):
        return None
    widths, others = list(map(len, rows)), set(_SEPARATORS) - {delimiter}
    width = statistics.mode(widths)
    words = ([cell for cell in cells if is_word(cell) and not split_amount(cell)] for cells in rows)
    unsplit = sum(any(others & {*cell} or _is_glued(cell) for cell in cells) for cells in words)
    unsplit += sum("\t" in line for line in sample if delimiter == " ")
    rows_alike = widths.count(width) >= _ALIKE_SHARE * len(rows)
    header_fits = any(len(cells) == width and not any(map(is_number, cells)) for cells in split)
    return rows_alike, 2 * unsplit < len(rows), header_fits, delimiter != " ", in_numbers
