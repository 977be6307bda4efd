"""The triple (init_fn, apply_fn, kernel_fn). Each of the three holds the model that it serves."""

import copy
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from widelimit._limit.kernels.driver import KINDS
from widelimit._networks import layers
from widelimit._networks.nesting import nested
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.arrays import Tensor, is_jax, like
from widelimit._support.errors import InputError
from widelimit.compat import _at_zero, _jax, _limits
from widelimit.compat._blocks import NO_PARAMETERS, FanIn, Keys, Leaf, StaxBlock
from widelimit.compat._jax import jax
from widelimit.compat._kernel import FIELDS, Kernel, answer, requested
from widelimit.compat._left_out import left_out, refuse_keywords
from widelimit.stored import stored_by_name

# On a few rows, building a program takes longer than running it. Pickles must not hold one.
_planners: "weakref.WeakKeyDictionary[KernelFn, Any]" = weakref.WeakKeyDictionary()


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _OfModel:
    model: StaxBlock

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of a widelimit.compat.stax model>"

    @functools.cached_property
    def _has_graphs(self) -> bool:
        return any(isinstance(leaf.op, layers.Aggregate) for leaf in self.model.leaves())

    @functools.cached_property
    def has_dropout(self) -> bool:
        return any(isinstance(leaf.op, layers.Dropout) for leaf in self.model.leaves())

    @functools.cached_property
    def _is_traced(self) -> bool:
        """Whether JAX traces any of the model's settings, such as a `W_std`."""
        return any(leaf.is_traced for leaf in self.model.leaves())

    def _check_pattern(self, pattern: Any, form: str) -> None:
        if self._has_graphs and pattern is None:
            raise InputError(f"The model has an Aggregate layer, so it needs pattern={form}.")
        if pattern is not None and not self._has_graphs:
            raise InputError("pattern is given, but the model has no Aggregate layer to read it.")


class InitFn(_OfModel):
    def __call__(self, rng: Any, input_shape: Any) -> tuple[Any, Any]:
        """The output's shape, and random parameters. The batch's size may be given as -1."""
        generator = None if is_jax(rng) else generator_of(rng)

        def visit(leaf: Leaf, shape: Any, keys: Any) -> tuple[Shape, Any]:
            return leaf.output_shape(shape), leaf.draw(shape, generator or keys)

        keys = Keys(jax_key(rng)) if is_jax(rng) else NO_PARAMETERS
        return self.model.walk(visit, _checked_shapes(input_shape), keys)


class ApplyFn(_OfModel):
    def __call__(
        self, params: Any, inputs: Any, *, rng: Any = None, pattern: Any = None, **kwargs: Any
    ) -> Any:
        """The finite network's outputs. `Dropout` needs `rng`, and `Aggregate` needs `pattern`."""
        refuse_keywords("apply_fn", kwargs)
        self._check_pattern(pattern, "adjacency")
        generator = None if rng is None or is_jax(rng) else generator_of(rng)
        dropouts, dtype = itertools.count(), None
        if self._is_traced or _jax.any_jax(params, inputs, rng, pattern):
            dtype = _jax.float_type(params, inputs, pattern)

        def visit(leaf: Leaf, x: Any, own: Any) -> tuple[Tensor, Any]:
            leaf.output_shape([each.shape for each in x] if isinstance(x, list) else x.shape)
            match leaf.op:
                case layers.Nonlinearity(activation=f):
                    return _at_zero.activated(functools.partial(leaf.apply, own), x, f.slopes), ()
                case layers.Aggregate():
                    own = like(layers.graph_inputs(x, pattern), x)[..., x.shape[-1] :]
                case layers.Dropout() if generator:
                    own = int(generator.integers(2**63))  # The seed of its mask.
                case layers.Dropout(rate=rate) if rng is not None:
                    key = jax.random.fold_in(jax_key(rng), next(dropouts))
                    return x * jax.random.bernoulli(key, 1 - rate, x.shape) / (1 - rate), ()
                case layers.Dropout():
                    raise InputError("Dropout needs a key: apply_fn(params, x, rng=key).")
            return leaf.apply(own, x), ()

        return self.model.walk(visit, _checked_arrays(inputs, dtype), params)[0]


class KernelFn(_OfModel):
    @functools.cached_property
    def network(self) -> layers.Sequential:
        """The model as a widelimit network, for `distance`, `posterior` and the rest."""
        return _network(self.model)

    @property
    def _planner(self) -> Callable[[Shape, bool, bool], tuple[_limits.Limit, Shape]]:
        """`_plan`, which remembers its last answers unless they may hold tracers."""
        plan = functools.partial(_plan, self.model)
        return plan if self._is_traced else _planners.setdefault(self, functools.lru_cache(8)(plan))

    def __call__(
        self,
        x1_or_kernel: Any,
        x2: Any = None,
        get: Any = None,
        *,
        pattern: Any = None,
        mask_constant: Any = None,
        diagonal_batch: bool | None = None,
        diagonal_spatial: bool | None = None,
        rng: Any = None,
        **kwargs: Any,
    ) -> Any:
        """The limit's kernels: a `Kernel`, or the field or named tuple that `get` asks for."""
        refuse_keywords("kernel_fn", kwargs | {"mask_constant": mask_constant})
        names, first = requested(get, FIELDS, FIELDS), x1_or_kernel
        if isinstance(first, Kernel):
            if x2 is not None:
                raise InputError("A Kernel already holds both sets of inputs. Pass x2=None.")
            shape, rows2 = first.shape1, first.shape2[0]
        else:
            x, other = input_pair(first, x2)
            shape, rows2 = x.shape, len(other)
        limit, shape = self._planner(
            tuple(shape), bool(diagonal_spatial), diagonal_batch is not False
        )
        self._check_pattern(pattern, "(adjacency1, adjacency2)")
        if isinstance(first, Kernel):
            options = diagonal_batch, diagonal_spatial
            fields = _limits.after_kernel(limit.net, first, pattern, *options)
        else:
            x, other = with_edges(x, other, pattern, is_square=x2 is None)
            fields = limit.fields(x, None if x2 is None else other, names)
        for name in {*KINDS, "cov1", "cov2"} & set(names) & set(fields):
            fields[name] = _jax.returned(fields[name], first, x2, pattern)
        fields |= {"shape1": shape, "shape2": (rows2, *shape[1:]), "channel_axis": len(shape) - 1}
        fields |= {"batch_axis": 0, "is_reversed": False, "is_input": False}
        values: dict[str, Any] = {name: fields.get(name) for name in names}
        return Kernel(**values) if get is None else answer(get, "AnalyticKernel", values)


def _plan(
    model: StaxBlock, shape: Shape, diagonal_spatial: bool, diagonal_batch: bool
) -> tuple[_limits.Limit, Shape]:
    """The limit on a batch of this `shape`, and the shape of its outputs."""
    net = _network(model, shape[-1], mean_slopes=True)
    shape, _ = model.walk(lambda leaf, each, _: (leaf.output_shape(each), ()), shape)
    return _limits.Limit(net, diagonal_spatial, diagonal_batch), shape


def _network(
    model: StaxBlock, channels: int | None = None, mean_slopes: bool = False
) -> layers.Sequential:
    """With `mean_slopes`, its kernels follow neural-tangents at pre-activations of exactly 0."""
    parts: list[layers.Layer] = []
    inputs: list[tuple[int, ...]] = []
    widths = [channels]  # Of the input and of each part's output, where they are known.

    def add(layer: layers.Layer, *sources: int, units: int | None = None) -> int:
        read = [widths[each] or 0 for each in sources]
        if isinstance(layer, layers.Join):
            widths.append(sum(read) if all(read) else None)
        else:
            widths.append(units or widths[sources[0]])
        parts.append(layer)
        inputs.append(sources)
        return len(parts)

    def visit(leaf: Leaf, source: Any, params: Any) -> tuple[int, Any]:
        if isinstance(leaf, FanIn):  # With an object of its own, it becomes one composite.
            return functools.reduce(functools.partial(add, copy.copy(leaf.op)), source), ()
        if isinstance(layer := leaf.layer(widths[source]), layers.Identity):
            return source, ()
        if mean_slopes and isinstance(layer, layers.Nonlinearity):
            layer = _at_zero.Nonlinearity(layer.activation)
        return add(layer, source, units=leaf.units), ()

    if isinstance(model.walk(visit, 0)[0], list):
        raise left_out("kernels of models with several outputs", "End the model with a FanIn.")
    chain = nested(layers.Wired(*parts, inputs=inputs)) if parts else [layers.Identity()]
    return layers.Sequential(*chain)


Triple: TypeAlias = tuple[InitFn, ApplyFn, KernelFn]


def triple(model: StaxBlock) -> Triple:
    return InitFn(model), ApplyFn(model), KernelFn(model)


def model_of(layer: Any, combinator: str) -> StaxBlock:
    """The model behind a triple, which may have been unpacked and put together again."""
    if not isinstance(layer, tuple | list) or len(layer) != 3 or not all(map(callable, layer)):
        raise InputError(
            f"{combinator} takes layers (init_fn, apply_fn, kernel_fn); got {layer!r}. Call each "
            "one, as in stax.Relu(), and unpack a list of them with *."
        )
    kinds = tuple(map(type, layer))
    if kinds != (InitFn, ApplyFn, KernelFn) or len({id(each.model) for each in layer}) > 1:
        raise left_out("custom layers", f"Give {combinator} the three functions of one stax layer.")
    return layer[0].model


def jax_key(key: Any) -> Tensor:
    """JAX's keys of both kinds pass. Its integers, and any key of `generator_of`, seed one."""
    if not is_jax(key):
        return jax.random.key(generator_of(key).integers(2**31))
    if key.dtype.name.startswith("key"):
        return key
    return jax.random.wrap_key_data(key) if key.ndim else jax.random.key(key)


def generator_of(key: Any) -> np.random.Generator:
    """A Generator is used as it is, and so advances. Any other key always gives the same stream."""
    if isinstance(key, np.random.Generator | np.random.SeedSequence):
        return np.random.default_rng(key)
    try:
        if (words := np.asarray(key)).ndim > 1 or not words.size:
            raise ValueError
        return np.random.default_rng(words.tolist() if key is not None else -1)
    except (TypeError, ValueError):
        raise InputError(
            "A key must be a non-negative integer, an array of them as from jax.random.PRNGKey, "
            f"or a NumPy Generator; got {key!r}."
        ) from None


def input_pair(x1: Any, x2: Any) -> tuple[Tensor, Tensor]:
    if _is_several(x1):
        raise left_out("kernels of a list of inputs", "Pass one array, as np.stack makes of rows.")
    x = _jax.array(x1, "x1")
    checks.input_shape(x.shape, "x1")
    other = x if x2 is None or x2 is x1 else _jax.array(x2, "x2")
    checks.input_shape(other.shape, "x2", x.shape)
    return x, other


def with_edges(x: Tensor, other: Tensor, pattern: Any, is_square: bool) -> tuple[Tensor, Tensor]:
    """Both as `graph_inputs`, if there is a `pattern`. A square kernel needs only its first."""
    if pattern is None:
        return x, other
    edges, edges2 = _limits.edges_of(pattern, is_square)
    return layers.graph_inputs(x, edges), layers.graph_inputs(other, edges2)


def _is_several(value: Any) -> bool:
    """Whether `value` is a list of batches, as opposed to one batch that is written as a list."""
    while isinstance(value, list | tuple) and value:
        if getattr(value := value[0], "ndim", 0) > 1:
            return True
    return False


def _checked_arrays(inputs: Any, dtype: Any) -> Any:
    """With a `dtype`, they are JAX's."""
    if _is_several(inputs):
        return [_checked_arrays(each, dtype) for each in inputs]
    if (isinstance(inputs, np.ndarray) or is_jax(inputs)) and inputs.ndim == 1:
        return _checked_arrays(inputs[None], dtype)[0]
    if dtype is None:
        return checks.inputs(inputs, "inputs")
    inputs = inputs if _jax.any_jax(inputs) else checks.inputs(inputs, "inputs")
    inputs = jax.numpy.asarray(inputs, dtype)
    checks.input_shape(inputs.shape, "inputs")
    return inputs


def _checked_shapes(shape: Any) -> Any:
    if not isinstance(shape, tuple | list) or not shape:
        raise InputError(f"input_shape must be a tuple such as (-1, 784); got {shape!r}.")
    if isinstance(shape[0], tuple | list):
        return [_checked_shapes(each) for each in shape]
    if len(shape) == 1:
        return (checks.integer(shape[0], "the length in input_shape"),)
    return (shape[0], *(checks.integer(each, "each length in input_shape") for each in shape[1:]))
