"""Two questions of Section 1.4 of Basteri and Trevisan (2022), with their rates in the width."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from widelimit import plots
from widelimit._distance.one_input.stable import StableDistance, stable_distance
from widelimit._distance.one_input.transport_map import transport_map
from widelimit._distance.sweeps.slopes import Slope, fit_slope
from widelimit._networks import MLP
from widelimit._networks.activations import custom_activation
from widelimit._studies import INPUTS
from widelimit._studies.reproductions.paper import Experiment, Reproduction
from widelimit._support.checks import Array
from widelimit._support.phrases import counted
from widelimit.plots._style import CYCLE, MARKERS, add_legend, axes, canvas

WIDTHS = tuple(4**power for power in range(1, 9))
_FIT_FROM = 1024
_PROBABILITY = 0.999


def _draw_rate(ax: Axes, label: str, values: Sequence[float]) -> Slope:
    """Draws exact values against the width, and returns their slope at the larger widths."""
    first, place = WIDTHS.index(_FIT_FROM), len(ax.lines)
    slope = fit_slope(WIDTHS[first:], values[first:])
    assert slope is not None
    label = f"{label}: slope {slope.value:.2f}".replace(" -", " −")
    ax.loglog(WIDTHS, values, color=CYCLE[place], marker=MARKERS[place], ms=4, label=label)
    return dataclasses.replace(slope, fitted_to="exact")


def _excess_quantile(net: MLP) -> float:
    found = transport_map(net, INPUTS[:1])
    return float(found.quantile(_PROBABILITY) / (found.deviation * special.ndtri(_PROBABILITY)) - 1)


def transport(run: Experiment) -> Reproduction:
    network, figure = "ReLU, weights of variance 2/fan-in, no biases", canvas(11, 5.4)
    figure.suptitle(f"Section 1.4: the optimal map, on the input [1, 1, 1]\n{network}")
    left, right = figure.subplots(1, 2)
    narrow = MLP([4, 4], weight_variance=2)
    found = transport_map(narrow, INPUTS[:1])
    plots.transport_map(found, left)
    left.set_title(f"Two layers of width 4: {found.atom:.0%} of the outputs are 0", size="medium")
    z = found.deviation * np.linspace(-3.5, 3.5, 141)
    drawn = {"network": narrow, **found.to_dict(), "z": z}
    drawn |= {"image": found(z), "derivative": found.derivative(z)}

    axes(right, xlabel="Width", ylabel="The network's quantile over the limit's, less 1")
    right.set_title(f"The 99.9% quantile (exact; slopes from width {_FIT_FROM})", size="medium")
    curves = []
    for depth in (1, 2, 4, 8):
        nets = [MLP([width] * depth, weight_variance=2) for width in WIDTHS]
        excess = list(run.runner.map(_excess_quantile, nets, f"Depth {depth}"))
        slope = _draw_rate(right, counted(depth, "hidden layer"), excess)
        curves.append({"depth": depth, "excess": excess, "slope": slope})
    add_legend(right)
    settings = {"network": network, "inputs": INPUTS[:1], "probability": _PROBABILITY}
    return figure, {**settings, "map": drawn, "widths": WIDTHS, "curves": curves}


def _signed_power(z: Array, growth: float) -> Array:
    return np.sign(z) * np.abs(z) ** growth


def _stable_point(width: int, depth: int, alpha: float, growth: float) -> StableDistance:
    f = custom_activation(functools.partial(_signed_power, growth=growth)) if growth else "tanh"
    return stable_distance(MLP([width] * depth, activation=f), INPUTS[:1], alpha=alpha)


def stable(run: Experiment) -> Reproduction:
    figure, curves = canvas(11, 5.4), []
    figure.suptitle(
        "Section 1.4: stable weights, on the input [1, 1, 1]\n"
        f"Stated variances of 1/fan-in, no biases. Exact distances; slopes from width {_FIT_FROM}"
    )
    left, right = figure.subplots(1, 2)
    left.set_title("tanh, 2 hidden layers", size="medium")
    right.set_title("sign(z) |z|$^γ$, 1 hidden layer, α = 1.5", size="medium")
    cases = [(left, f"α = {alpha:g}", 2, alpha, 0.0) for alpha in (1.1, 1.5, 1.9, 2.0)]
    cases += [(right, f"γ = {growth:g}", 1, 1.5, growth) for growth in (0.25, 0.5, 0.7, 0.9)]
    for ax, label, depth, alpha, growth in cases:
        settings: dict[str, Any] = {"depth": depth, "alpha": alpha, "growth": growth}
        points = list(run.runner.map(functools.partial(_stable_point, **settings), WIDTHS, label))
        slope = _draw_rate(ax, label, [each.relative for each in points])
        activation = "signed power" if growth else "tanh"
        curves.append({"activation": activation, **settings, "points": points, "slope": slope})
    for ax in (left, right):
        add_legend(axes(ax, xlabel="Width", ylabel="Relative distance from the limit, $W_1$"))
    return figure, {"inputs": INPUTS[:1], "widths": WIDTHS, "curves": curves}
