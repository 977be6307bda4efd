"""The copy of a module that a conversion runs, and refusals that name a place in it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from widelimit._support.errors import InputError, NotCoveredError
from widelimit._torch.running.calls import has_hooks
from widelimit._torch.running.copies import Copy, members_of
from widelimit._torch.running.precision import tensors_in


class Unsupported(Exception):
    """A reason that still lacks its position. It continues "Cannot convert module[2]: "."""


def require(holds: object, setting: str) -> None:
    if not holds:
        raise Unsupported(f"it is supported only with {setting}.")


def refusal(where: str, reason: object) -> NotCoveredError:
    return NotCoveredError(
        f"Cannot convert {where}: {reason} A module that cannot be converted can still be "
        "sampled, as a TorchModel."
    )


class Replica(Copy):
    """It knows which submodule is running."""

    def __init__(self, module: nn.Module) -> None:
        for path, member in members_of(module):
            _require_plain_tensors(member, f"{path} ({type(member).__name__})")
        super().__init__(module)
        # The parameters. All require gradients, whether the user's do or not.
        self.free = [
            each.requires_grad_() for each in self.originals if isinstance(each, nn.Parameter)
        ]
        self.tracing = False
        self._running: list[tuple[str, nn.Module]] = []
        chains = {id(member) for _, member in self.members if _is_plain_chain(member)}
        for path, member in self.members:
            if id(member) in chains:
                member.forward = functools.partial(_run_chain, member, chains)
            self._watch(member, path)

    def __call__(self, x: Tensor, observer: Callable[..., None] | None = None) -> Any:
        self._running.clear()
        return super().__call__(x, observer)

    def where(self, operation: str = "") -> str:
        """The running submodule. Within the user's own code, the `operation` is named too."""
        path, module = self._running[-1] if self._running else ("module", self.module)
        name, is_pytorchs = type(module).__name__, type(module).__module__.startswith("torch.nn")
        prefix = "" if is_pytorchs or not operation else f"{operation} in "
        return f"{prefix}{path} ({name})"

    def refusal(self, reason: object) -> NotCoveredError:
        return refusal(self.where(), reason)

    def drop_gradient_hooks(self) -> None:
        for hooks in filter(None, (each._backward_hooks for each in self.free)):
            hooks.clear()

    def _watch(self, module: nn.Module, path: str) -> None:
        def enter(*_: Any) -> None:
            self._running.append((path, module))

        def leave(*_: Any) -> None:
            self._running.pop()

        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            hooks.update({key: self._traced_if_it_acts(hook) for key, hook in hooks.items()})
        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave)

    def _traced_if_it_acts(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """A hook that only records what it sees expects real tensors, so tracing leaves it out."""
        acts = False

        def wrapped(module: nn.Module, *arguments: Any) -> Any:
            nonlocal acts
            if self.tracing:
                return hook(module, *arguments) if acts else None
            tensors = tensors_in(arguments)
            versions = [each._version for each in tensors]
            weights = {name: vars(module).get(name) for name in ("weight", "bias")}
            result = hook(module, *arguments)
            acts |= any(vars(module).get(name) is not old for name, old in weights.items())
            acts |= result is not None or versions != [each._version for each in tensors]
            return result

        return wrapped


def _require_plain_tensors(member: nn.Module, where: str) -> None:
    if isinstance(member, torch.jit.ScriptModule):
        raise refusal(where, "TorchScript cannot be traced. Pass the module that it came from.")
    for tensor in tensors_in(vars(member)):  # Registered or not.
        is_parameter = isinstance(tensor, nn.Parameter)
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or (is_parameter and not tensor.numel()):
            raise InputError(
                f"Cannot convert {where}: its weights have no values yet. Initialise it, or run "
                "it once."
            )
        if is_parameter and (not tensor.is_floating_point() or tensor.layout != torch.strided):
            raise refusal(where, "it is supported only with dense, real parameters.")


def _is_plain_chain(module: nn.Module) -> bool:
    """Whether calling it does nothing but call its children in order."""
    is_sequential = getattr(module.forward, "__func__", None) is nn.Sequential.forward
    return is_sequential and not has_hooks(module)


def _run_chain(chain: nn.Sequential, chains: set[int], input: Tensor) -> Tensor:
    """`nn.Sequential.forward`, with a stack in place of recursion."""
    pending = [chain]
    while pending:
        if id(module := pending.pop()) in chains:
            pending.extend(reversed(list(module)))
        else:
            input = module(input)
    return input
