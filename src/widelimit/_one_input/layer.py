"""One hidden layer: the law of the mean of σ(deviation·z)² over its neurons."""

import math

import numpy as np

from widelimit._activations import Activation
from widelimit._one_input.rules import Laws, Resolution, compress, legendre_panels, repeated_sums
from widelimit._support.checks import Array
from widelimit._support.errors import InputError

# A log ratio that stands for a variance of exactly 0: the exponential of its half underflows.
DEAD = -3000.0
_RELU_SPREAD = 5.0  # Var σ² / (E σ²)² for ReLU.


def neuron_squares(
    f: Activation, deviations: Array, width: int, resolution: Resolution
) -> tuple[Array, Array, Array]:
    """For each deviation, the root mean square of f, and f² over its mean with its weights."""
    reach = min(math.sqrt(2 * resolution.margin) + 2, 37)  # The density underflows at 38.
    # A narrow layer passes one neuron's law on to the output: the region near 0 then counts.
    halvings = math.ceil(3 * resolution.points / width)
    step = min(1.0, 2 * resolution.panel(1 / math.sqrt(width)) * math.sqrt(width))
    half = np.concatenate([step * 0.5 ** np.arange(1, halvings), np.arange(step, reach, step)])
    reach = half.max()
    breaks = np.asarray(f.breakpoints, dtype=float)
    breaks = breaks[(np.abs(breaks) / reach < deviations.max()) & (breaks != 0)]
    with np.errstate(divide="ignore", over="ignore"):
        moving = np.clip(breaks / deviations[:, None], -reach, reach)
    fixed = np.tile(np.concatenate([-half, [0], half]), (len(deviations), 1))
    edges = np.sort(np.hstack([fixed, moving]))
    z, weights = legendre_panels(edges[:, :-1], edges[:, 1:], resolution.points + 10)
    z = z.reshape(len(deviations), -1)
    weights = weights.reshape(z.shape) * np.exp(-z * z / 2)
    weights /= weights.sum(axis=1, keepdims=True)

    with np.errstate(over="ignore"):
        values = np.abs(f(deviations[:, None] * z))
    peak = values.max(axis=1, keepdims=True)
    if not np.isfinite(peak).all():
        raise InputError(
            f"The activation {f.name} overflows in the tail of the finite network, so the distance "
            "may be infinite. Use an activation that grows more slowly, or smaller variances."
        )
    squares = np.divide(values, peak, out=np.ones_like(values), where=peak > 0) ** 2
    mean = (weights * squares).sum(axis=1, keepdims=True)
    return (peak * np.sqrt(mean)).ravel(), squares / mean, weights


def layer_ratios(squares: Array, weights: Array, width: int, resolution: Resolution) -> Laws:
    """For each row of `squares`, the law of the logarithm of a mean of `width` draws from it."""
    with np.errstate(over="ignore"):
        spread = ((np.sqrt(weights) * (squares - 1)) ** 2).sum(axis=1)
    # Panels are even in log(sum + floor): the whole mean is hardly ever below the floor, so a
    # partial sum far below it needs a single panel, and the cost is that of log(width) steps.
    rarity = np.minimum(2 * np.maximum(spread, _RELU_SPREAD) / width, 4)
    floors = np.exp(-resolution.points * rarity) / 2
    panel = resolution.panel(math.sqrt(spread.max() / width))

    def shrink(laws: Laws) -> Laws:
        warped = np.log1p(laws.value / floors[laws.owner])
        # Rounding up leaves an atom at 0 in a panel of its own.
        rule = compress(laws._replace(value=warped), np.ceil(warped / panel), resolution.points)
        rule = rule._replace(value=np.expm1(rule.value) * floors[rule.owner])
        return rule.pruned(resolution.p / 2 * np.log1p(rule.value), resolution.margin)

    used = weights > 0
    neuron = Laws(np.nonzero(used)[0], squares[used] / width, np.log(weights[used]))
    means = repeated_sums(shrink(neuron), width, shrink)
    logs = np.log(means.value, out=np.full_like(means.value, DEAD), where=means.value > 0)
    # The mean is 1, and the distance is a small difference that would notice any drift.
    drift = np.bincount(means.owner, np.exp(means.log_weight) * (means.value - 1))
    return means._replace(value=logs - np.log1p(np.maximum(drift, -0.5))[means.owner])
