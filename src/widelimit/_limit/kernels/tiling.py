"""Cuts a kernel into tiles, in an order that never depends on the workers.

Equal inputs are computed once, so that their entries are equal to the last bit. The distinct ones
are cut into blocks, and consecutive blocks form a panel. Two panels are prepared at a time, and
every tile between them is handed out before the next panel's.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._limit.kernels.program import Block, Program
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import has_noise_per_row
from widelimit._support.checks import Array, Flags
from widelimit._support.compiled import CACHE_LINE
from widelimit._support.parallel import SERIAL, Runner, checkpoint, spans

PANEL_BYTES = 2**26  # Of prepared blocks, on each side.
_SAME_CACHE_SETS = 256  # Rows of a multiple of this length compete for a few sets of the cache.
_FEW_COLUMNS = 8  # So many tell most inputs apart, and spare a pass over all the others.

Rows: TypeAlias = slice | NDArray[np.intp]


class Pair(NamedTuple):
    """A tile's place in the kernel, and its two `Block`s, which a cluster holds by handles."""

    rows: Rows
    left: Any
    columns: Rows
    right: Any
    on_diagonal: bool


def blocks_of(program: Program, count: int) -> list[slice]:
    """Never a function of the workers, which would change the rounding."""
    # Enough tiles to share out, but few enough that preparing their blocks costs little.
    most = count // program.smallest_block
    blocks = max(math.ceil(count / program.largest_block), min(most, 2), min(most // 2, 6))
    size = math.ceil(count / blocks)
    # Loops and BLAS are quicker on whole cache lines. Rounding would unbalance small blocks.
    if size > 16 * CACHE_LINE:
        size = min(size + -size % CACHE_LINE, program.largest_block)
    return spans(count, size if size % _SAME_CACHE_SETS else size + CACHE_LINE)


class KernelSide:
    """The inputs along one side of a kernel."""

    def __init__(self, program: Program, x: Array, runner: Runner) -> None:
        self._program, self._runner = program, runner
        # On quick steps, threads would wait for one another, and take up to twice as long.
        self._here = SERIAL if program.is_quick_to_prepare else Runner(runner.workers)
        self._distinct, self.place = distinct_points(program.graph, x)
        self._first = _first_rows(self.place)
        self.blocks = blocks_of(program, len(self._distinct))
        self._inputs: dict[int, Any] = {}
        # The first block's size decides the panels. Idle threads prepare the next ones meanwhile.
        early = 1 if runner.is_cluster else self._blocks_at_once * self._here.threads
        self._ready = dict(enumerate(self._prepared_here(range(len(self.blocks))[:early])))
        self.panels = spans(len(self.blocks), max(1, PANEL_BYTES // (self._ready[0].nbytes + 1)))
        if runner.is_cluster:
            self._ready.clear()

    @property
    def _blocks_at_once(self) -> int:
        return max(1, self._program.inputs_at_once // self.blocks[0].stop)

    def _prepared_here(self, numbers: Sequence[int]) -> list[Block]:
        """The blocks with these consecutive `numbers`."""
        groups = (numbers[each] for each in spans(len(numbers), self._blocks_at_once))
        inputs = [self._distinct[self.blocks[g[0]].start : self.blocks[g[-1]].stop] for g in groups]
        prepare = functools.partial(self._program.prepare_blocks, self.blocks[0].stop)
        return list(itertools.chain(*self._here.map(prepare, inputs, "Inputs")))

    def _prepared_on_cluster(self, numbers: Sequence[int]) -> list[Any]:
        for number in numbers:
            if number not in self._inputs:  # A panel is prepared many times, and sent once.
                self._inputs[number] = self._runner.share(self._distinct[self.blocks[number]])
        inputs = [self._inputs[number] for number in numbers]
        return self._runner.share_results(self._program.prepare, inputs, "Inputs")

    @property
    def cut(self) -> list[int]:
        """The inputs in a block, and the blocks in a panel."""
        return [self.blocks[0].stop, self.panels[0].stop]

    def cut_again(self, inputs: int, blocks: int) -> None:
        self.blocks = spans(len(self._distinct), inputs)
        self.panels = spans(len(self.blocks), blocks)
        self._ready, self._inputs = {}, {}

    def prepared(self, panel: slice) -> list[tuple[Rows, Any]]:
        """Each block of `panel`, after the rows at which its inputs first appear."""
        numbers = range(panel.start, panel.stop)
        missing = [number for number in numbers if number not in self._ready]
        prepare = self._prepared_on_cluster if self._runner.is_cluster else self._prepared_here
        self._ready.update(zip(missing, prepare(missing) if missing else [], strict=True))
        return [(self.rows(number), self._ready.pop(number)) for number in numbers]

    def rows(self, block: int) -> Rows:
        rows = self._first[self.blocks[block]]
        start, stop = int(rows[0]), int(rows[-1]) + 1
        return slice(start, stop) if stop - start == len(rows) else rows


class Tiling:
    """The tiles between `x` and `x2`. For a symmetric kernel, those of one triangle."""

    def __init__(self, program: Program, x: Array, x2: Array | None, runner: Runner) -> None:
        # A symmetric kernel takes half the work. But under dropout, `x2` has masks of its own.
        if x2 is not None and not has_noise_per_row(program.graph) and np.array_equal(x, x2):
            x2 = None
        program.require_memory(runner.threads)
        self.program, self.runner, self.square = program, runner, x2 is None
        self.left = KernelSide(program, x, runner)
        self.right = self.left if x2 is None else KernelSide(program, x2, runner)

    @property
    def count(self) -> int:
        blocks, blocks2 = len(self.left.blocks), len(self.right.blocks)
        return blocks * (blocks + 1) // 2 if self.square else blocks * blocks2

    def places(self, chosen: Flags) -> Iterator[tuple[Rows, Rows]]:
        """The rows and the columns of the `chosen` tiles."""
        for _, _, block, block2 in itertools.compress(self._order(), chosen):
            yield self.left.rows(block), self.right.rows(block2)

    def pairs(self, chosen: Flags | None = None) -> Iterator[Pair]:
        """The `chosen` tiles, or all. Panels that only the others need are not prepared."""
        wanted = self._order() if chosen is None else itertools.compress(self._order(), chosen)
        for panel, in_panel in itertools.groupby(wanted, operator.itemgetter(0)):
            left = self.left.prepared(panel)
            for other, tiles in itertools.groupby(in_panel, operator.itemgetter(1)):
                right = left if self.square and other == panel else self.right.prepared(other)
                for _, _, block, block2 in tiles:
                    rows, first = left[block - panel.start]
                    columns, second = right[block2 - other.start]
                    yield Pair(rows, first, columns, second, self.square and block == block2)

    def _order(self) -> Iterator[tuple[slice, slice, int, int]]:
        """For each tile, its two panels and the numbers of its two blocks."""
        for number, panel in enumerate(self.left.panels):
            for other in self.right.panels[number if self.square else 0 :]:
                for block in range(panel.start, panel.stop):
                    start = max(other.start, block) if self.square else other.start
                    for block2 in range(start, other.stop):
                        yield panel, other, block, block2


def crossing(rows: Rows, columns: Rows) -> tuple[Rows, Rows]:
    """The index of a tile in its kernel."""
    if isinstance(rows, slice) or isinstance(columns, slice):
        return rows, columns
    return rows[:, None], columns


def distinct_points(graph: Graph[Node], x: Array) -> tuple[Array, NDArray[np.intp]]:
    """`distinct_rows`, unless the network treats equal rows differently, as dropout does."""
    return (x, np.arange(len(x))) if has_noise_per_row(graph) else distinct_rows(x)


def distinct_rows(x: Array) -> tuple[Array, NDArray[np.intp]]:
    """The distinct inputs in order of first appearance, and each input's place among them."""
    flat = x.reshape(len(x), -1)
    # Only inputs with equal fingerprints are compared in full. BLAS would not do here: its
    # rounding depends on a row's position.
    for columns in flat[:, :: flat.shape[1] // _FEW_COLUMNS + 1], flat:
        fingerprints = np.einsum("ij,j->i", columns, np.cos(np.arange(columns.shape[1])))
        ordered = np.sort(fingerprints)
        if (ordered[:-1] < ordered[1:]).all():  # Not if one has overflowed to NaN.
            return x, np.arange(len(x))
    _, group, sizes = np.unique(fingerprints, return_inverse=True, return_counts=True)
    first = np.arange(len(x))
    seen: dict[bytes, int] = {}
    for row in np.flatnonzero(sizes[group] > 1).tolist():
        first[row] = seen.setdefault((flat[row] + 0.0).tobytes(), row)  # + 0.0 clears −0.0.
    kept, place = np.unique(first, return_inverse=True)
    return (x if len(kept) == len(x) else x[kept]), place


def _first_rows(place: NDArray[np.intp]) -> NDArray[np.intp]:
    """The row at which each distinct input first appears."""
    return place if place[-1] == len(place) - 1 else np.unique(place, return_index=True)[1]


def spread(matrix: Array, place: NDArray[np.intp], place2: NDArray[np.intp]) -> None:
    """Fills `matrix` from its entries between the inputs' first appearances.

    Those keep their values, so a call that was cut short can be repeated.
    """
    if place[-1] == len(place) - 1 and place2[-1] == len(place2) - 1:
        return
    first, first2 = _first_rows(place)[place], _first_rows(place2)[place2]
    for rows in spans(len(place), max(1, 2**18 // matrix[0].size)):
        checkpoint()
        matrix[rows] = matrix[first[rows]].take(first2, axis=1)
