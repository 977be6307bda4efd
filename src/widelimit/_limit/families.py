"""Lets whatever needs a limit take a `TorchModel`, with inputs in the module's own layout.

This package cannot import that class, so it knows a model only by its method `_limit_network`.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._networks import Network
from widelimit._networks.graph import check_network
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.checks import Array

# The shape of one input to the module; for each entry of the network's input, its place in that
# one; and the names of the columns. None if both take the same. Fitted models store it.
Layout: TypeAlias = tuple[Shape, NDArray[np.intp], tuple[Any, ...]] | None


@runtime_checkable
class Model(Protocol):
    def _limit_network(self, x: Any) -> tuple[Network, Callable[[Array], Array]]:
        """The limit's network, and what takes inputs from the module's layout to that one's."""


def unwrapped(x: Any) -> Any:
    """The array, if `x` is a tuple of one positional argument."""
    is_alone = isinstance(x, tuple) and len(x) == 1
    return x[0] if is_alone and getattr(x[0], "ndim", 0) > 0 else x


def limit_of(net: Network | Model, x: ArrayLike | None = None) -> tuple[Network, Layout]:
    """A network is its own limit. Without `x`, a model must show the shape of its inputs."""
    if not isinstance(net, Model):
        check_network(net)
        return net, None
    limit, inputs = net._limit_network(x)
    if x is None:
        return limit, None
    shape = checks.inputs(unwrapped(x)).shape[1:]
    places = np.arange(math.prod(shape), dtype=float).reshape(1, *shape)
    if np.array_equal(moved := inputs(places), places) and unwrapped(x) is x:
        return limit, None
    return limit, (shape, moved[0].astype(np.intp), checks.column_names(unwrapped(x)))


def arranged(layout: Layout, x: Any, name: str = "x") -> Any:
    """`x` as the limit's network takes it."""
    if layout is None or x is None:
        return x
    x, (shape, places, columns) = unwrapped(x), layout
    checks.same_order(x, name, columns)
    x = checks.inputs_like(x, name, np.empty((0, *shape)))
    return x.reshape(len(x), -1).take(places, axis=1)
