"""The moments of the built-in activations that have no closed form.

Each is a sum over fixed nodes, so that `jit` can compile it. The nodes lie along a last axis.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from widelimit._networks.activations import integrated, logistic
from widelimit._networks.activations.panels import gauss
from widelimit._support.arrays import Tensor, like, namespace, special
from widelimit.differentiable._libraries import atan2, in_blocks
from widelimit.differentiable._moments import (
    Moments,
    blurred_determinant,
    blurred_step,
    gelu_moments,
    moments,
)
from widelimit.differentiable._normals import Normals, inverse, root

_SCALES = {32: 8, 64: 16}  # By the bits of the type. They give a sigmoid to 1e-7 and to 1e-11.
_ELU_NODES, _HARDTANH_NODES = 64, 256  # They give 1e-9 up to deviations of 1000, at any angle.
_FAR = 37.0  # Deviations, beyond which a normal density is 0 in float64.


def _summed(terms: Callable[[Any, Normals], Moments]) -> Callable[[Any, Normals], Moments]:
    """The sum of `terms` over their nodes, for a block of entries at a time."""

    @functools.wraps(terms)
    def rule(f: Any, u: Normals) -> Moments:
        def block(*entries: Tensor) -> Moments:
            moment, slope = terms(f, Normals(*entries))
            return u.xp.sum(moment, axis=-1), u.xp.sum(slope, axis=-1)

        arrays = [each for each in (u.c, u.p, u.q, u.is_same) if each is not None]
        entries = (u.xp.reshape(each, (-1, 1)) for each in u.xp.broadcast_arrays(*arrays))
        moment, slope = in_blocks(block, tuple(entries), cost=_SCALES[64] ** 2)
        return u.xp.reshape(moment, u.c.shape), u.xp.reshape(slope, u.c.shape)

    return rule


def _logistic(u: Normals) -> tuple[Tensor, Tensor, Tensor]:
    """Logistic noise is normal with a random variance. Its nodes for u and v, and their weights."""
    scales, weights = logistic.gauss_rule(_SCALES[u.xp.finfo(u.c.dtype).bits])
    s, t = np.meshgrid(scales**2, scales**2)
    return like(s.ravel(), u.c), like(t.ravel(), u.c), like(np.outer(weights, weights).ravel(), u.c)


@moments.register
@_summed
def _(f: integrated.Tanh, u: Normals) -> Moments:
    """tanh(z) is the mean sign of z after half of the logistic noise."""
    s, t, weights = _logistic(u)
    moment, slope = blurred_step(u, s / 4, t / 4)
    return weights * moment, weights * slope


@moments.register
@_summed
def _(f: integrated.Sigmoid, u: Normals) -> Moments:
    """sigmoid(z) is the chance that z is positive after logistic noise."""
    s, t, weights = _logistic(u)
    moment, slope = blurred_step(u, s, t)
    return weights * (1 + moment) / 4, weights * slope / 4


@moments.register
@_summed
def _(f: integrated.Softplus, u: Normals) -> Moments:
    """softplus(z) is the mean ReLU of z after logistic noise."""
    s, t, weights = _logistic(u)
    spread = u.xp.sqrt(blurred_determinant(u, s, t))
    slope = atan2(spread, -u.c) / (2 * math.pi)
    return weights * (spread / (2 * math.pi) + u.c * slope), weights * slope


@moments.register
@_summed
def _(f: integrated.Silu, u: Normals) -> Moments:
    """z sigmoid(z) is the mean of z Φ(z / √s) over the noise's variance s."""
    s, t, weights = _logistic(u)
    moment, slope = gelu_moments(u, s, t)
    return weights * moment, weights * slope


def _graded(u: Normals, count: int) -> tuple[Tensor, Tensor]:
    """Nodes and weights on (0, 1) that crowd towards 0, where an integrand may turn sharply."""
    nodes, weights = gauss(count)
    nodes = (nodes + 1) / 2
    return like(nodes**4, u.c), like(2 * nodes**3 * weights, u.c)


def _density(xp: Any, z: Tensor) -> Tensor:
    return xp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


@moments.register
@_summed
def _(f: integrated.Elu, u: Normals) -> Moments:
    """The nodes g are for u = √p g. Given g, v is normal, and E f(v) has a closed form."""
    xp, (nodes, weights) = u.xp, _graded(u, _ELU_NODES)
    g = 8.5 * xp.concat([-nodes, nodes])
    weights = 8.5 * xp.concat([weights, weights]) * _density(xp, g)

    mean, deviation = root(u.q) * u.correlation * g, root(u.q) * u.sine
    z = xp.clip(u.correlation * g / xp.where(u.is_parallel, 1e-12, u.sine), -_FAR, _FAR)
    positive, negative = special(z).ndtr(z), special(z).ndtr(-z)
    at_kink, decay = deviation * _density(xp, z), _mean_exp_below_zero(mean, deviation, z)

    # E (eᵛ − 1) 1{v < 0} cancels if v is small. Taylor's series then takes E vᵏ 1{v < 0}.
    first = mean * negative - at_kink
    second = mean * first + deviation**2 * negative
    third = mean * second + 2 * deviation**2 * first
    is_small = u.q < math.sqrt(xp.finfo(z.dtype).eps)
    below = xp.where(is_small, first + second / 2 + third / 6, decay - negative)
    of_v, slope_of_v = mean * positive + at_kink + f.alpha * below, positive + f.alpha * decay

    rise = f.alpha * xp.expm1(-root(u.p) * xp.abs(g))
    of_u, slope_of_u = xp.where(g > 0, root(u.p) * g, rise), xp.where(g > 0, 1.0, rise + f.alpha)
    slope = slope_of_u * slope_of_v
    return weights * xp.where(u.has_zero, u.c * slope, of_u * of_v), weights * slope


def _mean_exp_below_zero(mean: Tensor, deviation: Tensor, z: Tensor) -> Tensor:
    """E eᵛ 1{v < 0} = exp(mean + deviation² / 2) Φ(−w), with w = z + deviation.

    z is mean / deviation. That product loses w² roundings, so a large w takes the series
    φ(z) (1/w − 1/w³ + 3/w⁵), whose relative error is 15 / w⁶.
    """
    xp, w = namespace(z), z + deviation
    is_large = w > (15 / xp.finfo(z.dtype).eps) ** (1 / 8)
    small, reciprocal = xp.where(is_large, 0.0, w), 1 / xp.where(is_large, w, 1.0)
    exponent = xp.where(z < _FAR, mean, z * deviation) + deviation**2 / 2
    exact = xp.exp(xp.where(is_large, 0.0, exponent) + special(z).log_ndtr(-small))
    series = _density(xp, z) * reciprocal * (1 - reciprocal**2 + 3 * reciprocal**4)
    return xp.where(is_large, series, exact)


@moments.register
@_summed
def _(f: integrated.Hardtanh, u: Normals) -> Moments:
    """Taylor's formula in the covariance: E f E f + c E f′ E f′ + ∫₀ᶜ (c − t) E f″(u) f″(v) dt.

    f″ is a spike at each kink, so the integrand is a sum of four normal densities. The nodes are
    for the angle ψ, with t = ±√(pq) cos ψ.
    """
    xp, (nodes, weights) = u.xp, _graded(u, _HARDTANH_NODES)
    (mean, slope, kinks), (mean2, slope2, kinks2) = _clipped(f, u.p), _clipped(f, u.q)
    sign = xp.where(u.c < 0, like(-1, u.c), like(1, u.c))
    acute = atan2(u.sine, sign * u.correlation)
    angle = acute + (math.pi / 2 - acute) * nodes
    across, along = 2 * xp.sin(angle) ** 2, 1 + xp.cos(angle)

    def density(h: Tensor, k: Tensor) -> Tensor:
        """Less its peak, which cancels in the sum and would cost a large variance its digits."""
        exponent = (h - sign * k) ** 2 / across + sign * h * k / along
        return xp.expm1(-exponent) / (2 * math.pi)

    (low, high), (low2, high2) = kinks, kinks2
    spikes = density(low, low2) - density(low, high2) - density(high, low2) + density(high, high2)
    spikes = xp.where(u.has_zero, 0.0, sign * (math.pi / 2 - acute) * spikes)
    gap = u.difference(u.scale, sign * u.c, if_parallel=0.0)
    remainder = sign * (2 * u.scale * xp.sin(angle / 2) ** 2 - gap) * spikes  # (c − t) · spikes
    moment = mean * mean2 + u.c * slope * slope2 + remainder
    return weights * moment, weights * (slope * slope2 + spikes)


def _clipped(f: integrated.Hardtanh, variance: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """E f(u), E f′(u), and the two kinks in deviations of u."""
    xp, functions, deviation = namespace(variance), special(variance), root(variance)
    ends = like(f.low, variance), like(f.high, variance)
    kinks = [xp.where(deviation > 0, end * inverse(deviation), 1e30 * end) for end in ends]
    low, high = kinks = [xp.clip(kink, -_FAR, _FAR) for kink in kinks]
    # expm1 and erf keep the digits of differences between kinks that are close together.
    between = (xp.expm1(-(low**2) / 2) - xp.expm1(-(high**2) / 2)) / math.sqrt(2 * math.pi)
    mean = ends[0] * functions.ndtr(low) + ends[1] * functions.ndtr(-high) + deviation * between
    slope = (functions.erf(high / math.sqrt(2)) - functions.erf(low / math.sqrt(2))) / 2
    return mean, slope, kinks
