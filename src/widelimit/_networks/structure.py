"""The structure pass: lowers a network to a tree of nodes, and checks it before any arithmetic."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from widelimit._networks import layers
from widelimit._networks.mlp import MLP
from widelimit._networks.windows import window_taps
from widelimit._support.errors import InputError

Network: TypeAlias = MLP | layers.Sequential
Shape: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Signal:
    """What is known of the values between two layers."""

    shape: Shape  # (features,) or (rows, columns, channels)
    random: bool = False  # It has passed through weights.
    gaussian: bool = False  # In the limit, its channels are iid centred Gaussian processes.
    fresh: bool = False  # It is uncorrelated with the input of the enclosing residual branch.


@dataclasses.dataclass(frozen=True)
class Node:
    """A layer in its place. Nested `Sequential`s are gone; only `Residual` has a `branch`."""

    layer: layers.Layer
    where: str  # For messages, such as "layer 2.1 (Conv)".
    before: Signal
    after: Signal
    branch: tuple["Node", ...] = ()


def check_network(net: Any) -> None:
    if not isinstance(net, Network):
        raise InputError(
            f"net must be an MLP or a layers.Sequential, and come before the inputs; got a "
            f"{type(net).__name__}. Convert a PyTorch module with from_torch."
        )


def lower(net: Network, shape: Shape) -> tuple[Node, ...]:
    """The nodes of `net` on inputs of `shape` (that of one input), or the reason it has none."""
    check_network(net)
    if isinstance(net, MLP):
        if len(shape) != 1:
            raise InputError(
                "An MLP takes x of shape (inputs, features), not images. Use "
                "x.reshape(len(x), -1), or build a convolutional network from widelimit.layers."
            )
        return _connect(_mlp_layers(net), Signal(shape))
    if len(shape) == 3 and net.input_channels not in (None, shape[-1]):
        raise InputError(
            f"net takes images with {net.input_channels} channel(s), but each image in x has shape "
            f"{shape}. Channels come last: for PyTorch's layout, pass x.permute(0, 2, 3, 1)."
        )
    nodes = _connect(_numbered(net.layers, ""), Signal(shape))
    if not nodes[-1].after.random:
        raise InputError("net has no weights. Add a Dense or Conv layer.")
    if len(nodes[-1].after.shape) != 1:
        raise InputError(
            f"The network ends in images, at {nodes[-1].where}. "
            "Add Flatten() or GlobalAvgPool(), then a Dense layer."
        )
    return nodes


def _mlp_layers(net: MLP) -> Iterator[tuple[str, layers.Layer]]:
    nonlinearity = layers.Nonlinearity(net.activation)
    affine = zip((*net.hidden, net.outputs), net.weight_variances, net.bias_variances, strict=True)
    for number, (width, weight_variance, bias_variance) in enumerate(affine, 1):
        dense = layers.Dense(width, weight_variance=weight_variance, bias_variance=bias_variance)
        yield str(number), dense
        if number <= len(net.hidden):
            yield str(number), nonlinearity


def _numbered(sequence: Iterable[layers.Layer], prefix: str) -> Iterator[tuple[str, layers.Layer]]:
    # A stack, since a network that was grown as Sequential(net, layer) nests as deep as it is long.
    pending = list(sequence)[::-1]
    number = 0
    while pending:
        layer = pending.pop()
        if isinstance(layer, layers.Sequential):
            pending.extend(layer.layers[::-1])
        else:
            number += 1
            yield f"{prefix}{number}", layer


def _connect(sequence: Iterable[tuple[str, layers.Layer]], signal: Signal) -> tuple[Node, ...]:
    nodes = []
    for number, layer in sequence:
        where = f"layer {number} ({type(layer).__name__})"
        branch: tuple[Node, ...] = ()
        if isinstance(layer, layers.Residual):
            entry = dataclasses.replace(signal, fresh=False)
            branch = _connect(_numbered(layer.branch, f"{number}."), entry)
        try:
            after = _sum(signal, branch[-1].after) if branch else _through(layer, signal)
        except InputError as reason:
            raise InputError(f"No kernel rule for {where}: {reason}") from None
        nodes.append(Node(layer, where, signal, after, branch))
        signal = after
    return tuple(nodes)


def _through(layer: layers.Layer, signal: Signal) -> Signal:
    if isinstance(layer, layers.Nonlinearity | layers.LayerNorm) and not signal.gaussian:
        raise InputError(
            "its input is not Gaussian. It must follow Dense or Conv, with nothing but pooling, "
            "LayerNorm or residual blocks in between."
        )
    match layer:
        case layers.Dense():
            return Signal((*signal.shape[:-1], layer.width), True, True, True)
        case layers.Conv():
            return Signal((*_slid(layer, signal), layer.channels), True, True, True)
        case layers.AvgPool():
            return dataclasses.replace(signal, shape=(*_slid(layer, signal), signal.shape[-1]))
        case layers.GlobalAvgPool():
            return dataclasses.replace(signal, shape=_image(signal)[-1:])
        case layers.Flatten() if len(signal.shape) > 1:
            # The features now differ in variance, so they are no longer alike.
            return dataclasses.replace(signal, shape=(math.prod(signal.shape),), gaussian=False)
        case layers.Nonlinearity():
            return Signal(signal.shape, random=True)
        case layers.LayerNorm() | layers.Flatten():
            return signal
    raise InputError("it is not one of the layers in widelimit.layers.")


def _sum(skip: Signal, branch: Signal) -> Signal:
    if not skip.random:
        raise InputError("it would add to the raw inputs. Put a Dense or Conv layer first.")
    if not branch.fresh:
        raise InputError(
            "its branch is correlated with its input, so their kernels do not add. "
            "End the branch in a Dense or Conv layer."
        )
    if branch.shape != skip.shape:
        raise InputError(
            f"its branch turns shape {skip.shape} into {branch.shape}. Make the two equal."
        )
    return skip


def _image(signal: Signal) -> Shape:
    if len(signal.shape) != 3:
        raise InputError(
            "it needs images, but gets vectors. Give x the shape (inputs, rows, columns, "
            "channels), and put this layer before Flatten or GlobalAvgPool."
        )
    return signal.shape


def _slid(layer: layers.Conv | layers.AvgPool, signal: Signal) -> Shape:
    size = _image(signal)[:2]
    shape = tuple(len(window_taps(layer, axis, length)) for axis, length in enumerate(size))
    if 0 in shape:
        raise InputError(
            f"its window {layer.size} is larger than its input {size}. Use a smaller size or "
            'padding="same", and check that channels come last in x.'
        )
    return shape
