"""Pictures of kernels and of sampled outputs."""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from widelimit._limit.kernels import Kernels
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.plots._style import BLACK, BLUE, CYCLE, SKY, VERMILION, add_legend, axes

_MOST_PAIRED = 8
_LEAST_SPAN = 0.1  # Of a colour scale, relative to its larger end. Its labels then need few digits.


def _outputs(draws: ArrayLike) -> Array:
    """(draws, inputs), of the first output unit."""
    values = checks.finite_array(draws, "draws")
    if not 1 <= values.ndim <= 3 or not values.size:
        raise InputError(f"draws must come from sample or sample_limit; got shape {values.shape}.")
    return values[..., 0] if values.ndim == 3 else values.reshape(len(values), -1)


def _kernel(kernel: Any, inputs: int | None = None) -> Array:
    matrix = np.atleast_2d(
        checks.finite_array(kernel.nngp if isinstance(kernel, Kernels) else kernel, "kernel")
    )
    if matrix.ndim != 2 or (inputs and matrix.shape != (inputs, inputs)):
        raise InputError(f"kernel must be the inputs' kernel matrix; got shape {matrix.shape}.")
    return matrix


def sorted_along(places: ArrayLike, name: str, *series: Array) -> list[Array]:
    """`places` in ascending order, and in that order the first column of each of the `series`."""
    places, count = checks.finite_array(places, name).reshape(-1), len(series[0])
    if len(places) != count:
        raise InputError(f"{name} must have one number for each of the {count} inputs.")
    order = np.argsort(places)
    return [each.reshape(count, -1)[order, 0] for each in (places, *series)]


def kernel_heat_map(kernel: ArrayLike | Kernels, ax: Axes | None = None) -> Axes:
    """A matrix from `nngp` or `ntk`, with a colour bar. Of `kernels`, it draws the NNGP.

    In a large matrix the colours span the middle 99% of the entries, so that a few do not hide all.
    They span at least a tenth of the entries' size, so that a nearly constant matrix looks it.
    """
    matrix = _kernel(kernel)
    ax = axes(ax, xlabel="Input", ylabel="Input")
    rows, columns = matrix.shape
    low, high = np.quantile(matrix, [0.005, 0.995])
    is_cut = matrix.size > 400 and high - low > 1e-9 * np.ptp(matrix)
    low, high = (low, high) if is_cut else (matrix.min(), matrix.max())
    if high - low < (span := _LEAST_SPAN * max(abs(low), abs(high))):
        low, high = (high - span, high) if high > 0 else (low, low + span)
        is_cut = matrix.min() < low or matrix.max() > high
    extent = (0.5, columns + 0.5, rows + 0.5, 0.5)
    image = ax.imshow(matrix, cmap="viridis", extent=extent, vmin=low, vmax=high)
    ax.set_aspect(columns / rows)
    bar = ax.inset_axes((1.04, 0, 0.05, 1))
    ax.figure.colorbar(image, cax=bar, label="Kernel", extend="both" if is_cut else "neither")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return ax


def output_density(
    draws: ArrayLike, kernel: ArrayLike | Kernels, ax: Axes | None = None, *, row: int = 0
) -> Axes:
    """A histogram of `sample` at input `row`, against the density that `kernel` gives there."""
    outputs = _outputs(draws)
    row = checks.integer(row, "row", minimum=0, maximum=outputs.shape[1] - 1)
    deviation = math.sqrt(_kernel(kernel, outputs.shape[1])[row, row])
    if not deviation:
        raise InputError(f"The limit is constant at row {row}, so it has no density there.")
    ax = axes(ax, xlabel=f"Output at input {row + 1}", ylabel="Density")
    z = np.linspace(-4, 4, 201)
    bins = 2 * int(np.clip(len(outputs) ** (1 / 3), 4, 40)) + 1
    counts, edges = np.histogram(outputs[:, row] / deviation, bins, range=(-4, 4))
    density = counts / (len(outputs) * np.diff(edges) * deviation)
    ax.stairs(density, edges * deviation, fill=True, color=SKY, label=f"{len(outputs):,} networks")
    limit = np.exp(-z * z / 2) / (deviation * math.sqrt(2 * math.pi))
    ax.plot(z * deviation, limit, color=BLACK, label="limit")
    add_legend(ax)
    return ax


def pairs(draws: ArrayLike, kernel: ArrayLike | Kernels, ax: Axes | None = None) -> Axes:
    """Outputs at each pair of 2 to 8 inputs, with the limit's ellipses at 1 and 2 deviations."""
    outputs = _outputs(draws)
    count = outputs.shape[1]
    matrix = _kernel(kernel, count)
    if not 2 <= count <= _MOST_PAIRED:
        raise InputError(f"pairs draws 2 to {_MOST_PAIRED} inputs, not {count}. Choose some.")
    ax = axes(ax)
    ax.set_axis_off()
    turn, cell = np.linspace(0, 2 * np.pi, 100), 1 / (count - 1)
    reach = 4 * np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    for first, second in itertools.combinations(range(count), 2):
        panel = axes(ax.inset_axes((first * cell, 1 - second * cell, 0.92 * cell, 0.92 * cell)))
        points = outputs[:, [first, second]].T
        panel.plot(*points, ".", color=BLUE, markersize=2, alpha=0.4, label="networks")
        values, vectors = np.linalg.eigh(matrix[np.ix_([first, second], [first, second])])
        ellipse = vectors * np.sqrt(values.clip(0)) @ [np.cos(turn), np.sin(turn)]
        panel.plot(*ellipse, color=VERMILION, label="limit, at 1 and 2\nstandard deviations")
        panel.plot(*2 * ellipse, color=VERMILION)
        panel.set(xlim=(-reach[first], reach[first]), ylim=(-reach[second], reach[second]))
        is_lowest = second == count - 1
        panel.tick_params(labelbottom=is_lowest, labelleft=not first, labelsize="small")
        panel.set_xlabel(f"Output at input {first + 1}" if is_lowest else "", size="small")
        panel.set_ylabel("" if first else f"Output at input {second + 1}", size="small")
    # The upper right corner is empty, unless a single panel fills it.
    above = {"loc": "lower center", "bbox_to_anchor": (0.46, 0.92), "ncols": 2}
    place: dict[str, Any] = above if count == 2 else {"loc": "upper right"}
    handles = panel.lines[:2]
    ax.legend(handles=handles, fontsize="small", frameon=False, markerscale=4, **place)
    return ax


def function_draws(draws: ArrayLike, x: ArrayLike, ax: Axes | None = None) -> Axes:
    """Each draw of `sample` or `sample_limit` as a curve over `x`, one number for each input."""
    places, *curves = sorted_along(x, "x", *_outputs(draws))
    ax = axes(ax, xlabel="Input", ylabel="Output")
    for colour, curve in zip(itertools.cycle(CYCLE), curves):
        ax.plot(places, curve, color=colour, linewidth=1.3)
    return ax
