"""The picture of a finite network's posterior over its limit's."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from widelimit._finite.conditioning import FinitePrediction
from widelimit._support import checks
from widelimit.plots._outputs import _positions
from widelimit.plots._style import BLACK, BLUE, VERMILION, axes, require


def finite_posterior_band(
    result: FinitePrediction,
    x_test: ArrayLike,
    ax: Axes | None = None,
    *,
    observed: tuple[ArrayLike, ArrayLike] | None = None,
) -> Axes:
    """A finite network's posterior over its limit's: each mean, ± two standard deviations.

    `x_test` has one number for each test. `observed` is a pair (x, y) of points to draw as well.
    Of several targets, the first is drawn. The legend says so if the result has not converged.
    """
    require(result, FinitePrediction, "finite_posterior(...).predict")
    positions = _positions(x_test, "x_test", len(result.mean))
    order = np.argsort(positions)
    positions = positions[order]
    ax = axes(ax, xlabel="Input", ylabel="Target: mean ± 2 standard deviations")
    limit_mean, limit_variance, mean, variance = (
        each.reshape(len(order), -1)[order, 0]
        for each in (result.limit.mean, result.limit.variance, result.mean, result.variance)
    )
    spread = 2 * np.sqrt(limit_variance)
    ax.fill_between(
        positions, limit_mean - spread, limit_mean + spread, color=VERMILION, alpha=0.2, lw=0
    )
    ax.plot(positions, limit_mean, color=VERMILION, label="limit")
    label = "finite network" if result.converged else "finite network (not converged)"
    ax.plot(positions, mean, color=BLUE, label=label)
    edges = mean[:, None] + np.outer(np.sqrt(variance), [-2, 2])
    ax.plot(positions, edges, color=BLUE, linestyle="--", linewidth=1)
    if observed is not None:
        targets = checks.finite_array(observed[1], "observed")
        places = _positions(observed[0], "observed", len(targets))
        ax.plot(places, targets.reshape(len(places), -1)[:, 0], ".", color=BLACK, label="observed")
    ax.legend(fontsize="small", frameon=False)
    return ax
