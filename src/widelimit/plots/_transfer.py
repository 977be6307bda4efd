"""The picture of a search for the best learning rate."""

import itertools

import numpy as np
from matplotlib.axes import Axes

from widelimit._distance.transfer import LearningRateTransfer
from widelimit.plots._style import CYCLE, MARKERS, add_legend, axes, require

_VERDICTS = {True: "transfers", False: "does not transfer", None: "may or may not transfer"}
_ROW = 0.03  # The share of the axes' height for each width's diverged runs, along the top.


def learning_rates(result: LearningRateTransfer, ax: Axes | None = None) -> Axes:
    """The loss against the learning rate for each width: every run, and a line through the means.

    A star marks each best rate, with its 99% range. Crosses along the top mark the rates at which
    a run diverged. The loss has a logarithmic axis if it is positive and spans a factor of 10.
    """
    require(result, LearningRateTransfer, "learning_rate_transfer")
    title = "No result: not every width has a best rate"
    if (exponent := result.exponent) is not None:
        title = f"The best rate {_VERDICTS[result.transfers]}: exponent {exponent:.2f}"
    ax = axes(
        ax, xlabel="Learning rate", ylabel="Loss", xscale="log", title=title.replace("-", "−")
    )
    finite = [run.loss for run in result.runs if not run.diverged]
    is_positive = min(finite, default=0) > 0
    if is_positive and max(finite) > 10 * min(finite):
        ax.set_yscale("log")
    styles = zip(result.best, itertools.cycle(CYCLE), itertools.cycle(MARKERS))
    for row, (best, colour, marker) in enumerate(styles, 1):
        runs = [run for run in result.runs if run.width == best.width]
        diverged = sorted({run.rate for run in runs if run.diverged})
        rates = sorted({run.rate for run in runs}.difference(diverged))
        losses = [[run.loss for run in runs if run.rate == rate] for rate in rates]
        # The same mean as the search minimises.
        means = [np.exp(np.log(each).mean()) if is_positive else np.mean(each) for each in losses]
        ax.plot(rates, means, color=colour, marker=marker, ms=4, label=f"width {best.width}")
        points = np.reshape([(run.rate, run.loss) for run in runs if not run.diverged], (-1, 2))
        ax.plot(*points.T, ".", color=colour, ms=4, alpha=0.4)
        if best.rate and best.rate_range:
            ax.plot(best.rate_range, [min(means)] * 2, "|-", color=colour)
            ax.plot(best.rate, min(means), "*", color=colour, ms=13, mec="white", label="best rate")
        if diverged:
            top, by_height = [1 - _ROW * row] * len(diverged), ax.get_xaxis_transform()
            ax.plot(diverged, top, "x", color=colour, transform=by_height, label="diverged")
            ax.update_datalim([(rate, 1) for rate in diverged], updatey=False)
    if any(run.diverged for run in result.runs):  # Room for the crosses, above the losses.
        ax.get_ylim()  # This brings the scales up to date.
        height = 1 + _ROW * (len(result.best) + 1)
        ax.set_ylim(top=(ax.transAxes + ax.transData.inverted()).transform((0, height))[1])
    add_legend(ax)
    return ax
