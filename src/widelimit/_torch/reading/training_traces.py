"""Three tests that tell a trained module from a fresh one, without its data.

Alignment. A fresh layer's weights are independent of the layers before it, so they favour no
direction of the features that they read. Gradient descent adds multiples of those features to
them, and so moves them into the features' leading principal directions.

The biases. Gradients reach a bias through the next layer's weights. So biases that started small
come to be aligned with those weights, and to be largest at the units where those are.

The edge. Uniform weights fill their range right up to its ends. Training blurs those ends, long
before it changes anything else that can be seen.
"""

import math

import numpy as np
import scipy  # It loads `stats`, which is slow, on first use.
from scipy import special

from widelimit._support.checks import Array
from widelimit._torch.reading.parameters import resolution
from widelimit._torch.reading.steps import TracedStep

PROBE_ROWS = 128  # Twice the most directions that are tested.
_FALSE_ALARM = 1e-7  # For each test of each layer.
_DIRECTIONS = (1, 4, 16, 64)  # How many leading ones training moves is unknown, so each is tried.
# A few huge weights of a heavy-tailed law must not decide, so sizes are cut at this many medians.
_CLIP = 4.5  # For Gaussian weights, that is three deviations.
_EDGE_RANKS = np.array([4, 16, 64])  # Likewise for how deep the blur reaches.
_FLAT_KURTOSIS = 2.3  # The uniform law has 1.8, and a normal cut at two deviations 2.37.
_KURTOSIS_REACH = 18  # That of m Gaussian values stays above 3 − this / √m.
_EDGE_DENSITY = 0.15  # The least that a law so flat may have at its ends, over the uniform's.


def trace_of_training(step: TracedStep, features: Array) -> str | None:
    """What betrays the weights of an affine `step`, which reads `features` (..., inputs)."""
    assert step.weights
    weights, source = step.weights.values, step.inputs[0]
    if not weights.any():
        return None
    if edge_probability(weights) < _FALSE_ALARM:
        return "look uniform, but the ends of their range are blurred"
    if alignment_probability(weights, features) < _FALSE_ALARM:
        return "are aligned with the outputs of the layers before it"
    while source.inputs and not source.is_affine:
        source = source.inputs[-1]
    if source.biases and bias_probability(weights, source.biases.values) < _FALSE_ALARM:
        return f"are correlated with the biases of {source.where}"
    return None


def alignment_probability(weights: Array, features: Array) -> float:
    """The p-value of the share of the weights' squares that lies in the leading directions.

    For Gaussian weights that share has a beta law, and other laws come close to it.
    """
    width = weights.shape[-1]
    features = features.reshape(-1, width)
    features = features[np.random.default_rng(0).permutation(len(features))[:PROBE_ROWS]]
    if not 0 < (peak := np.abs(features).max()) < math.inf:
        return 1.0
    features = features / peak
    variances, vectors = np.linalg.eigh(features @ features.T)
    rank = min(np.count_nonzero(variances > 1e-9 * variances[-1]), width // 2, _DIRECTIONS[-1])
    if not rank:
        return 1.0
    directions = features.T @ (vectors / np.sqrt(np.abs(variances) + 1e-300))[:, ::-1][:, :rank]
    counts = np.unique(np.minimum(_DIRECTIONS, rank))
    taps = weights.reshape(len(weights), -1, width) / np.abs(weights).max()
    # Neighbouring positions have similar features, so training moves a window's taps alike.
    matrices = [taps.reshape(-1, width), taps.sum(axis=1)] if taps.shape[1] > 1 else [taps[:, 0]]
    probabilities = []
    for matrix in filter(np.any, matrices):
        limit = _CLIP * np.median(np.abs(matrix[matrix != 0]))
        clipped, rows = matrix.clip(-limit, limit), len(matrix)
        shares = np.square(clipped @ directions).sum(axis=0).cumsum() / np.square(clipped).sum()
        rest = np.maximum(1 - shares[counts - 1], 0)
        others = rows * (width - counts)
        by_signs = 0.5**others  # Weights of ±1 can lie wholly in those directions this often.
        probabilities.extend(special.betainc(others / 2, rows * counts / 2, rest) + by_signs)
    return float(min(probabilities) * len(probabilities))


def bias_probability(weights: Array, biases: Array) -> float:
    """The p-value of their alignment, and of the rank correlation of their sizes."""
    if weights.shape[-1] % len(biases) or not np.ptp(biases):
        return 1.0
    by_unit = weights.reshape(len(weights), -1, len(biases))  # Flatten makes taps of positions.
    sizes = np.abs(biases), np.abs(by_unit).sum(axis=(0, 1))
    correlation = scipy.stats.spearmanr(*sizes).statistic if all(map(np.ptp, sizes)) else 0.0
    by_rank = special.ndtr(-correlation * math.sqrt(len(biases) - 1))
    return 2 * min(float(by_rank), alignment_probability(by_unit, biases))


def edge_probability(weights: Array) -> float:
    """The p-value of the gaps between the largest sizes, if the weights look uniform at all.

    Among m uniform values, the gap from the largest down k places is beta(k, m − k) of the range.
    """
    sizes, count = np.abs(weights.ravel()) / np.abs(weights).max(), weights.size
    squares = np.square(sizes)
    kurtosis = np.square(squares).mean() / squares.mean() ** 2
    if kurtosis >= min(_FLAT_KURTOSIS, 3 - _KURTOSIS_REACH / math.sqrt(count)):
        return 1.0
    ranks = _EDGE_RANKS  # A kurtosis is at least 1, so there are more weights than these.
    largest = np.partition(sizes, count - 1 - ranks)[count - 1 - ranks]
    # A cut normal is the thinner at its ends, the higher its kurtosis. This stays below that.
    density = np.clip(1 - 2 * (kurtosis + 4 / math.sqrt(count) - 1.8), _EDGE_DENSITY, 1)
    gaps = density * np.maximum(1 - largest - resolution(weights), 0)
    return float(special.betainc(count - ranks, ranks, 1 - gaps).min() * len(ranks))
