"""The experiments of Basteri and Trevisan (2022): Figures 2 to 4, and Remark 3.2."""

import dataclasses
from typing import Any, TypeAlias

import numpy as np
from matplotlib.figure import Figure

from widelimit._distance.bounds import bound
from widelimit._distance.sweeps.public import Curve, slope_of, sweep
from widelimit._distance.sweeps.slopes import Slope, fit_slope
from widelimit._limit.kernels import critical_weight_variance
from widelimit._networks import MLP
from widelimit._studies import INPUTS
from widelimit._support.parallel import Runner
from widelimit._support.phrases import counted
from widelimit.plots._convergence import distance_axes, draw_curve, value_name
from widelimit.plots._style import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, axes, canvas

Reproduction: TypeAlias = tuple[Figure, dict[str, Any]]

WIDTHS = tuple(2**power for power in range(1, 13))
DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_DRAWS_ON_A_LINE = 100_000  # As in the paper. In one dimension, transport is only a sort.
_BRACKET_EFFORT = 0.1  # Figure 3 has sixty brackets.
_LONG_DASH_DOTS = (0, (8, 2, 1, 2, 1, 2))


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What every reproduction is given."""

    draws: int  # Of each sample, in more than one dimension.
    seed: int
    runner: Runner


def shared_legend(figure: Figure, columns: int) -> None:
    artists = (each for ax in figure.axes for each in ax.get_legend_handles_labels()[0])
    handles = {each.get_label(): each for each in artists}.values()
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)


def _panels(run: Experiment, inputs: int, **grid: Any) -> list[dict[str, Any]]:
    draws = _DRAWS_ON_A_LINE if inputs == 1 else run.draws
    options: dict[str, Any] = {"effort": _BRACKET_EFFORT, "rng": run.seed, **vars(run.runner)}
    found = sweep(MLP([1]), INPUTS[:inputs], widths=WIDTHS, draws=draws, **grid, **options)
    return [
        {"inputs": INPUTS[:inputs], "draws": draws, "curve": curve, "slopes": _slopes(curve)}
        for curve in found.curves
    ]


def _slopes(curve: Curve) -> dict[str, Any]:
    sampled = [each.empirical_distance.value for each in curve.points if each.empirical_distance]

    def fitted(widest: int) -> Slope | None:
        widths = [width for width in WIDTHS if width <= widest]
        return fit_slope(widths, sampled[: len(widths)])

    return {
        "two_sample_up_to_64": fitted(64),
        "two_sample_up_to_1024": fitted(1024),
        # The name is older than `fitted_to`, which says if the value is the true distance's.
        "true_from_1024": slope_of([each for each in curve.points if each.width >= 1024]),
        "from_64": slope_of([each for each in curve.points if each.width >= 64]),
    }


def _convergence(panels: list[dict[str, Any]], title: str, fit_up_to: int = 1024) -> Reproduction:
    network = "ReLU, weights of variance 1/fan-in, no biases, one output"
    columns, widths = len(panels) // 2, np.array(WIDTHS)
    figure = canvas(4.6 * columns, 8.6)
    figure.suptitle(f"{title}\n{network}")
    for ax, panel in zip(figure.subplots(2, columns).flat, panels, strict=True):
        curve, slopes = panel["curve"], panel["slopes"]
        draw_curve(distance_axes(ax, {curve.p}), curve.points, value_name(curve.points))
        fit, used = slopes[f"two_sample_up_to_{fit_up_to}"], widths[widths <= fit_up_to]
        ax.plot(used, fit.factor * used**fit.value, color=BLACK, lw=1, label="two-sample fit")
        ax.plot(widths, widths**-0.5, color=PURPLE, linestyle=_LONG_DASH_DOTS, label="$n^{-1/2}$")
        shape = f"{counted(curve.depth, 'hidden layer')}, {counted(len(panel['inputs']), 'input')}"
        remark = "; no proven bound" if curve.p > 2 else ""
        if slopes["true_from_1024"].fitted_to == "exact":
            true = f"true slope {slopes['true_from_1024'].value:.2f} (n ≥ 1024, exact)"
        else:  # Brackets pin a slope only over a long range of widths.
            true = f"{slopes['from_64'].brief()} (n ≥ 64, from the brackets)"
        heading = (
            f"{shape}, p = {curve.p:g}, N = {panel['draws']:,}\n"
            f"two-sample slope {fit.value:.2f} (n ≤ {used[-1]}){remark}\n{true}"
        )
        ax.set_title(heading.replace(" -", " −"), size="medium")
    shared_legend(figure, columns + 1)
    return figure, {"network": network, "widths": WIDTHS, "panels": panels}


def figure2(run: Experiment) -> Reproduction:
    title = "Figure 2: one input, [1, 1, 1], at four depths"
    return _convergence(_panels(run, 1, depths=[1, 2, 3, 4]), title)


def figure3(run: Experiment) -> Reproduction:
    title = "Figure 3: with more inputs, the two-sample estimate meets its noise floor sooner"
    return _convergence([_panels(run, inputs)[0] for inputs in range(1, 7)], title, fit_up_to=64)


def figure4(run: Experiment) -> Reproduction:
    title = "Figure 4: one input, [1, 1, 1], at four orders p"
    return _convergence(_panels(run, 1, p=[1, 2, 4, 8]), title)


def depth(run: Experiment) -> Reproduction:
    width, x, panels, figure = 256, INPUTS[:1], [], canvas(12, 7.5)
    figure.suptitle(f"Remark 3.2: depth at a fixed width of {width}, on the input [1, 1, 1]")
    for activation, bias in (("relu", 0.0), ("tanh", 0.05)):
        critical = critical_weight_variance(activation, bias_variance=bias)
        for regime, weight in (
            ("below", critical / 2),
            ("at", critical),
            ("above", 1.5 * critical),
        ):
            net = MLP([width], activation=activation, weight_variance=weight, bias_variance=bias)
            found = sweep(net, x, widths=[width], depths=DEPTHS, rng=run.seed, **vars(run.runner))
            nets = (dataclasses.replace(net, hidden=(width,) * each) for each in DEPTHS)
            panel: dict[str, Any] = {
                "activation": activation,
                "weight_variance": weight,
                "bias_variance": bias,
                "regime": regime,
                "critical_weight_variance": critical,
                "distance": [point.distance.value for point in found.points],
                "limit_size": [point.distance.limit_size for point in found.points],
                "bound": [point.bound and point.bound.value for point in found.points],
                "paper_bound": [bound(each, x, method="paper").value for each in nets],
            }
            panels.append(panel)
            ax = figure.add_subplot(2, 3, len(panels), yscale="log")
            axes(ax, xlabel="Hidden layers", ylabel="Distance to the limit, $W_2$")
            ax.plot(DEPTHS, panel["distance"], "o-", color=BLUE, ms=4, label="true distance")
            ax.plot(DEPTHS, panel["bound"], "--", color=GREEN, label="sharpest proven bound")
            ax.plot(DEPTHS, panel["paper_bound"], "-.", color=ORANGE, label="Theorem 3.1")
            ax.plot(DEPTHS, panel["limit_size"], ":", color=GREY, label="size of the limit")
            title = f"{activation}, {regime} the critical variance"
            ax.set_title(f"{title}\nweights {weight:.3g}, biases {bias:g}", size="medium")
    shared_legend(figure, 4)
    return figure, {"width": width, "inputs": x, "depths": DEPTHS, "panels": panels}
