"""The kernels' public functions."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.families import Model, arranged, limit_of
from widelimit._limit.kernels.driver import KINDS, kernel_matrices
from widelimit._limit.kernels.layerwise import layer_matrices
from widelimit._networks import Network
from widelimit._networks.graph import lower
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit.stored import stored_by_name


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Kernels(Result):
    """Both kernels of a network, for one output unit.

    Attributes
    ----------
    nngp, ntk
        Arrays of shape (len(x), len(x2)).
    """

    nngp: Array
    ntk: Array

    def __repr__(self) -> str:
        return f"Kernels(nngp and ntk, {' × '.join(map(str, self.nngp.shape))})"


@stored_by_name
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LayerKernels(Kernels):
    """The kernels of one unit of the affine layer that `layer` names."""

    layer: str

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, after {self.layer})"


def nngp(
    net: Network | Model,
    x: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    out: Array | None = None,
    keep_positions: bool = False,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Array:
    """The covariance of one output unit at infinite width: the NNGP kernel.

    With w and b each affine layer's variances, K = w ⟨x, x′⟩ / features + b at the first, and
    K = w E[f(u) f(v)] + b at each later one, where (u, v) has the covariance of the one before.

    Parameters
    ----------
    net
        An `MLP` or a `layers.Sequential`. Its widths matter only to `Concatenate`. Or a
        `TorchModel` whose modules convert, for the limit of ``make(width)``. Its inputs are in the
        module's own layout.
    x, x2
        Vectors (inputs, features), or else (inputs, *positions, channels). Without `x2`,
        the kernel of `x` with itself, which is exactly symmetric. Under `Dropout`, `x2` has
        masks of its own, even if it is `x`.
    out
        A float64 array or memory map to write into, for a kernel that exceeds memory.
    keep_positions
        Allow a network that ends in positions, and give the kernel between every two of them.
    workers
        The number of threads; all usable cores by default. It does not change the result.
    executor
        A `concurrent.futures` executor or a Dask client, to compute the tiles on.
    progress
        Whether to show a progress bar on standard error.

    Returns
    -------
    ndarray
        Of shape (len(x), len(x2)), or with kept positions (len(x), len(x2), *positions,
        *positions). Closed forms are exact up to rounding; other activations
        are good to 1e-9, relative to the variances, or come with an `AccuracyWarning`.
    """
    return _kernel(net, x, x2, "nngp", out, Runner(workers, executor, progress), keep_positions)


def ntk(
    net: Network | Model,
    x: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    out: Array | None = None,
    keep_positions: bool = False,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Array:
    """The neural tangent kernel of one output unit.

    In the NTK parameterization, which is the layers' default,
    T = K at the first affine layer, and T = K + w E[f′(u) f′(v)] T at each later one. The
    arguments are those of `nngp`. Activations without a closed form are good to 1e-8.

    A `TorchModel` has the NTK of gradient descent on its own parameters, at its own width.
    """
    return _kernel(net, x, x2, "ntk", out, Runner(workers, executor, progress), keep_positions)


def kernels(
    net: Network | Model,
    x: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    keep_positions: bool = False,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Kernels:
    """`nngp` and `ntk` from one pass, for the price of the NTK alone."""
    runner = Runner(workers, executor, progress)
    net, x, x2 = checked_inputs(net, x, x2)
    both = kernel_matrices(net, x, x2, KINDS, runner, keep_positions=keep_positions)
    return Kernels(nngp=both[0], ntk=both[1])


def layer_kernels(
    net: Network | Model,
    x: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    keep_positions: bool = False,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> tuple[LayerKernels, ...]:
    """`kernels` after each affine layer, before its activation, first layer first.

    Each entry has the ``nngp`` and the ``ntk`` of one unit of a dense or convolutional layer, and
    the name of that ``layer``. Layers inside branches and attention count too. The arguments and
    the accuracy are those of `kernels`.

    Where a layer has positions, its kernel is the mean over them of the kernel between equal
    positions, which is what `Flatten` would give. `keep_positions` gives every pair instead.

    One pass serves all layers. With `keep_positions`, or with weights or biases that are not
    Gaussian, each layer takes a pass of its own.
    """
    net, x, x2 = checked_inputs(net, x, x2)
    found = layer_matrices(net, x, x2, KINDS, Runner(workers, executor, progress), keep_positions)
    return tuple(LayerKernels(layer=name, nngp=both[0], ntk=both[1]) for name, both in found)


def checked_inputs(net: Network | Model, x: Any, x2: Any) -> tuple[Network, Array, Array | None]:
    net, layout = limit_of(net, x)
    x, x2 = arranged(layout, x), arranged(layout, x2, "x2")
    checks.same_order(x2, "x2", checks.column_names(x))
    x = checks.inputs(x)
    return net, x, None if x2 is None else checks.inputs_like(x2, "x2", x)


def _kernel(
    net: Network | Model, x: Any, x2: Any, kind: str, out: Any, runner: Runner, keep_positions: bool
) -> Array:
    net, x, x2 = checked_inputs(net, x, x2)
    if out is not None:
        positions = lower(net, x.shape[1:], keep_positions=keep_positions).last.shape[:-1]
        shape = (len(x), len(x if x2 is None else x2), *positions * 2)
        fits = isinstance(out, np.ndarray) and out.shape == shape and out.dtype == np.float64
        if not fits or not out.flags.writeable:
            raise InputError(f"out must be a writable float64 array of shape {shape}.")
        if any(np.may_share_memory(out, each) for each in (x, x2) if each is not None):
            raise InputError("out shares memory with the inputs. Give it an array of its own.")
    outs = None if out is None else [out]
    return kernel_matrices(net, x, x2, (kind,), runner, outs, keep_positions)[0]


def limit_size(variances: Array, outputs: int) -> float:
    """√(outputs · tr K), which relative distances are divided by. The trace itself may overflow."""
    return math.sqrt(outputs) * math.hypot(*np.sqrt(variances))
