"""Checks a conversion against what the module does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from widelimit._networks import layers
from widelimit._networks.graph import lower
from widelimit._networks.graph.forward import forward
from widelimit._networks.graph.parameters import AffineParameters
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._torch.reading.replica import Replica
from widelimit._torch.reading.steps import Step, Value
from widelimit._torch.reading.tracing import Trace
from widelimit._torch.running.precision import tensors_in

# Both sides work in float64, but PyTorch's softplus is linear beyond 20, an error of 2e-9.
_TOLERANCE = 1e-7
_QUANTILES = 8


class Activations:
    """An observer of the module. It keeps the sorted entries of each tensor on the way.

    A chaotic network amplifies rounding until two correct runs share no digit. So after each of
    our layers, values that agree with one of the module's tensors are replaced by that tensor's.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[Array]] = {}
        self._quantiles: dict[int, Array] = {}  # A few of each tensor, to find the nearest by.

    def __call__(self, _name: str, args: Any, kwargs: Any) -> None:
        for tensor in tensors_in([args, kwargs]):
            if tensor.is_floating_point() and not isinstance(tensor, torch.nn.Parameter):
                entries = np.sort(tensor.detach().to_dense().numpy(), axis=None)
                self._by_size.setdefault(entries.size, []).append(entries)

    def without_rounding(self, values: Array) -> Array:
        if not (seen := self._by_size.get(values.size)):
            return values
        order = np.argsort(values, axis=None)
        ours = values.ravel()[order]
        few = np.linspace(0, values.size - 1, _QUANTILES).astype(int)
        if values.size not in self._quantiles:
            self._quantiles[values.size] = np.array([each[few] for each in seen])
        theirs = seen[np.abs(self._quantiles[values.size] - ours[few]).max(axis=1).argmin()]
        if not _close(ours, theirs):
            return values
        ours[order] = theirs
        return ours.reshape(values.shape)


def our_outputs(
    net: layers.Sequential,
    found: dict[Step, Any],
    x: Array,
    seen: Activations,
    on_affine: Callable[[Step, Array], None] | None = None,
) -> Array | None:
    """Those of `net` with the module's own parameters, or None if it cannot take `x`.

    `on_affine` is shown each affine step with its input.
    """
    steps = {id(layer): step for step, layer in found.items()}
    try:
        graph = lower(net, x.shape[1:], keep_positions=True, gaussian_inputs=True)
    except InputError:
        return None
    nodes = graph.nodes
    parameters: list[Any] = [None] * len(nodes)
    for place, node in enumerate(graph.nodes):
        step = steps.get(id(node.op))
        if step and step.weights and isinstance(node.op, layers.Affine):
            if step.weights.values[0].size != node.fan_in:
                return None
            weights = step.weights.values.reshape(node.channels, -1, node.input_shape[-1])
            biases = step.biases.values if step.biases else np.zeros(node.channels)
            parameters[place] = AffineParameters(np.moveaxis(weights, 0, -1)[None], biases)

    def apply(place: int, *values: Array) -> Array:
        op = nodes[place].op
        if on_affine and parameters[place]:
            on_affine(steps[id(op)], values[0])
        # Where a layer's difference from the module is known, and has been noted, it is left out.
        exact = getattr(steps.get(id(op)), "exact", None)
        found = exact(*values) if exact else forward(op, parameters[place], *values)
        return seen.without_rounding(found)

    with np.errstate(all="ignore"):
        return graph.walk(x[None], apply)[0]


def same_outputs(ours: Array | None, theirs: Any, output: Value) -> bool:
    """`output` says how the module arranged its outputs on the probe of the trace."""
    if ours is None or not isinstance(theirs, torch.Tensor) or ours.size != theirs.numel():
        return False
    if ours.shape[1:] == output.step.shape and theirs.shape == output.index.shape:
        return _close(ours.ravel()[output.index], theirs.detach().numpy())
    # At another size the arrangement is unknown, so each input's outputs are compared as sets.
    first, second = (
        np.sort(each.reshape(len(ours), -1)) for each in (ours, theirs.detach().numpy())
    )
    return _close(first, second)


def same_gradients(replica: Replica, trace: Trace, probe: Any) -> bool:
    """Whether the module's gradients are those of the function that it computes."""
    trained = [each for each in replica.parameters if replica.originals[each].requires_grad]
    if not trained:
        return True
    direction = torch.from_numpy(np.random.default_rng(0).standard_normal(trace.output.shape))

    def gradients(output: Any) -> list[Array]:
        found = [None] * len(trained)
        if output.requires_grad:
            found = torch.autograd.grad(output, trained, direction, allow_unused=True)
        return [np.zeros(1) if each is None else each.numpy() for each in found]

    theirs = gradients(replica(probe.clone()))
    hooks = [each._backward_hooks for each in trained]
    for each in filter(None, hooks):
        each.clear()
    ours = gradients(trace.output)
    # A gradient that is 0 in theory, as of a bias before a normalisation, is rounding in both.
    floor = 1e-6 * max(np.abs(each).max() for each in ours)
    return all(_close(*pair, floor) for pair in zip(ours, theirs, strict=True))


def _close(first: Array, second: Array, floor: float = 0.0) -> bool:
    size = max(float(np.abs(second).max()), floor)
    return math.isfinite(size) and bool(np.abs(first - second).max() <= _TOLERANCE * size)
