"""The instructions that are linear in a slab: windows, pooling, sums and affine layers."""

from typing import Any

from widelimit._limit.kernels.offsets.geometry import Indices
from widelimit._limit.kernels.offsets.stage import Op, Slabs
from widelimit._support.checks import Array
from widelimit._support.compiled import copy, fill, inlined, stretch, subroutine


@inlined
def _accumulate(out: Array, values: Array) -> None:
    for j in range(len(out)):
        out[j] += values[j]


@inlined
def sum_stretches(out: Array, values: Array, starts: Indices, shift: int, unit: int) -> None:
    """The sum of the stretches of `values` at (starts + shift) × unit. Three take one pass."""
    length, done = len(out), min(len(starts), 3)
    if done < 2:
        done = 0
        fill(out, 0.0)
    else:
        a = stretch(values, (starts[0] + shift) * unit, length)
        b = stretch(values, (starts[1] + shift) * unit, length)
        c = stretch(values, (starts[done - 1] + shift) * unit, length)
        for j in range(length):
            out[j] = a[j] + b[j] + c[j] if done == 3 else a[j] + b[j]
    for more in range(done, len(starts)):
        _accumulate(out, stretch(values, (starts[more] + shift) * unit, length))


@subroutine
def window(slabs: Slabs, taps: tuple, target: Array, source: Array, spare: Array) -> None:
    """Sums the rows that each row reads, and then the columns of that sum."""
    lanes, width = slabs.lanes, slabs.each.width
    length = slabs.each.source_width * lanes
    for run in slabs.rows:
        for shift in range(run.length):
            starts = stretch(taps[0], run.first, run.count)
            if run.count == 1:  # No copy: a stage loads only a few columns of each long row.
                sums = stretch(source, (starts[0] + shift) * length, length)
            else:
                sums = stretch(spare, 0, length)
                sum_stretches(sums, source, starts, shift, length)
            for part in slabs.columns:
                start = ((run.position + shift) * width + part.position) * lanes
                out = stretch(target, start, part.length * lanes)
                sum_stretches(out, sums, stretch(taps[1], part.first, part.count), 0, lanes)


@subroutine
def pool_rows(slabs: Slabs, slots: Indices, values: Array, by_row: Array) -> None:
    length = slabs.each.width * slabs.lanes
    for run in slabs.rows:
        for shift in range(run.length):
            row = stretch(values, (run.position + shift) * length, length)
            for slot in stretch(slots, run.first, run.count):
                _accumulate(stretch(by_row, (slot + shift) * length, length), row)


@subroutine
def pool_columns(
    runs: Any, slots: Indices, width: int, shape: tuple, lanes: int, by_row: Array, pooled: Array
) -> None:
    for row in range(shape[0]):
        for run in runs:
            values = stretch(by_row, (row * width + run.position) * lanes, run.length * lanes)
            for slot in stretch(slots, run.first, run.count):
                _accumulate(stretch(pooled, (row * shape[1] + slot) * lanes, len(values)), values)


@subroutine
def combine(slabs: Slabs, target: Array, source: Array, factors: Array) -> None:
    """A copy, or the sum of two branches."""
    if slabs.each.op == Op.COPY:
        copy(stretch(target, 0, slabs.each.size * slabs.lanes), source)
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
def affine(slabs: Slabs, factors: Array) -> None:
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
