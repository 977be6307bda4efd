"""The user's training, and changes to it: as functions, and as the lines of code that do the same.

Each change is a factor (width / base)^power. So at the base width the training stays as it was.
"""

import dataclasses
import fnmatch
import logging
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from widelimit._support.errors import InputError
from widelimit._torch import TorchModel
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Module, Tensor
from widelimit._torch.running.global_state import import_torch
from widelimit.stored import stored_by_name

SMALL_EPS = 1e-12
_NUMBER = r"(?<![^.])\d+(?=\.)"  # A whole part of a dotted name, other than the last.
_LINE = 88  # Characters.
_OVERWRITTEN = (
    "Every group of the corrected optimiser was given the same rate, which undoes the correction. "
    "Multiply each group's own rate, as LambdaLR does, or give OneCycleLR a list of them."
)


@stored_by_name
class Training(NamedTuple):
    model: TorchModel
    loss: Callable[[Module, Any], Tensor]
    optimizer: Callable[[Module, int], Any]
    step: Callable[[Module, Any, Any], object] | None


@stored_by_name
class Multiplier(NamedTuple):
    """On the first input of a submodule, or else on the first of so many `parts` of its output."""

    layer: str
    parts: int
    power: float
    reason: str

    def attach(self, module: Module, ratio: float) -> None:
        layer, factor = module.get_submodule(self.layer), ratio**self.power
        register = layer.register_forward_hook if self.parts else layer.register_forward_pre_hook
        register(_Scaling(factor, self.parts))

    def code(self) -> str:
        factor = f"c=ratio**{self.power:g}"  # Bound now, since the next module changes `ratio`.
        if not self.parts:
            return f"register_forward_pre_hook(lambda _, x, {factor}: (x[0] * c, *x[1:]))"
        if self.parts == 1:
            return f"register_forward_hook(lambda _, x, y, {factor}: y * c)"
        size = f"y.shape[-1] // {self.parts}"
        scaled = f"torch.cat([y[..., : {size}] * c, y[..., {size} :]], -1)"
        return f"register_forward_hook(lambda _, x, y, {factor}:\n            {scaled})"


@stored_by_name
class _Scaling(NamedTuple):
    """A hook that pickles, so that the module can be saved whole."""

    factor: float
    parts: int

    def __call__(self, _: Module, inputs: tuple[Any, ...], output: Any = None) -> Any:
        if not self.parts:
            return inputs[0] * self.factor, *inputs[1:]
        if self.parts == 1:
            return output * self.factor
        size = output.shape[-1] // self.parts
        return import_torch().cat([output[..., :size] * self.factor, output[..., size:]], -1)


@stored_by_name
@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    base: int
    initial: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Powers, by parameter.
    rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    multipliers: tuple[Multiplier, ...] = ()
    thawed: tuple[str, ...] = ()
    lowers_eps: bool = False
    keeps_decay: bool = False  # Whether weight decay makes up for the change to each rate.

    def module(self, model: TorchModel, width: int) -> Module:
        module, ratio = model._made(width), width / self.base
        for name, parameter in module.named_parameters():
            if name in self.initial:
                parameter.data *= ratio ** self.initial[name]
            if name in self.thawed:
                parameter.requires_grad_()
        for each in self.multipliers:
            each.attach(module, ratio)
        return module

    def optimizer(self, training: Training, module: Module, width: int) -> Any:
        with calls.explained(f"optimizer(module, {width})"):
            made = training.optimizer(module, width)
        ratio = width / self.base
        factors = {p: ratio ** self.rates.get(name, 0) for name, p in module.named_parameters()}
        for each in optimizers_in(made):
            for group in each.param_groups:
                if self.lowers_eps and "betas" in group:
                    group["eps"] = SMALL_EPS
            if self.rates:
                _scale_rates(each, factors, self.keeps_decay)
        return made

    def lines(self, names: list[str], layers: list[str]) -> Iterator[str]:
        """Code for these parameters and submodules, with the effect of `module` and `optimizer`."""
        yield "from fnmatch import fnmatch"
        yield f"ratio = width / {self.base}"
        yield "def scale(name, powers):"
        yield "    return ratio ** next((v for k, v in powers.items() if fnmatch(name, k)), 0)"
        if self.initial:
            yield _table("initial", self.initial, names)
            yield "for name, p in module.named_parameters():"
            yield "    p.data *= scale(name, initial)"
        for name in self.thawed:
            yield f"module.get_parameter({name!r}).requires_grad_()  # Before making the optimiser."
        for kind in dict.fromkeys(each._replace(layer="") for each in self.multipliers):
            chosen = {each.layer: 1.0 for each in self.multipliers if each[1:] == kind[1:]}
            tests = " or ".join(f"fnmatch(name, {each!r})" for each in grouped(chosen, layers))
            yield f"for name, layer in module.named_modules():  # {kind.reason}"
            yield f"    if {tests}:\n        layer.{kind.code()}"
        if self.lowers_eps:
            yield f'for group in optimizer.param_groups: group["eps"] = {SMALL_EPS}  # For Adam.'
        if self.rates:
            yield _table("rates", self.rates, names)
            yield "factor = {p: scale(name, rates) for name, p in module.named_parameters()}"
            yield "# For each optimiser. A schedule comes later, and must multiply these rates."
            yield "optimizer.param_groups = ["
            yield '    group | {"params": [p], "lr": group["lr"] * factor[p]}'
            if self.keeps_decay:
                yield '    | {"weight_decay": group.get("weight_decay", 0) / factor[p]}'
            yield '    for group in optimizer.param_groups for p in group["params"]\n]'


def optimizers_in(made: Any) -> list[Any]:
    """A list may also hold their schedulers."""
    torch, parts = import_torch(), list(made) if isinstance(made, list | tuple) else [made]
    found = [each for each in parts if hasattr(each, "param_groups")]
    others = (each for each in parts if not hasattr(each, "param_groups"))
    if not found or not all(isinstance(o, torch.optim.lr_scheduler.LRScheduler) for o in others):
        raise InputError(
            "optimizer(module, width) must return an optimiser, or a list of optimisers and "
            f"schedulers; got {[type(each).__name__ for each in parts]}."
        )
    return found


def _scale_rates(optimizer: Any, factors: Mapping[Tensor, float], keeps_decay: bool) -> None:
    """Gives each parameter a group of its own."""

    def own_group(group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
        factor = factors.get(parameter, 1.0)
        own = group | {"params": [parameter], "lr": group["lr"] * factor}
        own.pop("param_names", None)
        if keeps_decay:
            own["weight_decay"] = group.get("weight_decay", 0) / factor
        return own

    def split(groups: list[dict[str, Any]]) -> None:
        optimizer.param_groups = [own_group(each, p) for each in groups for p in each["params"]]

    def before_step(*_: Any) -> None:
        if not whole:  # Otherwise the last step was interrupted, and left the groups split.
            whole.extend(optimizer.param_groups)
        split(whole)

    def after_step(*_: Any) -> None:
        optimizer.param_groups = whole.copy()
        whole.clear()

    whole: list[dict[str, Any]] = []
    if any("initial_lr" in group for group in optimizer.param_groups):
        # A scheduler has been made, and must go on seeing the old groups.
        optimizer.register_step_pre_hook(before_step)
        optimizer.register_step_post_hook(after_step)
    else:
        split(optimizer.param_groups)


def guard_rates(optimizer: Any) -> None:
    """Warns once if rates that differ are all set to one value, which would undo the correction."""
    is_checked = False

    def rates() -> set[float]:
        return {float(group.get("lr") or 0) for group in optimizer.param_groups}

    def before_step(*_: Any) -> None:
        nonlocal is_checked
        # A schedule may rightly start with all rates at 0, and end with all at its floor.
        if not is_checked and any(rates()):
            is_checked = True
            if len(rates()) == 1:
                logging.getLogger("widelimit").warning(_OVERWRITTEN)

    if len(rates()) > 1:
        optimizer.register_step_pre_hook(before_step)


def grouped(values: Mapping[str, Any], names: list[str]) -> dict[str, list[str]]:
    """The keys of `values`, under patterns that have a star for the number of a repeated block.

    A pattern is used only if all the `names` that it matches have one value.
    """
    groups: dict[str, list[str]] = {}
    for name, value in values.items():
        plain = re.sub(r"([*?[])", r"[\1]", name)
        for pattern in (*(re.sub(_NUMBER, "*", plain, count=count) for count in (0, 1)), plain):
            matches = groups.get(pattern) or fnmatch.filter(names, pattern)
            if len(matches) > 1 and all(values.get(each) == value for each in matches):
                break
        groups[pattern] = matches
    return groups


def _table(title: str, powers: Mapping[str, float], names: list[str]) -> str:
    groups = grouped(powers, names).items()
    entries = " ".join(f"{pattern!r}:\0{powers[each[0]]:g}," for pattern, each in groups)
    lines = textwrap.wrap(entries, _LINE, break_long_words=False, break_on_hyphens=False)
    return "\n    ".join([f"{title} = {{", *lines]).replace("\0", " ") + "\n}"
