"""Reads the formats that are not text: .npy and .npz arrays, .xlsx workbooks and Parquet."""

import base64
import collections
import datetime
import functools
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from widelimit._support.errors import InputError, import_extra
from widelimit._support.memory import available_memory, require_memory
from widelimit._support.phrases import counted
from widelimit._tables import records
from widelimit._tables.layout import lay_out
from widelimit._tables.numerals import STORED, UNSAVED, is_number
from widelimit._tables.records import Column, Options, Row, Sheet, listed, quoted

_WORKBOOK_TYPE = re.compile(rb"(spreadsheetml|ms-excel)\.[\w.]+\.main\+xml")
_TOP_ROWS = 100  # A sheet with no number among these is taken for notes.
# These match the start of Arrow's name for a type.
_NUMBER = re.compile(r"u?int\d|halffloat|float|double|decimal|duration")
_TEXT = re.compile(r"(dictionary<values=)?(large_)?string|bool|null|date|time")


def read_binary(sheet: Sheet, content: bytes) -> None:
    if content.startswith(b"PAR1"):
        return _read_parquet(sheet, content)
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
    records.require_room(3 * sum(size for name, size in sizes.items() if name.endswith(".xml")))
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
        sheet.columns = [_array_column(name, array[name]) for name in fields]
    elif array.ndim == 2 and array.size:
        sheet.columns = [_array_column(f"column {at}", x) for at, x in enumerate(array.T, 1)]
        sheet.has_header = False
    else:
        raise InputError(
            f"its array has shape {array.shape}, and a table has rows and columns. Save "
            "array.reshape(-1, 1) for one feature, (1, -1) for one row, or (rows, -1) for images."
        )


def _array_column(name: str, line: Any) -> Column:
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
    records.require_room(0, len(texts), len(used), 3 * len(texts) * len(used))
    rows = (Row(line, [texts[line].get(at, "") for at in used]) for line in sorted(texts))
    return (row for row in rows if any(map(str.strip, row.cells)))


def _stored_cells(page: Any, options: Options) -> Iterator[Any]:
    rows = page.iter_rows(min_row=options.skip_lines + 1)
    return (cell for row in rows for cell in row if hasattr(cell, "row"))  # Fillers have no place.


def _has_numbers(page: Any) -> bool:
    rows = page.iter_rows(max_row=_TOP_ROWS, values_only=True)
    return any(is_number(_cell_text(value, ".")) for row in rows for value in row)


def _cell_text(value: Any, mark: str) -> str:
    value = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    text = "" if value is None else str(value)
    return text.replace(".", mark) + STORED if isinstance(value, float) else text


def _read_parquet(sheet: Sheet, content: bytes) -> None:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    metadata = parquet.read_metadata(source := arrow.BufferReader(content))
    fields, rows = _fields(metadata.schema.to_arrow_schema(), sheet), metadata.num_rows
    if not rows or not fields:
        raise InputError("it has no rows of data.")
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    size = sum(group.total_byte_size for group in groups)
    need = 2 * size + (56 * len(fields) + 100) * rows + 4000 * len(fields)
    require_memory(need, "unpacking it", "Save fewer rows.")
    opened = functools.partial(parquet.ParquetFile, source, page_checksum_verification=True)
    texts = {field.name for field in fields if _TEXT.match(str(field.type))}
    deltas = _delta_sizes(opened(pre_buffer=True), groups, texts)
    # Read as a dictionary, a string takes room only once, however often it is repeated.
    file = opened(read_dictionary=texts - deltas.keys())
    columns, categories = [], _categories(arrow, metadata)
    for position, field in enumerate(fields, 1):
        # Delta encoding does not allow that, and any one string may be as long as its column.
        longest = deltas.get(field.name)
        step = min(rows, 1 + available_memory() // (8 * longest)) if longest else rows
        batches = file.iter_batches(step, columns=[field.name], use_threads=False)
        name = records.column_name(field.name) or f"column {position}"
        columns.append(_parquet_column(name, field, (x[field.name] for x in batches), rows))
        columns[-1].is_text |= field.name in categories
    if any(len(column.values) != rows for column in columns):
        raise ValueError(f"a column does not have the {rows:,} rows that the file records")
    arrow.default_memory_pool().release_unused()
    sheet.columns = columns


def _fields(schema: Any, sheet: Sheet) -> list[Any]:
    """The columns, without the index that pandas stores among them."""
    if twice := [name for name, count in collections.Counter(schema.names).items() if count > 1]:
        raise InputError(f"several columns are named {listed(twice)}. Rename them.")
    recorded = (schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in schema.names if name in recorded or name.startswith("__index_")]
    if index:
        sheet.note(f"Left out the pandas index: {listed(index)}. reset_index() would keep it.")
    return [field for field in schema if field.name not in index]


def _categories(arrow: Any, metadata: Any) -> set[str]:
    """The unordered ones. Parquet has no such type, so only the writer's own schema shows them."""
    written = base64.b64decode((metadata.metadata or {}).get(b"ARROW:schema", b""))
    schema = arrow.ipc.read_schema(arrow.py_buffer(written)) if written else ()
    return {field.name for field in schema if getattr(field.type, "ordered", None) is False}


def _delta_sizes(file: Any, groups: list[Any], names: set[str]) -> dict[str, int]:
    """For those of the named columns that have a delta encoding, their bytes before compression."""
    # Arrow aborts the process when asked for a damaged description of a column. Starting to read
    # with pre_buffer goes through the same descriptions, and raises an error instead.
    next(file.iter_batches(1, columns=list(names), use_threads=False), None)
    sizes = {}
    for at, column in enumerate(file.schema):
        chunks = [group.column(at) for group in groups if column.path in names]
        if any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings):
            sizes[column.path] = max(chunk.total_uncompressed_size for chunk in chunks)
    return sizes


def _parquet_column(name: str, field: Any, parts: Iterable[Any], rows: int) -> Column:
    # An extension type, such as pandas' periods, may be stored as numbers that mean something else.
    kind = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode() or str(field.type)
    if _NUMBER.match(kind):
        return _number_column(name, list(parts))
    if _TEXT.match(kind):
        return _text_column(name, parts)
    # It is never unpacked, and stays as a text column so that the others keep their positions.
    doubt = f"column {quoted(name)} has the type {quoted(kind)}. Choose others with --columns."
    return Column.of_text(name, [kind] * rows, doubt)


def _number_column(name: str, parts: list[Any]) -> Column:
    kind = str(parts[0].type)
    if kind.startswith(("float", "decimal")):  # By way of text, a float32 0.1 is 0.1, as in CSV.
        parts = [part.cast("string").cast("double") for part in parts]
    values = np.concatenate([part.to_numpy(zero_copy_only=False) for part in parts])
    values = values / np.timedelta64(1, "s") if "duration" in kind else values.astype(float)
    column = Column(name, values, np.zeros(len(values), bool), stored=True)
    if "int" in kind and (np.abs(values) >= 2**53).any():  # Rounding would merge class labels.
        column.cells = _text_column(name, parts).cells
    return column


def _text_column(name: str, parts: Iterable[Any]) -> Column:
    cells, size = [], 0
    for part in parts:
        kind = str(part.type)
        if "tz=" in kind:  # In UTC, since Arrow may lack the zone.
            part = part.view(f"timestamp[{part.type.unit}]")
        coded = part if kind.startswith("dictionary") else part.cast("string").dictionary_encode()
        size += 6 * part.nbytes + 400 * len(coded.dictionary)
        require_memory(size, f"unpacking the text in {quoted(name)}", "Save fewer rows.")
        distinct = coded.dictionary.to_pylist()
        if kind == "bool":
            distinct = [text.title() for text in distinct]
        elif kind.startswith("time"):
            distinct = [re.sub(r"\.0+(?!\d)", "", text) for text in distinct]
        codes = coded.indices.cast("int64").fill_null(len(distinct)).to_numpy()
        distinct.append("")
        cells += np.array(distinct, object)[codes].tolist()
    return Column.of_text(name, cells)
