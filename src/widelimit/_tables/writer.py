"""CSV at full precision, in which text stays text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

# Where the list separator is a semicolon or a tab, a spreadsheet starts a new cell after one.
_FORMULA = re.compile(r"(^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@＝＋－＠])|^(?=[\t\r])")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def write_csv(
    stream: IO[str], rows: Iterable[Iterable[Any]], header: Iterable[str] | None = None
) -> None:
    """Write `rows` of numbers and text. Text that could start a formula gets an apostrophe."""
    on_terminal = stream.isatty()
    for row in itertools.chain([] if header is None else [header], rows):
        if isinstance(row, np.ndarray) and row.dtype.kind in "iuf":
            line = ",".join(map(repr, row.tolist()))
        else:  # With its own line end, the csv writer quotes both kinds of line break in a cell.
            csv.writer(buffer := io.StringIO()).writerow(map(_cell, row))
            line = buffer.getvalue().removesuffix("\r\n")
        stream.write((printable(line) if on_terminal else line) + "\n")


def printable(text: str) -> str:
    """With escapes in place of the control characters, which a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value.item() if isinstance(value, np.generic) else value
    return value if _NUMBER.fullmatch(value) else _FORMULA.sub("'", value)
