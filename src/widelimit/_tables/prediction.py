"""A training table and a test table, brought to the same features."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._support.checks import Array, Flags
from widelimit._support.errors import InputError
from widelimit._support.phrases import counted
from widelimit._tables import features, kinds, selection
from widelimit._tables.reader import Table, numeric_table
from widelimit._tables.records import Column, Indices, Options, Sheet, listed, quoted
from widelimit._tables.sources import Source, naming, read_sheet, source_name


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


def read_table_and_target(source: Source, target: str, **options: Any) -> tuple[Table, Any]:
    """`read_table` without the `target` column, and that column as numbers or as labels."""
    with naming(source):
        sheet, goal = _read_training(source, target, "as written", False, Options(**options))
    table, flag = numeric_table(sheet), f"--categories {quoted(goal.name)}"
    _refuse_codes(sheet, goal, table.values, flag, "--categories ''")
    return table, _targets(goal, sheet.rows)


def read_prediction_tables(
    train: Source,
    test: Source,
    target: str | int,
    *,
    task: str = "auto",
    encode: bool = False,
    **options: Any,
) -> PredictionTables:
    """The options are those of `read_table`, for both files; `rows` narrows only `train`.

    With `encode`, categories become features, gaps are filled and numbers are standardised.
    """
    if str(train) == str(test) == "-":
        raise InputError("Only one of the two tables can come from standard input.")
    with naming(train):
        own, goal = _read_training(train, target, task, encode, Options(**options))
    with naming(test):
        new = _read_test(test, own, goal, encode)
    targets = _targets(goal, own.rows)
    raw = None if encode else numeric_table(own)
    if raw and not own.options.standardize:
        inputs = features.Features(raw.values, selection.matrix(new), raw.columns)
    else:
        inputs = features.encoded(own, new, targets, clean=encode)
    if task == "auto":
        _refuse_codes(own, goal, inputs.train, "--task classification", "--task regression")
    scored = ~new.target.missing[new.rows] if new.target else np.zeros(len(new.rows), bool)
    if scored.any() and not scored.all():
        new.note(f"The score leaves out {counted(int((~scored).sum()), 'row')} with no target.")
    test_targets = _targets(new.target, new.rows[scored]) if new.target and scored.any() else None
    if goal.is_text and test_targets is not None and (unseen := {*test_targets} - {*targets}):
        new.note(f"Labels never seen in training: {listed(sorted(unseen))}.")
    lone = own.features[0].values[own.rows], new.features[0].values[new.rows]
    empty_above = 0 if new.lines is None else np.searchsorted(new.empty_lines, new.lines[new.rows])
    named = ((source_name(train), own), (source_name(test), new))
    return PredictionTables(
        task=kinds.TASKS[goal.is_text],
        target=goal.name,
        columns=inputs.columns,
        features=inputs.train,
        targets=targets,
        test_features=inputs.test,
        test_targets=test_targets,
        scored=scored,
        lone_feature=lone if len(own.features) == 1 and not own.features[0].is_text else None,
        test_rows=new.rows + empty_above + 1,
        notices=tuple(f"{name}: {notice}" for name, sheet in named for notice in sheet.notices),
    )


def _refuse_codes(sheet: Sheet, goal: Column, x: Array, classes: str, numbers: str) -> None:
    """Stop at a numeric target that may be codes. `classes` and `numbers` are the remedies."""
    may_be_codes = sheet.options.finds_codes and not (goal.is_text or goal.unit)
    if may_be_codes and kinds.order_is_arbitrary(goal.values[sheet.rows], features.standardized(x)):
        raise InputError(
            f"The target {quoted(goal.name)} has whole numbers whose order the features do not "
            f"follow. Add {classes} if they are codes, or {numbers} if they are quantities."
        )


def _read_training(
    source: Source, target: str | int, task: str, encode: bool, options: Options
) -> tuple[Sheet, Column]:
    sheet = selection.apply_options(read_sheet(source, options))
    if len(named := selection.find_columns(sheet, target, "--target")) != 1:
        raise InputError(f"--target takes one column; got {target!r}.")
    goal = sheet.target = named[0]
    kinds.settle_target(sheet, goal, task)
    if encode:
        selection.check_cells(sheet, [goal], drop=True)
        kinds.settle_features(sheet)
    else:
        selection.choose_columns(sheet)
    selection.check_cells(sheet, [*sheet.features, goal], drop=options.drop_missing, fill=encode)
    if goal.is_text and len(set(_targets(goal, sheet.rows))) < 2:
        raise InputError(f"the rows in use have only one class in {quoted(goal.name)}.")
    return sheet, goal


def _read_test(source: Source, train: Sheet, goal: Column, encode: bool) -> Sheet:
    """Each column is of the kind that it has in training."""
    options = dataclasses.replace(train.options, rows=None, categories=None, training=train)
    sheet = selection.apply_options(read_sheet(source, options))
    twins = _matched(train, dict.fromkeys([*train.features, goal]), sheet)
    sheet.features, sheet.target = [twins[x] for x in train.features], twins.get(goal)
    for column, twin in twins.items():
        has_numbers = np.nan_to_num(twin.values).any()
        if column.is_text and (encode or column is goal):
            kinds.follow_labels(sheet, twin, set(_targets(column, train.rows)))
        elif twin.unit != column.unit and (twin.unit or column.unit == "%") and has_numbers:
            units = f"{quoted(twin.unit)}, and in training {quoted(column.unit)}"
            raise InputError(f"{quoted(twin.name)} has the unit {units}. Use one unit for both.")
        elif {twin.mark, column.mark} == {".", ","}:
            sheet.note(f"Read {quoted(twin.name)} with another decimal mark than in training.")
    selection.check_cells(sheet, sheet.features, drop=options.drop_missing, fill=encode)
    selection.check_cells(sheet, [sheet.target] if sheet.target else [], drop=False, fill=True)
    return sheet


def _matched(train: Sheet, wanted: dict[Column, None], test: Sheet) -> dict[Column, Column]:
    """The test table's columns for those `wanted`. Only the target may be absent."""
    if train.has_header and test.has_header:
        twins = {column: twin for column in wanted if (twin := test.named(column.name))}
        if absent := [column for column in train.features if column not in twins]:
            raise InputError(
                f"it lacks {counted(len(absent), 'training column')}: {listed(absent)}. Use the "
                "same names in both tables, or choose the features with --columns."
            )
        return twins
    if not (layout := train.layout(len(test.columns))):
        raise InputError(
            f"it has {counted(len(test.columns), 'column')}, which match by position since a table "
            f"has no header. Give it the {len(train.columns)} of training, or all but the target."
        )
    if train.has_header or test.has_header or layout is not train.columns:
        test.note("Matched the columns by position, since a table has no header.")
    return {x: twin for x, twin in zip(layout, test.columns, strict=True) if x in wanted}


def _targets(goal: Column, rows: Indices) -> NDArray[Any]:
    return (np.array(goal.cells, object) if goal.is_text else goal.values)[rows]
