"""From a network to a PyTorch module."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._networks import Network
from widelimit._networks.graph import Graph, Node, check_network, lower
from widelimit._networks.graph.parameters import draw_parameters
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.memory import require_memory
from widelimit._support.streams import Seed, root_stream
from widelimit._torch.running.global_state import import_torch

_BYTES_PER_PARAMETER = 24.0  # Three float64 arrays: as drawn, as scaled, and in PyTorch's layout.


def to_torch(net: Network, x: ArrayLike, *, rng: Seed = None) -> Any:
    """One finite network, drawn at random, as a float64 `nn.Module`.

    Its parameters are those that the network's parameterization trains: of variance 1 for "ntk",
    and the weights and biases themselves for "standard". Frozen ones require no gradient. So its
    `empirical_ntk` tends to `ntk`, and plain gradient descent on it follows `gradient_flow`.

    It starts in training mode, where `layers.Dropout` draws masks from PyTorch's generator.

    Parameters
    ----------
    net
        An `MLP` or a `layers.Sequential`.
    x
        Inputs as for `nngp`, with channels last. Only their shape is used: the module takes any
        number of inputs of that shape.
    rng
        A seed or a NumPy generator, for the weights and biases.
    """
    check_network(net)
    shape = checks.inputs(x).shape[1:]
    graph = lower(net, shape, keep_positions=True)
    return draw_module(graph, shape, np.random.default_rng(root_stream(rng)))


def draw_module(graph: Graph[Node], shape: Shape, generator: np.random.Generator) -> Any:
    """For inputs of `shape`, which for graphs includes their edges."""
    import_torch()
    from widelimit._torch.writing.module import FiniteNetwork

    size = sum((node.fan_in + 1) * node.channels for node in affine_nodes(graph))
    what = f"A module of {size:,} parameters"
    require_memory(_BYTES_PER_PARAMETER * size, what, "Narrow the network.")
    parameters = [draw_parameters(node.op, node, 1, generator) for node in graph.nodes]
    return FiniteNetwork(graph, shape, parameters)
