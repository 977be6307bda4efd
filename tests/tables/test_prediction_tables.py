import io

import pytest

import widelimit as wl
from widelimit._tables import read_prediction_tables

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
    train = "x,y\n1,None\n2, cat\n3,NA\n"
    tables = prepared(train, "x,y\n1,cat\n?,cat\n3,dog\n", drop_missing=True)
    assert (tables.task, tables.targets.tolist()) == ("classification", ["None", "cat"])
    assert (tables.test_rows.tolist(), tables.test_targets.tolist()) == ([1, 3], ["cat", "dog"])


def test_a_test_row_without_a_target_is_still_predicted():
    tables = prepared(TRAIN, "a,b,y\n1,2,\n3,4,5\n")
    assert (len(tables.test_features), tables.test_targets) == (2, None)
    assert "no score" in tables.notices[-1]


def test_whole_numbers_as_classes():
    train = "x,y\n" + "0.5,-1\n1.5,1.0\n" * 5
    tables = prepared(train, "x\n1")
    assert (tables.task, tables.targets.dtype.kind) == ("classification", "i")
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
