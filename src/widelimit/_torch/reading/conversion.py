"""The course of a conversion: copy, find a probe, trace, read, measure, assemble and check."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from widelimit._networks import Network, layers
from widelimit._networks.base import InputSize, with_input_size
from widelimit._networks.graph import lower
from widelimit._networks.nesting import nested
from widelimit._networks.operation import Shape
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, NotCoveredError
from widelimit._torch.reading import behaviour, inputs
from widelimit._torch.reading.measurement import MeasuredLayers, frozen_notes
from widelimit._torch.reading.reader import Reader
from widelimit._torch.reading.replica import Replica
from widelimit._torch.reading.schemes import KnownLaws
from widelimit._torch.reading.steps import View, leading_to
from widelimit._torch.reading.tracing import trace
from widelimit._torch.running.fidelity import require_faithful_copy
from widelimit._torch.running.global_state import borrowed

_SHAPES_TRIED = 4  # The simplest that run. Each costs a trace.
_NO_WEIGHTS = "module has no weights. It needs a Linear layer or a convolution."
_PART = (
    "The first layers need a Gaussian input, so this network has a limit only after a Dense or "
    "Conv layer, within a layers.Sequential."
)


class Blueprint(NamedTuple):
    """A module's layers as they were traced, and the inputs that they take."""

    wired: layers.Wired
    input_channels: int | None
    input_size: InputSize | None = None

    def network(self, parts: Sequence[layers.Layer] | None = None) -> layers.Sequential:
        """With these `parts` in place of the module's own."""
        wired = self.wired
        if parts:
            wired = layers.Wired(*parts, inputs=wired.inputs, names=wired.names)
        net = layers.Sequential(*nested(wired, regroup=True), input_channels=self.input_channels)
        return with_input_size(net, self.input_size)


class Conversion(NamedTuple):
    net: Network
    notes: list[str]
    inputs: Callable[[Array], Array]  # From the module's layout to the network's.
    layout_notes: list[str]  # The same in words.
    measured: MeasuredLayers
    blueprint: Blueprint


def announce(notes: list[str]) -> None:
    logging.getLogger("widelimit").warning("\n  ".join(["from_torch assumed:", *notes]))


def converted(
    module: nn.Module,
    shape: Shape | None,
    parameterization: str = "standard",
    *,
    may_be_part: bool = False,
    known: KnownLaws | None = None,
) -> Conversion:
    """`shape` is that of the example's inputs. A part may need a Gaussian input."""
    with _nesting_explained(), borrowed():
        reader, output = _read(Replica(module), shape)
        layout, (start, *steps) = reader.layout, leading_to(output.step)
        if not (affine := [step for step in steps if step.is_affine]):
            raise InputError(_NO_WEIGHTS)
        measured = MeasuredLayers(steps, parameterization, known or {})
        wired, notes = measured.wired(), measured.notes
        if not (is_whole := _is_whole(wired, start.shape, may_be_part)):
            notes.append(_PART)
        is_convolution = affine[0].parameters["weights"].values.ndim > 2
        channels = start.shape[-1] if is_convolution and start.positions else None
        blueprint = Blueprint(wired, channels)
        net = blueprint.network()
        if not (any_size := behaviour.holds_at_other_sizes(reader, output, net, measured.layers)):
            if not shape:
                raise InputError(
                    "Cannot convert module without an example: its layers depend on the size of "
                    "its input. Pass a batch of inputs as example=."
                )
            notes.append(f"Each input has the example's shape, {shape}, and no other.")
        if parameterization == "standard":
            behaviour.require_same_gradients(reader)
        require_faithful_copy(module, inputs.probe(layout.shape).numpy())
    # Parameters that are multiples of fresh variates have not been trained.
    if any(each.storage not in (known or {}) for s in steps for each in s.parameters.values()):
        behaviour.require_untrained(net, measured.layers, start.shape)
    if is_whole:
        size = measured.fix_sizes()
        size = size if any_size else InputSize("shape", start.shape)
        blueprint = blueprint._replace(input_size=size)
        net = blueprint.network()
    mlp = None if start.positions else measured.as_mlp(net.layers, start.shape[-1])
    notes += measured.law_notes() + frozen_notes(steps, parameterization)
    return Conversion(mlp or net, notes, layout.inputs, layout.notes(), measured, blueprint)


@contextlib.contextmanager
def _nesting_explained() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError(
            "Cannot convert module: it is nested too deeply for Python to run it. Put its layers "
            "in one nn.Sequential."
        ) from None


def _read(replica: Replica, example: Shape | None) -> tuple[Reader, View]:
    """With the first shape and layout that can be read. Otherwise, the refusal that came latest."""
    if not any(each.is_floating_point() for each in replica.originals):
        raise InputError(_NO_WEIGHTS)
    if example and (failure := inputs.attempt(replica, example).failure):
        raise failure
    shapes = [example] if example else inputs.runnable_shapes(replica)
    failures: list[tuple[int, InputError]] = []
    for shape in itertools.islice(shapes, _SHAPES_TRIED):
        recorded = trace(replica, inputs.probe(shape))
        for layout in inputs.layouts(replica, recorded):
            reader = Reader(replica, recorded, layout)
            try:
                return reader, reader.output()
            except InputError as reason:
                failures.append((reader.progress, reason))
    raise max(failures, key=lambda failure: failure[0])[1]


def _is_whole(wired: layers.Wired, shape: Shape, may_be_part: bool) -> bool:
    """Requires a limit. False for a chain that has one only after a layer of another network."""
    net = layers.Sequential(wired)
    try:
        lower(net, shape, keep_positions=True, refusal="Cannot convert")
    except InputError as reason:
        if may_be_part and all(len(sources) == 1 for sources in wired.inputs):
            with contextlib.suppress(InputError):
                lower(net, shape, keep_positions=True, gaussian_inputs=True)
                return False
        if isinstance(reason, NotCoveredError):  # It has the remedy already.
            raise
        remedy = "The module can still be sampled, as a TorchModel."
        raise NotCoveredError(f"{reason} {remedy}") from None
    return True
