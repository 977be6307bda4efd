"""Which sizes of input a module's weights fit."""

import math
from typing import Any

from widelimit._networks import layers
from widelimit._networks.input_size import InputSize, with_input_size
from widelimit._torch.reading.steps import Step

_SPREAD_POSITIONS = layers.Flatten | layers.Positions  # They make channels of the positions.


def fix_sizes(found: dict[Step, Any]) -> InputSize | None:
    """Gives a size to each layer that lays out positions for weights, and returns that of x."""
    channels_read: set[Step] = set()  # Their number of channels is some layer's fan-in.
    for step in reversed(found):
        is_affine = isinstance(step.layer, layers.Affine)
        if is_affine or (step in channels_read and not isinstance(step.layer, _SPREAD_POSITIONS)):
            channels_read.update(step.inputs)
    start = next(iter(found)).inputs[0]
    raw = {start}
    for step, layer in found.items():
        source = step.inputs[0]
        if not isinstance(layer, layers.Affine) and raw.issuperset(step.inputs):
            raw.add(step)
        if isinstance(layer, layers.Flatten) and step in channels_read & raw:
            with_input_size(layer, InputSize("values", math.prod(source.shape)))
        elif isinstance(layer, _SPREAD_POSITIONS) and step in channels_read:
            # A hidden layer's channels change with the width.
            with_input_size(layer, InputSize("positions", math.prod(source.positions)))
    return InputSize("features", start.shape[-1]) if start in channels_read else None
