"""The waits that users feel, beside version 1.2, which is taken from git.

Each run is a new process, and the two versions take turns. To hold them to AVX2, set
NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= OPENBLAS_CORETYPE=Haswell ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT, RELEASE = Path(__file__).resolve().parent.parent, "6f60940"
HEADINGS = "Work", "Now", RELEASE, "Ratio", "CPU time, now and then", "Differ by"


def uniform():
    import widelimit as wl

    variances = {"weight_variance": 1 / 3, "bias_variance": [1 / 30, 1 / 768, 1 / 768]}
    net = wl.MLP([256, 256], weights="uniform", **variances)  # PyTorch's defaults.
    x = np.random.default_rng(0).standard_normal((500, 10))
    wl.nngp(net, x[:40])
    return lambda: wl.nngp(net, x)


def modules():
    import torch

    import widelimit as wl

    class Recurrent(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.body = torch.nn.GRU(4, width, batch_first=True)
            self.head = torch.nn.Linear(width, 1)

        def forward(self, x):
            return self.head(self.body(x)[0][:, -1])

    model = wl.TorchModel(lambda width: Recurrent(width), width=128)
    x = np.random.default_rng(0).standard_normal((8, 5, 4))
    wl.sample(model, x, 3, rng=0)
    # The versions draw other modules from one seed. The deviations agree to 4 standard errors.
    return lambda: wl.sample(model, x, 5000, rng=0).std(axis=0)


def convolution():
    def work():
        import widelimit as wl
        from widelimit.layers import Conv, Dense, GlobalAvgPool, Nonlinearity, Sequential

        net = Sequential(*(Conv(64, 3), Nonlinearity("relu")) * 3, GlobalAvgPool(), Dense(1))
        return wl.nngp(net, np.random.default_rng(0).standard_normal((4, 8, 8, 3)))

    return work


def report(*options):
    def work():
        command = sys.executable, "-m", "widelimit", "report", "--json", *options
        answers = json.loads(subprocess.check_output(command))["answers"]
        return [[each["relative"], *each["relative_range"]] for each in answers.values()]

    return work


# The title; what returns the work, after any warm-up; the caches that start empty; and how far the
# results may differ, or None for ranges, which must overlap.
COMPILED, BYTE_COMPILED = "NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX"
ROWS = {
    "uniform": ("NNGP of a default PyTorch MLP, 500 × 10", uniform, (), 1e-6),
    "report": ("`widelimit report`", report, (), None),
    "page": ("The same with its page", lambda: report("--output", "report.html"), (), None),
    "demo": ("The first `make demo`", report, (COMPILED, BYTE_COMPILED), None),
    "compile": ("The same if pip has byte-compiled", report, (COMPILED,), None),
    "convolution": ("The first convolution", convolution, (COMPILED,), 1e-12),
    "modules": ("5000 draws of a `TorchModel`, a GRU of width 128", modules, (), 0.06),
}


def timed(name):
    """In a process of its own. Prints the wall time, the CPU time and the result."""
    work = ROWS[name][1]()
    start, used = time.perf_counter(), sum(os.times()[:4])
    result = np.asarray(work())
    print(json.dumps([time.perf_counter() - start, sum(os.times()[:4]) - used, result.tolist()]))


def empty_cache(parent):
    """It has only the standard library's byte code, as after `make` has installed the package."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    for code in Path(sysconfig.get_path("stdlib")).rglob("__pycache__/*.pyc"):
        if "site-packages" not in code.parts:
            link = folder.joinpath(*code.parts[1:-2], code.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(code)
    return str(folder)


def rows(names, rounds):
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        shutil.copytree(ROOT / "src", Path(folder, "now"))
        shared = os.environ | dict.fromkeys((COMPILED, BYTE_COMPILED), empty_cache(folder))
        shared.pop("PYTHONDONTWRITEBYTECODE", None)
        versions = [shared | {"PYTHONPATH": str(Path(folder, each))} for each in ("now", "src")]

        def run(environment, *arguments):
            options = {"env": environment, "cwd": folder, "stderr": subprocess.DEVNULL}
            return subprocess.check_output([sys.executable, *arguments], **options)

        for version in versions:  # This fills the caches.
            run(version, "-m", "widelimit", "report", "--effort", "0.05", "--output", "warm.html")
        for name in names:
            title, _, emptied, tolerance = ROWS[name]
            runs = []
            for version in versions * rounds:
                fresh = version | {cache: empty_cache(folder) for cache in emptied}
                runs.append(json.loads(run(fresh, Path(__file__).resolve(), "--time", name)))
            (now, used, ours), (then, used_then, theirs) = min(runs[::2]), min(runs[1::2])
            times = f"{now:.2f} s", f"{then:.2f} s", f"{then / now:.2f}"
            differ = difference(np.array(ours), np.array(theirs), tolerance)
            yield title, *times, f"{used:.1f} s, {used_then:.1f} s", differ


def difference(ours, theirs, tolerance):
    if tolerance is None:
        assert (np.maximum(ours, theirs)[:, 1] <= np.minimum(ours, theirs)[:, 2]).all()
        return f"{np.abs(ours / theirs - 1)[:, 0].max():.1%}, and the ranges overlap"
    largest = np.abs(ours - theirs).max() / np.abs(theirs).max()
    assert largest <= tolerance, largest
    return f"{largest:.0e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows")
    parser.add_argument("--rounds", type=int, default=1, help="the runs to take the quickest of")
    parser.add_argument("--time", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        timed(arguments.time)
    else:
        from run import show

        show(HEADINGS, rows(arguments.only, arguments.rounds))
