"""The experiments of Jeremy Bernstein's lecture "Network Function Spaces"."""

import numpy as np

from widelimit import plots
from widelimit._finite.public import sample, sample_limit
from widelimit._limit.kernels import nngp
from widelimit._networks import MLP
from widelimit._studies import INPUTS
from widelimit._studies.reproductions.paper import Experiment, Reproduction, shared_legend
from widelimit._support.checks import Array
from widelimit._support.phrases import counted
from widelimit.plots._style import BLACK, CYCLE, GREY, MARKERS, VERMILION, add_legend, axes, canvas


def _lecture_network(width: int, depth: int) -> MLP:
    """√2·ReLU with variance 1/fan-in is ReLU with the 2 moved into the next layer's variance."""
    return MLP([width] * depth, weight_variance=[1] + [2] * depth)


def _outputs(net: MLP, x: Array, draws: int, run: Experiment) -> Array:
    return sample(net, x, draws, rng=run.seed, **vars(run.runner))[..., 0]


def _mean_with_error(terms: Array) -> dict[str, Array]:
    error = terms.std(axis=0, ddof=1) / np.sqrt(len(terms))
    return {"sampled": terms.mean(axis=0), "standard_error": error}


def pairs(run: Experiment) -> Reproduction:
    net, x, figure = _lecture_network(1000, 2), INPUTS[:4], canvas(7, 7)
    kernel, outputs = nngp(net, x), _outputs(net, x, 2000, run)
    figure.suptitle(f"{len(outputs):,} random 3-layer ReLU networks of width 1000")
    plots.pairs(outputs, kernel, figure.subplots())
    return figure, {"network": net, "inputs": x, "kernel": kernel, "outputs": outputs}


def linear_neuron(run: Experiment) -> Reproduction:
    net, draws = MLP([], weight_variance=INPUTS.shape[1]), 20_000  # Weights of variance 1.
    kernel, outputs = nngp(net, INPUTS), _outputs(net, INPUTS, draws, run)
    sampled = _mean_with_error(outputs[:, :, None] * outputs[:, None, :])

    figure = canvas(9.5, 4.2)
    figure.suptitle("A linear neuron with standard normal weights has covariance ⟨x, x′⟩")
    left, right = figure.subplots(1, 2)
    plots.kernel_heat_map(kernel, left)
    axes(right, xlabel="⟨x, x′⟩", ylabel="Covariance of the two outputs")
    right.axline((0, 0), slope=1, color=BLACK, linewidth=1, label="theory")
    upper = np.triu_indices(len(kernel))
    points = kernel[upper], sampled["sampled"][upper], 2 * sampled["standard_error"][upper]
    label = f"{draws:,} neurons, ± 2 standard errors"
    right.errorbar(*points, fmt="o", color=VERMILION, markersize=3, label=label)
    add_legend(right)
    return figure, {"network": net, "inputs": INPUTS, "draws": draws, "kernel": kernel, **sampled}


def _circle(correlations: Array) -> Array:
    """Inputs of norm √2 that have these correlations with the last."""
    return np.sqrt(2) * np.column_stack([correlations, np.sqrt(1 - correlations**2)])


def arccosine(run: Experiment) -> Reproduction:
    fine, coarse = np.linspace(-1, 1, 201), np.linspace(-1, 1, 11)
    width, draws, curves, figure = 500, 5000, [], canvas(7, 5.2)
    ax = figure.subplots()
    axes(ax, xlabel="Correlation of the inputs", ylabel="Covariance of the outputs")
    ax.set_title(
        "The arccosine map, composed once for each hidden layer\n"
        f"Lines: the limit. Points: {draws:,} networks of width {width}, ± 2 standard errors",
        size="medium",
    )
    for depth, colour, marker in zip((0, 1, 2, 4, 8), CYCLE, MARKERS, strict=False):
        net = _lecture_network(width, depth)
        outputs = _outputs(net, _circle(coarse), draws, run)
        kernel = nngp(net, _circle(fine), _circle(fine[-1:]))[:, 0]
        sampled = _mean_with_error(outputs * outputs[:, -1:])
        curves.append({"depth": depth, "kernel": kernel, **sampled})
        ax.plot(fine, kernel, color=colour)
        points = coarse, sampled["sampled"], 2 * sampled["standard_error"]
        ax.errorbar(*points, fmt=marker, color=colour, ms=4, label=counted(depth, "hidden layer"))
    add_legend(ax)
    grids = {"correlations": fine, "sampled_correlations": coarse}
    return figure, {"width": width, "draws": draws, **grids, "curves": curves}


def functions(run: Experiment) -> Reproduction:
    network = "two hidden ReLU layers, weight variance 2, bias variance 0.5"
    x, draws, panels, figure = np.linspace(-3, 3, 301), 6, [], canvas(12, 4.2)
    figure.suptitle(f"Random functions: {network}")
    for ax, width in zip(figure.subplots(1, 3, sharey=True), (3, 1000, None), strict=True):
        net = MLP([width or 1] * 2, weight_variance=2, bias_variance=0.5)
        outputs = (sample if width else sample_limit)(net, x[:, None], draws, rng=run.seed)[..., 0]
        panels.append({"width": width, "outputs": outputs})
        variance = nngp(net, x[:, None]).diagonal()
        spread, label = 2 * np.sqrt(variance), "± 2 standard deviations of the limit"
        ax.fill_between(x, -spread, spread, color=GREY, alpha=0.15, linewidth=0, label=label)
        plots.function_draws(outputs, x, ax)
        ax.set_title(f"Width {width}" if width else "Infinite width")
    shared_legend(figure, 1)
    return figure, {"network": network, "inputs": x, "variance": variance, "panels": panels}
