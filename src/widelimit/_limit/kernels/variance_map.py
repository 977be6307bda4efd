"""The variance map q ↦ w E f(u)² + b, with u ~ N(0, q): its fixed points, and the critical w."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from widelimit._networks import MLP
from widelimit._networks.activations import Activation, as_activation, second_moment
from widelimit._networks.activations.moments import DOCUMENTED_ERROR, warn_if_inaccurate
from widelimit._networks.variances import variance_range, with_factors
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError, warn_accuracy
from widelimit._support.floats import ratio
from widelimit._support.parallel import spans

LARGEST_VARIANCE = 1e12
VANISHED = 1e-24  # The variance that stands for the limit 0.
UNBOUNDED = 1e24  # The one that stands for ∞.
NOISE = 1e-10  # A smaller relative change of a variance may be an error of quadrature.
_AT_ONCE = 8  # Points of a search that share one call of the activation.
_FIRST_LAYERS = 4  # Iterated outright, since a map that is not monotone can jump over a root.
_FIRST_STEP = 0.02  # A search moves log q by _FIRST_STEP·j + _ACCELERATION·j² in j steps.
_ACCELERATION = 0.01
_CRITICAL_VARIANCES = np.geomspace(1e-12, 1e8, 101)  # Searched, in units of the bias's or of 1.
_NUDGE = 1e-3  # The relative change of a fixed variance that tests its stability.


class NeuronMoments(NamedTuple):
    mean_square: Array  # E f(u)², infinite where it overflows or does not exist.
    slope_square: Array  # E f′(u)²
    gain: Array  # q E f′(u)² / E f(u)²
    error: float


def neuron_moments(f: Activation, variances: Array | float) -> NeuronMoments:
    """For positive variances, as arrays of one dimension."""
    variances = np.atleast_1d(variances)
    with np.errstate(over="ignore", invalid="ignore"):
        found = f.diagonal_moments(variances[None], tangent=True)
        mean_square, gain = found.mean_square[0].astype(float), found.gain[0]
        slope_square = gain * mean_square / variances
    exists = np.isfinite(mean_square)
    mean_square, slope_square = np.where(exists, [mean_square, slope_square], np.inf)
    return NeuronMoments(mean_square, slope_square, np.where(exists, gain, 0), found.error)


def repeated_variances(net: MLP) -> tuple[float, float, str]:
    """w and b between hidden layers, or after the only one; and a remark on what was assumed."""
    inner, remark = slice(1, max(len(net.hidden), 2)), ""
    weights, biases = net.weight_variances[inner], net.bias_variances[inner]
    defaults = [1 / (3 * fan_in) for fan_in in net.hidden[: len(biases)]]
    if len(set(biases)) > 1 and np.allclose(biases, defaults, atol=0):
        biases = (math.fsum(biases) / len(biases),)
        remark = "; PyTorch's default biases differ with the fan-in, so their mean is taken"
    return _common(weights, "weight_variance"), _common(biases, "bias_variance"), remark


def _common(variances: Sequence[float], name: str) -> float:
    """The middle one of `variances` that agree to within their ranges, with all of those ranges."""
    lows, highs = zip(*map(variance_range, variances), strict=True)
    if max(lows) > min(highs):
        raise NotCoveredError(
            "The layers between net's hidden layers differ in their variances, so no one map is "
            "repeated. Give them the same ones, or follow the kernel with layer_kernels."
        )
    middle = checks.real(statistics.median_low(variances), name, below=LARGEST_VARIANCE)
    return middle and with_factors(middle, (min(lows) / middle, max(highs) / middle))


def drifts(value: float, other: float) -> bool:
    """Whether a moment at `VANISHED` or `UNBOUNDED` differs from that at a nearby variance."""
    return not math.isclose(value, other, rel_tol=1e-6)


def first_root(excess: Callable[[Array], Array], grid: Array) -> float | None:
    """The first point along `grid` at which `excess` stops being positive, if there is one."""
    from scipy.optimize import brentq, minimize_scalar

    def at(point: float) -> float:
        return min(excess(np.array([point])).item(), UNBOUNDED)

    def root(before: int, end: float) -> float:
        while before >= 0 and at(grid[before]) <= 0:
            before -= 1
        if before < 0:
            return float(grid[0])
        return float(brentq(at, grid[before], end, xtol=1e-300, rtol=1e-14))

    values: list[float] = []
    for span in spans(len(grid), _AT_ONCE):
        values += excess(grid[span]).tolist()
        for place in range(span.start, span.stop):
            if values[place] < -NOISE:
                return root(place - 1, grid[place])
            # Two roots that share one step of the grid show only as a dip between larger values.
            if place > 1 and values[place - 1] + NOISE < min(values[place - 2], values[place]):
                ends = sorted(grid[[place - 2, place]])
                dip = minimize_scalar(at, bounds=ends, options={"xatol": 1e-7 * ends[0]})
                if dip.fun < -NOISE:
                    return root(place - 2, dip.x)
    return None


def settled_variance(f: Activation, weights: float, biases: float, start: float) -> float:
    """The fixed point that the layers take the variance `start` to, which may be 0 or infinite."""

    def mapped(variances: Array | float) -> Array:
        with np.errstate(over="ignore"):
            return weights * neuron_moments(f, variances).mean_square + biases

    variance = start or weights * f(np.zeros(1)).item() ** 2 + biases
    if not variance or not weights:
        return biases
    least = min(VANISHED, biases / 2 or VANISHED)
    for _ in range(_FIRST_LAYERS):
        variance = mapped(min(max(variance, least), UNBOUNDED)).item()
    variance = min(max(variance, least), UNBOUNDED)
    change = mapped(variance).item() / variance - 1
    if abs(change) <= np.finfo(float).eps:
        return variance
    direction = math.copysign(1, change)
    reach = abs(math.log(UNBOUNDED if change > 0 else least) - math.log(variance))
    steps = np.arange(math.ceil(math.sqrt(reach / _ACCELERATION)) + 2)
    grid = variance * np.exp(direction * (_FIRST_STEP * steps + _ACCELERATION * steps**2))
    found = first_root(lambda variances: direction * (mapped(variances) / variances - 1), grid)
    return found or (math.inf if change > 0 else 0.0)


def critical_weight_variance(activation: str | Activation, *, bias_variance: float = 0.0) -> float:
    """The weight variance at which a deep network neither merges nor separates nearby inputs.

    It is the w with w E f′(u)² = 1, where u has the variance q that the layers preserve,
    q = w E f(u)² + `bias_variance` (Poole et al. 2016; Schoenholz et al. 2017). It is 2 for ReLU,
    whatever the bias, and 1 for tanh without one. Where no such q exists, because the variance
    grows for ever, it is the limit for large q. Where several do, it is that of the smallest.

    If the layers drive other variances away from q, as under GELU and SiLU, no deep network stays
    critical, and an `AccuracyWarning` says so.
    """
    f = as_activation(activation)
    bias_variance = checks.real(bias_variance, "bias_variance", minimum=0)
    if f.slopes is not None:
        return 2 / (f.slopes[0] ** 2 + f.slopes[1] ** 2)

    def excess(variances: Array) -> Array:
        """How much one layer raises a variance, relatively, at the w that is critical there."""
        found = neuron_moments(f, variances)
        return ratio(1.0, found.gain, np.inf) + bias_variance / variances - 1

    if not bias_variance and f(np.zeros(1)).item() == 0:
        variance = VANISHED  # Zero is preserved, and only the slopes beside it count.
    else:
        grid = bias_variance * (1 - 1e-9) + _CRITICAL_VARIANCES * max(1.0, bias_variance)
        variance = first_root(excess, grid) or UNBOUNDED
    found, other = (neuron_moments(f, each) for each in (variance, 4 * variance))
    slope = found.slope_square.item()
    if not 1e-100 < slope < np.inf or (
        variance in (VANISHED, UNBOUNDED) and drifts(slope, other.slope_square.item())
    ):
        raise NotCoveredError(
            f"The activation {f} has no critical weight variance with bias_variance="
            f"{bias_variance:g}: none gives w E f′² = 1 at a preserved variance."
        )
    warn_if_inaccurate(found.error)
    # The fixed point is unstable if a layer makes a slightly larger variance larger still.
    nudged = variance * (1 + _NUDGE) if variance > VANISHED else _NUDGE
    mapped = second_moment(f, nudged) / slope + bias_variance
    if variance < UNBOUNDED and mapped > nudged * (1 + DOCUMENTED_ERROR):
        warn_accuracy(
            f"With {f} and weight_variance={1 / slope:.6g}, the preserved variance "
            f"{variance if variance > VANISHED else 0:.3g} is unstable: a larger one grows with "
            "every layer, so a deep network does not stay critical. A LayerNorm before each "
            "activation keeps the variance bounded."
        )
    return 1 / slope
