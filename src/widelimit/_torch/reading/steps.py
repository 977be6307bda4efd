"""The layers that have been read so far, and where their outputs lie in PyTorch's tensors."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._networks import layers
from widelimit._networks.operation import Shape
from widelimit._support.checks import Array
from widelimit._torch.reading.ownership import Parameters
from widelimit._torch.reading.replica import Unsupported

BATCH = 3  # The number of inputs in every probe.
Index: TypeAlias = NDArray[np.intp]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TracedStep:
    """A layer in its place. An affine one gets its variances later, from its parameters."""

    layer: Any  # None for the inputs.
    inputs: tuple["TracedStep", ...]
    shape: Shape  # Of one output, with the channels last.
    where: str
    weights: Parameters | None = None  # (channels, *window, input channels), or a Scale's gains.
    biases: Parameters | None = None
    note: str = ""
    slope_at_zero: float | None = None  # Autograd's, for an activation that has a kink there.
    # The module's own function, where the layer equals it only nearly or only in the limit.
    exact: Callable[[Array], Array] | None = None

    @property
    def positions(self) -> Shape:
        return self.shape[:-1]

    @property
    def is_affine(self) -> bool:
        return isinstance(self.layer, layers.Affine)

    @property
    def parameters(self) -> dict[str, Parameters]:
        both = {"weights": self.weights, "biases": self.biases}
        return {name: each for name, each in both.items() if each}

    def then(self, layer: Any, where: str, shape: Shape | None = None, **rest: Any) -> "TracedStep":
        return TracedStep(layer, (self,), shape or self.shape, where, **rest)

    def channelwise(self, layer: Any, where: str, **rest: Any) -> "TracedStep":
        """Goes into the branches of a concatenation, whose joined channels have no one law."""
        if not isinstance(self.layer, layers.Join):
            return self.then(layer, where, **rest)
        branches = tuple(each.channelwise(layer, where, **rest) for each in self.inputs)
        return dataclasses.replace(self, inputs=branches)

    def scaled(self, factor: float, where: str) -> "TracedStep":
        return self if factor == 1 else self.channelwise(layers.Scale(factor), where)


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A tensor of the trace, as a rearrangement of a step's output.

    `index` has the tensor's shape. It holds each entry's place in the flattened output, whose axes
    are (inputs, *positions, channels). To follow a reshape or a transpose, apply it to the index.
    """

    step: TracedStep
    index: Index
    padding: tuple[str, tuple[int, ...]] | None = None  # From F.pad, for the next window.

    def through(self, step: TracedStep) -> "View":
        return View(step, self.index)

    def scaled(self, factor: float, where: str) -> "View":
        return self.through(self.step.scaled(factor, where))

    def coordinates(self) -> list[Index]:
        return list(np.unravel_index(self.index, (BATCH, *self.step.shape)))


def in_order(shape: Shape) -> Index:
    return np.arange(BATCH * math.prod(shape)).reshape(BATCH, *shape)


def ending_in(index: Index, axes: Sequence[int]) -> Index:
    """`index` with `axes` merged into one, which comes last."""
    moved = np.moveaxis(index, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: moved.ndim - len(axes)], -1)


class Vectors(NamedTuple):
    """A tensor seen as vectors that each hold all of a step's channels."""

    step: TracedStep
    numbers: Index  # Of each vector, counting through the inputs and positions.
    order: Index  # The channel at each place of a vector.


def vectors(view: View, axes: Sequence[int], where: str) -> Vectors:
    """The vectors along `axes`. If each holds a whole input, the step is flattened first."""
    step, index = view.step, ending_in(view.index, axes)
    width = index.shape[-1]
    is_flat = index.ndim == 2 or width > step.shape[-1]  # Or else there may be one position.
    if step.positions and width == math.prod(step.shape) and is_flat:
        step = step.then(layers.Flatten(), where, (width,))
    numbers, order = index[..., 0] // width, index.reshape(-1, width)[0] % width
    if width != step.shape[-1] or not np.array_equal(index, numbers[..., None] * width + order):
        raise Unsupported(
            "it does not act on the channels of one position, nor on all the features of one "
            "input. On images, put nn.Flatten() first."
        )
    return Vectors(step, numbers, order)


def affine(
    source: TracedStep,
    layer: Any,
    shape: Shape,
    where: str,
    weights: Parameters,
    biases: Parameters | None,
) -> TracedStep:
    """With constant factors, a W x + c b is c (W (a / c) x + b)."""
    outer = (biases or weights).factor
    source = source.scaled(weights.factor / outer, where)
    return source.then(layer, where, shape, weights=weights, biases=biases).scaled(outer, where)


def leading_to(last: TracedStep) -> list[TracedStep]:
    """The steps that `last` depends on, each after its inputs. The first stands for x."""
    ordered: dict[TracedStep, None] = {}
    pending = [last]
    while pending:
        if waiting := [each for each in pending[-1].inputs if each not in ordered]:
            pending.append(waiting[0])
        else:
            ordered[pending.pop()] = None
    return list(ordered)
