"""From a list of layers and their inputs to the composites that a person would write."""

from widelimit._networks import layers
from widelimit._networks.base import Layer

_SIDE_BY_SIDE: dict[type, type[layers.Sum | layers.Product | layers.Concatenate]] = {
    layers.Add: layers.Sum,
    layers.Multiply: layers.Product,
    layers.Join: layers.Concatenate,
}


def nested(wired: layers.Wired, *, regroup: bool = False) -> list[Layer]:
    """Layers to apply in order, with composites for the branches, or `[wired]` if those overlap.

    Successive merges by one and the same object make one composite. With `regroup`, so do all
    successive merges of one kind, and a shortcut around a branch makes a `Residual` if it can.
    """
    # As in `wired`, outputs have numbers. Each is one link applied to the output of its parent.
    links: dict[int, Layer] = {}
    parents: dict[int, int] = {}
    used: list[int] = []

    def between(first: int, last: int) -> list[Layer]:
        chain = []
        while last != first:
            used.append(last)
            chain.append(links[last])
            last = parents[last]
        return chain[::-1]

    for number, (layer, sources) in enumerate(zip(wired.parts, wired.inputs, strict=True), 1):
        fork, other = sources[0], sources[-1]
        while fork != other:  # A parent has a lower number, so the higher one steps back.
            fork, other = min(fork, other), parents[max(fork, other)]
        if len(sources) == 2:
            branches, kind = [between(fork, each) for each in sources], _SIDE_BY_SIDE[type(layer)]
            first, second = map(_as_one_layer, branches)
            if regroup and kind is layers.Sum and _is_residual(*branches):
                layer = layers.Residual(*branches[0], *branches[1])
            elif isinstance(first, kind) and (regroup or wired.parts[sources[0] - 1] is layer):
                layer = kind(*first.branches, second)
            else:
                layer = kind(first, second)
        links[number], parents[number] = layer, fork
    chain = between(0, len(wired.parts))
    # A layer that lies in two branches would get independent weights in each.
    return chain if len(used) == len(set(used)) else [wired]


def _as_one_layer(branch: list[Layer]) -> Layer:
    if len(branch) > 1:
        return layers.Sequential(*branch)
    return branch[0] if branch else layers.Identity()


def _is_residual(first: list[Layer], second: list[Layer]) -> bool:
    """Whether one branch is empty, and the other ends in weights, but for constant factors."""
    unscaled = [each for each in first + second if not isinstance(each, layers.Scale)]
    return not (first and second) and bool(unscaled) and isinstance(unscaled[-1], layers.Affine)
