"""Turns a stax model into one of our networks."""

from typing import Any, NamedTuple

from widelimit._networks import layers
from widelimit.compat import _at_zero
from widelimit.compat._blocks import Block, Leaf
from widelimit.compat._left_out import left_out

_SIDE_BY_SIDE: dict[type, type] = {layers.Add: layers.Sum, layers.Multiply: layers.Product}


class _Step(NamedTuple):
    layer: layers.Layer
    numbers: frozenset[int]  # Of the model's layers that it consists of.


class _Place(NamedTuple):
    """The output of a layer."""

    number: int  # As `Wired` counts: 0 is the input.
    channels: int | None
    path: tuple[_Step, ...] | None  # What leads here in series, if a `Sequential` can express it.


def network(
    model: Block, channels: int | None = None, mean_slopes: bool = False
) -> layers.Sequential:
    """It uses the public layers, unless the branches overlap. `channels` are those of the input.

    With `mean_slopes`, its kernels follow neural-tangents where a pre-activation is exactly 0.
    """
    parts: list[layers.Layer] = []
    inputs: list[tuple[int, ...]] = []

    def add(layer: layers.Layer, *sources: int) -> int:
        parts.append(layer)
        inputs.append(sources)
        return len(parts)

    def visit(leaf: Leaf, place: Any, params: Any) -> tuple[_Place, Any]:
        if leaf.takes_list:
            number = place[0].number
            for other in place[1:]:
                number = add(leaf.op, number, other.number)
            return _merged(leaf, place, number), ()
        if isinstance(leaf.op, layers.Identity):
            return place, ()
        layer = leaf.layer(place.channels)
        if mean_slopes and isinstance(layer, layers.Nonlinearity):
            layer = _at_zero.Nonlinearity(layer.activation)
        number = add(layer, place.number)
        path = None if place.path is None else (*place.path, _Step(layer, frozenset([number])))
        return _Place(number, units(leaf) or place.channels, path), ()

    last, _ = model.walk(visit, _Place(0, channels, ()))
    if isinstance(last, list):
        raise left_out("kernels of models with several outputs", "End the model with a FanIn.")
    if last.path is None:
        return layers.Sequential(layers.Wired(*parts, inputs=inputs))
    return layers.Sequential(*[step.layer for step in last.path] or [layers.Identity()])


def units(leaf: Leaf) -> int | None:
    """The width of a layer that has weights."""
    return getattr(leaf.op, "width", None) or getattr(leaf.op, "channels", None)


def _merged(leaf: Leaf, places: list[_Place], number: int) -> _Place:
    if len(places) == 1:
        return places[0]
    channels, counts = places[0].channels, [each.channels or 0 for each in places]
    if isinstance(leaf.op, layers.Join):
        channels = sum(counts) if all(counts) else None
    paths = [each.path for each in places if each.path is not None]
    if len(paths) < len(places):
        return _Place(number, channels, None)
    shared = sum(all(step is steps[0] for step in steps) for steps in zip(*paths, strict=False))
    branches = [path[shared:] for path in paths]
    numbers = [each for branch in branches for step in branch for each in step.numbers]
    if len(set(numbers)) < len(numbers):  # Two branches share a layer, and so its weights.
        return _Place(number, channels, None)
    kind = _SIDE_BY_SIDE.get(type(leaf.op), layers.Concatenate)
    merged = kind(*(_one_layer([step.layer for step in branch]) for branch in branches))
    step = _Step(merged, frozenset([*numbers, number]))
    return _Place(number, channels, (*paths[0][:shared], step))


def _one_layer(branch: list[layers.Layer]) -> layers.Layer:
    if len(branch) > 1:
        return layers.Sequential(*branch)
    return branch[0] if branch else layers.Identity()
