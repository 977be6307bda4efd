"""The `value` of `distance` without its bracket, for planning a width."""

import math

import numpy as np

from widelimit._distance.joint.bracket import Problem
from widelimit._distance.joint.first_order import mlp_estimate, sampled_estimate
from widelimit._distance.joint.sampled import draw_pilot
from widelimit._distance.one_input import row_distances
from widelimit._limit.kernels import (
    distinct_points,
    distinct_rows,
    kernel_diagonals,
    kernel_matrices,
)
from widelimit._networks import MLP, Network
from widelimit._networks.graph import lower
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, root_stream

_SPECTRUM_ROWS = 2000


def estimate_distance(net: MLP, x: Array, rng: Seed, runner: Runner) -> float:
    """No finite network is drawn. With one seed the result is smooth in the widths."""
    (variances,) = kernel_diagonals(net, x, ("nngp",), runner)
    if not net.hidden or not variances.any():
        return 0.0
    rows, _ = row_distances(net, x, 2, runner)
    if len(x) == 1:
        return float(rows[0])
    spaced = np.argsort(-variances, kind="stable")[:: math.ceil(len(x) / _SPECTRUM_ROWS)]
    distinct, copies = distinct_rows(x[spaced])
    (kernel,) = kernel_matrices(net, distinct, None, ("nngp",), runner)
    roots = np.sqrt(np.bincount(copies))
    kernel = kernel / variances.max() * np.outer(roots, roots)
    with one_blas_thread():
        spectrum = np.maximum(interruptibly(np.linalg.eigvalsh, kernel), 0)
    generator = np.random.default_rng(root_stream(rng).spawn(1)[0])
    return mlp_estimate(net, x, variances, spectrum / spectrum.sum(), rows, generator)


def estimate_by_sampling(net: Network, x: Array, effort: float, rng: Seed, runner: Runner) -> float:
    """For any network that `distance` takes, from as many draws as its bracket would use."""
    graph = lower(net, x.shape[1:])
    distinct, copies = distinct_points(graph, x)
    (kernel,) = kernel_matrices(net, distinct, None, ("nngp",), runner)
    outputs, stream = graph.last.channels, root_stream(rng)
    problem = Problem(distinct, copies, outputs, kernel, effort, stream, runner)
    networks = problem.networks(graph, problem.basis())
    pilot = draw_pilot(networks, stream, runner, networks.plan.batches)
    return sampled_estimate(networks.basis, pilot, outputs)
