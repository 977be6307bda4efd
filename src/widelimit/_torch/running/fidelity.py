"""Checks that the float64 copy of a module computes what the module itself computes.

The reference is the module in its own precision, with none of its operations changed. It runs on
copies of its tensors, since a forward pass may change them. The two runs differ by rounding, which
some modules amplify a great deal. So a difference is judged against how far either run moves when
errors of that size are put into it.

Importing this file imports PyTorch.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

from widelimit._support.errors import NotCoveredError
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Inputs, Module, Tensor
from widelimit._torch.running.copies import Copy, inexact_types
from widelimit._torch.running.global_state import saved_generators, seed_generators
from widelimit._torch.running.precision import Precision, is_inexact, tensors_in
from widelimit._torch.running.signature import Signature

# Well above float32's rounding, so that a unit which rounding takes across a kink crosses it in a
# disturbed run too.
_LEAST_ERROR = 2.0**-15
_MARGIN = 4  # A gap may be this many times what rounding was seen to do.
_DISTURBED_RUNS = 24  # Of each kind.

# A run's "outputs", and if it has a backward pass, the "gradients" of one fixed mixture of them.
_Values: TypeAlias = dict[str, Tensor]


def require_faithful_copy(module: Module, x: Inputs, signature: Signature | None = None) -> None:
    """Call it within `borrowed`. A module that only runs in float64 has nothing to differ from."""
    signature, rows = signature or Signature(), torch.from_numpy(x.copy())
    for kind in dict.fromkeys(inexact_types(module)):
        run, as_written = functools.partial(_run, module, signature, rows), _AsWritten(kind)
        try:
            if calls.is_lazy(module):  # Only a TorchModel's own module can be.
                signature.call(
                    module, signature.unpack(rows, functools.partial(_input, as_written))
                )
            theirs = run(as_written)
        except Exception:  # It takes another type.
            continue
        return _compare(run, theirs, as_written)


def _compare(
    run: Callable[[Precision], _Values], theirs: _Values, as_written: "_AsWritten"
) -> None:
    limits = torch.finfo(as_written.coarsest)
    error = max(limits.eps, _LEAST_ERROR)
    with calls.explained("The module's float64 copy"):
        ours = run(Precision(as_written.usual))

    def moves(what: str) -> Iterator[float]:
        """How far the runs move by no more than rounding could do."""
        generator = np.random.default_rng(0)
        for before, perturbed in [(ours, _Disturbed), (theirs, _Nudged)] * _DISTURBED_RUNS:
            with contextlib.suppress(Exception):  # An index may have been computed from floats.
                yield _distance(before[what], run(perturbed(as_written, generator))[what])

    for what, expected in theirs.items():
        # The module may overflow in its own precision. Whatever needs missing gradients says so.
        if what not in ours or not torch.isfinite(expected).all():
            continue
        size, gap = float(expected.norm()), _distance(ours[what], expected)
        excess = gap - _MARGIN * error * size - limits.tiny * math.sqrt(len(expected))
        if not (excess <= 0 or any(excess <= _MARGIN * move < math.inf for move in moves(what))):
            raise NotCoveredError(
                f"The module cannot be run in float64: its {what} then move by {gap:.3g}, where "
                f"their own size is {size:.3g}, which rounding does not explain. It depends on its "
                "precision, as through TorchScript, overflow or the bits of a number. If its "
                "float64 version is what you mean, use module.double()."
            )


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm()) if first.shape == second.shape else math.inf


def _input(precision: Precision, given: Tensor) -> Tensor:
    """Both runs start from floats in the module's own type. Ids and masks are never rounded."""
    return precision.carried(given.to(precision.usual) if given.is_floating_point() else given)


def _run(module: Module, signature: Signature, rows: Tensor, precision: Precision) -> _Values:
    with saved_generators():
        seed_generators(0)
        copy = Copy(module, precision, signature)
        arguments = signature.unpack(rows, functools.partial(_input, precision))
        outputs = copy.on(arguments).double().reshape(-1)
        trained = [each for each in copy.parameters_in_order() if each.requires_grad]
        mixture = outputs @ torch.cos(torch.arange(len(outputs), dtype=torch.float64))
        values = {"outputs": outputs.detach()}
        with contextlib.suppress(Exception):
            values["gradients"] = calls.flat_gradient(mixture, trained)
    return values


class _AsWritten(Precision):
    """Changes no type and no operation. It notes the coarsest type that occurs."""

    def __init__(self, usual: torch.dtype) -> None:
        super().__init__(usual)
        self.coarsest = usual

    def working_type(self, kind: torch.dtype) -> torch.dtype:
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

    def __init__(self, as_written: _AsWritten, generator: np.random.Generator) -> None:
        super().__init__(as_written.usual)
        self.generator = generator

    def carried(self, tensor: Tensor) -> Tensor:
        tensor = super().carried(tensor)
        if not _is_roundable(tensor):
            return tensor
        errors = _errors(tensor, torch.finfo(tensor.dtype).eps, self.generator)
        return (tensor * (1 + errors)).to(tensor.dtype)


class _Disturbed(Precision):
    """Adds a random rounding error to the module's tensors, and to each new one made of them."""

    def __init__(self, as_written: _AsWritten, generator: np.random.Generator) -> None:
        super().__init__(as_written.usual)
        self.limits, self.generator = torch.finfo(as_written.coarsest), generator

    def carried(self, tensor: Tensor) -> Tensor:
        return self._disturbed(super().carried(tensor))

    def apply(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, given = super().apply(name, function, args, kwargs), tensors_in(args, kwargs)
        if not isinstance(result, torch.Tensor) or not any(map(is_inexact, given)):
            return result
        is_new = not result._is_view() and not any(result is each for each in given)
        return self._disturbed(result) if is_new else result

    def _disturbed(self, tensor: Tensor) -> Tensor:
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


def _is_roundable(tensor: Tensor) -> bool:
    return is_inexact(tensor) and tensor.layout == torch.strided


def _errors(tensor: Tensor, size: float, generator: np.random.Generator) -> Tensor:
    """One for each entry of `tensor`, uniform within ±size."""
    return torch.from_numpy(np.asarray(generator.uniform(-size, size, tensor.shape)))
