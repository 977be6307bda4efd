"""Checks the sup-norm bound by simulation, on the segment (1, t) with |t| ≤ 1 and on a square.

Networks with explicit weights are coupled with their limit on a fine grid, as F = √A·z and
G = √K·z. The cost of any coupling lies above the true distance, so a bound that covers this cost
is confirmed on that grid. The two steps of the proof are checked as well:

- "Morrey": the formula, fed with the coupling's measured L² cost, still covers its sup cost;
- "Jacobian": Dₚ covers the measured Lᵖ norm of the network's Jacobian, at p = 4.

Run with: python benchmarks/sup_norm.py
"""

import itertools
import math
import sys

import numpy as np
import threadpoolctl

import widelimit as wl
from widelimit._distance.bounds.sup_norm import from_mean_square, log_jacobian_norms

SEGMENT, SQUARE = ([1, -1], [1, 1]), ([-1, -1], [1, 1])
CASES = [
    ("relu", 2, [16], SEGMENT),
    ("relu", 2, [256], SEGMENT),
    ("relu", 2, [65536], SEGMENT),
    ("relu", 2, [256, 256], SEGMENT),
    ("tanh", 1, [256], SEGMENT),
    ("sin", 9, [256], SEGMENT),
    ("relu", 2, [256], SQUARE),
]


def square_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0)) @ vectors.T


def simulate(net, low, high, draws, rng):
    """For each network: the coupling's squared sup and L² costs, and the mean of |∇F|⁴."""
    moving = np.not_equal(low, high)
    count = 101 if moving.sum() == 1 else 13
    sides = (np.linspace(a, b, count) if a < b else [a] for a, b in zip(low, high, strict=True))
    x = np.array(list(itertools.product(*sides)))
    limit = square_root(wl.nngp(net, x))
    rows = []
    for _ in range(draws):
        values, slopes = x, np.eye(len(low))[moving, None, :]
        for width in net.hidden:
            fan_in = values.shape[1]
            weights = rng.normal(0, math.sqrt(net.weight_variance / fan_in), (fan_in, width))
            before = values @ weights
            values = net.activation(before)
            slopes = net.activation.derivative(before) * (slopes @ weights)
        scale = net.weight_variance / net.hidden[-1]
        gaps = (square_root(scale * values @ values.T) - limit) @ rng.normal(size=(len(x), 32))
        gradients = slopes @ rng.normal(0, math.sqrt(scale), (net.hidden[-1], 32))
        fourth = ((gradients**2).sum(axis=0) ** 2).mean()
        rows.append([(gaps**2).max(axis=0).mean(), (gaps**2).mean(), fourth])
    return np.array(rows)


def main():
    rng, holds = np.random.default_rng(0), True
    print("| Network | Box | Sup cost | Morrey | Bound | Jacobian | D₄ |\n" + "|---" * 7 + "|")
    for name, weight_variance, hidden, (low, high) in CASES:
        net = wl.MLP(hidden, activation=name, weight_variance=weight_variance)
        draws = simulate(net, low, high, 200 if hidden[0] < 1000 else 30, rng)
        sup, mean_square, fourth = draws.mean(axis=0)
        error = draws[:, 0].std(ddof=1) / math.sqrt(len(draws)) / (2 * math.sqrt(sup))
        found = wl.sup_norm_bound(net, low, high)
        shape = net, len(low), found.dimension
        morrey = math.exp(
            from_mean_square(*shape, math.dist(low, high), math.log(mean_square) / 2)[0]
        )
        ceiling = math.exp(log_jacobian_norms(*shape, np.array([2.0, 4.0]))[1])
        holds &= math.sqrt(sup) <= morrey <= found.value and fourth**0.25 <= ceiling
        print(
            f"| {name}, {len(hidden)} × {hidden[0]} | {('segment', 'square')[found.dimension - 1]} "
            f"| {math.sqrt(sup):.4f} ± {error:.4f} | {morrey:.3g} | {found.value:.3g} "
            f"| {fourth**0.25:.3g} | {ceiling:.3g} |"
        )
    return 0 if holds else 1


if __name__ == "__main__":
    with threadpoolctl.threadpool_limits(1):  # The matrices are too small to share.
        sys.exit(main())
