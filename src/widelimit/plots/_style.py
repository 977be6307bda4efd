"""What all pictures share. Nothing here changes Matplotlib's global settings."""

import base64
import collections
import io
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy

from widelimit._support.errors import InputError

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PURPLE, SKY, BLACK, GREY = "#CC79A7", "#56B4E9", "#000000", "#777777"
CYCLE = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK)
MARKERS = "osD^v<>P"
_LEGEND_DROP = 3  # Font sizes below the axes, which clear the ticks and the label of the x axis.
_CHARACTERS_PER_INCH = 15  # Of a legend's small type, at the usual font size of 10.
_HANDLE_CHARACTERS = 9  # The room that an entry takes beside its label.


def axes(ax: Axes | None, **labels: Any) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(**labels)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(ax: Axes, extra: Sequence[Artist] = ()) -> None:
    """Where it covers nothing, whereas Matplotlib's "best" place only covers least.

    That is below the axes if the figure's layout engine makes room there, or if the y limits are
    fixed. Otherwise it is above the data.
    A label that several artists share appears once, in grey, after the others.
    """
    artists = [*extra, *ax.get_legend_handles_labels()[0]]
    counts = collections.Counter(str(each.get_label()) for each in artists)
    artists.sort(key=lambda each: counts[str(each.get_label())] > 1)
    if not (entries := {str(each.get_label()): each for each in artists}):
        return
    figure: Any = ax.figure.figure  # The whole one, if `ax` is in a subfigure.
    room = _CHARACTERS_PER_INCH * ax.bbox.width / figure.dpi * 10 / rcParams["font.size"]
    columns = int(room / (max(map(len, entries)) + _HANDLE_CHARACTERS))
    place: dict[str, Any] = {"loc": "upper center"}
    has_engine = isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine | TightLayoutEngine)
    if is_below := has_engine or not ax.get_autoscaley_on():
        drop = _LEGEND_DROP * rcParams["font.size"]
        place = {
            "loc": "upper center"
            if columns
            else "upper right",  # It then extends under the y labels.
            "bbox_to_anchor": (0, 0, 1, 0),
            "bbox_transform": offset_copy(ax.transAxes, figure, y=-drop, units="points"),
        }
    legend = ax.legend(
        handles=entries.values(), ncols=max(columns, 1), fontsize="small", frameon=False, **place
    )
    handle: Any
    for label, handle in zip(entries, legend.legend_handles, strict=True):
        if counts[label] > 1:
            handle.set_color(GREY)
            if isinstance(handle, Line2D):
                handle.set(markeredgecolor=GREY, markerfacecolor=GREY)
    if is_below and not has_engine:  # The axes give up the room themselves.
        left, bottom, width, height = ax.get_position().bounds
        share = min((ax.bbox.y0 - legend.get_window_extent().y0) / ax.bbox.height, 2 / 3)
        ax.set_position((left, bottom + share * height, width, (1 - share) * height))
        ax.set_in_layout(True)  # A later `tight_layout` may still move them.
    elif not is_below:
        # The data keep the part of the axes under the legend, and at least a third of them.
        kept = max((legend.get_window_extent().y0 - ax.bbox.y0) / ax.bbox.height, 1 / 3)
        bottom, _ = ax.get_ylim()  # This also brings the scales up to date.
        _, top = (ax.transAxes + ax.transData.inverted()).transform((0, 1 / kept))
        ax.set_ylim(bottom, top, auto=None)  # What is drawn later still rescales the axes.


def canvas(width: float, height: float) -> Figure:
    """A figure that needs no display, and that pyplot does not keep."""
    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def encoded(draw: Callable[[Axes], object]) -> str:
    """A picture for a page or a notebook, as a PNG in base 64."""
    figure, png = canvas(5.4, 4.2), io.BytesIO()
    draw(figure.subplots())
    figure.savefig(png, format="png", metadata={"Software": None})
    return base64.b64encode(png.getvalue()).decode()


def require(result: Any, kind: type, source: str) -> None:
    if not isinstance(result, kind):
        raise InputError(f"This plot takes the result of {source}; got a {type(result).__name__}.")
