import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit import layers
from widelimit._studies import reports, wording
from widelimit._support.errors import import_extra


def test_a_report_on_some_of_the_rows_says_so(monkeypatch, rng):
    monkeypatch.setattr(reports, "MAX_ROWS", 3)
    found = wl.report(wl.MLP([16]), rng.standard_normal((9, 2)), effort=0.01)
    assert (found.inputs.rows, found.inputs.rows_used) == (9, 3)
    assert "a random 3 of the 9 rows" in repr(found)
    assert "a random 3 used" in wording.setting(found)[1].text


def test_the_recorded_seed_repeats_a_report():
    net, x = wl.MLP([16]), [[1, 2], [2, -1]]
    first = wl.report(net, x, effort=0.01)
    assert wl.report(net, x, effort=0.01, rng=first.seed, workers=1).to_dict() == first.to_dict()


def test_the_limit_in_brief():
    limit = wl.report(
        wl.MLP([], outputs=4, weight_variance=2), [[3, 0], [0, 4], [0, 4], [0, 0]]
    ).limit
    assert limit.size == pytest.approx(2 * np.sqrt(41))
    assert limit.deviation_range == (0, 4)
    assert limit.correlation_range == (0, 1)
    assert (limit.rank, limit.leading_directions, limit.repeated_rows) == (2, 2, 1)


def test_a_convolutional_report_leaves_out_the_bound_and_says_why(rng):
    parts = layers.Conv(8, 2), layers.Nonlinearity("relu"), layers.GlobalAvgPool(), layers.Dense(1)
    found = wl.report(
        layers.Sequential(*parts), rng.standard_normal((2, 3, 3, 1)), effort=0.02, rng=0
    )
    assert found.distance.lower <= found.distance.upper
    assert found.bound is found.paper_bound is found.required_width.guaranteed is None
    assert "narrowest hidden layer needs" in wording.verdict(found)
    assert "fully connected networks only" in found.notes[0]
    assert json.loads(json.dumps(found.to_dict()))["network"]["layers"][1]["activation"] == "relu"


@given(st.floats(1e-300, 1e300))
def test_printed_bounds_are_rounded_outwards(value):
    low, high = (float(show(value).replace(",", "")) for show in (wording.down, wording.up))
    assert 0.99 * value <= low <= value * (1 + 1e-13)
    assert value * (1 - 1e-13) <= high <= 1.01 * value


def test_a_missing_extra_names_the_install_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[dask\]"'):
        import_extra("a_module_that_is_absent", "dask")


@pytest.mark.parametrize("outputs", [10**6, 10**8])
def test_many_outputs_get_fewer_draws(outputs):
    found = wl.report(wl.MLP([8], outputs=outputs), [[1, 0]])
    assert found.distance.value > 0
    assert found.empirical_distance is None
    assert "takes too long" in found.notes[0]
