"""How each parameter's deviation changes with the width, as two modules of a family show it.

Importing this file imports PyTorch.
"""

import collections
import functools
import math
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from widelimit._finite.families.profile import is_plain
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Inputs, Module, Tensor
from widelimit._torch.running.initialisation import DrawnLaw, drawn_laws
from widelimit._torch.running.model import CheckedModel
from widelimit._torch.running.readout import Source, product_terms, read

# The axis of the inputs, in the weights of each kind of layer.
_INPUT_AXES = {
    (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d): 1,
    (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention): 1,
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): 0,
}
_LAYERS = {"embedding", "linear", "conv1d", "conv2d", "conv3d"}
_ROUNDING = 1e-5  # Of what is read from parameters in float32, relatively.


class Growth(NamedTuple):
    """How a parameter's deviation must grow with the mimicked width: in the end, as its `power`.

    Where one side of a matrix has a fixed size, Xavier's variance goes as 1 / (width + knee), and
    an orthogonal one's as 1 / max(width, knee). Below the knee, both look constant.
    """

    power: float = 0.0
    knee: float = 0.0
    is_orthogonal: bool = False

    def shortfall(self, width: float) -> float:
        """The factor by which the variance is below its asymptote."""
        return max(1, self.knee / width) if self.is_orthogonal else 1 + self.knee / width

    def factor(self, built: int, mimicked: int) -> float:
        softened = math.sqrt(self.shortfall(built) / self.shortfall(mimicked))
        return (mimicked / built) ** self.power * softened


class Example(NamedTuple):
    """One module of a family, and what can be read from it."""

    width: int
    parameters: dict[str, Tensor]
    laws: dict[str, DrawnLaw]
    fan_ins: dict[str, int]
    factors: dict[str, float]  # Of layers' outputs.
    terms: list[int]  # Of each source.

    @classmethod
    def of(cls, model: CheckedModel, sources: list[Source]) -> Self:
        build = functools.partial(calls.materialised, model.build_with_rules, model.x)
        (module, _), laws = drawn_laws(build)
        fan_ins = _fan_ins(module, model.x, sources)
        with _Factors(module) as factors:
            terms = [each.shape[-1] for each in read(sources, module, model.x)]
        return cls(model.model.width, dense_parameters(module), laws, fan_ins, factors.found, terms)

    def mean_square(self, name: str) -> tuple[float, float]:
        """That of a parameter, and how far off its logarithm may be."""
        if name in self.laws and self.laws[name].deviation:
            return self.laws[name].deviation ** 2, _ROUNDING
        values = self.parameters[name]
        return values.abs().square().mean().item(), 5 / math.sqrt(values.numel())


def dense_parameters(module: Module) -> dict[str, Tensor]:
    named = module.named_parameters()
    return {name: each.detach() for name, each in named if not each.is_sparse and each.numel()}


def _fan_ins(module: Module, x: Inputs, sources: list[Source]) -> dict[str, int]:
    """Of the weights that serve in sums alone. One that is also an embedding must keep its size."""
    found = product_terms(module, x)
    tied = {each.readout.call[0] for each in sources if each.readout and each.readout.is_tied}
    for path, part in module.named_modules():
        own = dict(part.named_parameters(path, recurse=False))
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            tied.update(own)
        for axis in (axis for kinds, axis in _INPUT_AXES.items() if isinstance(part, kinds)):
            found |= {name: p.numel() // p.shape[1 - axis] for name, p in own.items() if p.ndim > 1}
    users = collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    untied = {name for name, each in module.named_parameters() if users[id(each)] == 1} - tied
    return {name: count for name, count in found.items() if name in untied}


def growth_of(name: str, first: Example, second: Example, may_have_knee: bool) -> Growth:
    """How the parameter's own deviation changes with the width."""
    (square, doubt), (wider, _) = first.mean_square(name), second.mean_square(name)
    change, step = math.log(wider / square), math.log(second.width / first.width)
    narrow, wide = first.parameters[name], second.parameters[name]
    if may_have_knee and wide.ndim > 1:
        is_orthogonal = _is_orthogonal(narrow) and _is_orthogonal(wide)
        sides = wide.flatten(1).shape if is_orthogonal else wide.shape[:2]
        widening, fixed = sides if len(wide) > len(narrow) else sides[::-1]
        growth = Growth(-0.5, second.width * fixed / widening, is_orthogonal)
        fits = abs(change - 2 * math.log(growth.factor(first.width, second.width))) < doubt
        if fits and (is_orthogonal or abs(change - round(change / step) * step) > doubt):
            return growth
    return Growth(round(change / step) / 2)


def _is_orthogonal(weights: Tensor) -> bool:
    """Whether it is a multiple of an orthogonal matrix, as far as a few rows or columns show."""
    matrix = weights.flatten(1)
    few = (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[:4]
    gram = few @ few.mH
    apart = (gram - gram[0, 0] * torch.eye(len(few), device=few.device)).abs().max()
    return len(few) > 1 and bool(apart < _ROUNDING * gram[0, 0].abs())


class _Factors(torch.overrides.TorchFunctionMode):
    """Finds the numbers that layers' outputs are multiplied by, such as an embedding's √width."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self._layers = {id(p): name.rpartition(".")[0] for name, p in module.named_parameters()}
        self.found: dict[str, float] = {}  # By the layer's name.
        self._latest: tuple[Tensor, str] = None, ""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(function, "__name__", ""), function(*args, **kwargs or {})
        output, layer = self._latest
        if name in _LAYERS and len(args) > 1 and id(args[1]) in self._layers:
            self._latest = result, self._layers[id(args[1])]
        elif name.strip("_") in ("mul", "rmul") and any(each is output for each in args):
            for other in (each for each in args if each is not output):
                is_tensor = is_plain(other) and not (other.ndim or other.requires_grad)
                if is_tensor or isinstance(other, int | float):
                    self.found[layer] = abs(float(other))
        return result
