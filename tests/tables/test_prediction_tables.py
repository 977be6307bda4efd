import io

import pytest

import widelimit as wl
from widelimit._tables import read_prediction_tables, records

TRAIN = "a,note,b,y\n1,u,10,0.5\n3,v,30,1.5\n"


def prepared(train, test, target="y", **options):
    return read_prediction_tables(io.StringIO(train), io.StringIO(test), target, **options)


def test_columns_match_by_name_and_take_the_training_scale():
    tables = prepared(TRAIN, "Y;B;extra;A\n2,5;50;1;2\n", standardize=True)
    assert (tables.task, tables.columns) == ("regression", ("a", "b"))
    assert tables.features.tolist() == [[-1, -1], [1, 1]]
    assert tables.test_features.tolist() == [[0, 3]]
    assert (tables.targets.tolist(), tables.test_targets.tolist()) == ([0.5, 1.5], [2.5])


@pytest.mark.parametrize(
    ("test", "scored"), [("2,w,50,9", True), ("2,w,50", False), ("2,50", False)]
)
def test_columns_match_by_position_without_a_header(test, scored):
    tables = prepared(TRAIN, test)
    assert tables.test_features.tolist() == [[2, 50]]
    assert (tables.test_targets is not None) == scored


def test_text_labels_and_dropped_rows():
    train = "x,y\n1,None\n2, cat\n3,?\n"
    tables = prepared(train, "x,y\n1,cat\n?,cat\n3,dog\n", drop_missing=True)
    assert (tables.task, tables.targets.tolist()) == ("classification", ["None", "cat"])
    assert (tables.test_rows.tolist(), tables.test_targets.tolist()) == ([1, 3], ["cat", "dog"])


def test_a_test_row_without_a_target_is_still_predicted():
    tables = prepared(TRAIN, "a,b,y\n1,2,\n3,4,5\n")
    assert (tables.scored.tolist(), tables.test_targets.tolist()) == ([False, True], [5])
    assert "score leaves out 1 row" in tables.notices[-1]


def test_whole_numbers_as_classes():
    train = "x,y\n" + "0.5,-1\n1.5,1.0\n" * 5
    tables = prepared(train, "x\n1")
    assert (tables.task, tables.targets.tolist()) == ("classification", ["-1", "1.0"] * 5)
    assert "--task regression" in tables.notices[0]
    assert prepared(train, "x\n1", task="regression").task == "regression"
    assert prepared("x,y\n1,2\n2,4\n3,6", "x\n1").task == "regression"


def test_classes_may_mix_numbers_and_words_when_asked():
    tables = prepared("x,y\n1,1\n2,2\n3,3+", "x,y\n1,2", task="classification")
    assert (tables.targets.tolist(), tables.test_targets.tolist()) == (["1", "2", "3+"], ["2"])


@pytest.mark.parametrize(
    ("test", "options", "message"),
    [
        ("a,y\n1,2", {}, "lacks 1 training column: 'b'"),
        ("1,2,3,4,5", {}, "by position"),
        ("a,b\n1,2", {"target": "z"}, "no column 'z' for --target"),
        ("a,b\n1,2", {"target": "note", "task": "regression"}, "holds text"),
        ("a,b\n1,2", {"target": "note", "rows": 1}, "only one class"),
        ("a,b\n1,2\n3,", {}, "row 2 .* is missing"),
    ],
)
def test_refusals(test, options, message):
    with pytest.raises(wl.InputError, match=message):
        prepared(TRAIN, test, **options)


@pytest.mark.parametrize(
    ("train", "test", "values"),
    [
        ("x;y\n850,5;1,5\n1.200;2,5", "x\n1.200", [[1200]]),
        ("x;y\n850,5;1,5\n1.200;2,5", "x;y\n1.200;3", [[1200]]),
        ("x;y\n850,5;1,5\n1.200;2,5", "x\ty\n1.200\t3", [[1200]]),
        ("x;y\n850,5;1,5\n1.200;2,5", "1.200", [[1200]]),
        ("x;y\n850;1,5\n900;2,5", "x\n1.200", [[1200]]),
        ('x,y\n850.5,1.5\n"1,200",2.5', 'x,y\n"1,200",3', [[1200]]),
        ("x;z;y\n850,5;0.5;1\n3;1.5;2", "x;z\n1.200;1.200", [[1200, 1.2]]),
        # The commas of a single column are decimal marks, as in training.
        ("x;y\n850,5;1,5\n1.200;2,5", "x\n850,5\n1,200", [[850.5], [1.2]]),
        ("x;y\n850,5;1,5\n1.200;2,5", "850,5\n3,25", [[850.5], [3.25]]),
        ("x;z;y\n850,5;1;1,5\n3;2;2,5", "850,5", [[850, 5]]),
        # The test file shows its own convention.
        ("x;y\n850,5;1,5\n1.200;2,5", "x\n1.200\n0.5", [[1.2], [0.5]]),
        ("x;y\n850,5;1,5\n1.200;2,5", "x;y\n1.200;0.5", [[1.2]]),
        ("x;y\n850,5;1,5\n1.200;2,5", "x,y\n850,5", [[850]]),
        ("x,y\n850.5,1.5\n3,2.5", "x;y\n1,200;3", [[1.2]]),
    ],
)
def test_the_test_table_inherits_what_training_settled(train, test, values):
    assert prepared(train, test).test_features.tolist() == values


def test_numbers_that_name_the_training_columns_name_the_test_columns():
    tables = prepared("0,1,2\n0.5,0.25,1.5\n1.5,2.5,2.5", "0,1\n3,4", target="2")
    assert tables.test_features.tolist() == [[3, 4]]


def test_test_targets_inherit_the_decimal_mark():
    tables = prepared("x;y\n1;850,5\n2;1.200", "x;y\n1;1.200")
    assert (tables.test_targets.tolist(), tables.notices) == ([1200], ())


def test_a_change_of_convention_is_reported():
    tables = prepared("x;y\n850,5;1,5\n1.200;2,5", "x,y\n1.200,3")
    assert tables.test_features.tolist() == [[1.2]]
    assert "'x' with another decimal mark" in tables.notices[-1]


@pytest.mark.parametrize(
    ("train", "test", "classes", "truth", "notice"),
    [
        ("1.1 1.10", "1.10", "1.1 1.10", "1.10", "'1.1', '1.10' for different classes"),
        ("007 7 8", "007", "007 7 8", "007", "'007', '7' for different classes"),
        ("1 1.0 2", "1.0", "1 1 2", "1", "'1', '1.0' for one class"),
        ("007 008", "7", "007 008", "007", "'7' in 'y' for '007'"),
        ("True False", "TRUE", "True False", "True", "'TRUE' in 'y' for 'True'"),
        ("1 2", "3 other", "1 2", "3 other", "never seen in training: '3', 'other'"),
    ],
)
def test_labels_stay_as_written(train, test, classes, truth, notice):
    texts = ("x,y\n" + "".join(f"0.5,{y}\n" for y in each.split()) for each in (train, test))
    tables = prepared(*texts, task="classification")
    assert tables.targets.tolist() == classes.split()
    assert tables.test_targets.tolist() == truth.split()
    assert notice in " ".join(tables.notices)


@pytest.mark.parametrize(
    ("test", "rows"),
    [
        ("a,b\n1,2\n,\n3,4\n", [1, 3]),
        ("a,b\n,\n1,2\n3,4\n", [2, 3]),
        ("a,b\n1,2\n3,4\n,\n", [1, 2]),
        (",\n1.5,2\n3,4\n", [2, 3]),
        ("a\n1\n\n3\n", [1, 3]),
    ],
)
def test_an_empty_test_row_keeps_its_number(test, rows):
    tables = prepared(TRAIN, test, columns="a,b" if "," in test else "a")
    assert tables.test_rows.tolist() == rows
    assert "Skipped 1 empty row" in " ".join(tables.notices)


@pytest.mark.parametrize("test", ["a,b\n1,2\n\n3,4\n", "a\n\n1\n\n3\n\n"])
def test_spacing_is_not_a_row(test):
    assert prepared(TRAIN, test, columns="a").test_rows.tolist() == [1, 2]


def test_matching_names_takes_linear_work(monkeypatch):
    calls, fold = [], records.folded
    monkeypatch.setattr(records, "folded", lambda name: calls.append(name) or fold(name))
    names = ",".join(f"c{index}" for index in range(300))
    text = f"{names},y\n" + "0.5," * 300 + "1.5\n"
    assert len(prepared(text, text.upper(), columns=names.upper()).columns) == 300
    assert 300 < len(calls) < 3000


def test_a_row_that_is_dropped_does_not_cost_the_score():
    tables = prepared(TRAIN, "a,b,y\n1,2,3\nNA,NA,NA\n", drop_missing=True)
    assert tables.test_targets.tolist() == [3]
