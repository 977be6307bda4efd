"""One short run of the user's training, at one width.

Each step is the optimiser's own. It is recorded and then taken back, since real steps of a wide
model soon leave the range in which sizes are powers of the width.

Importing this file imports PyTorch.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from widelimit._studies.scaling.recipe import Recipe, Training, optimizers_in
from widelimit._studies.scaling.records import Anatomy, Run, Settings
from widelimit._studies.scaling.watching import Attention, Watcher, root_mean_square
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import checkpoint
from widelimit._torch.running import calls
from widelimit._torch.running.global_state import device_generator, saved_generators
from widelimit._torch.running.precision import Precision

# The parameters before and after a step, two gradients, the sum of the steps, and Adam's state.
_COPIES = 7
_MOST_REAL_STEPS = 3  # For layers that start at 0 behind others that do.
_POWER_STEPS = 4  # The steps of an optimiser have a few large singular values.
# Weight decay either shrinks the weights, or is added to a gradient that is then normalised.
_SHRINKING = {"SGD", "AdamW", "Muon", "Adafactor"}
_PENALISING = {"Adam", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad"}


@dataclasses.dataclass
class Trainer:
    """A new module with its optimiser. Make it within `borrowed`, with the generators seeded."""

    training: Training
    recipe: Recipe
    width: int
    batches: list[Any]
    anatomy: Anatomy

    def __post_init__(self) -> None:
        model = self.training.model
        self.device = torch.device(model.device or "cpu")
        self.dtype = getattr(torch, str(model.dtype or "float64"))
        with calls.within_memory():
            self.module = self.recipe.module(model, self.width)
        size = sum(p.numel() for p in self.module.parameters() if not nn.parameter.is_lazy(p))
        require_room(size, self.width)
        with calls.explained(f"Converting the module to {self.dtype}"):
            self.module.to(self.device, self.dtype)
        if calls.is_lazy(self.module):
            self.loss(0, Watcher(nn.Module(), Anatomy()))
        self.parameters = dict(self.module.named_parameters())

    @functools.cached_property
    def optimizer(self) -> Any:
        return self.recipe.optimizer(self.training, self.module, self.width)

    def _batch(self, value: Any) -> Any:
        """Tensors are copies, since a model may work in place."""
        if isinstance(value, Tensor):
            dtype = self.dtype if value.is_floating_point() else None
            return value.detach().to(self.device, dtype, copy=True)
        if isinstance(value, Mapping) and hasattr(value, "copy"):
            (moved := value.copy()).update({key: self._batch(v) for key, v in value.items()})
            return moved
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))([self._batch(each) for each in value])
        return value

    def _calling(self, what: str, watcher: Watcher) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(calls.explained(f"At width {self.width:,}, {what}"))
        stack.enter_context(device_generator(self.device))
        stack.enter_context(watcher.watching())
        if self.anatomy.needs_rules:
            precision = Precision(torch.get_default_dtype())
            precision.working, precision.device = self.dtype, self.device
            stack.enter_context(precision)
        return stack

    def loss(self, number: int, watcher: Watcher) -> Tensor:
        checkpoint()
        with self._calling("loss(module, batch)", watcher):
            value = self.training.loss(self.module, self._batch(self.batches[number]))
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
            shape = f" of shape {tuple(value.shape)}" if isinstance(value, Tensor) else ""
            raise InputError(
                f"loss must return one real number as a tensor, such as a mean over the batch; got "
                f"a {type(value).__name__}{shape}."
            )
        if not value.isfinite():
            raise InputError(
                f"At width {self.width:,}, the loss of the untrained module is {value.item()}. It "
                "must be finite: check the batches, and run check_initialization."
            )
        if not value.requires_grad:
            raise InputError("The loss depends on no trained parameter. Do not detach it.")
        return value

    def gradients(self, number: int, watcher: Watcher) -> dict[str, Tensor]:
        """Of the loss on this batch. They are also left in the parameters."""
        self.module.zero_grad()
        value = self.loss(number, watcher)
        for features in (p.features for p in watcher.products if p.name in self.anatomy.readouts):
            if features is not None and features.requires_grad:
                features.retain_grad()
        with calls.explained(f"At width {self.width:,}, the backward pass"):
            value.backward()
        named = ((name, each.grad) for name, each in self.parameters.items())
        found = {name: each.to_dense().clone() for name, each in named if each is not None}
        if not all(each.isfinite().all() for each in found.values()):
            raise InputError(
                f"At width {self.width:,}, the untrained module's gradients are not finite. Run "
                "check_initialization."
            )
        return found

    def watcher(self, cuts_scores: bool = False) -> Watcher:
        return Watcher(self.module, self.anatomy, cuts_scores)

    def observe(self, number: int) -> tuple[Watcher, dict[str, Tensor]]:
        """If the user's step follows, it gets the same masks of dropout."""
        with saved_generators() if self.training.step else contextlib.nullcontext():
            return (watcher := self.watcher()), self.gradients(number, watcher)

    def step(self, number: int, kept: Collection[str] = ()) -> dict[str, Tensor]:
        """What a step changes, after `observe`. It is taken back, but for those that are `kept`."""
        before = {name: each.detach().clone() for name, each in self.parameters.items()}
        optimizer = self.optimizer
        if self.training.step:
            self.module.zero_grad()
            with self._calling("step(module, optimizer, batch)", self.watcher()):
                self.training.step(self.module, optimizer, self._batch(self.batches[number]))
        else:
            with calls.explained(f"At width {self.width:,}, the optimiser's step"):
                for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
                    each.step()
        changes = {name: each.detach() - before[name] for name, each in self.parameters.items()}
        if not all(each.isfinite().all() for each in changes.values()):
            raise InputError(
                f"At width {self.width:,}, a step made the parameters NaN or infinite."
            )
        for name in before.keys() - set(kept):
            self.parameters[name].detach().copy_(before[name])
        return changes

    def unblock(self, gradients: dict[str, Tensor]) -> bool:
        """Layers of zeros pass no gradient back, so they take a real step. Says if any did."""
        zeros = [n for n, each in gradients.items() if each.any() and not self.parameters[n].any()]
        if not zeros or all(each.any() for each in gradients.values()):
            return False
        self.step(0, zeros)
        return True


def require_room(parameters: float, width: int) -> None:
    what = f"Training {parameters:,.0f} parameters at width {width:,}"
    require_memory(8.0 * _COPIES * parameters, what, "Give narrower widths=.")


def started(trainer: Trainer) -> tuple[Watcher, Watcher, dict[str, Tensor]]:
    """The first pass; and the first in which all gradients flow, with these."""
    watcher, gradients = trainer.observe(0)
    first = watcher
    if trainer.anatomy.small_readouts:  # They are as good as 0 in the limit.
        trainer.step(0, trainer.anatomy.small_readouts)
        watcher, gradients = trainer.observe(0)
    for _ in range(_MOST_REAL_STEPS):
        if not trainer.unblock(gradients):
            break
        watcher, gradients = trainer.observe(0)
    return first, watcher, gradients


def measure_run(trainer: Trainer) -> Run:
    parameters = trainer.parameters
    for name in itertools.chain(*trainer.anatomy.projections.values()):
        _fill_zeros(parameters[name].detach())
    references = {name: _reference(each) for name, each in parameters.items()}
    first, watcher, gradients = started(trainer)
    read = {p.name: p.features for p in watcher.products if p.name in trainer.anatomy.readouts}
    leverages = {
        name: float(each.detach().norm() * each.grad.norm())
        for name, each in read.items()
        if each is not None and each.retains_grad and each.grad is not None
    }
    sizes = {name: root_mean_square(each) for name, each in gradients.items()}
    shares, total = dict.fromkeys(parameters, 0.0), dict[str, Tensor]()
    for number in range(len(trainer.batches)):
        gradients = trainer.observe(number)[1] if number else gradients
        changes = trainer.step(number)
        for name, gradient in gradients.items():
            shares[name] += abs(float(torch.vdot(gradient.ravel(), changes[name].ravel()).real))
        total = {name: total.get(name, 0) + each for name, each in changes.items()}
    square = trainer.anatomy.square
    names = {id(each): name for name, each in parameters.items()}
    return Run(
        shares=shares,
        updates={
            name: _norm(each, name in square) / references[name] for name, each in total.items()
        },
        gradients=sizes,
        activations=first.sizes,
        gains={key: each.gain for key, each in first.matrices().items()},
        places={
            name: (each.layer, 0) if each.layer else (each.source, 1)
            for (name, is_lookup), each in first.matrices().items()
            if not is_lookup
        },
        heads={each.layer: each.head for each in watcher.attentions},
        reaches={each.layer: each.reach for each in watcher.attentions},
        leverages=leverages,
        settings={
            names[id(each)]: _settings(optimizer, group)
            for optimizer in optimizers_in(trainer.optimizer)
            for group in optimizer.param_groups
            for each in group["params"]
            if id(each) in names
        },
    )


def _fill_zeros(projection: Tensor) -> None:
    """Queries that start at 0 would hide the scale of the scores and the keys' gradient.

    Training soon makes them as large as any features, so they are drawn at that size.
    """
    if projection.ndim != 2:
        return
    is_zero = ~projection.any(dim=0, keepdim=True) | ~projection.any(dim=1, keepdim=True)
    if is_zero.any():
        deviation = root_mean_square(projection[~is_zero]) or min(projection.shape) ** -0.5
        projection += is_zero * deviation * torch.randn_like(projection)


def _settings(optimizer: Any, group: dict[str, Any]) -> Settings:
    rate = float(group.get("initial_lr", group.get("lr") or 0))
    eps = float(group["eps"]) if "betas" in group and "eps" in group else 0.0
    kinds = {each.__name__ for each in type(optimizer).__mro__}  # An older PyTorch lacks some.
    decay = group.get("weight_decay", 0)
    if kinds & _SHRINKING or group.get("decoupled_weight_decay"):
        return Settings("SGD" in kinds, eps, rate * decay)
    return Settings(eps=eps, has_penalty=bool(decay) and bool(kinds & _PENALISING))


def _reference(parameter: Tensor) -> float:
    """What an update is relative to: a matrix's root mean square, or a usual one if it is 0.

    Biases and gains act on activations of order 1, however small they start.
    """
    if parameter.ndim < 2:
        return 1.0
    return root_mean_square(parameter) or parameter[0].numel() ** -0.5


def _norm(change: Tensor, is_square: bool) -> float:
    """In units in which a random matrix has the norm of one of its entries.

    If only one axis widens, the spectral norm goes as the Frobenius norm, which gets there sooner.
    """
    if not is_square or not change.any():
        return root_mean_square(change)
    matrix = change.flatten(1)
    vector = matrix[matrix.norm(dim=1).argmax()].conj()
    for _ in range(_POWER_STEPS):
        vector = matrix.mH @ (matrix @ (vector / vector.norm()))
    return math.sqrt(vector.norm()) / sum(map(math.sqrt, matrix.shape))


def query_layer(attention: Attention) -> tuple[str, int] | None:
    """The submodule that gives the queries, and how many equal parts its output has.

    The queries must be the first part. 0 parts stand for an nn.MultiheadAttention.
    """
    if attention.query is None:
        return attention.layer, 0
    for product in reversed(attention.products):
        if not product.result.requires_grad or not attention.query.requires_grad:
            continue
        mixture = (attention.query * torch.rand_like(attention.query)).sum()
        (slopes,) = torch.autograd.grad(
            mixture, product.result, retain_graph=True, allow_unused=True
        )
        if slopes is not None:
            used = slopes.reshape(-1, slopes.shape[-1]).any(dim=0)
            parts, rest = divmod(len(used), int(used.sum()) or 1)
            is_first = bool(used[: len(used) // parts].all()) and not rest
            return (product.layer, parts) if product.layer and is_first else None
    return None
