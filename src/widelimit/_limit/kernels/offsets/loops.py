"""Runs a stage's instructions on every offset."""

from typing import Any

from widelimit._limit.kernels.offsets import linear
from widelimit._limit.kernels.offsets.geometry import Indices, Runs
from widelimit._limit.kernels.offsets.pointwise import pointwise
from widelimit._limit.kernels.offsets.rectifier import rectify
from widelimit._limit.kernels.offsets.stage import Op, Side, Slabs, Stage, Workspace
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, copy, fill, inlined, stretch, subroutine


@compiled
def run_stage(
    stage: Stage,
    sides: tuple[Side, Side],
    images: Indices,
    offsets: tuple[int, int],
    loaded: Array,
    pooled: Array,
    memory: Workspace,
) -> None:
    """Adds to `pooled` the terms of a range of column `offsets`, with all row offsets.

    `images` is (2, groups, lanes). `loaded`, from the stage before, and `pooled` are (groups,
    kinds, rows × columns × lanes).
    """
    _, groups, lanes = images.shape
    kinds, last = pooled.shape[1], stage.instructions[-1]
    left, right, spare = _row(memory.fields, 0), _row(memory.fields, 1), _whole(memory.spare)
    taps = _whole(stage.rows.others), _whole(stage.columns.others)
    for group in range(groups):
        chosen = _row(images, group), _row(images, groups + group)
        for side in range(2):
            if not group or _differ(chosen[side], _row(images, side * groups + group - 1)):
                _lay_out(_row(memory.fields, side), sides[side].fields, chosen[side])
        for index in range(len(memory.factors)):
            both = _row(sides[0].factors, index), _row(sides[1].factors, index)
            _pair_factors(_row(memory.factors, index), *both, *chosen)
        for column in range(offsets[0], offsets[1]):
            fill(_whole(memory.by_row), 0.0)
            for row in range(stage.rows.bounds.shape[1]):
                for each in stage.instructions:
                    values = _row(memory.slabs, each.target * kinds)
                    tangents = _row(memory.slabs, each.target * kinds + kinds - 1)
                    rows = _runs(stage.rows, each.row_step, row)
                    runs = rows, _runs(stage.columns, each.step, column)
                    tangents = stretch(tangents, 0, len(tangents) * (kinds - 1))
                    slabs = Slabs(each, *runs, lanes, values, tangents)
                    length = memory.factors.shape[1]
                    factors = stretch(
                        memory.factors, each.first_factor * length, each.factors * length
                    )
                    if each.op == Op.AFFINE:
                        linear.affine(slabs, factors)
                    elif each.op == Op.RECTIFY:
                        source, table = _row(memory.slabs, each.source), stage.relu_tables[0]
                        rectify(slabs, taps[0], source, (left, right), factors, spare, table)
                    elif each.op >= Op.SOURCE:
                        settings = stage.rounding, stage.relu_tables[1]
                        pointwise(slabs, (left, right), spare, settings, stage.smooth)
                    for kind in range(kinds if each.op < Op.AFFINE else 0):
                        target = tangents if kind else values
                        source = _row(memory.slabs, each.source * kinds + kind)
                        if each.op == Op.LOAD:
                            source = _row(loaded, group * kinds + kind)
                        if each.op == Op.POOL:
                            linear.pool_rows(slabs, taps[0], target, _row(memory.by_row, kind))
                        elif each.op in (Op.LOAD, Op.WINDOW):
                            linear.window(slabs, taps, target, source, spare)
                        else:
                            linear.combine(slabs, target, source, factors)
            for kind in range(kinds):
                ends = _row(memory.by_row, kind), _row(pooled, group * kinds + kind)
                runs = _runs(stage.columns, last.step, column)
                linear.pool_columns(runs, taps[1], last.width, stage.pooled, lanes, *ends)


@inlined
def _whole(array: Any) -> Any:
    return stretch(array, 0, array.size)


@inlined
def _row(array: Any, index: int) -> Any:
    return stretch(array, index * array.shape[-1], array.shape[-1])


@inlined
def _runs(axis: Runs, step: int, offset: int) -> Any:
    return stretch(axis.runs, axis.bounds[step, offset, 0], axis.bounds[step, offset, 1])


@inlined
def _differ(images: Indices, others: Indices) -> bool:
    count = 0
    for lane in range(len(images)):
        count += images[lane] != others[lane]
    return count > 0


@subroutine
def _lay_out(out: Array, fields: Array, images: Indices) -> None:
    """Each lane's fields. Neighbouring lanes mostly hold the same image, or consecutive ones."""
    lanes, start = len(images), 0
    while start < lanes:
        stop = start + 1
        step = int(stop < lanes and images[stop] == images[start] + 1)
        while stop < lanes and images[stop] == images[stop - 1] + step:
            stop += 1
        for position in range(len(fields)):
            part = stretch(out, position * lanes + start, stop - start)
            first = position * fields.shape[1] + images[start]
            if step:
                copy(part, stretch(fields, first, len(part)))
            else:
                fill(part, stretch(fields, first, 1)[0])
        start = stop


@subroutine
def _pair_factors(row: Array, left: Array, right: Array, images: Indices, images2: Indices) -> None:
    lanes = len(images)
    for lane in range(lanes):
        row[lane] = left[images[lane]] * right[images2[lane]]
    for start in range(lanes, len(row) - lanes + 1, lanes):
        copy(stretch(row, start, lanes), row)
