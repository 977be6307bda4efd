"""Convolutions and pooling. A window is a product over the axes, so they take one at a time."""

import math

import numpy as np

from widelimit._networks.graph import Node
from widelimit._support.arrays import Tensor, like, namespace
from widelimit.differentiable._libraries import computed_once


def tap_mean(node: Node, all_pairs: bool, k: Tensor) -> Tensor:
    """K(p, q) ← the mean over the taps t of K(p + t, q + t)."""
    k, sides = _unflattened(node, all_pairs, k)
    for axis in range(len(node.op.size)):
        k = _tap_sum(node, axis, k, sides)
    return _flattened(node, k) / math.prod(node.op.size)


def pooled(node: Node, all_pairs: bool, k: Tensor) -> Tensor:
    """K(p, q) ← the sum over the taps s and t of K(p + s, q + t), over both windows' divisors."""
    k, sides = _unflattened(node, all_pairs, k)
    for side in sides:
        for axis in range(len(node.op.size)):
            k = _tap_sum(node, axis, k, [side])
    divisor = like(np.reshape(node.op._divisor(node.input_shape[:-1]), (-1, 1)), k)
    return _flattened(node, k) / (divisor * (divisor.mT if all_pairs else divisor))


def _tap_sum(node: Node, axis: int, k: Tensor, sides: list[int]) -> Tensor:
    """The sum over the taps of one `axis`, which move on all the `sides` at once."""
    places = [side + axis for side in sides]
    k = computed_once(k)
    for place in places:
        k = node.op._padded(axis, k, along=place)
    terms = [
        k[tuple(tap if place in places else slice(None) for place in range(k.ndim))]
        for tap in node.op._tap_slices(axis, k.shape[places[0]])
    ]
    return sum(terms[1:], terms[0])


def _unflattened(node: Node, all_pairs: bool, k: Tensor) -> tuple[Tensor, list[int]]:
    """With an axis for each axis of positions; and the first of those for each side of a pair."""
    positions = node.input_shape[:-1]
    sides = [2, 2 + len(positions)] if all_pairs else [2]
    return namespace(k).reshape(k, (*k.shape[:2], *positions * len(sides))), sides


def _flattened(node: Node, k: Tensor) -> Tensor:
    return namespace(k).reshape(computed_once(k), (*k.shape[:2], node.positions, -1))
