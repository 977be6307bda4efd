"""The tables in the source are what their scripts print, and as accurate as they claim."""

import runpy
from pathlib import Path

import mpmath
import numpy as np
import pytest

from widelimit._networks.activations import arcs

FIT_ARCS = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / "fit_arcs.py"))


def test_every_table_of_arcs_has_a_fit():
    tuples = {name: value for name, value in vars(arcs).items() if isinstance(value, tuple)}
    tables = {name for name, value in tuples.items() if isinstance(value[0], float)}
    assert tables == FIT_ARCS["FITS"].keys()
    assert FIT_ARCS["SMALL_GAP"] == arcs._SMALL_GAP


@pytest.mark.parametrize("name", FIT_ARCS["FITS"])
def test_a_table_of_arcs_is_its_fit_and_good_to_rounding(name):
    fit, table = FIT_ARCS["FITS"][name], getattr(arcs, name)
    assert table == fit.coefficients()
    with mpmath.workdps(50):
        for x in mpmath.linspace(1e-9, fit.end, 200):
            value = mpmath.fsum(each * x**power for power, each in enumerate(table))
            assert abs(value / fit.function(x) - 1) < 2 * np.finfo(float).eps
