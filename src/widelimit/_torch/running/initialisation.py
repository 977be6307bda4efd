"""Reads the law of each parameter from the way that it was drawn.

A variance that is measured on m values has an error of about 1/√m, and an output's bias is a single
value. But nearly every parameter is a multiple of one array of normal or uniform variates. So we
replay each random draw that building a module makes, and look for that multiple, which is exact.

Importing this file imports PyTorch.
"""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit._networks.laws import CUT_DEVIATION
from widelimit._support.checks import Array
from widelimit._torch.reading.parameters import resolution
from widelimit._torch.running.calls import Module, Tensor
from widelimit._torch.running.global_state import seed_generators

_LAW_OF_CALL = {
    **dict.fromkeys(("normal_", "normal", "randn", "randn_like"), "gaussian"),
    **dict.fromkeys(("uniform_", "kaiming_uniform_", "rand", "rand_like"), "uniform"),
}
_ENTRIES_KEPT = 4096  # Of each array, evenly spaced.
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
    arrays: list[dict[str, tuple[int, Array]]] = []
    modules, draws = [], []
    for seed in range(2):
        seed_generators(seed)
        with _Replay() as replay:
            modules.append(module := build())
        dense = [(n, p) for n, p in module.named_parameters() if _is_dense_and_real(p)]
        arrays.append({name: (each.numel(), _some(each)) for name, each in dense})
        draws.append(replay.draws)
    candidates: dict[int, list[_Draw]] = {}
    # A later draw overwrites an earlier one, so the last is the likeliest.
    for first, second in reversed(list(zip(*draws, strict=False))):
        if first[:2] == second[:2]:
            both = first._replace(variates=np.append(first.variates, second.variates))
            candidates.setdefault(first.size, []).append(both)
    laws, users = {}, collections.defaultdict(list)
    for name in arrays[0].keys() & arrays[1].keys():
        (size, one), (other_size, other) = (each[name] for each in arrays)
        if np.array_equal(one, other):
            laws[name] = DrawnLaw("gaussian", 0.0)
        elif size == other_size and (law := _law(np.append(one, other), candidates.get(size, []))):
            laws[name] = law
            standard = np.append(one, other) / law.deviation
            if law.law != "rademacher":  # A few signs can be equal by chance.
                users[standard.round(4).tobytes()].append(name)
    copies = {name for names in users.values() if len(names) > 1 for name in names}
    return modules, {name: law for name, law in laws.items() if name not in copies}


def _law(values: Array, candidates: list[_Draw]) -> DrawnLaw | None:
    rounding = _ROUNDINGS * max(resolution(values), 2.0**-23)
    if np.ptp(np.abs(values)) == 0 and len(values) > 2:
        return DrawnLaw("rademacher", abs(float(values[0])))
    for law, _, variates in candidates:
        factor = float(np.median(values / np.where(variates, variates, 1)))
        fits = np.abs(values - factor * variates) <= rounding * abs(factor)
        # An embedding's row for padding is set to 0.
        if fits.mean() > 0.9 and (fits | (values == 0)).all() and values.any():
            return DrawnLaw(law, abs(factor))
        is_cut = np.abs(values).max() <= (2 + rounding) * abs(factor)
        if law == "gaussian" and is_cut and np.array_equal(fits, np.abs(variates) <= 2):
            return DrawnLaw("truncated_normal", abs(factor) * CUT_DEVIATION) if fits.any() else None
    return None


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
