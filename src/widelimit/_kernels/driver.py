"""Tiling, symmetry, threads and memory: everything about a kernel but the layers' rules."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from widelimit._activations import Tile, warn_if_inaccurate
from widelimit._graph import lower
from widelimit._kernels.duplicates import distinct_points, spread
from widelimit._kernels.program import Block, Program, build_program
from widelimit._networks import Network
from widelimit._support.checks import Array
from widelimit._support.errors import warn_accuracy
from widelimit._support.memory import keep_freed_pages, require_memory
from widelimit._support.parallel import Runner, spans

KINDS = ("nngp", "ntk")
PANEL_BYTES = 2**26  # Of prepared blocks, on each side.
_ARRAYS_IN_USE = 10  # Of a tile's size, at most, in one task.
_LAW_ERROR = 1e-3

Placed = tuple[slice, Block]


@dataclasses.dataclass(frozen=True)
class _Job:
    program: Program
    kinds: tuple[str, ...]
    square: bool
    outs: Sequence[Array] | None  # None where the task runs in another process.


@dataclasses.dataclass
class _Errors:
    """The worst error estimates of one call, so that it warns once."""

    quadrature: float = 0.0
    law: float = 0.0
    gain: float = 0.0

    def note(self, block: Block) -> None:
        self.quadrature = max(self.quadrature, block.quadrature_error)
        self.law = max(self.law, block.law_error)
        self.gain = max(self.gain, block.gain_error)

    def warn(self) -> None:
        warn_if_inaccurate(self.quadrature)
        if self.law > _LAW_ERROR:
            warn_accuracy(
                f"With these laws of weights and biases, the kernel may be off by about "
                f"{self.law:.1e}, relative, which is above {_LAW_ERROR:g}."
            )
        if self.gain > _LAW_ERROR:
            warn_accuracy(
                "The NTK's term for learned gains is approximate before this activation, and is "
                f"up to {self.gain:.1e} of the NTK there. Freeze the gains for an exact result."
            )


def kernel_matrices(
    net: Network,
    x: Array,
    x2: Array | None,
    kinds: tuple[str, ...],
    runner: Runner,
    outs: Sequence[Array] | None = None,
    keep_positions: bool = False,
) -> tuple[Array, ...]:
    """One matrix for each of `kinds`, from inputs that are already checked."""
    graph = lower(net, x.shape[1:], keep_positions=keep_positions)
    program = build_program(graph, tangent="ntk" in kinds)
    _require_tile_memory(program, runner)
    if outs is None:
        shape = (len(x), len(x if x2 is None else x2), *graph.last.shape[:-1] * 2)
        require_memory(
            8 * len(kinds) * math.prod(shape),
            f"A kernel of {' × '.join(f'{length:,}' for length in shape)} entries",
            "Use fewer rows, or give nngp or ntk a memory map as out=.",
        )
        outs = [np.empty(shape) for _ in kinds]
    fill_kernels([(program, x, x2, outs)], kinds, runner)
    return tuple(outs)


def fill_kernels(
    runs: Iterable[tuple[Program, Array, Array | None, Sequence[Array]]],
    kinds: tuple[str, ...],
    runner: Runner,
) -> None:
    """Runs each program on its x and x2. Its arrays take `kinds` for each layer it ends in."""
    errors = _Errors()
    for program, x, x2, outs in runs:
        _require_tile_memory(program, runner)
        _fill(program, x, x2, outs, kinds, runner, errors)
    errors.warn()


def _fill(
    program: Program,
    x: Array,
    x2: Array | None,
    outs: Sequence[Array],
    kinds: tuple[str, ...],
    runner: Runner,
    errors: _Errors,
) -> None:
    x, place = distinct_points(program.graph, x)
    x2, place2 = (None, place) if x2 is None else distinct_points(program.graph, x2)

    job = _Job(program, kinds, x2 is None, outs if runner.executor is None else None)
    for pairs in _block_pairs(program, x, x2, runner, errors):
        outcomes = runner.map(functools.partial(_compute, job), pairs, "Kernel")
        for (values, error), ((rows, _), (columns, _)) in zip(outcomes, pairs, strict=True):
            errors.quadrature = max(errors.quadrature, error)
            if values:
                _store(outs, values, rows, columns, job.square)
    for out in outs:
        spread(out, place, place2)


def kernel_diagonals(
    net: Network, x: Array, kinds: tuple[str, ...], runner: Runner
) -> tuple[Array, ...]:
    """Each input's kernel with itself, for each of `kinds`."""
    program = build_program(lower(net, x.shape[1:]), tangent="ntk" in kinds)
    _require_tile_memory(program, runner)
    diagonal, errors = np.empty((1 + program.source.tangent, len(x))), _Errors()
    for rows, block in itertools.chain.from_iterable(_panels(program, x, 0, runner, errors)):
        diagonal[:, rows] = block.diagonal[:, 0]
    errors.warn()
    return tuple(diagonal[KINDS.index(kind)] for kind in kinds)


def _require_tile_memory(program: Program, runner: Runner) -> None:
    require_memory(
        8 * _ARRAYS_IN_USE * program.entries_per_pair * runner.threads,
        f"Pairing the positions of two images, {program.entries_per_pair:,} pairs for pooling,",
        "Use smaller images, fewer workers, or Flatten in place of pooling.",
    )


def _block_size(program: Program, count: int) -> int:
    """Never a function of the workers, which would change the rounding."""
    largest = program.largest_block
    blocks = max(math.ceil(count / largest), min(6, count // 96))  # Enough tiles to share out.
    return math.ceil(count / blocks)


def _panels(
    program: Program, x: Array, start: int, runner: Runner, errors: _Errors
) -> Iterator[list[Placed]]:
    """Prepared blocks from row `start` on, in groups that fit `PANEL_BYTES`."""
    blocks = [rows for rows in spans(len(x), _block_size(program, len(x))) if rows.start >= start]
    # Inputs are prepared here even with an executor: tiles need them, and tiles are the work.
    here = Runner(runner.workers)
    panel: list[Placed] = []
    while blocks:
        room = (PANEL_BYTES // (panel[0][1].nbytes + 1) - len(panel)) if panel else runner.threads
        batch, blocks = blocks[: max(room, 1)], blocks[max(room, 1) :]
        prepared = here.map(program.prepare, [x[rows] for rows in batch], "Inputs")
        for rows, block in zip(batch, prepared, strict=True):
            errors.note(block)
            panel.append((rows, block))
        if not blocks or (len(panel) + 1) * panel[0][1].nbytes > PANEL_BYTES:
            yield panel
            panel = []


def _block_pairs(
    program: Program, x: Array, x2: Array | None, runner: Runner, errors: _Errors
) -> Iterator[list[tuple[Placed, Placed]]]:
    """Every tile's two blocks, with two panels in memory at a time; one triangle of a square."""
    for panel in _panels(program, x, 0, runner, errors):
        if x2 is None:
            yield list(itertools.combinations_with_replacement(panel, 2))
            others = _panels(program, x, panel[-1][0].stop, runner, errors)
        else:
            others = _panels(program, x2, 0, runner, errors)
        for other in others:
            yield list(itertools.product(panel, other))


def _compute(job: _Job, pair: tuple[Placed, Placed]) -> tuple[list[Array], float]:
    keep_freed_pages()
    (rows, left), (columns, right) = pair
    tile = job.program.run(left, right)
    on_diagonal, positions = job.square and rows == columns, job.program.graph.last.shape[:-1]
    values = [
        _unscaled(tile, left, right, layer, KINDS.index(kind), on_diagonal)
        for layer in range(len(tile.gap))  # Only `layerwise` ends in more than one.
        for kind in job.kinds
    ]
    if positions:  # From (positions × inputs, positions × inputs) to (inputs, inputs, ...).
        count = math.prod(positions)
        blocks = [each.reshape(count, -1, count, each.shape[1] // count) for each in values]
        values = [each.transpose(1, 3, 0, 2) for each in blocks]
        values = [each.reshape(*each.shape[:2], *positions * 2) for each in values]
    if job.outs is None:
        return values, tile.error
    _store(job.outs, values, rows, columns, job.square)
    return [], tile.error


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
    matrix *= np.sqrt(diagonal[0, :, None])
    matrix *= np.sqrt(diagonal2[0])
    if on_diagonal:
        matrix = np.where(np.tri(len(matrix), dtype=bool), matrix.T, matrix)
        np.fill_diagonal(matrix, diagonal[kind])
    return matrix


def _store(
    outs: Sequence[Array], values: list[Array], rows: slice, columns: slice, square: bool
) -> None:
    for out, matrix in zip(outs, values, strict=True):
        out[rows, columns] = matrix
        if square and rows != columns:
            axes = np.arange(2, matrix.ndim).reshape(2, -1)  # Each input's positions, if kept.
            out[columns, rows] = matrix.transpose(1, 0, *axes[::-1].flat)
