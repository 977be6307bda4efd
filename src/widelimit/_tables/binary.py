"""Reads .npy and .npz arrays, and .xlsx workbooks."""

import datetime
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
from widelimit._tables.records import Column, Options, Sheet, listed, quoted, require_room

_WORKBOOK_TYPE = re.compile(rb"(spreadsheetml|ms-excel)\.[\w.]+\.main\+xml")


def read_binary(sheet: Sheet, content: bytes) -> None:
    if not content.startswith(b"PK"):
        return _read_array(sheet, _array(io.BytesIO(content)))
    archive = zipfile.ZipFile(io.BytesIO(content))
    sizes = {member.filename: member.file_size for member in archive.infolist()}
    require_memory(3 * sum(sizes.values()), "unpacking it", "Save fewer rows.")
    if all(name.endswith(".npy") for name in sizes):
        arrays = {name.removesuffix(".npy"): archive.open(name) for name in sizes}
        tables = [x for x in arrays if not sheet.options.sheet and _array(arrays[x]).ndim > 1]
        return _read_array(sheet, _array(arrays[_chosen(sheet, "array", [*arrays], tables)]))
    types = "[Content_Types].xml"
    if types not in sizes or not _WORKBOOK_TYPE.search(archive.read(types)):
        raise InputError("it is a zip archive, but not .xlsx or .npz. Unpack it, or save CSV.")
    if "_rels/.rels" in sizes and b"purl.oclc.org/ooxml" in archive.read("_rels/.rels"):
        raise InputError("it is Strict Open XML. Save it as an ordinary .xlsx workbook, or CSV.")
    require_room(3 * sum(size for name, size in sizes.items() if name.endswith(".xml")))
    return lay_out(sheet, _workbook_rows(sheet, content))


def _chosen(sheet: Sheet, kind: str, names: list[str], usable: list[str]) -> str:
    if (wanted := sheet.options.sheet) is not None:
        matches = [name for name in names if name.casefold() == str(wanted).casefold()]
        if not matches:
            raise InputError(f"it has no {kind} {wanted!r}. Give --sheet one of: {listed(names)}.")
        return wanted if wanted in matches else matches[0]
    usable = usable or names
    if len(usable) > 1:
        raise InputError(f"it has several {kind}s: {listed(usable)}. Choose one with --sheet.")
    if len(names) > 1:
        sheet.note(f"Read the {kind} {quoted(usable[0])}, the only table in {listed(names)}.")
    return usable[0]


def _array(stream: Any) -> Any:
    stream.seek(0)
    if re.search(rb"'\|O8?'", stream.read(256)):
        raise InputError("it holds pickled objects, which are never loaded. Save real numbers.")
    stream.seek(0)
    # The header names every field, and NumPy's own limit is passed at about 500.
    array = np.lib.format.read_array(stream, allow_pickle=False, max_header_size=2**20)
    if stream.read(1):
        raise InputError("more follows its first array. Save one array, or several with np.savez.")
    return array


def _read_array(sheet: Sheet, array: Any) -> None:
    fields = array.dtype.names or ()
    width = len(fields) or (array.shape[1] if array.ndim == 2 else 0)
    need = 64 * array.size * max(len(fields), 1) + 1200 * width + 2 * array.nbytes
    require_memory(need, "reading it", "Save fewer rows.")
    if fields and array.size and array.ndim == 1 and all(array[name].ndim == 1 for name in fields):
        sheet.columns = [_column(name, array[name]) for name in fields]
    elif array.ndim == 2 and array.size:
        sheet.columns = [_column(f"column {at}", line) for at, line in enumerate(array.T, 1)]
        sheet.has_header = False
    else:
        raise InputError(
            f"its array has shape {array.shape}, and a table has rows and columns. Save "
            "array.reshape(-1, 1) for one feature, (1, -1) for one row, or (rows, -1) for images."
        )


def _column(name: str, line: Any) -> Column:
    if line.dtype.kind in "biuf":
        return Column(name, line.astype(float), np.zeros(len(line), bool))
    if line.dtype.kind not in "USM" or name.startswith("column "):
        raise InputError(f"its array has the type {line.dtype}. Save real numbers.")
    return Column.of_text(name, line.astype(str).tolist())


def _pages(content: bytes, *, formulas: bool) -> dict[str, Any]:
    import openpyxl

    workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=not formulas)
    for page in workbook.worksheets:
        page.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    return {page.title: page for page in workbook.worksheets}


def _workbook_rows(sheet: Sheet, content: bytes) -> Iterator[Row]:
    pages, options = _pages(content, formulas=False), sheet.options
    visible = [title for title, page in pages.items() if page.sheet_state == "visible"]
    tables = [title for title in visible if len(pages) > 1 and _has_numbers(pages[title])]
    title = _chosen(sheet, "sheet", list(pages), tables)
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
        sheet.note(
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
    value = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    text = "" if value is None else str(value)
    return text.replace(".", mark) + STORED if isinstance(value, float) else text
