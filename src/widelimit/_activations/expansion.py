"""The Hermite expansion of an activation at each point's variance, with its error measured."""

import math

import numpy as np

from widelimit._activations import mehler, panels
from widelimit._activations.base import Activation
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint, spans
from widelimit._support.ratios import ratio

_POINTS_AT_ONCE = 128
_ORDER, _PANEL_WIDTH = 16, 1.5  # Of the Gauss rule, in standard deviations.
_CHECK_WIDTH, _CHECK_REACH = 1.7, 9.5  # The rule that checks it must have other edges.
# Relative errors aimed at, in E f² and in E f′². Both lie well under the documented ones.
_QUADRATURE_ERROR = np.array([[1e-11], [1e-10]])

# A table (batch, fields, points) holds √q, 1 / √E f², the gain and the quadrature's level of
# refinement. After these FIELDS come the coefficients of f and, for the NTK, those of f′.
DEVIATION, INVERSE_RMS, GAIN, LEVEL, FIELDS = range(5)


def point_table(f: Activation, deviation: Array, tangent: bool) -> tuple[Array, Array, float]:
    """A table without coefficients for deviations (batch, points), √E f², and their error."""
    flat = deviation.reshape(-1)
    parts = [_converged_norms(f, flat[span], tangent) for span in spans(len(flat), _POINTS_AT_ONCE)]
    rms, slope_rms, level, error = np.concatenate(parts, axis=1)
    inverse_rms = ratio(1.0, rms)
    fields = np.stack([flat, inverse_rms, (slope_rms * inverse_rms) ** 2, level])
    return _batched(fields, len(deviation)), rms.reshape(deviation.shape), error.max()


def _converged_norms(f: Activation, deviation: Array, tangent: bool) -> Array:
    """Rows: √E f², √(q E f′²), the level of refinement that they took, and their error."""
    measured = np.zeros((4, len(deviation)))
    unsettled = np.arange(len(deviation))
    for level in range(panels.MAX_LEVEL + 1):
        checkpoint()
        breakpoints, some = panels.refined(f.breakpoints, level), deviation[unsettled]
        found, check = (
            _norms(f, some, panels.normal_rule(0.0, some, edges, breakpoints, panel), tangent)
            for edges, panel in (
                (panels.even_edges(_PANEL_WIDTH, level), panels.gauss(_ORDER)),
                (panels.even_edges(_CHECK_WIDTH, level, _CHECK_REACH), panels.lobatto(_ORDER)),
            )
        )
        norms, disagreement = found[0], np.abs(found - check).max(axis=0)
        # A derivative that is negligible beside f needs no relative accuracy.
        scales = np.maximum(norms, check[0])
        error = 2 * ratio(disagreement, np.maximum(scales, 1e-2 * scales[0]))
        all_zero = (norms[0] == 0) & (some > 0)  # f may be non-zero further out.
        measured[:2, unsettled] = norms
        measured[2, unsettled] = level
        measured[3, unsettled] = np.maximum(error[0], error[1] / 10)
        unsettled = unsettled[(error > _QUADRATURE_ERROR).any(axis=0) | all_zero]
        if not len(unsettled):
            break
    return measured


def _norms(f: Activation, deviation: Array, rule: panels.Quadrature, tangent: bool) -> Array:
    """√E g² and E g·(1 + z), for g = f and √q f′. The second detects kinks that g² lacks."""
    nodes = rule.nodes * (deviation > 0)[rule.variable, None]
    starts = np.searchsorted(rule.variable, np.arange(len(deviation)))
    linear = 1 + nodes * ratio(1.0, deviation)[rule.variable, None]
    norms = np.zeros((2, 2, len(deviation)))
    for row, function in enumerate((f, f.derivative)[: 1 + tangent]):
        values = function(nodes)
        norms[1, row] = rule.mean(values * linear)
        values = np.abs(values) * np.sqrt(rule.weights)
        largest = np.maximum.reduceat(values.max(axis=1), starts)  # So squares stay in range.
        values *= ratio(1.0, largest)[rule.variable, None]
        norms[0, row] = largest * np.sqrt(np.bincount(rule.variable, (values**2).sum(axis=1)))
    norms[:, 1] *= deviation
    return norms


def expand(f: Activation, fields: Array, terms: int, tangent: bool) -> Array:
    """`fields` followed by `terms` Hermite coefficients of f / √E f², and of its slope."""
    if fields.shape[1] == FIELDS + terms * (1 + tangent):
        return fields
    deviations, inverse_rmss = (fields[:, row].ravel() for row in (DEVIATION, INVERSE_RMS))
    level = int(fields[:, LEVEL].max())
    resolved = _ORDER / (math.sqrt(terms) + 4)  # hₘ has wavelength 2π/√m, so panels must shrink.
    edges = panels.even_edges(min(_PANEL_WIDTH, 2**level * resolved), level)
    breakpoints = panels.refined(f.breakpoints, level)
    coefficients = np.empty((1 + tangent, terms, len(deviations)))
    for span in spans(len(deviations), min(_POINTS_AT_ONCE, 2**16 // terms)):
        checkpoint()
        rule = panels.normal_rule(0.0, deviations[span], edges, breakpoints, panels.gauss(_ORDER))
        deviation = deviations[span][rule.variable, None]
        z = (rule.nodes / np.maximum(deviation, 1e-250)).ravel()
        nodes = rule.nodes * (deviation > 0)
        starts = _ORDER * np.searchsorted(rule.variable, np.arange(rule.variable[-1] + 2))
        weights = rule.weights * inverse_rmss[span][rule.variable, None]
        weighted = [f(nodes) * weights]
        if tangent:
            weighted.append(f.derivative(nodes) * deviation * weights)
        for row, values in enumerate(weighted):
            coefficients[row, :, span] = mehler.hermite_coefficients(
                z, values.ravel(), starts, terms
            )
    if f.odd:  # f has no even terms and f′ no odd ones; rounding in them would break the symmetry.
        coefficients[0, ::2] = coefficients[1:, 1::2] = 0
    batched = _batched(coefficients.reshape(-1, len(deviations)), len(fields))
    return np.concatenate([fields[:, :FIELDS], batched], axis=1)


def _batched(rows: Array, batch: int) -> Array:
    return np.ascontiguousarray(rows.reshape(len(rows), batch, -1).transpose(1, 0, 2))


def tails(table: Array, tangent: bool) -> Array:
    """By Parseval, the share of E f² and of E f′² that the stored terms leave out."""
    coefficients = table[:, FIELDS:].reshape(len(table), 1 + tangent, -1, table.shape[2])
    kept = np.einsum("bktp,bktp->kbp", coefficients, coefficients)
    left_out = np.zeros((2, *kept.shape[1:]))
    left_out[0] = np.abs(1 - kept[0]) * (table[:, INVERSE_RMS] > 0)
    if tangent:
        left_out[1] = np.abs(table[:, GAIN] - kept[1]) / np.maximum(table[:, GAIN], 1)
    return left_out * (table[:, DEVIATION] > 0)
