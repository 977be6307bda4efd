"""How narrow the bracket of `distance` is, how long it takes, and how often it holds the truth.

Run `python benchmarks/bracket.py [TABLE ...]`. Each table given is standardised and added.
"""

import argparse
import functools
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_iris

import widelimit as wl
from widelimit._networks.graph.patterns import stacks_unrecognised

INPUTS = np.array([(1, 1, 1), (1, -1, 0.5), (-0.5, 2, 0), (0, 1, -1), (2, 0.5, -1), (-1, -1, 1.5)])
DEFAULT = wl.MLP([256, 256])


def two_layers(activation, width, **options):
    variance = 2 if activation == "relu" else 1
    return wl.MLP([width] * 2, activation=activation, weight_variance=variance, **options)


def standardised(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def ratio_cases(tables):
    """Name, network, inputs, and the greatest upper/lower that we aim for."""
    yield "default, 4 inputs", DEFAULT, INPUTS[:4], 1.4
    for activation, aim in (("relu", 1.4), ("tanh", 2)):
        for rows, width in ((2, 16), (6, 16), (6, 128), (2, 1024), (6, 1024)):
            name = f"{activation}, 2 × {width}, {rows} inputs"
            yield name, two_layers(activation, width), INPUTS[:rows], aim
    iris = load_iris().data
    for rows in (32, 150):
        chosen = np.linspace(0, 149, rows).round().astype(int)
        yield f"iris, {rows} rows, raw", DEFAULT, iris[chosen], 3
        yield f"iris, {rows} rows, standardised", DEFAULT, standardised(iris)[chosen], 3
    for path in tables:
        x = wl.read_table(path).values
        yield f"{len(x)} × {x.shape[1]} table", DEFAULT, standardised(x), None


def known_cases():
    """Name, network, inputs, true distance, and runs as (confidence, effort, seeds)."""
    quick, both = [(0.99, 0.1, 200)], [(0.99, 0.1, 200), (0.8, 0.1, 100)]
    for name, net, runs in (
        ("relu, 2 × 16, one input", two_layers("relu", 16), [*both, (0.99, 1, 40)]),
        ("relu, 2 × 2, one input", two_layers("relu", 2), quick),
        (
            "tanh, 2 × 64, biases, 3 outputs",
            two_layers("tanh", 64, bias_variance=0.1, outputs=3),
            quick,
        ),
    ):
        yield name, net, INPUTS[:1], wl.distance(net, INPUTS[:1]).value, runs
    # Without biases, ReLU's outputs at multiples of one input are the same multiples of one output.
    net, multiples = two_layers("relu", 256), np.array([1, 2, 0.5])
    truth = np.linalg.norm(multiples) * wl.distance(net, INPUTS[:1]).value
    yield "relu, 2 × 256, 3 multiples", net, np.outer(multiples, INPUTS[0]), truth, both
    # A linear network on k orthonormal inputs has the law of one input with k outputs.
    truth = wl.distance(wl.MLP([32], activation="identity", outputs=4), np.eye(4)[:1]).value
    yield (
        "identity, 1 × 32, 4 orthonormal",
        wl.MLP([32], activation="identity"),
        np.eye(4),
        truth,
        quick,
    )


def ends(net, x, confidence, effort, seed):
    with stacks_unrecognised():  # Nothing exact is then known, so both ends are sampled.
        found = wl.distance(net, x, confidence=confidence, effort=effort, rng=seed, workers=1)
    return found.lower, found.upper


def ratios(tables):
    table = Table(
        "case", "lower", "value", "upper", "ratio", "aim", "seconds", "CPU s", box=box.MARKDOWN
    )
    for activation in ("relu", "tanh"):  # Compiles what the timed calls use.
        wl.distance(two_layers(activation, 16), INPUTS, effort=0.01, rng=0)
    for name, net, x, aim in ratio_cases(tables):
        start, cpu_start = time.perf_counter(), time.process_time()
        found = wl.distance(net, x, rng=0)
        seconds, ratio = time.perf_counter() - start, found.upper / found.lower
        cpu = time.process_time() - cpu_start
        verdict = "" if aim is None else f"{aim}{'' if ratio <= aim else ' MISSED'}"
        numbers = (f"{each:.3g}" for each in (found.lower, found.value, found.upper))
        table.add_row(name, *numbers, f"{ratio:.2f}", verdict, f"{seconds:.1f}", f"{cpu:.1f}")
    return table


def coverage(pool):
    columns = (
        "confidence",
        "effort",
        "seeds",
        "lower too high",
        "upper too low",
        "no bracket",
        "median ends / truth",
    )
    table = Table("case", *columns, box=box.MARKDOWN)
    for name, net, x, truth, runs in known_cases():
        for confidence, effort, seeds in runs:
            run = functools.partial(ends, net, x, confidence, effort)
            lower, upper = np.array(list(pool.map(run, range(seeds), chunksize=5))).T / truth
            misses = (np.count_nonzero(each) for each in (lower > 1, upper < 1, np.isinf(upper)))
            counts = (confidence, effort, seeds, *misses)
            table.add_row(
                name, *map(str, counts), f"{np.median(lower):.2f}, {np.median(upper):.2f}"
            )
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*")
    console = Console(width=140)
    console.print(ratios(parser.parse_args().tables))
    with ProcessPoolExecutor() as pool:
        console.print(coverage(pool))


if __name__ == "__main__":
    main()
