"""All that the bounds need to know of a network and its inputs. None of it depends on a width."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widelimit._finite.subject import NetworkSubject
from widelimit._networks import MLP
from widelimit._networks.activations import (
    BUILT_IN,
    Activation,
    activation,
    moment_matrix,
    second_moment,
)
from widelimit._networks.activations.derived import Square
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError, ResourceError
from widelimit._support.floats import check_deviation, ratio
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, checkpoint

MAX_ROWS = 4000
_MAX_WORK = 3e12  # Hidden layers times rows cubed: about a quarter of an hour.
_ROWS_WORTH_SHARING = 64
_ROUNDING = 4e-15  # The relative error of a moment in closed form, for each layer.
_QUADRATURE = 1e-11  # What any activation that is not homogeneous may add.
_MOST_BIAS = 1e6  # Over tr K⁰. Beside more, rounding would leave nothing of the small eigenvalues.


@dataclasses.dataclass(frozen=True, eq=False)
class Spectra:
    """A row for each hidden layer. K⁰ is the next layer's kernel before its bias, in the measure.

    Each layer has its own `unit`, √tr K⁰, so that nothing under- or overflows.
    """

    net: MLP
    unit: Array
    error: Array  # Of an eigenvalue, of `variance` and of `directional`, over the unit's power.
    variance: Array  # v = Σᵢⱼ Var(c_w sᵢsⱼ), over unit⁴.
    eigenvalues: Array  # (layers, 2, rows): of K⁰ and of K, ascending, over unit².
    directional: Array | None  # Like `eigenvalues`: the part of `variance` along each eigenvector.
    size: float  # √tr K at the output.
    trivial: Array  # √(tr EA + tr K) or more, at each affine layer.


class _LayerMoments(NamedTuple):
    activation: Activation
    mass: Array
    covariance: Array  # Of the pre-activations; rescaled, if the activation is homogeneous.
    moments: Array  # E ssᵀ under `covariance`.
    bias_ratio: float  # The next layer's bias variance over tr K⁰.


def covered_mlp(mlp: MLP | None) -> MLP:
    """The plain stack that a network is, or the reason that the theorem does not apply."""
    if not mlp:
        raise NotCoveredError(
            "The theorem covers fully connected networks only: Dense layers with one activation "
            "between them. Use distance or empirical_distance."
        )
    if not mlp.is_gaussian:
        raise NotCoveredError(
            f"The theorem needs Gaussian weights and biases, and net has {mlp.weights} weights and "
            f"{mlp.biases or mlp.weights} biases. Measure the distance with marginal_distance or "
            "empirical_distance."
        )
    if mlp.activation.lipschitz is None:
        raise NotCoveredError(
            f"The theorem needs a Lipschitz activation, and {mlp.activation} has no Lipschitz "
            "constant. If it does have one, give it with custom_activation(lipschitz=...); "
            "otherwise use distance."
        )
    return mlp


def spectra_of(subject: NetworkSubject) -> Spectra:
    """`layer_spectra`, which do not depend on the widths, so the subject keeps them."""
    found = subject.once(lambda: layer_spectra(subject), "spectra")
    return dataclasses.replace(found, net=subject.stack or found.net)


def layer_spectra(subject: NetworkSubject, measure: ArrayLike | None = None) -> Spectra:
    """The costly part of every bound."""
    net, x, runner = covered_mlp(subject.stack), subject.flat, subject.runner
    mass = np.ones(len(x)) if measure is None else checks.probabilities(measure, "measure", len(x))
    # Equal rows are one row with their joint mass: this removes zero eigenvalues exactly.
    x, row_of = np.unique(x[mass > 0] + 0.0, axis=0, return_inverse=True)
    mass = np.bincount(row_of.ravel(), mass[mass > 0]).astype(float)
    depth = len(net.hidden)
    _check_size(len(x), depth, runner)

    if len(x) < _ROWS_WORTH_SHARING:
        runner = Runner(workers=1, progress=runner.progress)
    units: list[float] = []
    sizes: list[float] = []
    layers = _layers(net, x, mass, units, sizes)
    variance = np.zeros(depth)
    eigenvalues, directional = np.zeros((2, depth, 2, len(x)))
    for index, summary in enumerate(runner.map(_summary, layers, "Proven bound", depth)):
        variance[index], eigenvalues[index], directional[index] = summary
    homogeneous = net.activation.slopes is not None
    return Spectra(
        net=net,
        unit=np.array(units),
        error=_ROUNDING * np.sqrt(np.arange(1, depth + 1)) + (0 if homogeneous else _QUADRATURE),
        variance=variance,
        eigenvalues=eigenvalues,
        directional=directional if homogeneous else None,
        size=sizes[-1],
        trivial=np.hypot(sizes, _mean_square_ceilings(net, sizes, float(mass.sum()))),
    )


def _check_size(rows: int, depth: int, runner: Runner) -> None:
    if rows > MAX_ROWS:
        raise ResourceError(
            f"x has {rows:,} distinct rows, and the bound takes at most {MAX_ROWS:,}, since it "
            "needs all eigenvalues of each layer's kernel. Use a sample of the rows."
        )
    if depth * rows**3 > _MAX_WORK:
        raise ResourceError(
            f"The bound on {rows:,} rows and {depth:,} hidden layers would take too long. Use at "
            f"most {int((_MAX_WORK / depth) ** (1 / 3)):,} rows at this depth."
        )
    matrices = 12 * min(depth, runner.threads) + 2 * min(depth, 4 * runner.threads)
    require_memory(8 * matrices * rows**2, f"The bound on {rows:,} rows", "Use fewer rows.")


def _layers(
    net: MLP, x: Array, mass: Array, units: list[float], sizes: list[float]
) -> Iterator[_LayerMoments]:
    """The hidden layers in turn. Appends √tr K⁰ to `units`, and every √tr K to `sizes`."""
    f, largest = net.activation, float(np.abs(x).max())
    x = x / (largest or 1)
    scale = largest * math.sqrt(net.weight_variances[0] / x.shape[1])
    kernel, scale = _with_bias(x @ x.T, scale, net.bias_variances[0], 1)
    sizes.append(scale * math.sqrt(mass @ np.diagonal(kernel)))
    affine = zip(net.weight_variances[1:], net.bias_variances[1:], strict=True)
    for number, (weight, bias) in enumerate(affine, 2):
        if f.slopes is None:
            check_deviation(scale or 1.0, 1e153, number - 1)
            kernel, scale = kernel * scale**2, 1.0
        moments = moment_matrix(f, kernel)
        scale *= math.sqrt(weight)
        units.append(scale * _root_trace(moments, mass))
        root = math.sqrt(bias) / units[-1] if units[-1] else 0.0
        yield _LayerMoments(f, mass, kernel, moments, root * root)
        kernel, scale = _with_bias(moments, scale, bias, number)
        sizes.append(scale * math.sqrt(mass @ np.diagonal(kernel)))


def _root_trace(matrix: Array, mass: Array) -> float:
    """√tr in the measure, even where the trace itself would leave float64."""
    peak = matrix.diagonal().max()
    return math.sqrt(peak) * math.sqrt(mass @ (matrix.diagonal() / (peak or 1)))


def _with_bias(matrix: Array, scale: float, bias: float, layer: int) -> tuple[Array, float]:
    """scale²·matrix + bias, as a matrix with entries up to 1 and its own scale."""
    peak = float(matrix.diagonal().max())
    signal = scale * math.sqrt(peak)
    total = math.hypot(signal, math.sqrt(bias))
    if not total:
        return np.zeros_like(matrix), 0.0
    check_deviation(total, 1e290, layer)
    return matrix / (peak or 1) * (signal / total) ** 2 + (math.sqrt(bias) / total) ** 2, total


def _solve(solver: Callable[[Array], Any], matrix: Array) -> Any:
    return interruptibly(solver, matrix) if len(matrix) > 1000 else solver(matrix)


def _summary(layer: _LayerMoments) -> tuple[float, Array, Array]:
    """One row each of `variance`, `eigenvalues` and `directional`."""
    f, mass, covariance, moments, bias_ratio = layer
    eigenvalues, directional = np.zeros((2, 2, len(mass)))
    if not (unit := _root_trace(moments, mass)):
        return 0.0, eigenvalues, directional
    root = np.sqrt(mass)
    kernel = moments * (root / unit)[:, None] * (root / unit)
    if f.slopes is not None:
        spread = weighted_outer_moment(f.slopes, covariance / unit**2, mass) - kernel.T @ kernel
        variance = float(np.trace(spread))
    else:
        variance = _norm_fourth_moment(f, covariance, mass, unit) - float(np.sum(kernel**2))

    shifts = (0.0, bias_ratio) if 0 < bias_ratio * float(mass.sum()) < _MOST_BIAS else (0.0,)
    for index, shift in enumerate(shifts):
        checkpoint()
        matrix = kernel + shift * np.outer(root, root)
        if f.slopes is None:
            eigenvalues[index:] = _solve(np.linalg.eigvalsh, matrix)
        else:
            eigenvalues[index:], vectors = _solve(np.linalg.eigh, matrix)
            directional[index:] = np.einsum("ia,ia->a", vectors, spread @ vectors)
    return max(variance, 0.0), np.maximum(eigenvalues, 0), np.maximum(directional, 0)


def _mean_square_ceilings(net: MLP, sizes: list[float], mass: float) -> list[float]:
    """At least √tr EA at each affine layer and any widths, given √tr K and the rows' total mass.

    Independent draws of network and limit give the trivial bound W² ≤ outputs·(tr EA + tr K).
    """
    f = net.activation
    if f.slopes is not None or _has_concave_moment(f):
        return sizes
    # gelu and silu are z·P(z) with P(z) + P(−z) = 1, so σ(z)² + σ(−z)² ≤ z².
    gain = math.sqrt(0.5) if _is_built_in(f, "gelu", "silu") else f.symmetric_lipschitz or 0.0
    offset = abs(float(f(np.zeros(1))[0])) * math.sqrt(mass)
    bounded = _is_built_in(f, "sin", "cos", "gaussian")
    amplitude = abs(vars(f)["a"]) * math.sqrt(mass) if bounded else math.inf
    ceilings = sizes[:2]  # The first layer is Gaussian, so the second has EA = K.
    for weight, bias in zip(net.weight_variances[2:], net.bias_variances[2:], strict=True):
        features = min(offset + gain * ceilings[-1], amplitude) if gain else offset
        signal = math.sqrt(weight) * features if weight else 0.0
        ceilings.append(math.hypot(signal, math.sqrt(bias) * math.sqrt(mass)))
    return ceilings


def _has_concave_moment(f: Activation) -> bool:
    """Whether E σ(√q·z)² is concave and rising in q. Jensen's inequality then gives EA ≤ K."""
    if _is_built_in(f, "hardtanh"):
        return f.kinks[0] <= 0 <= f.kinks[1]
    return _is_built_in(f, "tanh", "sigmoid", "erf", "rbf") or (_is_built_in(f, "sin") and f.odd)


def _is_built_in(f: Activation, *names: str) -> bool:
    return any(type(f) is BUILT_IN[name] for name in names)


def _norm_fourth_moment(f: Activation, covariance: Array, mass: Array, unit: float) -> float:
    """E|s/unit|⁴, for one neuron's features s = σ(N(0, covariance)) and |s|² = Σ massᵢ sᵢ²."""
    sine, cosine, frequency = getattr(f, "wave", (0, 0, 0))
    if abs(frequency) * math.sqrt(covariance.diagonal().max()) > 1:
        # Quadrature cannot follow many periods, but a wave's square is a constant plus a wave.
        level, phase = ((sine / unit) ** 2 + (cosine / unit) ** 2) / 2, math.atan2(sine, cosine)
        wave = activation("cos", a=level, b=2 * frequency, c=-2 * phase)
        mean, flat = mass @ second_moment(f, covariance.diagonal()) / unit**2, level * mass.sum()
        return float(mass @ moment_matrix(wave, covariance) @ mass + flat * (2 * mean - flat))
    return float(mass @ moment_matrix(Square(f, unit), covariance) @ mass)


def weighted_outer_moment(slopes: tuple[float, float], covariance: Array, mass: Array) -> Array:
    """E[|s|² ssᵀ] for a positively homogeneous σ, where sᵢ carries the factor √massᵢ.

    For standard normals with correlations a = ρ(x,y), b = ρ(x,z) and c = ρ(y,z),

        4π E[x₊² y₊ z₊] = (c + 2ab)(π/2 + asin a + asin b + asin c)
                          + (2b + ac)√(1−a²) + (2a + bc)√(1−b²) + (1 + a² + b²)√(1−c²).

    Each term is a product of a function of a, one of b and one of c, so the sum over the rows x
    takes two matrix products. The terms are grouped by how they change with the signs of x, y, z.
    """
    below, above = slopes
    deviation = np.sqrt(np.diagonal(covariance))
    inverse = ratio(1.0, deviation)
    rho = np.clip(covariance * inverse[:, None] * inverse, -1, 1)
    angle, cosine = np.arcsin(rho), np.sqrt((1 - rho) * (1 + rho))
    size = deviation * np.sqrt(mass)
    weight = size**2

    checkpoint()
    scaled = size[:, None] * rho
    products = scaled.T @ scaled
    linear = weight.sum() * rho + 2 * products
    squares = np.diagonal(products) + weight.sum() / 2
    even = angle * linear + (squares[:, None] + squares) * cosine
    checkpoint()
    mixed = 2 * ((rho * angle + cosine) * size) @ scaled
    checkpoint()
    mixed += rho * ((angle + rho * cosine) @ weight)[:, None]

    total = (above + below) ** 2 * math.pi / 2 * linear + (above - below) ** 2 * even
    total *= above**2 + below**2
    total += (above**2 - below**2) ** 2 * (mixed + mixed.T)
    return total * size[:, None] * (size / (4 * math.pi))
