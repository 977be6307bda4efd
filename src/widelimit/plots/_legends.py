"""Legends that cover nothing. Matplotlib's "best" place is only the least covered one."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.transforms import Bbox, offset_copy

from widelimit.plots._style import GREY

_CORNERS: Any = ("upper right", "upper left", "lower left", "lower right")
_HEADROOM = np.linspace(0, 0.8, 9)  # Added above the data, as a share of their range.
_BELOW = 34  # Points, which clear the ticks and the label of the x axis.
_MARGIN = 5 / 72  # Inches, which also clear a marker.


def add_legend(ax: Axes) -> None:
    """In a free corner, raising the top of the axes if that frees one; or else below the axes.

    A label that several artists share appears once, in grey, after the others.
    """
    if ax.get_autoscaley_on():
        ax.autoscale_view()  # Takes back the room that an earlier legend was given.
    if any(_find_corner(ax, _legend(ax, fontsize=size)) for size in ("small", "x-small")):
        return
    figure: Any = ax.figure.figure  # The whole one, if `ax` is in a subfigure.
    below = offset_copy(ax.transAxes, figure, y=-_BELOW, units="points")
    _legend(ax, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below)
    if figure.get_layout_engine() is None:  # The legend would be cut off.
        figure.set_layout_engine("tight")


def _find_corner(ax: Axes, legend: Legend) -> bool:
    """Moves `legend` to a place where it covers nothing, if there is one."""
    _, limits = ax.get_xlim(), ax.get_ylim()  # Reading them applies any scaling that is pending.
    scale = ax.yaxis.get_transform()
    bottom, top = scale.transform(np.array(limits))
    for headroom in _HEADROOM if ax.get_autoscaley_on() else _HEADROOM[:1]:
        if headroom:
            with np.errstate(over="ignore"):
                raised = scale.inverted().transform(np.array([top + headroom * (top - bottom)]))
            if not np.isfinite(raised.item()):
                break
            ax.set_ylim(limits[0], raised.item(), auto=None)
        for corner in _CORNERS:
            legend.set_loc(corner)
            if _is_clear(ax, legend.get_window_extent()):
                return True
    ax.set_ylim(limits, auto=None)
    return False


def _legend(ax: Axes, **style: Any) -> Legend:
    handles, labels = ax.get_legend_handles_labels()
    counts = collections.Counter(labels)
    entries = dict(sorted(zip(labels, handles, strict=True), key=lambda pair: counts[pair[0]] > 1))
    legend = ax.legend(entries.values(), entries, frameon=False, **style)
    handle: Any
    for label, handle in zip(entries, legend.legend_handles, strict=True):
        if counts[label] > 1:
            handle.set_color(GREY)
            if isinstance(handle, Line2D):
                handle.set(markeredgecolor=GREY, markerfacecolor=GREY)
    return legend


def _is_clear(ax: Axes, box: Bbox) -> bool:
    if box.width > ax.bbox.width or box.height > ax.bbox.height:
        return False
    padded = box.padded(_MARGIN * ax.figure.dpi)
    return not any(
        padded.count_contains(path.vertices) or (joined and path.intersects_bbox(padded, filled))
        for path, joined, filled in _outlines(ax)
    )


def _outlines(ax: Axes) -> Iterator[tuple[Path, bool, bool]]:
    """What is drawn, in pixels; whether its points are joined; and whether it is filled."""
    for line in ax.lines:
        joined = line.get_linestyle() != "None"
        yield line.get_transform().transform_path(line.get_path()), joined, False
    for patch in ax.patches:
        yield patch.get_transform().transform_path(patch.get_path()), True, patch.get_fill()
    for each in ax.collections:
        if isinstance(each, PolyCollection | LineCollection):
            for path in each.get_paths():
                yield (
                    each.get_transform().transform_path(path),
                    True,
                    isinstance(each, PolyCollection),
                )
        else:  # The points of a scatter plot.
            yield Path(each.get_offset_transform().transform(each.get_offsets())), False, False
