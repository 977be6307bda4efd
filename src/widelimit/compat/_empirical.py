"""The kernels of one finite network, and its linearisation, by JAX's automatic differentiation."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

from widelimit._limit.kernels.driver import KINDS
from widelimit._support.arrays import Tensor
from widelimit.compat._functions import ApplyFn, jax_key
from widelimit.compat._jax import compiled, jax
from widelimit.compat._kernel import answer, axes_of, contraction, requested


class NtkImplementation(enum.IntEnum):
    """They all give one result, which is found here by contracting Jacobians."""

    AUTO = 0
    JACOBIAN_CONTRACTION = 1
    NTK_VECTOR_PRODUCTS = 2
    STRUCTURED_DERIVATIVES = 3


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EmpiricalKernelFn:
    f: Callable[..., Any]
    trace_axes: Any
    diagonal_axes: Any
    vmap_axes: Any = None
    batch_size: int = 0

    def __call__(self, x1: Any, x2: Any, get: Any, params: Any, **kwargs: Any) -> Any:
        """`kwargs` go to `f`. Of a pair, x1 takes the first and x2 the second."""
        kinds = requested(get, KINDS, KINDS)
        return self.answer(get, "EmpiricalKernel", self.kernels(kinds, x1, x2, params, kwargs))

    @staticmethod
    def answer(get: Any, name: str, found: dict[str, Any]) -> Any:
        """One answer for each of the outputs of `f`."""

        def one(*values: Tensor) -> Any:
            return answer(get, name, dict(zip(found, values, strict=True)))

        return jax.tree.map(one, *found.values())

    def kernels(self, kinds: tuple[str, ...], x1: Any, x2: Any, params: Any, kwargs: Any) -> Any:
        size, compiled_tile = self.batch_size, compiled(EmpiricalKernelFn._tile, static=2)
        if size and self._has_tiles(x1, params, kwargs):
            other = x1 if x2 is None else x2

            def joined(tiles: list[Any], axis: int) -> Any:
                return jax.tree.map(lambda *each: jax.numpy.concatenate(each, axis), *tiles)

            def strip(rows: Tensor) -> Any:
                blocks = (other[j : j + size] for j in range(0, len(other), size))
                return joined(
                    [compiled_tile(self, kinds, rows, b, params, kwargs) for b in blocks], 1
                )

            found = joined([strip(x1[i : i + size]) for i in range(0, len(x1), size)], 0)
        else:
            # A user's own function may not compile. Ours is far quicker compiled, even once.
            tile = compiled_tile if isinstance(self.f, ApplyFn) else EmpiricalKernelFn._tile
            found = tile(self, kinds, x1, x2, params, kwargs)
        return dict(zip(kinds, found, strict=True))

    def _has_tiles(self, x: Any, params: Any, kwargs: Any) -> bool:
        """Whether the kernel's first two axes are the inputs, and no keyword needs cutting up."""
        if not hasattr(x, "shape") or self._is_coupled(kwargs) or kwargs.keys() - {"rng"}:
            return False
        axes = self.trace_axes, self.diagonal_axes
        outputs = jax.tree.leaves(jax.eval_shape(lambda: self.f(params, x, **kwargs)))
        return not any(0 in axes_of(each, out.ndim, "axes") for each in axes for out in outputs)

    def _is_coupled(self, kwargs: Any) -> bool:
        """Whether a keyword may act on the whole batch, as a pattern or dropout's key does."""
        used = dict(kwargs)
        if isinstance(self.f, ApplyFn) and not self.f.has_dropout:
            used.pop("rng", None)
        return any(hasattr(each, "shape") for each in jax.tree.leaves(used))

    def _tile(self, kinds: tuple[str, ...], x1: Any, x2: Any, params: Any, kwargs: Any) -> Any:
        x1, x2 = jax.tree.map(jax.numpy.asarray, (x1, x2))
        options, options2 = _for_each_side(kwargs, x1, x2)

        def on_both(function: Callable[..., Any]) -> tuple[Any, Any]:
            first = function(params, x1, **options)
            return first, first if x2 is None else function(params, x2, **options2)

        def contracted(output: Tensor, output2: Tensor, left: Any, right: Any) -> Tensor:
            """`left` and `right` hold arrays that have the outputs' axes, and more to sum over."""
            axes = self.trace_axes, self.diagonal_axes
            subscripts, traced = contraction(output.shape, output2.shape, *axes, summed="z")
            products = (
                jax.numpy.einsum(subscripts, _flat(a, output.ndim), _flat(b, output.ndim))
                for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
            )
            return sum(products) / traced

        outputs = on_both(self.f)
        factors = (outputs if kind == "nngp" else on_both(self._jacobian) for kind in kinds)
        return [jax.tree.map(contracted, *outputs, *each) for each in factors]

    def _jacobian(self, params: Any, x: Any, **options: Any) -> Any:
        """Taking independent inputs one at a time saves a factor of their number."""
        independent = isinstance(self.f, ApplyFn) or self.vmap_axes in (0, (0, 0, {}), (0, 0, None))
        if not independent or self._is_coupled(options):
            return jax.jacrev(lambda params: self.f(params, x, **options))(params)

        def of_row(params: Any, row: Any) -> Any:
            outputs = self.f(params, jax.tree.map(lambda each: each[None], row), **options)
            return jax.tree.map(lambda each: each[0], outputs)

        return jax.vmap(jax.jacrev(of_row), (None, 0))(params, x)


class _OneKernelFn(EmpiricalKernelFn):
    _get: str

    def __call__(self, x1: Any, x2: Any, params: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return super().__call__(x1, x2, self._get, params, **kwargs)


class _NngpFn(_OneKernelFn):
    _get = "nngp"


class _NtkFn(_OneKernelFn):
    _get = "ntk"


def _flat(array: Tensor, kept: int) -> Tensor:
    return array.reshape(*array.shape[:kept], math.prod(array.shape[kept:]))


def _for_each_side(kwargs: dict[str, Any], x1: Any, x2: Any) -> list[dict[str, Any]]:
    """Different batches get different keys, and so independent masks of dropout."""
    pairs = {k: v if isinstance(v, tuple) and len(v) == 2 else (v, v) for k, v in kwargs.items()}
    if x2 is not None and kwargs.get("rng") is not None:
        key, key2 = map(jax_key, pairs["rng"])
        equal = jax.tree.leaves(jax.tree.map(jax.numpy.array_equal, x1, x2))
        key2 = jax.lax.select((key == key2).all(), jax.random.fold_in(key2, 1), key2)
        pairs["rng"] = key, jax.lax.select(jax.numpy.array(equal).all(), key, key2)
    return [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]


def empirical_kernel_fn(
    f: Callable[..., Any],
    trace_axes: int | Sequence[int] = (-1,),
    diagonal_axes: int | Sequence[int] = (),
    vmap_axes: Any = None,
    implementation: int = 1,
    _j_rules: bool = True,
    _s_rules: bool = True,
    _fwd: bool | None = None,
) -> Callable[..., Any]:
    """Returns `kernel_fn(x1, x2, get, params)`, for any JAX function `f(params, x)`.

    Parameters
    ----------
    trace_axes, diagonal_axes
        The axes of the outputs over which the kernel is averaged, and those of which it keeps only
        the diagonal. It has every other axis twice.
    vmap_axes
        0 promises that `f` treats each input apart, which is much faster. A stax model does.
    implementation, _j_rules, _s_rules, _fwd
        They choose how neural-tangents computes, and change nothing here.
    """
    return EmpiricalKernelFn(f, trace_axes, diagonal_axes, vmap_axes)


def empirical_ntk_fn(
    f: Callable[..., Any],
    trace_axes: int | Sequence[int] = (-1,),
    diagonal_axes: int | Sequence[int] = (),
    vmap_axes: Any = None,
    implementation: int = 1,
    _j_rules: bool = True,
    _s_rules: bool = True,
    _fwd: bool | None = None,
) -> Callable[..., Any]:
    """Returns `ntk_fn(x1, x2, params)`. The arguments are those of `empirical_kernel_fn`."""
    return _NtkFn(f, trace_axes, diagonal_axes, vmap_axes)


def empirical_nngp_fn(
    f: Callable[..., Any],
    trace_axes: int | Sequence[int] = (-1,),
    diagonal_axes: int | Sequence[int] = (),
) -> Callable[..., Any]:
    """Returns `nngp_fn(x1, x2, params)`. The arguments are those of `empirical_kernel_fn`."""
    return _NngpFn(f, trace_axes, diagonal_axes)


def linearize(f: Callable[..., Any], params: Any) -> Callable[..., Any]:
    """The expansion of `f(p, ...)` to first order in p, around `params`."""
    jvp = jax.jvp  # Without JAX, this refuses at once.

    def f_lin(p: Any, *args: Any, **kwargs: Any) -> Any:
        change = jax.tree.map(jax.numpy.subtract, p, params)
        value, slope = jvp(lambda each: f(each, *args, **kwargs), (params,), (change,))
        return jax.tree.map(jax.numpy.add, value, slope)

    return f_lin
