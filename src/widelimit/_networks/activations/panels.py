"""Composite Gauss rules for normal variables, each with panel edges of its own."""

import dataclasses
import functools
import math

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import NDArray

from widelimit._support.checks import Array

MAX_LEVEL = 4
gauss = functools.cache(legendre.leggauss)  # From an order to nodes and weights on [−1, 1].


@dataclasses.dataclass(frozen=True)
class Quadrature:
    """Nodes and weights as (panels, order). Each variable's panels are consecutive."""

    nodes: Array
    weights: Array
    variable: NDArray[np.intp]  # The variable that each panel belongs to.

    def mean(self, values: Array) -> Array:
        """The expectation for each variable, from `values` at the nodes."""
        panel_sums = np.einsum("ij,ij->i", self.weights, values)
        return np.asarray(np.bincount(self.variable, panel_sums), float)


@functools.cache
def lobatto(order: int) -> tuple[Array, Array]:
    """Has a node at each end, to detect kinks there; just inside, in case f jumps at it."""
    polynomial = legendre.Legendre.basis(order - 1)
    nodes = np.concatenate([[-1], polynomial.deriv().roots(), [1]])
    weights = 2 / (order * (order - 1) * polynomial(nodes) ** 2)
    return nodes.clip(-1 + 1e-12, 1 - 1e-12), weights


@functools.cache
def even_edges(width: float, level: int, reach: float = 8.5, margin: float = 0.0) -> Array:
    """Edges for a standard normal. Each `level` halves the panels and reaches further out."""
    reach = reach * (1 + 0.75 * level) + margin
    return np.linspace(-reach, reach, 2 * math.ceil(reach * 2**level / width) + 1)


@functools.lru_cache(maxsize=64)
def refined(breakpoints: tuple[float, ...], level: int) -> Array:
    """`breakpoints`, and with each level more of them towards 0."""
    extra = 2.0 ** np.arange(-3 * level, 7) if level else np.empty(0)
    return np.unique(np.concatenate([breakpoints, extra, -extra]))


def normal_rule(
    mean: Array | float,
    deviation: Array,
    edges: Array,
    breakpoints: Array,
    panel: tuple[Array, Array],
) -> Quadrature:
    """A rule for each N(mean, deviation²), split at standardised `edges` and at `breakpoints`."""
    mean = np.broadcast_to(mean, deviation.shape)[:, None]
    # With deviation 0, every panel would be empty. The floor is far below every tolerance.
    deviation = np.maximum(deviation[:, None], 1e-13 * np.abs(mean) + 1e-250)
    even = mean + deviation * edges
    cuts = np.concatenate([even, np.minimum(np.maximum(breakpoints, even[:, :1]), even[:, -1:])], 1)
    cuts.sort()
    variable, place = np.nonzero(cuts[:, 1:] > cuts[:, :-1])
    start = cuts[variable, place, None]
    length = cuts[variable, place + 1, None] - start
    unit_nodes, unit_weights = panel
    nodes = start + length * ((unit_nodes + 1) / 2)
    weights = np.exp(-0.5 * ((nodes - mean[variable]) / deviation[variable]) ** 2)
    weights *= length / deviation[variable] * unit_weights
    weights /= np.bincount(variable, weights.sum(axis=1))[variable, None]
    return Quadrature(nodes, weights, variable)
