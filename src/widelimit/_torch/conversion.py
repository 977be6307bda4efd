"""The course of a conversion: copy, find a probe, trace, read, measure, assemble and check."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit._graph import lower
from widelimit._networks import Network, layers
from widelimit._networks.operation import Shape
from widelimit._support.errors import InputError, NotCoveredError
from widelimit._torch import assembly, behaviour, probes
from widelimit._torch.measure import Measured, measure
from widelimit._torch.reader import Reader
from widelimit._torch.refusals import refusal, summary
from widelimit._torch.replica import Replica
from widelimit._torch.steps import Value, in_order, leading_to
from widelimit._torch.tracing import Trace, trace

_SHAPES_TRIED = 4
_NO_WEIGHTS = "module has no weights. It needs a Linear layer or a convolution."


class _Reading(NamedTuple):
    shape: Shape  # Of one input, in the module's layout.
    channel_axis: int | None  # In a batch. None if the module adds that axis itself.
    trace: Trace
    output: Value


class Conversion(NamedTuple):
    net: Network
    notes: list[str]
    layout_notes: list[str]
    channel_axis: int | None

    def inputs(self, x: Any) -> Any:
        """`x`, from the module's layout to the network's."""
        return _channels_last(x, self.channel_axis)


def convert(module: Any, shape: Shape | None, parameterization: str) -> Conversion:
    """`shape` is that of the example's inputs."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        replica = Replica(module)
        if not any(each.is_floating_point() for each in replica.originals):
            raise InputError(_NO_WEIGHTS)
        if shape and (failure := probes.attempt(replica, shape).failure):
            raise failure
        reading = _read(replica, [shape] if shape else probes.runnable_shapes(replica))
        start, *steps = leading_to(reading.output.step)
        affine = [step for step in steps if isinstance(step.layer, layers.Affine)]
        if not affine:
            raise InputError(_NO_WEIGHTS)
        measured = measure(steps, parameterization)
        _require_limit(measured, start.shape)
        chain = assembly.in_series(measured.layers)
        is_convolution = affine[0].weights and affine[0].weights.values.ndim > 2
        channels = start.shape[-1] if is_convolution and start.positions else None
        net = layers.Sequential(*chain, input_channels=channels)
        _check(replica, reading, net, measured, has_example=bool(shape))
        if parameterization == "standard":
            _check_gradients(replica, reading)
    mlp = None if start.positions else assembly.as_mlp(chain, measured)
    notes = [*measured.notes, *_law_notes(measured, bool(mlp))]
    layout = _layout_notes(reading.channel_axis, len(reading.shape) - 1)
    return Conversion(mlp or net, notes, layout, reading.channel_axis)


def _read(replica: Replica, shapes: Iterable[Shape]) -> _Reading:
    """The first shape and layout that can be read. Otherwise, the refusal that came latest."""
    failures: list[tuple[int, InputError]] = []
    for shape in itertools.islice(shapes, _SHAPES_TRIED):
        recorded = trace(replica, probes.probe(shape))
        for axis in (-1, 1, None) if len(shape) > 1 else (-1, None):
            ours = _channels_last(np.empty((0, *shape)), axis).shape[1:]
            index = in_order(ours)
            index = index[..., 0] if axis is None else np.moveaxis(index, -1, axis)
            reader = Reader(replica, recorded, index, ours)
            try:
                return _Reading(shape, axis, recorded, reader.output())
            except InputError as reason:
                failures.append((reader.progress, reason))
    raise max(failures, key=lambda failure: failure[0])[1]


def _channels_last(x: Any, axis: int | None) -> Any:
    return x[..., None] if axis is None else np.moveaxis(x, axis, -1)


def _require_limit(measured: Measured, shape: Shape) -> None:
    try:
        lower(layers.Sequential(assembly.wired(measured.layers)), shape, keep_positions=True)
    except InputError as reason:
        message = str(reason).replace("No kernel rule for", "Cannot convert", 1)
        if "TorchModel" not in message:
            message += " The module can still be sampled, as a TorchModel."
        raise NotCoveredError(message) from None


def _check(
    replica: Replica, reading: _Reading, net: Any, measured: Measured, has_example: bool
) -> None:
    """Compares outputs on a probe that the trace has not seen, and then on one of another size."""

    def agrees(shape: Shape) -> bool:
        x = probes.probe(shape, seed=1)
        ours = behaviour.our_outputs(
            net, measured.layers, _channels_last(x.numpy(), reading.channel_axis)
        )
        try:
            with torch.no_grad():
                theirs = replica(x.clone())
        except Exception as error:
            raise refusal(
                replica.where(), f"it fails on some inputs ({summary(error)})."
            ) from error
        return behaviour.same_outputs(ours, theirs, reading.output)

    if not agrees(reading.shape):
        raise refusal(
            replica.where(),
            "its outputs differ from those of the layers that were traced. It may be random, keep "
            "a state, overflow, or change a tensor in place through a view.",
        )
    others = (each for each in _resized(reading) if not probes.attempt(replica, each).failure)
    if (other := next(others, None)) and not agrees(other):
        if not has_example:
            raise InputError(
                "Cannot convert module without an example: its layers depend on the size of its "
                "input. Pass a batch of inputs as example=."
            )
        measured.notes.append(f"Each input has the example's shape, {reading.shape}, and no other.")


def _resized(reading: _Reading) -> Iterator[Shape]:
    """Shapes with other numbers of positions."""
    axis = reading.channel_axis
    channels = None if axis is None else axis % (len(reading.shape) + 1) - 1
    for factor, extra in ((2, 1), (1, 1), (1, -1)):
        shape = tuple(
            n if i == channels else factor * n + extra for i, n in enumerate(reading.shape)
        )
        if shape != reading.shape and min(shape) > 0:
            yield shape


def _check_gradients(replica: Replica, reading: _Reading) -> None:
    try:
        if behaviour.same_gradients(replica, reading.trace, probes.probe(reading.shape)):
            return
        reason = (
            "its gradients are not those of its outputs, as after detach, no_grad or a backward "
            "hook. To freeze a layer, use requires_grad_(False)."
        )
    except Exception as error:
        reason = f"its backward pass fails ({summary(error)})."
    raise refusal(
        replica.where(), f'{reason} If its own NTK is not needed, pass parameterization="ntk".'
    )


def _law_notes(measured: Measured, is_mlp: bool) -> list[str]:
    weights, biases = measured.weights, measured.biases
    notes = [f"Weights are {weights}" + (f", and biases {biases}." if biases != weights else ".")]
    if measured.mixed and is_mlp:
        return [*notes, "The layers differ in law. All are given the first layer's."]
    for step, layer in measured.layers.items():
        if isinstance(layer, layers.Affine) and not is_mlp:
            own_biases = layer._laws.biases if layer.bias_variance else biases
            if (layer.weights, own_biases) != (weights, biases):
                notes.append(
                    f"But {step.where} has {layer.weights} weights"
                    + (f" and {own_biases} biases." if layer.bias_variance else ".")
                )
    return notes


def _layout_notes(channel_axis: int | None, axes: int) -> list[str]:
    """What the caller must do to inputs with this many `axes` of positions."""
    if channel_axis is None:
        return ["Inputs end in an axis of channels: pass x[..., None]."]
    if channel_axis == -1:
        return []
    kind, names = ("Images", "rows, columns") if axes == 2 else ("Inputs", "*positions")
    order = ", ".join(map(str, (0, *range(2, axes + 2), 1)))
    return [
        f"{kind} come with channels LAST, as (inputs, {names}, channels): pass x.permute({order})."
    ]
