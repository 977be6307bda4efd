"""Fourth moments of one neuron's features s = σ(g), for g ~ N(0, covariance)."""

import math

import numpy as np

from widelimit._networks.activations import Activation, activation, moment_matrix, second_moment
from widelimit._networks.activations.derived import Square
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.parallel import checkpoint


def norm_fourth_moment(f: Activation, covariance: Array, mass: Array, unit: float) -> float:
    """E|s/unit|⁴, where |s|² = Σ massᵢ sᵢ²."""
    sine, cosine, frequency = getattr(f, "wave", (0, 0, 0))
    if abs(frequency) * math.sqrt(covariance.diagonal().max()) > 1:
        # Quadrature cannot follow many periods, but a wave's square is a constant plus a wave.
        level, phase = ((sine / unit) ** 2 + (cosine / unit) ** 2) / 2, math.atan2(sine, cosine)
        wave = activation("cos", a=level, b=2 * frequency, c=-2 * phase)
        mean, flat = mass @ second_moment(f, covariance.diagonal()) / unit**2, level * mass.sum()
        return float(mass @ moment_matrix(wave, covariance) @ mass + flat * (2 * mean - flat))
    return float(mass @ moment_matrix(Square(f, unit), covariance) @ mass)


def weighted_outer_moment(slopes: tuple[float, float], covariance: Array, mass: Array) -> Array:
    """E[|s|² ssᵀ] for a positively homogeneous σ, where sᵢ carries the factor √massᵢ.

    For standard normals with correlations a = ρ(x,y), b = ρ(x,z) and c = ρ(y,z),

        4π E[x₊² y₊ z₊] = (c + 2ab)(π/2 + asin a + asin b + asin c)
                          + (2b + ac)√(1−a²) + (2a + bc)√(1−b²) + (1 + a² + b²)√(1−c²).

    Each term is a product of a function of a, one of b and one of c, so the sum over the rows x
    takes two matrix products. The terms are grouped by how they change with the signs of x, y, z.
    """
    below, above = slopes
    deviation = np.sqrt(np.diagonal(covariance))
    inverse = ratio(1.0, deviation)
    rho = np.clip(covariance * inverse[:, None] * inverse, -1, 1)
    angle, cosine = np.arcsin(rho), np.sqrt((1 - rho) * (1 + rho))
    size = deviation * np.sqrt(mass)
    weight = size**2

    checkpoint()
    scaled = size[:, None] * rho
    products = scaled.T @ scaled
    linear = weight.sum() * rho + 2 * products
    squares = np.diagonal(products) + weight.sum() / 2
    even = angle * linear + (squares[:, None] + squares) * cosine
    checkpoint()
    mixed = 2 * ((rho * angle + cosine) * size) @ scaled
    checkpoint()
    mixed += rho * ((angle + rho * cosine) @ weight)[:, None]

    total = (above + below) ** 2 * math.pi / 2 * linear + (above - below) ** 2 * even
    total *= above**2 + below**2
    total += (above**2 - below**2) ** 2 * (mixed + mixed.T)
    return total * size[:, None] * (size / (4 * math.pi))
