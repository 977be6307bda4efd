"""Pictures of distances and bounds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like
from matplotlib.ticker import LogFormatter, MaxNLocator, NullLocator, PercentFormatter

from widelimit._distance.bounds import Bound
from widelimit._distance.sweeps.public import Sweep, SweepPoint
from widelimit._distance.sweeps.slopes import kind_of
from widelimit._support import checks
from widelimit._support.errors import InputError
from widelimit.plots._style import (
    BLUE,
    CYCLE,
    GREEN,
    GREY,
    MARKERS,
    VERMILION,
    add_legend,
    axes,
    require,
)

_X_LABELS = {"width": "Hidden width $n$", "depth": "Hidden layers"}
_SUBJECTS = {"outputs": " of one output", "differences": " of a difference"}
_VALUES = {
    "exact": "true distance",
    "sampled": "sampled distance",
    "estimate": "first-order estimate",
}
_CURVE_ID = "widelimit-distance"  # Begins the id of each curve, so that later calls can count them.
_VISIBLE_BRACKET = 1.01  # The ratio of its ends. A narrower one would hide behind the curve.


def convergence(
    result: Sweep,
    ax: Axes | None = None,
    *,
    label: str | None = None,
    color: Any = None,
    relative: bool = False,
    against: str = "width",
    bounds: bool = True,
) -> Axes:
    """A `sweep` on log-log axes: each distance with its bracket, and the proven bound.

    Two-sample estimates and their noise floor are drawn too, where the sweep has them. Call it
    again with the same `ax` to add another sweep. A first-order estimate has hollow markers, and
    the legend then gives the range of slopes that the brackets allow, not the estimate's own.

    Parameters
    ----------
    label
        The sweep's name in the legend.
    color
        Any Matplotlib colour, for all that is drawn. By default each curve takes the next one.
    relative
        Divide everything by the limit's root mean square, so that networks can be compared.
    against
        "width", with a curve for each depth; or "depth", with a curve for each width.
    bounds
        Whether to draw the proven bound, which can lie far above the distance.
    """
    require(result, Sweep, "sweep")
    against = checks.one_of(against, "against", _X_LABELS)
    if color is not None and not is_color_like(color):
        raise InputError(
            f"color must be a Matplotlib colour, such as 'red' or 'C1'; got {color!r}."
        )
    orders = {curve.p for curve in result.curves}
    # Only a TorchModel has no activation on record, and it is not compared with its limit.
    reference = "a Gaussian" if result.settings["activation"] is None else "the limit"
    ax = distance_axes(ax, orders, against, relative, result.settings.get("of"), reference)
    slopes = {(curve.depth, curve.p): curve.slope for curve in result.curves}
    held = "depth" if against == "width" else "width"
    groups: dict[tuple[int, float], list[SweepPoint]] = {}
    for point in result.points:
        groups.setdefault((getattr(point, held), point.p), []).append(point)
    options: dict[str, Any] = {"against": against, "relative": relative, "bounds": bounds}
    earlier = _curves_on(ax)
    is_alone = len(groups) == 1 and label is None and not earlier
    for index, ((level, order), points) in enumerate(groups.items(), earlier):
        parts = [] if label is None else [str(label)]
        if len(groups) > len(orders):
            parts.append(f"{held} {level}")
        if len(orders) > 1:
            parts.append(f"p = {order:g}")
        if not parts or kind_of([each.distance for each in points]) == "estimate":
            parts.append("estimate" if parts else value_name(points))
        slope = slopes[level, order] if against == "width" else None
        name = ", ".join(parts) + (f"; {slope.brief()}" if slope else "")
        own = None if is_alone else CYCLE[index % len(CYCLE)]
        colour, marker = own if color is None else color, MARKERS[index % len(MARKERS)]
        draw_curve(ax, points, name, colour=colour, marker=marker, **options)
    add_legend(ax)
    return ax


def value_name(points: Sequence[SweepPoint]) -> str:
    return _VALUES[kind_of([point.distance for point in points])]


def _curves_on(ax: Axes) -> int:
    return sum((line.get_gid() or "").startswith(_CURVE_ID) for line in ax.lines)


class _LogPercent(LogFormatter):
    """Labels the ticks that a logarithmic axis would, as percentages."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{100 * x:g}%"


def distance_axes(
    ax: Axes | None,
    orders: set[float],
    against: str = "width",
    relative: bool = False,
    of: str | None = None,
    reference: str = "the limit",
) -> Axes:
    order = f"{min(orders):g}" if len(orders) == 1 else "p"
    quantity = ("Relative distance" if relative else "Distance") + _SUBJECTS.get(of or "", "")
    ax = axes(ax, xlabel=_X_LABELS[against], ylabel=f"{quantity} to {reference}, $W_{{{order}}}$")
    ax.set_xscale("log", base=2)
    ax.set_yscale("log")
    ax.xaxis.set_major_formatter(lambda width, _: f"{width:g}")
    ax.xaxis.set_minor_locator(NullLocator())
    if relative:
        ax.yaxis.set_major_formatter(_LogPercent())
        ax.yaxis.set_minor_formatter(_LogPercent())
    return ax


def draw_curve(
    ax: Axes,
    points: Sequence[SweepPoint],
    name: str,
    *,
    colour: Any = None,
    marker: str = "o",
    against: str = "width",
    relative: bool = False,
    bounds: bool = True,
) -> None:
    """Without a `colour`, each quantity gets its own. Their line styles always differ."""
    places = [getattr(point, against) for point in points]
    distances = [point.distance for point in points]
    units = np.array([each.limit_size or 1 if relative else 1 for each in distances])
    own = (BLUE, GREEN, VERMILION, GREY) if colour is None else (colour,) * 4
    of_distance, of_bound, of_sample, of_floor = own

    def line(values: list[Any], form: str, **style: Any) -> None:
        shown = np.array([value or np.nan for value in values]) / units  # Log axes have no 0.
        if not np.isnan(shown).all():
            ax.plot(places, shown, form, markersize=4, **style)

    face = "white" if kind_of(distances) == "estimate" else None
    style = {"markerfacecolor": face, "zorder": 3, "gid": f"{_CURVE_ID}-{_curves_on(ax)}"}
    line([each.value for each in distances], f"{marker}-", color=of_distance, label=name, **style)
    if any(each.upper > _VISIBLE_BRACKET * each.lower for each in distances):
        ends = np.array([(each.lower, each.upper) for each in distances]).T / units
        label = "bracket of the true distance"
        ax.fill_between(places, *ends, color=of_distance, alpha=0.25, linewidth=0, label=label)
    if bounds and points[0].p <= 2:  # A bound on W₂ says nothing of higher orders.
        proven = [point.bound and point.bound.value for point in points]
        line(proven, "--", color=of_bound, label="proven bound")
    if sampled := [each.empirical_distance for each in points if each.empirical_distance]:
        values = [each.value for each in sampled]
        line(values, "x-.", color=of_sample, linewidth=1, label="two-sample estimate")
        line([each.noise_floor for each in sampled], ":", color=of_floor, label="noise floor")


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
