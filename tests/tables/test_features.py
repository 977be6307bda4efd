"""The features that predict --auto makes."""

import io

import numpy as np
import pandas as pd
import pytest

import widelimit as wl
from widelimit._tables import read_prediction_tables

TRAIN = "size,kind,y\n1,u,0.5\n3,v,1.5\nNA,u,2.5\n8,,3.5\n5,v,NA\n"


def prepared(train, test=None, target="y", **options):
    files = io.StringIO(train), io.StringIO(test or train)
    return read_prediction_tables(*files, target, encode=True, **options)


def said(tables):
    return " ".join(tables.notices)


def test_every_statistic_comes_from_the_training_rows():
    tables = prepared(TRAIN, "kind,size\n u ,20\nw,?\nN/A,3\n")
    sizes = np.array([1, 3, 3, 8])  # The row with no target takes no part.
    assert tables.columns == ("size", "size", "kind", "kind", "kind")
    np.testing.assert_allclose(tables.features[:, 0], (sizes - sizes.mean()) / sizes.std())
    np.testing.assert_allclose(
        tables.test_features,
        [
            [(20 - 3.75) / sizes.std(), -0.25, -0.25, 0.5, -0.25],
            [-0.75 / sizes.std(), 0.75, 0, 0, 0],
            [-0.75 / sizes.std(), -0.25, 0.75, -0.5, -0.25],
        ],
    )
    for words in ("Dropped 1 row of 5", "Imputed 1 missing cell", "'kind' (3)", "in 1 row: 'w'"):
        assert words in said(tables)


def test_test_rows_without_a_target_are_predicted_and_the_others_scored():
    tables = prepared(TRAIN)
    assert tables.test_rows.tolist() == [1, 2, 3, 4, 5]
    assert tables.scored.tolist() == [True] * 4 + [False]
    assert tables.test_targets.tolist() == [0.5, 1.5, 2.5, 3.5]


def test_drop_missing_drops_in_place_of_imputing():
    tables = prepared(TRAIN, drop_missing=True)
    assert (tables.targets.tolist(), tables.test_rows.tolist()) == ([0.5, 1.5], [1, 2, 5])


def test_categories_that_look_like_numbers_in_the_test_table():
    tables = prepared("kind,y\n1,1.5\nA,2\nB,3\nA,4\nB,5\n", "kind,y\n1,1\n")
    assert tables.test_features.tolist() == tables.features[:1].tolist()


@pytest.mark.parametrize(
    ("name", "cell", "left_out", "words"),
    [
        ("id", lambda row: row * 7 % 31, True, "1 identifier column"),
        ("Sample number", lambda row: row, False, "looks like an id"),
        ("name", lambda row: f"bird {row}", True, "1 identifier column"),
        ("when", lambda row: f"2024-05-{row % 3 + 1:02}", True, "1 date column"),
        ("when", lambda row: f"{row + 1:02} Jan 2020", True, "1 date column"),
        ("notes", lambda row: "", True, "1 empty column"),
        ("day", lambda row: row, False, "looks like an id"),
        ("town", lambda row: "abc"[row % 3], False, "'town' (3)"),
    ],
)
def test_columns_that_cannot_help(name, cell, left_out, words):
    text = f"x,{name},y\n" + "".join(f"{row % 7}.5,{cell(row)},{row}.1\n" for row in range(30))
    tables = prepared(text)
    assert words in said(tables) and (name not in tables.columns) == left_out
    if name != "notes":
        assert name in prepared(text, columns=["x", name]).columns


def test_a_test_category_in_another_case_joins_its_twin_unless_training_has_two():
    tables = prepared("kind,y\nno,1.5\nab,2\nAB,3\nab,4\n", "kind,y\nNO,1\nAb,1\n")
    assert tables.test_features.tolist() == [tables.features[0].tolist(), [0, 0, 0]]
    assert "Took 'NO' in 'kind' for 'no'" in said(tables) and "1 row: 'Ab'" in said(tables)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("title", ["", "A survey\n"])
def test_tables_with_no_numbers(delimiter, title):
    rows = "dark red,big,yes\nblue,big,no\ndark red,small,yes\nblue,small,no\n".replace(
        ",", delimiter
    )
    named = prepared(
        f"{title}colour{delimiter}size{delimiter}y\n{rows}",
        f"size{delimiter}colour\nbig{delimiter}blue",
    )
    bare = prepared(title + rows, target=3)
    assert named.targets.tolist() == bare.targets.tolist() == ["yes", "no", "yes", "no"]
    assert named.features.tolist() == bare.features.tolist() == bare.test_features.tolist()
    assert named.test_features.tolist() == [[0.5, -0.5, 0.5, -0.5]]


def test_a_lone_column_of_categories_and_booleans_as_digits():
    train = "sick,y\nTrue,1.5\nFalse,2\nTrue,3\n"
    for test in ("sick\nTrue\nFalse\n", "sick\n1\n0\n"):
        tables = prepared(train, test)
        assert tables.test_features.tolist() == tables.features[:2].tolist()


def test_rare_categories_share_a_feature():
    kinds = [f"k{each}" for each in [*range(50)] * 4 + [*range(50, 70)]]
    tables = prepared("kind,y\n" + "".join(f"{kind},{at}.5\n" for at, kind in enumerate(kinds)))
    assert tables.features.shape == (220, 51) and "has 70 categories" in said(tables)
    assert len(np.unique(tables.features[200:], axis=0)) == 1 and "never seen" not in said(tables)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ("x,y\n1,1.5\n2,2\noops,3\n", None, "row 3 .* 'oops'"),
        (TRAIN, "size,kind\ninf,u\n", "not a finite number"),
        (TRAIN, "size,other\n1,u\n", "lacks 1 training column: 'kind'"),
        ("name,y\na,1.5\nb,2\nc,3\n", None, "no column to use. Left out 1 identifier"),
    ],
)
def test_refusals(train, test, message):
    with pytest.raises(wl.InputError, match=message):
        prepared(train, test)


def test_parquet_gives_the_features_of_csv_and_refuses_a_nested_target(tmp_path):
    frame, path = pd.read_csv(io.StringIO(TRAIN)), tmp_path / "t.parquet"
    frame.assign(nested=[[1], [2], [1], [2], [1]]).to_parquet(path)
    found = read_prediction_tables(path, path, "y", encode=True)
    assert found.features.tolist() == prepared(TRAIN).features.tolist()
    with pytest.raises(wl.InputError, match="has the type"):
        read_prediction_tables(path, path, "nested", encode=True)
