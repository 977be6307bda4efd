"""What an activation f does to the kernels: E f(u) f(v), and E f′(u) f′(v).

The second is the derivative of the first in the covariance (Price, 1958). The smooth activations
never divide by a variance, so their gradients are right at inputs of 0 too.
"""

import functools
import math
from typing import TypeAlias

import numpy as np

from widelimit._networks.activations import Activation, closed_forms, derived, homogeneous, unlisted
from widelimit._support.arrays import Tensor
from widelimit._support.errors import NotCoveredError
from widelimit.differentiable._libraries import atan2
from widelimit.differentiable._normals import Normals, root

Moments: TypeAlias = tuple[Tensor, Tensor]


@functools.singledispatch
def moments(f: Activation, u: Normals) -> Moments:
    """At a kink, a point that is exactly 0 has the mean of the two slopes."""
    raise not_built_in(f)


def not_built_in(f: Activation) -> NotCoveredError:
    return NotCoveredError(
        f"The activation {f} has no differentiable kernel. Take a built-in one, or use "
        "widelimit.nngp and widelimit.ntk, which have no gradients."
    )


def relu_moments(u: Normals) -> Moments:
    """(√(pq) sin θ + c (π − θ)) / 2π, and (π − θ) / 2π (Cho and Saul, 2009)."""
    both_positive = (math.pi - u.angle) / (2 * math.pi)
    return u.scale * u.sine / (2 * math.pi) + u.c * both_positive, both_positive


@moments.register
def _(f: homogeneous.Homogeneous, u: Normals) -> Moments:
    """With the slopes a and b, f(z) = a z + (b − a) relu(z)."""
    (a, b), (moment, slope) = f.slopes, relu_moments(u)
    return a * b * u.c + (b - a) ** 2 * moment, a * b + (b - a) ** 2 * slope


@moments.register
def _(f: homogeneous.Sign, u: Normals) -> Moments:
    """1 − 2θ / π. The derivative of a step is taken as 0."""
    return 1 - 2 / math.pi * u.angle, u.xp.zeros_like(u.c)


def blurred_step(u: Normals, s: Tensor, t: Tensor) -> Moments:
    """For erf(u / √2s) and erf(v / √2t), the signs of u and v after noise of variances s and t.

    With Δ = (p + s)(q + t) − c², they are (2/π) arctan(c / √Δ) and 2 / π√Δ (Williams, 1997).
    """
    spread = u.xp.sqrt(blurred_determinant(u, s, t))
    return 2 / math.pi * atan2(u.c, spread), 2 / math.pi / spread


def blurred_determinant(u: Normals, s: Tensor, t: Tensor) -> Tensor:
    return u.determinant + u.p * t + s * u.q + s * t


@moments.register
def _(f: closed_forms.Erf, u: Normals) -> Moments:
    """f(z) = a erf(bz) + c. `blurred_step` with s = t = 1 / 2b², but it holds at b = 0 too."""
    k = 2 * f.b**2
    spread = u.xp.sqrt(1 + k * (u.p + u.q) + k**2 * u.determinant)
    scale = 2 / math.pi * f.a**2
    return scale * atan2(k * u.c, spread) + f.c**2, scale * k / spread


def gelu_moments(u: Normals, s: Tensor, t: Tensor) -> Moments:
    """For u Φ(u / √s) and v Φ(v / √t), with Δ as in `blurred_step` (Tsuchida et al., 2021)."""
    determinant = blurred_determinant(u, s, t)
    spread, left, right = u.xp.sqrt(determinant), 1 / (u.p + s), 1 / (u.q + t)
    angle = atan2(spread, -u.c)
    moment = u.c * angle + (s * t * u.c**2 / spread + u.p * u.q * spread) * left * right
    slope = angle + u.c / spread * (s * left + t * right + s * t / determinant)
    return moment / (2 * math.pi), slope / (2 * math.pi)


@moments.register
def _(f: closed_forms.Gelu, u: Normals) -> Moments:
    return gelu_moments(u, 1.0, 1.0)


@moments.register
def _(f: closed_forms.Wave, u: Normals) -> Moments:
    """E sin(bu) sin(bv) = exp(−b² (p + q) / 2) sinh(b² c), and cosines have cosh."""
    xp, (sine, cosine, b) = u.xp, f.wave
    size = xp.where(u.c < 0, -u.c, u.c)  # Taking exp(b² |c|) out keeps both factors in range.
    gap = u.difference((u.p + u.q) / 2, size, if_parallel=(root(u.p) - root(u.q)) ** 2 / 2)
    envelope = xp.exp(-(b**2) * gap)
    half = -envelope * xp.expm1(-2 * b**2 * size) / 2
    sines, cosines = xp.where(u.c < 0, -half, half), envelope - half
    return sine**2 * sines + cosine**2 * cosines, b**2 * (sine**2 * cosines + cosine**2 * sines)


@moments.register
def _(f: closed_forms.Exp, u: Normals) -> Moments:
    """f(z) = a exp(bz), and u + v has the variance p + q + 2c."""
    moment = f.a**2 * u.xp.exp(f.b**2 * ((u.p + u.q) / 2 + u.c))
    return moment, f.b**2 * moment


@moments.register
def _(f: closed_forms.Gaussian, u: Normals) -> Moments:
    """f(z) = a exp(bz²) has the moment a² / √det(I − 2bΣ), for the covariance matrix Σ."""
    determinant = 1 - 2 * f.b * (u.p + u.q) + 4 * f.b**2 * u.determinant
    moment = f.a**2 / u.xp.sqrt(determinant)
    return moment, 4 * f.b**2 * u.c * moment / determinant


@moments.register
def _(f: derived._WithSlopeAtZero, u: Normals) -> Moments:
    return moments(f.of, u)


@moments.register
def _(f: unlisted.Polynomial, u: Normals) -> Moments:
    """Σₖ cᵏ E f⁽ᵏ⁾(u) E f⁽ᵏ⁾(v) / k!, which ends at the degree."""
    series, count = f.series.convert(kind=np.polynomial.Polynomial), len(f.coefficients)

    def mean(k: int, variance: Tensor) -> Tensor:  # E u²ʲ = (2j − 1)!! pʲ
        even = series.deriv(k).coef[::2].tolist()
        return sum(a * math.prod(range(1, 2 * j, 2)) * variance**j for j, a in enumerate(even))

    products = [mean(k, u.p) * mean(k, u.q) for k in range(count + 1)]
    moment = slope = u.xp.zeros_like(u.c)
    for k in reversed(range(count)):  # Horner's rule.
        moment = moment * u.c / (k + 1) + products[k]
        slope = slope * u.c / (k + 1) + products[k + 1]
    return moment, slope


@moments.register
def _(f: unlisted.RectifiedMonomial, u: Normals) -> Moments:
    """Mₙ₊₁ = (2n + 1) c Mₙ + n² (pq − c²) Mₙ₋₁, from the step's M₀ and ReLU's M₁."""
    current, previous = relu_moments(u)
    if f.degree == 0:  # The step is 1 at 0.
        at_zero = previous * u.xp.where(u.p > 0, 1, 2) * u.xp.where(u.q > 0, 1, 2)
        return at_zero, u.xp.zeros_like(u.c)
    for n in range(1, f.degree):
        previous, current = current, (2 * n + 1) * u.c * current + n**2 * u.determinant * previous
    return current, f.degree**2 * previous


@moments.register
def _(f: unlisted.Gabor, u: Normals) -> Moments:
    """With D = det(I + 2Σ) and s = 1 + p + q, it is exp((s/D − 1) / 2) sinh(c/D) / √D."""
    xp, determinant = u.xp, 1 + 2 * (u.p + u.q) + 4 * u.determinant
    share, tilted = (1 + u.p + u.q) / determinant, u.c / determinant
    envelope = xp.exp((share - 1) / 2) / xp.sqrt(determinant)
    moment = envelope * xp.sinh(tilted)
    from_sinh = envelope * xp.cosh(tilted) * (1 / determinant + 8 * tilted**2)
    return moment, from_sinh + 4 * tilted * (1 + share) * moment


@moments.register
def _(f: unlisted.ExpNormalized, u: Normals) -> Moments:
    """√(pq) exp(γ (ρ + shift))"""
    dual = u.xp.exp(f.gamma * (u.correlation + f.shift))
    return u.scale * dual, f.gamma * dual
