"""The one reader of tables."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.floats import is_constant
from widelimit._support.phrases import counted
from widelimit._support.results import Result
from widelimit._tables import features, selection
from widelimit._tables.records import Columns, Indices, Options, Rows, Sheet, listed
from widelimit._tables.sources import Source, naming, read_sheet

_DOMINANT_SHARE = 0.9  # Of the inputs' squared length. Columns that hold this decide the kernel.
_FEW_COLUMNS = 5  # More of them are a group with a scale of its own, and no accident.
_DWARFED = 100  # The largest column's squares over those of a typical other one.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Table(Result):
    """The numbers in a file. A table can be passed wherever inputs `x` are expected.

    Attributes
    ----------
    values
        Finite float64 numbers, shape (rows, columns).
    columns
        The name of each column; "column 3" where the file has none.
    rows
        The number of each row among the file's rows of data, counted from 1.
    notices
        A sentence for each thing that was left out or assumed, or that may surprise.
    """

    values: Array
    columns: tuple[str, ...]
    rows: Indices
    notices: tuple[str, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        summary = f"Table({len(self.values)} × {len(self.columns)}: {listed(self.columns)})"
        return "\n  ".join((summary, *self.notices))


def read_table(
    source: Source,
    *,
    columns: Columns = None,
    rows: Rows = None,
    drop_missing: bool = False,
    standardize: bool = False,
    categories: Columns = None,
    missing: str | Iterable[str | float] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_lines: int = 0,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read the numeric columns of delimited text, .xlsx, Parquet, .npy or .npz, also in gzip.

    Text and date columns are left out, with a notice. A stray word or a missing cell in a column
    in use is an `InputError` that names its row and column. Messages spell options as the command
    does: ``--drop-missing`` is ``drop_missing=True``. Parquet needs the extra ``[parquet]``.

    Parameters
    ----------
    source
        A path, an open file, or "-" for standard input. The format is told from the contents.
    columns
        Names in any letter case, positions counted from 1, or ranges such as "2-5"; as a list, or
        in one string with commas.
    rows
        A count, for the first rows; or a range of rows counted from 1, as "101-200" or
        ``range(101, 201)``. It applies before `drop_missing`.
    drop_missing
        Leave out rows with a missing cell in a column in use.
    standardize
        Give each column mean 0 and variance 1 over the rows in use. A constant column becomes 0.
    categories
        Columns whose numbers are codes, given like `columns`. They are left out, as text is.
    missing
        Further spellings of a missing cell, such as "unknown" or -999; a list, or with commas.
    delimiter, decimal, header, skip_lines, encoding, sheet
        For a file that leaves doubt: the character between cells (or "tab", or "space"); the
        decimal mark, "." or ","; whether there is a row of names; the number of lines to pass
        over at the top; a codec such as "cp1251"; the worksheet, or the array in a .npz.
    """
    choices = columns, rows, drop_missing, standardize, categories, missing
    options = Options(*choices, delimiter, decimal, header, skip_lines, encoding, sheet)
    with naming(source):
        whole = selection.apply_options(read_sheet(source, options))
        selection.choose_columns(whole)
        selection.check_cells(whole, whole.features, drop=drop_missing)
    return numeric_table(whole)


def numeric_table(sheet: Sheet) -> Table:
    values, names = selection.matrix(sheet), tuple(column.name for column in sheet.features)
    if sheet.options.standardize:
        if flat := list(itertools.compress(names, is_constant(values))):
            count = counted(len(flat), "constant column")
            sheet.note(f"Standardising set {count} to 0: {listed(flat)}.")
        values = features.standardized(values)
    else:
        _note_dominant_columns(sheet, values)
    return Table(values=values, columns=names, rows=sheet.rows + 1, notices=tuple(sheet.notices))


def _note_dominant_columns(sheet: Sheet, values: Array) -> None:
    squares = np.square(values / (np.abs(values).max() or 1)).sum(axis=0)
    order = np.argsort(-squares)
    shares = np.cumsum(squares[order]) / (squares.sum() or 1)
    count = int(np.searchsorted(shares, _DOMINANT_SHARE)) + 1
    others = squares[np.intersect1d(order[count:], np.flatnonzero(values.any(axis=0)))]
    if count <= _FEW_COLUMNS and len(others) and squares.max() >= _DWARFED * np.median(others):
        sheet.note(
            f"The kernel is dominated by {listed([sheet.features[at] for at in order[:count]])}, "
            f"with {shares[count - 1]:.1%} of the inputs' squared length. Add --standardize to put "
            "the columns on one scale."
        )
