"""Two walks through the graph apply the same rules.

The first pairs each input with itself, and notes what each rule must know of it: mostly its
variances. The second pairs different inputs, one tile of the kernel at a time.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import (
    activation_after_gain,
    needs_all_pairs,
    split_inputs,
)
from widelimit._networks.traced import converted
from widelimit._support.arrays import Tensor, like, namespace
from widelimit.differentiable._layers import (
    Both,
    Step,
    of_each_input,
    of_inputs,
    rule,
    same_positions,
)
from widelimit.differentiable._libraries import block_entries, in_blocks
from widelimit.differentiable._residues import cancelled_points, with_zeros


def steps_of(graph: Graph[Node], x: Tensor, all_pairs: Sequence[bool] = ()) -> Graph[Step]:
    """Traced settings take the type and the device of `x`."""
    moved = functools.partial(like, array=x)
    nodes, gains = [node._replace(op=converted(node.op, moved)) for node in graph.nodes], {}
    for index, node in enumerate(nodes):
        if reader := activation_after_gain(graph, index):
            gains[index] = gains[reader] = node.op.factor
    places = enumerate(zip(nodes, all_pairs or needs_all_pairs(graph), strict=True))
    return Graph(tuple(Step(node, node.inputs, pairs, gains.get(i)) for i, (node, pairs) in places))


def walk_own(steps: Graph[Step], first: Both, edges: Tensor = None) -> tuple[Both, list[Tensor]]:
    """The kernels of each input with itself after the last step, from the `first` ones before the
    steps. And the notes that `walk_pairs` takes, which have a row for each input."""
    notes = []

    def apply(index: int, *inputs: Both) -> Both:
        step = steps.nodes[index]
        inputs = _as_paired(step, inputs)
        note = None
        if step.takes_notes:
            notes.append(note := of_each_input(step, edges, *inputs))
        new = rule(step, note, note, True, *inputs)
        if not step.sums_positions:
            return new
        notes.append(cancelled := cancelled_points(step, note, inputs[0], new))
        return with_zeros(new, cancelled[:, None], cancelled[:, None])

    return steps.walk(first, apply), notes


def walk_pairs(
    steps: Graph[Step], first: Both, notes: Sequence[Tensor], notes2: Sequence[Tensor]
) -> Both:
    """The kernels between two sets of inputs after the last step, from the `first` ones."""
    pending = zip(notes, notes2, strict=True)

    def apply(index: int, *inputs: Both) -> Both:
        step = steps.nodes[index]
        left, right = next(pending) if step.takes_notes else (None, None)
        new = rule(step, left, right, False, *_as_paired(step, inputs))
        if not step.sums_positions:
            return new
        left, right = next(pending)
        return with_zeros(new, left[:, None], right[None])

    return steps.walk(first, apply)


def _as_paired(step: Step, inputs: tuple[Both, ...]) -> tuple[Both, ...]:
    return inputs if step.all_pairs else tuple(each.mapped(same_positions) for each in inputs)


def kernel_matrices(
    graph: Graph[Node], x: Tensor, x2: Tensor | None, kinds: tuple[str, ...]
) -> list[Tensor]:
    """Each of the `kinds`, as (inputs, inputs, positions, positions)."""
    xp, steps = namespace(x), steps_of(graph, x)
    all_pairs = steps.nodes[0].all_pairs
    cost = max(step.node.positions ** (1 + step.all_pairs) for step in steps.nodes)  # Of a pair.

    def chosen(both: Both) -> tuple[Tensor, ...]:
        return tuple(getattr(both, kind) for kind in kinds)

    def alone(x: Tensor) -> tuple[Tensor, ...]:
        features, edges = split_inputs(graph, x)
        features = xp.reshape(features, (len(x), -1, graph.nodes[0].channels))
        own, notes = walk_own(steps, of_inputs(features, None, all_pairs), edges)
        return *chosen(own), features, *notes

    left = in_blocks(alone, (x,), cost)
    right = left if x2 is None else in_blocks(alone, (x2,), cost)
    own, left, right = left[: len(kinds)], left[len(kinds) :], right[len(kinds) :]

    def strip(*rows: Tensor) -> tuple[Tensor, ...]:
        def tile(*columns: Tensor) -> tuple[Tensor, ...]:
            first = of_inputs(columns[0], rows[0], all_pairs)
            return chosen(walk_pairs(steps, first, columns[1:], rows[1:]))

        return tuple(map(_transposed, in_blocks(tile, right, cost * len(rows[0]))))

    # Tiles are as square as the number of columns allows.
    columns = min(len(right[0]), max(math.isqrt(block_entries(x) // cost), 1))
    found = in_blocks(strip, left, cost * columns)
    if x2 is not None:
        return list(found)
    # Only on the diagonal does a mask of dropout meet itself. The mean evens out rounding.
    is_diagonal = like(np.arange(len(x)), x, xp.int32)
    is_diagonal = (is_diagonal[:, None] == is_diagonal)[..., None, None]
    found = tuple(xp.where(is_diagonal, *each) for each in zip(own, found, strict=True))
    return [each / 2 + _transposed(each) / 2 for each in found]


def _transposed(k: Tensor) -> Tensor:
    order = (1, 0, 3, 2) if k.shape[2] == k.shape[3] else (1, 0, 2, 3)
    return namespace(k).permute_dims(k, order)
