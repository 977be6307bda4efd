"""Takes each row of a tile through many layers, for networks with erf or GELU.

Most of their steps do so little to an entry that a pass over the tile waits for memory. A row stays
in the first cache. The formulas are those of the steps' own loops.

A row's first gaps bound its later ones from below. If those stay large, it goes without gaps, and
so without the checks for small ones. If its correlations stay within ½, erf takes a single loop.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit._limit.kernels.rule import Step, Tables
from widelimit._limit.kernels.rules import sums
from widelimit._limit.kernels.rules.activation import Activate
from widelimit._limit.kernels.rules.affine import AffineMap
from widelimit._limit.kernels.rules.pointwise import Normalise
from widelimit._networks.activations import erf_gelu
from widelimit._networks.activations.base_closed_form import (
    INVERSE_RMS,
    has_near_pairs,
    normalise_row,
)
from widelimit._networks.activations.rows import Form, row_form
from widelimit._networks.activations.tile import APART, Row, Tile, row_of
from widelimit._networks.graph import Graph
from widelimit._support.checks import Array
from widelimit._support.compiled import (
    CACHE_LINE,
    aligned_rows,
    borrowed,
    compiled,
    copy,
    inlined,
    stretch,
    subroutine,
)

_MOST_STEPS = 64  # Their tables stay in the second cache, and Python soon sees Ctrl-C.
_GELU_SHARE = 1 / math.pi  # The most of its mean square that its squared mean can be.


class _Op(enum.IntEnum):
    COPY, AFFINE, ADD, MULTIPLY, ERF, GELU = range(6)


_INSTRUCTION = np.dtype(
    [
        ("op", np.intp),
        ("target", np.intp),  # A register, which holds a `Row`.
        ("source", np.intp),
        ("first_field", np.intp),
        ("constants", float, 2),
    ]
)
_FIELDS = {_Op.AFFINE: 2, _Op.ADD: 2, _Op.ERF: 6, _Op.GELU: 6}
_SATURATION = 4  # An activation's fields are those of its table, and from here on its own two.


@dataclasses.dataclass(frozen=True, eq=False)
class RowByRow:
    """Stands for a run of steps that starts from one tile and leaves one."""

    steps: Graph[Step]  # The first is the run's input.
    places: Sequence[int]  # Of the others, in the program.

    def tables(self, of_steps: Sequence[Tables]) -> Tables:
        """One table: the fields of all instructions, and last the product of their `_kept`."""
        fields: list[Array] = []
        kept = np.ones(1)
        for rule, tables in zip(self._rules, of_steps, strict=True):
            kept = kept * _kept(rule, tables)
            if isinstance(rule, Activate):  # A smooth one needs no table of exact zeros.
                tables = [_activation_fields(rule, tables[0])]
            fields += tables
        fields.append(np.broadcast_to(kept, fields[0][:, 0].shape)[:, None])
        return (np.ascontiguousarray(np.concatenate(fields, axis=1)),)

    def update_pairs(self, left: Tables, right: Tables, tile: Tile) -> Tile:
        instructions, ops = self._instructions, self._instructions["op"].tolist()
        registers = aligned_rows(3 * (instructions["target"].max() + 2), tile.gap.shape[2])
        is_symmetric = left is right and not self._rules[0].all_pairs
        erf, gelu = (op in ops or None for op in (_Op.ERF, _Op.GELU))
        sides, least_kept = (left[0], right[0]), right[0][:, -1].min()
        _run(instructions, tile.flat(), *sides, registers, is_symmetric, least_kept, erf, gelu)
        return tile

    @property
    def _rules(self) -> list[Any]:
        return [rule for rule, _ in self.steps.nodes[1:]]

    @functools.cached_property
    def _instructions(self) -> np.ndarray:
        registers = self.steps.registers(lambda step: not isinstance(step.rule, Activate))
        found, field = [], 0
        for (rule, inputs), target in zip(self.steps.nodes[1:], registers[1:], strict=True):
            op, constants = _op(rule), (0.0, 0.0)
            if isinstance(rule, Activate) and (form := row_form(rule.activation)):
                constants = form.constants
            elif target != registers[inputs[0]]:
                found.append((_Op.COPY, target, registers[inputs[0]], 0, constants))
            if op is not None:
                found.append((op, target, registers[inputs[-1]], field, constants))
                field += _FIELDS.get(op, 0)
        return np.array(found, _INSTRUCTION)


def _op(rule: Any) -> _Op | None:
    match rule:
        case AffineMap() if type(rule) is AffineMap:
            return _Op.AFFINE
        case sums.AddKernels():
            return _Op.ADD
        case sums.MultiplyKernels():
            return _Op.MULTIPLY
        case Activate() if form := row_form(rule.activation):
            return {Form.ERF: _Op.ERF, Form.GELU: _Op.GELU}.get(form.form)
    return None


def _kept(rule: Any, tables: Tables) -> Array | float:
    """A factor k for each point. The step leaves a pair at least k k′ times its gap.

    Only a constant part can bring two points nearer: a bias, or an activation's mean. If that is
    a share s of the mean square, Cauchy–Schwarz gives the factor √(1 − s). Sums and products leave
    at least the smaller of their two gaps.
    """
    if isinstance(rule, AffineMap):
        return tables[0][:, 0]
    if not (isinstance(rule, Activate) and (form := row_form(rule.activation))):
        return 1.0
    if form.form == Form.GELU:
        return math.sqrt(1 - _GELU_SHARE)
    mean = math.sqrt(form.constants[1]) * tables[0][:, INVERSE_RMS]
    return np.sqrt(np.maximum(1 - mean**2, 0))


def _activation_fields(rule: Activate, table: Array) -> Array:
    form = row_form(rule.activation)
    assert form is not None
    factor, saturation = form.fields(table)
    fields = np.concatenate([table, np.stack(saturation, axis=1)], axis=1)
    fields[:, INVERSE_RMS] = factor  # GELU's includes the factor that its row leaves out.
    return fields


def with_runs(steps: Graph[Step], tangent: bool) -> list[Step]:
    """The last step of each run becomes its `RowByRow`. Steps without a rule are left out."""

    def suits(rule: Any) -> bool:
        if isinstance(rule, AffineMap) and tangent and not rule.adds_own_kernel:
            return False
        return _op(rule) is not None or isinstance(rule, Normalise)

    result, start = list(steps.nodes), 0
    places = [place for place, step in enumerate(steps.nodes) if step.rule]
    while start < len(places):
        run = _longest_run(steps, places[start : start + _MOST_STEPS], suits)
        start += len(run) or 1
        if any(isinstance(steps.nodes[place].rule, Activate) for place in run):
            first = steps.nodes[run[0]].inputs[0]
            new = {old: place for place, old in enumerate([first, *run])}
            inner = (steps.nodes[place] for place in run)
            nodes = [Step(rule, tuple(new[each] for each in read)) for rule, read in inner]
            result[run[-1]] = Step(RowByRow(Graph((Step(None, ()), *nodes)), run), (first,))
    return result


def _longest_run(steps: Graph[Step], places: list[int], suits: Any) -> list[int]:
    """The most of the first `places` that read one outer tile, and leave only their last one."""
    known, length, last_reader = set(steps.nodes[places[0]].inputs[:1]), 0, 0
    for count, place in enumerate(places, 1):
        rule, inputs = steps.nodes[place]
        if not suits(rule) or not known.issuperset(inputs):
            break
        length = count if last_reader <= place else length
        known.add(place)
        last_reader = max([last_reader, *steps.readers[place]])
    return places[:length]


@compiled
def _run(
    instructions: Any,
    tile: Row,
    left: Array,
    right: Array,
    registers: Array,
    is_symmetric: bool,
    least_kept: float,
    erf: Any,
    gelu: Any,
) -> None:
    """`least_kept` is the smallest product of `_kept` among the columns.

    The last register is spare. None for `erf` or `gelu` keeps numba from compiling its loops.
    """
    tile, left, right, registers = borrowed((tile, left, right, registers))
    (batches, fields, rows), columns, stride = left.shape, right.shape[2], registers.shape[1]
    for index in range(batches * rows):
        batch, i = divmod(index, rows)
        skipped = i - i % CACHE_LINE if is_symmetric else 0
        length = columns - skipped
        row = row_of(tile, index * columns + skipped, length)
        kept = left[batch, -1, i] * least_kept
        within_half = not has_near_pairs(row[1], 0.5 / kept)
        gaps = 0 if within_half or not has_near_pairs(row[1], APART / kept) else length
        shape, whole = (stride, length, gaps, len(row[2])), (stride, length, gaps, length)
        _copy(_register(registers, 0, shape), row)
        spare = _register(registers, len(registers) // 3 - 1, (stride, length, length, length))
        for each in instructions:
            target = _register(registers, each.target, shape)
            source = _register(registers, each.source, shape)
            first = batch * fields + each.first_field
            ours, theirs = (left, first * rows + i), (right, first * columns + skipped, length)
            if each.op == _Op.COPY:
                _copy(target, source)
            elif each.op == _Op.AFFINE:
                sums.add_bias_to_row(target, _points(ours, 0), _fields(theirs, 0))
            elif each.op == _Op.ADD:
                sums.add_rows(target, source, _points(ours, 0), _fields(theirs, 0))
            elif each.op == _Op.MULTIPLY:
                sums.multiply_rows(target, source)
            elif erf is not None and each.op == _Op.ERF and within_half:
                ts = _points(ours, _SATURATION)[0], _fields(theirs, _SATURATION)[0]
                inverses = _points(ours, INVERSE_RMS)[0], _fields(theirs, INVERSE_RMS)[0]
                erf_gelu.small_erf_dual(source, target, ts, inverses, each.constants)
            else:
                target = _register(registers, each.target, whole)
                _activate(each, source, target, ours, theirs, spare, erf, gelu)
        last = _register(registers, instructions[-1].target, shape)
        _copy((row[0], stretch(row[1], 0, gaps), row[2]), last)
        for j in range(length - gaps):
            row[1][j] = 1 - abs(last[0][j])


@subroutine
def _activate(
    each: Any, old: Row, new: Row, ours: tuple, theirs: tuple, spare: Row, erf: Any, gelu: Any
) -> None:
    """Without an NTK, only near pairs need slopes."""
    slopes = stretch(new[2], 0, len(new[2]) if len(old[2]) or has_near_pairs(old[1]) else 0)
    left, right = _points(ours, _SATURATION), _fields(theirs, _SATURATION)
    out, scale, offset = (new[0], slopes, *spare), each.constants[0], each.constants[1]
    if erf is not None and each.op == _Op.ERF:
        erf_gelu.erf_row(old[:2], left, right, scale, offset, out)
    if gelu is not None and each.op == _Op.GELU:
        erf_gelu.gelu_row(old[:2], left, right, 1.0, 1.0, out)
    point = _points(ours, 0) + _points(ours, 2)
    columns = _fields(theirs, 0) + _fields(theirs, 2)
    is_odd = each.op == _Op.ERF and offset == 0
    normalise_row(old, (new[0], new[1], slopes), point, columns, is_odd)


@inlined
def _register(registers: Array, index: int, shape: tuple[int, int, int, int]) -> Row:
    stride, length, gaps, tangents = shape
    return (
        stretch(registers, 3 * index * stride, length),
        stretch(registers, (3 * index + 1) * stride, gaps),
        stretch(registers, (3 * index + 2) * stride, tangents),
    )


@inlined
def _points(place: tuple, field: int) -> tuple[float, float]:
    """Two consecutive fields of the row's own point, from its table and its start in that."""
    table, start = place
    both = stretch(table, start + field * table.shape[2], table.shape[2] + 1)
    return both[0], both[table.shape[2]]


@inlined
def _fields(place: tuple, field: int) -> tuple[Array, Array]:
    """The same for the columns' points. Their `place` ends in their number."""
    table, start, length = place
    start += field * table.shape[2]
    return stretch(table, start, length), stretch(table, start + table.shape[2], length)


@subroutine
def _copy(target: Row, source: Row) -> None:
    for kind in range(3):
        copy(target[kind], source[kind])
