"""The figures of `widelimit reproduce`: each name's computation, and its drawing."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from matplotlib.figure import Figure

from widelimit._studies.reproductions import lecture, paper
from widelimit._support.phrases import counted
from widelimit.plots import _outputs
from widelimit.plots._convergence import Curves, distance_axes, value_name
from widelimit.plots._legends import add_legend
from widelimit.plots._style import (
    BLACK,
    BLUE,
    CYCLE,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    PURPLE,
    VERMILION,
    axes,
    canvas,
)

Numbers: TypeAlias = dict[str, Any]


def _shared_legend(figure: Figure, columns: int) -> None:
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False
    )


def _convergence_panels(numbers: Numbers, title: str, fitted_up_to: int = 1024) -> Figure:
    columns = len(numbers["panels"]) // 2
    figure, widths = canvas(4.6 * columns, 8.6), np.array(numbers["widths"])
    figure.suptitle(f"{title}\n{numbers['network']}")
    for ax, panel in zip(figure.subplots(2, columns).flat, numbers["panels"], strict=True):
        curve, slopes = panel["curve"], panel["slopes"]
        Curves(distance_axes(ax, {curve.p})).draw(curve.points, value_name(curve.points), None, "o")
        fit, used = slopes[f"two_sample_up_to_{fitted_up_to}"], widths[widths <= fitted_up_to]
        ax.plot(
            used, fit.factor * used**fit.value, color=BLACK, linewidth=1, label="two-sample fit"
        )
        ax.plot(
            widths,
            widths**-0.5,
            color=PURPLE,
            linestyle=(0, (8, 2, 1, 2, 1, 2)),
            label="$n^{-1/2}$",
        )
        shape = counted(curve.depth, "hidden layer"), counted(len(panel["inputs"]), "input")
        if slopes["true_from_1024"].fitted_to == "exact":
            true = f"true slope {slopes['true_from_1024'].value:.2f} (n ≥ 1024, exact)"
        else:  # Brackets pin a slope only over a long range of widths.
            true = f"{slopes['from_64'].brief()} (n ≥ 64, from the brackets)"
        lines = [
            f"{', '.join(shape)}, p = {curve.p:g}, N = {panel['draws']:,}",
            f"two-sample slope {fit.value:.2f} (n ≤ {used[-1]})"
            + "; no proven bound" * (curve.p > 2),
            true,
        ]
        ax.set_title("\n".join(lines).replace(" -", " −"), size="medium")
    _shared_legend(figure, 2 * columns - 1 if columns == 2 else 4)
    return figure


def _figure2(numbers: Numbers) -> Figure:
    return _convergence_panels(numbers, "Figure 2: one input, [1, 1, 1], at four depths")


def _figure3(numbers: Numbers) -> Figure:
    title = "Figure 3: with more inputs, the two-sample estimate meets its noise floor sooner"
    return _convergence_panels(numbers, title, fitted_up_to=64)


def _figure4(numbers: Numbers) -> Figure:
    return _convergence_panels(numbers, "Figure 4: one input, [1, 1, 1], at four orders p")


def _depth(numbers: Numbers) -> Figure:
    figure = canvas(12, 7.5)
    figure.suptitle(
        f"Remark 3.2: depth at a fixed width of {numbers['width']}, on the input [1, 1, 1]"
    )
    for ax, panel in zip(figure.subplots(2, 3).flat, numbers["panels"], strict=True):
        axes(ax, xlabel="Hidden layers", ylabel="Distance to the limit, $W_2$", yscale="log")
        for name, label, colour, style in (
            ("distance", "true distance", BLUE, "o-"),
            ("bound", "sharpest proven bound", GREEN, "--"),
            ("paper_bound", "Theorem 3.1", ORANGE, "-."),
            ("limit_size", "size of the limit", GREY, ":"),
        ):
            ax.plot(numbers["depths"], panel[name], style, color=colour, markersize=4, label=label)
        title = (
            "{activation}, {regime} the critical variance\n"
            "weights {weight_variance:.3g}, biases {bias_variance:g}"
        )
        ax.set_title(title.format(**panel), size="medium")
    _shared_legend(figure, 4)
    return figure


def _pairs(numbers: Numbers) -> Figure:
    figure = canvas(7, 7)
    figure.suptitle(f"{len(numbers['outputs']):,} random 3-layer ReLU networks of width 1000")
    _outputs.pairs(numbers["outputs"], numbers["kernel"], figure.subplots())
    return figure


def _linear_neuron(numbers: Numbers) -> Figure:
    figure = canvas(9.5, 4.2)
    figure.suptitle("A linear neuron with standard normal weights has covariance ⟨x, x′⟩")
    left, right = figure.subplots(1, 2)
    _outputs.kernel_heat_map(numbers["kernel"], left)
    upper = np.triu_indices(len(numbers["kernel"]))
    exact, sampled, error = (
        numbers[name][upper] for name in ("kernel", "sampled", "standard_error")
    )
    axes(right, xlabel="⟨x, x′⟩", ylabel="Covariance of the two outputs")
    right.axline((0, 0), slope=1, color=BLACK, linewidth=1, label="theory")
    label = f"{numbers['draws']:,} neurons, ± 2 standard errors"
    right.errorbar(exact, sampled, 2 * error, fmt="o", color=VERMILION, markersize=3, label=label)
    add_legend(right)
    return figure


def _arccosine(numbers: Numbers) -> Figure:
    figure = canvas(7, 5.2)
    ax = axes(
        figure.subplots(), xlabel="Correlation of the inputs", ylabel="Covariance of the outputs"
    )
    ax.set_title(
        "The arccosine map, composed once for each hidden layer\n"
        f"Lines: the limit. Points: {numbers['draws']:,} networks of width {numbers['width']}, "
        "± 2 standard errors",
        size="medium",
    )
    for curve, colour, marker in zip(numbers["curves"], CYCLE, MARKERS, strict=False):
        ax.plot(numbers["correlations"], curve["kernel"], color=colour)
        points = numbers["sampled_correlations"], curve["sampled"], 2 * curve["standard_error"]
        label = counted(curve["depth"], "hidden layer")
        ax.errorbar(*points, fmt=marker, color=colour, markersize=4, label=label)
    add_legend(ax)
    return figure


def _functions(numbers: Numbers) -> Figure:
    figure, spread = canvas(12, 4.2), 2 * np.sqrt(numbers["variance"])
    figure.suptitle(f"Random functions: {numbers['network']}")
    for ax, panel in zip(figure.subplots(1, 3, sharey=True), numbers["panels"], strict=True):
        label = "± 2 standard deviations of the limit"
        ax.fill_between(
            numbers["inputs"], -spread, spread, color=GREY, alpha=0.15, linewidth=0, label=label
        )
        _outputs.function_draws(panel["outputs"], numbers["inputs"], ax)
        ax.set_title(f"Width {panel['width']}" if panel["width"] else "Infinite width")
    _shared_legend(figure, 1)
    return figure


FIGURES: dict[str, tuple[Callable[[paper.Experiment], Numbers], Callable[[Numbers], Figure]]] = {
    "figure2": (paper.figure2, _figure2),
    "figure3": (paper.figure3, _figure3),
    "figure4": (paper.figure4, _figure4),
    "depth": (paper.depth, _depth),
    "pairs": (lecture.pairs, _pairs),
    "linear-neuron": (lecture.linear_neuron, _linear_neuron),
    "arccosine": (lecture.arccosine, _arccosine),
    "functions": (lecture.functions, _functions),
}
