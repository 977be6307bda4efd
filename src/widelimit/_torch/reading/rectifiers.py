"""Reads ReLU and its kin where a module spells them out, as in `torch.where(z > 0, z, 0.1 * z)`.

The spellings differ in their slope at 0, some of them between versions of PyTorch. So the
expression is evaluated, and autograd is asked.
"""

from collections.abc import Callable
from typing import Any

import torch

from widelimit._networks import layers
from widelimit._networks.activations import activation
from widelimit._torch.reading.activations import slope_at_zero
from widelimit._torch.reading.refusals import require
from widelimit._torch.reading.steps import Value
from widelimit._torch.reading.tracing import Call
from widelimit._torch.running.precision import mapped, tensors_in

NAMES = ("where", "maximum", "max", "fmax")
_PARTS = ("gt", "ge", "lt", "le", "mul", "neg")  # What their arguments may be made with.
_FORM = "z above 0, and 0 or a multiple of z below"


def rectify(call: Call, earlier: list[Call], value_of: Callable[[Any], Any]) -> Value:
    """`value_of` gives the reader's entry for a tensor, or None if that is a constant."""
    parts = {
        id(each.result): each
        for each in earlier
        if each.name in _PARTS and each.result is not each.args[0]
    }
    arguments: list[Any] = []

    def evaluate(part: Call, z: Any) -> Any:
        def replaced(each: Any) -> Any:
            if not value_of(each):
                return each
            if id(each) in parts:
                return evaluate(parts[id(each)], z)
            require(isinstance(value_of(each), Value) and each.shape == z.shape, _FORM)
            arguments.append(each)
            return z

        args, kwargs = mapped(replaced, (part.args, part.kwargs))
        return part._replace(args=args, kwargs=kwargs).on(args[0])

    require(len(tensors_in([call.args, call.kwargs])) > 1, _FORM)
    require(isinstance(call.result, torch.Tensor), _FORM)
    ones = torch.ones_like(call.result)
    slope = -float(evaluate(call, -ones).detach().flatten()[0])
    value = value_of(arguments[0])
    require(all(each is arguments[0] for each in arguments), _FORM)
    require(not value.padding, _FORM)
    for z in (-1e9, -1e-9, 0, 1e-9, 1e9):
        found = evaluate(call, z * ones)
        expected = (z if z > 0 else slope * z) * ones
        require(not found.requires_grad and torch.allclose(found, expected, 1e-12, 0), _FORM)
    f = activation("leaky_relu", slope=slope) if slope else activation("relu")
    at_zero = slope_at_zero(lambda z: evaluate(call, z), ones)
    require(slope != -1 or not at_zero, "the slope 0 at 0 for an absolute value, as in torch.abs")
    step = value.step.channelwise(layers.Nonlinearity(f), call.where, slope_at_zero=at_zero)
    return value.through(step)
