"""Text whose cells are parted by spaces, where a space may also belong to a name."""

import importlib.util
import re
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit._tables.cells import Row
from widelimit._tables.numerals import is_number, is_word, rich_in_numbers

_WIDE_GAP = re.compile(r"\s{2,}|\t")
_TOKEN = re.compile(r"\S+")

# The csv module limits a cell's length for the whole process. A second instance has its own limit.
_spec: Any = importlib.util.find_spec("_csv")
csv: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(csv)
csv.field_size_limit(2**31 - 1)

Span = tuple[int, int]
Lines = Iterator[tuple[int, str]]  # Each with its number.


def aligned_rows(lines: Lines, sample: list[str]) -> Iterator[Row]:
    """Any gap parts cells, unless wider gaps or the alignment show otherwise."""
    body = rich_in_numbers(sample, [line.split() for line in sample])
    widths = [len(spaced_cells(line)) for line in body] or [0]
    width, spans = statistics.mode(widths), _spans(body)
    if len(set(widths)) == 1 and len(spans) != width:
        spans = []
    width = len(spans) or width
    numeric = [
        index
        for index, (start, end) in enumerate(spans)
        if index and any(is_number(line[start:end]) for line in body)
    ]
    one_word_cells = all(len(line.split()) == width for line in body)

    def split(line: str) -> list[str]:
        cells = _cells_at_gaps(line, " ")
        is_data = any(map(is_number, cells))
        if is_data and one_word_cells and len(cells) == width:
            return cells
        wide = _wide_cells(line)
        wide = cells if any(map(_hides_number, wide)) else wide
        if len(wide) == width and (one_word_cells or len(set(widths)) == 1):
            return wide
        if spans and not line.lstrip().startswith("#"):
            placed = _cells_by_position(line, spans)
            filled = [placed[index] for index in numeric if placed[index]]
            if len(filled) == len(numeric) or (is_data and not any(map(is_word, filled))):
                return placed
        return wide if len(cells) > width and len(wide) >= max(2, width - 1) else cells

    return (Row(number, split(line)) for number, line in lines)


def spaced_cells(line: str) -> list[str]:
    """The likeliest cells of one line, seen alone."""
    wide = _wide_cells(line)
    serves = len(wide) > 1 and any(map(is_number, wide)) and not any(map(_hides_number, wide))
    return wide if serves else _cells_at_gaps(line, " ")


def is_glued(cell: str) -> bool:
    parts = cell.split()
    return len(parts) > 1 and all(map(is_number, parts))


def _hides_number(cell: str) -> bool:
    """Room 12 is a name, but Oslo -1.5 is two cells."""
    parts = cell.split()
    measured = any(is_number(part) and not part.isdecimal() for part in parts)
    return is_glued(cell) or (len(parts) > 1 and measured)


def _wide_cells(line: str) -> list[str]:
    return _cells_at_gaps(_WIDE_GAP.sub("\t", line.strip()), "\t")


def _cells_at_gaps(line: str, gap: str) -> list[str]:
    cells = line.split(None if gap == " " else gap)
    return next(csv.reader([gap.join(cells)], delimiter=gap)) if '"' in line else cells


def _spans(body: list[str]) -> list[Span]:
    """Where the columns stand, if the rows are padded into alignment; else nothing."""
    if not any("  " in line for line in body) or any("\t" in line or '"' in line for line in body):
        return []
    inked = np.zeros(max(map(len, body)) + 2, bool)
    for line in body:
        for token in _TOKEN.finditer(line):
            inked[token.start() + 1 : token.end() + 1] = True
    spans = [(start, end) for start, end in np.flatnonzero(np.diff(inked)).reshape(-1, 2).tolist()]
    glued = any(is_glued(line[start:end]) for line in body for start, end in spans)
    return [] if glued or len(spans) < 2 else spans


def _cells_by_position(line: str, spans: list[Span]) -> list[str]:
    """Each word goes to the column that it overlaps, or else stays with its nearest word."""
    tokens = list(_TOKEN.finditer(line))
    starts, ends = np.array(spans).T
    overlaps = (np.minimum(ends, each.end()) - np.maximum(starts, each.start()) for each in tokens)
    nearest = [(int(overlap.argmax()), overlap.max() > 0) for overlap in overlaps]
    homes = [column if touches else None for column, touches in nearest]
    for shift, order in ((1, reversed(range(len(tokens) - 1))), (-1, range(1, len(tokens)))):
        for index in order:
            left, right = sorted((index, index + shift))
            if homes[index] is None and tokens[right].start() - tokens[left].end() == 1:
                homes[index] = homes[index + shift]
    cells: list[list[str]] = [[] for _ in spans]
    for token, home, (column, _) in zip(tokens, homes, nearest, strict=True):
        cells[column if home is None else home].append(token[0])
    return [" ".join(words) for words in cells]
