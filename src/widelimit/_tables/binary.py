"""Reads .npy and .npz arrays, and .xlsx workbooks."""

import io
import zipfile
from typing import Any

import numpy as np

from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._tables.headers import filled_length
from widelimit._tables.layout import lay_out
from widelimit._tables.numerals import is_number
from widelimit._tables.records import Column, Options, Row, Sheet, listed, quoted


def read_binary(content: bytes, options: Options, notices: list[str]) -> Sheet:
    try:
        if not content.startswith(b"PK"):
            return _array_sheet(np.load(io.BytesIO(content), allow_pickle=False))
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
        unpacked = sum(member.file_size for member in members)
        require_memory(3 * unpacked, "unpacking it", "Save fewer rows.")
        if all(member.filename.endswith(".npy") for member in members):
            return _array_sheet(_archived_array(content, options.sheet, notices))
        if not any(member.filename == "xl/workbook.xml" for member in members):
            raise InputError("it is a zip archive, but not .xlsx or .npz. Unpack it, or save CSV.")
        rows = _workbook_rows(content, options, notices)
    except InputError:
        raise
    except Exception as error:  # The parsers raise errors of many kinds on a damaged file.
        if "allow_pickle" in str(error):
            raise InputError(
                "it holds pickled Python objects, which are never loaded. Save array.astype(float)."
            ) from error
        raise InputError(f"it is damaged or incomplete ({error}). Save it again.") from error
    return lay_out(rows, None, options, notices)


def _chosen(
    kind: str, names: list[str], usable: list[str], sheet: str | None, notices: list[str]
) -> str:
    if sheet is not None:
        matches = [name for name in names if name.casefold() == str(sheet).casefold()]
        if not matches:
            raise InputError(f"it has no {kind} {sheet!r}. Give --sheet one of: {listed(names)}.")
        return sheet if sheet in matches else matches[0]
    usable = usable or names
    if len(usable) > 1:
        raise InputError(f"it has several {kind}s: {listed(usable)}. Choose one with --sheet.")
    if len(names) > 1:
        notices.append(
            f"Read the {kind} {quoted(usable[0])}, the only table among {listed(names)}."
        )
    return usable[0]


def _archived_array(content: bytes, sheet: str | None, notices: list[str]) -> Any:
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        tables = [name for name in archive.files if sheet is None and archive[name].ndim > 1]
        return archive[_chosen("array", archive.files, tables, sheet, notices)]


def _array_sheet(array: Any) -> Sheet:
    fields = array.dtype.names
    if fields and array.ndim == 1 and all(array[name].ndim == 1 for name in fields):
        return Sheet([_array_column(name, array[name]) for name in fields], len(array), True)
    if array.ndim == 1:
        raise InputError(
            "its array is one-dimensional, which is ambiguous. Save array.reshape(1, -1) for one "
            "input, or array.reshape(-1, 1) for many inputs with one feature each."
        )
    if array.ndim != 2 or array.size == 0:
        raise InputError(
            f"its array has shape {array.shape}, and a table is (rows, columns), with at least one "
            "of each. For images, save array.reshape(len(array), -1)."
        )
    require_memory(40 * array.size, "reading it", "Save fewer rows.")
    lines = enumerate(np.ascontiguousarray(array.T), 1)
    return Sheet([_array_column(f"column {at}", line) for at, line in lines], len(array), False)


def _array_column(name: str, line: Any) -> Column:
    if line.dtype.kind in "biuf":
        return Column(name, line.astype(float), np.zeros(len(line), bool))
    if line.dtype.kind not in "USM" or name.startswith("column "):
        raise InputError(f"its array has the type {line.dtype}. Save real numbers.")
    words = np.ones(len(line), bool)
    return Column(name, np.full(len(line), np.nan), words, line.astype(str).tolist(), is_text=True)


def _workbook_rows(content: bytes, options: Options, notices: list[str]) -> list[Row]:
    import openpyxl

    workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    pages = {page.title: page for page in workbook.worksheets}
    for page in pages.values():
        page.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    tables = [
        title
        for title, page in pages.items()
        if page.sheet_state == "visible" and len(pages) > 1 and _has_numbers(page)
    ]
    page = pages[_chosen("sheet", list(pages), tables, options.sheet, notices)]
    mark = options.decimal or "."
    grid = [[_cell_text(value, mark) for value in row] for row in page.iter_rows(values_only=True)]
    rows = [Row(line, cells) for line, cells in enumerate(grid, 1) if any(cells)]
    rows = [row for row in rows if row.line > options.skip_lines]
    width = max((filled_length(row.cells) for row in rows), default=0)
    margin = min((list(map(bool, row.cells)).index(True) for row in rows), default=0)
    return [Row(line, (cells + [""] * width)[margin:width]) for line, cells in rows]


def _has_numbers(page: Any) -> bool:
    rows = page.iter_rows(max_row=100, values_only=True)
    return any(is_number(_cell_text(value, ".")) for row in rows for value in row)


def _cell_text(value: Any, mark: str) -> str:
    text = "" if value is None else str(value)
    if not isinstance(value, float):
        return text
    # The extra zero keeps a stored 1.234 from being read as a thousand.
    return text.replace(".", mark) + "0" * (text[-4:-3] == ".")
