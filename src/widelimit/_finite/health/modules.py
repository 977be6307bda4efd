"""Surveys a PyTorch module, by a forward and a backward pass through a float64 copy of it.

Hooks see the layers that have parameters. A function mode sees the activations, which need not be
modules. Importing this file imports PyTorch.
"""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from widelimit._finite.health.results import LayerHealth
from widelimit._finite.health.verdict import FLAT_SLOPE, Survey, different_rows, listed
from widelimit._support.errors import FloatRangeError, InputError, NotCoveredError
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Inputs, Module
from widelimit._torch.running.global_state import seed_generators
from widelimit._torch.running.precision import mapped, tensors_in

_MOST_ROWS = 16  # Faults are factors of 100, which few inputs show.
_FEWEST_IN_TREND = 4  # Layers: two steps, and the readout.
_FIRST_STEP = 1e-3  # Adam's, for the weights that start at 0.
_MOST_STEPS = 4  # A head, a gate and a branch may all start at 0, and each waits for the one after.
_RANGES = {"tanh": (-1, 1), "sigmoid": (0, 1)}
_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "prelu", "gelu", "silu", "mish", "elu", "selu", "softplus"),
    *("hardtanh", *_RANGES),
}
_CHANNELS_FIRST = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm)


@dataclasses.dataclass
class _Layer:
    """What one layer gave in a pass. One that runs several times, as a cell does, is one layer."""

    module: nn.Module
    values: list[Tensor] = dataclasses.field(default_factory=list)
    gradients: list[Tensor] = dataclasses.field(default_factory=list)
    inactive: dict[str, float] = dataclasses.field(default_factory=dict)

    def by_unit(self, values: Tensor) -> Tensor:
        axis = 1 if isinstance(self.module, _CHANNELS_FIRST) and values.ndim > 1 else -1
        return torch.atleast_1d(values).movedim(axis, 0).unsqueeze(-1).flatten(1)


class _Pass(torch.overrides.TorchFunctionMode):
    """A forward pass, and with finite `outputs` a backward one. A quiet one skips dropout."""

    def __init__(self, copy: Module, x: Inputs, seed: int, is_quiet: bool = False) -> None:
        super().__init__()
        self.is_quiet = is_quiet
        self.layers: dict[str, _Layer] = {}
        self.activations: list[str] = []
        self.has_branches = self.has_dropout = False
        self.outputs: Tensor | None = None
        self.gradients: dict[Tensor, Tensor | None] = {}  # Of the parameters that are trained.
        self._latest: _Layer | None = None
        seed_generators(seed)
        state = torch.get_rng_state()
        with contextlib.ExitStack() as hooks, contextlib.suppress(FloatRangeError), self:
            for name, module in _layers_of(copy).items():
                hook = functools.partial(self._record, name)
                hooks.enter_context(module.register_forward_hook(hook))
            self.outputs = calls.run(copy, x)
        self.is_random = not torch.equal(state, torch.get_rng_state())
        if self.outputs is not None:
            self._differentiate(self.outputs, [p for p in copy.parameters() if p.requires_grad])

    def _record(self, name: str, module: nn.Module, _: object, output: Any) -> Any:
        found = [each for each in tensors_in(output) if each.is_floating_point() and each.numel()]
        if not found:
            return output
        if isinstance(module, nn.RNNBase) and len(found) > 1:
            # The whole stack is one operation, which shows only each layer's last state.
            self.activations += ["recurrent layer"] * module.num_layers
            for depth, state in enumerate(found[1].chunk(module.num_layers)[:-1]):
                inner = self.layers.setdefault(f"{name}, layer {depth}", _Layer(module))
                inner.values.append(state.movedim(0, -2).detach().requires_grad_())
        self._latest = self.layers.setdefault(name, _Layer(module))
        self._latest.values += [each.requires_grad_() for each in found]  # Frozen layers too.
        # The next layer may work in place.
        return mapped(lambda each: each.clone() if torch.is_tensor(each) else each, output)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").strip("_"), kwargs or {}
        if name.startswith("dropout") and kwargs.get("training") and kwargs.get("p"):
            self.has_dropout = True
            if self.is_quiet:
                return args[0]
        if name in ("add", "iadd") and len(terms := tensors_in(args)) == 2:
            self.has_branches |= terms[0].shape == terms[1].shape and terms[1].grad_fn is not None
        result = function(*args, **kwargs)
        if name in _ACTIVATIONS and self._latest and result.numel():
            self.activations.append(name)
            self._latest.inactive |= _inactive(name, self._latest.by_unit(result.detach()))
        return result

    def _differentiate(self, outputs: Tensor, parameters: list[nn.Parameter]) -> None:
        owners = [layer for layer in self.layers.values() for _ in layer.values]
        values = [each for layer in self.layers.values() for each in layer.values]
        found: Any = [None] * (len(parameters) + len(values))
        # A plain sum of the outputs would have no gradient through a softmax or a normalisation.
        mixture = torch.randn_like(outputs)
        if outputs.requires_grad and found:
            advice = "If it has activation checkpointing, turn that off."
            with calls.explained("Differentiating the module", advice):
                total = (outputs * mixture / mixture.norm()).sum()
                found = torch.autograd.grad(total, [*parameters, *values], allow_unused=True)
        self.gradients = dict(zip(parameters, found, strict=False))
        for layer, gradient in zip(owners, found[len(parameters) :], strict=True):
            layer.gradients += [] if gradient is None else [gradient]


def _without_noise(copy: Module, x: Inputs, seed: int) -> _Pass:
    """A pass in evaluation mode, since the noise of training would pass for a signal.

    Layers that keep statistics stay in their mode: they have gathered none yet.
    """
    parts = [
        part
        for part in copy.module.modules()
        if part.training and not any(map(torch.is_floating_point, part.buffers(recurse=False)))
    ]
    with contextlib.ExitStack() as restore:
        for part in parts:
            restore.callback(setattr, part, "training", True)
            part.training = False
        return _Pass(copy, x, seed, is_quiet=True)


def _layers_of(copy: Module) -> dict[str, nn.Module]:
    """By name. A parametrization, such as `weight_norm`, belongs to the layer that it serves."""
    return {
        f"{path} ({type(module).__name__})" if path else type(module).__name__: module
        for path, module in copy.module.named_modules()
        if _own_parameters(module)
        and "parametrizations" not in path
        and not isinstance(module, torch.jit.ScriptModule)
    }


def _own_parameters(module: nn.Module) -> list[nn.Parameter]:
    lists = nn.ParameterList | nn.ParameterDict
    held = [
        m for n, m in module.named_children() if isinstance(m, lists) or "parametrizations" in n
    ]
    return [*module.parameters(recurse=False), *(p for each in held for p in each.parameters())]


def _inactive(activation: str, values: Tensor) -> dict[str, float]:
    """From an activation's outputs, as (units, values)."""
    if activation in ("relu", "relu6"):
        return {"dead": float((values == 0).all(dim=1).double().mean())}
    if activation in _RANGES:
        low, high = _RANGES[activation]
        slope = 4 * (values - low) * (high - values) / (high - low) ** 2  # Over its greatest.
        return {"saturated": float((slope < FLAT_SLOPE).double().mean())}
    return {}


def _norm(tensors: list[Tensor], largest: float) -> float:
    """Infinite if an entry is NaN, or beyond the `largest` of the module's own type."""
    entries = torch.cat([each.detach().flatten() for each in tensors])
    peak = float(entries.abs().max())
    return peak * float((entries / (peak or 1)).norm()) if peak <= largest else math.inf


def _input_share(values: Tensor, rows: int) -> float | None:
    """Within a module the inputs may be on a later axis, or merged with the positions."""
    axis = values.shape.index(rows) if rows in values.shape[:2] else 0
    if not values.ndim or values.shape[axis] % rows or not values.any():
        return None
    by_row = (values.detach() / values.detach().abs().max()).movedim(axis, 0).reshape(rows, -1)
    return min(float((by_row - by_row[0]).var(dim=0).mean() / by_row.square().mean()), 1.0)


def _has_equal_units(layer: _Layer) -> bool:
    """In their values and in their gradients, so that training cannot part them."""
    if not layer.gradients or not any(p.requires_grad for p in _own_parameters(layer.module)):
        return False
    return all(
        len(each) > 1 and each.any() and torch.allclose(each, each[:1], atol=0)
        for each in map(layer.by_unit, (layer.values[0], layer.gradients[0]))
    )


def _some_rows(copy: Module, x: Inputs) -> Inputs:
    """A few different rows, unless the module needs all. It may not take a batch of one."""
    try:
        return calls.trial_inputs(copy, different_rows(x, _MOST_ROWS))[0]
    except FloatRangeError:  # The survey will find where.
        return different_rows(x, _MOST_ROWS)
    except InputError:
        return calls.trial_inputs(copy, x[[0, 0]] if len(x) == 1 else x)[0]


def survey_module(copy: Module, x: Inputs, seed: int) -> Survey:
    """It changes the parameters of `copy`."""
    batch_norm = nn.modules.batchnorm._BatchNorm
    has_batch_norm = any(isinstance(m, batch_norm) and m.training for m in copy.module.modules())
    x = _some_rows(copy, x)
    different = different_rows(x, len(x))
    first = last = quiet = _Pass(copy, x, seed)
    if first.is_random and len(different) > 1:
        with contextlib.suppress(InputError), torch.no_grad():  # It may run only in training.
            quiet = _without_noise(copy, x, seed)
    notes = []
    for _ in range(_MOST_STEPS):
        if not _move_zeros(copy, last):
            break
        last = _Pass(copy, x, seed)
        notes = ["Gradients are taken after the weights that start at 0 have moved by 0.001."]

    def health(name: str, layer: _Layer) -> LayerHealth:
        largest = torch.finfo(copy.precision.nominal_type(layer.values[0])).max
        rms = _norm(layer.values, largest) / math.sqrt(sum(map(torch.numel, layer.values)))
        gradients = last.layers.get(name, layer).gradients
        values = quiet.layers.get(name, layer).values[0]
        is_measured = len(different) > 1 and math.isfinite(rms) and values.isfinite().all()
        return LayerHealth(
            name=name,
            rms=rms,
            input_share=_input_share(values, len(x)) if is_measured else None,
            gradient=_norm(gradients, largest) if gradients else None,
            **layer.inactive,
        )

    stuck, detached, unused = _without_gradients(copy, last, x, seed)
    if stuck and first.is_random:  # Stochastic depth may have dropped the branch by chance.
        with contextlib.suppress(InputError):
            stuck = _without_gradients(copy, _without_noise(copy, x, seed), x, seed)[0]
    idle = [module for name, module in _layers_of(copy).items() if name in unused]
    used = {name: layer for name, layer in first.layers.items() if layer.module not in idle}
    if not used:
        raise NotCoveredError(
            "The outputs depend on no layer that has parameters, unless TorchScript hides it. Pass "
            "the module as it was before scripting or tracing, or pick another tensor with output=."
        )
    rows = [health(*each) for each in used.items()]
    units = [len(layer.by_unit(layer.values[0])) for layer in used.values()]
    if first.outputs is None:
        rows, units = [*rows, LayerHealth(name="the outputs", rms=math.inf)], [*units, 1]
    if unused:
        notes.append(f"The outputs do not depend on {listed(unused)}.")
    if len(first.layers) < _FEWEST_IN_TREND <= len(first.activations):
        notes.append("No trend was judged: that needs each layer to be a submodule of its own.")
    return Survey(
        layers=rows,
        units=units,
        activations=first.activations,
        x=different,
        has_branches=first.has_branches,
        has_dropout=first.has_dropout,
        has_batch_norm=has_batch_norm,
        stuck=stuck,
        detached=detached,
        symmetric=[name for name, layer in last.layers.items() if _has_equal_units(layer)],
        notes=notes,
    )


def _move_zeros(copy: Module, found: _Pass) -> bool:
    """Takes a step in the weights that are 0, which hold back the gradients of earlier layers."""
    biases = {each for name, each in copy.named_parameters() if "bias" in name}
    steps = {
        parameter: gradient.to_dense().sgn()
        for parameter, gradient in found.gradients.items()
        if gradient is not None and not parameter.any() and parameter not in biases
    }
    for parameter, step in steps.items():
        parameter.detach().sub_(_FIRST_STEP * step.nan_to_num())
    return any(parameter.any() for parameter in steps)


def _without_gradients(
    copy: Module, found: _Pass, x: Inputs, seed: int
) -> tuple[list[str], list[str], list[str]]:
    """The layers that are stuck at 0, those that are cut off, and those that are not used."""
    stuck: list[str] = []
    detached: list[str] = []
    unused: list[str] = []
    for name, module in _layers_of(copy).items():
        trained = [each for each in _own_parameters(module) if each in found.gradients]
        if any(found.gradients[each] is not None for each in trained):
            weights = [each for each in trained if each.ndim > 1]
            gradients = tensors_in([found.gradients[each] for each in weights])
            if weights and not any(map(torch.any, [*weights, *gradients])):
                stuck.append(name)
        elif trained:
            matters = name in found.layers and _moves_outputs(copy, trained, x, seed)
            (detached if matters else unused).append(name)
    return stuck, detached, unused


@torch.no_grad()
def _moves_outputs(copy: Module, parameters: list[nn.Parameter], x: Inputs, seed: int) -> bool:
    seed_generators(seed)
    before = calls.run(copy, x)
    for each in parameters:
        each += _FIRST_STEP * torch.randn_like(each)
    seed_generators(seed)
    return not torch.equal(calls.run(copy, x), before)
