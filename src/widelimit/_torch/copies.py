"""A float64 copy of the user's module, which stays apart from it even where closures refer back.

A hook or a replaced method may hold the user's layers, and copying a function does not change what
it holds. So the copy runs in a mode that swaps each of the user's tensors for its own.

Importing this file imports PyTorch.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from widelimit._support.errors import InputError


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


def members_of(module: Any) -> Iterator[tuple[str, Any]]:
    """Each submodule once, with its path. PyTorch's own walk recurses."""
    pending = [("module", getattr(module, "_orig_mod", module))]  # As before torch.compile.
    seen = set()
    while pending:
        path, member = pending.pop()
        if member is not None and id(member) not in seen:
            seen.add(id(member))
            yield path, member
            if isinstance(member, torch.jit.ScriptModule):
                continue
            for name, child in reversed(list(member._modules.items())):
                pending.append((f"{path}[{name}]" if name.isdigit() else f"{path}.{name}", child))


def tensors_of(member: Any) -> list[Any]:
    """Its own, registered or not."""
    return tensors_in(list(vars(member).values()))


class Copy:
    """The copy, with its hooks and replaced methods. Run it by calling this object."""

    def __init__(self, module: Any) -> None:
        self.originals: dict[Any, Any] = {}  # The user's tensor, for each one of the copy.
        self.refers_back = False  # Whether a run has met one of the user's tensors.
        self._copies: dict[int, Any] = {}  # By the id of the user's tensor.
        members = list(members_of(module))
        scripts = {id(each) for _, each in members if isinstance(each, torch.jit.ScriptModule)}
        self._users = [member for _, member in members if id(member) not in scripts]
        for tensor in tensors_in([tensors_of(each) for each in self._users]):
            if id(tensor) not in self._copies and not nn.parameter.is_lazy(tensor):
                self._copies[id(tensor)] = twin = _twin(tensor)
                self.originals[twin] = tensor
        # Every submodule has its empty shell beforehand, so that copying does not recurse.
        shells = {
            id(each): _copied_script(each) if id(each) in scripts else object.__new__(type(each))
            for _, each in members
        }
        memo = self._copies | shells
        for member in self._users:
            state = {name: _copied(value, memo) for name, value in vars(member).items()}
            vars(shells[id(member)]).update(state, _compiled_call_impl=None)
        self.members = [(path, shells[id(member)]) for path, member in members]
        self.module = self.members[0][1]

    def __call__(self, x: Any, observer: Callable[..., None] | None = None) -> Any:
        """The module's output. `observer` is told the name and arguments of every operation."""
        with _attributes_kept(self._users), _InFloat64(self, observer):
            return self.module(x)

    def own(self, value: Any) -> Any:
        """The copy's tensor in place of the user's, and any other one in float64."""
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._copies:
            value, self.refers_back = self._copies[id(value)], True
        return value.double() if value.is_floating_point() else value


class CopiedModule(nn.Module):
    """A `Copy` as a module, whose gradients are those of the user's or else are refused."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.copy = Copy(module)
        self.module = self.copy.module
        self._has_been_checked = False
        # No gradient may end in these, since it would be missing from the copy's parameters.
        self._dead_ends = {id(each) for each in module.parameters()}
        for twin, original in self.copy.originals.items():
            if original.requires_grad and not original.is_leaf:
                self._dead_ends.add(id(twin.requires_grad_()))

    @property
    def refers_back(self) -> bool:
        return self.copy.refers_back

    def forward(self, x: Any) -> Any:
        output = self.copy(x)
        if not self._has_been_checked and getattr(output, "grad_fn", None):
            self._has_been_checked = True
            if any(id(leaf) in self._dead_ends for leaf in _leaves(output)):
                raise InputError(
                    "The module's gradients cannot be followed in a copy. It uses a tensor that "
                    "was computed from its parameters before the call, or a closure hands them to "
                    "compiled code or a custom autograd.Function. Read them from self in forward."
                )
        return output


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Keeps every operation of this thread in float64, and on the copy's tensors."""

    def __init__(self, owner: Copy, observer: Callable[..., None] | None) -> None:
        super().__init__()
        self.owner, self.observer = owner, observer

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(self.owner.own, (args, kwargs or {}))
        name = getattr(function, "__name__", "")
        if self.observer:
            self.observer(name, args, kwargs)
        if name == "as_tensor" and args and isinstance(args[0], torch.fx.Proxy):
            # PyTorch would read the proxy as a nested list.
            return args[0].to(kwargs.get("dtype") or (*args, args[0].dtype)[1])
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            rounds = name in ("float", "to", "type") and args[0].is_floating_point()
            return args[0] if rounds else result.double()
        return result


def _twin(tensor: Any) -> Any:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    twin = tensor.detach().to("cpu", dtype, copy=True)
    if not isinstance(tensor, nn.Parameter):
        return twin
    twin = twin.contiguous() if twin.layout == torch.strided else twin
    twin = nn.Parameter(twin, tensor.requires_grad)
    if tensor.requires_grad:
        for hook in (tensor._backward_hooks or {}).values():
            twin.register_hook(hook)
    return twin


def _copied_script(script: Any) -> Any:
    with torch.no_grad():  # Otherwise its parameters would be functions of the user's.
        twin = copy.deepcopy(script).cpu().double()
    for ours, theirs in zip(twin.parameters(), script.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)
    return twin


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """What cannot be copied, such as a lock or an open file, is shared."""
    known = len(memo)
    with contextlib.suppress(Exception):
        return copy.deepcopy(value, memo)
    for key in list(memo)[known:]:  # These copies may be unfinished.
        del memo[key]
    return copy.copy(value) if isinstance(value, dict | list) else value


@contextlib.contextmanager
def _attributes_kept(modules: list[Any]) -> Iterator[None]:
    """Undoes what closures assign to the user's modules."""
    tables = [table for m in modules for table in (vars(m), m._parameters, m._buffers)]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)


def _leaves(output: Any) -> Iterator[Any]:
    """The tensors in which the gradients of `output` end."""
    pending, seen = [output.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(each for each, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable
