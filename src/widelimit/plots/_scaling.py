"""The picture of a training's shares of the progress against the width."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

import widelimit
from widelimit.plots._style import CYCLE, GREY, MARKERS, add_legend, axes, require

_MOST_NAMED = 6  # More lines than colours could not be told apart.
_LONGEST_NAME = 34
_LEAST_REACH = 2.4  # Of the vertical axis, each way from 1, so that it has three labels.


def scaling(result: "widelimit.ScalingCheck", ax: Axes | None = None) -> Axes:
    """Each parameter's share of the progress against the width, relative to the narrowest model.

    In a sound recipe all lines stay in the grey band. The worst of those that do not are named,
    with the same parameter of repeated blocks in one colour.
    """
    require(result, widelimit.ScalingCheck, "check_scaling")
    widths = np.array(result.widths)
    title = f"Training: {result.regime}"
    if result.stalled and result.regime != "trivial":
        title += ", but some of it stalls"
    ax = axes(ax, xscale="log", yscale="log", xlabel="Width", title=title)
    ax.set_ylabel(f"Share of the progress,\nover that at width {widths[0]:,}")
    reach = (widths / widths[0]) ** 0.25
    ax.fill_between(widths, 1 / reach, reach, color=GREY, alpha=0.15, linewidth=0, label="level")
    groups = result._groups()
    faults = [label for label, names in groups.items() if result._state(names[0])]
    faults.sort(key=lambda label: -abs(result.exponents[groups[label][0]]))
    for place, label in enumerate(named := faults[:_MOST_NAMED]):
        short = label if len(label) <= _LONGEST_NAME else f"…{label[1 - _LONGEST_NAME :]}"
        style = {"color": CYCLE[place], "marker": MARKERS[place], "markersize": 4, "zorder": 3}
        _draw(ax, result, groups[label], short.replace("$", r"\$").lstrip("_"), place, **style)
    rest = [name for label, names in groups.items() if label not in named for name in names]
    label = "other parameters" if named else "parameters"
    _draw(ax, result, rest, label, len(named), color=GREY, linewidth=0.7)
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, 1 / _LEAST_REACH), max(high, _LEAST_REACH))
    ax.set_xticks(widths, [f"{each:,}" for each in widths])
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
    ax.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if _is_labelled(ax, value) else "")
    add_legend(ax)
    return ax


def _draw(
    ax: Axes, result: "widelimit.ScalingCheck", names: list[str], label: str, row: int, **style: Any
) -> None:
    """Parameters that never move lie along the bottom, in this `row`."""
    for place, name in enumerate(names):
        shares, entry = np.array(result.shares[name]), None if place else label
        if shares.all():
            ax.plot(result.widths, shares / shares[0], label=entry, **style)
        else:
            entry = entry and f"{entry}: never moves"
            bottom = np.full(len(shares), 0.02 * (row + 1))
            ax.plot(result.widths, bottom, transform=ax.get_xaxis_transform(), label=entry, **style)


def _is_labelled(ax: Axes, value: float) -> bool:
    low, high = ax.get_ylim()
    return high < 100 * low and f"{value:e}"[0] in "25"
