"""The outputs of finite networks at initialisation."""

import functools

import numpy as np

from widelimit._finite.sampling import affine
from widelimit._finite.sampling.chain import FactorChain
from widelimit._finite.sampling.layerwise import Layerwise
from widelimit._limit.kernels import distinct_points
from widelimit._networks.graph import Graph, Node, as_mlp, costs
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._support import tasks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, spans

_ARRAYS_HELD = 6


def sample_outputs(
    graph: Graph[Node], x: Array, draws: int, stream: np.random.SeedSequence, runner: Runner
) -> Array:
    distinct, copies = distinct_points(graph, x)
    sampler = choose_sampler(graph, distinct)
    shape = (draws, len(x), graph.last.channels)
    nanoseconds, entries = sampler.nanoseconds, sampler.entries
    tasks.require_feasible(shape, nanoseconds, runner)
    require_room(entries * min(draws, runner.threads))
    draw = functools.partial(in_batches, sampler.prepared(draws).outputs, entries, graph.last.where)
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
            factor = affine.compress(sampler.output_factors(count, generator).copy())[:, copies]
            factors.append(np.broadcast_to(factor, (count, *factor.shape[1:])).mT)
    return np.ascontiguousarray(np.concatenate(factors))


def draw_nanoseconds(graph: Graph[Node], x: Array) -> float:
    """The rough cost on one core of each draw of `sample`."""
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


def in_batches(
    draw: tasks.Draw, entries: int, where: str, draws: int, generator: np.random.Generator
) -> Array:
    """`draw`, on as many networks at once as stay in cache if each holds so many `entries`."""
    with np.errstate(all="ignore"):  # Each layer checks its own range.
        values = np.concatenate([draw(count, generator) for count in batches(draws, entries)])
    affine.require_finite(values, where)
    return values
