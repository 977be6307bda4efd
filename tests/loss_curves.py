"""Trainings that cost nothing, and whose best rate is known."""

import math

import numpy as np

# Of d, the logarithm of the rate over the best rate. The fit has none of them exactly.
SHAPES = {
    "smooth": lambda d: 1 + 0.1 * d**2,
    "lopsided": lambda d: 1 + 0.15 * (math.exp(2 * d) - 1 - 2 * d),
    "kinked": lambda d: 1 + (0.6 * d if d > 0 else -0.2 * d),
    "levelling": lambda d: 2.3 - 2 * math.exp(-(d**2) / (1 if d > 0 else 8)),
    "cliff": lambda d: 1 - 0.3 * d if d <= 0 else math.nan,
    "ledge": lambda d: 2.3 - 2 * math.exp(0.4 * d) if d <= 0 else 2.3,
}


def best_rate(width, factor=0.01, exponent=-1.0):
    return factor * (width / 128) ** exponent


def train(width, rate, *, shape="smooth", noise=0.02, shift=0.0, factor=0.01, exponent=-1.0):
    """A seed scales the whole curve, `shift`s it, and gives each rate a `noise` of its own."""
    level, moved = np.random.standard_normal(2)  # noqa: NPY002
    own = np.random.default_rng([np.random.randint(2**31), *rate.as_integer_ratio()])  # noqa: NPY002
    d = math.log(rate / best_rate(width, factor, exponent)) + shift * moved
    return SHAPES[shape](d) * math.exp(noise * (level + own.standard_normal()))
