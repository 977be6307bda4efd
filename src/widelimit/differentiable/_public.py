"""The public functions, and the checks of their arguments."""

from typing import Any

import numpy as np

from widelimit._limit.families import Model, limit_of
from widelimit._limit.kernels.public import Kernels
from widelimit._networks import Network, layers
from widelimit._networks.activations.custom import Custom
from widelimit._networks.activations.unlisted import GivenMoments
from widelimit._networks.graph import Graph, Node, lower
from widelimit._networks.graph.patterns import gain_is_approximate, without_leading_flatten
from widelimit._networks.traced import traced_settings
from widelimit._support import checks
from widelimit._support.arrays import Tensor, is_foreign, is_known, like, namespace
from widelimit._support.errors import FloatRangeError, InputError, NotCoveredError, warn_accuracy
from widelimit.differentiable._driver import kernel_matrices
from widelimit.differentiable._libraries import full_precision, record
from widelimit.differentiable._moments import not_built_in


def nngp(
    net: Network | Model, x: Tensor, x2: Tensor | None = None, *, keep_positions: bool = False
) -> Tensor:
    """`widelimit.nngp` on PyTorch or JAX arrays, in their library, type and device.

    Gradients reach `x` and `x2`, and whichever of the variances, of the activations' parameters and
    of the factors of `Scale` were given as arrays that take gradients.

    Parameters
    ----------
    net
        With Gaussian weights and built-in activations.
    x, x2, keep_positions
        As for `widelimit.nngp`. Integers give the library's default type. Half precision is
        computed in float32.

    Notes
    -----
    In float64 the values are those of `widelimit.nngp` to 1e-9, relative to the variances. Inputs
    within an angle of 1e-7 count as parallel, and in float32 within 2e-3. Both angles double at
    3000 features, and grow as the fourth root of that number. At a kink, as in ReLU, that leaves
    the NTK of nearly parallel inputs an error of a third of that angle for each layer.

    Where pooling, attention or a graph cancels a signal, what is left may be only rounding. In
    float32 a sum therefore counts as 0 below 1e-3 of the deviation that independent terms give.
    Long stretches of equal terms can raise that limit, as docs/methods/kernels.md describes.

    Where a kernel has a corner, the gradient leaves out the part that has no derivative. At
    parallel inputs, as for ReLU's NTK, that gives the mean of the slopes in opposite directions. At
    an input of zeros, it gives each activation the mean of its two slopes.
    """
    return _computed(net, x, x2, ("nngp",), keep_positions)[0]


def ntk(
    net: Network | Model, x: Tensor, x2: Tensor | None = None, *, keep_positions: bool = False
) -> Tensor:
    """`widelimit.ntk` on PyTorch or JAX arrays. The arguments are those of `nngp`."""
    return _computed(net, x, x2, ("ntk",), keep_positions)[0]


def kernels(
    net: Network | Model, x: Tensor, x2: Tensor | None = None, *, keep_positions: bool = False
) -> Kernels:
    """`nngp` and `ntk` from one pass."""
    return record(*_computed(net, x, x2, ("nngp", "ntk"), keep_positions))


def _computed(
    net: Network | Model, x: Any, x2: Any, kinds: tuple[str, ...], keep_positions: bool
) -> list[Tensor]:
    x, x2, dtype = _checked_inputs(x, x2, traced_settings(net))
    xp = namespace(x)
    if isinstance(net, Model):
        net, layout = limit_of(net, np.ones((2, *x.shape[1:])))
        x, x2 = (_arranged(each, layout[1]) if layout else each for each in (x, x2))
    graph = lower(net, tuple(x.shape[1:]), keep_positions=keep_positions, traced=True)
    check_graph(graph, "ntk" in kinds)
    with full_precision(x):
        found = kernel_matrices(without_leading_flatten(graph), x, x2, kinds)
    found = [
        like(xp.reshape(k, (*k.shape[:2], *graph.last.shape[:-1] * 2)), x, dtype) for k in found
    ]
    if any(is_known(~xp.all(xp.isfinite(each))) for each in found):
        raise FloatRangeError(
            f"The kernel overflows {dtype}. Scale the inputs or the variances down, or use float64."
        )
    return found


def _checked_inputs(x: Any, x2: Any, settings: list[Tensor]) -> tuple[Tensor, Tensor, Any]:
    """Both in one library, device and type, of 32 bits at least; and the type of the result."""
    given = {name: each for name, each in {"x": x, "x2": x2}.items() if each is not None}
    arrays = [each for each in given.values() if is_foreign(each)] or settings
    if not arrays or "x" not in given:
        x = checks.inputs(x)
        return x, x2 if x2 is None else checks.inputs_like(x2, "x2", x), x.dtype
    if len({namespace(each) for each in (*arrays, *settings)}) > 1:
        raise InputError("The inputs and the network mix PyTorch's arrays and JAX's. Choose one.")
    xp = namespace(*arrays)
    dtype = xp.result_type(*(each * 1.0 for each in arrays))
    if not xp.isdtype(dtype, "real floating"):
        raise InputError(f"The inputs must be real numbers; their type is {dtype}.")
    for name, each in given.items():
        each = each if is_foreign(each) else checks.inputs(each, name)
        given[name] = each = like(
            each, arrays[0], dtype if xp.finfo(dtype).bits > 16 else xp.float32
        )
        checks.input_shape(each.shape, name, given["x"].shape)
        if is_known(~xp.all(xp.isfinite(each))):
            raise InputError(
                f"{name} must be finite. Remove or replace its NaN and infinite entries."
            )
    return given["x"], given.get("x2"), dtype


def _arranged(x: Tensor | None, places: Any) -> Tensor | None:
    """From a module's layout to its network's."""
    if x is None:
        return None
    xp = namespace(x)
    taken = xp.take(xp.reshape(x, (len(x), -1)), like(places.ravel(), x, xp.int32), axis=1)
    return xp.reshape(taken, (len(x), *places.shape))


def check_graph(graph: Graph[Node], with_ntk: bool) -> None:
    for index, node in enumerate(graph.nodes):
        if isinstance(op := node.op, layers.Affine):
            weights, biases = op._laws
            if biases != "gaussian" or (weights != "gaussian" and not node.input_is_random):
                raise NotCoveredError(
                    f"{node.where} has {biases if weights == 'gaussian' else weights} parameters, "
                    "and the differentiable kernels need Gaussian ones. widelimit.nngp and "
                    "widelimit.ntk take any law."
                )
            for name in ("weight_variance", "bias_variance"):  # An optimiser may have moved them.
                checks.real_or_traced(getattr(op, name), f"The {name} of {node.where}", minimum=0)
        elif type(op) is layers.Nonlinearity and isinstance(op.activation, Custom | GivenMoments):
            raise not_built_in(op.activation)  # compat adds rules, for its own subclass in JAX.
        elif with_ntk and gain_is_approximate(graph, index):
            warn_accuracy(
                f"The NTK's term for the gains of {node.where} is approximate, since an activation "
                "reads them. widelimit.ntk gives its share."
            )
