"""Reads the law of each parameter from the way that it was drawn.

A variance that is measured on m values has an error of about 1/√m, and an output's bias is a single
value. But nearly every parameter is a multiple of one array of normal or uniform variates. So we
replay each random draw that building a module makes, and look for that multiple, which is exact.

Importing this file imports PyTorch.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit._networks.laws import CUT_DEVIATION, LAWS
from widelimit._support.checks import Array, Flags
from widelimit._torch.reading.parameters import resolution
from widelimit._torch.running.calls import Module, Tensor
from widelimit._torch.running.global_state import seed_generators

_LAW_OF_CALL = {
    **dict.fromkeys(("normal_", "normal", "randn", "randn_like"), "gaussian"),
    **dict.fromkeys(("uniform_", "kaiming_uniform_", "rand", "rand_like"), "uniform"),
}
_ENTRIES_KEPT = 4096  # Of each array, evenly spaced.
_FEW = 12  # Fewer random signs can be equal by chance, so they are drawn in this many modules.
_QUANTILE_ERROR = 1e-4  # Of a normal quantile in float32, short of the far tails.
_ROUNDINGS = 8  # The most by which a parameter may differ from its multiple of the variates.


class DrawnLaw(NamedTuple):
    """Of independent, centred entries. A parameter that is never random has the deviation 0."""

    law: str
    deviation: float


class _Draw(NamedTuple):
    law: str
    size: int
    variates: Array  # Of variance 1.


def drawn_laws(build: Callable[[], Module]) -> tuple[list[Module], dict[str, DrawnLaw]]:
    """Two modules, and the law of each of their parameters that can be read, by name.

    Call it within `borrowed`. It takes two modules, since any one number is a multiple of another.
    """
    modules, draws = [], []
    for seed in range(2):
        seed_generators(seed)
        with _Replay() as replay:
            modules.append(build())
        draws.append(replay.draws)
    candidates = collections.defaultdict(list)
    # A later draw overwrites an earlier one, so the last is the likeliest.
    for first, second in reversed(list(zip(*draws, strict=False))):
        if (first.law, first.size) == (second.law, second.size):
            candidates[first.size].append((first.law, np.array([first.variates, second.variates])))

    @functools.cache
    def parameters(seed: int) -> dict[str, Tensor]:
        seed_generators(seed)
        named = (modules[seed] if seed < 2 else build()).named_parameters()
        return {name: each for name, each in named if _is_dense_and_real(each)}

    laws, users = {}, collections.defaultdict(list)
    for name, parameter in parameters(0).items():
        if name not in parameters(1) or parameters(1)[name].shape != parameter.shape:
            continue
        values = np.array([_some(parameters(seed)[name]) for seed in range(2)])
        if parameter.numel() < _FEW and values.any() and not np.ptp(np.abs(values)):
            values = np.array([_some(parameters(seed)[name]) for seed in range(_FEW)])
        if law := _law(values, candidates[parameter.numel()]):
            laws[name] = law
            if law.deviation and values.size > _FEW:
                users[values.tobytes()].append(name)
    copies = {name for names in users.values() if len(names) > 1 for name in names}
    return modules, {name: law for name, law in laws.items() if name not in copies}


def _law(values: Array, candidates: list[tuple[str, Array]]) -> DrawnLaw | None:
    """`values` and each candidate's variates are (modules, entries)."""
    if (values == values[0]).all():
        return DrawnLaw("gaussian", 0.0)
    if not np.ptp(np.abs(values)):
        return DrawnLaw("rademacher", abs(float(values[0, 0])))
    values, rounding = values[:2], _ROUNDINGS * max(resolution(values), 2.0**-23)
    for law, variates in candidates:
        factor, fits = _multiple(values, variates, rounding)
        # An embedding's row for padding is set to 0.
        if fits.mean() > 0.9 and (fits | (values == 0)).all():
            return DrawnLaw(law, factor)
        # PyTorch cuts a normal by drawing its tails again or, in older versions, by its quantiles.
        is_cut = np.abs(values).max() <= (2 + rounding) * factor
        if law == "gaussian" and is_cut and np.array_equal(fits, np.abs(variates) <= 2):
            return DrawnLaw("truncated_normal", factor * CUT_DEVIATION)
        for other in ("gaussian", "truncated_normal") if law == "uniform" else ():
            levels = (variates / math.sqrt(12) + 0.5).clip(1e-9, 1 - 1e-9)
            factor, fits = _multiple(values, LAWS[other].quantile(levels), _QUANTILE_ERROR)
            if values.size > _FEW and fits.mean() > 0.99:
                return DrawnLaw(other, factor)
    return None


def _multiple(values: Array, variates: Array, error: float) -> tuple[float, Flags]:
    """The size of the usual factor between them, and where it holds."""
    factor = float(np.median(values / np.where(variates, variates, 1)))
    return abs(factor), np.abs(values - factor * variates) < error * abs(factor)


class _Replay(torch.overrides.TorchFunctionMode):
    """Keeps the standard variates behind each draw from the global generator."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[_Draw] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (law := _LAW_OF_CALL.get(getattr(function, "__name__", ""))):
            return function(*args, **kwargs or {})
        generator = torch.Generator().set_state(torch.get_rng_state())
        result = function(*args, **kwargs or {})
        if result.is_cpu and _is_dense_and_real(result):
            variates, bound = torch.empty_like(result), math.sqrt(3)
            if law == "gaussian":
                variates.normal_(generator=generator)
            else:
                variates.uniform_(-bound, bound, generator=generator)
            self.draws.append(_Draw(law, result.numel(), _some(variates)))
        return result


def _is_dense_and_real(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 0


def _some(tensor: Tensor) -> Array:
    step = tensor.numel() // _ENTRIES_KEPT | 1  # An odd step does not stay in one column.
    return tensor.detach().reshape(-1)[::step].to("cpu", torch.float64, copy=True).numpy()
