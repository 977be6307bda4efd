"""Finds the sums over positions that leave only rounding, and makes them 0.

That rounding would choose the side of a kink, and normalisation would magnify it.
"""

import math

import numpy as np

from widelimit._networks.pooling import GlobalPool, WindowPool
from widelimit._support.arrays import Tensor, detached, like, namespace
from widelimit.differentiable._layers import (
    Both,
    Step,
    is_same_point,
    own_variances,
    pairwise_product,
    rule,
    same_positions,
    tap_sum,
)
from widelimit.differentiable._normals import root

# The roundings in an entry of a kernel: as a rule, and at worst for each term of a sum. In float32
# the worst would hide real signals, so it is that of float64.
_USUAL_ROUNDINGS = 8
_WORST_RESIDUE = 3 * np.finfo(float).eps


def cancelled_points(step: Step, note: Tensor, old: Both, new: Both) -> Tensor:
    """Marks them, as (inputs, kernels, positions), from the kernels of each input with itself.

    The roundings of unequal terms partly cancel. Those of equal terms add up, to a size that a real
    signal's variance may have too. Unless that signal is orthogonal to the terms, it also has
    covariances with them, which go as its deviation and so stand out sooner.
    """
    xp, op = namespace(old.nngp), step.node.op
    terms = math.prod(op.size if isinstance(op, WindowPool) else step.node.input_shape[:-1])
    usual = float(_USUAL_ROUNDINGS * xp.finfo(old.nngp.dtype).eps)

    def variances(both: Both) -> Tensor:
        return xp.stack(both.mapped(own_variances), axis=1)

    def has_no_covariance(k: Tensor) -> Tensor:
        deviations, sizes = root(same_positions(k)), None if note is None else xp.abs(note)
        limit = usual * _sums(step, sizes, deviations) * deviations.mT
        return xp.all(xp.abs(_sums(step, note, k)) <= limit, axis=-1)

    share = max(usual, _WORST_RESIDUE * terms) * like(is_same_point(old.nngp), old.nngp)
    roundings = old.mapped(lambda k: share * k), old.mapped(lambda k: usual * _if_equal(k, usual))
    apart, alike = (variances(rule(step, note, note, True, each)) for each in roundings)
    found, is_silent = variances(new), xp.concat(old.mapped(has_no_covariance), axis=1)
    return (found < apart) | ((found < alike) & is_silent)


def with_zeros(new: Both, left: Tensor, right: Tensor) -> Both:
    """With 0 at the `cancelled_points` of either side. Gradients stay as they are."""
    xp = namespace(left)
    either = left[..., None] | (right[..., None, :] if new.nngp.shape[-1] > 1 else right[..., None])
    return Both(*(k - xp.where(either[:, :, i], detached(k), 0.0) for i, k in enumerate(new)))


def _if_equal(k: Tensor, tolerance: float) -> Tensor:
    """The covariances between equal points, and 0 for all others."""
    xp, variances = namespace(k), same_positions(k)
    return xp.where(k >= (1 - tolerance) * xp.maximum(variances, variances.mT), k, 0.0)


def _sums(step: Step, weights: Tensor, k: Tensor) -> Tensor:
    """The step's sums over the first axis of positions alone, without any divisor."""
    xp, node = namespace(k), step.node
    if isinstance(node.op, GlobalPool):
        return xp.sum(k, axis=2, keepdims=True)
    if not isinstance(node.op, WindowPool):
        return pairwise_product(weights[:, None], k)
    k = xp.reshape(k, (*k.shape[:2], *node.input_shape[:-1], -1))
    for axis in range(len(node.op.size)):
        k = tap_sum(node, axis, k, [2])
    return xp.reshape(k, (*k.shape[:2], node.positions, -1))
