"""What a tile costs on a Dask cluster, and from that a projection for CIFAR-10 with Myrtle-5.

    python benchmarks/cluster.py

It starts a scheduler and two workers on this machine, each in a process of its own. All times are
CPU times, and bytes are counted where they enter a socket.
"""

import logging
import math
import pickle
import time
from unittest import mock

import numpy as np
from distributed import Client, SubprocessCluster
from rich.filesize import decimal
from speed import JOBS
from tornado.iostream import IOStream

import widelimit as wl
from widelimit._limit.kernels import tiling
from widelimit._limit.kernels.program import Program, build_program
from widelimit._networks.graph import lower
from widelimit._support.blas import one_blas_thread

IMAGES, SHAPE = 50_000, (32, 32, 3)
BLOCKS = 60  # On a side, in the run that measures the cost of scheduling.
MYRTLE = JOBS["myrtle"].network()
rng = np.random.default_rng(0)


def cpu_time(work):
    """The least of three calls after a warm-up, and the result."""
    times = []
    for _ in range(4):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times[1:]), result


def count_bytes():
    def write(stream, data, real=IOStream.write_to_fd):
        written = real(stream, data)
        IOStream.bytes_written += written
        return written

    IOStream.bytes_written, IOStream.write_to_fd = 0, write


def meters():
    return IOStream.bytes_written, time.process_time()


def measured(client, net, x):
    """Bytes sent and CPU time for one kernel: rows for this process, the scheduler and workers."""

    def read():
        workers = np.sum(list(client.run(meters).values()), axis=0)
        return np.array([meters(), client.run_on_scheduler(meters), workers])

    before = read()
    kernel = wl.nngp(net, x, executor=client)
    used = read() - before
    assert (kernel == wl.nngp(net, x)).all()
    return used


def main():
    program = build_program(lower(MYRTLE, SHAPE), tangent=False)
    blocks = tiling.blocks_of(program, IMAGES)
    size = blocks[0].stop
    x = rng.standard_normal((6 * size, *SHAPE))
    with one_blas_thread():
        preparing, left = cpu_time(lambda: program.prepare(x[:size]))
        right = program.prepare(x[size : 2 * size])
        computing, _ = cpu_time(lambda: program.run(left, right))
    panel = max(1, tiling.PANEL_BYTES // (left.nbytes + 1))
    block_bytes = len(pickle.dumps(left))

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        SubprocessCluster(
            n_workers=2, threads_per_worker=1, silence_logs=logging.ERROR, **options
        ) as cluster,
        Client(cluster) as client,
        mock.patch.object(Program, "largest_block", size),
    ):
        client.wait_for_workers(2)
        for run in (lambda work: work(), client.run_on_scheduler, client.run):
            run(count_bytes)
        real = measured(client, MYRTLE, x)
        # The scheduler's idle time would swamp its work for a few slow tiles. So that is measured
        # on many tiles of the same size, from a network and inputs that cost next to nothing.
        cheap, rows = wl.MLP([8] * 4), rng.standard_normal((BLOCKS * size, 2))
        measured(client, cheap, rows[: 4 * size])
        each = measured(client, cheap, rows) / math.comb(BLOCKS + 1, 2)

    tiles = math.comb(len(blocks) + 1, 2)
    seconds = computing + preparing / min(panel, len(blocks)) + each[2, 1]
    inputs = 8 * IMAGES * math.prod(SHAPE)
    # The client waits for each result in turn, so its time and the scheduler's may not overlap.
    cores = seconds / each[:2, 1].sum()
    print("Measured")
    for name, value in {
        "A tile": f"{size} × {size} pairs, {computing:.3g} s",
        "A pair": f"{1e3 * computing / size**2:.3g} ms",
        "A prepared block": f"{decimal(block_bytes)}, {preparing:.3g} s; {panel} in a panel",
        f"Sent by the client for {len(x)} images of {decimal(x.nbytes)}": decimal(int(real[0, 0])),
        "Sent by the workers for each of their 21 tiles": decimal(int(real[2, 0] / 21)),
        "Sent by the client for each tile, besides images": decimal(int(each[0, 0])),
        "Through the scheduler for each tile, in and out": decimal(int(each[:, 0].sum())),
        "Scheduler's time for each tile": f"{1e3 * each[1, 1]:.2g} ms",
        "Client's time for each tile": f"{1e3 * each[0, 1]:.2g} ms",
    }.items():
        print(f"  {name}: {value}")
    print(f"Projected for {IMAGES:,} images, NNGP")
    for name, value in {
        "Tiles": f"{tiles:,}",
        "Core-hours": f"{tiles * seconds / 3600:,.0f}",
        "The kernel on disk": decimal(8 * IMAGES**2),
        "Images, sent once and held by the scheduler": decimal(inputs),
        "Through the scheduler, in all": decimal(int(2 * inputs + tiles * each[:, 0].sum())),
        "Between workers, if no tile finds a block at hand": (
            f"{decimal(2 * block_bytes * tiles)}, or {decimal(int(2 * block_bytes / seconds))}/s "
            "for each core"
        ),
        "Scales to": f"{cores:,.0f} workers of one core, which take "
        f"{tiles * seconds / cores / 3600:,.1f} hours",
    }.items():
        print(f"  {name}: {value}")


if __name__ == "__main__":
    main()
