"""The Hermite expansion of an activation at each point's variance, with its error measured."""

import math

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations import anchors, mehler, panels
from widelimit._networks.activations.base import Activation
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint, spans

_POINTS_AT_ONCE = 128
_ORDER = 16  # The nodes of a panel.
_PANEL_WIDTH = 1.5  # Of the Gauss rule, in standard deviations.
_CHECK_WIDTH = 1.7  # The rule that checks it must have other edges.
_CHECK_REACH = 9.5  # It also looks further out.
# A coefficient's integrand decays only as the density's root. Cut off earlier, two anchors would
# give one point different coefficients, and the difference would swamp a small gap.
_EXTRA_REACH = 4.0
# Relative errors aimed at, in E f² and in E f′². Both lie well under the documented ones.
_QUADRATURE_ERROR = np.array([[1e-11], [1e-10]])

# A table (batch, fields, points) holds √q, 1 / √E f², the gain, the quadrature's level of
# refinement and the two `_tails`. After these FIELDS come the coefficients of f and, for the NTK,
# those of f′.
DEVIATION, INVERSE_RMS, GAIN, LEVEL, TAILS, FIELDS = 0, 1, 2, 3, slice(4, 6), 6


def point_table(f: Activation, deviation: Array, tangent: bool) -> tuple[Array, Array, float]:
    """A table without coefficients for deviations (batch, points), √E f², and their error."""
    flat = deviation.reshape(-1)
    parts = [_converged_norms(f, flat[span], tangent) for span in spans(len(flat), _POINTS_AT_ONCE)]
    rms, slope_rms, level, error = np.concatenate(parts, axis=1)
    inverse_rms = ratio(1.0, rms)
    fields = np.ones((FIELDS, len(flat)))
    fields[: LEVEL + 1] = flat, inverse_rms, (slope_rms * inverse_rms) ** 2, level
    return _batched(fields, len(deviation)), rms.reshape(deviation.shape), error.max()


def _converged_norms(f: Activation, deviation: Array, tangent: bool) -> Array:
    """Rows: √E f², √(q E f′²), the level of refinement that they took, and their error."""
    measured = np.zeros((4, len(deviation)))
    unsettled = np.arange(len(deviation))
    for level in range(panels.MAX_LEVEL + 1):
        checkpoint()
        breakpoints, some = panels.refined(f.breakpoints, level), deviation[unsettled]
        anchor, place = anchors.rounded_up(some)
        # Both rules are compared at the anchors, and the first also serves the points.
        places = np.append(np.arange(len(anchor)), place)
        gauss = panels.even_edges(_PANEL_WIDTH, level), breakpoints, panels.gauss(_ORDER)
        found = _norms(f, anchor, gauss, np.append(anchor, some), places, tangent)
        found, of_points = found[..., : len(anchor)], found[0, :, len(anchor) :]
        edges = panels.even_edges(_CHECK_WIDTH, level, _CHECK_REACH)
        lobatto = edges, breakpoints, panels.lobatto(_ORDER)
        check = _norms(f, anchor, lobatto, anchor, places[: len(anchor)], tangent)
        norms, disagreement = found[0], np.abs(found - check).max(axis=0)
        # A derivative that is negligible beside f needs no relative accuracy.
        scales = np.maximum(norms, check[0])
        error = 2 * ratio(disagreement, np.maximum(scales, 1e-2 * scales[0]))[:, place]
        all_zero = (of_points[0] == 0) & (some > 0)  # f may be non-zero further out.
        measured[:2, unsettled] = of_points
        measured[2, unsettled] = level
        measured[3, unsettled] = np.maximum(error[0], error[1] / 10)
        unsettled = unsettled[(error > _QUADRATURE_ERROR).any(axis=0) | all_zero]
        if not len(unsettled):
            break
    return measured


def _norms(
    f: Activation,
    anchor: Array,
    layout: tuple[Array, Array, tuple[Array, Array]],
    deviation: Array,
    place: NDArray[np.intp],
    tangent: bool,
) -> Array:
    """√E g² and E g·(1 + z), for g = f and √q f′. The second detects kinks that g² lacks.

    Each `deviation` takes the nodes of `anchor[place]`, which `layout` describes to `normal_rule`.
    """
    rule = panels.normal_rule(0.0, anchor, *layout)
    nodes, z, starts = _flat_nodes(rule, anchor)
    weights, counts = rule.weights.ravel(), np.diff(starts)
    weighted, units = [weights], []
    for function in (f, f.derivative)[: 1 + tangent]:
        values = function(nodes)
        rooted = np.abs(values) * np.sqrt(weights)
        units.append(np.maximum.reduceat(rooted, starts[:-1]))  # So squares stay in range.
        rooted *= np.repeat(ratio(1.0, units[-1]), counts)
        weighted += [rooted**2, weights * values * (1 + z)]
    shortfalls = anchors.shortfall(deviation, anchor[place])
    means = anchors.reweighted_means(z, np.stack(weighted, axis=1), starts, place, shortfalls).T
    norms = np.zeros((2, 2, len(deviation)))
    norms[0, : 1 + tangent] = np.array(units)[:, place] * np.sqrt(means[1::2])
    norms[1, : 1 + tangent] = means[2::2]
    norms[:, 1] *= deviation
    return norms


def _flat_nodes(rule: panels.Quadrature, deviation: Array) -> tuple[Array, Array, NDArray[np.intp]]:
    """The nodes, the same in standard deviations, and where each variable's nodes start."""
    own = deviation[rule.variable, None]
    starts = _ORDER * np.searchsorted(rule.variable, np.arange(len(deviation) + 1))
    return (rule.nodes * (own > 0)).ravel(), (rule.nodes / np.maximum(own, 1e-250)).ravel(), starts


def expand(f: Activation, fields: Array, terms: int, tangent: bool) -> Array:
    """`fields` followed by `terms` Hermite coefficients of f / √E f², and of its slope."""
    if fields.shape[1] == FIELDS + terms * (1 + tangent):
        return fields
    deviation, inverse_rms = (fields[:, row].ravel() for row in (DEVIATION, INVERSE_RMS))
    # The largest of the points that share an anchor takes its place, so a lone point is its own.
    _, place = anchors.rounded_up(deviation)
    order = np.argsort(deviation)
    largest = order[np.cumsum(np.bincount(place)) - 1]
    anchor, unit = deviation[largest], inverse_rms[largest]
    shortfalls = anchors.shortfall(deviation, anchor[place])
    count = terms + anchors.extra_terms(terms, shortfalls.max())
    level = int(fields[:, LEVEL].max())
    try:
        of_anchors = _coefficients(f, anchor, unit, count, level, tangent, _EXTRA_REACH)
    except FloatRangeError:  # A formula such as log(1 + exp(z)) may overflow only that far out.
        of_anchors = _coefficients(f, anchor, unit, count, level, tangent, 0.0)
    coefficients = np.array(
        [anchors.rescaled_coefficients(each, place, shortfalls, terms) for each in of_anchors]
    )
    coefficients *= ratio(inverse_rms, unit[place])
    coefficients[1:] *= np.sqrt(1 - shortfalls)
    batched = _batched(coefficients.reshape(-1, len(deviation)), len(fields))
    table = np.concatenate([fields[:, :FIELDS], batched], axis=1)
    table[:, TAILS] = _tails(table, tangent).swapaxes(0, 1)
    return table


def _coefficients(
    f: Activation,
    deviation: Array,
    unit: Array,
    terms: int,
    level: int,
    tangent: bool,
    margin: float,
) -> Array:
    """Those of unit·f and of unit·√q f′ by quadrature, as (1 or 2, points, terms)."""
    resolved = _ORDER / (math.sqrt(terms) + 4)  # hₘ has wavelength 2π/√m, so panels must shrink.
    edges = panels.even_edges(min(_PANEL_WIDTH, 2**level * resolved), level, margin=margin)
    breakpoints = panels.refined(f.breakpoints, level)
    coefficients = np.empty((1 + tangent, len(deviation), terms))
    for span in spans(len(deviation), min(_POINTS_AT_ONCE, 2**16 // terms)):
        checkpoint()
        rule = panels.normal_rule(0.0, deviation[span], edges, breakpoints, panels.gauss(_ORDER))
        nodes, z, starts = _flat_nodes(rule, deviation[span])
        weights = (rule.weights * unit[span][rule.variable, None]).ravel()
        weighted = [f(nodes) * weights]
        if tangent:
            own = np.repeat(deviation[span], np.diff(starts))
            weighted.append(f.derivative(nodes) * own * weights)
        for row, values in enumerate(weighted):
            coefficients[row, span] = mehler.hermite_coefficients(z, values, starts, terms)
    if f.odd:  # f has no even terms and f′ no odd ones; rounding in them would break the symmetry.
        coefficients[0, :, ::2] = coefficients[1:, :, 1::2] = 0
    return coefficients


def _batched(rows: Array, batch: int) -> Array:
    return np.ascontiguousarray(rows.reshape(len(rows), batch, -1).transpose(1, 0, 2))


def _tails(table: Array, tangent: bool) -> Array:
    """By Parseval, the share of E f² and of E f′² that the stored terms leave out."""
    coefficients = table[:, FIELDS:].reshape(len(table), 1 + tangent, -1, table.shape[2])
    kept = np.einsum("bktp,bktp->kbp", coefficients, coefficients)
    left_out = np.zeros((2, *kept.shape[1:]))
    left_out[0] = np.abs(1 - kept[0]) * (table[:, INVERSE_RMS] > 0)
    if tangent:
        left_out[1] = np.abs(table[:, GAIN] - kept[1]) / np.maximum(table[:, GAIN], 1)
    return left_out * (table[:, DEVIATION] > 0)
