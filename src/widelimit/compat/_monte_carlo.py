"""Kernels as means over finite networks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from widelimit._finite.sampling.kernels import derivatives, directions_needed
from widelimit._limit.kernels.driver import KINDS
from widelimit._networks import layers
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.streams import root_stream
from widelimit.compat._at_zero import with_mean_slopes
from widelimit.compat._blocks import arrays_in, with_arrays
from widelimit.compat._functions import InitFn, batch, generator_of, input_pair, with_edges
from widelimit.compat._kernel import answer, axes_of, requested
from widelimit.compat._left_out import left_out
from widelimit.stored import stored_by_name


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MonteCarloKernelFn:
    init_fn: InitFn
    apply_fn: Callable[..., Any]
    seed: Any  # Every call draws the same networks, so that the blocks of a kernel fit together.
    counts: int | tuple[int, ...]
    trace_axes: Any
    diagonal_axes: Any

    def __call__(self, x1: Any, x2: Any = None, get: Any = None, **kwargs: Any) -> Any:
        """The estimate, or a generator of estimates. `kwargs` go to `apply_fn`."""
        kinds = requested(get, KINDS, KINDS)
        if "rng" in kwargs:
            raise left_out("rng in a Monte Carlo kernel", "Its key also draws the dropout masks.")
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
        means = self._means(inputs, len(x), len(other), kinds, kwargs)
        results = (answer(get, "MonteCarloKernel", each) for each in means)
        return next(results) if isinstance(self.counts, int) else results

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
            subscripts, traced = self._contraction((rows, *outputs.shape[1:]), rows2)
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

    def _contraction(self, shape: Shape, rows2: int) -> tuple[str, int]:
        """For `einsum` on outputs of `shape`, and the number of entries that it sums over."""
        traced = axes_of(self.trace_axes, len(shape), "trace_axes")
        diagonal = axes_of(self.diagonal_axes, len(shape), "diagonal_axes")
        if set(traced) & set(diagonal):
            raise InputError("An axis cannot be in both trace_axes and diagonal_axes.")
        if 0 in (*traced, *diagonal) and shape[0] != rows2:
            raise InputError("To trace the batch axis or take its diagonal, x2 must match x1.")
        left, right, result = "abcdefgh"[: len(shape)], "", ""
        for axis, letter in enumerate(left):
            right += letter if axis in (*traced, *diagonal) else letter.upper()
            if axis not in traced:
                result += letter if axis in diagonal else letter + letter.upper()
        return f"{left},{right}->{result}", math.prod(shape[axis] for axis in traced)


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

    Each network's NTK is estimated without bias, from derivatives along random directions.

    Parameters
    ----------
    init_fn, apply_fn
        Of a stax model, which needs no known limit. `apply_fn` may be wrapped.
    n_samples
        A number, or several. With several, the result yields an estimate at each, smallest first.
    trace_axes, diagonal_axes
        The axes of the outputs over which the kernel is averaged, and those of which it keeps only
        the diagonal. It has every other axis twice.
    batch_size, device_count, store_on_device, vmap_axes, implementation, _j_rules, _s_rules, _fwd
        They choose how neural-tangents computes, and change nothing here.
    """
    if not isinstance(init_fn, InitFn):
        raise left_out("Monte Carlo kernels of a custom init_fn", "Pass that of a stax model.")
    batch(apply_fn, batch_size, device_count)
    counts: int | tuple[int, ...]
    if isinstance(n_samples, Iterable) and getattr(n_samples, "shape", None) != ():
        if not (counts := tuple(checks.integer(each, "n_samples") for each in n_samples)):
            raise InputError("n_samples is empty. Give at least one number.")
    else:
        counts = checks.integer(n_samples, "n_samples")
    seed = root_stream(generator_of(key)).entropy
    return MonteCarloKernelFn(init_fn, apply_fn, seed, counts, trace_axes, diagonal_axes)
