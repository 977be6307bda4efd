"""The built-in closed forms, for compiled loops in which every pair has points of its own.

A compiled loop cannot take a function as an argument, so it selects one by a `Form`.
"""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from widelimit._networks.activations import arcs, closed_forms, erf_gelu
from widelimit._networks.activations.base import Activation
from widelimit._networks.activations.base_closed_form import DEVIATION, INVERSE_RMS
from widelimit._networks.activations.homogeneous import Homogeneous, Sign
from widelimit._support.checks import Array
from widelimit._support.compiled import subroutine


class Form(enum.IntEnum):
    HOMOGENEOUS, SIGN, ERF, GELU, WAVE, EXP, GAUSSIAN = range(7)


class RowForm(NamedTuple):
    form: Form
    constants: tuple[float, float] = (0.0, 0.0)
    frequency: float = 1.0  # The formula takes each deviation times this.

    def fields(self, table: Array) -> tuple[Any, list[Array]]:
        """From a `DiagonalMoments.table`: each point's factor, and what `row_moments` reads of it.

        The dual activation is the moment times the factors of both points.
        """
        if self.form <= Form.SIGN:
            return 1.0, []
        deviation, factor = self.frequency * table[:, DEVIATION], table[:, INVERSE_RMS]
        if self.form not in (Form.ERF, Form.GELU):
            return factor, [deviation, deviation]
        if self.form == Form.GELU:
            factor = factor * deviation / math.sqrt(2 * math.pi)
        return factor, list(erf_gelu.saturation(deviation))


def row_form(f: Activation) -> RowForm | None:
    match f:
        case Homogeneous():
            return RowForm(Form.HOMOGENEOUS, (f.linear_share, 0.0))
        case Sign():
            return RowForm(Form.SIGN)
        case closed_forms.Erf():
            return RowForm(Form.ERF, (f.a**2 * 2 / math.pi, f.c**2), math.sqrt(2) * abs(f.b))
        case closed_forms.Gelu():
            return RowForm(Form.GELU)
        case closed_forms.Wave():
            return RowForm(Form.WAVE, f.wave[:2], abs(f.wave[2]))
        case closed_forms.Exp():
            return RowForm(Form.EXP, (f.a, 0.0), f.b)
        case closed_forms.Gaussian():
            return RowForm(Form.GAUSSIAN, (f.a, f.b))
    return None


@subroutine
def row_moments(
    form: int, constants: tuple, pairs: tuple, left: tuple, right: tuple, out: tuple
) -> None:
    """For every form but `HOMOGENEOUS`. The other arguments are those of `erf_gelu.erf_row`."""
    (rho, gap), (moments, slopes), a, b = pairs, out[:2], constants[0], constants[1]
    if form == Form.SIGN:
        arcs.arcsines(rho, gap, moments)
        for j in range(len(gap)):
            moments[j] /= np.pi / 2
        for j in range(len(slopes)):
            slopes[j] = 0
    elif form == Form.ERF:
        erf_gelu.erf_row(pairs, left, right, a, b, out)
    elif form == Form.GELU:
        erf_gelu.gelu_row(pairs, left, right, 1.0, 1.0, out)
    else:
        for j in range(len(gap)):
            d, d2 = left[0][j], right[0][j]
            if form == Form.WAVE:
                moments[j], slope = closed_forms.wave_moments(rho[j], gap[j], d, d2, a, b)
            elif form == Form.EXP:
                moments[j], slope = closed_forms.exp_moments(rho[j], d, d2, a)
            else:
                moments[j], slope = closed_forms.gaussian_moments(rho[j], gap[j], d, d2, a, b)
            if len(slopes):
                slopes[j] = slope
