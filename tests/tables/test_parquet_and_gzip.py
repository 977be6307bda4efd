"""Parquet and compressed files give the same table as the plain CSV."""

import datetime
import decimal
import gzip
import io
import sys
import tracemalloc
import types

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import widelimit as wl
from widelimit._tables import read_prediction_tables
from widelimit._tables.records import Options
from widelimit._tables.sources import read_sheet

CSV = b"size,mass\n1.5,-20\n0.25,1234.5\n3,7\n"
VALUES = [[1.5, -20.0], [0.25, 1234.5], [3.0, 7.0]]
FRAME = pd.DataFrame(
    {
        "name": ["wren", None, "", "finch"],
        "double": [0.1, 1 / 3, np.nan, 4e300],
        "single": np.array([0.1, 2.5, 3, 1e-7], np.float32),
        " body  mass": pd.array([1, None, 3, 2**53 + 2], "Int64"),
        "price": [decimal.Decimal(text) for text in ("0.10", "1.15", "-3.00", "4.35")],
        "kind": pd.Categorical(["a", "b", None, "a"]),
        "ringed": [True, False, None, True],
        "day": [datetime.date(2024, 1, 31), None, None, datetime.date(2024, 2, 1)],
        "time": pd.to_datetime(["2024-01-31 09:30:00", None, None, "2024-02-01 10:00:05"]),
        "nothing": [None] * 4,
    }
)


def stored(columns, **options):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream, **options)
    return stream.getvalue()


def npy():
    stream = io.BytesIO()
    np.save(stream, VALUES)
    return stream.getvalue()


PARQUET = stored(dict(zip(("size", "mass"), np.transpose(VALUES), strict=True)))


@pytest.mark.parametrize("options", [{}, {"row_group_size": 3}, {"use_dictionary": False}])
def test_parquet_agrees_with_csv(options, read):
    contents = FRAME.to_parquet(**options), FRAME.to_csv(index=False).encode()
    table, plain = (read(content, drop_missing=True) for content in contents)
    assert table.columns == plain.columns == ("double", "single", "body mass", "price")
    expected = [[0.1, 0.1, 1, 0.1], [4e300, 1e-7, 2**53 + 2, 4.35]]
    assert table.values.tolist() == plain.values.tolist() == expected
    assert (table.rows.tolist(), table.notices) == ([1, 4], plain.notices)
    sheet, text = (read_sheet(io.BytesIO(content), Options()) for content in contents)
    for name in ("name", "kind", "ringed", "day", "time"):
        column, twin = sheet.named(name), text.named(name)
        assert column.is_text and list(column.cells) == list(twin.cells)
        assert column.missing.tolist() == twin.missing.tolist()
    with pytest.raises(wl.InputError, match="row 2, column 'body mass' is missing"):
        read(contents[0])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pd.array([1, None, 2], "Int8"), ["1", "2"]),
        (pd.Categorical([1, None, 2]), ["1", "2"]),
        (pd.array([2**60, None, 2**60 + 1], "Int64"), [str(2**60), str(2**60 + 1)]),
        (["007", None, "7"], ["007", "7"]),
        ([True, None, False], ["True", "False"]),
    ],
)
def test_class_labels(labels, expected):
    content = pd.DataFrame({"x": [0.5, 1.5, 2.5], "y": labels}).to_parquet()
    files = io.BytesIO(content), io.BytesIO(content)
    tables = read_prediction_tables(*files, "y", task="classification", drop_missing=True)
    assert (tables.targets.tolist(), tables.features.tolist()) == (expected, [[0.5], [2.5]])


@pytest.mark.parametrize(("name", "notice"), [(None, "pandas index"), ("id", ": 'id'")])
def test_a_pandas_index_is_left_out(name, notice, read):
    table = read(pd.DataFrame(VALUES, pd.Index([7, 2, 4], name=name), ["a", "b"]).to_parquet())
    assert table.values.tolist() == VALUES and notice in table.notices[0]


def test_other_types_are_named_and_keep_their_positions(read):
    months = pd.period_range("2024-01", periods=2, freq="M")
    others = {"list": [[1], [2]], "a": [{"b": 1}] * 2, "blob": [b"1", b"2"], "month": months}
    content = pd.DataFrame({**others, "a.b": [5, 6]}).to_parquet()
    assert read(content).notices[0].endswith("'list', 'a', 'blob', 'month'.")
    assert read(content, columns=5).values.tolist() == [[5], [6]]
    with pytest.raises(wl.InputError, match="column 'blob' has the type 'binary'"):
        read(content, columns="blob")


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_delta_encoded_strings(encoding):
    content = stored({"s": ["ab", None, "ac"]}, use_dictionary=False, column_encoding=encoding)
    assert read_sheet(io.BytesIO(content), Options()).columns[0].cells == ["ab", "", "ac"]


def test_parquet_without_its_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"\[parquet\]"):
        read(PARQUET)


@pytest.mark.parametrize("content", [CSV, npy(), PARQUET], ids=["csv", "npy", "parquet"])
def test_gzip_on_standard_input(content, monkeypatch):
    members = gzip.compress(content[:20]) + gzip.compress(content[20:])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(members)))
    assert wl.read_table("-").values.tolist() == VALUES


CHECKED = stored({"x": [1.5]}, compression="none", write_statistics=False, write_page_checksum=True)
REFUSED = {
    "cut gzip": (gzip.compress(CSV)[:-3], "damaged"),
    "altered gzip": (gzip.compress(CSV, 0).replace(b"1.5", b"2.5"), "damaged"),
    "gzip twice": (gzip.compress(gzip.compress(CSV)), "twice"),
    "empty gzip": (gzip.compress(b""), "no rows"),
    "cut parquet": (PARQUET[:-9], "damaged"),
    "altered parquet": (CHECKED.replace(np.float64(1.5).tobytes(), bytes(8)), "damaged"),
    # The schema now says that the column has no nulls, which its own description contradicts.
    "altered schema": (stored({"s": ["a", None]}).replace(b"%\2\x18\1s", b"%\0\x18\1s"), "damaged"),
    "empty parquet": (stored({"x": pa.array([], "double")}), "no rows"),
    "one name twice": (stored(pa.table([[1], [2]], names=["x", "x"])), "are named 'x'"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_files_that_are_refused(content, message, read):
    with pytest.raises(wl.InputError, match=message):
        read(content)


def repeated(text, times, **options):
    column = pa.array([text])
    return stored({"s": pa.chunked_array([column] * times), "x": np.ones(times)}, **options)


PACKED = {
    "gzip": lambda: gzip.compress(b"1\n" * 2**19) * 1000,
    "numbers": lambda: stored({"x": np.zeros(10**6, np.int8)}),
    "strings": lambda: repeated(
        "a" * 10**5, 300, use_dictionary=False, column_encoding={"s": "DELTA_BYTE_ARRAY"}
    ),
}


@pytest.mark.parametrize("make", PACKED.values(), ids=PACKED)
def test_a_small_file_that_unpacks_beyond_memory_is_refused(make, read, monkeypatch):
    content = make()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=10**8))
    with pytest.raises(wl.ResourceError, match=r"unpacking .* would need"):
        read(content)


def test_a_repeated_string_takes_its_room_once(read):
    column = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["a" * 10**5])
    content = stored({"s": column, "x": np.ones(1000)}, store_schema=False)
    read(PARQUET)  # Imports are not counted.
    tracemalloc.start()
    try:
        assert read(content).values.shape == (1000, 1)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
