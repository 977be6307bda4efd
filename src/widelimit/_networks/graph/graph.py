"""Nodes in topological order, and the one walk over them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from widelimit._networks.operation import Shape
from widelimit._support.parallel import checkpoint
from widelimit.stored import stored_by_name

Step = TypeVar("Step", bound=Any)  # A `Node`, or anything else that has `inputs`.
Value = TypeVar("Value")


@stored_by_name
class Node(NamedTuple):
    """An operation in its place. Shapes are those of one input, with the channels last."""

    op: Any  # An `Operation`.
    inputs: tuple[int, ...]  # Earlier nodes. Node 0 stands for x.
    input_shape: Shape  # Of the first.
    shape: Shape
    input_is_random: bool  # It has passed through weights.
    gaussian: bool  # As in `Signal`.
    where: str  # For messages, such as "layer 2.1 (Conv)".

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def positions(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def fan_in(self) -> int:
        """The number of values that one unit of an affine node reads."""
        return math.prod(getattr(self.op, "size", ())) * self.input_shape[-1]


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Graph(Generic[Step]):
    nodes: tuple[Step, ...]

    @property
    def last(self) -> Step:
        return self.nodes[-1]

    @functools.cached_property
    def readers(self) -> list[list[int]]:
        """For each node, those that take its output, in order."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for source in node.inputs:
                readers[source].append(index)
        return readers

    def shares_input(self, index: int) -> bool:
        """Whether the node's first input has another use, so that it must not be changed."""
        first, *others = self.nodes[index].inputs
        return self.readers[first][-1] > index or first in others

    def registers(self, in_place: Callable[[Step], bool]) -> list[int]:
        """A register for each node's value. It is free again after the last reader.

        A node that works `in_place` takes its first input's, unless it `shares_input`.
        """
        found, held = [0], {0}
        for index, node in enumerate(self.nodes[1:], 1):
            takes_over = in_place(node) and not self.shares_input(index)
            free = min(set(range(len(held) + 1)) - held)
            found.append(found[node.inputs[0]] if takes_over else free)
            held -= {found[source] for source in node.inputs if self.readers[source][-1] == index}
            held.add(found[index])
        return found

    def walk(
        self,
        first: Value,
        apply: Callable[..., Value],
        copy: Callable[[Value], Value] | None = None,
    ) -> Value:
        """The last node's value, from node 0's and `apply(index, *inputs)` for each later one.

        A value is dropped after its last reader. If `apply` changes its first input in place,
        `copy` must protect the values that have another use.
        """
        values, readers = {0: first}, self.readers
        del first
        for index, node in enumerate(self.nodes[1:], 1):
            checkpoint()
            inputs = [values[source] for source in node.inputs]
            if copy and inputs and self.shares_input(index):
                inputs[0] = copy(inputs[0])
            for source in node.inputs:
                if readers[source][-1] == index:
                    values.pop(source, None)
            values[index] = apply(index, *inputs)
            del inputs
        return values[len(self.nodes) - 1]
