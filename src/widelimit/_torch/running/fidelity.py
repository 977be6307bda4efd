"""Checks that the float64 copy of a module computes what the module itself computes.

The reference is the module in its own precision, with none of its operations changed. It runs on
copies of its tensors, since a forward pass may change them. The two runs differ by rounding, which
some modules amplify a great deal. So a difference is judged against how far either run moves when
errors of that size are put into it.

Importing this file imports PyTorch.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from widelimit._support.errors import NotCoveredError
from widelimit._torch.running import calls
from widelimit._torch.running.copies import Copy, inexact_types
from widelimit._torch.running.global_state import saved_generators, seed_generators
from widelimit._torch.running.precision import Precision, is_inexact, tensors_in

# Well above float32's rounding, so that a unit which rounding takes across a kink crosses it in a
# disturbed run too.
_LEAST_ERROR = 2.0**-15
_MARGIN = 4
_DISTURBED_RUNS = 24  # Of each kind.


class _Run(NamedTuple):
    outputs: Any
    gradients: Any  # Of one fixed mixture of the outputs. None if there is no backward pass.


def require_faithful_copy(module: Any, x: NDArray[Any]) -> None:
    """Call it within `borrowed`. A module that only runs in float64 has nothing to differ from."""
    for rows in calls.trial_batches(x):
        for kind in inexact_types(module):
            batch = torch.from_numpy(rows.copy())
            batch = batch.to(kind) if batch.is_floating_point() else batch
            as_written = _AsWritten(kind)
            try:
                if calls.is_lazy(module):  # Only a TorchModel's own module can be.
                    module(batch.clone())
                theirs = _run(module, as_written, batch)
            except Exception:  # It takes another type, or more rows.
                continue
            return _compare(module, batch, theirs, as_written)


def _compare(module: Any, batch: Any, theirs: _Run, as_written: "_AsWritten") -> None:
    kind, limits = as_written.usual, torch.finfo(as_written.coarsest)
    error = max(limits.eps, _LEAST_ERROR)
    with calls.explained("The module's float64 copy"):
        ours = _run(module, Precision(kind), batch)
    for place, what in enumerate(_Run._fields):
        if theirs[place] is None or not torch.isfinite(theirs[place]).all():
            continue  # It overflows in its own precision.
        if ours[place] is None:
            continue  # Whatever needs gradients reports why there are none.
        size, gap = float(theirs[place].norm()), _distance(ours[place], theirs[place])
        excess = gap - _MARGIN * error * size - limits.tiny * math.sqrt(len(theirs[place]))
        if excess <= 0:
            continue
        pairs = _perturbed_pairs(module, batch, ours, theirs, as_written)
        moves = (_distance(first[place], second[place]) for first, second in pairs)
        if not any(excess <= _MARGIN * move < math.inf for move in moves):
            raise NotCoveredError(
                f"The module cannot be run in float64: its {what} then move by {gap:.3g}, where "
                f"their own size is {size:.3g}, which rounding does not explain. It depends on its "
                "precision, as through TorchScript, overflow or the bits of a number. If its "
                "float64 version is what you mean, use module.double()."
            )


def _perturbed_pairs(
    module: Any, batch: Any, ours: _Run, theirs: _Run, as_written: "_AsWritten"
) -> Iterator[tuple[_Run, _Run]]:
    """Runs that differ by no more than rounding could do."""
    usual, generator = as_written.usual, np.random.default_rng(0)
    for _ in range(_DISTURBED_RUNS):
        for run, precision in (
            (ours, _Disturbed(usual, as_written.coarsest, generator)),
            (theirs, _Nudged(usual, generator)),
        ):
            try:
                other = _run(module, precision, batch)
            except Exception:  # An index may have been computed from floats.
                continue
            yield run, other


def _distance(first: Any, second: Any) -> float:
    if first is None or second is None or first.shape != second.shape:
        return math.inf
    return float((first - second).norm())


def _run(module: Any, precision: Precision, batch: Any) -> _Run:
    with saved_generators():
        seed_generators(0)
        copy = Copy(module, precision)
        outputs = copy(precision.carried(batch)).double().reshape(-1)
        trained = [each for each in copy.parameters_in_order() if each.requires_grad]
        mixture = outputs @ torch.cos(torch.arange(len(outputs), dtype=torch.float64))
        gradients = None
        with contextlib.suppress(Exception):
            gradients = calls.flat_gradient(mixture, trained)
    return _Run(outputs.detach(), gradients)


class _AsWritten(Precision):
    """Changes no type and no operation. It notes the coarsest type that occurs."""

    def __init__(self, usual: Any) -> None:
        super().__init__(usual)
        self.coarsest = usual

    def working_type(self, kind: Any) -> Any:
        return kind

    def apply(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        types = [each.dtype for each in tensors_in(result) if is_inexact(each)]
        self.coarsest = max([self.coarsest, *types], key=lambda kind: torch.finfo(kind).eps)
        return result


class _Nudged(_AsWritten):
    """Changes the last bits of the module's tensors, so that everything is rounded anew.

    That shows the rounding within one operation, such as BatchNorm's backward pass. It also shows a
    state or a generator that no copy holds.
    """

    def __init__(self, usual: Any, generator: np.random.Generator) -> None:
        super().__init__(usual)
        self.generator = generator

    def carried(self, tensor: Any) -> Any:
        tensor = super().carried(tensor)
        if not _is_roundable(tensor):
            return tensor
        errors = _errors(tensor, torch.finfo(tensor.dtype).eps, self.generator)
        return (tensor * (1 + errors)).to(tensor.dtype)


class _Disturbed(Precision):
    """Adds a random rounding error to the module's tensors, and to each new one made of them."""

    def __init__(self, usual: Any, coarsest: Any, generator: np.random.Generator) -> None:
        super().__init__(usual)
        self.limits, self.generator = torch.finfo(coarsest), generator

    def carried(self, tensor: Any) -> Any:
        return self._disturbed(super().carried(tensor))

    def apply(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, given = super().apply(name, function, args, kwargs), tensors_in([args, kwargs])
        if not isinstance(result, torch.Tensor) or not any(map(is_inexact, given)):
            return result
        is_new = not result._is_view() and not any(result is each for each in given)
        return self._disturbed(result) if is_new else result

    def _disturbed(self, tensor: Any) -> Any:
        if not _is_roundable(tensor):
            return tensor
        relative, absolute = (
            _errors(tensor, size, self.generator)
            for size in (max(self.limits.eps, _LEAST_ERROR), self.limits.tiny * self.limits.eps)
        )
        if tensor.grad_fn:
            # A backward pass may read the rounded result: tanh's slope is 0 once it rounds to 1.
            tensor.data.mul_(1 + _errors(tensor, self.limits.eps, self.generator))
        # The absolute error stands for underflow. The product also disturbs the backward pass.
        return super().apply("addcmul", torch.addcmul, (absolute, tensor, 1 + relative), {})


def _is_roundable(tensor: Any) -> bool:
    return is_inexact(tensor) and tensor.layout == torch.strided


def _errors(tensor: Any, size: float, generator: np.random.Generator) -> Any:
    """One for each entry of `tensor`, uniform within ±size."""
    return torch.from_numpy(np.asarray(generator.uniform(-size, size, tensor.shape)))
