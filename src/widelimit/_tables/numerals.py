"""Cells as numbers: decimal marks, thousands marks, units and missing values."""

import contextlib
import itertools
import math
import re
import statistics

import numpy as np

from widelimit._support.parallel import spans
from widelimit._tables.records import Cells, Column, Sheet, quoted

UNSAVED = "a formula with no saved value"  # Stands for such a cell of a workbook.
MARKED_GAPS = frozenset({"", "?", "nan", "#n/a", "<na>", "\\n", UNSAVED})
ABBREVIATED_GAPS = frozenset({"na", "n/a", "n.a.", "null"})  # Among words, these may be labels.
_MISSING = MARKED_GAPS | ABBREVIATED_GAPS | {"none", "-nan", "-", "–", "—", "--", "."}
_AS_NAN = {spelling: "nan" for cell in _MISSING for spelling in (cell, cell.upper())}

_OTHER = {".": ",", ",": "."}
_USUAL_MARK: dict[str | None, str] = {",": ".", ";": ","}  # For each delimiter.
_THOUSANDS = r"[+-]?[1-9]\d{0,2}([%s '’\xa0\u2009\u202f])\d{3}(\1\d{3})*(\%s\d*)?"
_GROUPED = {mark: re.compile(_THOUSANDS % (other, mark)) for mark, other in _OTHER.items()}
STORED = "\f"  # White space that follows a workbook's numbers, which have no thousands marks.
_EITHER_WAY = re.compile(rf"\s*[+−-]?[1-9]\d{{0,2}}[.,]\d{{3}}[^\S{STORED}]*")
_BELOW_THOUSAND = re.compile(r" *[+-]?[1-9]\d{0,2} *")
_AMOUNT = re.compile(
    r"(?P<sign>[-+−]?)(?P<currency>[A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF)?\s*"
    r"(?P<number>[-+−]?\.?\d(?:[\d.,'’\s]*\d)?(?:[eE][-+]?\d+)?)\s*"
    r"(?P<unit>(?:[%‰°$£¥\u20a0-\u20bf]|[^\W\d_])[^\s\d]{0,7}[23]?)?"
)
_ACCOUNTING = re.compile(r"\s*(\(\d[\d.,]*\)|\d[\d.,]*-)\s*")
_TYPOGRAPHIC = str.maketrans("−–－＋．", "---+.")
MOST = 0.8  # Of a column's cells. The rest may be slips.
_VOTES = 15  # The cells that settle a decimal mark. Twice as many settle a unit.
_TOO_LONG = 50  # Characters, for an amount. Long text is slow to match.
_BLOCK_ROWS = 4096  # An odd cell sends only this many the slow way.


def number(cell: str, mark: str) -> float | None:
    """The value of a cell whose decimal mark is `mark`: NaN if missing, None if it is a word."""
    if "_" in cell:  # Python reads 2024_01 as a number.
        return None
    if _OTHER[mark] not in cell:
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    if is_missing(cell := cell.strip()):
        return math.nan
    if (plain := cell.translate(_TYPOGRAPHIC)) != cell:
        return number(plain, mark)
    grouped = _GROUPED[mark].fullmatch(cell)
    return float(cell.replace(grouped[1], "").replace(",", ".")) if grouped else None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    return not (is_word(cell) or is_missing(cell))


def is_word(cell: str) -> bool:
    return number(cell, ".") is None and number(cell, ",") is None


def rich_in_numbers(rows: list[list[str]]) -> list[list[str]]:
    """The rows that look like data, rather than like a title with a number in it."""
    counts = [sum(map(is_number, cells)) for cells in rows]
    usual = statistics.median_high([count for count in counts if count] or [0])
    return [cells for cells, count in zip(rows, counts, strict=True) if 2 * count > usual]


def split_amount(cell: str) -> tuple[str, str] | None:
    """The number in a cell such as -$5.20, ($5.20), 12% or 3 kg, and its sign or unit."""
    parts = len(cell) < _TOO_LONG and _AMOUNT.fullmatch(re.sub(r"^\((.*)\)$", r"-\1", cell.strip()))
    unit = parts and (parts["currency"] or "") + (parts["unit"] or "")
    return (parts["sign"] + parts["number"], unit) if parts and unit else None


def typed_columns(sheet: Sheet, names: list[str], texts: list[Cells]) -> list[Column]:
    """A column that fits both decimal marks follows the others, or else the training table."""
    given, delimiter, columns = sheet.options.decimal, sheet.delimiter, []
    plain = [_without_unit(cells, sheet.options.gaps) for cells in texts]
    evidence = [(given, "") if given else _decimal_mark(cells) for cells, _ in plain]
    marks, usual = {mark for mark, _ in evidence if mark}, _USUAL_MARK.get(delimiter)
    settled, only_whole = {}, False  # For a training table with both marks, or with none.
    if not marks and (training := sheet.options.training):
        marks = {column.mark for column in training.columns if column.mark}
        settled = {column.name: column.mark for column in training.columns if len(marks) > 1}
        only_whole = bool(training.delimiter and not marks)
        marks &= {usual} if usual and delimiter != training.delimiter else marks
    for name, written, (cells, unit), found in zip(names, texts, plain, evidence, strict=True):
        mark, example = (settled[name], "") if found[1] and settled.get(name) else found
        if example and len(marks) == 1 and (delimiter != "," or "," in example or "." in marks):
            mark = min(marks)
        elif "," in example and unit in ("$", "£"):
            mark = "."
        elif (usual or ".") in example and (not marks or delimiter == ","):
            mark = None if only_whole or _may_be_thousands(cells) else usual or "."
        columns.append(column := _typed_column(name, cells, mark or "."))
        column.cells, column.unit, column.mark = written, unit, mark
        if example and not mark:
            column.doubt = (
                f"{quoted(example)} in {quoted(name)} may have a decimal mark or a thousands mark. "
                "Say which is the decimal mark, with --decimal . or --decimal ,"
            )
    return columns


def _may_be_thousands(cells: Cells) -> bool:
    """Whether 1.200 stands beside 950. A program that wrote three decimals would write 950.000."""
    whole = [abs(int(cell)) for cell in cells if _BELOW_THOUSAND.fullmatch(cell)]
    padded = (cell.rstrip().endswith("0") for cell in cells if _EITHER_WAY.fullmatch(cell))
    return bool(whole) and (max(whole) >= 100 or any(padded))


def _without_unit(cells: Cells, gaps: set[str]) -> tuple[Cells, str]:
    """The cells without the one unit that nearly all have, and with the `gaps` emptied."""
    cells = Cells.of("" if x.strip() in gaps else x for x in cells) if gaps else cells
    filled = (cell for cell in cells if not is_missing(cell) and cell.strip() != "0")
    units = [(split_amount(cell) or ("", ""))[1] for cell in itertools.islice(filled, 2 * _VOTES)]
    if not (unit := statistics.mode(units or [""])) or units.count(unit) < MOST * len(units):
        return cells, ""

    def bare(cell: str) -> str:
        digits, own = split_amount(cell) or (cell, "")
        return digits if own == unit or is_missing(cell) or cell.strip() == "0" else "a word"

    return Cells.of(map(bare, cells)), unit


def _decimal_mark(cells: Cells) -> tuple[str | None, str]:
    """The mark that the column's numbers prove, or else a number that fits both."""
    votes, words, example = {".": 0, ",": 0}, 0, ""
    for cell in cells if "." in cells.text or "," in cells.text else ():
        if _EITHER_WAY.fullmatch(cell):
            example = example or cell.strip()
        elif is_word(cell):
            words += 1
        elif ("." in cell or "," in cell) and is_number(cell):
            votes["," if number(cell, ".") is None else "."] += 1
        if words + votes["."] + votes[","] >= _VOTES:
            break
    mark = max(votes, key=votes.__getitem__)
    return (mark, "") if votes[mark] and 2 * votes[mark] > words else (None, example)


def _typed_column(name: str, cells: Cells, mark: str) -> Column:
    values, words = np.empty(cells.size), np.zeros(cells.size, bool)
    remaining, unread = iter(cells), 0
    for at in spans(cells.size, _BLOCK_ROWS):
        joined = "\0".join(block := list(itertools.islice(remaining, _BLOCK_ROWS)))
        if "_" not in joined and _OTHER[mark] not in joined:
            with contextlib.suppress(ValueError):  # The quick way, for ordinary numbers and gaps.
                plain = block if mark == "." else joined.replace(",", ".").split("\0")
                values[at] = np.array(list(map(_AS_NAN.get, plain, plain)), float)
                continue
        known = {cell: number(cell, mark) for cell in set(block)}
        values[at] = np.array([known[cell] for cell in block], float)
        words[at] = [known[cell] is None for cell in block]
        odd = {x for x in known if known[x] is None and (is_number(x) or _ACCOUNTING.fullmatch(x))}
        unread += sum(cell in odd for cell in block)
    # Numbers in a form that is not read make an error, rather than a column that is left out.
    is_text = words.sum() - unread > (~np.isnan(values)).sum() + unread
    return Column(name, values, words, cells, bool(is_text))
