"""Checks a conversion against what the module does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widelimit._networks import layers
from widelimit._networks.graph import lower
from widelimit._networks.graph.forward import AffineParameters, forward
from widelimit._networks.operation import Shape
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._torch.reading.inputs import attempt, probe
from widelimit._torch.reading.reader import Reader
from widelimit._torch.reading.replica import refusal
from widelimit._torch.reading.steps import TracedStep, View
from widelimit._torch.reading.training_traces import PROBE_ROWS, trace_of_training
from widelimit._torch.running.calls import flat_gradient, summary
from widelimit._torch.running.precision import tensors_in

# Both sides work in float64, but PyTorch's softplus is linear beyond 20, an error of 2e-9.
_TOLERANCE = 1e-7
_QUANTILES = 8  # Enough to tell the tensors of one size apart.
_LEAST_GRADIENT = 1e-6  # Relative to the largest. One that is 0 in theory is rounding in both runs.
_MANY_POSITIONS = 256  # With more, the test for training takes fewer inputs still, to save time.


class _Snapshots:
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

    def without_rounding(self, step: TracedStep | None, _: Array, values: Array) -> Array:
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


def holds_at_other_sizes(
    reader: Reader, output: View, net: layers.Sequential, layer_of: dict[TracedStep, Any]
) -> bool:
    """Requires equal outputs on a probe that the trace has not seen, and tries another size."""
    replica, layout = reader.replica, reader.layout

    def matches(shape: Shape, watched: bool) -> bool:
        x, seen = probe(shape, seed=1), _Snapshots()
        try:
            with torch.no_grad():
                theirs = replica(x.clone(), seen if watched else None)
        except Exception as error:
            raise replica.refusal(f"it fails on some inputs ({summary(error)}).") from error
        ours = _our_outputs(net, layer_of, layout.inputs(x.numpy()), seen.without_rounding)
        return _same_outputs(ours, theirs, output)

    def agrees(shape: Shape) -> bool:
        # Watching every tensor is slow, and is needed only where rounding is amplified.
        return layout.takes(shape) and any(matches(shape, watched) for watched in (False, True))

    if not agrees(layout.shape):
        raise replica.refusal(
            "its outputs differ from those of the layers that were traced. It may be random, keep "
            "a state, overflow, or change a tensor in place through a view."
        )
    other = next((each for each in layout.resized() if not attempt(replica, each).failure), None)
    return other is None or agrees(other)


def require_untrained(
    net: layers.Sequential, layer_of: dict[TracedStep, Any], shape: Shape
) -> None:
    def inspect(step: TracedStep | None, features: Array, output: Array) -> Array:
        if step and step.is_affine and (sign := trace_of_training(step, features)):
            raise refusal(
                step.where,
                f"its weights {sign}, as after training. The limit describes a module at "
                "initialisation, so pass a new one. For the NTK of this one, use empirical_ntk.",
            )
        return output

    positions = max(math.prod(step.positions) for step in layer_of)
    rows = max(2, PROBE_ROWS // math.isqrt(positions) // (1 + positions // _MANY_POSITIONS))
    x = np.random.default_rng(2).standard_normal((rows, *shape))
    _our_outputs(net, layer_of, x, inspect)


def _our_outputs(
    net: layers.Sequential, layer_of: dict[TracedStep, Any], x: Array, watch: Callable[..., Array]
) -> Array | None:
    """Those of `net` with the module's own parameters, or None if it cannot take `x`.

    `watch` is shown each step with its input and its output, and returns the output to go on with.
    """
    steps = {id(layer): step for step, layer in layer_of.items()}
    try:
        graph = lower(net, x.shape[1:], keep_positions=True, gaussian_inputs=True)
    except InputError:
        return None
    parameters = {}
    for place, node in enumerate(graph.nodes):
        if (step := steps.get(id(node.op))) and step.is_affine and step.weights:
            if step.weights.values[0].size != node.fan_in:
                return None
            weights = step.weights.values.reshape(node.channels, -1, node.input_shape[-1])
            biases = step.biases.values if step.biases else np.zeros(node.channels)
            parameters[place] = AffineParameters(np.moveaxis(weights, 0, -1)[None], biases)

    def apply(place: int, *values: Array) -> Array:
        op = graph.nodes[place].op
        step = steps.get(id(op))
        # Where a layer's difference from the module is known, and has been noted, it is left out.
        exact = step and step.exact
        result = exact(*values) if exact else forward(op, parameters.get(place), *values)
        return watch(step, values[0], result)

    with np.errstate(all="ignore"):
        return graph.walk(x[None], apply)[0]


def _same_outputs(ours: Array | None, theirs: Any, output: View) -> bool:
    """`output` says how the module arranged its outputs on the probe of the trace."""
    if ours is None or not isinstance(theirs, Tensor) or ours.size != theirs.numel():
        return False
    theirs = theirs.detach().numpy()
    if ours.shape[1:] == output.step.shape and theirs.shape == output.index.shape:
        return _close(ours.ravel()[output.index], theirs)
    # At another size the arrangement is unknown, so each input's outputs are compared as sets.
    return _close(np.sort(ours.reshape(len(ours), -1)), np.sort(theirs.reshape(len(ours), -1)))


def require_same_gradients(reader: Reader) -> None:
    """The module's gradients must be those of the function that it computes."""
    replica, traced = reader.replica, reader.trace.output
    trained = [each for each in replica.free if replica.originals[each].requires_grad]
    if not trained:
        return
    direction = torch.from_numpy(np.random.default_rng(0).standard_normal(traced.shape))
    remedy = 'If its own NTK is not needed, pass parameterization="ntk".'

    def gradients(output: Tensor) -> list[Array]:
        flat = flat_gradient((output * direction).sum(), trained)
        return [each.numpy() for each in flat.split([each.numel() for each in trained])]

    try:
        theirs = gradients(replica(probe(reader.layout.shape)))
        replica.drop_gradient_hooks()
        ours = gradients(traced)
        floor = _LEAST_GRADIENT * max(np.abs(each).max() for each in ours)
    except Exception as error:
        raise replica.refusal(f"its backward pass fails ({summary(error)}). {remedy}") from error
    if not all(_close(*pair, floor) for pair in zip(ours, theirs, strict=True)):
        raise replica.refusal(
            "its gradients are not those of its outputs, as after detach, no_grad or a backward "
            f"hook. To freeze a layer, use requires_grad_(False). {remedy}"
        )


def _close(first: Array, second: Array, floor: float = 0.0) -> bool:
    size = max(float(np.abs(second).max()), floor)
    return math.isfinite(size) and bool(np.abs(first - second).max() <= _TOLERANCE * size)
