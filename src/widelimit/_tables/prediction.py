"""A training table and a test table, brought to the same features."""

import dataclasses
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables import scaling, selection
from widelimit._tables.records import Column, Options, Sheet, listed, quoted
from widelimit._tables.selection import Columns, Indices, Rows
from widelimit._tables.sources import Source, naming, read_sheet, source_name

_MOST_NUMBERED_CLASSES = 10
_ROWS_PER_CLASS = 5


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PredictionTables:
    """Targets are floats for regression. Class labels are strings, or numbers if all are."""

    task: str  # "regression" or "classification"
    target: str
    columns: tuple[str, ...]
    features: Array
    targets: NDArray[Any]
    test_features: Array
    test_targets: NDArray[Any] | None  # None unless every test row has one.
    test_rows: Indices  # Among the test file's rows of data, counted from 1.
    notices: tuple[str, ...]


def read_prediction_tables(
    train: Source,
    test: Source,
    target: str | int,
    *,
    task: str = "auto",
    columns: Columns = None,
    rows: Rows = None,
    drop_missing: bool = False,
    standardize: bool = False,
    **file_options: Any,
) -> PredictionTables:
    """The options are those of `read_table`, for both files; `rows` narrows only `train`."""
    task = checks.one_of(task, "task", ("auto", "regression", "classification"))
    if str(train) == str(test) == "-":
        raise InputError("Only one of the two tables can come from standard input.")
    options = Options(**file_options)
    notices: list[str] = []
    with naming(train):
        sheet = read_sheet(train, options, notices)
        goal = _target_column(sheet, target)
        if task == "classification" and not goal.is_text and goal.words.any():
            goal.is_text = True
            notices.append(
                f"Took {goal.shown(int(goal.words.argmax()))} for a class, among numbers."
            )
        task = _settled_task(task, goal, notices)
        chosen = selection.choose_columns(sheet, columns, notices, goal)
        kept = selection.choose_rows(sheet, rows, notices)
        kept = _complete_rows(sheet, chosen, goal, goal.is_text, kept, drop_missing, notices)
        targets = _targets(goal, kept, task, goal.is_text)
        if task == "classification" and len(set(targets)) < 2:
            raise InputError(f"the rows in use have only one class in {quoted(goal.name)}.")
    features, names = selection.matrix(chosen, kept), tuple(column.name for column in chosen)
    notices += scaling.scale_notices(features, names, standardize, columns is not None)

    test_notices: list[str] = []
    with naming(test):
        test_sheet = read_sheet(test, options, test_notices)
        test_chosen, test_goal = _matched(sheet, chosen, goal, test_sheet, test_notices)
        test_goal = _if_known(test_goal, goal.is_text, test_notices)
        test_kept = _complete_rows(
            test_sheet,
            test_chosen,
            test_goal,
            goal.is_text,
            np.arange(test_sheet.size),
            drop_missing,
            test_notices,
        )
        test_features = selection.matrix(test_chosen, test_kept)
        if standardize:
            test_features = scaling.standardized(test_features, features)
            features = scaling.standardized(features, features)
            if not np.isfinite(test_features).all():
                raise InputError("on the scale of the training rows, its values overflow.")
    return PredictionTables(
        task=task,
        target=goal.name,
        columns=names,
        features=features,
        targets=targets,
        test_features=test_features,
        test_targets=_targets(test_goal, test_kept, task, goal.is_text) if test_goal else None,
        test_rows=test_kept + 1,
        notices=(
            *(f"{source_name(train)}: {notice}" for notice in notices),
            *(f"{source_name(test)}: {notice}" for notice in test_notices),
        ),
    )


def _target_column(sheet: Sheet, target: str | int) -> Column:
    found = selection.find_columns(sheet, target, "--target")
    if len(found) != 1:
        raise InputError(f"--target takes one column; got {target!r}.")
    return found[0]


def _settled_task(task: str, goal: Column, notices: list[str]) -> str:
    if goal.is_text and task == "regression":
        raise InputError(f"the target {quoted(goal.name)} holds text. Use --task classification.")
    if goal.is_text or task != "auto":
        return "classification" if goal.is_text else task
    known = goal.values[np.isfinite(goal.values)]
    classes = len(np.unique(known))
    if (known % 1).any() or not 2 <= classes <= _MOST_NUMBERED_CLASSES:
        return "regression"
    task, other = "classification", "regression"
    if len(known) < _ROWS_PER_CLASS * classes and classes > 2:
        task, other = other, task
    notices.append(
        f"The target {quoted(goal.name)} has {classes} different whole numbers, and was taken for "
        f"{task}. Add --task {other} if that is wrong."
    )
    return task


def _complete_rows(
    sheet: Sheet,
    features: list[Column],
    goal: Column | None,
    is_text: bool,
    rows: Indices,
    drop_missing: bool,
    notices: list[str],
) -> Indices:
    numeric, labels = ([*features, goal], None) if goal and not is_text else (features, goal)
    return selection.complete_rows(sheet, numeric, rows, drop_missing, notices, labels)


def _targets(goal: Column, rows: Indices, task: str, is_text: bool) -> NDArray[Any]:
    values = goal.values[rows]
    if is_text:
        cells = goal.cells or [f"{value:g}" for value in goal.values]
        return np.array([unicodedata.normalize("NFC", cells[row].strip()) for row in rows])
    whole = not (values % 1).any() and np.abs(values).max() < 2**53
    return values.astype(np.int64) if task == "classification" and whole else values


def _matched(
    train: Sheet, features: list[Column], goal: Column, test: Sheet, notices: list[str]
) -> tuple[list[Column], Column | None]:
    """The test table's columns for the `features`, and for the target if it has one."""
    if train.has_header and test.has_header:
        found = [selection.named_column(test, column.name) for column in features]
        pairs = zip(features, found, strict=True)
        if absent := [column.name for column, match in pairs if match is None]:
            raise InputError(
                f"it lacks {counted(len(absent), 'training column')}: {listed(absent)}. Use the "
                "same names in both tables, or choose the features with --columns."
            )
        return list(filter(None, found)), selection.named_column(test, goal.name)
    others = [column for column in train.columns if column is not goal]
    for layout in (train.columns, others, features):
        if len(layout) == len(test.columns):
            if train.has_header or test.has_header or layout is not train.columns:
                notices.append("Matched the columns by position, since a table has no header.")
            twins = dict(zip(layout, test.columns, strict=True))
            return [twins[column] for column in features], twins.get(goal)
    raise InputError(
        f"it has {counted(len(test.columns), 'column')}, and the training table has "
        f"{len(train.columns)}. Without a header in both, columns are matched by position: give it "
        "the same columns, with or without the target."
    )


def _if_known(goal: Column | None, is_text: bool, notices: list[str]) -> Column | None:
    """A row without a target still wants its prediction, so it is the score that goes."""
    if goal is None:
        return None
    missing = selection.missing_labels(goal) if is_text else goal.missing
    if missing.any() and not missing.all():
        notices.append(
            f"There is no score, since {quoted(goal.name)} is missing in "
            f"{counted(int(missing.sum()), 'row')}."
        )
    return None if missing.any() else goal
