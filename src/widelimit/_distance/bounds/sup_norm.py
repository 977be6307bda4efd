"""A bound in the supremum norm on a box, from one in L² and Morrey's inequality."""

import collections
import dataclasses
import itertools
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bounds.spectra import MAX_ROWS, covered_mlp, layer_spectra
from widelimit._distance.bounds.theorem import bound_from
from widelimit._finite.subject import network_subject
from widelimit._networks import MLP, Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, InputError, ResourceError
from widelimit._support.parallel import Runner
from widelimit._support.results import Result

_DEFAULT_ROWS = 512


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SupNormBound(Result):
    """A proven bound on W₂ between network and limit as functions, with cost supₓ |F(x) − G(x)|².

    Attributes
    ----------
    value
        The bound, for the whole box and not only its grid.
    grid_bound
        `bound` in L² of the uniform measure on the grid.
    grid_gap
        What is added to `grid_bound` to cover the points between: a finer grid lowers it.
    cells
        The number of grid cells along each side.
    dimension
        The number of features that vary in the box.
    moment, radius
        The p and ε of the formula in `sup_norm_bound` that gave the least value.
    """

    value: float
    grid_bound: float
    grid_gap: float
    cells: int
    dimension: int
    moment: int
    radius: float

    def __repr__(self) -> str:
        return f"SupNormBound(value={self.value:.4g}, grid of {self.cells}^{self.dimension} cells)"


def sup_norm_bound(
    net: Network,
    low: ArrayLike,
    high: ArrayLike,
    *,
    cells: int | None = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> SupNormBound:
    """A proven bound on W₂ in the supremum norm, over all inputs with `low` ≤ x ≤ `high`.

    W ≤ ε^(−d/2) B + 2 p/(p−d) · diameter · ε^(1−d/p) Dₚ, at the best ε ≤ 1 and even p > d. Here d
    is the box's dimension, B a bound in L² of its uniform measure, and Dₚ bounds the Lᵖ norm of
    the Jacobians. B is `bound` on the cells' centres plus a term for the rest of each cell, so
    the result holds for any grid. It is weak, and weaker with every dimension.

    Parameters
    ----------
    net
        As for `bound`.
    low, high
        Opposite corners of the box, as (features,). A feature with equal ends is held fixed.
    cells
        The number of cells along each side. By default, the most that give up to 512 in all.
    workers, executor, progress
        As for `bound`.
    """
    low, high = _corners(low, high)
    runner = Runner(workers, executor, progress)
    net = covered_mlp(network_subject(net, low[None], runner).stack)
    dimension = int(np.count_nonzero(high > low))
    if cells is None:
        cells = int(_DEFAULT_ROWS ** (1 / dimension) + 1e-9) if dimension else 1
    cells = checks.integer(cells, "cells")
    if dimension * math.log(cells) > math.log(MAX_ROWS):
        raise ResourceError(
            f"cells={cells} in {dimension} dimensions gives {cells}^{dimension} grid points, and "
            f"the limit is {MAX_ROWS:,}. Use at most {int(MAX_ROWS ** (1 / dimension) + 1e-9)}."
        )
    centres = (np.arange(cells) + 0.5) / cells
    sides = (a + (b - a) * centres if b > a else [a] for a, b in zip(low, high, strict=True))
    grid = np.array(list(itertools.product(*sides)))
    uniform = np.full(len(grid), 1 / len(grid))
    spectra = layer_spectra(network_subject(net, grid, runner), uniform)
    on_grid = bound_from(spectra).value

    value, gap, moment, radius = on_grid, 0.0, 2, 1.0
    log_steepness = _log_steepness(net, len(low), net.activation.symmetric_lipschitz)
    if dimension and net.hidden and log_steepness > -math.inf:  # Otherwise the grid says it all.
        diameter = math.hypot(*(high - low))
        # A point of a cell is, in root mean square, diameter/(cells·√12) from its centre.
        log_gap = log_steepness + math.log(2 * diameter * math.sqrt(net.outputs / 12) / cells)
        log_mean = float(np.logaddexp(math.log(on_grid) if on_grid else -math.inf, log_gap))
        log_value, moment, radius = from_mean_square(net, len(low), dimension, diameter, log_mean)
        if log_value > math.log(sys.float_info.max):
            raise FloatRangeError(
                f"The bound is about 1e{log_value / math.log(10):.0f}, beyond float64. "
                "Use fewer layers, a lower weight_variance or a smaller box."
            )
        value, gap = math.exp(log_value), math.exp(log_gap)
    return SupNormBound(
        value=value,
        grid_bound=on_grid,
        grid_gap=gap,
        cells=cells,
        dimension=dimension,
        moment=moment,
        radius=radius,
    )


def _corners(low: Any, high: Any) -> tuple[Array, Array]:
    low = np.atleast_1d(checks.finite_array(low, "low"))
    high = np.atleast_1d(checks.finite_array(high, "high"))
    if low.ndim != 1 or low.shape != high.shape or not low.size:
        raise InputError(
            "low and high must each have one number for every feature; "
            f"their shapes are {low.shape} and {high.shape}."
        )
    if (low > high).any():
        feature = int(np.argmax(low > high))
        raise InputError(f"low[{feature}] is above high[{feature}]. Swap them.")
    return low, high


def _log_steepness(net: MLP, features: int, lipschitz: float | None) -> float:
    """The log of √(c_w⁰/n₀) · Π Lip σ·√c_w: how fast one output can change, in root mean square."""
    with np.errstate(divide="ignore"):
        layers = np.log(net.weight_variances).sum() / 2 + len(net.hidden) * np.log(lipschitz or 0)
    return float(layers) - math.log(features) / 2


def log_jacobian_norms(net: MLP, features: int, dimension: int, moments: Array) -> Array:
    """log Dₚ for the even `moments` 2, 4, 6, …, from E χₙᵖ = n(n+2)…(n+p−2)."""
    logs = _log_steepness(net, features, net.activation.lipschitz)
    logs += math.log(dimension * net.outputs) / 2
    widths = collections.Counter((*net.hidden, net.outputs)).items()
    growth = sum(count * np.log1p((moments - 2) / width) for width, count in widths)
    return logs + np.cumsum(growth) / moments


def from_mean_square(
    net: MLP, features: int, d: int, diameter: float, log_mean: float
) -> tuple[float, int, float]:
    """The least log bound, with its p and ε, given the log of the bound in L²."""
    moments = np.arange(2.0, 64 * d + 256, 2)
    log_slope = (math.log(2 * diameter) + log_jacobian_norms(net, features, d, moments))[d // 2 :]
    p = moments[d // 2 :]
    log_radius = np.minimum((math.log(d / 2) + log_mean - log_slope) / (1 + d / 2 - d / p), 0)
    logs = np.logaddexp(
        log_mean - d / 2 * log_radius, log_slope + np.log(p / (p - d)) + (1 - d / p) * log_radius
    )
    best = int(logs.argmin())
    return float(logs[best]), int(p[best]), math.exp(log_radius[best])
