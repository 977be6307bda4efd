"""Pre-activations that are exactly 0, as where zero biases meet blank pixels.

At a kink, widelimit takes the slope that PyTorch takes, and neural-tangents takes the mean of the
two slopes. That shows in the NTK of the standard parameterization, where such a point has a
gradient.
"""

import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from widelimit._limit.kernels.diagonal import Diagonal
from widelimit._limit.kernels.rule import KernelRule
from widelimit._limit.kernels.rules import kernel_rules
from widelimit._limit.kernels.rules.activation import Activate
from widelimit._networks import layers
from widelimit._networks.activations import DiagonalMoments, Tile
from widelimit._networks.graph import Node
from widelimit._support.arrays import Tensor, is_jax, namespace
from widelimit._support.checks import Array, Flags
from widelimit._support.floats import ratio


class Nonlinearity(layers.Nonlinearity):
    """One whose kernels follow neural-tangents at 0. Messages call a layer by its class's name."""

    _takes_mean_slope = True


class _ActivateWithMeanSlope(Activate):
    treats_zeros_apart = True  # A user's activation does not declare its kinks.

    def slope_at_zero(self, old: Diagonal, found: DiagonalMoments) -> tuple[Any, float]:
        """The square of the mean slope is E f′(u) f′(v) for independent u and v."""
        count = old.variance.size
        table = np.moveaxis(found.table, 1, 2).reshape(count, found.table.shape[1], 1).copy()
        tile = Tile(np.zeros((count, 1, 1)), np.ones((count, 1, 1)), np.ones((count, 1, 1)))
        self.activation.map_correlations(tile, table, table)
        dual_slope = tile.tangent.reshape(old.variance.shape)
        return dual_slope * ratio(found.mean_square, old.variance), 1.0


@kernel_rules.register
def _(op: Nonlinearity, node: Node) -> list[KernelRule]:
    return [_ActivateWithMeanSlope(op.activation)]


# Which entries of each activation's input were exactly 0 before the parameters moved, by the number
# of the activation, and the count of those that this forward pass has reached.
_zeros = contextvars.ContextVar[tuple[dict[int, Flags], Iterator[int]]]("zeros")


def with_mean_slopes(function: Callable[[list[Array]], Array]) -> Callable[[list[Array]], Array]:
    """For finite differences of a finite network around the parameters of the first call."""
    masks: dict[int, Flags] = {}

    def call(parameters: list[Array]) -> Array:
        context = contextvars.copy_context()
        context.run(_zeros.set, (masks, itertools.count()))
        return context.run(function, parameters)

    return call


def activated(f: Callable[[Tensor], Tensor], x: Tensor, slopes: Any) -> Tensor:
    """f(x). Within `with_mean_slopes`, entries that started at 0 move with the mean slope.

    So they do in JAX, if f has two `slopes`: its `minimum` and `maximum` share a tie.
    """
    if slopes and is_jax(x):
        return slopes[0] * namespace(x).minimum(x, 0) + slopes[1] * namespace(x).maximum(x, 0)
    values = f(x)
    if state := _zeros.get(None):
        masks, numbers = state
        if (number := next(numbers)) not in masks:
            masks[number] = x == 0
        elif masks[number].any():
            return np.where(masks[number], f(0 * x) + (values - f(-x)) / 2, values)
    return values
