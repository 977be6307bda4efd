"""The kernels of finite networks, for each of many draws."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from widelimit._finite.sampling import finite
from widelimit._finite.sampling.stack import Stack
from widelimit._limit.kernels import distinct_points, distinct_rows
from widelimit._networks import layers
from widelimit._networks.graph import Graph, Node, costs
from widelimit._support import tasks
from widelimit._support.budget import require_time
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.parallel import Runner, checkpoint

_STEP = 2.0**-26  # The root of float64's precision, which balances truncation and rounding.
_DERIVATIVES_PER_UNIT = 4
_FEWEST_DERIVATIVES = 64


def last_covariances(
    graph: Graph[Node], x: Array, draws: int, stream: np.random.SeedSequence, runner: Runner
) -> Array:
    """The covariance of an output unit, given the input of the last layer.

    If that layer is not affine, it is the mean product of the outputs instead.
    """
    distinct, copies = distinct_points(graph, x)
    sampler, rows = finite.choose_sampler(graph, distinct), len(distinct)
    entries = max(sampler.entries, rows**2)
    terms = max(graph.last.fan_in, graph.last.channels) if rows > 1 else 1
    nanoseconds = sampler.nanoseconds + costs.compression(rows, terms)
    nanoseconds += costs.product(rows, min(rows, terms), rows, variate=0)
    _require_feasible(draws, len(x), nanoseconds, entries, runner)
    sampler = sampler.prepared(draws)
    if isinstance(graph.last.op, layers.Affine):
        batch = functools.partial(_products, sampler.output_factors, 1)
    else:
        batch = functools.partial(_products, sampler.outputs, graph.last.channels)
    size = tasks.task_size(nanoseconds, costs.NODE * len(graph.nodes))
    draw = functools.partial(_in_batches, batch, entries, copies)
    return tasks.collect(draw, (draws, len(x), len(x)), copies, size, stream, runner)


def stack_tangent_kernels(
    stack: Stack, x: Array, draws: int, stream: np.random.SeedSequence, runner: Runner
) -> Array:
    distinct, copies = distinct_rows(x)
    rows, units = len(distinct), sum(layer.channels for layer in stack.layers)
    # `finite.require_room` allows for six arrays of this size, and the weights need only three.
    entries = stack.size // 2 + rows * (units + rows)
    nanoseconds = stack.tangent_nanoseconds(rows)
    _require_feasible(draws, len(x), nanoseconds, entries, runner)
    size = tasks.task_size(nanoseconds, 2 * costs.NODE * len(stack.layers))
    batch = functools.partial(_tangent_kernels, stack, distinct)
    draw = functools.partial(_in_batches, batch, entries, copies)
    return tasks.collect(draw, (draws, len(x), len(x)), copies, size, stream, runner)


def _require_feasible(
    draws: int, rows: int, nanoseconds: float, entries: int, runner: Runner
) -> None:
    tasks.require_room_for_kernels(draws, rows)
    remedy = "Ask for fewer draws or inputs, or narrow the network."
    require_time(draws * nanoseconds, f"Drawing {draws:,} of these kernels", remedy, runner)
    finite.require_room(entries * min(draws, runner.threads))


def _in_batches(
    batch: tasks.Draw,
    entries: int,
    copies: NDArray[np.intp],
    draws: int,
    generator: np.random.Generator,
) -> Array:
    """Kernels with a column for each input. `tasks.collect` repeats the rows likewise."""
    kernels = finite.in_batches(batch, entries, "the kernel", draws, generator)
    return tasks.symmetric(kernels)[..., copies]


def _products(draw: tasks.Draw, divisor: int, draws: int, generator: np.random.Generator) -> Array:
    """F Fᵀ / `divisor`, for the factors F that `draw` gives."""
    factors = draw(draws, generator)
    products = factors @ factors.mT / divisor
    _require_no_underflow(products, factors)
    return np.broadcast_to(products, (draws, *products.shape[1:]))


def _tangent_kernels(stack: Stack, x: Array, draws: int, generator: np.random.Generator) -> Array:
    parameters = stack.draw(draws, generator)
    passed = stack.forward(parameters, x)
    kernels = stack.tangent_kernels(parameters, passed)
    if any(stack.layers[-1].op._rates(1)):  # The kernel then vanishes only if the outputs do.
        _require_no_underflow(kernels, passed.outputs)
    return kernels


def _require_no_underflow(kernels: Array, roots: Array) -> None:
    """A single unlucky network may round to 0. An input at which all of them do is an error.

    `roots` has the shape (draws, inputs, terms), and is 0 where a variance is truly 0.
    """
    lost = kernels.diagonal(axis1=1, axis2=2).max(axis=0) < np.finfo(float).tiny
    if roots[:, lost].any():
        raise FloatRangeError(
            "The sampled kernels underflow float64. Scale x up, raise weight_variance, or lower "
            "the depth."
        )


def directions_needed(hidden_widths: Sequence[int], outputs: int) -> int:
    """So many that their noise is small beside the variation of the NTK from network to network.

    That variation has a relative variance of a few times Σ 1/width: 3/width for one layer of ReLU.
    The mean over m squared derivatives adds 2/m, and each direction gives one for each of the
    `outputs` that the kernel is averaged over. So the count below adds at most Σ 1/width / 2.
    """
    inverse_width = sum(1 / width for width in hidden_widths) or math.inf
    return math.ceil(max(_DERIVATIVES_PER_UNIT / inverse_width, _FEWEST_DERIVATIVES) / outputs)


def derivatives(
    function: Callable[[list[Array]], Array],
    parameters: list[Array],
    directions: int,
    generator: np.random.Generator,
) -> Iterator[Array]:
    """Those of `function` at `parameters`, along random signs, which are cheaper than normals.

    They estimate the NTK from forward passes alone. For a random direction v with E v vᵀ = I, the
    derivative J v has E (J v)(J v)ᵀ = J Jᵀ. The only bias is a finite difference's, about 1e-7.
    """
    start = function(parameters)
    moved = [np.empty(each.shape) for each in parameters]  # Reused, as allocation would dominate.
    for _ in range(directions):
        checkpoint()
        for target, origin in zip(moved, parameters, strict=True):
            np.multiply(_signs(origin.shape, generator), _STEP, out=target)
            target += origin
        yield (function(moved) - start) / _STEP


def _signs(shape: tuple[int, ...], generator: np.random.Generator) -> NDArray[np.int8]:
    count = math.prod(shape)
    octets = generator.integers(256, size=-(-count // 8), dtype=np.uint8)
    return 2 * np.unpackbits(octets, count=count).view(np.int8).reshape(shape) - 1
