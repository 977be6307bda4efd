"""`sample_kernels`. It lives above `_sampling` because some NTKs need PyTorch's gradients."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._finite.sampling.kernels import last_covariances, stack_tangent_kernels
from widelimit._finite.sampling.stack import as_stack
from widelimit._limit.kernels import distinct_points
from widelimit._networks import Network
from widelimit._networks.graph import Graph, Node, check_network, lower
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, root_stream
from widelimit._support.tasks import require_room_for_kernels
from widelimit._torch.running.global_state import import_torch
from widelimit._torch.running.sampled_model import SampledModel
from widelimit._torch.running.tangent import sampled_tangent_kernels
from widelimit._torch.writing.public import draw_module


def sample_kernels(
    net: Network | SampledModel,
    x: ArrayLike,
    draws: int,
    *,
    kind: str = "nngp",
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Array:
    """The kernels of independently initialised finite networks. They tend to `nngp` or to `ntk`.

    Parameters
    ----------
    net, x, draws, rng, workers, executor, progress
        As for `sample`.
    kind
        "nngp" is the covariance of an output unit, given the features S that the last affine layer
        reads: ``weight_variance × S Sᵀ / fan_in + bias_variance``. For a `TorchModel` that layer is
        the `nn.Linear` that gives the outputs. Its weights and biases are taken as centred and
        independent, with their mean squares over all draws as their variances. If the outputs are
        not those of such a layer, or its weights are tied to another's or are plainly not centred
        and independent, the kernel is the mean product of the outputs. That varies more.

        "ntk" is each network's NTK in its own parameterization, averaged over its outputs. It
        needs PyTorch unless the network is a plain stack of dense layers.

    Returns
    -------
    Shape (draws, inputs, inputs).
    """
    kind, draws = checks.one_of(kind, "kind", ("nngp", "ntk")), checks.integer(draws, "draws")
    runner, stream = Runner(workers, executor, progress), root_stream(rng)
    if isinstance(net, SampledModel):
        draw = net._covariances if kind == "nngp" else net._tangent_kernels
        return draw(x, draws, stream, runner)
    check_network(net)
    x = checks.inputs(x)
    graph = lower(net, x.shape[1:])
    if kind == "nngp":
        return last_covariances(graph, x, draws, stream, runner)
    if stack := as_stack(graph):
        return stack_tangent_kernels(stack, x, draws, stream, runner)
    distinct, copies = distinct_points(graph, x)
    if repeats := len(distinct) < len(x):
        require_room_for_kernels(2 * draws, len(x))
    build = functools.partial(_module, graph, x.shape[1:])
    kernels = sampled_tangent_kernels(build, distinct, draws, stream, runner)
    return kernels[:, copies[:, None], copies] if repeats else kernels


def _module(graph: Graph[Node], shape: tuple[int, ...]) -> Any:
    """One network, which follows from the seed of PyTorch's generator."""
    seed = import_torch().randint(2**62, (2,)).tolist()
    return draw_module(graph, shape, np.random.default_rng(seed))
