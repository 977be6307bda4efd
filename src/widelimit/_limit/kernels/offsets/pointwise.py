"""The instructions that read fields: the inputs' products, normalisation and activations."""

from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.kernels.offsets.stage import TINY, Op, Slabs
from widelimit._networks.activations import arcs, rows
from widelimit._support.checks import Array
from widelimit._support.compiled import fill, inlined, stretch, subroutine


class _Stretch(NamedTuple):
    """A part of a row in which both images' fields are contiguous."""

    values: Array
    tangents: Array
    left: Array  # From its place in the instruction's first field on.
    right: Array
    stride: int  # From one field to the next.


@subroutine
def pointwise(
    slabs: Slabs, fields: tuple[Array, Array], spare: Array, settings: tuple, smooth: Any
) -> None:
    each, lanes, (rounding, angles) = slabs.each, slabs.lanes, settings
    stride, first = each.size * lanes, each.first_field * lanes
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
                    stretch(fields[0], first + start, span),
                    stretch(fields[1], first + start2, span),
                    stride,
                )
                if each.op == Op.SOURCE:
                    _products(here, each.fields)
                elif each.op == Op.SCALE:
                    _scale(here.values, *_field(here, 0))
                    _scale(here.tangents, *_field(here, each.fields - 1))
                elif each.form == rows.Form.HOMOGENEOUS:
                    _homogeneous_kernels(here, each, stretch(spare, 0, length), rounding, angles)
                elif smooth is not None:
                    _smooth(here, each, rounding, spare)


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
    fill(here.tangents, 0.0)


@inlined
def _homogeneous_kernels(
    here: _Stretch, each: Any, rhos: Array, rounding: float, angles: tuple
) -> None:
    """The field is the deviation. A second one scales the NTK at a kink."""
    values, (x, y) = here.values, _field(here, 0)
    for j in range(len(values)):
        values[j], rhos[j] = x[j] * y[j], values[j] / (x[j] * y[j] + TINY)
    if each.fields > 1:
        _scale(here.tangents, *_field(here, 1))
    arcs.finish_homogeneous(values, here.tangents, rhos, each.constants[0], rounding, angles)


# Another activation's fields. The third is for the NTK alone. Those of `RowForm.fields` follow.
_INVERSE_DEVIATION, _MOMENT_FACTOR, _SLOPE_FACTOR = range(3)


@subroutine
def _smooth(here: _Stretch, each: Any, rounding: float, spare: Array) -> None:
    values, tangents, length = here.values, here.tangents, len(here.values)
    rho, gap = stretch(spare, 0, length), stretch(spare, length, length)
    x, y = _field(here, _INVERSE_DEVIATION)
    for j in range(length):
        found = values[j] * x[j] * y[j]
        gap[j] = g = 1 - abs(found) if 1 - abs(found) > rounding else 0.0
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
