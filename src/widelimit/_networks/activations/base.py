"""What an activation must provide, and the built-ins by name.

A kernel sees f through its dual activation (Daniely et al., 2016), which we normalise: the map from
the correlation ρ of centred Gaussians u and v to E f(u) f(v) / √(E f(u)² E f(v)²).
"""

import abc
import dataclasses
from typing import Any, ClassVar, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from widelimit._networks.activations.tile import Tile
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.stored import stored_by_name

# Half-widths of two intervals around a kink, relative to it. The first is some hundred roundings.
_JUMP_WIDTHS = np.array([[1e-13], [1e-10]])
_LEAST_JUMP = 1e-9  # Relative to f nearby. A smaller one may be the rounding of f's formula.


@dataclasses.dataclass(frozen=True)
class DiagonalMoments:
    """What an activation f does to each point u ~ N(0, q) alone."""

    mean_square: NDArray[np.floating]  # E f(u)², as (batch, points)
    gain: Array  # q E f′(u)² / E f(u)², the dual's slope at ρ = 1, as (batch, points)
    table: Array  # Whatever `map_correlations` needs, as (batch, fields, points)
    error: float = 0.0  # An estimate of the relative error of quadrature.


@stored_by_name
@dataclasses.dataclass(frozen=True, repr=False)
class Activation(abc.ABC):
    """A function applied to each neuron. Make one with `activation` or `custom_activation`.

    Call it, or its ``derivative``, on an array of NumPy, PyTorch or JAX. ``lipschitz`` is its
    Lipschitz constant, or None. Its other members serve the package itself.
    """

    name: ClassVar[str]
    scale_free: ClassVar[bool] = False  # Whether its moments take variances beyond float64.

    @abc.abstractmethod
    def __call__(self, z: Array) -> Array: ...

    @abc.abstractmethod
    def derivative(self, z: Array) -> Array: ...

    @abc.abstractmethod
    def diagonal_moments(self, variance: NDArray[np.floating], tangent: bool) -> DiagonalMoments:
        """From variances (batch, points). Without `tangent`, the gain may be left as 0."""

    @abc.abstractmethod
    def map_correlations(self, tile: Tile, left: Array, right: Array) -> None:
        """Changes `tile`: ρ ← dual(ρ), and the tangent kernel times the dual's slope.

        `left` and `right` are the `DiagonalMoments.table` of the tile's rows and of its columns.
        """

    @property
    def lipschitz(self) -> float | None:
        return None

    @property
    def symmetric_lipschitz(self) -> float | None:
        """The largest root mean square of f′(z) and f′(−z)."""
        return self.lipschitz

    @property
    def slopes(self) -> tuple[float, float] | None:
        """The slopes below and above 0, if f is positively homogeneous."""
        return None

    @property
    def odd(self) -> bool:
        return False

    @property
    def kinks(self) -> tuple[float, ...]:
        """Where f or one of its derivatives jumps."""
        return ()

    @property
    def breakpoints(self) -> tuple[float, ...]:
        """Edges of panels on which a short Gauss–Legendre rule resolves f."""
        return graded_breakpoints(self.kinks)

    @property
    def _jumps(self) -> tuple[float, ...]:
        """The kinks at which f itself is discontinuous, whatever `derivative` says there.

        A continuous f, however steep, rises less across a narrower interval. A jump does not.
        Quadrature always splits at 0, so a kink there counts even if it was not declared.
        """
        kinks = np.unique([0.0, *self.kinks])
        widths = _JUMP_WIDTHS * np.maximum(np.abs(kinks), 1)
        narrow, wide = self(kinks + widths) - self(kinks - widths)
        size = np.abs([self(kinks - 1), self(kinks + 1)]).max(axis=0)
        jumps = np.abs(narrow) > np.maximum(2 * np.abs(wide - narrow), _LEAST_JUMP * size)
        return tuple(kinks[jumps].tolist())

    def _settings(self) -> list[str]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return [f"{field.name}={value!r}" for field, value in values if value != field.default]

    def __str__(self) -> str:
        settings = self._settings()
        return f"{self.name}({', '.join(settings)})" if settings else self.name

    def __repr__(self) -> str:
        if self.name not in BUILT_IN:
            return str(self)
        return f"activation({', '.join([repr(self.name), *self._settings()])})"


def graded_breakpoints(
    kinks: tuple[float, ...], scale: float = 1.0, steps: int = 4
) -> tuple[float, ...]:
    """For a function that varies over a length `scale` around 0, and ever less further out."""
    edges = [sign * 2 * scale * 4.0**step for step in range(steps) for sign in (-1, 1)]
    return tuple(sorted({0.0, *edges, *kinks}))


_LARGEST_PARAMETER = 1e50  # Moments take products of four of them.
BUILT_IN: dict[str, type[Activation]] = {}
Kind = TypeVar("Kind", bound=type[Activation])


@dataclass_transform(frozen_default=True)
def built_in(kind: Kind) -> Kind:
    """Makes `kind` a frozen dataclass of its parameters, and registers it under its `name`."""
    BUILT_IN[kind.name] = dataclasses.dataclass(frozen=True, repr=False)(kind)
    return kind


def activation(name: str, /, **parameters: float) -> Activation:
    """A built-in activation, with its parameters.

    | `name` | f(z) | Parameters and their defaults |
    |---|---|---|
    | relu, abs, identity, sign, tanh, sigmoid, softplus, silu | as named | |
    | gelu | z Φ(z), with the exact normal distribution function | |
    | leaky_relu | z if z > 0, else slope·z | slope=0.01 |
    | elu | z if z > 0, else alpha·(eᶻ − 1) | alpha=1 |
    | hardtanh | z clipped to the range from low to high | low=-1, high=1 |
    | erf | a·erf(bz) + c | a=1, b=1, c=0 |
    | sin, cos | a·sin(bz + c), a·cos(bz + c) | a=1, b=1, c=0 |
    | exp | a·exp(bz) | a=1, b=1 |
    | gaussian | a·exp(bz²) | a=1, b=-1 |
    | rbf | √2 sin(√(2·gamma) z + π/4), whose kernel is exp(−gamma·E(u − v)²) | gamma=1 |
    """
    kind = BUILT_IN[checks.one_of(name, "activation", sorted(BUILT_IN))]
    known = [field.name for field in dataclasses.fields(kind)]
    for parameter in parameters:
        if parameter not in known:
            raise InputError(
                f"The activation {name} has no parameter {parameter!r}. "
                f"It takes {', '.join(known) or 'none'}."
            )
    limits = {"above": -_LARGEST_PARAMETER, "below": _LARGEST_PARAMETER}
    checked = {key: checks.real_or_traced(each, key, **limits) for key, each in parameters.items()}
    return kind(**checked)


def as_activation(value: Any) -> Activation:
    if isinstance(value, Activation):
        return value
    if callable(value):
        raise InputError(
            "activation must be a built-in's name, such as 'tanh'. "
            "To use a function of your own, wrap it: custom_activation(f)."
        )
    return activation(value)
