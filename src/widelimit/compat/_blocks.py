"""A stax model as data: a tree whose leaves hold our layers.

Between two blocks travels one value, or a list of them after `FanOut`. A value is a shape, an array
or a place in a network, and one walk over the tree serves all three.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, cast

import numpy as np

from widelimit._networks import layers
from widelimit._networks.graph.forward import AffineParameters, forward
from widelimit._networks.operation import Operation, Shape, Signal
from widelimit._support import checks
from widelimit._support.arrays import Tensor, is_jax, like, math_for, namespace
from widelimit._support.errors import InputError
from widelimit._support.normals import standard_normal
from widelimit.compat._jax import has_traced_settings, jax
from widelimit.compat._left_out import left_out
from widelimit.stored import stored_by_name

# Takes a leaf, its input and its parameters. Returns its output, and any parameters that it drew.
Visit: TypeAlias = Callable[["Leaf", Any, Any], tuple[Any, Any]]
NO_PARAMETERS: Any = object()  # For the walks that read none.
CHANNELS_LAST = "Give the inputs the axes (batch, *positions, channels)."
_ON_VECTORS = (
    layers.Dense | layers.Nonlinearity | layers.LayerNorm | layers.Dropout | layers.Identity
)


@dataclasses.dataclass(frozen=True)
class Keys:
    """A JAX key, which takes the place of the parameters in the walk that draws them.

    It is split as in stax, so that a key gives the same network as it did there.
    """

    key: Tensor

    def split(self, count: int, in_series: bool) -> list["Keys"]:
        if not in_series:
            return list(map(Keys, jax.random.split(self.key, count)))
        shares, rest = [], self.key
        for _ in range(count):
            rest, key = jax.random.split(rest)
            shares.append(Keys(key))
        return shares

    def normals(self, shapes: list[Shape | None]) -> tuple[Any, ...]:
        normal = jax.random.normal
        pairs = zip(self.split(len(shapes), False), shapes, strict=True) if shapes else ()
        return tuple(None if shape is None else normal(each.key, shape) for each, shape in pairs)


@stored_by_name
class StaxBlock:
    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        """The output for the input `value`, and the tree of the parameters that `visit` drew."""
        raise NotImplementedError

    def leaves(self) -> list["Leaf"]:
        if isinstance(self, Leaf):
            return [self]
        return [leaf for part in getattr(self, "parts", ()) for leaf in part.leaves()]


@dataclasses.dataclass(frozen=True)
class Leaf(StaxBlock):
    """A layer. Its shapes begin with the batch axis, and this base class has no parameters."""

    name: str
    op: Operation
    # Arguments that name axes, which can be checked only once the number of axes is known: for
    # each, its value and the slice of the input's axes that it must name.
    axes: dict[str, tuple[Any, slice]] = dataclasses.field(default_factory=dict, kw_only=True)
    # Kept only if it is traced: the root of its square would have no gradient at 0.
    b_std: Any = dataclasses.field(default=None, kw_only=True)

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        if isinstance(value, list):
            raise InputError(
                f"{self.name} gets {len(value)} inputs. Put it in parallel, or after a FanIn."
            )
        return visit(self, value, params)

    @property
    def units(self) -> int | None:
        """The width of a layer that has weights."""
        return getattr(self.op, "width", None) or getattr(self.op, "channels", None)

    @property
    def is_traced(self) -> bool:
        return has_traced_settings(self.op)

    def layer(self, channels: int | None) -> layers.Layer:
        """Ours, for an input with this number of channels, if it is known."""
        return self.op

    def output_shape(self, shape: Any) -> Shape:
        if len(shape) == 1:  # One vector without a batch axis, as under vmap.
            if not isinstance(self.op, _ON_VECTORS):
                raise InputError(f"{self.name} needs a batch axis; got the shape {shape}.")
            return self.output_shape((1, *shape))[1:]
        if isinstance(self.op, layers.Aggregate) and len(shape) > 3:
            raise left_out("Aggregate on several axes of positions", "Flatten them into one.")
        self._check_axes(shape)
        # A finite network needs no limit, so the input is declared to meet every layer's premise.
        signal = Signal(shape[1:-1], shape[-1], gaussian=True, centred=True, sources=frozenset([0]))
        try:
            return (shape[0], *self._output(signal).shape)
        except InputError as reason:
            raise InputError(f"{self.name} cannot take the shape {shape}: {reason}") from None

    def draw(self, shape: Shape, source: "np.random.Generator | Keys") -> tuple[Any, ...]:
        shapes = self._parameter_shapes(shape)
        if isinstance(source, Keys):
            return source.normals(shapes)
        return tuple(None if each is None else standard_normal(source, each) for each in shapes)

    def apply(self, params: Any, x: Any) -> Tensor:
        return forward(self.op, params, x[None])[0]

    def _output(self, signal: Signal) -> Signal:
        return self.op._output(signal)

    def _parameter_shapes(self, shape: Shape) -> list[Shape | None]:
        return []

    def _checked(self, params: Any, x: Tensor) -> list[Any]:
        given, shape = params if isinstance(params, tuple | list) else [params], x.shape
        checks.refuse_non_numbers([each for each in given if not is_jax(each)], "params")
        found = [None if each is None else np.shape(each) for each in given]
        if found != (wanted := self._parameter_shapes(shape)):
            raise InputError(
                f"On these inputs {self.name} needs parameters of shapes {wanted}, but has "
                f"{found}. Call init_fn with the inputs' shape, and pass its second result."
            )
        return [None if each is None else like(each, x) for each in given]

    @property
    def _bias_deviation(self) -> Any:
        op = cast(layers.Affine, self.op)
        return math.sqrt(op.bias_variance) if self.b_std is None else self.b_std

    def _affine(self, op: layers.Affine, x: Tensor, weights: Tensor, biases: Any = None) -> Tensor:
        """`forward` for one network, whose parameters are those that gradient descent moves."""
        if op.parameterization == "ntk":
            x = like(root(op.weight_variance / math.prod(weights.shape[:-1])), x) * x
            biases = None if biases is None else like(self._bias_deviation, x) * biases
        biases = like([0], x) if biases is None else biases.reshape(1, 1, -1)
        return forward(op, AffineParameters(weights.reshape(1, -1, *weights.shape[-2:]), biases), x)

    def _check_axes(self, shape: Shape) -> None:
        count = len(shape)
        for argument, (value, wanted) in self.axes.items():
            named = sorted(axis + count if axis < 0 else axis for axis in np.ravel(value))
            if named != list(range(count)[wanted]):
                raise left_out(f"{self.name}({argument}={value}) on shape {shape}", CHANNELS_LAST)


class AffineLeaf(Leaf):
    """Its parameters are (W, b). b is None without `b_std`, and W is (*filter, inputs, outputs)."""

    op: layers.Affine

    def _parameter_shapes(self, shape: Shape) -> list[Shape | None]:
        assert self.units
        biases = (*[1] * (len(shape) - 1), self.units) if self.op.trainable is True else None
        return [(*getattr(self.op, "size", ()), shape[-1], self.units), biases]

    def draw(self, shape: Shape, source: "np.random.Generator | Keys") -> tuple[Any, ...]:
        weights, biases = super().draw(shape, source)
        if self.op.parameterization == "standard":
            weights = weights * root(self.op.weight_variance / math.prod(weights.shape[:-1]))
            biases = None if biases is None else biases * self._bias_deviation
        return weights, biases

    def apply(self, params: Any, x: Tensor) -> Tensor:
        biases = params[-1] if isinstance(params, tuple | list) and params else None
        if x.ndim == 1:  # As in stax, biases that have a batch axis give the output one.
            found = self.apply(params, x[None])
            return found if getattr(biases, "ndim", 0) == 2 else found[0]
        if getattr(biases, "ndim", 0) == 1:  # They were drawn for one vector.
            params = *params[:-1], biases[(None,) * (x.ndim - 1)]  # type: ignore[index]
        return self._affine(self.op, x[None], *self._checked(params, x))[0]


def root(variance: Any) -> Any:
    return math_for(variance).sqrt(variance)


class TanhGelu(Leaf):
    """Its finite networks use the usual approximation of GELU, and its kernels the exact one."""

    def apply(self, params: Any, x: Tensor) -> Tensor:
        return x * (1 + namespace(x).tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))) / 2


class FanIn(Leaf):
    """Its `op` merges two inputs."""

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        if not isinstance(value, list):
            raise InputError(f"{self.name} needs several inputs. Put FanOut before it.")
        if any(isinstance(each, list) for each in value):
            raise InputError(f"{self.name} gets a list within a list. Merge the inner one first.")
        return visit(self, value, params)

    def output_shape(self, shape: list[Shape]) -> Shape:
        self._check_axes(shape[0])
        joins = isinstance(self.op, layers.Join)
        if len({each[:-1] if joins else each for each in shape}) > 1:
            raise InputError(f"{self.name} cannot merge the shapes {shape}. Make them equal.")
        return (*shape[0][:-1], sum(each[-1] for each in shape)) if joins else shape[0]

    def apply(self, params: Any, x: list[Tensor]) -> Tensor:
        merge = functools.partial(forward, self.op, None)
        return functools.reduce(merge, (each[None] for each in x))[0]


@dataclasses.dataclass(frozen=True)
class FanOut(StaxBlock):
    count: int

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        return [value] * self.count, ()


@dataclasses.dataclass(frozen=True)
class Serial(StaxBlock):
    parts: tuple[StaxBlock, ...]

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        drawn = []
        for part, share in zip(self.parts, _shares(params, len(self.parts)), strict=True):
            value, own = part.walk(visit, value, share)
            drawn.append(own)
        return value, drawn


@dataclasses.dataclass(frozen=True)
class Parallel(StaxBlock):
    parts: tuple[StaxBlock, ...]

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        count = len(self.parts)
        if not isinstance(value, list) or len(value) != count:
            raise InputError(f"parallel needs {count} inputs. Put FanOut({count}) before it.")
        each = zip(self.parts, value, _shares(params, count, in_series=False), strict=True)
        results = [part.walk(visit, *arguments) for part, *arguments in each]
        return [output for output, _ in results], tuple(drawn for _, drawn in results)


class Repeat(Serial):
    """Copies of one block, whose parameters are stacked along a new first axis."""

    def walk(self, visit: Visit, value: Any, params: Any = NO_PARAMETERS) -> tuple[Any, Any]:
        if params is not NO_PARAMETERS and not isinstance(params, Keys):
            count, stacks = len(self.parts), arrays_in(params)
            if any(len(each) != count for each in stacks):
                raise InputError(f"The parameters of repeat must be stacks of {count}.")
            params = [with_arrays(params, (each[k] for each in stacks)) for k in range(count)]
        value, drawn = super().walk(visit, value, params)
        groups = list(zip(*map(arrays_in, drawn), strict=True))
        if any(each.shape != group[0].shape for group in groups for each in group):
            raise InputError("repeat needs a layer that keeps its input's shape. Use serial.")
        stacked = (namespace(*each).stack(each) for each in groups)
        return value, with_arrays(drawn[0], stacked) if drawn else ()


def _shares(params: Any, count: int, in_series: bool = True) -> Any:
    if isinstance(params, Keys):
        return params.split(count, in_series)
    if params is NO_PARAMETERS:
        return [params] * count
    if not isinstance(params, list | tuple) or len(params) != count:
        raise InputError(
            f"params must have one entry for each of {count} layers. Pass the second value that "
            "this model's init_fn returns."
        )
    return params


def arrays_in(tree: Any) -> list[Tensor]:
    """The leaves of nested lists and tuples, but for None."""
    if isinstance(tree, list | tuple):
        return [array for branch in tree for array in arrays_in(branch)]
    return [] if tree is None else [tree]


def with_arrays(tree: Any, arrays: Iterator[Tensor]) -> Any:
    """`tree` with these leaves in place of its own."""
    if isinstance(tree, list | tuple):
        return type(tree)([with_arrays(branch, arrays) for branch in tree])
    return None if tree is None else next(arrays)
