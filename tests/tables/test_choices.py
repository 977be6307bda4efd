"""Faulty cells, doubts and the options that settle them, and the choice of rows and columns."""

import numpy as np
import pytest

import widelimit as wl

TABLE = "name,Size,mass,age\na,1,10,5\nb,2,NA,6\nc,3,30,7\nd,4,40,8\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,oops\n5,6", r"row 2 \(line 3\), column 'b' has 'oops'"),
        ("a,b\n1,oops\n3,4\n5,6", r"row 1 \(line 2\), column 'b' has 'oops'"),
        ("a,b,c\nx,y,1\n3,4,5\n5,6,7", r"row 1 \(line 2\), column 'a' has 'x'"),
        ("name,b\nAl,oops\nBo,4\nCy,6", r"row 1 \(line 2\), column 'b' has 'oops'"),
        ("a\noops\n4\n6", r"row 1 \(line 2\), column 'a' has 'oops'"),
        ("1,oops,2\n3,4,5\n5,6,7", "line 1 .* 'oops' in the numeric column 2"),
        ("a,b\n#DIV/0!,2\n3,4\n5,6", "row 1 .* '#DIV/0!'"),
        ("a,b\n1,2\n3,inf", "row 2 .* not a finite number"),
        ("a,b\n1,2\n3,1_000\n4,5", "row 2 .* '1_000'"),
        ("a,b\n1,(2)\n3,(4)\n4,5", r"row 1 .* '\(2\)'"),
        ("a;b\n1,5;1\n2,5;1\n3.5;1", "row 3 .* decimal mark"),
        ("a,b\n1,2\n3,4,5\n6,7", "line 3 has 3 cells"),
        ("a b c\n1 2 3\n4 5\n6 7 8", "line 3 has 2 cells"),
        ("a,b\n1,5,2,5\n3,5,4,5", "2 names.* 4 cells"),
        ("a,b\n1,2,3\n1,5,6", "2 names.* 3 cells"),
        ('a,b\n1,"x\n2,y\n3,z', "opens on line 2"),
        ("a,b\n1,\n,2", "would leave no rows"),
    ],
)
def test_faults_are_named_even_when_rows_may_be_dropped(text, message, read):
    with pytest.raises(wl.InputError, match=message):
        read(text, drop_missing=True)


@pytest.mark.parametrize("gap", ["", " ", "NA", "NaN", "?", "n/a", "#N/A", "null"])
@pytest.mark.parametrize("header", ["", "a,b\n"])
@pytest.mark.parametrize("row", ["{},2.5", "2.5,{}", "{0},NA"])
def test_a_missing_cell_in_the_first_row(gap, header, row, read):
    text = header + row.format(gap) + "\n3.5,4\n5,6"
    with pytest.raises(wl.InputError, match=r"row 1 .* is missing.*--drop-missing"):
        read(text)
    table = read(text, drop_missing=True)
    assert (table.values.tolist(), table.rows.tolist()) == ([[3.5, 4], [5, 6]], [2, 3])
    assert "Dropped 1 row of 3" in table.notices[-1]


def test_a_gap_in_aligned_text_must_be_written(read):
    text = "  a    b  c\n1.5  2.5  3\n4.5   {}  5\n6.5  7.5  8"
    with pytest.raises(wl.InputError, match=r"line 3 has 2 cells.*write NA"):
        read(text.format("  "))
    assert read(text.format("NA"), drop_missing=True).rows.tolist() == [1, 3]


def test_skipped_lines_are_reported(read):
    notices = read("First, run\na,b\n#1,2\n3,4\n5,6").notices
    assert "from line 1: 'First" in notices[0]
    assert notices[1] == "Skipped 1 comment (#), from line 3."


def test_an_empty_cell_in_a_single_column_is_missing(read):
    with pytest.raises(wl.InputError, match=r"row 2 .* is missing"):
        read('x\n1\n""\n3')


@pytest.mark.parametrize(
    ("text", "flag", "options", "values"),
    [
        ("x\n1,5\n2,25", "--decimal", {"decimal": ","}, [[1.5], [2.25]]),
        ("x\n1,5\n2,25", "--skip-lines 1", {"skip_lines": 1}, [[1, 5], [2, 25]]),
        ("1,05\n2,25", "--delimiter", {"delimiter": ","}, [[1, 5], [2, 25]]),
        ("a\tb\n1,234\t5", "--decimal", {"decimal": "."}, [[1234, 5]]),
        ("a\tb\n1,234\t5", "--decimal", {"decimal": ","}, [[1.234, 5]]),
        ("land,2020,2021\nx,1,2", "--header", {"header": True}, [[1, 2]]),
        ("2020,2021\n1,2", "--no-header", {"header": False}, [[2020, 2021], [1, 2]]),
        ("id,400,410\n7,1,2", "--header", {"header": True}, [[7, 1, 2]]),
        ("a:b\n1:2", "--delimiter", {"delimiter": ":"}, [[1, 2]]),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(text, flag, options, values, read):
    with pytest.raises(wl.InputError, match=flag):
        read(text)
    assert read(text, **options).values.tolist() == values


@pytest.mark.parametrize("columns", ["AGE, size", ["age", "SIZE"], [4, 2], "4,2", np.array([4, 2])])
def test_columns_by_name_or_position(columns, read):
    table = read(TABLE, columns=columns)
    assert (table.columns, table.values[0].tolist(), table.notices) == (("age", "Size"), [5, 1], ())


def test_ranges_and_names_with_commas(read):
    assert read(TABLE, columns="2-4", rows=1).values.tolist() == [[1, 10, 5]]
    assert read('"a, b",c\n1,2', columns="A, B").values.tolist() == [[1]]


@pytest.mark.parametrize(
    ("rows", "kept"),
    [(1, [1]), ("1", [1]), ("3-4", [3, 4]), ("3-", [3, 4]), (range(1, 9, 2), [1, 3]), (3, [1, 3])],
)
def test_rows(rows, kept, read):
    table = read(TABLE, rows=rows, drop_missing=True)
    assert table.values[:, 0].tolist() == table.rows.tolist() == kept
    assert any("of 4" in notice and "--rows" in notice for notice in table.notices)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "mas"}, "Did you mean 'mass'"),
        ({"columns": "name"}, "'name' holds text"),
        ({"columns": 0}, "from 1 to 4"),
        ({"columns": "2-9"}, "from 1 to 4"),
        ({"columns": []}, "at least one"),
        ({"rows": 0}, "at least 1"),
        ({"rows": "-2"}, "count such as"),
        ({"rows": "7-9"}, "from 1 to 4"),
        ({"rows": range(3)}, "from 1 to 4"),
        ({"header": 0}, "skip_lines"),
        ({"decimal": ";"}, "decimal must be"),
        ({"delimiter": "ab"}, "one character"),
        ({"encoding": "klingon"}, "--encoding klingon"),
    ],
)
def test_bad_options(options, message, read):
    with pytest.raises(wl.InputError, match=message):
        read(TABLE, **options)


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_standardize(scale, read):
    text = "a,b,c\n" + "\n".join(f"{k * scale},0.1,{2**52 + k}" for k in (-1, 0, 1))
    table = read(text, standardize=True)
    expected = np.sqrt(1.5) * np.array([[-1, 0, -1], [0, 0, 0], [1, 0, 1]])
    np.testing.assert_allclose(table.values, expected, rtol=0, atol=1e-15)
    assert table.notices == ("Standardising set 1 constant column to 0: 'b'.",)


def test_notices_of_scale(read, rng):
    def notices(values, **options):
        lines = (",".join(map(str, row)) for row in values)
        return " ".join(read("a,b,c\n" + "\n".join(lines), **options).notices)

    values = rng.normal(size=(30, 3))
    assert notices(values) == ""
    assert "dominated by 'b'" in notices(values * [1, 50, 1])
    assert notices(values * [1, 50, 1], standardize=True) == ""
    values[:, 0] = np.arange(30)
    assert "'a' looks like an id" in notices(values, standardize=True)


@pytest.mark.parametrize("scale", [2.0**-1000, 1, 2.0**1000])
def test_a_column_that_varies_only_by_rounding_is_constant(scale, read):
    steps = (np.diff(np.arange(13) * 0.1) * scale).tolist()
    table = read("a,b\n" + "\n".join(f"{k % 2},{v}" for k, v in enumerate(steps)), standardize=True)
    assert table.values.tolist() == [[-1, 0], [1, 0]] * 6
    assert table.notices == ("Standardising set 1 constant column to 0: 'b'.",)


@pytest.mark.parametrize(
    "text", ['a,b\n1,"6\\""\n2,"nut"\n3,"cap"', 'a\tb\n1\t"lid\n2\t3"\n3\tcap']
)
def test_lines_that_quotation_marks_join_are_reported(text, read):
    assert "Joined 1 line" in read(text).notices[0]
    assert 'quotation mark (") opens on line 2' in read(text).notices[0]


@pytest.mark.parametrize("header", ["", "tag,a,b\n"])
@pytest.mark.parametrize("gap", [",", "\t", " "])
@pytest.mark.parametrize("other", ["sun", '"#fog"'])
def test_a_hash_in_quotes_starts_a_label(header, gap, other, read):
    text = f'{header}"#rain",1,2\n{other},3,4\n"# snow",5,6'.replace(",", gap)
    assert read(text).values.tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("header", ["", "tag,a,b\n"])
def test_a_hash_starts_a_label_in_a_row_of_the_tables_shape(header, read):
    assert read(f"{header}#rain,1,2\nsun,3,4").values.tolist() == [[1, 2], [3, 4]]
    assert read(f"{header}#rain,1,2\n#fog,3,4").values.tolist() == [[1, 2], [3, 4]]
    table = read(f"# run,7,8\n{header}sun,3,4\n#sun,1,2\n#,5,6\n# fog,7,8\n# a, b, c")
    assert table.values.tolist() == [[3, 4], [1, 2], [5, 6], [7, 8]]
    assert all(x in " ".join(table.notices) for x in ("3 lines with # as data", "1 comment"))
    with pytest.raises(wl.InputError, match=r"row 2 .* is missing"):
        read(f"{header}sun,3,4\n# fog,NA,NA\nsun,5,6")
