"""Files as people save them give the same table as a clean one."""

import csv
import datetime
import io
import pickle
import sys
import tracemalloc
import types
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import psutil
import pytest
from cases import public_table

import widelimit as wl
from widelimit._tables import binary, read_prediction_tables, records
from widelimit._tables.sources import read_sheet

VALUES = [[1.5, -20.0], [0.25, 1234.5], [3.0, 7.0]]
CLEAN = "size,mass\n1.5,-20\n0.25,1234.5\n3,7\n"

WITH_NAMES = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and tabs": CLEAN.replace(",", "\t").replace(".", ","),
    "decimal commas and spaces": CLEAN.replace(",", " ").replace(".", ","),
    "quoted decimal commas": 'size,mass\n"1,5",-20\n"0,25","1234,5"\n3,7',
    "thousands commas": 'size,mass\n1.5,−20\n0.25,"1,234.5"\n3,7',
    "thousands points": "size;mass\n1,5;-20\n0,25;1.234,5\n3;7",
    "thousands spaces": "size;mass\n1,5;-20\n0,25;1\xa0234,5\n3;7",
    "aligned": "  size    mass\n  1.5    -20\n  0.25  1234.5 \n  3        7\n",
    "tabs and spaces": "size\tmass\n1.5   -20\n0.25\t\t1234.5\n3 7\n",
    "aligned with names": (
        "city      size  mass\nNew York  1.5   -20\nRome 2    0.25  1234.5\nOslo  3  7"
    ),
    "padded": CLEAN.replace(",", " , "),
    "quoted": '"size", "mass"\n"1.5", "-20"\n"0.25" ,"1234.5"\n"3","7"',
    "trailing separators": CLEAN.replace("\n", ",\n") + ",,\n,,\n",
    "trailing separators in the data": "size,mass\n1.5,-20,\n0.25,1234.5,\n3,7,\n",
    "trailing separator in the header": CLEAN.replace("mass", "mass,"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n \n"),
    "title": "Results\n" + CLEAN,
    "title with a comma": "Results, March\n\n" + CLEAN,
    "title with a year": "Results, 2024\n\n" + CLEAN,
    "title with a quote": '"Best" results\n' + CLEAN,
    "padded title": "Results,\n,\n" + CLEAN,
    "title and spaces": "Results of run 7\n" + CLEAN.replace(",", " "),
    "details": "Exported,today\nRows,3\n\nx,size,mass\na,1.5,-20\nb,0.25,1234.5\nc,3,7",
    "units": CLEAN.replace("mass\n", "mass\ncm,kg\n"),
    "units and dashes": CLEAN.replace("mass\n", "mass\n-,[kg]\n"),
    "only dashes": CLEAN.replace("mass\n", "mass\n-,-\n"),
    "groups": "body,\n" + CLEAN,
    "totals": "x,size,mass\na,1.5,-20\nb,0.25,1234.5\nc,3,7\nTotal,4.75,1221.5",
    "comments": '# made, "today\n' + CLEAN.replace("3,7", "#9,9\n3,7") + "# end",
    "comments after values": CLEAN.replace("-20", "-20  # checked, twice"),
    "savetxt": "# run 1\n# " + CLEAN,
    "savetxt with spaces": "# " + CLEAN.replace(",", " "),
    "savetxt with other commas": "# size, mass\n1.5 -20\n0.25 1234.5\n3 7",
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "code fence": "```csv\n" + CLEAN + "```",
    "markdown": "| size | mass |\n|---|--:|\n| 1.5 | -20 |\n| 0.25 | 1234.5 |\n| 3 | 7 |",
    "pandas": ",size,mass\n0,1.5,-20\n4,0.25,1234.5\n2,3,7",
    "pandas twice": ",Unnamed: 0,size,mass\n0,0,1.5,-20\n1,1,0.25,1234.5\n2,2,3,7",
    "pandas printed": "   size    mass\n0  1.50   -20.0\n1  0.25  1234.5\n2  3.00     7.0",
    "R csv": '"","size","mass"\n"1",1.5,-20\n"2",0.25,1234.5\n"3",3,7',
    "R table": '"size" "mass"\n"1" 1.5 -20\n"2" 0.25 1234.5\n"3" 3 7',
    "text with breaks": 'size,mass,note\n1.5,-20,"a, ""b""\n# c"\n0.25,1234.5,5" disc\n3,7,x;y',
    "hash labels": "tint,size,mass\n#ff0000,1.5,-20\n#000000,0.25,1234.5\n#abc,3,7",
    "numbered labels": "rank,size,mass\n#1,1.5,-20\n#2,0.25,1234.5\n#3,3,7",
    "dates": "on,size,mass,at\n31.01.2024,1.5,-20,2024_01\n1/2/24,0.25,1234.5,2024_02\n,3,7,9:30",
    "day numbers": "Date,size,mass\n45293,1.5,-20\n45294,0.25,1234.5\n45300,3,7",
}


@pytest.mark.parametrize("text", WITH_NAMES.values(), ids=WITH_NAMES)
def test_text_with_a_header(text, read):
    table = read(text)
    assert (table.columns, table.values.tolist()) == (("size", "mass"), VALUES)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-20\n.25,1234.5\n3,7",
        "1,5;-20\n0,25;1234,5\n3;7",
        "1.5e0 -2e1\n2.5E-1 +1234.5\n3. 7",
        "My data\n1.5,-20\n.25,1234.5\n3,7",
        "My data,\n1.5,-20\n.25,1234.5\n3,7",
        "My data,\nby me,\n1.5,-20\n.25,1234.5\n3,7",
        "Data of the first run\n1.5 -20\n.25 1234.5\n3 7",
        "1.5,-20,Iris setosa\n.25,1234.5,Iris setosa\n3,7,Iris virginica",
        ",0,1\n0,1.5,-20\n1,.25,1234.5\n2,3,7",
    ],
)
def test_text_without_names(text, read):
    assert read(text).values.tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("5", [[5]]),
        ("1,1,1", [[1, 1, 1]]),
        ("0,1,2\n3,4,5", [[0, 1, 2], [3, 4, 5]]),
        ("0,1,2\n0.5,1.5,2.5", [[0.5, 1.5, 2.5]]),
        ("1,2\n3,4", [[1, 2], [3, 4]]),
        ("100,200,300\n400,500,600", [[100, 200, 300], [400, 500, 600]]),
        ("x\n1.5\n2", [[1.5], [2]]),
        ("Second run, 3 May\n\n0,0;0,5", [[0, 0.5]]),
        ("body mass\n1.5\n2", [[1.5], [2]]),
        ("Run 1\n\nx\n1.5\n2", [[1.5], [2]]),
        (",x\n0,1.5\n1,2", [[1.5], [2]]),
        ('"x"\n"4" 1.5\n"2" 2', [[1.5], [2]]),
        ("     x\n0  1.5\n1  2.0", [[1.5], [2]]),
        ("     y  body mass\n0  0.3       -0.1\n7 -1.2       -2.4", [[0.3, -0.1], [-1.2, -2.4]]),
        ("    city    x   y\nNew York -1.5 2.0\n    Oslo  1.0 3.0", [[-1.5, 2], [1, 3]]),
        ("Room 101,5\nHall 7,6", [[5], [6]]),
        ("name x\nAl 1,5\nBo 2,5", [[1.5], [2.5]]),
        ("a,b,2024\n1,2,3", [[1, 2, 3]]),
        ("a;b\n1,234;0,5", [[1.234, 0.5]]),
        ("a;b\n1.234;0,5", [[1234, 0.5]]),
        ('a,b\n"1,234",0.5', [[1234, 0.5]]),
        ("name,x\nRoom 101 102,5\nHall 7 8,6", [[5], [6]]),
    ],
)
def test_small_tables(text, values, read):
    assert read(text).values.tolist() == values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings(encoding, read):
    table = read(CLEAN.replace("size", "Größe (€)").encode(encoding), columns="größe (€),MASS")
    assert (table.columns, table.values.tolist()) == (("Größe (€)", "mass"), VALUES)


@pytest.mark.parametrize(("name", "encoding"), [("длина", "cp1251"), ("長さ表", "cp932")])
def test_other_code_pages_keep_their_numbers(name, encoding, read):
    content = CLEAN.replace("size", name).encode(encoding)
    assert read(content).values.tolist() == VALUES
    assert "--encoding" in read(content).notices[0]
    assert read(content, encoding=encoding).columns == (name, "mass")


def workbook(**sheets):
    book, stream = openpyxl.Workbook(write_only=True), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def test_workbooks(read):
    day = datetime.date(2024, 1, 31)
    rows = [[None, "Title"], [], [None, "on", "size", "mass"], *([None, day, *v] for v in VALUES)]
    table = read(workbook(notes=[["Read me"]], data=rows))
    assert (table.columns, table.values.tolist()) == (("size", "mass"), VALUES)
    assert read(workbook(data=[[1.234, "0,5"]])).values.tolist() == [[1.234, 0.5]]
    assert read(workbook(data=[[1.234, 0.5]]), decimal=",").values.tolist() == [[1.234, 0.5]]
    two = workbook(first=[[1]], second=VALUES)
    assert read(two, sheet="Second").values.tolist() == VALUES
    with pytest.raises(wl.InputError, match=r"'first', 'second'.*--sheet"):
        read(two)


def test_arrays(read):
    array = np.array(VALUES)
    assert read(saved(np.save, np.asfortranarray(array, ">f4"))).values.tolist() == VALUES
    assert read(saved(np.savez_compressed, x=array, y=[1, 2, 3])).values.tolist() == VALUES
    assert read(saved(np.savez, x=array.T, z=array), sheet="z").values.tolist() == VALUES
    fields = np.rec.fromarrays([list("abc"), *array.T], names="name,size,mass")
    assert read(saved(np.save, fields)).columns == ("size", "mass")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(np.save, np.array([[{}]])), "pickled"),
        (saved(np.savez, x=np.array([[{}]])), "pickled"),
        (pickle.dumps(VALUES), "a pickle"),
        (saved(np.save, np.ones(3)), r"reshape\(-1, 1\)"),
        (saved(np.save, np.ones((2, 3, 3, 1))), "images"),
        (saved(np.save, np.ones((2, 2), complex)), "complex128"),
        (saved(np.save, np.array([[1, np.nan], [1, 1]])), "row 1, column 2 is missing"),
        (saved(np.save, np.ones((9, 9)))[:-5], "damaged"),
        (saved(np.savez, a=np.eye(2), b=np.eye(2)), "--sheet"),
        (workbook(data=VALUES)[:-50], "damaged"),
        (b"\xd0\xcf\x11\xe0...", r"\.xls "),
        (CLEAN.encode("utf-16-le"), "--encoding utf-16-le"),
        (b"[[1, 2], [3, 4]]", "JSON"),
        (b"", "no rows"),
        (b"a,b\n", "only a header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_refused(content, message, read):
    with pytest.raises(wl.InputError, match=message):
        read(content)


def test_sources(tmp_path, monkeypatch):
    (tmp_path / "données.XLSX").write_text(CLEAN)
    assert np.asarray(wl.read_table(tmp_path / "données.XLSX")).tolist() == VALUES
    assert wl.read_table(io.StringIO(CLEAN)).values.tolist() == VALUES
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("utf-16"))))
    assert wl.read_table("-").values.tolist() == VALUES
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(wl.InputError, match=f"{path.name}: .*Check the path"):
            wl.read_table(path)


@pytest.mark.parametrize(
    ("name", "shape", "first", "notice"),
    [
        ("iris.csv", (150, 4), 5.1, "1 text or date column"),
        ("wine.csv", (178, 14), 14.23, "dominated by 'column 13'"),
        ("winequality-red.csv", (1599, 12), 7.4, "dominated by 'total sulfur dioxide'"),
        ("penguins.csv", (342, 5), 39.1, "'species', 'island', 'sex'"),
        ("penguins_raw.csv", (330, 7), 2, "Dropped 14 rows"),
        ("breast-cancer-wisconsin.data", (683, 11), 1000025, "'column 1' looks like an id"),
    ],
)
def test_public_tables(name, shape, first, notice):
    table = wl.read_table(public_table(name), drop_missing=True)
    assert (table.values.shape, table.values[0, 0]) == (shape, first)
    assert notice in " ".join(table.notices)


def rewritten(content, old, new):
    """The workbook with `new` for `old`, in the names and the contents of its parts."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(stream, "w") as target:
        for name in source.namelist():
            target.writestr(name.replace(old, new), source.read(name).decode().replace(old, new))
    return stream.getvalue()


def test_workbooks_from_other_programs(read):
    content = workbook(data=VALUES)
    assert read(rewritten(content, "workbook.xml", "workbook2.xml")).values.tolist() == VALUES
    usual = "schemas.openxmlformats.org/officeDocument/2006"
    with pytest.raises(wl.InputError, match="Strict Open XML"):
        read(rewritten(content, usual, "purl.oclc.org/ooxml/officeDocument"))
    with pytest.raises(wl.InputError, match=r"zip archive, but not \.xlsx"):
        read(rewritten(content, "spreadsheetml", "wordprocessingml"))


def test_formulas_without_a_saved_value(read):
    content = workbook(data=[["a", "b"], [1, 2], ["=A2", "=B2"], [5, 6]])
    with pytest.raises(wl.InputError, match=r"row 2 .*formula with no saved value"):
        read(content)
    assert read(content, drop_missing=True).rows.tolist() == [1, 3]
    table = read(workbook(data=[[1, "=A1"], [2, "=A2"]]))
    assert table.values.tolist() == [[1], [2]]
    assert "no saved value for 2 formulas, from cell B1" in table.notices[0]


def test_labels_and_empty_rows_in_workbooks(read):
    content = workbook(data=[["y", "x"], [1.125, 1], [], [2, 3]])
    tables = read_prediction_tables(*map(io.BytesIO, [content] * 2), "y", task="classification")
    assert (tables.targets.tolist(), tables.test_rows.tolist()) == (["1.125", "2"], [1, 3])
    assert read(workbook(data=[["#rain", 1], ["sun", 2]])).values.tolist() == [[1], [2]]


def test_an_array_with_many_fields(read):
    fields = np.ones(2, [(f"measurement {index}", float) for index in range(500)])
    assert read(saved(np.save, fields)).values.shape == (2, 500)
    assert read(saved(np.savez, x=fields)).values.shape == (2, 500)


@pytest.mark.parametrize("gap", [",", " "])
def test_a_long_cell(gap, read):
    limit = csv.field_size_limit()
    text = f'a,note\n1,"{"x," * 70_000}"\n2,short'.replace(",", gap)
    assert read(text).values.tolist() == [[1], [2]]
    assert csv.field_size_limit() == limit == 131_072


LARGE = {
    "narrow": lambda: b"x\n" + b"12\n" * 20_000,
    "wide": lambda: (b"12," * 3000 + b"12\n") * 2,
    "long cells": lambda: ("x,y\n" + f"1,{'text' * 500}😀\n" * 500).encode(),
    "array": lambda: saved(np.save, np.ones((5000, 20), np.int8)),
    "parquet": lambda: pd.DataFrame({"x": range(20_000), "s": "text"}).to_parquet(),
    "stray cell": lambda: workbook(data=[["a", "b", *[None] * 16_381, "c"], *[[1, 2]] * 2000]),
}


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_the_memory_check_covers_the_peak(make, read, monkeypatch):
    content, asked = make(), []
    read(CLEAN)  # Imports are not counted.
    for module in (records, binary):
        monkeypatch.setattr(module, "require_memory", lambda size, *_: asked.append(size))
    tracemalloc.start()
    try:
        read(content, standardize=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < max(asked) < 30e6


@pytest.mark.parametrize("text", ["1\n" * 500_000, "1," * 100_000], ids=["narrow", "wide"])
def test_a_small_file_of_many_cells_is_refused_without_memory(text, read, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=10**8))
    with pytest.raises(wl.ResourceError, match="reading it would need"):
        read(text)


def test_a_table_of_many_blocks():
    rows = [[f"{k}.5", f"é{k}", str(k)] for k in range(12_000)]
    rows[5000][0], rows[9000][0], rows[11_000][2] = "NA", "−1.5", ""
    lines = [",".join(row).removesuffix(",") for row in rows]  # One row is short.
    lines[7000] += ",,"
    text = "x,name,k\n" + "\n".join(lines)
    x, name, k = read_sheet(io.StringIO(text), records.Options()).columns
    expected = np.arange(12_000) + 0.5
    expected[[5000, 9000]] = np.nan, -1.5
    np.testing.assert_array_equal(x.values, expected)
    assert np.flatnonzero(k.missing).tolist() == [11_000] and name.is_text
    assert list(map(list, zip(x.cells, name.cells, k.cells, strict=True))) == rows
    assert (name.cell(0), name.cell(np.intp(8191))) == ("é0", "é8191")
    with pytest.raises(wl.InputError, match=r"row 10001 \(line 10002\), column 'x' has 'oops'"):
        wl.read_table(io.StringIO(text.replace("10000.5", "oops")))
