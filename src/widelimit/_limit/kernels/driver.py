"""Computes a kernel's tiles and stores them: symmetry, scales, memory and warnings."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from widelimit._limit.kernels.diagonal import Errors
from widelimit._limit.kernels.program import Block, Program, build_program
from widelimit._limit.kernels.rules.spatial import rescale
from widelimit._limit.kernels.tiling import Pair, Rows, Tiling, blocks_of, crossing, spread
from widelimit._networks import Network
from widelimit._networks.activations import Tile
from widelimit._networks.graph import lower
from widelimit._support.checks import Array, Flags
from widelimit._support.compiled import compiled
from widelimit._support.memory import keep_freed_pages, require_memory
from widelimit._support.parallel import Runner

KINDS = ("nngp", "ntk")


@dataclasses.dataclass(frozen=True)
class _TileJob:
    program: Program
    kinds: tuple[str, ...]
    square: bool
    outs: Sequence[Array] | None  # None where the task runs in another process.


class _Outcome(NamedTuple):
    rows: Rows
    columns: Rows
    mirrored: bool
    values: list[Array]  # Empty if the task has stored them.
    errors: Errors


def kernel_matrices(
    net: Network,
    x: Array,
    x2: Array | None,
    kinds: tuple[str, ...],
    runner: Runner,
    outs: Sequence[Array] | None = None,
    keep_positions: bool = False,
    errors: Errors | None = None,
) -> tuple[Array, ...]:
    """One matrix for each of `kinds`, from inputs that are already checked.

    A task gives `errors` to fill, since a warning in another process would be lost.
    """
    graph = lower(net, x.shape[1:], keep_positions=keep_positions)
    program = build_program(graph, tangent="ntk" in kinds)
    return program_matrices(program, x, x2, kinds, runner, outs, errors)


def program_matrices(
    program: Program,
    x: Array,
    x2: Array | None,
    kinds: tuple[str, ...],
    runner: Runner,
    outs: Sequence[Array] | None = None,
    errors: Errors | None = None,
) -> tuple[Array, ...]:
    """`kernel_matrices`, for a caller that keeps the program."""
    if outs is None:
        shape = (len(x), len(x if x2 is None else x2), *program.graph.last.shape[:-1] * 2)
        require_memory(
            8 * len(kinds) * math.prod(shape),
            f"A kernel of {' × '.join(f'{length:,}' for length in shape)} entries",
            "Use fewer rows, or give nngp or ntk a memory map as out=.",
        )
        outs = [np.empty(shape) for _ in kinds]
    estimates = errors or Errors()
    fill_kernel(Tiling(program, x, x2, runner), outs, kinds, estimates)
    if errors is None:
        estimates.warn()
    return tuple(outs)


def fill_kernel(
    tiling: Tiling, outs: Sequence[Array], kinds: tuple[str, ...], errors: Errors
) -> None:
    """`outs` take `kinds` for each layer that the program ends in."""
    list(fill_tiles(tiling, outs, kinds, errors))


def fill_tiles(
    tiling: Tiling,
    outs: Sequence[Array],
    kinds: tuple[str, ...],
    errors: Errors,
    missing: Flags | None = None,
) -> Generator[tuple[Rows, Rows]]:
    """Completes `outs`, which lack the `missing` tiles, or all. Yields each one's place in turn."""
    runner = tiling.runner
    job = _TileJob(tiling.program, kinds, tiling.square, outs if runner.executor is None else None)
    compute = functools.partial(_compute, runner.share(job))
    count = tiling.count if missing is None else int(missing.sum())
    outcomes = runner.map(compute, tiling.pairs(missing), "Kernel", count)
    with contextlib.closing(outcomes):
        for outcome in outcomes:
            errors.note(outcome.errors)
            if outcome.values:
                _store(outs, outcome)
            yield outcome.rows, outcome.columns
    for out in outs:
        spread(out, tiling.left.place, tiling.right.place)


def kernel_diagonals(
    net: Network, x: Array, kinds: tuple[str, ...], runner: Runner, errors: Errors | None = None
) -> tuple[Array, ...]:
    """Each input's kernel with itself, for each of `kinds`."""
    program = build_program(lower(net, x.shape[1:]), tangent="ntk" in kinds)
    program.require_memory(runner.threads)
    diagonal, estimates = np.empty((1 + program.source.tangent, len(x))), errors or Errors()
    blocks = blocks_of(program, len(x))
    prepared = Runner(runner.workers).map(program.prepare, [x[rows] for rows in blocks], "Inputs")
    for rows, block in zip(blocks, prepared, strict=True):
        estimates.note(block.errors)
        diagonal[:, rows] = block.diagonal[:, 0]
    if errors is None:
        estimates.warn()
    return tuple(diagonal[KINDS.index(kind)] for kind in kinds)


def _compute(job: _TileJob, pair: Pair) -> _Outcome:
    keep_freed_pages()
    rows, left, columns, right, on_diagonal = pair
    tile = job.program.run(left, right)
    values = [
        _unscaled(tile, left, right, layer, KINDS.index(kind), on_diagonal)
        for layer in range(len(tile.gap))  # Only `layerwise` ends in more than one.
        for kind in job.kinds
    ]
    if positions := job.program.graph.last.shape[:-1]:
        # From (positions × inputs, positions × inputs) to (inputs, inputs, *positions, *positions).
        count, inputs = left.diagonal.shape[1:]
        values = [each.reshape(count, inputs, count, -1).transpose(1, 3, 0, 2) for each in values]
        values = [each.reshape(inputs, -1, *positions * 2) for each in values]
    errors = Errors(quadrature=tile.error)
    errors.note(left.errors)
    errors.note(right.errors)
    outcome = _Outcome(rows, columns, job.square and not on_diagonal, values, errors)
    if job.outs is None:
        return outcome
    _store(job.outs, outcome)
    return outcome._replace(values=[])


def _unscaled(
    tile: Tile, left: Block, right: Block, layer: int, kind: int, on_diagonal: bool
) -> Array:
    """The tile's kernel of this `kind`, with the deviations multiplied back."""
    matrix = (tile.correlation, tile.tangent)[kind][layer]
    diagonal, diagonal2 = (
        each.diagonal.reshape(len(each.diagonal), len(tile.gap), -1)[:, layer]
        for each in (left, right)
    )
    if on_diagonal and left.own:  # Under dropout, an input with itself is not a pair like others.
        _, positions, inputs = left.diagonal.shape
        own = np.einsum("piqi->ipq", matrix.reshape(positions, inputs, positions, inputs))
        own[...] = (left.own.correlation, left.own.tangent)[kind]
    rescale(matrix[None], np.sqrt(diagonal[None, :1]), np.sqrt(diagonal2[None, :1]))
    if on_diagonal:
        _mirror(matrix)
        np.fill_diagonal(matrix, diagonal[kind])
    return matrix


@compiled
def _mirror(matrix: Array) -> None:
    """Copies the upper triangle to the lower one."""
    for i in range(len(matrix)):
        for j in range(i):
            matrix[i, j] = matrix[j, i]


def _store(outs: Sequence[Array], tile: _Outcome) -> None:
    for out, matrix in zip(outs, tile.values, strict=True):
        out[crossing(tile.rows, tile.columns)] = matrix
        if tile.mirrored:
            axes = np.arange(2, matrix.ndim).reshape(2, -1)  # Each input's positions, if kept.
            out[crossing(tile.columns, tile.rows)] = matrix.transpose(1, 0, *axes[::-1].flat)
