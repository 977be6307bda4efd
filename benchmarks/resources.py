"""Threads, growth, memory and waiting times: the figures that have no peer."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from timeit import timeit

import numpy as np
from speed import JOBS, VARIANCES
from timing import best_time

import widelimit as wl

HEADINGS = "Work", "Measured"
RNG = np.random.default_rng(0)


def relu(depth, width=1024):
    return wl.MLP([width] * depth, **VARIANCES)


def peak_bytes(work):
    """The most that NumPy and Python held during `work`, and its result."""
    tracemalloc.start()
    result = work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, result


def threads():
    x, few = RNG.standard_normal((5000, 784)), RNG.standard_normal((4, 3))
    for name, work in (
        ("ReLU kernel", lambda workers: wl.nngp(relu(10), x, workers=workers)),
        ("sampling", lambda workers: wl.sample(relu(3), few, 20_000, rng=0, workers=workers)),
    ):
        (one, result), (two, result2) = (best_time(lambda n=n, f=work: f(n)) for n in (1, 2))
        np.testing.assert_array_equal(result, result2)
        yield f"Two threads against one: {name}", f"{one / two:.2f} times"


def width_independence():
    times = []
    for width in (100, 10**9):
        net = relu(3, width)
        seconds, draws = best_time(lambda net=net: wl.sample(net, [[1, 1, 1]], 10**6, rng=0))
        np.testing.assert_allclose(draws.var(), wl.nngp(net, [[1, 1, 1]]).item(), rtol=0.02)
        times.append(f"{seconds:.2g} s")
    yield "10⁶ draws on one input, widths 100 and 10⁹", " and ".join(times)


def growth():
    """The small job is repeated for about as long as the large one takes, and the two alternate.

    On a shared host, the best of some short runs finds a quiet moment that no long run gets.
    """
    x = RNG.standard_normal((10_000, 100))
    for name, job, work in (
        ("rows, 1000 to 10,000", 100, lambda times: wl.nngp(relu(10), x[: 1000 * times])),
        ("depth, 30 to 300", 10, lambda times: wl.nngp(relu(30 * times), x[:2000])),
        ("draws, 10⁴ to 10⁵", 10, lambda times: wl.sample(relu(3), x[:4], 10_000 * times, rng=0)),
    ):
        runs = [lambda times=times, work=work: work(times) for times in (1, 10)]
        held, held2 = (peak_bytes(run)[0] for run in runs)  # This also warms both up.
        rounds = [(timeit(runs[0], number=job) / job, timeit(runs[1], number=1)) for _ in range(3)]
        small, large = np.min(rounds, axis=0)
        found = f"time × {large / small:.1f}, memory × {held2 / held:.1f}"
        yield f"Ten times the {name}", found


def nearly_parallel_rows():
    x = np.random.default_rng(1).standard_normal((300, 10))
    for name in ("elu", "hardtanh"):
        net = wl.MLP([1024] * 30, activation=name, weight_variance=1, bias_variance=0.3)
        seconds, found = best_time(lambda net=net: wl.kernels(net, x), 1)
        few = wl.kernels(net, x[:4])  # Too few pairs to be interpolated.
        np.testing.assert_allclose(found.nngp[:4, :4], few.nngp, rtol=1e-9)
        np.testing.assert_allclose(found.ntk[:4, :4], few.ntk, rtol=1e-8)
        yield f"Both kernels of 300 × 10 through 30 {name} layers", f"{seconds:.1f} s"


def memory():
    x = RNG.standard_normal((20_000, 784))
    peak, kernel = peak_bytes(lambda: wl.nngp(relu(10), x))
    np.testing.assert_allclose(kernel[-9:, :9], wl.nngp(relu(10), x[-9:], x[:9]), rtol=1e-12)
    size = kernel.nbytes
    del kernel
    yield "Kernel of 20,000 rows: memory beyond the result", f"{(peak - size) / 1e6:.0f} MB"

    start = time.perf_counter()
    peak, fitted = peak_bytes(lambda: wl.posterior(relu(10), x, x[:, 0]))
    found = f"{peak / size:.2f} times, in {time.perf_counter() - start:.0f} s"
    np.testing.assert_allclose(fitted.predict(x[:9]).mean, x[:9, 0], atol=1e-8)
    del fitted
    yield "Posterior of 20,000 rows: memory over its kernel's", found

    images = RNG.standard_normal((16, 32, 32, 3))
    net = JOBS["pooled"].network()
    seconds, kernel = best_time(lambda: wl.nngp(net, images), 1)
    peak, corner = peak_bytes(lambda: wl.nngp(net, images[:4]))
    np.testing.assert_allclose(kernel[:4, :4], corner, rtol=1e-12)
    found = f"{1e3 * seconds / (16 * 17 / 2):.1f} ms a pair, {peak / 1e6:.0f} MB"
    yield "3 convolutions, pooled, on 32 × 32 × 3", found


def commands():
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.npy")
        np.save(table, RNG.standard_normal((1599, 12)))

        def run(*arguments):
            command = [sys.executable, "-m", "widelimit", *arguments]
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            return time.perf_counter() - start

        yield "`widelimit --help`", f"{min(run('--help') for _ in range(5)):.2f} s"
        run("report")  # This compiles. waits.py times it.
        yield "`widelimit report` on 1599 × 12", f"{run('report', table):.0f} s"
        yield "`widelimit reproduce`", f"{run('reproduce', '--output', folder):.0f} s"


def rows():
    for group in (threads, width_independence, growth, nearly_parallel_rows, memory, commands):
        yield from group()
