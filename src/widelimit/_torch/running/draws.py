"""Measures many freshly drawn modules, each from a seed of its own."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from widelimit._support import tasks
from widelimit._support.budget import require_time
from widelimit._support.errors import InputError
from widelimit._support.parallel import SERIAL, Runner, checkpoint, spans
from widelimit._torch.running.global_state import SEEDS, borrowed, import_torch, seed_generators

Outcome = TypeVar("Outcome")

REMEDY = "Ask for fewer draws or inputs, or narrow the network."
_TASK_OVERHEAD = 1e7  # Nanoseconds. A task saves and restores the global state, and may be sent.


@dataclasses.dataclass(frozen=True)
class _Job(Generic[Outcome]):
    build: Callable[[], Any]
    measure: Callable[[Any, NDArray[Any]], Outcome]
    x: NDArray[Any]
    first_seed: int
    step: int
    default_type: Any  # The caller's, which another process would not have.

    def __call__(self, span: slice) -> list[Outcome]:
        outcomes = []
        with borrowed(one_thread=True, default_type=self.default_type):
            for draw in range(span.start, span.stop):
                checkpoint()
                # Among 2³² seeds, random ones would repeat within 10⁵ draws. An odd step cannot.
                seed_generators((self.first_seed + draw * self.step) % SEEDS)
                outcomes.append(self.measure(self.build(), self.x))
        return outcomes


def measure_draws(
    build: Callable[[], Any],
    measure: Callable[[Any, NDArray[Any]], Outcome],
    x: NDArray[Any],
    draws: int,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Iterator[Outcome]:
    """`measure(build(), x)` for each draw, with the global generators seeded for that draw.

    Nothing is known of a module's cost, so the first two draws are timed. Results do not depend on
    that time: it only sizes the tasks, and refuses work that would take hours.
    """
    first_seed, step = stream.generate_state(2).tolist()
    default_type = import_torch().get_default_dtype()
    job, times = _Job(build, measure, x, first_seed, step | 1, default_type), []
    for span in spans(min(draws, 2), 1):
        with borrowed():  # Waiting for another thread is no part of the cost.
            start = time.perf_counter_ns()
            (outcomes,) = SERIAL.map(job, [span], "Sampling")
            times.append(time.perf_counter_ns() - start + 1)
        yield from outcomes
    require_time(draws * min(times), f"Drawing {draws:,} of these modules", REMEDY, runner)
    size = tasks.task_size(min(times), _TASK_OVERHEAD)
    rest = [slice(span.start + 2, span.stop + 2) for span in spans(draws - 2, size)]
    # Threads would only wait for each other's hold on the global generator.
    for outcomes in dataclasses.replace(runner, workers=1).map(job, rest, "Sampling"):
        yield from outcomes


def stacked(outcomes: Iterator[Any], draws: int, shape: tuple[int, ...]) -> NDArray[np.float64]:
    values = np.empty((draws, *shape))
    for draw, outcome in enumerate(outcomes):
        if outcome.shape != shape:
            raise InputError(
                f"The modules differ in their outputs: {shape[-1]}, then {outcome.shape[-1]}. "
                "make must return one architecture."
            )
        values[draw] = outcome
    return values
