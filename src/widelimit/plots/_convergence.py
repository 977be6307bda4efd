"""Pictures of distances and bounds."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from widelimit._bounds import Bound
from widelimit._studies.sweeps import Curve, Sweep
from widelimit.plots._style import BLUE, CYCLE, GREEN, GREY, MARKERS, VERMILION, axes, require


def convergence(result: Sweep, ax: Axes | None = None) -> Axes:
    """A `sweep` on log-log axes: each true distance with its bracket, and the proven bound.

    Two-sample estimates and their noise floor are drawn too, where the sweep has them.
    """
    require(result, Sweep, "sweep")
    ax = width_axes(ax, {curve.p for curve in result.curves})
    for index, curve in enumerate(result.curves):
        name = (
            f"depth {curve.depth}, p = {curve.p:g}" if len(result.curves) > 1 else "true distance"
        )
        name += f": slope {curve.slope}" if curve.slope else ""
        colour = CYCLE[index % len(CYCLE)] if len(result.curves) > 1 else None
        draw_curve(ax, curve, name, colour, MARKERS[index % len(MARKERS)], legend=not index)
    if ax.lines:  # Distances that are all 0 leave nothing on log axes.
        ax.legend(fontsize="small", frameon=False)
    return ax


def width_axes(ax: Axes | None, orders: set[float]) -> Axes:
    order = f"{min(orders):g}" if len(orders) == 1 else "p"
    ax = axes(ax, xlabel="Hidden width $n$", ylabel=f"Distance to the limit, $W_{{{order}}}$")
    ax.set_xscale("log", base=2)
    ax.set_yscale("log")
    ax.xaxis.set_major_formatter(lambda width, _: f"{width:g}")
    ax.xaxis.set_minor_locator(NullLocator())
    return ax


def draw_curve(
    ax: Axes, curve: Curve, name: str, colour: str | None, marker: str, legend: bool = True
) -> None:
    """Without a `colour`, each quantity gets its own. Line styles tell them apart either way."""
    widths = [point.width for point in curve.points]

    def line(values: list[Any], label: str, own_colour: str, **style: Any) -> None:
        shown = [value or np.nan for value in values]  # Log axes have no place for 0.
        if not np.isnan(shown).all():
            label = label if legend or label == name else "_"
            ax.plot(widths, shown, label=label, color=colour or own_colour, markersize=4, **style)

    true = [point.distance for point in curve.points]
    line([each.value for each in true], name, BLUE, marker=marker, zorder=3)
    if any(each.upper > 1.01 * each.lower for each in true):
        ends = [each.lower for each in true], [each.upper for each in true]
        label = "bracket of the true distance" if legend else "_"
        ax.fill_between(widths, *ends, color=colour or BLUE, alpha=0.25, linewidth=0, label=label)
    if curve.p <= 2:  # A bound on W₂ says nothing of higher orders.
        bounds = [point.bound and point.bound.value for point in curve.points]
        line(bounds, "proven bound", GREEN, linestyle="--")
    if sampled := [each.empirical_distance for each in curve.points if each.empirical_distance]:
        values, floors = zip(*((each.value, each.noise_floor) for each in sampled), strict=True)
        line([*values], "two-sample estimate", VERMILION, marker="x", linestyle="-.", linewidth=1)
        line([*floors], "noise floor", GREY, linestyle=":")


def layer_shares(result: Bound, ax: Axes | None = None) -> Axes:
    """Each hidden layer's share of a `bound`."""
    require(result, Bound, "bound")
    ax = axes(ax, xlabel="Hidden layer", ylabel="Share of the proven bound")
    shares = np.array(result.terms) / (result.value or 1)
    layers = np.arange(1, len(shares) + 1)
    if len(shares) > 100:
        ax.fill_between(layers, shares, step="mid", color=BLUE)
    else:
        ax.bar(layers, shares, color=BLUE)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax
