"""Pictures of networks that have seen data: their posteriors, and their training."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from widelimit._distance.trained import TrainedDistance
from widelimit._finite.conditioning import FinitePrediction
from widelimit._limit.inference import Prediction
from widelimit._support import checks
from widelimit._support.errors import InputError
from widelimit.plots._outputs import sorted_along
from widelimit.plots._style import BLACK, BLUE, GREY, SKY, VERMILION, add_legend, axes, require


def posterior_band(
    result: Prediction,
    x_test: ArrayLike,
    ax: Axes | None = None,
    *,
    observed: tuple[ArrayLike, ArrayLike] | None = None,
) -> Axes:
    """A prediction's mean over `x_test`, with two standard deviations on either side.

    `x_test` has one number for each test. `observed` is a pair (x, y) of points to draw as well.
    Of several targets, the first is drawn.
    """
    require(result, Prediction, "predict")
    if result.variance.ndim > 1:
        raise InputError(
            "result holds several training times. Predict at one time to draw its band."
        )
    x, mean, spread = sorted_along(x_test, "x_test", result.mean, 2 * np.sqrt(result.variance))
    ax, label = axes(ax, xlabel="Input", ylabel="Target"), "± 2 standard deviations"
    ax.plot(x, mean, color=BLUE, label="mean")
    ax.fill_between(x, mean - spread, mean + spread, color=SKY, alpha=0.4, lw=0, label=label)
    return _with_observed(ax, observed, GREY)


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
    limit = result.limit
    x, mean, spread = sorted_along(x_test, "x_test", limit.mean, 2 * np.sqrt(limit.variance))
    ax = axes(ax, xlabel="Input", ylabel="Target: mean ± 2 standard deviations")
    ax.fill_between(x, mean - spread, mean + spread, color=VERMILION, alpha=0.2, lw=0)
    ax.plot(x, mean, color=VERMILION, label="limit")
    x, mean, spread = sorted_along(x_test, "x_test", result.mean, 2 * np.sqrt(result.variance))
    label = "finite network" if result.converged else "finite network (not converged)"
    ax.plot(x, mean, color=BLUE, label=label)
    ax.plot(x, mean - spread, x, mean + spread, color=BLUE, linestyle="--", linewidth=1)
    return _with_observed(ax, observed, BLACK)


def _with_observed(ax: Axes, observed: tuple[ArrayLike, ArrayLike] | None, colour: str) -> Axes:
    if observed is not None:
        points = sorted_along(observed[0], "observed", checks.finite_array(observed[1], "observed"))
        ax.plot(*points, ".", color=colour, label="observed")
    add_legend(ax)
    return ax


def training_curves(result: TrainedDistance, ax: Axes | None = None) -> Axes:
    """The training loss of single finite networks and their mean, over the limit's mean."""
    require(result, TrainedDistance, "trained_distance")
    ax, steps = axes(ax, xlabel="Step", ylabel="Training loss"), np.arange(result.steps + 1)
    for index, curve in enumerate(result.loss_curves):
        label = "_" if index else "single finite networks"
        ax.plot(steps, curve, color=SKY, linewidth=0.7, alpha=0.7, label=label)
    label = f"mean of {result.networks - result.diverged:,} finite networks"
    label += f" ({result.diverged:,} more diverged)" if result.diverged else ""
    ax.plot(steps, result.loss, color=BLUE, linewidth=2, label=label)
    reference = "the limit" if result.compared_with == "limit" else "their linearisations"
    label = f"mean of {reference}"
    ax.plot(steps, result.limit_loss, color=VERMILION, linewidth=2, linestyle="--", label=label)
    if result.loss.any():  # Losses that are all 0 leave nothing on a log axis.
        ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    add_legend(ax)
    return ax
