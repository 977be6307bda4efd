"""Data frames of pandas, polars and Arrow as inputs."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import widelimit as wl
from widelimit.sklearn import NetworkKernel, NetworkRegressor

NET = wl.MLP([8], bias_variance=0.1)
# These names are also attributes of tensors and of tables.
COLUMNS = {"detach": [2.0, 1.0], "column_names": [1.0, 3.0]}
frames = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])


@frames
def test_a_frame_is_its_numbers(frame):
    assert (wl.nngp(NET, frame(COLUMNS)) == wl.nngp(NET, [[2, 1], [1, 3]])).all()


@frames
@pytest.mark.parametrize(
    "compare",
    [
        wl.wasserstein,
        wl.sliced_wasserstein,
        wl.gaussian_wasserstein,
        lambda x, x2: wl.sinkhorn_divergence(x, x2, regularization=1),
        lambda x, x2: wl.nngp(NET, x, x2),
        lambda x, x2: wl.posterior(NET, x, [1, 2]).predict(x2),
        NetworkKernel(NET),
    ],
)
def test_columns_that_changed_places_are_refused(frame, compare):
    with pytest.raises(wl.InputError, match="same order"):
        compare(frame(COLUMNS), frame(dict(reversed(COLUMNS.items()))))


@frames
@pytest.mark.parametrize("when", [datetime.datetime(2024, 1, 31), datetime.timedelta(3)])
def test_dates_are_not_numbers(frame, when):
    with pytest.raises(wl.InputError, match="real numbers"):
        wl.nngp(NET, frame({"a": [1.0, 2.0], "on": [when] * 2}))


def test_the_estimators_refuse_polars_dates():
    x = pl.DataFrame({"a": [1.0, 2.0], "on": [datetime.date(2024, 1, 31)] * 2})
    with pytest.raises(wl.InputError, match="column 'on'"):
        NetworkRegressor().fit(x, np.arange(2.0))
