"""What a `TorchModel`'s last layer is, and how much a draw of the model costs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from widelimit._networks.affine import Laws
from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array
from widelimit._torch.reading import parameters
from widelimit._torch.running import calls, readout
from widelimit._torch.running.global_state import import_torch

_FALSE_ALARM = 1e-6
_WEIGHTS_READ = 1024
# Nanoseconds: for a floating-point operation, a parameter, a value passed on, and a submodule.
_OPERATION, _PARAMETER, _VALUE, _SUBMODULE = 0.04, 15.0, 4.0, 8e4
SINGLE_PRECISION_GAIN = 3.5


class LastLayer(NamedTuple):
    laws: Laws
    weight_deviation: float
    bias_deviation: float
    bias_error: float  # Relative, of its variance.


def first_unit(name: str, module: Any, x: NDArray[Any]) -> tuple[Array, float]:
    """The weights and the bias that give the first output."""
    layer = module.get_submodule(name)
    if import_torch().nn.parameter.is_lazy(layer.weight):
        calls.run(module, x)
    weights = layer.weight[0, :_WEIGHTS_READ].detach().numpy().copy()
    return weights, 0.0 if layer.bias is None else layer.bias[0].item()


def last_layer(weights: Array, biases: Array) -> LastLayer | None:
    """From many draws of `first_unit`. None unless they are independent, and of a law we know."""
    if not weights.any():
        return None
    weight_law, weight_deviation = _law(weights.ravel())
    # A bias that never changes only shifts the output.
    bias_law, bias_deviation = _law(biases) if np.ptp(biases) else ("gaussian", 0.0)
    if not (weight_law and bias_law and _are_independent(weights / weight_deviation, weight_law)):
        return None
    error = 2 / len(biases) if bias_law == "uniform" else math.sqrt(2 / len(biases))
    return LastLayer(Laws(weight_law, bias_law), weight_deviation, bias_deviation, error)


def _law(values: Array) -> tuple[str | None, float]:
    """The likeliest law and its deviation, unless the Kolmogorov–Smirnov test rejects it."""
    law, count = parameters.likeliest_law([values])[0], len(values)
    deviation = math.sqrt(np.square(values).mean())
    if law == "uniform":  # Its largest value says more than its mean square.
        deviation = np.abs(values).max() * (1 + 1 / count) / math.sqrt(3)
    quantiles = LAWS[law].quantile((np.arange(256) + 0.5) / 256) * deviation
    ordered, levels = np.sort(values), (np.arange(256) + 0.5) / 256
    below, above = (
        np.searchsorted(ordered, quantiles + sign * 1e-6 * deviation) for sign in (-1, 1)
    )
    gap = np.maximum(below / count - levels, levels - above / count).max()
    return law if special.kolmogorov(
        max(gap, 0) * math.sqrt(count)
    ) > _FALSE_ALARM else None, deviation


def _are_independent(weights: Array, law: str) -> bool:
    """Sums of independent terms have known variances. Orthogonal or centred rows do not."""
    terms = weights.shape[1]
    sums, squares = weights.sum(axis=1), np.square(weights).sum(axis=1)
    expected = terms * (2 + LAWS[law].excess_kurtosis)
    return 0.5 < np.square(sums).mean() / terms < 2 and (
        not expected or 0.3 < squares.var() / expected < 3
    )


def read_features(name: str | None, single: bool, module: Any, x: NDArray[Any]) -> Array:
    """For each input what the first output's unit reads, or without a `name`, that output."""
    if single:
        module.to_float32()
    outputs, seen = readout._watched(module, x, {name: module.get_submodule(name)} if name else {})
    if not name:
        return outputs[:, :1].numpy()
    features = seen[0][1]
    return features.reshape(len(x), -1, features.shape[-1])[:, 0].double().numpy()


def draw_nanoseconds(module: Any, x: NDArray[Any]) -> tuple[float, float]:
    """The rough costs of building the module and of running it, counted and not timed."""
    torch, values = import_torch(), []

    def count(part: Any, arguments: Any, output: Any) -> None:
        values.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    parts = [
        part for part in module.module.modules() if not isinstance(part, torch.jit.ScriptModule)
    ]
    hooks = [part.register_forward_hook(count) for part in parts]
    calls.run(module, x)
    for hook in hooks:
        hook.remove()
    building = _SUBMODULE * len(parts) + _PARAMETER * sum(p.numel() for p in module.parameters())
    return building, _OPERATION * calls.operations(module, x) + _VALUE * sum(values)
