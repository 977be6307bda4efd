"""The time and memory of sparse fits, each in a process of its own. Needs Linux or macOS."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS, TESTS, FEATURES = 1_000_000, 10_000, 10


def friedman(rows):
    """Friedman's first function of five features, beside five idle ones, with noise variance 1."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(rows, FEATURES))
    a, b, c, d, e = x.T[:5]
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return (x - 0.5) * 12**0.5, y + rng.standard_normal(rows)


def fit(rows):
    from widelimit.sklearn import NetworkRegressor

    x, y = friedman(rows + TESTS)
    model = NetworkRegressor(inducing=2000).fit(x[:rows], y[:rows])
    error = np.sqrt(np.mean((model.predict(x[rows:]) - y[rows:]) ** 2))
    print(f"RMSE {error:.4g}; a pickle of {len(pickle.dumps(model)) / 1e6:.0f} MB")


def write_tables(folder):
    import pandas as pd

    table = pd.DataFrame(np.column_stack(friedman(ROWS + TESTS)), columns=[*"abcdefghij", "y"])
    table[:ROWS].to_csv(folder / "train.csv", index=False)
    table[:ROWS].to_parquet(folder / "train.parquet")
    table[ROWS:].to_csv(folder / "test.csv", index=False)


def measure(name, *arguments):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        said = child.stdout.read().strip()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{name} failed.")
    gigabytes = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"| {name} | {time.perf_counter() - start:.0f} s | {gigabytes:.2f} GB | {said} |")


def main():
    for rows in (ROWS // 10, ROWS):
        measure(f"NetworkRegressor, {rows:,} rows", __file__, "fit", str(rows))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, __file__, "write", name], check=True)
        for train in ("train.parquet", "train.csv"):
            files = folder / train, folder / "test.csv", "--output", folder / "out.csv"
            measure(train, "-m", "widelimit", "predict", *files, "--target", "y")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fit", rows]:
            fit(int(rows))
        case ["write", name]:
            write_tables(Path(name))
        case _:
            main()
