"""Splits text into rows of cells, and finds the delimiter."""

import itertools
import re
import statistics
import sys
from collections.abc import Iterator

from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables.aligned import Lines, aligned_rows, csv, is_glued, spaced_cells
from widelimit._tables.cells import Row
from widelimit._tables.layout import lay_out
from widelimit._tables.numerals import is_number, is_word, number
from widelimit._tables.records import Options, Sheet, folded, require_room

_SEPARATORS = "\t;|,"
_REMARK = re.compile(r"^([-+\d.,;eE\s]*\d)\s+# .*")  # After a row of numbers.
_DECORATION = re.compile(r"\s*|```\w*\s*|(?=[-=|:+ ]*(---|===))[-=|:+ ]+")  # Fences, ruled lines.
_COMMENT = re.compile(r"\s*#(?![0-9a-fA-F]+[,;\t])")
_QUOTING = 'Within quotes, write a quotation mark as "", not as \\".'
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 20_000


def read_text(text: str, options: Options, notices: list[str]) -> Sheet:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    size = sys.getsizeof(text)
    require_room(size, text.count("\n"))
    # Not splitlines(), which also breaks at characters that may stand inside a cell.
    lines = text.split("\n")
    del text
    # An ignored line is emptied, so the rest keep their place.
    for index, line in enumerate(lines):
        ignored = index < options.skip_lines or _DECORATION.fullmatch(line)
        lines[index] = "" if ignored else _REMARK.sub(r"\1", line) if " # " in line else line
    delimiter = options.delimiter
    if declared := re.fullmatch(r'"?sep=([^"])"?\s*', next(filter(None, lines), "")):  # By Excel.
        delimiter, lines[lines.index(declared[0])] = delimiter or declared[1], ""
    sample = _sample(list(filter(None, lines)))
    delimiter = delimiter or _likeliest_delimiter(sample, options)  # None for one column.
    gap = None if delimiter == " " else delimiter or "\0"  # A space stands for any gap.
    widths = [line.count(gap) + 1 if gap else len(line.split()) for line in lines]
    require_room(size, len(lines), max(widths), sum(widths))
    numbered = ((at, line) for at, line in enumerate(lines, 1) if line)
    rows = _delimited_rows(numbered, gap, notices) if gap else aligned_rows(numbered, sample)
    top = list(itertools.islice(rows, 2))
    if len(top) == 2 and lines[top[0].line - 1][0] == lines[top[1].line - 1][0] == '"':
        names, first = top[0].cells, top[1].cells
        if len(names) == len(first) - 1 and first[0].isdecimal() and all(map(is_word, names)):
            names.insert(0, "")  # R's write.table quotes row names, and gives them no heading.
    unquoted = {at for at, line in enumerate(lines, 1) if line.lstrip().startswith("#")}
    del lines, widths  # The lines are then freed once the last row is split.
    return lay_out(itertools.chain(top, rows), delimiter, options, notices, unquoted)


def _sample(lines: list[str]) -> list[str]:
    """Lines from all over the file, so that a long preamble is outvoted."""
    lines = [line for line in lines if not _COMMENT.match(line)] or lines
    typical = len(lines[-1]) if lines else 1
    count = max(8, min(_SAMPLE_LINES, _SAMPLE_CHARACTERS // typical))
    return lines[:3] + lines[3 :: max(1, len(lines) // count)]


def _delimited_rows(lines: Lines, delimiter: str, notices: list[str]) -> Iterator[Row]:
    joined = []
    for at, line in lines:
        if '"' not in line or line.lstrip().startswith("#"):
            yield Row(at, _cells(line, delimiter))
            continue
        # A quoted cell may run over several lines, which the csv reader then takes for itself.
        following = (each + "\n" for _, each in itertools.chain([(at, line)], lines))
        end = iter(["\n"])
        source = itertools.chain(following, end)
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
        yield Row(at, next(reader))
        if not next(end, None):
            raise InputError(
                f'a quotation mark (") opens on line {at} and does not close. Close it or remove '
                f"it. {_QUOTING}"
            )
        joined += [at] * (reader.line_num - 1)
    if joined:
        notices.append(
            f'Joined {counted(len(joined), "line")} to the row above, since a quotation mark (") '
            f"opens on line {joined[0]} and closes further down. If they are rows, remove it. "
            + _QUOTING
        )


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return spaced_cells(line)
    if '"' not in line:
        return line.split(delimiter)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _likeliest_delimiter(sample: list[str], options: Options) -> str | None:
    if (lone := options.lone_feature) and lone.mark:
        unnamed = (line for line in sample if folded(line).strip('"') != folded(lone.name))
        if all(number(line, lone.mark) is not None for line in unnamed):
            return None
    candidates = [each for each in _SEPARATORS + " " if any(each in line for line in sample)]
    if options.decimal == "," and "," in candidates and not any('"' in line for line in sample):
        candidates.remove(",")
    scores = {each: score for each in candidates if (score := _score(sample, each))}
    if options.categories and not scores and not any(map(is_number, sample)):
        scores = {each: score for each in candidates if (score := _score_of_text(sample, each))}
    return max(scores, key=scores.__getitem__, default=None)


def _score_of_text(sample: list[str], delimiter: str) -> tuple[int, ...] | None:
    """With no numbers to go by, a delimiter must split most lines alike. Spaces may be in words."""
    widths = [len(_cells(line, delimiter)) for line in sample]
    width = statistics.mode(widths)
    splits = delimiter != " " and width > 1 and widths.count(width) >= 0.6 * len(widths)
    return (widths.count(width), width) if splits else None


def _score(sample: list[str], delimiter: str) -> tuple[int, ...] | None:
    """What speaks for a delimiter, the weightiest first."""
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
    rows_alike = widths.count(width) >= 0.6 * len(several) and 2 * len(several) >= with_digits
    header_fits = any(len(cells) == width and not any(map(is_number, cells)) for _, cells in rows)
    in_numbers = sum(len(cell.strip()) for _, cells in several for cell in cells if is_number(cell))
    return rows_alike, 2 * unsplit < len(several), header_fits, delimiter != " ", in_numbers
