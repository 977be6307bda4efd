"""The picture of a model's initialisation."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from widelimit._finite.health import InitializationCheck
from widelimit._finite.health.verdict import MOST_DEAD, MOST_SATURATED
from widelimit._support.phrases import counted
from widelimit.plots._style import BLACK, BLUE, GREEN, ORANGE, VERMILION, add_legend, axes, require

_CURVES = {
    "rms": ("activations", BLUE, "o"),
    "signal": ("their spread between inputs", VERMILION, "s"),
    "gradient": ("gradient", GREEN, "^"),
}
_MOST_MARKED = 60  # Layers. More markers would merge.


def initialization(result: InitializationCheck, ax: Axes | None = None) -> Axes:
    """Each layer's activations, their standard deviation between inputs, and its gradient.

    Healthy curves stay level, or repeat from block to block. Layers with mostly dead or saturated
    units are marked along the bottom, and so are those that overflow. Sizes of 0 leave gaps.
    """
    require(result, InitializationCheck, "check_initialization")
    verdict = "passed" if result.passed else counted(len(result.problems), "problem")
    ax = axes(ax, xlabel="Layer with parameters", ylabel="Size", title=f"Initialisation: {verdict}")
    places = np.arange(1, len(result.layers) + 1)

    def column(field: str) -> np.ndarray:
        return np.array([getattr(layer, field) for layer in result.layers], dtype=float)

    for field, (label, colour, marker) in _CURVES.items():
        sizes = column(field)
        if (is_drawn := (sizes > 0) & np.isfinite(sizes)).any():
            size = 4 if len(places) <= _MOST_MARKED else 0
            sizes = np.where(is_drawn, sizes, np.nan)
            ax.plot(places, sizes, color=colour, marker=marker, markersize=size, label=label)
            ax.set_yscale("log")
    if ax.get_yscale() == "log":  # Within a factor of 100, a model is healthy, and should look it.
        ax.update_datalim([(1, ax.dataLim.y1 / 100)])
    is_inactive = (column("dead") >= MOST_DEAD) | (column("saturated") > MOST_SATURATED)
    overflows = np.isinf(column("rms")) | np.isinf(column("gradient"))
    marks = {
        "mostly dead or saturated": (is_inactive, ORANGE),
        "overflow or NaN": (overflows, BLACK),
    }
    for label, (is_marked, colour) in marks.items():
        if is_marked.any():
            bottom, by_height = np.full(is_marked.sum(), 0.02), ax.get_xaxis_transform()
            ax.plot(places[is_marked], bottom, "x", color=colour, transform=by_height, label=label)
    ax.set_xlim(0.5, len(places) + 0.5)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    add_legend(ax)
    return ax
