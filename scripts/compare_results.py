"""Compares seeded results of the public functions between two versions, to guard a refactoring.

    PYTHONPATH=OLD/src python scripts/compare_results.py record old.json
    python scripts/compare_results.py record new.json
    python scripts/compare_results.py compare old.json new.json

Every function is asked about every kind of network, and a refusal is a result too. `compare` lists
the numbers that moved, the words that changed and the fields that went. New fields are allowed.
"""

import functools
import importlib.util
import json
import math
import sys
import warnings
from pathlib import Path

import numpy as np

import widelimit as wl
from widelimit._support.results import plain
from widelimit.layers import Conv, Dense, Dropout, GlobalAvgPool, Nonlinearity, Residual, Sequential

RELU = Nonlinearity("relu")
VARIANCES = {"weight_variance": 2.0, "bias_variance": 0.1}
ROWS = np.sin(np.arange(1.0, 13) ** 2).reshape(4, 3)
IMAGES = np.sin(np.arange(1.0, 37) ** 2).reshape(4, 3, 3, 1)
TARGETS = np.array([0.5, -1.0, 0.3])
SEEDED = {"effort": 0.02, "rng": 0}


def default_module(width):
    from torch import nn

    return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1))


def networks():
    dense = functools.partial(Dense, **VARIANCES)
    yield "mlp", wl.MLP([16, 16], **VARIANCES), ROWS
    yield "mlp as layers", Sequential(dense(16), RELU, dense(16), RELU, dense(1)), ROWS
    yield "unequal tanh", wl.MLP([8, 24], activation="tanh", **VARIANCES), ROWS
    yield "standard", wl.MLP([16], parameterization="standard", **VARIANCES), ROWS
    yield "no hidden layer", wl.MLP([], **VARIANCES), ROWS
    yield "uniform", wl.MLP([16], weights="uniform", **VARIANCES), ROWS
    yield "residual", Sequential(dense(16), Residual(RELU, dense(16)), RELU, dense(1)), ROWS
    yield "dropout", Sequential(dense(16), RELU, Dropout(0.2), dense(1)), ROWS
    yield "convolution", Sequential(Conv(8, 2), RELU, GlobalAvgPool(), dense(1)), IMAGES
    if importlib.util.find_spec("torch"):
        import torch

        torch.manual_seed(0)
        yield "converted", wl.from_torch(default_module(16), quiet=True), ROWS
        yield "sampled module", wl.TorchModel(default_module, width=16), ROWS


def conditioned(net, x):
    fitted = wl.finite_posterior(net, x[:3], TARGETS, noise_variance=0.5, **SEEDED)
    return [fitted.predict(x[3:]), fitted.distance(x[3:]), fitted.evidence()]


def trained(net, x):
    options = {"steps": 10, "learning_rate": 0.02, "tolerance": 0.05}
    return wl.trained_distance(net, x[:3], TARGETS, x[3:], **options, **SEEDED)


def by_question(function, questions, *arguments, **options):
    def ask(of, net, x):
        return function(net, x, *arguments, of=of, **options, **SEEDED)

    return {f"{function.__name__} of {of}": functools.partial(ask, of) for of in questions}


CALLS = {
    "kernels": wl.kernels,
    "layer_kernels": wl.layer_kernels,
    "signal_propagation": lambda net, x: wl.signal_propagation(net),
    "sample": lambda net, x: wl.sample(net, x, 3, rng=0),
    "sample_limit": lambda net, x: wl.sample_limit(net, x, 3, rng=0),
    "sample_kernels": lambda net, x: wl.sample_kernels(net, x, 2, rng=0),
    "finite_width_corrections": lambda net, x: wl.finite_width_corrections(net, x, **SEEDED),
    "bound": wl.bound,
    "sup_norm_bound": lambda net, x: wl.sup_norm_bound(net, x[0] - 0.1, x[0] + 0.1, cells=2),
    "distance of one row": lambda net, x: wl.distance(net, x[:1], **SEEDED),
    "distance": lambda net, x: wl.distance(net, x, **SEEDED),
    "empirical_distance": lambda net, x: wl.empirical_distance(net, x, draws=50, rng=0),
    **by_question(wl.marginal_distance, ("outputs", "differences")),
    **by_question(wl.required_width, ("joint", "outputs", "differences"), 0.02),
    **by_question(wl.sweep, ("joint", "differences"), widths=[8, 32]),
    "finite_posterior": conditioned,
    "trained_distance": trained,
    "report": lambda net, x: wl.report(net, x, tolerance=0.02, **SEEDED),
    "posterior": lambda net, x: wl.posterior(net, x[:3], TARGETS, noise_variance=0.1).predict(x),
    "gradient_flow": lambda net, x: wl.gradient_flow(net, x[:3], TARGETS).predict(x, time=5),
    "tune": lambda net, x: wl.tune(net, x[:3], TARGETS),
}


def record(path):
    warnings.simplefilter("ignore", wl.AccuracyWarning)
    results = {}
    for kind, net, x in networks():
        for name, call in CALLS.items():
            try:
                results[f"{name}, {kind}"] = plain(call(net, x))
            except wl.InputError as refusal:
                results[f"{name}, {kind}"] = f"{type(refusal).__name__}: {refusal}"
    Path(path).write_text(json.dumps(results), encoding="utf-8")


def differences(old, new, place=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for name, item in old.items():
            yield from differences(item, new.get(name, "(gone)"), f"{place} / {name}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place} / {index}")
    elif isinstance(old, float) and isinstance(new, float):
        if not math.isclose(old, new, rel_tol=1e-9, abs_tol=1e-14):
            yield f"{place}: {old:.6g} → {new:.6g}"
    elif old != new:
        yield f"{place}: {old!r:.150} → {new!r:.150}"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", path]:
            record(path)
        case ["compare", *paths] if len(paths) == 2:
            old, new = (json.loads(Path(each).read_text(encoding="utf-8")) for each in paths)
            found = list(differences(old, new))
            print(*found, f"{len(found)} differences in {len(old)} results", sep="\n")
            sys.exit(bool(found))
        case _:
            sys.exit(__doc__)
