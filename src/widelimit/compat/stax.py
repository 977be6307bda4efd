"""Stands in for `neural_tangents.stax`. Each layer is a triple (init_fn, apply_fn, kernel_fn).

`do_stabilize`, `do_backprop` and `do_clip` guard against rounding errors that do not arise here.
"""

from collections.abc import Sequence

from widelimit._networks import layers
from widelimit._networks.activations import Activation, activation, custom_activation, unlisted
from widelimit._networks.activations.custom import Function
from widelimit._networks.mlp import MAX_DEPTH
from widelimit._networks.traced import traced_settings
from widelimit._support import checks
from widelimit._support.arrays import is_jax
from widelimit._support.errors import InputError
from widelimit.compat import _blocks, _jax
from widelimit.compat._attention import GlobalSelfAttention
from widelimit.compat._functions import Triple, model_of, triple
from widelimit.compat._left_out import left_out, refusing_names
from widelimit.compat._linear import (
    LAST_AXIS,
    Aggregate,
    AvgPool,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool,
    GlobalSumPool,
    Identity,
    LayerNorm,
    SumPool,
)

__all__ = [
    "ABRelu",
    "Abs",
    "Aggregate",
    "AvgPool",
    "Conv",
    "ConvTranspose",
    "Cos",
    "Dense",
    "Dropout",
    "Elementwise",
    "ElementwiseNumerical",
    "Erf",
    "Exp",
    "ExpNormalized",
    "FanInConcat",
    "FanInProd",
    "FanInSum",
    "FanOut",
    "Flatten",
    "Gabor",
    "Gaussian",
    "Gelu",
    "GlobalAvgPool",
    "GlobalSelfAttention",
    "GlobalSumPool",
    "Hermite",
    "Identity",
    "LayerNorm",
    "LeakyRelu",
    "Monomial",
    "Polynomial",
    "Rbf",
    "RectifiedMonomial",
    "Relu",
    "Sigmoid_like",
    "Sign",
    "Sin",
    "SumPool",
    "parallel",
    "repeat",
    "serial",
]

__getattr__ = refusing_names(
    __name__,
    {
        "ConvLocal DotGeneral ImageResize Index Slice": "It has no kernel rule here.",
        "Bool Diagonal layer requires": "It serves to write custom layers.",
        "MaskedArray supports_masking unmask_fn": "It serves masks.",
        "AggregateImplementation AttentionMechanism Padding PositionalEmbedding": (
            "Pass the member's name as a string."
        ),
    },
)

_HIGHEST_DEGREE = 64
_SLOPE_LIMITS = {"above": -1e50, "below": 1e50}  # As for the built-in activations' parameters.


def serial(*layers: Triple) -> Triple:
    """Applies `layers` in order."""
    return triple(_blocks.Serial(tuple(model_of(each, "serial") for each in layers)))


def parallel(*layers: Triple) -> Triple:
    """Gives each of `layers` one of a list of inputs, as `FanOut` makes."""
    return triple(_blocks.Parallel(tuple(model_of(each, "parallel") for each in layers)))


def repeat(layer: Triple, n: int) -> Triple:
    """`n` copies of `layer` in series, each with parameters of its own."""
    count = checks.integer(n, "n", minimum=0, maximum=MAX_DEPTH)
    return triple(_blocks.Repeat((model_of(layer, "repeat"),) * count))


def FanOut(num: int) -> Triple:
    """Turns its input into a list of `num` copies."""
    return triple(_blocks.FanOut(checks.integer(num, "num", maximum=MAX_DEPTH)))


def FanInSum() -> Triple:
    """The sum of a list of inputs."""
    return triple(_blocks.FanIn("FanInSum", layers.Add()))


def FanInProd() -> Triple:
    """The product of a list of inputs, entry by entry."""
    return triple(_blocks.FanIn("FanInProd", layers.Multiply()))


def FanInConcat(axis: int = -1) -> Triple:
    """Concatenates a list of inputs. `axis` must be that of the channels."""
    if axis == 0 or axis < -1:
        raise left_out(f"FanInConcat(axis={axis})", "Only the channels can be joined.")
    return triple(_blocks.FanIn("FanInConcat", layers.Join(), axes={"axis": (axis, LAST_AXIS)}))


def _layer(f: Activation) -> Triple:
    # Nothing here would carry the gradient of a PyTorch tensor.
    traced = traced_settings(f)
    checks.refuse_non_numbers([each for each in traced if not is_jax(each)], f.name)
    return triple(_blocks.Leaf(f"The activation {f.name if traced else f}", layers.Nonlinearity(f)))


def _degree(degree: int) -> int:
    return checks.integer(degree, "degree", minimum=0, maximum=_HIGHEST_DEGREE)


def _single_term(degree: int) -> tuple[float, ...]:
    return (0.0,) * _degree(degree) + (1.0,)


def Relu(do_stabilize: bool = False, *, do_backprop: bool = False) -> Triple:
    """max(x, 0)."""
    return _layer(activation("relu"))


def LeakyRelu(alpha: float, do_stabilize: bool = False, *, do_backprop: bool = False) -> Triple:
    """x above 0, and alpha·x below."""
    return _layer(activation("leaky_relu", slope=alpha))


def ABRelu(a: float, b: float, do_stabilize: bool = False, *, do_backprop: bool = False) -> Triple:
    """a·x below 0, and b·x above."""
    slopes = _jax.number(a, "a", **_SLOPE_LIMITS), _jax.number(b, "b", **_SLOPE_LIMITS)
    return _layer(unlisted.TwoSlopes(*slopes))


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
        return triple(_blocks.TanhGelu("Gelu", layers.Nonlinearity("gelu")))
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
    gamma, shift = _jax.number(gamma, "gamma", minimum=0), _jax.number(shift, "shift")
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


for _name in __all__:  # Pickle names a function by its module, which must be a public one.
    globals()[_name].__module__ = __name__
