"""The pre-activations of two points, and what their rules share at the places without a slope."""

import functools
import math
from typing import Any

from widelimit._support.arrays import Tensor, detached, namespace
from widelimit.differentiable._libraries import atan2, computed_once

_ROUNDINGS = 8.0  # Of one layer, by which the correlation of equal inputs may miss 1.


def root(value: Tensor) -> Tensor:
    """The square root. Its slope at 0, which is infinite, is taken as 0.

    A subnormal number counts as 0, since the slope of its inverse root would overflow.
    """
    xp = namespace(value)
    is_positive = value >= xp.finfo(value.dtype).smallest_normal
    return xp.where(is_positive, xp.sqrt(xp.where(is_positive, value, 1.0)), 0.0)


def inverse(value: Tensor) -> Tensor:
    """1 / value, and 0 at 0."""
    xp = namespace(value)
    return xp.where(value > 0, 1 / xp.where(value > 0, value, 1.0), 0.0)


def with_value(value: Tensor, of: Tensor) -> Tensor:
    """`value`, with the gradient `of` another array."""
    return detached(value) + (of - detached(of))


class Normals:
    """Centred normals u and v, with the covariance c and the variances p and q.

    Rounding gives equal inputs a correlation just short of 1. An arc cosine magnifies that gap to
    its root, and a chaotic network without bound. So a gap of a few `roundings` counts as none.

    `is_same` marks where u and v are one variable, whatever the inputs and the settings.
    """

    def __init__(
        self, c: Tensor, p: Tensor, q: Tensor, is_same: Tensor = None, roundings: float = _ROUNDINGS
    ) -> None:
        self.xp: Any = namespace(c)
        xp, left, right = self.xp, root(p), root(q)
        self.p, self.q, self.scale, self.is_same = p, q, left * right, is_same
        # The gradient of an inverse deviation would overflow long before the kernels do.
        left, right = (xp.where(each > 0, each, math.inf) for each in (left, right))
        correlation = computed_once(c / left / right)
        self.is_parallel = xp.abs(correlation) > 1 - roundings * xp.finfo(c.dtype).eps
        self.correlation = xp.where(self.is_parallel, xp.round(correlation), correlation)
        self.c = with_value(xp.where(self.is_parallel, self.correlation * self.scale, c), of=c)

    @functools.cached_property
    def sine(self) -> Tensor:
        """Of the angle θ between u and v. A point without variance is at right angles to all."""
        return root((1 - self.correlation) * (1 + self.correlation))

    @functools.cached_property
    def angle(self) -> Tensor:
        """θ. It has a corner at parallel inputs, where its slope is taken as 0."""
        return atan2(self.sine, self.correlation)

    @functools.cached_property
    def determinant(self) -> Tensor:
        """p q − c²"""
        return self.difference(self.p * self.q, self.c**2, if_parallel=0.0)

    def difference(self, a: Tensor, b: Tensor, if_parallel: Tensor) -> Tensor:
        """a − b, for two terms that are equal if u is v. Large ones would leave only rounding, in
        the value and in its gradient."""
        found = with_value(self.xp.where(self.is_parallel, if_parallel, a - b), of=a - b)
        return found if self.is_same is None else self.xp.where(self.is_same, 0.0, found)

    @functools.cached_property
    def has_zero(self) -> Tensor:
        return self.scale == 0
