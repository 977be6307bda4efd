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


def write_csv(
    stream: IO[str], rows: Iterable[Iterable[Any]], header: Iterable[str] | None = None
) -> None:
    """Write `rows` of numbers and text. Text that could start a formula gets an apostrophe."""
    for row in itertools.chain([] if header is None else [header], rows):
        if isinstance(row, np.ndarray) and row.dtype.kind in "iuf":
            line = ",".join(map(repr, row.tolist()))
        else:  # With its own line end, the csv writer quotes both kinds of line break in a cell.
            csv.writer(buffer := io.StringIO()).writerow(map(_cell, row))
            line = buffer.getvalue().removesuffix("\r\n")
        stream.write(line + "\n")


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value.item() if isinstance(value, np.generic) else value
    return value if _NUMBER.fullmatch(value) else _FORMULA.sub("'", value)
