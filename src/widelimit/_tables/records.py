"""What the stages of the reader hand to one another."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_MOST_LISTED = 12


@dataclasses.dataclass(kw_only=True)
class Options:
    """How to read a file, where the file itself leaves doubt. None means: work it out."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        self.skip_lines = checks.integer(self.skip_lines, "skip_lines", minimum=0)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ','; got {self.decimal!r}.")
        if self.header is not None and not isinstance(self.header, bool):
            raise InputError(
                f"header must be True, False or None; got {self.header!r}. "
                "To pass over lines at the top, use skip_lines."
            )
        if self.delimiter is not None:
            self.delimiter = _DELIMITER_NAMES.get(str(self.delimiter), str(self.delimiter))
            if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
                raise InputError(
                    f"delimiter must be one character, 'tab' or 'space'; got {self.delimiter!r}."
                )


class Row(NamedTuple):
    line: int  # As an editor or a spreadsheet numbers it.
    cells: list[str]


@dataclasses.dataclass(eq=False)
class Column:
    name: str
    values: Array  # NaN wherever there is no number.
    words: NDArray[np.bool_]  # The cells that are neither a number nor missing.
    cells: Sequence[str] | None = None  # Arrays have no text.
    is_text: bool = False
    doubt: str | None = None  # Why its numbers cannot be used without an option.

    @property
    def missing(self) -> NDArray[np.bool_]:
        return np.isnan(self.values) & ~self.words

    def shown(self, row: int) -> str:
        return quoted(str(self.values[row]) if self.cells is None else self.cells[row].strip())


@dataclasses.dataclass(eq=False)
class Sheet:
    """A whole file as columns, before any choice among them."""

    columns: list[Column]
    size: int
    has_header: bool
    lines: Sequence[int] | None = None

    def place(self, row: int, column: Column) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"row {row + 1}{line}, column {column_label(column.name)}"


def quoted(text: str) -> str:
    """Users' text for a message: short, and with no control characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def column_label(name: str) -> str:
    return match[1] if (match := re.fullmatch(r"column (\d+)", name)) else quoted(name)


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(map(quoted, names[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")
