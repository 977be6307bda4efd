"""The instructions that read fields: the inputs' products, normalisation and activations."""

from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.kernels.offsets.linear import fill
from widelimit._limit.kernels.offsets.stage import Op, Slabs
from widelimit._networks.activations import arcs, rows
from widelimit._support.checks import Array
from widelimit._support.compiled import inlined, stretch, subroutine

_TINY = 1e-307  # It keeps 0 / 0 away, and changes no product of deviations that is kept.


class _Stretch(NamedTuple):
    """A part of a row in which both images' fields are contiguous."""

    values: Array
    tangents: Array
    left: Array  # From its place in the instruction's first field on.
    right: Array
    stride: int  # From one field to the next.


@subroutine
def pointwise(
    slabs: Slabs,
    fields: tuple[Array, Array],
    factors: Array,
    spare: Array,
    settings: tuple,
    smooth: Any,
) -> None:
    each, lanes, (rounding, tables) = slabs.each, slabs.lanes, settings
    stride, first = each.size * lanes, each.first_field * lanes
    homogeneous = each.op == Op.ACTIVATE and each.form == rows.Form.HOMOGENEOUS
    rhos = stretch(spare, 0, each.width * lanes)
    waiting = stretch(spare, 0, 0)  # The row that `rhos` has yet to complete.
    dual = each.constants[0], rounding, tables[0]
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
                    _scale(here.tangents, *_field(here, 0))
                elif homogeneous:
                    at = part.position * lanes
                    above = stretch(waiting, at, length if len(waiting) else 0)
                    _begin_homogeneous(here, each, factors, above, stretch(rhos, at, length), dual)
                elif smooth is not None:
                    _smooth(here, each, rounding, spare)
            if homogeneous:
                start = (run.position + shift) * len(rhos)
                waiting = stretch(slabs.values, start, len(rhos))
                if len(slabs.tangents):
                    tangents = stretch(slabs.tangents, start, len(rhos))
                    arcs.finish_homogeneous(waiting, tangents, rhos, *dual[:2], tables[1])
                    waiting = stretch(spare, 0, 0)
    _complete(waiting, rhos, dual)


@inlined
def _complete(scales: Array, rhos: Array, dual: tuple) -> None:
    for j in range(len(scales)):
        scales[j] *= arcs.homogeneous_dual(rhos[j], *dual)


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
def _begin_homogeneous(
    here: _Stretch, each: Any, factors: Array, above: Array, rhos: Array, dual: tuple
) -> None:
    """After an affine layer, leaves each ρ, and in place of its covariance both deviations.

    The same loop completes the row `above`, if any, so its polynomial hides the wait for memory.
    The field is the deviation, which stays as it is. A second one scales the NTK at a kink.
    """
    values, (x, y) = here.values, _field(here, 0)
    w, b = stretch(factors, 0, len(values)), stretch(factors, len(factors) // 2, len(values))
    for j in range(len(above)):
        value, scale = w[j] * values[j] + b[j], x[j] * y[j]
        above[j] *= arcs.homogeneous_dual(rhos[j], *dual)
        values[j], rhos[j] = scale, value / (scale + _TINY)
    for j in range(0 if len(above) else len(values)):
        value, scale = w[j] * values[j] + b[j], x[j] * y[j]
        values[j], rhos[j] = scale, value / (scale + _TINY)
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
