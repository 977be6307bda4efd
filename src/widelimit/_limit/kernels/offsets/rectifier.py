"""The NNGP's usual layer in one pass: a window, an affine map and a homogeneous activation.

The activation's polynomial sets the pace, and the processor does the rest while it waits for that.
"""

from widelimit._limit.kernels.offsets.geometry import Indices
from widelimit._limit.kernels.offsets.linear import sum_stretches
from widelimit._limit.kernels.offsets.stage import TINY, Slabs
from widelimit._networks.activations import arcs
from widelimit._support.checks import Array
from widelimit._support.compiled import copy, fill, inlined, stretch, subroutine


@subroutine
def rectify(
    slabs: Slabs,
    taps: Indices,
    source: Array,
    fields: tuple[Array, Array],
    factors: Array,
    spare: Array,
    table: tuple,
) -> None:
    """A window's rows are summed into `sums`, with a column of zeros between the runs of columns.

    Each entry is then that of `sums` plus its two neighbours. Without a window, those are zeros.
    """
    each, lanes = slabs.each, slabs.lanes
    row, stride, has_window = each.width * lanes, each.size * lanes, each.row_step != each.step
    gaps, scales = stretch(spare, 0, row), stretch(spare, row, row)
    sums, zeros = stretch(spare, 2 * row, 3 * row), stretch(spare, 5 * row, row)
    fill(stretch(sums, 0, row + (len(slabs.columns) + 1) * lanes) if has_window else zeros, 0.0)
    waiting = stretch(spare, 0, 0)  # The row that has yet to get its excess.
    for run in slabs.rows:
        for shift in range(run.length):
            values = stretch(slabs.values, (run.position + shift) * row, row)
            for number, part in enumerate(slabs.columns):
                at, length = part.position * lanes, part.length * lanes
                place = at + (number + 1) * lanes
                middle, before, after = stretch(sums, place, length), zeros, zeros
                if has_window:
                    starts = stretch(taps, run.first, run.count)
                    sum_stretches(middle, stretch(source, at, len(source) - at), starts, shift, row)
                    before = stretch(sums, place - lanes, length)
                    after = stretch(sums, place + lanes, length)
                else:
                    copy(middle, stretch(values, at, length))
                start = each.first_field * lanes + (run.position + shift) * row + at
                start2 = each.first_field * lanes + (run.partner + shift) * row
                start2 += part.partner * lanes
                second = (each.fields - 1) * stride
                inputs = (
                    (before, middle, after),
                    (stretch(factors, 0, length), stretch(factors, len(factors) // 2, length)),
                    (stretch(fields[0], start, length), stretch(fields[1], start2, length)),
                    (
                        stretch(fields[0], start + second, length),
                        stretch(fields[1], start2 + second, length),
                    ),
                )
                outputs = (
                    stretch(values, at, length),
                    stretch(waiting, at, length if len(waiting) else 0),
                    stretch(gaps, at, length),
                    stretch(scales, at, length),
                )
                if each.fields > 1:  # Each call gets loops of its own.
                    _linear_part(inputs, *outputs, (each.constants[0], table, True))
                else:
                    _linear_part(inputs, *outputs, (each.constants[0], table, False))
            waiting = values
    _add_excess(waiting, gaps, scales, table)


@inlined
def _add_excess(values: Array, gaps: Array, scales: Array, table: tuple) -> None:
    for j in range(len(values)):
        values[j] += arcs.scaled_excess(gaps[j], scales[j], table)


@inlined
def _linear_part(
    inputs: tuple, values: Array, above: Array, gaps: Array, scales: Array, settings: tuple
) -> None:
    """The layer but for the activation's excess.

    The same loop adds the excess of the row `above`, if any, so that the polynomial waits neither
    for memory nor for its argument.
    """
    linear_share, table, has_inverse = settings
    for j in range(len(above)):
        above[j] += arcs.scaled_excess(gaps[j], scales[j], table)
        values[j], gaps[j], scales[j] = _split(inputs, j, linear_share, has_inverse)
    for j in range(0 if len(above) else len(values)):
        values[j], gaps[j], scales[j] = _split(inputs, j, linear_share, has_inverse)


@inlined
def _split(
    inputs: tuple, j: int, linear_share: float, has_inverse: bool
) -> tuple[float, float, float]:
    """The activation's linear part, and the gap and the scale of its excess.

    Only ReLU itself is given inverse deviations. They spare a division, which would share the
    divider with the square root.
    """
    (before, middle, after), (w, b), (deviation, deviation2), (inverse, inverse2) = inputs
    covariance = w[j] * (before[j] + middle[j] + after[j]) + b[j]
    both = deviation[j] * deviation2[j]
    apart = max(both - abs(covariance), 0.0)
    if has_inverse:
        return max(covariance, 0.0), apart * (inverse[j] * inverse2[j]), apart
    gap = apart / (both + TINY)
    return max(covariance, linear_share * covariance), gap, (1 - linear_share) * apart
