"""The course of a conversion: copy, find a probe, trace, read, measure, assemble and check."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit._networks import Network, layers
from widelimit._networks.graph import lower
from widelimit._networks.input_size import InputSize, with_input_size
from widelimit._networks.operation import Shape
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, NotCoveredError
from widelimit._torch.reading import assembly, behaviour, probes
from widelimit._torch.reading.layouts import Layout, plain_layouts, reshaped_layouts
from widelimit._torch.reading.measure import Measured, measure
from widelimit._torch.reading.reader import Reader
from widelimit._torch.reading.refusals import refusal, summary
from widelimit._torch.reading.replica import Replica
from widelimit._torch.reading.sizes import fix_sizes
from widelimit._torch.reading.steps import Step, Value, leading_to
from widelimit._torch.reading.tracing import Trace, trace
from widelimit._torch.reading.training_traces import PROBE_ROWS, trace_of_training
from widelimit._torch.running.fidelity import require_faithful_copy
from widelimit._torch.running.global_state import borrowed

_SHAPES_TRIED = 4
_NO_WEIGHTS = "module has no weights. It needs a Linear layer or a convolution."
_PART = (
    "The first layers need a Gaussian input, so this network has a limit only after a Dense or "
    "Conv layer, within a layers.Sequential."
)


class _Reading(NamedTuple):
    shape: Shape  # Of one input, in the module's layout.
    layout: Layout
    trace: Trace
    output: Value


class Conversion(NamedTuple):
    net: Network
    notes: list[str]
    layout_notes: list[str]  # None are needed if the two layouts are the same.
    layout: Layout

    def inputs(self, x: Any) -> Any:
        """`x`, from the module's layout to the network's."""
        return self.layout.inputs(x)


def convert(
    module: Any, shape: Shape | None, parameterization: str, may_be_part: bool
) -> Conversion:
    """`shape` is that of the example's inputs."""
    with borrowed():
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
        is_whole = _require_limit(measured, start.shape, may_be_part)
        chain = assembly.in_series(measured.layers)
        is_convolution = affine[0].weights and affine[0].weights.values.ndim > 2
        channels = start.shape[-1] if is_convolution and start.positions else None
        net = layers.Sequential(*chain, input_channels=channels)
        takes_other_sizes = _check(replica, reading, net, measured, has_example=bool(shape))
        if parameterization == "standard":
            _check_gradients(replica, reading)
        require_faithful_copy(module, probes.probe(reading.shape).numpy())
    _require_untrained(net, measured, start.shape)
    if is_whole:
        size = fix_sizes(measured.layers)
        with_input_size(net, size if takes_other_sizes else InputSize("shape", start.shape))
    mlp = None if start.positions else assembly.as_mlp(chain, measured, start.shape[-1])
    notes = [
        *measured.notes,
        *_law_notes(measured, bool(mlp)),
        *_frozen_notes(steps, parameterization),
    ]
    return Conversion(mlp or net, notes, reading.layout.notes(reading.shape), reading.layout)


def _read(replica: Replica, shapes: Iterable[Shape]) -> _Reading:
    """The first shape and layout that can be read. Otherwise, the refusal that came latest."""
    failures: list[tuple[int, InputError]] = []
    for shape in itertools.islice(shapes, _SHAPES_TRIED):
        recorded = trace(replica, probes.probe(shape))
        plain, reshaped = plain_layouts(shape), list(reshaped_layouts(recorded))
        # A module that reshapes to one size takes rows and images alike, and so must our advice.
        one_size = reshaped and probes.attempt(replica, (*shape[:-1], 2 * shape[-1])).failure
        for layout in reshaped + plain if one_size else plain + reshaped:
            reader = Reader(replica, recorded, *layout.of_probe(shape))
            try:
                return _Reading(shape, layout, recorded, reader.output())
            except InputError as reason:
                failures.append((reader.progress, reason))
    raise max(failures, key=lambda failure: failure[0])[1]


def _require_limit(measured: Measured, shape: Shape, may_be_part: bool) -> bool:
    """False for a chain that begins with an activation, and has a limit within another network."""
    net = layers.Sequential(assembly.wired(measured.layers))
    try:
        lower(net, shape, keep_positions=True, refusal="Cannot convert")
    except InputError as reason:
        if may_be_part and all(len(step.inputs) == 1 for step in measured.layers):
            with contextlib.suppress(InputError):
                lower(net, shape, keep_positions=True, gaussian_inputs=True)
                measured.notes.append(_PART)
                return False
        if isinstance(reason, NotCoveredError):  # It has the remedy already.
            raise
        raise NotCoveredError(
            f"{reason} The module can still be sampled, as a TorchModel."
        ) from None
    return True


def _check(
    replica: Replica, reading: _Reading, net: Any, measured: Measured, has_example: bool
) -> bool:
    """Compares outputs on a probe that the trace has not seen, and then on one of another size.

    Returns False if `net` holds for the example's size only.
    """

    def agrees(shape: Shape) -> bool:
        # Watching every tensor is slow, and is needed only where rounding is amplified.
        return reading.layout.takes(shape) and (matches(shape, False) or matches(shape, True))

    def matches(shape: Shape, watched: bool) -> bool:
        x, seen = probes.probe(shape, seed=1), behaviour.Activations()
        try:
            with torch.no_grad():
                theirs = replica(x.clone(), seen if watched else None)
        except Exception as error:
            raise refusal(
                replica.where(), f"it fails on some inputs ({summary(error)})."
            ) from error
        ours = behaviour.our_outputs(net, measured.layers, reading.layout.inputs(x.numpy()), seen)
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
        return False
    return True


def _require_untrained(net: Any, measured: Measured, shape: Shape) -> None:
    def inspect(step: Step, features: Array) -> None:
        if sign := trace_of_training(step, features):
            raise refusal(
                step.where,
                f"its weights {sign}, as after training. The limit describes a module at "
                "initialisation, so pass a new one. For the NTK of this one, use empirical_ntk.",
            )

    positions = max(math.prod(step.positions) for step in measured.layers)
    rows = max(2, PROBE_ROWS // math.isqrt(positions) // (1 + positions // 256))
    x = np.random.default_rng(2).standard_normal((rows, *shape))
    behaviour.our_outputs(net, measured.layers, x, behaviour.Activations(), inspect)


def _resized(reading: _Reading) -> Iterator[Shape]:
    """Shapes with other numbers of positions."""
    axis = None if reading.layout.reshaped else reading.layout.channel_axis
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


def _frozen_notes(steps: list[Step], parameterization: str) -> list[str]:
    frozen, count = [], 0
    for step in steps:
        for name, found in (("weights", step.weights), ("biases", step.biases)):
            count += bool(found)
            if found and not found.trainable:
                frozen.append(f"the {name} of {step.where}")
    if not frozen:
        return []
    if parameterization == "ntk":
        return ['Some parameters require no gradient, which parameterization="ntk" ignores.']
    if len(frozen) == count:
        return [
            "No parameter requires a gradient, so the NTK is 0. To train them all, call "
            "module.requires_grad_() first."
        ]
    return [f"These are frozen, and add nothing to the NTK: {', '.join(dict.fromkeys(frozen))}."]
