"""The compiled loops that carry slabs through one stage.

A slab is flat, in the order (rows, columns, lanes). It holds covariances over both images' units,
and for the NTK there is a second one. A *field* is a number for each position of an image. Fields
are laid out like slabs, so that every innermost loop runs along contiguous memory.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from widelimit._activations import arcs, rows
from widelimit._kernels.offsets.geometry import Indices, Runs
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, inlined, stretch, subroutine

_TINY = 1e-307  # It keeps 0 / 0 away, and changes no product of deviations that is kept.


class Op(enum.IntEnum):
    LOAD, WINDOW, POOL, COPY, ADD = range(5)  # These treat both kernels alike.
    AFFINE = 5
    SOURCE, SCALE, ACTIVATE = range(6, 9)  # These read fields.


INSTRUCTION = np.dtype(
    [
        ("op", np.intp),
        ("step", np.intp),  # Its place in the stage, for its runs.
        ("target", np.intp),  # The register that it writes, and if it is pointwise, reads.
        ("source", np.intp),  # Another that it reads.
        ("width", np.intp),  # The columns of the target.
        ("source_width", np.intp),
        ("size", np.intp),  # The positions of the target.
        ("first_field", np.intp),  # In positions.
        ("fields", np.intp),
        ("first_factor", np.intp),
        ("factors", np.intp),
        ("form", np.intp),
        ("constants", float, 2),
    ],
    align=True,
)


class Stage(NamedTuple):
    instructions: Any  # An array of `INSTRUCTION`.
    rows: Runs
    columns: Runs
    registers: int
    size: int  # The positions of its largest slab.
    width: int  # The columns of its widest.
    pooled: tuple[int, int]  # The rows and columns of its result.
    rounding: float  # A smaller gap is taken as 0.
    relu_tables: tuple = arcs.RELU_TABLES


class Side(NamedTuple):
    """What a stage needs to know of some images."""

    fields: Array  # (fields × positions, images)
    factors: Array  # (factors, images): numbers that scale whole images.


class Workspace(NamedTuple):
    fields: Array  # (2, fields × positions × lanes)
    factors: Array  # (factors, a row): the products of both images'.
    slabs: Array  # (registers × kinds, a slab)
    by_row: Array  # (kinds, pooled rows × a row): one column offset, with only its rows pooled.
    spare: Array  # (6, a row)


def workspace(stage: Stage, side: Side, kinds: int, lanes: int) -> Workspace:
    row = stage.width * lanes
    return Workspace(
        _aligned(2, len(side.fields) * lanes),
        _aligned(len(side.factors), row),
        _aligned(stage.registers * kinds, stage.size * lanes),
        _aligned(kinds, stage.pooled[0] * row),
        _aligned(6, max(row, stage.instructions[0]["source_width"] * lanes)),
    )


def _aligned(count: int, length: int) -> Array:
    """Rows of zeros that start on cache lines."""
    length += -length % 8 + 40
    flat = np.zeros(count * length + 8)
    return flat[-flat.ctypes.data // 8 % 8 :][: count * length].reshape(count, length)


class _Slabs(NamedTuple):
    """What one instruction needs of one offset."""

    each: Any  # The instruction.
    rows: Any  # Runs.
    columns: Any
    lanes: int
    values: Array  # The target.
    tangents: Array  # Empty without an NTK.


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
            _lay_out(_row(memory.fields, side), sides[side].fields, chosen[side])
        for index in range(len(memory.factors)):
            both = _row(sides[0].factors, index), _row(sides[1].factors, index)
            _pair_factors(_row(memory.factors, index), *both, *chosen)
        for column in range(offsets[0], offsets[1]):
            _fill(_whole(memory.by_row), 0.0)
            for row in range(stage.rows.bounds.shape[1]):
                for each in stage.instructions:
                    values = _row(memory.slabs, each.target * kinds)
                    tangents = _row(memory.slabs, each.target * kinds + kinds - 1)
                    runs = _runs(stage.rows, each, row), _runs(stage.columns, each, column)
                    tangents = stretch(tangents, 0, len(tangents) * (kinds - 1))
                    slabs = _Slabs(each, *runs, lanes, values, tangents)
                    length = memory.factors.shape[1]
                    factors = stretch(memory.factors, each.first_factor * length, each.factors * length)
                    if each.op == Op.AFFINE:
                        _affine(slabs, factors)
                    elif each.op >= Op.SOURCE:
                        _pointwise(slabs, left, right, stage.rounding, spare, stage.relu_tables)
                    for kind in range(kinds if each.op < Op.AFFINE else 0):
                        target = tangents if kind else values
                        source = _row(memory.slabs, each.source * kinds + kind)
                        if each.op == Op.LOAD:
                            source = _row(loaded, group * kinds + kind)
                        if each.op == Op.POOL:
                            _pool_rows(slabs, taps[0], target, _row(memory.by_row, kind))
                        elif each.op in (Op.LOAD, Op.WINDOW):
                            _window(slabs, taps, target, source, spare)
                        else:
                            _combine(slabs, target, source, factors)
            for kind in range(kinds):
                ends = _row(memory.by_row, kind), _row(pooled, group * kinds + kind)
                runs = _runs(stage.columns, last, column)
                _pool_columns(runs, taps[1], last.width, stage.pooled, lanes, *ends)


@inlined
def _whole(array: Any) -> Any:
    return stretch(array, 0, array.size)


@inlined
def _row(array: Array, index: int) -> Array:
    return stretch(array, index * array.shape[-1], array.shape[-1])


@inlined
def _runs(axis: Runs, each: Any, offset: int) -> Any:
    return stretch(axis.runs, axis.bounds[each.step, offset, 0], axis.bounds[each.step, offset, 1])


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
                _copy(part, stretch(fields, first, len(part)))
            else:
                _fill(part, stretch(fields, first, 1)[0])
        start = stop


@subroutine
def _pair_factors(row: Array, left: Array, right: Array, images: Indices, images2: Indices) -> None:
    lanes = len(images)
    for lane in range(lanes):
        row[lane] = left[images[lane]] * right[images2[lane]]
    for start in range(lanes, len(row) - lanes + 1, lanes):
        _copy(stretch(row, start, lanes), row)


@inlined
def _fill(out: Array, value: float) -> None:
    for j in range(len(out)):
        out[j] = value


@inlined
def _copy(out: Array, values: Array) -> None:
    for j in range(len(out)):
        out[j] = values[j]


@inlined
def _accumulate(out: Array, values: Array) -> None:
    for j in range(len(out)):
        out[j] += values[j]


@inlined
def _sum(out: Array, values: Array, starts: Indices, shift: int, unit: int) -> None:
    """The sum of the stretches of `values` at (starts + shift) × unit. Three take one pass."""
    length, done = len(out), min(len(starts), 3)
    if done < 2:
        done = 0
        _fill(out, 0.0)
    else:
        a = stretch(values, (starts[0] + shift) * unit, length)
        b = stretch(values, (starts[1] + shift) * unit, length)
        c = stretch(values, (starts[done - 1] + shift) * unit, length)
        for j in range(length):
            out[j] = a[j] + b[j] + c[j] if done == 3 else a[j] + b[j]
    for more in range(done, len(starts)):
        _accumulate(out, stretch(values, (starts[more] + shift) * unit, length))


@subroutine
def _window(slabs: _Slabs, taps: tuple, target: Array, source: Array, spare: Array) -> None:
    """Sums the rows that each row reads, and then the columns of that sum."""
    lanes, width = slabs.lanes, slabs.each.width
    sums = stretch(spare, 0, slabs.each.source_width * lanes)
    for run in slabs.rows:
        for shift in range(run.length):
            _sum(sums, source, stretch(taps[0], run.first, run.count), shift, len(sums))
            for part in slabs.columns:
                start = ((run.position + shift) * width + part.position) * lanes
                out = stretch(target, start, part.length * lanes)
                _sum(out, sums, stretch(taps[1], part.first, part.count), 0, lanes)


@subroutine
def _pool_rows(slabs: _Slabs, slots: Indices, values: Array, by_row: Array) -> None:
    length = slabs.each.width * slabs.lanes
    for run in slabs.rows:
        for shift in range(run.length):
            row = stretch(values, (run.position + shift) * length, length)
            for slot in stretch(slots, run.first, run.count):
                _accumulate(stretch(by_row, (slot + shift) * length, length), row)


@subroutine
def _pool_columns(
    runs: Any, slots: Indices, width: int, shape: tuple, lanes: int, by_row: Array, pooled: Array
) -> None:
    for row in range(shape[0]):
        for run in runs:
            values = stretch(by_row, (row * width + run.position) * lanes, run.length * lanes)
            for slot in stretch(slots, run.first, run.count):
                _accumulate(stretch(pooled, (row * shape[1] + slot) * lanes, len(values)), values)


@subroutine
def _combine(slabs: _Slabs, target: Array, source: Array, factors: Array) -> None:
    """A copy, or the sum of two branches."""
    if slabs.each.op == Op.COPY:
        _copy(stretch(target, 0, slabs.each.size * slabs.lanes), source)
        return
    length = slabs.each.width * slabs.lanes
    a, b = stretch(factors, 0, length), stretch(factors, len(factors) // 2, length)
    for run in slabs.rows:
        for row in range(run.position, run.position + run.length):
            values = stretch(target, row * length, length)
            others = stretch(source, row * length, length)
            for j in range(length):
                values[j] = a[j] * values[j] + b[j] * others[j]


@subroutine
def _affine(slabs: _Slabs, factors: Array) -> None:
    length, stride = slabs.each.width * slabs.lanes, len(factors) // slabs.each.factors
    w, b = stretch(factors, 0, length), stretch(factors, stride, length)
    for run in slabs.rows:
        for row in range(run.position, run.position + run.length):
            values = stretch(slabs.values, row * length, length)
            if len(slabs.tangents):
                tangents = stretch(slabs.tangents, row * length, length)
                gain = stretch(factors, 2 * stride, length)
                bias_gain = stretch(factors, 3 * stride, length)
                for j in range(length):
                    tangents[j] = w[j] * tangents[j] + gain[j] * values[j] + bias_gain[j]
            for j in range(length):
                values[j] = w[j] * values[j] + b[j]


class _Stretch(NamedTuple):
    """A part of a row in which both images' fields are contiguous."""

    values: Array
    tangents: Array
    left: Array  # From its place in the instruction's first field on.
    right: Array
    stride: int  # From one field to the next.


@subroutine
def _pointwise(slabs: _Slabs, left: Array, right: Array, rounding: float, spare: Array, tables: tuple) -> None:
    """The operations that read fields."""
    each, lanes = slabs.each, slabs.lanes
    stride, first = each.size * lanes, each.first_field * lanes
    homogeneous = each.op == Op.ACTIVATE and each.form == rows.Form.HOMOGENEOUS
    gaps = stretch(spare, 0, each.width * lanes)
    weights = stretch(spare, len(gaps), len(gaps))
    for run in slabs.rows:
        for shift in range(run.length):
            for part in slabs.columns:
                start = ((run.position + shift) * each.width + part.position) * lanes
                start2 = ((run.partner + shift) * each.width + part.partner) * lanes
                length = part.length * lanes
                span = (each.fields - 1) * stride + length
                here = _Stretch(
                    stretch(slabs.values, start, length),
                    stretch(slabs.tangents, start, length if len(slabs.tangents) else 0),
                    stretch(left, first + start, span),
                    stretch(right, first + start2, span),
                    stride,
                )
                if each.op == Op.SOURCE:
                    _products(here, each.fields)
                elif each.op == Op.SCALE:
                    _scale(here.values, *_field(here, 0))
                    _scale(here.tangents, *_field(here, 0))
                elif homogeneous:
                    at = part.position * lanes
                    parts = stretch(gaps, at, length), stretch(weights, at, length)
                    _begin_homogeneous(here, each, rounding, *parts)
                else:
                    _smooth(here, each, rounding, spare)
            if homogeneous:
                start = (run.position + shift) * len(gaps)
                values = stretch(slabs.values, start, len(gaps))
                tangents = stretch(slabs.tangents, start, len(gaps) if len(slabs.tangents) else 0)
                arcs.finish_homogeneous((values, tangents), gaps, weights, each.constants[0], tables)


@inlined
def _field(here: _Stretch, index: int) -> tuple[Array, Array]:
    start, length = index * here.stride, len(here.values)
    return stretch(here.left, start, length), stretch(here.right, start, length)


@inlined
def _scale(values: Array, left: Array, right: Array) -> None:
    for j in range(len(values)):
        values[j] = values[j] * left[j] * right[j]


@inlined
def _products(here: _Stretch, channels: int) -> None:
    values, (x, y) = here.values, _field(here, 0)
    if channels >= 3:  # Colour images take one pass.
        (x2, y2), (x3, y3) = _field(here, 1), _field(here, 2)
        for j in range(len(values)):
            values[j] = x[j] * y[j] + x2[j] * y2[j] + x3[j] * y3[j]
    else:
        for j in range(len(values)):
            values[j] = x[j] * y[j]
    for channel in range(3 if channels >= 3 else 1, channels):
        x, y = _field(here, channel)
        for j in range(len(values)):
            values[j] += x[j] * y[j]
    _fill(here.tangents, 0.0)


@inlined
def _gap(rho: float, rounding: float) -> float:
    return 1 - abs(rho) if 1 - abs(rho) > rounding else 0.0


@inlined
def _begin_homogeneous(here: _Stretch, each: Any, rounding: float, gaps: Array, weights: Array) -> None:
    """Leaves the dual's linear part, and for the rest, each gap with the sign of ρ and its weight.

    The field is the deviation, which stays as it is. A second one scales the NTK at a kink.
    """
    values, linear_share, (x, y) = here.values, each.constants[0], _field(here, 0)
    for j in range(len(values)):
        scale, value = x[j] * y[j], values[j]
        gap = _gap(value / (scale + _TINY), rounding)
        snapped = np.copysign(scale - gap * scale, value)
        values[j] = snapped if snapped > linear_share * snapped else linear_share * snapped
        gaps[j], weights[j] = np.copysign(gap, value), (1 - linear_share) * scale * gap
    if each.fields > 1:
        _scale(here.tangents, *_field(here, 1))


# Another activation's fields. The third is for the NTK alone. Those of `RowForm.fields` follow.
_INVERSE_DEVIATION, _MOMENT_FACTOR, _SLOPE_FACTOR = range(3)


@subroutine
def _smooth(here: _Stretch, each: Any, rounding: float, spare: Array) -> None:
    values, tangents, length = here.values, here.tangents, len(here.values)
    rho, gap = stretch(spare, 0, length), stretch(spare, length, length)
    x, y = _field(here, _INVERSE_DEVIATION)
    for j in range(length):
        found = values[j] * x[j] * y[j]
        gap[j] = g = _gap(found, rounding)
        rho[j] = found if g else np.copysign(1.0, found)
    (x, y), (x2, y2) = _field(here, each.fields - 2), _field(here, each.fields - 1)
    slopes = stretch(spare, 2 * length, len(tangents))
    unused = stretch(spare, 3 * length, length), stretch(spare, 4 * length, length)
    out = (values, slopes, *unused, stretch(spare, 5 * length, length))
    constants = each.constants[0], each.constants[1]
    rows.row_moments(each.form, constants, (rho, gap), (x, x2), (y, y2), out)
    _scale(here.values, *_field(here, _MOMENT_FACTOR))
    if len(tangents):
        x, y = _field(here, _SLOPE_FACTOR)
        for j in range(len(tangents)):
            tangents[j] = tangents[j] * x[j] * y[j] * slopes[j]
