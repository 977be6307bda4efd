"""`check_scaling` on sound recipes over 20 seeds, and on planted faults beside the coordinate check
of the package mup. Needs PyTorch, pandas and mup.

    python benchmarks/scaling.py [sound] [faults]

The coordinate check counts as showing a fault if some layer's mean absolute output, before any of
four steps, has a slope beyond ±1/4 against the width. muP's outputs may start at a slope of -1/2.
It sees more at a large rate, so it is also run at ten times the recipe's.
"""

import itertools
import sys
from pathlib import Path
from unittest import mock

import mup
import numpy as np
import torch
from mup.coord_check import _get_coord_data

import widelimit as wl

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import recipes

SEEDS, WIDTHS = 20, (32, 64, 128, 256)


def check(make, optimizer, architecture, seed=0):
    options = {"loss": recipes.cross_entropy, "optimizer": optimizer, "rng": seed}
    with mock.patch("widelimit._studies.scaling.public.advise", return_value=None):  # Saves time.
        model = wl.TorchModel(make, width=recipes.BASE)
        return wl.check_scaling(model, recipes.batches_for(architecture), **options)


def sound():
    print("| Model | Right, and passed | Undecided | Largest exponent |\n|---|---|---|---|")
    for architecture in (recipes.MLP, recipes.CNN, recipes.LSTM, recipes.Transformer):
        cases = list(itertools.product(("ntk", "mup", "mean-field"), (False, True), range(SEEDS)))
        right, undecided, largest = 0, 0, 0.0
        for kind, is_adam, seed in cases:
            found = check(*recipes.recipe(architecture, kind, is_adam), architecture, seed)
            right += found.passed and found.regime == recipes.REGIMES[kind]
            undecided += found.regime == "undecided"
            largest = max(largest, *map(abs, found.exponents.values()))
        name = architecture.__name__
        print(f"| {name} | {right} of {len(cases)} | {undecided} | {largest:.2f} |", flush=True)


def coordinate_slope(make, optimizer, architecture, factor):
    """The steepest that a sound recipe would not have."""
    widths = {}

    def built(width):
        widths[module := make(width)] = width
        return module

    def faster(module):
        made = optimizer(module, widths[module])
        for group in made.param_groups:
            group["lr"] *= factor
        return made

    batch, models = recipes.batches_for(architecture)[0], {n: lambda n=n: built(n) for n in WIDTHS}
    table = _get_coord_data(
        models,
        [(batch[0], batch[1].flatten())],
        faster,
        nsteps=4,
        nseeds=5,
        flatten_output=True,
        lossfn="xent",
        cuda=False,
        show_progress=False,
    )
    sizes = table.groupby(["module", "t", "width"])["l1"].mean().unstack()
    slopes = np.polyfit(np.log(WIDTHS), np.log(sizes[(sizes > 0).all(axis=1)]).T, 1)[0]
    names = sizes[(sizes > 0).all(axis=1)].index.get_level_values("module")
    is_output = names.isin(["", "inner", "4", "inner.4", "inner.8", "inner.head"])
    return np.abs(np.where(is_output, slopes - slopes.clip(-0.5, 0), slopes)).max()


def faults():
    print("| Fault | Named | Coordinate check | At 10 times the rate |\n|---|---|---|---|")
    cases = {name: training for name, (training, _, _) in recipes.FAULTS.items()}
    for name, (changes, _, _) in recipes.SPREADING_FAULTS.items():
        cases[name] = recipes.planted(recipes.MLP, **changes)
    make = recipes.with_mup(mup)
    for name, kind in (
        ("no fault, with mup", mup.MuAdam),
        ("mup with a plain Adam", torch.optim.Adam),
    ):
        cases[name] = (
            make,
            lambda module, _, kind=kind: kind(module.parameters(), lr=1e-3),
            recipes.MLP,
        )
    for name, training in cases.items():
        found, slopes = check(*training), [coordinate_slope(*training, each) for each in (1, 10)]
        shown = " | ".join(f"{each:.2f}{', shown' if each > 0.25 else ''}" for each in slopes)
        named = ", ".join(each.removeprefix("inner.") for each in found.growing + found.stalled)
        print(f"| {name} | {named} | {shown} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ("sound", "faults"):
        {"sound": sound, "faults": faults}[name]()
