"""Puts measured steps together, as the plainest network that they form."""

from typing import Any, NamedTuple

from widelimit._networks import MLP, layers
from widelimit._torch.reading.measure import Measured
from widelimit._torch.reading.steps import Step

_SIDE_BY_SIDE = {
    layers.Add: layers.Sum,
    layers.Multiply: layers.Product,
    layers.Join: layers.Concatenate,
}


def wired(found: dict[Step, Any]) -> layers.Wired:
    """Any steps, each with its layer. Messages name their places in the module."""
    numbers = {step: number for number, step in enumerate(found, 1)}
    inputs = [[numbers.get(each, 0) for each in step.inputs] for step in found]
    return layers.Wired(*found.values(), inputs=inputs, names=[step.where for step in found])


class _Link(NamedTuple):
    """A step's output is `layer` applied to that of `parent`."""

    parent: Step
    layer: Any
    depth: int


def in_series(found: dict[Step, Any]) -> list[Any]:
    """Layers to apply in order. Branches that nest become composites; others, one `Wired`."""
    start = next(iter(found)).inputs[0]
    links, used = {start: _Link(start, None, 0)}, []

    def between(first: Step, last: Step) -> list[Any]:
        chain = []
        while last is not first:
            used.append(last)
            chain.append(links[last].layer)
            last = links[last].parent
        return chain[::-1]

    for step, layer in found.items():
        fork, other = step.inputs[0], step.inputs[-1]
        while fork is not other:
            if links[fork].depth < links[other].depth:
                fork, other = other, fork
            fork = links[fork].parent
        if len(step.inputs) == 2:
            layer = _side_by_side(layer, [between(fork, each) for each in step.inputs])
        links[step] = _Link(fork, layer, links[fork].depth + 1)
    chain = between(start, step)
    # A step that lies in two branches would get independent weights in each.
    return chain if len(used) == len(set(used)) else [wired(found)]


def _side_by_side(merge: Any, branches: list[list[Any]]) -> Any:
    if isinstance(merge, layers.Add) and not all(branches):
        branch = branches[0] or branches[1]
        unscaled = [each for each in branch if not isinstance(each, layers.Scale)]
        if unscaled and isinstance(unscaled[-1], layers.Affine):
            return layers.Residual(*branch)
    kind = _SIDE_BY_SIDE[type(merge)]
    first, second = (
        layers.Sequential(*each) if len(each) > 1 else each[0] if each else layers.Identity()
        for each in branches
    )
    return kind(*first.branches, second) if isinstance(first, kind) else kind(first, second)


def as_mlp(chain: list[Any], measured: Measured, features: int) -> MLP | None:
    dense = [layer for layer in chain[::2] if isinstance(layer, layers.Dense)]
    activations = {getattr(layer, "activation", None) for layer in chain[1::2]}
    if len(chain) != 2 * len(dense) - 1 or len(activations) > 1 or None in activations:
        return None
    trainable = [layer.trainable for layer in dense]
    return MLP(
        [layer.width for layer in dense[:-1]],
        outputs=dense[-1].width,
        activation=next(iter(activations), None) or "identity",
        weight_variance=[layer.weight_variance for layer in dense],
        bias_variance=[layer.bias_variance for layer in dense],
        weights=measured.weights,
        biases=None if measured.biases == measured.weights else measured.biases,
        parameterization=dense[0].parameterization,
        trainable=trainable[0] if len(set(trainable)) == 1 else trainable,
        input_features=features,
    )
