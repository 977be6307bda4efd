"""CSV at full precision, in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

# Where the list separator is a semicolon or a tab, a spreadsheet starts a new cell after one.
_FORMULA = re.compile(r"(^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@＝＋－＠])|^(?=[\t\r])")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def write_csv(
    stream: IO[str], rows: Iterable[Iterable[Any]], header: Iterable[str] | None = None
) -> None:
    """Write `rows` of numbers and text. Text that could start a formula gets an apostrophe."""
    if header is not None:
        stream.write(_line(header))
    for row in rows:
        if isinstance(row, np.ndarray) and row.dtype.kind in "iuf":
            stream.write(",".join(map(repr, row.tolist())) + "\n")
        else:
            stream.write(_line(row))


def _line(cells: Iterable[Any]) -> str:
    # With its own line end, the csv writer quotes both kinds of line break in a cell.
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text)
