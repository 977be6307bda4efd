"""The finite posterior: time to an accuracy, and effective samples beside NumPyro's NUTS.

Prints Markdown.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from run import show

import widelimit as wl
from widelimit._finite.conditioning import diagnostics, hmc
from widelimit._support.parallel import Runner

NETWORK = {"hidden": [256, 256], "weight_variance": 2.0, "bias_variance": 0.1}
NOISE, TESTS = 0.1, 10
ROWS = (100, 500)
PEERS = {
    "NUTS on all weights": {"integrated": False, "step": 0.005, "warmup": 50, "seconds": 50},
    "NUTS, last layer integrated out": {
        "integrated": True,
        "step": 0.02,
        "warmup": 50,
        "seconds": 40,
    },
}
ACCURACY = ("Rows", "Method", "Error of the mean", "Wall", "CPU", "R̂", "Least ESS")
SAMPLERS = ("Sampler", "Median ESS", "Wall", "CPU", "ESS a second", "Times as fast", "Differ by")
PEER_CHAINS = 2
LARGEST_DIFFERENCE = 5  # Standard errors.


def problem(rows):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows + TESTS, 8))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] / 2 + 0.3 * generator.standard_normal(len(x))
    return {"x": x[:rows], "y": y[:rows], "x_test": x[rows:]}


def timed(x, y, x_test, **options):
    """The fit, its prediction, and the wall and CPU seconds of both, warm-up included."""
    wall, cpu = time.perf_counter(), time.process_time()
    fitted = wl.finite_posterior(wl.MLP(**NETWORK), x, y, noise_variance=NOISE, rng=0, **options)
    found = fitted.predict(x_test)
    return fitted, found, time.perf_counter() - wall, time.process_time() - cpu


def accuracy_row(rows, found, wall, cpu):
    error = np.sqrt(np.mean(found.mean_standard_error**2 / found.limit.variance))
    times = f"{wall:.0f} s", f"{cpu:.0f} s"
    checks = f"{found.r_hat:.3f}", f"{found.effective_samples:.0f}"
    return str(rows), found.method, f"{error:.3f} deviations", *times, *checks


def ask_peer(python, job, arrays):
    """The means (chains, draws, tests), and the wall and CPU seconds that they took."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(NETWORK | job | {"noise": NOISE}))
        np.savez(folder / "job.npz", **arrays)
        command = [python, Path(__file__).with_name("nuts.py"), folder]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        running = [
            subprocess.Popen([*command, str(each)], env=one_thread) for each in range(PEER_CHAINS)
        ]
        if sum(abs(each.wait()) for each in running):
            raise SystemExit("The peer failed.")
        chains = [dict(np.load(path)) for path in sorted(folder.glob("chain*.npz"))]
    draws = min(len(each["means"]) for each in chains)
    means, wall, cpu = (
        np.array([each[key][:draws] for each in chains], float) for key in ("means", "wall", "cpu")
    )
    return means, wall.sum() / PEER_CHAINS, cpu.sum()


def continued(chains, x_test):
    """As `ask_peer`, for our chains. They go on from their last draws, so neither side warms up."""
    wall, cpu, runner = time.perf_counter(), time.process_time(), Runner()
    states = [chains.sampler.start(each[-1:]) for each in chains.draws]
    stream = np.random.SeedSequence(1)
    draws, logs = hmc._collect(chains.sampler, states, 480, 2**29, stream, runner)
    _, means, _ = dataclasses.replace(chains, draws=draws, log_likelihoods=logs).traces(
        x_test, runner
    )
    return means, time.perf_counter() - wall, time.process_time() - cpu


def sampler_rows(python, arrays, fitted, found):
    """Each sampler is judged on the same quantity: the mean at a test, given the hidden layers."""

    def speed(means, wall, cpu):
        samples = np.median(diagnostics.bulk_ess(means))
        cells = f"{samples:.0f}", f"{wall:.0f} s", f"{cpu:.0f} s", f"{samples / wall:.3g}"
        return samples / wall, cells

    ours, cells = speed(*continued(fitted._method, arrays["x_test"]))
    yield "widelimit", *cells, "", ""
    for title, job in PEERS.items():
        means, *seconds = ask_peer(python, job, arrays)
        error = np.hypot(found.mean_standard_error, diagnostics.mean_standard_error(means))
        apart = np.abs((means.mean(axis=(0, 1)) - found.mean) / error).max()
        if not apart < LARGEST_DIFFERENCE:
            raise SystemExit(f"The means of {title} differ by {apart:.1f} standard errors.")
        theirs, cells = speed(means, *seconds)
        yield title, *cells, f"{ours / theirs:.1f}", f"{apart:.1f} standard errors"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="a Python that has nuts-requirements.txt installed")
    parser.add_argument("--only", choices=["accuracy", "samplers"], help="print one table")
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore", category=wl.AccuracyWarning):
        timed(**problem(100), effort=0.2)  # Compiles the loops, with chains too short to mix.
    fitted, *measured = timed(**problem(100))
    if arguments.only != "samplers":
        larger = timed(**problem(500))[1:]
        show(ACCURACY, [accuracy_row(100, *measured), accuracy_row(500, *larger)])
    if arguments.only != "accuracy":
        show(SAMPLERS, sampler_rows(arguments.peer, problem(100), fitted, measured[0]))
