"""Turns a network into a flat list of rules, and runs it on blocks of inputs."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from widelimit._activations import Tile
from widelimit._kernels import other_laws, pointwise, spatial
from widelimit._kernels.points import range_error
from widelimit._kernels.rule import Rule, Side
from widelimit._kernels.source import Source
from widelimit._networks import MLP, Network, Node, layers, lower
from widelimit._networks.windows import window_taps
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint

_LONGEST_CHAIN = 64  # Python gets control back, and can see Ctrl-C, after this many layers.


@dataclasses.dataclass(frozen=True)
class Block:
    """Inputs, with everything that depends on each of them alone."""

    sides: Sequence[Side]  # The source's, then each rule's.
    diagonal: Array  # (kinds, inputs)
    quadrature_error: float
    law_error: float

    @property
    def nbytes(self) -> int:
        """Not counting the inputs, which are seldom copied."""
        return sum({id(table): table.nbytes for side in self.sides[1:] for table in side}.values())


@dataclasses.dataclass(frozen=True)
class Program:
    shape: tuple[int, ...]  # Of one input, as the source reads it.
    source: Source
    rules: tuple[Rule, ...]

    @property
    def entries_per_pair(self) -> int:
        return math.prod(self.shape[:-1]) ** (2 if self.source.all_pairs else 1)

    def prepare(self, x: Array) -> Block:
        block, underflow = self._prepare(x, round_up=True)
        if underflow:
            other = self._prepare(x, round_up=False)[0]
            if not np.allclose(block.diagonal, other.diagonal, rtol=1e-14, atol=0):
                raise range_error("underflows", underflow)
        return block

    def _prepare(self, x: Array, round_up: bool) -> tuple[Block, str | None]:
        with np.errstate(over="ignore", invalid="ignore"):  # The range watch reports these.
            points, side = self.source.prepare(x.reshape(len(x), *self.shape), round_up)
            points.watch_range("the inputs")
            sides = [side]
            for rule in self.rules:
                checkpoint()
                sides.append(rule.prepare(points))
        points.require_range("overflows", "underflows")
        error = max([points.quadrature_error, *(tile.error for tile in points.own)])
        diagonal = points.moments[:, 0].astype(float)
        return Block(sides, diagonal, error, points.law_error), points.underflow

    def run(self, left: Block, right: Block) -> Tile:
        """The last tile. Of a block with itself, only what lies above the diagonal is right."""
        tiles = [first := self.source.tile(left.sides[0], right.sides[0])]
        if left is right and not self.source.all_pairs:
            # The diagonal is known already, and would send every row down the rules' slow paths.
            own = np.arange(first.gap.shape[1])
            first.correlation[:, own, own], first.gap[:, own, own] = 0, 1
        for rule, side, side2 in zip(self.rules, left.sides[1:], right.sides[1:], strict=True):
            checkpoint()
            rule.apply(tiles, side, side2)
        return tiles[0]


def build_program(net: Network, shape: tuple[int, ...], tangent: bool) -> Program:
    nodes = lower(net, shape)
    while isinstance(nodes[0].layer, layers.Flatten):  # Cheaper on the inputs than on a kernel.
        shape, nodes = nodes[0].after.shape, nodes[1:]
    pooled = max((place + 1 for place, node in enumerate(nodes) if _pools(node)), default=0)
    rules = [rule for node in nodes[:pooled] for rule in _rules(node, all_pairs=True)]
    if pooled:
        last = nodes[pooled - 1]
        rules.append(spatial.KeepSamePositions(math.prod(last.after.shape[:-1]), where=last.where))
    rules += [rule for node in nodes[pooled:] for rule in _rules(node, all_pairs=False)]
    source = Source(tangent, all_pairs=bool(pooled))
    if isinstance(net, MLP) and net.hidden and not net.is_gaussian:
        source, rules = _with_other_laws(net, rules, shape[0], tangent)
    # Rules on vectors are those after the last one that combines positions.
    on_images = (spatial.Window, spatial.KeepSamePositions)
    start = max((at + 1 for at, rule in enumerate(rules) if isinstance(rule, on_images)), default=0)
    return Program(shape, source, (*rules[:start], *_fused(rules[start:])))


def _pools(node: Node) -> bool:
    """Whether `node` mixes different positions. A window of one position only picks some."""
    if isinstance(node.layer, layers.AvgPool):
        return node.layer.size != (1, 1)
    return isinstance(node.layer, layers.GlobalAvgPool) or any(map(_pools, node.branch))


def _rules(node: Node, all_pairs: bool) -> Iterator[Rule]:
    """The one place that gives each layer its rule."""
    layer, where = node.layer, node.where
    if isinstance(layer, layers.Conv | layers.AvgPool | layers.GlobalAvgPool | layers.Flatten):
        yield from _window_rule(node, all_pairs)
    if isinstance(layer, layers.Affine):
        yield pointwise.Affine(layer, where=where, all_pairs=all_pairs)
    elif isinstance(layer, layers.Nonlinearity):
        yield pointwise.Activate(layer.activation, where=where, all_pairs=all_pairs)
    elif isinstance(layer, layers.LayerNorm):
        yield pointwise.Normalise(layer, where=where, all_pairs=all_pairs)
    elif isinstance(layer, layers.Residual):
        yield pointwise.Fork(where=where, all_pairs=all_pairs)
        for inner in node.branch:
            yield from _rules(inner, all_pairs)
        yield pointwise.Join(where=where, all_pairs=all_pairs)


def _window_rule(node: Node, all_pairs: bool) -> Iterator[Rule]:
    if len(node.before.shape) == 1:
        return
    rows, columns = node.before.shape[:2]
    if isinstance(node.layer, layers.Conv | layers.AvgPool):
        taps = window_taps(node.layer, 0, rows), window_taps(node.layer, 1, columns)
    else:
        taps = np.arange(rows)[None], np.arange(columns)[None]
    kind = spatial.Pool if _pools(node) else spatial.PatchMean
    yield kind((rows, columns), taps, where=node.where, all_pairs=all_pairs)


def _with_other_laws(
    net: MLP, rules: list[Rule], features: int, tangent: bool
) -> tuple[Source, list[Rule]]:
    biases = net.biases or net.weights
    affines = [rule for rule in rules if isinstance(rule, pointwise.Affine)]
    source, changed = Source(tangent), rules[:2]
    if net.weights != "gaussian" or net.bias_variances[0]:
        integrated = features <= other_laws.MAX_INTEGRATED_FEATURES
        source = (other_laws.FirstLayer if integrated else other_laws.ManyFeatures)(
            tangent,
            affine=affines[0],
            activation=net.activation,
            weights=net.weights,
            biases=biases,
        )
        changed = [] if integrated else changed
    for affine, activate in zip(affines[1:-1], rules[3::2], strict=True):
        if biases != "gaussian" and affine.layer.bias_variance:
            mixture = other_laws.BiasMixture(
                affine.layer, net.activation, biases, where=affine.where
            )
            changed.append(mixture)
        else:
            changed += [affine, activate]
    return source, [*changed, affines[-1]]


def _fused(rules: Sequence[Rule]) -> Iterator[Rule]:
    chain = pointwise.RectifierChain
    place = 0
    while place < len(rules):
        pairs: list[tuple[pointwise.Affine, pointwise.Activate]] = []
        while place and len(pairs) < _LONGEST_CHAIN and chain.bend(rules[place - 1]):
            match rules[place : place + 2]:
                case [pointwise.Affine() as affine, pointwise.Activate() as then] if chain.bend(
                    then
                ):
                    pairs.append((affine, then))
                    place += 2
                case _:
                    break
        if pairs:
            yield chain(tuple(pairs), where=pairs[-1][1].where)
        else:
            yield rules[place]
            place += 1
