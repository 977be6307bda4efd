"""How long `trained_distance` takes, and to what standard error, at 16 rows and 100 steps.

Run `python benchmarks/training.py`. The aim is ±0.01 within a minute at 2 × 512.
"""

import argparse
import functools
import time

import numpy as np

import widelimit as wl

ROWS, TESTS, FEATURES, STEPS = 16, 10, 8, 100
CASES = {  # The widths, the activation, the weight variance and the learning rate.
    "ReLU, 2 × 512": ([512, 512], "relu", 2.0, 0.25),
    "ReLU, 2 × 32": ([32, 32], "relu", 2.0, 0.25),
    "tanh, 1 × 1024": ([1024], "tanh", 1.5, 1.0),
}
HEADINGS = "Network", "Distance", "Coupling", "NTK error", "Drift", "Networks", "Seconds", "CPU"


def rows(workers):
    points = np.random.default_rng(0).normal(size=(ROWS + TESTS, FEATURES))
    x, tests = points[:ROWS], points[ROWS:]
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] / 2
    measure = functools.partial(wl.trained_distance, steps=STEPS, rng=0, workers=workers)
    measure(wl.MLP([64, 64]), x, y, tests, learning_rate=0.1, effort=0.01)  # Compiles the loops.
    for name, (hidden, activation, variance, rate) in CASES.items():
        net = wl.MLP(hidden, activation=activation, weight_variance=variance, bias_variance=0.1)
        wall, cpu = time.perf_counter(), time.process_time()
        found = measure(net, x, y, tests, learning_rate=rate)
        yield (
            name,
            f"{found.relative:.4f} ± {found.standard_error:.4f}",
            *(f"{each:.3f}" for each in (found.coupling, found.ntk_error, found.ntk_drift)),
            f"{found.networks:,}",
            f"{time.perf_counter() - wall:.0f}",
            f"{time.process_time() - cpu:.0f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="threads; all cores by default")
    workers = parser.parse_args().workers
    print(f"| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
    for row in rows(workers):
        print(f"| {' | '.join(row)} |", flush=True)
