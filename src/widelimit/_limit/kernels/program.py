"""Turns a network's graph into one of kernel rules, and runs that on blocks of inputs."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Errors, range_error
from widelimit._limit.kernels.features import Products, features_of, linear_steps
from widelimit._limit.kernels.fusion import fused
from widelimit._limit.kernels.offsets import ByOffsets, by_offsets
from widelimit._limit.kernels.other_laws import with_other_laws
from widelimit._limit.kernels.row_by_row import RowByRow, with_runs
from widelimit._limit.kernels.rule import KernelRule, Step, Tables
from widelimit._limit.kernels.rules import kernel_rules
from widelimit._limit.kernels.rules.activation import Activate
from widelimit._limit.kernels.rules.affine import AffineMap
from widelimit._limit.kernels.rules.pointwise import settle_gains
from widelimit._limit.kernels.rules.spatial import KeepSamePositions
from widelimit._limit.kernels.source import Source
from widelimit._networks import layers
from widelimit._networks.activations import Tile
from widelimit._networks.activations.base_closed_form import ClosedFormActivation
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import (
    is_gaussian,
    needs_all_pairs,
    split_inputs,
    with_early_pooling,
    without_leading_flatten,
)
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import spans

TILE_ENTRIES = 2**18
_FEWEST_INPUTS = 96  # In a block. Smaller tiles are not worth a task of their own.
_FEW_ENTRIES = 2**10  # For one pair. With more, a block's arrays are large enough for threads.
_INPUT_ENTRIES = 16  # So many of an input's values take the memory of one step at one position.
_QUICK_WORK = 2**22  # Entries of slabs: a few milliseconds.
_ARRAYS_IN_USE = 10  # Of a tile's size, at most, in one task.
_UNREAD = Step(None, ())


@dataclasses.dataclass(frozen=True)
class Block:
    """Inputs, with everything that depends on each of them alone."""

    tables: Sequence[Tables]  # For each step.
    diagonal: Array  # (kinds, positions, inputs)
    own: Tile | None  # Each input with itself, if the network ends in positions.
    errors: Errors
    nbytes: int  # Of the tables, but for the inputs themselves, which are seldom copied.


@dataclasses.dataclass(frozen=True)
class Program:
    graph: Graph[Node]
    steps: Graph[Step]
    entries_per_pair: int  # In the largest tile, for one pair of inputs.

    @property
    def source(self) -> Source:
        return self.steps.nodes[0].rule

    @property
    def largest_block(self) -> int:
        """The most inputs on one side of a tile, to within a cache line."""
        if isinstance(self.source, ByOffsets):
            return min(self.source.largest_block, math.isqrt(TILE_ENTRIES))
        return max(1, math.isqrt(TILE_ENTRIES // self.entries_per_pair))

    @property
    def smallest_block(self) -> int:
        return self.source.smallest_block if isinstance(self.source, ByOffsets) else _FEWEST_INPUTS

    @functools.cached_property
    def inputs_at_once(self) -> int:
        """So many are best prepared together. On fewer, starting the steps takes most of the time.

        It is 0 if a step takes a quadrature, as other laws and most activations do.
        """
        source, entries = self.source, sum(node.positions for node in self.graph.nodes)
        entries += math.prod(source.shape) // _INPUT_ENTRIES
        if isinstance(source, ByOffsets):
            return min(TILE_ENTRIES // entries, _QUICK_WORK // source.work_per_pair)
        if not all(_has_closed_form(rule) for rule, _ in self.steps.nodes):
            return 0
        return max(1, TILE_ENTRIES // (entries + self.entries_per_pair))

    @property
    def is_quick_to_prepare(self) -> bool:
        """Whether it takes only short steps on small arrays, which mostly hold the GIL."""
        is_small = type(self.source) is Source and self.entries_per_pair <= _FEW_ENTRIES
        return is_small and self.inputs_at_once > 0

    def require_memory(self, threads: int) -> None:
        require_memory(
            8 * _ARRAYS_IN_USE * self.entries_per_pair * threads,
            f"Pairing the positions of two images, {self.entries_per_pair:,} pairs for pooling,",
            "Use smaller images, fewer workers, or Flatten in place of pooling.",
        )

    def prepare(self, x: Array) -> Block:
        return self.prepare_blocks(len(x), x)[0]

    def prepare_blocks(self, size: int, x: Array) -> list[Block]:
        """`x` in blocks of `size`. Several of them must be within `inputs_at_once`."""
        start = functools.partial(DiagonalPass, *split_inputs(self.graph, x), spans(len(x), size))
        last, tables = self._diagonal(state := start(round_up=True))
        if state.needs_stand_ins:
            start = functools.partial(start, has_stand_ins=True, blanks=state.blanks)
            last, tables = self._diagonal(state := start(round_up=True))
        moments, blocks = last.moments.astype(float), []
        if state.underflow:
            other = self._diagonal(start(round_up=False))[0].moments.astype(float)
            if not np.allclose(moments, other, rtol=1e-14, atol=0):
                raise range_error("underflows", state.underflow)
        rules, tables = [rule for rule, _ in self._paired.nodes], self._joined(tables)
        for rows in state.blocks:
            parts = (
                rule.for_pairs(each if size >= len(x) else rule.part(each, rows)) if rule else ()
                for rule, each in zip(rules, tables, strict=True)
            )
            found = self._tables_for_pairs(list(parts))
            made = found if isinstance(self.source, ByOffsets) else found[1:]
            nbytes = sum({id(each): each.nbytes for step in made for each in step}.values())
            own = last.own and last.own.batches(rows)
            blocks.append(Block(found, moments[..., rows], own, state.errors, nbytes))
        return blocks

    def _diagonal(self, state: DiagonalPass) -> tuple[Diagonal, list[Tables]]:
        """The last step's, and the tables of all steps."""
        steps, tables = self._distinct, list[Tables]()

        def apply(index: int, *inputs: Diagonal) -> Any:
            rule = steps.nodes[index].rule
            diagonal, found = rule.prepare(state, *inputs) if rule else (None, ())
            tables.append(found)
            return diagonal

        def protect(diagonal: Diagonal) -> Diagonal:
            return Diagonal(diagonal.moments, diagonal.own and diagonal.own.copy())

        # The range watch reports these.
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            last = steps.walk(apply(0), apply, protect)
        state.require_range("overflows", "underflows")
        return last, tables

    def _joined(self, tables: list[Tables]) -> list[Tables]:
        """A `RowByRow` has one table, which takes the place of all its steps'."""
        for place, (rule, _) in enumerate(self._for_pairs.nodes):
            if isinstance(rule, RowByRow):
                joined = rule.tables([tables[each] for each in rule.places])
                for each in rule.places:
                    tables[each] = joined if each == place else ()
        return tables

    def _tables_for_pairs(self, tables: list[Tables]) -> list[Tables]:
        features = features_of(self._paired, self._linear, tables)

        def of(place: int, rule: Any) -> Tables:
            if isinstance(rule, Products):
                return rule.tables(features[place])
            return tables[place] if rule else ()

        return [of(place, step.rule) for place, step in enumerate(self._for_pairs.nodes)]

    @functools.cached_property
    def _distinct(self) -> Graph[Step]:
        return _pruned(list(_merged(self.steps.nodes)))

    @functools.cached_property
    def _paired(self) -> Graph[Step]:
        """The steps whose tiles are read, which leaves out attention's keys."""
        read = (
            Step(rule, inputs[rule.paired_inputs]) if rule else _UNREAD
            for rule, inputs in self._distinct.nodes
        )
        return _pruned(list(read))

    @functools.cached_property
    def _linear(self) -> list[int]:
        return linear_steps(self._paired)

    @functools.cached_property
    def _for_pairs(self) -> Graph[Step]:
        """The steps that make tiles."""
        steps, tangent = list(self._paired.nodes), self.source.tangent
        for place in self._linear:
            steps[place] = Step(Products(tangent), ())
        return _pruned(with_runs(_pruned(steps), tangent))

    def run(self, left: Block, right: Block) -> Tile:
        """The last tile. Of a block with itself, only what lies above the diagonal is right."""
        steps, errors = self._for_pairs, []

        def apply(index: int, *tiles: Tile) -> Any:
            if not (rule := steps.nodes[index].rule):
                return None
            tile = rule.update_pairs(left.tables[index], right.tables[index], *tiles)
            errors.append(tile.error)
            return tile

        last = steps.walk(apply(0), apply, Tile.copy)
        return dataclasses.replace(last, error=max(errors))


def _has_closed_form(rule: KernelRule) -> bool:
    if isinstance(rule, Activate):
        return rule.activation.scale_free or isinstance(rule.activation, ClosedFormActivation)
    return not hasattr(rule, "activation")  # The rules for other laws have one too.


def _pruned(steps: Sequence[Step]) -> Graph[Step]:
    """Steps that the last does not depend on lose their rules, and all keep their places."""
    needed = ancestors(steps, last := {len(steps) - 1}) | last
    return Graph(tuple(step if place in needed else _UNREAD for place, step in enumerate(steps)))


def _merged(steps: Sequence[Step]) -> Iterator[Step]:
    """Branches that start with equal layers have equal kernels so far. All then read the first."""
    first: dict[Step, int] = {}
    places: list[int] = []
    for place, (rule, inputs) in enumerate(steps):
        inputs = tuple(places[each] for each in inputs)
        if type(rule) is AffineMap or isinstance(rule, Activate):
            place = first.setdefault(Step(dataclasses.replace(rule, where=""), inputs), place)
        places.append(place)
        yield Step(rule, inputs)


def ancestors(nodes: Sequence[Node | Step], ends: set[int]) -> set[int]:
    """The nodes that any of the `ends` depends on."""
    needed: set[int] = set()
    for place in reversed(range(len(nodes))):
        if place in ends or place in needed:
            needed.update(nodes[place].inputs)
    return needed


def build_program(graph: Graph[Node], tangent: bool) -> Program:
    graph = without_leading_flatten(graph)
    mixes = any(isinstance(node.op, layers.Attend | layers.Aggregate) for node in graph.nodes)
    if mixes and is_gaussian(graph):  # Other networks go by offsets, which needs one last pooling.
        graph = with_early_pooling(graph)
    node_rules: list[list[KernelRule]] = [[Source(graph.nodes[0].shape, tangent)]]
    node_rules += [kernel_rules(node.op, node) for node in graph.nodes[1:]]
    if tangent:
        settle_gains(node_rules, graph)
    # The fused loop knows only the NTK parameterization, and cannot mend stand-in variances.
    fusable = not tangent or all(
        rule.adds_own_kernel
        for found in node_rules
        for rule in found
        if isinstance(rule, AffineMap)
    )
    nodes, all_pairs = graph.nodes, needs_all_pairs(graph)
    steps: list[Step] = []
    outputs: dict[int, int] = {}  # The step that ends each run, by the run's last node.

    def read(node: int, with_all_pairs: bool) -> int:
        if all_pairs[node] and not with_all_pairs:
            steps.append(Step(KeepSamePositions(nodes[node].positions), (outputs[node],)))
            return len(steps) - 1
        return outputs[node]

    for run in _unbranched_runs(graph, all_pairs):
        pairing, first = all_pairs[run[0]], nodes[run[0]]
        rules = [
            rule.placed(nodes[index].where, pairing) for index in run for rule in node_rules[index]
        ]
        on_vectors = len(first.shape) == 1 and not pairing
        rules = with_other_laws(rules, graph, run[-1], on_vectors)
        inputs = tuple(read(source, pairing) for source in first.inputs)
        for rule in fused(rules) if on_vectors and fusable else rules:
            steps.append(Step(rule, inputs))
            inputs = (len(steps) - 1,)
        outputs[run[-1]] = inputs[0]
    read(len(nodes) - 1, with_all_pairs=len(graph.last.shape) > 1)
    sizes = [node.positions ** (1 + pairs) for node, pairs in zip(nodes, all_pairs, strict=True)]
    if rewritten := by_offsets(steps):
        return Program(graph, Graph(tuple(rewritten)), rewritten[0].rule.entries_per_pair)
    return Program(graph, Graph(tuple(steps)), max(sizes))


def _unbranched_runs(graph: Graph[Node], all_pairs: list[bool]) -> list[list[int]]:
    """Nodes that feed only one another and lay their tiles out alike. Rewrites stay within one."""
    layouts = [(len(node.shape), pairs) for node, pairs in zip(graph.nodes, all_pairs, strict=True)]
    runs = [[0]]
    for index, node in enumerate(graph.nodes[1:], 1):
        unbranched = node.inputs == (index - 1,) and graph.readers[index - 1] == [index]
        if not unbranched or layouts[index] != layouts[index - 1]:
            runs.append([])
        runs[-1].append(index)
    return runs
