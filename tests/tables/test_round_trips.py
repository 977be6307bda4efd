import csv
import io
import os
import stat

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import widelimit as wl
from widelimit._support.files import atomic_output
from widelimit._tables import write_csv

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
numbers = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-9999, 9999).map(
    lambda whole: whole / 1000
)
tables = arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=6), elements=numbers)


def written(rows, header=None):
    stream = io.StringIO()
    write_csv(stream, rows, header)
    return stream.getvalue()


@settings(max_examples=100)
@given(tables, st.data())
def test_what_is_written_is_read_back_exactly(read, values, data):
    name = st.from_regex(r'x[a-zé長,;"|0-9]{0,5}', fullmatch=True)
    width = values.shape[1]
    names = data.draw(st.none() | st.lists(name, min_size=width, max_size=width, unique=True))
    table = read(written(values, names))
    assert table.values.tolist() == values.tolist()
    assert names is None or table.columns == tuple(names)


@settings(max_examples=200)
@given(
    tables,
    st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", "|."]),
    st.sampled_from(["", "Title\n", "Second run, 3 May\n\n", "# a comment\n"]),
    st.sampled_from(["none", "names", "labels", "index"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["{}", " {} ", '"{}"']),
)
def test_dialects_agree(read, values, marks, title, style, line_end, encoding, padding):
    delimiter, decimal = marks
    # A space cannot show the empty name of an index.
    assume((delimiter, style) != (" ", "index"))
    values = np.hstack([values, np.full((len(values), 1), 0.5)])  # Shows the decimal mark.
    rows = [[repr(value).replace(".", decimal) for value in row] for row in values.tolist()]
    if style != "none":
        rows.insert(0, [f"é{index}" for index in range(values.shape[1])])
    if style == "labels":
        rows = [[*row, "kind"] for row in rows]
    if style == "index":
        rows = [[str(index - 1) if index else "", *row] for index, row in enumerate(rows)]
    text = title + line_end.join(delimiter.join(map(padding.format, row)) for row in rows)
    assert read(text.encode(encoding)).values.tolist() == values.tolist()


@given(tables, st.sampled_from(" ,\t;"), st.sampled_from(["", "made by a test\nof two lines"]))
def test_savetxt(read, values, delimiter, header):
    stream = io.BytesIO()
    np.savetxt(stream, values, delimiter=delimiter, header=header, footer=header)
    assert read(stream.getvalue()).values.tolist() == values.tolist()


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*'012,,;. \t\n\n\n"#-a|²', "NA", "1.5", "Total"]), max_size=25))
def test_any_text_gives_finite_numbers_or_a_message(read, pieces):
    try:
        table = read("".join(pieces), drop_missing=True, standardize=True)
    except wl.InputError as error:
        assert str(error).startswith("Cannot use the stream: ")
    else:
        assert table.values.size and np.isfinite(table.values).all()


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_text_cannot_become_a_formula(text):
    header, row = csv.reader(io.StringIO(written([[np.str_(text)]], [text]), newline=""))
    assert header == row
    assert row[0].startswith("'") and row[0].replace("'", "") == text


def test_numbers_and_plain_text_are_written_as_they_are():
    row = [-1, np.float64(-0.1), np.float32(0.5), "-3", "a-b", "x, y", 1e-300]
    assert written([row]) == '-1,-0.1,0.5,-3,a-b,"x, y",1e-300\n'
    assert written([["a;=1"]]) == "a;'=1\n"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_output(path) as stream:
        stream.write("new")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@posix_only
def test_permissions_and_links_survive(tmp_path):
    path, link, usual = tmp_path / "out", tmp_path / "link", tmp_path / "usual"
    link.symlink_to(path)
    usual.touch()
    with atomic_output(link) as stream:
        stream.write("é")
    assert (path.read_bytes(), path.stat().st_mode) == ("é".encode(), usual.stat().st_mode)
    path.chmod(0o640)
    with atomic_output(link, "wb") as stream:
        stream.write(b"2")
    assert link.is_symlink()
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"2", 0o640)


@posix_only
def test_open_streams_are_written_directly(tmp_path):
    path = tmp_path / "log"
    with path.open("a") as log:
        print("before", file=log, flush=True)
        with atomic_output(f"/dev/fd/{log.fileno()}") as stream:
            stream.write("after")
    assert path.read_text() == "before\nafter"


def test_unwritable_paths(tmp_path):
    for path, message in ((tmp_path / "no" / "out", "folder .*no does not"), (tmp_path, "Cannot")):
        with pytest.raises(wl.InputError, match=message), atomic_output(path):
            pytest.fail("the block must not run")
