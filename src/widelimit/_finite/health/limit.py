"""Surveys a network in its limit, by mean-field theory (Schoenholz et al., 2017).

All inputs are taken to be alike in size and equally far apart, and so are all positions of one. A
node then has four moments, and the cost depends on neither the width nor the inputs. The kernels'
engine would need 2 ms for each tanh layer, and refuses the overflow that this must report.

Moments have the shape (2, 2). The first row pairs a position with itself, and the second with
another. The first column has the mean product within one input, and the second the part of it that
two inputs do not share. A node's slopes, also (2, 2), carry the covariances of a small disturbance
forwards. Their transpose carries the squared gradient back.
"""

import math

import numpy as np
from scipy import special

from widelimit._finite.health.results import LayerHealth
from widelimit._finite.health.verdict import FLAT_SLOPE, Survey, different_rows
from widelimit._networks import layers
from widelimit._networks.activations import Activation
from widelimit._networks.attention import MECHANISMS
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.forward import taps_read
from widelimit._networks.graph.patterns import split_inputs
from widelimit._networks.pooling import GlobalPool, WindowPool
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint

_MOST_ROWS = 64  # They only give the inputs' moments.
_SAME = np.eye(2)
_SHARED = np.array([[1.0, 0.0], [1.0, 0.0]])  # As moments, a bias. As slopes, a single position.
_FIRST_STEP = 1e-6  # The variance that weights of 0 are given, for the gradient alone.
_SATURATING = ("tanh", "sigmoid", "erf", "hardtanh", "sign")
# Two inputs' values are their mean ± half their difference. The mean is integrated over panels that
# follow the activation, and the difference by Gauss–Hermite, of which one half is enough.
_EDGES = np.array([-8, -5, -3.5, -2, -1, 0, 1, 2, 3.5, 5, 8])
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)
_HALVES, _HALF_WEIGHTS = (each[8:] for each in np.polynomial.hermite_e.hermegauss(16))


def survey_limit(graph: Graph[Node], x: Array) -> Survey:
    x = different_rows(x, _MOST_ROWS)
    (features, edges), rows = split_inputs(graph, x), len(x)
    moments, slopes, inactive = [_moments_of(features)], [[_SAME]], {}
    profiles = [np.ones(1)]  # The variance at each position, over its mean. Padding lowers it.
    last_affine = 0
    for index, node in enumerate(graph.nodes[1:], 1):
        checkpoint()
        op, inputs = node.op, [moments[each] for each in node.inputs]
        profile, kept = _through_padding(node, profiles[node.inputs[0]])
        if isinstance(op, layers.Nonlinearity):
            new, found, inactive[last_affine] = _activate(op.activation, inputs[0], rows)
        else:
            found = [kept * each for each in _slopes(node, inputs, edges)]
            new = sum((a @ b for a, b in zip(found, inputs, strict=False)), np.zeros((2, 2)))
        if isinstance(op, layers.Affine):
            new, last_affine = new + op.bias_variance * _SHARED, index
            found = found if op.weight_variance else [_FIRST_STEP * _SAME]
        elif isinstance(op, layers.Multiply):
            new = np.stack([new[:, 0] / 2, new[:, 1] - inputs[0][:, 1] * inputs[1][:, 1]], axis=1)
        elif isinstance(op, layers.Positions):
            new = _moments_of(op._features(node.shape[:-1])[None])
        moments.append(new)
        slopes.append(found)
        profiles.append(profile)
    gradients = np.zeros((len(moments), 2))
    gradients[-1, 0] = 1
    for index in reversed(range(1, len(moments))):
        for source, each in zip(graph.nodes[index].inputs, slopes[index], strict=False):
            gradients[source] += gradients[index] @ each

    def health(index: int, node: Node) -> LayerHealth:
        square, differing = moments[index][0]
        is_measured = rows > 1 and 0 < square < math.inf
        has_underflowed = not square and node.op.weight_variance
        return LayerHealth(
            name=node.where,
            rms=_root(square),
            input_share=float(np.clip(differing / square, 0, 1)) if is_measured else None,
            gradient=_root(gradients[index, 0]),
            **({} if has_underflowed else inactive.get(index, {})),
        )

    ops = [node.op for node in graph.nodes]
    affine = {i: node for i, node in enumerate(graph.nodes) if isinstance(node.op, layers.Affine)}
    zeros = [node for node in affine.values() if not node.op.weight_variance]
    return Survey(
        layers=[health(*each) for each in affine.items()],
        units=[layers.MAX_WIDTH] * len(affine),  # The limit has no accidents of narrow layers.
        activations=[op.activation.name for op in ops if isinstance(op, layers.Nonlinearity)],
        x=x,
        has_branches=any(isinstance(op, layers.Add) for op in ops),
        has_dropout=any(isinstance(op, layers.Dropout) and op.rate for op in ops),
        stuck=[node.where for node in zeros if not moments[node.inputs[0]].any()],
    )


def _root(square: float) -> float:
    return math.sqrt(max(square, 0)) if math.isfinite(square) else math.inf


def _moments_of(values: Array) -> Array:
    values = values.reshape(len(values), -1, values.shape[-1])
    positions = values.shape[1]
    own, pooled = (
        np.array([np.square(each).mean(), each.var(axis=0, ddof=min(len(each) - 1, 1)).mean()])
        for each in (values, values.mean(axis=1))
    )
    return np.array([own, (positions * pooled - own) / (positions - 1) if positions > 1 else own])


def _through_padding(node: Node, profile: Array) -> tuple[Array, float]:
    """The new profile, and the share of the variance that a convolution's padding leaves."""
    if not isinstance(node.op, layers.Conv):
        return profile if node.shape[:-1] == node.input_shape[:-1] else np.ones(1), 1.0
    image = np.broadcast_to(profile, (1, 1, *node.input_shape[:-1], 1))
    read = np.mean(list(taps_read(node.op, image)), axis=0)
    return ratio(read, read.mean()), float(read.mean())


def _slopes(node: Node, inputs: list[Array], edges: Array | None) -> list[Array]:
    """For each input. Attention's weights count as fixed, so its keys have none."""
    op, count = node.op, math.prod(node.input_shape[:-1])

    def mixing(total: float, squares: float) -> list[Array]:
        """For sums over positions, whose weights and squared weights add up to these."""
        rest = total**2 - squares
        shared = rest / max(count - 1, 1) if node.positions > 1 else squares
        return [np.array([[squares, rest], [shared, total**2 - shared]])]

    match op:
        case layers.Affine():
            return [op.weight_variance * _SAME]
        case layers.Scale():
            return [op.factor**2 * _SAME]
        case layers.Dropout():  # All inputs share a mask, or its noise would pass for a signal.
            return [np.diag([1 / (1 - op.rate), 1 if count > 1 else 1 / (1 - op.rate)])]
        case layers.LayerNorm():
            return [ratio(_SAME, inputs[0][0, 0] + op.eps)]
        case layers.Flatten():
            return [_SHARED]
        case layers.Multiply():
            return [np.diag(each[:, 0]) for each in inputs[::-1]]
        case layers.Join():
            share = node.input_shape[-1] / node.channels
            return [share * _SAME, (1 - share) * _SAME]
        case WindowPool() | GlobalPool():
            taps = taps_read(op, np.ones((1, 1, *node.input_shape[:-1], 1)))
            terms = sum(map(np.mean, taps)) if isinstance(op, WindowPool) else count
            weight = 1 / float(np.mean(op._divisor(node.input_shape[:-1])))
            return mixing(terms * weight, terms * weight**2)
        case layers.Attend():
            weights = MECHANISMS[op.mechanism](np.repeat(inputs[1][:, 0], [1, count - 1]))
            return mixing(weights.sum(), np.square(weights).sum())
        case layers.Aggregate() if edges is not None:
            total = np.sqrt(np.square(edges.sum(axis=-2)).mean())
            return mixing(total, np.square(edges).sum(axis=-2).mean())
    return [_SAME] * len(inputs)


def _activate(
    f: Activation, moments: Array, rows: int
) -> tuple[Array, list[Array], dict[str, float]]:
    """The new moments, the slopes, and the share of dead or of saturated units."""
    (square, differing), (across, differing_across) = moments
    if not math.isfinite(square):
        return moments, [_SAME], {}
    # 1 − correlation: between inputs, between positions, and between both.
    gaps = np.array([differing, square - across, square - across + differing_across])
    gaps, deviation = (gaps / (square or 1)).clip(0, 2), math.sqrt(square)
    near_zero = np.array([-2, -0.5, 0.5, 2]) * math.sqrt(gaps[0])  # Where a kink parts two inputs.
    edges = np.concatenate([_EDGES, near_zero, np.array(f.breakpoints) / (deviation or 1)])
    edges = np.unique(edges.clip(_EDGES[0], _EDGES[-1]))[:, None]
    radii = (edges[1:] - edges[:-1]) / 2
    z = (edges[:-1] + radii * (1 + _NODES)).ravel()
    weights = (radii * _WEIGHTS).ravel() * np.exp(-z * z / 2)
    weights /= weights.sum()

    mean = deviation * np.sqrt(1 - gaps / 2)[:, None, None] * z
    half = deviation * np.sqrt(gaps / 2)[:, None, None] * _HALVES[:, None]
    pair_weights = _HALF_WEIGHTS / _HALF_WEIGHTS.sum()
    lost = np.square(f(mean + half) - f(mean - half)) / 2 @ weights @ pair_weights
    new, slope = np.square(f(deviation * z)) @ weights, np.abs(f.derivative(deviation * z))
    slope_across = f.derivative(mean[1] + half[1]) * f.derivative(mean[1] - half[1])
    slopes = np.diag([np.square(slope) @ weights, slope_across @ weights @ pair_weights])

    inactive = {}
    if f.name in _SATURATING:
        inactive["saturated"] = float((slope <= FLAT_SLOPE * (f.lipschitz or 0)) @ weights)
    elif f.name == "relu":  # Given the part z that all inputs share, they are independent.
        off = special.ndtr(-z * np.sqrt(max(1 - gaps[0], 0) / gaps[0]))
        inactive["dead"] = float(off**rows @ weights) if square else 1.0
    both = np.clip(lost[2] - lost[1], -lost[0], lost[0])
    return np.array([[new, lost[0]], [new - lost[1], both]]), [slopes], inactive
