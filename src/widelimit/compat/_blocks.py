"""A stax model as data: a tree whose leaves hold our layers.

Between two blocks travels one value, or a list of them after `FanOut`. A value is a shape, an array
or a place in a network, and one walk over the tree serves all three.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from widelimit._networks import layers
from widelimit._networks.graph.forward import forward
from widelimit._networks.operation import Operation, Shape, Signal
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.compat._left_out import left_out

# Takes a leaf, its input and its parameters. Returns its output, and any parameters that it drew.
Visit: TypeAlias = Callable[[Any, Any, Any], tuple[Any, Any]]
NO_PARAMETERS: Any = object()  # For the walks that read none.
CHANNELS_LAST = "Give the inputs the axes (batch, *positions, channels)."


class Extras(NamedTuple):
    """What `apply_fn` is given beside the parameters and the inputs."""

    generator: np.random.Generator | None
    pattern: Array | None


class Block:
    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        """The output for the input `value`, and the tree of the parameters that `visit` drew."""
        raise NotImplementedError

    def leaves(self) -> Iterator["Leaf"]:
        yield from ()


@dataclasses.dataclass(frozen=True)
class Leaf(Block):
    """A layer. Its shapes begin with the batch axis, and this base class has no parameters."""

    takes_list: ClassVar[bool] = False
    name: str
    op: Operation
    # Arguments that name axes, which can be checked only once the number of axes is known: for
    # each, its value and the slice of the input's axes that it must name.
    axes: dict[str, tuple[Any, slice]] = dataclasses.field(default_factory=dict, kw_only=True)

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        if isinstance(value, list) != self.takes_list:
            raise InputError(
                f"{self.name} needs several inputs. Put FanOut before it."
                if self.takes_list
                else f"{self.name} gets {len(value)} inputs. Put it in parallel, or after a FanIn."
            )
        return visit(self, value, params)

    def leaves(self) -> Iterator["Leaf"]:
        yield self

    def layer(self, channels: int | None) -> layers.Layer:
        """Ours, for an input with this number of channels, if it is known."""
        return self.op

    def output_shape(self, shape: Any) -> Shape:
        self._check_axes(shape)
        # A finite network needs no limit, so the input is declared to meet every layer's premise.
        signal = Signal(shape[1:-1], shape[-1], True, True, sources=frozenset([0]))
        try:
            return (shape[0], *self.op._output(signal).shape)
        except InputError as reason:
            raise InputError(f"{self.name} cannot take the shape {shape}: {reason}") from None

    def draw(self, shape: Any, generator: np.random.Generator) -> Any:
        return ()

    def apply(self, params: Any, x: Any, extras: Extras) -> Array:
        return forward(self.op, None, x[None])[0]

    def _check_axes(self, shape: Shape) -> None:
        count = len(shape)
        for argument, (value, wanted) in self.axes.items():
            named = sorted(axis + count * (axis < 0) for axis in np.ravel(value))
            if named != list(range(count)[wanted]):
                raise left_out(f"{self.name}({argument}={value}) on shape {shape}", CHANNELS_LAST)


class FanIn(Leaf):
    """Its `op` merges two inputs."""

    takes_list = True

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        if isinstance(value, list) and any(isinstance(each, list) for each in value):
            raise InputError(f"{self.name} gets a list within a list. Merge the inner one first.")
        return super().walk(visit, value, params)

    def output_shape(self, shape: Any) -> Shape:
        self._check_axes(shape[0])
        joins = isinstance(self.op, layers.Join)
        if len({each[:-1] if joins else each for each in shape}) > 1:
            raise InputError(f"{self.name} cannot merge the shapes {shape}. Make them equal.")
        return (*shape[0][:-1], sum(each[-1] for each in shape)) if joins else shape[0]

    def apply(self, params: Any, x: Any, extras: Extras) -> Array:
        merge = functools.partial(forward, self.op, None)
        return functools.reduce(merge, (each[None] for each in x))[0]


@dataclasses.dataclass(frozen=True)
class FanOut(Block):
    count: int

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        return [value] * self.count, ()


@dataclasses.dataclass(frozen=True)
class _Combination(Block):
    parts: tuple[Block, ...]

    def leaves(self) -> Iterator[Leaf]:
        for part in self.parts:
            yield from part.leaves()

    def _shares(self, params: Any) -> Any:
        if params is NO_PARAMETERS:
            return [params] * len(self.parts)
        if not isinstance(params, list | tuple) or len(params) != len(self.parts):
            raise InputError(
                f"params must have one entry for each of {len(self.parts)} layers. Pass the "
                "second value that this model's init_fn returns."
            )
        return params


class Serial(_Combination):
    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        drawn = []
        for part, share in zip(self.parts, self._shares(params), strict=True):
            value, own = part.walk(visit, value, share)
            drawn.append(own)
        return value, drawn


class Parallel(_Combination):
    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        if not isinstance(value, list) or len(value) != len(self.parts):
            count = len(self.parts)
            raise InputError(f"parallel needs {count} inputs. Put FanOut({count}) before it.")
        each = zip(self.parts, value, self._shares(params), strict=True)
        results = [part.walk(visit, *arguments) for part, *arguments in each]
        return [output for output, _ in results], tuple(drawn for _, drawn in results)


class Repeat(Serial):
    """Copies of one block, whose parameters are stacked along a new first axis."""

    def _shares(self, params: Any) -> Any:
        if params is NO_PARAMETERS:
            return super()._shares(params)
        stacks = arrays_in(params)
        if any(len(each) != len(self.parts) for each in stacks):
            raise InputError(f"The parameters of repeat must be stacks of {len(self.parts)}.")
        return [with_arrays(params, (each[k] for each in stacks)) for k in range(len(self.parts))]

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        value, drawn = super().walk(visit, value, params)
        groups = list(zip(*map(arrays_in, drawn), strict=True))
        if any(each.shape != group[0].shape for group in groups for each in group):
            raise InputError("repeat needs a layer that keeps its input's shape. Use serial.")
        return value, with_arrays(drawn[0], map(np.stack, groups)) if drawn else ()


def arrays_in(tree: Any) -> list[Array]:
    """The leaves of nested lists and tuples, but for None."""
    if isinstance(tree, list | tuple):
        return [array for branch in tree for array in arrays_in(branch)]
    return [] if tree is None else [tree]


def with_arrays(tree: Any, arrays: Iterator[Array]) -> Any:
    """`tree` with these leaves in place of its own."""
    if isinstance(tree, list | tuple):
        return type(tree)([with_arrays(branch, arrays) for branch in tree])
    return None if tree is None else next(arrays)
