"""A real scheduler and two worker processes, on loopback."""

import contextlib
import functools
import itertools
import json
import logging
import os
import subprocess
import sys
import threading
import time
import types
import warnings

import numpy as np
import psutil
import pytest

import widelimit as wl
from widelimit import layers
from widelimit._cli import main
from widelimit._limit.kernels import driver, long_run, tiling
from widelimit._limit.kernels.long_run import write_kernel
from widelimit._limit.kernels.program import Program
from widelimit._support import cluster as sending
from widelimit._support import parallel
from widelimit._support.parallel import Runner

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def sent(client, monkeypatch):
    """The bytes of each graph that is sent. Those above Dask's threshold are an error."""
    sizes = []

    def record(function, *arguments, real, **options):
        sizes.append(len(distributed.protocol.pickle.dumps((function, arguments))))
        return real(function, *arguments, **options)

    for name in ("submit", "map"):
        monkeypatch.setattr(client, name, functools.partial(record, real=getattr(client, name)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        yield sizes


@pytest.mark.slow
def test_a_limits_factor_travels_once(client, sent, rng):
    net, x = wl.MLP([8]), rng.standard_normal((300, 5))
    drawn = wl.sample_limit(net, x, 20_000, rng=0, executor=client)
    assert (drawn == wl.sample_limit(net, x, 20_000, rng=0)).all()
    assert 1 < sum(sent) / (8 * 300**2) < 1.3


def test_large_data_needs_no_large_graph(client, sent):
    table = np.arange(2e6)
    found = Runner(executor=client).map(functools.partial(np.dot, table), [table, -table], "Test")
    assert list(found) == pytest.approx([table @ table, -table @ table])
    assert sum(sent) < 3.1 * table.nbytes
    assert list(Runner(executor=client).map(len, np.split(table, 8), "Test")) == [250_000] * 8


def test_code_that_a_worker_lacks_is_named(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    exec("def function(task): return task", vars(module))
    with pytest.raises(wl.InputError, match=r"only_here.*PYTHONPATH"):
        list(Runner(executor=client).map(module.function, [1], "Test"))


def test_a_worker_of_another_version_is_refused(client, monkeypatch):
    theirs = wl.__version__
    monkeypatch.setattr(wl, "__version__", "9")
    with pytest.raises(wl.InputError, match=f"has widelimit {theirs}, not 9"):
        wl.nngp(wl.MLP([4]), np.eye(3), executor=client)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "cause"),
    [("__version__ = '1.0.0'", "has widelimit 1.0.0"), ("import absent", "No module named")],
)
def test_a_worker_without_our_modules_is_refused(tmp_path, package, cause):
    (tmp_path / "widelimit.py").write_text(package)
    with (
        distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        subprocess.Popen(
            [
                *(sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address),
                *("--no-nanny", "--no-dashboard", "--host=127.0.0.1"),
            ],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
        ) as worker,
    ):
        try:
            client.wait_for_workers(1, timeout=60)
            with pytest.raises(wl.InputError, match=cause):
                wl.nngp(wl.MLP([4]), np.eye(3), executor=client)
        finally:
            worker.kill()


def test_a_large_cluster_is_given_enough_tasks(client, monkeypatch):
    monkeypatch.setattr(client, "nthreads", lambda: {"first": 50, "second": 50})
    tasks = itertools.count()
    with contextlib.closing(Runner(executor=client).map(abs, tasks, "Test")) as outcomes:
        assert next(outcomes) == 0 and next(tasks) > 200


@pytest.mark.slow
def test_a_kernel_outlives_every_worker_that_held_its_inputs(
    client, sent, rng, tmp_path, monkeypatch
):
    net = layers.Sequential(
        layers.Conv(4, 2), layers.Nonlinearity("relu"), layers.GlobalAvgPool(), layers.Dense(1)
    )
    x = rng.standard_normal((24, 4, 4, 2000))
    monkeypatch.setattr(Program, "largest_block", 2)
    monkeypatch.setattr(tiling, "PANEL_BYTES", 1)  # Blocks are then prepared again and again.
    monkeypatch.setattr(parallel, "_EXECUTOR_BACKLOG", 8)
    monkeypatch.setattr(sending, "_PIECE_BYTES", 2**18)  # A block takes two pieces.
    expected, stored = wl.ntk(net, x), itertools.count(1)

    def store(outs, tile, real=driver._store):
        if len(outs[0]) == len(x) and next(stored) == 30:
            for pid in client.run(os.getpid).values():
                psutil.Process(pid).kill()
        real(outs, tile)

    monkeypatch.setattr(driver, "_store", store)
    write_kernel(net, x, "ntk", tmp_path / "K.npy", False, Runner(1, client), print)
    assert next(stored) == 79
    assert (np.load(tmp_path / "K.npy") == expected).all()
    assert x.nbytes < sum(sent) < 1.5 * x.nbytes


@pytest.mark.slow
def test_a_cluster_gives_the_local_numbers_even_when_a_worker_is_killed(client, tmp_path, rng):
    net, x = wl.MLP([64, 64], bias_variance=0.1), rng.standard_normal((400, 3))
    grid = {"widths": range(8, 16), "effort": 0.02, "rng": 0}
    local = wl.sweep(net, x[:2], **grid)
    path = tmp_path / "runs.jsonl"
    cluster = client.cluster
    client.wait_for_workers(2)
    assert (wl.ntk(net, x, executor=client) == wl.ntk(net, x)).all()
    drawn = wl.sample(net, x[:5], 20_000, rng=1, executor=client)
    assert (drawn == wl.sample(net, x[:5], 20_000, rng=1)).all()

    victim, done_at_kill = psutil.Process(cluster.workers[0].pid), []

    def kill_after_the_first_point():
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and not (path.exists() and path.stat().st_size):
            time.sleep(0.002)
        victim.kill()
        done_at_kill.append(len(path.read_bytes().splitlines()))

    killer = threading.Thread(target=kill_after_the_first_point)
    killer.start()
    assert wl.sweep(net, x[:2], **grid, output=path, executor=client) == local
    killer.join()
    assert 0 < done_at_kill[0] < len(local.points)

    np.save(tmp_path / "x.npy", x[:2])
    flags = (
        "--widths 8,9 --effort 0.02 --bias-variance 0.1 --scheduler " + cluster.scheduler_address
    )
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "sweep",
                str(tmp_path / "x.npy"),
                "--output",
                str(tmp_path / "cli.jsonl"),
                *flags.split(),
            ]
        )
    lines = (tmp_path / "cli.jsonl").read_text().splitlines()
    assert [json.loads(line)["distance"] for line in lines] == [
        point.distance.to_dict() for point in local.points[:2]
    ]


@pytest.mark.slow
def test_waiting_for_the_first_worker_is_not_counted_as_work(tmp_path, monkeypatch):
    def time_left(*arguments, real=long_run.time_left):
        workers_at_start.append(len(client.nthreads()))
        return real(*arguments)

    net, x, workers_at_start = wl.MLP([4]), np.eye(3), []
    expected = wl.nngp(net, x)
    monkeypatch.setattr(long_run, "time_left", time_left)
    with (
        distributed.LocalCluster(
            n_workers=0, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        (late := threading.Timer(0.5, cluster.scale, [1])).start()
        write_kernel(net, x, "nngp", tmp_path / "K.npy", False, Runner(1, client), print)
        late.join()
    assert workers_at_start == [1]
    assert (np.load(tmp_path / "K.npy") == expected).all()


def test_a_lost_scheduler_gets_one_line(monkeypatch, capsys):
    def lose_the_scheduler(*_, executor, **__):
        waiting = executor.submit(abs, 1)
        cluster.close()
        log.error("As the client does when it fails to reconnect.")
        waiting.result()

    log = logging.getLogger("distributed.client")
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler()])
    monkeypatch.setattr(wl, "sweep", lose_the_scheduler)
    monkeypatch.setattr("widelimit._cli.options._CONNECT_SECONDS", 2)
    with (
        distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        pytest.raises(SystemExit, match="2"),
    ):
        main(["sweep", "--scheduler", cluster.scheduler_address])
    waiting, error = capsys.readouterr().err.splitlines()
    assert waiting.startswith("Waiting for a worker")
    assert error.startswith("Error: Lost the Dask scheduler")


def test_a_sparse_posterior_has_the_bits_of_threads_and_sends_its_factor_once(client, sent, rng):
    net, x = wl.MLP([8], bias_variance=0.1), rng.normal(size=(20_000, 3))
    fits = [
        wl.posterior(net, x, x[:, 0], noise_variance=0.1, inducing=300, executor=each)
        for each in (client, None)
    ]
    assert fits[0].to_dict() == fits[1].to_dict()
    assert fits[0].predict(x[:5]).to_dict() == fits[1].predict(x[:5]).to_dict()
    assert 8 * 20_000 * 4 < sum(sent) < 8 * (20_000 * 4 + 2 * 300**2)
