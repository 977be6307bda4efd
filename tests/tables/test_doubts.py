"""What is lost or misread if the reader guesses, and the advice that it gives where it cannot."""

import bz2
import datetime
import gzip
import io
import lzma
import re
import shlex
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cases import public_table

import widelimit as wl
from widelimit._tables import read_prediction_tables
from widelimit._tables.prediction import read_table_and_target

ROWS = np.arange(30)
X = np.sin(ROWS).round(2)
Y = ROWS + 0.5


def saved(kind="csv", **columns):
    frame, stream = pd.DataFrame(columns), io.BytesIO()
    getattr(frame, f"to_{kind}")(stream, index=False)
    return stream.getvalue()


def prepared(train, test=None, target="y", encode=True, **options):
    contents = (each.encode() if isinstance(each, str) else each for each in (train, test or train))
    return read_prediction_tables(*map(io.BytesIO, contents), target, encode=encode, **options)


def advice(train, test=None, **options):
    """Each flag that the error names with a value, as keywords."""
    with pytest.raises(wl.InputError) as caught:
        prepared(train, test, **options)
    flags = re.findall(r"--(missing|categories|decimal|task) ('.*?'|\w+|[.,])", str(caught.value))
    return [{flag: shlex.split(value)[0]} for flag, value in flags]


def cycle(*labels):
    return [labels[row % len(labels)] for row in ROWS]


@pytest.mark.parametrize("kind", ["csv", "excel"])
@pytest.mark.parametrize("label", ["NA", "null", "N/A"])
@pytest.mark.parametrize("x", [X, ["NA", *X[1:]]], ids=["no gaps", "gaps"])
def test_a_class_that_could_be_a_gap_is_asked_about(kind, label, x):
    table = saved(kind, x=x, y=cycle("EU", label, "AS"))
    gap, klass = (prepared(table, **each) for each in advice(table))
    assert gap.targets.tolist() == gap.test_targets.tolist() == ["EU", "AS"] * 10
    assert klass.targets.tolist() == klass.test_targets.tolist() == cycle("EU", label, "AS")


@pytest.mark.parametrize(
    ("kind", "label"),
    [(kind, label) for kind in ("csv", "excel", "parquet") for label in ("None", "-")]
    + [("parquet", label) for label in ("NA", "null", "?")],
)
def test_a_label_that_is_no_gap_is_a_class(kind, label):
    tables = prepared(saved(kind, x=X, y=cycle("a", label, None)))
    assert tables.targets.tolist() == tables.test_targets.tolist() == ["a", label] * 10


@pytest.mark.parametrize("kind", ["csv", "excel", "parquet"])
@pytest.mark.parametrize("label", ["NA", "None", "null", "-"])
def test_such_a_category_differs_from_a_gap(kind, label):
    tables = prepared(saved(kind, region=cycle("EU", label, None), y=Y))
    assert len(np.unique(tables.features, axis=0)) == 3
    assert tables.test_features.tolist() == tables.features.tolist()


def test_a_rare_spelling_that_the_numbers_use_too_is_a_gap():
    table = saved(x=["NA", *X[1:]], y=[*cycle("a", "b")[:-2], "NA", "NA"])
    assert set(prepared(table).targets) == {"a", "b"}
    assert set(prepared(table, missing="").targets) == {"a", "b", "NA"}


def test_drop_missing_drops_a_rare_na_among_categories_and_asks_about_a_common_one():
    assert (
        len(prepared(saved(a=["NA", *cycle("u", "v")[1:]], y=Y), drop_missing=True).targets) == 29
    )
    table = saved(a=cycle("u", "v", "NA"), y=Y)
    answers = advice(table, drop_missing=True)
    assert [len(prepared(table, drop_missing=True, **x).targets) for x in answers] == [20, 30]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_missing_names_words_and_numbers(kind, read):
    table = read(saved(kind, x=[1.5, -999, 2, 0]), missing=-999, drop_missing=True)
    assert table.values.tolist() == [[1.5], [2], [0]]
    tables = prepared(saved(kind, x=X, y=cycle("a", "b", "lost")), missing="-999, lost")
    assert tables.targets.tolist() == tables.test_targets.tolist() == ["a", "b"] * 10


GRADES = saved(grade=cycle("Good", "Average", "#top"), x=X, y=Y)


@pytest.mark.parametrize("header", ["", "grade,x\n"])
@pytest.mark.parametrize(
    "rows",
    [
        "Good,\nGood,1\nGood,0.2",
        "Good\nGood,1\nGood,0.2",
        "Good,\nAverage,",
        "#top,",
        "Good,0.1\nGood,0.3\nAverage,0.2",
        "#top,0.5\nGood,1\n#top,NA",
        "#top,0.5\n#top,1",
        "-,-\nGood,1",
        "new,\nGood,1",
    ],
)
def test_no_test_row_is_lost(header, rows):
    tables, lines = prepared(GRADES, header + rows), rows.splitlines()
    assert tables.test_rows.tolist() == list(range(1, len(lines) + 1))
    full = "grade,x,y\n" + "".join(f"{line}{',' * (2 - line.count(','))}1\n" for line in lines)
    assert tables.test_features.tolist() == prepared(GRADES, full).test_features.tolist()


def test_a_test_table_keeps_first_rows_that_would_be_names_and_its_empty_columns():
    train = "".join(f"{row}.5,{row % 7},{row % 4}.5,{row}.25\n" for row in ROWS)
    assert len(prepared(train, "0,1,2\n0.5,0.5,1.5", target=4).test_features) == 2
    tables = prepared(train, "2.5,,1.5,7.5", target=4)
    assert (tables.test_targets.tolist(), tables.columns) == (
        [7.5],
        prepared(train, target=4).columns,
    )


@pytest.mark.parametrize(
    ("last", "kept"), [("Total,9", 3), ("Average,3", 3), ("Average,7", 4), ("Total,1", 4)]
)
def test_a_last_row_goes_only_if_it_sums_up_the_others(last, kept, read):
    assert len(read(f"name,x\na,1\nb,2\nc,6\n{last}").values) == kept


@pytest.mark.parametrize(("last", "kept"), [("2,7.33", 3), ("2,9", 4), ("2,7", 4), ("6,22", 4)])
def test_a_row_labelled_average_must_meet_every_mean(last, kept):
    table = f"grade,x,z,y\nA,1,2,1.5\nB,2,9,2.5\nC,3,11,3.5\nAverage,{last},NA"
    assert len(prepared(table.replace("Average", "D"), table).test_rows) == kept


@pytest.mark.parametrize("name", ["Reynolds number", "index", "No.", "sensor_id", "ID"])
def test_a_name_alone_drops_no_column(name):
    assert name in prepared(saved(**{name: 900 + 37 * ROWS}, x=X, y=Y)).columns


def coded(rng, name):
    codes, which = rng.choice(900, 20, replace=False) + 100, np.arange(160) % 20
    x = rng.normal(size=160)
    return saved(**{name: codes[which]}, x=x, y=rng.normal(size=20)[which] + 3 * x)


@pytest.mark.parametrize(("name", "features"), [("store_id", 20), ("store", 21)])
def test_codes_that_repeat_are_categories(name, features, rng):
    table = coded(rng, name)
    assert prepared(table).columns.count(name) == features
    assert "--categories ''" in " ".join(prepared(table).notices)
    assert prepared(table, categories="").columns.count(name) == 1
    assert prepared(table, categories=name).columns.count(name) == 20


@pytest.mark.parametrize(
    "law", [np.negative, np.square, np.sqrt, lambda x: np.sin(x / 3), lambda x: x > 9]
)
def test_whole_quantities_stay_quantities(law, rng):
    dose = np.arange(200) % 20
    table = saved(dose=dose, y=law(dose) + 0.1 * rng.normal(size=200))
    assert prepared(table).columns == ("dose",)


@pytest.mark.parametrize("rows", [150, 400, 800])
def test_pixels_stay_quantities(rows, rng):
    digits = pytest.importorskip("sklearn.datasets").load_digits(as_frame=True).frame
    digits = digits.iloc[rng.permutation(len(digits))[:rows]]
    assert len(prepared(saved(**digits), target="target").columns) == 64


def test_a_column_that_is_mostly_zero_is_no_code_for_differing_there(rng):
    ink = np.where(np.arange(600) < 120, rng.integers(1, 30, 600), 0)
    labels = np.where(rng.random(600) < np.where(ink, 0.5, 0.01), "lit", "dark")
    assert prepared(saved(ink=ink, y=labels)).columns == ("ink",)


def test_a_target_of_codes_is_asked_about_and_one_of_counts_is_not(rng):
    which = np.arange(240) % 12
    a, b = np.array([np.cos(which / 2), np.sin(which / 2)]) + 0.1 * rng.normal(size=(2, 240))
    table = saved(a=a, b=b, y=rng.permutation(12)[which])
    assert [prepared(table, **x).task for x in advice(table)] == ["classification", "regression"]
    counts = prepared(saved(a=a, b=b, y=which))
    assert counts.task == "regression" and "--task classification" in counts.notices[0]
    assert read_table_and_target(io.BytesIO(table), "y", categories="y")[1].dtype == object


@pytest.mark.parametrize(
    "form", ["${:,.2f}", "{:.2f} €", "USD {:.2f}", "{:.2f}%", "{:.2f} kg", "{:.2f}°C", "£{:.2f}"]
)
def test_amounts_are_numbers(form, read):
    values = 107.25 * ROWS - 300
    cells = [form.format(value) for value in values]
    table = saved(x=cells, y=cells)
    tables = prepared(table, encode=False)
    assert tables.task == "regression"
    for found in (
        *(tables.targets, tables.test_targets, tables.features[:, 0], read(table).values[:, 1]),
        read_table_and_target(io.BytesIO(table), "y")[1],
    ):
        assert found.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x\n-$5.50\n($2.00)\n0\n$7", [[-5.5], [-2], [0], [7]]),
        ('x,y\n"$1,200",1\n$950,2', [[1200, 1], [950, 2]]),
        ("1.200,50 €;3,5 %\n950,00 €;4 %", [[1200.5, 3.5], [950, 4]]),
    ],
)
def test_amounts_in_other_forms(text, values, read):
    assert read(text).values.tolist() == values


@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("cells", [["€5.50"], ["7"], ["€5.50", "€6.50", "€7.50"] * 5])
def test_amounts_with_several_signs_are_refused(column, cells):
    mixed = [f"${row}.50" for row in ROWS[len(cells) :]] + cells
    with pytest.raises(wl.InputError, match="one sign or unit throughout"):
        prepared(saved(**{"x": X, "y": Y, column: mixed}))


def test_the_test_table_needs_the_training_unit():
    train = saved(x=[f"{row} kg" for row in ROWS], y=Y)
    assert prepared(train, "x\n3 kg", encode=False).test_features.tolist() == [[3]]
    with pytest.raises(wl.InputError, match="unit 'g', and in training 'kg'"):
        prepared(train, "x\n3 g")


def test_a_target_of_text_that_hardly_repeats_is_asked_about():
    table = saved(x=X, y=[f"{row}h {row}m" for row in ROWS])
    assert len(set(prepared(table, **advice(table)[0]).targets)) == 30


@pytest.mark.parametrize(
    ("kind", "form"), [("csv", "Rs. {}.30"), ("csv", "CAD {},50"), ("parquet", "${}")]
)
def test_prices_that_are_not_read_as_numbers_do_not_become_classes(kind, form):
    table = saved(kind, x=X, y=[form.format(100 + row % 12) for row in ROWS])
    assert len(set(prepared(table, **advice(table)[0]).targets)) == 12


def test_labels_that_differ_in_case_or_spacing_are_one():
    labels = cycle("not yet", "Not  Yet", "not yet ", "yes", "YES", "yes")
    table = saved(x=labels, y=labels)
    tables = prepared(table)
    assert (
        tables.targets.tolist()
        == tables.test_targets.tolist()
        == cycle(*["not yet"] * 3, *["yes"] * 3)
    )
    assert tables.features.shape == (30, 2)
    assert len(set(prepared(table, categories="y").targets)) == 4


def test_short_codes_may_differ_in_case_alone():
    table = saved(x=cycle("AA", "Aa", "aa"), y=cycle("AA", "Aa", "aa"))
    tables = prepared(table, **advice(table)[0])
    assert (len(set(tables.targets)), len(tables.columns)) == (3, 3)


def test_a_few_numbers_and_words_are_labels():
    labels = cycle("0", "1", "2", "3+")
    tables = prepared(saved(x=labels, y=labels), "3+,3+\n1,1")
    assert (len(tables.columns), tables.test_targets.tolist()) == (4, ["3+", "1"])
    assert tables.test_features.tolist() == tables.features[[3, 1]].tolist()


@pytest.mark.parametrize("bound", ["12+", ">11", "12 or more"])
@pytest.mark.parametrize("count", [1, 3])
def test_counts_with_an_open_end_are_labels(bound, count):
    labels = [row % 12 for row in ROWS[count:]] + [bound] * count
    assert prepared(saved(children=labels, y=Y)).columns == ("children",) * 13


@pytest.mark.parametrize("count", [1, 18])
@pytest.mark.parametrize("word", ["unknown", "<0.5"])
def test_a_word_among_many_numbers_is_asked_about(word, count):
    table = saved(dose=[*Y[count:], *[word] * count], x=X, y=Y)
    gaps, labels = (prepared(table, **each).columns.count("dose") for each in advice(table))
    assert (gaps, labels) == (2, 31 - count)


@pytest.mark.parametrize("delimiter", ",;\t| ")
@pytest.mark.parametrize("mark", ".,")
def test_a_mark_before_three_digits_beside_whole_numbers_is_asked_about(delimiter, mark):
    table = 'x,y\n"1:200",3\n950,4\n"2:500",7'.replace(",", delimiter).replace(":", mark)
    found = {x["decimal"]: prepared(table, encode=False, **x).features[0, 0] for x in advice(table)}
    assert found == {each: 1.2 if each == mark else 1200 for each in ".,"}


def test_such_a_mark_is_asked_about_in_a_test_table_too():
    assert advice("x,y\n950,3\n1300,4\n7,9", "x\n1.200") == [{"decimal": "."}, {"decimal": ","}]


@pytest.mark.parametrize("text", ["1.200,3\n2.125,4", "1.200\t3\n2.125\t4", "1,200;3\n2,125;4"])
def test_three_decimals_throughout_leave_no_doubt(text, read):
    assert read(text).values.tolist() == [[1.2, 3], [2.125, 4]]


@pytest.mark.parametrize(
    "labels", [("size 10 shoe", "size 9 shoe"), ("Room 1", "hall"), ("10", "S")]
)
def test_text_alone_is_not_split_at_spaces(labels):
    train = saved(a=cycle(*labels), y=cycle("yes", "no"))
    tables = prepared(train, "a\n" + "\n".join(labels))
    assert tables.targets.tolist() == cycle("yes", "no")
    assert tables.test_features.tolist() == tables.features[:2].tolist()


def test_a_first_row_of_labels_is_no_header():
    rows = "".join(f"{label},{'yn'[len(label) - 1]}\n" for label in cycle("3+", "0", "1"))
    assert len(prepared(rows, target=2).targets) == 30
    assert prepared(saved(a=cycle("y", "n"), y=Y), "y\nn").test_rows.tolist() == [1, 2]


def archive(kind):
    stream, table = io.BytesIO(), saved(x=X, y=Y) * 100
    if kind == "zip":
        with zipfile.ZipFile(stream, "w") as file:
            file.writestr("a.csv", table)
    else:
        with tarfile.open(fileobj=stream, mode="w", format=getattr(tarfile, kind)) as file:
            member = tarfile.TarInfo("a.csv")
            member.size = len(table)
            file.addfile(member, io.BytesIO(table))
    return stream.getvalue()


def two_arrays():
    np.save(stream := io.BytesIO(), np.eye(2))
    return stream.getvalue() * 2


REFUSED = {
    "tar": (archive("GNU_FORMAT"), "tar archive"),
    "tar.gz": (gzip.compress(archive("PAX_FORMAT")), "tar archive"),
    "zip": (archive("zip"), "zip archive"),
    "bz2": (bz2.compress(b"1,2"), "Unpack it"),
    "xz": (lzma.compress(b"1,2"), "Unpack it"),
    "two arrays": (two_arrays(), "more follows its first array"),
    "empty": (b"", "it is empty"),
    "byte-order mark": ("".encode("utf-16"), "it is empty"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_files_that_hold_no_single_table(content, message, read, caplog):
    with pytest.raises(wl.InputError, match=message):
        read(content)
    assert not caplog.records


def test_stored_types_win(read):
    columns = {
        "when": pa.array(ROWS, pa.timestamp("s", "Not/AZone")),
        "took": pa.array([None, *(1500 * ROWS[1:]).tolist()], pa.duration("ms")),
        "shop": pa.array(ROWS % 3 * 10).dictionary_encode(),
        "y": Y,
    }
    pq.write_table(pa.table(columns), stream := io.BytesIO())
    table = read(stream.getvalue(), drop_missing=True)
    assert (table.columns, table.values[0].tolist()) == (("took", "y"), [1.5, 1.5])
    assert prepared(stream.getvalue()).columns == ("took", "took", "shop", "shop", "shop")
    assert prepared(saved("parquet", x=X, y=pd.Categorical(ROWS % 15))).task == "classification"


def test_a_duration_in_a_workbook_is_seconds(read):
    book = openpyxl.Workbook()
    book.active.append([datetime.timedelta(hours=30), 1])
    book.save(stream := io.BytesIO())
    assert read(stream.getvalue()).values.tolist() == [[108_000, 1]]


@pytest.mark.parametrize("options", [{}, {"encode": False, "standardize": True}])
@pytest.mark.parametrize("fee", [[1500] * 30, [1501, *[1500] * 29], 1500 + X[::-1] / 100])
def test_a_column_that_hardly_varies_in_training_does_not_move_test_rows(fee, options):
    tables = prepared(saved(fee=fee, y=cycle(0.5, 1.5, 4)), "fee\n1550\n1400", **options)
    assert np.abs(tables.test_features).max() < 0.2


def test_a_column_that_is_empty_in_training_does_not_move_test_rows():
    tables = prepared(saved(fee=[None] * 30, x=X, y=Y), "fee,x\n1550,0", columns="fee,x")
    assert tables.test_features[0, 0] == 0 and tables.columns == ("fee", "x")


@pytest.mark.parametrize("x", [X, ROWS % 2, np.where(ROWS % 2, 0, ROWS)])
@pytest.mark.parametrize("wild", [999_999, -99_999, 1e300])
def test_wild_cells_count_as_gaps(x, wild):
    def table(cell):
        return saved(x=[cell, cell, *x[2:]], y=x + 0.5)

    found, expected = prepared(table(wild)), prepared(table(None))
    assert found.features.tolist() == expected.features.tolist() == found.test_features.tolist()
    assert "2 had a wild value" in " ".join(found.notices)


def test_a_marker_far_enough_out_may_fill_more_rows():
    x = np.sin(ROWS)
    found = prepared(saved(x=[-999] * 5 + [*x[5:]], y=x + 0.5))
    assert "5 had a wild value" in " ".join(found.notices)


@pytest.mark.parametrize(
    "x", [1.5**ROWS, ROWS == 3, np.where(ROWS < 27, 0, 20.0 ** (ROWS - 27)), [*X[1:], 5000]]
)
def test_honest_extremes_and_extrapolation_are_kept(x):
    x = np.array(x, float)
    tables = prepared(saved(x=x, y=2 * x + 0.5), saved(x=[20 * x.max()]))
    np.testing.assert_allclose(tables.features[:, 0], (x - x.mean()) / x.std(), atol=1e-12)
    np.testing.assert_allclose(tables.test_features, (20 * x.max() - x.mean()) / x.std())


@pytest.mark.parametrize(
    ("name", "target", "rows", "features"),
    [
        ("penguins.csv", "species", 344, 15),
        ("penguins.csv", "body_mass_g", 342, 13),
        ("penguins.csv", "sex", 333, 11),
        ("winequality-red.csv", "quality", 1599, 11),
        ("iris.csv", 5, 150, 4),
        ("wine.csv", 14, 178, 13),
        ("breast-cancer-wisconsin.data", 11, 699, 11),
    ],
)
def test_public_tables_need_no_options(name, target, rows, features):
    tables = prepared(public_table(name).read_bytes(), target=target)
    assert tables.features.shape == (rows, features) and len(tables.test_targets) == rows
