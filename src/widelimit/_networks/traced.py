"""Settings that are arrays of PyTorch or JAX, and take gradients. They serve `differentiable`."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from widelimit._networks.activations import Activation
from widelimit._networks.base import Layer, outline
from widelimit._support.arrays import Tensor, is_traced

Holder = TypeVar("Holder")
_PLAIN = {float, int, str, bool, type(None)}


def traced_settings(holder: Any) -> list[Tensor]:
    """Those of a network, a layer or an activation."""
    pending, found = [holder], []
    if isinstance(holder, Layer):  # A deep network repeats its layers.
        pending = list(
            {id(each): each for each in outline(holder) if isinstance(each, Layer)}.values()
        )
    while pending:
        if type(value := pending.pop()) in _PLAIN:
            continue
        if isinstance(value, tuple):
            pending.extend(value)
        elif is_traced(value):
            found.append(value)
        elif value is holder or isinstance(value, Layer | Activation):
            pending.extend(getattr(value, "__dict__", {}).values())
    return found


def converted(holder: Holder, convert: Callable[[Tensor], Any]) -> Holder:
    """An operation or an activation, with `convert` applied to its traced settings."""
    changes = {}
    for name, value in vars(holder).items():
        if is_traced(value):
            changes[name] = convert(value)
        elif isinstance(value, Activation) and (new := converted(value, convert)) is not value:
            changes[name] = new
    if changes:
        vars(holder := copy.copy(holder)).update(changes)
    return holder


def in_general(f: Activation) -> Activation:
    """With unremarkable numbers for its traced parameters: what holds for it holds for any."""
    numbers = itertools.count(0.3, 0.1)
    return converted(f, lambda _: next(numbers))
