"""Splits draws into tasks, each with its own random stream, and collects them."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._support.budget import require_time
from widelimit._support.checks import Array
from widelimit._support.memory import keep_freed_pages, require_memory
from widelimit._support.parallel import Runner, spans

Draw: TypeAlias = Callable[[int, np.random.Generator], Array]

_TASK_NANOSECONDS = 1e7  # At least, so that handing a task to a thread costs next to nothing.


def require_feasible(shape: tuple[int, int, int], nanoseconds: float, runner: Runner) -> None:
    """Refuse a sample of `shape` that cannot be held, or would not end at this cost for a draw."""
    require_room_for_sample(*shape)
    remedy = (
        "Ask for fewer draws, narrow the network, or use sample_limit, which is close to a network "
        "so wide."
    )
    require_time(shape[0] * nanoseconds, f"Drawing {shape[0]:,} of these networks", remedy, runner)


def require_room_for_sample(draws: int, inputs: int, outputs: int) -> None:
    require_memory(
        8.0 * draws * inputs * outputs,
        f"A sample of {draws:,} draws × {inputs:,} inputs × {outputs:,} outputs",
        "Ask for fewer draws, inputs or outputs.",
    )


def require_room_for_kernels(draws: int, rows: int) -> None:
    require_memory(
        8.0 * (draws + 2) * rows**2,
        f"A sample of {draws:,} kernels on {rows:,} inputs",
        "Ask for fewer draws or inputs.",
    )


def symmetric(kernels: Array) -> Array:
    """`kernels` with their lower triangles mirrored, since BLAS may round the two differently."""
    return np.tril(kernels) + np.tril(kernels, -1).mT


def task_size(nanoseconds: float, overhead: float) -> int:
    """Draws in a task: few enough to share out, yet enough to outweigh a task's fixed cost."""
    return max(1, int(max(_TASK_NANOSECONDS, 10 * overhead) / nanoseconds))


def collect(
    draw: Draw,
    shape: tuple[int, int, int],
    copies: NDArray[np.intp],
    size: int,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Array:
    """The sample of `shape`, from tasks of `size` draws.

    `draw` sees only distinct inputs, and `copies` says where each goes.
    """
    sample = np.empty(shape)
    chunks = spans(shape[0], size)
    tasks = ((chunk.stop - chunk.start, stream.spawn(1)[0]) for chunk in chunks)
    outcomes = runner.map(functools.partial(_draw_chunk, draw), tasks, "Sampling", len(chunks))
    for chunk, outcome in zip(chunks, outcomes, strict=True):
        sample[chunk] = outcome[:, copies]
    return sample


def _draw_chunk(draw: Draw, task: tuple[int, np.random.SeedSequence]) -> Array:
    keep_freed_pages()
    count, stream = task
    return draw(count, np.random.default_rng(stream))
