"""Searches every width side by side, and keeps the runs in a journal."""

import contextlib
import dataclasses
import functools
import math
import os
import pickle
from collections.abc import Iterable
from concurrent.futures import Executor, ProcessPoolExecutor

import numpy as np

from widelimit._distance.sweeps.journal import open_journal
from widelimit._distance.transfer.minimum import LossCurve, Losses
from widelimit._distance.transfer.results import BestRate, LearningRateTransfer, TrainingRun
from widelimit._distance.transfer.running import Train, name_of, run
from widelimit._distance.transfer.search import search
from widelimit._support import checks
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, whole_seed

_MOST_WIDTHS = 100  # Each takes about 20 trainings, so more is a mistake such as range(64, 4096).


def learning_rate_transfer(
    train: Train,
    *,
    widths: Iterable[int],
    rates: tuple[float, float],
    seeds: int = 3,
    output: str | os.PathLike[str] | None = None,
    rng: Seed = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> LearningRateTransfer:
    """The best learning rate at each width, its power law, and whether it stays put.

    The best rate minimises the mean over seeds of the loss, or of its logarithm if every loss is
    positive. Each width takes up to 25 runs with the default seeds and four decades of rates.

    Parameters
    ----------
    train
        ``train(width, rate)`` trains a new model and returns its loss, as a float or a scalar
        tensor. Each run seeds the global generators of NumPy, Python and, if it is loaded, PyTorch,
        and gives PyTorch one thread; all are put back afterwards. NaN, infinity, an overflow error
        or a loss 100 times those of the smaller rates means that the run diverged.
    widths
        At least two. The further apart they are, the narrower the exponent's range.
    rates
        The least and the greatest rate to try. The search is logarithmic.
    seeds
        How many times the rates near the best are run. All rates of a width share these seeds.
    output
        A JSON Lines file that each run is appended to. Runs that it has are not made again, even
        with other widths, rates or seeds. It knows `train` only by name, so start a new file when
        the training changes.
    rng
        A seed or a NumPy generator; by default, the seed in `output`.
    workers, executor, progress
        Runs in one process take turns whatever the `workers`, since they share its generators.
        To run them side by side, give a process pool or a Dask client as `executor`. With
        `progress`, each round of runs shows a bar.
    """
    _require_runnable(train, executor)
    widths, (least, most) = _checked_widths(widths), _checked_rates(rates)
    seeds, seed = checks.integer(seeds, "seeds"), whole_seed(rng)
    runner = Runner(workers, executor, progress)
    if executor is None:
        runner = dataclasses.replace(runner, workers=1)  # Ctrl-C then reaches the training.
    losses: dict[int, Losses] = {width: {} for width in widths}
    searches = {width: search(losses[width], least, most, seeds) for width in widths}
    runs: list[TrainingRun] = []
    with contextlib.nullcontext() if output is None else open_journal(output) as journal:
        if journal and journal.records and rng is None:
            seed = journal.seed()
        settings = {"train": name_of(train), "seed": seed}
        stored = journal.points(TrainingRun, settings) if journal else []
        done = {(at.width, at.rate, at.seed): at for at in stored}
        append = journal and journal.start_appending()
        while repeats := {
            (width, rate, _seed_of(seed, width, repeat)): repeat
            for width in widths
            for rate, repeat in next(searches[width], [])
        }:
            missing = [task for task in repeats if task not in done]
            found = runner.map(functools.partial(run, train), missing, "Training")
            for loss, task in zip(found, missing, strict=True):
                done[task] = TrainingRun(width=task[0], rate=task[1], seed=task[2], loss=loss)
                if append:
                    record = done[task].to_dict()
                    del record["diverged"]  # It is not known yet.
                    append({"settings": settings} | record)
            for task, repeat in repeats.items():
                runs.append(made := done[task])
                losses[made.width][made.rate, repeat] = made.loss
    return _summarise({width: LossCurve.of(losses[width]) for width in widths}, runs, seed)


def _summarise(
    curves: dict[int, LossCurve], runs: list[TrainingRun], seed: int
) -> LearningRateTransfer:
    best = []
    for width, curve in curves.items():
        if (outcome := curve.outcome()) == "found":
            rate, least, most = curve.best_rate()
            best.append(BestRate(width=width, outcome=outcome, rate=rate, rate_range=(least, most)))
        else:
            best.append(BestRate(width=width, outcome=outcome))
    judged = (
        dataclasses.replace(at, diverged=math.isinf(at.loss) or at.loss > curves[at.width].ceiling)
        for at in sorted(runs, key=lambda at: (at.width, at.rate))
    )
    return LearningRateTransfer(best=tuple(best), runs=tuple(judged), seed=seed)


def _seed_of(seed: int, width: int, repeat: int) -> int:
    """Widths get seeds of their own, so that the errors of their best rates are independent."""
    return int(np.random.SeedSequence([seed, width, repeat]).generate_state(1)[0])


def _require_runnable(train: Train, executor: Executor | None) -> None:
    if not callable(train):
        raise InputError(f"train must be a function of a width and a rate; got {train!r}.")
    if isinstance(executor, ProcessPoolExecutor):
        try:
            pickle.dumps(train)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"train cannot be sent to other processes ({error}). Define it at the top level "
                "of a module, or use a Dask client."
            ) from error


def _checked_widths(widths: Iterable[int]) -> list[int]:
    given = checks.at_most(widths, "widths", _MOST_WIDTHS) if np.iterable(widths) else [widths]
    if len(distinct := sorted({checks.integer(each, "widths") for each in given})) < 2:
        raise InputError(f"widths needs two different values or more; got {distinct}.")
    return distinct


def _checked_rates(rates: tuple[float, float]) -> tuple[float, float]:
    ends = checks.finite_array(rates, "rates")
    if ends.shape != (2,) or not 0 < 2 * ends[0] <= ends[1]:
        raise InputError(
            "rates must be the least and the greatest rate to try, positive and at least a factor "
            f"of 2 apart, such as (1e-4, 1); got {rates!r}."
        )
    return float(ends[0]), float(ends[1])
