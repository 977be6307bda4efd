"""Activations from users' functions, which are checked before they are trusted."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations.base import Activation, DiagonalMoments, graded_breakpoints
from widelimit._networks.activations.base_integrated import IntegratedActivation
from widelimit._networks.activations.callbacks import can_trace, in_numpy, jax_like_numpy
from widelimit._support import checks
from widelimit._support.arrays import is_foreign, like
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, InputError

Function: TypeAlias = Callable[[Array], Any]

# Symmetric about 0, and irregular, so that no point lands on a round kink.
_PROBE = np.geomspace(1.01e-3, 6.1, 200)
_PROBE = np.concatenate([-_PROBE[::-1], _PROBE])
# Sixth-order differences: the weights of the offsets −3…3, and of 0…6.
_CENTRED = np.array([-1, 9, -45, 0, 45, -9, 1]) / 60
_ONE_SIDED = np.array([-147, 360, -450, 400, -225, 72, -10]) / 60
_STEPS = (2.0**-8, 2.0**-11, 2.0**-14, 2.0**-17)


@dataclasses.dataclass(frozen=True, repr=False)
class Custom(IntegratedActivation):
    name = "custom"
    function: Function
    slope: Function | None = None
    lipschitz: float | None = None
    kinks: tuple[float, ...] = ()

    def __call__(self, z: Array) -> Array:
        if is_foreign(z):
            traces = can_trace(self.function, z)
            return like(self.function(z), z) if traces else in_numpy(z, self, self.derivative)
        return _evaluate(self.function, z, "f")

    def derivative(self, z: Array) -> Array:
        if can_trace(self.function, z):
            return sys.modules["jax"].grad(lambda z: self(z).sum())(z)
        if is_foreign(z):
            return in_numpy(z, self.derivative, None)
        if self.slope is not None:
            return _evaluate(self.slope, z, "derivative")
        return self.difference(np.asarray(z, dtype=float))

    def difference(self, z: Array, step: float | None = None) -> Array:
        """f′ by finite differences: centred, or one-sided so as not to cross a kink or 0."""
        if step is None:
            step, _ = self.best_step
        kinks = np.array([0.0, *self.kinks])
        from_kink = z - kinks[np.abs(z[..., None] - kinks).argmin(axis=-1)]
        steps = np.copysign(step * np.maximum(1, np.abs(z) / 64), from_kink)
        centred = np.abs(from_kink) > 3 * np.abs(steps)
        here, total = self(z), np.zeros(z.shape)
        for place in range(7):
            rise = self(z + steps * np.where(centred, place - 3, place)) - here
            total += np.where(centred, _CENTRED[place], _ONE_SIDED[place]) * rise
        return total / steps

    @functools.cached_property
    def best_step(self) -> tuple[float, float]:
        """The step that best agrees with its half, and their relative disagreement."""
        errors = []
        for step in _STEPS:
            coarse, fine = self.difference(_PROBE, step), self.difference(_PROBE, step / 2)
            errors.append(np.linalg.norm(coarse - fine) / (np.linalg.norm(fine) or 1))
        return _STEPS[np.argmin(errors)], float(min(errors))

    @functools.cached_property
    def odd(self) -> bool:
        values = self(_PROBE)
        near = np.array_equal(values, -values[::-1]) and not self(np.zeros(1)).any()
        far = np.geomspace(6, 1e6, 50)  # f may be odd on the probe and not for larger |z|.
        with np.errstate(all="ignore"), jax_like_numpy():
            return near and np.array_equal(self.function(-far), -self.function(far))

    @functools.cached_property
    def breakpoints(self) -> tuple[float, ...]:
        return graded_breakpoints(self.kinks, steps=20)  # f may vary even at |z| = 1e11.

    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        moments = super().diagonal_moments(variance, tangent)
        if tangent and self.slope is None:  # The NTK's tolerance is ten times the NNGP's.
            _, disagreement = self.best_step
            return dataclasses.replace(moments, error=max(moments.error, disagreement / 10))
        return moments

    def __hash__(self) -> int:
        return hash(self.kinks)  # A callable object need not be hashable.

    def __str__(self) -> str:
        return f"custom({getattr(self.function, '__name__', type(self.function).__name__)})"


def _evaluate(function: Function, z: Array, name: str) -> Array:
    points = np.array(z, dtype=float).reshape(-1)  # A copy, since the function may work in place.
    try:
        with np.errstate(all="ignore"), jax_like_numpy():  # np.where's unused side may overflow.
            values = np.asarray(function(points))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The activation's {name} fails on a NumPy array ({error}). "
            "Write it with NumPy functions, or wrap it in np.vectorize."
        ) from error
    if values.shape != points.shape or values.dtype.kind not in "biuf":
        raise InputError(
            f"The activation's {name} must return a real array shaped like its argument, "
            f"{points.shape}; it returned {values.dtype} of shape {values.shape}."
        )
    if not np.isfinite(values).all():
        place = np.flatnonzero(~np.isfinite(values))[0]
        raise FloatRangeError(
            f"The activation's {name} is {values[place]} at z = {np.ravel(z)[place]:.6g}. "
            "It must be finite for every real number that the network can reach."
        )
    return values.astype(float, copy=False).reshape(np.shape(z))


def custom_activation(
    f: Function,
    derivative: Function | None = None,
    lipschitz: float | None = None,
    kinks: Iterable[float] = (),
) -> Activation:
    """An activation from any function of NumPy arrays.

    Parameters
    ----------
    f
        Acts on each entry of an array, and is finite everywhere.
    derivative
        f′, for the NTK. Without it, finite differences are used.
    lipschitz
        A bound on |f′|. The proven bounds need it.
    kinks
        The points where f or one of its derivatives jumps. If one is left out, quadrature
        cannot converge, and results come with an `AccuracyWarning`.
    """
    if not callable(f) or not (derivative is None or callable(derivative)):
        raise InputError(
            "f and derivative must be functions. For a built-in, use activation(name)."
        )
    if lipschitz is not None:
        lipschitz = checks.real(lipschitz, "lipschitz", minimum=0)
    points = np.unique(checks.finite_array(list(kinks) if np.iterable(kinks) else kinks, "kinks"))
    custom = Custom(f, derivative, lipschitz, tuple(points.tolist()))

    values = custom(_PROBE)
    if not np.allclose(custom(_PROBE[7::3]), values[7::3], rtol=1e-6, atol=1e-12):
        raise InputError("f must be a fixed function that acts on each entry of an array alone.")
    steepest = np.abs(np.diff(values) / np.diff(_PROBE)).max()
    if lipschitz is not None and steepest > lipschitz * (1 + 1e-6):
        raise InputError(
            f"lipschitz is {lipschitz:g}, but f has a slope of at least {steepest:.6g}. "
            "Give a bound on |f′|, or leave it out."
        )
    if derivative is not None:
        found = custom.difference(_PROBE)
        wrong = np.abs(custom.derivative(_PROBE) - found) > 1e-3 * steepest
        if wrong.mean() > 0.02:  # A few points may lie beside an undeclared kink.
            raise InputError(
                f"derivative is not the derivative of f: see z = {_PROBE[wrong][0]:.4g}, where f "
                f"has slope {found[wrong][0]:.6g}. Correct it, or leave it out."
            )
    return custom
