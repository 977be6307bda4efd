"""Activations with closed forms that have no name in `activation`. `widelimit.compat` offers them.

Most of the formulas are listed in Han et al. (2022).
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.polynomial import hermite_e
from numpy.typing import NDArray

from widelimit._networks.activations.base import DiagonalMoments, graded_breakpoints
from widelimit._networks.activations.base_closed_form import ClosedFormActivation, MomentAndSlope
from widelimit._networks.activations.callbacks import jax_like_numpy
from widelimit._networks.activations.closed_forms import _outer
from widelimit._networks.activations.custom import Custom, Function
from widelimit._networks.activations.differences import differenced_slopes
from widelimit._networks.activations.homogeneous import Homogeneous
from widelimit._networks.activations.tile import Tile
from widelimit._support import checks
from widelimit._support.arrays import is_foreign, namespace, positive_part, step
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import InputError, NotCoveredError, warn_accuracy

# E f(u) f(v), or E f′(u) f′(v), from the covariance and the two variances.
Moment: TypeAlias = Callable[[Any, Any, Any], Any]

_SLOPE_ERROR = 1e-6  # Finite differences with a larger relative error give a warning.


@dataclasses.dataclass(frozen=True, repr=False)
class TwoSlopes(Homogeneous):
    """f(z) = a·z below 0, and b·z above."""

    name = "ab_relu"
    a: float
    b: float

    def __call__(self, z: Array) -> Array:
        return self.derivative(z) * z + 0.0  # The sum turns −0.0 into 0.0.

    @property
    def slopes(self) -> tuple[float, float]:
        return self.a, self.b


@dataclasses.dataclass(frozen=True, repr=False)
class Polynomial(ClosedFormActivation):
    """f(z) = Σ coefficients[k]·zᵏ."""

    name = "polynomial"
    coefficients: tuple[float, ...]

    @functools.cached_property
    def series(self) -> Any:
        return np.polynomial.Polynomial(self.coefficients)

    def __call__(self, z: Array) -> Array:
        return _series_at(self.series, z)

    def derivative(self, z: Array) -> Array:
        return _series_at(self.series.deriv(), z)

    @property
    def odd(self) -> bool:
        return not any(self.coefficients[::2])

    def _expansion(self, deviation: Array) -> list[Array]:
        """The coefficients of z ↦ f(σz) in orthonormal Hermite polynomials: σᵏ E f⁽ᵏ⁾(σz) / √k!."""
        nodes, weights = hermite_e.hermegauss(len(self.coefficients))  # Exact at this degree.
        points, weights = deviation[..., None] * nodes, weights / weights.sum()
        return [
            deviation**k * (self.series.deriv(k)(points) @ weights) / math.sqrt(math.factorial(k))
            for k in range(len(self.coefficients))
        ]

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        """Mehler's series, which ends at the degree, by Horner's rule."""
        moment, slope = np.zeros((2, *tile.gap.shape))
        for term, term2 in zip(
            *(self._expansion(side)[::-1] for side in (left, right)), strict=True
        ):
            slope = slope * tile.correlation + moment
            moment = moment * tile.correlation + np.multiply(*_outer(term, term2))
        return moment, slope


def _series_at(series: Any, z: Array) -> Array:
    """Foreign arrays take Clenshaw's recurrence, which for plain powers is Horner's rule."""
    if not is_foreign(z):
        return series(z)
    hermite = isinstance(series, np.polynomial.HermiteE)
    total = previous = 0 * z
    for k, coefficient in reversed(list(enumerate(series.coef.tolist()))):
        total, previous = coefficient + z * total - hermite * (k + 1) * previous, total
    return total


@dataclasses.dataclass(frozen=True, repr=False)
class HermiteSeries(Polynomial):
    """f(z) = Σ coefficients[k]·Heₖ(z) / √k!. Written in powers of z, it would lose digits."""

    name = "hermite"

    @functools.cached_property
    def series(self) -> Any:
        return np.polynomial.HermiteE(
            [each / math.sqrt(math.factorial(k)) for k, each in enumerate(self.coefficients)]
        )


@dataclasses.dataclass(frozen=True, repr=False)
class RectifiedMonomial(ClosedFormActivation):
    """f(z) = z^degree from 0 on, and 0 below. The step's derivative is taken as 0."""

    name = "rectified_monomial"
    kinks = (0.0,)
    degree: int

    def __call__(self, z: Array) -> Array:
        return namespace(z).greater_equal(z, 0) * positive_part(z) ** self.degree

    def derivative(self, z: Array) -> Array:
        return self.degree * step(z) * positive_part(z) ** max(self.degree - 1, 0)

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        """(σσ′)ⁿ Jₙ(θ) / 2π (Cho and Saul, 2009), by Jₙ₊₁ = (2n + 1) cos θ Jₙ + n² sin² θ Jₙ₋₁."""
        left, right = _outer(left, right)
        cosine, sine = tile.correlation, np.sqrt(tile.gap * (2 - tile.gap))
        previous = np.arctan2(sine, -cosine)  # J₀ = π − θ
        if self.degree == 0:  # A point without variance is at 0, where the step is 1.
            constant = np.where(left > 0, 0.5, 1) * np.where(right > 0, 0.5, 1)
            moment = np.where((left > 0) & (right > 0), previous / (2 * math.pi), constant)
            return moment, np.zeros(moment.shape)
        current = sine + cosine * previous
        for n in range(1, self.degree):
            previous, current = current, (2 * n + 1) * cosine * current + (n * sine) ** 2 * previous
        scale = (left * right) ** self.degree / (2 * math.pi)
        return scale * current, scale * self.degree**2 * previous


@dataclasses.dataclass(frozen=True, repr=False)
class Gabor(ClosedFormActivation):
    """f(z) = exp(−z²) sin z."""

    name = "gabor"
    odd = True
    lipschitz = 1.0
    breakpoints = graded_breakpoints((), 0.5, steps=3)

    def __call__(self, z: Array) -> Array:
        xp = namespace(z)
        return xp.exp(-xp.square(z)) * xp.sin(z)

    def derivative(self, z: Array) -> Array:
        xp = namespace(z)
        return xp.exp(-xp.square(z)) * (xp.cos(z) - 2 * xp.sin(z) * z)

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        """The envelopes turn the covariance Σ into Σ (I + 2Σ)⁻¹, under which the sines are taken.

        With D = det(I + 2Σ) and s = 1 + tr Σ, the moment is exp((s/D − 1)/2) sinh(Σ₁₂/D) / √D.
        """
        left, right = _outer(left, right)
        both, s = left * right, 1 + left**2 + right**2
        determinant = 2 * s - 1 + 4 * both * (both * tile.gap * (2 - tile.gap))
        share, tilted = s / determinant, both * tile.correlation / determinant
        envelope = np.exp((share - 1) / 2) / np.sqrt(determinant)
        moment = envelope * np.sinh(tilted)
        from_sinh = envelope * np.cosh(tilted) * (1 / determinant + 8 * tilted**2)
        return moment, both * (from_sinh + 4 * tilted * (1 + share) * moment)


class _KernelOnly(ClosedFormActivation):
    """Base of the activations that are defined by their moments."""

    @property
    def is_zero(self) -> bool:
        return not self._parallel_moments(np.ones(1), np.ones(1))[0].any()

    def __call__(self, z: Array) -> Array:
        raise NotCoveredError(
            f"The activation {self} is known only by its kernel, so it has no finite network."
        )

    def derivative(self, z: Array) -> Array:
        raise NotCoveredError(f"The activation {self} has no derivative to evaluate.")


@dataclasses.dataclass(frozen=True, repr=False)
class ExpNormalized(_KernelOnly):
    """The kernel σσ′ exp(gamma·(ρ + shift)), which no function of z has (Shankar et al., 2020)."""

    name = "exp_normalized"
    gamma: float = 1.0
    shift: float = -1.0

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        both = np.multiply(*_outer(left, right))
        moment = both * np.exp(self.gamma * (tile.correlation + self.shift))
        return moment, self.gamma * moment


@dataclasses.dataclass(frozen=True, repr=False)
class GivenMoments(_KernelOnly):
    """An activation whose moments the user supplies.

    E f′(u) f′(v) is the derivative of E f(u) f(v) in the covariance, so without `slope_moment` it
    is found by finite differences.
    """

    name = "elementwise"
    function: Function | None
    moment: Moment
    slope_moment: Moment | None

    def __call__(self, z: Array) -> Array:
        return super().__call__(z) if self.function is None else Custom(self.function)(z)

    def __str__(self) -> str:
        return f"{self.name}({getattr(self.moment, '__name__', type(self.moment).__name__)})"

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        # The base class takes the diagonal's slopes without checking their error.
        if tangent and self.slope_moment is None:
            deviation = np.sqrt(variance).astype(float)
            self._parallel_moments(deviation, deviation, tangent=True)
        return super().diagonal_moments(variance, tangent)

    def moments(self, tile: Tile, left: Array, right: Array, with_slope: Flags) -> MomentAndSlope:
        left, right = _outer(left, right)
        rho = tile.correlation
        moment = _given(self.moment, rho, left, right)
        if self.slope_moment is not None:
            return moment, left * right * _given(self.slope_moment, rho, left, right)
        given = functools.partial(_given, self.moment)
        slope, error = differenced_slopes(given, tile, left, right, with_slope)
        if tile.tangent.size:
            worst, size = (np.abs(each * tile.tangent).max() for each in (error, slope))
            if worst > _SLOPE_ERROR * size:
                warn_accuracy(
                    f"The NTK of {self} takes finite differences of nngp_fn, which may be off by "
                    f"about {worst / max(size, worst):.0e}, relative. Give d_nngp_fn."
                )
        return moment, slope


def _given(moment: Moment, correlation: Array, deviation: Array, deviation2: Array) -> Array:
    variance, variance2 = deviation**2, deviation2**2
    # The root of the product is what formulas divide by, so their correlation stays within ±1.
    covariance = correlation * np.sqrt(variance * variance2)
    arguments = np.broadcast_arrays(covariance, variance, variance2)

    def checked(*place: Any) -> Any:
        checks.refuse_non_numbers(value := moment(*place), "The activation's moment")
        return value

    with np.errstate(all="ignore"), jax_like_numpy():
        try:
            values = np.array(checked(*map(np.array, arguments)), dtype=float)
        except (TypeError, ValueError):  # It was written for numbers, not for arrays.
            values = np.empty(0)
        if values.shape != covariance.shape:
            values = np.vectorize(checked, otypes=[float])(*arguments)
    if np.isnan(values).any():
        place = tuple(each[np.isnan(values)][0].item() for each in arguments)
        raise InputError(
            f"The activation's moment is NaN at (covariance, variance, variance) = {place}. It "
            "must be a number for all three, also at a variance of 0 and a correlation of ±1."
        )
    return values
