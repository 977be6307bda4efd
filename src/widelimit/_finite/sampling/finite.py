"""The outputs of finite networks at initialisation."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._finite.sampling import affine
from widelimit._finite.sampling.chain import FactorChain
from widelimit._finite.sampling.compression import compress
from widelimit._finite.sampling.layerwise import Layerwise
from widelimit._limit.kernels import distinct_points
from widelimit._networks import Network
from widelimit._networks.graph import Graph, Node, as_mlp, check_network, costs, lower
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._support import checks, tasks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, spans
from widelimit._support.streams import Seed, root_stream
from widelimit._torch.running.sampled_model import SampledModel

_ARRAYS_HELD = 6


def sample(
    net: Network | SampledModel,
    x: ArrayLike,
    draws: int,
    *,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Array:
    """The outputs of independently initialised finite networks, in their exact law.

    Given the layer below, the units of a Gaussian layer are independent N(0, A), with
    ``A = weight_variance × Sᵀ S / fan_in + bias_variance`` for features S. They are drawn from a
    triangular factor of A whenever that is cheaper than drawing the weights. With one input and a
    positively homogeneous activation, such as ReLU, the cost does not depend on the widths.
    Other weight laws use explicit weights, in bounded batches.

    Parameters
    ----------
    net
        An `MLP`, a `layers.Sequential` or a `TorchModel`.
    x
        Shape (inputs, features), or (inputs, rows, columns, channels) for images. A `TorchModel`
        takes its module's own layout.
    draws
        The number of networks.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and a progress bar.

    Returns
    -------
    Shape (draws, inputs, outputs). Equal inputs have exactly equal outputs, except under dropout
    and in a `TorchModel`.
    """
    if isinstance(net, SampledModel):
        draws, runner = checks.integer(draws, "draws"), Runner(workers, executor, progress)
        return net._outputs(x, draws, root_stream(rng), runner)
    check_network(net)
    x, draws = checks.inputs(x), checks.integer(draws, "draws")
    runner, stream = Runner(workers, executor, progress), root_stream(rng)
    graph = lower(net, x.shape[1:])
    distinct, copies = distinct_points(graph, x)
    sampler = choose_sampler(graph, distinct)
    shape = (draws, len(x), graph.last.channels)
    nanoseconds, entries = sampler.nanoseconds, sampler.entries
    tasks.require_feasible(shape, nanoseconds, runner)
    require_room(entries * min(draws, runner.threads))
    with np.errstate(all="ignore"), one_blas_thread():
        draw = functools.partial(_outputs, sampler.prepared(draws), entries, graph.last.where)
    size = tasks.task_size(nanoseconds + shape[1] * shape[2], costs.NODE * len(graph.nodes[1:]))
    return tasks.collect(draw, shape, copies, size, stream, runner)


def output_factors(
    graph: Graph[Node], x: Array, draws: int, generator: np.random.Generator
) -> Array:
    """R of shape (draws, r, inputs), r ≤ inputs. Given the features, an output is N(0, RᵀR).

    `graph` must end in a Gaussian Dense layer.
    """
    distinct, copies = distinct_points(graph, x)
    sampler = choose_sampler(graph, distinct)
    entries = sampler.entries
    require_room(entries)
    factors = []
    with np.errstate(all="ignore"), one_blas_thread():
        sampler = sampler.prepared(draws)
        for count in batches(draws, entries):
            factor = compress(sampler.output_factors(count, generator).copy())[:, copies]
            factors.append(np.broadcast_to(factor, (count, *factor.shape[1:])).mT)
    return np.ascontiguousarray(np.concatenate(factors))


def draw_nanoseconds(net: Network, x: Array) -> float:
    """The rough cost on one core of each draw of `sample`."""
    graph = lower(net, x.shape[1:])
    return choose_sampler(graph, distinct_points(graph, x)[0]).nanoseconds


def choose_sampler(graph: Graph[Node], x: Array) -> FactorChain | Layerwise:
    if (mlp := as_mlp(graph)) and mlp.is_gaussian:
        return FactorChain(mlp.activation, tuple(affine_nodes(graph)), x.reshape(len(x), -1))
    return Layerwise(graph, x)


def require_room(entries: int) -> None:
    require_memory(
        8.0 * _ARRAYS_HELD * entries,
        "The widest layer, on these inputs,",
        "Use fewer inputs or workers, or narrow the network.",
    )


def batches(draws: int, entries: int) -> list[int]:
    return [span.stop - span.start for span in spans(draws, max(1, affine.CACHED // entries))]


def _outputs(
    sampler: FactorChain | Layerwise,
    entries: int,
    where: str,
    draws: int,
    generator: np.random.Generator,
) -> Array:
    with np.errstate(all="ignore"):  # Each layer checks its own range.
        outputs = np.concatenate(
            [sampler.outputs(count, generator) for count in batches(draws, entries)]
        )
    affine.require_finite(outputs, where)
    return outputs
