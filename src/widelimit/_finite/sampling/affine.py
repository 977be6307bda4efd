"""One affine layer, on many networks at once.

Features come in blocks of shape (draws, points, terms) that split the fan-in, so that a wide layer
need never be held whole. A point is an input, or one position of an image. A block that all
networks share has 1 in place of draws.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from widelimit._networks import layers
from widelimit._networks.graph import Node
from widelimit._networks.graph.forward import taps_read, variates
from widelimit._networks.laws import settle_ties
from widelimit._support.arrays import Tensor
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled, subroutine
from widelimit._support.errors import FloatRangeError
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import checkpoint, spans
from widelimit._support.phrases import option

CACHED = 2**17  # Entries in an array that should stay in cache.
BLOCK = 2**21  # Entries in a block of weights or features, at most.
_EFFICIENT_UNITS = 256  # Products with fewer are bound by memory.
_SMALLEST = np.finfo(np.float64).tiny
_FEW_POINTS = 64


def unit_blocks(
    factor: Array, units: int, draws: int, generator: np.random.Generator, law: str = "gaussian"
) -> Iterator[Array]:
    """`factor` times a new (terms, units) matrix for each network, in blocks of units."""
    _, points, terms = factor.shape
    entries = draws * max(points, terms)
    size = max(1, min(BLOCK // entries, max(CACHED // entries, _EFFICIENT_UNITS)))
    for start in range(0, units, size):
        checkpoint()
        yield factor @ variates(generator, law, (draws, terms, min(size, units - start)))


def weighted_sums(
    blocks: Iterable[Array],
    shape: tuple[int, int, int],
    generator: np.random.Generator,
    law: str = "gaussian",
    sharing: int = 1,
) -> Array:
    """Features times explicit weights of variance 1, with `shape` (draws, points, units).

    Up to `sharing` consecutive networks take one matrix of weights.
    """
    draws, points, units = shape
    group = math.gcd(draws, sharing)
    sums = np.zeros((draws // group, group * points, units))
    for block in blocks:
        start, grouped = 0, block.reshape(-1, group * points, block.shape[-1])
        for part in unit_blocks(grouped, units, len(sums), generator, law):
            sums[..., start : start + part.shape[-1]] += part
            start += part.shape[-1]
    return sums.reshape(shape)


def explicit_layer(
    blocks: Iterable[Array],
    node: Node,
    shape: tuple[int, int, int],
    generator: np.random.Generator,
    sharing: int = 1,
) -> Array:
    """The node's outputs, of `shape`, with weights and biases drawn from their laws."""
    laws = node.op._laws
    outputs = scale(weighted_sums(blocks, shape, generator, laws.weights, sharing), node)
    if node.op.bias_variance:
        biases = variates(generator, laws.biases, (shape[0], 1, shape[2]))
        outputs += math.sqrt(node.op.bias_variance) * biases
    return outputs


def has_ties(node: Node) -> bool:
    return isinstance(node.op, layers.Affine) and node.op._laws.weights == "rademacher"


def with_ties(outputs: Tensor, values: Tensor, node: Node, kinks: Iterable[float]) -> Tensor:
    """An affine node's `outputs` on these `values`, after `settle_ties` if it `has_ties`."""
    if not has_ties(node):
        return outputs
    sizes = sum(abs(read).sum(-1)[..., None] for read in taps_read(node.op, values))
    deviation = math.sqrt(node.op.weight_variance / node.fan_in)
    return settle_ties(outputs, deviation * sizes + math.sqrt(node.op.bias_variance), kinks)


def layer_factor(blocks: Iterable[Array], node: Node, *, compressed: bool) -> Array:
    """F with F Fᵀ the covariance of one unit of a Gaussian layer. `blocks` are overwritten."""
    held: list[Array] = []
    for block in blocks:
        held.append(block)
        if compressed and sum(each.shape[-1] for each in held) > 3 * block.shape[1]:
            held = [compress(_joined(held))]
    factor = scale(_joined(held), node)
    if node.op.bias_variance:
        bias = np.full((*factor.shape[:2], 1), math.sqrt(node.op.bias_variance))
        factor = _joined([factor, bias])
    return compress(factor) if compressed else factor


def copied_blocks(features: Array) -> Iterator[Array]:
    """`features` as blocks that may be overwritten."""
    draws, points, terms = features.shape
    for span in spans(terms, max(1, BLOCK // (draws * points))):
        checkpoint()
        yield features[..., span].copy()


def require_finite(values: Array, where: str) -> None:
    if not np.isfinite(values).all():
        raise FloatRangeError(
            f"The sampled values overflow float64, or are NaN, at {where}. Scale x down, lower "
            f"{option('weight_variance')} or the depth, and check that the activation is "
            "defined everywhere."
        )


def _joined(blocks: list[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=-1)


def scale(values: Array, node: Node) -> Array:
    """Multiply in place by the deviation of a weight, unless that leaves the range of float64."""
    deviation = math.sqrt(node.op.weight_variance) / math.sqrt(node.fan_in)
    # A single unlucky network may round to 0. A point at which all of them do is an error.
    if deviation and not node.op.bias_variance:
        suspects = np.abs(values[0, :, 0]) * deviation < _SMALLEST
        if suspects.any():
            peaks = np.abs(values[:, suspects]).max(axis=(0, 2))
            if ((peaks > 0) & (peaks * deviation < _SMALLEST)).any():
                raise FloatRangeError(
                    f"The sampled values underflow float64 at {node.where}. Scale x up, raise "
                    f"{option('weight_variance')} or the widths, or lower the depth."
                )
    values *= deviation
    require_finite(values, node.where)
    return values


def compress(factor: Array) -> Array:
    """A factor with the same F Fᵀ, and at most as many terms as points. `factor` is overwritten.

    A Gaussian matrix applied to F depends on it only through F Fᵀ, so the law of what follows is
    kept. Forming F Fᵀ would lose half the digits of nearly parallel rows, and a Cholesky factor of
    it would need jitter, which gives dead networks a non-zero output. Orthogonalising does neither.
    """
    draws, points, terms = factor.shape
    if terms <= points:
        return factor
    if points > _FEW_POINTS:
        is_long = factor.size * points > 1e9
        return interruptibly(_householder, factor) if is_long else _householder(factor)
    triangles = np.zeros((draws, points, points))
    _gram_schmidt(np.ascontiguousarray(factor), triangles)
    return triangles


def _householder(factor: Array) -> Array:
    return np.ascontiguousarray(np.swapaxes(np.linalg.qr(factor.mT, mode="r"), 1, 2))


@compiled
def _gram_schmidt(factors: Array, triangles: Array) -> None:
    """Modified Gram–Schmidt, whose triangle is as accurate as Householder's (Björck, 1967).

    NumPy's batched QR takes twice as long up to 6 points and 1.3 times at 32, and draws level
    near `_FEW_POINTS` (benchmarks/own_numerics.py).
    """
    for draw in range(len(factors)):
        rows = factors[draw]
        for point in range(len(rows)):
            unit = rows[point]
            triangles[draw, point, point] = _normalise(unit)
            for later in range(point + 1, len(rows)):
                row = rows[later]
                overlap = np.dot(unit, row)
                triangles[draw, later, point] = overlap
                for term in range(len(row)):
                    row[term] -= overlap * unit[term]


@subroutine
def _normalise(row: Array) -> float:
    """Scale `row` to length 1, unless it is 0, and return its former length."""
    peak = 1.0
    square = np.dot(row, row)
    if square < 1e-280 or square > 1e280:  # It may have under- or overflowed.
        peak = 0.0
        for term in range(len(row)):
            peak = max(peak, abs(row[term]))
        if peak == 0:
            return 0.0
        for term in range(len(row)):
            row[term] /= peak
        square = np.dot(row, row)
    inverse = 1 / math.sqrt(square)
    for term in range(len(row)):
        row[term] *= inverse
    return peak * math.sqrt(square)
