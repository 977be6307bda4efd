"""The experiments of Jeremy Bernstein's lecture "Network Function Spaces"."""

from typing import Any

import numpy as np

from widelimit._finite.sampling import sample
from widelimit._limit.kernels import nngp
from widelimit._limit.sampling import sample_limit
from widelimit._networks import MLP
from widelimit._studies.examples import INPUTS
from widelimit._studies.reproductions.paper import Experiment
from widelimit._support.checks import Array


def _lecture_network(width: int, depth: int) -> MLP:
    """√2·ReLU with variance 1/fan-in is ReLU with the 2 moved into the next layer's variance."""
    return MLP([width] * depth, weight_variance=[1] + [2] * depth)


def _outputs(net: MLP, x: Array, draws: int, run: Experiment) -> Array:
    return sample(net, x, draws, rng=run.seed, **vars(run.runner))[..., 0]


def _mean_with_error(terms: Array) -> dict[str, Array]:
    error = terms.std(axis=0, ddof=1) / np.sqrt(len(terms))
    return {"sampled": terms.mean(axis=0), "standard_error": error}


def pairs(run: Experiment) -> dict[str, Any]:
    net, x = _lecture_network(1000, 2), INPUTS[:4]
    return {
        "network": net,
        "inputs": x,
        "kernel": nngp(net, x),
        "outputs": _outputs(net, x, 2000, run),
    }


def linear_neuron(run: Experiment) -> dict[str, Any]:
    net, draws = MLP([], weight_variance=INPUTS.shape[1]), 20_000  # Weights of variance 1.
    outputs = _outputs(net, INPUTS, draws, run)
    return {
        "network": net,
        "inputs": INPUTS,
        "draws": draws,
        "kernel": nngp(net, INPUTS),
        **_mean_with_error(outputs[:, :, None] * outputs[:, None, :]),
    }


def _circle(correlations: Array) -> Array:
    """Inputs of norm √2 that have these correlations with the last."""
    return np.sqrt(2) * np.column_stack([correlations, np.sqrt(1 - correlations**2)])


def arccosine(run: Experiment) -> dict[str, Any]:
    fine, coarse = np.linspace(-1, 1, 201), np.linspace(-1, 1, 11)
    width, draws, curves = 500, 5000, []
    for depth in (0, 1, 2, 4, 8):
        net = _lecture_network(width, depth)
        outputs = _outputs(net, _circle(coarse), draws, run)
        kernel = nngp(net, _circle(fine), _circle(fine[-1:]))[:, 0]
        sampled = _mean_with_error(outputs * outputs[:, -1:])
        curves.append({"depth": depth, "kernel": kernel, **sampled})
    return {
        "width": width,
        "draws": draws,
        "correlations": fine,
        "sampled_correlations": coarse,
        "curves": curves,
    }


def functions(run: Experiment) -> dict[str, Any]:
    x, draws, panels = np.linspace(-3, 3, 301)[:, None], 6, []
    for width in (3, 1000, None):
        net = MLP([width or 1] * 2, weight_variance=2, bias_variance=0.5)
        outputs = (sample if width else sample_limit)(net, x, draws, rng=run.seed)
        panels.append({"width": width, "outputs": outputs[..., 0]})
    return {
        "network": "two hidden ReLU layers, weight variance 2, bias variance 0.5",
        "inputs": x[:, 0],
        "variance": nngp(net, x).diagonal(),
        "panels": panels,
    }
