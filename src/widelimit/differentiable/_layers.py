"""What each layer does to the NNGP kernel K and to the NTK T.

A kernel has the axes (inputs, inputs, positions, positions). Until some layer mixes positions, only
equal ones need pairing, and then the last axis has length 1. Vectors have one position.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from widelimit._networks import layers
from widelimit._networks.affine import trains
from widelimit._networks.attention import MECHANISMS
from widelimit._networks.graph import Node
from widelimit._networks.pooling import GlobalPool, WindowPool
from widelimit._networks.traced import in_general
from widelimit._support.arrays import Tensor, like, namespace
from widelimit._support.floats import SHORT_SUM
from widelimit.differentiable import _quadratures  # noqa: F401  It adds `moments`.
from widelimit.differentiable._libraries import computed_once
from widelimit.differentiable._moments import moments
from widelimit.differentiable._normals import Normals, inverse, root


class Both(NamedTuple):
    nngp: Tensor
    ntk: Tensor

    def mapped(self, linear: Callable[[Tensor], Tensor]) -> "Both":
        """A linear map without parameters acts on both kernels alike."""
        return Both(linear(self.nngp), linear(self.ntk))


class Step(NamedTuple):
    """A node, with what the rest of the graph means for its rule."""

    node: Node
    inputs: tuple[int, ...]
    all_pairs: bool  # Different positions are paired too.
    late_gain: Tensor = None  # See `_with_late_gain`. It is set on both of its nodes.

    @property
    def takes_notes(self) -> bool:
        return isinstance(
            self.node.op, layers.Nonlinearity | layers.LayerNorm | layers.Attend | layers.Aggregate
        )

    @property
    def sums_positions(self) -> bool:
        sums = GlobalPool | WindowPool | layers.Attend | layers.Aggregate
        return self.all_pairs and isinstance(self.node.op, sums)  # Not a window of one position.


def of_each_input(step: Step, edges: Tensor, *own: Both) -> Tensor:
    """What the rule must know of each input alone, from the kernels of the input with itself."""
    match op := step.node.op:
        case layers.Nonlinearity():
            return own_variances(own[0].nngp)
        case layers.LayerNorm():  # Over infinitely many centred channels, the mean is 0.
            variances = own_variances(own[0].nngp)
            if op.over == "channels_and_space":
                variances = namespace(variances).mean(variances, axis=1, keepdims=True)
            return inverse(root(variances + op.eps))
        case layers.Attend():  # The logits tend to the keys' kernel (Hron et al., 2020).
            return MECHANISMS[op.mechanism](own[1].nngp[:, 0])
        case layers.Aggregate():
            return edges.mT
    raise NotImplementedError(f"{step.node.where} takes no notes.")


def rule(step: Step, left: Tensor, right: Tensor, is_own: bool, *inputs: Both) -> Both:
    """The kernels after a layer. `left` and `right` are `of_each_input`, for the two sides.

    If `is_own`, each input is paired with itself alone, and the second axis has length 1.
    """
    node, old, other = step.node, inputs[0], inputs[-1]
    op, (k, t), xp = node.op, old, namespace(old.nngp)
    if step.takes_notes:
        left, right = left[:, None], right[:, None] if is_own else right[None]
    if isinstance(op, layers.Nonlinearity | layers.LayerNorm):  # They have one for each position.
        left, right = left[..., None], right[..., None, :] if step.all_pairs else right[..., None]

    match op:
        case layers.Dense():
            return _affine(node, old)
        case layers.Conv():  # Each tap has weights of its own, so only equal taps pair.
            return _affine(node, old.mapped(lambda k: _tap_mean(node, step.all_pairs, k)))
        case layers.Nonlinearity():
            new = _activated(op, old, left, right, is_same_point(k) if is_own else None)
            return _with_late_gain(new, step.late_gain)
        case layers.LayerNorm():  # K / √((p + ε)(q + ε)), for the two variances.
            return old.mapped(lambda k: k * left * right)
        case layers.Scale():  # Training a gain adds K to T, and training a shift adds 1.
            gain, shift = trains(op.trainable)
            own = (gain and step.late_gain is None) * k + float(shift)
            return Both(op.factor**2 * k, op.factor**2 * t + own)
        case layers.Dropout() if is_own:  # A mask has mean 1, and mean square 1 / (1 − rate).
            shares_mask = like(is_same_point(k), k)
            return old.mapped(lambda k: k * (1 + shares_mask * op.rate / (1 - op.rate)))
        case layers.Dropout() | layers.Identity():
            return old
        case layers.Add():  # The branches are independent.
            return Both(k + other.nngp, t + other.ntk)
        case layers.Multiply():
            return Both(k * other.nngp, t * other.nngp + k * other.ntk)
        case layers.Join():  # The mean over all channels.
            share = node.input_shape[-1] / node.channels
            return Both(*(share * a + (1 - share) * b for a, b in zip(old, other, strict=True)))
        case layers.Flatten():  # The mean over equal positions.
            return old.mapped(lambda k: xp.mean(same_positions(k), axis=2, keepdims=True))
        case GlobalPool():  # The sum over all pairs of positions.
            divisor = op._divisor(node.input_shape[:-1])
            return old.mapped(lambda k: xp.sum(k, axis=(2, 3), keepdims=True) / divisor**2)
        case WindowPool():
            return old.mapped(lambda k: _pooled(node, step.all_pairs, k))
        case layers.Attend() | layers.Aggregate():  # Each input has a matrix M: M K M′ᵀ.
            return old.mapped(lambda k: pairwise_product(pairwise_product(left, k), right.mT))
        case layers.Positions():  # Fixed features, which are the same for all inputs.
            features = op._features(node.shape[:-1])
            gram = like(features @ features.T / node.channels, k)
            gram = gram if step.all_pairs else same_positions(gram)
            return Both(xp.broadcast_to(gram, k.shape), xp.zeros_like(k))
    raise NotImplementedError(f"{node.where} has no differentiable kernel rule.")


def of_inputs(x: Tensor, x2: Tensor | None, all_pairs: bool) -> Both:
    """K = ⟨x, x′⟩ / channels, and T = 0. Without `x2`, of each input with itself."""
    xp, channels = namespace(x), x.shape[-1]
    pairs = "ipc,jqc->ijpq" if all_pairs else "ipc,jpc->ijp"
    if x2 is None:
        k = (x @ x.mT if all_pairs else xp.sum(x * x, axis=-1, keepdims=True))[:, None]
        squares = own_variances(k)[:, None]
        left, right = squares, squares
    else:
        k = xp.reshape(xp.einsum(pairs, x, x2), (len(x), len(x2), x.shape[1], -1))
        left, right = xp.sum(x * x, axis=-1)[:, None], xp.sum(x2 * x2, axis=-1)[None]
    right = right[..., None, :] if all_pairs else right[..., None]
    k = Normals(k, left[..., None], right, roundings=4 + math.sqrt(channels)).c / channels
    return Both(k, xp.zeros_like(k))


def same_positions(k: Tensor) -> Tensor:
    return k if k.shape[-1] == 1 else namespace(k).linalg.diagonal(k)[..., None]


def is_same_point(own: Tensor) -> Tensor:
    return like(np.eye(own.shape[-1]), own) > 0


def own_variances(own: Tensor) -> Tensor:
    return same_positions(own)[:, 0, :, 0]


def _affine(node: Node, old: Both) -> Both:
    """K ← w K + b. T ← w T, plus what the layer's own weights and biases add.

    In the NTK parameterization they add the new K. In the standard one they add fan-in · K + 1.
    """
    op = node.op
    weights, biases = op._rates(node.fan_in)
    own = weights * node.fan_in * old.nngp + biases
    return Both(
        op.weight_variance * old.nngp + op.bias_variance, op.weight_variance * old.ntk + own
    )


def _activated(op: layers.Nonlinearity, old: Both, p: Tensor, q: Tensor, is_same: Tensor) -> Both:
    """K ← E f(u) f(v), and T ← T · E f′(u) f′(v)."""
    f, xp, shape = op.activation, namespace(p), old.nngp.shape
    # JAX's gradients take twice as long with axes of length 1 at the end.
    c, p, q = (each[..., 0, 0] if shape[2] == 1 else each for each in (old.nngp, p, q))
    moment, slope = moments(f, Normals(c, p, q, is_same))
    if in_general(f).kinks and not op._takes_mean_slope:
        # At a pre-activation of exactly 0, `moments` takes the mean slope and PyTorch takes f′(0).
        # That matters only to what reaches T through parameters that start at 0.
        below, at, above = f.derivative(like([-1e-30, 0, 1e-30], slope))
        factor = 2 * at / xp.where(below + above == 0, math.inf, below + above)
        factors = xp.where(p > 0, 1.0, factor) * xp.where(q > 0, 1.0, factor)
        slope = xp.where(xp.reshape(old.ntk, c.shape) == 0, slope, factors * slope)
    return Both(xp.reshape(moment, shape), old.ntk * xp.reshape(slope, shape))


def _with_late_gain(new: Both, gain: Tensor) -> Both:
    """For a trained gain g just before a ReLU-like f, the derivative of f(g u) by g is f(g u) / g.

    So its term in T is the K after the activation, over g².
    """
    return new if gain is None else Both(new.nngp, new.ntk + new.nngp / gain**2)


def _tap_mean(node: Node, all_pairs: bool, k: Tensor) -> Tensor:
    """K(p, q) ← the mean over the taps t of K(p + t, q + t)."""
    return _window_sum(node, all_pairs, k, same_tap=True) / math.prod(node.op.size)


def _pooled(node: Node, all_pairs: bool, k: Tensor) -> Tensor:
    """K(p, q) ← the sum over the taps s and t of K(p + s, q + t), over both windows' divisors."""
    total = _window_sum(node, all_pairs, k, same_tap=False)
    divisor = like(np.reshape(node.op._divisor(node.input_shape[:-1]), (-1, 1)), k)
    return total / (divisor * (divisor.mT if all_pairs else divisor))


def _window_sum(node: Node, all_pairs: bool, k: Tensor, same_tap: bool) -> Tensor:
    """A window is a product over the axes of positions, so they are taken one at a time."""
    xp, positions = namespace(k), node.input_shape[:-1]
    sides = [2, 2 + len(positions)] if all_pairs else [2]  # Where each side's axes begin.
    k = xp.reshape(k, (*k.shape[:2], *positions * len(sides)))
    for moving in [sides] if same_tap else [[side] for side in sides]:
        for axis in range(len(node.op.size)):
            k = tap_sum(node, axis, k, moving)
    return xp.reshape(computed_once(k), (*k.shape[:2], node.positions, -1))


def tap_sum(node: Node, axis: int, k: Tensor, sides: list[int]) -> Tensor:
    """The sum over the taps of one `axis`, which move on all the `sides` at once."""
    places = [side + axis for side in sides]
    k = computed_once(k)
    for place in places:
        k = node.op._padded(axis, k, along=place)
    terms = [
        k[tuple(tap if place in places else slice(None) for place in range(k.ndim))]
        for tap in node.op._tap_slices(axis, k.shape[places[0]])
    ]
    return _pairwise_sum(terms)


def pairwise_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, without any running total that is long enough to drift."""
    if (terms := a.shape[-1]) <= SHORT_SUM:
        return a @ b
    halves = slice(terms // 2), slice(terms // 2, None)
    first, second = (pairwise_product(a[..., half], b[..., half, :]) for half in halves)
    return first + second


def _pairwise_sum(terms: list[Tensor]) -> Tensor:
    """A running total would round alike at each of many equal terms."""
    half = len(terms) // 2
    return _pairwise_sum(terms[:half]) + _pairwise_sum(terms[half:]) if half else terms[0]
