"""Turns a network's graph into one of kernel rules, and runs that on blocks of inputs."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, range_error
from widelimit._limit.kernels.fusion import fused
from widelimit._limit.kernels.learned_gains import settle_gains
from widelimit._limit.kernels.offsets import ByOffsets, by_offsets
from widelimit._limit.kernels.other_laws import with_other_laws
from widelimit._limit.kernels.rule import KernelRule, Step, Tables, kernel_rules
from widelimit._limit.kernels.rules.affine import Affine
from widelimit._limit.kernels.rules.spatial import KeepSamePositions
from widelimit._limit.kernels.source import Source
from widelimit._networks.activations import Tile
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import split_inputs, without_leading_flatten
from widelimit._support.checks import Array

TILE_ENTRIES = 2**18


@dataclasses.dataclass(frozen=True)
class Block:
    """Inputs, with everything that depends on each of them alone."""

    tables: Sequence[Tables]  # For each step.
    diagonal: Array  # (kinds, positions, inputs)
    own: Tile | None  # Each input with itself, if the network ends in positions.
    quadrature_error: float
    law_error: float
    gain_error: float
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
        """The most inputs on one side of a tile."""
        if isinstance(self.source, ByOffsets):
            return min(self.source.largest_block, math.isqrt(TILE_ENTRIES))
        return max(1, math.isqrt(TILE_ENTRIES // self.entries_per_pair))

    @property
    def smallest_block(self) -> int:
        """The fewest that are worth a task of their own."""
        return self.source.smallest_block if isinstance(self.source, ByOffsets) else 96

    def prepare(self, x: Array) -> Block:
        inputs = split_inputs(self.graph, x)
        block = self._prepare(state := DiagonalPass(*inputs, round_up=True))
        if state.underflow:
            other = self._prepare(DiagonalPass(*inputs, round_up=False))
            if not np.allclose(block.diagonal, other.diagonal, rtol=1e-14, atol=0):
                raise range_error("underflows", state.underflow)
        return block

    def _prepare(self, state: DiagonalPass) -> Block:
        tables = []

        def apply(index: int, *inputs: Diagonal) -> Diagonal:
            diagonal, found = self.steps.nodes[index].rule.prepare(state, *inputs)
            tables.append(found)
            return diagonal

        with np.errstate(over="ignore", invalid="ignore"):  # The range watch reports these.
            last = self.steps.walk(apply(0), apply, copy.deepcopy)
        state.require_range("overflows", "underflows")
        diagonal = last.moments.astype(float)
        errors = state.quadrature_error, state.law_error, state.gain_error
        made = tables if isinstance(self.source, ByOffsets) else tables[1:]
        nbytes = sum({id(each): each.nbytes for step in made for each in step}.values())
        return Block(tables, diagonal, last.own, *errors, nbytes)

    @functools.cached_property
    def _for_pairs(self) -> tuple[Graph[Step], list[int]]:
        """The steps whose tiles are read, which leaves out attention's keys, and their places."""
        inputs = [step.inputs[step.rule.paired_inputs] for step in self.steps.nodes]
        needed = {0, len(inputs) - 1}
        for index in reversed(range(len(inputs))):
            if index in needed:
                needed.update(inputs[index])
        places = {old: new for new, old in enumerate(sorted(needed))}
        if inputs == [step.inputs for step in self.steps.nodes]:
            return self.steps, list(range(len(inputs)))
        steps = (
            Step(self.steps.nodes[old].rule, tuple(places[each] for each in inputs[old]))
            for old in places
        )
        return Graph(tuple(steps)), list(places)

    def run(self, left: Block, right: Block) -> Tile:
        """The last tile. Of a block with itself, only what lies above the diagonal is right."""
        steps, places = self._for_pairs

        def apply(index: int, *tiles: Tile) -> Tile:
            rule, place = steps.nodes[index].rule, places[index]
            return rule.update_pairs(left.tables[place], right.tables[place], *tiles)

        def first() -> Tile:
            tile = apply(0)
            if left is right and not self.source.all_pairs:
                # The diagonal is known already, and would send every row down the slow paths.
                own = np.arange(tile.gap.shape[1])
                tile.correlation[:, own, own], tile.gap[:, own, own] = 0, 1
            return tile

        return steps.walk(first(), apply, copy.deepcopy)


def build_program(graph: Graph[Node], tangent: bool) -> Program:
    graph = without_leading_flatten(graph)
    node_rules: list[list[KernelRule]] = [[Source(graph.nodes[0].shape, tangent)]]
    node_rules += [kernel_rules(node.op, node) for node in graph.nodes[1:]]
    if tangent:
        settle_gains(node_rules, graph)
    # The fused loop knows only the NTK parameterization, and cannot mend stand-in variances.
    fusable = not tangent or all(
        rule.adds_own_kernel for found in node_rules for rule in found if isinstance(rule, Affine)
    )
    nodes, all_pairs = graph.nodes, _pairing(graph)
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


def _pairing(graph: Graph[Node]) -> list[bool]:
    """For each node, whether it or a later one needs covariances between different positions."""
    all_pairs = [node.op._mixes_positions for node in graph.nodes]
    all_pairs[-1] |= len(graph.last.shape) > 1
    for index in reversed(range(len(all_pairs))):
        all_pairs[index] |= any(all_pairs[reader] for reader in graph.readers[index])
    return all_pairs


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
