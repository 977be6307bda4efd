"""Reads .npy and .npz arrays, and .xlsx workbooks."""

import functools
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.phrases import counted
from widelimit._tables.cells import Row
from widelimit._tables.layout import lay_out
from widelimit._tables.numerals import STORED, UNSAVED, is_number
from widelimit._tables.records import Column, Options, Sheet, damaged, listed, quoted, require_room

# The header of a .npy file names every field, and NumPy's own limit is passed at about 500.
_load = functools.partial(np.load, allow_pickle=False, max_header_size=2**20)
_WORKBOOK_TYPE = re.compile(rb"(spreadsheetml|ms-excel)\.[\w.]+\.main\+xml")
_DIAGNOSES = {  # By words in NumPy's error.
    "max_header_size": "its array has too many named fields. Save one with two dimensions.",
    "allow_pickle": "it holds pickled objects, which are never loaded. Save array.astype(float).",
}


def read_binary(content: bytes, options: Options, notices: list[str]) -> Sheet:
    try:
        if not content.startswith(b"PK"):
            return _array_sheet(_load(io.BytesIO(content)), notices)
        archive = zipfile.ZipFile(io.BytesIO(content))
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        require_memory(3 * sum(sizes.values()), "unpacking it", "Save fewer rows.")
        if all(name.endswith(".npy") for name in sizes):
            return _array_sheet(_archived_array(content, options.sheet, notices), notices)
        types = "[Content_Types].xml"
        if types not in sizes or not _WORKBOOK_TYPE.search(archive.read(types)):
            raise InputError("it is a zip archive, but not .xlsx or .npz. Unpack it, or save CSV.")
        if "_rels/.rels" in sizes and b"purl.oclc.org/ooxml" in archive.read("_rels/.rels"):
            raise InputError(
                "it is Strict Open XML. Save it as an ordinary .xlsx workbook, or CSV."
            )
        require_room(3 * sum(size for name, size in sizes.items() if name.endswith(".xml")))
        rows = _workbook_rows(content, options, notices)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The parsers raise errors of many kinds on a damaged file.
        known = (
            InputError(message) for words, message in _DIAGNOSES.items() if words in str(error)
        )
        raise next(known, damaged(error)) from error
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
    with _load(io.BytesIO(content)) as archive:
        tables = [name for name in archive.files if sheet is None and archive[name].ndim > 1]
        return archive[_chosen("array", archive.files, tables, sheet, notices)]


def _array_sheet(array: Any, notices: list[str]) -> Sheet:
    fields = array.dtype.names or ()
    width = len(fields) or (array.shape[1] if array.ndim == 2 else 0)
    need = 64 * array.size * max(len(fields), 1) + 1200 * width + 2 * array.nbytes
    require_memory(need, "reading it", "Save fewer rows.")
    if fields and array.ndim == 1 and all(array[name].ndim == 1 for name in fields):
        return Sheet([_column(name, array[name]) for name in fields], len(array), True, notices)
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
    columns = [_column(f"column {at}", line) for at, line in enumerate(array.T, 1)]
    return Sheet(columns, len(array), False, notices)


def _column(name: str, line: Any) -> Column:
    if line.dtype.kind in "biuf":
        return Column(name, line.astype(float), np.zeros(len(line), bool))
    if line.dtype.kind not in "USM" or name.startswith("column "):
        raise InputError(f"its array has the type {line.dtype}. Save real numbers.")
    words = np.ones(len(line), bool)
    return Column(name, np.full(len(line), np.nan), words, line.astype(str).tolist(), is_text=True)


def _pages(content: bytes, *, formulas: bool) -> dict[str, Any]:
    import openpyxl

    workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=not formulas)
    for page in workbook.worksheets:
        page.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    return {page.title: page for page in workbook.worksheets}


def _workbook_rows(content: bytes, options: Options, notices: list[str]) -> Iterator[Row]:
    pages = _pages(content, formulas=False)
    visible = [title for title, page in pages.items() if page.sheet_state == "visible"]
    tables = [title for title in visible if len(pages) > 1 and _has_numbers(pages[title])]
    title = _chosen("sheet", list(pages), tables, options.sheet, notices)
    texts: dict[int, dict[int, str]] = {}  # By row and column, so that distance takes no memory.
    blank = set()
    for cell in _stored_cells(pages[title], options):
        if text := _cell_text(cell.value, options.decimal or "."):
            texts.setdefault(cell.row, {})[cell.column] = text
        elif cell.data_type == "n":  # A formula that gave empty text has another type.
            blank.add((cell.row, cell.column))
    # openpyxl shows either values or formulas, so a second reading tells which blanks are which.
    again = _stored_cells(_pages(content, formulas=True)[title], options) if blank else ()
    unsaved = [cell for cell in again if cell.data_type == "f" and (cell.row, cell.column) in blank]
    for cell in unsaved:
        texts.setdefault(cell.row, {})[cell.column] = UNSAVED
    if unsaved:
        notices.append(
            f"Found no saved value for {counted(len(unsaved), 'formula')}, from cell "
            f"{unsaved[0].coordinate}. Open the workbook in a spreadsheet, and save it again."
        )
    used = sorted({at for cells in texts.values() for at, text in cells.items() if text.strip()})
    # A workbook's cells are also held one by one, which takes three times the room.
    require_room(0, len(texts), len(used), 3 * len(texts) * len(used))
    rows = (Row(line, [texts[line].get(at, "") for at in used]) for line in sorted(texts))
    return (row for row in rows if any(map(str.strip, row.cells)))


def _stored_cells(page: Any, options: Options) -> Iterator[Any]:
    rows = page.iter_rows(min_row=options.skip_lines + 1)
    return (cell for row in rows for cell in row if hasattr(cell, "row"))  # Fillers have no place.


def _has_numbers(page: Any) -> bool:
    rows = page.iter_rows(max_row=100, values_only=True)
    return any(is_number(_cell_text(value, ".")) for row in rows for value in row)


def _cell_text(value: Any, mark: str) -> str:
    text = "" if value is None else str(value)
    return text.replace(".", mark) + STORED if isinstance(value, float) else text
