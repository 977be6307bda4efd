"""Dropout, normalisation, and the learned gains that follow it."""

import dataclasses

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal, DiagonalPass, Wide
from widelimit._limit.kernels.rule import KernelRule, Tables
from widelimit._limit.kernels.rules.affine import AffineMap, Gains
from widelimit._networks import layers
from widelimit._networks.activations import Tile
from widelimit._networks.graph import Graph, Node
from widelimit._networks.graph.patterns import activation_after_gain, gain_is_approximate
from widelimit._support.floats import ratio


@dataclasses.dataclass(frozen=True)
class Mask(KernelRule):
    """Dropout, with a mask of its own for each row and position (Schoenholz et al., 2017).

    A mask has mean 1 and mean square 1 / (1 − rate). So variances grow, and covariances stay.
    """

    rate: float

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        return inputs[0].moments / (1 - self.rate), ()

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        (tile,) = tiles
        for values in tile.arrays:
            values *= 1 - self.rate
        tile.gap += self.rate
        return tile

    def update_own(self, tables: Tables, *tiles: Tile) -> Tile:
        """A position with itself has one mask, so its correlation stays 1."""
        (tile,) = tiles
        diagonals = [np.einsum("ipp->ip", each) for each in tile.arrays if each.size]  # Views.
        before = [each.copy() for each in diagonals]
        self.update_pairs(tables, tables, tile)
        for diagonal, values in zip(diagonals, before, strict=True):
            diagonal[...] = values
        return tile


@dataclasses.dataclass(frozen=True)
class Normalise(KernelRule):
    """Over infinitely many centred channels, the mean is 0 and the variance is K's diagonal."""

    layer: layers.LayerNorm

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        variance = inputs[0].variance
        # With no eps, stand-ins would be scaled up to 1.
        variance = variance * ~state.is_blank(self, variance)
        if self.layer.over == "channels_and_space":
            variance = variance.mean(axis=0)
        return ratio(inputs[0].moments, variance + self.layer.eps), ()

    def update_pairs(self, left: Tables, right: Tables, *tiles: Tile) -> Tile:
        return tiles[0]


@dataclasses.dataclass(frozen=True)
class Rescale(AffineMap):
    """A gain and a shift for each channel. Unlike a sum over weights, they keep a signal's law.

    The gains' term takes the gradient to be independent of the signal that they multiply. That is
    `approximate` if the gradient has come through an activation of that signal.
    """

    approximate: bool = False

    def update_diagonal(self, state: DiagonalPass, *inputs: Diagonal) -> tuple[Wide, Tables]:
        moments, tables = super().update_diagonal(state, *inputs)
        if self.approximate:
            share = ratio(inputs[0].variance.sum(axis=0), moments[1].sum(axis=0))
            state.errors.gain = max(state.errors.gain, float(share.max()))
        return moments, tables


def settle_gains(node_rules: list[list[KernelRule]], graph: Graph[Node]) -> None:
    """Makes the NTK's term for a gain g before an activation f exact, or marks it as approximate.

    The derivative of f(g u) by g is u f′(g u). If f is positively homogeneous that is f(g u) / g,
    so the term is the NNGP after the activation, over g².
    """
    for index, rules in enumerate(node_rules):
        match rules:
            case [Rescale() as rule] if reader := activation_after_gain(graph, index):
                rules[0] = dataclasses.replace(rule, gains=Gains(0.0, rule.gains.biases))
                node_rules[reader].append(Rescale(1.0, 0.0, Gains(1 / rule.weight_variance, 0.0)))
            case [Rescale() as rule] if gain_is_approximate(graph, index):
                rules[0] = dataclasses.replace(rule, approximate=True)
