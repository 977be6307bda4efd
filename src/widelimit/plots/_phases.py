"""The phase diagram of an activation."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from widelimit._limit.kernels import phase_grid, signal_propagation
from widelimit._limit.kernels.propagation import LARGEST_VARIANCE, plain_stack
from widelimit._networks import Network
from widelimit._networks.activations import Activation, as_activation
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.plots._style import BLACK, BLUE, VERMILION, add_legend, axes

_CELLS = 160  # Along each axis.
_TICKS = [0.5, 0.7, 1, 1.4, 2]  # Of χ₁. The colours end at the first and the last.
_COLOURS = LinearSegmentedColormap.from_list("phases", [BLUE, "white", VERMILION])
_HATCH = "//"


def phase_diagram(
    activation: str | Activation | Network,
    ax: Axes | None = None,
    *,
    weight_variances: tuple[float, float] | None = None,
    bias_variances: tuple[float, float] | None = None,
    input_variance: float = 1.0,
) -> Axes:
    """χ₁ over the weight and bias variances, with the edge between order and chaos.

    Where the variance grows without bound, the plane is hatched. See `signal_propagation`.

    Parameters
    ----------
    activation
        An activation or its name; or a plain stack, whose own variances are then marked.
    weight_variances, bias_variances
        The ends of each axis. By default 0 to 4 and 0 to 0.5, or more if the mark needs it.
    input_variance
        As for `signal_propagation`.
    """
    mark = None
    if isinstance(activation, Network):
        found = signal_propagation(activation, input_variance=input_variance)
        f, mark = plain_stack(activation).activation, (found.weight_variance, found.bias_variance)
    else:
        f = as_activation(activation)
    input_variance = checks.real(input_variance, "input_variance", above=0, below=LARGEST_VARIANCE)
    reach = np.maximum((4.0, 0.5), 1.25 * np.array(mark or (0, 0)))
    weights = _axis(weight_variances, "weight_variances", reach[0])
    biases = _axis(bias_variances, "bias_variances", reach[1])
    limits = {"xlim": weights[[0, -1]], "ylim": biases[[0, -1]]}
    weights[0] = weights[0] or 1e-3 * weights[1]  # Without weights there is no map.
    variance, chi_1 = phase_grid(f, weights, biases, input_variance)
    chi_1 = chi_1.clip(_TICKS[0], _TICKS[-1])

    ax = axes(ax, xlabel="Weight variance", ylabel="Bias variance", title=str(f))
    norm = LogNorm(_TICKS[0], _TICKS[-1])
    mesh = ax.pcolormesh(weights, biases, chi_1, cmap=_COLOURS, norm=norm, rasterized=True)
    bar = ax.figure.colorbar(mesh, ax=ax, extend="both", ticks=_TICKS, format="%g")
    bar.set_label(r"$\chi_1$: ordered below 1, chaotic above")
    bar.ax.yaxis.set_minor_locator(NullLocator())
    handles: list[Any] = []
    if chi_1.min() < 1 < chi_1.max():
        ax.contour(weights, biases, chi_1, [1], colors=BLACK, linewidths=1.5)
        handles.append(Line2D([], [], color=BLACK, label="edge of chaos"))
    if (unbounded := np.isinf(variance)).any():
        ax.contourf(weights, biases, unbounded, [0.5, 1.5], colors="none", hatches=[_HATCH])
        handles.append(Patch(fill=False, hatch=_HATCH, label="unbounded variance"))
    ax.set(**limits)
    if mark:  # Unclipped, so that it is whole even on the axis, unless it lies beyond.
        (point,) = ax.plot(*mark, "o", color=BLACK, markerfacecolor="white", label="this network")
        point.set(clip_on=not ax.viewLim.contains(*mark), zorder=3)
    add_legend(ax, handles)
    return ax


def _axis(ends: Any, name: str, default: float) -> Array:
    values = checks.finite_array((0, default) if ends is None else ends, name)
    if values.shape != (2,) or not 0 <= values[0] < values[1] < 2 * LARGEST_VARIANCE:
        raise InputError(
            f"{name} must be the two ends of the axis, increasing from 0 or more, such as "
            f"(0, {default:g}); got {ends!r}."
        )
    return np.linspace(values[0], values[1], _CELLS)
