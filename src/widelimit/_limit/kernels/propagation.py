"""What depth does to variances, correlations and gradients at infinite width."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np

from widelimit._limit.families import Model, limit_of
from widelimit._limit.kernels.variance_map import (
    LARGEST_VARIANCE,
    UNBOUNDED,
    VANISHED,
    drifts,
    neuron_moments,
    repeated_variances,
    settled_variance,
)
from widelimit._networks import MLP, Network
from widelimit._networks.activations import Activation, Tile, warn_if_inaccurate
from widelimit._networks.affine import Affine
from widelimit._networks.base import outline
from widelimit._networks.graph import as_mlp, lower
from widelimit._networks.graph.lowering import vector_shape
from widelimit._networks.graph.rescaling import with_gaussian_laws
from widelimit._networks.variances import variance_range
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, NotCoveredError
from widelimit._support.results import Result

CRITICAL = 1e-8  # A slope this close to 1 counts as 1. It is the error of E f′².
_LEAST_GAP = 1e-18  # Of a fixed correlation from 1.
_STEP = 3e-3  # Relative, of the five-point differences.
# The variances of a phase diagram, most of them near 1.
_TABLE = np.append(np.geomspace(VANISHED, 1e-5, 20), np.geomspace(1e-4, 1e4, 241))
_TABLE = np.append(_TABLE, np.geomspace(2e4, UNBOUNDED, 40))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SignalPropagation(Result):
    """Where ever more layers take the kernel, and how fast. Made by `signal_propagation`.

    A depth scale is the number of layers over which a quantity changes by a factor of e. It is
    infinite where the change is slower than exponential.

    Attributes
    ----------
    activation, weight_variance, bias_variance
        Those of the layer that is repeated.
    phase
        "ordered", "critical" or "chaotic", as `chi_1` is below 1, within 1e-8 of it, or above.
    fixed_variance
        q*, the variance that pre-activations tend to. It may be 0, or infinite.
    fixed_correlation
        c*, the correlation that two different inputs tend to. None if there is no one value,
        because the deep layers are linear and leave every correlation as it is.
    chi_1
        χ₁ = w E f′(u)² at q*. Each layer multiplies the mean square of a gradient, and of a small
        difference between two inputs, by it. It is infinite if the activation jumps.
    variance_depth_scale
        ξ_q, of the variance's distance from q*; or of its growth, if q* is infinite.
    correlation_depth_scale
        ξ_c, of the correlation's distance from c*, once the variance has settled.
    gradient_depth_scale
        1 / |log χ₁|. Gradients vanish over it in the ordered phase, and explode in the chaotic one.
    method
        How the numbers were found, and any assumption behind them.
    """

    activation: str
    weight_variance: float
    bias_variance: float
    phase: str
    fixed_variance: float
    fixed_correlation: float | None
    chi_1: float
    variance_depth_scale: float
    correlation_depth_scale: float
    gradient_depth_scale: float
    method: str

    def __repr__(self) -> str:
        variance = f"tends to {self.fixed_variance:.6g}"
        if math.isinf(self.fixed_variance):
            variance = "grows without bound"
        correlation = "keeps a value that depends on the inputs"
        if self.fixed_correlation is not None:
            correlation = f"tends to {self.fixed_correlation:.6g}"
        lines = [
            f"SignalPropagation of {self.activation}, weight variance {self.weight_variance:g}, "
            f"bias variance {self.bias_variance:g}",
            f"{self.phase}: χ₁ = {self.chi_1:.6g}, depth scale {self.gradient_depth_scale:.4g}",
            f"the variance {variance}, depth scale {self.variance_depth_scale:.4g}",
            f"the correlation {correlation}, depth scale {self.correlation_depth_scale:.4g}",
            self.method,
        ]
        return "\n  ".join(lines)


def signal_propagation(net: Network | Model, *, input_variance: float = 1.0) -> SignalPropagation:
    """The fixed points, depth scales and phase of `net`'s hidden layer, repeated without end.

    With w and b the layer's variances, it maps a variance and a correlation by

        q ↦ w E f(u)² + b,    c ↦ (w E f(u) f(v) + b) / q*,

    where u and v are centred Gaussians (Poole et al., 2016; Schoenholz et al., 2017). Where q* is 0
    or infinite, everything is taken in the limit of small or of large variance.

    Parameters
    ----------
    net
        An `MLP`, or a `Sequential` that is a plain stack of dense layers. The layers between its
        hidden layers must share their variances, to within the errors of `from_torch`. If they have
        PyTorch's default biases, their mean is taken. Its widths and its depth play no other part.
    input_variance
        The mean square of an input's features. It decides where the variance starts, which matters
        if the map has several fixed points, as under GELU, or preserves all, as critical ReLU does.
    """
    net, _ = limit_of(net)
    mlp = plain_stack(net)
    input_variance = checks.real(input_variance, "input_variance", above=0, below=LARGEST_VARIANCE)
    f, (weights, biases, remark) = mlp.activation, repeated_variances(mlp)
    start = mlp.weight_variances[0] * input_variance + mlp.bias_variances[0]
    fixed, chi_1, variance_slope = _settled(f, weights, biases, start)
    method = "exact: the activation is scale-free"
    if f.slopes is None:
        method = "from the activation's Gaussian moments, with no sampling"
    if variance_slope < -1:
        raise NotCoveredError(
            f"With {f}, the variance oscillates around {fixed:.3g} and never settles. "
            "Follow it through the layers with layer_kernels."
        )
    correlation, correlation_slope = _fixed_correlation(f, biases, fixed, chi_1)
    laws = {each._laws.biases for each in outline(net._as_layers()) if isinstance(each, Affine)}
    if biases and (law := " and ".join(sorted(laws - {"gaussian"}))):
        method += f"; an approximation, since the {law} biases are taken as Gaussian"
    corners = set(itertools.product(variance_range(weights), variance_range(biases)))
    slopes = [_settled(f, *each, start)[1] for each in corners] if len(corners) > 1 else [chi_1]
    if (low := min(slopes)) < (high := max(slopes)):
        remark += f"; the variances were measured, so χ₁ is between {low:.4g} and {high:.4g}"
        if _phase(low) != _phase(high):
            remark += ", and the phase is not certain"
    return SignalPropagation(
        activation=str(f),
        weight_variance=float(weights),
        bias_variance=float(biases),
        phase=_phase(chi_1),
        fixed_variance=fixed,
        fixed_correlation=correlation,
        chi_1=chi_1,
        variance_depth_scale=_depth_scale(variance_slope),
        correlation_depth_scale=_depth_scale(correlation_slope),
        gradient_depth_scale=_depth_scale(chi_1),
        method=method + remark,
    )


def _settled(f: Activation, weights: float, biases: float, start: float) -> tuple[float, ...]:
    """q*, χ₁, and the slope of the variance map."""
    if f.slopes is None:
        fixed = settled_variance(f, weights, biases, start)
        return fixed, *_slopes(f, weights, fixed)
    chi_1 = weights * (f.slopes[0] ** 2 + f.slopes[1] ** 2) / 2
    return _homogeneous_variance(chi_1, biases, start), chi_1, chi_1


def _phase(chi_1: float) -> str:
    return "critical" if _is_one(chi_1) else "ordered" if chi_1 < 1 else "chaotic"


def phase_grid(
    f: Activation, weights: Array, biases: Array, input_variance: float
) -> tuple[Array, Array]:
    """q* and χ₁, as (biases, weights), for positive weight variances and to a picture's accuracy.

    The moments are tabulated once, and each fixed point is interpolated between two entries.
    """
    table, logs = neuron_moments(f, _TABLE), np.log(_TABLE)
    mean_square, slope_square = (np.clip(each, 1e-200, 1e200) for each in table[:2])
    places, fixed = np.arange(len(_TABLE)), np.empty((len(biases), len(weights)))
    for row, bias in enumerate(biases):
        growth = np.log(np.outer(weights, mean_square) + bias) - logs
        for column, start in enumerate(np.searchsorted(_TABLE, weights * input_variance + bias)):
            grows, start = growth[column] > 0, min(start, places[-1])
            turns = places[:-1][grows[:-1] & ~grows[1:]]  # The stable fixed points follow these.
            ahead = turns[turns >= start][:1] if grows[start] else turns[turns < start][-1:]
            fixed[row, column] = np.inf if grows[start] else -np.inf
            for place in ahead:
                before, after = growth[column, place : place + 2]
                step = logs[place + 1] - logs[place]
                fixed[row, column] = logs[place] + step * before / (before - after)
    chi_1 = weights * np.exp(np.interp(fixed, logs, np.log(slope_square)))
    return np.exp(fixed), np.full_like(chi_1, np.inf) if f._jumps else chi_1


def plain_stack(net: Network) -> MLP:
    """Its layers may differ in law, which the maps ignore."""
    try:
        gaussian = with_gaussian_laws(net)
        mlp = net if isinstance(net, MLP) else as_mlp(lower(gaussian, vector_shape(net)))
    except InputError:  # It takes no vectors.
        mlp = None
    if mlp is None or not mlp.hidden:
        raise NotCoveredError(
            "signal_propagation needs a plain stack of dense layers, with a hidden layer and "
            "one activation. Follow any other network through its layers with layer_kernels."
        )
    return mlp


def _is_one(slope: float) -> bool:
    return abs(slope - 1) <= CRITICAL


def _depth_scale(slope: float) -> float:
    if _is_one(abs(slope)):
        return math.inf
    return 1 / abs(math.log(abs(slope))) if slope else 0.0


def _homogeneous_variance(chi_1: float, biases: float, start: float) -> float:
    """The limit of q ↦ χ₁ q + b."""
    if not biases and (_is_one(chi_1) or not start):
        return start
    return biases / (1 - chi_1) if chi_1 < 1 - CRITICAL else math.inf


def _stand_in(fixed: float) -> float:
    return UNBOUNDED if math.isinf(fixed) else fixed or VANISHED


def _derivative(function: Callable[[Array], Array], point: float) -> float:
    """By five-point differences, at a positive `point`."""
    above, below = (function(point * (1 + step * np.array([1.0, 2.0]))) for step in (_STEP, -_STEP))
    return float(np.array([8, -1]) / 12 @ (above - below)) / (_STEP * point)


def _slopes(f: Activation, weights: float, fixed: float) -> tuple[float, float]:
    """χ₁, and the slope of the variance map, at the variance `fixed`."""
    if not weights:
        return 0.0, 0.0
    variance = _stand_in(fixed)
    near = neuron_moments(f, variance)
    if variance == fixed:
        warn_if_inaccurate(near.error)
        slope_square = near.slope_square.item()
        growth = _derivative(lambda variances: neuron_moments(f, variances).mean_square, fixed)
    else:
        far = neuron_moments(f, further := variance * (4 if fixed else 1 / 4))
        slope_square = _limit(near.slope_square.item(), far.slope_square.item())
        growth = _limit(near.mean_square.item() / variance, far.mean_square.item() / further)
    jumps = bool(f._jumps) if fixed else 0 in f._jumps
    return math.inf if jumps else weights * slope_square, weights * growth


def _limit(near: float, far: float) -> float:
    """A slope that still changes beyond an extreme variance has the limit 0 or ∞."""
    return (math.inf if far > near else 0.0) if drifts(near, far) else near


def _fixed_correlation(
    f: Activation, biases: float, fixed: float, chi_1: float
) -> tuple[float | None, float]:
    """The stable fixed point of the correlation map, and the map's slope there.

    On [0, 1] the map is convex and ends at 1. So 1 is stable if the slope there is at most 1, and
    otherwise there is exactly one other fixed point.
    """
    from scipy.optimize import brentq

    variance = _stand_in(fixed)
    if variance == fixed and biases and chi_1 <= 1 + CRITICAL:
        return 1.0, chi_1
    moments = neuron_moments(f, variance)
    if math.isinf(moments.mean_square.item()):  # Each output is dominated by its own rare values.
        return 0.0, 0.0
    if not moments.mean_square.item() or not (chi_1 or moments.gain.item()):
        return 1.0, 0.0  # The layer's output is constant.
    share = 1 - biases / variance  # Of the weights in the variance.
    table = f.diagonal_moments(np.full((1, 1), variance), tangent=True).table

    def mapped(gap: float) -> tuple[float, float]:
        """1 − c after a layer, and the map's slope, for c = 1 − `gap`."""
        entries = 1 - gap, min(gap, 2 - gap), 1.0
        tile = Tile(*(np.full((1, 1, 1), each) for each in entries))  # type: ignore[arg-type]
        f.map_correlations(tile, table, table)
        dual = tile.correlation.item()
        return share * (tile.gap.item() if dual > 0 else 1 - dual), share * tile.tangent.item()

    def excess(log_gap: float) -> float:
        return mapped(math.exp(log_gap))[0] / math.exp(log_gap) - 1

    jumps = f._jumps
    if not jumps and (slope := share * moments.gain.item()) <= 1 + CRITICAL:
        # A linear layer keeps every correlation. Only a bias that never fades can then move it.
        is_linear = _is_one(slope) and abs(excess(0.0)) <= CRITICAL
        return None if is_linear and not (biases and _is_one(chi_1)) else 1.0, slope
    if excess(0.0) >= -1e-15:
        gap = 1.0
    elif excess(math.log(_LEAST_GAP)) <= 0:
        gap = _LEAST_GAP
    else:
        gap = math.exp(brentq(excess, math.log(_LEAST_GAP), 0.0, xtol=1e-13))
    if jumps:
        return 1 - gap, _derivative(np.vectorize(lambda each: mapped(each)[0]), gap)
    return 1 - gap, mapped(gap)[1]
