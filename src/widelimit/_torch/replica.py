"""A float64 copy of the user's module. Only the copy is ever run."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from widelimit._support.errors import InputError
from widelimit._torch.refusals import refusal

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied to everything in its tuples, lists and dictionaries."""
    if type(value) in (tuple, list):
        return type(value)(mapped(function, each) for each in value)
    if type(value) is dict:
        return {key: mapped(function, each) for key, each in value.items()}
    return function(value)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


class Replica:
    """The copy, with its hooks and replaced methods. It knows which submodule is running."""

    def __init__(self, module: Any) -> None:
        self.originals: dict[Any, Any] = {}  # The user's tensor, for each one of the copy.
        self.parameters: list[Any] = []  # All require gradients, whether the user's do or not.
        self.tracing = False
        self._copies: dict[int, Any] = {}  # By the id of the user's tensor.
        self._running: list[tuple[str, Any]] = []
        members = list(_members(getattr(module, "_orig_mod", module)))  # As before torch.compile.
        for path, member in members:
            self._copy_tensors(member, f"{path} ({type(member).__name__})")
        # Every submodule has its empty shell beforehand, so that copying does not recurse.
        shells = {id(member): object.__new__(type(member)) for _, member in members}
        memo = self._copies | shells
        for _, member in members:
            state = {name: _copied(value, memo) for name, value in vars(member).items()}
            vars(shells[id(member)]).update(state, _compiled_call_impl=None)
        chains = {id(each) for each in shells.values() if _is_plain_chain(each)}
        for path, member in members:
            shell = shells[id(member)]
            if id(shell) in chains:
                shell.forward = functools.partial(_run_chain, shell, chains)
            self._watch(shell, path)
        self.module = shells[id(members[0][1])]

    def __call__(self, x: Any, observer: Callable[..., None] | None = None) -> Any:
        """The module's output. `observer` is told the name and arguments of every operation."""
        self._running.clear()
        with _InFloat64(self, observer):
            return self.module(x)

    def where(self, operation: str = "") -> str:
        """The running submodule. Within the user's own code, the `operation` is named too."""
        path, module = self._running[-1] if self._running else ("module", self.module)
        name, is_pytorchs = type(module).__name__, type(module).__module__.startswith("torch.nn")
        return (
            f"{path} ({name})"
            if is_pytorchs or not operation
            else f"{operation} in {path} ({name})"
        )

    def own(self, value: Any) -> Any:
        """A hook or a replaced method may refer to the user's tensors. It gets the copy's."""
        if not isinstance(value, torch.Tensor):
            return value
        value = self._copies.get(id(value), value)
        return value.double() if value.is_floating_point() else value

    def _copy_tensors(self, member: Any, where: str) -> None:
        if isinstance(member, torch.jit.ScriptModule):
            raise refusal(where, "TorchScript cannot be traced. Pass the module that it came from.")
        for tensor in tensors_in([member._parameters, member._buffers, *vars(member).values()]):
            if id(tensor) in self._copies:
                continue
            is_parameter = isinstance(tensor, nn.Parameter)
            if (
                nn.parameter.is_lazy(tensor)
                or tensor.is_meta
                or (is_parameter and not tensor.numel())
            ):
                raise InputError(
                    f"Cannot convert {where}: its weights have no values yet. Initialise it, or "
                    "run it once."
                )
            if is_parameter and (not tensor.is_floating_point() or tensor.layout != torch.strided):
                raise refusal(where, "it is supported only with dense, real parameters.")
            dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
            twin = tensor.detach().to("cpu", dtype, copy=True)
            if is_parameter:
                self.parameters.append(twin := nn.Parameter(twin.contiguous()))
                for hook in (tensor._backward_hooks or {}).values():
                    twin.register_hook(hook)
            self._copies[id(tensor)], self.originals[twin] = twin, tensor

    def _watch(self, module: Any, path: str) -> None:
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

        def wrapped(module: Any, *arguments: Any) -> Any:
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


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Keeps every operation of this thread in float64, and on the copy's tensors."""

    def __init__(self, replica: Replica, observer: Callable[..., None] | None) -> None:
        super().__init__()
        self.replica, self.observer = replica, observer

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(self.replica.own, (args, kwargs or {}))
        name = getattr(function, "__name__", "")
        if self.observer:
            self.observer(name, args, kwargs)
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            rounds = name in ("float", "to", "type") and args[0].is_floating_point()
            return args[0] if rounds else result.double()
        return result


def _members(module: Any) -> Iterator[tuple[str, Any]]:
    """Each submodule once, with its path. PyTorch's own walk recurses."""
    pending, seen = [("module", module)], set()
    while pending:
        path, member = pending.pop()
        if member is not None and id(member) not in seen:
            seen.add(id(member))
            yield path, member
            for name, child in reversed(list(member._modules.items())):
                pending.append((f"{path}[{name}]" if name.isdigit() else f"{path}.{name}", child))


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """What cannot be copied, such as a lock or an open file, is shared."""
    known = len(memo)
    with contextlib.suppress(Exception):
        return copy.deepcopy(value, memo)
    for key in list(memo)[known:]:  # These copies may be unfinished.
        del memo[key]
    return copy.copy(value) if isinstance(value, dict | list) else value


def _is_plain_chain(module: Any) -> bool:
    """Whether calling it does nothing but call its children in order."""
    hooked = any(
        getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in _HOOKS
    )
    forward = (
        getattr(module.forward, "__func__", None) if isinstance(module, nn.Sequential) else None
    )
    return not hooked and forward is nn.Sequential.forward


def _run_chain(chain: Any, chains: set[int], input: Any) -> Any:
    """`nn.Sequential.forward`, with a stack in place of recursion."""
    pending = [chain]
    while pending:
        if id(module := pending.pop()) in chains:
            pending.extend(reversed(list(module)))
        else:
            input = module(input)
    return input
