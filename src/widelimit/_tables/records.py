"""What the stages of the reader hand to one another."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_MOST_LISTED = 12


@dataclasses.dataclass
class Options:
    """How to read a file, where the file itself leaves doubt. None means: work it out."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    encoding: str | None = None
    sheet: str | None = None
    categories: bool = False  # Whether text is of use, so that a table needs no numbers.
    # For a test table, from its training table: the names, and the feature if there is only one.
    names: Sequence[str] = ()
    lone_feature: "Column | None" = None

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


@dataclasses.dataclass(eq=False, slots=True)
class Column:
    name: str
    values: Array  # NaN wherever there is no number.
    words: Flags  # The cells that are neither a number nor missing.
    cells: Sequence[str] | None = None  # Stored numbers have no text.
    is_text: bool = False
    doubt: str | None = None  # Why its numbers cannot be used without an option.
    mark: str | None = None  # The decimal mark, if the file shows it.
    example: str | None = None  # A number that fits both marks, if no other in the column decides.
    assumption: str | None = None  # The notice that its use calls for.

    @property
    def missing(self) -> Flags:
        return np.isnan(self.values) & ~self.words

    def shown(self, row: int) -> str:
        return quoted(str(self.values[row]) if self.cells is None else self.cells[row].strip())


@dataclasses.dataclass(eq=False)
class Sheet:
    """A whole file as columns, before any choice among them."""

    columns: list[Column]
    size: int
    has_header: bool
    notices: list[str]
    lines: NDArray[np.intc] | None = None
    empty_lines: Any = ()  # Those of the rows with nothing in them, which `size` does not count.
    delimiter: str | None = None

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Column]]:
        groups: dict[str, list[Column]] = {}
        for column in self.columns:
            groups.setdefault(folded(column.name), []).append(column)
        return groups

    def named(self, name: str) -> Column | None:
        alike = self._by_name.get(folded(name), [])
        matches = [column for column in alike if column.name == name] or alike
        if len(matches) > 1:
            raise InputError(
                f"{len(matches)} columns are named {quoted(name)}. Rename them, or use a position."
            )
        return matches[0] if matches else None

    def place(self, row: int, column: Column) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"row {row + 1}{line}, column {column_label(column.name)}"


def require_room(size: int = 0, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    """Refuse a table unless the measured peak for its bytes, rows, columns and cells is free."""
    # Splitting the text and working on the numbers take their room one after the other.
    need = max(5 * size, size + 56 * cells) + 150 * rows + 1200 * columns
    require_memory(need, "reading it", "Save fewer rows, or use a .npy file, which takes less.")


def damaged(error: Exception) -> InputError:
    return InputError(f"it is damaged or incomplete ({str(error).strip()}). Save it again.")


def column_name(written: str) -> str:
    return unicodedata.normalize("NFC", " ".join(written.split()))


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()


def quoted(text: str) -> str:
    """Users' text for a message: short, and with no control characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def column_label(name: str) -> str:
    return match[1] if (match := re.fullmatch(r"column (\d+)", name)) else quoted(name)


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(map(quoted, names[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")
