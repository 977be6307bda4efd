"""Kernels as means over finite networks, which JAX differentiates, or else finite differences."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from widelimit._finite.sampling.kernels import derivatives, directions_needed
from widelimit._limit.kernels.driver import KINDS
from widelimit._networks import layers
from widelimit._support import checks
from widelimit._support.arrays import is_jax
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.streams import root_stream
from widelimit.compat import _jax
from widelimit.compat._at_zero import with_mean_slopes
from widelimit.compat._blocks import arrays_in, with_arrays
from widelimit.compat._empirical import EmpiricalKernelFn
from widelimit.compat._functions import InitFn, generator_of, input_pair, jax_key, with_edges
from widelimit.compat._jax import jax
from widelimit.compat._kernel import answer, contraction, requested
from widelimit.compat._left_out import left_out
from widelimit.stored import stored_by_name

Function = TypeVar("Function", bound=Callable[..., Any])


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MonteCarloKernelFn:
    init_fn: InitFn
    apply_fn: Callable[..., Any]
    seed: Any  # Every call draws the same networks, so that the blocks of a kernel fit together.
    counts: int | tuple[int, ...]
    trace_axes: Any
    diagonal_axes: Any
    vmap_axes: Any = None
    batch_size: int = 0

    def __call__(self, x1: Any, x2: Any = None, get: Any = None, **kwargs: Any) -> Any:
        """The estimate, or a generator of estimates. `kwargs` go to `apply_fn`."""
        kinds = requested(get, KINDS, KINDS)
        if "rng" in kwargs:
            raise left_out("rng in a Monte Carlo kernel", "Its key also draws the dropout masks.")
        is_ours = isinstance(self.init_fn, InitFn) and not self.init_fn._is_traced
        if is_ours and not _jax.any_jax(self.seed, x1, x2, kwargs):
            means = self._means_in_numpy(x1, x2, kinds, kwargs)
            results = (answer(get, "MonteCarloKernel", each) for each in means)
        else:
            means = self._means_in_jax(x1, x2, kinds, kwargs)
            results = (EmpiricalKernelFn.answer(get, "MonteCarloKernel", each) for each in means)
        return next(results) if isinstance(self.counts, int) else results

    def _means_in_jax(self, x1: Any, x2: Any, kinds: tuple[str, ...], kwargs: Any) -> Iterator[Any]:
        summed = _jax.compiled(MonteCarloKernelFn._sums, static=3)
        key, done, totals = jax_key(self.seed if is_jax(self.seed) else list(self.seed)), 0, None
        for count in sorted(set(np.ravel(self.counts).tolist())):
            key, sums = summed(self, kinds, count - done, key, x1, x2, kwargs)
            totals = sums if totals is None else jax.tree.map(operator.add, totals, sums)
            done = count
            means = jax.tree.map(lambda total, count=count: total / count, totals)
            yield {kind: means[kind] for kind in kinds}

    def _sums(self, kinds: Any, count: int, key: Any, x1: Any, x2: Any, kwargs: Any) -> Any:
        """The next key, and the sums of the kernels of `count` more networks."""
        settings = self.trace_axes, self.diagonal_axes, self.vmap_axes, self.batch_size
        empirical = EmpiricalKernelFn(self.apply_fn, *settings)

        def of_one(key: Any) -> Any:
            init_key, dropout_key = jax.random.split(key)
            _, params = self.init_fn(init_key, jax.tree.map(jax.numpy.shape, x1))
            return empirical.kernels(kinds, x1, x2, params, kwargs | {"rng": dropout_key})

        def added(_: int, state: Any) -> Any:
            key, own = jax.random.split(state[0])
            return key, jax.tree.map(operator.add, state[1], of_one(own))

        zeros = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(of_one, key))
        return jax.lax.fori_loop(0, count, added, (key, zeros))

    def _means_in_numpy(self, x1: Any, x2: Any, kinds: tuple[str, ...], kwargs: Any) -> Any:
        ops = [leaf.op for leaf in self.init_fn.model.leaves()]
        for f in (op.activation for op in ops if isinstance(op, layers.Nonlinearity)):
            if "ntk" in kinds and f._jumps:
                raise left_out(f"the Monte Carlo NTK of {f}, which jumps", "Use get='nngp'.")
        x, other = input_pair(x1, x2)
        channels = x.shape[-1]
        x, other = with_edges(x, other, kwargs.get("pattern"), is_square=x2 is None)
        inputs = x if np.array_equal(x, other) else np.concatenate([x, other])
        if inputs.shape[-1] > channels:
            inputs, kwargs["pattern"] = inputs[..., :channels].copy(), inputs[..., channels:]
        return self._means(inputs, len(x), len(other), kinds, kwargs)

    def _means(
        self, inputs: Array, rows: int, rows2: int, kinds: tuple[str, ...], kwargs: Any
    ) -> Iterator[dict[str, Array]]:
        """x1 is the first `rows` of the `inputs`, and x2 the last `rows2`."""
        counts = [self.counts] if isinstance(self.counts, int) else self.counts
        widths = [leaf.units for leaf in self.init_fn.model.leaves() if leaf.units]
        totals: dict[str, Any] = dict.fromkeys(kinds, 0.0)
        for count in range(1, max(counts) + 1):
            generator = np.random.default_rng([*self.seed, count])
            _, params = self.init_fn(generator, inputs.shape)
            options = kwargs | {"rng": generator.integers(2**32, size=2, dtype=np.uint32)}
            function = with_mean_slopes(functools.partial(self._outputs, params, inputs, options))
            outputs = function(arrays := arrays_in(params))
            shapes = outputs[:rows].shape, outputs[-rows2:].shape
            subscripts, traced = contraction(*shapes, self.trace_axes, self.diagonal_axes)
            if "nngp" in kinds:
                totals["nngp"] += np.einsum(subscripts, outputs[:rows], outputs[-rows2:]) / traced
            if "ntk" in kinds:
                directions = directions_needed(widths[:-1], traced)
                with one_blas_thread():  # On many small products, more threads mostly wait.
                    for slopes in derivatives(function, arrays, directions, generator):
                        product = np.einsum(subscripts, slopes[:rows], slopes[-rows2:])
                        totals["ntk"] += product / (traced * directions)
            if count in counts:
                yield {kind: total / count for kind, total in totals.items()}

    def _outputs(self, params: Any, inputs: Array, options: Any, arrays: list[Array]) -> Array:
        outputs = self.apply_fn(with_arrays(params, iter(arrays)), inputs, **options)
        if isinstance(outputs, list | tuple):
            raise left_out("kernels of models with several outputs", "End the model with a FanIn.")
        return checks.finite_array(outputs, "The output of apply_fn")


def batch(
    kernel_fn: Function, batch_size: int = 0, device_count: int = -1, store_on_device: bool = True
) -> Function:
    """An empirical or Monte Carlo `kernel_fn` under JAX then takes `batch_size` inputs at a time.

    Any other is returned as it is, since the limit's kernels are always computed in tiles.
    """
    if not callable(kernel_fn):
        raise InputError(f"kernel_fn must be a function, a model's third; got {kernel_fn!r}.")
    size = checks.integer(batch_size, "batch_size", minimum=0)
    checks.integer(device_count, "device_count", minimum=-1)
    is_jitted = hasattr(kernel_fn, "lower")
    inner: Any = getattr(kernel_fn, "__wrapped__", None) if is_jitted else kernel_fn
    if size and isinstance(inner, EmpiricalKernelFn | MonteCarloKernelFn):
        return cast(Function, dataclasses.replace(inner, batch_size=size))
    return kernel_fn


def monte_carlo_kernel_fn(
    init_fn: InitFn,
    apply_fn: Callable[..., Any],
    key: Any,
    n_samples: int | Iterable[int],
    batch_size: int = 0,
    device_count: int = -1,
    store_on_device: bool = True,
    trace_axes: int | Sequence[int] = (-1,),
    diagonal_axes: int | Sequence[int] = (),
    vmap_axes: Any = None,
    implementation: Any = 1,
    _j_rules: bool = True,
    _s_rules: bool = True,
    _fwd: bool | None = None,
) -> MonteCarloKernelFn:
    """A `kernel_fn(x1, x2, get)` that averages over `n_samples` finite networks.

    If the key or the inputs are JAX's, it differentiates each network, as `empirical_kernel_fn`
    does. Otherwise each NTK is estimated without bias, from derivatives along random directions.

    Parameters
    ----------
    init_fn, apply_fn
        Of a stax model, which needs no known limit, or of any model in JAX.
    n_samples
        A number, or several. With several, the result yields an estimate at each, smallest first.
    trace_axes, diagonal_axes
        The axes of the outputs over which the kernel is averaged, and those of which it keeps only
        the diagonal. It has every other axis twice.
    batch_size, vmap_axes
        As for `batch` and `empirical_kernel_fn`.
    device_count, store_on_device, implementation, _j_rules, _s_rules, _fwd
        They choose how neural-tangents computes, and change nothing here.
    """
    if not isinstance(init_fn, InitFn) and not sys.modules.get("jax"):
        raise left_out("Monte Carlo kernels of a custom init_fn", "Pass that of a stax model.")
    batch(apply_fn, batch_size, device_count)
    counts: int | tuple[int, ...]
    if isinstance(n_samples, Iterable) and getattr(n_samples, "shape", None) != ():
        if not (counts := tuple(checks.integer(each, "n_samples") for each in n_samples)):
            raise InputError("n_samples is empty. Give at least one number.")
    else:
        counts = checks.integer(n_samples, "n_samples")
    seed = key if is_jax(key) else root_stream(generator_of(key)).entropy
    options = trace_axes, diagonal_axes, vmap_axes, int(batch_size)
    return MonteCarloKernelFn(init_fn, apply_fn, seed, counts, *options)
