"""One seed gives one result wherever the runs are made, and no run is made twice."""

import functools
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import loss_curves
import pytest
from cases import TESTS

import widelimit as wl

GRID = {"widths": [64, 256], "rates": (1e-4, 1)}
TRAIN = functools.partial(loss_curves.train, shape="cliff")
KILLED = """
import sys, loss_curves, psutil, widelimit as wl

calls = []

def train(width, rate):
    calls.append(rate)
    if len(calls) == 24:
        assert "torch" not in sys.modules
        psutil.Process().kill()
    return loss_curves.train(width, rate, shape="cliff")

wl.learning_rate_transfer(train, widths=[64, 256], rates=(1e-4, 1), rng=5, output=sys.argv[1])
"""


@pytest.fixture(scope="module")
def expected():
    return wl.learning_rate_transfer(TRAIN, **GRID, rng=5)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def counted(calls):
    def train(width, rate):
        calls.append((width, rate))
        return TRAIN(width, rate)

    return train


def test_it_resumes_after_a_kill(expected, counted, calls, tmp_path):
    path, environment = tmp_path / "runs.jsonl", os.environ | {"PYTHONPATH": str(TESTS)}
    assert subprocess.run([sys.executable, "-c", KILLED, path], env=environment).returncode
    assert len(path.read_text().splitlines()) == 23
    assert wl.learning_rate_transfer(counted, **GRID, output=path) == expected
    assert len(calls) == len(expected.runs) - 23


def test_a_wider_search_keeps_the_runs_of_one_that_ended_at_an_edge(
    expected, counted, calls, tmp_path
):
    options = GRID | {"output": tmp_path / "runs.jsonl", "rng": 5}
    assert wl.learning_rate_transfer(counted, **options | {"rates": (1e-4, 1e-3)}).exponent is None
    calls.clear()
    assert wl.learning_rate_transfer(counted, **options) == expected
    assert (64, 1e-4) not in calls and (64, 1) in calls


def test_the_journal_of_another_training_or_seed_is_refused(tmp_path):
    options = {"widths": [8, 16], "rates": (1e-4, 1e-3), "output": tmp_path / "runs.jsonl"}
    wl.learning_rate_transfer(TRAIN, **options, rng=5)
    with pytest.raises(wl.InputError, match="seed 5, not 6"):
        wl.learning_rate_transfer(TRAIN, **options, rng=6)
    with pytest.raises(wl.InputError, match=r"shape='cliff'\), not train\(shape='ledge'"):
        wl.learning_rate_transfer(functools.partial(TRAIN, shape="ledge"), **options)


def test_threads(expected):
    assert wl.learning_rate_transfer(TRAIN, **GRID, rng=5, workers=3, progress=True) == expected
    with ThreadPoolExecutor(3) as pool:
        assert wl.learning_rate_transfer(TRAIN, **GRID, rng=5, executor=pool) == expected


@pytest.mark.slow
def test_processes(expected):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert wl.learning_rate_transfer(TRAIN, **GRID, rng=5, executor=pool) == expected
        with pytest.raises(wl.InputError, match="top level of a module"):
            wl.learning_rate_transfer(lambda *at: TRAIN(*at), **GRID, executor=pool)


@pytest.mark.slow
def test_dask(expected, tmp_path):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        options = GRID | {"rng": 5, "executor": client}
        path = tmp_path / "runs.jsonl"
        assert wl.learning_rate_transfer(lambda *at: TRAIN(*at), **options, output=path) == expected
        assert len(path.read_text().splitlines()) == len(expected.runs)
        with pytest.raises(wl.InputError, match=r"width 64 .* ZeroDivisionError"):
            wl.learning_rate_transfer(lambda *_: 1 / 0, **options)
