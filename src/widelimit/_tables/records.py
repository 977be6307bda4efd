"""What the stages of the reader hand to one another."""

import array
import dataclasses
import functools
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import spans

Columns: TypeAlias = str | int | Iterable[str | int] | None
Rows: TypeAlias = int | str | range | None
Indices: TypeAlias = NDArray[np.intp]

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_MOST_LISTED = 12  # Names in one message.
_LONGEST_QUOTE = 60  # Characters of one cell in a message.
_JOINT = "\0"  # No cell has one: it is removed from text, and a workbook cannot hold it.
_BLOCK = 2**14  # The cells of a grid, or the characters of a column, that are split at a time.


@dataclasses.dataclass
class Options:
    """The options of `read_table`. None leaves the matter to the file."""

    columns: Columns = None
    rows: Rows = None
    drop_missing: bool = False
    standardize: bool = False
    categories: Columns = None
    missing: Any = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    encoding: str | None = None
    sheet: str | None = None
    training: "Sheet | None" = None  # What a test table follows.

    def __post_init__(self) -> None:
        self.gaps = {part.strip() for x in as_list(self.missing) for part in str(x).split(",")}
        self.finds_codes = self.categories is None or bool(as_list(self.categories))
        self.skip_lines = checks.integer(self.skip_lines, "skip_lines", minimum=0)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ','; got {self.decimal!r}.")
        if self.header is not None and not isinstance(self.header, bool):
            raise InputError("header must be True, False or None. To skip lines, use skip_lines.")
        if (given := self.delimiter) is not None:
            self.delimiter = _DELIMITER_NAMES.get(str(given), str(given))
            if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
                raise InputError(f"delimiter must be one character, tab or space; got {given!r}.")


class Row(NamedTuple):
    line: int  # As an editor or a spreadsheet numbers it.
    cells: list[str]


def filled_length(cells: list[str]) -> int:
    """The length without trailing empty cells."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


@dataclasses.dataclass(eq=False, slots=True)
class Cells:
    """The cells of a column, joined, since a string for each would take 60 bytes more."""

    text: str
    size: int

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Cells":
        return cls(text := _JOINT.join(cells), text.count(_JOINT) + 1)

    def __iter__(self) -> Iterator[str]:
        start = 0
        while (stop := self.text.find(_JOINT, start + _BLOCK)) >= 0:
            yield from self.text[start:stop].split(_JOINT)
            start = stop + 1
        yield from self.text[start:].split(_JOINT)


@dataclasses.dataclass(eq=False)
class Grid(Sequence[Row]):
    """Rows of any lengths."""

    texts: NDArray[np.object_]  # The joined cells of each row.
    lines: NDArray[np.intc]
    lengths: NDArray[np.intc]

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Grid":
        texts, lines, lengths = [], array.array("i"), array.array("i")
        for line, cells in rows:
            texts.append(_JOINT.join(cells))
            lines.append(line)
            lengths.append(len(cells))
        return cls(np.array(texts, object), np.asarray(lines), np.asarray(lengths))

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, which: Any) -> Any:
        """A row for an index, and a grid for a slice or a mask."""
        if not isinstance(which, int):
            return Grid(self.texts[which], self.lines[which], self.lengths[which])
        cells = self.texts[which].split(_JOINT) if self.lengths[which] else []
        return Row(int(self.lines[which]), cells)

    def columns(self, width: int) -> list[Cells]:
        """Short rows are filled up with empty cells, and long ones are cut."""
        pieces: list[list[str]] = [[] for _ in range(width)]
        for span in spans(len(self), max(16, _BLOCK // width)):
            block = self[span]
            texts = block.texts.tolist()
            for at in np.flatnonzero(block.lengths != width).tolist():
                texts[at] = _JOINT.join((block[at].cells + [""] * width)[:width])
            cells = _JOINT.join(texts).split(_JOINT)
            for index, column in enumerate(pieces):
                column.append(_JOINT.join(cells[index::width]))
        # Each column's pieces are freed as soon as they are joined.
        return [Cells(_JOINT.join(pieces.pop()), len(self)) for _ in range(width)][::-1]


@dataclasses.dataclass(eq=False, slots=True)
class Column:
    name: str
    values: Array  # NaN wherever there is no number.
    words: Flags  # The cells that are neither a number nor missing.
    cells: Any = None  # An iterable of strings. Stored numbers have none.
    is_text: bool = False
    doubt: str | None = None  # Why it cannot be used.
    mark: str | None = None  # The decimal mark, if the file shows it.
    unit: str = ""  # The sign or unit that its numbers are written with.
    stored: bool = False  # Whether the file records its type, and marks its gaps itself.
    declared: bool = False  # Whether --categories names it.

    @classmethod
    def of_text(cls, name: str, cells: list[str], doubt: str | None = None) -> "Column":
        words = np.fromiter(map(bool, cells), bool, len(cells))
        return cls(name, np.full(len(cells), np.nan), words, cells, True, doubt, stored=True)

    @property
    def missing(self) -> Flags:
        return np.isnan(self.values) & ~self.words

    def cell(self, row: int) -> str:
        cells = map(str, self.values) if self.cells is None else self.cells
        return next(itertools.islice(cells, row, None)).strip()


@dataclasses.dataclass(eq=False)
class Sheet:
    """A whole file as columns, and the part of it that is in use. Each stage fills in its share."""

    options: Options
    notices: list[str] = dataclasses.field(default_factory=list)
    columns: list[Column] = dataclasses.field(init=False)
    has_header: bool = True
    lines: NDArray[np.intc] | None = None  # Of the rows.
    empty_lines: Any = ()  # Those of the rows with nothing in them, which are not counted.
    delimiter: str | None = None
    has_units: bool = False  # In a row below the header.
    is_padded: bool = False  # With unnamed, empty columns.
    rows: Indices = dataclasses.field(init=False)
    features: list[Column] = dataclasses.field(init=False)
    target: Column | None = None
    imputed: dict[str, Array] = dataclasses.field(default_factory=dict)  # What each column had.

    def note(self, notice: str) -> None:
        self.notices.append(notice)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Column]]:
        return grouped(self.columns, lambda column: folded(column.name))

    def named(self, name: str) -> Column | None:
        alike = self._by_name.get(folded(name), [])
        matches = [column for column in alike if column.name == name] or alike
        if len(matches) > 1:
            raise InputError(f"several columns are named {quoted(name)}. Rename them.")
        return matches[0] if matches else None

    def layout(self, width: int) -> list[Column]:
        """The columns that a test table with no header has, going by its `width`; else none."""
        others = [column for column in self.columns if column is not self.target]
        return next((x for x in (self.columns, others, self.features) if len(x) == width), [])

    def has_label(self, cell: str) -> bool:
        return any(cell.strip() in x.cells for x in self.columns if x.is_text and x.cells)


def as_list(given: Any) -> list[Any]:
    """The items of an option that takes one or several. None and "" are none."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if several else [] if given in (None, "") else [given]


def grouped(items: Iterable[Any], key: Any) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def require_room(size: int = 0, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    """Refuse a table unless the measured peak for its bytes, rows, columns and cells is free."""
    # Splitting the text and working on the numbers take their room one after the other.
    need = max(5 * size, size + 56 * cells) + 150 * rows + 1200 * columns
    require_memory(need, "reading it", "Save fewer rows, or use a .npy file, which takes less.")


def column_name(written: str) -> str:
    return unicodedata.normalize("NFC", " ".join(written.split()))


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()


def quoted(text: str) -> str:
    """Users' text for a message: short, and with no control characters."""
    return repr(text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "...")


def listed(items: Sequence[str | Column]) -> str:
    names = (each if isinstance(each, str) else each.name for each in items[:_MOST_LISTED])
    more = len(items) - _MOST_LISTED
    return ", ".join(map(quoted, names)) + (f" and {more} more" if more > 0 else "")
