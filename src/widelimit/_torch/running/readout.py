"""The Linear layer that gives a module's outputs: which it is, what it reads, and its law."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from widelimit._networks.affine import Laws
from widelimit._networks.laws import LAWS
from widelimit._support.checks import Array
from widelimit._torch.reading import parameters
from widelimit._torch.running.calls import Inputs, Module, Tensor, run
from widelimit._torch.running.global_state import import_torch

_FALSE_ALARM = 1e-6  # The chance that the test of a law rejects the right one.
_LEVELS = (np.arange(256) + 0.5) / 256  # The probabilities at which that test looks.
_ATOM = 1e-6  # In deviations. Values this near to a quantile count as equal to it.
_WEIGHTS_READ = 1024  # Of each draw. They are enough to tell the law.


class ReadoutLaw(NamedTuple):
    laws: Laws
    weight_deviation: float
    bias_deviation: float
    bias_error: float  # Relative, of its variance.


def find_readout(module: Module, x: Inputs) -> str | None:
    """The name of the Linear that gives the outputs, if its weights are centred, independent
    and used nowhere else."""
    torch = import_torch()
    linear = {n: part for n, part in module.named_modules() if isinstance(part, torch.nn.Linear)}
    outputs, seen = _watched(module, x, linear)
    if not seen:
        return None
    name, given = seen[-1]
    layer = linear[name]
    uses = sum(each is layer.weight for _, each in module.named_parameters(remove_duplicate=False))
    if uses > 1 or sum(each == name for each, _ in seen) > 1:
        return None
    if given is None or layer.weight.is_complex() or layer.weight.layout != torch.strided:
        return None
    if parameters.fault(layer.weight.detach().numpy()):
        return None
    expected = torch.nn.functional.linear(given, layer.weight, layer.bias)
    if expected.shape[0] != len(x) or expected.numel() != outputs.numel():
        return None
    return name if torch.allclose(expected.reshape(outputs.shape), outputs, 1e-12, 0) else None


def features(name: str | None, module: Module, x: Inputs) -> Tensor:
    """What the Linear of this `name` reads, or else the outputs, as (inputs, positions, terms)."""
    outputs, seen = _watched(module, x, {name: module.get_submodule(name)} if name else {})
    values = seen[0][1] if name else outputs
    return values.reshape(len(x), -1, values.shape[-1])


def covariance_terms(name: str | None, module: Module, x: Inputs) -> tuple[Array, float, float]:
    """The products of the `features` between all inputs, and the mean squared weight and bias.

    Without a `name`, the outputs count as the features of one more unit.
    """
    values = features(name, module, x)
    products = (values.flatten(1) @ values.flatten(1).T / values.shape[1]).numpy()
    if name is None:
        return products, 1 / values.shape[2], 0.0
    layer = module.get_submodule(name)
    bias_square = 0.0 if layer.bias is None else layer.bias.detach().square().mean().item()
    return products, layer.weight.detach().square().mean().item(), bias_square


def _watched(module: Module, x: Inputs, parts: dict[str, Module]) -> tuple[Tensor, list[Any]]:
    """The outputs, and the name and input of each call of one of the `parts`."""
    seen, names = [], {part: name for name, part in parts.items()}

    def record(part: Module, arguments: tuple[Any, ...], options: dict[str, Any], _: Any) -> None:
        given = (*arguments, *options.values())[0]
        # The tensors of a torch.func transform do not outlive it.
        is_transformed = import_torch()._C._functorch.is_functorch_wrapped_tensor(given)
        seen.append((names[part], None if is_transformed else given.detach()))

    with contextlib.ExitStack() as hooks:
        for part in names:
            hooks.enter_context(part.register_forward_hook(record, with_kwargs=True))
        return run(module, x).detach(), seen


def first_unit(name: str, module: Module, x: Inputs) -> tuple[Array, float]:
    """The weights and the bias that give the first output."""
    layer = module.get_submodule(name)
    if import_torch().nn.parameter.is_lazy(layer.weight):
        run(module, x)
    weights = layer.weight[0, :_WEIGHTS_READ].detach().numpy().astype(float)
    return weights, 0.0 if layer.bias is None else layer.bias[0].item()


def readout_law(units: Iterable[tuple[Array, float]]) -> ReadoutLaw | None:
    """From many draws of `first_unit`. None unless they are independent, and of a law we know."""
    weights, biases = map(np.array, zip(*units, strict=True))
    if not weights.any():
        return None
    weight_law, weight_deviation = _law(weights.ravel())
    # A bias that never changes only shifts the output.
    bias_law, bias_deviation = _law(biases) if np.ptp(biases) else ("gaussian", 0.0)
    if not (weight_law and bias_law and _are_independent(weights / weight_deviation, weight_law)):
        return None
    error = 2 / len(biases) if bias_law == "uniform" else math.sqrt(2 / len(biases))
    return ReadoutLaw(Laws(weight_law, bias_law), weight_deviation, bias_deviation, error)


def _law(values: Array) -> tuple[str | None, float]:
    """The likeliest law and its deviation, unless the Kolmogorov–Smirnov test rejects it."""
    law, count = parameters.likeliest_law([values])[0], len(values)
    deviation = math.sqrt(np.square(values).mean())
    if law == "uniform":  # Its largest value says more than its mean square.
        deviation = np.abs(values).max() * (1 + 1 / count) / math.sqrt(3)
    quantiles, ordered = LAWS[law].quantile(_LEVELS) * deviation, np.sort(values)
    below = np.searchsorted(ordered, quantiles - _ATOM * deviation) / count
    above = np.searchsorted(ordered, quantiles + _ATOM * deviation) / count
    gap = np.maximum(below - _LEVELS, _LEVELS - above).max(initial=0)
    fits = special.kolmogorov(gap * math.sqrt(count)) > _FALSE_ALARM
    return law if fits else None, deviation


def _are_independent(weights: Array, law: str) -> bool:
    """Sums of independent terms have known variances. Orthogonal or centred rows do not."""
    terms = weights.shape[1]
    sums, squares = weights.sum(axis=1), np.square(weights).sum(axis=1)
    expected = terms * (2 + LAWS[law].excess_kurtosis)
    return 0.5 < np.square(sums).mean() / terms < 2 and (
        not expected or 0.3 < squares.var() / expected < 3
    )
