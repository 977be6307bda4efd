"""The picture of a transport map."""

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from widelimit._distance.one_input.transport_map import TransportMap
from widelimit.plots._style import BLACK, BLUE, GREY, VERMILION, add_legend, axes, require

_PROBABILITY = 0.999  # Of the quantile that is marked.
_REACH = 3.5  # In the limit's deviations.


def transport_map(result: TransportMap, ax: Axes | None = None) -> Axes:
    """The map T and its derivative, in units of the limit's standard deviation.

    Where T′ is below 1 the network's outputs are denser than the limit's, and where it is above 1
    they are sparser. A point marks the 99.9% quantile.
    """
    require(result, TransportMap, "transport_map")
    ax = axes(ax, xlabel="The limit's output z, in its deviations", ylabel="The network's output")
    unit, z = result.deviation or 1.0, np.linspace(-_REACH, _REACH, 701)
    ax.axline((0, 0), slope=1, color=GREY, linestyle=":", label="infinite width")
    ax.plot(z, result(unit * z) / unit, color=BLUE, label="T(z)")
    ax.plot(z, result.derivative(unit * z), "--", color=VERMILION, label="T′(z)")
    if result.deviation:
        limit, finite = special.ndtri(_PROBABILITY), result.quantile(_PROBABILITY) / unit
        label = f"{_PROBABILITY:.1%} quantile: {finite:.2f}, against {limit:.2f}"
        ax.plot(limit, finite, "o", color=BLACK, markersize=4, label=label)
    add_legend(ax)
    return ax
