"""From a PyTorch module to a network, and back."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._networks import Network
from widelimit._networks.affine import PARAMETERIZATIONS
from widelimit._networks.graph import Graph, Node, check_network, lower
from widelimit._networks.graph.forward import draw_parameters
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.streams import Seed, root_stream
from widelimit._torch.running.global_state import import_torch

_BYTES_PER_PARAMETER = 24.0  # Three float64 arrays: as drawn, as scaled, and in PyTorch's layout.


def from_torch(
    module: Any, *, example: Any = None, parameterization: str = "standard", quiet: bool = False
) -> Network:
    """The network that a freshly initialised PyTorch module was drawn from.

    A float64 copy of the module is traced with torch.fx. The result is checked against that copy,
    and the copy against the module's outputs and gradients in its own precision. The module and
    PyTorch's random state are left as they were.

    Where the parameters fit a usual scheme, such as PyTorch's default, He's or Xavier's, a layer
    gets that scheme's exact variances. Any other centred, independent initialisation is measured.
    What error remains stays with the network, and enters the range of every distance and width.
    What was recognised, measured and assumed goes to the logger "widelimit" as a warning, which
    Python prints on standard error by default.

    Parameters
    ----------
    module
        An ``nn.Module`` that maps one batch of floats to one tensor. The PyTorch guide lists the
        operations that it may use.
    example
        A batch of inputs in the module's own layout. Only its shape is read. It is needed where
        the module does not reveal a shape, or where its layers depend on the size of the input.
    parameterization
        With "standard", the result's NTK is the module's own: that of gradient descent on the
        parameters that require gradients. With "ntk", it is that of the same weights and biases
        in the NTK parameterization, all of them trained. The NNGP is the same for both.
    quiet
        Log nothing.

    Returns
    -------
    An `MLP` if Linear layers of one law alternate with one activation, and otherwise a
    `layers.Sequential`. Both keep the laws, and refuse inputs that the module does not take.
    Images have their **channels last**: pass ``x.permute(0, 2, 3, 1)``.

    Raises
    ------
    NotCoveredError
        If the module has no known limit, or its weights show that it was trained. The message
        gives the position. `TorchModel` can still sample a module that has no known limit.
    """
    nn = import_torch().nn
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be a torch.nn.Module; got a {type(module).__name__}.")
    checks.one_of(parameterization, "parameterization", PARAMETERIZATIONS)
    shape = None
    if example is not None:
        shape = tuple(getattr(example, "shape", ()))[1:]
        if not shape or 0 in shape:
            raise InputError(
                "example must be a tensor or an array that holds a batch of inputs, such as "
                "torch.zeros(1, 3, 32, 32)."
            )
    from widelimit._torch.reading.conversion import announce, converted  # It imports PyTorch.

    conversion = converted(module, shape, parameterization, may_be_part=True)
    if not quiet:
        announce([*conversion.notes, *conversion.layout_notes])
    return conversion.net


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
    from widelimit._torch.writing import FiniteNetwork

    size = sum((node.fan_in + 1) * node.channels for node in affine_nodes(graph))
    what = f"A module of {size:,} parameters"
    require_memory(_BYTES_PER_PARAMETER * size, what, "Narrow the network.")
    parameters = [draw_parameters(node.op, node, 1, generator) for node in graph.nodes]
    return FiniteNetwork(graph, shape, parameters)
