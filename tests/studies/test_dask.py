"""A real scheduler and two worker processes, on loopback."""

import json
import logging
import threading
import time

import numpy as np
import psutil
import pytest

import widelimit as wl
from widelimit._cli import main

distributed = pytest.importorskip("distributed")


def test_a_cluster_gives_the_local_numbers_even_when_a_worker_is_killed(tmp_path, rng, capsys):
    net, x = wl.MLP([64, 64], bias_variance=0.1), rng.standard_normal((400, 3))
    grid = {"widths": range(8, 16), "effort": 0.02, "rng": 0}
    local = wl.sweep(net, x[:2], **grid)
    path = tmp_path / "runs.jsonl"
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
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
            "--widths 8,9 --effort 0.02 --bias-variance 0.1 --scheduler "
            + cluster.scheduler_address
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


def test_a_lost_scheduler_gets_one_line(monkeypatch, capsys):
    def lose_the_scheduler(*_, executor, **__):
        waiting = executor.submit(abs, 1)
        cluster.close()
        log.error("As the client does when it fails to reconnect.")
        waiting.result()

    log = logging.getLogger("distributed.client")
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler()])
    monkeypatch.setattr(wl, "sweep", lose_the_scheduler)
    monkeypatch.setattr("widelimit._cli.cluster._CONNECT_SECONDS", 2)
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
