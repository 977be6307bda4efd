"""Cells as numbers: decimal points and commas, thousands marks and missing values."""

import contextlib
import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from widelimit._support.checks import Array, Flags
from widelimit._support.parallel import spans
from widelimit._tables.cells import Cells
from widelimit._tables.records import Column, column_label, quoted

Item = TypeVar("Item")

UNSAVED = "a formula with no saved value"  # Stands for such a cell of a workbook.
# A missing number may be spelled in ways that would be a fair name for a class.
MISSING_LABELS = frozenset({"", "?", "na", "nan", "n/a", "#n/a", "<na>", "null", UNSAVED})
_MISSING = MISSING_LABELS | {"none", "-nan", "-", "–", "—", "--", ".", "n.a.", "\\n"}
_AS_NAN = {spelling: "nan" for cell in MISSING_LABELS for spelling in (cell, cell.upper())}

_OTHER = {".": ",", ",": "."}
_GROUPED = {
    mark: re.compile(
        rf"[+-]?[1-9]\d{{0,2}}([{other} '’\xa0\u2009\u202f])\d{{3}}(\1\d{{3}})*(\{mark}\d*)?"
    )
    for mark, other in _OTHER.items()
}
STORED = "\f"  # White space that follows a workbook's numbers, which have no thousands marks.
_EITHER_WAY = re.compile(rf"\s*[+−-]?[1-9]\d{{0,2}}[.,]\d{{3}}[^\S{STORED}]*")
_ACCOUNTING = re.compile(r"\(\d[\d.,]*\)|\d[\d.,]*-")
_TYPOGRAPHIC = str.maketrans("−–－＋．", "---+.")
_VOTES = 15
_BLOCK_ROWS = 4096


def number(cell: str, mark: str) -> float | None:
    """The value of a cell whose decimal mark is `mark`: NaN if missing, None if it is a word."""
    if "_" in cell:  # Python reads 2024_01 as a number.
        return None
    if _OTHER[mark] not in cell:
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    cell = cell.strip()
    if is_missing(cell):
        return math.nan
    if (plain := cell.translate(_TYPOGRAPHIC)) != cell:
        return number(plain, mark)
    if grouped := _GROUPED[mark].fullmatch(cell):
        return float(cell.replace(grouped[1], "").replace(",", "."))
    return None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    value = number(cell, ".")
    value = number(cell, ",") if value is None else value
    return value is not None and not math.isnan(value)


def is_word(cell: str) -> bool:
    return number(cell, ".") is None and number(cell, ",") is None


def rich_in_numbers(items: Sequence[Item], cells: Sequence[Sequence[str]]) -> list[Item]:
    """The items whose cells look like data, rather than like a title with a number in it."""
    counts = [sum(map(is_number, each)) for each in cells]
    usual = statistics.median_high([count for count in counts if count] or [0])
    return [item for item, count in zip(items, counts, strict=True) if 2 * count > usual]


def typed_columns(
    names: list[str], texts: list[Cells], decimal: str | None, delimiter: str | None
) -> Iterator[Column]:
    """Each column with its own decimal mark; one that fits both marks follows the others."""
    evidence = [(decimal, None) if decimal else _decimal_mark(cells) for cells in texts]
    marks = {mark for mark, _ in evidence if mark}
    common = min(marks) if len(marks) == 1 else None
    for name, cells, (mark, example) in zip(names, texts, evidence, strict=True):
        doubt = assumption = None
        if example is not None:
            mark = "," if "," in example else "."
            question = (
                f"{quoted(example)} in column {column_label(name)} may have a decimal mark or a "
                "thousands mark."
            )
            remedy = "Say which is the decimal mark, with --decimal . or --decimal ,"
            if common and (delimiter != "," or mark == ","):
                mark = common
            elif delimiter == ";" and not marks:
                assumption = f"{question} It was read as a decimal mark. {remedy}"
            elif mark == "," or ("," in marks and delimiter != ","):
                doubt = f"{question} {remedy}"
        column = typed_column(name, cells, mark or ".")
        column.mark = (mark or common) if marks else None
        column.example, column.doubt, column.assumption = example, doubt, assumption
        yield column


def _decimal_mark(cells: Cells) -> tuple[str | None, str | None]:
    """The mark that the column's numbers prove, or else a number that fits both."""
    if "." not in cells.text and "," not in cells.text:
        return None, None
    votes, words, example = {".": 0, ",": 0}, 0, None
    for cell in cells:
        if _EITHER_WAY.fullmatch(cell):
            example = example or cell.strip()
        elif is_word(cell):
            words += 1
        elif ("." in cell or "," in cell) and is_number(cell):
            votes["," if number(cell, ".") is None else "."] += 1
        if words + votes["."] + votes[","] >= _VOTES:
            break
    mark = max(votes, key=votes.__getitem__)
    return (mark, None) if votes[mark] and 2 * votes[mark] > words else (None, example)


def typed_column(name: str, cells: Sequence[str], mark: str) -> Column:
    values, words = np.empty(len(cells)), np.zeros(len(cells), bool)
    remaining, unread = iter(cells), 0
    for at in spans(len(cells), _BLOCK_ROWS):
        block = list(itertools.islice(remaining, _BLOCK_ROWS))
        values[at], words[at], count = _typed_block(block, mark)
        unread += count
    # Numbers in a form that is not read make an error, rather than a column that is left out.
    is_text = words.sum() - unread > (~np.isnan(values)).sum() + unread
    return Column(name, values, words, cells, bool(is_text))


def _typed_block(cells: list[str], mark: str) -> tuple[Array, Flags | bool, int]:
    """The values, which cells are words, and how many of those are numbers in another form."""
    joined = "\0".join(cells)
    if "_" not in joined and _OTHER[mark] not in joined:
        with contextlib.suppress(ValueError):  # The quick way, for ordinary numbers and gaps.
            plain = cells if mark == "." else joined.replace(",", ".").split("\0")
            return np.array(list(map(_AS_NAN.get, plain, plain)), float), False, 0
    known = {cell: number(cell, mark) for cell in set(cells)}
    parsed = [known[cell] for cell in cells]
    unread = {
        cell
        for cell, value in known.items()
        if value is None
        and (
            (("." in cell or "," in cell) and is_number(cell))
            or _ACCOUNTING.fullmatch(cell.strip())
        )
    }
    words = np.array([value is None for value in parsed])
    return np.array(parsed, float), words, sum(cell in unread for cell in cells)
