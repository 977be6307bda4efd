"""A float64 copy of the user's module, which stays apart from it even where closures refer back.

A hook or a replaced method may hold the user's layers, and copying a function does not change what
it holds. So the copy runs in a mode that swaps each of the user's tensors for its own.

The two wrappers here define `__call__` and not `forward`, or PyTorch's global hooks would act on
them as well as on the user's module.

Importing this file imports PyTorch.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from widelimit._torch.running.global_state import device_generator
from widelimit._torch.running.precision import (
    Precision,
    is_inexact,
    labelled,
    real_type,
    tensors_in,
)
from widelimit._torch.running.signature import Arguments, Signature

_BOOKKEEPING = set(vars(nn.Module()))  # The attributes that every module has. None is a tensor.


def members_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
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


def _parameters_of(members: Iterable[tuple[str, nn.Module]]) -> Iterator[nn.Parameter]:
    for _, member in members:
        if isinstance(member, torch.jit.ScriptModule):
            yield from member.parameters()
        else:
            yield from (each for each in member._parameters.values() if each is not None)


def inexact_types(module: nn.Module) -> Iterator[torch.dtype]:
    """The real types that its inputs may have: those of its parameters, then the default."""
    parameters = _parameters_of(members_of(module))
    yield from (real_type(each.dtype) for each in parameters if is_inexact(each))
    yield torch.get_default_dtype()


class Copy(nn.Module):
    """Holds the copy, with its hooks and replaced methods, as `module`.

    Without a `signature` it takes one tensor, and returns whatever the module does.
    """

    def __init__(
        self,
        module: nn.Module,
        precision: Precision | None = None,
        signature: Signature | None = None,
    ) -> None:
        super().__init__()
        self.signature = signature
        self.precision = precision = precision or Precision(next(inexact_types(module)))
        self.originals: dict[torch.Tensor, torch.Tensor] = {}  # The user's, for each of ours.
        members = list(members_of(module))
        scripts = {id(each) for _, each in members if isinstance(each, torch.jit.ScriptModule)}
        self._users = [member for _, member in members if id(member) not in scripts]
        for tensor in tensors_in(*map(vars, self._users)):
            if id(tensor) not in precision.twins and not nn.parameter.is_lazy(tensor):
                precision.twins[id(tensor)] = twin = _twin(tensor, precision)
                self.originals[twin] = tensor
        # Every submodule has its empty shell beforehand, so that copying does not recurse.
        shells = {id(each): _shell(each, precision) for _, each in members}
        memo = precision.twins | shells
        for member in self._users:
            state = {name: _copied(value, memo) for name, value in vars(member).items()}
            vars(shells[id(member)]).update(state, _compiled_call_impl=None)
        self.members = [(path, shells[id(member)]) for path, member in members]
        self.module = self.members[0][1]
        # No gradient may end in these, since it would be missing from the copy's parameters.
        derived = (twin for twin, original in self.originals.items() if not original.is_leaf)
        self.dead_ends = {*_parameters_of(members), *derived}

    def __call__(self, x: torch.Tensor, observer: Callable[..., None] | None = None) -> Any:
        """The module's output. `observer` is told the name and arguments of every operation."""
        self.precision.observer = observer
        return self.on(self.signature.unpack(x, self.precision.own) if self.signature else (x,))

    def on(self, arguments: Arguments) -> Any:
        with _attributes_kept(self._users), self.precision:
            if self.signature:
                return self.signature.call(self.module, arguments)
            return self.module(*arguments)

    @property
    def refers_back(self) -> bool:
        """Whether a run has met one of the user's tensors."""
        return self.precision.has_swapped

    def parameters_in_order(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(_parameters_of(self.members)))


class WidenedModule(nn.Module):
    """A module that is ours to change, so that it goes to float64 without a copy.

    Unless it runs `with_gradients`, it keeps no graph for a backward pass, which saves memory.
    Unless it runs `with_rules`, it goes without `Precision`, which would triple a small pass.
    With a narrower `dtype` it works in that type, so one that was made in it runs as it is.
    """

    def __init__(
        self,
        module: nn.Module,
        signature: Signature,
        device: torch.device,
        dtype: torch.dtype,
        with_gradients: bool = True,
        with_rules: bool = True,
    ) -> None:
        super().__init__()
        self.with_gradients, self.with_rules = with_gradients, with_rules
        self.module, self.precision = module, Precision(next(inexact_types(module)))
        self.signature, self.precision.device, self.precision.working = signature, device, dtype
        if dtype != torch.float64:
            tensors = [*module.parameters(), *module.buffers()]
            is_as_made = all(each.dtype == dtype for each in tensors if is_inexact(each))
            # In half precision, the module's own casts to float32 are there for accuracy.
            self.with_rules = dtype == torch.float32 and not is_as_made
            if is_as_made and all(each.device == device for each in tensors):
                return
        _widen(module, self.precision)

    def __call__(self, x: torch.Tensor) -> Any:
        precision = self.precision
        arguments = self.signature.unpack(
            x, lambda each: each.to(precision.working_type(each.dtype)).to(precision.device)
        )
        module = getattr(self.module, "_orig_mod", self.module)  # As before torch.compile.
        mode = contextlib.nullcontext() if self.with_gradients else torch.no_grad()
        rules = precision if self.with_rules else contextlib.nullcontext()
        # Tensors that the pass creates belong on the device. Naming one slows every operation.
        place = contextlib.nullcontext() if precision.device.type == "cpu" else precision.device
        with device_generator(precision.device), place, mode, rules:
            return self.signature.call(module, arguments)

    def __repr__(self) -> str:
        return repr(self.module)  # It identifies the journals of sweeps.


def _widen(module: nn.Module, precision: Precision) -> None:
    """In place, including the tensors that a module holds without registering them.

    `module.double()` would lose the nominal types, and takes twice as long on a small module.
    """

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor.to(precision.device, precision.working_type(tensor.dtype))
        return labelled(precision.carried(tensor), tensor.dtype)

    parts = list(module.modules())
    parameters = {id(p): p for part in parts for p in part._parameters.values() if p is not None}
    for parameter in parameters.values():
        labelled(parameter, parameter.dtype).data = precision.carried(parameter.data)
    for part in parts:
        for name, buffer in part._buffers.items():
            if buffer is not None:
                part._buffers[name] = widened(buffer)
        for name in vars(part).keys() - _BOOKKEEPING:
            if not isinstance(value := vars(part)[name], torch.Tensor):
                continue
            if isinstance(value._base, nn.Parameter):
                view = value._base.as_strided(value.shape, value.stride(), value.storage_offset())
                vars(part)[name] = labelled(view, value.dtype)
            elif not value.requires_grad:
                vars(part)[name] = widened(value)


def _twin(tensor: torch.Tensor, precision: Precision) -> torch.Tensor:
    twin = precision.carried(tensor)
    if not isinstance(tensor, nn.Parameter):
        # One that was computed from parameters must show wherever a gradient reaches it.
        return labelled(twin.requires_grad_(not tensor.is_leaf), tensor.dtype)
    twin = twin.contiguous() if twin.layout == torch.strided else twin
    twin = nn.Parameter(twin, tensor.requires_grad)
    if tensor.requires_grad:
        for hook in (tensor._backward_hooks or {}).values():
            twin.register_hook(hook)
    return labelled(twin, tensor.dtype)


def _shell(member: nn.Module, precision: Precision) -> nn.Module:
    """An empty module of its class. TorchScript can only be copied whole."""
    if not isinstance(member, torch.jit.ScriptModule):
        return object.__new__(type(member))
    with torch.no_grad():  # Otherwise its parameters would be functions of the user's.
        twin = copy.deepcopy(member)._apply(precision.carried)
    for ours, theirs in zip(twin.parameters(), member.parameters(), strict=True):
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
def _attributes_kept(modules: list[nn.Module]) -> Iterator[None]:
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
