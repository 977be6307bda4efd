"""Reads a Parquet file into the columns that the same table gives in CSV."""

import base64
import collections
import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from widelimit._support.errors import InputError, import_extra
from widelimit._support.memory import available_memory, require_memory
from widelimit._tables.records import Column, Sheet, column_name, listed, quoted

# These match the start of Arrow's name for a type.
_NUMBER = re.compile(r"u?int\d|halffloat|float|double|decimal|duration")
_TEXT = re.compile(r"(dictionary<values=)?(large_)?string|bool|null|date|time")


def read_parquet(sheet: Sheet, content: bytes) -> None:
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
        name = column_name(field.name) or f"column {position}"
        columns.append(_column(name, field, (each[field.name] for each in batches), rows))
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


def _column(name: str, field: Any, parts: Iterable[Any], rows: int) -> Column:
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
