"""What all pictures share. Nothing here changes Matplotlib's global settings."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from widelimit._support.errors import InputError

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PURPLE, SKY, BLACK, GREY = "#CC79A7", "#56B4E9", "#000000", "#777777"
CYCLE = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK)
MARKERS = "osD^v<>P"


def axes(ax: Axes | None, **labels: Any) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(**labels)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def canvas(width: float, height: float) -> Figure:
    """A figure that needs no display, and that pyplot does not keep."""
    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def require(result: Any, kind: type, source: str) -> None:
    if not isinstance(result, kind):
        raise InputError(f"This plot takes the result of {source}; got a {type(result).__name__}.")
