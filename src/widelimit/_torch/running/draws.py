"""Measures many freshly drawn modules, each from a seed of its own."""

import contextlib
import dataclasses
import functools
import pickle
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import numpy as np

from widelimit._support import tasks
from widelimit._support.budget import require_time
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.forks import affordable_forks, working_ahead
from widelimit._support.parallel import SERIAL, Runner, checkpoint, spans
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.global_state import SEEDS, borrowed, import_torch, seed_generators

Outcome = TypeVar("Outcome")

REMEDY = "Ask for fewer draws or inputs, or narrow the network."
_TASK_OVERHEAD = 1e7  # Nanoseconds. A task saves and restores the global state, and may be sent.
_FORK_OVERHEAD = 3e6  # A fork sends only the outcomes.
_TIMED_DRAWS = 2  # The first may pay for imports and caches.


def measure_draws(
    build: Build,
    measure: Callable[[Module, Inputs], Outcome],
    x: Inputs,
    draws: int,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Generator[Outcome]:
    """`measure(build(), x)` for each draw, with the global generators seeded for that draw.

    Nothing is known of a module's cost, so the first two draws are timed. Results do not depend on
    that time: it only shares out the work, and refuses work that would take hours.

    Close the generator on an error: a notebook keeps the traceback, and with it the forks.
    """
    first_seed, step = stream.generate_state(2).tolist()
    # Among 2³² seeds, random ones would repeat within 10⁵ draws. An odd step cannot.
    seeds = range(first_seed, first_seed + draws * (step | 1), step | 1)
    default_type = import_torch().get_default_dtype()  # Another process would not have it.
    job, times, timed = functools.partial(_measure_each, build, measure, x, default_type), [], []
    for span in spans(min(draws, _TIMED_DRAWS), 1):
        with borrowed():  # Waiting for another thread is no part of the cost.
            start = time.perf_counter_ns()
            (outcomes,) = SERIAL.map(job, [seeds[span]], "Sampling")
            times.append(time.perf_counter_ns() - start + 1)
        timed.append(outcomes)
        yield from outcomes
    require_time(draws * min(times), f"Drawing {draws:,} of these modules", REMEDY, runner)
    seconds, cores = min(times) / 1e9, runner.threads if runner.executor is None else 1
    forks = affordable_forks(min(cores, draws - _TIMED_DRAWS), draws * seconds)
    size = tasks.task_size(min(times), _FORK_OVERHEAD if forks else _TASK_OVERHEAD)
    rest = [seeds[first : first + size] for first in range(_TIMED_DRAWS, draws, size)]

    def follows_the_seed() -> bool:
        """Forks would repeat each other's draws from any generator that `make` keeps for itself."""
        again, first, second = map(pickle.dumps, (job(seeds[:1]), *timed))
        return again == first != second

    # Threads would only wait for each other's hold on the global generator.
    with working_ahead(job, rest, forks, size * seconds, follows_the_seed) as shared:
        for outcomes in dataclasses.replace(runner, workers=1).map(shared, rest, "Sampling"):
            yield from outcomes


def _measure_each(
    build: Build, measure: Callable[..., Outcome], x: Inputs, default_type: Any, seeds: range
) -> list[Outcome]:
    outcomes = []
    with borrowed(one_thread=True, default_type=default_type):
        for seed in seeds:
            checkpoint()
            seed_generators(seed % SEEDS)
            outcomes.append(measure(build(), x))
    return outcomes


def stacked(outcomes: Generator[Array], draws: int, shape: tuple[int, ...]) -> Array:
    values = np.empty((draws, *shape))
    with contextlib.closing(outcomes):
        for draw, outcome in enumerate(outcomes):
            if outcome.shape != shape:
                raise InputError(
                    f"The modules differ in their outputs: {shape[-1]}, then {outcome.shape[-1]}. "
                    "make must return one architecture."
                )
            values[draw] = outcome
    return values
