"""The activations of stax.

`do_stabilize`, `do_backprop` and `do_clip` guard against rounding errors that do not arise here.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from widelimit._networks import layers
from widelimit._networks.activations import Activation, activation, custom_activation, unlisted
from widelimit._networks.activations.custom import Function
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.compat._blocks import Extras, Leaf
from widelimit.compat._functions import Triple, triple

_HIGHEST_DEGREE = 64
_LIMITS = {"above": -1e50, "below": 1e50}  # As for the built-in activations' parameters.


@dataclasses.dataclass(frozen=True)
class _Approximated(Leaf):
    """An activation whose finite networks use another function than its kernels."""

    finite: Activation

    def apply(self, params: Any, x: Any, extras: Extras) -> Array:
        return self.finite(x)


def _layer(f: Activation) -> Triple:
    return triple(Leaf(f"The activation {f}", layers.Nonlinearity(f)))


def _degree(degree: Any) -> int:
    return checks.integer(degree, "degree", minimum=0, maximum=_HIGHEST_DEGREE)


def _single_term(degree: Any) -> tuple[float, ...]:
    return (0.0,) * _degree(degree) + (1.0,)


def Relu(do_stabilize: bool = False, *, do_backprop: bool = False) -> Triple:
    """max(x, 0)."""
    return _layer(activation("relu"))


def LeakyRelu(alpha: float, do_stabilize: bool = False, *, do_backprop: bool = False) -> Triple:
    """x above 0, and alpha·x below."""
    return _layer(activation("leaky_relu", slope=alpha))


def ABRelu(a: float, b: float, do_stabilize: bool = False, *, do_backprop: bool = False) -> Triple:
    """a·x below 0, and b·x above."""
    return _layer(
        unlisted.TwoSlopes(checks.real(a, "a", **_LIMITS), checks.real(b, "b", **_LIMITS))
    )


def Abs(do_stabilize: bool = False, *, do_backprop: bool = False) -> Triple:
    """|x|."""
    return _layer(activation("abs"))


def Sign() -> Triple:
    """The sign of x."""
    return _layer(activation("sign"))


def Erf(a: float = 1.0, b: float = 1.0, c: float = 0.0, *, do_backprop: bool = False) -> Triple:
    """a·erf(bx) + c."""
    return _layer(activation("erf", a=a, b=b, c=c))


def Sigmoid_like() -> Triple:
    """(erf(x / 2.402…) + 1) / 2, which is close to the logistic function."""
    return Erf(0.5, 1 / 2.4020563531719796, 0.5)


def Gelu(approximate: bool = False, *, do_backprop: bool = False) -> Triple:
    """x Φ(x). If `approximate`, `apply_fn` uses the formula with tanh; the kernels never do."""
    if approximate:
        return triple(_Approximated("Gelu", layers.Nonlinearity("gelu"), unlisted.TanhGelu()))
    return _layer(activation("gelu"))


def Sin(a: float = 1.0, b: float = 1.0, c: float = 0.0) -> Triple:
    """a·sin(bx + c)."""
    return _layer(activation("sin", a=a, b=b, c=c))


def Cos(a: float = 1.0, b: float = 1.0, c: float = 0.0) -> Triple:
    """a·cos(bx + c)."""
    return _layer(activation("cos", a=a, b=b, c=c))


def Rbf(gamma: float = 1.0) -> Triple:
    """√2 sin(√(2·gamma) x + π/4), whose kernel is exp(−gamma·E(u − v)²)."""
    return _layer(activation("rbf", gamma=gamma))


def Exp(a: float = 1, b: float = 1) -> Triple:
    """a·exp(bx)."""
    return _layer(activation("exp", a=a, b=b))


def Gaussian(a: float = 1, b: float = -1) -> Triple:
    """a·exp(bx²)."""
    return _layer(activation("gaussian", a=a, b=b))


def Gabor() -> Triple:
    """exp(−x²) sin x."""
    return _layer(unlisted.Gabor())


def Hermite(degree: int) -> Triple:
    """The Hermite polynomial of this degree that has mean square 1 under N(0, 1)."""
    return _layer(unlisted.HermiteSeries(_single_term(degree)))


def Monomial(degree: int) -> Triple:
    """x^degree."""
    return _layer(unlisted.Polynomial(_single_term(degree)))


def RectifiedMonomial(degree: int) -> Triple:
    """x^degree from 0 on, and 0 below."""
    return _layer(unlisted.RectifiedMonomial(_degree(degree)))


def Polynomial(coef: Sequence[float]) -> Triple:
    """Σ coef[k]·xᵏ."""
    checks.refuse_non_numbers(coef, "coef")
    values = checks.finite_array(coef, "coef")
    if values.ndim != 1 or not 1 <= len(values) <= _HIGHEST_DEGREE + 1:
        raise InputError(
            f"coef must be a list of 1 to {_HIGHEST_DEGREE + 1} numbers; got {coef!r}."
        )
    return _layer(unlisted.Polynomial(tuple(values.tolist())))


def ExpNormalized(gamma: float = 1, shift: float = -1, do_clip: bool = False) -> Triple:
    """The kernel σσ′ exp(gamma·(ρ + shift)). It has no finite network."""
    gamma, shift = checks.real(gamma, "gamma", minimum=0), checks.real(shift, "shift")
    return _layer(unlisted.ExpNormalized(gamma, shift))


def Elementwise(
    fn: Function | None = None,
    nngp_fn: unlisted.Moment | None = None,
    d_nngp_fn: unlisted.Moment | None = None,
) -> Triple:
    """The activation `fn`, with E fn(u) fn(v) = `nngp_fn`(covariance, variance, variance).

    `d_nngp_fn` is the same for the derivative of `fn`. Without it, finite differences of `nngp_fn`
    are taken. Without either, `fn` is integrated numerically.
    """
    if not all(each is None or callable(each) for each in (fn, nngp_fn, d_nngp_fn)):
        raise InputError("fn, nngp_fn and d_nngp_fn must be functions, or None.")
    if nngp_fn is not None:
        return _layer(unlisted.GivenMoments(fn, nngp_fn, d_nngp_fn))
    if fn is None or d_nngp_fn is not None:
        raise InputError("Elementwise needs nngp_fn, or else fn alone.")
    return _layer(custom_activation(fn))


def ElementwiseNumerical(fn: Function, deg: int, df: Function | None = None) -> Triple:
    """`custom_activation(fn, df)`. Its quadrature adapts itself, whatever `deg` is."""
    checks.integer(deg, "deg")
    return _layer(custom_activation(fn, df))
