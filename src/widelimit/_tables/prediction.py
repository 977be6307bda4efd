"""A training table and a test table, brought to the same features."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables import scaling, selection
from widelimit._tables.features import Side, as_text, categories, encoded, usable_columns
from widelimit._tables.numerals import typed_column
from widelimit._tables.reader import Table
from widelimit._tables.records import Column, Options, Sheet, listed, quoted
from widelimit._tables.selection import Columns, Indices, Rows
from widelimit._tables.sources import Source, naming, read_sheet, source_name

Twins = dict[Column, Column]  # The test table's column for each of the training table's.

_MOST_NUMBERED_CLASSES = 10
_ROWS_PER_CLASS = 5
_USUAL_MARK: dict[str | None, str] = {",": ".", ";": ","}  # For each delimiter.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PredictionTables:
    """Targets are floats for regression. Class labels are strings, as they were written."""

    task: str  # "regression" or "classification"
    target: str
    columns: tuple[str, ...]  # For each feature, the column that it comes from.
    features: Array
    targets: NDArray[Any]
    test_features: Array
    test_targets: NDArray[Any] | None  # Those of the `scored` test rows, if there are any.
    scored: Flags
    lone_feature: tuple[Array, Array] | None  # In training and test, as written. NaN is a gap.
    test_rows: Indices  # Among the test file's rows of data, empty ones included, from 1.
    notices: tuple[str, ...]


class _Training(NamedTuple):
    sheet: Sheet
    task: str
    goal: Column
    chosen: list[Column]
    kept: Indices
    targets: NDArray[Any]


def _read_training(
    source: Source,
    target: str | int,
    task: str,
    columns: Columns,
    rows: Rows,
    drop_missing: bool,
    options: Options,
) -> _Training:
    with naming(source):
        sheet = read_sheet(source, options)
        found = selection.find_columns(sheet, target, "--target")
        if len(found) != 1:
            raise InputError(f"--target takes one column; got {target!r}.")
        goal = found[0]
        if task == "as written":
            task = "classification" if goal.is_text else "regression"
        task = _settled_task(task, goal, sheet.notices)
        if options.categories:
            kept = selection.choose_rows(sheet, rows)
            kept = selection.complete_rows(sheet, _checkable([goal], [goal]), kept, drop=True)
            named = columns is not None and selection.choose_columns(sheet, columns, goal)
            chosen = named or usable_columns(sheet, goal, kept)
            needed = _checkable(chosen, chosen) if drop_missing else []
        else:
            chosen = selection.choose_columns(sheet, columns, goal)
            kept = selection.choose_rows(sheet, rows)
            needed = [*chosen, *_checkable([goal], [goal])]
        kept = selection.complete_rows(sheet, needed, kept, drop_missing)
        targets = goal.values[kept] if task == "regression" else _classes(goal, kept, sheet.notices)
        if task == "classification" and len(set(targets)) < 2:
            hint = " Cells such as NA count as missing." * bool(_as_labels(goal).missing.any())
            raise InputError(f"the rows in use have only one class in {quoted(goal.name)}.{hint}")
        if options.categories:
            selection.require_numbers(sheet, [each for each in chosen if not each.is_text], kept)
    return _Training(sheet, task, goal, chosen, kept, targets)


def _raw_features(found: _Training, standardize: bool, ids: bool) -> tuple[Array, tuple[str, ...]]:
    features = selection.matrix(found.chosen, found.kept)
    names = tuple(column.name for column in found.chosen)
    found.sheet.notices += scaling.scale_notices(features, names, standardize, ids)
    return features, names


def read_table_and_target(
    source: Source,
    target: str | int,
    *,
    columns: Columns = None,
    rows: Rows = None,
    drop_missing: bool = False,
    standardize: bool = False,
    **file_options: Any,
) -> tuple[Table, NDArray[Any]]:
    """`read_table` without the `target` column, and that column as numbers or as labels."""
    choices = columns, rows, drop_missing, Options(**file_options)
    found = _read_training(source, target, "as written", *choices)
    values, names = _raw_features(found, standardize, columns is None)
    values = scaling.standardized(values, values) if standardize else values
    notices = tuple(found.sheet.notices)
    return Table(values=values, columns=names, rows=found.kept + 1, notices=notices), found.targets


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
    encode: bool = False,
    **file_options: Any,
) -> PredictionTables:
    """The options are those of `read_table`, for both files; `rows` narrows only `train`.

    With `encode`, categories become features, gaps are filled and numbers are standardised.
    """
    task = checks.one_of(task, "task", ("auto", "regression", "classification"))
    if str(train) == str(test) == "-":
        raise InputError("Only one of the two tables can come from standard input.")
    options = Options(**file_options, categories=encode)
    found = _read_training(train, target, task, columns, rows, drop_missing, options)
    sheet, task, goal, chosen, kept, targets = found

    options.names = [column.name for column in sheet.columns if sheet.has_header]
    if len(chosen) == 1 and not chosen[0].is_text and sheet.delimiter not in (",", None):
        options.lone_feature = chosen[0]
    with naming(test):
        other = read_sheet(test, options)
        twins = _with_training_marks(_matched(sheet, chosen, goal, other), sheet, other)
        test_chosen = [twins[column] for column in chosen]
        needed = _checkable(test_chosen, chosen) if drop_missing or not encode else []
        test_kept = selection.complete_rows(other, needed, np.arange(other.size), drop_missing)
        truth = twins.get(goal)
        scored = _scored(truth, goal, test_kept, other.notices, partly=encode)
        test_targets = None
        if truth and scored.any() and task == "regression":
            selection.require_numbers(other, [truth], test_kept[scored])
            test_targets = truth.values[test_kept[scored]]
        elif truth and scored.any():
            known = dict(zip(targets, goal.values[kept].tolist(), strict=True))
            test_targets = _test_classes(truth, test_kept[scored], known, other.notices)
        if encode:
            features, test_features, names = encoded(
                Side(sheet, chosen, kept), Side(other, test_chosen, test_kept)
            )
        else:
            features, names = _raw_features(found, standardize, columns is None)
            test_features = selection.matrix(test_chosen, test_kept)
        if standardize and not encode:
            test_features = scaling.standardized(test_features, features)
            features = scaling.standardized(features, features)
        if not np.isfinite(test_features).all():
            raise InputError("on the scale of the training rows, its values overflow.")
    is_lone, lone = len(chosen) == 1 and not chosen[0].is_text, test_chosen[0].values[test_kept]
    if other.lines is not None:
        test_kept += np.searchsorted(other.empty_lines, other.lines[test_kept])
    return PredictionTables(
        task=task,
        target=goal.name,
        columns=names,
        features=features,
        targets=targets,
        test_features=test_features,
        test_targets=test_targets,
        scored=scored,
        lone_feature=(chosen[0].values[kept], lone) if is_lone else None,
        test_rows=test_kept + 1,
        notices=(
            *(f"{source_name(train)}: {notice}" for notice in sheet.notices),
            *(f"{source_name(test)}: {notice}" for notice in other.notices),
        ),
    )


def _settled_task(task: str, goal: Column, notices: list[str]) -> str:
    if task == "classification" and not goal.is_text and goal.words.any():
        goal.is_text = True
        notices.append(f"Took {goal.shown(int(goal.words.argmax()))} for a class, among numbers.")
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


def _checkable(columns: list[Column], kinds: list[Column]) -> list[Column]:
    """The `columns`, as labels where their counterparts in training, the `kinds`, hold text."""
    pairs = zip(columns, kinds, strict=True)
    return [_as_labels(column) if kind.is_text else column for column, kind in pairs]


def _as_labels(goal: Column) -> Column:
    """The column with 0 for each label, so that it is checked for gaps as numbers are."""
    gaps = [not label for label in categories(goal, np.arange(len(goal.values)))]
    return Column(
        goal.name,
        np.where(gaps, np.nan, 0),
        np.zeros(len(gaps), bool),
        goal.cells,
        doubt=goal.doubt if goal.is_text else None,
    )


def _classes(goal: Column, rows: Indices, notices: list[str]) -> NDArray[Any]:
    """The labels as written. Only 1 and 1.0 are one class, since programs write either."""
    labels, classes = as_text(goal, rows), {}
    spellings: dict[str | float, dict[str, str]] = {}
    for label, value in dict(zip(labels, goal.values[rows].tolist(), strict=True)).items():
        alike = spellings.setdefault(label if np.isnan(value) else value, {})
        classes[label] = alike.setdefault(re.sub(r"[.,]0*$", "", label), label)
    if merged := next(([first, each] for each, first in classes.items() if each != first), None):
        notices.append(f"Took labels such as {listed(merged)} for one class.")
    if apart := next(([*alike.values()] for alike in spellings.values() if len(alike) > 1), None):
        notices.append(f"Took labels such as {listed(apart)} for different classes.")
    return np.array([classes[label] for label in labels], object)


def _test_classes(truth: Column, rows: Indices, known: dict[str, float], notices: list[str]) -> Any:
    """The labels as written, except that a number in a new spelling joins its `known` class."""
    labels, by_value = as_text(truth, rows), {known[label]: label for label in reversed(known)}
    pairs = zip(labels, truth.values[rows].tolist(), strict=True)
    new = {label: by_value.get(value) for label, value in pairs if label not in known}
    if alike := {label: twin for label, twin in new.items() if twin}:
        notices.append(f"Took {listed([*alike])} for the classes {listed([*alike.values()])}.")
    if unseen := listed([label for label in new if label not in alike]):
        notices.append(f"Labels never seen in training: {unseen}. The classes: {listed([*known])}.")
    return np.array([alike.get(label, label) for label in labels], object)


def _with_training_marks(twins: Twins, train: Sheet, test: Sheet) -> Twins:
    """A number such as 1.200 is read as in training, unless its file shows another convention."""
    settled = {column.mark for column in train.columns}
    shown = {column.mark for column in test.columns if not column.example}
    shown.add(None if test.delimiter == train.delimiter else _USUAL_MARK.get(test.delimiter))
    for column, twin in twins.items():
        # An array or a workbook stores numbers, so its points say nothing about a text file.
        if twin.cells and twin.example and column.mark and (train.delimiter or column.mark == ","):
            inherited = typed_column(twin.name, twin.cells, column.mark)
            if shown <= settled | {None}:
                twins[column] = inherited
            elif not np.array_equal(inherited.values, twin.values, equal_nan=True):
                twin.assumption = twin.assumption or (
                    f"Read {quoted(twin.example)} in {quoted(twin.name)} with another decimal mark "
                    "than the training table's, since this file is written another way."
                )
    return twins


def _matched(train: Sheet, features: list[Column], goal: Column, test: Sheet) -> Twins:
    """The test table's columns for the `features`, and for the target if it has one."""
    if train.has_header and test.has_header:
        twins = {each: twin for each in (*features, goal) if (twin := test.named(each.name))}
        if absent := [column.name for column in features if column not in twins]:
            raise InputError(
                f"it lacks {counted(len(absent), 'training column')}: {listed(absent)}. Use the "
                "same names in both tables, or choose the features with --columns."
            )
        return twins
    others = [column for column in train.columns if column is not goal]
    for layout in (train.columns, others, features):
        if len(layout) == len(test.columns):
            if train.has_header or test.has_header or layout is not train.columns:
                test.notices.append("Matched the columns by position, since a table has no header.")
            return dict(zip(layout, test.columns, strict=True))
    raise InputError(
        f"it has {counted(len(test.columns), 'column')}, and the training table has "
        f"{len(train.columns)}. Without a header in both, columns are matched by position: give it "
        "the same columns, with or without the target."
    )


def _scored(
    truth: Column | None, goal: Column, rows: Indices, notices: list[str], *, partly: bool
) -> Flags:
    """A row without a target still wants its prediction. Unless `partly`, the score then goes."""
    if truth is None:
        return np.zeros(len(rows), bool)
    missing = _checkable([truth], [goal])[0].missing[rows]
    if missing.any() and not missing.all():
        notices.append(
            f"{'The score leaves rows out' if partly else 'There is no score'}, since "
            f"{quoted(truth.name)} is missing in {counted(int(missing.sum()), 'row')}."
        )
    return ~missing & (partly or not missing.any())
