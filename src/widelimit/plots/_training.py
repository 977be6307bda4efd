"""Pictures of training."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from widelimit._distance.trained import TrainedDistance
from widelimit.plots._style import BLUE, SKY, VERMILION, axes, require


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
    label = (
        "mean of the limit" if result.compared_with == "limit" else "mean of their linearisations"
    )
    ax.plot(steps, result.limit_loss, color=VERMILION, linewidth=2, linestyle="--", label=label)
    if result.loss.any():  # Losses that are all 0 leave nothing on a log axis.
        ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.legend(fontsize="small", frameon=False)
    return ax
