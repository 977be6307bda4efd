"""Lowers a network to its graph, and so checks it before any arithmetic."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from widelimit._networks import Network, layers
from widelimit._networks.base import Composite, outline
from widelimit._networks.graph.graph import Graph, Node
from widelimit._networks.graphs import feature_shape
from widelimit._networks.operation import Fixed, Operation, Shape, Signal, Wiring
from widelimit._networks.traced import traced_settings
from widelimit._support import checks
from widelimit._support.errors import InputError, NotCoveredError


class _Scope(NamedTuple):
    """A composite layer that is being wired."""

    wiring: Wiring
    numbers: Iterator[str]  # For its parts: "2.1", "2.2", ...
    where: str


def check_network(net: Any, traced: bool = False) -> None:
    """Its settings may take gradients only if `traced`."""
    if isinstance(net, Network):
        if not traced:
            checks.refuse_non_numbers(traced_settings(net), "A setting of the network")
        return
    if hasattr(net, "_limit_network"):
        raise NotCoveredError(
            f"This needs a network, and not a {type(net).__name__}: convert one module with "
            "from_torch(model.make(model.width)). The kernels, the predictions, marginal_distance, "
            "trained_distance, report, sample and sample_kernels take the model itself, and so do "
            'required_width and sweep with of="outputs" or "differences".'
        )
    if any(kind.__module__.startswith("torch.nn") for kind in type(net).__mro__):
        raise InputError(
            f"net is a PyTorch module, {type(net).__name__}. Convert it with from_torch(module), "
            "or give the function that makes it: TorchModel(make, width=...)."
        )
    raise InputError(
        f"net must be an MLP or a layers.Sequential, and come before the inputs; got a "
        f"{type(net).__name__}. Convert a PyTorch module with from_torch."
    )


def lower(
    net: Network,
    shape: Shape,
    *,
    keep_positions: bool = False,
    gaussian_inputs: bool = False,
    traced: bool = False,
    refusal: str = "No kernel rule for",
) -> Graph[Node]:
    """The graph of `net` on inputs of `shape` (that of one input), or the reason it has none.

    With `gaussian_inputs`, the inputs count as Gaussian, like the outputs of an earlier layer.
    The message for a layer that has no limit begins with `refusal`.
    """
    check_network(net, traced)
    if isinstance(net, Composite) and layers.Aggregate() in outline(net):
        shape = feature_shape(shape)
    nodes = [Node(Fixed(), (), shape, shape, False, False, "the inputs")]
    first = Signal(shape[:-1], shape[-1], gaussian=gaussian_inputs)
    # A stack takes the place of recursion, since layers may nest to any depth.
    scopes = [_Scope(net._wire(first), _numbers(""), "")]
    signal: Any = None  # The output of the last call. A wiring that has not started takes None.
    while scopes:
        scope = scopes[-1]
        try:
            layer, inputs, where = scope.wiring.send(signal)
        except StopIteration as finished:
            signal = finished.value
            scopes.pop()
            continue
        except InputError as reason:
            raise _refused(refusal, scope.where, reason) from None
        numbers = scope.numbers  # The layers of a nested Sequential count as its parent's own.
        if where is None and not isinstance(layer, layers.Sequential):
            number = next(numbers)
            where, numbers = f"layer {number} ({type(layer).__name__})", _numbers(f"{number}.")
        if isinstance(layer, Operation):
            try:
                signal = _append(nodes, layer, inputs, where or scope.where)
            except InputError as reason:
                raise _refused(refusal, where or scope.where, reason) from None
        elif isinstance(layer, Composite):
            scopes.append(_Scope(layer._wire(*inputs), numbers, where or scope.where))
            signal = None
        else:
            raise InputError(f"{where} is not one of the layers in widelimit.layers.")
    if not signal.sources:
        raise InputError("net has no weights. Add a Dense or Conv layer.")
    if set(signal.positions) == {1} and not keep_positions:  # One position is as good as none.
        signal = _append(nodes, layers.Flatten(), (signal,), "the outputs")
    if signal.positions and not keep_positions:
        raise InputError(
            f"The network ends in images or sequences, at {nodes[-1].where}. Add Flatten() or "
            "GlobalAvgPool(), then a Dense layer. The kernels also take keep_positions=True."
        )
    while _passes_on(nodes[-1]):  # Theories ask which layer gives the outputs.
        nodes.pop()
    return Graph(tuple(nodes))


def vector_shape(net: Network) -> Shape:
    """A shape of input for `net`, if it takes vectors at all."""
    sizes = (getattr(each, "_input_size", None) for each in (net, *outline(net._as_layers())))
    return next(
        ((each.size,) for each in sizes if each and each.of in ("features", "values")), (1,)
    )


def _passes_on(node: Node) -> bool:
    return isinstance(node.op, layers.Identity | layers.Flatten) and node.shape == node.input_shape


def _refused(refusal: str, where: str, reason: InputError) -> InputError:
    return type(reason)(f"{refusal} {where}: {reason}") if where else reason


def _numbers(prefix: str) -> Iterator[str]:
    return (f"{prefix}{number}" for number in itertools.count(1))


def _append(nodes: list[Node], op: Operation, inputs: tuple[Signal, ...], where: str) -> Signal:
    # Within a larger network, what was made for the raw inputs may read a hidden layer.
    if op._input_size and (op._input_size.of == "positions" or not inputs[0].sources):
        op._input_size.check(inputs[0].shape)
    signal = op._output(*inputs)
    index, edges = len(nodes), tuple(each.node for each in inputs)
    sources = frozenset([index]) if op._is_source else signal.sources
    shapes = inputs[0].shape, signal.shape
    nodes.append(Node(op, edges, *shapes, bool(inputs[0].sources), signal.gaussian, where))
    return signal._replace(node=index, sources=sources)
